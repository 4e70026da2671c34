"""An extended Kalman filter on a mechanism's constraints, in square-root form.

Errors are held in a chart of 3d numbers, d being the degrees of freedom: the position and the
velocity along a basis of the allowed moves, and the process noise u along the same basis. The
process noise is an Ornstein–Uhlenbeck acceleration, which acts as an impulse at each end of an
interval. A frame's error is Gaussian, or seldom a glitch with a Cauchy distribution.

Every tensor has a batch first. The functions are pure, so a scan compiles them.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ....filters.factors import triangular
from ....mechanics.batch import solve
from ....mechanics.constraints import Custom, Rods
from ....mechanics.manifold import tangents
from ...windows import APART
from ..camera import View
from ..process_noise import Noise
from .flow import Flow

# The chance of a glitch, and its scale in sds. With a higher chance or a smaller scale, good frames
# would be discounted. With the opposite, small glitches would be believed.
_GLITCH, _GLITCH_SCALE = 1e-3, 5.0
# After so many refused frames running, the filter is taken to be what is wrong, and its covariance
# grows by this factor at each. Sooner or faster, it would believe a short run of glitches. Later or
# slower, it would miss more of the motion after a knock.
_PATIENCE, _RECOVERY = 3, 100.0
# How far a frame may lie across the predicted moves unquestioned: a share of the mechanism's size,
# and sds. With less, an error in a length would make glitches. With more, a short rod could flip.
_ACROSS, _ACROSS_SDS = 0.1, 4.0


class Belief(NamedTuple):
    """
    :param state: ``(2, body × axis)``, as for `Flow`.
    :param basis: ``(d, body × axis)``: orthonormal allowed moves, carried along the path.
    :param force: ``(d,)``: the mean of u, whose prior is standard normal.
    :param root: ``(3d, any)``: a root of the covariance in the chart.
    :param refusals: The frames running that were taken for glitches.
    """

    state: Tensor
    basis: Tensor
    force: Tensor
    root: Tensor
    refusals: Tensor


class Prediction(NamedTuple):
    """:param start: The state that the interval's path began from."""

    belief: Belief
    start: Tensor
    transition: Tensor


class Innovation(NamedTuple):
    """
    :param whitened: ``(K,)``, standard normal unless the frame is a glitch; 0 where missing.
    :param weight: Its weight in a least-squares step.
    :param design: ``(K, 3d)``: minus its derivative by the prediction.
    :param gain: ``(3d, K)``: how it moves the estimate.
    :param misfit: With ``spread``, the frame's negative log-likelihood.
    :param spread: The log of the volume that the frame was expected in.
    :param numbers: The independent numbers in the frame.
    :param glitch: How far it is refused as a glitch: about the probability that it is one.
    :param reading: With a camera, ``(K, kind × body × axis)``: its derivative by the frame. K then
        includes the frame's errors across the constraints, unless it was recorded on them.
    """

    whitened: Tensor
    weight: Tensor
    design: Tensor
    gain: Tensor
    misfit: Tensor
    spread: Tensor
    numbers: Tensor
    glitch: Tensor
    reading: Any = ()


def chart(flow: Flow, state: Tensor, partial: Tensor | bool = False) -> tuple[Tensor, ...]:
    """What `unknown` takes, from ``(batch, 2, body, axis)`` in metres and seconds.

    :param partial: As in `Windows`. Such a state is one branch, and stands only for those near it.
    """
    basis = tangents(flow.mechanism, state[:, 0].nan_to_num()).mT
    flat = state.flatten(2) * state.new_tensor([[1.0], [flow.params.scales.time]])
    return flat, basis, 1 - torch.full_like(flat[:, 0, 0], 1 - APART) * partial


def unknown(flow: Flow, fresh: tuple[Tensor, ...], kinds: int) -> Belief:
    """Next to no knowledge. The state is only where the equations are first linearised."""
    state, basis, width = fresh
    length, free = flow.params.scales.length * width, basis.shape[1]
    sds = torch.stack([length, 3 * length, torch.ones_like(length)], 1)
    root = pad(sds.repeat_interleave(free, 1).diag_embed(), (kinds * free, 0))
    return Belief(
        state, basis, state.new_zeros(len(state), free), root, state.new_zeros(len(state))
    )


