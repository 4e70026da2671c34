"""Forecasts checked against held-back stretches of the data, and their spread set by the result."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..guides.mixture import Mixture
from ..mechanics.manifold import tangents
from ..models.learned.history import is_exact, recent
from ..models.learned.parameterisation import Parameterisation
from ..models.learned.process_noise import Noise
from ..models.motion import Motion, Stretch, evenly
from ..models.scales import NOISE_FLOOR
from ..models.windows import Windows, gather, guessable
from ..runtime.devices import CPU
from .futures import Futures
from .split import MAX_CASES, Split

# Draws for a first factor, and for the last. With fewer, that would vary by over a tenth by chance.
_DRAWS, _MORE_DRAWS = 16, 40
# The independent points that a stretch is worth, and the prior sd of the factor's log. Raising
# either lets a few stretches rescale a posterior that was right.
_WORTH, _PRIOR = 3, 0.5
_LEVEL, _Z = 0.9, 1.645


@dataclass(frozen=True)
class Recalibration:
    """What forecasts of held-back data showed to be needed for 90% intervals to hold.

    :param weights: The factor on the spread of the guide's Gaussians, and on the process noise.
    :param start: The factor on the uncertainty of a forecast's start, which is never below 1.
        What it has beyond ``weights`` also scales a forecast's measurement noise.
    :param stray_force: The rms size of the model's process noise at the typical speed, over the
        typical acceleration. It stands for what the model leaves out.
    :param stray_growth: The share of its variance there that grows with the speed.
    :param stretches: The number of stretches forecast. With 0, nothing was checked or changed.
    :param held_back: Whether any were left out of the fit. Data too short to spare any are not
        checked, and their coverage is NaN.
    :param coverage_before: The share of their positions in their 90% intervals, unadjusted.
    :param coverage_after: The same, adjusted.
    """

    weights: float = 1.0
    start: float = 1.0
    stray_force: float = 0.0
    stray_growth: float = 0.0
    stretches: int = 0
    held_back: bool = False
    coverage_before: float = math.nan
    coverage_after: float = math.nan

    def louder(self, params: Parameterisation) -> float:
        """The factor on the measurement noise, which a posterior of format 1 does not have."""
        return max(self.start / max(self.weights, 1), 1) if params.scales.process_noise else 1.0

    def waves(self, params: Parameterisation) -> tuple[float, float] | None:
        """The discrepancy of a posterior of format 1, whose model has no process noise."""
        own = self.stray_force and not params.scales.process_noise
        return (self.stray_force, self.stray_growth) if own else None


#: A point estimate's: its forecasts vary neither the weights nor the start.
POINT = Recalibration(weights=0.0, start=0.0)


def recalibrate(params: Parameterisation, posterior: Mixture, recordings: Split) -> Recalibration:
    noise = Noise.of(params.constrain(posterior.loc[:1]), params)
    steady, growing = float(noise.steady) ** 2, float(noise.growing) ** 2
    found = Recalibration(1.0, 1.0, (steady + growing) ** 0.5, growing / (steady + growing or 1))
    if not (held := recordings.stretches):
        return found
    # Exact states need no history, and so leave more of a stretch to forecast.
    exact = recordings.motion.has_velocity and noise.sd < 30 * NOISE_FLOOR * params.scales.length
    past, future = _cases(params, noise, recordings.motion, held, bool(exact))
    if not len(past):
        return found
    errors = _Errors(params, posterior, past, future)
    if not (unadjusted := errors(1.0, _DRAWS)).numel():
        return found
    # The draws do not spread quite in proportion to the factor, so it is found again from near it.
    near = errors(float(_best(unadjusted, len(held))[0].exp()), _MORE_DRAWS)
    near = near if near.numel() else unadjusted
    weights, louder = (best := _best(near, len(held))).exp().tolist()
    before, after = (
        float((_misses(each, logs[None]) < 0).double().mean())
        for each, logs in ((unadjusted, 0 * best), (near, best))
    )
    found = replace(found, weights=weights, start=1.0 if exact else louder * max(weights, 1.0))
    found = replace(found, stretches=len(held), held_back=True)
    return replace(found, coverage_before=before, coverage_after=after)


def _misses(errors: Tensor, logs: Tensor) -> Tensor:
    """The log of each error over its interval's reach, for pairs of logs of the two factors."""
    error, of_members, of_noise, of_start, scalable = errors
    weights, louder = (2 * logs).exp().T[..., None]
    variance = louder * (of_noise + weights.clamp(min=1) * of_start) + weights * scalable
    return (error.abs().clamp(min=1e-300) / _Z).log() - (of_members + variance).log() / 2


