"""A true system's friction and rotors, which act at its sliders and then at its joints."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..drivetrain import Drivetrain, places
from ..dynamics import Dynamics, Force
from ..friction import LAWS, Friction
from ..joints import Joints
from ..mechanism import Mechanism
from ..parameters import Values, each

#: The seconds in which dry friction stops a slow slip. The motion differs from Coulomb's in
#: proportion. With much less, the rounding of a velocity would show in the force.
SHARP = 1e-7
#: The same where a gradient may be taken. With less, steps would miss a reversal's part in it.
SMOOTH = 1e-4


def checked_loads(mechanism: Mechanism, **given: Any) -> Values:
    """Those that are not None, each with a number for every slider and joint."""
    sliders = [f"slider {k}" for k in range(len(mechanism.sliders))]
    names, loads = sliders + Joints(mechanism).names, {}
    for name, value in given.items():
        if value is None:
            continue
        if not names:
            raise ValueError(f"{name} acts at sliders and joints, and the mechanism has none.")
        numbers = torch.tensor(each(f"{name}, for {names},", value, len(names)))
        if (numbers < 0).any():
            raise ValueError(f"{name} is {value!r}; it must not be negative.")
        if name != "viscous_friction" and numbers[len(places(mechanism)) :].any():
            raise ValueError(
                f"{name} needs sliders, or joints in the plane. In three dimensions, give 0 for "
                f"the joints among {names}."
            )
        loads[name] = numbers
    return loads


def loaded(
    mechanism: Mechanism, mass: Tensor, force: Force, loads: Values, relaxation: float
) -> Dynamics:
    """:param force: All but what the loads give."""
    count, drivetrain = len(places(mechanism)), None
    rotor, dry = (
        loads[name][None, :count] if name in loads else None
        for name in ("rotor_inertia", "dry_friction")
    )
    if count and not (rotor is None and dry is None):
        drivetrain = Drivetrain(mechanism, rotor, dry, relaxation)
    dynamics = Dynamics(mechanism, mass, force, drivetrain)
    if (viscous := loads.get("viscous_friction")) is None:
        return dynamics
    friction, bodies = Friction(mechanism, speed=1, length=1), mechanism.num_bodies
    channels = torch.eye(len(friction.channels)).to(viscous)
    own = [body for body, *_ in mechanism.sliders] + list(range(bodies, len(channels)))
    law = viscous.new_tensor([name == "viscous" for name in LAWS])
    coefficients = (viscous @ channels[own]).outer(law)[None]
    return dynamics.plus(partial(friction.force, coefficients))
