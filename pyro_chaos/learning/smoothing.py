"""Draws of the states behind recorded frames, given all of them."""

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from ..data.recordings import AXES
from ..models.chnn.hamiltonian import Hamiltonian
from ..models.learned.filtering.passes import filter_of
from ..models.learned.history import MEMORY, History
from ..models.motion import Motion, check_order
from ..models.unrecorded import UNRECORDED
from ..models.windows import gather, guessable
from ..results.forecasts import labels
from ..runtime.limits import check_memory
from .futures import Futures
from .limits import check_frames


def smooth(futures: Futures, data: xr.Dataset) -> xr.Dataset:
    params, values = futures.params, futures.draws.values
    mechanism, scales, count = params.mechanism, params.scales, len(values["noise"])
    check_frames(data, "data")
    check_order(scales.input_names, data=data)
    motion = Motion.read(data, mechanism, "data", params.num_inputs)
    motion.check_fit(mechanism, "data", scales.noise)
    runs = motion.runs(motion.seen, longest_gap=MEMORY * scales.time)
    runs = [(row, np.arange(frames[0], frames[-1] + 1)) for row, frames in runs]
    longest, numbers = max(len(frames) for _, frames in runs), scales.centre.numel()
    check_memory(
        8 * numbers * (count * (8 * len(runs) + 20) + 100 * numbers) * longest,
        f"Smoothing {len(runs):,} runs of up to {longest:,} frames with {count:,} draws",
        "Lower num_samples, or smooth the data in parts.",
    )
    windows = gather(motion, runs, mechanism, scales)
    if not (usable := guessable(windows)).any():
        raise ValueError(
            "data does not fix a state: it needs a frame with positions and velocities, or frames "
            f"close together that show every body at least twice. {UNRECORDED}"
        )
    found, windows = filter_of(params, futures.network), futures.of_runs(windows[usable], data)
    paths = found.flow.in_si(History(found, windows, futures.draws).states(last=False)[..., :2, :])
    kept = [run for run, good in zip(runs, usable, strict=True) if good]

    def placed(parts: Tensor) -> Tensor:
        whole = parts.new_full((count, *motion.time.shape, *parts.shape[3:]), torch.nan)
        for part, (row, frames) in zip(parts.unbind(1), kept, strict=True):
            whole[:, row, frames] = part[:, : len(frames)]
        return whole

    state = placed(futures.shown(paths, windows.trajectory))
    dims = ("draw", "trajectory", "frame", "body", "axis")
    variables: dict[str, tuple[tuple[str, ...], Tensor]]
    variables = {"position": (dims, state[:, :, :, 0]), "velocity": (dims, state[:, :, :, 1])}
    if isinstance(params, Hamiltonian):
        true = params.camera.true(values, paths, windows.trajectory) if params.camera else paths
        variables["energy"] = dims[:3], placed(params.energy(values, true, true[0, 0, 0, 0]))
    coords = {"time": (dims[1:3], motion.time.numpy()), "axis": AXES[: mechanism.dim]}
    return xr.Dataset({k: (d, x.numpy()) for k, (d, x) in variables.items()}, coords | labels(data))
