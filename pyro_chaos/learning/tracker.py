"""A fitted model's filter, fed one frame at a time.

It runs under one member of the posterior. Beside it go some draws of the dynamics, each with the
shift that it would give the estimate, so that a forecast's start and dynamics err together.
"""

import math
from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np
import torch
import xarray as xr
from numpy.typing import ArrayLike
from pyro import poutine
from torch import Tensor
from torch.nn.functional import pad

from ..data.recordings import as_floats
from ..density.model import torch_seed
from ..loops.stepper import Stepper
from ..mechanics.inputs import held
from ..mechanics.manifold import project
from ..models.learned.camera import NEW, View
from ..models.learned.filtering import kalman
from ..models.learned.filtering.branches import Branches
from ..models.learned.filtering.passes import Rows, filter_of
from ..models.learned.history import MEMORY, drawn
from ..models.learned.process_noise import Noise
from ..models.motion import Motion
from ..models.unrecorded import UNRECORDED
from ..models.windows import Windows, gather, guessable
from ..native.torch_internals import map_leaves
from ..results.forecasts import checked_horizon
from ..runtime.caller import warn_user
from ..runtime.limits import check_count
from .forecast import MAX_SAMPLES, forecast_from, future_inputs
from .futures import Futures
from .input_log import InputLog

#: Of the dynamics. More slow each update, and with fewer a forecast's tails would be coarse.
DRAWS = 50
# The first frames, which are filtered anew at each update, from a better guess of their state.
_FIRST = 6
# The time scales of frames from which a branch is chosen, while a coordinate is unrecorded. With
# fewer, it would be the wrong one now and then.
_UNDECIDED = 2.0
# The longest step in time scales. In a longer one the process noise would act too coarsely.
_LONGEST = 0.5
# The filter is taken to be lost when this share of so many frames are glitches.
_LOST, _RECENT = 0.25, 20
# Process noise for each unit by which a driven model's draws disagree about an acceleration. With
# less, the filter loses a motion that its data never showed. With more, it follows the noise.
_DISAGREEMENT = 3.0


@dataclass(frozen=True)
class Estimate:
    """The state at a frame, given the frames so far. Arrays are ``(body, axis)``.

    :param glitch: The probability that this frame was a tracking error, and so was passed over.
    """

    time: float
    position: np.ndarray
    velocity: np.ndarray
    position_sd: np.ndarray
    velocity_sd: np.ndarray
    glitch: float


