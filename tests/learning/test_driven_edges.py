"""Driven recordings that are not one full row of positions and inputs for each frame."""

from functools import cache

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from numpy.testing import assert_allclose

import pyro_chaos as pc
from pyro_chaos.mechanics.inputs import Inputs
from pyro_chaos.models.motion import Motion
from tests.learning.test_driven import assert_within_3_sd, bob, pushes, recorded
from tests.recordings import SINGLE, clock

TIME = clock(150)
PUSHES = pushes(np.random.default_rng(0), 150, [2.0])
# Noisy inputs are recorded so many times for each position.
FASTER = 11


def driven(*actuators, **options):
    return pc.CHNN(SINGLE, actuators=actuators or [pc.Torque(0)], hidden=(), **options)


@cache
def fast_inputs():
    time = clock(200 * FASTER, 0.03 / FASTER)
    u = np.sin(np.outer(time, [2.0, 4.7, 7.3])).sum(1, keepdims=True)
    position, _ = bob(u, time)
    data = recorded(position, time, u + np.random.default_rng(3).normal(size=u.shape), noise=0.002)
    data.position[:, np.arange(len(time)) % FASTER > 0] = np.nan
    return pc.fit(driven(), data, progress=False), data, position, u


@pytest.mark.long
def test_inputs_may_be_recorded_faster_than_positions():
    posterior, data, position, u = fast_inputs()
    assert_within_3_sd(posterior.summary(), {"mass[0, 0]": 0.7, "noise": 0.002}, share=0.1)
    now, horizon = 60 * FASTER + 4, data.time.values[0, 1:101]
    found = posterior.forecast(data.isel(frame=slice(now + 1)), horizon, input=u[now : now + 100])
    assert_allclose(found.position.mean("draw")[0], position[now + 1 : now + 101], atol=0.01)


@pytest.mark.long
def test_updates_that_bring_only_an_input_do_not_discount_the_trackers_frames():
    posterior, data, _, u = fast_inputs()

    def sd(step):
        tracker = posterior.tracker()
        for k in range(0, 20 * FASTER + 1, step):
            found = tracker.update(data.time[0, k], data.position[0, k], u[k])
        return np.linalg.norm(found.position_sd)

    assert sd(1) == pytest.approx(sd(FASTER), rel=0.1)


def test_a_gap_keeps_the_pace_of_the_positions_and_a_run_keeps_its_end():
    shown, position = [0, 3, 6, 10, 19, 22], np.full((25, 1, 2), np.nan)
    position[shown] = still = [[0.0, -1.0]]
    times, inputs = [np.arange(25.0), np.arange(4.0)], [np.ones((25, 1)), np.ones((4, 1))]
    data = pc.trajectories([position, np.array([still] * 4)], times, input=inputs)
    time = Motion.read(data, SINGLE, "data", 1).paced().time
    assert time[0].tolist() == sorted([*shown, 13, 16, 23, 24])
    assert time[1, time[1].isfinite()].tolist() == [0, 1, 2, 3]


def test_each_runs_moments_are_of_its_own_inputs():
    time = torch.tensor([[0.0, 1.0, 1.0], [50.0, 50.5, 51.0]]).double()
    value = torch.tensor([[[1.0], [3.0], [3.0]], [[-2.0], [4.0], [8.0]]]).double()
    frames = time[:, :1] + torch.tensor([-3.0, 0.0, 1.0, 5.0])
    found = Inputs(time, value).moments(frames, torch.tensor([0.25]).double())[:, 1:, :, 0, 0]
    assert_allclose(found[..., 0] + 0.25 * found[..., 1], [[1, 1, 2.875], [-2, -0.5, 7.75]])


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:The chains")
def test_a_learned_delay_compiles():
    data = recorded(bob(PUSHES, TIME, delay=0.055)[0], TIME, PUSHES, noise=0.002)
    model = driven(priors={"actuator.delay": dist.Uniform(0.0, 0.1)})
    windows, counts = model.prepare(data), {"num_samples": 4, "warmup_steps": 2, "num_chains": 1}
    assert len(windows) > 1
    # Falling back to torch gives a warning, which is an error here.
    pc.sample(model, windows, progress=False, **counts)


@pytest.mark.long
def test_one_frame_needs_no_input_though_a_length_is_learned():
    position, velocity = bob(PUSHES, TIME)
    errors = 0.002 * np.random.default_rng(0).normal(size=(2, *position.shape))
    data = pc.trajectories(position + errors[0], TIME, velocity + errors[1], input=PUSHES)
    model = driven(priors={"lengths": dist.LogNormal(0.0, 0.05)})
    start = data.isel(frame=[60]).drop_vars("input")
    found = pc.fit(model, data, progress=False).forecast(start, TIME[1:11], input=PUSHES[60:70])
    assert_allclose(found.position.mean("draw")[0], position[61:71], atol=0.01)


def test_a_torque_that_never_acts_is_refused_beside_a_moving_pivot():
    data = recorded(bob(PUSHES, TIME, shaken=True)[0], TIME, PUSHES * [1, 0])
    with pytest.raises(ValueError, match=r"inputs \[1\] are zero throughout"):
        driven(pc.MovingPivot((1, 0)), pc.Torque(0)).prepare(data)


@pytest.mark.long
def test_a_moving_pivot_gives_the_true_g_for_a_bar():
    data = recorded(bob(PUSHES, TIME, shaken=True)[0], TIME, PUSHES)
    posterior = pc.fit(driven(pc.MovingPivot((1, 0))), data, progress=False)
    assert_within_3_sd(posterior.summary(), {"g": 9.81}, share=0.01)


@pytest.mark.long
def test_a_constant_force_passes_for_gravity_and_the_warning_says_what_that_costs():
    # Gravity and 2 N along x on 0.7 kg are a stronger gravity, turned by this angle.
    turn, u = np.arctan2(2.0, 0.7 * 9.81), np.full((150, 1), 2.0)
    swing = bob(0 * u, TIME / np.sqrt(np.cos(turn)), start=1.0)[0] @ [1, 1j] * np.exp(1j * turn)
    data = recorded(np.stack([swing.real, swing.imag], -1), TIME, u, noise=0.002)
    with pytest.warns(UserWarning, match="Forecasts under other inputs may be far off"):
        pc.fit(driven(pc.Force(0, (1, 0))), data, progress=False)
