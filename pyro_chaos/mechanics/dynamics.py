"""Exact dynamics on the constraints, for a constant mass matrix."""

from collections.abc import Callable

import torch
from torch import Tensor

from .batch import mix, solve
from .drivetrain import Drivetrain
from .mechanism import Mechanism

Force = Callable[[Tensor, Tensor], Tensor]


class Dynamics:
    """M ẍ = f − Aᵀμ, where (A M⁻¹ Aᵀ) μ = A M⁻¹ f + Ȧ ẋ.

    M is the mass matrix, f the applied force, A the constraints' Jacobian and μ their multipliers.
    This is Hamilton's constrained system with p = M ẋ, at half the size.

    :param mass: ``(member, body, body)``: several systems move at once.
    :param force: From positions and velocities ``(member, body, axis, batch)`` to the same shape.
    """

    drivetrain: Drivetrain | None = None

    def __init__(
        self, mechanism: Mechanism, mass: Tensor, force: Force, drivetrain: Drivetrain | None = None
    ) -> None:
        self.mechanism = mechanism
        self.mass = mass
        self.force = force
        self.drivetrain = drivetrain
        # The unchecked inverse lets one singular member fail alone.
        self._inverse = torch.linalg.inv_ex(mass).inverse

    def acceleration(
        self, position: Tensor, velocity: Tensor, push: Tensor | None = None
    ) -> Tensor:
        """:param push: An acceleration that the bodies would have besides, were they free."""
        free = mix(self._inverse, self.force(position, velocity))
        free = free if push is None else free + push
        if self.mechanism._num_constraints == 0:
            return free
        at = self.mechanism._at(position)
        gram = at.gram(self._inverse)

        def held(free: Tensor, curvature: Tensor | float = 0.0) -> Tensor:
            return free - mix(self._inverse, at.transpose(solve(gram, at.apply(free) + curvature)))

        found = held(free, at.curvature(velocity))
        if self.drivetrain is None:
            return found
        position = position.expand_as(found)
        return self.drivetrain(
            position, velocity, found, push, lambda force: held(mix(self._inverse, force))
        )

    def plus(self, extra: Force) -> "Dynamics":
        """With one more applied force."""

        def force(position: Tensor, velocity: Tensor) -> Tensor:
            return self.force(position, velocity) + extra(position, velocity)

        return Dynamics(self.mechanism, self.mass, force, self.drivetrain)

    def vector_field(self, state: Tensor) -> Tensor:
        """The rate of change of states ``(member, 2, body, axis, batch)``."""
        position, velocity = state.unbind(1)
        return torch.stack([velocity, self.acceleration(position, velocity)], 1)
