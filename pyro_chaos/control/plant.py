"""Draws of a learned mechanism under policies: their paths, and the derivatives of a step."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..mechanics.manifold import tangents
from ..models.learned.filtering.flow import Flow
from ..models.learned.parameterisation import Values
from ..models.learned.process_noise import Noise
from .closed_loop import Member, Rows, closed_loop_of
from .policy import Policy

# Of a difference, over the motion's size. A smaller one shows rounding, and a larger one is more
# often spoilt by a change in the integrator's steps.
_NUDGE = 1e-7


@dataclass(frozen=True, eq=False)
class Plant:
    """Mechanisms that a policy may meet, which move in steps of ``step`` seconds.

    :param start: ``(draw, state)``, as for a `Policy`.
    :param force: ``(draw, body × axis)``: the process noise at the start, over its sd.
    :param seeds: Of each draw's process and measurement noise, or None for neither.
    :param process: A factor on the process noise.
    :param fastest: The recorded speed, past which that noise stays as it is. Its growth is often
        fitted to a small swing, and would then swamp a swing-up.
    """

    flow: Flow
    limits: Tensor
    step: float
    values: Values
    start: Tensor
    force: Tensor
    seeds: Tensor | None = None
    process: float = 0.0
    fastest: float = 0.0

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, part: slice) -> "Plant":
        values = {name: x[part] for name, x in self.values.items()}
        seeds = None if self.seeds is None else self.seeds[part]
        start, force = self.start[part], self.force[part]
        return replace(self, values=values, start=start, force=force, seeds=seeds)

    @property
    def size(self) -> int:
        """The numbers in a configuration."""
        return self.force.shape[1]

    @property
    def queue(self) -> int:
        """The earlier steps whose inputs a state holds."""
        return (self.start.shape[1] - 2 * self.size) // len(self.limits)

    def motion(self, state: Tensor) -> Tensor:
        """``(..., 2, body, axis)``."""
        return state[..., : 2 * self.size].unflatten(-1, (2, self.flow.mechanism.num_bodies, -1))

    def follow(
        self, policies: Policy, ceiling: Tensor | None = None, stride: int = 0
    ) -> tuple[Tensor, Tensor]:
        """The states and inputs, ``(policy, draw, step, ...)``, which are NaN after a blow-up.

        :param ceiling: ``(policy,)``: the share of the limits that each may use.
        :param stride: After each so many steps, a path goes on from the policy's own state.
        """
        count, steps = shape = policies.input.shape[:2]
        ceiling = policies.input.new_ones(count) if ceiling is None else ceiling
        first, run = (torch.arange(steps) == 0).repeat(count), closed_loop_of(self.flow)
        alone = (torch.arange(steps) % stride == 0).repeat(count) if stride else first & False
        rows = first, alone, ceiling.repeat_interleave(steps)
        flat, found = Policy(*(x.flatten(0, 1) for x in policies)), []
        for draw in range(len(self)):
            member = Member(*(x[draw] for x in self._members))
            found.append(
                run(member, Rows(*rows, flat, self._luck(draw, steps).repeat(count, 1, 1)))
            )
        state, given = (torch.stack([x[k].unflatten(0, shape) for x in found], 1) for k in range(2))
        return state, given

    def linearise(self, state: Tensor, given: Tensor, draw: int = 0) -> tuple[Tensor, Tensor]:
        """Without noise or dry friction: the next states, and their derivatives
        ``(..., state, state + input)`` along the constraints."""
        size, point = self.size, torch.cat([state, given], -1)[None].flatten(0, -2)
        basis, total = tangents(self.flow.mechanism, self.motion(point)[:, 0]).mT, point.shape[1]
        rest = torch.eye(total).to(point)[2 * size :].expand(len(point), -1, -1)
        moves = [pad(basis, (k * size, total - (k + 1) * size)) for k in range(2)]
        chart, scales = torch.cat([*moves, rest], 1), self.flow.params.scales
        nudges = point.new_full((total,), _NUDGE)
        nudges[:size], nudges[size : 2 * size] = _NUDGE * scales.length, _NUDGE * scales.speed
        points = (point[:, None] + pad(chart * nudges, (0, 0, 1, 0))).flatten(0, 1)
        start, inputs = points.split([state.shape[-1], given.shape[-1]], 1)
        zero, true = points.new_zeros(len(points), 1, 1), torch.ones(len(points), dtype=torch.bool)
        policy = Policy(inputs, start, zero.expand(-1, inputs.shape[1], start.shape[1]))
        rows = Rows(true, true, zero[:, 0, 0] + 2, policy, zero.expand(-1, 3, size))
        ends = closed_loop_of(self.flow)(Member(*(x[draw] for x in self._slippery)), rows)[2]
        ends = ends.unflatten(0, (len(point), -1))
        jacobian = ((ends[:, 1:] - ends[:, :1]).mT @ (chart / nudges)).nan_to_num(0, 0, 0)
        return ends[:, 0].reshape(state.shape), jacobian.reshape(*state.shape, total)

    @cached_property
    def _noise(self) -> Noise:
        return Noise.of(self.values, self.flow.params)

    @cached_property
    def _members(self) -> Member:
        params, noise, queue = self.flow.params, self._noise, self.queue
        # A delay shares an input between two steps, which keeps its impulse and its mean time.
        late = (params.delays(self.values) / self.step).clamp(0, queue).expand(len(self), -1)
        shares = (1 - (late[:, None] - torch.arange(1 + queue)[:, None]).abs()).clamp(min=0)
        # Noise that is held for a step is weakened, so that it diffuses as much as it should.
        half = self.step / noise.time / 2
        kick = self.process * (half.tanh() / half).sqrt() * self.step
        kicks = kick * torch.stack([noise.steady, noise.growing]) * params.scales.speed
        fastest, step = (torch.full_like(half, x) for x in (self.fastest, self.step))
        rest = kicks.T / params.scales.time, fastest, (-2 * half).exp(), step
        theta = self.flow.pack(self.values)
        return Member(self.start, self.force, theta, self.limits * shares, *rest)

    @cached_property
    def _slippery(self) -> Member:
        """Dry friction is a constant force wherever it slips. Where it sticks, its derivative would
        say that the joint can neither fall nor be moved."""
        values = dict(self.values)
        if "friction" in values:
            values["friction"] = pad(values["friction"][..., 1:], (1, 0))
        return self._members._replace(theta=self.flow.pack(values), force=0 * self.force)

    def _luck(self, draw: int, steps: int) -> Tensor:
        if self.seeds is None:
            return self.limits.new_zeros(steps, 3, self.size)
        generator = torch.Generator().manual_seed(int(self.seeds[draw]))
        luck = torch.randn(steps, 3, self.size, generator=generator, dtype=torch.float64)
        luck[:, :2] *= self._noise.sd[draw]
        luck[:, 1] *= self._noise.ratio[draw]
        return luck
