"""Recordings cut for a model that samples each window's start."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from ...mechanics.drive import Drive
from ...mechanics.manifold import tangents
from ...mechanics.parameters import each
from ...mechanics.systems.system import System
from ..motion import Motion, input_names
from ..scales import Scales
from ..windows import Windows, gather, guessable, usable

# In time scales.
_SPAN = 2.5
# Of a history. More would slow a forecast, and fewer would leave more noise in its start.
_MOST_FRAMES = 100
# The nats of `Scales.remoteness` that rule a branch out, as a small swing's upturned twin is.
_UNHEARD_OF = 5.0


@dataclass(frozen=True, repr=False)
class SystemWindows:
    """Windows with all their frames. ``len`` counts them.

    :param trajectory, time, recorded, seen, guess: As in a CHNN's windows.
    :param chart: ``(window, 2 × body × axis, move)``: the allowed moves from ``guess``, each of the
        motion's size or its speed.
    :param drive: The inputs that act in each, if there are any.
    """

    trajectory: Tensor
    time: Tensor
    recorded: Tensor
    seen: Tensor
    guess: Tensor
    chart: Tensor
    scales: Scales
    drive: Drive | None = None

    @classmethod
    def cut(cls, data: xr.Dataset, system: System, window: float | None) -> "SystemWindows":
        mechanism = system.mechanism
        motion = Motion.read(data, mechanism, "data", len(system.actuators))
        scales = replace(Scales.measure(motion, mechanism), input_names=input_names(data))
        span = _SPAN * scales.time if window is None else each("window", window, positive=True)
        least, runs = motion.fewest_frames, motion.runs(motion.seen, longest_gap=span / 2)

        def parts(time: np.ndarray) -> int:
            return min(max(round(float(np.ptp(time) / span)), 1), len(time) // least)

        remedy = f"at most {span / 2:.3g} s apart. Record more frames, or give a longer window=."
        cut = usable(motion, motion.cut(runs, parts, least=least), mechanism, scales, remedy)
        if 2 * cut.partial.sum() < len(cut):
            cut = cut[~cut.partial]
        return cls._charted(cut, motion, system, scales)

    @classmethod
    def latest(cls, motion: Motion, system: System, scales: Scales) -> "SystemWindows":
        """The end of each trajectory of a history."""
        ends = []
        for row, frames in motion.runs(motion.seen):
            time = motion.time[row, frames]
            recent = max(int((time >= time[-1] - _SPAN * scales.time).sum()), motion.fewest_frames)
            stride = math.ceil(recent / _MOST_FRAMES)
            ends.append((row, np.sort(frames[::-1][:recent:stride])))
        windows = gather(motion, ends, system.mechanism, scales)
        for row in (~guessable(windows)).nonzero().flatten().tolist():
            raise ValueError(
                f"Trajectory {row} of history does not fix a state: it needs one frame with "
                "positions and velocities, or recent frames that show every body at least twice."
            )
        return cls._charted(windows, motion, system, scales)

    @classmethod
    def _charted(
        cls, cut: Windows, motion: Motion, system: System, scales: Scales
    ) -> "SystemWindows":
        far = scales.remoteness(cut.branches_or_nan)
        if (far[:, 1:] - far[:, :1] < _UNHEARD_OF).any():
            raise ValueError(
                "A coordinate is not recorded, and several positions fit the others. A SystemModel "
                "cannot choose between them. Record that coordinate, or use a CHNN."
            )
        along = tangents(system.mechanism, cut.guess[:, 0])
        chart = torch.stack(
            [torch.block_diag(scales.length * moves, scales.speed * moves) for moves in along]
        )
        drive = None
        if motion.input and system._actuators:
            delay, (begin, end) = system._actuators.delay, cut.time[:, [0, -1]].T
            acting = motion.input.between(cut.trajectory, begin - delay.max(), end - delay.min())
            drive = Drive(acting.since(begin), delay)
        return cls(
            cut.trajectory, cut.time, cut.recorded, cut.seen, cut.guess, chart, scales, drive
        )

    def __len__(self) -> int:
        return len(self.time)

    def __repr__(self) -> str:
        return f"<{len(self)} windows of up to {self.time.shape[1]} frames>"

    @property
    def prior_scale(self) -> float:
        """The prior sd of each move: several times a guess's error, so that data count once."""
        return max(3 * math.sqrt(self.scales.noise / self.scales.length), 0.1)

    @property
    def origin(self) -> Tensor:
        """With ``unit``, what brings a flat state to order one."""
        centre = self.scales.centre.flatten()
        return torch.cat([centre, torch.zeros_like(centre)])

    @property
    def unit(self) -> Tensor:
        sizes = self.time.new_tensor([self.scales.length, self.scales.speed])
        return sizes.repeat_interleave(self.scales.centre.numel())
