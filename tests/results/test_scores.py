"""Calibration and accuracy, held to closed forms for Gaussian forecasts."""

import numpy as np
import pytest
import xarray as xr
from scipy import stats

import pyro_chaos as pc
from pyro_chaos.results.accuracy import geometric_mean_error, relative_error, valid_time

DIMS = ("draw", "trajectory", "horizon", "body", "axis")
HORIZON = np.array([0.1, 0.2, 0.3])


def forecast(position, start=0.0, **more):
    time = np.broadcast_to(np.add.outer(start, HORIZON), position.shape[1:3])
    variables = {name: (DIMS, x) for name, x in {"position": position, **more}.items()}
    return xr.Dataset(variables, {"horizon": HORIZON, "time": (DIMS[1:3], time)})


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=(*shape, 3, 2, 2))


@pytest.mark.parametrize("draws", [19, 200])
def test_a_calibrated_forecast_has_its_stated_coverage_and_crps_for_any_number_of_draws(draws):
    sd = np.array([1.0, 2.0, 3.0])
    scale, cases = sd[:, None, None], 4 * 1000
    report = pc.calibration(
        forecast(scale * normal(draws, 1000)), scale * normal(1000, seed=1), levels=(0.5, 0.9)
    )
    for level, coverage in zip((0.5, 0.9), report["coverage"], strict=True):
        np.testing.assert_allclose(coverage, level, atol=4 * np.sqrt(level * (1 - level) / cases))
    # One case's CRPS has a standard deviation below 0.45 sd.
    np.testing.assert_allclose(report["crps"] / sd, np.pi**-0.5, atol=4 * 0.45 / np.sqrt(cases))
    np.testing.assert_allclose(report["spread"], sd, rtol=0.02)
    np.testing.assert_allclose(report["rmse"], sd * np.sqrt(1 + 1 / draws), rtol=0.05)
    assert stats.chisquare(np.unique(report["pit"], return_counts=True)[1]).pvalue > 1e-3


def test_an_overconfident_forecast_covers_what_the_closed_form_says():
    report = pc.calibration(forecast(0.5 * normal(200, 500)), normal(500, seed=1), levels=0.9)
    expected = 2 * stats.norm.cdf(0.5 * stats.norm.ppf(0.95)) - 1
    np.testing.assert_allclose(report["coverage"], expected, atol=4 * 0.5 / np.sqrt(2000))


def test_scores_equal_their_definitions_with_failed_draws_and_missing_truth():
    draws, truth = normal(7, 2), normal(2, seed=1)
    failed = np.concatenate([draws, np.full_like(draws[:1], np.nan)])
    truth[0, :, 0] = np.nan
    report = pc.calibration(forecast(failed), truth)
    pairs = np.abs(draws[:, None] - draws).sum(axis=(0, 1)) / (7 * 6)
    expected = {
        "crps": np.abs(draws - truth).mean(0) - pairs / 2,
        "log_score": stats.norm.logpdf(truth, draws.mean(0), draws.std(0, ddof=1)),
    }
    for name, cases in expected.items():
        np.testing.assert_allclose(report[name], np.nanmean(cases, axis=(0, 2, 3)))
    assert (report["count"] == 6).all() and (report["failed"] == 1 / 8).all()


def test_failing_outright_is_no_way_to_good_coverage():
    draws = normal(50, 2)
    draws[:, 0] = np.nan
    with pytest.warns(UserWarning, match="Every draw failed in 12 of 24"):
        report = pc.calibration(forecast(draws), np.zeros((2, 3, 2, 2)), levels=0.9)
    assert (report["coverage"] == 0.5).all()


def test_every_form_of_the_truth_gives_the_same_report():
    starts, truth = np.array([0.2, 0.4]), normal(2, seed=1)
    made = forecast(normal(5, 2), starts)
    whole = np.full((2, 9, 2, 2), 9.0)
    whole[0, 3:6], whole[1, 5:8] = truth
    forms = [
        pc.trajectories(whole, (np.arange(9) * 0.1).astype(np.float32)),
        pc.trajectories(truth, HORIZON),
        xr.DataArray(truth, dims=DIMS[1:]).transpose("axis", ...),
    ]
    for form in forms:
        xr.testing.assert_allclose(pc.calibration(made, form), pc.calibration(made, truth))


@pytest.mark.parametrize(
    ("truth", "options", "message"),
    [
        (pc.trajectories(np.ones((2, 9, 2, 2)), np.arange(9) * 0.1), {}, "no frame at 5.1 s"),
        (pc.trajectories(normal(1), HORIZON), {}, "1 trajectories and the forecast 2"),
        (normal(2)[:, :2], {}, r"shape \(2, 2, 2, 2\)"),
        (normal(2) * np.nan, {}, "is missing"),
        (normal(2), {"levels": (50, 90)}, "between 0 and 1"),
        (normal(2), {"variable": "velocity"}, "forecast has no 'velocity'"),
    ],
)
def test_a_truth_that_does_not_match_is_refused(truth, options, message):
    with pytest.raises(ValueError, match=message):
        pc.calibration(forecast(normal(5, 2), 5.0), truth, **options)


def test_the_inputs_of_a_truth_do_not_count_and_may_have_gaps():
    draws, truth = forecast(normal(7, 2)), pc.trajectories(normal(2, seed=1), HORIZON)
    driven = truth.assign(input=(("trajectory", "frame", "actuator"), np.full((2, 3, 1), np.nan)))
    for score in (pc.calibration, relative_error):
        xr.testing.assert_identical(score(draws, driven), score(draws, truth))


def test_relative_error_and_its_geometric_mean():
    position, velocity = normal(2), normal(2, seed=1)
    truth = pc.trajectories(position, HORIZON, velocity)
    error = np.array([1e-4, 1e-2, 0.5])
    stretch = ((1 + error) / (1 - error))[:, None, None] + np.array([-1, 1])[
        :, None, None, None, None
    ]
    made = forecast(stretch * position, velocity=stretch * velocity)
    np.testing.assert_allclose(relative_error(made, truth), [error, error])
    np.testing.assert_allclose(geometric_mean_error(made, truth, until=0.2), 1e-3)
    made["position"][:, 1] = np.nan
    np.testing.assert_allclose(geometric_mean_error(made, truth, until=0.2), [1e-3, 1])


def test_valid_time_ends_when_the_median_tip_is_first_off():
    draws = np.zeros((3, 3, 3, 2, 2))
    draws[0] = draws[:, :, :, 0] = 50.0
    draws[1:, 0, 1, 1] = [0.8, 0.8]
    draws[:, 2] = np.nan
    found = valid_time(forecast(draws), np.zeros((3, 3, 2, 2)), tolerance=1.0)
    assert found.values.tolist() == [0.2, 0.3, 0.1]
