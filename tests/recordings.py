"""Recordings to learn from, by SciPy in angle coordinates, and the fits that tests share."""

from functools import cache

import numpy as np

import pyro_chaos as pc
from tests.mechanics import angles

G = 9.81
LENGTHS, MASSES = np.array([1.0, 0.7]), np.array([1.0, 0.5])
DOUBLE, SINGLE = pc.Mechanism.chain(LENGTHS), pc.Mechanism.chain([1.0])
# The angles' inertia and gravity's moments, for point masses and for uniform bars of MASSES.
POINTS = np.outer(LENGTHS, LENGTHS) * [[1.5, 0.5], [0.5, 0.5]], G * LENGTHS * [1.5, 0.5]
BARS = np.outer(LENGTHS, LENGTHS) * [[5 / 6, 1 / 4], [1 / 4, 1 / 6]], G * LENGTHS * [1.0, 0.25]


def solve_all(acceleration, q, rate, time):
    """Many runs at once, from ``(run, coordinate)`` to ``(run, frame, coordinate)``."""

    def flat(a, b):
        return acceleration(a.reshape(q.shape), b.reshape(q.shape)).ravel()

    found = angles.solve(flat, q.ravel(), rate.ravel(), time)
    return [each.reshape(len(time), *q.shape).swapaxes(0, 1) for each in found]


def swings(acceleration, lengths, runs, time, seed, start=None):
    angle, rate = start or np.random.default_rng(seed).uniform(-1.2, 1.2, (2, runs, len(lengths)))
    position, velocity = angles.cartesian(lengths, *solve_all(acceleration, angle, rate, time))
    return pc.trajectories(position, time, velocity)


def single(runs, time, seed=0, torque=lambda angle, rate: 0):
    """A pendulum of 1 m and 1 kg."""
    return swings(lambda q, rate: torque(q, rate) - G * np.sin(q), [1.0], runs, time, seed)


def double(runs, time, seed=0, arms=POINTS, start=None):
    inertia, moment = arms

    def acceleration(angle, rate):
        between = angle[:, :, None] - angle[:, None]
        torque = -(inertia * np.sin(between)) @ rate[..., None] ** 2
        torque -= (moment * np.sin(angle))[..., None]
        return np.linalg.solve(inertia * np.cos(between), torque)

    return swings(acceleration, LENGTHS, runs, time, seed, start)


def clock(frames, interval=0.04):
    return interval * np.arange(frames)


def filmed(data, noise=0.01, seed=0):
    """Noisy positions alone."""
    errors = noise * np.random.default_rng(seed).standard_normal(data.position.shape)
    return data[["position"]] + errors


def fit(mechanism, data, *, hidden=(), friction=False, **options):
    model = pc.CHNN(mechanism, hidden=hidden, friction=friction)
    return pc.fit(model, data, progress=False, **options)


@cache
def exact_fit():
    return fit(DOUBLE, double(24, clock(8)))


@cache
def noisy_fit():
    return fit(SINGLE, filmed(single(40, clock(20))))


def misses(posterior, truth, history=None, draws=20):
    """A forecast's errors ``(draw, trajectory, horizon, body, axis)`` on the rest of ``truth``."""
    history = truth.isel(frame=[0]) if history is None else history
    rest = truth.isel(frame=slice(history.sizes["frame"] - 1, None))
    horizon = (rest.time - rest.time[:, 0]).values[0]
    forecast = posterior.forecast(history, horizon, num_samples=draws)
    return forecast.position.values - rest.position.values


def rms(errors):
    return np.sqrt(np.mean(np.square(errors)))


def coverage(errors):
    """The share of true values within their central 90% intervals."""
    low, high = np.quantile(errors, [0.05, 0.95], axis=0, method="weibull")
    return np.mean((low <= 0) & (high >= 0))
