"""From a table's columns of torques, forces or accelerations to inputs in SI units."""

import re

import numpy as np

from ..runtime.spelling import option
from .columns import Column
from .table import Table
from .units import UNITS

_DRIVES = re.compile(r"(?<![a-z])(torque|tau|force)s?(?![a-z])|τ")


class FileInputs:
    """The inputs in some columns of one table.

    :ivar values: ``(row, actuator)``, NaN where a cell is empty.
    :ivar names: The headings without their units, or None unless they tell the columns apart.
    :ivar account: How they were read, in words.
    :ivar warnings: What looks wrong.
    """

    def __init__(self, table: Table, columns: list[Column]) -> None:
        self._lines, self._columns = table.cells.index, columns
        sizes = [_size(column) for column in columns]
        self.values = table.numbers(columns) * [size or 1.0 for size in sizes]
        names = [_name(c) if size else c.label for c, size in zip(columns, sizes, strict=True)]
        self.names = names if all(names) and len(set(names)) == len(names) else None
        self.account = "inputs in columns " + ", ".join(
            f"{column}" if size in (None, 1) else f"{column} (x {size:g} to SI)"
            for column, size in zip(columns, sizes, strict=True)
        )
        self.warnings = [
            f"the input in column {column} is read as it stands, since {column.unit!r} is not "
            "plainly a unit of torque, force or acceleration. Masses come out in kg only if it is "
            "in N·m or N."
            for column, size in zip(columns, sizes, strict=True)
            if size is None
        ]

    def at(self, frames: np.ndarray) -> np.ndarray:
        """Return the rows where ``frames`` is true. Each but the last must have every input."""
        values, lines = self.values[frames], self._lines[frames]
        for row, index in np.argwhere(np.isnan(values[:-1]))[:1]:
            raise ValueError(
                f"line {lines[row]} has no input in column {self._columns[index]}. An input acts "
                "until the next row, so only the last may lack one. Fill it in: with 0 if the "
                "drive was off, or with the value above if that was held."
            )
        return values


def unused_inputs(unused: list[Column]) -> str:
    """Return a hint about those columns that are named like a drive's, if there are any."""
    if any(_DRIVES.search(c.label.casefold()) or c.unit in UNITS["torque"] for c in unused):
        return f"; if a torque or force drove the motion, choose its columns with {option('input')}"
    return ""


def _size(column: Column) -> float | None:
    """Return the size in SI of the unit in the header, or None if it is not known."""
    if column.unit is None:
        return 1.0
    # Beside any other name, g may be grams or stand for gravity, as in tau_g.
    if column.unit == "g" and not re.search(r"acc|\ba[_ ]?[xyz]?\b", column.name):
        return None
    kinds = (UNITS[kind] for kind in ("torque", "force", "acceleration", "electrical"))
    return next((units[column.unit] for units in kinds if column.unit in units), None)


def _name(column: Column) -> str:
    """``Column.name``, in the header's own letter case where that is plain."""
    start = column.label[: len(column.name)]
    return start if start.casefold() == column.name else column.name