class Tracker:
    """Follows a mechanism as its frames arrive. :meth:`Posterior.tracker` makes one."""

    def __init__(self, futures: Futures, noise: float | None, attrs: dict) -> None:
        if noise is not None and not 0 < noise < math.inf:
            raise ValueError(f"noise is {noise!r}; it must be the positions' sd in metres.")
        self._futures, self._params, self._attrs = futures, futures.params, attrs
        self._filter = found = filter_of(self._params, futures.network)
        values, scales = futures.draws.centre(0), self._params.scales
        model = Noise.of(values, self._params)
        self._level = 1.0 if noise is None else noise / float(model.sd)
        self._steady = model.steady
        thetas = torch.cat([found.flow.pack(each) for each in (values, futures.draws.values)])
        thetas = thetas[:, NEW] if found.flow.by_run else thetas
        self._views: list[View] = []
        if camera := self._params.camera:
            new = torch.tensor(NEW)
            self._views = [camera.view(each, new) for each in (values, futures.draws.values)]
        state = torch.stack([scales.centre, 0 * scales.centre])
        state[0] += 1e-3 * scales.length * self._params.mechanism._generic_points()
        fresh = kalman.chart(found.flow, project(self._params.mechanism, state[None], 30))
        one = torch.ones(1, dtype=torch.float64)
        row = Rows(one > 0, fresh, 0 * one, fresh[0], one, one * math.nan)
        self._inputs = InputLog(self._params, values)
        if self._params.actuators:
            row = row._replace(input=held(one.new_zeros(1, self._params.num_inputs)))
        shifts = one.new_zeros(1, 3 * self._params.mechanism.degrees_of_freedom, DRAWS)
        carry = found.carry((thetas[:1], model), row), shifts
        self._stepper = Stepper(partial(self._step, thetas), carry, row)
        self._fresh, self._units = [x.numpy() for x in fresh], np.array([[[1.0]], [[scales.time]]])
        self._nothing = np.full(state.shape, np.nan)
        self._time, self._shown, self._started = -math.inf, -math.inf, False
        self._first: list[tuple[float, np.ndarray]] = []
        self._glitches, self._warned = deque[float](maxlen=_RECENT), False
        self._branched = False

    def update(
        self,
        time: float,
        position: ArrayLike,
        input: ArrayLike | None = None,
        *,
        velocity: ArrayLike | None = None,
    ) -> Estimate:
        """Move on to ``time``, and take in a frame. After an error, nothing has changed.

        :param position: ``(body, axis)``, with NaN for what was not seen; so is ``velocity``.
        :param input: For a driven model, one number for each actuator, which acts from now until
            the next frame. If it depends on the result, give it to :meth:`set_input` afterwards.
        :return: Its ``position``, ``velocity``, ``position_sd``, ``velocity_sd`` and ``glitch``.
            They are NaN until the frames fix a state, and again after a gap of several swings.
        """
        frame = self._nothing.copy()
        frame[0] = self._checked(position, "position")
        frame[1] = np.nan if velocity is None else self._checked(velocity, "velocity")
        if not self._time < (time := float(time)) < math.inf:
            raise ValueError(
                f"time is {time:.9g}, but the tracker is at {self._time:.9g}. Give it finite times "
                "that increase. This frame was not used."
            )
        input = self._inputs.checked(input)
        self._inputs.check_given(self._time)
        shows, stale = not np.isnan(frame[0]).all(), MEMORY * self._params.scales.time
        if time - self._shown > stale or not (self._started or self._first):
            found = self._start([(time, frame)] * shows)
        elif shows and (len(self._first) < _FIRST or not self._started):
            found = self._start([*self._first, (time, frame)])
        else:
            found = self._advance(self._time, time, frame) if self._started else None
        self._time, self._shown = time, time if shows else self._shown
        self._inputs.add(time, input)
        if found is None or not np.isfinite(found[0]).all():
            self._first, self._started = self._first if found is None else [], False
            (x, v), (x_sd, v_sd) = self._nothing.copy(), self._nothing.copy()
            return Estimate(time, x, v, x_sd, v_sd, math.nan)
        (x, v), (x_sd, v_sd), glitch, _ = found
        self._watch([float(glitch)] * shows)
        return Estimate(time, x, v, x_sd, v_sd, float(glitch))

    def set_input(self, input: ArrayLike) -> None:
        """Give the last frame its input, or replace that which it had."""
        if self._time == -math.inf:
            raise ValueError("The tracker has no frame yet for this input. Call update first.")
        self._inputs.add(self._time, self._inputs.checked(input))

    def forecast(
        self,
        horizon: ArrayLike,
        *,
        input: ArrayLike | None = None,
        num_samples: int = 200,
        observation_noise: bool = False,
        seed: int = 0,
    ) -> xr.Dataset:
        """As :meth:`Posterior.forecast`, from the last update, with one trajectory."""
        if not self._started:
            raise ValueError(
                "The tracker has no state yet. It needs one frame with velocities, or recent "
                f"frames that show every body at least twice. {UNRECORDED}"
            )
        ahead, futures = checked_horizon(horizon, self._params.scales.time), self._futures
        check_count("num_samples", num_samples, 1, MAX_SAMPLES)
        ((belief, *_), shifts), which = self._stepper.carry, torch.arange(num_samples) % DRAWS
        with torch_seed(np.random.default_rng(seed)), poutine.block(), torch.no_grad():
            shocks = torch.randn(belief.root.shape[2], num_samples, dtype=torch.float64)
            move = shifts[..., which] + futures.draws.spread * belief.root @ shocks
            start = drawn(self._filter.flow, belief, move).transpose(0, 1)
            level, now = start.new_tensor([self._level]), start.new_tensor([self._time])
            times = now, now, ahead
            inputs = future_inputs(self._params, input, self._inputs.inputs(), *times)
            found = forecast_from(futures[which], start, level, *times, inputs, observation_noise)
        return found.assign_attrs(self._attrs, observation_noise=int(observation_noise))

    def _start(self, frames: list[tuple[float, np.ndarray]]) -> list[np.ndarray] | None:
        mechanism, scales, found = self._params.mechanism, self._params.scales, None
        if frames and np.isnan([frame[0] for _, frame in frames]).all(0).any():
            frames = [each for each in frames if each[0] > frames[-1][0] - MEMORY * scales.time]
            ready = frames[-1][0] - frames[0][0] >= _UNDECIDED * scales.time
        else:
            ready = bool(frames := frames[-_FIRST:])
        if ready:
            clock, states = (torch.tensor(np.array(x))[None] for x in zip(*frames, strict=True))
            motion = Motion(clock, states)
            if len(frames) > 2:  # Among fewer, a glitch could not be told from a wrong unit.
                motion.check_fit(mechanism, "position", scales.noise)
            windows = gather(motion, [(0, np.arange(len(frames)))], mechanism, scales)
            if guessable(windows):
                each, best = Branches.of(windows, scales), 0
                if (count := len(each.windows)) > 1:
                    runs = [self._run(each.windows[k : k + 1]) for k in range(count)]
                    fits = np.nan_to_num([sum(x[-1] for x in run) for run in runs], nan=-math.inf)
                    best = int(each.log_odds(torch.tensor(fits)).argmax())
                found = (run := self._run(each.windows[best : best + 1]))[-1]
                self._branched = bool(windows.partial)
                if self._branched and sum(x[2] for x in run) > _LOST * len(run):
                    frames, found = frames[len(frames) // 2 :], None
        self._first, self._started = frames, found is not None
        return found

    def _run(self, window: Windows) -> list[list[np.ndarray]]:
        """Afresh through a window's frames, from its guess."""
        fresh = kalman.chart(self._filter.flow, window.guess, window.partial)
        self._fresh = [x.numpy() for x in fresh]
        used, clock = window.recorded if self._views else window.to_filter, window.time[0].tolist()
        return [
            self._advance(clock[max(k - 1, 0)], clock[k], frame, first=k == 0)
            for k, frame in enumerate(used.where(window.seen, torch.nan)[0].numpy())
        ]

    def _advance(
        self, begin: float, end: float, frame: np.ndarray, first: bool = False
    ) -> list[np.ndarray]:
        pieces = max(math.ceil((end - begin) / (_LONGEST * self._params.scales.time)), 1)
        frames, interval = [self._nothing] * (pieces - 1) + [frame], (end - begin) / pieces
        # Frames closer than the spacing share their errors, and together count as one.
        waited = end - min(begin, self._shown) or math.inf
        level = self._level * max(self._futures.spacing / waited, 1) ** 0.5
        for each, input in zip(frames, self._inputs.moments(begin, end, pieces), strict=True):
            flat = (each * self._units).reshape(2, -1)
            found = self._stepper(first, *self._fresh, interval, flat, level, math.nan, *input)
        return found

    def _step(self, thetas: Tensor, carry: tuple, row: Rows) -> tuple[tuple, tuple[Tensor, ...]]:
        flow, camera = self._filter.flow, self._params.camera
        row = row._replace(view=self._views[0]) if camera else row
        inner, (prediction, belief, innovation) = self._filter.step(carry[0], row)
        start, interval, noise, input = map_leaves(
            lambda x: x.expand(len(thetas), *x.shape[1:]),
            (prediction.start, row.interval, inner[2].sd, row.input),
        )
        ends = flow.advance(start, interval, thetas, noise, None, input)[0]
        pushed = ((ends[1:] - ends[0]) @ belief.basis[0].T).flatten(1).T
        shifts = prediction.transition @ carry[1].where(~row.first, 0)
        shifts = shifts + pad(pushed, (0, 0, 0, belief.basis.shape[1]))
        whitened, state, optical = -innovation.design @ shifts, belief.state, 0 * belief.state
        if camera:
            state, others = (camera.shown(view, belief.state) for view in self._views)
            optical = others - state
            whitened = whitened - cast(Tensor, innovation.reading) @ optical.flatten(1).T
        shifts = shifts + innovation.gain @ whitened
        errors = optical + shifts[0].T.unflatten(1, (3, -1))[:, :2] @ belief.basis[0]
        variance = self._futures.draws.spread**2 * kalman.variance(belief)
        sd = (variance + errors.square().mean(0)).sqrt()
        if self._params.actuators:
            scales, kicks = self._params.scales, pushed[belief.basis.shape[1] :]
            unsure = kicks.square().mean().sqrt() * scales.time / (scales.length * row.interval)
            steady = self._steady.hypot(_DISAGREEMENT * unsure.nan_to_num(0.0, 0.0))
            inner = (*inner[:2], inner[2]._replace(steady=steady))
        fit = innovation.glitch[0], -(innovation.misfit + innovation.spread)[0]
        return (inner, shifts), (flow.in_si(state)[0], flow.in_si(sd)[0], *fit)

    def _checked(self, given: ArrayLike, name: str) -> np.ndarray:
        found = as_floats(given, name)
        if found.shape != self._nothing.shape[1:] or np.isinf(found).any():
            raise ValueError(
                f"{name} must be one frame of shape {self._nothing.shape[1:]}, with NaN for what "
                f"was not seen and no infinity. It is {np.array2string(found, threshold=8)}."
            )
        return found

    def _watch(self, glitch: list[float]) -> None:
        self._glitches.extend(glitch)
        if not sum(self._glitches) > _LOST * _RECENT:
            return
        if self._branched:  # It could find the frames again on the wrong branch.
            self._first, self._started = [], False
            self._glitches.clear()
        if not self._warned:
            self._warned = True
            warn_user(
                f"By t = {self._time:.6g}, the tracker has passed over many frames as glitches. If "
                "they are noisier than the training data, give tracker(noise=...). Otherwise "
                "check the clock, the units and the mechanism.",
                UserWarning,
            )
