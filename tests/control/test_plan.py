"""Plans for a pendulum that SciPy simulates in its angle."""

import pickle
import warnings
from dataclasses import replace

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from scipy.integrate import solve_ivp
from scipy.optimize import minimize

import pyro_chaos as pc
from pyro_chaos.control import robust

pytestmark = pytest.mark.long
MASS, LENGTH, STEP = 0.8, 0.5, 0.05
WEIGHT = MASS * 9.81 * LENGTH
UP, REST = [[0.0, LENGTH]], (np.array([[0.0, -LENGTH]]), np.zeros((1, 2)))
TASK = {"duration": 3.0, "step": STEP, "limits": 2.0}
UNSEEN = "where the data never went"


def points(angle, rate=0.0):
    sin, cos = np.sin(angle), np.cos(angle)
    return LENGTH * np.array([[sin, -cos]]), LENGTH * rate * np.array([[cos, sin]])


def run(control, seconds, *, gain=1.0, late=0, knock=(-1, 0.0)):
    """The angles and rates at each step's start, and the inputs. They act ``late`` steps late."""
    states, inputs = [np.zeros(2)], [0.0] * late

    def field(t, z, torque):
        return z[1], (torque - WEIGHT * np.sin(z[0])) / (MASS * LENGTH**2)

    for k in range(round(seconds / STEP)):
        state = states[-1] + [0, knock[1] * (k == knock[0])]
        inputs.append(control(k * STEP, *points(*state))[0])
        torque = (gain * inputs[k],)
        states.append(solve_ivp(field, (0, STEP), state, args=torque, rtol=1e-7).y[:, -1])
    return np.array(states), np.array(inputs[late:])


def stands(states):
    return bool((np.cos(states[-15:, 0]) < -np.cos(0.25)).all())


def fitted(late=0, priors=None):
    rng = np.random.default_rng(0)
    pushes = rng.uniform(-1.2, 1.2, 20)
    states, inputs = run(lambda t, *_: [pushes[int(t / 0.25 + 1e-9)]], 5.0, late=late)
    position = np.array([points(angle)[0] for angle in states[:-1, 0]])
    position += 0.002 * rng.standard_normal(position.shape)
    data = pc.trajectories(position, STEP * np.arange(len(inputs)), input=inputs[:, None])
    motor = pc.Torque(joint=0, delay=late * STEP)
    model = pc.CHNN(pc.Mechanism.chain([LENGTH]), actuators=[motor], priors=priors)
    return pc.fit(model, data, progress=False), data


