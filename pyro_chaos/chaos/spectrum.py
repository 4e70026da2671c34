"""The Lyapunov spectrum of a field, of a true system, or of each draw of a posterior."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr
from numpy.typing import ArrayLike
from torch import Tensor

from ..data.recordings import as_recordings
from ..export.replay import isolated
from ..filters.estimates import drawn_path
from ..filters.model import Model
from ..filters.sde import SDE
from ..filters.state_space import StateSpace
from ..learning.posterior import Posterior
from ..mechanics.dynamics import Dynamics
from ..mechanics.systems.system import System
from ..ode.arguments import as_tensor
from ..ode.failure import SolveError
from ..ode.problem import Field
from ..results.forecasts import labels
from ..results.states import is_states
from ..results.tree import ArviZData
from ..runtime.caller import warn_user
from ..runtime.limits import check_count
from ..runtime.process import exclusive
from ..sampling.records import FittedRecords
from . import fields, mechanisms
from .growth import MAX_STEPS, Growth, count_exponents, marks, spectrum
from .perturbed import last_states
from .state_spaces import at_draws, first_states, is_result, map_growth, members_of
from .tangent_flow import TangentFlow

# In seconds: how long a mechanism is watched for its time scale, at most.
_PATIENCE = 1e6


def lyapunov_spectrum(
    dynamics: Field | System | Posterior | StateSpace,
    start: xr.Dataset | xr.DataArray | Tensor | ArrayLike | ArviZData,
    duration: float | None = None,
    *,
    transient: float | None = None,
    num_exponents: int | None = None,
    args: Sequence[Any] = (),
    event_dims: Sequence[int | None] | None = None,
    start_time: float = 0.0,
    num_samples: int = 20,
    seed: int = 0,
) -> xr.Dataset:
    """Find the rates at which neighbouring motions part, with their errors.

    :param dynamics: A ``field(t, z, *args)`` as :func:`solve` takes it, with D exponents. Or a
        System, or a Posterior, with two exponents for each degree of freedom and with any
        actuators' inputs at zero. Or a :class:`StateSpace`, or a Pyro model that has one, whose
        noise and jumps are left out.
    :param start: For a field or a StateSpace, ``(..., D)``, or hidden states, of which the first
        time is taken. For a Pyro model, the result of sampling it. Otherwise recorded motion with
        velocities, of which the last frame of each trajectory is a start.
    :param duration: How long to follow the motion. By default it is set by the motion's own time
        scale, or ends with the first measured input that the field reads.
    :param transient: How much of ``duration`` to leave out at first; a tenth by default.
    :param num_exponents: How many of the largest to find; all by default.
    :param args, event_dims: For a field, as in :func:`solve`. Any of ``args`` may instead be a
        variable of a result's ``posterior``. For a Pyro model, ``args`` are its own, with the data.
    :param start_time: For a field, the time at ``start``.
    :param num_samples, seed: For any kind of posterior, the draws of the dynamics.
    :return: A Dataset in which each run is labelled by ``trajectory``, and by ``draw`` for a
        posterior, or for a field by ``batch_0``, ``batch_1`` and so on. It has

        - ``exponent(..., index)``, per unit of time and largest first, and its
          ``standard_error(..., index)`` from the finite time;
        - ``chaotic(...)``: whether the largest is more than three of its errors above 0;
        - ``running(..., time, index)``: the estimate so far, which shows whether it has settled;
        - ``average(index)`` over the runs, and its ``average_error(index)`` from the finite time;
        - ``spread(index)``: the standard deviation among a posterior's draws, or else among the
          runs, beyond what the finite time explains.

        Runs that fail are NaN, with one warning.
    :raises SolveError: If every run fails.
    """
    if duration is not None and not (np.ndim(duration) == 0 and 0 < duration < math.inf):
        raise ValueError(f"duration is {duration!r}; it must be one positive, finite time.")
    settings = duration, transient, num_exponents
    if isinstance(dynamics, System | Posterior):
        if len(args) or event_dims is not None or start_time:
            raise ValueError(
                f"args, event_dims and start_time are for a field, not a {type(dynamics).__name__}."
            )
        recorded = as_recordings(start, name="start")  # type: ignore[arg-type]
        dims: tuple[str, ...] = ("trajectory",)
        if isinstance(dynamics, System):
            one = torch.zeros(1, 1, dtype=torch.float64)
            result = _of_mechanism(lambda _: dynamics._dynamics, one, recorded, *settings)
            result = Growth(result.times, result.logs[0])
        else:
            model, dims = dynamics.model._parameterisation, ("draw", *dims)
            with dynamics._drawing(num_samples, seed) as draws:
                # An ensemble's draws repeat its members.
                distinct, which = draws.unique(dim=0, return_inverse=True)
                result = _of_mechanism(
                    lambda flat: model.dynamics_at(flat[None]), distinct, recorded, *settings
                )
            result = Growth(result.times, result.logs[which.numpy()])
        found = spectrum(_checked(result), dims).assign_coords(labels(recorded))
        found["exponent"].attrs["units"], found["time"].attrs["units"] = "1/s", "s"
        return found
    if isinstance(dynamics, StateSpace):
        if len(args) or event_dims is not None or start_time:
            raise ValueError("args, event_dims and start_time are for a field, not a StateSpace.")
        model = dynamics._model
        states = as_tensor(first_states(start).values if is_states(start) else start).double()
        states = states.expand(*torch.broadcast_shapes(model.batch_shape, states.shape[:-1]), -1)
        result = _of_state_space(model, states, *settings)
        return spectrum(_checked(result), _batch_dims(states.dim() - 1))
    if not callable(dynamics):
        raise TypeError(
            f"dynamics is a {type(dynamics).__name__}; it must be a function field(t, z, *args), "
            "a System, or the Posterior that fit returns. For the paths of pc.states, give the "
            "field first, or call lyapunov_spectrum(model, result, args=(t, y))."
        )
    if is_result(start):
        check_count("num_samples", num_samples, 1)
        with exclusive(), isolated(seed):
            fitted = FittedRecords(dynamics, start, tuple(args), {}, num_samples)
            return _of_result(fitted, *settings)
    if is_states(start) and not start_time:
        start_time = float(start["time"][0])
    start, args, event_dims, origins = at_draws(start, args, event_dims, num_samples)
    if isinstance(start, xr.Dataset):
        raise TypeError("start is a Dataset, but a field starts from an array of shape (..., D).")
    if not math.isfinite(start_time):
        raise ValueError(f"start_time is {start_time!r}; it must be finite.")
    flow = TangentFlow(dynamics, start, float(start_time), args, event_dims)
    result = _of_field(flow, float(start_time), *settings)
    dims = _batch_dims(len(flow.batch.shape) - bool(origins)) + ("draw",) * bool(origins)
    return spectrum(_checked(result), dims).assign_coords(origins or {})


def _batch_dims(count: int) -> tuple[str, ...]:
    return tuple(f"batch_{k}" for k in range(count))


def _of_result(fitted: FittedRecords, duration: float | None, *settings: Any) -> xr.Dataset:
    """Each draw starts from its own smoothed state at the record's first time."""
    if len(names := list(fitted.required())) > 1:
        raise ValueError(
            f"The model has the state-space sites {names}. Give the field of one, with its paths "
            "from pc.states as the start, and the posterior's variables as args."
        )
    runs = []
    for index in range(len(fitted.draws)):
        ((model, y),) = fitted.at(fitted.draws[index]).values()
        with torch.no_grad():
            start = drawn_path(model, y, model.times[:0])[..., 0, :]
        runs.append(_of_state_space(model, start, duration, *settings))
        duration = runs[0].times[-1]
    result = Growth(runs[0].times, np.stack([run.logs for run in runs]))
    dims = ("draw", *_batch_dims(start.dim() - 1))
    return spectrum(_checked(result), dims).assign_coords(fitted.labels)


