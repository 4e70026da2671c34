"""SOL-MC on a model's weights, in the coordinates that the fit's Gaussian makes round."""

import math
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..density.compiled import Potential, compile_potential
from ..guides.mixture import Mixture
from ..mcmc import metric
from ..mcmc.contract import MOST_CHAINS, MOST_DRAWS
from ..mcmc.solmc.kernel import SOLMCKernel
from ..mcmc.solmc.options import SOLMCOptions
from ..mcmc.stats import named, padded
from ..mcmc.target import Target
from ..models.learned.filtering.passes import filter_of, log_likelihood
from ..models.learned.parameterisation import Parameterisation
from ..models.learned.program import Program
from ..models.windows import Windows
from ..results.convergence import MIN_DRAWS, is_fixed, worst
from ..runtime.caller import warn_user
from ..runtime.interrupts import stoppable
from ..runtime.limits import check_count
from ..runtime.threads import available_cores, threads
from .groups import Groups
from .training import Trained

# Gradients a draw: about a quarter of a period of a round Gaussian.
_STEPS = 3
# The most that an axis is widened. With more, steps into the data's bound would be split often.
# With less, a size that the data do not call for would cross its prior slowly.
_WIDEST = 2.5
# Draws a round. Each round costs one gradient more, and is lost if the run stops within it.
_ROUND = 10


@dataclass(frozen=True)
class Chains:
    """Flat ``draws`` ``(chain, draw, unknown)``, their statistics, and how well they mixed."""

    draws: Tensor
    stats: dict[str, np.ndarray]
    verdict: dict[str, float]


@dataclass(frozen=True)
class ChainCounts:
    num_chains: int
    num_samples: int
    warmup_steps: int

    def __post_init__(self) -> None:
        check_count("num_chains", self.num_chains, 1, MOST_CHAINS)
        check_count("num_samples", self.num_samples, MIN_DRAWS, MOST_DRAWS)
        check_count("warmup_steps", self.warmup_steps, 0, MOST_DRAWS)


class _Progress(NamedTuple):
    """The draws made, the chains' states or else their starts, and the batches of draws kept.

    One assignment changes them all, so Ctrl-C cannot fall between them.
    """

    done: int
    chains: list
    batches: list

    def draws(self) -> list[np.ndarray]:
        return [np.concatenate(parts, 1) for parts in zip(*self.batches, strict=True)]


def sample_weights(
    program: Program,
    trained: Trained,
    gaussian: Mixture,
    counts: ChainCounts,
    rng: np.random.Generator,
    groups: Groups,
    share: float,
) -> Chains | None:
    """The draws by this share of the time budget, or None if they are too few to use.

    The chains go on in rounds. Between two, they can be saved or sent to another machine.
    """
    run, budget, chart = groups.run, groups.run.budget, _Chart(program.params, gaussian)
    warmup, length = counts.warmup_steps, counts.warmup_steps + counts.num_samples
    starts = rng.standard_normal((counts.num_chains, program.params.size))
    now = _Progress(0, list(zip(starts, rng.spawn(len(starts)), strict=True)), [])
    if saved := run.saved.get("chains"):
        done, chains, batches = saved["now"]
        now = _Progress(done, chains, [(xs, padded(rows)) for xs, rows in batches])
        vars(chart).update(saved["chart"])  # Another processor might not find it again exactly.

    def state() -> dict[str, Any]:
        joined = now._replace(batches=[now.draws()] if now.batches else [])
        return {"chains": {"now": joined, "chart": vars(chart)} if now.done else {}}

    def so_far() -> str:
        if now.done - warmup >= MIN_DRAWS:
            return f"The result has {now.done - warmup:,} of {counts.num_samples:,} draws a chain."
        return "The chains had too few draws, so the result is the Gaussian that they start from."

    # One function for every round, so that a worker compiles it once.
    advance = partial(_advance, _Density(program, trained, chart), warmup)
    # Under a budget, one draw shows how many there is time for.
    most = math.inf if budget.seconds == math.inf else float(budget.left(share) > 0)
    with (
        run.interruptible(lambda: f"The fit was interrupted. {so_far()}"),
        run.phase("Sampling", "draw", total=length, done=now.done, state=state),
    ):
        while now.done < length and most >= 1:
            began, warming = budget.spent, now.done < warmup
            count = int(min(_ROUND, most, (warmup if warming else length) - now.done))
            ends = groups.map(advance, [(count, group) for group in groups.split(now.chains)])
            states, xs, rows = zip(*chain.from_iterable(ends), strict=True)
            kept = [] if warming else [(np.array(xs), np.array(rows))]
            now = _Progress(now.done + count, list(states), now.batches + kept)
            run.advance(count)
            most = count * budget.left(share) / max(budget.spent - began, 1e-9)
        if now.done < length:
            run.stop("time")
            warn_user(f"The chains ran out of time. {so_far()}", UserWarning)
    if now.done - warmup < MIN_DRAWS:
        return None
    white, table = now.draws()
    draws, stats = chart(torch.tensor(white))[0], named(table)
    return Chains(draws, stats, _judge(program.params, trained.windows, draws, stats))