def quietly(function, *args, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return function(*args, **options)


@pytest.fixture(scope="module")
def learned():
    return fitted()


@pytest.fixture(scope="module")
def posterior(learned):
    return learned[0]


@pytest.fixture(scope="module")
def swing(posterior):
    with pytest.warns(UserWarning, match=UNSEEN):
        return pc.plan(posterior, REST, UP, **TASK)


@pytest.fixture(scope="module")
def vague(posterior):
    """The same pendulum, of whose mass little is known, and so of its motor's effect."""
    twin = pickle.loads(pickle.dumps(posterior))
    mixture, mass = twin._mixture, twin._params.slices["mass"]
    root = mixture.scale_tril.clone()
    root[mass] = 0
    root[mass, mass] = 0.3
    mixture.gaussians = dist.MultivariateNormal(mixture.loc, scale_tril=root[None])
    return twin


def test_a_swing_up_does_what_its_forecast_says(swing):
    states, inputs = run(swing.act, 6.0)
    assert stands(states)
    assert swing.success_probability > 0.9
    assert swing.input.shape == (60, 1)
    assert max(abs(inputs).max(), abs(swing.input).max(), abs(swing.forecast["input"]).max()) <= 2
    np.testing.assert_allclose(swing.input[:, 0], inputs[:60], atol=0.4)
    np.testing.assert_allclose(swing.forecast["horizon"], STEP * np.arange(1, 61))
    real = np.array([points(*state) for state in states[1:61]])
    for k, name in enumerate(("position", "velocity")):
        draws = swing.forecast[name].isel(trajectory=0)
        assert (abs(real[:, k] - draws.mean("draw")) < 4 * draws.std("draw") + 1e-4).all()
    assert swing.forecast["position"].std("draw").max() < 0.05 * LENGTH


def test_a_seed_gives_one_plan_and_leaves_the_global_generator(posterior, swing):
    before = torch.random.get_rng_state()
    again = quietly(pc.plan, posterior, REST, UP, **TASK)
    assert again.replan(0.0, REST).success_probability > 0.9
    assert before.equal(torch.random.get_rng_state())
    assert again.input.equals(swing.input)


def test_a_goal_that_needs_a_steady_torque_is_held_by_it(posterior):
    states, inputs = run(pc.plan(posterior, REST, points(0.3)[0], **TASK).act, 8.0)
    assert states[-1, 0] == pytest.approx(0.3, abs=0.01)
    assert inputs[-1] == pytest.approx(WEIGHT * np.sin(0.3), rel=0.03)


@pytest.mark.parametrize(
    ("goal", "options", "remedy"),
    [(UP, {"duration": 1.0}, "raise duration or limits"), (points(1.5)[0], {}, "No steady input")],
)
def test_what_cannot_be_done_is_warned_of(posterior, goal, options, remedy):
    with pytest.warns(UserWarning) as caught:
        plan = pc.plan(posterior, REST, goal, **TASK | options | {"limits": 1.0})
    assert plan.success_probability < 0.05
    assert any(remedy in str(each.message) for each in caught)


def test_the_stated_chance_is_the_share_of_pendulums_that_stand(vague):
    with pytest.warns(UserWarning) as caught:
        plan = pc.plan(vague, REST, UP, **TASK | {"limits": 1.2})
    assert any("The draws disagree" in str(each.message) for each in caught)
    gains = np.exp(0.3 * dist.Normal(0, 1).icdf((torch.arange(40) + 0.5) / 40).numpy())
    share = np.mean([stands(run(plan.act, 5.0, gain=gain)[0]) for gain in gains])
    assert 0.2 < share < 0.85
    assert plan.success_probability == pytest.approx(share, abs=0.1)


def test_a_plan_is_judged_on_other_draws_than_its_own(swing):
    used = swing._setting.plants.draws(swing._start, swing._queue, 32)[0].values["mass"]
    assert not torch.isin(swing._outcome[0].values["mass"], used).any()


def test_the_gradient_over_draws_is_that_of_the_risk(swing, monkeypatch):
    draws = swing._setting.plants.draws(swing._start, swing._queue, 4)[0]
    draws, task, policy = replace(draws, seeds=None), swing._task, swing._policy
    monkeypatch.setattr(robust, "_OUTLIER", np.inf)
    hats = torch.tensor(np.sin(np.linspace(0, np.pi, 61)))[:, None]
    blocks = torch.tensor([[1.0], [1.0], [0.0], [0.0]]).double()

    def risk(push, factor):
        gain = policy.gain * (1 + factor * hats * blocks.T)[:, None]
        paths = draws.follow(
            task.whole(policy._replace(input=policy.input + push * hats, gain=gain))
        )
        return paths, *task.risks(draws, *paths)

    paths, _, weight = risk(0, 0)
    found = robust._gauss_newton(draws, task, policy, paths, weight[0], hats, blocks)[0]
    expected = [(risk(*x)[1] - risk(*-x)[1]).sum() / 2e-5 for x in 1e-5 * np.eye(2)]
    np.testing.assert_allclose(found / paths[0].shape[2], expected, rtol=0.05)


def test_ones_own_cost_is_as_low_as_scipy_makes_it(posterior):
    def cost(time, position, velocity, input):
        return 1e4 * ((position[0, 0] - 0.1 * time) ** 2 + 0.003 * input[0] ** 2)

    def total(inputs):
        states, _ = run(lambda t, *_: [inputs[round(t / STEP)]], 0.6)
        pairs = zip(states, [*inputs, 0.0], strict=True)
        return sum(cost(k * STEP, *points(*z), [u]) for k, (z, u) in enumerate(pairs))

    task = {"cost": cost, "duration": 0.6, "step": STEP, "limits": 0.25}
    plan = pc.plan(posterior, REST, **task)
    best = minimize(total, np.zeros(12), bounds=[(-0.25, 0.25)] * 12, options={"ftol": 1e-5})
    assert abs(best.x).max() == 0.25
    assert total(plan.input.values[:, 0]) == pytest.approx(best.fun, rel=0.02)
    assert np.isnan(plan.success_probability)
    assert plan.act(1.0, *REST) == 0
    assert plan.replan(0.2, REST).input["time"].values[[0, -1]] == pytest.approx([0.2, 0.75])

    middle = float(plan.forecast["position"][:, 0, -1, 0, 0].median())
    with pytest.warns(UserWarning, match="chance of success is only 50%"):
        pc.plan(posterior, REST, success=lambda t, x, v, u: x[-1, 0, 0] > middle, **task)


def test_planning_again_recovers_from_a_knock(swing):
    latest = [swing]

    def receding(time, *state):
        latest.append(latest[-1].replan(time, state))
        return latest[-1].act(time, *state)

    knock = 20, 6.0
    assert not stands(run(swing.act, 3.75, knock=knock)[0])
    assert stands(run(receding, 3.75, knock=knock)[0])
    assert latest[21].input["time"].values[[0, -1]] == pytest.approx([1.0, 2.95])
    assert latest[-1].replan(4.0, REST, duration=2.0).input.shape == (40, 1)


def test_a_history_and_a_trackers_estimate_start_where_a_forecast_does(learned):
    posterior, history = learned[0], learned[1].isel(frame=slice(30))
    tracker, run = posterior.tracker(), history.isel(trajectory=0)
    for frame in zip(*(run[name].values for name in ("time", "position", "input")), strict=True):
        estimate = tracker.update(*frame)
    for start in history, estimate:
        plan = pc.plan(posterior, start, REST[0], **TASK | {"limits": 1.0})
        ours = plan.forecast.isel(horizon=[0])
        theirs = posterior.forecast(history, [STEP], input=ours["input"].mean("draw"))
        assert ours["time"].equals(theirs["time"])
        error = (ours["position"].mean("draw") - theirs["position"].mean("draw")).values
        assert abs(error).max() < 0.001


def test_a_long_delay_is_planned_for(swing):
    plan = quietly(pc.plan, fitted(late=3)[0], REST, UP, **TASK)
    assert plan.success_probability > 0.9
    assert stands(run(plan.act, 6.0, late=3)[0])
    assert not stands(run(swing.act, 6.0, late=3)[0])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"goal": [[0.0, 1.0]]}, "goal is off the constraints"),
        ({"goal": [[0.0, 0.0]]}, "goal is off the constraints"),
        ({"goal": [0.0, 0.5]}, r"shape \(body, axis\) = \(1, 2\)"),
        ({"goal": None}, "something to aim for"),
        *(({"limits": x}, "must be positive") for x in (0, -2.0, np.inf, np.nan, [1.0, 1.0])),
        ({"duration": -1}, "positive number of seconds"),
        ({"step": 5.0}, "from 1 to 5,000"),
        ({"tolerance": 0}, "positive number of metres"),
        ({"num_samples": 0}, "whole number"),
        ({"start": (3 * REST[0], REST[1])}, "do not fit the mechanism"),
        ({"start": REST[0]}, "must be a history"),
        ({"start": pc.trajectories([[REST[0]] * 2] * 2, [0, 1], input=[[0], [0]])}, "is for one"),
        ({"start": pc.trajectories([[REST[0]] * 2], [0, 0.1])}, "has no inputs"),
        ({"cost": lambda t, x, v, u: x}, "one finite number"),
        ({"cost": lambda t, x, v, u: u[0] if t > 1 else x.sum()}, "torch.where"),
        ({"success": 0.9}, "must be a function"),
        ({"success": lambda t, x, v, u: x[:, 0, 1] > 0}, "one bool"),
    ],
)
def test_bad_input_is_refused(posterior, given, message):
    with pytest.raises((ValueError, TypeError), match=message):
        quietly(pc.plan, posterior, **{"start": REST, "goal": UP} | TASK | given)


