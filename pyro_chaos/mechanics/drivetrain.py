"""Loads at joints and sliders that depend on the acceleration: rotors, and friction that sticks.

Each has a rate w = B v, and meets a force Bᵀτ. A rotor of inertia I gives τ = −I ẇ. Dry friction
gives the τ that would stop w in the relaxation time, if that is within ±μ, and otherwise its limit.
So it is exactly μ in a slip, and nothing creeps under a lesser load.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .batch import solve
from .joints import Joints
from .mechanism import Mechanism

# Gauss–Seidel sweeps for each joint that can stick beside another. With fewer, a stuck joint would
# creep beside a slipping one, and more only cost time.
_SWEEPS = 1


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
    relaxation: float = 0.0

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
        slip = along(acceleration + velocity / self.relaxation)
        return acceleration - moved(_bounded(mobility, slip, self.dry.unsqueeze(-1)))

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


def _bounded(mobility: Tensor, slip: Tensor, limit: Tensor) -> Tensor:
    """The τ within ±limit that minimises ½ τᵀG τ − τ · slip, which is Gauss's principle.

    It starts from the τ that holds every place, and so is exact if all of them stick.
    """
    size, diagonal = slip.shape[1], mobility.diagonal(0, 1, 2).movedim(-1, 1)
    # In a loop of rods, some joints follow from the others.
    ridge = 1e-9 * torch.eye(size).to(slip)[..., None] * diagonal[:, None] + 1e-300
    load = list(solve(mobility + ridge, slip).clamp(-limit, limit).unbind(1))
    for k in list(range(size)) * _SWEEPS * (size if size > 1 else 0):
        left = slip[:, k] - sum(mobility[:, k, j] * load[j] for j in range(size) if j != k)
        load[k] = (left / (diagonal[:, k] + 1e-300)).clamp(-limit[:, k], limit[:, k])
    return torch.stack(load, 1)
