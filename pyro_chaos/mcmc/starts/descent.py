"""One point's way downhill by L-BFGS, and the place on it with most mass around it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import OptimizeResult, minimize

from ..curvature import WIDEST, widths
from ..metric import Array
from ..target import Target

# Points kept of a descent into a funnel. With fewer, none is level with another descent's end, and
# more would take much memory in a large model.
_MOST_BELOW = 64
# Of the starts' spread. Near 1e-150 a funnel's curvature overflows, and its neck passes for flat
# and so for heavy. A real peak may be 1e-15 as wide.
_NARROWEST = 1e-30

_Point = tuple[Array, float, Array]
"""x, U and ∇U."""


@dataclass(frozen=True)
class End:
    x: Array
    potential: float
    log_mass: float
    peak: bool
    """Whether the density is at a smooth maximum here."""
    below: Sequence[tuple[Array, float]]
    """x and U at even steps along the rest of the descent, if it went on into a funnel."""


@np.errstate(all="ignore")  # On an improper density, the points run off to infinity.
def descend(target: Target, x: Array, spread: Array, effort: int, rng: np.random.Generator) -> End:
    """The point on the way down with most mass around it.

    That need not be the last: the density of a hierarchical model rises without end into a funnel.
    """
    seed = int(rng.integers(2**63))  # The same probes at every point, so that their errors cancel.
    path = _path(target, x, spread, effort, seed)

    def weigh(x: Array, potential: float, gradient: Array) -> End:
        scale = widths(target, x, gradient, spread, np.random.default_rng(seed))
        went_on = potential > path[-1][1] + 1
        lower = [point[:2] for point in reversed(path) if went_on and point[1] < potential]
        below = lower[:: len(lower) // _MOST_BELOW + 1]
        peak = not went_on and np.abs(gradient * scale).max() < 1
        log_mass = float(np.log(scale).sum()) - potential
        return End(x, potential, log_mass, bool(peak), below)

    best, excess = weigh(*path[-1]), 4.0
    most_volume = np.log(WIDEST * spread).sum()
    # A peak's mass is near the end of the way, and a funnel's near the beginning of a long one.
    early = {0, *(2**k for k in range(1, (len(path) // 8).bit_length()))}
    for index, point in reversed([*enumerate(path[:-1])]):
        if most_volume - point[1] < best.log_mass:
            break
        if point[1] > path[-1][1] + excess or index in early:
            best = max(best, weigh(*point), key=lambda end: end.log_mass)
            excess = 2 * (point[1] - path[-1][1])
    return best


def _path(target: Target, x: Array, spread: Array, effort: int, seed: int) -> list[_Point]:
    """Ever lower points. Where L-BFGS stalls, it sets out again in the scales found there."""
    path, scale = [(x, *target(x))], spread
    limit, level = target.gradients + max(effort // 2, 10), math.inf
    while True:
        _extend(path, target, scale, limit - target.gradients)
        x, lowest, gradient = path[-1]
        if lowest > level - 0.5 or target.gradients + 10 > limit:
            return path
        level, scale = (
            lowest,
            widths(target, x, gradient, scale, np.random.default_rng(seed), math.inf),
        )
        if (scale < _NARROWEST * spread).any():
            return path


def _extend(path: list[_Point], target: Target, scale: Array, most_gradients: int) -> None:
    origin = path[-1][0]
    values: list[float] = []

    def objective(y: Array) -> tuple[float, Array]:
        last, least, last_gradient = path[-1]
        point = origin + scale * y
        value, gradient = target(point) if y.any() or last is not origin else (least, last_gradient)
        if value < least:
            path.append((point, value, gradient))
        # The line search stalls on infinity, and creeps after a huge value: show it a mild wall.
        elif value > (wall := least + 10 * abs(last_gradient @ (point - last)) + 10):
            return wall, -scale * last_gradient
        return value, scale * gradient

    def stop_when_level(intermediate_result: OptimizeResult) -> None:
        values.append(intermediate_result.fun)
        if len(values) > 5 and values[-6] - values[-1] < 0.05:
            raise StopIteration

    minimize(
        *(objective, np.zeros(origin.size)),
        jac=True,
        method="L-BFGS-B",
        callback=stop_when_level,
        options={"maxfun": most_gradients, "maxcor": 20, "ftol": 1e-13, "gtol": 1e-4},
    )
