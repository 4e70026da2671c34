"""The filter, run along windows: in machine code, or in torch with the windows as a batch."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....loops.runner import Runner
from ....loops.scan import scan
from ....mechanics.inputs import Inputs
from ....native.torch_internals import map_leaves
from ....native.trace import active_tracer
from ....native.unsupported import Unsupported
from ....ode.context import torch_only
from ...windows import Windows
from ..camera import View
from ..parameterisation import Parameterisation, Values
from ..process_noise import Noise
from . import kalman
from .flow import Flow

# Frames in one call. What it returns for more would fall out of the processor's cache.
_CHUNK = 4000
#: The nats charged for a frame at which the path has blown up: more than for any glitch.
LOST = 1e3


class Rows(NamedTuple):
    """What the filter reads at each ``(window, frame)``.

    :param fresh: The belief to start from, where ``first`` is true.
    :param level: A factor on the measurement noise.
    :param glitch: How far to refuse the frame, or NaN for the filter to judge. Where a frame is on
        the verge, the likelihood changes abruptly, so derivatives hold an earlier run's verdicts.
    :param moves: Where friction sticks, the flow's part of the transition, or NaN for the filter's
        own. That changes abruptly too, as a joint breaks away, and so is held with the verdicts.
    :param run: With a camera, the fitted run that the frame is from. The filter adds its ``view``,
        and its ``theta`` if that differs between runs.
    :param driving: A driven model's times of the frames, and its `Inputs` as a tuple. The filter
        puts each interval's ``input`` in their place, since that depends on the delays.
    """

    first: Tensor
    fresh: tuple[Tensor, ...]
    interval: Tensor
    frame: Tensor
    level: Tensor
    glitch: Tensor
    run: Any = ()
    view: Any = ()
    driving: Any = ()
    input: Any = ()
    moves: Any = ()
    theta: Any = ()

    def holding(self, found: tuple) -> "Rows":
        """With what `held` found."""
        return self._replace(glitch=found[0], moves=found[1])


class Stage(NamedTuple):
    """All that the filter has at each ``(window, frame)``."""

    prediction: kalman.Prediction
    belief: kalman.Belief
    innovation: kalman.Innovation


class Filter:
    """The filter of one model. :func:`filter_of` keeps it, with its machine code."""

    def __init__(self, params: Parameterisation, network: bool) -> None:
        self.params, self.flow = params, Flow(params, network)
        self._runners: dict[int, Runner | None] = {}

    def rows(self, windows: Windows) -> Rows:
        camera = self.params.camera
        raw = not camera.on_constraints if camera else self.params.outputs_variance
        frame = windows.recorded if raw else windows.to_filter
        frame = frame.where(windows.seen, torch.nan).flatten(3)
        frame = frame * frame.new_tensor([[1.0], [self.params.scales.time]])[: frame.shape[2]]
        shape, fresh = windows.time.shape, kalman.chart(self.flow, windows.guess, windows.partial)
        size = 2 * self.params.mechanism.degrees_of_freedom
        unknown = frame.new_tensor(torch.nan).expand(*shape, size, size)
        own = windows.input
        if self.params.actuators and not own:  # A single frame need not have any.
            own = Inputs(windows.time, frame.new_zeros(*shape, self.params.num_inputs))
        return Rows(
            (torch.arange(shape[1]) == 0).expand(shape),
            map_leaves(lambda x: x[:, None].expand(*shape, *x.shape[1:]), fresh),
            windows.time.diff(prepend=windows.time[:, :1]),
            frame,
            windows.levels[:, None].expand(shape),
            torch.full_like(windows.time, torch.nan),
            windows.trajectory.to(frame)[:, None].expand(shape) if camera else (),
            driving=(windows.time, own.time, own.value) if own else (),
            moves=unknown if self.params.sticks else (),
        )

    def __call__(self, values: Values, rows: Rows, keep: Callable[[Stage, Rows], Any]) -> Any:
        """What ``keep`` makes of the stages under one member's values, with windows first."""
        theta = self.flow.pack(values)
        if self.flow.by_run:
            rows, theta = rows._replace(theta=theta[0, rows.run.long()]), theta[:, 0]
        given = theta, Noise.of(values, self.params)
        if self.params.camera:
            view = self.params.camera.view(values, rows.run[:, :1])
            shape = rows.run.shape
            rows = rows._replace(view=View(*(x[0].expand(*shape, *x.shape[3:]) for x in view)))
        if rows.driving:
            (clock, *knots), delay = rows.driving, self.params.delays(values)[0].detach()
            rows = rows._replace(driving=(), input=Inputs(*knots).moments(clock, delay))
        if (
            active_tracer()
            or torch_only()
            or (torch.is_grad_enabled() and any(x.requires_grad for x in values.values()))
        ):
            return keep(self._flattened(lambda *xs: scan(self.step, *xs)[1], given, rows), rows)
        kinds = rows.frame.shape[2]
        if kinds not in self._runners:
            self._runners[kinds] = self._runner(given, rows)
        if (runner := self._runners[kinds]) is None:
            return keep(self._batched(given, rows), rows)
        size = max(_CHUNK // rows.first.shape[1], 1)
        chunks = (
            map_leaves(lambda x, i=i: x[i : i + size], rows)
            for i in range(0, len(rows.first), size)
        )
        kept = [keep(self._flattened(runner, given, chunk), chunk) for chunk in chunks]
        return map_leaves(lambda *parts: torch.cat(parts), *kept)

    def step(self, carry: tuple, row: Rows) -> tuple[tuple, Stage]:
        belief, theta, noise = carry
        fresh = kalman.unknown(self.flow, row.fresh, kinds=row.frame.shape[1])
        belief = map_leaves(partial(_where, row.first), fresh, belief)
        moving = row.theta if isinstance(row.theta, Tensor) else theta
        own = noise._replace(sd=noise.sd * row.level)
        prediction = kalman.predict(
            self.flow, belief, row.interval, row.input, row.moves, moving, own
        )
        belief, innovation = kalman.update(
            self.flow, prediction.belief, row.frame, row.glitch, own, row.view
        )
        return (belief, theta, noise), Stage(prediction, belief, innovation)

    def carry(self, given: tuple[Tensor, Noise], row: Rows) -> tuple:
        given = map_leaves(lambda x: x.expand(len(row.first), *x.shape[1:]), given)
        return kalman.unknown(self.flow, row.fresh, kinds=row.frame.shape[1]), *given

    def _runner(self, given: tuple[Tensor, Noise], rows: Rows) -> Runner | None:
        xs = map_leaves(lambda x: x[0, :, None], rows)
        try:
            return Runner(self.step, self.carry(given, map_leaves(lambda x: x[0], xs)), xs)
        except Unsupported:  # For a mechanism so large that torch is faster.
            return None

    def _flattened(self, run: Callable, given: tuple[Tensor, Noise], rows: Rows) -> Stage:
        """The windows end to end, as one batch of one."""
        xs = map_leaves(lambda x: x.flatten(0, 1)[:, None], rows)
        stages = run(self.carry(given, map_leaves(lambda x: x[0], xs)), xs)
        return map_leaves(lambda x: x[:, 0].unflatten(0, rows.first.shape), stages)

    def _batched(self, given: tuple[Tensor, Noise], rows: Rows) -> Stage:
        xs = map_leaves(lambda x: x.transpose(0, 1), rows)
        carry = self.carry(given, map_leaves(lambda x: x[0], xs))
        return map_leaves(lambda x: x.transpose(0, 1), scan(self.step, carry, xs, route="torch")[1])


def total(stage: Stage) -> Tensor:
    """Each window's log-likelihood."""
    return -(stage.innovation.misfit + stage.innovation.spread).nan_to_num(LOST, LOST, LOST).sum(1)


def log_likelihood(found: Filter, values: Values, rows: Rows) -> Tensor:
    """Of each window, under one member's values."""
    return found(values, rows, lambda stage, _: total(stage))


def held(stage: Stage, rows: Rows) -> tuple:
    """The ``glitch`` and ``moves`` with which runs at nearby values differ smoothly from this."""
    size = 2 * stage.belief.basis.shape[-2]
    moves = stage.prediction.transition[..., :size, :size]
    return stage.innovation.glitch, moves if isinstance(rows.moves, Tensor) else ()


def _where(chosen: Tensor, new: Tensor, old: Tensor) -> Tensor:
    return new.where(chosen.reshape(-1, *[1] * (new.dim() - 1)), old)


def filter_of(params: Parameterisation, network: bool = True) -> Filter:
    """:param network: Whether the network's hidden layers act."""
    return _kept(params, network)


_kept = lru_cache(maxsize=8)(Filter)
