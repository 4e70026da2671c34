"""Stochastic gradient descent on a posterior that is linearised about its mode."""

import torch
from torch import Tensor

# The share b of the data in a minibatch, and the rate as a share of Newton's step. At the rate 2 b
# the iterates' covariance is the sandwich estimate of the posterior's.
_BATCH, _RATE = 1 / 3, 2 / 3
# The pieces that Σ itself counts as. With fewer, a handful of pieces would leave some directions
# with next to no spread. With more, the data could not show that Σ is wrong.
_PRIOR_PIECES = 10


def sgd_iterates(
    mode: Tensor,
    root: Tensor,
    gradients: Tensor,
    precision: Tensor,
    steps: int,
    generator: torch.Generator,
) -> Tensor:
    """``(step, member, size)`` of θ ← θ − ⅔ Σ ĝ, whose covariance is Σ (B + P) Σ,
    shrunk towards Σ.

    ĝ is the gradient from a random third of the data and a prior with a random centre. B sums the
    outer products of the data's gradients. If the model is right, B + P is about Σ⁻¹.

    :param root: Of the Gauss–Newton covariance Σ, ``(member, size, size)``.
    :param gradients: Of each independent piece of the data's loss, ``(member, piece, size)``.
    :param precision: P, the diagonal ``(member, size)`` of all that Σ⁻¹ has beside the data's part.
    """
    gradients = gradients - gradients.mean(1, keepdim=True)
    chosen = torch.rand(steps, *gradients.shape[:2], generator=generator, device="cpu") < _BATCH
    centres = torch.randn(steps, *mode.shape, generator=generator, dtype=mode.dtype, device="cpu")
    errors = torch.einsum("smp,mpi->smi", chosen.to(mode) / _BATCH, gradients)
    errors = errors + ((1 / _BATCH - 1) * precision).sqrt() * centres.to(mode)
    kicks = torch.einsum("smj,mij->smi", torch.einsum("smi,mij->smj", errors, root), root)
    share = _PRIOR_PIECES / (_PRIOR_PIECES + gradients.shape[1])
    shocks = torch.randn(centres.shape, generator=generator, dtype=mode.dtype, device="cpu")
    expected = (1 / _BATCH - 1) ** 0.5 * torch.einsum("smj,mij->smi", shocks.to(mode), root)
    kicks = (1 - share) ** 0.5 * kicks + share**0.5 * expected
    moves = [torch.zeros_like(mode)]
    for kick in kicks:
        moves.append(moves[-1] - _RATE * (moves[-1] + kick))
    return mode + torch.stack(moves)[1:]
