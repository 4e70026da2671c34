"""Recordings split into a part to fit, and forecasts to make of the rest."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xarray as xr

from ..data.recordings import trajectories
from ..data.schedule import Schedule
from ..models.motion import Stretch, evenly
from ..runtime.spelling import option

# In time scales of the motion, each about a radian of swing.
_HISTORY, _HORIZON = 4.0, 20.0
_ONE_IN = 5
_STARTS, _STARTS_A_STRETCH = 30, 6
_LEAST_FRAMES = 4
_MOST_HORIZONS = 300


@dataclass(frozen=True)
class Holdout:
    """
    :param history: One trajectory for each start of a forecast.
    :param truth: The positions that followed, ``(trajectory, horizon, body, axis)``. They are NaN
        at the horizons where a start's own clock has no frame.
    :param runs: The recording that each start is in.
    :param stretches: How many separate pieces the starts come from.
    :param inputs: What acted after each start, if the recordings are driven.
    """

    training: xr.Dataset
    history: xr.Dataset
    horizon: np.ndarray
    truth: np.ndarray
    runs: list[int]
    stretches: int
    inputs: Sequence[Schedule] = ()


def hold_out(data: xr.Dataset, time_scale: float, reach: float | None = None) -> Holdout:
    """Hold back one stretch in five, spread evenly, since a recording's end is not typical of it.

    No frame of a history or of a truth is left in the training data.

    :param reach: How far to forecast, in seconds. By default it suits the motion and the data.
    """
    time = data["time"].values
    durations = np.nanmax(time, axis=1) - time[:, 0]
    interval = float(np.nanmedian(np.diff(time)))
    past = max(_HISTORY * time_scale, 2 * _LEAST_FRAMES * interval)
    # Half the data are in runs at least this long.
    usual = np.quantile(durations, 0.5, weights=durations, method="inverted_cdf")
    room = min(usual, durations.sum() / _ONE_IN)
    past = min(past, room / 3)
    if reach is None:
        reach = _rounded_down(min(_HORIZON * time_scale, (room - past) / 1.25))
    elif reach < interval * (1 - 1e-9):
        raise ValueError(
            f"{option('horizon', reach)} ends before the next frame, {interval:.3g} s on."
        )
    elif reach > room - past:
        raise ValueError(
            f"{option('horizon', reach)} is too long for {durations.sum():.3g} s of recordings: a "
            f"held-back stretch has room for {_rounded_down(room - past):g} s after its history."
        )
    held = _stretches(time, durations, min(past + 1.25 * reach, room))
    held = held[min(_ONE_IN // 2, len(held) - 1) :: _ONE_IN]
    held = [held[index] for index in evenly(len(held), _STARTS)]

    each = min(_STARTS // len(held), _STARTS_A_STRETCH)
    complete = np.isfinite(data["position"].values).all(axis=(2, 3))
    usable = [(run, frames[complete[run, frames]]) for run, frames in held]
    found = [_starts(time[run], frames, past, reach, each) for run, frames in usable]
    held = [stretch for stretch, starts in zip(held, found, strict=True) if starts]
    cases = [
        (run, *start) for (run, _), starts in zip(usable, found, strict=True) for start in starts
    ]
    if not cases:
        raise ValueError(
            f"The recordings are too short or too sparse to score a forecast: no held-back stretch "
            f"shows every point in {_LEAST_FRAMES} frames over {past:.3g} s, and again in the "
            f"{reach:.3g} s after. Record for longer, or at a higher rate."
        )
    inputs = []
    if "input" in data:
        # A frame that lacks a point still has its input.
        cases = [(run, np.arange(a[0], a[-1] + 1), b) for run, a, b in cases]
        inputs = [Schedule.recorded(data, run, slice(a[-1], b[-1] + 1)) for run, a, b in cases]
    history = _gather(data, [(run, before) for run, before, _ in cases])
    horizon, truth = _futures(data, cases, reach, interval)
    training = _gather(data, _rest(data, held))
    return Holdout(training, history, horizon, truth, [run for run, *_ in cases], len(held), inputs)


def _stretches(time: np.ndarray, durations: np.ndarray, span: float) -> list[Stretch]:
    """Cut each run into equal parts that are at least ``span`` long."""
    stretches = []
    for run, (clock, duration) in enumerate(zip(time, durations, strict=True)):
        if parts := int(duration / span + 1e-9):
            frames = np.flatnonzero(np.isfinite(clock))
            cuts = np.searchsorted(clock[frames], clock[0] + duration * np.arange(1, parts) / parts)
            stretches += [(run, part) for part in np.split(frames, cuts)]
    return stretches


def _starts(
    clock: np.ndarray, frames: np.ndarray, past: float, reach: float, count: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the frames before and after each of up to ``count`` starts in one stretch."""
    if len(frames) <= _LEAST_FRAMES:
        return []
    time = clock[frames]
    first = max(int(np.searchsorted(time, time[0] + past)), _LEAST_FRAMES - 1)
    last = max(int(np.searchsorted(time, time[-1] - reach, "right")) - 1, first)
    starts = []
    for end in np.unique(np.linspace(first, last, count).round().astype(int)):
        since = time - time[min(end, len(time) - 1)]
        before = frames[(since >= -past * (1 + 1e-9)) & (since <= 0)]
        after = frames[(since > 0) & (since <= reach * (1 + 1e-9))]
        if len(before) >= _LEAST_FRAMES and len(after):
            starts.append((before, after))
    return starts


