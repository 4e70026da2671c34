"""Driven systems against Lagrange's equations, Coulomb's law and the balance of energy."""

import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import pyro_chaos as pc
from tests.mechanics import angles, coulomb
from tests.mechanics.arms import LENGTHS, MASSES, arms, points

TIME = np.cumsum(np.random.default_rng(0).uniform(0.02, 0.06, 40))


def pushes(width, size=1.0, seed=1):
    return size * np.random.default_rng(seed).normal(size=(len(TIME), width))


def assert_follows(system, position, velocity, u, error=1e-8):
    found = system.simulate(position[0], velocity[0], TIME, input=u)
    assert_allclose(found.position[0], position, rtol=0, atol=error)
    assert_allclose(found.velocity[0], velocity, rtol=0, atol=10 * error)
    assert_array_equal(found.input[0], u)


@pytest.mark.long
def test_every_actuator_with_gains_and_delays_on_arms_with_rotors():
    delay, gain = np.array([0, 0.013, 0.1, -0.02, 0]), np.array([1, -2, 1, 1, 9.81])
    kinds = [(pc.Torque, 0), (pc.Torque, 1), (pc.Force, 1, (2, 0))]
    kinds += [(pc.MovingPivot, (1, 0)), (pc.MovingPivot, (0, 1))]
    actuators = [kind(*args, gain=gain[k], delay=delay[k]) for k, (kind, *args) in enumerate(kinds)]
    loads = {"viscous_friction": [0.2, 0.05], "rotor_inertia": [0.3, 0.02]}
    system = pc.ChainPendulum(LENGTHS, MASSES, rigid_arms=True, actuators=actuators, **loads)
    u = pushes(5)
    truth = coulomb.solve(arms(*loads.values()), [0, 0], [1, -2], [0, 1], TIME, gain * u, delay)
    assert_follows(pickle.loads(pickle.dumps(system)), *points(*truth), u)


def test_a_mass_matrix_needs_what_its_pivot_carries():
    (m, n), u = MASSES, pushes(1, 5)
    carried = torch.tensor([(m + n) / 2, n / 2])
    given = pc.Mechanism.chain(LENGTHS), [[(m + n) / 3, n / 6], [n / 6, n / 3]]
    given += (lambda x: 9.81 * carried @ x[:, 1],)
    with pytest.raises(ValueError, match="Give carried="):
        pc.System(*given, actuators=[pc.MovingPivot((1, 0))])
    system = pc.System(*given, actuators=[pc.MovingPivot((1, 0))], carried=carried)
    truth = coulomb.solve(arms(), [0, 0], [0, 0], [0, 0], TIME, np.pad(u, [(0, 0), (3, 0)]))
    assert_follows(system, *points(*truth), u)


@pytest.mark.long
@pytest.mark.parametrize("kind", [pc.Gyroscope, pc.SpringPendulum])
def test_a_rising_support_is_more_gravity(kind):
    lifted, heavier = kind(actuators=[pc.MovingPivot((0, 0, 1))]), kind(gravity=12.81)
    start = heavier.random_starts(1)
    found = lifted.simulate(*start, TIME[:10], input=3)
    assert_allclose(found.position, heavier.simulate(*start, TIME[:10]).position, atol=1e-8)


@pytest.mark.long
def test_joints_stick_and_slip_by_coulombs_law():
    loads = {"dry_friction": [2.0, 0.8], "viscous_friction": 0.1, "rotor_inertia": [0.1, 0.05]}
    motors = [pc.Torque(0), pc.Torque(1)]
    system = pc.ChainPendulum(LENGTHS, MASSES, rigid_arms=True, actuators=motors, **loads)
    u = np.repeat(pushes(2, [3.0, 0.7], seed=2)[:10], 4, 0)
    q, rate = coulomb.solve(arms(0.1, (0.1, 0.05)), [2, 0.8], [0.1, 0], [0, 0], TIME, u)
    assert len({tuple(stuck) for stuck in rate[1:] == 0}) == 4
    assert_follows(system, *points(q, rate), u, 1e-6)


@pytest.mark.long
@pytest.mark.parametrize(("rigid", "dry", "error"), [(False, None, 1e-8), (True, [3, 0.02], 1e-6)])
def test_the_cart_pole(rigid, dry, error):
    cart, pole, length = 0.8, 0.3, 0.6
    moment, inertia = pole * length / (1 + rigid), pole * length**2 / (1 + 2 * rigid)

    def equations(q, rate, u):
        sin, cos = np.sin(q[1]), np.cos(q[1])
        mass = np.array([[cart + pole + 0.2, moment * cos], [moment * cos, inertia]])
        force = [u[0] + moment * sin * rate[1] ** 2 - 0.5 * rate[0], -9.81 * moment * sin]
        return mass, np.array(force)

    u = np.repeat(pushes(1, 4)[:10], 4, 0)
    q, rate = coulomb.solve(equations, dry or [0, 0], [0.3, 2.5], [0, 0], TIME, u)
    assert dry is None or 5 < (rate[:, 0] == 0).sum() < 35
    tip = angles.cartesian([0, length], q[:, [1, 1]], rate[:, [1, 1]])
    x, v = (own + each[:, :1, None] * [1, 0] for own, each in zip(tip, (q, rate), strict=True))
    sizes = {"cart_mass": cart, "pole_mass": pole, "length": length, "rigid_arms": rigid}
    loads = {"dry_friction": dry, "viscous_friction": [0.5, 0], "rotor_inertia": [0.2, 0]}
    assert_follows(pc.CartPole(**sizes, **loads), x, v, u, error)


