"""Draws of a posterior's paths: where each starts, and where it goes."""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from typing import Any

import torch
import xarray as xr
from torch import Tensor

from ..mechanics.discrepancy import draw_waves
from ..mechanics.inputs import Inputs
from ..models.learned.camera import NEW
from ..models.learned.filtering.passes import filter_of
from ..models.learned.history import Draws, History
from ..models.learned.parameterisation import Parameterisation, Values
from ..models.learned.paths import follow, is_felt, kicks
from ..models.learned.process_noise import GROWTH, SIZE, TIME, Noise
from ..models.windows import Windows
from ..runtime.devices import CPU

# The numbers of a batch of paths: those that fit a processor's cache, and that keep a GPU busy.
_BATCH, _GPU_BATCH = 1_000_000, 100_000_000


class Futures:
    """Of flat ``draws``, which lie about the ``centres`` in turn, with torch's global generator.

    :param spread: Factors on the uncertainty of the starts, and on the process noise.
    :param waves: The size and growth of a discrepancy that takes the place of process noise.
    :param louder: A factor on the measurement noise of forecasts.
    """

    def __init__(
        self,
        params: Parameterisation,
        draws: Tensor,
        centres: Tensor,
        spread: tuple[float, ...],
        waves: tuple[float, float] | None = None,
        louder: float = 1.0,
    ) -> None:
        self.params, self._waves, values = params, waves, params.constrain(draws)
        self._process, self._members, self.louder = spread[1], len(centres), louder
        self.network = params.has_network(values)
        about = self._as_filtered(params.constrain(centres[: len(draws)]))
        # A last run stands for a new one: each draw takes a fitted run's values, about their mean.
        for name in params.camera.by_run if params.camera else ():
            each, index = values[name], torch.arange(len(draws))
            values[name] = torch.cat([each, each[index, index % each.shape[1], None]], 1)
            about[name] = torch.cat([about[name], about[name].mean(1, keepdim=True)], 1)
        self.spacing = Noise.of(about, params).spacing(params)
        self.draws, self._runs = Draws(values, about, spread[0]), torch.tensor([NEW])

    def __getitem__(self, index: Tensor) -> "Futures":
        """Some of the draws, for :meth:`paths`."""
        values = {name: x[index] for name, x in self.draws.values.items()}
        (twin := copy(self)).draws = self.draws._replace(values=values)
        return twin

    def of_runs(self, windows: Windows, data: xr.Dataset) -> Windows:
        """The windows of ``data``, as of the fitted runs that it names, or else of new ones."""
        runs = self.params.camera.runs if self.params.camera else 0
        if not runs or "run" not in data.coords:
            return replace(windows, trajectory=torch.full_like(windows.trajectory, NEW))
        named = data["run"]
        if not (set(named.dims) <= {"trajectory"} and named.isin(range(NEW, runs)).all()):
            raise ValueError(
                f"The coordinate 'run' is {named.values}. For each trajectory it must be the "
                f"number of a fitted run, from 0 to {runs - 1}, or {NEW} for a new one."
            )
        each = torch.tensor(named.values).long().expand(data.sizes.get("trajectory", 1))
        return replace(windows, trajectory=each[windows.trajectory])

    def shown(self, states: Tensor, runs: Tensor, part: slice = slice(None)) -> Tensor:
        """Some draws' ``(draw, run, time, 2, body, axis)``, in the frame of the recordings."""
        if (camera := self.params.camera) is None:
            return states
        view = camera.view({k: x[part] for k, x in self.draws.values.items()}, runs[:, None])
        return camera.shown(view, states.flatten(-2)).reshape(states.shape)

    def starts(self, past: Windows) -> tuple[Tensor, Windows]:
        """``(draw, window, 3, body × axis)``, and the windows with their levels of noise.

        From now on, `paths` are shown as these windows' runs were recorded.
        """
        self._runs = past.trajectory
        history = History(filter_of(self.params, self.network), past, self.draws)
        return history.states(last=True)[:, :, 0], history.windows

    def paths(
        self, start: Tensor, times: Tensor, device: torch.device, input: Inputs | None = None
    ) -> Iterator[tuple[slice, Tensor]]:
        """Some draws at a time, with their paths ``(draw, path, time, 2, body, axis)``.

        :param input: Each path's, if the model is driven. All times count from the start.
        """
        params, span = self.params, float(times.max())
        jumps = 8 * span / params.scales.time + (input.value[0].numel() if input else 0)
        length = start[0].numel() * (times.shape[1] + jumps)
        size = max(int((_BATCH if device == CPU else _GPU_BATCH) / length), 1)
        noise, seeds = Noise.of(self.draws.values, params), torch.randint(2**62, (len(start),))
        if self._repeat(start, noise):
            members = torch.arange(self._members)
            each = self[members].paths(start[members], times, device, input)
            once, member = torch.cat([x for _, x in each]), torch.arange(len(start)) % self._members
            for first in range(0, len(start), size):
                yield slice(first, first + size), once[member[first : first + size]]
            return
        for first in range(0, len(start), size):
            part = slice(first, first + size)
            values = {name: x[part] for name, x in self.draws.values.items()}
            spacing, shocks = kicks(params, noise, seeds[part], span, start.shape[1])
            bodies, dim = params.scales.centre.shape
            waves = self._waves and draw_waves(len(shocks), bodies, dim, *self._waves)
            driven = (input, params.delays(values)) if input else None
            given = values, start[part], times, (spacing, shocks), waves, driven
            yield part, self.shown(self._follow(*given, device), self._runs, part)

    def _repeat(self, start: Tensor, noise: Noise) -> bool:
        """Whether all the draws of a member have one path, as from an exact start."""
        n = self._members
        if len(start) <= n or self._waves or (self._process and is_felt(self.params, noise)):
            return False
        return all(x[n:].equal(x[:-n]) for x in (start[:, :, :2], *self.draws.values.values()))

    def _follow(self, values: Values, *rest: Any) -> Tensor:
        flow = filter_of(self.params, self.network).flow
        noise = Noise.of(values, self.params)
        sizes = {name: self._process * getattr(noise, name) for name in ("steady", "growing")}
        theta = flow.pack(values)[:, self._runs if flow.by_run else None]
        return follow(flow, theta, noise._replace(**sizes), *rest)

    def _as_filtered(self, values: Values) -> Values:
        """To the filter, waves are process noise that lasts for a radian of swing."""
        if self._waves is None:
            return values
        (size, growth), scales, one = self._waves, self.params.scales, 0 * values["noise"] + 1
        size *= scales.speed / scales.time
        noise = {SIZE: size * (1 - growth) ** 0.5, GROWTH: size * growth**0.5, TIME: scales.time}
        return values | {name: x * one for name, x in noise.items()}
