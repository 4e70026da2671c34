"""Tracked points and what joins them."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .constraints import Custom, Rails, Rods, differentiating

MAX_BODIES = 64


class Mechanism:
    """Points in the plane or in space, joined by rigid rods in any graph.

    A mechanism is geometry alone. Masses and forces belong to a :class:`System`, or are learned by
    a :class:`CHNN`.

    :param num_bodies: The number of moving points. Fixed pivots are not bodies.
    :param dim: 2 or 3. The last axis points up.
    :param rods: ``(body, other body, length)`` for each rod between two bodies.
    :param pivots: ``(body, fixed point, length)`` for each rod from a fixed point to a body.
    :param sliders: ``(body, fixed point, direction)`` for each body that slides on a straight rail
        through that point.
    :param constraint: Any further constraint: a torch function from one ``(body, axis)``
        configuration to a number or a vector, which is zero where the configuration is allowed.
        It must be twice differentiable and must not branch on values.

    A four-bar linkage, a cart-pole, and a bead on a parabola::

        Mechanism(2, rods=[(0, 1, 1.2)], pivots=[(0, (0, 0), 0.5), (1, (1, 0), 1.0)])
        Mechanism(2, rods=[(0, 1, 0.5)], sliders=[(0, (0, 0), (1, 0))])
        Mechanism(1, constraint=lambda x: x[0, 1] - x[0, 0] ** 2)
    """

    # The defaults are for older pickles.
    sliders: tuple[tuple[int, tuple[float, ...], tuple[float, ...]], ...] = ()
    _rails: tuple[Tensor, ...] = ()

    def __init__(
        self,
        num_bodies: int,
        *,
        dim: int = 2,
        rods: Sequence[tuple[int, int, float]] = (),
        pivots: Sequence[tuple[int, Sequence[float], float]] = (),
        sliders: Sequence[tuple[int, Sequence[float], Sequence[float]]] = (),
        constraint: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        if not isinstance(num_bodies, int | np.integer) or not 1 <= num_bodies <= MAX_BODIES:
            raise ValueError(f"num_bodies is {num_bodies!r}; it must be from 1 to {MAX_BODIES}.")
        if dim not in (2, 3):
            raise ValueError(f"dim is {dim!r}; it must be 2 or 3.")
        self.num_bodies = int(num_bodies)
        self.dim = int(dim)
        self.pivots = tuple(
            (self._body(body), self._point(point, "A pivot is at"), _length(length))
            for body, point, length in _triples(pivots, "pivots", "(body, fixed point, length)")
        )
        self.rods = tuple(
            (self._body(a), self._body(b), _length(length))
            for a, b, length in _triples(rods, "rods", "(body, other body, length)")
        )
        self.sliders = tuple(
            (self._body(body, "slider"), self._point(point, "A rail is at"), self._unit(direction))
            for body, point, direction in _triples(
                sliders, "sliders", "(body, fixed point, direction)"
            )
        )
        self.constraint = constraint

        # One row for each rod, those on pivots first, in units of the rod's length.
        self._lengths = torch.tensor(
            [length for *_, length in self.pivots + self.rods], dtype=torch.float64
        )
        self._incidence = torch.zeros(len(self._lengths), self.num_bodies, dtype=torch.float64)
        self._anchor = torch.zeros(len(self._lengths), self.dim, dtype=torch.float64)
        for row, (body, point, length) in enumerate(self.pivots):
            self._incidence[row, body] = 1 / length
            self._anchor[row] = torch.tensor(point, dtype=torch.float64) / length
        for row, (a, b, length) in enumerate(self.rods, len(self.pivots)):
            if a == b:
                raise ValueError(f"A rod joins body {a} to itself; it needs two different bodies.")
            self._incidence[row, a], self._incidence[row, b] = -1 / length, 1 / length
        self._rails = _rails(self.sliders, self.num_bodies, self.dim)
        self._kept = kept = self._independent_rods()
        self._braces = self._incidence[kept], self._anchor[kept]
        self._num_constraints = self._num_built_in + self._count_custom()
        if self.degrees_of_freedom < 1:
            raise ValueError(
                f"{self._num_constraints} constraints on {self.num_bodies * dim} coordinates leave "
                "nothing free to move. Remove a rod, a slider or a constraint."
            )

    @classmethod
    def chain(
        cls, lengths: Sequence[float], *, dim: int = 2, pivot: Sequence[float] | None = None
    ) -> "Mechanism":
        """Rods of the given lengths, end to end from a pivot (by default the origin)."""
        if np.ndim(lengths) != 1 or len(lengths) == 0:
            raise ValueError(f"lengths is {lengths!r}; it must list one or more, such as [1.0].")
        return cls(
            len(lengths),
            dim=dim,
            rods=[(k, k + 1, length) for k, length in enumerate(lengths[1:])],
            pivots=[(0, (0.0,) * dim if pivot is None else pivot, lengths[0])],
        )

    @property
    def degrees_of_freedom(self) -> int:
        """The number of coordinates that the constraints leave free."""
        return self.num_bodies * self.dim - self._num_constraints

    @property
    def _num_built_in(self) -> int:
        return len(self._kept) + len(self.sliders) * (self.dim - 1)

    def __repr__(self) -> str:
        sliders = f"sliders={list(self.sliders)}, " if self.sliders else ""
        return (
            f"Mechanism({self.num_bodies}, dim={self.dim}, rods={list(self.rods)}, "
            f"pivots={list(self.pivots)}, {sliders}constraint={self.constraint!r})"
        )

    def _body(self, body: int, part: str = "rod") -> int:
        if not isinstance(body, int | np.integer) or not 0 <= body < self.num_bodies:
            advice = " Rods to fixed points go in pivots=." if part == "rod" else ""
            raise ValueError(
                f"A {part} names body {body!r}, but the bodies are numbered 0 to "
                f"{self.num_bodies - 1}.{advice}"
            )
        return int(body)

    def _point(self, point: Sequence[float], what: str) -> tuple[float, ...]:
        coordinates = tuple(map(float, np.ravel(point)))
        if len(coordinates) != self.dim or not all(map(math.isfinite, coordinates)):
            raise ValueError(f"{what} {point!r}; it needs {self.dim} finite coordinates.")
        return coordinates

    def _unit(self, direction: Sequence[float]) -> tuple[float, ...]:
        vector = self._point(direction, "A slider's direction is")
        if not (size := math.hypot(*vector)):
            raise ValueError("A slider's direction is zero; it must point along the rail.")
        # What is a unit vector but for rounding stays as it is, so that saving changes nothing.
        return vector if abs(size - 1) < 1e-15 else tuple(x / size for x in vector)

    def _generic_points(self) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        return torch.rand(self.num_bodies, self.dim, dtype=torch.float64, generator=generator)

    def _independent_rods(self) -> list[int]:
        """Leave out rods that the others and the rails imply, such as a frame's second diagonal."""
        points, (riders, anchor, normals) = self._generic_points(), self._rails
        across = (riders.unsqueeze(-1) * normals.unsqueeze(-2)).flatten(-2)
        points -= (((riders @ points - anchor) * normals).sum(-1) @ across).view_as(points)
        rod = self._incidence @ points - self._anchor
        rigidity = (self._incidence.unsqueeze(-1) * rod.unsqueeze(-2)).flatten(-2)
        rigidity = torch.nn.functional.normalize(rigidity, dim=-1)
        kept: list[int] = []
        for row in range(len(rigidity)):
            rows = torch.cat([across, rigidity[[*kept, row]]])
            if torch.linalg.matrix_rank(rows, rtol=1e-10) == len(rows):
                kept.append(row)
        return kept

    def _count_custom(self) -> int:
        if self.constraint is None:
            return 0
        if not callable(self.constraint):
            raise TypeError(
                f"constraint is {self.constraint!r}; it must be one function of the positions. "
                "Join several with torch.stack."
            )
        points = self._generic_points()
        with differentiating("constraint"):
            value = self.constraint(points)
            if not isinstance(value, Tensor) or not value.is_floating_point():
                raise TypeError(
                    f"constraint returned {value!r}; it must return a float tensor that is zero "
                    "where the positions are allowed. Join several with torch.stack."
                )
            batch = points.unsqueeze(-1)
            Custom(self._built_in(batch), self.constraint, value.numel(), batch).curvature(batch)
        return value.numel()

    def _resized(self, lengths: Tensor, points: Tensor | None = None) -> "Mechanism":
        """A copy for :meth:`_at` alone, with differentiable lengths and, if given, pivots."""
        incidence, anchor = (
            part * self._lengths.unsqueeze(-1) for part in (self._incidence, self._anchor)
        )
        if points is not None:
            anchor = torch.cat([points, anchor[len(points) :]])
        resized, unit = copy.copy(self), lengths.unsqueeze(-1)
        resized._braces = (incidence / unit)[self._kept], (anchor / unit)[self._kept]
        return resized

    def _all_constraints(self, position: Tensor) -> Tensor:
        values = [self._built_in(position.unsqueeze(-1)).value().squeeze(-1)]
        if self.constraint is not None:
            values.append(self.constraint(position).reshape(-1))
        return torch.cat(values)

    def _built_in(self, position: Tensor) -> Rods:
        if not self.sliders:
            return Rods(*self._braces, position)
        (incidence, anchor), (riders, points, normals) = self._braces, self._rails
        return Rails(torch.cat([incidence, riders]), torch.cat([anchor, points]), normals, position)

    def _at(self, position: Tensor) -> Rods | Custom:
        """The constraints linearised at ``(..., body, axis, batch)``."""
        rods = self._built_in(position)
        if self.constraint is None:
            return rods
        return Custom(rods, self.constraint, self._num_constraints - self._num_built_in, position)


