"""The table of posteriors, on forecasts whose scores are known in closed form."""

import numpy as np
import pytest
import xarray as xr
from scipy import stats

import pyro_chaos as pc

SHAPE = (300, 4, 1, 2)


class Gaussian(pc.Posterior):
    def __init__(self, sd, lost=0):
        self.sd, self.lost, self.info = sd, lost, {"seconds": 10 * sd}

    def forecast(self, history, horizon, *, input, num_samples, observation_noise, seed):
        draws = np.random.default_rng(seed).normal(0, self.sd, (num_samples, *SHAPE))
        draws[:, : self.lost] = np.nan
        dims = ("draw", "trajectory", "horizon", "body", "axis")
        return xr.Dataset({"position": (dims, draws)}, {"horizon": horizon})


def compare(**posteriors):
    # One number for each start, so that its eight cases are not independent.
    truth = np.broadcast_to(stats.norm.ppf((np.arange(300) + 0.5) / 300), SHAPE[::-1]).T
    return pc.compare_posteriors(posteriors, None, [1, 2, 3, 4], truth), truth[:, 0, 0, 0]


def crps(sd, y):
    z = y / sd
    return sd * (z * (2 * stats.norm.cdf(z) - 1) + 2 * stats.norm.pdf(z) - np.pi**-0.5)


def test_the_calibrated_posterior_beats_the_narrow_and_the_wide():
    table, y = compare(wide=Gaussian(3.0), narrow=Gaussian(0.3), right=Gaussian(1.0))
    assert table.index.tolist() == ["right", "narrow", "wide"]
    for name, sd in (("right", 1.0), ("narrow", 0.3), ("wide", 3.0)):
        row, gap = table.loc[name], crps(sd, y) - crps(1.0, y)
        assert row["crps"] == pytest.approx(crps(sd, y).mean(), rel=0.01)
        assert row["crps_gap"] == pytest.approx(gap.mean(), abs=0.01)
        assert row["crps_gap_se"] == pytest.approx(stats.sem(gap), rel=0.05)
        assert row["coverage"] == pytest.approx(2 * stats.norm.cdf(1.645 * sd) - 1, abs=0.01)
        assert row["fit_seconds"] == 10 * sd


def test_failing_on_the_hardest_starts_does_not_win():
    with pytest.warns(UserWarning, match="Every draw failed"):
        table, _ = compare(fragile=Gaussian(1.0, lost=30), sound=Gaussian(1.0))
    assert table.index.tolist() == ["sound", "fragile"]
    assert table.loc["fragile", "failed"] == pytest.approx(0.1)


def test_only_posteriors_by_name_are_taken():
    with pytest.raises(TypeError, match="dict by name"):
        pc.compare_posteriors([Gaussian(1.0)], None, [1], None)
    with pytest.raises(TypeError, match="'chains' is a Dataset"):
        compare(chains=xr.Dataset())
