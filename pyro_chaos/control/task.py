"""What a plan is for: its cost, how it ends, and what counts as success."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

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
#: The weight of the distance from a goal, by which draws are judged. With less, a saving of input
#: would count as much as a miss. With more, a plan would keep no input in reserve.
URGENCY = torch.tensor([20.0], dtype=torch.float64)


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
        speeds = (
            centre.limits.new_tensor([1 / size, time / size]).repeat_interleave(centre.size) ** 2
        )
        rest = torch.zeros(centre.queue * len(centre.limits)), torch.ones_like(centre.limits)
        metric = torch.cat([speeds, *rest])
        if goal is not None:
            watched = round(max(duration / 2, _HOLD * time) / centre.step) + 1
            hold = equilibrium(centre, goal, time, watched)
        if own is not None:
            cost: Cost = _own(own, centre, metric, steps, time)
        elif hold is not None:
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
        total = self.cost.total(times, state.flatten(0, 1), given.flatten(0, 1), URGENCY)
        return self.cost.risk(total.view(state.shape[:2]))

    def falls_short(self, plant: Plant, state: Tensor) -> bool:
        """Whether paths ``(path, step, state)`` were to reach the goal, and none comes close."""
        if not (self.hold and isinstance(self.cost, GoalCost)):
            return False
        away = plant.motion(state[:, -1] - self.hold.state)[:, 0].norm(dim=-1).amax(1)
        return not (away < self.tolerance / 2).any()

    def succeeded(self, plant: Plant, state: Tensor, given: Tensor) -> np.ndarray | None:
        """For each of the paths ``(draw, step, ...)``, if success has a meaning."""
        motion = plant.motion(state)
        if self.judge is not None:
            times = self.cost.began + plant.step * np.arange(state.shape[1])
            paths = zip(motion.numpy(), (plant.limits * given).numpy(), strict=True)
            found = [self.judge(times, x[:, 0], x[:, 1], u) for x, u in paths]
            if any(np.size(each) != 1 for each in found):
                raise ValueError(
                    f"success returned the shape {np.shape(found[0])}. It must return one bool for "
                    "a whole path, such as position[-1, 0, 1] > 0."
                )
            return np.array(found, bool).ravel() & state.isfinite().flatten(1).all(1).numpy()
        if self.hold is None or self.goal is None:
            return None
        away = (motion[:, -1 - self.hold.steps // 2 :, 0] - self.goal).norm(dim=-1)
        return (away <= self.tolerance).flatten(1).all(1).numpy()


def pushes(plant: Plant, sd: Tensor, steps: int, time: float) -> Policy:
    """For each sd, random inputs that change in a few time scales, and so can set a swing going."""
    count, inputs, knots = len(sd), len(plant.limits), 2 + round(steps * plant.step / (3 * time))
    given = sd[:, None, None] * torch.randn(count, inputs, knots, dtype=sd.dtype)
    given = torch.nn.functional.interpolate(given, steps, mode="linear").mT
    state = plant.start.expand(count, steps, -1)
    return Policy(given, state, state.new_zeros(count, steps, inputs, state.shape[2]))


def _own(own: Callable, centre: Plant, metric: Tensor, steps: int, time: float) -> OwnCost:
    """In units of how far random inputs change it."""
    limits, motion = centre.limits, centre.motion

    def function(unit: float, now: Tensor, point: Tensor) -> Tensor:
        return own(now, *motion(point), limits * point[-len(limits) :]).reshape(()) / unit

    paths = centre.follow(pushes(centre, torch.linspace(0, 0.5, 4).to(limits), steps + 1, time))
    raw, times = OwnCost(metric=metric, function=partial(function, 1.0)), torch.arange(steps + 1)
    each = raw.running(centre.step * times.to(limits), torch.cat(paths, -1)[:, 0], URGENCY)
    unit = float(each.std(0).nan_to_num(0, 0).mean())
    return replace(raw, function=partial(function, unit or 1.0))
