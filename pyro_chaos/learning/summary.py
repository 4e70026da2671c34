"""A posterior's single numbers, with their units."""

import math
from collections.abc import Mapping
from numbers import Real

import pandas as pd
import torch
from torch import Tensor

from ..mechanics.batch import batch_last
from ..mechanics.friction import LAWS
from ..mechanics.manifold import tangents
from ..models.chnn.hamiltonian import Hamiltonian
from ..models.learned.parameterisation import DELAY, Parameterisation, Values
from ..models.learned.process_noise import GROWTH, SIZE, TIME
from ..models.windows import Windows

#: Process noise that is less than this share of the typical acceleration is switched off. That is
#: 100 times its prior's centre, and a tenth of what exact data can show.
NEGLIGIBLE = 1e-7
# The share of the force that may differ from a uniform field, if g is to be given. With more, g
# could be off by several per cent, and with less a lens's distortion would hide it.
_UNEVEN = 0.02
# Draws of the forces that are in memory at once.
_BATCH = 50
_UNITS = {
    **dict.fromkeys(("noise", "lengths", "camera.offset", "marker.offset"), "m"),
    **dict.fromkeys((SIZE, GROWTH, "g"), "m/s²"),
    **dict.fromkeys(("tilt", "camera.roll", "marker.angle"), "rad"),
    "velocity_noise": "m/s",
    **dict.fromkeys((TIME, DELAY), "s"),
}
# After the unit of mass, for each law: of a force on a body, and of a torque at a joint.
_ON_BODY, _AT_JOINT = (" m/s²", "/s", "/m"), (" m²/s²", " m²/s", " m²")


def summarise(
    params: Parameterisation, draws: Tensor, windows: Windows, mass: Mapping[int, float] | None
) -> pd.DataFrame:
    values = params.constrain(draws)
    rows = params.physical(values) | _gravity(params, values, windows)
    added = [name for name in params.priors if name not in params.own]
    rows |= {name: values[name].flatten() for name in added if values[name][0].numel() == 1}
    least = NEGLIGIBLE * params.scales.speed / params.scales.time
    off = [name for name in (SIZE, GROWTH) if name in rows and rows[name].median() < least]
    rows = {k: x for k, x in rows.items() if k not in off and not (k == TIME and len(off) == 2)}

    units = {name: _UNITS.get(name.partition("[")[0], "") for name in rows}
    factor = 1.0 if mass is None else _kilograms(params, values, mass)
    for name, rest in _per_mass(params).items():
        unit = "mass[0, 0]" if mass is None and params.scales.unit_mass is None else "kg"
        rows[name], units[name] = factor * rows[name], unit + rest
    table = pd.DataFrame({name: row.numpy() for name, row in rows.items()})
    columns = {"mean": table.mean(), "sd": table.std(), "5%": table.quantile(0.05)}
    return pd.DataFrame(columns | {"95%": table.quantile(0.95), "unit": pd.Series(units)})


def _per_mass(params: Parameterisation) -> dict[str, str]:
    """The rows that are in proportion to the unit of mass, and the rest of their units."""
    if not isinstance(params, Hamiltonian):
        return {}
    bodies = range(params.mechanism.num_bodies)
    found = {f"mass[{i}, {j}]": "" for i in bodies for j in bodies[i:]}
    for k, channel in enumerate(params.friction.channels if params.friction else []):
        for law, rest in zip(LAWS, _ON_BODY if k in bodies else _AT_JOINT, strict=True):
            found[f"{law} friction, {channel}"] = rest
    return found | {f"rotor inertia, {name}": " m²" for name in params.drives.rotors}


def _kilograms(params: Parameterisation, values: Values, mass: Mapping[int, float]) -> Tensor:
    """Each draw's unit of mass."""
    if not isinstance(params, Hamiltonian) or params.scales.unit_mass is not None:
        raise ValueError(
            "mass= puts a CHNN's relative masses in kg, but this model has none: it has no masses, "
            "or a known force or a prior has put them in kg already. Leave mass out."
        )
    bodies = params.mechanism.num_bodies
    ((body, kg),) = mass.items() if isinstance(mass, Mapping) and len(mass) == 1 else [(-1, 0)]
    if not (body in range(bodies) and isinstance(kg, Real) and 0 < float(kg) < math.inf):
        raise ValueError(
            f"mass is {mass!r}; it must map one body, from 0 to {bodies - 1}, to its mass in kg, "
            "such as {0: 0.25}. For several, give the model priors={'mass': ...}."
        )
    return float(kg) / params.mass(values)[:, int(body), int(body)]


def _gravity(params: Parameterisation, values: Values, windows: Windows) -> Values:
    """g, and in the plane its tilt, if the learned force is a uniform field and all there is.

    Gravity pulls on a point with g times its row sum of M, the pivots' columns included. Only a
    moving pivot shows those, so the bodies on pivots' rods count only if there are no others.
    """
    if not isinstance(params, Hamiltonian) or params._known is not None or params._sources:
        return {}
    mechanism, position = params.mechanism, windows.guess[:, 0]
    along, fields = tangents(mechanism, position).mT, []
    fit = torch.linalg.pinv(along.flatten(0, 1), rtol=1e-3)
    for first in range(0, len(values["noise"]), _BATCH):
        part = {name: x[first : first + _BATCH] for name, x in values.items()}
        points = batch_last(position).expand(len(part["noise"]), -1, -1, -1)
        force = params.dynamics(part).force(points, 0 * points).flatten(1, 2).mT
        # Only the force along the constraints is learned, so the field is fitted to that.
        field = force.mean(1, keepdim=True)
        field = field + ((along @ (force - field)[..., None]).flatten(1) @ fit.T)[:, None]
        whole, rest = ((along @ x.mean(0)[..., None]).norm() for x in (force, force - field))
        if first == 0 and not rest <= _UNEVEN * whole:
            return {}
        fields.append(field.reshape(-1, *position.shape[1:]))
    pivoted = {body for body, *_ in mechanism.pivots}
    # A slider takes the part of its body's weight that is across it.
    free = set(range(mechanism.num_bodies)) - {body for body, *_ in mechanism.sliders}
    if not (bodies := sorted(free - pivoted or pivoted)):
        return {}
    pull = torch.cat(fields)[:, bodies].sum(1) / params.carried(values)[:, bodies].sum(1)[:, None]
    # Each draw's own length would be too large on average, and never near 0.
    rows = {"g": pull @ torch.nn.functional.normalize(pull.mean(0), dim=0)}
    if mechanism.dim == 2 and rows["g"].min() > 0:
        turn = torch.view_as_complex(pull) * 1j
        rows["tilt"] = turn.mean().angle() + (turn / turn.mean()).angle()
    return rows
