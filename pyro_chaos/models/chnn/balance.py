"""The balances of momentum and energy over short intervals of a recording.

Along the constraints ∫ (M a − f) dt = 0, and the energy changes by the work of friction. Both are
linear in M and f, and need no integrator. The path between frames is a local polynomial. Where
velocities were recorded, the energy's balance holds even across a force too sharp for that.
"""

import math

import torch
from torch import Tensor

from ...mechanics.batch import batch_last
from ...mechanics.manifold import project, tangents
from ...mechanics.mechanism import Mechanism
from ...mechanics.sources import ORDERS, Source, powers
from ..motion import Motion, evenly
from ..scales import Scales

# Lobatto's rule of five nodes on [0, 1]. It includes the ends, where the energy is taken.
_NODES = (1 + torch.tensor([-1, -((3 / 7) ** 0.5), 0, (3 / 7) ** 0.5, 1], dtype=torch.float64)) / 2
_WEIGHTS = torch.tensor([9, 49, 64, 49, 9], dtype=torch.float64) / 180
_DEGREE = 7
# An interval is made longer until noise is this share of its acceleration. With more, the masses
# are biased, and with less, sharp forces are blurred.
_NOISE_SHARE = 0.03
# But it is at most this share of the motion's time scale, or no polynomial would follow the path.
_LONGEST = 0.4


