"""Recordings that lack a coordinate throughout."""

from dataclasses import replace
from functools import cache

import numpy as np
import pyro.distributions as dist
import pytest
from pyro import poutine

import pyro_chaos as pc
from pyro_chaos.models.motion import Motion
from pyro_chaos.models.scales import Scales
from pyro_chaos.models.windows import gather
from tests.recordings import (
    DOUBLE,
    LENGTHS,
    SINGLE,
    G,
    clock,
    coverage,
    double,
    filmed,
    fit,
    misses,
    rms,
    single,
)

SIX = np.linspace(0, 0.3, 9)[:, None, None] * np.ones((6, 1)) * [1, np.nan]


def without_heights(data):
    return data.where(data.axis != data.axis[-1])


def hanging(data):
    """The runs in which no rod comes near the horizontal."""
    rods = np.diff(data.position.values, axis=2, prepend=0)
    return data.isel(trajectory=(-rods[..., 1] > 0.3 * np.hypot(*rods.T).T).all((1, 2)))


@cache
def fitted(mechanism):
    swings = single if mechanism is SINGLE else double
    posterior = fit(mechanism, without_heights(filmed(hanging(swings(60, clock(40))), 0.003)))
    return posterior, hanging(swings(100, clock(40), seed=1))


def test_heights_and_their_rates_follow_from_the_rods_in_any_order_and_in_space():
    data = hanging(double(10, clock(5)))
    x, v = (data[name].values[:, :, ::-1] for name in ("position", "velocity"))
    x, v = (np.concatenate([z[..., :1] * [0.6, 0.8], z[..., 1:]], -1) for z in (x, v))
    mechanism = pc.Mechanism(2, dim=3, rods=[(0, 1, 0.7)], pivots=[(1, (1, 2, 3), 1.0)])
    whole = pc.trajectories(x + np.arange(1, 4), clock(5), v)
    motion = Motion.read(without_heights(whole), mechanism, "data")
    scales = replace(Scales.measure(motion, mechanism), noise=1e-9)
    found = gather(motion, [(k, np.arange(1)) for k in range(len(x))], mechanism, scales).branches
    true = Motion.read(whole, mechanism, "data").state[:, :1]
    assert found.shape[1] == 4
    assert (found - true).abs().amax((2, 3, 4)).nan_to_num(1).amin(1).max() < 1e-6


@pytest.mark.long
@pytest.mark.parametrize("mechanism", [SINGLE, DOUBLE], ids=["single", "double"])
def test_a_fit_without_heights_finds_g_and_forecasts_them(mechanism):
    posterior, truth = fitted(mechanism)
    table = posterior.summary()
    assert abs(table["mean"]["g"] - G) < 3 * table["sd"]["g"] < 0.05
    assert table["mean"]["noise"] == pytest.approx(0.003, rel=0.1)
    history = without_heights(filmed(truth.isel(frame=slice(20)), 0.003, seed=1))
    errors = misses(posterior, truth, history, draws=100)[..., 1]
    assert 0.82 < coverage(errors) < 0.97 and rms(errors.mean(0)) < 0.003


@pytest.mark.long
def test_draws_from_one_frame_are_shared_between_its_branches():
    """One frame cannot show whether the bob is below the pivot or above it."""
    posterior, level = fitted(SINGLE)[0], np.array([0.0, 0.98])
    position = np.stack([level, np.full(2, np.nan)], -1)[:, None, None]
    frame = pc.trajectories(position, [0.0], 0 * position)
    found = posterior.forecast(frame, [0.0]).position.values[:, :, 0, 0, 1]
    np.testing.assert_allclose(abs(found), np.tile(np.sqrt(1 - level**2), (200, 1)), atol=1e-5)
    below = (found < 0).mean(0)
    assert below[0] > 0.95 and 0.55 < below[1] < 0.9


