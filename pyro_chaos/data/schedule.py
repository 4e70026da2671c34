"""The inputs that act after a forecast's start, from a recording or from a file of their own."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import xarray as xr

from ..runtime.caller import warn_user
from .clock import read_clock
from .columns import Column, find, listed
from .inputs import FileInputs
from .table import Table, read_lines, read_table


@dataclass(frozen=True)
class Schedule:
    """A row's input acts until the next row, so the last row only marks the end.

    :param time: Seconds from the start, ``(row,)``. The first is 0.
    :param value: ``(row, actuator)``.
    """

    time: np.ndarray
    value: np.ndarray

    @classmethod
    def recorded(cls, data: xr.Dataset, run: int, frames: slice) -> "Schedule":
        """Of some frames of a recording, the first of which is the start."""
        time, value = (data[name].values[run, frames] for name in ("time", "input"))
        return cls(time[np.isfinite(time)] - time[0], value[np.isfinite(time)])

    @property
    def end(self) -> float:
        return float(self.time[-1])

    def at(self, times: np.ndarray) -> np.ndarray:
        """Return ``(time, actuator)``. The last input that acts is held beyond the end."""
        return self.value[np.searchsorted(self.time[1:-1], times, "right")]


def read_schedule(
    path: Path,
    count: int,
    names: list[str] | None,
    *,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
) -> tuple[Schedule, str]:
    """Return the inputs in a file, and an account of how it was read.

    :param count: The number of actuators.
    :param names: Their columns' headings. Without these, or without a header, the file must hold
        the time and then the inputs in order.
    """
    try:
        table = read_table(read_lines(path, encoding), decimal=decimal)
        clock, columns = _choose(table, count, names)
        inputs = FileInputs(table, columns)
        # Whole seconds are as likely here as any, and need no warning.
        stated = [replace(c, unit=c.unit or "s") if c == clock else c for c in table.columns]
        seen = np.isfinite(inputs.values).any(axis=1)
        time, timing = read_clock(replace(table, columns=stated), clock.index, None, seen)
        timed = np.isfinite(time)
        time, values = time[timed], inputs.at(timed)
        if len(time) < 2:
            raise ValueError("it needs two rows or more, since the last one only marks the end.")
        if time[0] != 0:
            raise ValueError(
                f"its first time is {time[0]:g} s. Count the time from the forecast's start, so "
                "that the first row is at 0."
            )
    except ValueError as error:
        raise ValueError(f"Cannot read {path}: {error}") from None
    for warning in inputs.warnings:
        warn_user(f"In {path}, {warning}", UserWarning)
    return Schedule(time, values), f"{path}: {table.layout}; time from {timing}; {inputs.account}."


def _choose(table: Table, count: int, names: list[str] | None) -> tuple[Column, list[Column]]:
    """Return the column of times, and those of the inputs."""
    columns = table.columns
    headed = any(column.label and not column.label.isdecimal() for column in columns)
    clocks = [column for column in columns if column.role == "time"] if headed else columns[:1]
    if len(clocks) != 1:
        raise ValueError(
            f"it needs one column named time, in seconds from the start; {listed(columns)}."
        )
    rest = [column for column in columns if column != clocks[0]]
    if headed and names:
        try:
            return clocks[0], find(rest, names)
        except ValueError:
            raise ValueError(
                f"it needs one column for each of the recordings' inputs, {names}, under the same "
                f"name; {listed(columns)}."
            ) from None
    if len(rest) != count:
        raise ValueError(
            f"it must hold the time and one column for each actuator, {count + 1} in all; "
            f"{listed(columns)}."
        )
    return clocks[0], rest
