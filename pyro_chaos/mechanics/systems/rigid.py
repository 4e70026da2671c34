"""Rigid bodies in space, as a few points joined by rods (Finzi, Wang and Wilson, 2020).

Body 0 is the centre of mass c, and the others are c + radius × eᵢ along principal axes eᵢ. With Sᵢ
the second moment of the mass along eᵢ, the kinetic energy is ½ m |ċ|² + ½ Σ Sᵢ |ėᵢ|².
"""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from ..actuators import Actuator
from ..mechanism import Mechanism
from ..parameters import Values, each
from .starts import State, generator
from .system import System


def _mass_matrix(central: Tensor, moments: Tensor, radius: Tensor) -> Tensor:
    own = torch.eye(len(moments) + 1, dtype=torch.float64)
    axes = (own[1:] - own[0]) / radius
    return central * own[0].outer(own[0]) + (axes.T * moments) @ axes


def _second_moments(inertia: Tensor) -> Tensor:
    return inertia.sum() / 2 - inertia


def _turning(points: np.ndarray, attitude: Rotation, spin: np.ndarray) -> State:
    """The motion of ``(body, 3)`` points of a body whose angular velocity is ``spin`` in it."""
    into_space = attitude.as_matrix().mT
    return points @ into_space, np.cross(spin[:, None], points) @ into_space


class Gyroscope(System):
    """A heavy top on a pivot at the origin, whose third principal axis passes through the pivot.

    The bodies are the centre of mass, and points at ``radius`` from it along the first two axes.
    The default is symmetric, and so precesses and nods regularly. With three different moments the
    motion can be chaotic.

    :param inertia: The principal moments about the centre of mass, in kg m².
    :param distance: From the pivot to the centre of mass.
    """

    _positive = ("mass", "inertia", "distance", "radius")

    def __init__(
        self,
        *,
        mass: float = 1.0,
        inertia: Sequence[float] = (0.3, 0.3, 0.5),
        distance: float = 0.5,
        radius: float = 1.0,
        gravity: float = 9.81,
        actuators: Sequence[Actuator] = (),
    ) -> None:
        given = {"mass": mass, "distance": distance, "radius": radius, "gravity": gravity}
        p = {name: each(name, x, positive=name in self._positive) for name, x in given.items()}
        p["inertia"] = _checked_inertia(inertia, flat=True)
        lengths = self._lengths({name: torch.tensor(x) for name, x in p.items()}).tolist()
        mechanism = Mechanism(
            3,
            dim=3,
            pivots=[(body, (0, 0, 0), lengths[body]) for body in range(3)],
            rods=[(a, b, lengths[2 + a + b]) for a, b in combinations(range(3), 2)],
        )
        super().__init__(
            mechanism,
            self._inertia,
            self._height_energy,
            parameters=p,
            actuators=actuators,
            carried=self._shares,
        )

    @staticmethod
    def _lengths(p: Values) -> Tensor:
        up, out = p["distance"], p["radius"]
        slant = (up.square() + out.square()).sqrt()
        return torch.stack([up, slant, slant, out, out, 2**0.5 * out])

    @staticmethod
    def _inertia(p: Values) -> Tensor:
        moments = _second_moments(p["inertia"])
        # The third axis is the centre of mass over its distance, and needs no point of its own.
        return _mass_matrix(p["mass"] + moments[2] / p["distance"] ** 2, moments[:2], p["radius"])

    @staticmethod
    def _shares(p: Values) -> Tensor:
        return p["mass"] * p["mass"].new_tensor([1, 0, 0])

    @staticmethod
    def _height_energy(x: Tensor, p: Values) -> Tensor:
        return p["mass"] * p["gravity"] * x[0, 2]

    def _mechanism_at(self, values: Values) -> Mechanism:
        return self.mechanism._resized(self._lengths(values))

    def random_starts(self, count: int, *, seed: int = 0) -> State:
        """Positions and velocities ``(count, 3, 3)``, tilted up to 1.5 rad from upright.

        The spin is 10.5 ± 1.5 rad/s either way, and the precession up to 4.5 rad/s.
        """
        rng, p = generator(count, seed), self.parameters
        bearing, tilt, roll = rng.uniform(0, [2 * np.pi, 1.5, 2 * np.pi], (count, 3)).T
        attitude = Rotation.from_euler("ZXZ", np.stack([bearing, tilt, roll], -1))
        precession, nod = rng.uniform(-1, 1, (2, count, 1)) * [[[4.5]], [[0.3]]]
        spin = precession * attitude.as_matrix()[:, 2]
        spin += nod * np.stack([np.cos(roll), -np.sin(roll), 0 * roll], -1)
        spin[:, 2] += rng.choice([-1, 1], count) * rng.normal(10.5, 1.5, count)
        return _turning(p["radius"] * np.eye(3, k=-1) + [0, 0, p["distance"]], attitude, spin)


class Rotor(System):
    """A free rigid body, which tumbles when it is spun about its middle axis.

    The bodies are the centre of mass, and points at ``radius`` from it along the principal axes.

    :param inertia: The principal moments about the centre of mass, in kg m².
    """

    _positive = ("mass", "inertia", "radius")

    def __init__(
        self,
        *,
        mass: float = 1.0,
        inertia: Sequence[float] = (0.3, 0.5, 0.7),
        radius: float = 1.0,
        actuators: Sequence[Actuator] = (),
    ) -> None:
        p = {"mass": each("mass", mass), "radius": each("radius", radius, positive=True)}
        p["inertia"] = _checked_inertia(inertia, flat=False)
        reach = float(p["radius"])
        rods = [(a, b, reach * (2**0.5 if a else 1)) for a, b in combinations(range(4), 2)]
        super().__init__(
            Mechanism(4, dim=3, rods=rods),
            self._inertia,
            self._free,
            parameters=p,
            actuators=actuators,
        )

    @staticmethod
    def _inertia(p: Values) -> Tensor:
        return _mass_matrix(p["mass"], _second_moments(p["inertia"]), p["radius"])

    @staticmethod
    def _free(x: Tensor, p: Values) -> Tensor:
        return 0 * x.sum()

    def _mechanism_at(self, values: Values) -> Mechanism:
        lengths = self.mechanism._lengths
        return self.mechanism._resized(values["radius"] * lengths / lengths[0])

    def random_starts(self, count: int, *, seed: int = 0) -> State:
        """Positions and velocities ``(count, 4, 3)``, in any attitude and drifting slowly.

        The angular velocity has an sd of 2 rad/s about each axis.
        """
        rng, radius = generator(count, seed), self.parameters["radius"]
        attitude = Rotation.from_quat(rng.standard_normal((count, 4)))
        x, v = _turning(radius * np.eye(4, 3, k=-1), attitude, rng.normal(0, 2, (count, 3)))
        place, drift = radius * rng.normal(0, 0.2, (2, count, 1, 3))
        return x + place, v + drift


def _checked_inertia(inertia: Sequence[float], *, flat: bool) -> np.ndarray:
    """:param flat: Whether the body may lie in the plane of its first two axes."""
    moments = each("inertia", inertia, 3, positive=True)
    least = 1e-9 * np.array([1, 1, -1 if flat else 1])
    if not (1 - 2 * moments / moments.sum() > least).all():
        raise ValueError(
            f"inertia is {moments.tolist()}, but in a solid body each principal moment is less "
            "than the sum of the other two. Give a flat body a little thickness."
        )
    return moments
