"""A pendulum on a cart."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from ..actuators import Actuator, Force
from ..mechanism import Mechanism
from ..parameters import Values, each
from .pendulums import EARTH
from .starts import State, across, generator, hanging
from .system import System


class CartPole(System):
    """A cart on a rail along the x axis, with a pole hinged on it. The pole's tip is body 1.

    :param length: The pole in m, from the hinge to the tip.
    :param rigid_arms: Whether the pole's mass is spread evenly along it, or is a point at its tip.
    :param actuators: By default one, a force on the cart along the rail.
    :param dry_friction, viscous_friction, rotor_inertia: As for a :class:`System`: the rail's, and
        then the hinge's.
    """

    _positive = ("cart_mass", "pole_mass", "length")

    def __init__(
        self,
        *,
        cart_mass: float = 1.0,
        pole_mass: float = 0.1,
        length: float = 0.5,
        gravity: float = 9.81,
        rigid_arms: bool = False,
        actuators: Sequence[Actuator] = (Force(0, (1, 0)),),
        dry_friction: ArrayLike | None = None,
        viscous_friction: ArrayLike | None = None,
        rotor_inertia: ArrayLike | None = None,
    ) -> None:
        given = {
            "cart_mass": cart_mass,
            "pole_mass": pole_mass,
            "length": length,
            "gravity": gravity,
        }
        p = {name: each(name, x, positive=name in self._positive) for name, x in given.items()}
        self._rigid_arms = bool(rigid_arms)
        super().__init__(
            Mechanism(2, rods=[(0, 1, float(p["length"]))], sliders=[(0, (0, 0), (1, 0))]),
            self._inertia,
            self._height_energy,
            parameters=p,
            actuators=actuators,
            dry_friction=dry_friction,
            viscous_friction=viscous_friction,
            rotor_inertia=rotor_inertia,
        )

    def _inertia(self, p: Values) -> Tensor:
        cart, pole = p["cart_mass"], p["pole_mass"]
        shares = [[1 / 3, 1 / 6], [1 / 6, 1 / 3]] if self._rigid_arms else [[0, 0], [0, 1]]
        return cart * cart.new_tensor([[1, 0], [0, 0]]) + pole * pole.new_tensor(shares)

    def _height_energy(self, position: Tensor, p: Values) -> Tensor:
        return p["gravity"] * (self._inertia(p).sum(-1) * position[:, 1]).sum()

    def _mechanism_at(self, values: Values) -> Mechanism:
        return self.mechanism._resized(values["length"].reshape(1))

    def random_starts(self, count: int, *, seed: int = 0) -> State:
        """Positions and velocities ``(count, 2, 2)``, with the pole at any angle.

        The cart is about a pole's length from the origin, and both it and the pole move slowly.
        """
        rng, length = generator(count, seed), self.parameters["length"]
        pole, speed = (
            hanging(rng.uniform(-np.pi, np.pi, (count, 1, 1))),
            np.sqrt(EARTH * length) / 4,
        )
        place, drift = rng.standard_normal((2, count, 1, 1)) * [1, 0]
        tip = np.array([[0], [1]])
        return length * (place + tip * pole), speed * (drift + tip * across(pole, rng))