def test_act_refuses_a_bad_time_or_state(swing):
    with pytest.raises(ValueError, match="this plan begins at 0"):
        swing.act(-1.0, *REST)
    for velocity in (np.full((1, 2), np.inf), np.zeros(2), None):
        with pytest.raises(ValueError, match="must have the shape"):
            swing.act(0.0, REST[0], velocity)


def test_an_unknown_state_gets_the_planned_input(swing):
    unknown = np.full((1, 2), np.nan)
    assert swing.act(0.0, unknown, unknown) == swing.input[0]
    with pytest.warns(UserWarning, match="without feedback"):
        assert swing.act(20 * STEP, REST[0], unknown) == swing.input[20]


def test_a_model_without_actuators_or_with_a_camera_is_refused(learned):
    model = pc.CHNN(pc.Mechanism.chain([LENGTH]), hidden=())
    free = quietly(pc.fit, model, learned[1].drop_vars("input"), progress=False)
    with pytest.raises(ValueError, match="no actuator"):
        pc.plan(free, REST, UP, **TASK)
    filmed = fitted(priors={"camera.roll": dist.Normal(0.0, 0.01)})[0]
    with pytest.raises(ValueError, match=r"priors on \['camera.roll'\]"):
        pc.plan(filmed, REST, UP, **TASK)
