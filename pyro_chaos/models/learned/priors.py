"""The user's priors: checked, put in place of a model's own, and written as plain values."""

from collections.abc import Mapping
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import (
    ComposeTransform,
    Distribution,
    Independent,
    Transform,
    biject_to,
    constraints,
    identity_transform,
    transform_to,
)

from ...density.domain import onto_shifted, plain
from ...density.marginals import as_gaussians, marginals
from ...native.validation import validation
from .camera import Camera, sites
from .mass import ToMass
from .parameterisation import DELAY, GAIN, Parameterisation, Prior

#: The families that a file can hold, with their constructors' arguments.
_FAMILIES = {
    "Beta": ("concentration1", "concentration0"),
    "Cauchy": ("loc", "scale"),
    "Exponential": ("rate",),
    "Gamma": ("concentration", "rate"),
    "HalfCauchy": ("scale",),
    "HalfNormal": ("scale",),
    "InverseGamma": ("concentration", "rate"),
    "Laplace": ("loc", "scale"),
    "LogNormal": ("loc", "scale"),
    "MultivariateNormal": ("loc", "scale_tril"),
    "Normal": ("loc", "scale"),
    "StudentT": ("df", "loc", "scale"),
    "Uniform": ("low", "high"),
    "Weibull": ("scale", "concentration"),
}
# The sd of a log past which a median is no place to start: Gamma(0.001, 0.001)'s is 1e-300. Much
# less would pass over priors that do say where the value lies.
_VAGUE = 10.0


def checked_priors(given: Any) -> dict[str, Distribution]:
    """Float64 copies. Names, shapes and supports wait for `with_priors`, which knows the sites."""
    if not isinstance(given, Mapping):
        raise TypeError(
            f"priors is {given!r}; it must map site names to distributions, such as "
            "{'noise': dist.LogNormal(-7.0, 0.5)}."
        )
    for name, fn in given.items():
        if not isinstance(fn, Distribution):
            raise TypeError(
                f"priors[{name!r}] is a {type(fn).__name__}; it must be a torch or Pyro "
                "distribution. To fix a site's value, use poutine.condition."
            )
        if isinstance(fn, dist.Delta) or getattr(fn.support, "is_discrete", False):
            raise ValueError(
                f"priors[{name!r}] is a {type(fn).__name__}, but the site is continuous. Give a "
                "continuous distribution, or fix the value with poutine.condition."
            )
    return {name: _in_float64(fn) for name, fn in given.items()}


def with_priors(params: Parameterisation, given: Mapping[str, Distribution]) -> Parameterisation:
    """A copy in which the distributions from `checked_priors` replace the model's own."""
    params = _with_optional_sites(params, given)
    if unknown := [name for name in given if name not in params.priors]:
        raise ValueError(
            f"priors names {unknown}, but this model's latent sites are {list(params.priors)}. "
            f"A prior may also add any of {list(_optional_sites(params))}."
        )
    if params.out in given and params.amplitude in params.priors:
        raise ValueError(
            f"The prior of {params.out!r} is a Gaussian that {params.amplitude!r} scales. Give "
            "that site a prior instead."
        )
    new = {name: _replaced(name, params.priors[name], fn) for name, fn in given.items()}
    return params.replaced(params.priors | new)


def median(given: Mapping[str, Distribution], name: str) -> Tensor | None:
    """That of each number of a site, if it has a prior."""
    if name not in given:
        return None
    transform = _onto(name, fn := given[name])
    return transform(marginals(fn, transform)[0])


def to_plain(given: Mapping[str, Distribution]) -> dict[str, dict[str, Any]]:
    """Values for JSON, from which `from_plain` makes the same priors."""
    found = {}
    for name, fn in given.items():
        while isinstance(fn, Independent):
            fn = fn.base_dist
        family = type(fn).__name__
        known = [getattr(module, family, None) for module in (dist, torch.distributions)]
        if family not in _FAMILIES or type(fn) not in known:
            raise TypeError(
                f"A posterior whose prior for {name!r} is a {family} cannot be saved, since a file "
                f"holds no code. Use one of {', '.join(_FAMILIES)}, or keep the draws and "
                "forecasts with to_arviz()."
            )
        found[name] = {"family": family} | {k: getattr(fn, k).tolist() for k in _FAMILIES[family]}
    return found


def from_plain(saved: Mapping[str, Mapping[str, Any]]) -> dict[str, Distribution]:
    """Raises a KeyError for a family or an argument that is not known."""
    found = {}
    for name, fn in saved.items():
        arguments = {k: torch.tensor(fn[k], dtype=torch.float64) for k in _FAMILIES[fn["family"]]}
        found[name] = getattr(dist, fn["family"])(**arguments)
    return found


def _optional_sites(params: Parameterisation) -> dict[str, Tensor]:
    """Those that exist only by being given a prior, with the values that they have without one."""
    driven = {GAIN: own.gain, DELAY: own.delay} if (own := params.actuators) else {}
    return sites(params.mechanism) | driven


