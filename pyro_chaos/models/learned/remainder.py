"""The part of a program's density that is neither the recordings' nor Gaussian, to second order."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor
from torch.distributions import Normal

from ...density.flat import is_numerical
from ...density.marginals import as_gaussians
from ...density.sites import Site
from .parameterisation import Parameterisation, Prior, Values

# The least precision that the remainder leaves, as a share of the Gaussians'. With less, an unknown
# on a flat or concave stretch of its prior would be drawn far outside it. With more, a prior's
# true curvature in its tail would be overruled.
_LEAST_PRECISION = 0.05
# The step of a finite difference, in prior sds: near the cube root of float64's rounding.
_STEP = 1e-5


class Terms(Protocol):
    """The sites of one run of the program, and the log density of each."""

    sites: dict[str, Site]

    def term(self, name: str, shift: Tensor | None = None) -> Tensor: ...


@dataclass(frozen=True)
class Remainder:
    """The program's negative log density at flat vectors ``(member, size)``, with the Jacobians,
    less the recordings' part and less −log N(flat; *params.gaussians(flat)).

    ``offset`` moves each member's priors by so many of their sds, as for an `AutoEnsemble`. The
    Gaussians that are taken off are then those about ``loc + scale × offset``.
    """

    params: Parameterisation
    #: The priors of the model's own sites, without those that a subclass adds.
    own: Mapping[str, Prior]
    #: Runs the program at unconstrained latents.
    run: Callable[[Values], Terms]
    #: Terms that are taken off, since a large one would drown the others in rounding.
    constants: Values

    @torch.no_grad()
    def value(self, flat: Tensor, offset: Tensor | None = None) -> Tensor:
        """``(member,)``, infinite where the program has no density."""
        found = [self._at(parts, own) for parts, own in self._members(flat, offset)]
        return torch.stack(found).nan_to_num(torch.inf, torch.inf, torch.inf).to(flat)

    @torch.enable_grad()
    def __call__(self, flat: Tensor, offset: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """The value, the gradient, and the Hessian, raised where it must be for its sum with the
        Gaussians' precision to be positive definite."""
        scales = self.params.gaussians(flat.detach().cpu())[1]
        members = zip(self._members(flat, offset), scales, strict=True)
        found = zip(*(self._expansion(*member, scale) for member, scale in members), strict=True)
        value, gradient, curvature = (torch.stack(part).to(flat) for part in found)
        return value, gradient, curvature

    def _members(self, flat: Tensor, offset: Tensor | None) -> Iterator[tuple[Values, Values]]:
        """One at a time and on the CPU, since the user's code need not batch or move."""
        split, flat = self.params.split, flat.detach().cpu()
        offset = torch.zeros_like(flat) if offset is None else offset.cpu()
        return ((split(x), split(own)) for x, own in zip(flat, offset, strict=True))

    def _at(self, free: Values, offset: Values) -> Tensor:
        params, total = self.params, torch.zeros((), dtype=torch.float64)
        try:
            run = self.run(free)
        except Exception as error:
            if not is_numerical(error):
                raise
            return total + torch.inf
        for name, site in run.sites.items():
            if name not in free:
                # Of our own fixed sites, only the last layer has a density that moves.
                if name not in self.own or name == params.out:
                    total = total - (run.term(name) - self.constants.get(name, 0.0))
            elif name not in self.own or not self.own[name].exact:
                prior, x = params.priors[name], free[name]
                exact = as_gaussians(site["fn"], prior.transform)
                shift = (exact[1] if exact else prior.scale) * offset[name]
                centre = prior.loc + prior.scale * offset[name]
                gaussian = Normal(centre, prior.scale, validate_args=False).log_prob(x).sum()
                total = total - run.term(name, shift) + gaussian
        return total

    def _gradient(self, free: Values, offset: Values, twice: bool) -> tuple[Tensor, Values, Values]:
        """The value, the inputs that it depends on, and its gradient by each."""
        leaves = {name: x.detach().requires_grad_() for name, x in free.items()}
        value = self._at(leaves, offset)
        if not (value.requires_grad and value.isfinite()):
            return value, {}, {}
        found = torch.autograd.grad(
            value, [*leaves.values()], create_graph=twice, allow_unused=True
        )
        parts = {name: x for name, x in zip(leaves, found, strict=True) if x is not None}
        return value, {name: leaves[name] for name in parts}, parts

    def _expansion(self, free: Values, offset: Values, scale: Tensor) -> tuple[Tensor, ...]:
        params = self.params
        value, leaves, parts = self._gradient(free, offset, twice=True)
        gradient, curvature = torch.zeros_like(scale), scale.new_zeros(len(scale), len(scale))
        if not parts:
            return value.detach().nan_to_num(torch.inf, torch.inf, torch.inf), gradient, curvature
        index = torch.cat([torch.arange(params.size)[params.slices[name]] for name in parts])
        first, unit = _flat(parts), scale[index]

        def change(direction: Tensor) -> Tensor:
            """Of the gradient, all in prior sds."""
            ends = []
            for step in (_STEP, -_STEP):
                moved = _flat(free).index_add(0, index, step * unit * direction)
                found = self._gradient(params.split(moved), offset, twice=False)[2]
                ends.append(_flat({name: found.get(name, x) for name, x in parts.items()}))
            return (unit * (ends[0] - ends[1]) / (2 * _STEP)).detach()

        # Some solvers have no second derivatives, and others return zero for them.
        hessian = _second_derivatives(first, leaves) * unit * unit[:, None]
        direction = torch.arange(1, len(index) + 1).to(unit).sin()
        wanted = change(direction)
        if not (hessian @ direction - wanted).norm() <= 1e-3 * (1 + wanted.norm()):
            hessian = torch.stack([change(axis) for axis in torch.eye(len(index)).to(unit)])
        gradient[index] = first.detach()
        curvature[index[:, None], index] = _raised(hessian) / (unit * unit[:, None])
        return value.detach(), gradient, curvature


def _flat(parts: Values) -> Tensor:
    return torch.cat([x.flatten() for x in parts.values()])


def _second_derivatives(gradient: Tensor, leaves: Values) -> Tensor:
    """Zero where autograd has none."""
    row = partial(torch.autograd.grad, retain_graph=True, materialize_grads=True)
    try:
        rows = [dict(zip(leaves, row(x, [*leaves.values()]), strict=True)) for x in gradient]
    except RuntimeError:
        return gradient.new_zeros(len(gradient), len(gradient))
    return torch.stack([_flat(each) for each in rows]).detach()


def _raised(hessian: Tensor) -> Tensor:
    """H, plus what makes H + I at least `_LEAST_PRECISION` in every direction."""
    hessian = ((hessian + hessian.T) / 2).nan_to_num(0.0, 0.0, 0.0)
    spare = hessian + (1 - _LEAST_PRECISION) * torch.eye(len(hessian)).to(hessian)
    # Unscaled, the rounding of one very tight factor would pass for concavity elsewhere.
    size = spare.diagonal().abs().clamp(min=1).sqrt()
    values, vectors = torch.linalg.eigh(spare / size / size[:, None])
    return hessian - (vectors * values.clamp(max=0)) @ vectors.T * size * size[:, None]
