"""Separate modes: what each weighs, and whether the draws do it justice.

A descent's end says little of the mass around it, and two ends may lie on one bent ridge. So a
short pilot chain runs from each. Pilots that meet are in one mode, and bridge sampling (Meng and
Wong, 1996) between a pilot and its Gaussian weighs that mode.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import logsumexp, softmax

from .. import metric as metrics
from ..metric import Array, Metric
from ..solmc.kernel import SOLMCKernel
from ..target import Target

LEAST_SHARE = 0.01
"""A lighter mode is dropped. Much lower, and most ODE models would warn of a wrong period."""
# Shorter pilots on one ridge often fail to meet, and longer ones rival the warm-up in cost.
_PILOT_DRAWS, _PILOT_KEPT = 150, 100
# With fewer visits, a mode's share of the draws is luck.
_FEWEST_VISITS = 10
# The estimate of a mode's mass is good to about this factor.
_MASS_ERROR = 3.0
# Where the density has no peak, a pilot that meets no other is mostly in the neck of a funnel.
_LEAST_SHARE_OFF_PEAK = 0.03
# How far below the least share, in log mass, a poorly weighed peak is still kept. With much more, a
# descent that has stalled in a neck passes for a mode.
_MOST_DOUBT = 1.5
_MOST_NAMED = 6


class Mode(NamedTuple):
    """A Gaussian that fits one mode."""

    log_mass: float
    centre: Array
    metric: Metric

    @classmethod
    def restored(cls, saved: Sequence) -> "Mode":
        log_mass, centre, (scale, stretch) = saved
        return cls(log_mass, centre, Metric(scale, metrics.spectrum(*stretch)))

    def log_density(self, xs: Array) -> Array:
        """At each row, on the scale of minus the potential."""
        squares = np.sum(self.metric.whiten(xs - self.centre) ** 2, axis=-1)
        volume = self.metric.log_volume() + self.centre.size * math.log(2 * math.pi) / 2
        return self.log_mass - volume - squares / 2


@dataclass(frozen=True)
class _Pilot:
    start: Array
    xs: Array
    potentials: Array
    mode: Mode
    error: float
    """Roughly that of the log mass. It is zero for a Gaussian."""

    def meets(self, other: "_Pilot") -> bool:
        """Whether their draws overlap, both along the line between their starts and in height."""
        metric = self.mode.metric
        line = metric.whiten(other.start - self.start)
        along = [metric.whiten(p.xs - self.start) @ line for p in (self, other)]
        return _overlap(*along) and _overlap(self.potentials, other.potentials)


def _overlap(a: Array, b: Array) -> bool:
    # Quantiles, so that one leap does not join two modes.
    lows, highs = np.quantile([a, b], [0.05, 0.95], axis=1)
    return bool(lows.max() <= highs.min())


def weigh_modes(
    targets: Sequence[Target],
    starts: Sequence[Array],
    peaks: Sequence[bool],
    spread: Array,
    rng: np.random.Generator,
    each: Callable = map,
) -> list[tuple[Mode, list[int]]]:
    """The modes of real mass about ``starts``, heaviest first, each with its starts' indices.

    ``peaks`` says which starts are local maxima of the density.
    """
    pilots: list[_Pilot] = []
    while some := starts[len(pilots) :][: len(targets)]:
        pilots += each(
            _pilot, targets[: len(some)], some, [spread] * len(some), rng.spawn(len(some))
        )
    groups: list[list[int]] = []
    for i, pilot in enumerate(pilots):
        met = [group for group in groups if any(pilots[j].meets(pilot) for j in group)]
        groups = [group for group in groups if group not in met] + [sorted(sum(met, [i]))]
    found = [(min((pilots[i] for i in group), key=lambda p: p.error), group) for group in groups]
    found.sort(key=lambda pair: -pair[0].mode.log_mass)
    total = logsumexp([pilot.mode.log_mass for pilot, _ in found])

    def real(pilot: _Pilot, group: list[int]) -> bool:
        share = pilot.mode.log_mass - total
        if any(peaks[i] for i in group):
            return share + min(pilot.error + found[0][0].error, _MOST_DOUBT) >= math.log(
                LEAST_SHARE
            )
        return share >= math.log(_LEAST_SHARE_OFF_PEAK)

    return [(p.mode, group) for p, group in found if p is found[0][0] or real(p, group)]


@np.errstate(all="ignore")  # On an improper density, the pilot runs off to infinity.
def _pilot(target: Target, x: Array, spread: Array, rng: np.random.Generator) -> _Pilot:
    chain = SOLMCKernel(target, SOLMCKernel.Options(), _PILOT_DRAWS, rng)
    chain.begin(x, spread)
    xs, metric = chain.advance(_PILOT_DRAWS)[0][-_PILOT_KEPT:], chain.tuning.metric
    potentials, gradients = map(np.array, zip(*map(target, xs), strict=True))
    # This is a Gaussian's exact centre, however little of it the pilot has crossed.
    centre = xs.mean(0) - metric.unwhiten(metric.whiten_gradients(gradients.mean(0)))
    gaussian = Mode(0.0, centre, metric)
    fresh = centre + metric.unwhiten(rng.standard_normal(xs.shape))
    own = -potentials - gaussian.log_density(xs)
    other = -np.array([target(point)[0] for point in fresh]) - gaussian.log_density(fresh)
    log_mass = bridge(own, other)
    if not np.isfinite(log_mass):
        log_mass = own.mean()
    mode = gaussian._replace(log_mass=float(log_mass))
    return _Pilot(x, xs, potentials, mode, abs(own.mean() - log_mass))


def bridge(own: Array, other: Array) -> float:
    """The log mass of p, from log(p / q) at draws of p and at as many of q, whose mass is one."""
    return float(logsumexp(other / 2) - logsumexp(-own / 2))


def shares(modes: Sequence[Mode]) -> Array:
    return softmax([mode.log_mass for mode in modes])


def nearest(modes: Sequence[Mode], xs: Array) -> Array:
    """The index of the mode that each row belongs to."""
    return np.argmax([mode.log_density(xs) for mode in modes], axis=0)


def misweighted(
    modes: Sequence[Mode], labels: Array, constrain: Callable[[torch.Tensor], Mapping[str, Any]]
) -> str | None:
    """A warning, unless ``labels``, ``(chain, draw)`` from `nearest`, give each mode its due."""
    masses = shares(modes)
    drawn = np.bincount(labels.ravel(), minlength=len(modes)) / labels.size
    entered = labels[:, 1:][labels[:, 1:] != labels[:, :-1]]
    visits = np.bincount(entered, minlength=len(modes))
    if ((visits >= _FEWEST_VISITS) & (drawn * _MASS_ERROR >= masses)).all():
        return None
    listed = [
        f"{place} has about {mass:.0%} of the mass and {share:.0%} of the draws"
        for place, mass, share in zip(_places(modes, constrain), masses, drawn, strict=True)
    ]
    more = f"; and {len(modes) - _MOST_NAMED} more" if len(modes) > _MOST_NAMED else ""
    return (
        f"The posterior has at least {len(modes)} separate modes, and the chains seldom or never "
        f"pass between them, so the draws may weigh them wrongly whatever R-hat says: "
        f"{'; '.join(listed[:_MOST_NAMED])}{more}. Weigh them with kernel='smc', rule out the "
        "unwanted ones in the priors, or sample one at a time with initial_values."
    )


def _places(modes: Sequence[Mode], constrain: Callable) -> Iterator[str]:
    """Each mode by the two values of the user's own that best tell the modes apart."""

    def entries(x: Array) -> dict[str, float]:
        return {
            f"{name}{list(index) or ''}": float(value[index])
            for name, value in constrain(torch.tensor(x)).items()
            for index in np.ndindex(*value.shape)
        }

    with torch.no_grad():
        centres = [entries(mode.centre) for mode in modes]
        beside = entries(modes[0].centre + modes[0].metric.scale)
    apart = {
        name: np.ptp([centre[name] for centre in centres]) / (abs(value - centres[0][name]) or 1)
        for name, value in beside.items()
    }
    names = sorted(apart, key=apart.__getitem__, reverse=True)[:2]
    for centre in centres:
        yield "the one at " + ", ".join(f"{name} = {centre[name]:.4g}" for name in names)
