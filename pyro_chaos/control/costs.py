"""What a plan minimises: its distance from a goal, or the user's own cost."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.func import vmap

# The weight of the distance from the goal at the deadline, beside 1 for the inputs. With less a
# plan ends short of the goal, and with more the search finds it less often.
_FINAL = 100.0
# The share of the duration in which that weight grows by e. With more a plan arrives early, and
# uses larger inputs. With less it has no time to settle.
_RAMP = 0.04
# A draw's risk grows as its cost up to about this, and then as its log, so that one that is lost
# cannot outweigh the rest. With less, small savings of input would count as much as a failure.
_MISSED = 1.0


@dataclass(frozen=True, eq=False, kw_only=True)
class Cost(ABC):
    """Paths are ``(batch, step, state)`` and ``(batch, step, input)``, as in a `Policy`.

    :param metric: ``(state + input,)``: one over the square of each number's typical size.
    :param began: What the first plan's clock reads when ``times`` is 0.
    """

    metric: Tensor
    began: float = 0.0

    @abstractmethod
    def running(self, times: Tensor, point: Tensor, hurry: Tensor) -> Tensor:
        """Each step's cost, of states and inputs end to end.

        :param hurry: ``(batch,)``: the least weight of the distance from a goal.
        """

    @abstractmethod
    def derivatives(self, times: Tensor, point: Tensor, hurry: Tensor) -> tuple[Tensor, Tensor]:
        """Its gradient, and its Hessian without any negative curvature."""

    def total(self, times: Tensor, state: Tensor, given: Tensor, hurry: Tensor) -> Tensor:
        each = self.running(times + self.began, torch.cat([state, given], -1), hurry)
        return each.mean(-1).nan_to_num(nan=torch.inf, posinf=torch.inf)

    def expand(
        self, times: Tensor, state: Tensor, given: Tensor, hurry: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self.derivatives(times + self.began, torch.cat([state, given], -1), hurry)

    def ending(self, duration: float) -> Self:
        """For a plan that is to take so long from its beginning."""
        return self

    def risk(self, total: Tensor) -> tuple[Tensor, Tensor]:
        """What is averaged over draws, and its derivative."""
        return total, torch.ones_like(total)


@dataclass(frozen=True, eq=False, kw_only=True)
class GoalCost(Cost):
    """w(t) |x − goal|² + |u − steady|², where w grows until the deadline.

    :param target: The state and the input that hold the goal.
    :param moving: The numbers in x: those of the positions and the velocities.
    """

    target: Tensor
    moving: int
    deadline: float
    duration: float

    def running(self, times: Tensor, point: Tensor, hurry: Tensor) -> Tensor:
        return (self._weights(times, hurry) * (point - self.target).square()).sum(-1)

    def derivatives(self, times: Tensor, point: Tensor, hurry: Tensor) -> tuple[Tensor, Tensor]:
        weights = 2 * self._weights(times, hurry)
        return weights * (point - self.target), weights.diag_embed().expand(len(point), -1, -1, -1)

    def ending(self, duration: float) -> Self:
        return replace(self, deadline=self.began + duration, duration=duration)

    def risk(self, total: Tensor) -> tuple[Tensor, Tensor]:
        total = total.clamp(max=1e3 * _FINAL)
        return (total / _MISSED).log1p(), 1 / (_MISSED + total)

    def _weights(self, times: Tensor, hurry: Tensor) -> Tensor:
        ramp = ((times - self.deadline).clamp(max=0) / (_RAMP * self.duration)).exp()
        weight = (hurry[:, None] + _FINAL * ramp)[..., None]
        return self.metric * weight.where(torch.arange(len(self.metric)) < self.moving, 1.0)


@dataclass(frozen=True, eq=False, kw_only=True)
class OwnCost(Cost):
    """:param function: Of one time, and one state and input end to end."""

    function: Callable[[Tensor, Tensor], Tensor]

    def running(self, times: Tensor, point: Tensor, hurry: Tensor) -> Tensor:
        each = vmap(self.function)(times.repeat(len(point)), point.flatten(0, 1))
        return each.view(point.shape[:2])

    @torch.enable_grad()
    def derivatives(self, times: Tensor, point: Tensor, hurry: Tensor) -> tuple[Tensor, Tensor]:
        # Each number gets a copy of the paths, so that one more pass gives every row.
        size, units = point.shape[-1], self.metric.where(self.metric > 0, 1.0).rsqrt()
        copies = (point / units).repeat(size, 1, 1).requires_grad_()
        total = self.running(times, copies * units, hurry).sum() + 0 * copies.square().sum()
        (gradient,) = torch.autograd.grad(total, copies, create_graph=True)
        gradient = gradient.unflatten(0, (size, -1))
        (rows,) = torch.autograd.grad(gradient.diagonal(0, 0, 3).sum(), copies)
        hessian = rows.unflatten(0, (size, -1)).movedim(0, -1).nan_to_num(0, 0, 0)
        values, vectors = torch.linalg.eigh(hessian)
        vectors = vectors / units[:, None]
        hessian = (vectors * values.clamp(min=0)[..., None, :]) @ vectors.mT
        return gradient[0].detach().nan_to_num(0, 0, 0) / units, hessian
