"""Draws of the future, from draws of the dynamics and of the state they start in."""

import numpy as np
import torch
import xarray as xr
from numpy.typing import ArrayLike
from torch import Tensor

from ..mechanics.drive import checked_input, over_horizons
from ..mechanics.inputs import Inputs
from ..mechanics.manifold import project
from ..models.learned.history import last_frames
from ..models.learned.parameterisation import Parameterisation, Values
from ..models.learned.process_noise import Noise
from ..models.motion import Motion, check_order
from ..models.windows import LONGEST_DELAY
from ..results.forecasts import as_dataset, check_size, checked_horizon, labels
from ..runtime.devices import CPU
from .futures import Futures
from .limits import check_frames

MAX_SAMPLES = 100_000


def forecast(
    futures: Futures,
    history: xr.Dataset,
    horizon: ArrayLike,
    input: ArrayLike | None,
    observation_noise: bool,
    device: torch.device,
) -> xr.Dataset:
    """Follow each draw from each history, with torch's global generator."""
    params, count = futures.params, len(futures.draws.values["noise"])
    check_frames(history, "history")
    check_order(params.scales.input_names, history=history)
    motion = Motion.read(history, params.mechanism, "history", params.num_inputs)
    ahead = checked_horizon(horizon, params.scales.time)
    check_size((2, count, len(motion.time), len(ahead), *params.scales.centre.shape), 1.5)
    motion.check_fit(params.mechanism, "history", params.scales.noise)
    past, now = last_frames(motion, params, futures.spacing)
    past, times = futures.of_runs(past, history), (past.time[:, -1], now, ahead)
    since = past.time[:, -1] - LONGEST_DELAY * params.scales.time
    before = motion.input.between(torch.arange(len(now)), since, now) if motion.input else None
    inputs = future_inputs(params, input, before, *times)
    start, past = futures.starts(past)
    found = forecast_from(futures, start, past.levels, *times, inputs, observation_noise, device)
    return found.assign_coords(labels(history))


def future_inputs(
    params: Parameterisation,
    given: ArrayLike | None,
    before: Inputs | None,
    began: Tensor,
    now: Tensor,
    ahead: np.ndarray,
) -> Inputs | None:
    """The user's inputs, after those of the history, in seconds since the starts ``began``."""
    check_order(params.scales.input_names, input=given)
    if (value := checked_input(given, params.num_inputs, len(now), len(ahead), "horizon")) is None:
        return None
    future = over_horizons(value, now - began, ahead)
    return before.since(began).then(future) if before else future


def forecast_from(
    futures: Futures,
    start: Tensor,
    level: Tensor,
    began: Tensor,
    now: Tensor,
    ahead: np.ndarray,
    inputs: Inputs | None,
    observation_noise: bool,
    device: torch.device = CPU,
) -> xr.Dataset:
    """:param began: The starts' times, which are before ``now`` if the last frames were empty."""
    params = futures.params
    check_size(shape := (2, *start.shape[:2], len(ahead), *params.scales.centre.shape), 1.5)
    result, times = np.empty(shape), torch.tensor(ahead) + (now - began).unsqueeze(-1)
    for part, path in futures.paths(start, times, device, inputs):
        if observation_noise or params.outputs_variance:
            values = {name: x[part] for name, x in futures.draws.values.items()}
            path = _measured(params, values, path, futures.louder * level)
        result[:, part] = path.movedim(3, 0).numpy()
    return as_dataset(result, ahead, now.numpy(), xr.Dataset())


def _measured(params: Parameterisation, values: Values, path: Tensor, level: Tensor) -> Tensor:
    """Paths as they would be recorded, at each trajectory's ``level`` of noise."""
    units = path.new_tensor([[1.0], [params.scales.time]])
    sd = Noise.of(values, params).measurement(path.flatten(-2) * units, params) / units
    noisy = path + level.reshape(-1, 1, 1, 1, 1) * sd.reshape(path.shape) * torch.randn_like(path)
    along = params.scales.on_constraints and not params.outputs_variance
    return project(params.mechanism, noisy, 2) if along else noisy
