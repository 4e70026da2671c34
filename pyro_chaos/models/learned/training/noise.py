"""The sizes of the measurement noise and the process noise, by their marginal likelihood.

They have no residuals of their own. So each frame's score is taken by differences, and the sum of
their outer products stands for the Hessian (Berndt, Hall, Hall and Hausman, 1974).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..filtering.passes import Rows, Stage, held
from ..filtering.predictive import LOST
from ..process_noise import GROWTH, SIZE, TIME
from .problem import Problem

#: The most residuals to estimate the noise from. They give its size to about a hundredth.
FOR_NOISE = 8000
# Of a log. A smaller difference would show the integrator's changes of step.
_DIFFERENCE = 0.01
_ITERATIONS, _LONGEST_STEP = 8, 4.0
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


def fit_noise(problem: Problem, flat: Tensor, absorbed: float, *, move: bool = True) -> FittedNoise:
    """:param absorbed: The share of the residuals' variance that the fitted unknowns took away."""
    found, own, params = problem.filter, problem.noises, problem.params
    fresh, (loc, scale) = found.rows(problem.windows), (x[0, own] for x in params.gaussians(flat))

    def placed(x: Tensor) -> Tensor:
        return flat.index_copy(1, own.nonzero()[:, 0], x[None])

    def terms(x: Tensor) -> tuple:
        """Each frame's loss, the priors', the frames' spread, their count, and what to hold."""
        each, verdicts = found(params.constrain(placed(x)), rows, _kept)
        misfit, spread, count = (part.flatten() for part in each)
        prior = ((x - loc) / scale).square().sum() / 2
        prior = prior + (problem.remainder.value(placed(x))[0] if problem.remainder else 0)
        loss = (misfit + (1 - absorbed) * spread).nan_to_num(LOST, LOST, LOST)
        return loss, prior, spread.nan_to_num(0.0, 0.0, 0.0), count.nansum().clamp(min=1), verdicts

    def total(at: tuple) -> float:
        return float(at[0].sum() + at[1])

    x, sizes = flat[0, own], problem.mask(SIZE, GROWTH)[own]
    is_sd = ~problem.mask(TIME)[own]
    if not own.any():
        return FittedNoise(flat, x.diag(), 0.0)
    for _ in range(_ITERATIONS):
        rows = fresh
        here = terms(x)
        rows = rows.holding(here[4])
        near = [terms(x + _DIFFERENCE * axis) for axis in torch.eye(len(x)).to(x)]
        scores, by_prior, by_spread = (
            torch.stack([each[k] - here[k] for each in near]) / _DIFFERENCE for k in range(3)
        )
        information, gradient = scores @ scores.T, scores.sum(1) + by_prior
        curvature = information + scale.pow(-2).diag()
        if problem.remainder:
            curvature = curvature + problem.remainder(placed(x))[2][0, own][:, own]
        step = -torch.linalg.solve(curvature, gradient)
        share = float(by_spread[sizes].sum() / here[3])
        if not (move and -(gradient @ step) > 2):
            break
        step, start, before = step / (step.abs().max() / 2).clamp(min=1), x, total(here)
        # Far from the mode that Hessian is poor. A variance is then scaled, by MacKay's rule: by
        # the squares that it leaves, over the number that it accounts for.
        counted = (1 - absorbed) * by_spread.sum(1)
        leap = ((1 - scores.sum(1) / counted).clamp(min=1e-8).log() / 2).where(
            is_sd & (counted > 5), 0
        )
        if leap.abs().max() > 0.5 and total(there := terms(x + leap)) < before:
            x, here = x + leap, there
            continue
        # Otherwise the step is doubled, or else shortened, while that pays.
        for factors in ((1, 2, 4, 8), (1 / 3, 1 / 10)):
            for factor in factors if x is start else ():
                tried = start + (factor * step).clamp(-_LONGEST_STEP, _LONGEST_STEP)
                if total(there := terms(tried)) < total(here):
                    x, here = tried, there
                elif x is not start or factor == 1:
                    break
        if before - total(here) < 2:
            break
    # Steps would near no process noise at all only slowly, or stop at a lesser mode on the way.
    if move and share > 1e-6 and total(terms(x.where(~sizes, loc))) < total(here) + _CHANCE:
        x, share = x.where(~sizes, loc), 0.0
    return FittedNoise(placed(x), information, min(max(share, 0.0), 1.0))


def _kept(stage: Stage, rows: Rows) -> tuple:
    return stage.innovation[4:7], held(stage, rows)
