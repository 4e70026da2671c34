"""True systems, to simulate recordings with."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import xarray as xr
from numpy.typing import ArrayLike
from torch import Tensor

from ...data.recordings import trajectories
from ...runtime.limits import check_memory
from ..actuators import Actuator, Actuators
from ..constraints import differentiating
from ..drive import Drive, checked_input
from ..drivetrain import rotor_energy
from ..dynamics import Dynamics
from ..inputs import Inputs
from ..manifold import check_shape
from ..mechanism import Mechanism, check_mechanism
from ..parameters import Values, check_mass, checked, each
from ..potential import Potential
from ..simulation import MAX_STEPS, simulate
from .loads import SHARP, SMOOTH, checked_loads, loaded
from .starts import checked_start


class System:
    """A mechanism with known masses and a known potential: H = ½ vᵀM v + V(x).

    :param mass: One mass for each body in kg, or a positive definite ``(body, body)`` matrix. A
        rigid arm between two bodies is an off-diagonal entry. It is the parameter ``mass``, unless
        it is a torch function of a dict of ``parameters``.
    :param potential: A torch function from one ``(body, axis)`` configuration to joules. If there
        are ``parameters``, a dict of them all, as tensors, is its second argument.
    :param parameters: Numbers or arrays by name, which :meth:`field` and :class:`SystemModel` can
        vary.
    :param actuators: A :class:`Torque`, :class:`Force` or :class:`MovingPivot` for each input.
    :param carried: For a moving pivot and a mass matrix: each body's weight over gravity, in kg,
        or a function like ``mass``. A uniform bar gives half of its mass to each end.
    :param dry_friction: The force in N at each slider, and then the torque in N m at each joint,
        that a slip takes. Under less, it sticks. One number stands for all.
    :param viscous_friction: Likewise, for each m/s or rad/s.
    :param rotor_inertia: Likewise, a motor's in kg or kg m², times its gear ratio squared. Each of
        these three becomes a parameter if it is given.
    """

    #: The parameters that must be above zero.
    _positive: tuple[str, ...] = ()
    # These defaults also serve older pickles.
    actuators: tuple[Actuator, ...] = ()
    _actuators: Actuators | None = None
    _loads: tuple[str, ...] = ()
    _carried: Tensor | Callable[[Values], Tensor] | None = None

    def __init__(
        self,
        mechanism: Mechanism,
        mass: ArrayLike | Callable[[Values], Tensor],
        potential: Callable[..., Tensor],
        *,
        parameters: Mapping[str, Any] | None = None,
        actuators: Sequence[Actuator] = (),
        carried: ArrayLike | Callable[[Values], Tensor] | None = None,
        dry_friction: ArrayLike | None = None,
        viscous_friction: ArrayLike | None = None,
        rotor_inertia: ArrayLike | None = None,
    ) -> None:
        check_mechanism(mechanism)
        self.mechanism = mechanism
        self._mass, self._energy, self._takes_values = mass, potential, parameters is not None
        self._values = {
            name: checked(name, value, positive=name in self._positive)
            for name, value in (parameters or {}).items()
        }
        if not callable(mass):
            if "mass" in self._values:
                raise ValueError("parameters has a 'mass', so mass must be a function of them.")
            self._values["mass"] = torch.tensor(np.asarray(mass, dtype=float))
        loads = checked_loads(
            mechanism,
            dry_friction=dry_friction,
            viscous_friction=viscous_friction,
            rotor_inertia=rotor_inertia,
        )
        if twice := sorted(loads.keys() & self._values):
            raise ValueError(f"{twice} are given by keyword and in parameters. Rename the latter.")
        self._values, self._loads = self._values | loads, tuple(loads)
        matrix = self._mass_at(self._values)
        check_mass(matrix, mechanism.num_bodies)
        self.mass = matrix.numpy().copy()
        self._potential = self._potential_at(self._values)
        with differentiating("potential"):
            self._potential.force(mechanism._generic_points().unsqueeze(-1))
        self._actuators = Actuators(mechanism, actuators)
        self.actuators = self._actuators.each
        if carried is not None:
            self._carried = (
                carried
                if callable(carried)
                else torch.tensor(each("carried", carried, len(matrix)))
            )
        elif (
            self._actuators.shakes and mechanism.pivots and self._given_mass(self._values).dim() > 1
        ):
            raise ValueError(
                "A mass matrix does not say how much of an arm its moving pivot bears. Give "
                "carried=, each body's weight over gravity: m/2 from each uniform bar at it."
            )

    @property
    def parameters(self) -> dict[str, np.ndarray]:
        """A copy of the physical parameters, by name."""
        return {name: value.numpy().copy() for name, value in self._values.items()}

    def field(self, *names: str) -> Callable[..., Tensor]:
        """The equations of motion as ``field(t, z, *values)``, in plain torch, for :func:`solve`.

        z is the flattened positions, then the flattened velocities. It must start on the
        constraints: the rods keep the lengths that they have there. Any actuators' inputs are zero.

        :param names: The parameters whose values the field takes. The others keep theirs.
        """
        self._check_names(names)
        shape = (1, 2, self.mechanism.num_bodies, self.mechanism.dim, 1)

        def field(t: Tensor, z: Tensor, *given: Tensor) -> Tensor:
            if len(given) != len(names) or z.numel() != np.prod(shape):
                raise ValueError(
                    f"The field got a state of {z.numel()} numbers and {len(given)} values, but "
                    f"needs {np.prod(shape)} (positions, then velocities) and one for each of "
                    f"{list(names)}."
                )
            values = self._with(dict(zip(names, given, strict=True)))
            dynamics = self._dynamics_at(values, relaxation=SMOOTH)
            return dynamics.vector_field(z.double().reshape(shape)).reshape(z.shape).to(z.dtype)

        return field

    def _check_names(self, names: Sequence[str]) -> None:
        if not set(names) <= set(self._values) or len(set(names)) < len(names):
            raise ValueError(
                f"{type(self).__name__} has the parameters {list(self._values)}, but got "
                f"{list(names)}. Name some of those, each once."
            )

    def _with(self, given: Mapping[str, Any]) -> Values:
        """All parameters, some of them changed. One number stands for all of a parameter's."""
        return self._values | {
            name: torch.as_tensor(value, dtype=torch.float64).expand_as(self._values[name])
            for name, value in given.items()
        }

    def _given_mass(self, values: Values) -> Tensor:
        return self._mass(values) if callable(self._mass) else values["mass"]

    def _mass_at(self, values: Values) -> Tensor:
        mass = self._given_mass(values)
        return mass.diag_embed() if mass.dim() == 1 else mass

    def _potential_at(self, values: Values) -> Potential:
        return Potential(self._energy, *([values] if self._takes_values else []))

    def _mechanism_at(self, values: Values) -> Mechanism:
        return self.mechanism

    def _force(self, position: Tensor, velocity: Tensor) -> Tensor:
        return self._potential.force(position)

    @property
    def _dynamics(self) -> Dynamics:
        return self._dynamics_at()

    def _dynamics_at(
        self, values: Values | None = None, input: Tensor | None = None, relaxation: float = SHARP
    ) -> Dynamics:
        """:param input: ``(input, batch)``, before the gains. It is zero by default."""
        own, actuators = values or self._values, self._actuators
        mass, potential = self._mass_at(own)[None], self._potential_at(own)
        mechanism = self._mechanism_at(own) if values else self.mechanism
        force = (lambda x, v: potential.force(x)) if values else self._force
        loads = {name: own[name] for name in self._loads}
        dynamics = loaded(mechanism, mass, force, loads, relaxation)
        if input is None or actuators is None:
            return dynamics
        carried = self._carried(own) if callable(self._carried) else self._carried
        shares = mass.sum(-1) if carried is None else carried[None]
        acting = (actuators.gain[:, None] * input)[None]
        return dynamics.plus(lambda x, v: actuators.force(x, acting, shares))

    def energy(self, motion: xr.Dataset) -> xr.DataArray:
        """The energy in joules of recorded or forecast motion, which must have velocities.

        It includes the rotors'. With a moving pivot, it is the energy as seen from the support.
        """
        if "velocity" not in motion:
            raise ValueError("motion has no velocity, which the kinetic energy needs.")
        position, velocity = (
            motion[name].transpose(..., "body", "axis") for name in ("position", "velocity")
        )
        check_shape(self.mechanism, position.shape, "motion")
        v = velocity.to_numpy()
        kinetic = 0.5 * np.einsum("...ia,ij,...ja->...", v, self.mass, v)
        x = torch.tensor(position.to_numpy())
        if "rotor_inertia" in self._loads:
            inertia = self._values["rotor_inertia"]
            kinetic += rotor_energy(
                self.mechanism, inertia, x.double(), torch.tensor(v).double()
            ).numpy()
        potential = self._potential.value(x).numpy()
        return position.isel(body=0, axis=0, drop=True).copy(data=kinetic + potential).rename()

    def simulate(
        self,
        position: ArrayLike,
        velocity: ArrayLike,
        time: ArrayLike,
        *,
        input: ArrayLike | None = None,
    ) -> xr.Dataset:
        """Exact recordings, with velocities, from the given states at ``time[0]``.

        Each position is first moved onto the constraints, and its velocity loses the part that
        they forbid. Steps adapt to each trajectory, for a relative error of 1e-10 each.

        :param position: ``(trajectory, body, axis)``, or ``(body, axis)`` for one start.
        :param velocity: The same shape, or anything that broadcasts with it, such as 0.
        :param time: Increasing times in seconds, ``(frame,)``.
        :param input: For a system with actuators: ``(trajectory, frame, actuator)``, ``(frame,
            actuator)`` for all trajectories, or one number. A frame's input acts until the next
            frame, and the first has held before. One start may serve many trajectories' inputs.
        """
        clock = np.array(time, dtype=float)
        rising = clock.ndim == 1 and np.isfinite(clock).all() and (np.diff(clock) > 0).all()
        if not rising or not 2 <= len(clock) <= MAX_STEPS:
            raise ValueError(
                f"time must be one array of 2 to {MAX_STEPS:,} finite, increasing times."
            )
        start, drive = checked_start(self.mechanism, position, velocity), None
        u = checked_input(
            input, len(self.actuators), len(start) if len(start) > 1 else None, len(clock)
        )
        start = start if u is None else start.expand(len(u), -1, -1, -1)
        check_memory(
            8 * (start.numel() * (3 * len(clock) + 40) + (0 if u is None else 3 * u.size)),
            f"Simulating {len(start):,} trajectories of {len(clock):,} frames",
            "Ask for fewer, or in several calls.",
        )
        if u is not None and self._actuators:
            value = torch.tensor(np.where(np.isnan(u), u[:, -2:-1], u))
            inputs = Inputs(torch.tensor(clock - clock[0]).expand(len(u), -1), value)
            drive = Drive(inputs, self._actuators.delay)
        paths = simulate(partial(self._dynamics_at, None), start, clock, drive).numpy()
        return trajectories(paths[:, :, 0], clock, paths[:, :, 1], input=u)
