"""States to start the true systems from: a user's, and random ones."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..manifold import check_fit, check_shape, distance, project
from ..mechanism import Mechanism

#: Positions and velocities, each ``(count, body, axis)``.
State = tuple[np.ndarray, np.ndarray]


@torch.no_grad()
def checked_start(mechanism: Mechanism, position: ArrayLike, velocity: ArrayLike) -> Tensor:
    """The allowed states ``(trajectory, 2, body, axis)`` next to a user's."""
    x, v = np.array(position, dtype=float, ndmin=3), np.asarray(velocity, dtype=float)
    check_shape(mechanism, x.shape, "position")
    try:
        state = torch.tensor(np.stack(np.broadcast_arrays(x, v), 1))
    except ValueError:
        raise ValueError(
            f"velocity has shape {v.shape}, which does not go with position's {x.shape}."
        ) from None
    if state.dim() != 4 or len(state) == 0 or not state.isfinite().all():
        raise ValueError("position and velocity must be finite, (trajectory, body, axis).")
    # check_fit forgives a minority of recorded frames, but every start must fit.
    worst = int(distance(mechanism, state[:, 0]).argmax())
    check_fit(mechanism, state[worst : worst + 1, 0], f"position[{worst}]")
    return project(mechanism, state)


def generator(count: int, seed: int) -> np.random.Generator:
    if not isinstance(count, int | np.integer) or count < 1:
        raise ValueError(f"count is {count!r}; it must be a positive whole number.")
    return np.random.default_rng(seed)


def hanging(tilt: np.ndarray) -> np.ndarray:
    """Unit vectors that lean from straight down by the horizontal vectors ``tilt``, in radians."""
    angle = np.linalg.norm(tilt, axis=-1, keepdims=True)
    return np.concatenate([tilt * np.sinc(angle / np.pi), -np.cos(angle)], -1)


def across(direction: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Standard normal vectors at right angles to unit vectors."""
    drawn = rng.standard_normal(direction.shape)
    return drawn - direction * (drawn * direction).sum(-1, keepdims=True)


def chain_starts(mechanism: Mechanism, count: int, rng: np.random.Generator) -> State:
    lengths = mechanism._lengths.numpy()[:, None]
    shape = (count, mechanism.num_bodies, mechanism.dim)
    angle, rate = rng.standard_normal((2, *shape[:2]))
    rod, swing = np.zeros(shape), np.zeros(shape)
    rod[..., 0], rod[..., -1] = np.sin(angle), -np.cos(angle)
    swing[..., 0], swing[..., -1] = rate * np.cos(angle), rate * np.sin(angle)
    # The paper's rods are about 1 m. Other chains get the same motion, to scale.
    unit = 2.0 ** np.round(np.log2(lengths.mean()))
    lengths = lengths / unit
    position = np.cumsum(lengths * rod, 1) + 0.2 * rng.standard_normal(shape)
    velocity = 3 * (0.5 * np.cumsum(lengths * swing, 1) + 0.4 * rng.standard_normal(shape))
    position, velocity = _project_together(position, velocity, lengths[:, 0])
    state = torch.tensor(np.stack([unit * position, np.sqrt(unit) * velocity], 1))
    projected = project(mechanism, state, iterations=30).numpy()
    return projected[:, 0], projected[:, 1]


def _project_together(position: np.ndarray, velocity: np.ndarray, lengths: np.ndarray) -> State:
    """Newton's shortest steps in (x, v) at once onto a chain's Φ = 0 and dΦ/dt = 0.

    This keeps about a tenth more kinetic energy than moving x first and v afterwards.
    """
    count, bodies, _ = position.shape
    links = np.eye(bodies) - np.eye(bodies, k=-1)
    state = np.stack([position, velocity], 1)
    for _ in range(10):
        rod, swing = np.moveaxis(links @ state, 1, 0)
        by_rod, by_swing = (
            (links[..., None] * each[:, :, None]).reshape(count, bodies, -1)
            for each in (rod, swing)
        )
        jacobian = np.block([[by_rod, 0 * by_rod], [by_swing, by_rod]])
        value = np.hstack([((rod**2).sum(-1) - lengths**2) / 2, (rod * swing).sum(-1)])
        move = jacobian.mT @ np.linalg.solve(jacobian @ jacobian.mT, value[..., None])
        state -= move.clip(-1, 1).reshape(state.shape)
    return state[:, 0], state[:, 1]
