"""Where a plan starts, and the draws of the posterior that start there."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
import xarray as xr
from torch import Tensor

from ..learning.futures import Futures
from ..learning.limits import check_frames
from ..learning.posterior import Posterior
from ..learning.tracker import Estimate
from ..mechanics.inputs import Inputs
from ..mechanics.manifold import check_fit
from ..models.learned.filtering.passes import filter_of
from ..models.learned.history import last_frames
from ..models.motion import Motion, check_order
from ..models.windows import Windows
from .arguments import checked_points
from .diagnostics import fastest
from .plant import Plant
from .policy import EARLY

#: The draws that a plan is judged on. Its chance of success has a standard error of up to 0.035.
JUDGES = 200


@dataclass(frozen=True)
class Start:
    """A history's last frames, or else a state ``(2, body, axis)`` and its sd.

    :param inputs: A history's, with 0 for the time of its last frame.
    :param time: That time, on the history's own clock.
    """

    past: Windows | None = None
    state: tuple[Tensor, Tensor] | None = None
    inputs: Inputs | None = None
    time: float = 0.0

    @classmethod
    def read(cls, given: Any, posterior: Posterior) -> "Start":
        params, mechanism = posterior._params, posterior.model.mechanism
        if isinstance(given, Estimate | tuple | list):
            parts = (given.position, given.velocity) if isinstance(given, Estimate) else given
            if len(parts) != 2:
                raise ValueError(f"start has {len(parts)} parts; it must be (position, velocity).")
            named = zip(parts, ("start's position", "start's velocity"), strict=True)
            state = torch.stack([checked_points(x, mechanism, name) for x, name in named])
            check_fit(mechanism, state[:1], "start", params.scales.noise)
            if not isinstance(given, Estimate):
                return cls(state=(state, 0 * state))
            sd = torch.stack([torch.tensor(x) for x in (given.position_sd, given.velocity_sd)])
            return cls(state=(state, sd), time=given.time)
        if not isinstance(given, xr.Dataset):
            raise TypeError(
                f"start is a {type(given).__name__}. It must be a history from pc.trajectories, "
                "what a tracker's update returned, or a tuple (position, velocity)."
            )
        check_frames(given, "start")
        check_order(params.scales.input_names, start=given)
        motion = Motion.read(given, mechanism, "start", params.num_inputs)
        if len(motion.time) != 1:
            raise ValueError(
                f"start has {len(motion.time)} trajectories, and a plan is for one. Pick it, as in "
                "start.isel(trajectory=[0])."
            )
        motion.check_fit(mechanism, "start", params.scales.noise)
        past, now = last_frames(motion, params, posterior._spacing)
        if past.time[0, -1] < now[0]:
            raise ValueError("The last frame of start shows nothing. End it at one that does.")
        return cls(past, None, motion.input.since(now) if motion.input else None, float(now))

    def queue(self, length: int, step: float, limits: Tensor) -> Tensor | None:
        """The inputs ``(length, input)`` of the steps before, the newest first, if it has them."""
        if self.inputs is None:
            return None
        times = -step * (0.5 + torch.arange(length).to(self.inputs.time))
        index = torch.searchsorted(self.inputs.time[0], times, right=True) - 1
        return self.inputs.value[0, index.clamp(min=0)] / limits

    def trusted(self) -> "Start":
        """With a history taken to be as noisy as the training data, which saves most filtering."""
        return replace(self, past=replace(self.past, level=self.past.levels)) if self.past else self

    def drawn(self, futures: Futures, queue: Tensor) -> tuple[Tensor, Tensor]:
        """Each draw's state, as for a `Policy`, and its process noise.

        :param queue: ``(earlier step, input)``, in units of the limits.
        """
        params, count = futures.params, len(futures.draws.values["noise"])
        if self.past is not None:
            position, rate, force = futures.starts(self.past)[0][:, 0].unbind(1)
            state = torch.cat([position, rate / params.scales.time], 1)
        else:
            assert self.state is not None
            mean, sd = (x.flatten() for x in self.state)
            state = mean + futures.draws.spread * sd * torch.randn(count, len(sd), dtype=sd.dtype)
            force = torch.randn(count, len(sd) // 2, dtype=sd.dtype)
        return torch.cat([state, queue.flatten().expand(count, -1)], 1), force


class Plants:
    """The centre of a posterior, and its draws, from any start."""

    def __init__(self, posterior: Posterior, limits: Tensor, step: float, seed: int) -> None:
        self.posterior, self._seed, centre = posterior, seed, posterior._mixture.loc[:1]
        with posterior._futures(JUDGES, seed) as futures:
            self._given = filter_of(futures.params, futures.network).flow, limits, step
            latest = float(futures.params.delays(futures.draws.values).max())
        #: The earlier steps whose inputs may have yet to act.
        self.queue = max(math.ceil(latest / step - EARLY), 0)
        self._centre = Futures(futures.params, centre, centre, (0.0, 0.0))

    def centre(self, start: Start, queue: Tensor) -> Plant:
        """It has no noise."""
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            return Plant(*self._given, self._centre.draws.values, *start.drawn(self._centre, queue))

    def draws(self, start: Start, queue: Tensor, used: int) -> tuple[Plant, Plant]:
        """So many to optimise over, and others to judge by."""
        with self.posterior._futures(count := used + JUDGES, self._seed) as futures:
            noise = (
                torch.randint(2**62, (count,)),
                futures._process,
                fastest(self.posterior._windows),
            )
            state, force = start.drawn(futures, queue)
            found = Plant(*self._given, futures.draws.values, state, force, *noise)
        return found[:used], found[used:]
