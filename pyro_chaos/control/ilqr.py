"""Iterative LQR (Li and Todorov, 2004) on one mechanism, for a batch of paths."""

import torch
from torch import Tensor

from .costs import Cost
from .plant import Plant
from .policy import Policy
from .riccati import backward

# What a failed step multiplies the damping by, and what a good one divides it by. Nearer 1, more
# steps go on finding it. Further off, it is seldom right.
_UP, _DOWN = 6.0, 3.0
# A path is done when its damping passes this, or when a lightly damped step gains less than this
# share of its cost. Stopping later costs time, and sooner leaves it short of the goal.
_STUCK, _SETTLED = 1e3, 1e-3


def improve(
    plant: Plant,
    cost: Cost,
    policies: Policy,
    ceiling: Tensor,
    urgency: Tensor,
    iterations: int,
    damping: float,
    tries: int = 3,
) -> tuple[Policy, Tensor, Tensor]:
    """Follow the policies, and lower their costs.

    A step is damped by a cost on how far it moves the path, which unlike a shorter step also
    holds an unstable motion near where it was linearised.

    :param ceiling: For each policy, the share of the limits that it may use.
    :param urgency: For each, as for `Cost.running`.
    :param tries: The steps that an iteration may try.
    :return: Policies along the new paths, their dampings, and their last `Plant.linearise`.
    """
    state, given = (x[:, 0].nan_to_num() for x in plant.follow(policies, ceiling))
    times, metric = plant.step * torch.arange(state.shape[1]).to(state), cost.metric.diag()
    least, gain = cost.total(times, state, given, urgency), policies.gain.clone()
    dampings, active = torch.full_like(least, damping), torch.ones_like(least, dtype=torch.bool)
    jacobian = state.new_zeros(*state.shape, len(metric))
    for _ in range(iterations):
        if not len(own := active.nonzero()[:, 0]):
            break
        jacobian[own] = plant.linearise(state[own], given[own])[1]
        gradient, hessian = cost.expand(times, state[own], given[own], urgency[own])
        for _ in range(tries):
            room, before = ceiling[own, None, None], least[own]
            damped = hessian + dampings[own, None, None, None] * metric
            bounds = -room - given[own], room - given[own]
            change, feedback = backward(jacobian[own], gradient, damped, *bounds)
            trial = Policy(given[own] + change, state[own], feedback)
            path, used = (x[:, 0] for x in plant.follow(trial, ceiling[own]))
            better = (found := cost.total(times, path, used, urgency[own])) < before
            for kept, new in ((state, path), (given, used), (gain, feedback), (least, found)):
                kept[own[better]] = new[better]
            small = _SETTLED * found.abs().clamp(max=1) / (1 + dampings[own])
            dampings[own] *= torch.where(better, 1 / _DOWN, _UP)
            active[own] = ~(better & (before - found < small)) & (dampings[own] < _STUCK)
            own, gradient, hessian = own[~better], gradient[~better], hessian[~better]
            if not len(own):
                break
    return Policy(given, state, gain), dampings, jacobian
