"""What really happened, lined up with a forecast."""

from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from ..data.recordings import as_floats, as_recordings, lay_out, order_axes
from . import predictions, states
from .predictions import DIMS, PredictedSite

VARIABLES = ("position", "velocity")
Truth = xr.Dataset | xr.DataArray | ArrayLike
Forecast = xr.Dataset | xr.DataArray


def as_forecast(forecast: Forecast, variable: str = "position") -> xr.Dataset:
    """Check a forecast, and restore the dimensions that indexing dropped.

    :param variable: Of the draws of `predict`, the site to take.
    """
    if states.is_states(forecast):
        return states.as_forecast(forecast)
    if predictions.is_prediction(forecast):
        return predictions.as_forecast(forecast, variable)
    if isinstance(forecast, xr.Dataset) and site_of(forecast):
        return forecast
    if not isinstance(forecast, xr.Dataset):
        raise TypeError(
            "forecast must be the Dataset from Posterior.forecast or the draws of pc.predict or "
            f"pc.states, not {type(forecast).__name__}."
        )
    if not ("position" in forecast and "draw" in forecast.dims and "horizon" in forecast.coords):
        raise ValueError(
            f"forecast needs position{('draw', *DIMS)} and a horizon coordinate, but it has "
            f"{list(forecast.variables)} on {dict(forecast.sizes)}."
        )
    forecast = order_axes(forecast, "forecast")
    dims = ("draw", *DIMS)
    variables = {
        name: (dims, lay_out(forecast[name], dims, f"forecast's {name}"))
        for name in VARIABLES
        if name in forecast
    }
    shape = variables["position"][1].shape
    if 0 in shape:
        raise ValueError(f"forecast is empty: its {dims} is {shape}.")
    horizon = lay_out(forecast["horizon"], ["horizon"], "horizon")
    coords: dict[str, Any] = {
        "horizon": ("horizon", horizon, {"units": "s"}),
        "axis": list("xyz"[: shape[-1]]),
    }
    if "time" in forecast.variables:
        time = lay_out(forecast["time"], DIMS[:2], "forecast's time")
        coords["time"] = (DIMS[:2], np.broadcast_to(time, shape[1:3]))
    return xr.Dataset(variables, coords)


def site_of(forecast: xr.Dataset) -> PredictedSite | None:
    """The site that a checked forecast holds, if it came from `predict`."""
    site = forecast.attrs.get("site")
    return site if isinstance(site, PredictedSite) else None


def check_index(name: str, index: int, size: int, owner: str = "the forecast") -> None:
    if not -size <= index < size:
        raise ValueError(f"{name}={index}, but {owner} has {size}.")


def increasing_horizons(forecast: xr.Dataset) -> np.ndarray:
    horizon = forecast["horizon"].values
    if not (np.diff(horizon) > 0).all():
        raise ValueError("forecast's horizons must increase. Use forecast.sortby('horizon').")
    return horizon


def align(forecast: xr.Dataset, truth: Truth, *, bare: str = "position") -> xr.Dataset:
    """Return ``truth`` as ``(trajectory, horizon, body, axis)``, matching ``forecast``.

    :param truth: Recorded motion with a frame at each of the forecast's times, on the history's
        clock, or else with its times equal to the horizons. Or a Dataset or an array that is
        already laid out like one draw of the forecast.
    :param bare: The variable that a bare array holds.
    """
    forecast = as_forecast(forecast)
    shape = forecast["position"].shape[1:]
    if site := site_of(forecast):
        truth = site.truth(truth)
    if isinstance(truth, xr.DataArray):
        truth = truth.to_dataset(name=truth.name if truth.name in VARIABLES else bare)
    if not isinstance(truth, xr.Dataset):
        arrays = {bare: as_floats(truth, "truth")}
    elif "horizon" in truth.dims or "horizon" in truth.coords:
        arrays = _from_layout(forecast, truth)
    else:
        # No score needs the inputs, so they may have gaps.
        motion = truth.drop_vars("input", errors="ignore")
        arrays = _from_recording(forecast, as_recordings(motion, name="truth", allow_empty=True))
    for name, array in arrays.items():
        if array.shape != shape:
            raise ValueError(
                f"The true {name} has shape {array.shape}, but the forecast's {DIMS} is {shape}."
            )
        if np.isinf(array).any():
            raise ValueError(f"The true {name} holds infinity. Mark missing values with NaN.")
    return xr.Dataset({name: (DIMS, array) for name, array in arrays.items()}, forecast.coords)


