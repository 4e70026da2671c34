"""What a plan minimises: its distance from a goal, or the user's own cost."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.func import vmap

# Beyond this share of the mechanism's size, the cost grows as the distance and not as its square.
# With more, a far goal is rushed at with saturated inputs. With less, the last steps are slow.
_NEAR = 0.02
# The share of the duration in which that weight grows by e. With more a plan arrives early, and
# uses larger inputs. With less it has no time to settle.
_RAMP = 0.04
# The cost of a draw that blows up, which is far above that of one that falls.
_LOST = 1e3


@dataclass(frozen=True, eq=False, kw_only=True)
class Cost(ABC):
    """Paths are ``(batch, step, state)`` and ``(batch, step, input)``, as in a `Policy`.

    :param metric: ``(state + input,)``: one over the square of each number's typical size.
    :param began: What the first plan's clock reads when ``times`` is 0.
    """

    metric: Tensor
    began: float = 0.0

    @abstractmethod
    def running(self, times: Tensor, point: Tensor, urgency: Tensor) -> Tensor:
        """Each step's cost, of states and inputs end to end.

        :param urgency: ``(batch,)``: the weight of the distance from a goal at its deadline.
        """

    @abstractmethod
    def derivatives(self, times: Tensor, point: Tensor, urgency: Tensor) -> tuple[Tensor, Tensor]:
        """Its gradient, and its Hessian without any negative curvature."""

    def total(self, times: Tensor, state: Tensor, given: Tensor, urgency: Tensor) -> Tensor:
        each = self.running(times + self.began, torch.cat([state, given], -1), urgency)
        return each.mean(-1).nan_to_num(nan=torch.inf, posinf=torch.inf)

    def expand(
        self, times: Tensor, state: Tensor, given: Tensor, urgency: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self.derivatives(times + self.began, torch.cat([state, given], -1), urgency)

    def ending(self, duration: float) -> Self:
        """For a plan that is to take so long from its beginning."""
        return self

    def risk(self, total: Tensor) -> tuple[Tensor, Tensor]:
        """What is averaged over draws, and its derivative."""
        return total, torch.ones_like(total)


@dataclass(frozen=True, eq=False, kw_only=True)
class GoalCost(Cost):
    """w(t) |x − goal| + |u − steady|², where w grows until the deadline.

    A draw's risk is log(1 + cost), so that one that is lost cannot outweigh the rest.

    :param target: The state and the input that hold the goal.
    :param moving: The numbers in x: those of the positions and the velocities.
    """

    target: Tensor
    moving: int
    deadline: float
    duration: float

    def running(self, times: Tensor, point: Tensor, urgency: Tensor) -> Tensor:
        squares = self.metric * (point - self.target).square()
        distance = self._distance(squares) - _NEAR
        return self._weight(times, urgency) * distance + squares[..., self.moving :].sum(-1)

    def derivatives(self, times: Tensor, point: Tensor, urgency: Tensor) -> tuple[Tensor, Tensor]:
        """The Hessian is that of the parabola that touches the cost from above."""
        error = point - self.target
        slope = self._weight(times, urgency) / self._distance(self.metric * error.square())
        bend = self.metric * slope[..., None].where(torch.arange(len(self.metric)) < self.moving, 2)
        return bend * error, bend.diag_embed()

    def ending(self, duration: float) -> Self:
        return replace(self, deadline=self.began + duration, duration=duration)

    def risk(self, total: Tensor) -> tuple[Tensor, Tensor]:
        total = total.clamp(max=_LOST)
        return total.log1p(), 1 / (1 + total)

    def _distance(self, squares: Tensor) -> Tensor:
        return (squares[..., : self.moving].sum(-1) + _NEAR**2).sqrt()

    def _weight(self, times: Tensor, urgency: Tensor) -> Tensor:
        early = (times - self.deadline).clamp(max=0) / (_RAMP * self.duration)
        return urgency[:, None] * early.exp()


@dataclass(frozen=True, eq=False, kw_only=True)
class OwnCost(Cost):
    """:param function: Of one time, and one state and input end to end."""

    function: Callable[[Tensor, Tensor], Tensor]

    def running(self, times: Tensor, point: Tensor, urgency: Tensor) -> Tensor:
        each = vmap(self.function)(times.repeat(len(point)), point.flatten(0, 1))
        return each.view(point.shape[:2])

    @torch.enable_grad()
    def derivatives(self, times: Tensor, point: Tensor, urgency: Tensor) -> tuple[Tensor, Tensor]:
        # Each number gets a copy of the paths, so that one more pass gives every row.
        size, units = point.shape[-1], self.metric.where(self.metric > 0, 1.0).rsqrt()
        copies = (point / units).repeat(size, 1, 1).requires_grad_()
        total = self.running(times, copies * units, urgency).sum() + 0 * copies.square().sum()
        (gradient,) = torch.autograd.grad(total, copies, create_graph=True)
        gradient = gradient.unflatten(0, (size, -1))
        (rows,) = torch.autograd.grad(gradient.diagonal(0, 0, 3).sum(), copies)
        hessian = rows.unflatten(0, (size, -1)).movedim(0, -1).nan_to_num(0, 0, 0)
        values, vectors = torch.linalg.eigh(hessian)
        vectors = vectors / units[:, None]
        hessian = (vectors * values.clamp(min=0)[..., None, :]) @ vectors.mT
        return gradient[0].detach().nan_to_num(0, 0, 0) / units, hessian
