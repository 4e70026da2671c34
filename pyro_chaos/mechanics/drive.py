"""Inputs with known delays, which an integrator carries at the end of its state."""

from dataclasses import dataclass

import numpy as np
import torch
import xarray as xr
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import pad

from ..data.recordings import as_floats
from ..ode.events import Jumps
from .inputs import Inputs


@dataclass(frozen=True)
class Drive:
    """Indexing picks runs.

    :param inputs: In seconds since each run's start.
    :param delay: ``(input,)``.
    """

    inputs: Inputs
    delay: Tensor

    def __getitem__(self, index: slice | Tensor) -> "Drive":
        return Drive(self.inputs[index], self.delay)


def driven(start: Tensor, drive: Drive | None) -> tuple[Tensor, Jumps | None]:
    """States ``(..., run, number)`` with the first inputs after them, and the later changes."""
    if drive is None:
        return start, None
    first, times, amounts = drive.inputs.jumps(drive.delay)
    state = torch.cat([start, first.expand(*start.shape[:-1], -1)], -1)
    return state, Jumps(times, pad(amounts, (start.shape[-1], 0))) if times.numel() else None


def over_horizons(value: np.ndarray, now: Tensor, ahead: np.ndarray) -> Inputs:
    """A forecast's inputs, of which the k-th acts until the k-th horizon after ``now``."""
    return Inputs(now[:, None] + torch.tensor(np.append(0.0, ahead[:-1])), torch.tensor(value))


def checked_input(
    given: ArrayLike | None, width: int, runs: int | None, rows: int, row: str = "frame"
) -> np.ndarray | None:
    """The user's inputs as ``(trajectory, row, actuator)``. The last frame's may be NaN.

    :param width: The number of actuators.
    :param runs: The number of trajectories, unless the inputs are to say.
    """
    if given is None and not width:
        return None
    if not width:
        raise ValueError(
            "input is given, but the model or system has no actuator for it to act through. "
            "Make it with some, such as actuators=[pc.Torque(joint=0)]."
        )
    if given is None:
        raise ValueError(
            f"There are actuators, so this needs input=, of the shape ({row}, actuator) = "
            f"{(rows, width)}. For its free motion, give input=0."
        )
    if isinstance(given, xr.DataArray) and "actuator" in given.dims:
        given = given.transpose("trajectory", ..., "actuator", missing_dims="ignore")
    value = as_floats(given, "input")
    value = value[:, None] if value.ndim == 1 and width == 1 else value
    shape = runs or (len(value) if value.ndim == 3 and len(value) else 1), rows, width
    if value.shape not in (shape, shape[1:], (1, *shape[1:]), ()):
        raise ValueError(
            f"input has the shape {np.shape(given)}, but must be (trajectory, {row}, actuator) = "
            f"{shape}, or {shape[1:]} for all alike: a column for each actuator."
        )
    value = np.broadcast_to(value, shape).copy()
    needed = (np.arange(rows) < rows - (row == "frame"))[:, None]
    for run, index, k in np.argwhere(np.isinf(value) | (np.isnan(value) & needed))[:1]:
        raise ValueError(
            f"input has a gap: input {k} is {value[run, index, k]} at {row} {index} of trajectory "
            f"{run}. Give a finite number, and zero where an actuator is off."
        )
    return value
