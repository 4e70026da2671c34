"""Forecasts under inputs that change at times of their own, and not only at the horizons."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from ..data.schedule import Schedule
from ..learning.posterior import Posterior

# Decimal places of a second. Times that agree to these differ only by rounding.
_PLACES = 9


def forecast_under(
    posterior: Posterior,
    history: xr.Dataset,
    horizon: np.ndarray,
    inputs: Sequence[Schedule],
    **options: Any,
) -> xr.Dataset:
    """As ``Posterior.forecast``, with the inputs of each trajectory, or none if it is not driven.

    Each change of input is made a horizon, so trajectories go together only if their clocks agree.
    """
    if not inputs:
        return posterior.forecast(history, horizon, **options)
    groups = defaultdict(list)
    for run, schedule in enumerate(inputs):
        changes = np.setdiff1d(schedule.time.round(_PLACES), horizon.round(_PLACES))
        groups[tuple(changes[(changes > 0) & (changes < horizon[-1])])].append(run)
    parts = []
    for between, runs in groups.items():
        ends = np.union1d(horizon, between)
        middles = ends - np.diff(ends, prepend=0) / 2
        input = np.stack([inputs[run].at(middles) for run in runs])
        part = posterior.forecast(history.isel(trajectory=runs), ends, input=input, **options)
        parts.append(part.sel(horizon=horizon))
    order = np.argsort(np.concatenate(list(groups.values())))
    return xr.concat(parts, "trajectory").isel(trajectory=order)
