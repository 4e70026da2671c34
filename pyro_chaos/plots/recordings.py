"""Recorded motion, drawn so that a misread file is seen at once."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.transforms import ScaledTranslation, blended_transform_factory

from ..data.recordings import as_recordings
from ..results.truth import check_index
from .axes import axes_or_new, literal

_MOST_POINTS = 20_000


def plot_trajectories(data: xr.Dataset, *, trajectory: int = 0, ax: Axes | None = None) -> Axes:
    """Plot where each body of one recording has been, seen from the front, with the origin marked.

    A pendulum should hang below the origin, and its first body should keep to a circle about it.
    Any inputs are drawn below, against time.

    :param trajectory: Which one, by position.
    """
    data = as_recordings(data)
    check_index("trajectory", trajectory, data.sizes["trajectory"], "data")
    run = data.isel(trajectory=trajectory)
    position = run["position"].values[np.isfinite(run["time"].values)]
    position = position[:: 1 + len(position) // _MOST_POINTS]
    ax = axes_or_new(ax, size=(4.8, 6.0 if "input" in run else 4.8))
    size = float(np.clip(60 / np.sqrt(len(position)), 1, 4))
    for body, path in enumerate(position.swapaxes(0, 1)):
        ax.plot(path[:, 0], path[:, -1], ".", ms=size, label=f"body {body}", zorder=2 - body / 1e3)
    ax.plot(0, 0, "k+", markersize=10, label="origin")
    ax.set(xlabel="x (m)", ylabel=f"{run['axis'].values[-1]}, up (m)")
    ax.set_aspect("equal", adjustable="datalim")
    if "source" in run.coords:
        # Room for the legend's rows.
        pad = 24 + 13 * (run.sizes["body"] // 4)
        ax.set_title(literal(run["source"].item()), pad=pad, fontsize="medium")
    tight: dict[str, Any] = {"handlelength": 0.8, "handletextpad": 0.4, "columnspacing": 1.0}
    legend = ax.legend(
        loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False, fontsize="small", **tight
    )
    for handle in legend.get_lines():
        handle.set_markersize(7)
    if "input" in run:
        _plot_inputs(run, ax)
    return ax


def _plot_inputs(run: xr.Dataset, above: Axes) -> None:
    # Heights are in inches, since a layout cannot make room for what changes with it.
    corner = ScaledTranslation(0, 0, above.transAxes)  # type: ignore[arg-type]
    inches = above.figure.dpi_scale_trans + corner
    place = blended_transform_factory(above.transAxes, inches)
    ax = above.inset_axes((0, -1.4, 1, 0.8), transform=place)
    for name, values in zip(run["actuator"].values, run["input"].values.T, strict=True):
        ax.step(run["time"].values, values, where="post", linewidth=0.8, label=literal(name))
    ax.set(xlabel="time (s)", ylabel="input")
    if run.sizes["actuator"] > 1 or "actuator" in run.coords:
        ax.legend(loc="upper right", ncols=4, fontsize="x-small", handlelength=0.8, framealpha=0.7)
