"""How a filter's run answers to small changes of the dynamics, and the smoother that reads it back.

The gains are held fixed. Tensors are ``(window, frame, ...)``, with a last dimension of changes.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ....native.torch_internals import map_leaves
from ..parameterisation import Values
from .flow import Flow
from .passes import Rows, Stage


def pushes(flow: Flow, stage: Stage, rows: Rows, theta: Tensor) -> Tensor:
    """The derivatives ``(window, frame, 2d, size)`` of each interval's end, in the chart, by θ."""
    start, basis = stage.prediction.start.flatten(0, 1), stage.belief.basis.flatten(0, 1)
    interval, input = map_leaves(lambda x: x.flatten(0, 1), (rows.interval, rows.input))
    with torch.enable_grad():
        theta = rows.theta.flatten(0, 1) if flow.by_run else theta
        own = theta.expand(len(start), -1).clone().requires_grad_()
        end, _ = flow.advance(start, interval, own, None, None, input)
        found = [
            torch.autograd.grad(end, own, pad(move[:, None], (0, 0, k, 1 - k)), retain_graph=True)[
                0
            ]
            for k in range(2)
            for move in basis.unbind(1)
        ]
    return torch.stack(found, 1).unflatten(0, rows.first.shape)


def under(pushed: Tensor, changes: Tensor, rows: Rows) -> Tensor:
    """`pushes` for some changes of θ, ``(size, change)`` or ``(run, size, change)``."""
    if changes.dim() == 2:
        return pushed @ changes
    return torch.einsum("wfds,wsc->wfdc", pushed, changes[rows.run[:, 0].long()])


def readings(flow: Flow, stage: Stage, rows: Rows, others: Values) -> Tensor:
    """How the whitened innovations change at once, were each of these members' the camera."""
    camera, state, kinds = flow.camera, stage.belief.state, rows.frame.shape[2]
    change = camera.shown(rows.view, state) - camera.shown(
        camera.view(others, rows.run[:, :1]), state
    )
    return stage.innovation.reading @ change[..., :kinds, :].flatten(3).movedim(0, -1)


def responses(stage: Stage, pushed: Tensor, read: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The changes of the whitened innovations, and of the estimates in the chart.

    :param read: What the same changes do through the camera, as from `readings`.
    """
    transition, innovation = stage.prediction.transition, stage.innovation
    change = pushed.new_zeros(len(pushed), transition.shape[-1], pushed.shape[-1])
    whitened, estimates = [], []
    for k in range(pushed.shape[1]):
        change = transition[:, k] @ change
        change[:, : pushed.shape[2]] += pushed[:, k]
        own = -innovation.design[:, k] @ change
        whitened.append(own if read is None else own + read[:, k])
        estimates.append(change := change.baddbmm(innovation.gain[:, k], whitened[-1]))
    return torch.stack(whitened, 1), torch.stack(estimates, 1)


def smoothed(stage: Stage, whitened: Tensor, shocks: Tensor) -> Tensor:
    """What the later frames add to each estimate, ``(window, frame, 3d, draw)``.

    :param whitened: Each draw's innovations, ``(window, frame, K, draw)``.
    :param shocks: Shaped as the result. Standard normal ones give paths, and zeros give the mean.
    """
    before, after = stage.belief.root[:, :-1], stage.prediction.belief.root[:, 1:]
    size, before = before.shape[2], pad(before, (0, after.shape[3] - before.shape[3]))
    joint = torch.linalg.qr(torch.cat([after, before], 2).mT, mode="r").R.mT
    gain = torch.linalg.solve_triangular(
        joint[..., :size, :size], joint[..., size:, :size], upper=False, left=False
    )
    last = torch.linalg.qr(stage.belief.root[:, -1].mT, mode="r").R.mT
    own = gain @ stage.innovation.gain[:, 1:] @ whitened[:, 1:]
    own = own + joint[..., size:, size:] @ shocks[:, :-1]
    moves = [last @ shocks[:, -1]]
    for k in reversed(range(gain.shape[1])):
        moves.append(own[:, k].baddbmm(gain[:, k], moves[-1]))
    return torch.stack(moves[::-1], 1)


def first_states(flow: Flow, stage: Stage) -> Tensor:
    """The smoothed means ``(window, 2, body, axis)`` at the first frames, in metres and seconds."""
    zeros = torch.zeros_like(stage.innovation.gain[..., :1])
    move = smoothed(stage, stage.innovation.whitened[..., None], zeros)[:, 0, :, 0]
    state, basis = stage.belief.state[:, 0], stage.belief.basis[:, 0]
    return flow.in_si(flow.project(state + move.unflatten(1, (3, -1))[:, :2] @ basis, 4))