class Balance:
    """Each method gives ``(interval, row, term)``: what each term adds to the balances.

    There is a row for each degree of freedom, and a last one for the energy. Rows are in units of
    the typical acceleration.

    :param path: Positions, velocities and accelerations, ``(interval, node, 3, body, axis)``.
    :param duration: ``(interval,)``.
    """

    def __init__(self, path: Tensor, duration: Tensor, mechanism: Mechanism, scales: Scales):
        self._path, self._unit = path, scales.length / scales.time**2
        along = tangents(mechanism, path[:, :, 0])
        along = along[:, len(_NODES) // 2, None].mT @ along @ along.mT
        power = path[:, :, 1].flatten(2).unsqueeze(2) / scales.speed
        tests = torch.cat([along, power], 2) * _WEIGHTS[:, None, None] / self._unit
        # (interval, row, body, axis, node)
        self._tests = tests.movedim(1, -1).unflatten(2, path.shape[-2:]).contiguous()
        self._per_energy = 1 / (duration * scales.speed * self._unit)
        #: The nodes, ``(1, body, axis, interval × node)``, and those at the intervals' ends.
        self.position, self.velocity = (
            batch_last(path[:, :, k].flatten(0, 1))[None] for k in (0, 1)
        )
        self.ends = batch_last(path[:, [0, -1], 0].flatten(0, 1))[None]

    def inertia(self) -> Tensor:
        """The terms are the entries of M."""
        rows = torch.einsum("wriaq,wqja->wrij", self._tests[:, :-1], self._path[:, :, 2])
        velocity = self._path[:, [0, -1], 1]
        kinetic = (velocity @ velocity.mT).diff(dim=1) / 2
        return torch.cat([rows, kinetic * self._per_energy[:, None, None, None]], 1).flatten(2)

    def applied(self, force: Tensor, potential: Tensor | None = None) -> Tensor:
        """For forces ``(term, body, axis, node)``, and any potential ``(term, end)`` of them."""
        force = force.flatten(1, 2).unflatten(-1, (-1, len(_NODES))).permute(2, 1, 3, 0)
        rows = -(self._tests.flatten(2) @ force.flatten(1, 2))
        if potential is not None:
            rows[:, -1] = ((potential[:, 1::2] - potential[:, ::2]) * self._per_energy).T
        return rows

    def along(self, line: Tensor) -> Tensor:
        """From means and rises ``(interval, 2, input)`` to the nodes' ``(1, input, node)``."""
        return (line[:, :1] + line[:, 1:] * (_NODES[:, None] - 0.5)).flatten(0, 1).T[None]

    def unexplained(self, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Each interval's middle and the direction of its residual, ``(interval, body, axis)``."""
        middle = len(_NODES) // 2
        push = (self._tests[:, :-1, ..., middle] * residual[:, :-1, None, None]).sum(1)
        return self._path[:, middle, 0], push

    def terms(self, source: Source, vector: Tensor, distance: Tensor) -> Tensor:
        """The terms are the weights of a source with r ``(axis, node)`` and ρ ``(node,)``."""
        (central, dipolar), tests = ORDERS[source.order], self._tests[:, :-1, source.body]
        if source.other is not None:
            tests = tests - self._tests[:, :-1, source.other]
        distance = distance.view(-1, len(_NODES))
        vector = vector.unflatten(1, distance.shape).movedim(0, 1)
        power = powers(distance, central)
        outward = (tests * (vector / distance.square().unsqueeze(1)).unsqueeze(1)).sum(2)
        profile = torch.stack([power[p] for p in central], -1)
        rows = outward @ profile
        change = (profile[:, -1] - profile[:, 0]) / rows.new_tensor([p or 1 for p in central])
        change[:, central.index(0)] = (distance[:, -1] / distance[:, 0]).log()
        if dipolar:
            profile = torch.stack([power[p] for p in dipolar], -1)
            radial = (outward.unsqueeze(2) * vector.unsqueeze(1)).flatten(1, 2) @ profile
            both = tests.flatten(1, 2) @ profile + radial * rows.new_tensor(dipolar)
            rows = torch.cat([rows, both.unflatten(1, tests.shape[1:3]).mT.flatten(2)], -1)
            first, last = (profile[:, k, :, None] * vector[:, None, :, k] for k in (0, -1))
            change = torch.cat([change, (last - first).flatten(1)], -1)
        return (
            torch.cat([rows, (change * self._per_energy[:, None]).unsqueeze(1)], 1) * source.sizes
        )


def intervals(
    motion: Motion, mechanism: Mechanism, scales: Scales, limit: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The paths of at most ``limit`` intervals, spread over the recording, with the trajectory of
    each, and the times ``(interval, 2)`` at which it begins and ends."""
    present = motion.state.isfinite().flatten(3).all(-1)
    kinds = 2 if motion.has_velocity and 2 * present.all(-1).sum() > present[..., 0].sum() else 1
    rows, frames = present[..., :kinds].all(-1).nonzero().T
    pace, noise = motion.interval / scales.time, 2 * scales.noise / scales.length
    inside = max(1, min(math.ceil((noise / _NOISE_SHARE / pace**2) ** 0.4), round(_LONGEST / pace)))
    # Frames on either side of the interval steady the polynomial.
    span = inside + 2 * max(inside, _DEGREE // (2 * kinds))
    span = min(span, int(rows.bincount(minlength=1).max()) - 1)
    if (span + 1) * kinds < 3:
        return torch.empty(0), torch.empty(0), torch.empty(0)
    margin = max(span - inside, 0) // 2
    # Counted within each trajectory, or most short clips would be stepped over.
    place = torch.arange(len(rows)) - torch.searchsorted(rows.contiguous(), rows.contiguous())
    first = ((rows[span:] == rows[:-span]) & (place[:-span] % (span - 2 * margin) == 0)).nonzero()
    chosen = first[evenly(len(first), limit)] + torch.arange(span + 1)
    time, state = (part[rows[chosen], frames[chosen]] for part in (motion.time, motion.state))
    half = (time[:, -1:] - time[:, :1]) / 2
    clock = (time - time[:, :1]) / half - 1
    begin, end = clock[:, margin, None], clock[:, -1 - margin, None]

    def basis(at: Tensor) -> Tensor:
        """Powers of the clock and two of their rates, ``(interval, time, 3, power)``."""
        p = torch.arange(min(_DEGREE + 1, (span + 1) * kinds))
        value = torch.linalg.vander(at, N=len(p))
        rate = value.roll(1, -1) * p / half.unsqueeze(-1)
        return torch.stack([value, rate, rate.roll(1, -1) * p / half.unsqueeze(-1)], 2)

    trust = time.new_tensor([[1], [1 / scales.velocity_ratio]])[:kinds]
    design, seen = basis(clock)[:, :, :kinds] * trust, state[:, :, :kinds].flatten(3) * trust
    fit = torch.linalg.lstsq(design.flatten(1, 2), seen.flatten(1, 2), driver="gels").solution
    path = (basis(begin + (end - begin) * _NODES) @ fit.unsqueeze(1)).unflatten(
        -1, state.shape[-2:]
    )
    path[:, :, :2] = project(mechanism, path[:, :, :2], iterations=2)
    usable = path.isfinite().flatten(1).all(1)
    return path[usable], rows[chosen[usable, 0]], time[usable][:, [margin, -1 - margin]]
