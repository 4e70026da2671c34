"""Each plot shows the numbers that it is given."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr

import pyro_chaos as pc
from pyro_chaos.results.tree import build

HORIZON = np.array([0.1, 0.2, 0.3])
# 19 draws that stand at the 5%, 10%, ... points of U(-1, 1), widening with the horizon.
SPREAD = np.linspace(-0.9, 0.9, 19)[:, None, None, None, None] * HORIZON[:, None, None]
FORECAST = xr.Dataset(
    {"position": (("draw", "trajectory", "horizon", "body", "axis"), SPREAD + np.eye(2))},
    {"horizon": HORIZON},
)
TRUTH = 0.16 + np.broadcast_to(np.eye(2), (1, 3, 2, 2))
# Not mathematics that matplotlib can set.
ODD = r"_$\nonsense{$"


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def line(ax, label):
    (found,) = [line for line in ax.lines if line.get_label() == label]
    return np.array(found.get_data())


def test_the_fan_has_the_intervals_of_the_chosen_coordinate():
    history = pc.trajectories(np.ones((2, 2, 2)), [4.0, 4.5])
    _, given = plt.subplots()
    ax = pc.plot_forecast(FORECAST, TRUTH, history=history, axis="y", ax=given)
    assert ax is given
    for band, reach in zip(ax.collections, (0.9, 0.5), strict=True):
        box = band.get_paths()[0].get_extents()
        np.testing.assert_allclose([box.y0, box.y1], [1 - 0.3 * reach, 1 + 0.3 * reach])
    np.testing.assert_allclose(line(ax, "median"), [HORIZON, [1, 1, 1]])
    np.testing.assert_allclose(line(ax, "truth")[1], 1.16)
    np.testing.assert_allclose(line(ax, "history")[0], [-0.5, 0])


def test_coverage_and_pit():
    report = pc.calibration(FORECAST, TRUTH)
    np.testing.assert_allclose(line(pc.plot_calibration(report), "90% interval")[1], [0, 1, 1])
    heights = pc.plot_pit(report.sel(horizon=[0.1])).patches[0].get_data().values
    np.testing.assert_allclose(heights, [0] * 9 + [10])


def test_samplers_are_bars_with_their_doubts():
    x = np.random.default_rng(0).normal(size=(2, 2, 200))
    stats = {"n_steps": np.full((2, 200), 5), "diverging": np.eye(2, 200, dtype=bool)}
    table = pc.compare_samplers(
        {
            ODD: build({"posterior": {"x": x[0]}, "sample_stats": stats}),
            "guide": build({"posterior": {"x": x[1] + 1}}, attrs={"inference": "guide"}),
        }
    )
    ax = pc.plot_samplers(table)
    ax.figure.draw_without_rendering()
    assert ax.containers[0][0].get_width() == pytest.approx(table["ess_bulk"].iloc[0] / 2)
    first, second = (label.get_text() for label in ax.get_yticklabels())
    assert "2 divergent" in first and "disagrees" in second and "disagrees" not in first


def test_ranks_that_are_all_low_leave_the_band_and_even_ones_lie_on_zero():
    ranks = np.stack([np.arange(40) % 10, np.zeros(40, int)], axis=1)
    result = xr.Dataset(
        {"rank": (("simulation", "quantity"), ranks), "p_value": ("quantity", [1.0, 0.0])},
        {"quantity": ["even", ODD]},
        {"num_draws": 9},
    )
    ax = pc.plot_sbc(result)
    ax.figure.draw_without_rendering()
    even, low = (drawn.get_ydata() for drawn in ax.lines)
    np.testing.assert_allclose(even, 0, atol=1e-12)
    assert low.max() == pytest.approx(0.9)
    assert 0.1 < ax.collections[0].get_paths()[0].get_extents().y1 < 0.3
    assert len(ax.get_legend().get_texts()) == 3


def test_hysteresis_is_one_loop_a_draw_in_mm_and_kn():
    drift = np.random.default_rng(0).normal(size=(3, 5, 2))
    dims = ("draw", "time", "storey")
    response = xr.Dataset(
        {"drift": (dims, drift), "force": (dims, 7e6 * drift)}, {"storey": [1, 2]}
    )
    ax = pc.plot_hysteresis(response, response.isel(draw=0), storey=2)
    np.testing.assert_allclose(ax.collections[0].get_segments(), drift[..., 1:] * [1e3, 7e3])
    np.testing.assert_allclose(line(ax, "median")[0], 1e3 * np.median(drift[..., 1], axis=0))
    np.testing.assert_allclose(line(ax, "truth")[1], 7e3 * drift[0, :, 1])
    with pytest.raises(ValueError, match=r"one of \[1, 2\]"):
        pc.plot_hysteresis(response, storey=0)


def test_a_recording_is_seen_from_the_front_under_its_file_name():
    position = np.arange(12.0).reshape(2, 2, 3)
    data = pc.trajectories(position, [0, 1]).assign_coords(source=("trajectory", [ODD]))
    ax = pc.plot_trajectories(data)
    ax.figure.draw_without_rendering()
    np.testing.assert_array_equal(line(ax, "body 1"), [[3, 9], [5, 11]])
    assert "nonsense" in ax.get_title()


def test_a_recordings_inputs_are_drawn_as_steps():
    data = pc.trajectories(np.ones((3, 1, 2)), [0, 1, 3], input=[[1, 4], [2, 5], [3, 6]])
    (below,) = pc.plot_trajectories(data.assign_coords(actuator=[ODD, "elbow"])).child_axes
    below.figure.draw_without_rendering()
    np.testing.assert_array_equal(line(below, "elbow"), [[0, 1, 3], [4, 5, 6]])
    assert below.lines[1].get_drawstyle() == "steps-post"


@pytest.mark.parametrize(
    ("plot", "message"),
    [
        (lambda: pc.plot_forecast(FORECAST, body=2), "body=2"),
        (lambda: pc.plot_forecast(FORECAST, axis="z"), "axis must be"),
        (lambda: pc.plot_calibration(FORECAST), r"pc\.calibration"),
        (lambda: pc.plot_samplers(FORECAST), r"pc\.compare_samplers"),
        (lambda: pc.plot_sbc(FORECAST), r"pc\.sbc"),
    ],
)
def test_a_refused_plot_leaves_no_figure(plot, message):
    with pytest.raises((ValueError, TypeError), match=message):
        plot()
    assert not plt.get_fignums()
