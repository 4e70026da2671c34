"""Windows made ready for the filter, which believes any first frames, and one level of noise."""

import math
from dataclasses import replace
from itertools import combinations

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ...motion import Motion
from ...windows import Windows, gather, guessable
from ..parameterisation import Values
from .branches import likeliest
from .passes import Filter, log_likelihood
from .responses import first_states

# The frames that settle a start. Fewer could not outvote two glitches, and more only cost time.
_HEAD = 12
# The places of the glitches that are looked for. The filter itself refuses later ones.
_SUSPECTS = [places for size in (1, 2) for places in combinations(range(1, 5), size)]


def levels(found: Filter, values: Values, windows: Windows, rung: float) -> Tensor:
    """The likeliest power of ``rung`` by which each window's noise differs from the model's."""
    rows = found.rows(windows)

    def loss(power: int) -> Tensor:
        parts = found(
            values, rows._replace(level=rows.level * rung**power), lambda s, _: s.innovation[4:6]
        )
        # Most windows are recorded as the rest were.
        return (parts[0] + parts[1]).sum(1).nan_to_num(math.inf) + math.log1p(
            (5 * power * math.log(rung)) ** 2
        )

    losses = {0: loss(0)}
    for way, furthest in ((1, 1e8), (-1, 1e-2)):
        # Far below the true noise every frame is a glitch, and the loss falls only slowly.
        for power in range(way, round(math.log(furthest, rung)), way):
            losses[power] = loss(power)
            if power != way and not (losses[power] < losses[power - 2 * way]).any():
                break
    return rung ** rows.level.new_tensor(list(losses))[torch.stack([*losses.values()]).argmin(0)]


def settled(found: Filter, values: Values, windows: Windows) -> Windows:
    """With the first states guessed by the smoother, from the frames that follow."""
    rows = found.rows(windows.head(_HEAD))
    guess = found(values, rows, lambda stage, _: first_states(found.flow, stage))
    usable = guess.isfinite().flatten(1).all(1)
    if windows.partial.any():  # Near where two meet, a truer guess may lead to the other.
        both = windows, windows.guessed(guess, usable)
        before, after = (log_likelihood(found, values, found.rows(each)) for each in both)
        usable &= (after > before - 1) | ~windows.partial
    return windows.guessed(guess, usable)


def screened(found: Filter, values: Values, windows: Windows) -> Windows:
    """Without those of the first frames that make the filter refuse the frames after them."""

    def refused(some: Windows) -> Tensor:
        glitch = found(values, found.rows(some), lambda stage, _: stage.innovation.glitch)
        return (~(glitch < 0.5)).sum(1)

    head = windows.head(_HEAD)
    lost, shown = refused(head), head.seen.flatten(2).any(-1)
    if not len(index := (lost > 1).nonzero()[:, 0]):
        return windows
    place = shown[index].cumsum(1) * shown[index]
    hidden = torch.stack([torch.isin(place, torch.tensor(each)) for each in _SUSPECTS])
    state = head.recorded[index].where(head.seen[index] & ~hidden[..., None, None, None], torch.nan)
    motion = Motion(head.time[index].repeat(len(hidden), 1), state.flatten(0, 1))
    whole = [(row, np.arange(head.num_frames)) for row in range(len(motion.time))]
    tried = gather(motion, whole, found.params.mechanism, found.params.scales)
    like = head[index.repeat(len(hidden))]
    tried = likeliest(found, values, replace(tried, trajectory=like.trajectory, input=like.input))
    cost = refused(settled(found, values, tried)).where(guessable(tried), _HEAD)
    cost, best = (cost.reshape(hidden.shape[:2]) + hidden.sum(2)).min(0)
    # Where most frames are refused either way, the noise or the model is at fault.
    (better,) = ((cost < lost[index]) & (3 * cost <= shown[index].sum(1))).nonzero().T
    seen, guess = windows.seen.clone(), windows.guess.clone()
    seen[index[better], :_HEAD] &= ~hidden[best[better], better, :, None, None, None]
    chosen, branches = tried[best[better] * len(index) + better], windows.branches
    guess[index[better]] = chosen.guess
    if branches is not None:  # They were found from the same glitches.
        new = chosen.branches_or_nan
        most = max(branches.shape[1], new.shape[1])
        branches, new = (
            pad(x, (0,) * 7 + (most - x.shape[1],), value=math.nan) for x in (branches, new)
        )
        branches = branches.index_copy(0, index[better], new)
    return replace(windows, seen=seen, guess=guess, branches=branches)