def _futures(
    data: xr.Dataset, cases: list[tuple[int, np.ndarray, np.ndarray]], reach: float, interval: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return horizons that fall on recorded frames, and the positions there.

    Starts on one even clock share their horizons. On an uneven clock each brings its own, so
    fewer frames are taken from each. Nothing is interpolated.
    """
    time, position = data["time"].values, data["position"].values
    waits = [time[run, after] - time[run, before[-1]] for run, before, after in cases]
    for count in (120, 60, 30, 15, _MOST_HORIZONS // _STARTS):
        step = interval * math.ceil(reach / interval / count)
        wanted = np.arange(interval * max(round(reach / interval), 1), 0.5 * interval, -step)
        picks = [np.unique(np.searchsorted((w[1:] + w[:-1]) / 2, wanted)) for w in waits]
        ahead = np.concatenate([wait[pick] for wait, pick in zip(waits, picks, strict=True)])
        keys = (1e4 * ahead / interval).round()
        _, first, column = np.unique(keys, return_index=True, return_inverse=True)
        if len(first) <= _MOST_HORIZONS:
            break
    truth = np.full((len(cases), len(first), *position.shape[2:]), np.nan)
    rows = np.repeat(np.arange(len(cases)), [len(pick) for pick in picks])
    truth[rows, column] = np.concatenate(
        [position[run, after[pick]] for (run, _, after), pick in zip(cases, picks, strict=True)]
    )
    return ahead[first], truth


def _rest(data: xr.Dataset, held: list[Stretch]) -> list[Stretch]:
    """Return the unbroken pieces that are not held back, and show something."""
    free = np.isfinite(data["time"].values)
    for run, frames in held:
        free[run, frames] = False
    seen = np.isfinite(data["position"].values).any(axis=(2, 3))
    return [
        (run, piece)
        for run, frames in enumerate(map(np.flatnonzero, free))
        for piece in np.split(frames, np.flatnonzero(np.diff(frames) > 1) + 1)
        if seen[run, piece].any()
    ]


def _gather(data: xr.Dataset, stretches: list[Stretch]) -> xr.Dataset:
    def pieces(name: str) -> list[np.ndarray]:
        return [data[name].values[stretch] for stretch in stretches]

    velocity, input = (pieces(name) if name in data else None for name in ("velocity", "input"))
    return trajectories(pieces("position"), pieces("time"), velocity, input=input)


def _rounded_down(seconds: float) -> float:
    unit = 10.0 ** (math.floor(math.log10(seconds)) - 1)
    return math.floor(seconds / unit + 1e-9) * unit
