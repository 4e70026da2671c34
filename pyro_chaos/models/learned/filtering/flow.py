"""A learned model's motion from one frame to the next, on the integrator."""

from dataclasses import replace

import torch
from torch import Tensor

from ....density.flat import split
from ....mechanics.dynamics import Dynamics
from ....mechanics.manifold import project_batch
from ....ode.integrator import Integrator
from ..camera import Camera
from ..parameterisation import Parameterisation, Values

# A step's error over the noise. More would show in exact data, where it does not average out.
_SHARE_OF_NOISE = 0.1
# The largest error of a step, over the motion's size. More would spoil the derivatives.
_ROUGHEST = 1e-4
# For noise below this share of the motion's size, the method of higher order is the cheaper.
_FINE = 1e-4
# Between two frames. A path that needs more has blown up.
_MOST_STEPS = 200
# The most relaxation times of dry friction in an interval. A stuck joint shows no error, so steps
# grow past their stable length, which the derivatives do not survive. Fewer would blur each stop.
_STABLE = 3.0


class Flow:
    """States are ``(batch, 2, body × axis)``: positions, and velocities times the time scale.

    ``theta`` is ``(batch, size)``, the values of the sites that act on the motion.

    :param network: Whether the network's hidden layers act. Without them the code is far faster.
    """

    def __init__(self, params: Parameterisation, network: bool) -> None:
        self.params, self.mechanism = params, params.mechanism
        self._shapes = params.moving(network)
        #: Whether the lengths, and so ``theta``, differ between runs.
        self.by_run = bool(params.camera and "lengths" in params.camera.by_run)
        if self.by_run:
            self._shapes["lengths"] = self._shapes["lengths"][1:]
        self._size = sum(shape.numel() for shape in self._shapes.values())
        fine = params.scales.noise < _FINE * params.scales.length
        self._integrator, self._rough = (
            Integrator(
                self._field,
                project=self._projection if self.mechanism._num_constraints else None,
                method=method,
                first_step=1,
                max_steps=_MOST_STEPS,
                switches=False,
            )
            for method in ("dop853" if fine else "dopri5", "dopri5")
        )

    @property
    def camera(self) -> Camera:
        """Of a model that has one."""
        assert self.params.camera is not None
        return self.params.camera

    def pack(self, values: Values) -> Tensor:
        """``(member, size)``, or else ``(member, run, size)`` if it is :attr:`by_run`."""
        parts = {name: values[name].reshape(len(values[name]), -1) for name in self._shapes}
        if self.by_run:
            runs = values["lengths"].shape[1]
            parts = {name: x[:, None].expand(-1, runs, -1) for name, x in parts.items()}
            parts["lengths"] = values["lengths"]
        return torch.cat([*parts.values()], -1)

    def dynamics(self, theta: Tensor, input: Tensor | None = None) -> Dynamics:
        """Of one member's ``theta``, or of several end to end, under the inputs that act now."""
        return self.params.declared(self._values(theta), input)

    def advance(
        self,
        state: Tensor,
        interval: Tensor,
        theta: Tensor,
        noise: Tensor | None,
        tangents: Tensor | None,
        input: Tensor | tuple[()] = (),
    ) -> tuple[Tensor, Tensor]:
        """The states after the intervals, and the changes ``(batch, change, 2, body × axis)``.

        Time and state are scaled, so that the same code serves every interval and tolerance.

        :param noise: The sd of the frames, or None for a rough path.
        :param input: For a driven model, the `Inputs.moments` of each interval.
        """
        driving = [input] if isinstance(input, Tensor) else []
        unit = torch.full_like(interval, _ROUGHEST * self.params.scales.length)
        unit = unit if noise is None else unit.minimum(_SHARE_OF_NOISE * noise.detach())
        found = (self._integrator if noise is not None else self._rough)(
            state.flatten(1) / unit[:, None],
            state.new_tensor([0.0, 1.0]),
            args=(theta, interval, unit, *driving),
            event_dims=(1, 0, 0, 3)[: 3 + len(driving)],
            rtol=1e-14,
            atol=1.0,
            tangents=None if tangents is None else tangents.flatten(2),
        )
        end = (found.states[:, 1] * unit[:, None]).reshape(state.shape)
        return end, end if found.tangents is None else found.tangents[:, 1].unflatten(2, (2, -1))

    def project(self, state: Tensor, iterations: int) -> Tensor:
        points = self.as_points(state).contiguous()
        return project_batch(self.mechanism, points, iterations).movedim(-1, 0).flatten(2)

    def in_si(self, state: Tensor) -> Tensor:
        """``(..., 2, body, axis)`` in metres and seconds."""
        units = state.new_tensor([[1.0], [self.params.scales.time]])
        return (state / units).unflatten(-1, (self.mechanism.num_bodies, -1))

    def as_points(self, vectors: Tensor) -> Tensor:
        """``(batch, ..., body × axis)`` as ``(..., body, axis, batch)``."""
        return vectors.unflatten(-1, (self.mechanism.num_bodies, -1)).movedim(0, -1)

    def _values(self, theta: Tensor) -> Values:
        return split(theta.reshape(-1, self._size), self._shapes)

    def _field(
        self, t: Tensor, z: Tensor, theta: Tensor, interval: Tensor, unit: Tensor, *moments: Tensor
    ) -> Tensor:
        time, input = self.params.scales.time, None
        position, velocity = self.as_points(z.reshape(1, 2, 1, -1) * unit)
        for constant, slope in moments:
            mean, rise = constant + slope * self.params.delays(self._values(theta))
            input = (mean + rise * (t - 0.5))[None]
        dynamics = self.dynamics(theta, input)
        if train := dynamics.drivetrain:
            relaxation = (interval / _STABLE).clamp(min=train.relaxation)
            dynamics.drivetrain = replace(train, relaxation=relaxation)
        acceleration = dynamics.acceleration(position, velocity / time)
        rates = [
            z[len(z) // 2 :] * (interval / time),
            acceleration.flatten() * (interval * time / unit),
        ]
        return torch.cat(rates)

    def _projection(
        self, t: Tensor, z: Tensor, theta: Tensor, interval: Tensor, unit: Tensor, *moments: Tensor
    ) -> Tensor:
        return self.project(z.reshape(1, 2, -1) * unit, 1).flatten() / unit