def check_mechanism(mechanism: Any) -> None:
    if not isinstance(mechanism, Mechanism):
        raise TypeError(
            f"mechanism is a {type(mechanism).__name__}; it must be a Mechanism, such as "
            "Mechanism.chain([1.0, 0.5]), system.mechanism or posterior.model.mechanism."
        )


def _triples(entries: Any, name: str, form: str) -> list[Any]:
    entries = list(entries)
    for entry in entries:
        if not hasattr(entry, "__len__") or len(entry) != 3:
            raise ValueError(f"{name} holds {entry!r}; it must be a list of {form}.")
    return entries


def _rails(sliders: Sequence[tuple], bodies: int, dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """A row for each direction across a rail: its body's incidence, its point and that normal."""
    riders = [body for body, *_ in sliders]
    if twice := [body for body in riders if riders.count(body) > 1]:
        raise ValueError(f"Body {twice[0]} is on two sliders; it can follow only one rail.")
    points, along = (
        torch.tensor([each[k] for each in sliders], dtype=torch.float64).view(-1, dim)
        for k in (1, 2)
    )
    normals = torch.linalg.qr(along.unsqueeze(-1), mode="complete").Q.mT[:, 1:].flatten(0, 1)
    incidence = torch.eye(bodies, dtype=torch.float64)[riders]
    return incidence.repeat_interleave(dim - 1, 0), points.repeat_interleave(dim - 1, 0), normals


def _length(length: float) -> float:
    if not 0 < float(length) < math.inf:
        raise ValueError(f"A rod has length {length!r}; lengths must be positive and finite.")
    return float(length)
