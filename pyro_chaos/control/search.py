"""Many paths for the posterior's centre, and the one of them that serves its draws best."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .feedback import tracking
from .ilqr import improve
from .plant import Plant
from .policy import Policy
from .task import Task

# The shares of the limits that a path may use, and the least weights of its distance from the goal.
# A low share leaves more to the feedback, and a high weight leaves more time, if either can be had.
_CEILINGS, _HURRIES = (0.6, 0.8, 1.0), (0.01, 0.3)
# Random starts for each pair of those, and their iterations. With fewer, a swing-up is missed more
# often. More only cost time.
_STARTS, _ITERATIONS = 2, 40
# The costs of feedback that are tried. With less it amplifies noise, and with more it is slack.
_THRIFTS = (0.03, 0.3, 3.0)
# The steps of the search, unless the mechanism needs more. Fewer could not time the pushes.
_COARSE = 50


class Style(NamedTuple):
    """What tells one search from another, each ``(policy,)``. See `improve` and `tracking`."""

    ceiling: Tensor
    hurry: Tensor
    thrift: Tensor


def search(centre: Plant, draws: Plant, task: Task) -> tuple[Policy, Style]:
    """A batch of one. It uses torch's global generator."""
    stride = max(min(task.steps // _COARSE, int(task.time / 2 / centre.step)), 1)
    coarse, steps = replace(centre, step=stride * centre.step), math.ceil(task.steps / stride)
    settings = (centre.limits.new_tensor(x) for x in (_CEILINGS, _HURRIES))
    ceiling, hurry = torch.cartesian_prod(*settings).repeat(_STARTS, 1).T
    paths = _pushes(coarse, task, ceiling, steps + 1)
    paths = improve(coarse, task.cost, paths, ceiling, hurry, _ITERATIONS, 1.0)[0]

    paths = _refilled(centre, paths.at(torch.arange(task.steps + 1) / stride))
    jacobian = centre.linearise(paths.state, paths.input)[1]
    paths = tracking(paths, jacobian, task.cost.metric, 0 * ceiling + 1, task.hold)
    paths, _, jacobian = improve(centre, task.cost, paths, ceiling, hurry, 3, 0.1)

    own = torch.arange(len(ceiling)).repeat(len(_THRIFTS))
    thrift = ceiling.new_tensor(_THRIFTS).repeat_interleave(len(ceiling))
    policies = tracking(paths.pick(own), jacobian[own], task.cost.metric, thrift, task.hold)
    best = _best(policies, draws, task)
    return policies.pick(best), Style(ceiling[own[best]], hurry[own[best]], thrift[best])


def again(centre: Plant, task: Task, policy: Policy, style: Style) -> Policy:
    """One more iteration, from where the centre now starts."""
    path, _, jacobian = improve(centre, task.cost, policy, style.ceiling, style.hurry, 1, 0.1)
    return tracking(path, jacobian, task.cost.metric, style.thrift, task.hold)


def _pushes(plant: Plant, task: Task, ceiling: Tensor, steps: int) -> Policy:
    """Random inputs that change in a few time scales, and so can set a swing going."""
    count, inputs = len(ceiling), len(plant.limits)
    knots = 2 + round(steps * plant.step / (3 * task.time))
    pushes = torch.randn(count, inputs, knots, dtype=torch.float64) * ceiling[:, None, None] / 2
    pushes = torch.nn.functional.interpolate(pushes, steps, mode="linear").mT
    state = plant.start.expand(count, steps, -1)
    return Policy(pushes, state, state.new_zeros(count, steps, inputs, state.shape[2]))


def _refilled(plant: Plant, paths: Policy) -> Policy:
    """With the earlier inputs in each state, once the steps have changed."""
    size, inputs = 2 * plant.size, len(plant.limits)
    state = paths.state.clone()
    for k in range(plant.queue):
        state[:, k + 1 :, size + k * inputs : size + (k + 1) * inputs] = paths.input[:, : -k - 1]
    return paths._replace(state=state)


def _best(policies: Policy, draws: Plant, task: Task) -> Tensor:
    """Successive halving: the better half of the policies goes on to twice the draws."""
    left, seen = torch.arange(len(policies.input)), 0
    risk = draws.limits.new_zeros(len(left))
    while len(left) > 1 and seen < len(draws):
        more = draws[seen : max(2 * seen, 4)]
        risk = risk + task.risks(more, *more.follow(task.whole(policies.pick(left))))[0].sum(1)
        risk, kept = risk.topk(math.ceil(len(left) / 2), largest=False)
        left, seen = left[kept], seen + len(more)
    return left[:1]
