"""What the models that learn from recordings share: windows, latents and observations."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import pyro
import pyro.distributions as dist
import torch
import xarray as xr
from torch import Tensor
from torch.distributions import Distribution
from torch.distributions.transforms import ExpTransform

from ...data.recordings import AXES
from ...mechanics.actuators import Actuators
from ...mechanics.mechanism import Mechanism, check_mechanism
from ...runtime.caller import warn_user
from ..motion import Motion, check_order, input_names
from ..scales import Scales
from ..windows import Windows, cut
from .filtering.passes import filter_of
from .filtering.predictive import predictive
from .mass import ToMass
from .parameterisation import Parameterisation, Values, wants_recordings
from .priors import checked_priors, with_priors
from .program import Program
from .training.gauss_newton import GaussNewton
from .training.problem import Problem

# An observed site's density is taken off again in the factor. Were an error more sds than this,
# rounding would leave false peaks in their sum. With far fewer, it would misstate real errors.
_MOST_SDS = 1e3


class LearnedModel(ABC):
    """A Pyro model of a mechanism's motion, called on the windows that :meth:`prepare` cuts.

    A model is its class, its mechanism, its ``_settings`` and, once prepared, its scales. All that
    is learned lies outside it, in flat vectors of its unknowns.
    """

    #: Whether :func:`fit`, given no guide, makes one point estimate.
    _point_by_default = False
    _problem: type[Problem] = Problem
    _actuators: Actuators | None = None

    def __init__(
        self,
        mechanism: Mechanism,
        *,
        hidden: Sequence[int],
        priors: Mapping[str, Distribution] | None = None,
        **settings: Any,
    ) -> None:
        check_mechanism(mechanism)
        if np.ndim(hidden) != 1 or not all(
            isinstance(width, int | np.integer) and width > 0 for width in hidden
        ):
            raise ValueError(f"hidden is {hidden!r}; it must be positive widths, such as (16, 16).")
        self.mechanism = mechanism
        #: The constructor's keywords: plain values, but for the user's functions and priors.
        self._settings: dict[str, Any] = {"hidden": tuple(map(int, hidden)), **settings}
        if priors is not None and (priors := checked_priors(priors)):
            self._settings["priors"] = priors
        self._prepared: Parameterisation | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """All but the settings and the scales is made anew, so a pickle outlives private names."""
        vars(self).update(state)
        ours: Any = next(k for k in type(self).__mro__ if k.__module__.startswith("pyro_chaos."))
        ours.__init__(self, state["mechanism"], **state["_settings"])
        if state["_prepared"] is not None:
            self._fix(state["_prepared"].scales)

    @abstractmethod
    def _build(self, scales: Scales) -> Parameterisation: ...

    def prepare(self, data: xr.Dataset) -> Windows:
        """Check recorded motion against the mechanism, and cut it into windows.

        The first call fixes the model's scales of length, time and noise, and so its priors.
        """
        motion = Motion.read(data, self.mechanism, "data", len(self._actuators or ())).paced()
        params = self._prepared or self._parameterise(
            replace(self._measure(motion), input_names=input_names(data))
        )
        check_order(params.scales.input_names, data=data)
        motion.check_fit(self.mechanism, "data", params.scales.noise)
        if motion.has_velocity and params.scales.process_noise and not params.scales.velocity_noise:
            warn_user(
                "This model was first prepared on positions alone, so it cannot learn the noise of "
                "these velocities, and may fit poorly. Make a new model for them.",
                UserWarning,
            )
        if params.camera and params.camera.runs not in (0, len(motion.time)):
            raise ValueError(
                f"The priors of {params.camera.by_run} are for {params.camera.runs} runs, but data "
                f"has {len(motion.time)} trajectories. Give one entry for each."
            )
        windows = cut(motion, self.mechanism, params.scales)
        self._prepared = params
        return windows

    def __call__(
        self, windows: Windows, batch_size: int | None = None, observe: bool = True
    ) -> None:
        """
        :param batch_size: The number of windows to subsample, if not all.
        :param observe: Whether to condition on the windows. If not, each frame of ``position``
            ``(window, frame, body, axis)`` is drawn as the filter predicts it from the recorded
            frames before it, with measurement noise and process noise.
        """
        if not isinstance(windows, Windows):
            raise TypeError(
                f"The model takes windows, not a {type(windows).__name__}. Make them with "
                "model.prepare(data)."
            )
        values, batch = self._sample_latents()
        if not wants_recordings(self, values, windows if observe and not batch_size else None):
            return
        size = None if batch_size is None else min(batch_size, len(windows))
        with pyro.plate("window", len(windows), subsample_size=size, dim=-1) as index:
            self._observe(values, batch, windows[cast(Tensor, index)], observe)

    @property
    def _parameterisation(self) -> Parameterisation:
        if self._prepared is None:
            raise RuntimeError("The model has no scales yet. Call its prepare(data) first.")
        return self._prepared

    def _measure(self, motion: Motion) -> Scales:
        return Scales.measure(motion, self.mechanism)

    def _fix(self, scales: Scales) -> None:
        """Take the scales that an equal model's :meth:`prepare` measured."""
        self._prepared = self._parameterise(scales)

    def _parameterise(self, scales: Scales) -> Parameterisation:
        return with_priors(self._build(scales), self._settings.get("priors", {}))

    def _least_squares(
        self, program: Program, generator: torch.Generator, network: bool
    ) -> Problem:
        problem = self._problem(program.params, program.windows, program.remainder, network)
        return problem.thinned().dithered(generator)

    @torch.no_grad()
    def _gauss_newton(
        self, members: Tensor, windows: Windows, *args: Any, program: Callable, **kwargs: Any
    ) -> Tensor:
        """Roots of the covariances about flat vectors, which ``AutoLaplace`` asks for."""
        generator = torch.Generator().manual_seed(0)
        problem = self._least_squares(Program(program, windows), generator, network=True)
        found = (
            GaussNewton(problem.on_branches(x).thinned(), x, generator) for x in members.split(1)
        )
        return torch.cat([each.root for each in found])

    def _sample_latents(self) -> tuple[Values, torch.Size]:
        """The latents with outer plates flattened into members, and the shape of those plates."""
        params = self._parameterisation
        values: Values = {}
        shapes = {}
        for name, prior in params.priors.items():
            scale = prior.scale
            if name == params.out:
                scale = scale * values[params.amplitude][(..., *[None] * scale.dim())]
            family = dist.LogNormal if isinstance(prior.transform, ExpTransform) else dist.Normal
            fn: Any = prior.given or family(prior.loc, scale).to_event(prior.loc.dim())
            if isinstance(prior.transform, ToMass):
                fn = dist.TransformedDistribution(fn, prior.transform)
            value = pyro.sample(name, fn, infer=cast(Any, params.labels(name)))
            # Predictive(parallel=True) leaves out the windows' dimension where there is an event.
            if fn.event_shape and value.dim() == len(fn.event_shape) + 1 and len(value) > 1:
                value = value.unsqueeze(1)
            values[name], shapes[name] = value, fn.event_shape
        batch = torch.broadcast_shapes(
            *(value.shape[: value.dim() - len(shapes[name])] for name, value in values.items())
        )
        if batch and batch[-1] != 1:
            raise ValueError(
                f"The latents have the batch shape {tuple(batch)}, but dimension -1 is the plate "
                "over windows. Put an outer plate at dim=-2, or set max_plate_nesting=1."
            )
        members = {
            name: value.double().expand(batch + shapes[name]).reshape(-1, *shapes[name])
            for name, value in values.items()
        }
        for name, value in params.constants(members).items():
            pyro.deterministic(name, value[0])
        return members, batch[:-1]

    def _observe(self, values: Values, batch: torch.Size, windows: Windows, observe: bool) -> None:
        found = predictive(filter_of(self._parameterisation), values, windows)
        path, scale, rest = (x.reshape(*batch, *x.shape[1:]) for x in found)
        labels = {"dims": ("frame", "body", "axis"), "coords": {"axis": AXES[: self.mechanism.dim]}}
        for kind, name in enumerate(("position", "velocity")[: windows.seen.shape[2]]):
            mean, sd = path[..., kind, :, :], scale[..., kind, :, :]
            recorded = windows.recorded[:, :, kind]
            if observe:
                sd = sd.maximum((recorded - mean).abs() / _MOST_SDS)
            fn = (
                dist.Normal(mean, sd, validate_args=False)
                .mask(windows.seen[:, :, kind])
                .to_event(3)
            )
            pyro.sample(name, fn, obs=recorded if observe else None, infer=cast(Any, dict(labels)))
            rest = rest - fn.log_prob(recorded)
        if observe:
            # What the coordinates' correlations and the heavy tails add to the sites above.
            pyro.factor("marginal", rest)