def _of_state_space(model: Model, start: Tensor, duration: float | None, *settings: Any) -> Growth:
    runs, origin = [], model.times[0].item()
    if start.shape[-1:] != model.initial.event_shape:
        raise ValueError(
            f"start has shape {tuple(start.shape)}, but a state has "
            f"{tuple(model.initial.event_shape)}."
        )
    for transition, z in members_of(model, start):
        if isinstance(transition, SDE):
            flow = TangentFlow(transition.field, z, origin, transition.args, None)
            runs.append(_of_field(flow, origin, duration, *settings))
        else:
            runs.append(map_growth(transition, z, model.times, duration, *settings))
        duration = runs[0].times[-1]
    logs = np.stack([run.logs for run in runs])
    return Growth(runs[0].times, logs.reshape(*start.shape[:-1], *logs.shape[1:]))


def _of_field(
    flow: TangentFlow,
    origin: float,
    duration: float | None,
    transient: float | None,
    num_exponents: int | None,
) -> Growth:
    size = flow.batch.z0.shape[1]
    if size > fields.MAX_STATE:
        raise ValueError(f"start has {size:,} coordinates, and the limit is {fields.MAX_STATE}.")
    count, scale = count_exponents(num_exponents, size), fields.time_scale(flow, origin)
    if duration is None:
        duration = min([fields.TIME_SCALES * scale, *(knots[-1] - origin for knots in flow.knots)])
        if not 0 < duration < math.inf:
            raise ValueError(
                "The field sets no duration: its derivative by the state is 0, or its measured "
                "input ends before start_time. Give a duration."
            )
    _check_length(duration, scale, 10 * MAX_STEPS)
    if 1e-9 * abs(origin) > duration:
        raise ValueError(
            f"A duration of {duration:g} is lost in the rounding of start_time={origin:g}. Count "
            "time from the start."
        )
    found = fields.field_growth(flow, origin, marks(duration, transient), count, scale)
    return Growth(found.times, found.logs.reshape(*flow.batch.shape, -1, count))