def predict(
    flow: Flow,
    belief: Belief,
    interval: Tensor,
    input: Any,
    moved: Any,
    theta: Tensor,
    noise: Noise,
) -> Prediction:
    """:param moved: The flow's part of the transition, unless it is NaN or ``()``."""
    state, basis, force, root, refusals = belief
    scales, free = flow.params.scales, basis.shape[1]
    ratio = (interval / noise.time)[:, None, None]
    kept, identity = (-ratio).exp(), torch.eye(free).to(state)
    # Each end's impulse has a part that follows u at both ends, and one that is independent.
    impulse = scales.length * interval / scales.time * noise.size(state[:, 1], scales)
    follows = impulse[:, None, None] * (1 + ratio.square() / 4).rsqrt() / 6
    own = impulse[:, None, None] * _root(ratio / (12 + ratio.square()))
    early, late, fresh = follows * (2 + kept), follows * (1 + 2 * kept), _root(1 - kept.square())

    begun = state + pad(early * force[:, None] @ basis, (0, 0, 1, 0))
    lifted = _lifted(flow, begun, basis)
    # The path need not be much finer than what the process noise does to it.
    blur = noise.sd.maximum(0.1 * own[:, 0, 0] * interval / scales.time)
    end, changes = flow.advance(begun, interval, theta, blur, lifted, input)
    basis = _carried(flow, end, basis)
    end = end + pad(late * force[:, None] @ basis, (0, 0, 1, 0))
    moves = (changes @ basis.mT[:, None]).flatten(2).mT
    moves = moves.where(moved.isnan(), moved) if isinstance(moved, Tensor) else moves
    first, last = moves[..., free:], pad(identity, (0, 0, free, 0))
    by_force = torch.cat([early * first + late * last, kept * identity], 1)
    transition = torch.cat([pad(moves, (0, 0, 0, free)), by_force], 2)
    shocks = [
        fresh
        * torch.cat([follows * (first + 2 * last), identity.expand_as(moves[:, :free, :free])], 1)
    ]
    shocks += [pad(own * each, (0, 0, 0, free)) for each in (first, last)]
    root = torch.cat([transition @ root, *shocks], 2)
    return Prediction(Belief(end, basis, kept[:, 0] * force, root, refusals), begun, transition)


