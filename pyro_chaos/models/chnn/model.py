"""The constrained Hamiltonian neural network, as a Pyro model."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import Distribution

from ...mechanics.actuators import Actuator, Actuators
from ...mechanics.batch import batch_last
from ...mechanics.constraints import differentiating
from ...mechanics.mechanism import Mechanism, check_mechanism
from ...mechanics.potential import Potential
from ..learned.model import LearnedModel
from ..learned.priors import median
from ..motion import Motion
from ..scales import Scales
from .hamiltonian import Hamiltonian
from .inputs import KnownInputs
from .search import estimate


class CHNN(LearnedModel):
    """A constrained Hamiltonian neural network (Finzi, Wang and Wilson, 2020), as a Pyro model.

    H = ½ vᵀM v + V(x) on the mechanism's constraints. The model is called on the windows that
    :meth:`prepare` cuts from recordings. Each window's state is estimated inside it, so all its
    latents are global:

    - ``mass``, the ``(body, body)`` matrix M. Without a known potential, force or torque, only
      ratios can be learned, and ``mass[0, 0]`` is 1.
    - ``friction``, ``(channel, law)``, if asked for: dry, viscous and air friction on each body and
      at each joint. It can only remove energy.
    - ``rotor``, the inertia of the motor at each joint between two rods that a torque drives.
    - ``noise``, the positions' noise in metres.
    - The weights of V, a uniform field plus a network.

    :param friction: Whether to learn friction.
    :param potential: A known V: a torch function from one ``(body, axis)`` configuration to joules.
    :param remainder: Whether to learn a correction to the known potential. It can stand in for
        any uniform field, so known gravity alone then fixes only the ratios of the masses.
    :param hidden: The widths of the network's layers. With ``()``, V is a uniform field.
    :param priors: Distributions by site name, in place of the model's own, such as
        ``{"noise": dist.LogNormal(-7.0, 0.5)}``. Each is broadcast to its site's shape. That for
        ``mass`` is of each body's mass in kg, and makes the bodies point masses. Priors for
        ``actuator.gain`` and ``actuator.delay`` make those unknown.
    :param actuators: A :class:`Torque`, :class:`Force` or :class:`MovingPivot` for each input of
        the recordings.
    """

    _kind: type[Hamiltonian] = Hamiltonian

    def __init__(
        self,
        mechanism: Mechanism,
        *,
        friction: bool = False,
        potential: Callable[[Tensor], Tensor] | None = None,
        remainder: bool = False,
        hidden: Sequence[int] = (16, 16),
        priors: Mapping[str, Distribution] | None = None,
        actuators: Sequence[Actuator] = (),
    ) -> None:
        check_mechanism(mechanism)
        friction, remainder = bool(friction), bool(remainder)
        self._actuators = Actuators(mechanism, actuators) or None
        driven: dict = {"actuators": self._actuators.each} if self._actuators else {}
        super().__init__(
            mechanism,
            hidden=hidden,
            friction=friction,
            potential=potential,
            remainder=remainder,
            priors=priors,
            **driven,
        )
        if remainder and potential is None:
            raise ValueError("remainder=True corrects a known potential; give one with potential=.")
        self._friction = friction
        self._known = None if potential is None else Potential(potential)
        self._hidden = self._settings["hidden"] if potential is None or remainder else None

    def _measure(self, motion: Motion) -> Scales:
        scales, priors = super()._measure(motion), self._settings.get("priors", {})
        position = motion.completed_positions(self.mechanism, scales.noise, 200)
        if (masses := median(priors, "mass")) is not None and masses.flatten()[0] > 0:
            scales = replace(scales, unit_mass=float(masses.flatten()[0]))
        # The forces that are known in newtons give the unit of mass.
        force = 0 * batch_last(position)
        if self._known is not None:
            force = _known_force(self._known, position)
        known, drive = self._known if force.any() else None, None
        size = float(force.square().sum(-2).mean().sqrt())
        if self._actuators and motion.input:
            drive = KnownInputs.of(self._actuators, motion.input, priors, scales)
            size = math.hypot(size, drive.typical_force(position))
        if size:
            unit_mass = size * scales.time**2 / scales.length
            scales = replace(scales, unit_mass=unit_mass, mean_force=force.mean(-1))
        wanted: dict = {"field": self._hidden is not None, "sources": bool(self._hidden)}
        forces: dict = {"friction": self._build(scales).friction, "known": known, "drive": drive}
        found = estimate(motion, self.mechanism, scales, **forces, **wanted)
        if drive and found and found.known and found.known > 0:
            # An input may be far weaker than gravity, and so says little of the masses by itself.
            scales = replace(scales, unit_mass=1 / found.known)
        return replace(scales, estimate=found)

    def _build(self, scales: Scales) -> Hamiltonian:
        return self._kind(
            self.mechanism,
            scales,
            hidden=self._hidden,
            known=self._known,
            friction=self._friction,
            actuators=self._actuators,
            point_masses="mass" in self._settings.get("priors", {}),
        )


def _known_force(potential: Potential, position: Tensor) -> Tensor:
    """The force ``(body, axis, frame)`` of the user's potential, once it is seen to be usable."""
    with (
        poutine.block(),
        poutine.trace() as tracer,
        torch.random.fork_rng(devices=[]),
        differentiating("potential"),
    ):
        potential.check(position[0])
    if sites := list(tracer.trace.nodes):
        raise ValueError(
            f"potential has the Pyro sites {sites}, which would be drawn again at every step. It "
            "must be a fixed function: leave what is unknown to remainder=True."
        )
    with differentiating("potential"):
        force = potential.force(batch_last(position)).detach()
    if not force.isfinite().all():
        raise ValueError("potential has a force that is not finite at positions in data.")
    return force
