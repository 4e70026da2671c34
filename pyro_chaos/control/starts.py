"""Where a plan starts, and the draws of the posterior that start there."""

from dataclasses import dataclass
from typing import Any

import torch
import xarray as xr
from torch import Tensor

from ..learning.futures import Futures
from ..learning.limits import check_frames
from ..learning.posterior import Posterior
from ..learning.tracker import Estimate
from ..mechanics.inputs import Inputs
from ..mechanics.manifold import check_fit, project
from ..models.learned.filtering.passes import filter_of
from ..models.learned.history import last_frames
from ..models.learned.parameterisation import Parameterisation
from ..models.motion import Motion
from ..models.windows import Windows
from .arguments import checked_points
from .plant import Plant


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
    def read(cls, given: Any, params: Parameterisation) -> "Start":
        mechanism = params.mechanism
        if isinstance(given, Estimate | tuple):
            parts = (given.position, given.velocity) if isinstance(given, Estimate) else given
            if len(parts) != 2:
                raise ValueError(f"start has {len(parts)} parts; it must be (position, velocity).")
            state = torch.stack([checked_points(x, mechanism, "start") for x in parts])
            check_fit(mechanism, state[:1], "start", params.scales.noise)
            if isinstance(given, tuple):
                return cls(state=(state, 0 * state))
            sd = torch.stack([torch.tensor(x) for x in (given.position_sd, given.velocity_sd)])
            return cls(state=(state, sd), time=given.time)
        if not isinstance(given, xr.Dataset):
            raise TypeError(
                f"start is a {type(given).__name__}. It must be a history from pc.trajectories, "
                "what a tracker's update returned, or a tuple (position, velocity)."
            )
        check_frames(given, "start")
        motion = Motion.read(given, mechanism, "start", params.num_inputs)
        if len(motion.time) != 1:
            raise ValueError(
                f"start has {len(motion.time)} trajectories, and a plan is for one. Pick it, as in "
                "start.isel(trajectory=[0])."
            )
        check_fit(mechanism, motion.complete_positions(), "start", params.scales.noise)
        past, now = last_frames(motion, params)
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

    def drawn(self, futures: Futures) -> Tensor:
        """``(draw, 3, body × axis)``: positions, velocities and the process noise."""
        params, count = futures.params, len(futures.draws.values["noise"])
        if self.past is not None:
            found = futures.starts(self.past)[0][:, 0]
            return found / found.new_tensor([[1.0], [params.scales.time], [1.0]])
        assert self.state is not None
        mean, sd = self.state
        shocks = torch.randn(2, count, *mean.shape, dtype=mean.dtype)
        state = mean + futures.draws.spread * sd * shocks[0]
        force = torch.stack([state[:, 0], shocks[1, :, 0]], 1)
        state, force = project(params.mechanism, torch.stack([state, force]), 3)
        return torch.cat([state, force[:, 1:]], 1).flatten(2)


def plant_of(
    posterior: Posterior,
    limits: Tensor,
    step: float,
    seed: int,
    start: Start,
    queue: Tensor,
    count: int,
) -> Plant:
    """``count`` draws, or with 0 the posterior's centre, which has no noise.

    :param queue: ``(earlier step, input)``, in units of the limits.
    """
    with posterior._futures(max(count, 1), seed) as futures:
        flow = filter_of(futures.params, futures.network).flow
        if not count:
            centre = posterior._mixture.loc[:1]
            futures = Futures(futures.params, centre, centre, (0.0, 0.0))
        found = start.drawn(futures)
        state = torch.cat([found[:, :2].flatten(1), queue.flatten().expand(len(found), -1)], 1)
        seeds = torch.randint(2**62, (count,)) if count else None
        rest = found[:, 2], seeds, futures._process
        return Plant(flow, limits, step, futures.draws.values, state, *rest)
