"""What turns a recording's inputs into forces on a mechanism."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .joints import Joints
from .mechanism import Mechanism


@dataclass(frozen=True)
class Actuator:
    """What every kind has: it acts with ``gain`` times its input, ``delay`` seconds late."""

    _: KW_ONLY
    gain: float = 1.0
    delay: float = 0.0

    def __post_init__(self) -> None:
        for field in fields(self):
            if (value := getattr(self, field.name)) is not None or field.name != "axis":
                plain = _plain(f"{type(self).__name__}'s {field.name}", field.name, value)
                object.__setattr__(self, field.name, plain)


@dataclass(frozen=True)
class Torque(Actuator):
    """A motor at a joint. Its input is in N m.

    In a chain, joint 0 is the pivot, and joint i joins rod i to rod i − 1. A positive torque turns
    the outer rod anticlockwise, and the inner one back. Other mechanisms number their pivots, then
    the rods that are hinged on sliders, and then the pairs of rods that meet.

    :param axis: In three dimensions, the fixed direction that the torque is about.
    :param gain: The torque for each unit of input, if that is not 1.
    :param delay: The seconds by which the torque follows its input.
    """

    joint: int
    axis: Sequence[float] | None = None


@dataclass(frozen=True)
class Force(Actuator):
    """A force on a body, in a fixed direction. Its input is in N.

    :param direction: Such as ``(1, 0)``. Its length does not count.
    :param gain: The force for each unit of input, if that is not 1.
    :param delay: The seconds by which the force follows its input.
    """

    body: int
    direction: Sequence[float]


@dataclass(frozen=True)
class MovingPivot(Actuator):
    """A support that is shaken along a line. Its input is the support's acceleration in m/s².

    All pivots and sliders' rails move with it, and positions are measured from it.

    :param direction: Such as ``(0, 1)``. Its length does not count.
    :param gain: The acceleration for each unit of input, such as 9.81 for one in g.
    :param delay: The seconds by which the acceleration follows its input.
    """

    direction: Sequence[float]


KINDS = {kind.__name__: kind for kind in (Torque, Force, MovingPivot)}


class Actuators:
    """A mechanism's actuators, in the order of their inputs.

    :ivar pushes: Whether any input is a force or a torque.
    :ivar shakes: Whether any moves the pivots.
    """

    def __init__(self, mechanism: Mechanism, given: Sequence[Actuator]) -> None:
        if not isinstance(given, Sequence) or any(type(x) not in KINDS.values() for x in given):
            raise TypeError(
                f"actuators is {given!r}; it must list one pc.Torque, pc.Force or pc.MovingPivot "
                "for each input, such as [pc.Torque(joint=0)]."
            )
        self.each, self._joints = tuple(given), Joints(mechanism)
        bodies, dim, joints = mechanism.num_bodies, mechanism.dim, self._joints.names
        self.gain, self.delay = (
            torch.tensor([getattr(each, name) for each in given], dtype=torch.float64)
            for name in ("gain", "delay")
        )
        # What a unit of each input gives.
        self._torque = self.gain.new_zeros(len(given), len(joints), 1 if dim == 2 else 3)
        self._force = self.gain.new_zeros(len(given), bodies, dim)
        self._shaking = self.gain.new_zeros(len(given), dim)
        for k, each in enumerate(given):
            if isinstance(each, Torque):
                _check_index(each, "joint", each.joint, joints)
                if (each.axis is None) != (dim == 2):
                    remedy = "Leave out axis" if dim == 2 else "Give an axis, such as (0, 1, 0)"
                    raise ValueError(f"{each} does not suit {dim} dimensions. {remedy}.")
                self._torque[k, each.joint] = 1 if each.axis is None else _unit(each, each.axis, 3)
            elif isinstance(each, Force):
                _check_index(each, "body", each.body, [f"body {b}" for b in range(bodies)])
                self._force[k, each.body] = _unit(each, each.direction, dim)
            elif isinstance(each, MovingPivot):
                self._shaking[k] = _unit(each, each.direction, dim)
        self._turns, self.shakes = bool(self._torque.any()), bool(self._shaking.any())
        self.pushes = self._turns or bool(self._force.any())

    def __len__(self) -> int:
        return len(self.each)

    def force(self, position: Tensor, input: Tensor, carried: Tensor | None = None) -> Tensor:
        """On points ``(member, body, axis, batch)``.

        :param input: ``(member, input, batch)``, with the gains. The batch may be 1.
        :param carried: ``(member, body)``: the masses that a moving pivot has to carry along. They
            are the row sums of M, with the pivots' columns. Without them it has no effect.
        """

        def total(units: Tensor) -> Tensor:
            return (units.to(input).flatten(1).T @ input).unflatten(1, units.shape[1:])

        force = total(self._force)
        if self._turns:
            force = force + self._joints.force(position, total(self._torque))
        if self.shakes and carried is not None:
            force = force - carried[:, :, None, None] * total(self._shaking)[:, None]
        return force.expand(-1, -1, -1, position.shape[-1])


def _plain(what: str, field: str, value: Any) -> Any:
    """A checked field, as a value that can be hashed and saved."""
    if field in ("joint", "body"):
        if isinstance(value, Integral) and not isinstance(value, bool):
            return int(value)
        needed = "a whole number, counted from 0"
    elif field in ("gain", "delay"):
        if isinstance(value, Real) and math.isfinite(value) and (value or field == "delay"):
            return float(value)
        needed = "a finite number" + ", not 0" * (field == "gain")
        needed += f". To learn it, give the model priors={{'actuator.{field}': ...}}"
    else:
        vector = np.asarray(value)
        if vector.ndim == 1 and vector.dtype.kind in "iuf" and 0 < math.hypot(*vector) < math.inf:
            return tuple(map(float, vector))
        needed = "a finite vector that is not zero, such as (1, 0)"
    raise ValueError(f"{what} is {value!r}; it must be {needed}.")


def _check_index(actuator: Actuator, kind: str, index: int, names: list[str]) -> None:
    if not 0 <= index < len(names):
        listed = "; ".join(f"{k}: {name}" for k, name in enumerate(names))
        known = listed if kind == "joint" else f"they are numbered 0 to {len(names) - 1}"
        raise ValueError(
            f"{actuator} names a {kind} that the mechanism lacks ({known or 'it has no rods'})."
        )


def _unit(actuator: Actuator, vector: Sequence[float], size: int) -> Tensor:
    if len(vector) != size:
        raise ValueError(f"{actuator} needs a direction of {size} numbers for this mechanism.")
    return torch.tensor(vector, dtype=torch.float64) / math.hypot(*vector)
