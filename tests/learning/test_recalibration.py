"""Process noise, and the check on held-back data, on pendulums with forces that the model lacks."""

import math

import numpy as np
import pytest

import pyro_chaos as pc
from pyro_chaos.guides.mixture import Mixture
from pyro_chaos.learning.recalibration import recalibrate
from pyro_chaos.learning.split import split
from tests.mechanics import angles
from tests.recordings import (
    DOUBLE,
    LENGTHS,
    POINTS,
    SINGLE,
    G,
    clock,
    coverage,
    filmed,
    fit,
    misses,
    single,
    swings,
)

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore:The model misses")]


def buffeted(runs, frames, size, memory, seed):
    """A pendulum under an Ornstein–Uhlenbeck torque, by leapfrog steps of 1 ms."""
    rng, step, states = np.random.default_rng(seed), 1e-3, []
    (angle, rate), torque = rng.uniform(-1.2, 1.2, (2, runs, 1)), rng.standard_normal((runs, 1))
    kept = math.exp(-step / memory)
    for count in range(40 * frames):
        states += [(angle, rate)] * (count % 40 == 0)
        angle = angle + step / 2 * rate
        rate = rate + step * (size * torque - G * np.sin(angle))
        angle = angle + step / 2 * rate
        torque = kept * torque + (1 - kept**2) ** 0.5 * rng.standard_normal(torque.shape)
    x, v = angles.cartesian([1.0], *np.transpose(states, (1, 2, 0, 3)))
    return pc.trajectories(x, clock(frames), v)


def test_planted_process_noise_is_found_and_its_bands_hold_without_recalibration():
    data = filmed(buffeted(100, 50, 0.2, 0.3, seed=0), 1e-3)
    posterior = fit(SINGLE, data, recalibrate_forecasts=False)
    found = posterior.summary()["mean"]
    assert found["process_noise.size"] == pytest.approx(0.2, rel=0.15)
    assert found["process_noise.time"] == pytest.approx(0.3, rel=0.35)
    assert found["process_noise.growth"] < 0.05
    assert found["noise"] == pytest.approx(1e-3, rel=0.05)
    truth = buffeted(200, 70, 0.2, 0.3, seed=1)
    errors = misses(posterior, truth, filmed(truth.isel(frame=slice(15)), 1e-3, seed=1), draws=40)
    for band in np.split(errors, [5, 20], axis=2):
        assert 0.85 < coverage(band) < 0.95


@pytest.mark.parametrize(
    "missing",
    [
        lambda angle, rate: -0.05 * rate,
        lambda angle, rate: 0.1 * np.sin(2 * angle[:, ::-1]),
        lambda angle, rate: -0.02 * rate * abs(rate) - 0.1 * angle**3,
    ],
    ids=["friction", "coupling", "drag and a spring"],
)
def test_a_missing_force_leaves_the_true_masses_within_three_sd(missing):
    inertia, moment = POINTS

    def acceleration(angle, rate):
        between = angle[:, :, None] - angle[:, None]
        torque = -(inertia * np.sin(between)) @ rate[..., None] ** 2
        torque += (missing(angle, rate) - moment * np.sin(angle))[..., None]
        return np.linalg.solve(inertia * np.cos(between), torque)

    data = filmed(swings(acceleration, LENGTHS, 120, clock(50), seed=0), 3e-4)
    found = fit(DOUBLE, data).summary()
    for name, truth in {"mass[1, 1]": 0.5, "mass[0, 1]": 0.0}.items():
        assert abs(found.loc[name, "mean"] - truth) < 3 * found.loc[name, "sd"] < 0.05


@pytest.mark.parametrize("wrong", [1 / 4, 4])
def test_held_back_data_rescale_process_noise_of_the_wrong_size(wrong):
    data = buffeted(400, 30, 0.2, 0.3, seed=0)
    posterior = fit(SINGLE, data)
    params, loc = posterior._params, posterior._mixture.loc.clone()
    loc[:, params.slices["process_noise.size"]] += math.log(wrong)
    found = recalibrate(params, Mixture(loc, None), split(posterior.model, data, check=True))
    assert found.weights == pytest.approx(1 / wrong, rel=0.3)
    assert abs(found.coverage_before - 0.9) > 0.08 and abs(found.coverage_after - 0.9) < 0.03


def test_data_too_short_to_spare_any_report_no_coverage():
    found = fit(SINGLE, filmed(single(3, clock(12)))).recalibration
    assert (found.held_back, found.stretches, found.weights, found.start) == (False, 0, 1, 1)
    assert math.isnan(found.coverage_before) and math.isnan(found.coverage_after)


@pytest.mark.long
def test_errors_across_a_rod_widen_the_first_intervals_alone():
    """The filter reads only the errors along the motion, which are a third as large."""
    truth, rng = single(160, clock(40)), np.random.default_rng(0)
    stretch = 0.003 * rng.standard_normal((160, 40, 1, 1))
    data = filmed(truth, 0.001) + truth[["position"]] * stretch
    posterior = fit(SINGLE, data.isel(trajectory=slice(100)), hidden=())
    test = data.isel(trajectory=slice(100, None))
    past = test.isel(frame=slice(30))
    forecast = posterior.forecast(past, clock(4)[1:], observation_noise=True)
    assert 0.85 < pc.calibration(forecast, test, levels=[0.9])["coverage"].mean() < 0.95
    assert posterior.recalibration.coverage_before < 0.75
    assert posterior.recalibration.weights < 1.3
