"""Chaos by rollouts: a true or a learned system, from perturbed starts."""

import math

import numpy as np
import torch
import xarray as xr
from numpy.typing import ArrayLike
from torch import Tensor

from ..data.recordings import as_recordings
from ..learning.posterior import Posterior
from ..mechanics.manifold import check_fit, distance, project
from ..mechanics.mechanism import Mechanism
from ..mechanics.simulation import flat_equations, follow, simulate
from ..mechanics.systems.system import System
from ..models.motion import Motion
from ..results.forecasts import as_dataset, check_size, checked_horizon
from ..runtime.limits import check_count


@torch.no_grad()
def perturbed_rollouts(
    dynamics: System | Posterior,
    start: xr.Dataset,
    horizon: ArrayLike,
    *,
    num_samples: int = 10,
    perturbation: float = 0.01,
    seed: int = 0,
) -> xr.Dataset:
    """Follow one system from starts that differ a little, to see chaos alone pull them apart.

    :param dynamics: A true system, or a posterior. Of a posterior one learned system is taken, the
        centre of its first member, so that uncertainty about the dynamics plays no part.
        Any actuators' inputs are zero.
    :param start: Recorded motion with velocities. The last frame of each trajectory is a start.
    :param horizon: Increasing seconds after the start.
    :param perturbation: Each position in m and velocity in m/s moves by up to this much, uniformly,
        and is then projected back onto the constraints. A seed gives every system the same starts.
    :return: ``position`` and ``velocity``, ``(draw, trajectory, horizon, body, axis)``, which every
        score and plot takes as a forecast. A learned path that blows up is NaN from then on.
    """
    if isinstance(dynamics, Posterior):
        params = dynamics.model._parameterisation
        system, scales = params.dynamics_at(dynamics._mixture.loc[:1]), params.scales
    elif isinstance(dynamics, System):
        system, scales = dynamics._dynamics, None
    else:
        raise TypeError(
            f"dynamics is a {type(dynamics).__name__}; it must be a System, or the Posterior that "
            "fit returns."
        )
    check_count("num_samples", num_samples, 1)
    mechanism = system.mechanism
    shortest = min(mechanism._lengths.tolist(), default=math.inf)
    if not 0 <= perturbation < shortest / 2:
        limit = f"less than half of the shortest rod, {shortest:g} m"
        raise ValueError(
            f"perturbation is {perturbation!r}; it must be 0 or more, and "
            f"{limit if shortest < math.inf else 'finite'}."
        )
    state, now = last_states(start, mechanism)
    ahead = checked_horizon(horizon, scales.time if scales else math.inf)
    if not math.isfinite(ahead[-1]):
        raise ValueError("horizon reaches infinity; it must be finite seconds after the start.")
    check_size((2, int(num_samples), len(state), len(ahead), *state.shape[2:]), 2)
    rng, shape = np.random.default_rng(seed), (num_samples, *state.shape)
    moves = rng.uniform(-perturbation, perturbation, shape)
    starts = project(mechanism, state + torch.tensor(moves), iterations=12)
    if ahead[-1] == 0:
        paths = starts.unsqueeze(2)
    elif scales is None:
        paths = simulate(system, starts.flatten(0, 1), np.union1d(0.0, ahead))
        paths = paths[:, -len(ahead) :].unflatten(0, starts.shape[:2])
    else:
        # A step's error must be small beside the perturbation, which grows just as fast.
        error = max(1e-5 * perturbation, 1e-10 * scales.length)
        equations = flat_equations(mechanism, lambda: system)
        paths = follow(
            equations, starts, torch.tensor(ahead), tolerance=error, time_scale=scales.time
        )
    found = as_dataset(paths.movedim(3, 0).numpy(), ahead, now, start)
    return found.assign_attrs(perturbation=perturbation)


def last_states(start: xr.Dataset, mechanism: Mechanism) -> tuple[Tensor, np.ndarray]:
    """Each trajectory's last state, on the constraints, and its time."""
    if "input" in (start := as_recordings(start, name="start")) and start["input"].fillna(0).any():
        raise ValueError(
            "start has inputs, but this follows the free motion, in which every input is zero. To "
            "start that from its last frames, pass start.drop_vars('input')."
        )
    motion = Motion.read(start.drop_vars("input", errors="ignore"), mechanism, "start")
    last = torch.arange(len(motion.time)), motion.time.isfinite().sum(1) - 1
    state = motion.state[last]
    if not (motion.has_velocity and state.isfinite().all()):
        raise ValueError(
            "The last frame of each trajectory of start needs every position and velocity. To "
            "estimate them from positions, forecast to horizon 0, and give pc.trajectories a draw."
        )
    worst = int(distance(mechanism, state[:, 0]).argmax())
    check_fit(mechanism, state[worst : worst + 1, 0], f"trajectory {worst} of start")
    return project(mechanism, state), motion.time[last].numpy()
