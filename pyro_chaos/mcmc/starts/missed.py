"""Whether some draws lack a mode that the search for starts can find, or weigh one wrongly."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from ..metric import Array
from ..target import Potential, Target
from .modes import Mode, bridge, nearest, shares
from .search import ALONG, SCREENED, ChainStarts, search

# As a length of warm-up. With less, descents through an ODE's posterior stop short of their modes,
# and more would rival a small update in cost.
_EFFORT = 200
# A lighter mode changes little, and its weight is only roughly known.
_LEAST_SHARE = 0.05
_NEIGHBOURS = 10
# Of a mode's share. Fewer draws than this have only strayed there, and do not stand for it.
_STRAYS = 0.1
# Draws that count as one for a mode's share, since a short chain stays in its mode. With fewer,
# the usual error of SMC would pass for a wrong weight, and with more a wrong weight for that error.
_ALIKE = 20
# Draws that weigh a mode. Fewer would leave it less sure than its share, and more cost gradients.
_WEIGHED = 200
# Of a log mass. Above this, a mode is so unlike its Gaussian that the error itself is unknown.
_MOST_VARIANCE = 0.1


class Review(NamedTuple):
    missed: Array | None
    """A point in a mode of real mass that a barrier parts from nearly all the draws."""
    misweighted: tuple[float, float] | None
    """A mode's shares of the mass and of the draws, if they differ by more than chance."""
    gradients: int


@np.errstate(all="ignore")
def review_modes(potential: Potential, xs: Array, pool: Array, rng: np.random.Generator) -> Review:
    """:param pool: Dispersed points, as for `search`."""
    # One descent begins among the draws, so that any other mode is weighed against theirs.
    pool = np.vstack([xs[rng.choice(len(xs), SCREENED)], pool[SCREENED:]])
    found, target = search(potential, pool, xs[0], 1, _EFFORT, rng), Target(potential)
    missed, misweighted = _missed(target, found, xs), None
    if missed is None and found.modes:
        misweighted = _misweighted(target, found.modes, xs, rng)
    return Review(missed, misweighted, found.gradients + target.gradients)


def _missed(target: Target, found: ChainStarts, xs: Array) -> Array | None:
    def joined(a: Array, b: Array) -> bool:
        top = max(target(a)[0], target(b)[0]) + 1
        return all(target(a + t * (b - a))[0] <= top for t in ALONG)

    def reached(point: Array, share: float) -> bool:
        distances = np.linalg.norm((xs - point) / (xs.std(0) + 1e-300), axis=1)
        beyond = np.argsort(distances)[int(_STRAYS * share * len(xs)) :]
        return any(joined(point, x) for x in xs[beyond[:_NEIGHBOURS]])

    points = [(point, 1.0) for point in found.points]
    if found.modes:
        weighed = zip(found.modes, shares(found.modes), strict=True)
        points = [(mode.centre, share) for mode, share in weighed if share > _LEAST_SHARE]
    return next((point for point, share in points if not reached(point, share)), None)


def _misweighted(
    target: Target, modes: Sequence[Mode], xs: Array, rng: np.random.Generator
) -> tuple[float, float] | None:
    """The pilots' masses are rough, so each mode is weighed again, by the draws that lie in it."""
    labels, rows = nearest(modes, xs), []
    for i in np.unique(labels):
        gaussian, own = modes[i]._replace(log_mass=0.0), xs[labels == i]
        some = rng.permutation(own)[:_WEIGHED]
        fresh = gaussian.centre + gaussian.metric.unwhiten(rng.standard_normal(some.shape))
        ratios = [
            -np.array([target(x)[0] for x in each]) - gaussian.log_density(each)
            for each in (some, fresh)
        ]
        ratios[1][nearest(modes, fresh) != i] = -np.inf
        variance = sum(np.sum(softmax(r) ** 2) for r in (-ratios[0] / 2, ratios[1] / 2))
        if variance < _MOST_VARIANCE:
            rows.append((bridge(*ratios), variance - 2 / len(some), len(own)))
    if len(rows) < 2:
        return None
    log_masses, variances, counts = np.array(rows).T
    drawn = counts / len(xs)
    due = softmax(log_masses) * drawn.sum()
    spread = due * (1 - due)
    errors = np.sqrt(spread * _ALIKE / len(xs) + spread**2 * variances.sum())
    scores = np.abs(drawn - due) / errors * (np.maximum(drawn, due) > _LEAST_SHARE)
    worst = scores.argmax()
    return (due[worst], drawn[worst]) if scores[worst] > 3 else None