@pytest.mark.long
def test_the_work_done_is_the_change_in_energy_and_what_friction_took():
    dry, viscous = np.array([0.5, 0.02]), np.array([0.3, 0.01])
    loads = {"dry_friction": dry, "viscous_friction": viscous, "rotor_inertia": [0.4, 0.01]}
    system = pc.CartPole(rigid_arms=True, actuators=[pc.Force(0, (1, 0)), pc.Torque(0)], **loads)
    time = np.arange(4001) / 2000
    u = np.repeat(np.random.default_rng(0).normal(0, [3, 0.1], (3, 21, 2)), 200, 1)[:, :4001]
    motion = system.simulate(*system.random_starts(3), time, input=u)
    x = motion.position.values
    angle = np.unwrap(np.arctan2(x[..., 1, 0] - x[..., 0, 0], -x[..., 1, 1]))
    moves = np.diff(np.stack([x[..., 0, 0], angle], -1), axis=1)
    work = (u[:, :-1] * moves).sum(-1).cumsum(1)
    lost = (dry * abs(moves) + viscous * 2000 * moves**2).sum(-1).cumsum(1)
    energy = system.energy(motion).values
    assert lost[:, -1].min() > 0.3
    assert_allclose(work, energy[:, 1:] - energy[:, :1] + lost, atol=1e-5)


@pytest.mark.parametrize(("share", "stays"), [(0.93, False), (1.07, True)])
def test_kapitzas_pendulum_stands_if_it_is_shaken_fast_enough(share, stays):
    """A uniform bar does so if the support's greatest speed is over √(2 g × 2 L / 3)."""
    bar = pc.ChainPendulum([0.3], rigid_arms=True, actuators=[pc.MovingPivot((0, 1))])
    frequency, time = 400.0, np.arange(4000) / 2000
    u = share * np.sqrt(2 * 9.81 * 0.2) * frequency * np.cos(frequency * (time + 1 / 4000))
    motion = bar.simulate([[0.003, 0.3]], 0, time, input=u)
    assert (abs(motion.position.sel(axis="x")).max() < 0.004) == stays


@pytest.mark.long
def test_the_field_has_the_gradient_of_friction_that_reverses_and_sticks():
    """Each half swing on a spring loses 2 μ / k, so from 1 the block stops at 6 μ / k − 1."""
    block = pc.Mechanism(1, sliders=[(0, (0, 0), (1, 0))])
    system = pc.System(block, [1.0], lambda x: 50 * x.square().sum(), dry_friction=1.0)
    dry = torch.tensor(15.0, dtype=torch.float64, requires_grad=True)
    start = torch.tensor([1.0, 0, 0, 0], dtype=torch.float64)
    end = pc.solve(system.field("dry_friction"), start, [0, 2], args=(dry,))[-1, 0]
    assert_allclose([end.item(), torch.autograd.grad(end, dry)[0]], [-0.1, 0.06], rtol=2e-3)


def test_one_start_serves_many_inputs_and_the_last_may_be_missing():
    block = pc.Mechanism(1, sliders=[(0, (0, 0), (1, 0))])
    system = pc.System(block, [2.0], lambda x: 0 * x.sum(), actuators=[pc.Force(0, (1, 0))])
    u = np.array([[0, 4, np.nan], [4, -4, np.nan]])[..., None]
    motion = system.simulate([[0, 0]], 0, [0, 1, 2], input=u)
    assert_allclose(motion.position[:, :, 0, 0], [[0, 0, 1], [0, 1, 2]], atol=1e-12)
    again = system.simulate([[0, 0]], 0, [0, 1, 2], input=motion.input.T)
    assert again.equals(motion)


def drive(system=None, **given):
    system = system or pc.CartPole()
    return system.simulate(*system.random_starts(2), [0, 1, 2], **given)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (drive, "needs input="),
        (lambda: drive(pc.ChainPendulum(), input=np.zeros((3, 1))), "has no actuator"),
        (lambda: drive(input=np.zeros((3, 2))), r"shape \(3, 2\), but must be .* \(2, 3, 1\)"),
        (lambda: drive(input=np.zeros((2, 1))), r"shape \(2, 1\)"),
        (lambda: drive(input=np.zeros((3, 3, 1))), r"shape \(3, 3, 1\)"),
        (lambda: drive(input=[0, np.nan, 0]), "gap: input 0 is nan at frame 1"),
        (lambda: drive(input=[0, 0, np.inf]), "gap"),
        (lambda: pc.CartPole(actuators=pc.Torque(0)), "must list"),
        (lambda: pc.CartPole(dry_friction=-1), "must not be negative"),
        (lambda: pc.CartPole(rotor_inertia=[1, 2, 3]), r"rotor_inertia, for \['slider 0', 'hinge"),
        (lambda: pc.ChainPendulum(dim=3, dry_friction=0.1), "joints in the plane"),
        (lambda: pc.System(pc.Mechanism(1), [1], torch.sum, dry_friction=1), "has none"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