def _with_optional_sites(
    params: Parameterisation, given: Mapping[str, Distribution]
) -> Parameterisation:
    """Their values may be any number."""
    new = {}
    for name, plain_value in _optional_sites(params).items():
        if name in given:
            shape = given[name].batch_shape + given[name].event_shape
            by_run = name.startswith(("camera.", "lengths")) and len(shape) == plain_value.dim() + 1
            loc = plain_value.expand((*shape[: int(by_run)], *plain_value.shape))
            new[name] = Prior(loc, torch.ones_like(loc), identity_transform)
    if new:
        shapes = {name: prior.loc.shape for name, prior in new.items()}
        params = params.replaced(params.priors | new)
        params.own = params.own | shapes
        if optical := {name: x for name, x in shapes.items() if name not in (GAIN, DELAY)}:
            params.camera = Camera(params.mechanism, params.scales.on_constraints, optical)
    return params


def _replaced(name: str, own: Prior, fn: Distribution) -> Prior:
    default, is_mass = own.transform(own.loc), isinstance(own.transform, ToMass)
    default = default.diagonal() if is_mass else default
    fn = _expanded(name, fn, default.shape, "one mass in kg for each body" if is_mass else "it")
    transform = _onto(name, fn)
    try:
        loc, scale = marginals(fn, transform)
    except NotImplementedError:
        raise ValueError(
            f"priors[{name!r}] cannot be drawn from. Give a proper distribution, however wide."
        ) from None
    support = constraints.positive if is_mass else own.transform.codomain
    ends = transform(torch.stack([torch.full_like(loc, -30), torch.full_like(loc, 30)]))
    if not support.check(ends).all():
        raise ValueError(
            f"priors[{name!r}] allows values outside the site's support, {support}. Use a "
            "distribution that stays inside it, such as LogNormal, Gamma or Uniform."
        )
    exact = as_gaussians(fn, transform) is not None
    if not exact and support is constraints.positive:
        start = transform.inv(default)
        vague = ~(scale < _VAGUE) & start.isfinite()
        loc, scale = start.where(vague, loc), scale.masked_fill(vague, _VAGUE)
    if not (loc.isfinite() & scale.isfinite() & (scale > 0)).all():
        raise ValueError(f"priors[{name!r}] has no finite median and width. Check its parameters.")
    if is_mass:
        diagonal = _ToDiagonal(transform)
        fn, transform = dist.TransformedDistribution(fn, [diagonal]), biject_to(diagonal.codomain)
    return Prior(loc.contiguous(), scale.contiguous(), transform, fn, exact)


def _expanded(name: str, fn: Distribution, shape: torch.Size, what: str) -> Distribution:
    """One event of the site's shape, which Pyro can call."""
    batch, own = shape[: len(shape) - len(fn.event_shape)], fn.batch_shape
    fits = batch + fn.event_shape == shape and len(own) <= len(batch)
    if not fits or any(n not in (1, m) for n, m in zip(own[::-1], batch[::-1], strict=False)):
        raise ValueError(
            f"priors[{name!r}] has the shape {tuple(own + fn.event_shape)}, which does not "
            f"broadcast to {tuple(shape)}. Give {what} parameters of that shape, or numbers."
        )
    with validation(False):  # Expanding copies the flag, and a check could not be compiled.
        return dist.Independent(fn.expand(batch), len(batch))


def _onto(name: str, fn: Any) -> Transform:
    """The map that guides and samplers choose too, so that all share one flat vector."""
    try:
        return onto_shifted(fn) or biject_to(plain(fn.support))
    except NotImplementedError:
        raise ValueError(
            f"priors[{name!r}] has the support {fn.support}, which has no unconstrained form. Give "
            "a distribution of numbers: for the masses, one in kg for each body."
        ) from None


def _in_float64(thing: Any) -> Any:
    if isinstance(thing, Tensor):
        return thing.detach().double().clone() if thing.is_floating_point() else thing
    if type(thing) in (list, tuple):
        return type(thing)(map(_in_float64, thing))
    if not isinstance(thing, Distribution | Transform):
        return thing
    parts = {name: _in_float64(part) for name, part in vars(thing).items()}
    if isinstance(thing, Transform) and not isinstance(parts["_inv"], Transform):
        parts["_inv"] = None  # A weak reference to the original's inverse.
    vars(twin := object.__new__(type(thing))).update(parts)
    return twin


class _PointMasses(constraints.Constraint):
    """Diagonal matrices, whose diagonals are the images of ``onto``."""

    event_dim = 2

    def __init__(self, onto: Transform) -> None:
        super().__init__()
        self.onto = onto

    def check(self, value: Tensor) -> Tensor:
        masses = value.diagonal(dim1=-2, dim2=-1)
        return (value == masses.diag_embed()).flatten(-2).all(-1) & self.onto.codomain.check(masses)

    def __repr__(self) -> str:
        return f"Diagonal({self.onto.codomain})"


class _ToDiagonal(Transform):
    bijective = True
    domain = constraints.real_vector

    def __init__(self, onto: Transform) -> None:
        super().__init__()
        self.codomain = _PointMasses(onto)

    def _call(self, x: Tensor) -> Tensor:
        return x.diag_embed()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.diagonal(dim1=-2, dim2=-1)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x.new_zeros(x.shape[:-1])

    def forward_shape(self, shape: torch.Size) -> torch.Size:
        return torch.Size([*shape, shape[-1]])

    def inverse_shape(self, shape: torch.Size) -> torch.Size:
        return torch.Size(shape[:-1])


@biject_to.register(_PointMasses)
@transform_to.register(_PointMasses)
def _to_point_masses(support: _PointMasses) -> Transform:
    return ComposeTransform([support.onto, _ToDiagonal(support.onto)])
