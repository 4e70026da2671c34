"""The mechanism and the actuators that the flags describe."""

from argparse import Namespace

import numpy as np
import xarray as xr

from ..data.geometry import DIRECTIONS
from ..experiments.rods import rail_point, rod_lengths
from ..mechanics.actuators import Actuator, Force, MovingPivot, Torque
from ..mechanics.mechanism import Mechanism
from .console import counted
from .options import ACTUATOR_FORMS, ActuatorFlag


def check_flags(options: Namespace) -> None:
    """Refuse what is wrong whatever the files hold."""
    columns, actuators = len(options.input or ()), len(options.actuators)
    if columns != actuators:
        raise ValueError(
            f"--input names {counted(columns, 'column')} and --actuators "
            f"{counted(actuators, 'actuator')}. Give a column for each actuator, in the same "
            f"order. An actuator is {ACTUATOR_FORMS}."
        )
    if options.learn_delay and not actuators:
        raise ValueError(
            "--learn-delay is for the delay of actuators. Give --input and --actuators."
        )
    if options.slider and options.lengths:
        raise ValueError(
            "--lengths describes rods from a fixed pivot, which --slider replaces. Give "
            "positions, with --scale if they are not in metres."
        )


def mechanism_of(data: xr.Dataset, options: Namespace) -> tuple[Mechanism, list[float]]:
    """A chain that hangs from the origin or from a slider, and the lengths of its rods."""
    dim = data.sizes["axis"]
    if not options.slider:
        lengths = rod_lengths(data, known=options.lengths or ())
        return Mechanism.chain(lengths, dim=dim), lengths
    along = _direction(options.slider, dim)
    slider, lengths = (0, rail_point(data, along), along), rod_lengths(data, pivoted=False)
    rods = [(body, body + 1, length) for body, length in enumerate(lengths)]
    return Mechanism(len(rods) + 1, dim=dim, rods=rods, sliders=[slider]), lengths


def actuators_of(flags: list[ActuatorFlag], mechanism: Mechanism) -> list[Actuator]:
    actuators: list[Actuator] = []
    dim, joints = mechanism.dim, len(mechanism.pivots) + len(mechanism.rods)
    for flag in flags:
        part, count = (
            ("joint", joints) if flag.kind == "torque" else ("point", mechanism.num_bodies)
        )
        if flag.number >= count:
            raise ValueError(
                f"There is no {part} {flag.number} for {flag.text}: the recordings show "
                f"{counted(count, part)}, counted from 0."
            )
        if flag.kind == "torque":
            if (flag.direction is None) != (dim == 2):
                raise ValueError(
                    f"A torque has an axis in three dimensions, and only there. Write {flag.text} "
                    f"as torque:{flag.number}{':back' * (dim == 3)}."
                )
            actuators.append(Torque(flag.number, DIRECTIONS.get(str(flag.direction))))
        else:
            along = _direction(str(flag.direction), dim)
            actuators.append(
                Force(flag.number, along) if flag.kind == "force" else MovingPivot(along)
            )
    return actuators


def _direction(word: str, dim: int) -> tuple[float, ...]:
    vector = DIRECTIONS[word] if dim == 3 else DIRECTIONS[word][::2]
    if not np.any(vector):
        raise ValueError(f"The recordings are planar, so there is no direction {word}.")
    return vector
