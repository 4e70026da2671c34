"""From recordings to a posterior. `_fit_least_squares` takes the steps in order.

1. `split` holds some of the recordings back, and cuts the rest into short windows.
2. The model turns the windows into a least-squares problem. Its loss is the negative log-likelihood
   of the windows, each with its starting state fitted away.
3. `train` solves that problem for each member of the guide, and puts a Gaussian about each.
4. `sample_weights`, if a kernel is asked for, runs chains from that Gaussian.
5. `recalibrate` forecasts what was held back, and sets the width of the error bars.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import asdict, replace
from typing import Any, cast

import numpy as np
import torch
import xarray as xr
from pyro import poutine
from pyro.infer.autoguide import AutoDelta

from ..data.recordings import joined
from ..density.model import torch_seed
from ..guides import point
from ..guides.ensemble import AutoEnsemble
from ..guides.laplace import AutoLaplace
from ..guides.members import MemberGuide
from ..guides.mixture import Mixture
from ..models.learned.model import LearnedModel
from ..models.learned.program import Program, in_context, learned_model
from ..ode.context import solving
from ..runtime.checkpoint import Checkpoint
from ..runtime.devices import CPU, checked_device
from ..runtime.limits import check_count
from ..runtime.long_run import LongRun
from ..runtime.process import exclusive
from .chains import ChainCounts, sample_weights
from .checkpoints import resume
from .groups import GROUP, Groups
from .limits import check_frames, check_room
from .misfit import warn_of_misfit
from .paper.training import fit_paper
from .posterior import Posterior
from .recalibration import POINT, Recalibration, recalibrate
from .split import split
from .training import train

# The shares of a time budget by which the guide is fitted, with no chains to follow and with them,
# and by which the chains end. With more, the recalibration would have no time left.
_GUIDE, _GUIDE_BEFORE_CHAINS, _CHAINS = 0.6, 0.3, 0.8


def fit(
    model: LearnedModel | Callable,
    data: xr.Dataset | Sequence[xr.Dataset],
    *,
    guide: MemberGuide | AutoDelta | None = None,
    kernel: str | None = None,
    preset: str | None = None,
    num_chains: int = 4,
    num_samples: int = 200,
    warmup_steps: int = 50,
    time_budget: float | None = None,
    recalibrate_forecasts: bool = True,
    seed: int = 0,
    checkpoint: str | os.PathLike | None = None,
    executor: Executor | None = None,
    group_size: int | None = None,
    device: str | torch.device = "cpu",
    progress: bool = True,
) -> Posterior:
    """Learn a model from recorded motion.

    Training is Levenberg–Marquardt on a Kalman filter's innovations, and stops by itself. Part of
    the data is held back, and forecasts of it set the width of the error bars: see
    :attr:`Posterior.recalibration`.

    Ctrl-C ends training, and returns the fit so far with a warning and ``info["interrupted"]`` set.

    :param data: Recordings, or a list of them, such as each trial so far.
    :param guide: An :class:`AutoLaplace` (the default), :class:`AutoEnsemble` or :class:`AutoSWAG`
        of this model. It is trained afresh, in place. Pyro's ``AutoDelta``, which is the default
        for a :class:`CHNNOU`, gives a point estimate: fitted on all the data, with no spread.
    :param kernel: ``"solmc"`` samples the weights instead, starting from the default fit. This is
        for small networks and few windows. :attr:`Posterior.info` then has the worst ESS and
        R-hat of predictions.
    :param preset: ``"paper"`` trains a :class:`CHNN` by the protocol of Gruver et al. (2021)
        instead: AdamW for a fixed number of epochs, with no recalibration. Their network is
        ``hidden=(256, 256, 256)``. With no guide it gives one network.
    :param num_chains: For ``kernel``, as in :func:`sample`; so are ``num_samples`` and
        ``warmup_steps``.
    :param time_budget: About the most seconds that the whole call takes. Training and the chains
        stop early. If the least of each takes longer, a warning says so. A fit that it cuts short
        is not repeatable.
    :param recalibrate_forecasts: If false, all the data are fitted and the posterior is used as is.
    :param checkpoint: A file in which the fit keeps its progress. The same call goes on from it, to
        the result of an unbroken fit. The file of another fit is refused.
    :param executor: Runs the members or chains in other processes. Of a Dask client, give
        ``client.get_executor()``.
    :param group_size: The most chains, or networks of the paper's preset, in one batch. Left out,
        it is the checkpoint's, or 10, or 1 with an executor. Other fits do not depend on it.
    :param device: ``"cuda"`` multiplies the Jacobians on a GPU, which helps only a large network.
    """
    place = checked_device(device, here=executor is None)
    _check_options(preset, kernel, time_budget, place)
    counts = ChainCounts(num_chains, num_samples, warmup_steps) if kernel else None
    check_count("seed", seed, 0)
    data = joined(data, "data") if isinstance(data, list | tuple) else cast(xr.Dataset, data)
    check_frames(data, "data")
    saved = Checkpoint(checkpoint, "fit")
    run = LongRun(saved, executor=executor, progress=progress, time_budget=time_budget)
    if group_size is None:
        group_size = saved.recorded("group_size") or (GROUP if executor is None else 1)
    check_count("group_size", group_size, 1)
    groups = Groups(run, guide._size if isinstance(guide, MemberGuide) else 1, group_size, place)
    with exclusive():
        learned: LearnedModel = learned_model(model)
        whole = in_context(model)
        if preset:
            if "priors" in learned._settings or whole is not learned:
                raise ValueError(
                    "The paper's preset minimises an absolute error, and so has no use for priors "
                    "or conditions. Leave out those, or the preset."
                )
            if learned._actuators:
                raise ValueError(
                    "The paper's preset has no inputs. Leave it out for a driven model."
                )
            return fit_paper(learned, data, guide=guide, seed=seed, groups=groups)
        guide = _checked_guide(model, guide, kernel)
        return _fit_least_squares(whole, data, guide, counts, groups, seed, recalibrate_forecasts)


def _fit_least_squares(
    whole: Callable,
    data: xr.Dataset,
    given: MemberGuide | AutoDelta,
    counts: ChainCounts | None,
    groups: Groups,
    seed: int,
    recalibrate_forecasts: bool,
) -> Posterior:
    run, rng, is_point = groups.run, np.random.default_rng(seed), isinstance(given, AutoDelta)
    model = learned_model(whole)
    guide = given if isinstance(given, MemberGuide) else AutoLaplace(whole)
    gaussians = not (is_point or isinstance(guide, AutoEnsemble))
    of_chains = replace(groups, total=counts.num_chains) if counts else groups
    info: dict[str, Any] = {"method": "solmc" if counts else type(given).__name__, "seed": seed}
    info |= {"group_size": of_chains.size, "num_members": guide._size}

    recordings = split(model, data, check=recalibrate_forecasts and not is_point)
    program = Program(whole, recordings.windows)
    params = program.params
    guide._start_afresh(whole)
    with torch_seed(rng), poutine.block(), torch.no_grad():
        problem = model._least_squares(program, torch.default_generator, network=False)
        problem = replace(problem, device=groups.device)
        check_room(params, guide, gaussians, counts)
        settings = {name: x for name, x in info.items() if counts or name != "group_size"}
        resume(run, model, recordings, settings | (asdict(counts) if counts else {}), program)

        share = _GUIDE_BEFORE_CHAINS if counts else _GUIDE
        trained = train(guide, problem, groups, gaussians=gaussians, share=share)
        mixture, chains, windows = _snapshot(guide), None, trained.windows
        if counts and not run.interrupted:
            chains = sample_weights(program, trained, mixture, counts, rng, of_chains, _CHAINS)
        if chains:
            draws = chains.draws.flatten(0, 1)
            mixture = Mixture(draws[torch.randperm(len(draws))], None)

        recalibration = POINT if is_point else Recalibration()
        if isinstance(given, AutoDelta):
            values = {name: x[0] for name, x in params.constrain(mixture.loc.clone()).items()}
            with solving(route="torch"):
                point.place(given, values, windows[:1].head(1))
        else:
            lost = "The fit was interrupted. Its error bars are not recalibrated."
            with run.interruptible(lambda: lost), run.budget.part("recalibration"):
                recalibration = recalibrate(params, mixture, recordings)
        if mixture.gaussians is not None:
            trained.recalibrated(guide, recalibration.weights)
            mixture = _snapshot(guide)

    if trained.stopped_by != "interrupt":
        warn_of_misfit(params, mixture.loc[:1], windows, hurried=trained.stopped_by == "time")
    if not run.interrupted:
        run.budget.warn_if_overspent(
            "Give fewer data, members or unknowns, or recalibrate_forecasts=False."
        )
    info |= chains.verdict if chains else {"method": type(given).__name__}
    info |= {"num_members": guide.num_members, "dropped_members": len(guide.dropped)}
    info |= {"windows": len(windows), "iterations": trained.iterations}
    info |= run.report(trained.stopped_by)
    return Posterior(
        model,
        None if chains else given,
        mixture,
        chains,
        recordings.windows.every(trained.stride),
        recalibration,
        info,
        params=params,
    )


def _check_options(
    preset: str | None, kernel: str | None, time_budget: float | None, device: torch.device
) -> None:
    for name, value, known in (("preset", preset, "paper"), ("kernel", kernel, "solmc")):
        if value not in (None, known):
            raise ValueError(f"{name} is {value!r}; fit has only {known!r}.")
    if preset and (kernel is not None or time_budget is not None or device != CPU):
        raise ValueError(
            "The paper's preset trains for a fixed number of epochs, on the CPU. Leave out kernel, "
            "time_budget and device, or the preset."
        )


def _checked_guide(
    model: Callable, guide: MemberGuide | AutoDelta | None, kernel: str | None
) -> MemberGuide | AutoDelta:
    if guide is None:
        return (
            AutoDelta(model)
            if learned_model(model)._point_by_default and not kernel
            else AutoLaplace(model)
        )
    if kernel is not None:
        raise ValueError("Give a guide or a kernel, not both.")
    if not isinstance(guide, MemberGuide | AutoDelta):
        raise TypeError(
            f"guide is a {type(guide).__name__}; fit trains an AutoLaplace, AutoEnsemble, "
            "AutoSWAG or AutoDelta. Train other guides with SVI, on model.prepare(data)."
        )
    if (guide._target[0] if isinstance(guide, MemberGuide) else point.model_of(guide)) is not model:
        raise ValueError("guide was made for another model. Make it from the one that is fitted.")
    return guide


def _snapshot(guide: MemberGuide) -> Mixture:
    posterior = guide.get_posterior()
    return Mixture(posterior.loc.detach().clone(), posterior.gaussians)
