"""Recorded motion from the files that trackers, encoders and spreadsheets write."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import xarray as xr

from ..runtime.caller import warn_user
from ..runtime.spelling import option
from .clock import read_clock, time_column
from .columns import find
from .inputs import FileInputs
from .motion import Columns, FileMotion, Options
from .recordings import trajectories
from .table import read_lines, read_table

File = str | os.PathLike[str]


def read_trajectories(
    files: File | Iterable[File],
    *,
    time: str | int | None = None,
    rate: float | None = None,
    positions: Columns | None = None,
    angles: Columns | None = None,
    velocities: Columns | None = None,
    input: Columns | None = None,
    axes: Sequence[str] | None = None,
    pivot: str | Sequence[float] | None = None,
    scale: float | None = None,
    lengths: float | Sequence[float] | None = None,
    angle_unit: str | None = None,
    angle_zero: str = "down",
    relative_angles: bool = False,
    min_likelihood: float | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
) -> xr.Dataset:
    """Read recorded motion from CSV, TSV, text or xlsx files, one trajectory from each.

    A header such as ``t, x1, y1, x2, y2`` needs no options. Units in a header are honoured, and
    SI is meant where there are none. A column is chosen by its name or by its number, from 0.

    :param time: The column of times, or with ``rate`` of frame numbers.
    :param rate: Frames a second. With no time column, each row is a frame.
    :param positions: The columns of coordinates, point by point. By default those named x, y
        and z, or in a file with no header all but the time.
    :param angles: In place of positions, the columns of a planar chain's angles, from the pivot
        out and counter-clockwise. By default those named theta, phi or angle.
    :param velocities: The columns of measured rates, one for each of the positions or angles.
    :param input: The columns of the torques, forces or accelerations that drove the motion, one
        for each actuator. A row's input acts until the next row, and only the last may lack one.
    :param axes: Where each coordinate of a point increases, out of right, left, up, down, forward
        and back. The default is ``("right", "up")``, or ``("right", "forward", "up")``; an image
        has ``("right", "down")``.
    :param pivot: What to make the origin: coordinates in the file's units, or ``"first"`` if
        the first point is the pivot, which is then subtracted frame by frame and dropped.
    :param scale: Metres per unit of the file.
    :param lengths: A chain's rods in metres, from the pivot out. Angles need them all. For
        positions the first is enough, and they set each file's scale.
    :param angle_unit: ``"rad"`` or ``"deg"``.
    :param angle_zero: Where a rod points at angle zero: down, up, right or left.
    :param relative_angles: Whether each angle after the first is measured from the rod before.
    :param min_likelihood: Points with a lower DeepLabCut likelihood count as missing.
    :param decimal: The decimal mark, where the numbers leave it open.
    :param encoding: Of a text file. The default is UTF-8, with or without a byte order mark.
    :return: What :func:`trajectories` does, with each file's name in the coordinate ``source``,
        the inputs' headings in ``actuator``, and an account of how each file was read in
        ``attrs["reading"]``.
    """
    paths = [Path(f) for f in ([files] if isinstance(files, str | os.PathLike) else files)]
    if not paths:
        raise ValueError("No files were given. If a pattern made the list, it matched nothing.")
    options = Options(
        positions=positions,
        angles=angles,
        velocities=velocities,
        axes=axes,
        pivot=pivot,
        scale=scale,
        lengths=None if lengths is None else np.atleast_1d(np.asarray(lengths, dtype=float)),
        angle_unit=angle_unit,
        angle_zero=angle_zero,
        relative_angles=relative_angles,
        min_likelihood=min_likelihood,
    )
    runs: list[np.ndarray] = []
    clocks, inputs, names, accounts = [], [], [], []
    for path in paths:
        try:
            table = read_table(read_lines(path, encoding), decimal=decimal)
            column = time_column(table, time)
            driving = [] if input is None else find(table.columns, input)
            run = FileMotion(table, column, driving, options)
            parts: list[FileMotion | FileInputs] = [run]
            seen = np.isfinite(run.states[0]).any(axis=(1, 2))
            if not seen.any():
                raise ValueError("it has no usable rows: every position is missing.")
            if driving:
                parts.insert(0, drive := FileInputs(table, driving))
                seen |= np.isfinite(drive.values).any(axis=1)
            clock, timing = read_clock(table, time, rate, seen)
            timed = np.isfinite(clock)
            if driving:
                inputs.append(drive.at(timed))
                names.append(drive.names)
            if runs and run.states.shape[2:] != runs[0].shape[2:]:
                raise ValueError(
                    f"it has (points, axes) = {run.states.shape[2:]}, and {paths[0]} has "
                    f"{runs[0].shape[2:]}. All files must record the same points."
                )
        except ValueError as error:
            raise ValueError(f"Cannot read {path}: {error}") from None
        runs.append(run.states[:, timed])
        clocks.append(clock[timed])
        read = "; ".join(part.account for part in parts)
        accounts.append(f"{path}: {table.layout}; time from {timing}; {read}.")
        for warning in (warning for part in parts for warning in part.warnings):
            warn_user(f"In {path}, {warning}", UserWarning)

    velocity = None if velocities is None else [run[1] for run in runs]
    data = trajectories([run[0] for run in runs], clocks, velocity, input=inputs or None)
    if names and names[0]:
        _check_alike(paths, names)
        data = data.assign_coords(actuator=names[0])
    sources = [path.name for path in paths]
    return data.assign_coords(source=("trajectory", sources)).assign_attrs(
        reading="\n".join(accounts)
    )


def _check_alike(paths: list[Path], names: list[list[str] | None]) -> None:
    """Columns that were chosen by number may hold something else in another file."""
    for path, other in zip(paths, names, strict=True):
        if other and str(other).casefold() != str(names[0]).casefold():
            warn_user(
                f"The inputs are {names[0]} in {paths[0]}, but {other} in {path}. If they differ, "
                f"choose them by name with {option('input')}.",
                UserWarning,
            )
