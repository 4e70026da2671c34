"""Recordings, split into windows to fit and stretches on which to check the error bars."""

import math
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from ..models.learned.model import LearnedModel
from ..models.motion import Motion, Stretch, evenly
from ..models.windows import Windows, cut

#: The most forecasts to check. More would take longer, and hardly move the result.
MAX_CASES = 200
# In the model's time scales: enough for a history, and for a forecast that is still informative.
_STRETCH = 10.0
# Fewer stretches are all needed for the fit.
_FEWEST_TO_HOLD_BACK = 16


@dataclass(frozen=True)
class Split:
    """
    :param motion: All of the recordings.
    :param stretches: Those that are left out of the ``windows``.
    """

    motion: Motion
    windows: Windows
    stretches: list[Stretch]


def split(model: LearnedModel, data: xr.Dataset, *, check: bool) -> Split:
    """The stretches held back are spread evenly, since a recording's end is not typical of it."""
    windows, scales = model.prepare(data), model._parameterisation.scales
    motion = Motion.read(data, model.mechanism, "data", model._parameterisation.num_inputs).paced()

    def parts(time: np.ndarray) -> int:
        return max(min(round(np.ptp(time) / (_STRETCH * scales.time)), len(time) // 12), 1)

    least = 2 if motion.has_velocity else 8
    stretches = motion.cut(motion.runs(motion.seen), parts, least=least) if check else []
    if len(stretches) < _FEWEST_TO_HOLD_BACK:
        return Split(motion, windows, [])
    one_in = 7 if len(stretches) < 100 else 4
    held = stretches[one_in // 2 :: one_in]
    held = [held[index] for index in evenly(len(held), MAX_CASES)]
    state = motion.state.clone()
    for row, frames in held:
        state[row, frames] = math.nan
    return Split(motion, cut(replace(motion, state=state), model.mechanism, scales), held)
