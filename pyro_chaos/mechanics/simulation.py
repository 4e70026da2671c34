"""A mechanism's motion on the compiled integrator, with tolerances that are free of units."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..ode.failure import Cause, Failure
from ..ode.integrator import Integrator, Solution
from ..ode.problem import Field
from .drive import Drive, driven
from .dynamics import Dynamics
from .manifold import project, project_batch
from .mechanism import Mechanism

MAX_STEPS = 1_000_000
# A step's rms error against the size of the motion, which holds each coordinate to about 1e-10.
# Then the error that is allowed for the rounding of the coordinates: with less, steps would vanish.
_EXACT, _ROUNDING = 3e-11, 2e-15
# Trajectories in one call. More would delay Ctrl-C and a refusal, and fewer would add overhead.
_CHUNK = 32
# The steps in a time scale past which a path has run away. Fewer would lose one that whips round,
# and more would spend long on one that is lost.
_RUNAWAY = 200


def flat_equations(
    mechanism: Mechanism, dynamics: Callable[..., Dynamics]
) -> tuple[Field, Field | None]:
    """The vector field and the projection of a flat state, under ``dynamics(*args)``.

    Any further numbers of the state are inputs, and are passed as ``input=``, ``(input, 1)``.
    """
    size = math.prod(shape := (1, 2, mechanism.num_bodies, mechanism.dim, 1))

    def field(t: Tensor, z: Tensor, *args: Tensor) -> Tensor:
        now = dynamics(*args, input=z[size:, None]) if len(z) > size else dynamics(*args)
        return torch.cat([now.vector_field(z[:size].reshape(shape)).flatten(), 0 * z[size:]])

    def projection(t: Tensor, z: Tensor, *args: Tensor) -> Tensor:
        state = project_batch(dynamics(*args).mechanism, z[:size].reshape(shape))
        return torch.cat([state.flatten(), z[size:]])

    return field, projection if mechanism._num_constraints else None


def per_coordinate(position: Tensor, velocity: Tensor, state: Tensor) -> Tensor:
    """Each path's two numbers, repeated to go with ``(path, 2, body, axis)`` flattened."""
    return torch.stack([position, velocity], 1).repeat_interleave(state[0, 0].numel(), 1)


def first_scales(dynamics: Dynamics, start: Tensor, longest: float) -> tuple[Tensor, ...]:
    """A size and a time scale for each ``(path, 2, body, axis)``, and the start disturbed a little.

    :param longest: The time scale of what does not move at all.
    """
    mechanism, extent = dynamics.mechanism, _largest(start[:, 0])
    rod = min(mechanism._lengths.tolist(), default=0.0)
    size = torch.full_like(extent, rod) if rod else extent.where(extent > 0, 1.0)
    # What is at rest shows its time scale only when it is disturbed.
    moved = start.clone()
    moved[:, 0] += 1e-3 * size[:, None, None] * (mechanism._generic_points() - 0.5)
    moved = project(mechanism, moved)
    here, there = (_acceleration(dynamics, state) for state in (start, moved))
    stiffness = _largest(there - here) / _largest(moved[:, 0] - start[:, 0])
    rates = [_largest(start[:, 1]) / size, (_largest(here) / size).sqrt(), stiffness.sqrt()]
    rate = torch.stack(rates).nan_to_num(0.0, 0.0).amax(0)
    return size, (1 / rate).clamp(max=longest), moved


@torch.no_grad()
def simulate(
    dynamics: Dynamics | Callable[..., Dynamics],
    start: Tensor,
    time: np.ndarray,
    drive: Drive | None = None,
) -> Tensor:
    """``(path, time, 2, body, axis)`` from ``(path, 2, body, axis)`` at ``time[0]``, or an error.

    Each path's errors are measured against its own displacement and speed.

    :param dynamics: With a ``drive``, a function of ``input=``, as for `flat_equations`.
    """
    under: Any = dynamics if callable(dynamics) else lambda: dynamics
    field, projection = flat_equations(under().mechanism, under)
    integrator = Integrator(field, project=projection, method="dop853", max_steps=MAX_STEPS)
    atol, paths = _tolerances(under(), start, time[-1] - time[0]), []
    if drive:
        peak = under(input=drive.inputs.value.abs().amax(1).T)
        atol = atol.maximum(_tolerances(peak, start, time[-1] - time[0]))
        atol = pad(atol, (0, len(drive.delay)), value=1.0)
    # The first goes alone, so that what cannot be done is refused quickly.
    for rows in torch.arange(len(start)).tensor_split(list(range(1, len(start), _CHUNK))):
        z, jumps = driven(start[rows].flatten(1), drive and drive[rows])
        found = integrator(z, time - time[0], rtol=_ROUNDING, atol=atol[rows], jumps=jumps)
        for failure in found.failures:
            raise ValueError(_explain(failure, int(rows[failure.member]), time))
        paths.append(found.states[..., : start[0].numel()])
    return torch.cat(paths).unflatten(-1, start.shape[1:])


