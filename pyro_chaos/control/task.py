"""What a plan is for: its cost, how it ends, and what counts as success."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .costs import Cost, GoalCost, OwnCost
from .feedback import Hold, equilibrium, time_scale
from .plant import Plant
from .policy import Policy

# The least time for which a goal must be held, in time scales. In less, a mechanism that is
# falling might still be near it.
_HOLD = 10
#: The default tolerance, over the mechanism's size.
TOLERANCE = 0.25


@dataclass(frozen=True)
class Task:
    """
    :param steps: Of the plan, before any hold.
    :param size: The longest rod, or the size of the recorded motion if there is none.
    :param time: The time scale of the mechanism at its goal, or else at its start.
    :param judge: The user's own test of a draw's success.
    """

    cost: Cost
    steps: int
    size: float
    time: float
    goal: Tensor | None
    hold: Hold | None
    tolerance: float
    judge: Callable | None

    @classmethod
    def of(
        cls,
        centre: Plant,
        steps: int,
        goal: Tensor | None,
        own: Callable | None,
        tolerance: float | None,
        judge: Callable | None,
    ) -> "Task":
        flow, duration, moving, hold = centre.flow, steps * centre.step, 2 * centre.size, None
        size = max(flow.mechanism._lengths.tolist(), default=flow.params.scales.length)
        about = centre.motion(centre.start)[0, 0] if goal is None else goal
        time = min(time_scale(centre, about), duration / 4)
        speeds = torch.tensor([1 / size, time / size]).repeat_interleave(centre.size) ** 2
        rest = torch.zeros(centre.queue * len(centre.limits)), torch.ones_like(centre.limits)
        metric = torch.cat([speeds, *rest])
        if goal is not None:
            watched = round(max(duration / 2, _HOLD * time) / centre.step) + 1
            hold = equilibrium(centre, goal, time, watched)

        def function(time: Tensor, point: Tensor) -> Tensor:
            assert own is not None
            given = centre.limits * point[-len(centre.limits) :]
            return own(time, *centre.motion(point), given).reshape(())

        cost: Cost = OwnCost(metric=metric, function=function)
        if own is None and hold:
            target = torch.cat([hold.state, hold.input.clamp(-1, 1)])
            timing = {"deadline": duration, "duration": duration}
            cost = GoalCost(metric=metric, target=target, moving=moving, **timing)
        return cls(cost, steps, size, time, goal, hold, tolerance or TOLERANCE * size, judge)

    def whole(self, policies: Policy) -> Policy:
        """With the steps in which the goal is held."""
        return policies.at(torch.arange(1 + self.steps + (self.hold.steps if self.hold else 0)))

    def risks(self, plant: Plant, state: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
        """`Cost.risk` of paths ``(policy, draw, step, ...)``."""
        times = plant.step * torch.arange(state.shape[2]).to(state)
        total = self.cost.total(times, state.flatten(0, 1), given.flatten(0, 1), times[:1])
        return self.cost.risk(total.view(state.shape[:2]))

    def succeeded(self, plant: Plant, state: Tensor, given: Tensor) -> np.ndarray | None:
        """For each of the paths ``(draw, step, ...)``, if success has a meaning."""
        motion = plant.motion(state)
        if self.judge is not None:
            times = self.cost.began + plant.step * np.arange(state.shape[1])
            paths = zip(motion.numpy(), (plant.limits * given).numpy(), strict=True)
            found = [self.judge(times, x[:, 0], x[:, 1], u) for x, u in paths]
            return np.array(found, bool) & state.isfinite().flatten(1).all(1).numpy()
        if self.hold is None or self.goal is None:
            return None
        away = (motion[:, -1 - self.hold.steps // 2 :, 0] - self.goal).norm(dim=-1)
        return (away <= self.tolerance).flatten(1).all(1).numpy()
