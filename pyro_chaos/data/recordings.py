"""Recorded motion as an ``xarray.Dataset``."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from ..runtime.caller import warn_user

DIMS = ("trajectory", "frame", "body", "axis")
#: A variable cannot share its name with a dimension, so that of `input` has another.
INPUT_DIMS = ("trajectory", "frame", "actuator")
AXES = ["x", "y", "z"]


def trajectories(
    position: ArrayLike | Sequence[ArrayLike],
    time: ArrayLike | Sequence[ArrayLike],
    velocity: ArrayLike | Sequence[ArrayLike] | None = None,
    *,
    input: ArrayLike | Sequence[ArrayLike] | None = None,
) -> xr.Dataset:
    """Make recorded motion from arrays.

    :param position: Metres, ``(trajectory, frame, body, axis)``, or ``(frame, body, axis)`` for
        one run, or a list of such runs of any lengths. The last axis is up. NaN marks what is
        missing. Fixed pivots are not bodies.
    :param time: Seconds, ``(frame,)`` for one clock, ``(trajectory, frame)``, or a list of clocks.
    :param velocity: Metres a second, laid out like ``position``, if it was measured.
    :param input: What drove the motion, ``(trajectory, frame, actuator)``, ``(frame, actuator)``
        or a list of runs. A frame's input acts until the next frame, so only a run's last may be
        NaN. For one run and one actuator it may be ``(frame,)``.
    :return: ``position`` and ``velocity``, ``(trajectory, frame, body, axis)``, and ``input``, with
        the coordinate ``time(trajectory, frame)``. Shorter runs are padded with NaN.
    """
    runs = _split(position, "position", DIMS[1:])
    clocks = _split(time, "time", DIMS[1:2])
    if len(clocks) == 1:
        clocks = clocks * len(runs)
    if len(clocks) != len(runs):
        raise ValueError(
            f"time has {len(clocks)} trajectories and position has {len(runs)}. Give one clock "
            "for all, or one for each trajectory."
        )
    for index, (run, clock) in enumerate(zip(runs, clocks, strict=True)):
        if len(run) != len(clock):
            raise ValueError(
                f"Trajectory {index} has {len(run)} frames of position but {len(clock)} times. "
                "position must be (trajectory, frame, body, axis), with one time for each frame."
            )
        if run.shape[1:] != runs[0].shape[1:]:
            raise ValueError(
                f"Trajectory {index} has (body, axis) = {run.shape[1:]} and trajectory 0 has "
                f"{runs[0].shape[1:]}. All must record the same points."
            )
    variables: dict[str, tuple] = {"position": (DIMS, _pad(runs))}
    if velocity is not None:
        rates = _split(velocity, "velocity", DIMS[1:])
        if [rate.shape for rate in rates] != [run.shape for run in runs]:
            raise ValueError(
                f"velocity has shape {(len(rates), *rates[0].shape)} and position "
                f"{(len(runs), *runs[0].shape)}. They must be alike, run by run."
            )
        variables["velocity"] = (DIMS, _pad(rates))
    if input is not None:
        variables["input"] = (INPUT_DIMS, _pad(_input_runs(input, [len(run) for run in runs])))
    return as_recordings(xr.Dataset(variables, coords={"time": (DIMS[:2], _pad(clocks))}))


def joined(parts: Sequence[xr.Dataset], name: str) -> xr.Dataset:
    """Several sets of recordings as one, with their trajectories numbered afresh."""
    each = [as_recordings(part, name=f"{name}[{k}]") for k, part in enumerate(parts)]
    kinds = [{key: x.shape[2:] for key, x in part.data_vars.items()} for part in each]
    if not each or any(kind != kinds[0] for kind in kinds):
        raise ValueError(
            f"{name} must list recordings of the same variables and sizes, but has {kinds}. Drop "
            "what only some have, as with .drop_vars('velocity')."
        )
    frames = max(part.sizes["frame"] for part in each)
    each = [part.pad(frame=(0, frames - part.sizes["frame"])) for part in each]
    each = [x.drop_vars(set(x.coords) - {"time", "axis", "actuator"}) for x in each]
    return xr.concat(each, "trajectory", join="exact")


def as_recordings(data: xr.Dataset, *, name: str = "data", allow_empty: bool = False) -> xr.Dataset:
    """Check recorded motion that a user made or sliced, and return it in its canonical form.

    That form is float64 with all four dimensions, and a two-dimensional ``time`` that rises
    strictly and is NaN only in the padding at the end of a trajectory.

    :param name: What to call it in an error.
    :param allow_empty: Whether a trajectory may have no position at all.
    """
    if not isinstance(data, xr.Dataset):
        raise TypeError(
            f"{name} must be recorded motion, an xarray.Dataset, not {type(data).__name__}. Make "
            "it with pc.trajectories(position, time) or pc.read_trajectories(file)."
        )
    for needed in ("position", "time"):
        if needed not in data.variables:
            raise ValueError(f"{name} has no {needed!r}; it has {list(data.variables)}.")
    data = order_axes(data, name)
    arrays = {
        key: lay_out(data[key], DIMS, f"{name}'s {key}")
        for key in ("position", "velocity")
        if key in data
    }
    recorded = [*data.data_vars, *(key for key in data.coords if "frame" in data[key].dims)]
    read = (*arrays, "input", "time", "frame", "source")
    if ignored := [key for key in recorded if key not in read]:
        warn_user(
            f"The variables {ignored} of {name} are ignored: only position, velocity, input and "
            "time are read. A torque or force that drove the motion goes in 'input'. To say that "
            f"they do not matter, pass {name}.drop_vars({ignored}).",
            UserWarning,
        )
    shape = arrays["position"].shape
    if 0 in shape:
        raise ValueError(f"{name} is empty: its (trajectory, frame, body, axis) is {shape}.")
    for key, array in arrays.items():
        if array.shape != shape:
            raise ValueError(f"{name}'s {key} has shape {array.shape}, and position {shape}.")
        if np.isinf(array).any():
            raise ValueError(f"{name}'s {key} holds infinity. Mark missing values with NaN.")

    seen = np.isfinite(arrays["position"]).any(axis=(2, 3))
    if not allow_empty and not seen.any(axis=1).all():
        raise ValueError(
            f"Trajectory {seen.any(axis=1).argmin()} of {name} has no usable frame: every "
            "position is missing. Leave it out."
        )
    time = _clock(data["time"], seen, name)
    frames = np.argsort(np.isnan(time), axis=1, kind="stable")
    order = np.arange(len(time))[:, None], frames
    labels = {
        key: (("trajectory",), np.atleast_1d(label.values))
        for key, label in data.coords.items()
        if key != "time" and (label.dims == ("trajectory",) or key == "source")
    }
    variables: dict[str, tuple] = {key: (DIMS, array[order]) for key, array in arrays.items()}
    if "input" in data:
        variables["input"] = (INPUT_DIMS, _inputs(data["input"], time, name)[order])
        if "actuator" in data.coords:
            labels["actuator"] = (("actuator",), np.atleast_1d(data["actuator"].values))
    return xr.Dataset(
        variables,
        coords={"time": (DIMS[:2], time[order]), "axis": AXES[: shape[3]], **labels},
        attrs=data.attrs,
    )


def order_axes(data: xr.Dataset, name: str) -> xr.Dataset:
    """Return ``data`` with its ``axis`` dimension in the order x, y(, z)."""
    count = data.sizes.get("axis")
    if count not in (2, 3):
        raise ValueError(
            f"{name} has the dimensions {dict(data.sizes)}. Its last, 'axis', must hold 2 or 3 "
            "coordinates: x, y(, z)."
        )
    if "axis" not in data.coords:
        return data
    labels = data["axis"].values.tolist()
    if set(labels) != set(AXES[:count]):
        raise ValueError(f"{name}'s axis is labelled {labels}, but must be {AXES[:count]}.")
    return data if labels == AXES[:count] else data.sel(axis=AXES[:count])


def lay_out(array: xr.DataArray, dims: Sequence[str], name: str) -> np.ndarray:
    """Return float64 values in the order ``dims``, restoring those that indexing dropped."""
    if not set(array.dims) <= set(dims):
        raise ValueError(f"{name} has the dimensions {array.dims}, but needs {tuple(dims)}.")
    return as_floats(array.variable.set_dims(dims).values, name)


def as_floats(values: Any, name: str) -> np.ndarray:
    """Return ``values`` as float64, with masked entries as NaN and durations in seconds."""
    try:
        if isinstance(values, np.ma.MaskedArray):
            return np.ma.filled(values.astype(np.float64), np.nan)
        array = np.asarray(values.detach() if hasattr(values, "detach") else values)
        if array.dtype.kind == "m":
            return array / np.timedelta64(1, "s")
        if array.dtype.kind not in "Mc":
            return array.astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a regular array of numbers: {error}") from None
    raise ValueError(f"{name} must hold real numbers, not {array.dtype}. Give times in seconds.")


def _clock(given: xr.DataArray, seen: np.ndarray, name: str) -> np.ndarray:
    """Return ``time(trajectory, frame)``, having checked it against the frames that are seen."""
    time = lay_out(given, DIMS[:2], f"{name}'s time")
    if time.shape[1] != seen.shape[1]:
        raise ValueError(f"{name} has {seen.shape[1]} frames, but its time has no 'frame' axis.")
    time = np.broadcast_to(time, seen.shape)
    for run, frame in np.argwhere(np.isinf(time) | (np.isnan(time) & seen))[:1]:
        raise ValueError(
            f"Frame {frame} of trajectory {run} of {name} has the time {time[run, frame]}. Every "
            "frame with a position needs a finite time."
        )
    latest = np.fmax.accumulate(time, axis=1)
    for run, frame in np.argwhere(time[:, 1:] <= latest[:, :-1])[:1]:
        now, before = time[run, frame + 1], latest[run, frame]
        raise ValueError(
            f"Time {'repeats' if now == before else 'runs backwards'} in trajectory {run} of "
            f"{name}: frame {frame + 1} is at {now:.9g} s, after {before:.9g} s. Time must "
            "increase; give separate runs as separate trajectories."
        )
    return time


def _inputs(given: xr.DataArray, time: np.ndarray, name: str) -> np.ndarray:
    values = lay_out(given, INPUT_DIMS, f"{name}'s input")
    if values.shape[1] != time.shape[1] or not values.shape[2]:
        raise ValueError(f"{name}'s input has the shape {given.shape}, but needs {INPUT_DIMS}.")
    values = np.broadcast_to(values, (*time.shape, values.shape[2]))
    needed = time < np.fmax.reduce(time, axis=1, keepdims=True)
    for run, frame, k in np.argwhere(np.isinf(values) | (np.isnan(values) & needed[..., None]))[:1]:
        raise ValueError(
            f"The input of {name} has a gap: input {k} is {values[run, frame, k]} in frame {frame} "
            f"of trajectory {run}. Only a run's last frame may lack one. Fill in what acted, or "
            "split the run there."
        )
    return values


def _input_runs(values: Any, frames: list[int]) -> list[np.ndarray]:
    if isinstance(values, xr.DataArray) and set(values.dims) <= set(INPUT_DIMS):
        values = lay_out(values, INPUT_DIMS, "input")
    elif len(frames) == 1 and as_floats(values, "input").ndim == 1:
        values = as_floats(values, "input")[:, None]
    runs = _split(values, "input", INPUT_DIMS[1:])
    runs = runs * len(frames) if len(runs) == 1 else runs
    if [run.shape for run in runs] != [(count, runs[0].shape[1]) for count in frames]:
        raise ValueError(
            f"input has runs of the shapes {[run.shape for run in runs[:4]]}, but those of "
            f"position have {frames[:4]} frames. It must be (trajectory, frame, actuator), with a "
            "row for each frame, the last included."
        )
    return runs


def _split(values: Any, name: str, dims: Sequence[str]) -> list[np.ndarray]:
    """Return a list of runs, each with the dimensions ``dims``."""
    if isinstance(values, list | tuple) and values:
        ranks = {as_floats(run, name).ndim for run in values}
        if ranks == {len(dims)}:
            return [as_floats(run, name) for run in values]
    if isinstance(values, xr.DataArray) and set(values.dims) <= set(DIMS):
        values = values.transpose(*DIMS, missing_dims="ignore")
    array = as_floats(values, name)
    if array.size == 0 or array.ndim not in (len(dims), len(dims) + 1):
        inner = ", ".join(dims)
        raise ValueError(
            f"{name} has shape {array.shape}, but must be (trajectory, {inner}), or ({inner}) for "
            "one run, and not empty."
        )
    return [array] if array.ndim == len(dims) else list(array)


def _pad(runs: list[np.ndarray]) -> np.ndarray:
    padded = np.full((len(runs), max(map(len, runs)), *runs[0].shape[1:]), np.nan)
    for row, run in zip(padded, runs, strict=True):
        row[: len(run)] = run
    return padded
