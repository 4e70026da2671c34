"""A member's log posterior near one point, and what its curvature says of the model."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ....optim.marquardt import Misfit, Objective, factorise, in_units, information, solve
from ....runtime.devices import on_device
from ..filtering.passes import Rows, Stage
from ..process_noise import Noise
from .problem import Innovations, Problem

# The independent values that a model's misfit is worth, for each unknown that the data determine.
# With more, a force that the model lacks would bias the unknowns by many sds. With fewer, their
# errors would blur the forecasts.
_WORTH = 10.0
# Random networks to test a model with, and the shares of its process noise and of all its residuals
# that they must explain. With less, a network would be fitted, slowly, to a camera's distortions.
_PROBES, _EXPLAINED, _SLIGHT = 24, 0.05, 0.002
# The first share, in a driven model. With less, it would be fitted to the teeth of the gears.
_EXPLAINED_IF_DRIVEN = 0.2
# The misfit over the motion's size that comes of rounding each stop of a joint that sticks. With
# less, a network would be fitted to that, and with more, a faint force would be missed.
_STOPS = 4e-4
# The last layer's squared size over its prior's, past which the steps have not followed a falling
# amplitude. Much further, a step would give up the fit to meet that prior.
_BEHIND = 10.0


class Linearised(Innovations):
    """The innovations, with the priors of the free unknowns and the rest of the program.

    :param randomised: A seed and an `excess_variance`. The windows then get the weights of the
        Bayesian bootstrap, the priors' centres move by a draw, and the residuals get that variance.
    """

    def __init__(
        self, problem: Problem, flat: Tensor, randomised: tuple[int, float] | None = None
    ) -> None:
        windows, free = problem.windows, problem.params.mechanism.degrees_of_freedom
        self.weight, self._offset = flat.new_ones(1, len(windows)), torch.zeros_like(flat)
        jitter: Tensor | float = 0.0
        if randomised:
            generator = torch.Generator().manual_seed(randomised[0] + 2**31)
            weight = self.weight.exponential_(generator=generator)
            self.weight = weight / weight.mean()
            self._offset = self._offset.normal_(generator=generator)
            shape = len(windows), free * windows.seen[0, :, :, 0, 0].numel()
            jitter = (randomised[1] / 2) ** 0.5 * flat.new_empty(shape).normal_(generator=generator)
        super().__init__(problem, flat, jitter=jitter)
        self.origin = flat[:, self._free]
        self.information = on_device(problem.device, information, self.jacobian, self.weight)
        self._expand()

    def curvature(self) -> Tensor:
        """Of all but the Gaussian priors, in units of their sds."""
        rest = 0 if self.remainder is None else self.remainder[2][:, self._free][:, :, self._free]
        return in_units(self.information + rest, self.scale)

    def objective(self) -> Objective:
        parts = self, self.origin, self.weight, self._centre, self.scale
        return Objective(*parts) if self.remainder is None else _WithRemainder(*parts)

    def rescale(self, mode: Tensor, determined: Tensor) -> None:
        """MacKay's rule for the amplitude: a² = |w|² / (the weights that the data determine)."""
        problem, params = self._problem, self._problem.params
        if params.amplitude not in params.priors or params.out not in params.priors:
            return
        out, prior = problem.mask(params.out), params.priors[params.amplitude]
        known = determined[:, (out | problem.inner)[self._free]].sum()
        ratio, now = (
            (x / self.scale)[:, out[self._free]].square().sum() / known for x in (mode, self.origin)
        )
        ratio = ratio.maximum(now) if now > _BEHIND else ratio
        place, flat = params.slices[params.amplitude], self._flat.clone()
        pull = (prior.loc - flat[:, place]) / prior.scale.square()
        change = (known * ratio.log() + pull) / (2 * known + prior.scale.pow(-2))
        flat[:, place] += change.nan_to_num().clamp(-2, 2)
        self._flat = flat
        self._expand()

    def rest(self, free: Tensor) -> Tensor:
        assert self._problem.remainder is not None
        return self._problem.remainder.value(self.whole(free), self._offset)

    def _expand(self) -> None:
        loc, scale = self._problem.params.gaussians(self._flat)
        self._centre, self.scale = (loc + scale * self._offset)[:, self._free], scale[:, self._free]
        #: The value, the gradient and the Hessian of the rest of the program, in all the unknowns.
        rest = self._problem.remainder
        self.remainder: Any = None if rest is None else rest(self._flat, self._offset)


