"""Pendulums with springs and magnets."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..actuators import Actuator
from ..mechanism import Mechanism
from ..parameters import Values, checked, each
from .starts import State, across, generator, hanging
from .system import System

# Starts are scaled by the pace of a pendulum on Earth, whatever the system's own gravity.
EARTH = 9.81


def one_mass(values: Values) -> Tensor:
    return values["mass"].reshape(1)


class SpringPendulum(System):
    """A bob on a massless spring from the origin: V = m g z + ½ k (|x| − length)².

    :param stiffness: K in N/m.
    :param length: The spring's length without load.
    """

    _positive = ("mass", "stiffness", "length")

    def __init__(
        self,
        *,
        mass: float = 1.0,
        stiffness: float = 40.0,
        length: float = 1.0,
        gravity: float = 9.81,
        dim: int = 3,
        actuators: Sequence[Actuator] = (),
    ) -> None:
        given = {"mass": mass, "stiffness": stiffness, "length": length, "gravity": gravity}
        parameters = {name: each(name, value) for name, value in given.items()}
        super().__init__(
            Mechanism(1, dim=dim),
            one_mass,
            self._stored,
            parameters=parameters,
            actuators=actuators,
        )

    @staticmethod
    def _stored(x: Tensor, p: Values) -> Tensor:
        stretch = x.square().sum().sqrt() - p["length"]
        return p["mass"] * p["gravity"] * x[0, -1] + p["stiffness"] * stretch.square() / 2

    def random_starts(self, count: int, *, seed: int = 0) -> State:
        """Positions and velocities ``(count, 1, axis)``, 2.4 to 3 rad from hanging.

        From so high, most of the default's motion is chaotic.
        """
        rng, length, dim = generator(count, seed), self.parameters["length"], self.mechanism.dim
        direction = _ring(rng, count, dim, 2.4, 3.0)
        reach = length * rng.uniform(0.8, 1.2, (count, 1, 1))
        speed = 0.2 * np.sqrt(EARTH * length)
        return reach * direction, speed * rng.standard_normal(direction.shape)


class CoupledPendulums(System):
    """Spherical pendulums on pivots along the x axis, with a spring between each bob and the next.

    V = Σ mᵢ g zᵢ + Σ ½ kᵢ (|xᵢ₊₁ − xᵢ| − spacing)².

    :param masses: One for each of two or more bobs, in kg.
    :param lengths: The rods in m: one for all, or one for each.
    :param stiffness: K in N/m: one for all springs, or one for each.
    :param spacing: The distance between pivots, which is also each spring's length without load.
    """

    _positive = ("masses", "lengths", "stiffness", "spacing")

    def __init__(
        self,
        *,
        masses: Sequence[float] = (1.0, 1.0, 1.0),
        lengths: ArrayLike = 1.0,
        stiffness: ArrayLike = 10.0,
        spacing: float = 1.0,
        gravity: float = 9.81,
        actuators: Sequence[Actuator] = (),
    ) -> None:
        if np.ndim(masses) != 1 or len(masses) < 2:
            raise ValueError(f"masses is {masses!r}; it must list two or more, one for each bob.")
        bobs = len(masses)
        rods, gap = each("lengths", lengths, bobs), each("spacing", spacing)
        pivots = [(k, (k * float(gap), 0.0, 0.0), rods[k]) for k in range(bobs)]
        parameters = {
            "masses": masses,
            "lengths": rods,
            "stiffness": each("stiffness", stiffness, bobs - 1),
            "spacing": gap,
            "gravity": each("gravity", gravity),
        }
        mechanism = Mechanism(bobs, dim=3, pivots=pivots)
        super().__init__(
            mechanism, self._masses, self._stored, parameters=parameters, actuators=actuators
        )

    @staticmethod
    def _masses(p: Values) -> Tensor:
        return p["masses"]

    @staticmethod
    def _stored(x: Tensor, p: Values) -> Tensor:
        stretch = (x[1:] - x[:-1]).square().sum(-1).sqrt() - p["spacing"]
        springs = (p["stiffness"] * stretch.square()).sum() / 2
        return p["gravity"] * (p["masses"] * x[:, 2]).sum() + springs

    def _mechanism_at(self, values: Values) -> Mechanism:
        steps = torch.arange(self.mechanism.num_bodies).outer(torch.tensor([1, 0, 0]))
        return self.mechanism._resized(values["lengths"], values["spacing"] * steps.double())

    def random_starts(self, count: int, *, seed: int = 0) -> State:
        """Positions and velocities ``(count, bob, 3)``, with tilts of sd 0.5 rad each way."""
        rng, lengths = generator(count, seed), self.parameters["lengths"][:, None]
        direction = hanging(0.5 * rng.standard_normal((count, len(lengths), 2)))
        pivots = np.array([point for _, point, _ in self.mechanism.pivots])
        speed = 0.3 * np.sqrt(EARTH * lengths)
        return pivots + lengths * direction, speed * across(direction, rng)


class MagneticPendulum(System):
    """A spherical pendulum from the origin whose bob is a magnet, over magnets that point up.

    All are dipoles. The bob's points along its rod, n. With r from the bob to a magnet,

        V = m g z + Σ strength (n_z − 3 (n · r) r_z / |r|²) / |r|³.

    :param magnets: Their positions, ``(magnet, 3)``. The bob must not be able to touch one.
    :param strength: μ₀/4π times the two moments, in J m³: one for all magnets, or one for each.
        A positive one repels the bob that hangs over it.
    """

    _positive = ("mass", "length")

    def __init__(
        self,
        *,
        mass: float = 3.0,
        length: float = 1.0,
        magnets: ArrayLike = ((0.1, 0.0, -1.05), (-0.1, 0.0, -1.05)),
        strength: ArrayLike = 0.007,
        gravity: float = 9.81,
        actuators: Sequence[Actuator] = (),
    ) -> None:
        places, rod = checked("magnets", magnets).numpy(), float(each("length", length))
        if places.ndim != 2 or places.shape[1] != 3:
            raise ValueError(f"magnets has shape {places.shape}; it must be (magnet, 3).")
        if np.isclose(np.linalg.norm(places, axis=1), rod, rtol=1e-6, atol=0).any():
            raise ValueError(f"A magnet is {rod} m from the pivot, in the bob's way. Lower it.")
        parameters = {
            "mass": each("mass", mass),
            "length": rod,
            "magnets": places,
            "strength": each("strength", strength, len(places)),
            "gravity": each("gravity", gravity),
        }
        mechanism = Mechanism.chain([rod], dim=3)
        super().__init__(
            mechanism, one_mass, self._stored, parameters=parameters, actuators=actuators
        )

    @staticmethod
    def _stored(x: Tensor, p: Values) -> Tensor:
        n, r = x[0] / p["length"], p["magnets"] - x
        squared = r.square().sum(-1)
        dipoles = (n[2] - 3 * (n * r).sum(-1) * r[:, 2] / squared) / (squared * squared.sqrt())
        return p["mass"] * p["gravity"] * x[0, 2] + (p["strength"] * dipoles).sum()

    def _mechanism_at(self, values: Values) -> Mechanism:
        return self.mechanism._resized(values["length"].reshape(1))

    def random_starts(self, count: int, *, seed: int = 0) -> State:
        """Positions and velocities ``(count, 1, 3)``: nudges from 0.25 to 0.6 rad out."""
        rng, length = generator(count, seed), self.parameters["length"]
        direction = _ring(rng, count, 3, 0.25, 0.6)
        return length * direction, 0.1 * np.sqrt(EARTH * length) * across(direction, rng)


def _ring(rng: np.random.Generator, count: int, dim: int, low: float, high: float) -> np.ndarray:
    """Unit vectors ``(count, 1, axis)`` in any bearing, between two angles from hanging."""
    bearing = rng.standard_normal((count, 1, dim - 1))
    bearing /= np.linalg.norm(bearing, axis=-1, keepdims=True)
    return hanging(bearing * rng.uniform(low, high, (count, 1, 1)))
