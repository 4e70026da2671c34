"""The checks on what a plan is asked for."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.func import vmap

from ..data.recordings import as_floats
from ..learning.posterior import Posterior
from ..mechanics.constraints import differentiating
from ..mechanics.manifold import distance, project
from ..mechanics.mechanism import Mechanism
from ..models.learned.parameterisation import Parameterisation

MAX_STEPS = 5000
# How far a goal may be off the constraints, over the mechanism's size: a rounded number's error.
_OFF = 0.02


def checked_model(posterior: Any) -> Parameterisation:
    if not isinstance(posterior, Posterior):
        raise TypeError(
            f"posterior is a {type(posterior).__name__}; it must be what pc.fit or pc.load returns."
        )
    if not (params := posterior._params).actuators:
        raise ValueError(
            "The model has no actuator, so there is nothing to plan. Fit one such as "
            "pc.CHNN(mechanism, actuators=[pc.Torque(joint=0)]) to recordings with inputs."
        )
    if params.camera:
        raise ValueError(
            f"A plan cannot be made with priors on {sorted(params.camera.shapes)}: its feedback "
            "needs the mechanism's own points. Correct the recordings and the lengths by what "
            "posterior.summary() found, and fit again without those priors."
        )
    return params


def check_positive(name: str, value: Any, unit: str) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} is {value!r}; it must be a positive number of {unit}.")


def count_steps(duration: float, step: float) -> int:
    """Those that cover the duration."""
    check_positive("duration", duration, "seconds")
    check_positive("step", step, "seconds")
    if not 1 <= duration / step <= MAX_STEPS:
        raise ValueError(
            f"A duration of {duration:g} s is {duration / step:g} steps of {step:g} s, and a plan "
            f"has from 1 to {MAX_STEPS:,}. Change either."
        )
    return math.ceil(duration / step - 1e-6)


def checked_limits(limits: ArrayLike, inputs: int) -> Tensor:
    found = as_floats(limits, "limits")
    if found.shape not in ((), (inputs,)) or not ((found > 0) & (found < math.inf)).all():
        raise ValueError(
            f"limits is {limits!r}; it must be positive and finite. Give the largest size of an "
            f"input as one number, or one for each of the model's {inputs} actuator(s)."
        )
    return torch.tensor(found).expand(inputs)


def checked_points(points: ArrayLike, mechanism: Mechanism, name: str) -> Tensor:
    found, shape = as_floats(points, name), (mechanism.num_bodies, mechanism.dim)
    if found.shape != shape or not np.isfinite(found).all():
        raise ValueError(
            f"{name} must be finite, with the shape (body, axis) = {shape}. It is "
            f"{np.array2string(found, threshold=8)}. Fixed pivots are not bodies."
        )
    return torch.tensor(found.copy())


def checked_goal(goal: ArrayLike, params: Parameterisation) -> Tensor:
    """On the constraints."""
    mechanism, points = params.mechanism, checked_points(goal, params.mechanism, "goal")
    off = float(distance(mechanism, points))
    if off > _OFF * max(mechanism._lengths.tolist(), default=params.scales.length):
        raise ValueError(
            f"The goal is off the constraints, by {off:.3g} m. Give each body's position in a "
            f"configuration that this mechanism can take: {mechanism}."
        )
    return project(mechanism, torch.stack([points, 0 * points]), 12)[0]


def check_functions(**given: Any) -> None:
    for name, function in given.items():
        if function is not None and not callable(function):
            raise TypeError(
                f"{name} is {function!r}; it must be a function of (time, position, velocity, "
                "input)."
            )


def check_cost(cost: Callable, motion: Tensor, limits: Tensor) -> None:
    """:param motion: The start, ``(2, body, axis)``."""
    given = motion.new_zeros(()), *motion, 0 * limits
    with differentiating("cost"):
        value = cost(*given)
        if not isinstance(value, Tensor) or value.numel() != 1 or not value.isfinite():
            raise ValueError(
                f"cost(time, position, velocity, input) returned {value!r} at the start. It must "
                "return one finite number, as a tensor."
            )
        vmap(cost)(*(x[None] for x in given))
