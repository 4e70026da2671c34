"""Recordings cut into windows: the pieces that are filtered apart, and subsampled."""

import math
from dataclasses import dataclass, fields, replace

import numpy as np
import torch
from torch import Tensor

from ..mechanics.inputs import Inputs
from ..mechanics.manifold import project
from ..mechanics.mechanism import Mechanism
from .motion import Motion, Stretch, evenly
from .scales import Scales
from .unrecorded import completions, inferred, nearest, seldom

# A window's length in time scales, and in frames. A shorter one spends more of its frames on
# finding its state, and longer ones are fewer to bootstrap or to subsample.
_SPAN, _MAX_FRAMES = 5.0, 128
#: The least distance between two branches, over the motion's size. With less, the filter would run
#: more often to the same end. With more, it would jump from one to another near where they meet.
APART = 0.2
#: The longest delay of an actuator, in time scales. A window keeps its inputs from so far back.
LONGEST_DELAY = 2.0


@dataclass(frozen=True, repr=False)
class Windows:
    """Short stretches of recorded motion, as float64 tensors. ``len`` and indexing select windows.

    :param trajectory: The recording that each window is from, ``(window,)``.
    :param time: ``(window, frame)``. A short window repeats its last time.
    :param recorded: ``(window, frame, kind, body, axis)``, the kinds being position and, if it was
        measured, velocity. It is 0 where ``seen`` is false.
    :param target: ``recorded`` moved onto the constraints. What is off them is noise, or an error
        in a rod's length, and says nothing about the dynamics.
    :param guess: A guess of the state at the first frame, ``(window, 2, body, axis)``.
    :param branches: If coordinates are unrecorded, ``(window, branch, 2, body, axis)``: the states
        that fit the first frames, the most usual first, and then NaN. A whole window has only NaN.
    :param level: Each window's measurement noise over the model's, if they may differ.
    :param input: Every input that acts in each window, also those of frames that it skips.
    """

    trajectory: Tensor
    time: Tensor
    recorded: Tensor
    seen: Tensor
    target: Tensor
    guess: Tensor
    level: Tensor | None = None
    input: Inputs | None = None
    branches: Tensor | None = None

    def __len__(self) -> int:
        return len(self.time)

    def __getitem__(self, index: slice | Tensor) -> "Windows":
        parts = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(self, **{name: x[index] for name, x in parts.items() if x is not None})

    def __repr__(self) -> str:
        return f"<{len(self)} windows of up to {self.num_frames} frames>"

    @property
    def num_frames(self) -> int:
        return self.time.shape[1]

    @property
    def levels(self) -> Tensor:
        return torch.ones_like(self.time[:, 0]) if self.level is None else self.level

    @property
    def to_filter(self) -> Tensor:
        """The ``target`` positions, and the velocities as recorded. Moved onto the constraints at
        a noisy position, those would be too slow on average, and would bias the masses."""
        return torch.cat([self.target[:, :, :1], self.recorded[:, :, 1:]], 2)

    @property
    def branches_or_nan(self) -> Tensor:
        """The ``branches``, or what they would be if every window is whole."""
        return math.nan * self.guess[:, None] if self.branches is None else self.branches

    @property
    def partial(self) -> Tensor:
        """Whether each window has an unrecorded coordinate, and so ``branches``."""
        return self.branches_or_nan[:, 0].isfinite().all((1, 2, 3))

    @property
    def interval(self) -> float:
        """The usual time between frames."""
        return float((steps := self.time.diff())[steps > 0].median())

    def head(self, frames: int) -> "Windows":
        """The first frames of each window."""
        return self._frames(slice(frames))

    def every(self, stride: int) -> "Windows":
        """One frame in so many."""
        return self._frames(slice(None, None, stride))

    def guessed(self, states: Tensor, usable: Tensor) -> "Windows":
        """With better guesses, where they are ``usable`` ``(window,)``."""
        return replace(self, guess=states.where(usable[:, None, None, None], self.guess))

    def thinned(self, limit: int) -> "Windows":
        """At most ``limit`` windows, spread evenly."""
        return self[evenly(len(self), limit)]

    def _frames(self, kept: slice) -> "Windows":
        names = ("time", "recorded", "seen", "target")
        return replace(self, **{name: getattr(self, name)[:, kept] for name in names})


