"""LQR: the gains that keep a mechanism on a path, and what holds it at the end."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..mechanics.manifold import project
from .plant import Plant
from .policy import Policy
from .riccati import backward

# What an acceleration that is left costs, beside a move away from the goal, in its own time scale.
# With less the mechanism would not rest there, and with more rounding would decide where it does.
_AT_REST = 1e4


@dataclass(frozen=True)
class Hold:
    """The equilibrium next to a goal.

    :param jacobian: That of a step there, as from `Plant.linearise`.
    :param steps: For how many it is watched.
    """

    state: Tensor
    input: Tensor
    jacobian: Tensor
    steps: int


def time_scale(plant: Plant, position: Tensor) -> float:
    """That of the fastest swing or fall about a configuration ``(body, axis)``. It may be ∞."""
    jacobian, size = plant.linearise(*_resting(plant, position, 0 * plant.limits))[1], plant.size
    stiffness = torch.linalg.eigvals(jacobian[size : 2 * size, :size]).abs().max() / plant.step
    return float(stiffness.rsqrt())


def equilibrium(plant: Plant, goal: Tensor, time: float, steps: int) -> Hold:
    """By Gauss–Newton. A learned field is never exactly vertical, so the goal itself may tip."""
    position, steady, size = goal, 0 * plant.limits, plant.size
    for _ in range(4):
        end, jacobian = plant.linearise(*_resting(plant, position, steady))
        rates = torch.cat([jacobian, end[:, None]], 1)[size : 2 * size]
        rates = _AT_REST * time**2 / plant.step * rates
        by_input = rates[:, 2 * size : -1].unflatten(1, (-1, len(steady))).sum(1)
        near = torch.eye(size, size + len(steady)).to(goal)
        matrix = torch.cat([torch.cat([rates[:, :size], by_input], 1), near])
        error = torch.cat([rates[:, -1], (position - goal).flatten()]).nan_to_num(0, 0, 0)
        change = -torch.linalg.pinv(matrix) @ error
        moved = position + change[:size].view_as(goal)
        position = project(plant.flow.mechanism, torch.stack([moved, 0 * moved]))[0]
        steady = steady + change[size:]
    state, given = _resting(plant, position, steady.clamp(-1, 1))
    return Hold(state, steady, plant.linearise(state, given)[1], steps)


def tracking(
    paths: Policy, jacobian: Tensor, metric: Tensor, thrift: Tensor, hold: Hold | None
) -> Policy:
    """The paths with the gains of LQR. Their last step becomes the hold, or else gives no input.

    :param thrift: For each path, the cost of a change of its inputs, beside 1 for its state.
    """
    count, steps, inputs = paths.input.shape
    if hold:  # So far from its end, a gain no longer changes.
        held = hold.jacobian.expand(count, 3 * hold.steps, -1, -1)
        jacobian = torch.cat([jacobian[:, :-1], held], 1)
    weights = metric.repeat(count, 1)
    weights[:, -inputs:] *= thrift[:, None]
    hessian = weights.diag_embed()[:, None].expand(-1, jacobian.shape[1], -1, -1)
    free = hessian.new_full((*hessian.shape[:2], inputs), math.inf)
    gain = backward(jacobian, 0 * hessian[..., 0], hessian, -free, free)[1][:, :steps]
    found = Policy(paths.input.clone(), paths.state.clone(), gain.nan_to_num(0, 0, 0))
    found.input[:, -1] = hold.input.clamp(-1, 1) if hold else 0
    if hold:
        found.state[:, -1] = hold.state
    return found


def _resting(plant: Plant, position: Tensor, steady: Tensor) -> tuple[Tensor, Tensor]:
    flat = position.flatten()
    return torch.cat([flat, 0 * flat, steady.repeat(plant.queue)]), steady
