"""From a posterior to a plan. `plan` takes the steps in order.

1. `Task.of` finds the equilibrium at the goal, and scales the cost by the mechanism.
2. `search` runs iterative LQR from many starts on the posterior's centre, and picks by the draws.
3. `refine` improves that policy's inputs and gains over the draws, in closed loop.
4. `Plan` judges it on other draws.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from pyro import poutine

from ..density.model import torch_seed
from ..learning.posterior import Posterior
from ..runtime.limits import check_count
from . import arguments
from .diagnostics import warn_if_unseen
from .plan import Plan, Setting
from .plant import Plant
from .policy import Policy
from .robust import refine
from .search import search
from .starts import Plants, Start
from .task import Task


def plan(
    posterior: Posterior,
    start: Any,
    goal: ArrayLike | None = None,
    *,
    duration: float,
    step: float,
    limits: ArrayLike,
    cost: Callable | None = None,
    tolerance: float | None = None,
    success: Callable | None = None,
    num_samples: int = 32,
    seed: int = 0,
) -> Plan:
    """Find inputs and feedback that take a driven mechanism to a goal, and hold it there.

    They are optimised over draws of the posterior. It warns if their chance of success is below
    0.8, or if they go where the data never went.

    :param start: One history, as for :meth:`Posterior.forecast`. It may also be what a tracker's
        ``update`` returned, or an exact ``(position, velocity)``.
    :param goal: A ``(body, axis)`` configuration, to be at rest in after ``duration`` seconds.
    :param step: The seconds for which each input is held.
    :param limits: The largest size of an input: one number, or one for each actuator.
    :param cost: Your own, whose mean over time is minimised in place of the distance from a goal:
        a torch function ``cost(time, position, velocity, input)`` of one moment.
    :param tolerance: A draw succeeds if every body stays within so many metres of its goal through
        the second half of the hold, which lasts at least half the duration. The default is a
        quarter of the longest rod.
    :param success: Your own test, ``success(time, position, velocity, input)``, of NumPy arrays
        along one draw's whole path.
    :param num_samples: The draws to optimise over. With 1, the plan is for the best fit alone.
    """
    params, steps = arguments.checked_model(posterior), arguments.count_steps(duration, step)
    if goal is None and cost is None:
        raise ValueError("A plan needs something to aim for. Give a goal, or your own cost=.")
    bounds = arguments.checked_limits(limits, params.num_inputs)
    begin = Start.read(start, posterior)
    target = None if goal is None else arguments.checked_goal(goal, params)
    if tolerance is not None:
        arguments.check_positive("tolerance", tolerance, "metres")
    arguments.check_functions(cost=cost, success=success)
    check_count("num_samples", num_samples, 1, 1000)
    plants = Plants(posterior, bounds, float(step), seed)
    queue = begin.queue(plants.queue, step, bounds)
    queue = bounds.new_zeros(plants.queue, len(bounds)) if queue is None else queue
    with torch_seed(np.random.default_rng([seed, 1])), poutine.block(), torch.no_grad():
        centre = plants.centre(begin, queue)
        draws = plants.draws(begin, queue, num_samples)[0] if num_samples > 1 else centre
        if cost is not None:
            arguments.check_cost(cost, centre.motion(centre.start)[0], bounds)
        task = Task.of(centre, steps, target, cost, tolerance, success)
        policy, style = search(centre, draws, task)
        policy = _centred(centre, refine(draws, task, policy) if num_samples > 1 else policy)
    found = Plan(Setting(plants, style, num_samples, steps), task, begin, centre, policy)
    given = torch.tensor(found.input.values)
    warn_if_unseen(centre.motion(policy.state[0]), given, posterior._windows, task)
    _ = found.success_probability
    return found


def _centred(centre: Plant, policy: Policy) -> Policy:
    """The same feedback law, written about the path that it gives the centre."""
    state = centre.follow(policy)[0][:, 0]
    state = state.where(state.isfinite(), policy.state)
    state[:, -1] = policy.state[:, -1]
    given = policy.input + (policy.gain @ (state - policy.state)[..., None])[..., 0]
    return Policy(given, state, policy.gain)
