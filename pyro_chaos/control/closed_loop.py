"""One step of a learned mechanism under feedback, and its machine code."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..loops.runner import Runner
from ..mechanics.manifold import project_batch
from ..models.learned.filtering.flow import Flow
from ..models.learned.process_noise import Noise
from ..native.torch_internals import map_leaves
from ..native.unsupported import Unsupported
from ..ode.integrator import Integrator
from .policy import Policy

# A step's error over the motion's size. More would blur a draw's own effect, and less costs time.
_TOLERANCE = 1e-3
# Of the integrator, in one step of a plan. A path that needs more has blown up.
_MOST_STEPS = 100


class Member(NamedTuple):
    """What is fixed along one draw's path.

    :param force: The process noise at the start, over its sd.
    :param mixing: ``(1 + queue, input)``: what acts, from the input just given and those before.
    :param kicks: The process noise's steady and growing change of velocity in a step.
    :param fastest: The rms speed of the bodies beyond which it grows no more.
    :param kept: The share of that noise that outlasts a step.
    """

    start: Tensor
    force: Tensor
    theta: Tensor
    mixing: Tensor
    kicks: Tensor
    fastest: Tensor
    kept: Tensor
    step: Tensor


class Rows(NamedTuple):
    """
    :param first: Whether the step begins a path, at the member's start.
    :param alone: Whether it begins at the policy's own state.
    :param ceiling: The share of the limits that may be used.
    :param luck: ``(3, body × axis)``: the errors of the position and of the velocity that the
        policy sees, and the process noise's standard normal shock.
    """

    first: Tensor
    alone: Tensor
    ceiling: Tensor
    policy: Policy
    luck: Tensor


class ClosedLoop:
    """Called on a member and rows, it gives each row's state, input and next state."""

    def __init__(self, flow: Flow) -> None:
        self._flow, self._scales = flow, flow.params.scales
        self._shape, self._runners = self._scales.centre.shape, dict[int, Runner]()
        self._integrator = Integrator(
            self._field, first_step=1, max_steps=_MOST_STEPS, switches=False
        )

    def __call__(self, member: Member, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
        carry, key = (member.start, member.force, member), len(member.start)
        if key not in self._runners:
            example = map_leaves(lambda x: x[:1], rows)
            try:
                self._runners[key] = Runner(self._step, carry, example)
            except Unsupported as error:
                raise ValueError(
                    f"A plan needs the model in machine code, which cannot be had because {error}"
                ) from None
        return self._runners[key](carry, rows)

    def _step(self, carry: tuple, row: Rows) -> tuple[tuple, tuple[Tensor, ...]]:
        (state, force, member), policy, size = carry, row.policy, self._shape.numel()
        state = policy.state.where(row.alone, member.start.where(row.first, state))
        force, queue = member.force.where(row.first, force), state[2 * size :]
        # Velocities, the process noise and its shock are each made to follow the constraints.
        vectors = torch.stack([state[size : 2 * size], force, row.luck[2]], 1)
        both = torch.stack([state[:size, None].expand_as(vectors), vectors])
        both = project_batch(self._flow.mechanism, both.unflatten(1, self._shape)).flatten(1, 2)
        position, (velocity, along, shock) = both[0, :, 0], both[1].T
        turned = along * (force.square().sum() / (along.square().sum() + 1e-300)).sqrt()
        along = along.where(row.first, turned)
        force = member.kept * along + (1 - member.kept.square()).sqrt() * shock

        state = torch.cat([position, velocity, queue])
        error = state + pad(row.luck[:2].flatten(), (0, len(queue))) - policy.state
        given = (policy.input + policy.gain @ error).clamp(-row.ceiling, row.ceiling)
        recent = torch.cat([given, queue])
        acting = (member.mixing * recent.view_as(member.mixing)).sum(0)

        speed = (velocity.square().sum() / self._shape[0]).sqrt().minimum(member.fastest)
        rate, (steady, growing) = (self._scales.time * speed).expand(self._shape[0]), member.kicks
        kick = Noise(steady, steady, steady, growing, steady, {}).size(rate, self._scales) * force
        end = self._integrator(
            torch.cat([position, (velocity + kick / 2) * self._scales.time]),
            state.new_tensor([0.0, 1.0]),
            args=(member.theta, acting, member.step),
            event_dims=(1, 1, 0),
            rtol=1e-14,
            atol=_TOLERANCE * self._scales.length,
        ).states[1]
        velocity = end[size:] / self._scales.time + kick / 2
        end = torch.cat([end[:size], velocity, recent[: len(queue)]])
        return (end, force, member), (state, given, end)

    def _field(self, t: Tensor, z: Tensor, theta: Tensor, acting: Tensor, step: Tensor) -> Tensor:
        time, (position, rate) = self._scales.time, z.reshape(2, 1, *self._shape, 1)
        acceleration = self._flow.dynamics(theta, acting[None]).acceleration(position, rate / time)
        return step * torch.cat([rate.flatten() / time, acceleration.flatten() * time])


closed_loop_of = lru_cache(maxsize=8)(ClosedLoop)
