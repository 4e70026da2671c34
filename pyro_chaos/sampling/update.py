"""From a posterior to that for more data, without starting again."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.stats import norm

from ..density.model import ModelDensity
from ..density.prior import improper_site
from ..mcmc.kernels import checked_options
from ..mcmc.smc.options import SMCOptions
from ..mcmc.starts.missed import review_modes
from ..mcmc.starts.search import POOL
from ..ode.context import solving
from ..results.tree import ArviZData, groups_of
from ..runtime.caller import warn_user
from ..runtime.interrupts import stoppable
from ..runtime.threads import serial_blas
from .call import Call, Sampled
from .earlier import Unrelated, earlier_density
from .particles import Origin, run_particles

# The chance of a false alarm of conflict, for a Gaussian posterior and any amount of new data.
_FALSE_ALARMS = 1e-4


def update(
    result: ArviZData,
    model: Callable,
    *args: Any,
    model_kwargs: Mapping[str, Any] | None = None,
    seed: int | None = None,
    kernel_options: Mapping[str, Any] | None = None,
    route: str = "auto",
    num_cores: int | None = None,
    executor: Executor | None = None,
    checkpoint: str | os.PathLike | None = None,
    progress: bool = True,
    dims: Mapping[str, Sequence[str]] | None = None,
    coords: Mapping[str, Any] | None = None,
    log_likelihood: bool | None = None,
    posterior_predictive: bool = False,
    all_sites: bool = False,
    prior: bool | int = False,
) -> ArviZData:
    """Take ``result`` to the posterior of ``model(*args, **model_kwargs)``, which has more data.

    The arguments hold all the data so far, the new appended to the old. The draws of ``result`` are
    tempered from the old density to the new one by SMC, which costs far less than a new run.

    It warns and starts again from the prior if the new data contradict the old, if ``result``
    weighs the modes wrongly, or if it is not of this model with the first rows of these arguments.

    :param result: From :func:`sample` with any kernel, from ``update`` or from :func:`to_arviz`.
    :param kernel_options: Those of ``kernel="smc"``. The other options are those of :func:`sample`.
    :return: As many draws, as from ``kernel="smc"``. ``attrs["log_evidence"]`` is that of all the
        data, or NaN if ``result`` had none. ``attrs["log_evidence_change"]`` is the log predictive
        density of the new data, and is missing if the run started again.
    """
    groups = groups_of(result) if hasattr(result, "groups") else {}
    if not {"chain", "draw"} <= set(getattr(groups.get("posterior"), "dims", ())):
        raise TypeError(
            "update takes an earlier result with a posterior first, and then the model and its "
            f"arguments, but got {type(result).__name__}."
        )
    options = checked_options("smc", SMCOptions, kernel_options or {})
    call = Call(
        *(model, args, model_kwargs),
        route=route,
        num_cores=num_cores,
        executor=executor,
        checkpoint=checkpoint,
        progress=progress,
        dims=dims,
        coords=coords,
        log_likelihood=log_likelihood,
        posterior_predictive=posterior_predictive,
        all_sites=all_sites,
        prior=prior,
    )
    attrs = {**groups["posterior"].attrs, **result.attrs}
    draws = groups["posterior"].sizes["chain"] * groups["posterior"].sizes["draw"]
    with call.seeded(seed):
        with solving(route=route):
            density = call.density()
            sampled = _updated(call, density, options, draws, groups, attrs)
        return call.result(density, sampled)


def _updated(
    call: Call,
    density: ModelDensity,
    options: SMCOptions,
    draws: int,
    groups: Mapping[str, Any],
    attrs: Mapping[str, Any],
) -> Sampled:
    try:
        evidence = (float(attrs.get(key, math.nan)) for key in ("log_evidence", "log_evidence_se"))
        origin = Origin(*earlier_density(groups, attrs, density), *evidence)
    except Unrelated as reason:
        warn_user(f"The update starts again from the prior, because {reason}.", UserWarning)
        return run_particles(call, density, options, draws)
    sampled = run_particles(call, density, options, draws, origin)
    doubt, gradients = _doubt(call, density, origin.xs, sampled)
    if doubt is None:
        spent = {"warmup_gradients": sampled.attrs["warmup_gradients"] + gradients}
        return replace(sampled, attrs={**sampled.attrs, **spent})
    again = improper_site(density) is None
    warn_user(doubt + " The update starts again from the prior." * again, UserWarning)
    return run_particles(call.without_checkpoint(), density, options, draws) if again else sampled


def _doubt(
    call: Call, density: ModelDensity, old: np.ndarray, sampled: Sampled
) -> tuple[str | None, int]:
    """Why the old draws are not to be trusted, if so, and the gradients that looking cost."""
    new, gradients = sampled.xs[0], 0
    # After a long move, the old draws may lack a mode that the new data favour.
    if (conflict := _shift(density, old, new)) is None:
        with stoppable(), serial_blas():
            pool = density.starts(POOL, call.rng)
            missed, misweighted, gradients = review_modes(sampled.potential, new, pool, call.rng)
        if misweighted:
            mass, drawn = misweighted
            return (
                f"The old draws misjudge the weights of the modes: one has about {mass:.0%} of the "
                f"mass, and got {drawn:.0%} of the new draws from them. Weigh modes with "
                "kernel='smc' and more draws, which needs proper priors."
            ), gradients
        if missed is None:
            return None, gradients
        name, _ = _furthest(density, _distances(missed, new))
        conflict = f"they favour a mode that the old draws lack, with another value of '{name}'"
    return (
        f"The new data contradict the old: {conflict}. Check them, and whether the system has "
        "changed."
    ), gradients


def _shift(density: ModelDensity, old: np.ndarray, new: np.ndarray) -> str | None:
    """If data come from the model, the posterior's centre moves less than a draw would lie off."""
    centre = np.median(new, axis=0)
    # A long tail or a light mode is far in standard deviations, yet has draws of its own.
    beyond = np.minimum((old < centre).sum(0), (old > centre).sum(0)) <= 2
    name, shift = _furthest(density, _distances(centre, old) * beyond)
    if shift < norm.isf(_FALSE_ALARMS / 2 / density.size):
        return None
    return f"they move '{name}' by {shift:.1f} standard deviations"


def _distances(point: np.ndarray, xs: np.ndarray) -> np.ndarray:
    return np.abs(point - xs.mean(0)) / np.maximum(xs.std(0), 1e-300)


def _furthest(density: ModelDensity, distances: np.ndarray) -> tuple[str, float]:
    names = [name for name, shape in density.shapes.items() for _ in range(shape.numel())]
    return names[distances.argmax()], distances.max()
