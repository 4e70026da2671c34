"""What a CHNN's drives bring: rotors, friction that sticks, and a moving pivot's load."""

import torch
from torch import Tensor
from torch.distributions.transforms import identity_transform

from ...mechanics.actuators import Actuators, Torque
from ...mechanics.drivetrain import Drivetrain
from ...mechanics.friction import Friction
from ...mechanics.joints import Joints
from ...mechanics.mechanism import Mechanism
from ..learned.parameterisation import Prior, Values, log_normal
from ..scales import Scales

# The time in which friction stops a slow joint, in time scales. A shorter one needs shorter steps,
# and a longer one lets a joint overshoot where it stops.
_RELAXATION = 0.02


class Drives:
    """The sites ``rotor``, for each of :attr:`rotors`, and ``pivot_share``.

    A rotor at a pivot moves as the first body's mass does, and so is part of that. Unless the
    bodies are ``point_masses``, an arm has a term of M with its pivot, which counts only if that
    moves. ``pivot_share`` is that term over the mass of the body at its end.
    """

    def __init__(
        self, mechanism: Mechanism, scales: Scales, actuators: Actuators | None, point_masses: bool
    ) -> None:
        self._mechanism, self._joints, self._scales = mechanism, Joints(mechanism), scales
        joints = {x.joint for x in (actuators.each if actuators else ()) if isinstance(x, Torque)}
        geared = sorted(k for k in joints if k >= self._joints.inner and mechanism.dim == 2)
        #: The names of the joints that have one.
        self.rotors = [self._joints.names[k] for k in geared]
        self._at_joints = torch.eye(len(self._joints.names), dtype=torch.float64)[geared]
        rod = min(mechanism._lengths.tolist(), default=0.0)
        self._inertia = (scales.unit_mass or 1.0) * rod**2 * self._at_joints.sum(1)
        spread = actuators and actuators.shakes and not point_masses
        pivoted = sorted({body for body, *_ in mechanism.pivots if spread})
        self._at_bodies = torch.eye(mechanism.num_bodies, dtype=torch.float64)[pivoted]

    def priors(self) -> dict[str, Prior]:
        ones = self._at_bodies.sum(1)
        priors = {
            "rotor": log_normal(1e-2 * self._inertia, 2.5),
            "pivot_share": Prior(0 * ones, ones, identity_transform),
        }
        return {name: prior for name, prior in priors.items() if prior.loc.numel()}

    def start(self) -> Values:
        """Overstated, as the friction is."""
        return {"rotor": 0.05 * self._inertia}

    def physical(self, values: Values) -> Values:
        rows = {f"rotor inertia, {x}": values["rotor"][:, k] for k, x in enumerate(self.rotors)}
        shares = range(len(self._at_bodies))
        return rows | {f"pivot_share[{k}]": values["pivot_share"][:, k] for k in shares}

    def labels(self, name: str) -> dict:
        return {"dims": ("joint",), "coords": {"joint": self.rotors}} if name == "rotor" else {}

    def drivetrain(
        self, values: Values, sticking: Friction | None
    ) -> tuple[Values, Drivetrain | None]:
        """The values with only the friction that is left to be a force, and the rest."""
        dry, rotor = None, self.rotor(values) if self.rotors else None
        if sticking:
            smooth, dry = sticking.sticking(values["friction"])
            values = values | {"friction": smooth}
        if rotor is None and dry is None:
            return values, None
        return values, Drivetrain(self._mechanism, rotor, dry, _RELAXATION * self._scales.time)

    def carried(self, values: Values, mass: Tensor) -> Tensor:
        """The masses ``(member, body)`` that a moving pivot has to carry along."""
        shares = values["pivot_share"] @ self._at_bodies.to(mass) if len(self._at_bodies) else 0
        return mass.sum(-1) + shares * mass.diagonal(dim1=-2, dim2=-1)

    def rotor(self, values: Values) -> Tensor:
        """The inertias ``(member, place)`` of a model that has :attr:`rotors`."""
        at_joints = values["rotor"] @ self._at_joints.to(values["rotor"])
        return torch.nn.functional.pad(at_joints, (len(self._mechanism.sliders), 0))
