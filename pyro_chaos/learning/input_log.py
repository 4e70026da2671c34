"""A tracker's recent inputs. For a model that is not driven it stays empty, and refuses any."""

import math
from bisect import bisect, bisect_left

import numpy as np
import torch
from numpy.typing import ArrayLike

from ..data.recordings import as_floats
from ..mechanics.inputs import Inputs
from ..models.learned.history import MEMORY
from ..models.learned.parameterisation import Parameterisation, Values
from ..models.motion import check_inputs
from ..models.windows import LONGEST_DELAY


class InputLog:
    """:param values: Those of the member that the filter runs under."""

    def __init__(self, params: Parameterisation, values: Values) -> None:
        self._width, self._kept = params.num_inputs, (MEMORY + LONGEST_DELAY) * params.scales.time
        self._delay = params.delays(values)[0] if self._width else torch.empty(0)
        self._times: list[float] = []
        self._values: list[list[float]] = []

    def checked(self, given: ArrayLike | None) -> list[float] | None:
        if given is None:
            return None
        value = np.atleast_1d(as_floats(given, "input"))
        check_inputs(value.size, self._width, "This frame")
        if not np.isfinite(value).all():
            raise ValueError(f"input is {value}, but must be finite: an input may have no gaps.")
        return value.ravel().tolist()

    def check_given(self, time: float) -> None:
        """Refuse to go on from a frame at this time, unless it has its input."""
        if self._width and time > (self._times[-1] if self._times else -math.inf):
            raise ValueError(
                f"The model is driven, but the frame at t = {time:.9g} has no input. Give each "
                "frame's to update(..., input=), or afterwards to set_input."
            )

    def add(self, time: float, value: list[float] | None) -> None:
        if value is None:
            return
        kept = slice(self._acting(time - self._kept), bisect_left(self._times, time))
        self._times, self._values = [*self._times[kept], time], [*self._values[kept], value]

    def inputs(self, since: float = -math.inf) -> Inputs | None:
        """Those that act from a time on."""
        if not self._times:
            return None
        first = self._acting(since)
        parts = self._times[first:], self._values[first:]
        return Inputs(*(torch.tensor([part], dtype=torch.float64) for part in parts))

    def moments(self, begin: float, end: float, pieces: int) -> list[list[np.ndarray]]:
        """For each of an interval's equal pieces, the further arguments of the filter's step."""
        if not self._width:
            return [[]] * pieces
        if (inputs := self.inputs(begin - float(self._delay.max()))) is None:
            return [[np.zeros(1)]] * pieces
        clock = torch.linspace(begin, end, pieces + 1, dtype=torch.float64)[None]
        return [[each] for each in inputs.moments(clock, self._delay)[0, 1:].numpy()]

    def _acting(self, time: float) -> int:
        return max(bisect(self._times, time) - 1, 0)
