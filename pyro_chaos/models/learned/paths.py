"""Draws of a learned model's future, with its process noise, on the integrator."""

import math
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ...mechanics.batch import solve
from ...mechanics.discrepancy import with_waves
from ...mechanics.inputs import Inputs
from ...mechanics.simulation import until_failure
from ...ode.events import Jumps
from ...ode.integrator import Integrator
from ...runtime.devices import CPU, on_device
from .filtering.flow import Flow
from .parameterisation import Parameterisation
from .process_noise import Noise

# A step's error over the measurement noise, since the weights are known far better than one frame
# is. Then the error over the motion's size below which the method of higher order is the cheaper.
_SHARE_OF_NOISE, _FINE = 0.01, 1e-6
# Steps in a time scale past which a path has run away, and the most kicks of the noise in one.
_RUNAWAY, _MOST_KICKS = 200, 8
# Of a difference, in time scales. A smaller one shows rounding, and a larger one curvature.
_STEP = 1e-6


def is_felt(params: Parameterisation, noise: Noise) -> bool:
    """Whether any draw's process noise moves a path by more than the integrator's error."""
    size = (noise.steady + noise.growing) * params.scales.length
    return bool((size > _SHARE_OF_NOISE * noise.sd).any())


def kicks(
    params: Parameterisation, noise: Noise, seeds: Tensor, span: float, paths: int
) -> tuple[float, Tensor]:
    """Their spacing, and standard normal ``(draw, path, kick, body × axis)``, drawn on the CPU.

    :param noise: That of all the draws, however few are followed at a time.
    :param seeds: One for each draw that is followed, whose kicks a longer span only adds to.
    """
    scales, felt = params.scales, is_felt(params, noise)
    spacing = max(float(noise.time.median()) / 2, scales.time / _MOST_KICKS)
    shocks = np.empty((len(seeds), felt * math.ceil(span / spacing), paths, scales.centre.numel()))
    for seed, own in zip(seeds.tolist(), shocks, strict=True) if felt else ():
        np.random.default_rng(seed).standard_normal(out=own)
    return spacing, torch.from_numpy(shocks).transpose(1, 2)


def follow(
    flow: Flow,
    theta: Tensor,
    noise: Noise,
    start: Tensor,
    times: Tensor,
    kicked: tuple[float, Tensor],
    waves: Tensor | None,
    driven: tuple[Inputs, Tensor] | None,
    device: torch.device,
) -> Tensor:
    """Paths ``(draw, path, time, 2, body, axis)``. One that is given up is NaN from then on.

    The process noise decays between kicks, which makes it an Ornstein–Uhlenbeck process.

    :param theta: ``(draw, path, size)``, where one path may stand for all.
    :param start: ``(draw, path, 3, body × axis)``, at time 0, as from `History.states`.
    :param times: ``(path, time)``, increasing from 0 or later.
    :param waves: Each draw's discrepancy, in a posterior that has one in place of process noise.
    :param driven: Each path's inputs, and each draw's delays.
    """
    scales, (spacing, shocks) = flow.params.scales, kicked
    # Noise that is faster than the kicks is made slower and weaker, so that it diffuses as much.
    time = noise.time.clamp(min=spacing)
    weaker = (noise.time / time).sqrt()
    sizes = torch.stack([weaker * noise.steady, weaker * noise.growing, time], 1)
    amounts = (2 * spacing / time).sqrt()[:, None, None, None] * shocks
    when = spacing * (0.5 + torch.arange(shocks.shape[2]).to(times))
    numbers, inputs = start.shape[-1], flow.params.num_inputs
    amounts, when = pad(amounts, (2 * numbers, inputs)), when.expand(amounts.shape[:3])
    tolerance = min(_SHARE_OF_NOISE * float(noise.sd.median()), 1e-5 * scales.length)
    atol = start.new_tensor([tolerance, tolerance, 1.0]).repeat_interleave(numbers)
    atol, start = pad(atol, (0, inputs), value=1.0), start.flatten(2)
    steps = _RUNAWAY * 2 ** math.ceil(math.log2(2 + float(times.max()) / scales.time))
    if driven:  # The inputs are further states, which only jump.
        first, changes, sizes_of_changes = driven[0].jumps(driven[1])
        start, when = torch.cat([start, first], 2), torch.cat([when, changes], 2)
        amounts = torch.cat([amounts, pad(sizes_of_changes, (3 * numbers, 0))], 2)
        steps += 2 ** changes.shape[2].bit_length()
    method = "dop853" if tolerance < _FINE * scales.length else "dopri5"
    given = [theta, sizes[:, None], *([] if waves is None else [waves[:, None]])]
    steps += 2 ** times.shape[1].bit_length()
    integrator = partial(_integrator, flow, method, steps, shocks.shape[2] > 0)
    found = None
    if device != CPU and (times == times[0]).all() and (when == when[0, 0]).all():
        each = [x.expand(*start.shape[:2], *x.shape[2:]).flatten(0, 1) for x in given]
        rest = times[0], when[0, 0], amounts.flatten(0, 1), atol
        found = on_device(device, _as_one, integrator("torch"), start, each, *rest)
    if found is None or found.isnan().any():  # On the CPU, a path that blows up harms no other.
        run = partial(
            integrator("auto"),
            start,
            args=given,
            event_dims=[x.dim() - 2 for x in given],
            rtol=1e-14,
            atol=atol,
            jumps=Jumps(when, amounts) if when.numel() else None,
        )
        found = until_failure(run, times)
    return flow.in_si(found[..., : 2 * numbers].unflatten(-1, (2, -1)))


