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
from .task import URGENCY, Task, pushes

# A start for each combination of: the share of the limits that a path may use, the first weight of
# its distance from the goal, and the sd of its first inputs over that share. Low values give gentle
# paths with input in reserve, but may never leave the start. High ones saturate, and set off chaos.
_CEILINGS, _URGENCIES, _PUSHES = (0.5, 0.75, 1.0), (4.0, 16.0, 64.0), (0.2, 0.6)
# The iterations before the worse half is dropped, and after it. With fewer, paths end short of the
# goal, and more only cost time.
_FIRST, _LATER = 20, 30
# The factor on the weights in a second search, if the first falls short. With less it would do so
# too, and with more it would be slow to converge.
_HARDER = 8.0
# The costs of feedback that are tried. With less it amplifies noise, and with more it is slack.
_THRIFTS = (0.03, 0.3, 3.0)
# The range of the damping that one plan hands to the next. Outside it, a knock would find the
# steps too long or too short for many plans to come.
_DAMPINGS = 0.01, 10.0
# The steps of the search, unless the mechanism needs more. Fewer could not time the pushes.
_COARSE = 50


class Style(NamedTuple):
    """What tells one search from another, each ``(policy,)``. See `improve` and `tracking`."""

    ceiling: Tensor
    urgency: Tensor
    thrift: Tensor
    damping: float = 0.1


def search(centre: Plant, draws: Plant, task: Task) -> tuple[Policy, Style]:
    """A batch of one. It uses torch's global generator."""
    paths, ceiling, urgency = _coarse(centre, task, 1.0)
    if task.falls_short(centre, paths.state):
        paths, ceiling, urgency = _coarse(centre, task, _HARDER)
    jacobian = centre.linearise(paths.state, paths.input)[1]
    paths = tracking(paths, jacobian, task.cost.metric, 0 * ceiling + 1, task.hold)
    paths, _, jacobian = improve(centre, task.cost, paths, ceiling, urgency, 3, 0.1)

    own = torch.arange(len(ceiling)).repeat(len(_THRIFTS))
    thrift = ceiling.new_tensor(_THRIFTS).repeat_interleave(len(ceiling))
    policies = tracking(paths.pick(own), jacobian[own], task.cost.metric, thrift, task.hold)
    best = _best(policies, draws, task)
    return policies.pick(best), Style(ceiling[own[best]], urgency[own[best]], thrift[best])


def again(centre: Plant, task: Task, policy: Policy, style: Style) -> tuple[Policy, Style]:
    """One more step of iterative LQR, from where the centre now starts."""
    ceiling, urgency, thrift, damping = style
    path, found, jacobian = improve(centre, task.cost, policy, ceiling, urgency, 1, damping, 1)
    style = style._replace(damping=float(found.clamp(*_DAMPINGS)))
    return tracking(path, jacobian, task.cost.metric, thrift, task.hold), style


def _coarse(centre: Plant, task: Task, factor: float) -> tuple[Policy, Tensor, Tensor]:
    """Paths that are found in long steps, at the plan's own, with their ceilings and urgencies."""
    stride = max(min(task.steps // _COARSE, int(task.time / 2 / centre.step)), 1)
    plant, steps = replace(centre, step=stride * centre.step), math.ceil(task.steps / stride)
    settings = (centre.limits.new_tensor(x) for x in (_CEILINGS, _URGENCIES, _PUSHES))
    ceiling, urgency, push = torch.cartesian_prod(*settings).T
    paths = pushes(plant, push * ceiling, steps + 1, task.time)
    paths = improve(plant, task.cost, paths, ceiling, factor * urgency, _FIRST, 1.0)[0]
    risk = task.risks(plant, paths.state[:, None], paths.input[:, None])[0][:, 0]
    kept = risk.argsort()[: len(risk) // 2]
    ceiling, urgency = ceiling[kept], factor * URGENCY.expand(len(kept))
    paths = improve(plant, task.cost, paths.pick(kept), ceiling, urgency, _LATER, 1.0)[0]
    return _filled(centre, paths, task.steps, stride), ceiling, urgency


def _filled(plant: Plant, paths: Policy, steps: int, stride: int) -> Policy:
    """Paths in long steps, with the states between them and without their gains."""
    given, state, gain = paths.at(torch.arange(steps + 1) / stride)
    earlier = state[..., 2 * plant.size :].unflatten(-1, (plant.queue, len(plant.limits)))
    for k in range(plant.queue):
        earlier[:, k + 1 :, k] = given[:, : -k - 1]
    state = plant.follow(Policy(given, state, 0 * gain), stride=stride)[0][:, 0]
    return Policy(given, state.nan_to_num(), 0 * gain)


def _best(policies: Policy, draws: Plant, task: Task) -> Tensor:
    """Successive halving: the better half of the policies goes on to twice the draws."""
    left, seen = torch.arange(len(policies.input)), 0
    risk = draws.limits.new_zeros(len(left))
    while len(left) > 1 and seen < len(draws):
        more = draws[seen : max(2 * seen, 8)]
        risk = risk + task.risks(more, *more.follow(task.whole(policies.pick(left))))[0].sum(1)
        risk, kept = risk.topk(math.ceil(len(left) / 2), largest=False)
        left, seen = left[kept], seen + len(more)
    return left[:1]
