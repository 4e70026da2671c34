"""The unknowns of a CHNN: their priors, and the dynamics that they give."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions.transforms import identity_transform

from ...mechanics.actuators import Actuators
from ...mechanics.batch import batch_last
from ...mechanics.drivetrain import places, rotor_energy
from ...mechanics.dynamics import Dynamics
from ...mechanics.friction import LAWS, Friction
from ...mechanics.mechanism import Mechanism
from ...mechanics.network import Network, weight_scales
from ...mechanics.potential import Potential
from ...runtime.spelling import option
from ..learned.mass import ToMass
from ..learned.parameterisation import (
    Parameterisation,
    Prior,
    Values,
    log_normal,
    noise_prior,
    strongest_field,
    weight_priors,
    weights_of,
)
from ..scales import Scales
from .drives import Drives
from .features import Features, loose_pairs

WEIGHTS = "potential."


class Hamiltonian(Parameterisation):
    """H = ½ vᵀM v + V(x) on a mechanism, with friction if asked.

    Beside a known force with the mean f̄, the learned force is s (f̄ + g) − f̄, where g is the
    network's and s is ``mass[0, 0]`` over the scales' unit. Otherwise less mass would need
    smaller weights, and the fit would slide to no mass, with a field that cancels known gravity.

    :param hidden: The network's widths, or None if the known potential is all there is.
    :param point_masses: Whether a prior makes the bodies so.
    """

    weights = WEIGHTS

    def __init__(
        self,
        mechanism: Mechanism,
        scales: Scales,
        *,
        hidden: Sequence[int] | None,
        known: Potential | None,
        friction: bool,
        actuators: Actuators | None = None,
        point_masses: bool = False,
    ) -> None:
        self._known, self._hidden = known, hidden
        self.features = Features(loose_pairs(mechanism)[: None if hidden else 0], scales)
        self._unit_mass, self._mean_force = scales.unit_mass or 1.0, scales.mean_force
        self._force = self._unit_mass * scales.length / scales.time**2
        self.friction = (
            Friction(mechanism, speed=scales.speed, length=scales.length) if friction else None
        )
        # A free swing seldom stops, and the smooth law is the faster.
        self.sticks = bool(friction and (actuators or mechanism.sliders) and places(mechanism))
        self.actuators = actuators
        self.drives = Drives(mechanism, scales, actuators, point_masses)
        if hidden is None:
            self.remedy = "try remainder=True" + ("" if friction else " or friction=True")
        elif not friction:
            self.remedy = f"try {option('friction', True)}"
        found = scales.estimate.sources if scales.estimate else ()
        self._sources = {f"source{k}.": source for k, source in enumerate(found)}
        super().__init__(mechanism, scales, self._priors(mechanism, scales))

    def _priors(self, mechanism: Mechanism, scales: Scales) -> dict[str, Prior]:
        priors = {}
        if mechanism.num_bodies > 1 or scales.unit_mass is not None:
            priors["mass"] = _mass_prior(mechanism.num_bodies, scales.unit_mass)
        if self.friction is not None:
            # A small wobble must not set what is expected of the swings that a drive can give.
            rod = min(mechanism._lengths.tolist(), default=0.0) if self.actuators else 0.0
            units = self._friction_units(mechanism, scales, max(scales.length, rod))
            priors["friction"] = log_normal(1e-3 * units, 2.5)
        priors |= self.drives.priors() | noise_prior(scales)
        if self._hidden is not None:
            coordinates = self.features.coordinates
            sizes = weight_scales(coordinates + self.features.distances, self._hidden)
            sizes["field"] = sizes["field"][:coordinates] * strongest_field(mechanism, scales)
            priors |= weight_priors(WEIGHTS, sizes, amplitude=bool(self._hidden))
        # A source's place and its weights make up for each other along bent valleys.
        leeway = min(scales.estimate.misfit**0.5, 0.5) if scales.estimate else 0
        for name, source in self._sources.items():
            zeros = 0 * source.weights
            priors[name + "weights"] = Prior(zeros, zeros + 1, identity_transform)
            priors[name + "softening"] = log_normal(source.softening, leeway)
            if source.other is None:
                sd = torch.full_like(source.centre, leeway * source.nearest)
                priors[name + "centre"] = Prior(source.centre, sd, identity_transform)
        return priors

    def curved(self) -> tuple[str, ...]:
        of_sources = (name + part for name in self._sources for part in ("soft", "centre"))
        return "friction", "rotor", *of_sources

    def start(self) -> Values:
        """The regression's estimates. Friction is overstated, since too little could not grow:
        process noise would take its place."""
        values = self.drives.start()
        if self.friction:
            units = self._friction_units(self.mechanism, self.scales, self.scales.length)
            values["friction"] = 0.02 * units
        if (found := self.scales.estimate) is None:
            return values
        field, first = found.field, self._unit_mass
        if self._mean_force is not None and found.known and found.known > 0:
            field, first = field + (found.known - 1 / first) * self._mean_force, 1 / found.known
        values |= {name + "weights": source.weights for name, source in self._sources.items()}
        values[WEIGHTS + "field"] = -field.flatten() * self._unit_mass / self._force
        if "mass" in self.priors and self.priors["mass"].given is None:
            values["mass"] = first * found.mass
        return values

    def constants(self, values: Values) -> Values:
        return {} if "mass" in values else {"mass": self.mass(values)}

    def physical(self, values: Values) -> Values:
        mass, bodies = self.mass(values), range(self.mechanism.num_bodies)
        rows = {f"mass[{i}, {j}]": mass[:, i, j] for i in bodies for j in bodies[i:]}
        for i, channel in enumerate(self.friction.channels if self.friction else []):
            for j, law in enumerate(LAWS):
                rows[f"{law} friction, {channel}"] = values["friction"][:, i, j]
        return rows | self.drives.physical(values) | super().physical(values)

    def labels(self, name: str) -> dict:
        if name == "friction" and self.friction is not None:
            coords = {"channel": self.friction.channels, "law": list(LAWS)}
            return {"dims": tuple(coords), "coords": coords}
        return (
            {"dims": ("body", "other_body")}
            if name == "mass"
            else self.drives.labels(name) or super().labels(name)
        )

    def dynamics(self, values: Values) -> Dynamics:
        network = self._network(values)
        values, drivetrain = self.drives.drivetrain(values, self.friction if self.sticks else None)

        def force(position: Tensor, velocity: Tensor) -> Tensor:
            parts = []
            if network is not None:
                parts.append(self._learned_force(network, values, position))
            if self._known is not None:
                parts.append(self._known.force(position))
            if self.friction is not None:
                parts.append(self.friction.force(values["friction"], position, velocity))
            for name, source in self._sources.items():
                pull = source.force(weights_of(values, name), position)
                parts.append(self.mass(values)[:, :1, :1, None] * pull)
            return sum(parts[1:], parts[0])

        return Dynamics(self.mechanism, self.mass(values), force, drivetrain)

    def carried(self, values: Values) -> Tensor:
        return self.drives.carried(values, self.mass(values))

    def mass(self, values: Values) -> Tensor:
        return values["mass"] if "mass" in values else super().mass(values)

    def potential(self, values: Values, position: Tensor) -> Tensor:
        energy = position.new_zeros(len(values["noise"]), len(position))
        if (network := self._network(values)) is not None:
            inputs = self.features(batch_last(position)[None]).expand(len(energy), -1, -1)
            energy = self._force * self.scales.length * network(inputs.unsqueeze(2))[:, 0, 0]
            if self._mean_force is not None:
                work = (self._mean_force * position).sum((-2, -1))
                energy = self._share(values)[:, 0, 0] * (energy - work) + work
        for name, source in self._sources.items():
            points = batch_last(position).expand(len(energy), -1, -1, -1)
            energy = energy + self.mass(values)[:, :1, 0] * source.potential(
                weights_of(values, name), points
            )
        return energy if self._known is None else energy + self._known.value(position)

    def energy(self, values: Values, state: Tensor, origin: Tensor) -> Tensor:
        """H at states ``(member, ..., 2, body, axis)``, with the learned V zero at ``origin``."""
        position, velocity = state.reshape(len(state), -1, *state.shape[-3:]).unbind(2)
        energy = (velocity * (self.mass(values)[:, None] @ velocity)).sum((2, 3)) / 2
        for member, points in enumerate(position):
            own = {name: x[member : member + 1] for name, x in values.items()}
            for inertia in self.drives.rotor(own) if self.drives.rotors else ():
                energy[member] += rotor_energy(self.mechanism, inertia, points, velocity[member])
            energy[member] += self.potential(own, points)[0] - self.potential(own, origin[None])[0]
        return energy.reshape(state.shape[:-3]) + (self._known.value(origin) if self._known else 0)

    def _friction_units(self, mechanism: Mechanism, scales: Scales, length: float) -> Tensor:
        """The coefficients at which friction is the typical force, in a motion of this size."""
        friction = Friction(mechanism, speed=length / scales.time, length=length)
        units = self._unit_mass * length / scales.time**2 * friction.units()
        if self.sticks:  # Or dry friction that creeps would stand in for a pivot's.
            units[friction.repeated(), 0] *= 1e-6
        return units

    def _learned_force(self, network: Network, values: Values, position: Tensor) -> Tensor:
        force = -self._force * self.features.pull(
            position, network.gradient(self.features(position))
        )
        if self._mean_force is None:
            return force
        mean = self._mean_force.unsqueeze(-1)
        return self._share(values) * (mean + force) - mean

    def _share(self, values: Values) -> Tensor:
        return values["mass"][:, :1, :1, None] / self._unit_mass

    def _network(self, values: Values) -> Network | None:
        if self._hidden is None:
            return None
        weights = weights_of(values, WEIGHTS)
        # The field is uniform, so it has no part along the distances.
        field = torch.nn.functional.pad(weights["field"], (0, self.features.distances))
        return Network(weights | {"field": field})


def _mass_prior(bodies: int, unit_mass: float | None) -> Prior:
    loc = torch.zeros(bodies * (bodies + 1) // 2, dtype=torch.float64)
    scale = torch.full_like(loc, 0.5)
    loc[:bodies], scale[:bodies] = math.log(unit_mass or 1.0), 2.0
    # Scaling every mass and force together changes no motion, unless a force is known in newtons.
    relative = unit_mass is None
    return Prior(loc[int(relative) :], scale[int(relative) :], ToMass(relative))
