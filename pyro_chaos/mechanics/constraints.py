"""Holonomic constraints Φ(x) = 0 and their derivatives, at points ``(..., body, axis, batch)``.

With A = DΦ, each kind offers Φ, the products A v and Aᵀμ, the Gram matrix A W Aᵀ for a matrix W
over bodies, and the curvature Ȧ v.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.func import grad, vjp, vmap
from torch.nn.functional import pad

from .batch import batch_first, mix


@contextmanager
def differentiating(name: str) -> Iterator[None]:
    """Explain a failure in the first batched derivative of a user's function."""
    try:
        yield
    except (RuntimeError, IndexError) as error:
        raise ValueError(
            f"{name} cannot be differentiated on float64 (body, axis) configurations. Write it in "
            "torch alone, with torch.where for any `if` on a value, and without NumPy, math or "
            f".item(). It raised: {error}"
        ) from error


class Rods:
    """Φ = ½ (|d|² − 1), where d = incidence · x − anchor is a rod in units of its length."""

    def __init__(self, incidence: Tensor, anchor: Tensor, position: Tensor) -> None:
        self._incidence = incidence.to(position)
        self._rod = mix(self._incidence, position) - anchor.to(position).unsqueeze(-1)

    def value(self) -> Tensor:
        return 0.5 * (self._rod.square().sum(-2) - 1)

    def apply(self, vector: Tensor) -> Tensor:
        return (self._rod * mix(self._incidence, vector)).sum(-2)

    def transpose(self, multiplier: Tensor) -> Tensor:
        return mix(self._incidence.T, self._rod * multiplier.unsqueeze(-2))

    def gram(self, weight: Tensor) -> Tensor:
        cosines = (self._rod.unsqueeze(-3) * self._rod.unsqueeze(-4)).sum(-2)
        return (self._incidence @ weight @ self._incidence.T).unsqueeze(-1) * cosines

    def curvature(self, velocity: Tensor) -> Tensor:
        return mix(self._incidence, velocity).square().sum(-2)

    def jacobian(self) -> Tensor:
        return self._incidence[..., None, None] * self._rod.unsqueeze(-3)


class Rails(Rods):
    """Rods, and after them Φ = n · d, where d runs from a rail to its body and n is across it.

    :param normals: ``(row, axis)``, for the last rows. Their n stands where a rod has its d.
    """

    def __init__(
        self, incidence: Tensor, anchor: Tensor, normals: Tensor, position: Tensor
    ) -> None:
        super().__init__(incidence, anchor, position)
        self._count = len(incidence) - len(normals)
        rods, offset = self._rod.split([self._count, len(normals)], -3)
        across = normals.to(position).unsqueeze(-1).expand_as(offset)
        self._rod, self._off = torch.cat([rods, across], -3), (across * offset).sum(-2)

    def value(self) -> Tensor:
        return torch.cat([super().value()[..., : self._count, :], self._off], -2)

    def curvature(self, velocity: Tensor) -> Tensor:
        return pad(
            super().curvature(velocity)[..., : self._count, :], (0, 0, 0, self._off.shape[-2])
        )


class Custom:
    """Rods, and after them any smooth function from one configuration to ``count`` numbers.

    Each of those numbers gets a copy of the points to itself. One backward pass then gives every
    row of the Jacobian, and a second pass through the first gives every curvature.
    """

    def __init__(
        self, rods: Rods, function: Callable[[Tensor], Tensor], count: int, position: Tensor
    ) -> None:
        def total(copies: Tensor) -> tuple[Tensor, Tensor]:
            points = batch_first(copies)
            values = vmap(function)(points.flatten(0, -3)).reshape(*points.shape[:-2], count)
            own = values.diagonal(dim1=-3, dim2=-1).mT
            return own.sum(), own

        copies = position.unsqueeze(-4).repeat_interleave(count, -4)
        found: tuple = vjp(grad(total, has_aux=True), copies, has_aux=True)
        rows, self._hessian_times, self._value = found
        self._rods, self._shape = rods, copies.shape
        self._jacobian = torch.cat([rods.jacobian(), rows], -4)

    def value(self) -> Tensor:
        return torch.cat([self._rods.value(), self._value], -2)

    def apply(self, vector: Tensor) -> Tensor:
        return (self._jacobian * vector.unsqueeze(-4)).sum((-3, -2))

    def transpose(self, multiplier: Tensor) -> Tensor:
        return (self._jacobian * multiplier[..., None, None, :]).sum(-4)

    def gram(self, weight: Tensor) -> Tensor:
        weighted = mix(weight.unsqueeze(-3), self._jacobian)
        # One contraction compiles to straight code. A product and then a sum is twice as slow.
        return torch.einsum("...ibaz,...jbaz->...ijz", self._jacobian, weighted)

    def curvature(self, velocity: Tensor) -> Tensor:
        copies = velocity.unsqueeze(-4).expand(self._shape)
        (bend,) = self._hessian_times(copies)
        return torch.cat([self._rods.curvature(velocity), (bend * copies).sum((-3, -2))], -2)