def cut(motion: Motion, mechanism: Mechanism, scales: Scales) -> Windows:
    """Cut recordings into windows, using each frame once."""
    span, least, interval = _SPAN * scales.time, motion.fewest_frames, motion.interval
    size = max(round(span / interval) + 1, 2 * least) if interval > 0 else least
    runs = motion.runs(motion.time.isfinite(), longest_gap=max(4.5 * interval, span / 16))
    # Many scraps must not shorten the windows of a few long runs.
    lengths = np.array([len(frames) for _, frames in runs])
    usual = int(np.median(lengths[lengths >= np.median(np.repeat(lengths, lengths)) / 4]))
    size = max(math.ceil(usual / max(round(usual / size), 1)), min(size, 2 * least))
    # Dense frames are dealt out to several windows over the same span.
    stride = math.ceil(size / _MAX_FRAMES)
    cuts = motion.cut(runs, lambda time: range(size, len(time), size), least=least, stride=stride)
    remedy = "close together. Record longer runs, or check the columns and the clock."
    return usable(motion, cuts, mechanism, scales, remedy)


def usable(
    motion: Motion, stretches: list[Stretch], mechanism: Mechanism, scales: Scales, remedy: str
) -> Windows:
    """The windows of those stretches that say more than their own state, if there are any."""
    if stretches:
        windows = gather(motion, stretches, mechanism, scales)
        if len(windows := windows[guessable(windows) & (count(windows, mechanism) > 0)]):
            return windows
    raise ValueError(
        f"data has no usable rows: no stretch of it shows every body in {motion.fewest_frames} "
        f"frames {remedy}"
    )


def gather(
    motion: Motion, stretches: list[Stretch], mechanism: Mechanism, scales: Scales
) -> Windows:
    """Make a window of each stretch."""
    rows, picks = zip(*stretches, strict=True)
    sizes = torch.tensor([len(pick) for pick in picks])
    longest = int(sizes.max())
    index = torch.tensor(np.stack([np.pad(p, (0, longest - len(p)), "edge") for p in picks]))
    trajectory = torch.tensor(rows)
    time, state = motion.time[trajectory[:, None], index], motion.state[trajectory[:, None], index]
    real = (torch.arange(longest) < sizes[:, None])[..., None, None, None]
    seen = state.isfinite() & real
    recorded = state.where(seen, 0.0)
    target, seen = _onto_constraints(recorded, seen, mechanism, scales)
    rough, enough, branches = _guess(time, target, seen, scales), _enough(seen), None
    guess = project(mechanism, rough, 12).where(enough.all((1, 2))[:, None, None, None], math.nan)
    early = seen & (time - time[:, :1] <= scales.time)[..., None, None, None]
    absent = inferred(~enough | (seldom(seen[:, :, 0]) & ~_enough(early)))
    if (partial := absent.any((1, 2))).any():
        found = _branches(rough[partial], ~absent[partial], mechanism, scales)
        branches = guess.new_full((len(guess), *found.shape[1:]), math.nan)
        branches[partial] = found
        guess = branches[:, 0].where(branches[:, 0].isfinite(), guess)
    reach = LONGEST_DELAY * scales.time
    acting = trajectory, time[:, 0] - reach, time[:, -1] + reach
    input = motion.input.between(*acting) if motion.input else None
    frames = recorded.where(seen, 0.0), seen, target
    return Windows(trajectory, time, *frames, guess, input=input, branches=branches)


def guessable(windows: Windows) -> Tensor:
    """Whether each window shows enough to guess its state."""
    return windows.guess.isfinite().all((1, 2, 3))


