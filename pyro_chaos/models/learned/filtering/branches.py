"""Windows whose first frames fit several states, and the filter's choice between those."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...scales import Scales
from ...windows import Windows
from ..parameterisation import Values
from .passes import Filter, log_likelihood


@dataclass(frozen=True)
class Branches:
    """A copy of each window for each of its ``branches``, which has that one alone.

    :param index: ``(window, branch)``: the places of its copies, and then of its first again.
    :param log_prior: The same shape, with next to no chance for those repeats.
    """

    windows: Windows
    index: Tensor
    log_prior: Tensor

    @classmethod
    def of(cls, windows: Windows, scales: Scales) -> "Branches":
        states = windows.guess[:, None] if windows.branches is None else windows.branches
        real = states.isfinite().all((2, 3, 4))
        real[:, 0] = True
        index = real.flatten().cumsum(0).reshape(real.shape) - 1
        copies = windows[real.nonzero()[:, 0]]
        far = scales.remoteness(states).nan_to_num()
        log_prior = (far[:, :1] - far).where(real, -1e30)
        copies = replace(copies, guess=states[real], branches=states[real][:, None])
        return cls(copies, index.where(real, index[:, :1]), log_prior)

    def log_odds(self, of_copies: Tensor) -> Tensor:
        """``(..., window, branch)``, from the copies' log-likelihoods ``(..., copy)``."""
        return of_copies[..., self.index] + self.log_prior


def likeliest(found: Filter, values: Values, windows: Windows) -> Windows:
    """With the branch under which each window is likeliest as its guess."""
    if windows.branches is None:
        return windows
    each = Branches.of(windows, found.params.scales)
    best = each.log_odds(log_likelihood(found, values, found.rows(each.windows))).argmax(1)
    return replace(windows, guess=windows.branches[torch.arange(len(windows)), best])
