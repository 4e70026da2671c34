"""What is held back is never fitted, and its truth is what was recorded at each horizon."""

import numpy as np
import pytest
import xarray as xr

import pyro_chaos as pc
from pyro_chaos.experiments.holdout import hold_out
from pyro_chaos.experiments.scores import Scores

RNG = np.random.default_rng(0)
CLOCKS = {
    "one long run": [np.arange(20_000) / 500],
    "many short runs": [np.arange(25) * 0.03] * 200,
    "unequal runs": [100 + np.arange(n) / 30 for n in (900, 7, 300, 2)],
    "rounded times": [(np.arange(3000) / 29.97).round(3)],
    "dropped frames": [np.flatnonzero(RNG.random(4000) > 0.2) / 100],
    "uneven steps": [RNG.uniform(0.01, 0.03, 3000).cumsum() for _ in range(6)],
}


def labelled(clocks):
    """Recordings whose x is the time and whose y is the run."""
    runs = [np.stack([t, np.full_like(t, run)], -1)[:, None] for run, t in enumerate(clocks)]
    return pc.trajectories(runs, clocks, runs)


def frames(position):
    points = np.asarray(position).reshape(-1, 2)
    return set(map(tuple, points[np.isfinite(points).all(1)]))


@pytest.mark.parametrize("clocks", CLOCKS.values(), ids=CLOCKS)
def test_held_back_frames_are_unseen_and_on_time(clocks):
    data = labelled(clocks)
    held = hold_out(data, time_scale=0.1)
    training = frames(held.training["position"])
    assert not training & (frames(held.history["position"]) | frames(held.truth))
    assert 0.7 < len(training) / sum(map(len, clocks)) < 0.9
    assert frames(held.training["velocity"]) == training

    now = held.history["time"].max("frame").values
    time, run = held.truth[:, :, 0].transpose(2, 0, 1)
    known = np.isfinite(time)
    assert known.sum(1).min() >= 10 and len(held.horizon) <= 300
    assert (np.diff(held.horizon) > 0).all()
    np.testing.assert_allclose(time[known], (now[:, None] + held.horizon)[known], rtol=0, atol=4e-6)
    assert np.nanmax(run, axis=1).tolist() == held.runs


def test_stretches_are_spread_over_a_recording():
    held = hold_out(labelled(CLOCKS["one long run"]), time_scale=0.05, reach=0.5)
    starts = held.history["time"].max("frame")
    assert starts.min() < 4 and starts.max() > 36
    assert held.horizon[-1] == pytest.approx(0.5)


def test_a_history_ends_on_a_frame_that_shows_every_point():
    data = labelled(CLOCKS["one long run"])
    data["position"][0, ::2, 0, 1] = np.nan
    assert np.isfinite(hold_out(data, 0.1).history["position"][:, :50]).all()


def test_too_little_data_is_refused():
    with pytest.raises(ValueError, match=r"horizon=30 is too long .* room for 7.5 s"):
        hold_out(labelled(CLOCKS["one long run"]), 0.1, reach=30)
    for count in (2, 5, 12, 20):
        with pytest.raises(ValueError, match="too short"):
            hold_out(labelled([np.arange(count) / 30]), 0.1)


def test_scores_of_a_forecast_that_drifts_off():
    held = hold_out(labelled(CLOCKS["many short runs"]), time_scale=0.1, reach=0.3)
    spread = np.linspace(-0.1, 0.1, 99)[:, None, None, None, None]
    draws = held.truth + spread + held.horizon[:, None, None] * [1, 0]
    dims = ("draw", "trajectory", "horizon", "body", "axis")
    scores = Scores(xr.Dataset({"position": (dims, draws)}, {"horizon": held.horizon}), held, 0.2)
    table = scores.by_horizon()
    assert table["to_s"].values == pytest.approx([0.03, 0.09, 0.18, 0.3])
    assert table["tip_error_m"].values == pytest.approx([0.03, 0.075, 0.15, 0.255])
    assert table["coverage_90"].values == pytest.approx([1, 1, 0.5, 0.5])
    assert scores.valid == pytest.approx(0.21) and scores.trusted == pytest.approx(0.3)
    assert not scores.kept_promise.any() and not scores.lasted.any()


@pytest.mark.parametrize("name", ["dropped frames", "uneven steps"])
def test_inputs_stay_with_their_frames_even_where_a_point_is_missing(name):
    data = labelled(CLOCKS[name])
    data["input"] = data["time"].expand_dims("actuator", axis=-1).drop_vars("time")
    data["position"][:, ::3] = np.nan
    held = hold_out(data, time_scale=0.1)
    for part in (held.training, held.history):
        np.testing.assert_array_equal(part["input"][..., 0], part["time"])
    for run, past, future in zip(held.runs, held.history["time"].values, held.inputs, strict=True):
        times = np.append(past[np.isfinite(past)][:-1], future.value[:, 0])
        clock = CLOCKS[name][run]
        np.testing.assert_array_equal(times, clock[(clock >= times[0]) & (clock <= times[-1])])
        np.testing.assert_allclose(future.time, future.value[:, 0] - np.nanmax(past))
    last = np.where(np.isfinite(held.truth[:, :, 0, 0]), held.horizon, 0).max(axis=1)
    assert all(future.end > end - 1e-5 for future, end in zip(held.inputs, last, strict=True))
