"""M(q) q̈ = f(q, q̇, u) + Coulomb's friction, by SciPy, with an event at each stop and each slip."""

from itertools import pairwise, product

import numpy as np
from scipy.integrate import solve_ivp


def solve(equations, dry, q, rate, time, inputs, delay=0.0):
    """Coordinates and their rates ``(frame, coordinate)``, under inputs that are held.

    :param equations: From q, q̇ and u to M and f.
    """
    dry, z, size = np.asarray(dry, float), np.array([*q, *rate], float), len(q)
    delay, states = np.broadcast_to(delay, inputs.shape[1]), [z]
    knots = np.unique(np.r_[time, (time[:, None] + delay).ravel()].clip(time[0], time[-1]))
    for now, end in pairwise(knots):
        frames = (np.searchsorted(time, (now + end) / 2 - delay) - 1).clip(0)
        u = inputs[frames, np.arange(len(delay))]
        while now < end:
            signs = _signs(equations, dry, z, u)

            def field(_, z, signs=signs, u=u):
                return np.r_[z[size:], _motion(equations, dry, z, u, signs)[0]]

            events = [_event(equations, dry, u, signs, k) for k in np.flatnonzero(dry)]
            options = {"rtol": 1e-12, "atol": 1e-12, "max_step": 0.002 if events else np.inf}
            found = solve_ivp(field, (now, end), z, "DOP853", events=events, **options)
            now, z = found.t[-1], found.y[:, -1].copy()
            z[size:][(dry > 0) & (signs * z[size:] <= 0)] = 0
        if end in time:
            states.append(z)
    return np.split(np.array(states), 2, axis=1)


def _motion(equations, dry, z, u, signs):
    """q̈, and the friction that holds each coordinate whose sign is 0."""
    (mass, force), free = equations(*np.split(z, 2), u), signs != 0
    second = np.zeros(len(dry))
    second[free] = np.linalg.solve(mass[np.ix_(free, free)], (force - dry * signs)[free])
    return second, force - mass @ second


def _signs(equations, dry, z, u):
    rate = z[len(dry) :]
    choices = [
        (0, 1, -1) if mu and not w else (np.sign(w) or 1,) for mu, w in zip(dry, rate, strict=True)
    ]
    for signs in map(np.array, product(*choices)):
        second, held = _motion(equations, dry, z, u, signs)
        allowed = np.where(signs == 0, abs(held) <= dry, signs * second > 0)
        if allowed[(rate == 0) & (dry > 0)].all():
            return signs
    raise AssertionError("Coulomb's law has one solution.")


def _event(equations, dry, u, signs, k):
    def margin(_, z):
        if signs[k]:
            return signs[k] * z[len(dry) + k] + 1e-11
        return dry[k] - abs(_motion(equations, dry, z, u, signs)[1][k]) + 1e-11

    margin.terminal = True
    return margin
