"""The plots of chaos show the numbers that they are given."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from PIL import Image
from scipy import stats

import pyro_chaos as pc
from pyro_chaos.chaos.growth import Growth, marks, spectrum
from tests.plots.test_plots import FORECAST, HORIZON, ODD, SPREAD, TRUTH, line
from tests.results.test_divergence import T, parted


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_spreads_are_two_standard_deviations():
    _, given = plt.subplots()
    ax = pc.plot_spread({ODD: FORECAST, "wide": 3 * FORECAST}, TRUTH, axis="y", ax=given)
    assert ax is given and legend(ax)[1:] == ["wide", "truth"] and len(legend(ax)) == 3
    reach = 2 * SPREAD[:, 0, -1].std(ddof=1)
    for band, factor in zip(ax.collections, (1, 3), strict=True):
        box = band.get_paths()[0].get_extents()
        np.testing.assert_allclose([box.y0, box.y1], factor * (1 + reach * np.array([-1, 1])))
    np.testing.assert_allclose(line(ax, "truth"), [HORIZON, [1.16] * 3])
    ax.figure.draw_without_rendering()


def test_scores_have_the_interval_of_their_mean():
    values = np.random.default_rng(0).normal(10, 1, (3, 25)) * [[1], [0.1], [0.01]]
    runs = [xr.DataArray(row, dims="trajectory", name="gm") for row in values]
    ax = pc.plot_scores(xr.concat(runs, pd.Index([10, 100, 1000], name="segments")))
    ends = np.array(ax.collections[0].get_segments())[..., 1]
    centre, reach = values.mean(1), stats.t.ppf(0.975, 24) * stats.sem(values, axis=1)
    np.testing.assert_allclose(ax.lines[0].get_data()[1].astype(float), centre)
    np.testing.assert_allclose((ends.T - centre) / reach, [[-1] * 3, [1] * 3], rtol=0.15)
    assert (ax.get_xlabel(), ax.get_xscale(), ax.get_yscale()) == ("segments", "log", "log")

    curves = np.outer([1, 3, np.nan], 50 - T**3)
    ax = pc.plot_scores({"a": xr.DataArray(curves, {"horizon": T}, ["trajectory", "horizon"])})
    np.testing.assert_allclose(line(ax, "a"), [T, 2 * curves[0]])
    assert (ax.get_xscale(), ax.get_yscale()) == ("linear", "symlog")


def test_the_fitted_line_lies_on_the_lad():
    report = pc.divergence_rate(parted(1e-12 * np.exp(0.5 * T), 1e-6 * T))
    ax = pc.plot_divergence({"a": report, "b": report.isel(trajectory=1)})
    x, y = ax.lines[1].get_data()
    np.testing.assert_allclose(y, np.log(1e-12) + 0.5 * x, atol=1e-3)
    assert legend(ax) == ["a: λ = 0.5 /s", "b: no exponential range"]


def test_the_spectrum_has_its_averages_and_two_errors():
    times = marks(10.0, None)
    logs = times[:, None] * np.array([[[1.0, -2]], [[3, -4]]])
    found = spectrum(Growth(times, logs), ("trajectory",))
    ends = np.array(pc.plot_spectrum(found).collections[-1].get_segments())[..., 1]
    np.testing.assert_allclose(ends.T, np.add([2, -3], np.outer([-2, 2], found.average_error)))
    np.testing.assert_allclose(pc.plot_spectrum(found, running=True).lines[-1].get_ydata(), -3)


@pytest.mark.parametrize("dim", [2, 3])
def test_the_animation_joins_the_bodies_and_saves_as_a_gif(dim, tmp_path):
    pivot = np.arange(dim) + 1.0
    mechanism = pc.Mechanism(3, dim=dim, rods=[(0, 2, 1.0)], pivots=[(1, pivot, 1.0)])
    position = np.random.default_rng(0).normal(size=(2, 1, 3, 3, dim))
    position[0, 0, 1:] = np.nan
    forecast = xr.Dataset({"position": (FORECAST.position.dims, position)}, {"horizon": HORIZON})
    film = pc.animate_forecast(forecast, mechanism, position[1], fps=10)
    film.save(tmp_path / "swing.gif", writer="pillow", dpi=30)
    with Image.open(tmp_path / "swing.gif") as image:
        assert (image.n_frames, image.info["duration"]) == (3, 100)
    rods, last, gap = plt.gca().lines[-3], position[1, 0, -1], np.full(dim, np.nan)
    drawn = rods.get_data_3d() if dim == 3 else rods.get_data()
    np.testing.assert_allclose(np.transpose(drawn), [pivot, last[1], gap, last[0], last[2], gap])


@pytest.mark.parametrize("dim", [2, 3])
def test_the_animation_shows_a_cart_on_its_rail(dim):
    mechanism = pc.Mechanism(2, dim=dim, sliders=[(1, [1] * dim, [-1] + [0] * (dim - 1))])
    position = np.random.default_rng(0).normal(size=(1, 1, 3, 2, dim))
    forecast = xr.Dataset({"position": (FORECAST.position.dims, position)}, {"horizon": HORIZON})
    _film = pc.animate_forecast(forecast, mechanism)
    (ax := plt.gca()).figure.canvas.draw()
    rail, cart = (getattr(x, "get_data_3d", x.get_data)() for x in (ax.lines[0], ax.lines[-2]))
    np.testing.assert_allclose(np.sort(rail), [ax.get_xlim()] + [[1, 1]] * (dim - 1))
    np.testing.assert_allclose(np.ravel(cart), position[0, 0, 0, 1])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: pc.plot_spread({}), "nothing to plot"),
        (lambda: pc.plot_scores(xr.DataArray([1.0], dims="trajectory")), "one other dimension"),
        (lambda: pc.plot_divergence(FORECAST), "divergence_rate"),
        (lambda: pc.plot_spectrum(FORECAST), "lyapunov_spectrum"),
        (lambda: pc.animate_forecast(FORECAST, pc.Mechanism.chain([1.0])), "has 1 bodies"),
        (lambda: pc.animate_forecast(FORECAST, pc.Mechanism(2), speed=1e-6), "limit"),
    ],
)
def test_bad_input_leaves_no_figure(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()
    assert not plt.get_fignums()
