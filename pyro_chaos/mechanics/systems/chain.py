"""A pendulum of any number of links."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..actuators import Actuator
from ..mechanism import Mechanism
from ..parameters import Values, each
from .starts import State, chain_starts, generator
from .system import System


class ChainPendulum(System):
    """Rods end to end from a pivot at the origin, under gravity. The bodies are their far ends.

    :param lengths: The rods in m, from the pivot out.
    :param masses: One for each link in kg; 1 each by default.
    :param rigid_arms: Whether each mass is spread evenly along its rod, or is a point at its end.
    :param actuators, dry_friction, viscous_friction, rotor_inertia: As for a :class:`System`. Joint
        0 is the pivot, and joint i joins rod i to rod i − 1.
    """

    _positive = ("lengths", "masses")

    def __init__(
        self,
        lengths: Sequence[float] = (1.0, 1.0),
        masses: Sequence[float] | None = None,
        *,
        gravity: float = 9.81,
        dim: int = 2,
        rigid_arms: bool = False,
        actuators: Sequence[Actuator] = (),
        dry_friction: ArrayLike | None = None,
        viscous_friction: ArrayLike | None = None,
        rotor_inertia: ArrayLike | None = None,
    ) -> None:
        mechanism = Mechanism.chain(lengths, dim=dim)
        if masses is not None and np.shape(masses) != (len(lengths),):
            raise ValueError(f"masses is {masses!r}; {len(lengths)} rods need one mass each.")
        self._rigid_arms = bool(rigid_arms)
        parameters = {
            "lengths": lengths,
            "masses": np.ones(len(lengths)) if masses is None else masses,
            "gravity": each("gravity", gravity),
        }
        super().__init__(
            mechanism,
            self._inertia,
            self._height_energy,
            parameters=parameters,
            actuators=actuators,
            carried=self._shares,
            dry_friction=dry_friction,
            viscous_friction=viscous_friction,
            rotor_inertia=rotor_inertia,
        )
        self._weight = self._potential.force(mechanism._generic_points().unsqueeze(-1))

    def _centres(self) -> Tensor:
        """Each link's centre of mass, as a combination of the bodies."""
        own = torch.eye(self.mechanism.num_bodies, dtype=torch.float64)
        return (own + own.roll(-1, 1).tril(-1)) / 2 if self._rigid_arms else own

    def _inertia(self, values: Values) -> Tensor:
        masses, centres = values["masses"], self._centres()
        if not self._rigid_arms:
            return masses
        # A bar's inertia about its centre is m/12 on the difference of its ends.
        rods = 2 * (torch.eye(len(centres)).to(centres) - centres)
        return (centres.T * masses) @ centres + (rods.T * masses / 12) @ rods

    def _shares(self, values: Values) -> Tensor:
        return values["masses"] @ self._centres()

    def _height_energy(self, position: Tensor, values: Values) -> Tensor:
        return values["gravity"] * (values["masses"] * (self._centres() @ position[:, -1])).sum()

    def _mechanism_at(self, values: Values) -> Mechanism:
        return self.mechanism._resized(values["lengths"])

    def _force(self, position: Tensor, velocity: Tensor) -> Tensor:
        return self._weight.expand_as(position)

    def random_starts(self, count: int, *, seed: int = 0) -> State:
        """Positions and velocities ``(count, body, axis)`` as in Gruver et al. (2021).

        Angles from hanging and their rates are standard normal. Cartesian noise is added, and the
        state is projected onto the rods. Three links of about 1 m are mostly chaotic from there.
        """
        return chain_starts(self.mechanism, count, generator(count, seed))
