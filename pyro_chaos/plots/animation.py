"""A mechanism in motion, with its draws fanning out."""

import math
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.animation import FuncAnimation
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from ..mechanics.manifold import check_shape
from ..mechanics.mechanism import Mechanism, check_mechanism
from ..results.truth import Truth, align, as_forecast, check_index, increasing_horizons
from .axes import legend_above

MAX_FRAMES = 10_000
# The last body's trail, in seconds of the film.
_TRAIL = 0.4


def animate_forecast(
    forecast: xr.Dataset,
    mechanism: Mechanism,
    truth: Truth | None = None,
    *,
    trajectory: int = 0,
    num_draws: int = 30,
    fps: float = 25,
    speed: float = 1.0,
    ax: Axes | None = None,
) -> FuncAnimation:
    """Animate the draws of a forecast as faint mechanisms, and the truth as a solid one.

    Keep the result while it plays, or write it with ``.save("swing.gif")``.

    :param mechanism: Gives the rods, the pivots and the rails, in the plane or in space.
    :param truth: What happened, in any form that :func:`calibration` takes.
    :param trajectory: Which start, by position.
    :param num_draws: How many of the draws to show, at most.
    :param fps: Frames a second. Each shows the nearest horizon, so space those as closely.
    :param speed: Seconds of motion in each second of film.
    :param ax: For a mechanism in space, one made with ``projection="3d"``.
    """
    check_mechanism(mechanism)
    forecast = as_forecast(forecast)
    check_shape(mechanism, forecast["position"].shape, "forecast")
    check_index("trajectory", trajectory, forecast.sizes["trajectory"])
    if not (num_draws >= 1 and 0 < fps < math.inf and 0 < speed < math.inf):
        raise ValueError(
            f"num_draws, fps and speed are {num_draws}, {fps} and {speed}; each must be positive."
        )
    horizon = increasing_horizons(forecast)
    frames = _frames(horizon, speed / fps)
    draws = forecast["position"].values[:num_draws, trajectory]
    actual = None if truth is None else align(forecast, truth)["position"].values[None, trajectory]
    pivots = np.reshape([point for _, point, _ in mechanism.pivots], (-1, mechanism.dim))
    shown = [
        each.reshape(-1, mechanism.dim) for each in (draws, actual, pivots) if each is not None
    ]
    ax = _equal_axes(np.concatenate(shown), ax)

    for _, point, direction in mechanism.sliders:
        _draw_rail(ax, np.array(point), np.array(direction))
    faint = float(np.clip(1.2 / np.sqrt(len(draws)), 0.08, 1))
    linkages = [_Linkage(ax, mechanism, path, "C0", faint, 1.3) for path in draws]
    entries = {"draws": Line2D([], [], color="C0", marker="o", ms=4, linewidth=1.3)}
    if actual is not None:
        linkages.append(_Linkage(ax, mechanism, actual[0], "k", 1.0, 2.0))
        entries["truth"] = Line2D([], [], color="k", marker="o", ms=5, linewidth=2)
    ax.plot(*pivots.T, "^", color="0.35", ms=8, zorder=4)
    legend_above(ax, entries)
    clock = ax.annotate("", (1, 1), (0, 6), "axes fraction", "offset points", ha="right")
    digits = max(-math.floor(math.log10(speed / fps)), 0)

    def show(frame: int) -> list[Artist]:
        first = int(np.searchsorted(horizon, horizon[frame] - _TRAIL * speed))
        clock.set_text(f"{horizon[frame]:.{digits}f} s")
        return [clock, *(line for each in linkages for line in each.show(first, frame))]

    show(frames[0])
    figure: Any = ax.figure.figure
    # A layout that is worked out anew for each frame is slow, and makes the axes jitter.
    if figure.get_label() == __name__:
        figure.draw_without_rendering()
        figure.set_layout_engine("none")
    return FuncAnimation(figure, show, frames, interval=1000 / fps)


