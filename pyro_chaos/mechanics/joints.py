"""A mechanism's joints, whose rates of turning are linear in the velocities.

Points are ``(member, body, axis, batch)``. A rate or a torque is ``(member, joint, component,
batch)``, with one component in the plane, anticlockwise, and three in space.
"""

from itertools import combinations

import torch
from torch import Tensor

from .batch import mix, turned
from .mechanism import Mechanism


class Joints:
    """First the pivots, then the rods hinged on a slider's body, then the pairs of rods that meet.

    :ivar inner: The first joint that is between two rods.
    """

    def __init__(self, mechanism: Mechanism) -> None:
        self._mechanism = mechanism
        ends = [(body,) for body, *_ in mechanism.pivots] + [rod[:2] for rod in mechanism.rods]
        identity = torch.eye(len(ends), dtype=torch.float64)
        joints = {f"pivot {k}": identity[k] for k in range(len(mechanism.pivots))}
        for k, (body, *_) in enumerate(mechanism.sliders):
            hinged = [rod for rod, own in enumerate(ends) if body in own]
            joints |= {f"hinge on slider {k}, rod {rod}": identity[rod] for rod in hinged}
        self.inner = len(joints)
        for a, b in combinations(range(len(ends)), 2):
            for body in set(ends[a]) & set(ends[b]):
                joints[f"joint at body {body}, rods {a} and {b}"] = identity[b] - identity[a]
        self.names = list(joints)
        self._of_rods = torch.stack(list(joints.values())) if joints else identity[:0]

    def rates(self, position: Tensor, velocity: Tensor) -> Tensor:
        swing = mix(self._mechanism._incidence.to(position), velocity)
        turning = _cross(self._rods(position).expand_as(swing), swing)
        return mix(self._of_rods.to(position), turning)

    def force(self, position: Tensor, torque: Tensor) -> Tensor:
        """On the bodies. Each torque turns its joint's outer rod, and the inner one back."""
        on_rods = _cross(mix(self._of_rods.T.to(position), torque), self._rods(position))
        return mix(self._mechanism._incidence.T.to(position), on_rods)

    def _rods(self, position: Tensor) -> Tensor:
        """Each over its squared length, so that turning is right for a rod of any length."""
        incidence, anchor = self._mechanism._incidence, self._mechanism._anchor
        rod = mix(incidence.to(position), position) - anchor.to(position).unsqueeze(-1)
        return rod / rod.square().sum(-2, keepdim=True)


def _cross(a: Tensor, b: Tensor) -> Tensor:
    """The cross product over axes. In the plane, a rotation has one component, along the normal."""
    if a.shape[-2] == 3:
        return torch.linalg.cross(*torch.broadcast_tensors(a, b), dim=-2)
    return a * turned(b) if a.shape[-2] == 1 else -(a * turned(b)).sum(-2, keepdim=True)