def _from_layout(forecast: xr.Dataset, truth: xr.Dataset) -> dict[str, np.ndarray]:
    truth = order_axes(truth, "truth")
    if "horizon" in truth.coords:
        ours, theirs = forecast["horizon"].values, lay_out(truth["horizon"], ["horizon"], "horizon")
        if ours.shape != theirs.shape or not np.allclose(ours, theirs, rtol=1e-6, atol=0):
            raise ValueError(
                f"truth has {_span(theirs)} as horizons, but the forecast has {_span(ours)}."
            )
    return {
        name: lay_out(truth[name], DIMS, f"truth's {name}") for name in VARIABLES if name in truth
    }


def _from_recording(forecast: xr.Dataset, truth: xr.Dataset) -> dict[str, np.ndarray]:
    count = forecast.sizes["trajectory"]
    if truth.sizes["trajectory"] != count:
        raise ValueError(
            f"truth has {truth.sizes['trajectory']} trajectories and the forecast {count}. They "
            "are matched in order, so select the same ones with .isel(trajectory=...)."
        )
    frames = _frames(forecast, truth["time"].values)
    rows = np.arange(count)[:, None]
    found = (frames >= 0)[..., None, None]
    return {
        name: np.where(found, truth[name].values[rows, frames], np.nan)
        for name in VARIABLES
        if name in truth
    }


def _frames(forecast: xr.Dataset, clocks: np.ndarray) -> np.ndarray:
    """Return the frame at each ``(trajectory, horizon)``, or -1 where a shorter run has ended."""
    horizons = np.broadcast_to(forecast["horizon"].values, (len(clocks), forecast.sizes["horizon"]))
    times = forecast["time"].values if "time" in forecast.coords else horizons
    frames, complete = _search(clocks, times)
    if complete:
        return frames
    # Only a recording that holds the horizons and nothing else, but perhaps the start, can be
    # on the forecast's own clock. A longer one that merely includes them would be misread.
    relative, complete = _search(clocks, horizons)
    unused = np.isfinite(clocks) & (clocks != 0)
    rows, columns = np.nonzero(relative >= 0)
    unused[rows, relative[rows, columns]] = False
    if complete and not unused.any():
        return relative
    run, step = np.argwhere(frames < 0)[0]
    raise ValueError(
        f"truth has no frame at {times[run, step]:.9g} s, which is horizon "
        f"{horizons[run, step]:.9g} s of trajectory {run}; it has {_span(clocks[run])}. Forecast "
        "at the recorded times, on the history's clock, or give a truth whose times are exactly "
        "the horizons, with NaN where it is missing."
    )


def _search(clocks: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, bool]:
    """Find ``times`` on each trajectory's clock, and say whether that leaves none unexplained."""
    frames = np.full(times.shape, -1)
    ended = np.ones(times.shape, dtype=bool)
    for run, (padded, wanted) in enumerate(zip(clocks, times, strict=True)):
        clock = padded[np.isfinite(padded)]
        if len(clock) == 0:
            continue
        nearest = np.searchsorted((clock[1:] + clock[:-1]) / 2, wanted)
        step = np.median(np.diff(clock)) if len(clock) > 1 else 1e-2
        # A thousandth of a frame, and the rounding of a clock that has been through float32.
        slack = np.minimum(1e-3 * step + 3e-7 * np.abs(wanted), 0.1 * step)
        frames[run] = np.where(np.abs(clock[nearest] - wanted) <= slack, nearest, -1)
        ended[run] = wanted > clock[-1] + slack
    # A run may end early, if another that matches throughout shows that the clock is right.
    found = frames >= 0
    return frames, bool((found | ended).all() and found.all(axis=1).any())


def _span(times: np.ndarray) -> str:
    times = times[np.isfinite(times)]
    return f"{len(times)} times from {times[0]:.9g} to {times[-1]:.9g} s" if len(times) else "none"
