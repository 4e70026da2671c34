"""A true system with unknown physical parameters, as a Pyro model."""

import math
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import pyro
import pyro.distributions as dist
import torch
import xarray as xr
from numpy.typing import ArrayLike
from pyro.distributions.torch_distribution import TorchDistributionMixin
from torch import Tensor

from ...data.recordings import AXES
from ...density.model import torch_seed
from ...mechanics.friction import LAWS, Friction
from ...mechanics.parameters import each
from ...mechanics.systems.system import System
from ...results.forecasts import posterior_draws
from ...results.tree import ArviZData
from ..motion import check_inputs, check_order
from ..scales import Scales
from .equations import Equations
from .forecast import forecast
from .windows import SystemWindows

_KINDS = ("position", "velocity")
_NOISES = ("noise", "velocity_noise")
_OWN_SITES = (*_KINDS, *_NOISES, "start", "window", "along_constraints")


class SystemModel:
    """A Pyro model of a :class:`System`'s recorded motion, some of its parameters being unknown.

    It is called on the windows that :meth:`prepare` cuts. Each has its own unknown start, so that
    chaos cannot split the posterior into many modes. The latent sites are:

    - each name in ``priors``;
    - ``friction``, ``(channel, law)``, if asked for: as in a :class:`CHNN`, and in SI units;
    - ``noise`` and, if velocities were measured, ``velocity_noise``, unless they are known;
    - ``start``, each window's first state, as an offset from what its first frames suggest.

    :param system: Gives the equations, and the values of the parameters that are known. Its rods
        must be within 3% of the recorded ones, even if their lengths are unknown. If it has
        actuators, the recordings need their inputs.
    :param priors: A Pyro distribution for each unknown among ``system.parameters``: of that
        parameter's shape, or a scalar one for a value that all its entries share.
    :param friction: Whether to add dry, viscous and air friction on each body and at each joint.
        Their priors are wide and log-normal, unless ``priors`` has one for ``"friction"``.
    :param noise: The sd of each recorded coordinate in m, or its prior. By default the prior is
        wide and log-normal about the data's roughness.
    :param velocity_noise: The same in m/s.
    """

    #: Those of the first data that the model meets. Their speed rounds off dry friction at rest.
    _scales: Scales | None = None

    def __init__(
        self,
        system: System,
        priors: Mapping[str, dist.TorchDistribution],
        *,
        friction: bool = False,
        noise: float | dist.TorchDistribution | None = None,
        velocity_noise: float | dist.TorchDistribution | None = None,
    ) -> None:
        if not isinstance(system, System):
            raise TypeError(
                f"system is a {type(system).__name__}; it must be a System, such as "
                "SpringPendulum(). To learn a Mechanism's forces, use a CHNN."
            )
        if not isinstance(priors, Mapping):
            raise TypeError(f"priors is {priors!r}; it must be a dict of distributions by name.")
        self.system, self._friction, priors = system, bool(friction), dict(priors)
        self._friction_prior = None
        if "friction" in priors and "friction" not in system._values:
            if not friction:
                raise ValueError("priors has one for 'friction', which needs friction=True.")
            self._friction_prior = _friction_prior(priors.pop("friction"), system)
        system._check_names(list(priors))
        if taken := set(priors) & {*_OWN_SITES, *["friction"] * self._friction}:
            raise ValueError(f"The model has its own sites {sorted(taken)}. Rename the parameters.")
        self._priors = {
            name: _prior(name, prior, system._values[name].shape) for name, prior in priors.items()
        }
        self._noises = {
            name: _noise(name, given)
            for name, given in zip(_NOISES, (noise, velocity_noise), strict=True)
        }

    def prepare(self, data: xr.Dataset, *, window: float | None = None) -> SystemWindows:
        """Check recorded motion against the system's mechanism, and cut it into windows.

        :param window: About how many seconds each lasts. The default is 2.5 radians of a swing.
            Longer ones give narrower posteriors, until chaos makes false modes.
        """
        windows = SystemWindows.cut(data, self.system, window)
        self._scales = self._scales or windows.scales
        check_order(self._scales.input_names, data=data)
        return windows

    def __call__(self, windows: SystemWindows, observe: bool = True) -> dict[str, Tensor]:
        """
        :param observe: Whether to condition on the windows, or to draw their measurements.
        :return: ``position`` and, if it was measured, ``velocity``, each
            ``(window, frame, body, axis)``.
        """
        if not isinstance(windows, SystemWindows):
            raise TypeError(
                f"The model takes its own windows, not a {type(windows).__name__}. Make them with "
                "model.prepare(data)."
            )
        width = len(windows.drive.delay) if windows.drive else 0
        check_inputs(width, len(self.system.actuators), "windows")
        self._scales = self._scales or windows.scales
        equations = self._equations(self._scales)
        values = [pyro.sample(name, prior).double() for name, prior in self._priors.items()]
        if equations.friction:
            values.append(self._sample_friction(equations.friction, self._scales))
        noises = [self._sample_noise(kind, windows) for kind in range(windows.seen.shape[2])]
        with pyro.plate("window", len(windows), dim=-1):
            prior = dist.Normal(
                torch.zeros_like(windows.chart[0, 0]), windows.prior_scale
            ).to_event(1)
            path = equations.paths(windows, values, pyro.sample("start", prior))
            return {
                _KINDS[kind]: self._observe(windows, kind, path[..., kind, :, :], noise, observe)
                for kind, noise in enumerate(noises)
            }

    def forecast(
        self,
        result: ArviZData | xr.Dataset,
        history: xr.Dataset,
        horizon: ArrayLike,
        *,
        input: ArrayLike | None = None,
        num_samples: int = 200,
        observation_noise: bool = False,
        seed: int = 0,
    ) -> xr.Dataset:
        """Draw the motion that follows each trajectory of ``history``.

        Each draw has its own parameters, and a start that is estimated under them from the last
        2.5 radians of a swing. The arguments and the result are as in :meth:`Posterior.forecast`.

        :param result: What :func:`sample` gave for this model, or its ``posterior``.
        """
        if (scales := self._scales) is None:
            raise ValueError("The model has met no data. Call prepare on those that were fitted.")
        check_order(scales.input_names, history=history, input=input)
        equations = self._equations(scales)
        known = {name: x for name, x in self._noises.items() if isinstance(x, Tensor)}
        found = posterior_draws(result, num_samples, {*equations.ranks, "noise"} - set(known))
        draws = {name: torch.tensor(x).double() for name, x in found.items()}
        draws |= {name: x.expand(num_samples) for name, x in known.items()}
        with torch_seed(np.random.default_rng(seed)):
            return forecast(equations, draws, scales, history, horizon, input, observation_noise)

    def _equations(self, scales: Scales) -> Equations:
        ranks = {name: prior.event_dim for name, prior in self._priors.items()}
        if not self._friction:
            return Equations(self.system, ranks, None, scales.time)
        friction = Friction(self.system.mechanism, speed=scales.speed, length=scales.length)
        return Equations(self.system, ranks | {"friction": 2}, friction, scales.time)

    def _sample_friction(self, friction: Friction, scales: Scales) -> Tensor:
        # As in a CHNN: most laws are absent, and a flat prior would give each a share.
        force = self.system.mass.diagonal().mean() * scales.speed / scales.time
        default = dist.LogNormal((1e-3 * force * friction.units()).log(), 2.5).to_event()
        coords = {"channel": friction.channels, "law": list(LAWS)}
        labels: Any = {"dims": tuple(coords), "coords": coords}
        return pyro.sample("friction", self._friction_prior or default, infer=labels).double()

    def _sample_noise(self, kind: int, windows: SystemWindows) -> Tensor:
        name, scales = _NOISES[kind], windows.scales
        given = self._noises[name]
        if given is None:
            rough = torch.tensor(scales.noise * scales.velocity_ratio**kind, dtype=torch.float64)
            given = dist.LogNormal(rough.log(), 2.0)
        return given if isinstance(given, Tensor) else pyro.sample(name, given).double()

    def _observe(
        self, windows: SystemWindows, kind: int, path: Tensor, noise: Tensor, observe: bool
    ) -> Tensor:
        mechanism, seen = self.system.mechanism, windows.seen[:, :, kind]
        fn = dist.Normal(path, noise[..., None, None, None], validate_args=False)
        labels = {"dims": ("frame", "body", "axis"), "coords": {"axis": AXES[: mechanism.dim]}}
        if observe and kind == 0 and windows.scales.on_constraints:
            # Frames made from angles have no noise across the rods, which would pass for precision.
            exact = mechanism._num_constraints * seen.flatten(2).all(-1).sum(-1)
            pyro.factor("along_constraints", exact * (math.sqrt(2 * math.pi) * noise).log())
        recorded = windows.recorded[:, :, kind] if observe else None
        return pyro.sample(
            _KINDS[kind], fn.mask(seen).to_event(3), obs=recorded, infer=cast(Any, labels)
        )


