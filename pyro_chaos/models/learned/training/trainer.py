"""The second-order trainer that `fit` uses, whatever the guide.

It fits a few frames before all of them, and adds the network only if the rest of the model misfits.
A step makes a new `Progress` and changes no other, so training can stop anywhere and go on.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....optim.marquardt import descend, factorise, share_determined, solve
from ...scales import NOISE_FLOOR
from ..filtering.starts import screened
from ..parameterisation import Parameterisation
from ..process_noise import GROWTH, SIZE, Noise
from .curvature import Linearised, excess_variance, needs_network
from .noise import FOR_NOISE, fit_noise
from .problem import Problem

# The residuals of the early stages, and the most of exact data, which cost far more and need fewer.
_FEW, _EXACT = 4000, 24_000
# A member is done when an iteration gains less than this, in nats a residual. With a network, whose
# valleys are long, it must gain less than a third of that, twice running.
_TOLERANCE, _EARLY_TOLERANCE = 5e-4, 1e-2
# Residuals × unknowns, summed over a stage's iterations: about a minute.
_WORK = 5e8


class Member(NamedTuple):
    """
    :param determined: The number of unknowns that the data determine.
    :param loss: The mean negative log-likelihood of a residual.
    :param share: Of the residuals, that the process noise accounts for.
    :param calm: The iterations running that have gained little.
    """

    flat: Tensor
    seed: int
    determined: float = 0.0
    loss: float = math.inf
    share: float = 0.0
    damping: float = 1e-2
    calm: int = 0


#: Gives a function's result for each of the members, which may be sent elsewhere for it.
Each = Callable[[Callable[[Member], Member], list[Member]], Sequence[Member]]


@dataclass(frozen=True)
class Progress:
    """
    :param residuals: The most that this stage takes.
    :param excess: If the members are randomised, the `excess_variance` that they are given.
    :param losses: The least loss after each iteration of this stage.
    :param stopped_by: Why this stage has ended, if it has.
    :param stride: The windows have one frame in so many of those that were given.
    """

    problem: Problem
    members: list[Member]
    residuals: int = _FEW
    excess: float | None = None
    losses: Sequence[float] = ()
    iterations: int = 0
    stopped_by: str | None = None
    finished: bool = False
    stride: int = 1

    @property
    def best(self) -> Member:
        return min(self.members, key=lambda member: member.loss)

    @property
    def whole(self) -> bool:
        return self.residuals > _FEW

    @property
    def stage(self) -> Problem:
        return self.problem.thinned(self.residuals)

    def state(self) -> dict[str, Any]:
        names = "guess", "seen", "level", "branches"
        changed = {name: getattr(self.problem.windows, name) for name in names}
        return vars(self) | {"problem": (self.problem.network, changed, self.problem.lost)}

    def restored(self, state: dict[str, Any]) -> "Progress":
        network, changed, *lost = state["problem"]
        windows = replace(self.problem.windows.every(state.get("stride", 1)), **changed)
        problem = replace(self.problem, network=network, windows=windows, lost=tuple(*lost))
        members = [Member(*member) for member in state["members"]]
        return replace(Progress(**state), problem=problem, members=members)


@dataclass(frozen=True)
class Trainer:
    """Finds each member's mode by Levenberg–Marquardt, with the scales set by their evidence.

    :param randomise: Whether, in a last stage, each member's loss is perturbed so that its mode is
        about a draw from the posterior. Otherwise members that find the same mode coincide.
    """

    members: int
    randomise: bool
    each: Each

    def begin(self, problem: Problem, seed: int) -> Progress:
        """With so much process noise that the fit is a regression on accelerations."""
        params, problem = problem.params, replace(problem, network=False)
        given = {k: x for k, x in params.start().items() if k in params.priors}
        start = {name: params.priors[name].transform.inv(x) for name, x in given.items()}
        flat = torch.cat([start.get(k, p.loc).flatten() for k, p in params.priors.items()])
        # A filter that is lost among branches does not find its way back.
        process = 1.0 if 2 * problem.windows.partial.sum() > len(problem.windows) else 0.1
        member = _noisier(params, Member(flat[None], seed), process, 0.003)
        problem = problem.on_branches(member.flat)
        windows = screened(problem.filter, params.constrain(member.flat), problem.windows)
        now = Progress(replace(problem, windows=windows).on_branches(member.flat), [member])
        return self._with_network(now) if params.needs_network else now

    def step(self, now: Progress) -> Progress:
        """One iteration of each member that is not done, or the choice of the next stage."""
        if now.stopped_by is not None:
            return self._next(now)
        problem, patience = now.stage, 1 + now.problem.network
        iterate = partial(_iterate, problem, now.whole, now.excess)
        moved = iter(self.each(iterate, [each for each in now.members if each.calm < patience]))
        members = [next(moved) if each.calm < patience else each for each in now.members]
        work = problem.residuals * int(problem.free.sum()) * len(members) ** 0.5
        losses = [*now.losses, min(each.loss for each in members)]
        spent = "iterations" if len(losses) >= min(max(_WORK / max(work, 1), 10), 100) else None
        ended = "convergence" if all(each.calm >= patience for each in members) else spent
        done = now.iterations + 1
        now = replace(now, members=members, losses=losses, iterations=done, stopped_by=ended)
        chosen = now.problem.on_branches(now.best.flat) if now.excess is None else now.problem
        if chosen.lost == now.problem.lost and chosen.windows.guess.equal(
            now.problem.windows.guess
        ):
            return now
        return replace(now, problem=chosen, members=_restless(now), stopped_by=spent)

    def cut_short(self, now: Progress, reason: str) -> Progress:
        """The end of training. Members that were still to be randomised get one iteration."""
        now = self._branched(replace(now, stopped_by=reason, finished=True))
        if not now.problem.network:
            now = replace(now, members=[_without_network(now.problem, x) for x in now.members])
        if self.randomise and now.excess is None:
            now = self.step(replace(now, excess=0.0, stopped_by=None, members=_restless(now)))
        return replace(now, stopped_by=reason)

    def _next(self, now: Progress) -> Progress:
        problem, params, best = now.problem, now.problem.params, now.best
        if now.excess is not None:
            return replace(now, finished=True)
        new = replace(now, members=_restless(now), losses=(), stopped_by=None)
        if now.stride == 1 and not now.whole and (stride := _stride(problem, best)) > 1:
            problem = replace(problem, windows=problem.windows.every(stride))
            # What the dense frames gave is biased, and a log that has sunk would not come back.
            again = self.begin(problem, now.members[0].seed)
            return replace(again, iterations=now.iterations, stride=stride)
        if not problem.network and needs_network(now.stage, best.flat, best.share):
            return self._with_network(new)
        if not now.whole:
            # What a few frames could not tell from measurement noise, all of them may.
            least = float(params.constrain(best.flat)["noise"]) / params.scales.length
            members = [_noisier(params, each, least) for each in new.members]
            most = _EXACT if (exact := least < 10 * NOISE_FLOOR) else problem.residuals + _FEW
            problem = problem.readied(best.flat, exact)
            return replace(new, problem=problem, members=members, residuals=most)
        if not problem.network:
            now, new = (
                replace(each, members=[_without_network(problem, best)]) for each in (now, new)
            )
        if not self.randomise:
            return self._branched(replace(now, finished=True))
        excess = excess_variance(now.stage, best.share, best.determined)
        return self._branched(replace(new, members=_restless(new), excess=excess))

    def _branched(self, now: Progress) -> Progress:
        """Until they have networks or losses of their own, the members are one."""
        first, more = now.members[0], range(len(now.members), self.members)
        return replace(
            now, members=now.members + [first._replace(seed=first.seed + k) for k in more]
        )

    def _with_network(self, now: Progress) -> Progress:
        """Each member's hidden layers are drawn from their prior, and exert no force yet."""
        problem, members = replace(now.problem, network=True), []
        for member in self._branched(now).members:
            generator = torch.Generator().manual_seed(member.seed)
            draws = torch.randn(member.flat.shape, generator=generator, dtype=torch.float64)
            flat = member.flat + problem.inner * problem.params.gaussians(member.flat)[1] * draws
            members.append(member._replace(flat=flat, damping=1e-2))
        return replace(now, problem=problem, members=members)


