"""The pendulum of Gruver et al. (2021), as a camera would record it."""

import numpy as np

from ..data.recordings import trajectories
from ..mechanics.systems.chain import ChainPendulum
from .holdout import Holdout

LENGTHS = (1.1167, 0.9389, 1.0359)
MASSES = (1.0822, 1.1722, 1.0391)
NOISE = 0.01
_INTERVAL = 0.03
_TRAINING_RUNS, _TEST_RUNS = 20, 20
_HISTORY_FRAMES, _FUTURE_FRAMES = 25, 150


def simulated_holdout(seed: int) -> Holdout:
    """Noisy positions of chaotic runs: some to fit, and others to forecast from their beginning."""
    pendulum = ChainPendulum(LENGTHS, MASSES)
    time = _INTERVAL * np.arange(_HISTORY_FRAMES + _FUTURE_FRAMES)
    starts = pendulum.random_starts(_TRAINING_RUNS + _TEST_RUNS, seed=seed)
    exact = pendulum.simulate(*starts, time)["position"].values
    position = exact + np.random.default_rng([seed, 1]).normal(scale=NOISE, size=exact.shape)
    training, test = np.split(position, [_TRAINING_RUNS])
    return Holdout(
        training=trajectories(training, time),
        history=trajectories(test[:, :_HISTORY_FRAMES], time[:_HISTORY_FRAMES]),
        horizon=time[1 : _FUTURE_FRAMES + 1],
        truth=test[:, _HISTORY_FRAMES:],
        runs=list(range(_TRAINING_RUNS, len(position))),
        stretches=_TEST_RUNS,
    )
