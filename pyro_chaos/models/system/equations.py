"""A system's motion, for batches of values of its unknown parameters."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...mechanics.drive import driven
from ...mechanics.dynamics import Dynamics
from ...mechanics.friction import Friction
from ...mechanics.manifold import project
from ...mechanics.simulation import flat_equations
from ...mechanics.systems.system import System
from ...ode.solve import solve
from .windows import SystemWindows

#: As a share of the motion's size, in each step.
TOLERANCE = 1e-7
# The time scales in which dry friction stops a slow slip. More would bias the path, and with less
# its gradient is too rough for a sampler.
_RELAXATION = 0.003


@dataclass(frozen=True)
class Equations:
    """
    :param ranks: Each unknown's dimensions, in the order of the values. Any friction is last.
    :param time: The motion's time scale.
    """

    system: System
    ranks: dict[str, int]
    friction: Friction | None
    time: float

    def dynamics(self, *values: Tensor, input: Tensor | None = None) -> Dynamics:
        given = zip(self.ranks, values[:-1] if self.friction else values, strict=False)
        own = self.system._with(dict(given))
        dynamics = self.system._dynamics_at(own, input, _RELAXATION * self.time)
        if self.friction is None:
            return dynamics
        return dynamics.plus(partial(self.friction.force, values[-1][None]))

    def paths(self, windows: SystemWindows, values: list[Tensor], offset: Tensor) -> Tensor:
        """``(..., window, frame, 2, body, axis)``, from moves along ``windows.chart``."""
        values = [
            # Predictive(parallel=True) leaves out the windows' dimension where there is an event.
            value.unsqueeze(-rank - 1) if value.dim() == rank + 1 else value
            for value, rank in zip(values, self.ranks.values(), strict=True)
        ]
        shape, origin, unit = windows.guess.shape[1:], windows.origin, windows.unit
        near = windows.guess.flatten(1) + (windows.chart * offset.unsqueeze(-2)).sum(-1)
        start = self.project(near.unflatten(-1, shape), values)
        if windows.time.shape[1] == 1:
            return start.unsqueeze(-4)
        vector_field, _ = flat_equations(self.system.mechanism, self.dynamics)
        if self.system.mechanism.sliders:  # Or solve would chase the rounding across a rail.
            origin = origin - unit
        first, jumps = driven((start.flatten(-3) - origin) / unit, windows.drive)
        inputs = 0, first.shape[-1] - len(unit)
        origin, unit = pad(origin, inputs), pad(unit, inputs, value=1.0)

        def field(t: Tensor, z: Tensor, *values: Tensor) -> Tensor:
            return vector_field(t, origin + unit * z, *values) / unit

        z = solve(
            field,
            first,
            windows.time - windows.time[:, :1],
            args=tuple(values),
            event_dims=tuple(self.ranks.values()),
            jumps=jumps,
            # Dry friction is continuous, but steep enough to be taken for a jump.
            switches="dry_friction" not in self.system._loads,
            rtol=TOLERANCE,
            atol=TOLERANCE,
        )
        return (origin + unit * z)[..., : shape.numel()].unflatten(-1, shape)

    def project(self, state: Tensor, values: list[Tensor]) -> Tensor:
        """States ``(..., window, 2, body, axis)``, moved onto the rods that ``values`` give."""

        def one(state: Tensor, *values: Tensor) -> Tensor:
            return project(self.dynamics(*values).mechanism, state)

        parts = list(zip([state, *values], [3, *self.ranks.values()], strict=True))
        batches = [x.shape[: x.dim() - rank] for x, rank in parts]
        if not any(batches[1:]):
            return one(state, *values)
        batch = torch.broadcast_shapes(*batches)
        events = [(x, x.shape[x.dim() - rank :]) for x, rank in parts]
        flat = [x.expand(batch + event).reshape(-1, *event) for x, event in events]
        return torch.vmap(one)(*flat).unflatten(0, batch)
