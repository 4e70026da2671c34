"""From a cold start to the typical set.

ODE posteriors have false modes (a wrong period, explained away as noise) that hold no mass and
that no chain leaves. So many dispersed points descend by L-BFGS, and chains start where they end,
unless another end has far more mass around it. Several modes share the chains by their weights.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import cycle

import numpy as np

from ...density.coordinates import Coordinates
from ..curvature import WIDEST, local_metric
from ..metric import MOST_DENSE, Array
from ..target import Potential, Target
from .descent import End, descend
from .modes import Mode, shares, weigh_modes

POOL = 256
"""How many dispersed points the search can use."""
SCREENED = 4
_ROUND = 4
_FEWEST = 16
"""Descents. Half of those on the lynx and hare data end in a false mode."""
_CHEAP = 1500
"""Gradients, up to which the search goes on. More would show in a small model's time."""
# Where the line between two ends is tried for a barrier. One beside a narrow mode is near its end.
ALONG = (1 / 2, 1 / 8, 7 / 8, 1 / 64, 63 / 64)


@dataclass(frozen=True)
class ChainStarts:
    points: Array
    """(chain, size)"""
    gradients: int
    failed_solves: int
    abandoned: int
    """The descents that ended at a negligible mass."""
    modes: Sequence[Mode] = ()
    """Those of real mass, heaviest first, if there are several."""
    coordinates: Coordinates = field(default_factory=Coordinates)
    """Those of the points and the modes, in which the chains move."""

    def __post_init__(self) -> None:
        # A checkpoint gives them back as lists and dicts.
        object.__setattr__(self, "modes", [Mode.restored(mode) for mode in self.modes])
        if isinstance(self.coordinates, dict):
            object.__setattr__(self, "coordinates", Coordinates(**self.coordinates))


def spread_of(pool: Array) -> Array:
    """A first guess of each coordinate's scale."""
    low, high = np.quantile(pool, [0.25, 0.75], axis=0)
    return np.where(high > low, high - low, 1.0)


def search(
    potential: Potential,
    pool: Array,
    anchor: Array,
    count: int,
    effort: int,
    rng: np.random.Generator,
    each: Callable = map,
) -> ChainStarts:
    """Finds ``count`` starts from ``pool``, ``(POOL, size)``, or failing that from ``anchor``.

    ``effort`` is the length of warm-up, to which the cost is held. ``each`` works as `map` does.
    """
    # Each target holds a work array as large as the data, so a few serve every round.
    spread, targets = spread_of(pool), [Target(potential) for _ in range(_ROUND)]
    margin = 10 + 2 * math.sqrt(anchor.size)  # The masses are rough.
    ends: list[End] = []

    def from_group(target: Target, group: Array, rng: np.random.Generator) -> End:
        return descend(target, _best_of(target, group, anchor), spread, effort, rng)

    def explore(groups: Array) -> int:
        ends.extend(each(from_group, targets, groups, rng.spawn(len(groups))))
        return sum(target.gradients for target in targets)

    for groups in pool.reshape(-1, _ROUND, SCREENED, anchor.size):
        spent, best = explore(groups), max(ends, key=lambda end: end.log_mass)
        confirmed = sum(abs(end.potential - best.potential) < 1 for end in ends) >= 3
        enough = len(ends) >= _FEWEST and confirmed and len(_heavy(ends, margin)) >= count
        if enough or spent > 8 * effort:
            break
    # The best of a group is nearly always in the highest mode, so further points go unscreened.
    if spent + len(pool) < (cheap := min(_CHEAP, 3 * effort)):
        odd_first = np.argsort([-_oddness(targets[0], x, best) for x in pool])
        for groups in pool[odd_first].reshape(-1, _ROUND, 1, anchor.size):
            if explore(groups) > cheap:
                break

    basins, modes = _basins(targets[0], ends, spread, margin, rng), []
    if len(basins) > 1:
        heads = [basin[0].x for basin in basins]
        peaks = [any(end.peak for end in basin) for basin in basins]
        found = weigh_modes(targets, heads, peaks, spread, rng, each)
        modes = [mode for mode, _ in found]
        basins = [[end for i in members for end in basins[i]] for _, members in found]
    edges, turns = np.cumsum(shares(modes)) if modes else [1.0], [*map(cycle, basins)]
    points = [next(turns[i]).x for i in np.searchsorted(edges, (np.arange(count) + 0.5) / count)]
    abandoned = len(ends) - sum(map(len, basins))
    return _starts(np.array(points), targets, abandoned, modes if len(modes) > 1 else ())


