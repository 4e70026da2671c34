"""A plan: what it gives while it runs, what it expects, and planning again."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
import xarray as xr
from numpy.typing import ArrayLike
from torch import Tensor

from ..results.forecasts import as_dataset
from ..runtime.caller import warn_user
from .arguments import count_steps
from .diagnostics import warn_if_unlikely
from .plant import Plant
from .policy import EARLY, Policy
from .search import Style, again
from .starts import Plants, Start
from .task import Task

# The first steps, in which a tracker has no estimate yet, so that NaN is not warned of.
_BLIND = 2


@dataclass(frozen=True)
class Setting:
    """What a plan hands to the next.

    :param used: The draws that the first plan was optimised over.
    :param steps: The first plan's.
    """

    plants: Plants
    style: Style
    used: int
    steps: int


class Plan:
    """Inputs, and feedback about the path that they should give. :func:`plan` makes one."""

    def __init__(
        self, setting: Setting, task: Task, start: Start, centre: Plant, policy: Policy
    ) -> None:
        self._setting, self._task, self._start = setting, task, start
        self._centre, self._policy, self._began = centre, policy, task.cost.began
        self._input, self._state, self._gain = (part[0].numpy() for part in policy)
        self._limits, self._shape = centre.limits.numpy(), centre.motion(centre.start).shape[2:]
        self._queue = centre.start[0, 2 * centre.size :].view(centre.queue, len(self._limits))
        self._given = {-1 - k: given for k, given in enumerate(self._queue.numpy())}

    def __repr__(self) -> str:
        steps, chance = self._task.steps, self.success_probability
        return f"Plan({steps} steps of {self._centre.step:g} s, success_probability={chance:.2f})"

    def act(self, time: float, position: ArrayLike, velocity: ArrayLike) -> np.ndarray:
        """The input to give now, ``(actuator,)``, within the limits. Call it once in each step.

        After the duration it holds the goal. Without a goal it then gives zeros. If an actuator has
        a delay, it remembers the inputs that it gave, since they have yet to act.

        :param time: Seconds since the first plan's start.
        :param position: ``(body, axis)``, as measured or from a tracker; so is ``velocity``.
            With NaN in either, as at a tracker's first frame, there is no feedback.
        """
        k, part = self._place(time)
        position, velocity = np.asarray(position, float), np.asarray(velocity, float)
        state = np.concatenate([position, velocity, *self._before(k)], None)
        if not position.shape == velocity.shape == self._shape or np.isinf(state).any():
            raise ValueError(
                f"position and velocity must have the shape (body, axis) = {tuple(self._shape)}, "
                f"and no infinity. They are {position.tolist()} and {velocity.tolist()}."
            )
        row, ahead = min(k, self._task.steps), min(k + 1, self._task.steps)
        planned = (1 - part) * self._state[row] + part * self._state[ahead]
        if np.isnan(state).any():
            state = planned
            if k >= _BLIND:
                warn_user(
                    "act was given NaN for the state, and so gives the planned input without "
                    "feedback. Check the sensor, or feed it from posterior.tracker().",
                    UserWarning,
                )
        given = (self._input[row] + self._gain[row] @ (state - planned)).clip(-1, 1)
        if len(self._queue):
            self._given[k] = given
            if k > 2 * len(self._queue):
                self._given.pop(k - 1 - len(self._queue), None)
        return self._limits * given

    @torch.no_grad()
    def replan(self, time: float, start: Any, *, duration: float | None = None) -> "Plan":
        """A new plan from a new start, by one iteration from this one on the posterior's centre.

        It keeps the first plan's clock. Its forecast and its chance are found when asked for.

        :param time: Seconds since the first plan's start.
        :param start: As for :func:`plan`.
        :param duration: From now. By default a goal keeps its time of arrival, and your own cost
            looks as far ahead as before.
        """
        setting, task, step = self._setting, self._task, self._centre.step
        k, part = self._place(time)
        steps, cost = task.steps, replace(task.cost, began=float(time))
        if duration is not None:
            steps = count_steps(duration, step)
            cost = cost.ending(steps * step)
        elif task.goal is not None:
            steps = max(task.steps - k, math.ceil(setting.steps / 4))
        task = replace(task, cost=cost, steps=steps)
        start = Start.read(start, setting.plants.posterior)
        queue = start.queue(len(self._queue), step, self._centre.limits)
        queue = torch.tensor(np.array(self._before(k))) if queue is None else queue
        centre = setting.plants.centre(start.trusted(), queue)
        shifted = self._policy.at(k + part + torch.arange(steps + 1).double())
        policy, style = again(centre, task, shifted, setting.style)
        return Plan(replace(setting, style=style), task, start, centre, policy)

    @cached_property
    def input(self) -> xr.DataArray:
        """The inputs if all goes as expected, ``(time, actuator)``. Each acts for one step."""
        times = (self._began + self._centre.step * np.arange(self._task.steps)).round(12)
        given = self._limits * self._input[:-1].clip(-1, 1)
        return xr.DataArray(given, {"time": times}, ("time", "actuator"), "input")

    @cached_property
    def forecast(self) -> xr.Dataset:
        """The motion under :meth:`act` at the end of each step, for draws that had no part in the
        plan. It is laid out as :meth:`Posterior.forecast`'s, with each draw's ``input`` over that
        step and its ``success``."""
        draws, state, given, success = self._outcome
        steps = self._task.steps
        paths = draws.motion(state[:, None, 1 : steps + 1]).movedim(3, 0).numpy()
        ahead, now = draws.step * np.arange(1, steps + 1), np.array([self._start.time])
        found = as_dataset(paths, ahead, now, xr.Dataset())
        dims = "draw", "trajectory", "horizon", "actuator"
        found["input"] = dims, self._limits * given[:, None, :steps].numpy()
        if success is not None:
            found["success"] = "draw", success
        return found.assign_attrs(self._setting.plants.posterior._attrs(), observation_noise=0)

    @cached_property
    def success_probability(self) -> float:
        """The share of the forecast's draws that succeed, or NaN if success has no definition."""
        if (success := self._outcome[3]) is None:
            return math.nan
        expected = (x[0] for x in self._centre.follow(self._task.whole(self._policy)))
        reached = bool(self._task.succeeded(self._centre, *expected))
        warn_if_unlikely(chance := float(success.mean()), self._task, self._centre.step, reached)
        return chance

    @cached_property
    def _outcome(self) -> tuple[Plant, Tensor, Tensor, np.ndarray | None]:
        draws = self._setting.plants.draws(self._start, self._queue, self._setting.used)[1]
        state, given = (x[0] for x in draws.follow(self._task.whole(self._policy)))
        return draws, state, given, self._task.succeeded(draws, state, given)

    def _place(self, time: float) -> tuple[int, float]:
        """The step that a time is in, and the share of it that has passed."""
        steps = (float(time) - self._began) / self._centre.step
        if not -EARLY <= steps < math.inf:
            raise ValueError(
                f"time is {time!r}, but this plan begins at {self._began:g}. Give the seconds "
                "since the first plan's start."
            )
        return (k := int(steps + EARLY)), steps - k

    def _before(self, k: int) -> list[np.ndarray]:
        """The inputs of the steps before, or what was planned for those that `act` did not see."""
        planned = self._state[min(k, self._task.steps), 2 * self._centre.size :]
        each = planned.reshape(self._queue.shape)
        return [self._given.get(k - 1 - j, given) for j, given in enumerate(each)]
