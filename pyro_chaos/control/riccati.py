"""The backward pass of LQR with bounded inputs (Tassa, Mansard and Todorov, 2014)."""

import torch
from torch import Tensor

from ..loops.runner import Runner

_runners: dict[torch.Size, Runner] = {}


def backward(
    jacobian: Tensor, gradient: Tensor, hessian: Tensor, low: Tensor, high: Tensor
) -> tuple[Tensor, Tensor]:
    """The δu = k + K δx that minimises Σ gᵀz + ½ zᵀH z, where z = (δx, δu) and the next δx is F z.

    All have the leading dimensions ``(batch, step)``.

    :param jacobian: F. The last step's is not used.
    :param low: With ``high``, the bounds on k. An input at its bound has no feedback.
    :return: k and K.
    """
    jacobian = torch.cat([jacobian[:, :-1], 0 * jacobian[:, -1:]], 1)
    rows = [x.flip(1).flatten(0, 1) for x in (jacobian, gradient, hessian, low, high)]
    size = (key := jacobian.shape[2:])[0]
    carry = jacobian.new_zeros(size), jacobian.new_zeros(size, size)
    if key not in _runners:
        _runners[key] = Runner(_step, carry, [x[:1] for x in rows])
    change, gain = (x.unflatten(0, low.shape[:2]).flip(1) for x in _runners[key](carry, rows))
    return change, gain


def _step(value: tuple[Tensor, Tensor], row: list[Tensor]) -> tuple[tuple, tuple]:
    """``value`` is the gradient and the Hessian of the cost to go."""
    (jacobian, gradient, hessian, low, high), size = row, len(value[0])
    gradient, hessian = gradient + value[0] @ jacobian, hessian + jacobian.T @ value[1] @ jacobian
    by_input, curvature, cross = gradient[size:], hessian[size:, size:], hessian[size:, :size]
    change = -torch.linalg.solve_ex(curvature, by_input).result
    bounded = change.clamp(low, high)
    # The inputs that are still free make up for those that have met their bounds.
    free = (bounded == change).to(change)
    reduced = curvature * free.outer(free) + (1 - free).diag()
    wanted = torch.cat([(by_input + curvature @ bounded)[:, None], cross], 1) * free[:, None]
    found = -torch.linalg.solve_ex(reduced, wanted).result
    change, gain = (bounded + found[:, 0]).clamp(low, high), found[:, 1:]
    closed = torch.cat([torch.eye(size).to(gain), gain])
    gradient, hessian = (
        (gradient + hessian[:, size:] @ change) @ closed,
        closed.T @ hessian @ closed,
    )
    # An overflow must not pass to the next problem of the batch.
    value = gradient.nan_to_num(0, 0, 0), ((hessian + hessian.T) / 2).nan_to_num(0, 0, 0)
    return value, (change, gain)
