"""The Gauss–Newton covariance about a member's mode."""

import torch
from torch import Tensor

from ....optim.marquardt import covariance_root, factorise, in_units, share_determined
from .curvature import Linearised, excess_variance
from .noise import FOR_NOISE, fit_noise
from .problem import Problem

# A log with a larger sd than this may lie on a ridge.
_LOOSE = 0.2
# A precision, in units of the prior's, past which holding a log changes what is reported of it.
_HELD = 10.0
# A size that the data bound only from above must not be drawn far above that bound.
_LEAST_PRECISION = 4.0


class GaussNewton:
    """The Gauss–Newton Gaussian about ``flat`` ``(1, unknown)``.

    A network's residuals are linear in its inner weights only for small moves. A Gaussian that
    followed the prior in the directions that look flat would draw networks that fit nothing, so
    those weights are held as tightly as it takes for draws to fit as the linearisation says.
    """

    def __init__(self, problem: Problem, flat: Tensor, generator: torch.Generator) -> None:
        params, free, own = problem.params, problem.free, problem.noises
        self._near = near = Linearised(problem, flat)
        self._flat, self._free, scale = flat, free, params.gaussians(flat)[1]
        determined = torch.zeros_like(flat)
        determined[:, free] = share_determined(factorise(near.curvature(), 1.0))
        known = float(determined.sum())
        self._innovations = (some := problem.thinned(FOR_NOISE)).innovations(flat)
        self._still, noise = self._innovations(flat), fit_noise(some, flat, 0.0, move=False)
        self._spread = 1 + excess_variance(problem, noise.share, known)

        curvature = flat.new_zeros(1, params.size, params.size)
        curvature[:, free[:, None] & free] = near.information.flatten(1) / self._spread
        curvature[:, own[:, None] & own] = noise.information.flatten()
        curvature = in_units(curvature + (near.remainder[2] if near.remainder else 0), scale)
        amplitude = 1 + 2 * determined[:, problem.mask(params.out)].sum()
        extra = problem.mask(params.amplitude) * amplitude + problem.refit_variance(
            flat, precision=True
        )
        # The log of the factor by which it can grow before the data object. That is to be 3 sds.
        room = (2 * scale / curvature.diagonal(0, 1, 2).clamp(min=1e-300).sqrt()).log1p()
        least = (3 / room).square().clamp(max=_LEAST_PRECISION).where(free, _LEAST_PRECISION)
        precision = 1 + (extra + least * problem.bounded) * scale.square()
        curved = problem.mask(*params.curved()) | problem.inner & free
        logs, frozen = problem.mask("mass"), 1e16 * curved

        def hold(base: Tensor, which: Tensor) -> Tensor:
            held = 0.0
            for _ in range(12):
                self.root = scale.unsqueeze(-1) * covariance_root(curvature, base + held * which)
                excess = self._nonlinearity(generator) / (0.1 * known + 0.5) if which.any() else 0
                if excess < 1:
                    break
                held = (held + 1) * min(max(excess**0.5, 4), 1e3)
            return held * which

        #: The lower triangular root of the covariance.
        self.root = scale.unsqueeze(-1) * covariance_root(curvature, precision + frozen)
        #: Whether the data leave a ridge in the logs, of which the Gaussian spans only a piece.
        self.on_ridge = False
        sd = self.root.norm(dim=-1)
        # A ridge bends by about sd², and exact data leave it far less room than that.
        bend = sd.square() * curvature.diagonal(dim1=-2, dim2=-1).sqrt() / scale
        if ((sd > _LOOSE) | (bend > 1))[:, logs].any():
            held = hold(precision + frozen, logs)
            precision, self.on_ridge = precision + held, bool((held > _HELD).any())
        precision = precision + (held := hold(precision, curved))
        self._precision = precision / scale.square()
        #: With a network, first columns for the root with which the masses vary as if no weight
        #: were held. The weights then follow them, which so few moves allow. Otherwise none.
        self.unheld = self.root[..., :0]
        if problem.network and "mass" in params.slices:
            root = scale.unsqueeze(-1) * covariance_root(
                curvature, precision - held * problem.inner
            )
            self.unheld = root[..., : params.slices["mass"].stop].clone()

    def _nonlinearity(self, generator: torch.Generator) -> float:
        """The loss that a draw has beyond the linearisation's, in nats."""
        move = self._draw(generator) * self._free
        bend = sum(self._innovations(self._flat + way * move) for way in (1, -1)) / 2
        each = (bend - self._still).square().sum(-1) / (2 * self._spread)
        # A frame on the verge of being taken for a glitch bends its window, whatever the move.
        return float(each.minimum(each.quantile(0.95)).mean()) * self._near.weight.shape[1]

    def _draw(self, generator: torch.Generator) -> Tensor:
        noise = torch.randn(self._flat.shape, generator=generator, dtype=torch.float64)
        return noise.to(self._flat) @ self.root[0].T

    def gradients(self) -> tuple[Tensor, Tensor]:
        """Each window's ``(1, window, unknown)``, and the precision that they leave out."""
        rows = self._near.misfit.residual[..., None, :] @ self._near.jacobian
        found = rows.new_zeros(1, rows.shape[1], len(self._free))
        found[..., self._free] = rows[:, :, 0] / self._spread**0.5
        return found, self._precision.where(self._free, self.root.norm(dim=-1) ** -2)
