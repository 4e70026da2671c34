"""Inputs with linear feedback about a path."""

from typing import NamedTuple

import torch
from torch import Tensor

#: Of a step: a time that rounding has put just before a step's start belongs to that step.
EARLY = 1e-6


class Policy(NamedTuple):
    """At step k it gives ``input[k] + gain[k] @ (state − self.state[k])``, within the limits.

    Inputs are in units of their limits. A state is the positions and the velocities, in SI units,
    and then the inputs that a delay has kept from acting, the newest first.

    :param input: ``(..., step, input)``.
    :param state: ``(..., step, state)``.
    :param gain: ``(..., step, input, state)``.
    """

    input: Tensor
    state: Tensor
    gain: Tensor

    def pick(self, index: int | Tensor | None) -> "Policy":
        """Some of a batch."""
        return Policy(*(part[index] for part in self))

    def at(self, steps: Tensor) -> "Policy":
        """A batch at other times, counted in its steps. The last step holds for ever."""
        last = self.input.shape[1] - 1
        index = (steps + EARLY).floor().long().clamp(0, last)
        state, ahead = self.state[:, index], self.state[:, (index + 1).clamp(max=last)]
        state = torch.lerp(state, ahead, (steps - index).to(state)[:, None])
        return Policy(self.input[:, index], state, self.gain[:, index])