def _as_one(
    integrator: Integrator,
    start: Tensor,
    args: list[Tensor],
    times: Tensor,
    when: Tensor,
    amounts: Tensor,
    atol: Tensor,
) -> Tensor:
    """All paths as one system with shared steps, so that a GPU takes them at once."""
    found = integrator(
        start.flatten(),
        pad(times, (1, 0)),
        args=args,
        rtol=1e-14,
        # The error is a root mean square over the paths, in which the worst would hide.
        atol=atol.repeat(len(amounts)) / len(amounts) ** 0.25,
        jumps=Jumps(when, amounts.transpose(0, 1).flatten(1)) if len(when) else None,
    )
    return found.states[1:].unflatten(1, start.shape).movedim(0, 2)


@lru_cache(maxsize=16)
def _integrator(flow: Flow, method: str, steps: int, kicked: bool, route: str) -> Integrator:
    """Its state is one path's, or several end to end."""
    scales, shape = flow.params.scales, flow.params.scales.centre.shape
    parts = [3 * shape.numel(), flow.params.num_inputs]

    def field(t: Tensor, z: Tensor, theta: Tensor, sizes: Tensor, *waves: Tensor) -> Tensor:
        z, input = z.reshape(-1, sum(parts)).split(parts, 1)
        position, rate, force = z.reshape(-1, 3, *shape, 1).unbind(1)
        steady, growing, time = sizes.reshape(-1, 3).T
        size = Noise(steady, steady, steady, growing, time, {}).size(rate.flatten(1), scales)
        dynamics = flow.dynamics(theta, input)
        for each in waves:
            each = each.reshape(-1, *each.shape[-2:])
            dynamics = with_waves(dynamics, each, scales.centre, scales.length, scales.time)
        along, turn = _turned(flow, position, rate, force) if kicked else (force, 0 * force)
        push = along * size[:, None, None, None] * scales.length / scales.time**2
        acceleration = dynamics.acceleration(position, rate / scales.time, push)
        change = turn / scales.time - force / time[:, None, None, None]
        rates = rate / scales.time, acceleration * scales.time, change
        return pad(torch.stack(rates, 1).flatten(1), (0, parts[1])).flatten()

    def projection(t: Tensor, z: Tensor, *args: Tensor) -> Tensor:
        state, rest = z.reshape(-1, sum(parts)).tensor_split([2 * shape.numel()], 1)
        return torch.cat(
            [flow.project(state.unflatten(1, (2, -1)), 1).flatten(1), rest], 1
        ).flatten()

    project = projection if flow.mechanism._num_constraints else None
    options: dict = {"method": method, "max_steps": steps, "switches": False, "route": route}
    return Integrator(field, project=project, **options)


def _turned(flow: Flow, position: Tensor, rate: Tensor, force: Tensor) -> tuple[Tensor, Tensor]:
    """The force's part along the allowed moves, and the rate at which it turns with them.

    The filter carries it so too. A projection after each step would shrink it with the step's size.
    """
    mechanism = flow.mechanism
    if not mechanism._num_constraints:
        return force, 0 * force
    at, ahead = mechanism._at(position), mechanism._at(position + _STEP * rate)
    gram = at.gram(torch.eye(mechanism.num_bodies).to(force))
    multiplier = solve(gram, at.apply(force))
    along = force - (across := at.transpose(multiplier))
    turn = (ahead.transpose(multiplier) - across) / _STEP
    return along, turn - at.transpose(solve(gram, at.apply(turn) + ahead.apply(along) / _STEP))
