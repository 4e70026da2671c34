"""Small linear algebra on many states at once.

A mechanism has a handful of coordinates and a batch has thousands of states. The hot loops
therefore keep the batch in the *last* dimension, where torch vectorises it.
Points are ``(..., body, axis, batch)``.
"""

import torch
from torch import Tensor


def batch_last(points: Tensor) -> Tensor:
    """``(..., batch, body, axis)`` to ``(..., body, axis, batch)``."""
    return points.movedim(-3, -1).contiguous()


def batch_first(points: Tensor) -> Tensor:
    """``(..., body, axis, batch)`` to ``(..., batch, body, axis)``."""
    return points.movedim(-1, -3)


def mix(matrix: Tensor, points: Tensor) -> Tensor:
    """Combine points by a ``(..., row, body)`` matrix into ``(..., row, axis, batch)``."""
    return (matrix @ points.flatten(-2)).unflatten(-1, points.shape[-2:])


def turned(vectors: Tensor) -> Tensor:
    """Vectors in the plane, turned a quarter anticlockwise."""
    return torch.stack([-vectors[..., 1, :], vectors[..., 0, :]], -2)


def solve(matrix: Tensor, rhs: Tensor) -> Tensor:
    """Solve ``(..., n, n, batch)`` positive definite systems for ``(..., n, batch)``.

    Gauss–Jordan elimination. Unlike LAPACK it has no cost per system, and a singular one turns to
    NaN without stopping the others.
    """
    size = rhs.shape[-2]
    rows = torch.cat([matrix, rhs.unsqueeze(-2)], -2)
    identity = torch.eye(size, dtype=torch.bool, device=rhs.device)[..., None, None]
    for k in range(size):
        column, rest = rows[..., :1, :], rows[..., 1:, :]
        pivot_row = rest.narrow(-3, k, 1) / column.narrow(-3, k, 1)
        rows = pivot_row.where(identity[k], torch.addcmul(rest, column, pivot_row, value=-1))
    return rows.squeeze(-2)