@dataclass(frozen=True)
class _WithRemainder(Objective):
    linearised: Linearised

    def value(self, flat: Tensor, misfit: Misfit) -> Tensor:
        return super().value(flat, misfit) + self.linearised.rest(flat)

    def gradient(self, flat: Tensor, misfit: Misfit) -> Tensor:
        (_, slope, hessian), free = self.linearised.remainder, self.linearised._free
        rest = slope[:, free] + (flat - self.origin) @ hessian[0, free][:, free]
        return super().gradient(flat, misfit) + self.scale * rest


def excess_variance(problem: Problem, share: float, determined: float) -> float:
    """By how much more than the filter says the unknowns vary, if the process noise is a misfit.

    The filter takes process noise for random, so that it averages out. A force that the model lacks
    is the same whenever the state recurs, and does not.
    """
    return share * problem.residuals / (_WORTH * max(determined, 1.0))


def needs_network(problem: Problem, flat: Tensor, share: float) -> bool:
    """A score test: whether random networks explain the innovations better than chance would."""
    params, problem = problem.params, problem.thinned(20_000)
    noise = Noise.of(params.constrain(flat), params)
    misfit = math.hypot(noise.drift(params.scales), float(noise.sd) / params.scales.length)
    if not problem.mask(params.out).any() or misfit < params.sticks * _STOPS:
        return False
    generator = torch.Generator().manual_seed(0)
    draws = torch.randn(1 + _PROBES, params.size, generator=generator, dtype=flat.dtype)
    network = (problem.inner | problem.mask(params.out)) * (torch.arange(1 + _PROBES) > 0)[:, None]
    dynamics = params.dynamics_at(flat + network * params.gaussians(flat)[1] * draws.to(flat))

    def impulses(stage: Stage, rows: Rows) -> Tensor:
        state = problem.filter.flow.in_si(stage.belief.state).flatten(0, 1).movedim(0, -1)
        found = dynamics.acceleration(*(x.expand(1 + _PROBES, -1, -1, -1) for x in state))
        found = (found[1:] - found[0]).flatten(1, 2).permute(2, 1, 0).unflatten(0, rows.first.shape)
        along, interval = stage.belief.basis @ found, rows.interval[..., None, None]
        mean = (along + along.roll(1, 1)) / 2
        return torch.cat([mean * interval.square() / 2, mean * interval * params.scales.time], 2)

    near = Innovations(problem, flat, more=impulses)
    jacobian, residual = near.jacobian.flatten(1, 2), near.misfit.residual.flatten(1)
    scale = torch.cat(
        [params.gaussians(flat)[1][:, problem.free], flat.new_full((1, _PROBES), 10)], 1
    )
    curvature = in_units(jacobian.mT @ jacobian, scale)
    gradient = scale * (residual[:, None] @ jacobian)[:, 0]

    def explained(size: int) -> float:
        part = gradient[:, :size]
        return float((part * solve(factorise(curvature[:, :size, :size], 1.0), part)).sum())

    gain = explained(scale.shape[1]) - explained(scale.shape[1] - _PROBES)
    chance = _PROBES + 4 * math.sqrt(2 * _PROBES)
    least = _EXPLAINED_IF_DRIVEN if params.actuators else _EXPLAINED
    return gain > chance + (least * share + _SLIGHT) * problem.residuals