def count(windows: Windows, mechanism: Mechanism) -> Tensor:
    """The independent numbers in each window that are left once its state is estimated."""
    free = mechanism.degrees_of_freedom
    numbers = windows.seen.flatten(-2).sum(-1).clamp(max=free).sum((1, 2))
    return (numbers - 2 * free).clamp(min=0).to(windows.time)


def project_frames(
    mechanism: Mechanism, frames: Tensor, seen: Tensor, iterations: int = 6
) -> tuple[Tensor, Tensor]:
    """The frames with the complete ones moved onto the constraints, and which those are."""
    complete = seen.flatten(-2).all(-1).cumprod(-1).bool()[..., None, None]
    moved = project(mechanism, frames.expand(-1, -1, 2, -1, -1), iterations)
    return moved[:, :, : frames.shape[2]].where(complete, frames), complete


def _enough(seen: Tensor) -> Tensor:
    """Whether each ``(window, body, axis)`` has a position, and one more number for its rate."""
    shown = seen.sum(1)
    return (shown[:, 0] > 0) & (shown.sum(1) > 1)


def _branches(rough: Tensor, known: Tensor, mechanism: Mechanism, scales: Scales) -> Tensor:
    """The distinct states that fit the known coordinates of each, as in `Windows.branches`."""
    units = rough.new_tensor([1.0, scales.time])[:, None, None]
    found = completions(mechanism, rough * units, known, scales.noise)
    fits = nearest(found, rough[:, 0], known, _slack(scales, scales.noise))
    order = scales.remoteness(found).where(fits, math.inf).argsort(dim=1, stable=True)
    rows = torch.arange(len(found))[:, None]
    found, fits = found[rows, order], fits[rows, order]
    near = torch.cdist(found.flatten(2), found.flatten(2)) < APART * scales.length
    kept = fits & ~near.tril(-1).any(2)
    first = (~kept).byte().argsort(dim=1, stable=True)[:, : max(int(kept.sum(1).max()), 1)]
    return (found / units).where(kept[..., None, None, None], math.nan)[rows, first]


def _slack(scales: Scales, noise: float) -> float:
    """How far noise and an error in a length may put a frame from the constraints."""
    return 8 * noise + 0.03 * scales.length


def _onto_constraints(
    recorded: Tensor, seen: Tensor, mechanism: Mechanism, scales: Scales
) -> tuple[Tensor, Tensor]:
    """Project the complete frames, and hide those that are far off: they are tracking errors."""
    moved, complete = project_frames(mechanism, recorded, seen)
    off = (moved - recorded)[:, :, :1].norm(dim=(-2, -1), keepdim=True).nan_to_num(nan=math.inf)
    usual = float(off[complete[:, :, :1]].median().nan_to_num(posinf=0))
    limit = _slack(scales, max(usual, scales.noise))
    seen = seen & ~(complete[:, :, :1] & (off > limit))
    return moved.where(seen, 0.0), seen


def _guess(time: Tensor, target: Tensor, seen: Tensor, scales: Scales) -> Tensor:
    """The value and derivative of a cubic through each coordinate's first frames."""
    since = time - time[:, :1]
    width = torch.clamp(
        since[:, :4].abs().amax(1, keepdim=True),
        min=scales.time * (scales.noise / scales.length) ** 0.25,
    )
    powers = (since / width).unsqueeze(-1) ** torch.arange(4)
    weight = seen[:, :, 0].flatten(2) / (1 + (since / width) ** 10).unsqueeze(-1)
    normal = torch.einsum("wfc,wfi,wfj->wcij", weight, powers, powers)
    # The ridge lowers the degree where frames are too few.
    ridge = torch.diag(time.new_tensor([1e-30, 1e-13, 1e-10, 1e-7]))
    moments = torch.einsum("wfc,wfi->wci", weight * target[:, :, 0].flatten(2), powers)
    terms = torch.linalg.solve_ex(normal + ridge, moments).result
    guess = torch.stack([terms[..., 0], terms[..., 1] / width], 1).unflatten(-1, seen.shape[-2:])
    if seen.shape[2] == 2:
        return target[:, 0].where(seen[:, 0].all(1, keepdim=True), guess)
    return guess
