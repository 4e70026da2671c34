"""Inputs that are held from each of their times until the next."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad


@dataclass(frozen=True)
class Inputs:
    """The first value also holds before its time, and the last for ever after. Indexing picks runs.

    :param time: ``(run, knot)``, never falling. A short run repeats its last time.
    :param value: ``(run, knot, input)``, all finite.
    """

    time: Tensor
    value: Tensor

    def __getitem__(self, index: slice | Tensor) -> "Inputs":
        return Inputs(self.time[index], self.value[index])

    def between(self, runs: Tensor, begin: Tensor, end: Tensor) -> "Inputs":
        """The knots that act from ``begin`` to ``end``, for each of some runs."""
        first, last = (torch.empty_like(runs) for _ in range(2))
        for run in runs.unique():
            own = runs == run
            first[own] = torch.searchsorted(self.time[run], begin[own], right=True) - 1
            last[own] = torch.searchsorted(self.time[run], end[own], right=True) - 1
        first, last = first.clamp(min=0)[:, None], last.clamp(min=0)[:, None]
        index = runs[:, None], (first + torch.arange(1 + int((last - first).max()))).minimum(last)
        return Inputs(self.time[index], self.value[index])

    def since(self, origin: Tensor) -> "Inputs":
        """With each run's times counted from its ``origin``."""
        return Inputs(self.time - origin[:, None], self.value)

    def then(self, later: "Inputs") -> "Inputs":
        """These until the first time of ``later``, and those from then on."""
        past = self.time < later.time[:, :1]
        value = self.value.where(past[..., None], later.value[:, :1])
        time = self.time.minimum(later.time[:, :1])
        return Inputs(torch.cat([time, later.time], 1), torch.cat([value, later.value], 1))

    def moments(self, clock: Tensor, delay: Tensor) -> Tensor:
        """The straight line that fits the delayed input best over each interval of a clock.

        It gives a free body the same impulse and the same displacement, and is exact if the input
        is held throughout.

        :param clock: ``(run, frame)``. The interval that ends at the first frame is empty.
        :param delay: ``(input,)``.
        :return: ``(run, frame, 2, 2, input)``: a + b × delay near this delay, as (a, b), of the
            line's mean and of its rise over the interval.
        """
        time, value = self.since(clock[:, 0]).time, self.value
        clock, step = (clock - clock[:, :1])[..., None], time.diff()[..., None]
        once = pad((value[:, :-1] * step).cumsum(1), (0, 0, 1, 0))
        twice = pad(((once[:, :-1] + once[:, 1:]) * step / 2).cumsum(1), (0, 0, 1, 0))
        at = clock - delay
        # The runs are laid end to end, since only the search of one vector can be compiled.
        first, last = time[:, :1, None], time[:, -1:, None]
        shift = (1 + last - first).cumsum(0) - last
        within = at.maximum(first).minimum(last) + shift
        knot = torch.searchsorted((time + shift[:, 0]).flatten(), within, right=True) - 1
        since, index = at - time.flatten()[knot], (knot, torch.arange(value.shape[2]))
        u, once, twice = (x.flatten(0, 1)[index] for x in (value, once, twice))
        once, twice = once + u * since, twice + (once + u * since / 2) * since
        per_second = (1 / clock.diff(dim=1)).nan_to_num(posinf=0.0)

        def line(area: Tensor, volume: Tensor) -> Tensor:
            bulge = (area[:, 1:] + area[:, :-1]) / 2 - volume.diff(dim=1) * per_second
            return torch.stack([area.diff(dim=1), 12 * bulge], 2) * per_second[..., None]

        slope = -line(u, once)
        found = torch.stack([line(once, twice) - slope * delay, slope], 2)
        return pad(found, (0, 0, 0, 0, 0, 0, 1, 0))

    def jumps(self, delay: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For an integrator that starts at time 0, with the delayed inputs in its state.

        :param delay: ``(..., input)``.
        :return: Their first values ``(..., run, input)``, and the times ``(..., run, jump)`` and
            amounts ``(..., run, jump, input)`` of the later changes, as for `Jumps`.
        """
        when, change = self.time[:, 1:, None] + delay[..., None, None, :], self.value.diff(dim=1)
        first = self.value[:, 0] + (change * (when <= 0)).sum(-2)
        when = when.where((when > 0) & (change != 0), math.nan).flatten(-2)
        amounts = change.diag_embed().flatten(1, 2)
        used = ~when.isnan().flatten(0, -2).all(0)
        when = when[..., used]
        return first, when, amounts[:, used].expand(*when.shape, change.shape[-1])


def held(value: Tensor) -> Tensor:
    """The `Inputs.moments` of inputs ``(..., input)`` that do not change."""
    return pad(value[..., None, None, :], (0, 0, 0, 1, 0, 1))
