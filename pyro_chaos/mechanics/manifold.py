"""The states that a mechanism allows: projection onto them, their tangents, and checks.

A state is ``(..., 2, body, axis)``: positions, then velocities.
"""

import torch
from torch import Tensor

from .batch import solve
from .mechanism import Mechanism


def project_batch(mechanism: Mechanism, state: Tensor, iterations: int = 1) -> Tensor:
    """Move states ``(..., 2, body, axis, batch)`` onto the constraints.

    Each Newton iteration squares the positions' error. The velocities become tangent.
    """
    if mechanism._num_constraints == 0:
        return state
    position, velocity = state.unbind(-4)
    identity = torch.eye(mechanism.num_bodies, dtype=state.dtype, device=state.device)
    for _ in range(iterations):
        at = mechanism._at(position)
        position = position - at.transpose(solve(at.gram(identity), at.value()))
    at = mechanism._at(position)
    velocity = velocity - at.transpose(solve(at.gram(identity), at.apply(velocity)))
    return torch.stack([position, velocity], -4)


def project(mechanism: Mechanism, state: Tensor, iterations: int = 6) -> Tensor:
    """The allowed states next to ``(..., 2, body, axis)``."""
    batch = state.reshape(-1, *state.shape[-3:]).movedim(0, -1).contiguous()
    return project_batch(mechanism, batch, iterations).movedim(-1, 0).reshape(state.shape)


def _normals(mechanism: Mechanism, position: Tensor) -> Tensor:
    """Unit gradients of the constraints, ``(..., body × axis, constraint)``."""
    count = mechanism._num_constraints
    batch = position.reshape(-1, *position.shape[-2:]).movedim(0, -1)
    each = torch.eye(count, dtype=position.dtype, device=position.device).unsqueeze(-1)
    normals = mechanism._at(batch).transpose(each).flatten(1, 2).permute(2, 1, 0)
    normals = torch.nn.functional.normalize(normals, dim=-2)
    return normals.reshape(*position.shape[:-2], *normals.shape[-2:])


def tangents(mechanism: Mechanism, position: Tensor) -> Tensor:
    """An orthonormal basis of the allowed moves, ``(..., body × axis, degree of freedom)``."""
    count = mechanism._num_constraints
    if count == 0:
        size = mechanism.degrees_of_freedom
        identity = torch.eye(size, dtype=position.dtype, device=position.device)
        return identity.expand(*position.shape[:-2], size, size)
    return torch.linalg.qr(_normals(mechanism, position), mode="complete").Q[..., count:]


def distance(mechanism: Mechanism, position: Tensor) -> Tensor:
    """How far each ``(..., body, axis)`` is from an allowed one; infinite if none is found."""
    state = torch.stack([position, torch.zeros_like(position)], -3)
    moved = project(mechanism, state, iterations=12)[..., 0, :, :] - position
    return moved.flatten(-2).norm(dim=-1).nan_to_num(nan=torch.inf, posinf=torch.inf)


def check_shape(mechanism: Mechanism, shape: tuple[int, ...], name: str) -> None:
    """Refuse points whose last two dimensions are not the mechanism's bodies and axes."""
    if tuple(shape[-2:]) != (mechanism.num_bodies, mechanism.dim):
        raise ValueError(
            f"The (body, axis) sizes of {name} are {tuple(shape[-2:])}, but the mechanism has "
            f"{mechanism.num_bodies} bodies in {mechanism.dim} dimensions. Fixed pivots are not "
            "bodies: leave them out of the points."
        )


def check_fit(mechanism: Mechanism, position: Tensor, name: str, noise: float = 0.0) -> None:
    """Refuse points ``(frame, body, axis)`` that the mechanism cannot explain.

    Medians are compared, so that neither noise nor a few glitches count as a misfit.
    """
    if mechanism._num_constraints == 0 or len(position) == 0:
        return
    stretch = (mechanism._incidence @ position - mechanism._anchor).norm(dim=-1)
    names = [f"the pivot at {point} to body {body}" for body, point, _ in mechanism.pivots]
    names += [f"body {a} to body {b}" for a, b, _ in mechanism.rods]
    for rod, length, ratio in zip(names, mechanism._lengths.tolist(), stretch.T, strict=True):
        if (ratio - 1).abs().median() > 0.03 + 2 * noise / length:
            low, middle, high = length * ratio.quantile(ratio.new_tensor([0.1, 0.5, 0.9]))
            raise ValueError(
                f"The points in {name} do not fit the mechanism: the rod from {rod} has length "
                f"{length:.4g}, but its ends are {middle:.4g} apart (mostly {low:.4g} to "
                f"{high:.4g}). Check the lengths, the units, the pivot and the order of the bodies."
            )
    size = position.std(0, correction=0).norm() if len(position) > 1 else position.norm()
    for body, point, direction in mechanism.sliders:
        offset, along = (
            position[:, body] - position.new_tensor(point),
            position.new_tensor(direction),
        )
        off = (offset - (offset @ along).outer(along)).norm(dim=-1).median()
        if off > 0.03 * max(mechanism._lengths.tolist(), default=size) + 3 * noise + 1e-9:
            raise ValueError(
                f"The points in {name} do not fit the mechanism: body {body} is typically "
                f"{off:.3g} away from its rail, through {point} along {direction}. Check the "
                "rail, the units and the order of the bodies."
            )
    if mechanism.constraint is not None:
        off = distance(mechanism, position).median()
        if off > 0.03 * size + 3 * noise * mechanism._num_constraints**0.5 + 1e-9:
            raise ValueError(
                f"The points in {name} do not fit the mechanism: they are typically {off:.3g} away "
                "from where its constraint is zero. Check the function and the units, and that "
                "no constraint repeats another."
            )
    if not torch.linalg.svdvals(_normals(mechanism, position).nan_to_num())[:, -1].median() > 1e-6:
        raise ValueError(
            f"The mechanism's constraints are not independent at the points in {name}: one follows "
            "from the others, as with three points on one straight rod. Remove it, or write the "
            "joint as a constraint function."
        )