def _advance(density: "_Density", warmup: int, job: tuple[int, list]) -> list[tuple]:
    """Each chain's state, positions and statistics after so many more draws."""
    (count, chains), potential = job, density.potential

    def run(state: Any) -> tuple:
        target = Target(potential)
        if isinstance(state, dict):
            one = SOLMCKernel(target, options(state["scale"]), warmup, np.random.default_rng(0))
            one.restore(state)
        else:
            start, sds = _widened(target, state[0], density.scalars)
            one = SOLMCKernel(target, options(sds), warmup, deepcopy(state[1]))
            one.begin_with(one.first_tuning(metric.diagonal(sds), whitened=True), start)
        with np.errstate(all="ignore"):
            batch = one.advance(count)
        return one.state(), *batch

    def options(sds: np.ndarray) -> SOLMCOptions:
        return SOLMCOptions(metric=sds**2, num_steps=_STEPS, target_accept_prob=0.85)

    cores = min(len(chains), available_cores()) if potential.route == "compiled" else 0
    with stoppable(), threads(cores) as each:
        return list(each(run, chains))


def _widened(target: Target, start: np.ndarray, axes: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """A start, and the posterior's sd along each axis, where that is more than the Gaussian's.

    The data bound some sizes only from above: process noise, friction or a network that they do not
    call for. The log of such a size spreads far beyond a Gaussian about the fit, and to one side.
    """
    start, sds = start.copy(), np.ones(len(start))
    while target(start)[0] == math.inf and start.any():
        start = start / 2 * (np.abs(start).max() > 0.1)
    for axis in axes:
        # A Gaussian rises by 2 nats at 2 sds. So its sd is a quarter of the stretch below that.
        found, move = {0: target(start)[0]}, np.eye(1, len(start), axis)[0]
        for way in (2, -2):
            for offset in range(way, 50 * way, way):
                found[offset] = target(start + offset * move)[0]
                if not found[offset] < min(found.values()) + 2:
                    break
        inside = [offset for offset, value in found.items() if value <= min(found.values()) + 2]
        if len(inside) > 2:
            start[axis] += np.median(inside)
            sds[axis] = min(len(inside) / 2, _WIDEST)
    return start, sds


class _Density:
    """The program's posterior in a chart, with the recordings' likelihood tempered.

    The temperature is the factor by which the fit widened its Gaussian for a misfit.
    """

    def __init__(self, program: Program, trained: Trained, chart: "_Chart") -> None:
        self._program, self._trained, self._chart = program, trained, chart
        params = program.params
        #: The axes of the sizes that the Gaussian may be too narrow for.
        sites = {params.amplitude, *params.BOUNDED, *(k for k in params.own if "noise" in k)}
        places = [place for name, place in params.slices.items() if name in sites]
        self.scalars = [axis for place in places for axis in range(place.start, place.stop)]

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "potential"}

    @cached_property
    def potential(self) -> Potential:
        program, found = self._program, filter_of(self._program.params)
        rows = found.rows(self._trained.windows)
        constants = program.remainder.constants if program.remainder else {}

        def potential(white: Tensor) -> Tensor:
            flat, log_det = self._chart(white)
            free = program.params.split(flat)
            run = program.run(lambda site, _: free[site["name"]])
            rest = sum(run.term(name) - constants.get(name, 0.0) for name in run.sites)
            recordings = log_likelihood(found, run.used, rows).sum()
            return -(recordings / (1 + self._trained.excess) + rest + log_det)

        return compile_potential(potential, np.zeros((1, program.params.size)))


class _Chart:
    """From coordinates in which the posterior is about a standard normal, to the flat latents."""

    def __init__(self, params: Parameterisation, gaussian: Mixture) -> None:
        laplace: Any = gaussian.gaussians
        self._mode, self._root = laplace.loc[0], laplace.scale_tril[0]
        # Weights that the data leave to their prior follow its scale, or they would form a funnel.
        self._follow, self._scale = torch.zeros_like(self._mode), torch.zeros_like(self._mode)
        if {params.out, params.amplitude} <= params.slices.keys():
            out, amplitude = params.slices[params.out], params.slices[params.amplitude]
            prior = params.priors[params.out].scale.flatten() * self._mode[amplitude].exp()
            self._follow[out] = (laplace.stddev[0, out] / prior).square().clamp(max=1)
            self._scale[amplitude] = 1

    def __call__(self, white: Tensor) -> tuple[Tensor, Tensor]:
        """The flat latents, and the log Jacobian up to a constant."""
        move = white @ self._root.T
        stretch = self._follow * (move @ self._scale).unsqueeze(-1)
        return (self._mode + move) * stretch.exp(), stretch.sum(-1)


def _judge(
    params: Parameterisation, windows: Windows, draws: Tensor, stats: dict[str, np.ndarray]
) -> dict[str, float]:
    """ESS and R-hat of predicted accelerations. A network's weights need not mix for these to."""
    states = windows.thinned(8).guess.movedim(0, -1)

    def predicted(flat: Tensor) -> Tensor:
        at = (x.expand(len(flat), *x.shape) for x in states)
        return params.dynamics_at(flat).acceleration(*at)

    ends = torch.cat([predicted(part) for part in draws.flatten(0, 1).split(1500)])
    series = ends.reshape(*draws.shape[:2], -1).permute(2, 0, 1).numpy()
    found = worst({str(index): x for index, x in enumerate(series) if not is_fixed(x)})
    ess, r_hat, divergences = found["ess_bulk"], found["r_hat"], int(stats["diverging"].sum())
    if not (ess >= 100 and r_hat < 1.05) or divergences:
        warn_user(
            f"The chains may not have mixed: predictions have an ESS of {ess:.0f} and an R-hat of "
            f"{r_hat:.2f}, with {divergences} divergences. Take more draws, or a smaller network.",
            UserWarning,
        )
    return {"prediction_ess": ess, "prediction_r_hat": r_hat, "divergences": divergences}
