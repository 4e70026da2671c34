"""Driven mechanisms, learned from recordings that SciPy makes in angles with Coulomb's law."""

import pickle
from functools import cache

import numpy as np
import pyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pyro.infer import Predictive

import pyro_chaos as pc
from tests.mechanics import angles, coulomb
from tests.mechanics.arms import LENGTHS, MASSES, arms, points
from tests.recordings import SINGLE, clock

pytestmark = pytest.mark.long

DRY, VISCOUS, ROTOR = np.array([0.5, 0.25]), np.array([0.2, 0.05]), 0.03
# Uniform bars have a third of their mass at each end, and a sixth between the ends.
MASS = {"mass[0, 0]": MASSES.sum() / 3, "mass[0, 1]": MASSES[1] / 6, "mass[1, 1]": MASSES[1] / 3}
TIME, NOISE = clock(300, 0.02), 5e-4
ELBOW = "joint at body 0, rods 0 and 1"


def pushes(rng, frames, sizes, held=6):
    return np.repeat(rng.normal(size=(frames // held + 1, len(sizes))), held, 0)[:frames] * sizes


def recorded(position, time, u, noise=NOISE, seed=0):
    errors = noise * np.random.default_rng(seed).normal(size=np.shape(position))
    return pc.trajectories(position + errors, time, input=u)


@cache
def arms_run(seed):
    u = pushes(np.random.default_rng(seed), len(TIME), [4.0, 1.2])
    q, rate = coulomb.solve(arms(VISCOUS, (0, ROTOR)), DRY, [0.5, -0.5], [0, 0], TIME, u)
    return *points(q, rate), u, rate


def arms_model():
    motors = [pc.Torque(0), pc.Torque(1)]
    return pc.CHNN(pc.Mechanism.chain(LENGTHS), friction=True, actuators=motors)


@cache
def arms_posterior():
    position, _, u, _ = map(np.array, zip(*map(arms_run, range(3)), strict=True))
    data = recorded(position, TIME, u).assign_coords(actuator=["shoulder", "elbow"])
    return pc.fit(arms_model(), data, progress=False)


def bob(u, time, delay=0.0, start=0.3, mass=0.7, shaken=False):
    """A rod of 1 m with a point mass under a torque, or a uniform bar on a pivot shaken along x."""

    def equations(q, rate, u):
        if shaken:
            return np.array([[1 / 3]]), -(9.81 * np.sin(q) + u * np.cos(q)) / 2
        return np.array([[mass]]), u - mass * 9.81 * np.sin(q)

    return angles.cartesian([1.0], *coulomb.solve(equations, [0], [start], [0], time, u, delay))


def assert_within_3_sd(table, truth, share):
    for name, value in truth.items():
        mean, sd = table.loc[name, ["mean", "sd"]]
        assert abs(mean - value) < 3 * sd < 3 * share * value, name


def test_masses_rotor_and_friction_come_out_in_si_units():
    table = arms_posterior().summary()
    assert_within_3_sd(table, MASS | {"g": 9.81}, share=0.02)
    loads = {"dry friction, pivot 0": DRY[0], f"dry friction, {ELBOW}": DRY[1]}
    assert_within_3_sd(table, loads | {f"rotor inertia, {ELBOW}": ROTOR}, share=0.1)
    assert table.unit["mass[0, 0]"] == "kg"
    assert table.unit[f"rotor inertia, {ELBOW}"] == "kg m²"


def test_forecasts_follow_the_inputs_to_come():
    position, _, u, _ = arms_run(9)
    starts = range(60, 240, 20)
    past = [recorded(position[: k + 1], TIME[: k + 1], u[: k + 1]) for k in starts]
    history = pc.trajectories(
        [x.position[0] for x in past], [x.time[0] for x in past], input=[x.input[0] for x in past]
    )
    future = np.array([u[k : k + 40] for k in starts])
    drawn = arms_posterior().forecast(history, TIME[1:41], input=future).position.values
    error = drawn.mean(0) - [position[k + 1 : k + 41] for k in starts]
    assert np.abs(error).max() < 0.01
    assert 0.5 < np.sqrt(np.mean(error**2 / drawn.var(0))) < 1.5
    late = arms_posterior().forecast(history, TIME[1:41], input=np.roll(future, 1, 1))
    assert np.abs(late.position.mean("draw").values - drawn.mean(0)).max() > 0.03


def test_a_load_below_the_dry_friction_moves_nothing():
    hanging = points(np.zeros((1, 2)), np.zeros((1, 2)))
    start = pc.trajectories(hanging[0], [0.0], hanging[1])

    def moved(share):
        found = arms_posterior().forecast(start, [5.0], input=[share * DRY], num_samples=20)
        return float(np.abs(found.position - hanging[0]).max())

    assert moved(0.7) < 1e-4 < 0.01 < moved(1.4)


def test_the_work_done_is_the_change_in_energy_and_what_friction_took():
    position, _, u, rate = arms_run(9)
    found = arms_posterior().smooth(recorded(position, TIME, u), num_samples=50)
    turns = (rate[1:] + rate[:-1]) / 2 * 0.02
    taken = DRY * np.abs(turns) + VISCOUS * turns**2 / 0.02
    kept = np.cumsum((u[:-1] * turns - taken).sum(1))
    energy = found.energy.mean("draw").values[0]
    assert_allclose(energy[1:] - energy[0], kept, atol=0.02 * np.ptp(kept))
    assert taken.sum() > np.ptp(kept)


def test_the_tracker_takes_inputs_with_each_frame_or_after_it():
    position, velocity, u, _ = arms_run(9)
    frames = recorded(position, TIME, u).position.values[0]
    first, second = arms_posterior().tracker(), arms_posterior().tracker()
    for k in range(100):
        found = first.update(TIME[k], frames[k], u[k])
        assert_array_equal(second.update(TIME[k], frames[k]).velocity, found.velocity)
        second.set_input(u[k])
    assert (np.abs(found.velocity - velocity[99]) < 4 * found.velocity_sd + 1e-4).all()
    assert found.velocity_sd.max() < 0.01
    ahead = first.forecast(TIME[1:26], input=u[99:124]).position.mean("draw")[0]
    assert_allclose(ahead, position[100:125], atol=0.005)

    second.update(TIME[100], frames[100])
    with pytest.raises(ValueError, match="frame at t = 2 has no input"):
        second.update(TIME[101], frames[101], u[101])
    with pytest.raises(ValueError, match="has 1 input, but the model has 2 actuators"):
        first.update(TIME[100], frames[100], 1.0)
    with pytest.raises(ValueError, match="no gaps"):
        first.update(TIME[100], frames[100], [1.0, np.nan])


def test_inputs_are_saved_pickled_and_exported(tmp_path):
    position, _, u, _ = arms_run(9)
    posterior, history = arms_posterior(), recorded(position[:50], TIME[:50], u[:50])
    posterior.save(tmp_path / "arms.nc")
    wanted = posterior.forecast(history, TIME[1:9], input=u[49:57], num_samples=5)
    loaded = pc.load(tmp_path / "arms.nc")
    assert loaded.forecast(history, TIME[1:9], input=u[49:57], num_samples=5).equals(wanted)
    assert pickle.loads(pickle.dumps(posterior)).summary().equals(posterior.summary())
    exported = loaded.to_arviz(num_samples=4)
    given = exported.constant_data
    assert_array_equal(given["input"][0, :20], arms_run(0)[2][:20])
    assert_array_equal(given["input_time"][0, :20], TIME[:20])
    assert exported.posterior["rotor"].joint.values.tolist() == [ELBOW]


def test_a_forecast_refuses_inputs_that_do_not_fit():
    position, _, u, _ = arms_run(9)
    history, forecast = recorded(position[:50], TIME[:50], u[:50]), arms_posterior().forecast
    for given, message in [
        (None, "needs input="),
        (u[:3, :1], r"must be \(trajectory, horizon, actuator\) = \(1, 3, 2\)"),
        (u[:4], "has the shape"),
        (u[:3] * [1, np.nan], "has a gap"),
    ]:
        with pytest.raises(ValueError, match=message):
            forecast(history, TIME[1:4], input=given)
    swapped = history.assign_coords(actuator=["elbow", "shoulder"])
    for past, given in [(swapped, u[:3]), (history, swapped.input[:, :3])]:
        with pytest.raises(ValueError, match=r"in the order \['shoulder', 'elbow'\]"):
            forecast(past, TIME[1:4], input=given)
    with pytest.raises(ValueError, match="history has no inputs, but the model has 2"):
        forecast(history.drop_vars("input"), TIME[1:4], input=u[:3])


def test_a_gain_and_a_delay_are_learned():
    time, u = clock(300, 0.03), pushes(np.random.default_rng(0), 300, [2.0], held=3)
    position, _ = bob(1.6 * u, time, delay=0.071)
    priors = {"actuator.gain": dist.LogNormal(0.0, 1.0), "actuator.delay": dist.Uniform(0.0, 0.1)}
    priors["mass"] = dist.LogNormal(np.log(0.7), 0.001)
    model = pc.CHNN(SINGLE, actuators=[pc.Torque(0)], priors=priors)
    posterior = pc.fit(
        model, (data := recorded(position, time, u))[["position", "input"]], progress=False
    )
    truth = {"actuator.gain[0]": 1.6, "actuator.delay[0]": 0.071}
    assert_within_3_sd(posterior.summary(), truth, share=0.03)
    # The inputs of the history's last frames have yet to act, and those of empty frames count too.
    history = data.isel(frame=slice(201)).copy(deep=True)
    history.position[:, -4:] = np.nan
    ahead = posterior.forecast(history, time[1:21], input=u[200:220]).position.mean("draw")
    assert_allclose(ahead[0], position[201:221], atol=0.002)
    tracker = posterior.tracker()
    for k in range(150, 201):
        tracker.update(time[k], history.position[0, k], u[k])
    ahead = tracker.forecast(time[1:21], input=u[200:220]).position.mean("draw")
    assert_allclose(ahead[0], position[201:221], atol=0.003)


def test_a_moving_pivot_pulls_on_a_bar_as_gravity_does():
    time, u = clock(200, 0.03), pushes(np.random.default_rng(0), 200, [3.0])
    model = pc.CHNN(SINGLE, actuators=[pc.MovingPivot((1, 0))])
    posterior = pc.fit(model, recorded(bob(u, time, shaken=True)[0], time, u), progress=False)
    assert_within_3_sd(posterior.summary(), {"pivot_share[0]": 0.5}, share=0.02)


def test_noise_in_dense_inputs_does_not_pass_for_mass():
    time, rng = clock(5000, 0.002), np.random.default_rng(0)
    u = np.sin(np.outer(time, [2.0, 4.7, 7.3])).sum(1, keepdims=True)
    data = recorded(bob(u, time)[0], time, u + 1.5 * rng.normal(size=u.shape), noise=1e-6)
    posterior = pc.fit(pc.CHNN(SINGLE, actuators=[pc.Torque(0)]), data, progress=False)
    assert_within_3_sd(posterior.summary(), {"mass[0, 0]": 0.7}, share=0.1)


@pytest.mark.parametrize("kind", [pc.AutoEnsemble, pc.AutoSWAG, "solmc"])
def test_every_guide_finds_the_mass(kind):
    time, u = clock(150), pushes(np.random.default_rng(0), 150, [2.0])
    model = pc.CHNN(SINGLE, actuators=[pc.Torque(0)], hidden=())
    data = recorded(bob(u, time)[0], time, u, noise=0.005)
    how = {"kernel": kind} if kind == "solmc" else {"guide": kind(model)}
    posterior = pc.fit(model, data, progress=False, **how)
    assert_within_3_sd(posterior.summary(), {"mass[0, 0]": 0.7}, share=0.02)
    if kind is pc.AutoSWAG:
        predictive = Predictive(model, guide=posterior.guide, num_samples=3)
        drawn = predictive(windows := model.prepare(data), observe=False)["position"]
        errors = drawn.reshape(3, *windows.seen[:, :, 0].shape) - windows.recorded[:, :, 0]
        assert errors[:, windows.seen[:, :, 0]].std() < 0.015


def test_an_actuator_with_the_wrong_sign_is_warned_of():
    time, u = clock(150), pushes(np.random.default_rng(0), 150, [2.0])
    model = pc.CHNN(SINGLE, actuators=[pc.Torque(0)], hidden=())
    with pytest.warns(UserWarning) as caught:
        pc.fit(model, recorded(bob(u, time)[0], time, -u), progress=False)
    assert any("actuators' order and signs" in str(each.message) for each in caught)


def test_a_cart_that_travels_far_gives_its_masses():
    def equations(q, rate, u):
        """A cart of 1 kg, and 0.1 kg on a rod of 0.5 m."""
        cos, sin = np.cos(q[1]), np.sin(q[1])
        force = [u[0] + 0.05 * sin * rate[1] ** 2, -0.05 * 9.81 * sin]
        return np.array([[1.1, 0.05 * cos], [0.05 * cos, 0.025]]), np.array(force)

    u = pushes(np.random.default_rng(0), len(TIME), [5.0])
    (x, angle), _ = (each.T for each in coulomb.solve(equations, [0, 0], [0, 2], [3, 0], TIME, u))
    position = np.stack([[x, 0 * x], [x + 0.5 * np.sin(angle), -0.5 * np.cos(angle)]])
    assert np.ptp(x) > 10
    cart = pc.Mechanism(2, rods=[(0, 1, 0.5)], sliders=[(0, (0, 0), (1, 0))])
    model = pc.CHNN(cart, actuators=[pc.Force(body=0, direction=(1, 0))])
    posterior = pc.fit(model, recorded(position.transpose(2, 0, 1), TIME, u), progress=False)
    assert_within_3_sd(posterior.summary(), {"mass[0, 0]": 1.0, "mass[1, 1]": 0.1}, share=0.01)
