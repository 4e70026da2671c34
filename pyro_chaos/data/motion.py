"""From a table's columns of positions or angles to motion in SI units."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..runtime.spelling import option
from . import geometry
from .columns import (
    ONLY_RATES,
    Column,
    find,
    how_to_choose,
    in_numbered_order,
    listed,
    named_points,
)
from .diagnostics import diagnose, is_steady_rise
from .inputs import unused_inputs
from .table import Table
from .units import PIXELS, UNITS

Columns = str | int | Sequence[str | int]
# No laboratory's pendulum is longer, and few images have fewer pixels.
_MOST_METRES = 50


@dataclass(frozen=True)
class Options:
    """Those of ``read_trajectories`` that say what the coordinates mean."""

    positions: Columns | None
    angles: Columns | None
    velocities: Columns | None
    axes: Sequence[str] | None
    pivot: str | Sequence[float] | None
    scale: float | None
    lengths: np.ndarray | None
    angle_unit: str | None
    angle_zero: str
    relative_angles: bool
    min_likelihood: float | None

    def __post_init__(self) -> None:
        if self.positions is not None and self.angles is not None:
            raise ValueError(f"Give {option('positions')} or {option('angles')}, not both.")
        if self.scale is not None and self.lengths is not None:
            raise ValueError(
                f"{option('scale')} and {option('lengths')} both set the scale. Give one of them."
            )
        for name, size in (("scale", self.scale), ("lengths", self.lengths)):
            if size is not None and not (np.size(size) and np.all(np.isfinite(size) & (size > 0))):
                raise ValueError(f"{name}= must be positive and finite, not {size}.")
        if isinstance(self.pivot, str) and self.pivot != "first":
            raise ValueError(f"pivot= must be 'first' or coordinates, not {self.pivot!r}.")
        if self.angle_unit is not None and self.angle_unit not in UNITS["angle"]:
            raise ValueError(f"angle_unit= must be 'rad' or 'deg', not {self.angle_unit!r}.")
        if self.angle_zero not in geometry.ZEROS:
            raise ValueError(
                f"angle_zero= must be one of {list(geometry.ZEROS)}, not {self.angle_zero!r}."
            )

    @property
    def for_angles(self) -> bool:
        return bool(self.angle_unit or self.relative_angles or self.angle_zero != "down")


class FileMotion:
    """The motion in one table, whose times are in the column ``clock`` if there is one.

    :param inputs: The columns that hold inputs, and so no motion.
    :ivar states: Position, then velocity if it was measured: ``(1 or 2, row, body, axis)``.
    :ivar account: How it was read, in words.
    :ivar warnings: What looks wrong.
    """

    def __init__(
        self, table: Table, clock: Column | None, inputs: list[Column], options: Options
    ) -> None:
        self._table, self._clock, self._inputs, self._options = table, clock, inputs, options
        self._rates = [] if options.velocities is None else find(table.columns, options.velocities)
        self.warnings: list[str] = []
        self._columns, read = self._choose()
        used = [clock, *self._columns, *self._rates, *inputs]
        if self._rates and len(self._rates) != len(self._columns):
            raise ValueError(
                f"{option('velocities')} has {len(self._rates)} columns, but needs one each for "
                f"{_names(self._columns)}."
            )
        if len(set(used)) < len(used):
            raise ValueError(f"a column is used twice; {listed(table.columns)}.")
        self.states, self.account = read()
        unused = [c for c in table.columns if c not in used and c.role != "likelihood"]
        for words, part in (("velocities in columns", self._rates), ("not used:", unused)):
            self.account += f"; {words} {_names(part)}" if part else ""
        self.account += "" if inputs else unused_inputs(unused)

    def _choose(self) -> tuple[list[Column], Callable[[], tuple[np.ndarray, str]]]:
        """Return the columns of coordinates, and the method that reads them."""
        options, columns = self._options, self._table.columns
        if options.angles is not None:
            return find(columns, options.angles), self._from_angles
        if options.positions is not None:
            return find(columns, options.positions), self._from_positions
        free = [c for c in columns if c not in (self._clock, *self._rates, *self._inputs)]
        angles = in_numbered_order([[column] for column in free if column.role == "angle"])
        if not (angles and options.for_angles) and (points := named_points(free)):
            read = partial(self._from_positions, len(points[0]))
            return [column for point in points for column in point], read
        if angles:
            return [column for (column,) in angles], self._from_angles
        if free and not any(column.label and not column.label.isdecimal() for column in free):
            return free, self._from_positions
        if rates := [column for column in free if column.role == "rate"]:
            raise ValueError(
                f"columns {_names(rates)} hold rates, and none is named as a position or an angle. "
                f"{ONLY_RATES} {how_to_choose()}"
            )
        raise ValueError(
            f"no columns are named as positions or angles; {listed(columns)}. {how_to_choose()}"
        )

    def _from_positions(self, rank: int | None = None) -> tuple[np.ndarray, str]:
        options, columns = self._options, self._columns
        if options.for_angles:
            raise ValueError(
                f"options for angles were given, but no angles. Choose with {option('angles')}."
            )
        rank = rank or len(options.axes or {c.role for c in columns if c.role == "z"} | {"x", "y"})
        axes = options.axes or (("right", "up") if rank == 2 else ("right", "forward", "up"))
        matrix = geometry.axes_matrix(axes)
        if len(columns) % rank or len(axes) != rank:
            raise ValueError(
                f"columns {_names(columns)} do not make whole points with the axes {tuple(axes)}. "
                f"{how_to_choose()} Choose the time with {option('time')}."
            )
        if options.axes is None and any(column.unit in PIXELS for column in columns):
            raise ValueError(
                "it is in pixels, where y usually points down. Give "
                f"{option('axes', ('right', 'down'))}, or {option('axes', axes)} if it does not."
            )
        states = np.stack([self._table.numbers(c) for c in (columns, self._rates) if c])
        states = states.reshape(*states.shape[:2], -1, rank)
        self._drop_unlikely(columns[::rank], states)

        sizes, unit = self._length_units()
        sizes = sizes.reshape(len(states), 1, -1, rank)
        states = self._from_pivot(states * sizes, sizes[0, 0, 0])
        if self._clock is None and is_steady_rise(states[0, :, 0, 0]):
            self.warnings.append(
                f"column {columns[0]} rises like a clock. If it is one, say so with "
                f"{option('time')}."
            )
        reach = np.nanmax(np.abs(states[0]), initial=0)
        if options.lengths is not None:
            factor = geometry.scale_from_rods(states[0], options.lengths)
            states, unit = states * factor, f"{factor * sizes.flat[0]:.6g} m a unit, from the rods"
        elif options.scale is None and columns[0].unit is None and reach > _MOST_METRES:
            self.warnings.append(
                f"positions reach {reach:.4g} m. If the file is not in metres, give "
                f"{option('scale')} or {option('lengths')}; {option('scale', 1)} says that it is."
            )
        states = geometry.reorient(states, matrix)
        num_rods = 0 if options.lengths is None else len(options.lengths)
        pivoted = options.pivot is not None or num_rods > 0
        self.warnings += diagnose(states[0], pivoted=pivoted, num_rods=num_rods)
        origin = "the file's origin" if options.pivot is None else f"the pivot {options.pivot!r}"
        how = f"({', '.join(axes)}; {unit}) from {origin}"
        return states, f"positions in columns {_names(columns)} {how}"

    def _length_units(self) -> tuple[np.ndarray, str]:
        """Return the metres per unit of each column, which ``lengths`` may yet overrule."""
        scale, units = self._options.scale, {column.unit for column in self._columns}
        count = len(self._columns) + len(self._rates)
        if scale is not None:
            if any(UNITS["length"].get(str(unit), scale) != scale for unit in units):
                raise ValueError(
                    f"its header states the unit {units}. Leave {option('scale')} out."
                )
            return np.full(count, scale), f"{scale:g} m a unit"
        if units & set(PIXELS):
            if self._options.lengths is None:
                raise ValueError(
                    f"it is in pixels. Give {option('scale')} in metres a pixel, or "
                    f"{option('lengths')}."
                )
            return np.ones(count), ""
        stated = "/".join(sorted(filter(None, units)))
        return self._sizes("length", 1.0), stated or "m, no unit stated"

    def _from_pivot(self, states: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        pivot = self._options.pivot
        if pivot is None:
            return states
        if not isinstance(pivot, str):
            if np.shape(pivot) != sizes.shape or not np.isfinite(pivot).all():
                raise ValueError(
                    f"{option('pivot')} must be {len(sizes)} coordinates, not {pivot!r}."
                )
            states[0] -= sizes * pivot
            return states
        if states.shape[2] == 1:
            raise ValueError(
                f"its only point was taken for the pivot. Leave {option('pivot', pivot)} out."
            )
        moved = states[:, :, 1:] - states[:, :, :1]
        rows = np.isfinite(moved[0, :, 0]).all(axis=-1)
        if rows.any():
            drift = np.linalg.norm(states[0, rows, 0].std(axis=0))
            if drift > 0.05 * np.median(np.linalg.norm(moved[0, rows, 0], axis=-1)):
                self.warnings.append(
                    f"the first point moves, so it is no fixed pivot. Check {option('pivot')}."
                )
        return moved

    def _drop_unlikely(self, points: list[Column], states: np.ndarray) -> None:
        least, name = self._options.min_likelihood, option("min_likelihood")
        scores = {c.point: c for c in self._table.columns if c.role == "likelihood"}
        if bool(scores) != (least is not None):
            raise ValueError(
                f"it has likelihoods. Give {name}, below which a point counts as missing (0 keeps "
                "all)."
                if scores
                else f"{name} was given, but no column is named likelihood."
            )
        for index, column in enumerate(points):
            if column.point in scores:
                states[:, self._table.numbers([scores[column.point]])[:, 0] < least, index] = np.nan

    def _from_angles(self) -> tuple[np.ndarray, str]:
        options, columns, names = self._options, self._columns, _names(self._columns)
        for name in ("axes", "pivot", "scale", "min_likelihood"):
            if getattr(options, name) is not None:
                raise ValueError(f"{option(name)} is for positions, but {names} hold angles.")
        if options.lengths is None or len(options.lengths) != len(columns):
            raise ValueError(
                f"columns {names} hold angles. Give {option('lengths')}, one rod length in metres "
                "for each."
            )
        values = self._table.numbers(columns + self._rates)
        stated = UNITS["angle"].get(str(options.angle_unit))
        sizes = self._sizes("angle", stated or 1.0)
        if stated and (sizes[: len(columns)] != stated).any():
            raise ValueError(f"the header of {names} contradicts {option('angle_unit')}.")
        unit = options.angle_unit or columns[0].unit
        remedy = f"Give {option('angle_unit', 'deg')} or {option('angle_unit', 'rad')}."
        reach = np.abs(np.nan_to_num(values[:, : len(columns)])).max()
        if unit is None and reach > 2 * np.pi + 1e-3:
            raise ValueError(
                f"its angles reach {reach:.4g} and state no unit, so they may be degrees or "
                f"unwrapped radians. {remedy}"
            )
        if unit is None and self._table.titled and columns[0].heading.startswith("θ"):
            self.warnings.append(
                f"column {columns[0]} states no unit, and is read as radians. Tracker writes "
                f"degrees unless it is told not to. {remedy}"
            )
        values = (values * sizes).reshape(len(values), -1, len(columns))
        if options.relative_angles:
            values = values.cumsum(axis=-1)
        angle = values[:, 0] + geometry.ZEROS[options.angle_zero]
        states = [geometry.chain_position(angle, options.lengths)]
        if self._rates:
            states.append(geometry.chain_velocity(angle, values[:, 1], options.lengths))
        self.warnings += diagnose(states[0], pivoted=True, num_rods=0)
        return np.stack(states), (
            f"{'relative' if options.relative_angles else 'absolute'} angles in columns {names} "
            f"({unit or 'rad, no unit stated'}; zero is {options.angle_zero})"
        )

    def _sizes(self, kind: str, default: float) -> np.ndarray:
        """Return each column's unit in SI. A rate that states none takes that of its position."""
        if len({column.unit is None for column in self._columns}) > 1:
            raise ValueError(
                f"only some of {_names(self._columns)} state a unit. State it for all."
            )
        sizes = [column.size(kind) or default for column in self._columns]
        pairs = zip(self._rates, sizes, strict=False)
        return np.array(sizes + [rate.size(kind, per_second=True) or size for rate, size in pairs])


def _names(columns: list[Column]) -> str:
    return ", ".join(map(str, columns))
