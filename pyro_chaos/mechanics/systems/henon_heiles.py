"""The potential of Hénon and Heiles (1964)."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..actuators import Actuator
from ..mechanism import Mechanism
from ..parameters import Values, each
from .pendulums import one_mass
from .starts import State, generator
from .system import System


class HenonHeiles(System):
    """One point in the plane, with V = ½ stiffness (x² + y²) + coupling (x² y − y³ / 3).

    Above the energy stiffness³ / (6 coupling²) it escapes. Just below, most orbits are chaotic.
    """

    _positive = ("mass", "stiffness", "coupling")

    def __init__(
        self,
        *,
        mass: float = 1.0,
        stiffness: float = 1.0,
        coupling: float = 1.0,
        actuators: Sequence[Actuator] = (),
    ) -> None:
        given = {"mass": mass, "stiffness": stiffness, "coupling": coupling}
        parameters = {name: each(name, value) for name, value in given.items()}
        super().__init__(
            Mechanism(1), one_mass, self._stored, parameters=parameters, actuators=actuators
        )

    @staticmethod
    def _stored(position: Tensor, p: Values) -> Tensor:
        x, y = position[0]
        return p["stiffness"] * (x * x + y * y) / 2 + p["coupling"] * y * (x * x - y * y / 3)

    def random_starts(self, count: int, *, seed: int = 0) -> State:
        """Positions and velocities ``(count, 1, 2)``, at 75% to 99% of the energy of escape."""
        rng, p = generator(count, seed), self.parameters
        size = p["stiffness"] / p["coupling"]
        # The level of escape is the triangle between the three saddles.
        saddles = size * np.array([[0, 1], [0.75**0.5, -0.5], [-(0.75**0.5), -0.5]])
        energy = rng.uniform(0.75, 0.99, count) * p["stiffness"] * size**2 / 6
        position, spare = np.empty((count, 1, 2)), np.full(count, -1.0)
        while (again := spare < 0).any():
            position[again, 0] = rng.dirichlet(np.ones(3), again.sum()) @ saddles
            spare = energy - self._potential.value(torch.tensor(position)).numpy()
        heading = rng.uniform(0, 2 * np.pi, count)
        velocity = np.sqrt(2 * spare / p["mass"]) * [np.cos(heading), np.sin(heading)]
        return position, velocity.T[:, None]