def _stride(problem: Problem, member: Member) -> int:
    """That of `Noise.spacing`, but so that a short window keeps frames enough to fit."""
    params, windows = problem.params, problem.windows
    spacing = Noise.of(params.constrain(member.flat), params).spacing(params)
    return min(round(spacing / windows.interval), windows.num_frames // 16)


def _restless(now: Progress) -> list[Member]:
    return [member._replace(calm=0) for member in now.members]


def _noisier(
    params: Parameterisation, member: Member, process: float, measured: float = 0
) -> Member:
    """With at least these shares of the motion's size as noise. From too little, process noise
    cannot grow, and measurement noise stays where it takes many frames for glitches."""
    flat, (length, time) = member.flat.clone(), (params.scales.length, params.scales.time)
    least = dict.fromkeys((SIZE, GROWTH), process * length / time**2)
    least |= {"noise": measured * length, "velocity_noise": 10 * measured * length / time}
    for name, size in least.items():
        if size and name in params.priors and params.priors[name].given is None:
            flat[:, params.slices[name]].clamp_(min=math.log(size))
    return member._replace(flat=flat)


def _without_network(problem: Problem, member: Member) -> Member:
    params = problem.params
    off = params.constrain(member.flat)["noise"] * params.OFF / params.scales.length
    return member._replace(
        flat=member.flat.where(~problem.mask(params.amplitude), off.log()), calm=0
    )


def _iterate(problem: Problem, whole: bool, excess: float | None, member: Member) -> Member:
    flat, absorbed = member.flat, min(member.determined / max(problem.residuals, 1), 0.9)
    noise = None
    if excess is None:
        flat = problem.refit_variance(flat) if whole else flat
        some = problem.thinned(FOR_NOISE if whole else _FEW // 2)
        noise = fit_noise(some, flat, absorbed, near=whole and not problem.network)
        flat = noise.flat
    near = Linearised(problem, flat, None if excess is None else (member.seed, excess))
    factor = factorise(near.curvature(), 1.0)
    determined = share_determined(factor)
    gradient = near.objective().gradient(near.origin, near.misfit)
    newton = solve(factor, gradient)
    if problem.network and excess is None:
        near.rescale(near.origin - near.scale * newton, determined)
    # Damping is kept in proportion to the curvature, which grows as the noise estimate falls.
    curvature = near.curvature()
    unit = curvature.diagonal(0, 1, 2).mean(-1, keepdim=True) / 10
    free, gain, change = descend(near.objective(), curvature, member.damping * unit)
    share, known = noise.share if noise else member.share, float(determined.sum())
    # A network's misfit widens the error bars, and a gain counts for as much less.
    wider = 1 + problem.network * excess_variance(problem, share, known)
    enough = 1 + near.count * min(_TOLERANCE * wider if whole else math.inf, _EARLY_TOLERANCE)
    enough /= 1 + 2 * problem.network
    # A step that was only too timid gains little too.
    timid = change < 1 / 2 and (gradient * newton).sum() / 2 > enough
    return Member(
        near.whole(free),
        member.seed,
        known,
        float(near.misfit.loss.sum().nan_to_num(math.inf)) / near.count,
        share,
        min(max(member.damping * float(change), 1e-18), 1e3),
        (member.calm + 1) * bool(gain < enough and not timid),
    )