@pytest.mark.long
def test_the_smoother_and_the_tracker_give_the_heights():
    posterior, truth = fitted(DOUBLE)
    data = without_heights(filmed(truth, 0.003, seed=1))
    errors = (posterior.smooth(data, num_samples=100).position - truth.position).values[..., 1]
    assert 0.82 < coverage(errors) < 0.97 and rms(errors.mean(0)) < 0.002
    scores = []
    for seen, true in zip(data.position.values[:10], truth.position.values, strict=False):
        tracker = posterior.tracker()
        found = [tracker.update(*frame) for frame in zip(clock(40), seen, strict=True)][-1]
        scores.append(((found.position - true[-1]) / found.position_sd)[:, 1])
    assert 0.5 < rms(scores) < 1.6


#: What is recorded of the elbow and the tip.
SEEN = {
    "the tip alone": [[0, 0], [1, 1]],
    "no heights": [[1, 0], [1, 0]],
    "all but the tip's x": [[1, 1], [0, 1]],
}


def tumbling(runs, frames, seed):
    """Released from any angles, so that both arms go over the top."""
    angle = np.random.default_rng(seed).uniform(-3, 3, (runs, 2))
    return double(runs, clock(frames, 0.03), start=(angle, 0 * angle))


def only(name, data):
    return data.map(lambda x: x * np.where(SEEN[name], 1, np.nan))


@cache
def fitted_on(name):
    return fit(DOUBLE, only(name, filmed(tumbling(16, 100, 0), 0.003)))


@pytest.mark.long
@pytest.mark.parametrize("name", SEEN)
def test_the_dynamics_choose_the_branch_of_a_chaotic_swing(name):
    posterior, truth = fitted_on(name), tumbling(40, 70, 1).isel(frame=slice(20, None))
    table = posterior.summary()
    for row, true, most in (("g", G, 0.03), ("mass[1, 1]", 0.5, 0.005), ("noise", 0.003, 3e-4)):
        assert abs(table["mean"][row] - true) < 3 * table["sd"][row] < 3 * most
    history = only(name, filmed(truth.isel(frame=slice(30)), 0.003, seed=1))
    errors = misses(posterior, truth, history, draws=100)
    assert 0.82 < coverage(errors) < 0.97 and rms(errors[:, :, 0]) < 0.004
    ends = []
    for seen in history.position.values[:10]:
        tracker = posterior.tracker()
        found = [tracker.update(*frame) for frame in zip(clock(30, 0.03), seen, strict=True)]
        assert np.isnan(found[5].position).all()
        ends.append(found[-1].position)
    assert rms(ends - truth.position.values[:10, 29]) < 0.004


@pytest.mark.long
def test_the_pyro_model_and_a_saved_posterior_follow_the_right_branch(tmp_path):
    posterior, truth = fitted_on("the tip alone"), tumbling(6, 30, 2)
    posterior.save(tmp_path / "tip.nc")
    export = pc.load(tmp_path / "tip.nc").to_arviz(num_samples=20)
    errors = export.posterior_predictive.position - export.observed_data.position
    assert rms(errors) < 0.01

    windows = posterior.model.prepare(only("the tip alone", filmed(truth, 0.003)))
    model = poutine.condition(posterior.model, posterior.guide.median())
    mean = poutine.trace(model).get_trace(windows).nodes["position"]["fn"].base_dist.mean
    assert (
        len(windows) == 6
        and rms(mean[:, 10:].detach().numpy() - truth.position.values[:, 10:]) < 0.01
    )


@pytest.mark.parametrize(
    ("mechanism", "data", "message"),
    [
        (SINGLE, lambda: without_heights(100 * single(5, clock(20))), "do not fit the mechanism"),
        (DOUBLE, lambda: (data := double(5, clock(20))).where(data.body == 0), "Up to 5"),
        (pc.Mechanism(1), lambda: without_heights(single(5, clock(20))), "Up to 5"),
        (pc.Mechanism.chain([1] * 6), lambda: pc.trajectories(SIX, clock(9)), "Up to 5"),
    ],
    ids=["centimetres", "the elbow alone", "no rods", "six heights"],
)
def test_frames_that_do_not_fix_a_configuration_are_refused(mechanism, data, message):
    with pytest.raises(ValueError, match=message):
        fit(mechanism, data())


