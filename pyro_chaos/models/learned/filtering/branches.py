"""Windows whose first frames fit several states, and the filter's choice between those."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...scales import Scales
from ...windows import Windows
from ..parameterisation import Values
from .kalman import is_lost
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
        given = windows.branches_or_nan
        states = given.clone()
        states[~windows.partial, 0] = windows.guess[~windows.partial]
        real = states.isfinite().all((2, 3, 4))
        index = real.flatten().cumsum(0).reshape(real.shape) - 1
        copies = windows[real.nonzero()[:, 0]]
        copies = replace(copies, guess=states[real], branches=given[real][:, None])
        far = scales.remoteness(states).nan_to_num()
        log_prior = (far[:, :1] - far).where(real, -1e30)
        return cls(copies, index.where(real, index[:, :1]), log_prior)

    def log_odds(self, of_copies: Tensor) -> Tensor:
        """``(..., window, branch)``, from the copies' log-likelihoods ``(..., copy)``."""
        return of_copies[..., self.index] + self.log_prior


def likeliest(found: Filter, values: Values, windows: Windows) -> Windows:
    """With each guess replaced by a branch under which its window is clearly likelier, if any."""
    if not (partial := windows.partial).any():
        return windows
    some, scales = windows[partial], found.params.scales
    each, far = Branches.of(some, scales), scales.remoteness
    odds, best = each.log_odds(log_likelihood(found, values, found.rows(each.windows))).max(1)
    own = log_likelihood(found, values, found.rows(some))
    own = own + far(each.windows.guess[each.index[:, 0]]) - far(some.guess)
    chosen = each.windows.guess[each.index[torch.arange(len(some)), best]]
    guess = some.guessed(chosen, odds > own + 1).guess
    return replace(windows, guess=windows.guess.index_put((partial,), guess))


def lost(found: Filter, values: Values, windows: Windows) -> Tensor:
    """The windows with branches that the filter loses. If most are, the model is at fault, and its
    misfit must show, so none count."""
    gone = found(values, found.rows(windows), lambda stage, _: is_lost(stage.belief).any(1))
    gone &= windows.partial
    return gone & (2 * gone.sum() < len(gone))