@torch.no_grad()
def _of_mechanism(
    systems: Callable[[Tensor], Dynamics],
    members: Tensor,
    start: xr.Dataset,
    duration: float | None,
    transient: float | None,
    num_exponents: int | None,
) -> Growth:
    """``systems`` gives the dynamics of a row of ``members``."""
    mechanism = systems(members[0]).mechanism
    state, _ = last_states(start, mechanism)
    count = count_exponents(num_exponents, 2 * mechanism.degrees_of_freedom)
    flow = mechanisms.MechanismFlow(systems, members, state, duration or _PATIENCE, count)
    if duration is None:
        # Rounded, so that a true and a learned system are followed for the same time.
        duration = float(f"{mechanisms.TIME_SCALES * flow.time.median():.1g}")
    _check_length(duration, float(flow.time.min()), MAX_STEPS / 10)
    return flow.growth(marks(duration, transient))


def _check_length(duration: float, scale: float, most: float) -> None:
    if duration > most * scale:
        raise ValueError(
            f"duration is {duration:g}, and the limit for this motion is {most * scale:.3g}, or "
            f"{most:,.0f} of its time scales. Average several shorter runs from different starts."
        )


def _checked(growth: Growth) -> Growth:
    failed = np.isnan(growth.logs).any(axis=(-2, -1))
    cause = (
        f"could not be followed for a duration of {growth.times[-1]:g}: the motion blows up, "
        "leaves the field's domain, or is too stiff, as where dry friction sticks. Try another "
        "start or a shorter duration."
    )
    if failed.all():
        raise SolveError(f"{'The run' if failed.size == 1 else 'All of the runs'} {cause}")
    if failed.any():
        warn_user(f"{failed.sum()} of {failed.size} runs are NaN, because they {cause}")
    return growth
