"""The warning that a fitted model leaves too much of the motion unexplained."""

import math

from torch import Tensor

from ..models.learned.parameterisation import Parameterisation, Values
from ..models.learned.process_noise import Noise
from ..models.windows import Windows
from ..runtime.caller import warn_user

# A misfit over the motion's size that is warned of. Good models of real pendulums reach a third.
_MISFIT = 0.01
# The same, over what the inputs do. Real geared drives reach a third of it, and a model whose
# actuator is on the wrong joint, or has the wrong sign, exceeds it.
_OF_INPUTS = 0.3


def warn_of_misfit(
    params: Parameterisation, flat: Tensor, windows: Windows, *, hurried: bool
) -> None:
    scales, noise = params.scales, Noise.of(values := params.constrain(flat), params)
    drift, sd = noise.drift(scales) * scales.length, float(noise.sd)
    misfit, usual = math.hypot(drift, sd), max(3 * scales.noise, _MISFIT * scales.length)
    if sd > usual or misfit > max(usual, _OF_INPUTS * _moved_by_inputs(params, values, windows)):
        actuators = " the actuators' order and signs," * bool(params.actuators)
        remedy = f"Check the mechanism,{actuators} the clock and the units, and {params.remedy}."
        warn_user(
            f"The model misses the data by {misfit:.2g} m, though their noise is about "
            f"{scales.noise:.2g} m. "
            + ("Training ran out of time: give it a larger time budget." if hurried else remedy),
            UserWarning,
        )


def _moved_by_inputs(params: Parameterisation, values: Values, windows: Windows) -> float:
    """How far inputs of the usual size move a body in a radian of swing."""
    if not windows.input:
        return 0.0
    state = windows.guess.movedim(0, -1)[:, None]
    sizes = windows.input.value.square().mean((0, 1)).sqrt().diag()
    still, *moved = (
        params.declared(values, u[None]).acceleration(*state) for u in [0 * sizes[0], *sizes]
    )
    squared = sum((each - still).square().sum(2).mean() for each in moved)
    return math.sqrt(squared) * params.scales.time**2 / 2
