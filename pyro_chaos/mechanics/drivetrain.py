"""Loads at joints and sliders that depend on the acceleration: rotors, and friction that sticks.

Each has a rate w = B v, and meets a force Bᵀτ. A rotor of inertia I gives τ = −I ẇ. Dry friction
gives the τ that holds the load, plus that which stops w in the relaxation time, within ±μ. So it is
exactly μ in a slip, and nothing creeps under a lesser load.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .batch import solve
from .joints import Joints
from .mechanism import Mechanism

_TINY = 1e-100


@dataclass(frozen=True)
class Drivetrain:
    """Its *places* are the sliders, and then, in the plane, the joints.

    :param rotor: I in kg m² or kg, ``(member, place)``, if any place has a rotor.
    :param dry: μ in N m or N, ``(member, place)``, if there is dry friction.
    :param relaxation: In seconds. A shorter one is truer, but needs steps that are as short.
    """

    mechanism: Mechanism
    rotor: Tensor | None = None
    dry: Tensor | None = None
    relaxation: Tensor | float = 0.0

    def __call__(
        self,
        position: Tensor,
        velocity: Tensor,
        acceleration: Tensor,
        push: Tensor | None,
        response: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """What the loads make of an acceleration on the constraints.

        :param push: A part of it that is to stay as it is under the rotors' inertia.
        :param response: From a force to the acceleration that it gives on the constraints.
        """
        rows = self._rows(position)
        moves = torch.stack([response(row) for row in rows.unbind(1)], 1)
        mobility = (rows[:, :, None] * moves[:, None]).sum((3, 4))

        def along(vector: Tensor) -> Tensor:
            return (rows * vector[:, None]).sum((2, 3))

        def moved(load: Tensor) -> Tensor:
            return (moves * load[:, :, None, None]).sum(1)

        if self.rotor is not None:
            rotor = self.rotor.unsqueeze(-1)
            matrix = torch.eye(len(rows[0])).to(rows)[..., None] + rotor[:, :, None] * mobility

            def resisted(vector: Tensor) -> Tensor:
                return moved(solve(matrix, rotor * along(vector)))

            acceleration = acceleration - resisted(acceleration - (0 if push is None else push))
            if self.dry is not None:
                moves = moves - torch.stack([resisted(move) for move in moves.unbind(1)], 1)
                mobility = (rows[:, :, None] * moves[:, None]).sum((3, 4))
        if self.dry is None:
            return acceleration
        rates = along(acceleration), along(velocity) / self.relaxation
        return acceleration - moved(_friction(mobility, *rates, self.dry.unsqueeze(-1)))

    def _rows(self, position: Tensor) -> Tensor:
        """B, ``(member, place, body, axis, batch)``."""
        mechanism, joints, rows = self.mechanism, Joints(self.mechanism), []
        bodies = torch.eye(mechanism.num_bodies).to(position)
        for body, _, direction in mechanism.sliders:
            rows.append(bodies[body].outer(position.new_tensor(direction))[..., None])
        for torque in torch.eye(len(joints.names)).to(position) if mechanism.dim == 2 else ():
            rows.append(joints.force(position, torque[:, None, None]))
        return torch.stack([row.expand_as(position) for row in rows], 1)


def places(mechanism: Mechanism) -> Sequence[int]:
    """Each place's channel of friction, counting the bodies and then the joints."""
    joints = range(len(Joints(mechanism).names) * (mechanism.dim == 2))
    return [body for body, *_ in mechanism.sliders] + [mechanism.num_bodies + k for k in joints]


def rotor_energy(
    mechanism: Mechanism, inertia: Tensor, position: Tensor, velocity: Tensor
) -> Tensor:
    """From ``(..., body, axis)`` to ``(...)``, with an inertia for each slider and joint."""
    x, v = (points.reshape(-1, *points.shape[-2:], 1) for points in (position, velocity))
    rates = [v[:, [body for body, *_ in mechanism.sliders]], Joints(mechanism).rates(x, v)]
    squares = torch.cat([rate.square().sum((2, 3)) for rate in rates], 1)
    return (squares @ inertia / 2).reshape(position.shape[:-2])


def _friction(mobility: Tensor, pulled: Tensor, braking: Tensor, limit: Tensor) -> Tensor:
    """−τ, by Gauss–Seidel from what holds every place. So it is exact if all of them stick.

    :param pulled: ẇ without friction.
    :param braking: w over the relaxation time.
    """
    size, diagonal = pulled.shape[1], mobility.diagonal(0, 1, 2).movedim(-1, 1) + _TINY
    # In a loop of rods, some joints follow from the others.
    ridge = 1e-9 * torch.eye(size).to(pulled)[..., None] * diagonal[:, None]
    found = list(solve(mobility + ridge, pulled + braking).clamp(-limit, limit).unbind(1))
    for k in list(range(size)) * size:
        others = sum(mobility[:, k, j] * found[j] for j in range(size) if j != k)
        load, most = (pulled[:, k] - others) / diagonal[:, k], limit[:, k]
        # A load too great to hold fades out, or friction would turn round before the motion does.
        held = load * most.square() / load.square().maximum(most.square() + _TINY)
        found[k] = (held + braking[:, k] / diagonal[:, k]).clamp(-most, most)
    return torch.stack(found, 1)