@torch.no_grad()
def follow(
    equations: tuple[Field, Field | None],
    start: Tensor,
    time: Tensor,
    *,
    tolerance: float,
    time_scale: float,
    drive: Drive | None = None,
    **given: Any,
) -> Tensor:
    """``(..., time, 2, body, axis)`` from ``(..., 2, body, axis)`` at time 0.

    A path that blows up is NaN from then on, and harms no other.

    :param time: ``(..., time)``, from 0 or later.
    :param tolerance: A step's error as a length, with velocities times ``time_scale``.
    :param given: The equations' ``args`` and ``event_dims``.
    """
    z, jumps = driven(start.flatten(-3), drive)
    steps = time.shape[-1] + (drive.inputs.value[0].numel() if drive else 0)
    steps += math.ceil(_RUNAWAY * (1 + float(time.max()) / time_scale))
    integrator = Integrator(equations[0], project=equations[1], method="dop853", max_steps=steps)
    atol = start.new_tensor([tolerance, tolerance / time_scale])[:, None, None]
    atol = atol.expand(start.shape[-3:]).flatten()
    each = pad(atol, (0, z.shape[-1] - len(atol)), value=1.0)
    run = partial(integrator, z, rtol=_ROUNDING, atol=each, jumps=jumps, **given)
    return until_failure(run, time)[..., : len(atol)].unflatten(-1, start.shape[-3:])


def until_failure(run: Callable[[Tensor], Solution], time: Tensor) -> Tensor:
    """The states at times after 0, from a function of the clock."""
    if (found := run(clock := pad(time, (1, 0)))).failures:
        # The integrator keeps nothing of a path that fails, so it is asked for less.
        end = torch.full(found.states.shape[:-2], math.inf, dtype=clock.dtype)
        for failure in found.failures:
            end.view(-1)[failure.member] = failure.time
        found = run(clock.where(clock <= end.unsqueeze(-1), math.nan))
    return found.states[..., 1:, :]


def _tolerances(dynamics: Dynamics, start: Tensor, span: float) -> Tensor:
    mechanism = dynamics.mechanism
    if dynamics.drivetrain:  # What sticks at first would show no scale.
        slipping = replace(dynamics.drivetrain, dry=None)
        dynamics = Dynamics(mechanism, dynamics.mass, dynamics.force, slipping)
    scale = first_scales(dynamics, start, span)[1]
    speed = _largest(start[:, 1]) + scale * _largest(_acceleration(dynamics, start)).nan_to_num()
    extent = _largest(start[:, 0]).clamp(min=max(mechanism._lengths.tolist(), default=0))
    error = _EXACT * speed * scale + _ROUNDING * extent + 1e-300
    return per_coordinate(error, error / scale, start)


def _explain(failure: Failure, trajectory: int, time: np.ndarray) -> str:
    if failure.cause in (Cause.TOO_MANY_STEPS, Cause.STIFF):
        return (
            f"Following this motion for {time[-1] - time[0]:.6g} s would take more than "
            f"{MAX_STEPS:,} steps: they are as short as {failure.time / MAX_STEPS:.2g} s. "
            "Simulate a shorter time, or replace a very stiff spring by a rod."
        )
    return (
        f"Trajectory {trajectory} cannot be followed past t = {time[0] + failure.time:.6g}: it "
        "blows up, or meets a singularity of the potential or the constraints. Try another start "
        "or a shorter time."
    )


def _acceleration(dynamics: Dynamics, state: Tensor) -> Tensor:
    return dynamics.vector_field(state.movedim(0, -1)[None])[0, 1].movedim(-1, 0)


def _largest(points: Tensor) -> Tensor:
    return points.abs().amax((-2, -1))
