"""Choosing, before the chains begin, the `Coordinates` in which they mix.

One metric and one step size cannot fit both the neck of a funnel and its mouth. A dense metric
shrinks across the neck wherever warm-up has dipped into it, and its chain then crawls in the mouth.
"""

import math

import numpy as np

from ..density.coordinates import Coordinates, funnel_sites, standardise
from ..density.model import ModelDensity
from .curvature import widths
from .metric import Array
from .solmc.kernel import SOLMCKernel
from .target import Target

LEAST_WARMUP = 100
"""A run with a shorter warm-up could not afford the choice."""
_MOST_PILOT_DRAWS = 300
# Centring below the first is taken as none, and above the second as full. The pilot's noise is
# about 0.15, and a site that is left alone costs no second compilation.
_LEAST_CENTRING, _MOST_CENTRING = 0.3, 0.8
# From 10 widths out to 100, the potential of Student's t rises by (ν + 1) log 10. Above ν = 5 a
# chain copes, and an exponential tail rises by 9 times as much as it did to 10.
_HEAVY_RISE = 6 * math.log(10)


def choose_coordinates(
    density: ModelDensity,
    target: Target,
    x: Array,
    spread: Array,
    warmup_steps: int,
    route: str,
    rng: np.random.Generator,
) -> Coordinates:
    """From a pilot chain that begins at x, and from the potential far out along each axis."""
    centring = {}
    if sites := funnel_sites(density):
        length = min(_MOST_PILOT_DRAWS, warmup_steps)
        pilot = SOLMCKernel(target, SOLMCKernel.Options(), length, rng)
        with np.errstate(all="ignore"):
            pilot.begin(x, spread)
            xs = pilot.advance(length)[0][length // 3 :]
            found = standardise(density, list(sites), xs, route)
            every = {name: _centring(found[name], whole) for name, whole in sites.items()}
        centring = {name: c for name, c in every.items() if (c < 1).any()}

    # Each entry costs two gradients, which must be few beside the warm-up's.
    places = np.flatnonzero(Coordinates(centring).flat_centring(density) == 1)[: 2 * warmup_steps]
    potential, gradient = target(x)
    scale = widths(target, x, gradient, spread, rng)
    tails = [(i, x[i], w) for i in places if (w := _tail_width(target, x, potential, i, scale[i]))]
    return Coordinates(centring, np.reshape(tails, (-1, 3)).T)


def _centring(found: Array, whole: bool) -> Array:
    """The share of each entry's precision that comes from the data and not from its prior.

    For a normal prior and likelihood that is the best c, and it is 1 − Var(z | m, s). This needs no
    mixing of m and s, so a pilot that is stuck in the neck gets it right too. A ``whole``
    site is centred everywhere or nowhere.
    """
    if not np.isfinite(found).all():
        return np.ones(found.shape[2:])
    z, m, s = found.reshape(len(found), 3, -1).transpose(1, 2, 0)
    # Where the data pin x, z = (x − m) / s is linear in these.
    terms = np.stack([np.ones_like(s), 1 / s, (m - m.mean(1, keepdims=True)) / s], -1)
    basis = np.linalg.qr(terms).Q
    residuals = z - (basis @ (z[:, None] @ basis).mT)[..., 0]
    c = 1 - np.mean(residuals**2, axis=1).reshape(found.shape[2:])
    if whole:
        return np.full_like(c, np.median(c) > _MOST_CENTRING)
    # Of many entries that the data leave free, a few pass the threshold by noise alone.
    least = 1.5 * _LEAST_CENTRING if c.mean() < _LEAST_CENTRING / 2 else _LEAST_CENTRING
    return np.select([c < least, c > _MOST_CENTRING], [0.0, 1.0], c)


def _tail_width(target: Target, x: Array, potential: float, place: int, width: float) -> float:
    """The width of the peak along this axis if it has a heavy tail, and otherwise zero."""

    def rise(distance: float) -> float:
        moved = x.copy()
        moved[place] += distance
        return target(moved)[0] - potential

    def is_power_law(side: float) -> bool:
        near = rise(10 * side)
        return 0 < near < _HEAVY_RISE and 0 < rise(100 * side) - near < min(_HEAVY_RISE, 4 * near)

    if not (is_power_law(width) or is_power_law(-width)):
        return 0.0
    # The curvature vanishes on the shoulders of such a peak, and so overstates its width.
    halved = width / 2.0 ** np.arange(10)
    return next((w for w in halved if max(rise(w), rise(-w)) < 1.5), width)