class _Linkage:
    """A trail, the rods, the bodies and any carts, for one path ``(horizon, body, axis)``."""

    def __init__(
        self,
        ax: Axes,
        mechanism: Mechanism,
        path: np.ndarray,
        colour: str,
        alpha: float,
        width: float,
    ) -> None:
        # After the bodies come the pivots, and then a point of NaN, which lifts the pen.
        fixed = [*(point for _, point, _ in mechanism.pivots), [np.nan] * mechanism.dim]
        self._path, self._fixed, bodies = path, np.array(fixed), mechanism.num_bodies
        ends = [(bodies + k, body) for k, (body, *_) in enumerate(mechanism.pivots)]
        ends += [rod[:2] for rod in mechanism.rods]
        self._strokes = [point for pair in ends for point in (*pair, -1)]
        empty: Any = [[]] * mechanism.dim
        self._lines = [
            *ax.plot(*empty, color=colour, alpha=0.5 * alpha, linewidth=0.6),
            *ax.plot(*empty, color=colour, alpha=alpha, linewidth=width),
            *ax.plot(*empty, "o", color=colour, alpha=alpha, ms=3.5 * width, mew=0),
        ]
        self._carts = [body for body, *_ in mechanism.sliders]
        if self._carts:
            self._lines += ax.plot(*empty, "s", color=colour, alpha=alpha, ms=6 * width, mew=0)

    def show(self, first: int, frame: int) -> list[Line2D]:
        now = self._path[frame]
        rods = np.concatenate([now, self._fixed])[self._strokes]
        parts = self._path[first : frame + 1, -1], rods, now, now[self._carts]
        for line, points in zip(self._lines, parts, strict=False):
            getattr(line, "set_data_3d", line.set_data)(*points.T)
        return self._lines


def _draw_rail(ax: Any, point: np.ndarray, direction: np.ndarray) -> None:
    """From one side of the axes to the other."""
    limits = np.array([getattr(ax, f"get_{name}lim")() for name in "xyz"[: len(point)]])
    crosses = direction != 0
    reach = np.sort((limits - point[:, None])[crosses] / direction[crosses, None])
    ends = point + np.outer([reach[:, 0].max(), reach[:, 1].min()], direction)
    ax.plot(*ends.T, color="0.6", linewidth=1.5, zorder=1, label="rail")


def _frames(horizon: np.ndarray, step: float) -> list[int]:
    """The horizon nearest to each frame's time."""
    count = round((horizon[-1] - horizon[0]) / step) + 1
    if count > MAX_FRAMES:
        raise ValueError(
            f"This film has {count:,} frames, and the limit is {MAX_FRAMES:,}. Raise speed, or "
            "select fewer horizons."
        )
    times = horizon[0] + step * np.arange(count)
    return np.searchsorted((horizon[1:] + horizon[:-1]) / 2, times).tolist()


def _equal_axes(points: np.ndarray, ax: Any) -> Axes:
    """Axes of equal scale that hold the ``(point, axis)``."""
    dim, points = points.shape[1], points[np.isfinite(points).all(axis=1)]
    if not len(points):
        raise ValueError("Every position of this trajectory is NaN, so there is nothing to show.")
    if ax is None:
        figure = plt.figure(figsize=(4.8, 4.8), layout="constrained")
        figure.set_label(__name__)
        ax = figure.add_subplot(projection="3d" if dim == 3 else None)
    elif (ax.name == "3d") != (dim == 3):
        advice = "with" if dim == 3 else "without"
        raise ValueError(f"The mechanism is {dim}D. Make ax {advice} projection='3d'.")
    low, high = points.min(axis=0), points.max(axis=0)
    half = 0.55 * ((high - low).max() or 1.0)
    for name, middle in zip("xyz", (low + high) / 2, strict=False):
        ax.set(**{f"{name}lim": (middle - half, middle + half), f"{name}label": f"{name} (m)"})
    if dim == 3:
        ax.set_box_aspect((1, 1, 1), zoom=0.88)
        ax.locator_params(nbins=4)
    else:
        ax.set_aspect("equal")
    return ax