def update(
    flow: Flow, belief: Belief, frame: Tensor, verdict: Tensor, noise: Noise, view: View | tuple[()]
) -> tuple[Belief, Innovation]:
    """
    :param frame: ``(kind, body × axis)``, in the units of a state, with NaN where missing.
    :param verdict: The innovation's ``glitch``, unless it is NaN.
    """
    state, basis, force, root, refusals = belief
    (kinds, _), free, seen = frame.shape[1:], basis.shape[1], ~frame.isnan()
    sd = noise.measurement(state, flow.params)[:, :kinds]
    shown, moves = _imaged(flow, view, state, basis) if view else (state, basis)
    error = torch.where(seen, frame, shown[:, :kinds]) - shown[:, :kinds]
    # What was seen, turned into at most d independent numbers of each kind, and a remainder.
    rows = torch.cat([moves[:, None].expand(-1, kinds, -1, -1), error[:, :, None]], 2)
    reduced = triangular(rows := rows * (seen / sd)[:, :, None])
    used = reduced.diagonal(0, 2, 3)[..., :free] > 0
    blocks = [pad(reduced[:, k, :free, :free].mT, (k * free, (2 - k) * free)) for k in range(kinds)]
    design, size = torch.cat(blocks, 1), kinds * free

    unit = torch.eye(size + 3 * free, size).to(state).expand(len(state), -1, -1)
    joint = triangular(unit, torch.cat([design @ root, root], 1))
    factor, gain, root = joint[:, :size, :size], joint[:, size:, :size], joint[:, size:, size:]
    both = torch.cat([reduced[:, :, free, :free].reshape(-1, size, 1), design], 2)
    both = torch.linalg.solve_triangular(factor, both, upper=False)
    whitened, design, count = both[..., 0], both[..., 1:], used.to(state).sum((1, 2))

    squares, spread = whitened.square().sum(1), factor.diagonal(0, 1, 2).log().sum(1)
    # A rod that points the opposite way has no error along the allowed moves.
    reach = _ACROSS * max([flow.params.scales.length, *flow.mechanism._lengths.tolist()])
    beyond = (reduced[:, 0, free, free] - reach / sd[:, 0, 0] - _ACROSS_SDS).clamp(min=0)
    misfit, odds, weight = _mixture(squares + (beyond / factor[:, 0, 0]).square(), count)
    if flow.params.outputs_variance and not view:  # It holds off the constraints too.
        misfit = misfit + reduced[:, :, free, free].square().sum(1) / 2
        spread = spread + (seen * sd.log()).sum((1, 2))
    else:
        spread = spread + (used * sd[..., :1].log()).sum((1, 2))
    # Exactly 0 for a good frame, or a little of a wide prediction would outlast a precise one.
    doubt = (odds / 6 + 0.6).clamp(0, 1) * (count > 0)
    refused = torch.where(verdict.isnan(), doubt.square() * (3 - 2 * doubt), verdict.sqrt())
    glitch = refused.square()
    refusals = refusals.where(count == 0, glitch * (1 + refusals))
    growth = 1 + _RECOVERY * (glitch * (refusals - _PATIENCE).clamp(0, 1)) ** 2
    root = torch.cat([refused[:, None, None] * gain, root], 2) * growth.sqrt()[:, None, None]
    gain = (1 - glitch)[:, None, None] * gain
    move = (gain @ whitened[..., None]).reshape(-1, 3, free)
    updated = Belief(
        flow.project(state + move[:, :2] @ basis, 2), basis, force + move[:, 2], root, refusals
    )
    found = Innovation(whitened, weight, design, gain, misfit, spread, count, glitch)
    if view:
        shown = flow.camera.shown(view, updated.state)[:, :kinds]
        left = torch.where(seen, frame, shown) - shown
        found = _read(flow, found, rows[:, :, :free], seen / sd, left, sd, view.fitted)
    return updated, found


def is_lost(belief: Belief) -> Tensor:
    return ~(belief.refusals < _PATIENCE + 0.5)


def variance(belief: Belief) -> Tensor:
    """That of each number of the state, for any leading dimensions."""
    free = belief.basis.shape[-2]
    roots = belief.root[..., : 2 * free, :].unflatten(-2, (2, free))
    return (belief.basis.mT.unsqueeze(-3) @ roots).square().sum(-1)


def _imaged(flow: Flow, view: View, state: Tensor, basis: Tensor) -> tuple[Tensor, Tensor]:
    """The state and the allowed moves, as the camera shows them."""
    camera, step = flow.camera, 1e-5 * flow.params.scales.length
    if not camera.on_constraints:
        return camera.shown(view, state), basis @ view.linear.mT
    change = step * pad(basis.transpose(0, 1)[:, :, None], (0, 0, 0, 1))
    ahead, behind = (camera.shown(view, state + x)[:, :, 0] for x in (change, -change))
    return camera.shown(view, state), (ahead - behind).transpose(0, 1) / (2 * step)


