"""A first estimate of the masses and forces, with a greedy search for point sources."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from ...mechanics.batch import batch_first
from ...mechanics.friction import Friction
from ...mechanics.mechanism import Mechanism
from ...mechanics.potential import Potential
from ...mechanics.sources import Source
from ..learned.parameterisation import strongest_field
from ..motion import Motion, evenly
from ..scales import Estimate, Scales
from .balance import Balance, intervals
from .inputs import KnownInputs
from .regression import Fit, Regression, ridge

# The most rows in the regression, places tried for a source, and sources beyond one for each body.
# More cost time, and fewer miss a source that is seldom felt.
_ROWS, _PLACES, _SOURCES = 3000, 96, 4
# How far from the path a source is first put, over the motion's size: from magnets to springs.
_REACHES = (0.1, 0.25, 0.6, 1.5)
# The share of all its changes to the intervals' losses that a source must net as a gain. With
# less, the small systematic errors of real recordings become sources; with more, one source among
# several is missed.
_CLEAR = 0.33
# A weight costs this times log(rows) nats, which is more than Schwarz's ½ because neighbouring
# intervals share their errors. With less, a few fast swings become a source.
_PENALTY = 2
# The misfit above which a sharp source keeps terms that the regression could not tell from zero.
# With less, exact data pay for needless terms; with more, a fit of paths lacks some that it needs.
_BLURRED = 1e-3


@torch.no_grad()
def estimate(
    motion: Motion,
    mechanism: Mechanism,
    scales: Scales,
    *,
    friction: Friction | None = None,
    known: Potential | None = None,
    drive: KnownInputs | None = None,
    field: bool = True,
    sources: bool = True,
) -> Estimate | None:
    """Regress the motion on the forces asked for. None if it has too few frames for that."""
    bodies, dim, rows = mechanism.num_bodies, mechanism.dim, mechanism.degrees_of_freedom + 1
    path, runs, clock = intervals(motion, mechanism, scales, _ROWS // rows)
    if len(path) * (rows - 1) < 2 * bodies * (bodies + dim):
        return None
    balance, typical = (
        Balance(path, clock.diff()[:, 0], mechanism, scales),
        scales.speed / scales.time,
    )
    position, ends = balance.position, balance.ends
    size = field * typical * strongest_field(mechanism, scales)
    uniform = size * torch.eye(bodies * dim).to(path).view(-1, bodies, dim, 1)
    terms = [
        balance.applied(uniform.expand(-1, *position.shape[1:]), -(uniform * ends).sum((1, 2)))
    ]
    per_kg = 10 / (scales.unit_mass or 1.0)
    in_newtons = []
    if known is not None:
        in_newtons += [balance.applied(known.force(position), known.value(batch_first(ends)))]
    pushing, shaking = drive.terms(balance, runs, clock) if drive else ([], [])
    if in_newtons := in_newtons + pushing:
        terms.append(per_kg * torch.stack(in_newtons).sum(0))
    terms += shaking
    if friction is not None:
        units = typical * friction.units()
        each = units.flatten().diag().view(-1, *units.shape)
        terms.append(balance.applied(friction.force(each, position, balance.velocity)))
    # Glitches look like huge accelerations, hence the upper limit.
    strongest = float(path[:, :, 2].norm(dim=-1).amax((1, 2)).quantile(0.99))
    regression = Regression(
        balance, torch.cat(terms, -1), 10 * min(max(strongest, typical), 30 * typical)
    )
    fit = regression.start()
    fit = regression.refine(regression.solve(fit.log_mass, [], fit.trust()))
    if sources:
        fit = _search(regression, fit, mechanism, scales)
    mass, misfit = fit.log_mass.matrix_exp(), float(fit.variance()[0].sqrt())
    # Blurred intervals cannot tell which terms a sharp source needs, but a fit of paths can.
    found = [_with_room(regression, s) if misfit > _BLURRED else s for s in fit.sources]
    weights = (fit.weights / mass[0, 0])[: sum(part.shape[-1] for part in terms)]
    return Estimate(
        (mass + mass.T) / (2 * mass[0, 0]),
        size * weights[: bodies * dim].view(bodies, dim),
        per_kg * float(weights[bodies * dim]) if in_newtons else None,
        None if friction is None else units * weights[-units.numel() :].view_as(units),
        tuple(replace(s, sizes=s.sizes / mass[0, 0]) for s in found),
        misfit,
    )


def _search(regression: Regression, fit: Fit, mechanism: Mechanism, scales: Scales) -> Fit:
    def refit(start: Fit, sources: Sequence[Source]) -> Fit:
        return regression.refine(regression.solve(start.log_mass, sources, start.trust()))

    # Sources are placed without dipoles, which would make up for a wrong centre and hold it there.
    central = fit
    while len(central.sources) < _SOURCES + mechanism.num_bodies:
        new = _most_promising(regression, central, mechanism, scales)
        trial = refit(central, [*central.sources, new])
        if not _clearly_better(trial, central):
            break
        central, trial = trial, refit(trial, [replace(s, order=2) for s in trial.sources])
        trial = trial if _clearly_better(trial, central) else central
        if not _clearly_better(trial, fit):
            break
        fit = trial
    # What was needed early may have stood in for what was found later.
    for index in reversed(range(len(fit.sources))):
        before, source, after = fit.sources[:index], fit.sources[index], fit.sources[index + 1 :]
        for simpler in [[], *([replace(source, order=order)] for order in range(source.order))]:
            if not _clearly_better(fit, trial := refit(fit, [*before, *simpler, *after])):
                fit = trial
                break
    return fit


def _with_room(regression: Regression, source: Source) -> Source:
    """A sharp source with all terms, the new ones zero."""
    distance = source.separation(source.estimates(), regression.balance.ends)[1].view(-1, 2).amin(1)
    push = regression.start().residual[distance.argsort(stable=True), :-1].norm(dim=1)
    if push[: 1 + len(push) // 20].median() < 1.5 * push.median():
        return source
    full = regression.place(replace(source, order=2))[0]
    return replace(full, weights=pad(source.weights, (0, len(full.sizes) - len(source.sizes))))


def _clearly_better(rich: Fit, plain: Fit) -> bool:
    """Whether more weights earn their keep, and help in most of the intervals where they act."""
    variance = rich.variance(0.5)
    gain = plain.loss(variance) - rich.loss(variance)
    cost = _PENALTY * (len(rich.weights) - len(plain.weights)) * math.log(rich.residual.numel())
    enough = len(gain) >= 2 * _PENALTY * len(rich.weights)
    return enough and float(gain.sum()) > max(cost, _CLEAR * float(gain.abs().sum()))


def _most_promising(
    regression: Regression, fit: Fit, mechanism: Mechanism, scales: Scales
) -> Source:
    """The candidate that would cut the misfit most in one linear step."""
    trust = fit.trust().unsqueeze(-1)
    design, residual = (fit.design * trust).flatten(0, 1), (fit.residual * trust[..., 0]).flatten()
    basis = torch.linalg.qr(torch.cat([design, torch.eye(design.shape[1])])).Q[: len(design)]

    def gain(source: Source) -> float:
        terms = (regression.place(source)[1] * trust).flatten(0, 1)
        shared, along = basis.T @ terms, residual @ terms
        along = along - (residual @ basis) @ shared
        return float((along @ ridge(terms.T @ terms - shared.T @ shared, along)).nan_to_num())

    return max(_candidates(regression.balance, fit, mechanism, scales), key=gain)


def _candidates(
    balance: Balance, fit: Fit, mechanism: Mechanism, scales: Scales
) -> Iterator[Source]:
    """Springs between bodies, and points from which the worst intervals are pulled or pushed."""
    bodies, none = range(mechanism.num_bodies), fit.weights[:0]

    def source(body: int, other: int | None, centre: Tensor, width: float) -> Source:
        return Source(body, other, 1, centre, none.new_tensor(width * scales.length), none, none, 0)

    taken = {frozenset(rod[:2]) for rod in mechanism.rods}
    taken |= {frozenset((s.body, s.other)) for s in fit.sources if s.other is not None}
    for pair in combinations(bodies, 2):
        if frozenset(pair) not in taken:
            yield source(*pair, none.new_zeros(mechanism.dim), 0.03)
    worst = fit.loss(fit.variance()).argsort(descending=True, stable=True)
    points, pushes = balance.unexplained(fit.residual)
    count = max(_PLACES // len(bodies), 2 * len(_REACHES))
    for body in bodies:
        for turn, k in enumerate(worst[evenly(1 + len(worst) // 10, count // 2)]):
            reach = _REACHES[turn % len(_REACHES)]
            step = reach * scales.length * normalize(pushes[k, body], dim=0)
            yield source(body, None, points[k, body] + step, 0.7 * reach)
            yield source(body, None, points[k, body] - step, 0.7 * reach)
