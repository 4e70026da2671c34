"""Generalised coordinates q, read from positions ``(member, body, axis, batch)``.

They are in units of the motion's size, and time is in its time scales. A network sees q through
*inputs* that are linear in the positions, so it knows that angles wrap.
"""

import torch
from torch import Tensor

from .batch import mix, turned
from .mechanism import Mechanism


def is_chain(mechanism: Mechanism) -> bool:
    """Whether the rods' angles are coordinates: in the plane, each body hangs from one rod."""
    bodies, rods = mechanism.num_bodies, mechanism._incidence
    planar = mechanism.dim == 2 and mechanism.constraint is None and not mechanism.sliders
    return planar and len(rods) == bodies == int(torch.linalg.matrix_rank(rods))


class Cartesian:
    """The positions themselves.

    :ivar stride: The metres that a unit of the first coordinate moves its body.
    :ivar rest: A configuration amid the motion that the coordinates can reach, ``(body, axis)``.
    """

    def __init__(self, centre: Tensor, length: float, time: float) -> None:
        self.size, self.stride, self.rest = centre.numel(), length, centre
        self._time = time

    def inputs(self, position: Tensor) -> Tensor:
        """``(member, body × axis, batch)``."""
        return ((position - self.rest.unsqueeze(-1)) / self.stride).flatten(1, 2)

    def jacobian(self, position: Tensor) -> Tensor:
        """The inputs' derivatives by q, ``(member, body × axis, coordinate, batch)``."""
        identity = torch.eye(self.size).to(position).unsqueeze(-1)
        return identity.expand(len(position), -1, -1, position.shape[-1])

    def rate(self, position: Tensor, velocity: Tensor) -> Tensor:
        """q̇, ``(member, coordinate, batch)``."""
        return velocity.flatten(1, 2) * (self._time / self.stride)

    def acceleration(self, position: Tensor, rate: Tensor, second: Tensor) -> Tensor:
        """The bodies' acceleration in m/s², given q̇ and q̈."""
        return second.reshape(position.shape) * (self.stride / self._time**2)


class Angles:
    """Each rod's angle from the vertical, with the same methods. The inputs are sine and cosine."""

    def __init__(self, mechanism: Mechanism, centre: Tensor, length: float, time: float) -> None:
        self.size, self._time = mechanism.num_bodies, time
        self._incidence, self._anchor = mechanism._incidence, mechanism._anchor.unsqueeze(-1)
        self._inverse = torch.linalg.inv(self._incidence)
        # The unit of angle, in radians.
        self._swing = (length / mechanism._lengths).clamp(max=1)[:, None, None]
        self.stride = min(length, float(mechanism._lengths[0]))
        self._centre = centre.unsqueeze(-1)
        mean = self._rods(self._centre)
        angle = torch.atan2(mean[:, 1], mean[:, 0])
        self.rest = self._inverse @ (torch.cat([angle.cos(), angle.sin()], 1) + mechanism._anchor)

    def _rods(self, position: Tensor) -> Tensor:
        return mix(self._incidence, position) - self._anchor

    def inputs(self, position: Tensor) -> Tensor:
        return (mix(self._incidence, position - self._centre) / self._swing).flatten(1, 2)

    def jacobian(self, position: Tensor) -> Tensor:
        own = torch.eye(self.size).to(position)[:, None, :, None]
        return (turned(self._rods(position)).unsqueeze(-2) * own).flatten(1, 2)

    def rate(self, position: Tensor, velocity: Tensor) -> Tensor:
        swing = mix(self._incidence, velocity) * (self._time / self._swing)
        return (turned(self._rods(position)) * swing).sum(-2)

    def acceleration(self, position: Tensor, rate: Tensor, second: Tensor) -> Tensor:
        rod, spin = self._rods(position), self._swing * rate.unsqueeze(-2)
        bend = self._swing * second.unsqueeze(-2) * turned(rod) - spin.square() * rod
        return mix(self._inverse, bend) / self._time**2