def _prior(name: str, given: Any, shape: tuple[int, ...]) -> Any:
    if not isinstance(given, TorchDistributionMixin):
        raise TypeError(
            f"The prior of {name} is {given!r}; it must be one of pyro.distributions. A known "
            "value belongs to the system."
        )
    prior = given.to_event()
    if prior.event_shape not in ((), shape):
        raise ValueError(
            f"The prior of {name} has shape {tuple(prior.event_shape)}; it must be "
            f"{tuple(shape)}" + (", or () for one value that all entries share." if shape else ".")
        )
    return prior


def _friction_prior(given: Any, system: System) -> Any:
    channels = Friction(system.mechanism, speed=1, length=1).channels
    shape = len(channels), len(LAWS)
    if not (
        isinstance(given, TorchDistributionMixin)
        and given.shape() in ((), shape[1:], (shape[0], 1), shape)
        and not given.support.check(-torch.ones(given.shape())).any()
    ):
        raise ValueError(
            f"The prior of friction is {given!r}; it must be a Pyro distribution that is never "
            f"negative, and broadcasts to the channels {channels} by the laws {list(LAWS)}."
        )
    return given.expand(shape[: 2 - given.event_dim]).to_event()


def _noise(name: str, given: Any) -> Any:
    if isinstance(given, torch.distributions.Distribution):
        return _prior(name, given, ())
    return None if given is None else torch.tensor(each(name, given, positive=True))
