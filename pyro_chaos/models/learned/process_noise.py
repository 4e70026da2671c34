"""Process noise: a random acceleration that stands for whatever a model leaves out."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..scales import Scales
from .parameterisation import Parameterisation, Values

SIZE, GROWTH, TIME = (f"process_noise.{name}" for name in ("size", "growth", "time"))
# The time scales between a driven model's frames, for each unit of drift, and at most. With less,
# noise in the inputs passes for a heavier mechanism, and backlash for motion. With more, too few
# frames are left to follow a swing.
_SPACING, _WIDEST = 4.0, 0.2


class Noise(NamedTuple):
    """The sizes of a batch's errors.

    :param sd: The positions' measurement noise, in metres.
    :param ratio: The velocities' noise over that, in 1/s.
    :param steady: The sd of the process noise at rest, over the typical acceleration.
    :param growing: That of its part that grows with the squared speed, at the typical speed.
    :param time: The seconds in which it forgets its value.
    :param variance: The weights of a network that gives the measurement noise a shape.
    """

    sd: Tensor
    ratio: Tensor
    steady: Tensor
    growing: Tensor
    time: Tensor
    variance: Values

    @classmethod
    def of(cls, values: Values, params: Parameterisation) -> "Noise":
        """A model without the sites has no process noise."""
        sd, scales = values["noise"], params.scales
        steady, growing = (
            values.get(name, 0 * sd) * scales.time**2 / scales.length for name in (SIZE, GROWTH)
        )
        variance = {name: x for name, x in values.items() if name.startswith("variance.")}
        ratio = values.get("velocity_noise", sd * scales.velocity_ratio) / sd
        return cls(sd, ratio, steady, growing, values.get(TIME, 0 * sd + scales.time), variance)

    def size(self, velocity: Tensor, scales: Scales) -> Tensor:
        """Its sd over the typical acceleration, at velocities in the units of a filter's state."""
        # Bounded, so that it cannot run away with itself.
        squared = (velocity.square().sum(-1) / (len(scales.centre) * scales.length**2)).clamp(
            max=50
        )
        return (self.steady.square() + (self.growing * squared).square() + 1e-200).sqrt()

    def drift(self, scales: Scales) -> float:
        """How far the first member's moves a body in a radian of swing, over the motion's size."""
        lasting = (2 * self.time / scales.time).clamp(max=1).sqrt()
        return float((self.steady.hypot(self.growing) * lasting)[0]) / 2

    def spacing(self, params: Parameterisation) -> float:
        """The seconds within which a further frame shows only what the model leaves out.

        A real drive is not rigid at high frequencies, and its recorded inputs are noisy. Frames
        closer than this would be fitted to that, and would add little even if it were absent.
        """
        share = min(_SPACING * self.drift(params.scales), _WIDEST) if params.actuators else 0.0
        return share * params.scales.time

    def measurement(self, state: Tensor, params: Parameterisation) -> Tensor:
        """The sd of each number of a frame, in the shape and the units of a filter's state."""
        sd = torch.stack([self.sd, self.sd * self.ratio * params.scales.time], 1)
        sd = sd.reshape(len(sd), *[1] * (state.dim() - 3), 2, 1)
        return sd.expand_as(state) * params.shape_of_noise(self.variance, state)
