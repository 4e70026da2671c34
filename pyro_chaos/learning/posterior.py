"""A fitted model, and what can be asked of it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyro.distributions as dist
import torch
import xarray as xr
from numpy.typing import ArrayLike
from pyro import poutine
from pyro.infer.autoguide import AutoDelta

from ..data.recordings import as_floats
from ..density.model import torch_seed
from ..guides.members import MemberGuide
from ..guides.mixture import Mixture
from ..mechanics.manifold import check_shape
from ..models.learned.model import LearnedModel
from ..models.learned.parameterisation import Parameterisation
from ..models.learned.process_noise import Noise
from ..models.windows import Windows
from ..results.tree import ArviZData
from ..runtime.devices import checked_device
from ..runtime.limits import check_memory
from .chains import Chains
from .export import export_posterior
from .forecast import MAX_SAMPLES, forecast
from .futures import Futures
from .recalibration import Recalibration
from .saving.contents import Contents, plain_mixture, read, write
from .saving.functions import Function
from .smoothing import smooth
from .summary import summarise
from .tracker import DRAWS, Tracker

_EXPORTED_WINDOWS = 100


class Posterior:
    """What :func:`fit` and :func:`load` return.

    For a guide, calls with the same ``num_samples`` and ``seed`` use the same draws, in one order.

    :ivar model: The model.
    :ivar guide: The trained guide, for ``Predictive``, or None if the weights were sampled.
    :ivar recalibration: How forecasts of held-back data changed the error bars.
    :ivar info: The method, its members, the iterations, why they stopped, and the seconds taken.
    """

    _own: Parameterisation | None = None

    def __init__(
        self,
        model: LearnedModel,
        guide: MemberGuide | AutoDelta | None,
        mixture: Mixture,
        chains: Chains | None,
        windows: Windows,
        recalibration: Recalibration,
        info: dict[str, Any],
        reading: dict[str, Any] | None = None,
        params: Parameterisation | None = None,
    ) -> None:
        self.model, self.guide, self.recalibration, self.info = model, guide, recalibration, info
        if isinstance(mixture.gaussians, dist.MultivariateNormal):
            mixture = plain_mixture(mixture.loc, mixture.gaussians.scale_tril)
        self._mixture, self._chains = mixture, chains
        self._windows = windows.thinned(_EXPORTED_WINDOWS)
        #: The keywords of ``read_trajectories`` with which the command read the data.
        self._reading = reading or {}
        self._own = params

    @property
    def _params(self) -> Parameterisation:
        """The latents of the program that was fitted, which may add to the model's or fix some."""
        return self._own or self.model._parameterisation

    @cached_property
    def _spacing(self) -> float:
        """The seconds between those frames of a history that are read."""
        params = self._params
        return Noise.of(params.constrain(self._mixture.loc[:1]), params).spacing(params)

    def __repr__(self) -> str:
        return f"Posterior({self.info}, {self.recalibration})"

    def forecast(
        self,
        history: xr.Dataset,
        horizon: ArrayLike,
        *,
        input: ArrayLike | None = None,
        num_samples: int = 200,
        observation_noise: bool = False,
        seed: int = 0,
        device: str | torch.device = "cpu",
    ) -> xr.Dataset:
        """Draw the motion that follows each trajectory of ``history``.

        The draws differ in the weights, in the starting state, and in the process noise. Each
        is a path on the constraints.

        :param history: Recorded motion that ends where the forecast starts. One frame with
            velocities is taken as exact. From more frames the state is estimated.
        :param horizon: Increasing seconds after each history's last frame.
        :param input: For a driven model, ``(trajectory, horizon, actuator)``, or ``(horizon,
            actuator)`` for all alike. The k-th acts over the interval that ends at the k-th
            horizon. The first takes the place of that in the history's last frame.
        :param observation_noise: Whether to predict measurements, not states.
        :param device: ``"cuda"`` follows the paths on a GPU.
        :return: ``position`` and ``velocity``, ``(draw, trajectory, horizon, body, axis)``.
        """
        with self._futures(num_samples, seed) as futures:
            place = checked_device(device)
            result = forecast(futures, history, horizon, input, observation_noise, place)
        return result.assign_attrs(self._attrs(), observation_noise=int(observation_noise))

    def smooth(self, data: xr.Dataset, *, num_samples: int = 200, seed: int = 0) -> xr.Dataset:
        """Draw the states at the frames of ``data``, each given the frames before and after it.

        Missing frames and glitches are filled in. Before a trajectory's first frame that shows
        anything, after its last, and in a gap of several swings, the result is NaN.

        :return: ``position`` and ``velocity``, ``(draw, trajectory, frame, body, axis)``. A CHNN's
            has ``energy`` too, in the unit of :meth:`potential`. What was learned of the potential
            is 0 at the first frame.
        """
        with self._futures(num_samples, seed) as futures:
            return smooth(futures, data).assign_attrs(self._attrs())

    def tracker(self, *, noise: float | None = None) -> Tracker:
        """A filter for frames that arrive one by one: ``update(time, position)``, and then
        ``forecast(horizon)``. For a driven model both take ``input``.

        :param noise: The sd of their positions in metres, if it is not that of the training data.
        """
        with self._futures(DRAWS, 0) as futures:
            return Tracker(futures, noise, self._attrs())

    def to_arviz(
        self, *, predictions: xr.Dataset | None = None, num_samples: int = 200, seed: int = 0
    ) -> ArviZData:
        """The posterior for ArviZ, with the observed data, log-likelihood and posterior predictive
        of up to 100 windows, spread evenly over the data.

        :param predictions: A forecast, to become the group of that name.
        :param num_samples: The draws to take from a guide. Chains are exported whole.
        """
        attrs = self.info | self._attrs()
        with self._drawing(num_samples, seed) as draws:
            return export_posterior(
                self._params, self._windows, draws, self._chains, predictions, attrs
            )

    def summary(
        self, *, mass: Mapping[int, float] | None = None, num_samples: int = 1000, seed: int = 0
    ) -> pd.DataFrame:
        """The mean, sd, 5% and 95% points and unit of the masses, friction, noise and gravity.

        Masses are in kg if a potential, a force or a torque is known, or if they have a prior, and
        otherwise relative to ``mass[0, 0]``. ``g`` is given if the learned force is a uniform
        field. Where every body is on a pivot's rod, as in a single pendulum, it takes the bodies
        for point masses, unless the pivot moves. Process noise that is switched off has no rows.

        :param mass: One body's mass in kg, such as ``{1: 0.25}`` for ``mass[1, 1]``, which puts
            the other masses and the friction in kg too.
        """
        with self._drawing(num_samples, seed) as draws:
            return summarise(self._params, draws, self._windows, mass)

    def potential(
        self, position: ArrayLike, *, num_samples: int = 200, seed: int = 0
    ) -> xr.DataArray:
        """Draws of the potential energy at configurations ``(point, body, axis)``.

        Motion shows only differences in energy, so each draw is 0 at the first point. It shows them
        only on the constraints, and near the data. The unit is the joule if part of the potential
        is known, and otherwise J per kg of ``mass[0, 0]``.
        """
        params, points = self._params, as_floats(position, "position")
        check_shape(self.model.mechanism, points.shape, "position")
        if points.ndim != 3 or len(points) == 0:
            raise ValueError(f"position has shape {points.shape}; it must be (point, body, axis).")
        if not np.isfinite(points[0]).all():
            raise ValueError("The first point of position, where the energy is 0, must be finite.")
        with self._drawing(num_samples, seed) as draws:
            check_memory(
                24 * len(draws) * len(points),
                f"{len(draws):,} draws at {len(points):,} points",
                "Lower num_samples, or give fewer points.",
            )
            values = params.constrain(draws)
            parts = [params.potential(values, x) for x in torch.tensor(points).split(1000)]
        energy = torch.cat(parts, 1).numpy()
        return xr.DataArray(energy - energy[:, :1], dims=("draw", "point"), name="potential")

    def save(self, path: str | os.PathLike) -> None:
        """Write the model and its posterior to one netCDF file, for :func:`load`.

        A file that is there is replaced, but only by a complete new one. Besides the weights it
        holds the recorded windows that :meth:`to_arviz` exports.
        """
        parts = self.model, self.guide, self._mixture, self._chains, self._windows
        write(path, Contents(*parts, self.recalibration, self.info, self._reading, self._params))

    @contextmanager
    def _drawing(self, count: int, seed: int) -> Iterator[torch.Tensor]:
        if not isinstance(count, int | np.integer) or not 1 <= count <= MAX_SAMPLES:
            raise ValueError(f"num_samples is {count!r}; it must be from 1 to {MAX_SAMPLES}.")
        size = self._mixture.loc.shape[1]
        check_memory(
            24 * count * size, f"{count:,} draws of {size:,} unknowns", "Lower num_samples."
        )
        with torch_seed(np.random.default_rng(seed)), poutine.block(), torch.no_grad():
            yield self._mixture.stratified(int(count))

    @contextmanager
    def _futures(self, count: int, seed: int) -> Iterator[Futures]:
        found, params = self.recalibration, self._params
        errors = (found.start, found.weights), found.waves(params), found.louder(params)
        with self._drawing(count, seed) as draws:
            yield Futures(params, draws, self._mixture.loc, *errors)

    def _attrs(self) -> dict[str, Any]:
        found = {f"recalibration_{k}": float(v) for k, v in asdict(self.recalibration).items()}
        return found | {"method": self.info["method"]}


def load(
    path: str | os.PathLike,
    *,
    potential: Function | None = None,
    constraint: Function | None = None,
) -> Posterior:
    """Read what :meth:`Posterior.save` wrote. Nothing in the file is run or unpickled.

    A file holds no code, so functions of your own must be given again. Each is compared with the
    original at points that the file keeps, and is refused if it differs.

    :param potential: The model's known potential, if it was made with one.
    :param constraint: The mechanism's constraint function, if it was made with one.
    :raises ValueError: If the file is damaged, is no saved posterior, or is of a newer format.
    """
    return Posterior(*read(path, potential, constraint))