def test_a_system_model_takes_small_swings_and_refuses_a_choice_of_branches():
    priors = {"gravity": dist.LogNormal(2.0, 1.0)}
    system = pc.ChainPendulum([1.0])
    small = system.simulate([[0.3, -(0.91**0.5)]], 0, clock(60))
    guess = pc.SystemModel(system, priors).prepare(without_heights(small)).guess
    assert (guess[:, 0, 0, 1] < -0.95).all()
    with pytest.raises(ValueError, match="cannot choose"):
        pc.SystemModel(pc.ChainPendulum(LENGTHS), priors).prepare(
            only("the tip alone", tumbling(2, 40, 0))
        )


@pytest.mark.long
@pytest.mark.parametrize("frame", [0, 1, 3])
def test_a_glitch_among_the_first_frames_does_not_lead_to_a_wrong_branch(frame):
    truth = tumbling(20, 50, 1).isel(frame=slice(20, None))
    history = only("the tip alone", filmed(truth, 0.003, seed=1))
    history.position.values[:, frame] += np.random.default_rng(0).normal(0, 0.3, (20, 2, 2))
    assert abs(misses(fitted_on("the tip alone"), truth, history).mean(0)).max() < 0.03


@pytest.mark.long
def test_a_few_sightings_of_the_elbow_do_no_harm():
    data = filmed(tumbling(16, 100, 0), 0.003)
    data = data.where((data.body == 1) | (data.frame < 3))
    posterior, truth = fit(DOUBLE, data), tumbling(10, 100, 1)
    table = posterior.summary()
    assert abs(table["mean"]["g"] - G) < 3 * table["sd"]["g"] < 0.05
    history = filmed(truth, 0.003).where((truth.body == 1) | (truth.frame < 20))
    assert abs(misses(posterior, truth, history).mean(0)).max() < 0.03
    with pytest.raises(ValueError, match=r"do not fit the mechanism.*the units"):
        posterior.forecast(100 * only("the tip alone", history), [0.1])


@pytest.mark.long
def test_a_lost_window_does_not_stall_a_fit():
    """A rod starts level here, and the filter loses that window under the first guess."""
    system = pc.ChainPendulum(LENGTHS, masses=[1, 0.5], dim=3)
    data = filmed(system.simulate(*system.random_starts(14, seed=0), clock(70, 0.03)), 0.003)
    mass = fit(system.mechanism, without_heights(data)).summary().loc["mass[1, 1]"]
    assert abs(mass["mean"] - 0.5) < 3 * mass["sd"] < 0.003


@pytest.mark.long
def test_scattered_glitches_do_not_spoil_a_fit_of_the_tip_alone():
    data, rng = only("the tip alone", filmed(tumbling(16, 100, 0), 0.003)), np.random.default_rng(0)
    bad = rng.random((16, 100)) < 0.03
    data.position.values[bad] += rng.normal(0, 0.5, (bad.sum(), 2, 2))
    g = fit(DOUBLE, data).summary().loc["g"]
    assert abs(g["mean"] - G) < 3 * g["sd"] < 0.05


def test_a_slower_sensor_on_the_elbow_needs_no_branches():
    data = double(2, clock(600, 0.002))[["position"]]
    data = data.where((data.body == 1) | (data.frame % 15 == 0))
    model = pc.SystemModel(pc.ChainPendulum(LENGTHS), {"gravity": dist.LogNormal(2.0, 1.0)})
    first = double(2, clock(2)).position.values[:, 0]
    np.testing.assert_allclose(model.prepare(data, window=2.0).guess[:, 0], first, atol=0.01)
    assert pc.CHNN(DOUBLE).prepare(data.isel(frame=slice(120))).branches is None
