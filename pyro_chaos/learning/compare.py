"""Fitted posteriors side by side, on forecasts of the same held-out motion."""

import time
from collections.abc import Mapping

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from ..results.calibration import scored_cases
from ..results.draws import as_levels, mean
from ..results.truth import Truth
from .posterior import Posterior


def compare_posteriors(
    posteriors: Mapping[str, Posterior],
    history: xr.Dataset,
    horizon: ArrayLike,
    truth: Truth,
    *,
    input: ArrayLike | None = None,
    level: float = 0.9,
    num_samples: int = 200,
    observation_noise: bool = False,
    seed: int = 0,
) -> pd.DataFrame:
    """Forecast the same motion with each posterior, and score them, the best CRPS first.

    ``history``, ``horizon``, ``input`` and the last three options go to :meth:`Posterior.forecast`.
    Scores are means over all starts, horizons and coordinates, so long horizons weigh most in the
    CRPS.

    :param posteriors: By name. None may have been fitted on ``truth``.
    :param truth: What happened, in any form that :func:`calibration` takes. If it is noisy, give
        ``observation_noise=True``.
    :param level: The probability of the central interval whose coverage is reported.
    :return: One row for each posterior:

        - ``crps`` in metres; ``crps_gap``, its excess over the best; and ``crps_gap_se``, that
          gap's standard error over the starts, which are taken to be independent;
        - ``coverage``, the ``rmse`` of the draws' mean, and the share of draws that ``failed``;
        - ``fit_seconds`` and ``forecast_seconds``.
    """
    if not isinstance(posteriors, Mapping) or not posteriors:
        raise TypeError("posteriors must be a dict by name, as in {'laplace': one, 'swag': other}.")
    for name, posterior in posteriors.items():
        if not isinstance(posterior, Posterior):
            raise TypeError(
                f"{name!r} is a {type(posterior).__name__}, not a Posterior from pc.fit. Compare "
                "runs of MCMC with pc.compare_samplers."
            )
    levels = as_levels([level])
    rows, crps = {}, {}
    for name, posterior in posteriors.items():
        began = time.monotonic()
        forecast = posterior.forecast(
            history,
            horizon,
            input=input,
            num_samples=num_samples,
            observation_noise=observation_noise,
            seed=seed,
        )
        seconds = time.monotonic() - began
        cases = scored_cases(forecast, truth, levels, "position")
        # A case with no draw left has no CRPS, and must not improve the mean by its absence.
        crps[name] = np.where(cases["failed"] == 1, np.inf, cases["crps"])
        rows[name] = {
            "crps": _overall(crps[name]),
            "coverage": _overall(cases["covered"]),
            "rmse": _overall(cases["squared_error"]) ** 0.5,
            "failed": _overall(cases["failed"]),
            "fit_seconds": posterior.info["seconds"],
            "forecast_seconds": seconds,
        }
    table = pd.DataFrame.from_dict(rows, orient="index").sort_values("crps", kind="stable")
    best = crps[table.index[0]]
    table.insert(1, "crps_gap", table["crps"] - table["crps"].iloc[0])
    with np.errstate(invalid="ignore"):
        table.insert(2, "crps_gap_se", [_standard_error(crps[name] - best) for name in table.index])
    return table


def _overall(cases: np.ndarray) -> float:
    return float(mean(cases.ravel(), axis=0))


def _standard_error(cases: np.ndarray) -> float:
    """Of the mean of ``(trajectory, ...)``, whose cases within one trajectory are correlated."""
    cases = cases.reshape(len(cases), -1)
    counts = (~np.isnan(cases)).sum(axis=1)
    starts = np.count_nonzero(counts)
    if starts < 2 or np.isinf(cases).any():
        return np.nan
    deviations = np.nansum(cases, axis=1) - counts * _overall(cases)
    return float(np.sqrt((deviations**2).sum() * starts / (starts - 1)) / counts.sum())
