"""The sizes of the measurement noise and the process noise, by their marginal likelihood.

They have no residuals of their own. So each frame's score is taken by differences, and the sum of
their outer products stands for the Hessian (Berndt, Hall, Hall and Hausman, 1974).
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ..filtering.passes import LOST, Rows, Stage, held
from ..process_noise import GROWTH, SIZE, TIME
from .problem import Problem

#: The most residuals to estimate the noise from. They give its size to about a hundredth.
FOR_NOISE = 8000
# Of a log. A smaller difference would show the integrator's changes of step.
_DIFFERENCE = 0.01
_ITERATIONS, _LONGEST_STEP = 8, 4.0
# The heavy tails keep a frame's score well below this, unless the filter is lost and so erratic.
_WILDEST = 100.0
# The nats that process noise must gain. With fewer, chance would blur a right model's forecasts.
_CHANCE = 3.0


class FittedNoise(NamedTuple):
    """
    :param information: The Hessian in the unknowns of the noise.
    :param share: The share of the residuals that the process noise accounts for.
    """

    flat: Tensor
    information: Tensor
    share: float


class _Terms(NamedTuple):
    """At the logs ``x``: each frame's loss, the priors', and what the filter found."""

    x: Tensor
    loss: Tensor
    prior: Tensor
    spread: Tensor
    numbers: Tensor
    verdicts: tuple

    @property
    def total(self) -> float:
        return float(self.loss.sum() + self.prior)


def fit_noise(
    problem: Problem, flat: Tensor, absorbed: float, *, move: bool = True, near: bool = False
) -> FittedNoise:
    """
    :param absorbed: The share of the residuals' variance that the fitted unknowns took away.
    :param near: Whether those are near their mode. Until then process noise eases their way there,
        and must not be hurried down.
    """
    found, own, params = problem.filter, problem.noises, problem.params
    fresh, (loc, scale) = found.rows(problem.windows), (x[0, own] for x in params.gaussians(flat))

    def placed(x: Tensor) -> Tensor:
        return flat.index_copy(1, own.nonzero()[:, 0], x[None])

    def terms(x: Tensor, rows: Rows = fresh) -> _Terms:
        each, verdicts = found(params.constrain(placed(x)), rows, _kept)
        misfit, spread, count = (part.flatten() for part in each)
        prior = ((x - loc) / scale).square().sum() / 2
        prior = prior + (problem.remainder.value(placed(x))[0] if problem.remainder else 0)
        loss = (misfit + (1 - absorbed) * spread).nan_to_num(LOST, LOST, LOST)
        return _Terms(x, loss, prior, spread.nan_to_num(0.0, 0.0, 0.0), count.nansum(), verdicts)

    def furthest(best: _Terms, tries: Iterable[Tensor]) -> _Terms:
        """Through these points, for as long as each is better than the last."""
        for x in tries:
            if not (there := terms(x)).total < best.total:
                break
            best = there
        return best

    sizes, is_sd = problem.mask(SIZE, GROWTH)[own], ~problem.mask(TIME)[own]
    if not own.any():
        return FittedNoise(flat, flat[0, own].diag(), 0.0)
    here = terms(flat[0, own])
    for _ in range(_ITERATIONS):
        start, x, rows = here, here.x, fresh.holding(here.verdicts)
        moved = [terms(x + _DIFFERENCE * axis, rows) for axis in torch.eye(len(x)).to(x)]
        scores, by_prior, by_spread = (
            torch.stack([getattr(each, name) - getattr(here, name) for each in moved]) / _DIFFERENCE
            for name in ("loss", "prior", "spread")
        )
        scores = scores.clamp(-_WILDEST, _WILDEST)
        information, gradient = scores @ scores.T, scores.sum(1) + by_prior
        curvature = information + scale.pow(-2).diag()
        if problem.remainder:
            curvature = curvature + problem.remainder(placed(x))[2][0, own][:, own]
        step = -torch.linalg.solve(curvature, gradient)
        share = float(by_spread[sizes].sum() / here.numbers.clamp(min=1))
        if not (move and -(gradient @ step) > 2):
            break
        # Far from the mode that Hessian is poor. A variance is then scaled, by MacKay's rule: by
        # the squares that it leaves, over the number that it accounts for. Process noise accounts
        # for fewer as it falls, so that the rule falls short, and is repeated.
        counted = (1 - absorbed) * by_spread.sum(1)
        leap = (1 - scores.sum(1) / counted).clamp(min=1e-8).log() / 2
        if (leap := leap.where(is_sd & (counted > 5), 0)).abs().max() > 0.5:
            here = furthest(
                here, (x + leap + k * leap * sizes for k in (0, 1, 3, 7)[: 1 + 3 * near])
            )
        if here is not start:
            continue
        # Otherwise the step is doubled, or else shortened, while that pays.
        step = step / (step.abs().max() / 2).clamp(min=1)
        for factors in ((1, 2, 4, 8), (1 / 3,), (1 / 10,)):
            if here is start:
                steps = ((k * step).clamp(-_LONGEST_STEP, _LONGEST_STEP) for k in factors)
                here = furthest(here, (x + each for each in steps))
        if start.total - here.total < 2:
            break
    # Steps would near no process noise at all only slowly, or stop at a lesser mode on the way.
    x, none = here.x, here.x.where(~sizes, loc)
    if move and not x.equal(none) and terms(none).total < here.total + _CHANCE:
        x, share = none, 0.0
    return FittedNoise(placed(x), information, min(max(share, 0.0), 1.0))


def _kept(stage: Stage, rows: Rows) -> tuple:
    return stage.innovation[4:7], held(stage, rows)
