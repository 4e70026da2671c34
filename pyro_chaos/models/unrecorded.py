"""Coordinates that a recording seldom or never shows, and the states that the constraints allow.

The other coordinates must fix a configuration up to a few *branches*: given a double pendulum's
tip, the elbow is on one side or the other. Only the dynamics can choose between those.
"""

import math

import torch
from torch import Tensor

from ..mechanics.manifold import project, tangents
from ..mechanics.mechanism import Mechanism

# Each may double the branches, and so the time of a fit.
_MOST_UNRECORDED = 5
#: For errors about coordinates that were never recorded.
UNRECORDED = (
    f"Up to {_MOST_UNRECORDED} coordinates may be missing throughout, if the constraints then fix "
    "them from the others but for a reflection."
)
# A coordinate is unrecorded if a lesser share of the frames show it. With less, it would be guessed
# from sightings that are far apart. With more, branches would be sought for nothing.
_SELDOM = 0.1
# Random starts for each branch that there may be. With fewer, one would be missed now and then.
_STARTS = 8
# Of Levenberg–Marquardt. With fewer, an exact frame would not give an exact state.
_ITERATIONS = 20


def seldom(seen: Tensor) -> Tensor:
    """From ``(run, frame, body, axis)``, the coordinates that few of each run's frames show."""
    return seen.sum(1) < _SELDOM * seen.any((2, 3), keepdim=True).sum(1)


def inferred(absent: Tensor) -> Tensor:
    """Those of ``(run, body, axis)``, unless a run lacks too many."""
    count = absent.sum((1, 2), keepdim=True)
    return absent & (count <= min(_MOST_UNRECORDED, absent[0].numel() - 1))


def completions(mechanism: Mechanism, state: Tensor, known: Tensor, noise: float) -> Tensor:
    """The allowed states next to what is known, from many starts, of which most end alike.

    Where two branches meet, the frame leaves a move nearly free, and the starts stay apart in it.

    :param state: ``(frame, 2, body, axis)``, with the velocities in any unit.
    :param known: ``(frame, body, axis)``, false only where `inferred` allows.
    :return: ``(frame, start, 2, body, axis)``, NaN where what is known leaves a move free.
    """
    kept, state = known[:, None, None], state.where(known[:, None], math.nan)
    pivots = state.new_tensor([point for _, point, _ in mechanism.pivots]).view(-1, mechanism.dim)
    points = torch.cat([state[:, 0], pivots.expand(len(state), -1, -1)], 1)
    middle = points.nanmean(1, keepdim=True).nan_to_num()
    size = float(mechanism._lengths.sum()) or float(state[:, 0].nan_to_num().abs().max()) or 1.0
    shape = _STARTS * 2 ** int((~known).sum((1, 2)).max()), *state.shape[1:]
    draws = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=state.dtype)
    speed = state[:, 1].square().nanmean((1, 2)).sqrt().nan_to_num()[:, None, None, None]
    starts = torch.stack([middle[:, None] + size * draws[:, 0], speed * draws[:, 1]], 2)
    found = project(mechanism, state[:, None].where(kept, starts), _ITERATIONS)
    identity = torch.eye(mechanism.degrees_of_freedom).to(state)

    def moves(near: Tensor) -> tuple[Tensor, Tensor]:
        along = tangents(mechanism, near[:, :, 0].nan_to_num(0.0, 0.0, 0.0)).nan_to_num()
        return along, along * known.flatten(1)[:, None, :, None]

    anywhere = project(mechanism, starts[:, :_STARTS], _ITERATIONS)
    fixed = torch.linalg.matrix_rank(moves(anywhere)[1], atol=1e-6).amax(1) == len(identity)
    for _ in range(_ITERATIONS):
        along, shown = moves(found)
        error = (state[:, None] - found).where(kept, 0).flatten(3).mT
        damping = (error[..., 0].norm(dim=-1) + 10 * noise)[..., None, None] / size + 1e-12
        step = torch.linalg.solve_ex(shown.mT @ shown + damping * identity, shown.mT @ error).result
        found = project(mechanism, found + (along @ step).mT.reshape(found.shape), 3)
    return found.where(fixed[:, None, None, None, None], math.nan)


def nearest(found: Tensor, position: Tensor, known: Tensor, slack: float) -> Tensor:
    """Which `completions` are within ``slack`` of the one nearest to the known positions."""
    error = (found[:, :, 0] - position[:, None]).where(known[:, None], 0)
    miss = error.flatten(2).norm(dim=-1).nan_to_num(math.inf, math.inf)
    return miss < miss.amin(1, keepdim=True) + slack


def lowest(mechanism: Mechanism, position: Tensor, noise: float) -> Tensor:
    """Frames ``(frame, body, axis)`` with each NaN filled in from the branch that hangs lowest.

    They show the motion's size, and are not data. Frames that cannot be filled are left out.
    """
    known = position.isfinite()
    found = completions(mechanism, torch.stack([position, 0 * position], 1), known, noise)
    slack = 3 * noise + 0.01 * float(mechanism._lengths.sum())
    height = found[:, :, 0, :, -1].sum(-1).where(nearest(found, position, known, slack), math.inf)
    filled = position.where(known, found[torch.arange(len(found)), height.argmin(1), 0])
    return filled[filled.isfinite().all((1, 2))]
