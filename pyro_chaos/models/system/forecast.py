"""Draws of the future, from draws of a system's parameters.

Each draw of the parameters fits its own path to the history, by Gauss–Newton, after fresh noise is
added to the frames and to the prior's centre. If the path is linear in its start, that is a draw
from the start's posterior. It is known as randomised maximum likelihood.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
import xarray as xr
from numpy.typing import ArrayLike
from torch import Tensor

from ...mechanics.drive import Drive, checked_input, over_horizons
from ...mechanics.simulation import flat_equations, follow
from ...results.forecasts import as_dataset, check_size, checked_horizon
from ...runtime.caller import warn_user
from ..motion import Motion
from ..scales import Scales
from .equations import TOLERANCE, Equations
from .windows import SystemWindows

# The share of a window's time that each iteration fits. It grows, since a path from a rough guess
# is right only at first. With fewer iterations a chaotic path is left unfitted.
_SHARES = (0.25, 0.5, 1.0, 1.0, 1.0)
# For differences, as a share of the motion's size. Less would show the solve's error, and more the
# path's curvature.
_NUDGE = 1e-4
# The rms residual in sds that earns a warning. Noise alone stays below it even in a few numbers.
_MISFIT = 3.0
# The numbers in the paths that are fitted at once. More would take memory, and fewer add overhead.
_NUMBERS = 10_000_000


@torch.no_grad()
def forecast(
    equations: Equations,
    draws: dict[str, Tensor],
    scales: Scales,
    history: xr.Dataset,
    horizon: ArrayLike,
    input: ArrayLike | None,
    observation_noise: bool,
) -> xr.Dataset:
    """:param draws: Of the unknowns and the noise. The rest is from torch's global generator."""
    system, ahead = equations.system, checked_horizon(horizon, scales.time)
    mechanism, width = system.mechanism, len(system.actuators)
    motion, noise = Motion.read(history, mechanism, "history", width), draws["noise"]
    input = checked_input(input, width, len(motion.time), len(ahead), "horizon")
    check_size((2, len(noise), len(motion.time), len(ahead), *scales.centre.shape), 4)
    motion.check_fit(mechanism, "history", scales.noise)
    past = SystemWindows.latest(motion, system, scales)
    values = [draws[name].unsqueeze(1) for name in equations.ranks]
    sd = torch.stack([noise, draws.get("velocity_noise", noise * scales.velocity_ratio)], 1)
    size = max(_NUMBERS // (past.chart.numel() * past.time.shape[1]), 1)
    starts = [
        _last_states(partial(equations.paths, past, own), past, own_sd)
        for own_sd, *own in zip(*(x.split(size) for x in (sd, *values)), strict=True)
    ]
    # A history's last frames may be empty, and the forecast then starts earlier.
    now = motion.time.nan_to_num(nan=-math.inf).amax(1)
    began, drive = past.time[:, -1], None
    if input is not None and system._actuators:
        future = over_horizons(input, now, ahead)
        inputs = motion.input.then(future) if motion.input else future
        delay = system._actuators.delay
        acting = inputs.between(torch.arange(len(now)), began - delay.max(), now + math.inf)
        drive = Drive(acting.since(began), delay)
    paths = follow(
        flat_equations(mechanism, equations.dynamics),
        torch.cat(starts),
        torch.tensor(ahead) + (now - began).unsqueeze(-1),
        tolerance=TOLERANCE * scales.length,
        time_scale=scales.time,
        drive=drive,
        args=values,
        event_dims=list(equations.ranks.values()),
    ).movedim(2, 0)
    if observation_noise:
        paths = paths + sd[:, None, :, None, None] * torch.randn_like(paths)
        paths = equations.project(paths, values) if scales.on_constraints else paths
    found = as_dataset(paths.permute(3, 1, 2, 0, 4, 5).numpy(), ahead, now.numpy(), history)
    return found.assign_attrs(observation_noise=int(observation_noise))


def _last_states(
    paths_of: Callable[[Tensor], Tensor], windows: SystemWindows, sd: Tensor
) -> Tensor:
    """``(draw, window, 2, body, axis)``.

    :param paths_of: From offsets ``(..., draw, window, move)`` to each draw's paths.
    :param sd: ``(draw, 2)``, of positions and of velocities.
    """
    kinds, moves, prior = windows.seen.shape[2], windows.chart.shape[-1], windows.prior_scale
    weight = windows.seen / sd[:, None, None, :kinds, None, None]
    noise, identity = torch.randn_like(weight), torch.eye(moves).to(sd)
    centre = prior * torch.randn(len(sd), len(windows), moves, dtype=sd.dtype)
    nudges = _NUDGE * torch.cat([0 * identity[:1], identity])[:, None, None]
    offset, since = torch.zeros_like(centre), windows.time - windows.time[:, :1]

    def residual(paths: Tensor) -> Tensor:
        return weight * (paths[..., :kinds, :, :] - windows.recorded)

    for share in _SHARES:
        used = (since <= share * since[:, -1:])[..., None, None, None]
        errors = (used * (residual(paths_of(offset + nudges)) + noise)).flatten(3)
        jacobian = (errors[1:] - errors[0]).movedim(0, 2) / _NUDGE
        gradient = (jacobian * errors[0].unsqueeze(2)).sum(-1) + (offset - centre) / prior**2
        offset = offset - torch.linalg.solve(jacobian @ jacobian.mT + identity / prior**2, gradient)
    paths = paths_of(offset)
    squares = residual(paths).square().flatten(2).sum(-1) / windows.seen.flatten(1).sum(-1)
    if rows := (squares.median(0).values > _MISFIT**2).nonzero().flatten().tolist():
        warn_user(
            f"The model misses the trajectories {rows[:10]} of history by over {_MISFIT:g} times "
            "the noise, so their forecasts are too sure. Remove outliers, or check the system."
        )
    return paths[:, :, -1]
