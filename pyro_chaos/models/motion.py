"""Recorded motion as tensors, checked against a mechanism."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from ..data.recordings import as_recordings
from ..mechanics.inputs import Inputs
from ..mechanics.manifold import check_fit, check_shape
from ..mechanics.mechanism import Mechanism
from .unrecorded import inferred, lowest, seldom

#: A trajectory's index, and some of its frames.
Stretch = tuple[int, np.ndarray]


@dataclass(frozen=True)
class Motion:
    """``time`` is ``(trajectory, frame)``; ``state`` is ``(trajectory, frame, kind, body, axis)``.

    The kinds are position and, if it was measured, velocity. NaN marks what is missing.
    """

    time: Tensor
    state: Tensor
    input: Inputs | None = None

    @classmethod
    def read(cls, data: xr.Dataset, mechanism: Mechanism, name: str, inputs: int = 0) -> "Motion":
        """:param inputs: The number of the model's actuators."""
        data = as_recordings(data, name=name)
        check_shape(mechanism, data["position"].shape, name)
        kinds = [
            torch.tensor(data[kind].values) for kind in ("position", "velocity") if kind in data
        ]
        kinds = [kind for kind in kinds if kind.isfinite().any()]
        time = torch.tensor(data["time"].values)
        # A single frame has no interval for an input to act in.
        if "input" in data or time.shape[1] > 1:
            check_inputs(data.sizes["actuator"] if "input" in data else 0, inputs, name)
        input = _held(time, torch.tensor(data["input"].values)) if "input" in data else None
        return cls(time, torch.stack(kinds, 2), input)

    @property
    def position(self) -> Tensor:
        return self.state[:, :, 0]

    @property
    def has_velocity(self) -> bool:
        return self.state.shape[2] == 2

    @property
    def seen(self) -> Tensor:
        """Whether each frame has any position."""
        return self.position.isfinite().flatten(-2).any(-1)

    @property
    def fewest_frames(self) -> int:
        """The fewest that show an acceleration."""
        return 2 if self.has_velocity else 3

    @property
    def interval(self) -> float:
        """The usual time between frames."""
        return float(self.time.diff().nanmedian())

    def complete_positions(self, limit: int = 2000) -> Tensor:
        """An even sample ``(frame, body, axis)`` of the frames that show every body."""
        frames = self.position.flatten(0, 1)
        frames = frames[frames.isfinite().flatten(1).all(1)]
        return frames[evenly(len(frames), limit)]

    def check_fit(self, mechanism: Mechanism, name: str, noise: float) -> None:
        """Refuse frames that the mechanism cannot explain."""
        check_fit(mechanism, self.completed_positions(mechanism, noise), name, noise)

    @property
    def unrecorded(self) -> Tensor:
        """Whether each ``(trajectory, body, axis)`` is left to be inferred."""
        return inferred(seldom(self.position.isfinite()))

    def completed_positions(self, mechanism: Mechanism, noise: float, limit: int = 2000) -> Tensor:
        """As :meth:`complete_positions`, with some frames that lack only what is unrecorded."""
        absent = self.unrecorded[:, None]
        partial = (self.position.isfinite() | absent).all((2, 3)) & absent.any((2, 3))
        frames, whole = self.position[partial], self.complete_positions(limit)
        if not len(frames):
            return whole
        # Each is a search, and a tenth of them show the motion's size well enough.
        return torch.cat(
            [whole, lowest(mechanism, frames[evenly(len(frames), limit // 10)], noise)]
        )

    def paced(self) -> "Motion":
        """Without the frames that only bring inputs, where those are recorded faster than the
        positions. Every input still acts, and a gap in the positions keeps their usual pace."""
        if not self.input:
            return self
        kept = self.time.isfinite()
        for own, seen in zip(kept.numpy(), self.seen.numpy(), strict=True):
            if (
                len(shown := np.flatnonzero(seen)) > 1
                and (step := int(np.median(np.diff(shown)))) > 1
            ):
                frames = np.arange(shown[0], shown[-1])
                after = np.searchsorted(shown, frames, "right")
                paced = ((frames - shown[after - 1]) % step == 0) & (
                    shown[after] - frames > step / 2
                )
                own[frames] = seen[frames] | paced
        order = (~kept).byte().argsort(dim=1, stable=True)[:, : int(kept.sum(1).max())]
        index = torch.arange(len(kept))[:, None], order
        return replace(self, time=self.time.where(kept, math.nan)[index], state=self.state[index])

    def runs(self, present: Tensor, longest_gap: float = math.inf) -> list[Stretch]:
        """The ``present`` frames of each trajectory, parted where the clock skips for longer."""
        runs = []
        for row, (clock, kept) in enumerate(zip(self.time.numpy(), present.numpy(), strict=True)):
            gaps = np.flatnonzero(np.diff(clock[kept]) > longest_gap)
            runs += [(row, frames) for frames in np.split(np.flatnonzero(kept), gaps + 1)]
        return runs

    def cut(
        self,
        runs: list[Stretch],
        parts: Callable[[np.ndarray], int | range],
        *,
        least: int,
        stride: int = 1,
    ) -> list[Stretch]:
        """Cut runs into windows, which begin and end on a frame that shows something.

        :param parts: From a run's times to its number of equal parts, or to where they begin.
        :param least: Windows that show fewer frames are left out.
        :param stride: Each part's frames are dealt out in turn to this many windows.
        """
        time, seen, windows = self.time.numpy(), self.seen.numpy(), []
        for row, run in (each for each in runs if len(each[1]) >= least):
            for part in np.array_split(run, parts(time[row, run])):
                for frames in (part[first::stride] for first in range(stride)):
                    if len(shown := np.flatnonzero(seen[row, frames])) >= least:
                        windows.append((row, frames[shown[0] : shown[-1] + 1]))
        return windows


def check_inputs(given: int, needed: int, name: str) -> None:
    """Refuse any number of inputs but one for each actuator."""
    if given and not needed:
        raise ValueError(
            f"{name} has inputs, but the model has no actuator for them to act through. Give it "
            "some, as in pc.CHNN(mechanism, actuators=[pc.Torque(joint=0)]), or leave the inputs "
            "out, as .drop_vars('input') does."
        )
    if given != needed:
        raise ValueError(
            f"{name} has {given or 'no'} input{'s' * (given != 1)}, but the model has {needed} "
            f"actuator{'s' * (needed != 1)}. Give input= with one column for each, in their order, "
            "and zeros where one was off."
        )


def input_names(given: object) -> tuple[str, ...]:
    labels = getattr(given, "coords", {}).get("actuator")
    return () if labels is None else tuple(map(str, np.atleast_1d(labels.values)))


def check_order(fitted: tuple[str, ...], **given: object) -> None:
    """Refuse labelled inputs that are the fitted ones in another order."""
    for name, each in given.items():
        if (found := input_names(each)) != fitted and sorted(found) == sorted(fitted):
            raise ValueError(
                f"The inputs of {name} are {list(found)}, but the model's actuators take them in "
                f"the order {list(fitted)}. Reorder them, with .sel(actuator={list(fitted)})."
            )


def _held(time: Tensor, value: Tensor) -> Inputs:
    """What is missing, at a run's last frame and in its padding, repeats what came before."""
    known = value.isfinite() & time.isfinite()[..., None]
    latest = (known * torch.arange(time.shape[1])[:, None]).cummax(1).values
    clock = time.nan_to_num(-math.inf).cummax(1).values
    return Inputs(clock, value.gather(1, latest).nan_to_num(0.0))


def evenly(size: int, limit: int) -> Tensor:
    """At most ``limit`` indices, spread evenly over ``range(size)``."""
    count = min(size, limit)
    return torch.arange(count) * size // max(count, 1)
