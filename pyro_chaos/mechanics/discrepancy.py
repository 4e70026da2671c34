"""The model discrepancy of posteriors of format 1: a smooth random force, drawn for each path.

It is a sum of waves in position and velocity, which changes over about a radian of swing. It goes
with the root of the mass, so light parts are pushed about more.
"""

import math

import torch
from torch import Tensor

from .batch import mix
from .dynamics import Dynamics

_WAVES = 12


def draw_waves(members: int, bodies: int, dim: int, size: float, growth: float) -> Tensor:
    """``(member, wave, number)``, from torch's global generator.

    :param size: The rms acceleration at the typical speed, in units of ``length / time²``.
    :param growth: The share of its variance there that grows with the square of the speed.
    """
    sds = [(2 * bodies) ** -0.5] * 2 + [
        size * (2 * x / _WAVES) ** 0.5 for x in (1 - growth, growth)
    ]
    each = torch.tensor(sds, dtype=torch.float64).repeat_interleave(bodies * dim)
    phases = 2 * math.pi * torch.rand(members, _WAVES, 1, dtype=torch.float64)
    return torch.cat([phases, each * torch.randn(members, _WAVES, len(each)).double()], 2)


def with_waves(
    dynamics: Dynamics, waves: Tensor, centre: Tensor, length: float, time: float
) -> Dynamics:
    (bodies, dim), size = centre.shape, centre.numel()
    phases, numbers, steady, growing = waves.split([1, 2 * size, size, size], 2)
    lightness = torch.linalg.inv_ex(dynamics.mass).inverse.diagonal(dim1=-2, dim2=-1).mean(-1)
    root = torch.linalg.cholesky_ex(dynamics.mass / lightness[:, None, None]).L * length / time**2

    def force(position: Tensor, velocity: Tensor) -> Tensor:
        x, v = (position - centre.unsqueeze(-1)) / length, velocity * (time / length)
        heights = (phases + numbers @ torch.cat([x, v], 1).flatten(1, 2)).cos()
        # Bounded, so that it cannot run away with itself.
        squared = (v.square().sum((1, 2)).unsqueeze(1) / bodies).clamp(max=25)
        push = steady.mT @ heights + growing.mT @ heights * squared
        return mix(root, push.unflatten(1, (bodies, dim)))

    return dynamics.plus(force)