def _oddness(target: Target, x: Array, end: End) -> float:
    """Zero if x lies in a Gaussian about ``end``, where ∇U · (x − end) is twice the rise in U."""
    potential, gradient = target(x)
    rise = potential - end.potential
    return abs(gradient @ (x - end.x) - 2 * rise) / (abs(rise) + 1) if rise < math.inf else 0.0


def _heavy(ends: list[End], margin: float) -> list[End]:
    most = max(end.log_mass for end in ends)
    return [end for end in ends if end.log_mass >= most - margin]


@np.errstate(all="ignore")
def _basins(
    target: Target, ends: list[End], spread: Array, margin: float, rng: np.random.Generator
) -> list[list[End]]:
    """The ends in groups that no barrier divides, heaviest first, without those of no mass."""

    def joined(a: End, b: End) -> bool:
        low, high = sorted((a, b), key=lambda end: end.potential)
        # A line leaves a funnel, unless its ends are level.
        way = [(high.x, high.potential), *high.below]
        x, top = min(way, key=lambda point: abs(point[1] - low.potential))
        top = max(top, low.potential) + 0.1
        return all(target(x + t * (low.x - x))[0] <= top for t in ALONG)

    def laplace(end: End) -> float:
        return local_metric("dense", target, end.x, spread, rng).log_volume() - end.potential

    ends = sorted(ends, key=lambda end: -end.log_mass)
    least, most_volume = ends[0].log_mass - margin, np.log(WIDEST * spread).sum()
    basins = [ends[:1]]
    for end in ends[1:]:
        if most_volume - end.potential < least:
            continue
        if home := next((basin for basin in basins if any(joined(e, end) for e in basin)), None):
            home.append(end)
        else:
            basins.append([end])
    # Widths along the axes miss most of the mass of a thin mode that lies askew.
    return [
        _heavy(basin, margin)
        for basin in basins
        if basin[0].log_mass >= least or (spread.size <= MOST_DENSE and laplace(basin[0]) >= least)
    ] or basins[:1]


def descend_from(
    potential: Potential,
    points: Array,
    spread: Array,
    effort: int,
    rng: np.random.Generator,
    each: Callable = map,
) -> ChainStarts:
    """Takes each of the user's own points downhill. None is abandoned."""

    def from_point(target: Target, x: Array, rng: np.random.Generator) -> Array:
        if target(x)[0] == math.inf:
            raise ValueError(
                "The log density or its gradient is not finite at the initial values, or a solve "
                "fails there. Give others, or none."
            )
        return descend(target, x, spread, effort, rng).x if effort else x

    targets = [Target(potential) for _ in points]
    ends = list(each(from_point, targets, points, rng.spawn(len(points))))
    return _starts(np.array(ends), targets, 0)


def undescended(potential: Potential, pool: Array, anchor: Array, count: int) -> ChainStarts:
    """Starts for a run without warm-up: the pool's points, drawn in until the density is finite."""
    target = Target(potential)
    points = [_best_of(target, pool[[chain % len(pool)]], anchor) for chain in range(count)]
    return _starts(np.array(points), [target], 0)


def _starts(
    points: Array, targets: list[Target], abandoned: int, modes: Sequence[Mode] = ()
) -> ChainStarts:
    gradients = sum(target.gradients for target in targets)
    return ChainStarts(points, gradients, sum(t.failed_solves for t in targets), abandoned, modes)


def _best_of(target: Target, group: Array, anchor: Array) -> Array:
    for _ in range(10):
        values = [target(x)[0] for x in group]
        if min(values) < math.inf:
            return group[np.argmin(values)]
        group = anchor + (group[:2] - anchor) / 3
    return anchor
