"""The Pyro program that `fit` is given, apart from the likelihood of the recordings.

The trainer minimises that likelihood's loss, the Gaussians of `Parameterisation.gaussians`, and the
`Remainder`, which holds all else that the program says. Together they are its negative log density.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NoReturn

import torch
from pyro import poutine
from pyro.poutine.block_messenger import BlockMessenger
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.do_messenger import DoMessenger
from pyro.poutine.mask_messenger import MaskMessenger
from pyro.poutine.messenger import Messenger
from pyro.poutine.reparam_messenger import ReparamMessenger
from pyro.poutine.replay_messenger import ReplayMessenger
from pyro.poutine.runtime import _PYRO_STACK
from pyro.poutine.scale_messenger import ScaleMessenger
from pyro.poutine.trace_messenger import TraceMessenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Transform

from ...density.marginals import marginals, shifted_log_prob
from ...density.precision import Float64
from ...density.sites import Choice, PlaceLatents, Site, check_data, sample_sites, score
from ...native.validation import validation
from ...ode.context import solving
from ..windows import Windows
from .parameterisation import Prior, Values
from .remainder import Remainder

_ALTERING = (DoMessenger, MaskMessenger, ReparamMessenger, ReplayMessenger, ScaleMessenger)
_OTHERWISE = "Or train a guide with SVI, or use pc.sample, on model.prepare(data)."


def learned_model(model: Any) -> Any:
    """The model inside any number of ``poutine.condition``."""
    while isinstance(model, partial) and model.args and isinstance(model.args[0], Messenger):
        if not isinstance(model.args[0], ConditionMessenger):
            _refuse_handler(model.args[0], "the model")
        model = model.args[1]
    if not hasattr(model, "_least_squares"):
        raise TypeError(
            f"fit learns a CHNN, CHNNOU, HNN or NeuralODE, but got a {type(model).__name__}. To "
            "add sites to one, subclass it. For another Pyro model use pc.sample, or SVI with one "
            "of the guides."
        )
    return model


def in_context(model: Callable) -> Callable:
    """The model under the conditions that are in force here, as Pyro would run it."""
    blocks: list[BlockMessenger] = []

    def seen(name: str) -> bool:
        site: Site = {"type": "sample", "name": name, "is_observed": False, "infer": {}}
        return not any(block.hide_fn(site) for block in blocks)

    for handler in reversed(_PYRO_STACK):
        if isinstance(handler, BlockMessenger):
            blocks.append(handler)
        elif isinstance(handler, ConditionMessenger):
            if data := {name: x for name, x in _data_of(handler).items() if seen(name)}:
                model = poutine.condition(model, data=data)
        elif isinstance(handler, _ALTERING) and seen("noise"):
            _refuse_handler(handler, "the call")
    return model


class Program:
    """A prepared model, perhaps conditioned or subclassed, with all that `fit` cannot do refused.

    :ivar params: Its latents in the program's order, and the values of those conditioned on.
    :ivar remainder: None if the Gaussians are all there is.
    """

    def __init__(self, model: Callable, windows: Windows) -> None:
        self.model, self.learned, self.windows = model, learned_model(model), windows
        own, priors = self.learned._parameterisation, {}

        def centre(site: Site, transform: Transform) -> Tensor:
            name = site["name"]
            priors[name] = own.priors.get(name) or _prior_of(site, transform)
            return priors[name].loc.clone().requires_grad_()

        with torch.enable_grad():
            first = self.run(centre)
        if not priors:
            _refuse("every site is conditioned on", "Leave one free, such as 'noise'.")
        self.params = own.replaced(priors, self._fixed(first))
        self._check(first)
        plain = all(
            getattr(type(self.learned), name).__module__.startswith("pyro_chaos.")
            for name in ("__call__", "_sample_latents")
        )
        plain &= own.out not in self.params.fixed and all(p.exact for p in priors.values())
        with torch.enable_grad():
            terms = {name: first.term(name) for name in first.sites}
        constants = {name: term for name, term in terms.items() if not term.requires_grad}
        self.remainder = None if plain else Remainder(self.params, own.priors, self._at, constants)

    def run(self, choose: Choice, windows: Windows | None = None) -> "_Run":
        """The program without its recordings, at the latents that ``choose`` gives."""
        windows = self.windows if windows is None else windows
        run = _Run(choose, self.learned, windows)
        with poutine.block(), validation(False), solving(), Float64(), poutine.trace() as tracer:
            run(self.model)(windows)
        run.sites = {site["name"]: site for site in sample_sites(tracer.trace)}
        if run.used is None:
            _refuse(
                "the model does not observe its windows",
                "Its __call__ must pass them to super().__call__.",
            )
        return run

    def _at(self, free: Values) -> "_Run":
        return self.run(_given(free))

    def _fixed(self, run: "_Run") -> Values:
        own, fixed = self.learned._parameterisation, {}
        free = {k for k, site in run.sites.items() if not site["infer"].get("_deterministic")}
        if unknown := sorted(run.conditioned - free):
            _refuse(
                f"poutine.condition names {unknown}",
                f"The sites that can be conditioned on are {[k for k in run.sites if k in free]}.",
            )
        for name, prior in own.priors.items():
            if name in run.values:
                continue
            if name not in run.sites or not run.sites[name]["is_observed"]:
                _refuse(f"a handler hides or sets {name!r}", "Fix it with poutine.condition.")
            value, shape = run.sites[name]["value"], prior.transform(prior.loc).shape
            if value.shape != shape or not run.sites[name]["fn"].support.check(value).all():
                raise ValueError(
                    f"{name!r} is conditioned on {value}, but it needs a value of shape "
                    f"{tuple(shape)} inside {prior.transform.codomain}."
                    + " For masses in kg, give priors={'mass': ...} too."
                    * (name == "mass")
                )
            fixed[name] = value.detach().double()
        return fixed

    def _check(self, first: "_Run") -> None:
        """Runs the program elsewhere, to see that only its densities move with the latents."""
        params, own = self.params, self.learned._parameterisation
        for name, site in first.sites.items():
            check_data(site)
            if name in params.fixed and site["value"].requires_grad:
                _refuse_computed(name)
        generator = torch.Generator().manual_seed(0)
        free = {
            name: p.loc + 0.1 * p.scale * torch.randn(p.loc.shape, generator=generator).double()
            for name, p in params.priors.items()
        }
        choose = _given(free)
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            here, again = self.run(choose), self.run(choose)
            self.run(choose, self.windows[:1])
            values = params.constrain(torch.cat([x.flatten() for x in free.values()])[None])
            for name in own.priors:
                if not torch.allclose(here.used[name], values[name], rtol=1e-9, atol=0):
                    _refuse_computed(name)
            if list(here.values) != list(free):
                _refuse_changing()
            for name, x in free.items():
                if not torch.allclose(here.values[name], values[name][0].to(x), rtol=1e-9, atol=0):
                    _refuse(
                        f"the support of {name!r} depends on another latent",
                        "Sample it on a fixed range, and rescale it.",
                    )
            for name in here.sites:
                if not torch.allclose(here.term(name), again.term(name), equal_nan=True):
                    _refuse(
                        f"the density of {name!r} differs between two runs at the same latents",
                        "Draw random numbers with pyro.sample alone.",
                    )
            for name in first.sites:
                if not first.term(name).isfinite():
                    _refuse(
                        f"the density of {name!r} is not finite at the priors' medians, the start",
                        "State a hard limit as a prior's support, and keep factors smooth.",
                    )


class _Run(PlaceLatents):
    """Sets the latents, and stands in for the recordings."""

    def __init__(self, choose: Choice, model: Any, windows: Windows) -> None:
        super().__init__(choose)
        self._model, self._windows = model, windows
        self.sites: dict[str, Site] = {}
        self.conditioned: set[str] = set()
        #: The values that the likelihood would have been given.
        self.used: Any = None

    def term(self, name: str, shift: Tensor | None = None) -> Tensor:
        """A site's log density, which for a latent is in unconstrained space."""
        site = self.sites[name]
        with validation(False), solving(), Float64():
            if name not in self.values:
                score(site, self)
                return site["log_prob"].sum()
            free = self.unconstrained[name]
            shift = torch.zeros_like(free) if shift is None else shift
            return shifted_log_prob(site["fn"], self.transforms[name], free, shift).sum()

    def _pyro_sample(self, msg: Site) -> None:
        name, fn = msg["name"], msg["fn"]
        if site_is_subsample(msg):
            size = fn.subsample_size if msg["value"] is None else len(msg["value"])
            if size is not None and size < fn.size:
                _refuse(f"the plate {name!r} is subsampled", "Remove subsample_size.")
            return
        if msg["is_observed"] and not isinstance(msg["value"], Tensor):
            check_data(msg)
        if msg["value"] is None and fn.support.is_discrete:
            _refuse(f"the latent {name!r} is discrete", "Sum it out, as MixtureSameFamily does.")
        weighted = msg["mask"] is not None or isinstance(msg["scale"], Tensor) or msg["scale"] != 1
        if weighted and not msg["is_observed"]:
            _refuse(f"the latent {name!r} is scaled or masked", "Give it another prior instead.")
        super()._pyro_sample(msg)

    def _pyro_param(self, msg: Site) -> None:
        _refuse(f"{msg['name']!r} is a pyro.param", "Give it a prior, with pyro.sample.")

    def _pyro_recordings(self, msg: Site) -> None:
        model, values, windows = msg["args"]
        for handler in _PYRO_STACK[_PYRO_STACK.index(self) + 1 :]:
            if isinstance(handler, ConditionMessenger):
                self.conditioned |= _data_of(handler).keys()
            elif not isinstance(handler, TraceMessenger):
                _refuse_handler(handler, "the recordings")
        if model is not self._model or windows is not self._windows or self.used is not None:
            _refuse(
                "the model changes, subsamples or repeats its windows",
                "Call super().__call__ once, with the arguments as they came, and change the data "
                "before fit.",
            )
        self.used, msg["value"], msg["done"] = values, False, True


