"""Friction that can only remove energy.

A *channel* is a motion u that is linear in the velocities, u = B v: a body's velocity through the
air, or a joint's rate of turning. It meets the force

    f = −Bᵀ u (dry / √(|u|² + ε²) + viscous + air |u|),

whose power f · v = −|u|² (…) is never positive while the coefficients are. That dry friction creeps
under any load, so sliders and joints in the plane can leave theirs to a `Drivetrain`, which sticks.
"""

import torch
from torch import Tensor

from .drivetrain import places
from .joints import Joints
from .mechanism import Mechanism

LAWS = ("dry", "viscous", "air")
# ε as a share of the typical speed. Sharper dry friction would make the equations stiff.
_SMOOTHING = 0.03


class Friction:
    """The channels of a mechanism, for motion of a typical ``speed`` over a typical ``length``."""

    def __init__(self, mechanism: Mechanism, *, speed: float, length: float) -> None:
        self._mechanism, self._joints = mechanism, Joints(mechanism)
        self._speed, self._length = speed, length
        self.channels = [f"body {k}" for k in range(mechanism.num_bodies)] + self._joints.names

    def units(self) -> Tensor:
        """Coefficients ``(channel, law)`` that give about a unit force at the typical speed."""
        bodies = self._mechanism.num_bodies
        lever = torch.ones(len(self.channels), 1, dtype=torch.float64)
        lever[bodies:] = self._length
        return lever * (lever / self._speed) ** torch.arange(len(LAWS))

    def repeated(self) -> list[int]:
        """The bodies whose channel is the same motion as a pivot's that can stick."""
        return [body for body, *_ in self._mechanism.pivots if self._mechanism.dim == 2]

    def force(self, coefficients: Tensor, position: Tensor, velocity: Tensor) -> Tensor:
        """The force on a batch of points, for coefficients ``(member, channel, law)``."""
        bodies = self._mechanism.num_bodies
        force = -_resist(coefficients[:, :bodies], velocity, self._speed)
        if not self._joints.names:
            return force
        turning = self._joints.rates(position, velocity)
        torque = _resist(coefficients[:, bodies:], turning, self._speed / self._length)
        return force - self._joints.force(position, torque)

    def sticking(self, coefficients: Tensor) -> tuple[Tensor, Tensor]:
        """The coefficients without the dry friction that can stick, and that for a `Drivetrain`."""
        own = list(places(self._mechanism))
        rest = torch.ones(coefficients.shape[1:]).to(coefficients)
        rest[own, 0] = 0
        return coefficients * rest, coefficients[:, own, 0]


def _rate(motion: Tensor, typical: float) -> Tensor:
    return (motion.square().sum(-2, keepdim=True) + (_SMOOTHING * typical) ** 2).sqrt()


def _resist(coefficients: Tensor, motion: Tensor, typical: float) -> Tensor:
    dry, viscous, air = coefficients[..., None, None].unbind(2)
    rate = _rate(motion, typical)
    return motion * (dry / rate + torch.addcmul(viscous, air, rate))
