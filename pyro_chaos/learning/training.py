"""Training a guide: its members to their modes, and then the covariance about each."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ..guides.iterates import sgd_iterates
from ..guides.members import MemberGuide
from ..models.learned.parameterisation import Values
from ..models.learned.process_noise import GROWTH, SIZE
from ..models.learned.training.curvature import excess_variance
from ..models.learned.training.gauss_newton import GaussNewton
from ..models.learned.training.problem import Problem
from ..models.learned.training.trainer import Member, Progress, Trainer
from ..models.windows import Windows
from ..ode.context import solving
from ..runtime.caller import warn_user
from .groups import Groups

# What the Gaussians cost, in iterations.
_COST_OF_GAUSSIANS = 2.0


@dataclass(frozen=True)
class Trained:
    """
    :param windows: Those that were fitted.
    :param excess: The best member's `excess_variance`.
    :param stride: They have one frame in so many of those that were given.
    :param unheld: As in `GaussNewton`, for each member that has a Gaussian.
    """

    windows: Windows
    iterations: int
    stopped_by: str | None
    excess: float
    stride: int
    unheld: Tensor | None

    def recalibrated(self, guide: MemberGuide, factor: float) -> None:
        """Scale a guide's Gaussians. Beside a network, which can stand in for a wrong mass, good
        forecasts do not vouch for the masses, and so do not narrow them."""
        guide._spread.mul_(factor)
        if self.unheld is not None:
            guide._root[..., : self.unheld.shape[-1]] = self.unheld / min(factor, 1)


def train(
    guide: MemberGuide, problem: Problem, groups: Groups, *, gaussians: bool, share: float
) -> Trained:
    """Trains the guide in place, with torch's global generator, by this share of the time budget.

    It takes at least one iteration. Ctrl-C ends training, and a second one is raised.
    """
    run, budget = groups.run, groups.run.budget
    trainer = Trainer(guide._size, guide._randomised, groups.each)
    now = trainer.begin(problem, int(torch.randint(2**31, ())))
    if "trainer" in run.saved:
        now = now.restored(run.saved["trainer"])
    elif "starts" in run.saved:
        now = _from_starts(now, run.saved["starts"], guide._size)

    def state() -> dict:
        return {"trainer": now.state()}

    def so_far() -> str | None:
        if not now.iterations:
            return None
        return (
            f"The fit was interrupted. The result is that of {now.iterations} iterations. Its "
            "error bars are now being set, which Ctrl-C again gives up."
        )

    with run.interruptible(so_far):
        with run.phase("Training", "step", done=now.iterations, state=state):
            while not now.finished:
                began, done = budget.spent, now.iterations
                now = trainer.step(now)
                needed = (budget.spent - began) * (1 + gaussians * _COST_OF_GAUSSIANS)
                if not now.finished and budget.left(share) < needed:
                    run.stop("time")
                    now = trainer.cut_short(now, "time")
                noise = float(problem.params.constrain(now.best.flat)["noise"])
                run.advance(now.iterations - done, noise=f"{noise:.3g} m")
        with budget.part("the guide"):
            return _fill(guide, now, groups, gaussians)
    return _fill(guide, trainer.cut_short(now, "interrupt"), groups, gaussians)


def _from_starts(now: Progress, starts: Values, size: int) -> Progress:
    """Members with these unconstrained values, which were fitted with no process noise."""
    params, first = now.problem.params, now.members[0]
    flats = first.flat.repeat(len(starts["noise"]), 1)
    for name in {SIZE, GROWTH} & params.priors.keys():
        flats[:, params.slices[name]] = params.priors[name].loc
    for name, x in starts.items():
        flats[:, params.slices[name]] = x.reshape(len(flats), -1)
    network = params.out in starts
    kept = enumerate(flats[: size if network else 1].split(1))
    members = [Member(flat.clone(), first.seed + index) for index, flat in kept]
    return replace(now, problem=replace(now.problem, network=network), members=members)


def _fill(guide: MemberGuide, end: Progress, groups: Groups, gaussians: bool) -> Trained:
    members, problem, unheld = end.members, end.stage, None
    with solving(route="torch"):  # One frame shows the sites, and is not worth compiling for.
        guide._set_up((problem.windows[:1].head(1),), {})
    guide._place(torch.cat([member.flat for member in members]))
    # The loss is the log of the misfit, so this is 4.5 times the best member's.
    poor = torch.tensor([not member.loss < end.best.loss + 1.5 for member in members])
    if poor.any() and not poor.all():
        guide._drop(poor.nonzero().flatten(), "it fits the data far worse than the best")
    if gaussians:
        kept = [end.best if bad else member for member, bad in zip(members, poor, strict=True)]
        found = groups.each(partial(_gauss_newton, problem, guide._sgd_steps), kept)
        roots, iterates, on_ridge, columns = zip(*found, strict=True)
        unheld = torch.cat(columns)
        guide._set_covariance(torch.cat(roots), torch.cat(iterates, 1))
        if any(on_ridge):
            driven = problem.params.actuators
            forecasts = "under other inputs may be far off, so record inputs that vary more. Also,"
            warn_user(
                "The data do not determine the masses: others would give the same motion. "
                f"Forecasts {forecasts if driven else 'are not affected, but'} the error bars of "
                "the masses, the friction and the potential are too narrow. Use "
                "guide=AutoEnsemble(model) for those.",
                UserWarning,
            )
    excess = excess_variance(problem, end.best.share, end.best.determined)
    return Trained(problem.windows, end.iterations, end.stopped_by, excess, end.stride, unheld)


def _gauss_newton(problem: Problem, steps: int, member: Member) -> tuple:
    generator = torch.Generator().manual_seed(member.seed)
    found = GaussNewton(problem, member.flat, generator)
    iterates = sgd_iterates(member.flat, found.root, *found.gradients(), steps, generator)
    return found.root, iterates, found.on_ridge, found.unheld
