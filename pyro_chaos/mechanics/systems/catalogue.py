"""The true systems by name, as the reproduction and the benchmarks run them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from .chain import ChainPendulum
from .henon_heiles import HenonHeiles
from .pendulums import CoupledPendulums, MagneticPendulum, SpringPendulum
from .rigid import Gyroscope, Rotor

# The first three links are those of Gruver et al. (2021).
_LENGTHS = (1.1167, 0.9389, 1.0359, 0.85, 1.2)
_MASSES = (1.0822, 1.1722, 1.0391, 0.8, 1.3)


@dataclass(frozen=True)
class Case:
    """
    :param build: Makes the system, which has ``random_starts``.
    :param interval: Seconds between frames: about a tenth of a radian of its main motion, or more.
    :param published: The GM of the CHNN of Finzi et al. (2020) on a system of this kind, with other
        parameters and starts.
    """

    build: Callable[[], Any]
    interval: float
    published: float | None = None


def _chain(links: int, *, rigid_arms: bool = False) -> Callable[[], ChainPendulum]:
    return partial(ChainPendulum, _LENGTHS[:links], _MASSES[:links], rigid_arms=rigid_arms)


CASES = {
    "chain1": Case(_chain(1), 0.03),
    "chain2": Case(_chain(2), 0.03, 5.3e-4),
    "chain3": Case(_chain(3), 0.03, 3.3e-3),
    "chain4": Case(_chain(4), 0.03),
    "chain5": Case(_chain(5), 0.03, 3.6e-3),
    "arms": Case(_chain(3, rigid_arms=True), 0.03),
    "spring": Case(SpringPendulum, 0.03),
    "coupled": Case(CoupledPendulums, 0.03, 1.8e-2),
    "magnetic": Case(MagneticPendulum, 0.03, 4.3e-2),
    "gyroscope": Case(Gyroscope, 0.02, 2.1e-5),
    "rotor": Case(Rotor, 0.05, 6.2e-6),
    "henon-heiles": Case(HenonHeiles, 0.2),
}
