"""Stochastic weight averaging, Gaussian (Maddox et al., 2019)."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import init_to_median
from torch import Tensor
from torch.distributions import Distribution

from ..density.flat import split
from ..runtime.caller import warn_user
from .latents import apart
from .loss import repeatably
from .members import MemberGuide
from .mixture import Mixture

# The pairs of opposite draws in each round of scaling. The first rounds only find the magnitude.
_ROUNDS = (1, 1, 2, 4, 8, 32)
_MAX_RANK = 1000


class AutoSWAG(MemberGuide):
    """A Gaussian fitted to the optimiser's iterates, about each member.

    With θ̄ and σ² the mean and variance of the collected iterates in unconstrained space, and D
    the last k ≤ ``rank`` deviations from the running mean, it is

        N(θ̄, s² (diag σ² + D Dᵀ / (k − 1)) / 2).

    Call :meth:`collect` after each late step of ``SVI``; until then the guide is a point mass. The
    iterates' spread is the optimiser's and not the posterior's, so s, which is 1 at first, should
    be set by :meth:`scale_to_data`. :func:`fit` does all of this, with a preconditioned optimiser.

    :param rank: The deviations to keep. With 0 the covariance is s² diag σ².
    :param init_loc_fn: A Pyro initialisation strategy, called anew for each member.
    """

    def __init__(
        self,
        model: Callable,
        rank: int = 20,
        *,
        num_members: int = 1,
        init_loc_fn: Callable = init_to_median,
    ) -> None:
        if not isinstance(rank, int | np.integer) or not 0 <= rank <= _MAX_RANK or rank == 1:
            raise ValueError(
                f"rank is {rank!r}; it must be 0, for a diagonal, or from 2 to {_MAX_RANK}."
            )
        super().__init__(model, num_members, init_loc_fn)
        self.rank = int(rank)

    @torch.no_grad()
    def collect(self) -> None:
        """Record the members as they are now."""
        if not self._placed:
            raise RuntimeError("There is no iterate to collect yet. Take a step of SVI first.")
        iterate, state = self._members.double(), self._buffers
        if "_count" not in state:
            state["_count"], state["_spread"] = torch.tensor(0), iterate.new_ones(len(iterate))
            state["_mean"], state["_squares"] = torch.zeros_like(iterate), torch.zeros_like(iterate)
            state["_deviations"] = iterate.new_zeros(*iterate.shape, self.rank)
        # Welford's update: E[θ²] − E[θ]² would cancel to nothing.
        before = iterate - self._mean
        self._count.add_(1)
        self._mean.add_(before / self._count)
        after = iterate - self._mean
        self._squares.add_(self._whiten(before) * self._whiten(after))
        if self.rank:
            self._deviations[..., (int(self._count) - 1) % self.rank] = self._whiten(after)

    @torch.no_grad()
    def scale_to_data(self, *args: Any, **kwargs: Any) -> None:
        """Set each member's spread s from the model, called on all the data with these arguments.

        The spread is scaled until the model's log density falls from the mean to the guide's draws
        by as much as the guide's own does: n/2 on average, in n dimensions.
        """
        if not self._has_spread:
            raise RuntimeError("The guide has no spread to scale. Collect some iterates first.")
        self._set_up(args, kwargs)
        with apart(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            loss = partial(repeatably, self._member_loss, self._whole(args, kwargs))
            for pairs in _ROUNDS:
                gaussians: Any = self._gaussians()
                mean = gaussians.mean
                draws = Mixture(mean, gaussians).stratified(pairs * len(mean)).view(-1, *mean.shape)
                wanted = (gaussians.log_prob(mean) - gaussians.log_prob(draws)).mean(0)
                # Opposite draws cancel the gradient, where the mean is not quite a mode.
                ends = torch.stack([loss(draw) + loss(2 * mean - draw) for draw in draws])
                rise = (ends.mean(0) / 2 - loss(mean)).clamp(min=0)
                change = (wanted / rise).nan_to_num(0.0).sqrt().clamp(1 / 30, 30)
                self._spread[self._alive] *= change
        if (change.log().abs() > 1).any():
            warn_user(
                "SWAG's spread did not settle: the density about its mean is far from Gaussian. "
                "Collect later in training, once the loss has stopped falling."
            )

    @property
    def _sgd_steps(self) -> int:
        return max(3 * self.rank, 200)

    @property
    def _has_spread(self) -> bool:
        return "_count" in self._buffers and bool(self._count > 1)

    def _whiten(self, move: Tensor) -> Tensor:
        if "_root" not in self._buffers:
            return move
        return torch.linalg.solve_triangular(self._root, move[..., None], upper=False)[..., 0]

    def _gaussians(self) -> Distribution | None:
        if not self._has_spread:
            return None
        alive, kept = self._alive, min(int(self._count), self.rank)
        mean, variance = self._mean[alive], self._squares[alive] / self._count
        if "_root" not in self._buffers:
            self._report_collapse(mean, variance)
        factor = self._deviations[alive][..., :kept]
        if self.rank:
            variance, factor = variance / 2, factor / (2 * (kept - 1)) ** 0.5
        spread = self._spread[alive][:, None]
        variance, factor = variance * spread**2, factor * spread.unsqueeze(-1)
        if "_root" in self._buffers:
            inner = torch.diag_embed(variance + 1e-12) + factor @ factor.mT
            root = self._root[alive] @ torch.linalg.cholesky(inner)
            return dist.MultivariateNormal(mean, scale_tril=root, validate_args=False)
        precision = torch.finfo(self._members.dtype)
        rounding = (precision.eps * mean).square() + precision.tiny
        mean, variance, factor = (x.to(self._members) for x in (mean, variance + rounding, factor))
        if not self.rank:
            return dist.Normal(mean, variance.sqrt()).to_event(1)
        return dist.LowRankMultivariateNormal(mean, factor, variance, validate_args=False)

    def _report_collapse(self, mean: Tensor, variance: Tensor) -> None:
        rounding = 10 * torch.finfo(self._members.dtype).eps * (1 + mean.abs())
        if not (still := (variance.sqrt() < rounding).any(0)).any():
            return
        shapes = (
            {"the latents": still.shape} if self.prototype_trace is None else self._layout.shapes
        )
        names = ", ".join(name for name, part in split(still, shapes).items() if part.any())
        warn_user(
            f"SWAG has collapsed: {int(still.sum())} of its {len(still)} numbers (in {names}) did "
            "not move while it collected, so their draws show no real uncertainty. Collect with "
            "minibatches and a higher learning rate, or use AutoLaplace."
        )

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        if "_deviations" in self._buffers:
            self.rank = self._deviations.shape[-1]

    def _set_covariance(self, root: Tensor, iterates: Tensor) -> None:
        """Collect preconditioned steps of stochastic gradient descent, and scale their spread.

        The diagonal is taken in the coordinates that the preconditioner makes round. In the weights
        themselves it would break the tight relations between them, and with them the fit.
        """
        self._buffers["_root"] = root
        for iterate in iterates:
            self._members.data.copy_(iterate)
            self.collect()
        # The rule of `scale_to_data`, for a density that is quadratic: it falls by ½ tr(Σ⁻¹ C).
        gaussians: Any = self._gaussians()
        white = torch.linalg.solve_triangular(root[self._alive], gaussians.scale_tril, upper=False)
        self._spread[self._alive] /= white.square().sum(-1).mean(-1).sqrt()