def _prior_of(site: Site, transform: Transform) -> Prior:
    try:
        loc, scale = (x.double().clone() for x in marginals(site["fn"], transform))
    except NotImplementedError:
        _refuse(f"the prior of {site['name']!r} cannot be drawn from", "Give it a proper one.")
    return Prior(loc, scale, transform, exact=False)


def _given(free: Values) -> Choice:
    def choose(site: Site, transform: Transform) -> Tensor:
        x = free.get(site["name"])
        if x is None or x.shape != transform.inverse_shape(site["fn"].shape()):
            _refuse_changing()
        return x

    return choose


def _data_of(handler: ConditionMessenger) -> Mapping[str, Tensor]:
    if isinstance(handler.data, poutine.Trace):
        return {site["name"]: site["value"] for site in sample_sites(handler.data)}
    return handler.data


def _refuse(cause: str, remedy: str) -> NoReturn:
    raise ValueError(f"fit cannot honour this program: {cause}. {remedy} {_OTHERWISE}")


def _refuse_handler(handler: Any, around: str) -> NoReturn:
    _refuse(
        f"there is a {type(handler).__name__} around {around}",
        "Only poutine.condition may stand there. To leave frames out, set them to NaN.",
    )


def _refuse_computed(name: str) -> NoReturn:
    _refuse(
        f"the value of {name!r} is computed, and neither sampled nor constant",
        "Sample it, and tie it to the other latents with an observed site or pyro.factor.",
    )


def _refuse_changing() -> NoReturn:
    _refuse(
        "the model's latents differ between runs",
        "Sample the same sites, in shapes that do not depend on the windows.",
    )
