"""Uncertain rods, markers and camera: what stands between a state and its recorded frame.

A state stays on the mechanism as it was declared. If the rods form no loop, the true points are an
affine function of it, and so are the markers and their image. A site exists only if it has a prior.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...mechanics.batch import mix
from ...mechanics.dynamics import Dynamics
from ...mechanics.manifold import project
from ...mechanics.mechanism import Mechanism

#: The run of a recording that was not fitted.
NEW = -1


def sites(mechanism: Mechanism) -> dict[str, Tensor]:
    """Their values if all is as declared. The lengths and the camera's may be by run."""
    lengths, points = mechanism._lengths, 0 * mechanism._generic_points()
    return {
        "lengths": lengths,
        "marker.angle": 0 * lengths,
        "marker.scale": 1 + points[:, 0],
        "marker.offset": points,
        "camera.scale": 1 + points[0, 0],
        "camera.roll": points[0, 0],
        "camera.offset": points[0],
    }


class View(NamedTuple):
    """The image ``linear @ x + shift`` of points ``x``, which are ``(body × axis,)``.

    :param fitted: 0 if the run's pose is a guess, so that misfit to the rods is no sign of noise.
    """

    linear: Tensor
    shift: Tensor
    fitted: Tensor


class Camera:
    """:param shapes: Those of the sites that have priors."""

    def __init__(
        self, mechanism: Mechanism, on_constraints: bool, shapes: dict[str, torch.Size]
    ) -> None:
        self._mechanism, self.on_constraints, self.shapes = mechanism, on_constraints, shapes
        self._plain, lengths = sites(mechanism), mechanism._lengths[:, None]
        self._rods, self._anchor = mechanism._incidence * lengths, mechanism._anchor * lengths
        # A slider's body stays where it is when a rod changes, as a pivot does.
        riders = torch.eye(mechanism.num_bodies).double()[[body for body, *_ in mechanism.sliders]]
        links = torch.cat([self._rods, riders])
        self._joined = torch.linalg.pinv(links)[:, : len(lengths)]
        rank = int(torch.linalg.matrix_rank(links))
        self._is_tree = mechanism.constraint is None and len(riders) < rank == len(links)
        if not self._is_tree and (names := sorted({"lengths", "marker.angle"} & set(shapes))):
            raise ValueError(
                f"priors names {names}, which needs rods that form no loop, and no constraint "
                "function. Leave it out. If all lengths may be off alike, use 'camera.scale'."
            )
        #: The sites that have a value for each run.
        self.by_run = [k for k, shape in shapes.items() if shape != self._plain[k].shape]
        if len({shapes[name][0] for name in self.by_run}) > 1:
            raise ValueError(
                f"The priors of {self.by_run} differ in their first dimension. Each needs one "
                "entry for each trajectory."
            )
        self.runs = shapes[self.by_run[0]][0] if self.by_run else 0

    def resized(self, dynamics: Dynamics, values: dict[str, Tensor]) -> Dynamics:
        """The motion of the declared points, given the true ones' mass and forces."""
        if "lengths" not in values:
            return dynamics
        lengths = values["lengths"]
        linear, shift = self._stretch(lengths.mean(1) if lengths.dim() == 3 else lengths)

        def force(position: Tensor, velocity: Tensor) -> Tensor:
            true = mix(linear, position) + shift[..., None], mix(linear, velocity)
            return mix(linear.mT, dynamics.force(*true))

        # The joints turn as the declared ones do, so the drivetrain stays as it is.
        mass = linear.mT @ dynamics.mass @ linear
        return Dynamics(self._mechanism, mass, force, dynamics.drivetrain)

    def true(self, values: dict[str, Tensor], state: Tensor, run: Tensor) -> Tensor:
        """The true states for the declared ``(member, run, time, 2, body, axis)``."""
        if (lengths := values.get("lengths")) is None:
            return state
        linear, shift = self._stretch(lengths[:, run] if lengths.dim() == 3 else lengths[:, None])
        shift = torch.stack([shift, 0 * shift], 2)[:, :, None]
        return linear[:, :, None, None] @ state + shift

    def view(self, values: dict[str, Tensor], run: Tensor) -> View:
        """With the leading dimensions ``(member, *run.shape)``."""
        like, (bodies, axes) = values["noise"], self._plain["marker.offset"].shape
        given = {k: x.to(like).expand(len(like), *x.shape) for k, x in self._plain.items()} | values
        lengths, angle, size, place, scale, roll, offset = (
            given[name] if name in self.by_run else given[name][:, None] for name in self._plain
        )
        # The image is affine, so the origin and the unit vectors give it all.
        points = torch.eye(bodies * axes + 1).to(like)[:, 1:].reshape(-1, 1, 1, bodies, axes)
        if self._is_tree:
            rods = self._rods.to(like) @ points - self._anchor.to(like)
            stretch = lengths / self._plain["lengths"].to(like)
            moves = _turned(rods * stretch[..., None], angle) - rods
            points = points + self._joined.to(like) @ moves
        points = _turned(size[..., None] * points + place, roll[..., None])
        points = (scale[..., None, None] * points + offset[..., None, :]).flatten(-2)
        index = run.long() % points.shape[2]
        fitted = ((run != NEW) | (not self.by_run)).to(like).expand(len(like), *run.shape)
        return View((points[1:] - points[0]).movedim(0, -1)[:, index], points[0][:, index], fitted)

    def shown(self, view: View, state: Tensor) -> Tensor:
        """States ``(..., 2, body × axis)`` as they would be recorded, but for noise."""
        image = state @ view.linear.mT + torch.stack([view.shift, 0 * view.shift], -2)
        if not self.on_constraints:
            return image
        points = image.unflatten(-1, self._plain["marker.offset"].shape)
        if not self._is_tree:
            return project(self._mechanism, points, 3).flatten(-2)
        # Only the rods' directions were recorded, and they were drawn at the declared lengths.
        anchor = torch.stack([self._anchor, 0 * self._anchor]).to(state)
        rods = self._rods.to(state) @ points - anchor
        size = rods[..., :1, :, :].square().sum(-1, keepdim=True).sqrt()
        rod, swing = (rods / size).unbind(-3)
        unit = torch.stack([rod, swing - rod * (rod * swing).sum(-1, keepdim=True)], -3)
        moves = unit * self._mechanism._lengths.to(state)[:, None] - rods
        points = points + self._joined.to(state) @ moves
        return (project(self._mechanism, points, 3) if self._mechanism.sliders else points).flatten(
            -2
        )

    def physical(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        rows = {}
        for name, shape in self.shapes.items():
            for index in torch.ones(shape).nonzero().tolist():
                rows[f"{name}{index or ''}"] = values[name][:, *index]
        return rows

    def _stretch(self, lengths: Tensor) -> tuple[Tensor, Tensor]:
        longer = lengths / self._plain["lengths"].to(lengths) - 1
        joined = self._joined.to(lengths) * longer[..., None, :]
        identity = torch.eye(len(self._joined)).to(lengths)
        return identity + joined @ self._rods.to(lengths), -joined @ self._anchor.to(lengths)


def _turned(points: Tensor, angle: Tensor) -> Tensor:
    """Anticlockwise in the plane of the first axis and the last, which points up."""
    first, *middle, last = points.unbind(-1)
    cos, sin = angle.cos(), angle.sin()
    parts = cos * first - sin * last, *middle, sin * first + cos * last
    return torch.stack(torch.broadcast_tensors(*parts), -1)