def _best(errors: Tensor, stretches: int) -> Tensor:
    """The logs of ``weights`` and of `Recalibration.louder`."""
    best, grid = errors.new_zeros(2), torch.arange(-40, 61).to(errors) / 20
    for which in (0, 1, 0, 1, 0):
        tried = best.repeat(len(grid), 1)
        tried[:, which] = grid.clamp(min=0) if which else grid
        miss = _misses(errors, tried)
        # The quantile loss in log |error| is blind to units and outliers. 0.265 makes it nats.
        cost = (miss * (_LEVEL - (miss < 0).to(miss))).mean(1) * _WORTH * stretches / 0.265
        best = tried[(cost + (tried / _PRIOR).square().sum(1) / 2).argmin()]
    return best


def _cases(
    params: Parameterisation, noise: Noise, motion: Motion, held: list[Stretch], exact: bool
) -> tuple[Windows, Windows]:
    """Histories that end at a few points in each stretch, and what follows them in it."""
    shares = ((0, 0.15, 0.3) if exact else (0.3, 0.45, 0.6))[: max(MAX_CASES // len(held), 1)]
    cases = [(row, frames[int(s * (len(frames) - 1)) :]) for row, frames in held for s in shares]
    rows = [row for row, _ in cases]
    # A history must not reach back into the training data.
    state = torch.full_like(motion.state, math.nan)
    for row, frames in held:
        state[row, frames] = motion.state[row, frames]
    motion = replace(motion, state=state)
    picks = [frames[evenly(len(frames), 12)] for _, frames in cases]
    future = gather(motion, list(zip(rows, picks, strict=True)), params.mechanism, params.scales)
    ends = [frames[0] for frames in picks]
    past = future.head(1) if exact else recent(motion, rows, ends, params, noise.spacing(params))
    usable = guessable(past)
    return past[usable], future[usable]


class _Errors:
    """Those of forecasts from each ``past``, beside the variances that the posterior gives them."""

    def __init__(
        self, params: Parameterisation, posterior: Mixture, past: Windows, future: Windows
    ) -> None:
        self._params, self._posterior, self._past, self._future = params, posterior, past, future
        centres = posterior.loc[:_MORE_DRAWS]
        self._central = central = self._paths(centres, 0, 0)
        state = central[:1].flatten(-2) * central.new_tensor([[1.0], [params.scales.time]])
        sd = Noise.of(params.constrain(centres[:1]), params).measurement(state, params)
        position, level = central[:, :, :, 0], self._past.levels * ~is_exact(past)
        sd = sd[0, :, :, 0].reshape(position.shape[1:]) * level[:, None, None, None]
        if params.scales.on_constraints:
            along = tangents(params.mechanism, position[0].nan_to_num())
            sd = sd * along.norm(dim=-1).reshape(sd.shape)
        error = position.mean(0) - future.recorded[:, 1:, 0]
        of_start = self._variance(centres[torch.arange(_DRAWS) % len(centres)], 1, 0)
        self._parts = error, position.var(0, correction=0), sd**2, of_start

    def __call__(self, factor: float, count: int) -> Tensor:
        """``(5, point)``: the errors, and their variances from the members, from the measurement
        noise, from the start, and from the weights and the process noise.

        The last is that of so many draws at this factor on their spread, over its square.
        """
        draws, loc = self._posterior.stratified(count), self._posterior.loc
        draws = loc[torch.arange(count) % len(loc)].lerp(draws, factor)
        scalable = self._variance(draws, 0, factor)
        # Larger errors no longer grow in proportion to their causes.
        total = sum(self._parts[1:], scalable)
        kept = self._future.seen[:, 1:, 0] & self._parts[0].isfinite() & (total > 0)
        kept &= total < (0.2 * self._params.scales.length) ** 2
        return torch.stack([*self._parts, scalable / factor**2])[:, kept]

    def _variance(self, draws: Tensor, *spread: float) -> Tensor:
        own = self._central[torch.arange(len(draws)) % len(self._central)]
        return (self._paths(draws, *spread) - own)[:, :, :, 0].square().nanmean(0)

    def _paths(self, draws: Tensor, *spread: float) -> Tensor:
        future, now = self._future, self._past.time[:, -1]
        futures = Futures(self._params, draws, self._posterior.loc, spread)
        start, self._past = futures.starts(self._past)
        input = future.input.since(now) if future.input else None
        paths = futures.paths(start, future.time[:, 1:] - now[:, None], CPU, input)
        return torch.cat([path for _, path in paths])
