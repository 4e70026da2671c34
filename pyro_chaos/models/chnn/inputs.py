"""The inputs as known forces, at the expected gains and delays, for a CHNN's first estimate."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributions import Distribution

from ...mechanics.actuators import Actuators, MovingPivot
from ...mechanics.batch import batch_last
from ...mechanics.inputs import Inputs
from ..learned.parameterisation import DELAY, GAIN
from ..learned.priors import median
from ..scales import Scales
from ..windows import LONGEST_DELAY
from .balance import Balance


@dataclass(frozen=True)
class KnownInputs:
    """:param inputs: With the gains."""

    actuators: Actuators
    inputs: Inputs
    delay: Tensor

    @classmethod
    def of(
        cls,
        actuators: Actuators,
        inputs: Inputs,
        priors: Mapping[str, Distribution],
        scales: Scales,
    ) -> "KnownInputs":
        def expected(name: str, own: Tensor) -> Tensor:
            found = median(priors, name)
            # A prior of another shape is refused later, and a gain of 0 would hide the input.
            usable = found is not None and found.shape in ((), (1,), own.shape)
            return own if found is None or not usable else found.where(found != 0, own)

        gain, delay = expected(GAIN, actuators.gain), expected(DELAY, actuators.delay)
        if (longest := float(delay.abs().max())) > (limit := LONGEST_DELAY * scales.time):
            raise ValueError(
                f"An actuator's delay is {longest:g} s, and the limit for this motion is "
                f"{limit:.3g} s. Give it in seconds, or shift the recorded inputs by most of it."
            )
        pushing = [k for k, each in enumerate(actuators.each) if not isinstance(each, MovingPivot)]
        if pushing and not inputs.value[..., pushing].any():
            raise ValueError(
                f"The inputs {pushing} are zero throughout data, so it does not show what they do. "
                "Record some pushes, or leave out those inputs and their actuators."
            )
        return cls(actuators, Inputs(inputs.time, gain * inputs.value), delay)

    def typical_force(self, position: Tensor) -> float:
        """The rms force in newtons on a body, at configurations ``(frame, body, axis)``."""
        size = self.inputs.value.flatten(0, 1).square().mean(0).sqrt()
        each = self.actuators.force(batch_last(position)[None], size.diag()[..., None])
        return float(each.square().sum((0, 2)).mean().sqrt())

    def terms(
        self, balance: Balance, runs: Tensor, clock: Tensor
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The balances' terms for the forces in newtons, and for a moving pivot's pull on each
        body, whose size is a mass.

        :param runs: With ``clock``, the intervals, as from `intervals`.
        """
        span = clock[:, 0] - self.delay.max(), clock[:, 1] - self.delay.min()
        constant, slope = (
            self.inputs.between(runs, *span).moments(clock, self.delay)[:, 1].unbind(1)
        )
        input, position = balance.along(constant + slope * self.delay), balance.position
        pushing = self.actuators.force(position, input)
        carried = 10 * torch.eye(position.shape[1]).to(position)
        shaking = self.actuators.force(position, input, carried) - pushing
        return (
            [balance.applied(pushing)] * self.actuators.pushes,
            [balance.applied(shaking)] * self.actuators.shakes,
        )
