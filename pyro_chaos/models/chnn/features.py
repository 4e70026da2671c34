"""What a learned potential's network sees: coordinates, and distances between loose parts.

Springs and attractions depend on a distance, which a small network builds poorly from coordinates.
"""

from itertools import combinations

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from ...mechanics.batch import mix
from ...mechanics.mechanism import Mechanism
from ..scales import Scales

# A distance is √(r² + ε²), which is smooth where two points meet. This is ε over the motion's size.
_ROUNDING = 0.3
# Their number grows as the square of the bodies'. Past this there are none.
_MOST_DISTANCES = 66


def loose_pairs(mechanism: Mechanism) -> Tensor:
    """``(pair, body)``, a row for the vector between two points that no chain of rods joins.

    The origin is one more point for the parts that no pivot, slider or constraint holds.
    """
    count = mechanism.num_bodies
    own, joined = np.eye(count), np.zeros((count, count))
    for a, b, _ in mechanism.rods:
        joined[a, b] = 1
    part = connected_components(joined, directed=False)[1]
    held = {part[body] for body, *_ in mechanism.pivots + mechanism.sliders}
    rows = [own[a] - own[b] for a, b in combinations(range(count), 2) if part[a] != part[b]]
    if mechanism.constraint is None:
        rows += [own[body] for body in range(count) if part[body] not in held]
    return torch.tensor(np.reshape(rows if len(rows) <= _MOST_DISTANCES else [], (-1, count)))


class Features:
    """Positions are ``(member, body, axis, batch)``, and features ``(member, feature, batch)``.

    The coordinates come first. Features are in units of the motion's size, and so are derivatives.
    """

    def __init__(self, pairs: Tensor, scales: Scales) -> None:
        self._pairs, self._centre, self._length = pairs, scales.centre.unsqueeze(-1), scales.length
        self.coordinates, self.distances = scales.centre.numel(), len(pairs)
        # About each one's usual value, which the motion makes longer than that at the centre.
        self._usual = ((pairs @ scales.centre / scales.length).square().sum(-1, True) + 1).sqrt()

    def __call__(self, position: Tensor) -> Tensor:
        coordinates = ((position - self._centre) / self._length).flatten(1, 2)
        if not self.distances:
            return coordinates
        return torch.cat([coordinates, self._between(position)[1] - self._usual], 1)

    def pull(self, position: Tensor, gradient: Tensor) -> Tensor:
        """A gradient by the features as one by the position."""
        direct = gradient[:, : self.coordinates].unflatten(1, position.shape[1:3])
        if not self.distances:
            return direct
        vector, distance = self._between(position)
        weight = gradient[:, self.coordinates :] / distance
        return direct + mix(self._pairs.mT, vector * weight.unsqueeze(2))

    def _between(self, position: Tensor) -> tuple[Tensor, Tensor]:
        vector = mix(self._pairs, position) / self._length
        return vector, (vector.square().sum(2) + _ROUNDING**2).sqrt()