def _read(
    flow: Flow,
    found: Innovation,
    moves: Tensor,
    scale: Tensor,
    left: Tensor,
    sd: Tensor,
    fitted: Tensor,
) -> Innovation:
    """With its ``reading``, and with the errors across the constraints, which show the geometry.

    :param moves: ``(kind, d, body × axis)``, times ``scale``: 1 / ``sd``, and 0 where missing.
    :param left: The frame less the image of the new estimate.
    """
    kinds, free, numbers = moves.shape[1:]
    root = triangular(moves, 1e-7 / sd[..., :1, None] * torch.eye(free).to(sd))
    along = torch.linalg.solve_triangular(root, moves, upper=False)
    inverse = torch.linalg.solve_triangular(root.mT, along, upper=True) * scale[:, :, None]
    by_kind = found.design.unflatten(2, (3, free)).transpose(1, 2)[:, :kinds]
    reading = (by_kind @ inverse).transpose(1, 2).flatten(2)
    if flow.camera.on_constraints:
        return found._replace(reading=reading)
    # A velocity across the constraints turns with the position's error, and so is left out.
    across = (torch.eye(numbers).to(sd) - along[:, 0].mT @ along[:, 0]) * scale[:, :1]
    errors = (across @ left[:, 0, :, None])[..., 0]
    count = ((scale[:, 0] > 0).to(sd).sum(1) - along[:, 0].square().sum((1, 2))).round()
    misfit, _, weight = _mixture(errors.square().sum(1), count)
    share = (fitted * weight / found.weight + 1e-300).sqrt()[:, None]
    return found._replace(
        whitened=torch.cat([found.whitened, share * errors], 1),
        design=pad(found.design, (0, 0, 0, numbers)),
        gain=pad(found.gain, (0, numbers)),
        misfit=found.misfit + fitted * misfit,
        spread=found.spread + fitted * count * sd[:, 0, 0].log(),
        reading=torch.cat([reading, pad(share[..., None] * across, (0, (kinds - 1) * numbers))], 1),
    )


def _mixture(squares: Tensor, count: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Minus the log density of whitened errors, the log odds of a glitch, and their weight."""
    gaussian = math.log1p(-_GLITCH) - (squares + count * math.log(2 * math.pi)) / 2
    power, wide = (1 + count) / 2, _GLITCH_SCALE**2 + squares
    cauchy = math.log(_GLITCH * _GLITCH_SCALE) + power.lgamma() - power * (math.pi * wide).log()
    glitch = (cauchy - gaussian).sigmoid()
    return (
        -torch.logaddexp(gaussian, cauchy),
        cauchy - gaussian,
        1 + glitch * (2 * power / wide - 1),
    )


def _lifted(flow: Flow, state: Tensor, basis: Tensor) -> Tensor:
    """The changes of the state ``(2d, 2, body × axis)`` that the chart's coordinates stand for.

    A move along the constraints turns the velocity, which must stay along them.
    """
    turn = torch.zeros_like(basis)
    if flow.mechanism._num_constraints:
        along = flow.as_points(basis)
        position, velocity = flow.as_points(state)[:, None].expand(-1, *along.shape)
        at, step = flow.mechanism._at(position), flow.params.scales.length
        bend = at.curvature(velocity + step * along) - at.curvature(velocity - step * along)
        turn = -_across(flow, at, bend / (4 * step))
    return torch.cat([torch.stack([basis, turn], 2), pad(basis[:, :, None], (0, 0, 1, 0))], 1)


def _carried(flow: Flow, state: Tensor, basis: Tensor) -> Tensor:
    """The orthonormal allowed moves at ``state`` that are next to ``basis``."""
    if not flow.mechanism._num_constraints:
        return basis
    along = flow.as_points(basis)
    at = flow.mechanism._at(flow.as_points(state)[0].expand(along.shape))
    basis = basis - _across(flow, at, at.apply(along))
    return torch.linalg.solve_triangular(triangular(basis), basis, upper=False)


def _across(flow: Flow, at: Rods | Custom, rates: Tensor) -> Tensor:
    """The shortest moves ``(batch, d, body × axis)`` that change the constraints at these rates."""
    gram = at.gram(torch.eye(flow.mechanism.num_bodies).to(rates))
    return at.transpose(solve(gram, rates)).movedim(-1, 0).flatten(2)


def _root(x: Tensor) -> Tensor:
    """With a finite gradient at 0, where an interval is empty."""
    return (x + 1e-300).sqrt()
