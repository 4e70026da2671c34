"""States from recorded frames, with their uncertainty: where a forecast starts, or a whole path.

The filter runs under each member of the posterior. A draw near that member gets the states that the
filter would give under its own dynamics, so that the two errors are joint, as the real ones are.
"""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..motion import Motion, evenly
from ..unrecorded import UNRECORDED
from ..windows import Windows, gather, guessable
from .filtering.branches import Branches, likeliest
from .filtering.flow import Flow
from .filtering.kalman import Belief
from .filtering.passes import Filter, Rows, Stage, log_likelihood
from .filtering.responses import pushes, readings, responses, smoothed, under
from .filtering.starts import levels, screened, settled
from .parameterisation import Parameterisation, Values

#: How far back a history is used, in the model's time scales. Chaos leaves little in older frames.
MEMORY = 4.0
_MAX_FRAMES = 200
# The ratio of the noise levels that a history is tried at. A smaller one costs more runs.
_RUNG = 1.5


def recent(
    motion: Motion, rows: list[int], ends: list[int], params: Parameterisation, spacing: float
) -> Windows:
    """Each row's frames up to its end, about a `Noise.spacing` apart."""
    scales, seen, picks = params.scales, motion.seen.numpy(), []
    for row, end in zip(rows, ends, strict=True):
        (frames,) = seen[row, : end + 1].nonzero()
        age = (motion.time[row, end] - motion.time[row, frames]).numpy()
        frames = frames[age <= MEMORY * scales.time]
        span = float(age[-len(frames)]) if len(frames) > 2 else 0
        # A short history keeps frames enough to show a velocity.
        coarse = min(round(spacing * len(frames) / span), len(frames) // 4) if span else 1
        frames = frames[:: -max(math.ceil(len(frames) / _MAX_FRAMES), coarse)][::-1]
        if motion.input:  # Over a long gap, a straight line would not follow the inputs.
            empty = frames[0] + np.flatnonzero(~seen[row, frames[0] : frames[-1]])
            frames = np.union1d(frames, empty[evenly(len(empty), _MAX_FRAMES).numpy()])
        picks.append(frames)
    return gather(motion, list(zip(rows, picks, strict=True)), params.mechanism, scales)


def last_frames(
    motion: Motion, params: Parameterisation, spacing: float = 0.0
) -> tuple[Windows, Tensor]:
    """The usable end of each history, and the time of its last frame."""
    motion = motion.paced()
    frames = np.arange(motion.time.shape[1])
    ends = [int(frames[seen].max()) for seen in motion.seen.numpy()]
    windows = recent(motion, list(range(len(ends))), ends, params, spacing)
    for row in (~guessable(windows)).nonzero().flatten().tolist()[:1]:
        raise ValueError(
            f"Trajectory {row} of history does not fix a state: it needs one frame with positions "
            "and velocities, or recent frames that show every body at least twice and fit the "
            f"mechanism. {UNRECORDED}"
        )
    return windows, motion.time.nan_to_num(nan=-math.inf).amax(1)


def is_exact(windows: Windows) -> Tensor:
    """Whether each window is one frame, which is taken as the state itself."""
    return windows.seen.flatten(2).any(-1).sum(1) == 1


class Draws(NamedTuple):
    """Values by site. Draw k lies about the centre ``k % len(centres)``.

    :param spread: A factor on the states' own uncertainty.
    """

    values: Values
    centres: Values
    spread: float

    def centre(self, member: int) -> Values:
        return {name: x[member : member + 1] for name, x in self.centres.items()}


class History:
    """Windows under the filter, each at the level of measurement noise that suits it.

    Where a window has several branches, the draws are shared between them by their odds.
    """

    def __init__(self, found: Filter, windows: Windows, draws: Draws) -> None:
        self._filter, self._draws, values = found, draws, draws.centre(0)
        # Through a camera, even an exact frame is not the state.
        exact = is_exact(windows) & (found.params.camera is None)
        if windows.level is None and not exact.all():
            windows = screened(found, values, likeliest(found, values, windows))
            level = levels(found, values, windows, _RUNG).where(~is_exact(windows), 1.0)
            windows = replace(windows, level=level)
            windows = windows.guessed(settled(found, values, windows).guess, ~exact)
        #: With their levels, which a later history of them need not find again.
        self.windows, self._chosen = windows, None
        if windows.partial.any():
            windows, self._chosen = self._branched(windows)
            exact = is_exact(windows) & (found.params.camera is None)
        self._exact, self._rows = exact, found.rows(windows)

    def _branched(self, windows: Windows) -> tuple[Windows, Tensor]:
        """Copies of the windows on the branches that are drawn, and each ``(draw, window)``'s."""
        given, count = (self._filter, self._draws.centre(0)), len(self._draws.values["noise"])
        each = Branches.of(windows, self._filter.params.scales)
        copies = each.windows.guessed(settled(*given, each.windows).guess, ~is_exact(each.windows))
        odds = each.log_odds(log_likelihood(*given, self._filter.rows(copies))).softmax(1)
        drawn = each.index.gather(1, odds.multinomial(count, replacement=True))
        used, chosen = drawn.T.unique(return_inverse=True)
        return copies[used], chosen

    def states(self, *, last: bool) -> Tensor:
        """``(draw, window, frame, 3, body × axis)``: a filter's state, and the process noise.

        :param last: Whether to draw only the last frame's.
        """
        found, chosen = self._states(last), self._chosen
        return found if chosen is None else found[torch.arange(len(found))[:, None], chosen]

    def _states(self, last: bool) -> Tensor:
        flow, (values, centres, _) = self._filter.flow, self._draws
        count, members = len(values["noise"]), len(centres["noise"])
        state, basis = (x[:, :1] for x in self._rows.fresh[:2])
        force = torch.randn(count, *basis.shape[:2], 1, basis.shape[2]).to(state) @ basis
        exact = torch.cat([state.expand(count, *state.shape), force], 3)
        if self._exact.all():
            return exact
        frames = 1 if last else self._rows.first.shape[1]
        result = exact.new_empty(count, len(state), frames, *exact.shape[3:])
        for member in range(min(members, count)):
            theta = flow.pack(centre := self._draws.centre(member))
            own = {name: x[member::members] for name, x in values.items()}
            keep = partial(self._drawn, theta, own, last)
            result[member::members] = self._filter(centre, self._rows, keep).movedim(2, 0)
        return exact.where(self._exact[:, None, None, None], result)

    def _drawn(self, theta: Tensor, own: Values, last: bool, stage: Stage, rows: Rows) -> Tensor:
        flow, belief, count = self._filter.flow, stage.belief, len(own["noise"])
        changes = (flow.pack(own) - theta).movedim(0, -1)
        read = readings(flow, stage, rows, own) if rows.view else None
        pushed = pushes(flow, stage, rows, theta) if rows.view or changes.any() else None
        # The responses are linear, so they are found for the fewer of the unknowns and the draws.
        basis, mixing = (
            (None, changes) if count > len(changes) and not rows.view else (changes, None)
        )
        if pushed is None:
            whitened, move = (
                torch.zeros_like(x[..., :1]) for x in (stage.innovation.design, belief.root)
            )
        else:
            found = responses(stage, pushed if basis is None else under(pushed, basis, rows), read)
            kept = (x[:, -1:] if last else x for x in found)
            whitened, move = (x if mixing is None else x @ mixing for x in kept)
        if last:
            belief, move = Belief(*(x[:, -1:] for x in belief)), move[:, -1:]
            shocks = torch.randn(len(move), 1, belief.root.shape[3], count, dtype=move.dtype)
            return drawn(flow, belief, move + self._draws.spread * belief.root @ shocks)
        shocks = self._draws.spread * torch.randn(*move.shape[:3], count, dtype=move.dtype)
        whitened = (whitened + stage.innovation.whitened[..., None]).expand(-1, -1, -1, count)
        return drawn(flow, belief, move + smoothed(stage, whitened, shocks))


def drawn(flow: Flow, belief: Belief, move: Tensor) -> Tensor:
    """``(..., draw, 3, body × axis)``, after moves ``(..., 3d, draw)`` in the belief's chart."""
    moved = move.mT.unflatten(-1, (3, -1)) @ belief.basis.unsqueeze(-3)
    moved[..., 2, :] += belief.force.unsqueeze(-2) @ belief.basis
    near = belief.state.unsqueeze(-3) + moved[..., :2, :]
    moved[..., :2, :] = flow.project(near.flatten(0, -3), 4).reshape(near.shape)
    return moved
