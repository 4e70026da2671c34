"""Cartesian dynamics against solutions in angles, closed forms and invariants."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

import pyro_chaos as pc
from pyro_chaos.mechanics import batch
from pyro_chaos.mechanics.simulation import flat_equations
from pyro_chaos.ode.integrator import Integrator
from tests.mechanics import angles

LENGTHS, MASSES = np.array([1.1167, 0.9389, 1.0359]), np.array([1.0822, 1.1722, 1.0391])
ANGLE, RATE = np.array([1.9, -0.7, 2.4]), np.array([0.5, -2.0, 1.0])
TIME = np.array([0.0, 0.013, 0.4, 0.45, 1.5])


def gravity(weights):
    return lambda x: 9.81 * (torch.tensor(weights, dtype=x.dtype) * x[:, -1]).sum()


def assert_follows(system, position, velocity, time=TIME):
    found = system.simulate(position[0], velocity[0], time)
    assert_allclose(found.position[0], position, rtol=0, atol=1e-8)
    assert_allclose(found.velocity[0], velocity, rtol=0, atol=1e-7)
    energy = system.energy(found)
    assert_allclose(energy - energy[0, 0], 0, atol=1e-7)


@pytest.mark.parametrize("links", [1, 2, 3])
def test_point_masses(links):
    lengths, masses, *start = (each[:links] for each in (LENGTHS, MASSES, ANGLE, RATE))
    truth = angles.point_masses(lengths, masses, *start, TIME)
    assert_follows(pc.ChainPendulum(lengths, masses), *truth, time=TIME + 100)


def test_rigid_arms_from_a_pivot_off_the_origin():
    (a, b), (m, n), pivot = (0.9, 0.7), (1.3, 0.6), np.array([2.0, -1.0])
    inertia = np.array([[(m / 3 + n) * a**2, n * a * b / 2], [n * a * b / 2, n * b**2 / 3]])
    moment = 9.81 * np.array([(m / 2 + n) * a, n * b / 2])
    x, v = angles.cartesian([a, b], *angles.chain(inertia, moment, ANGLE[:2], RATE[:2], TIME))
    mass = [[(m + n) / 3, n / 6], [n / 6, n / 3]]
    mechanism = pc.Mechanism.chain([a, b], pivot=pivot)
    assert_follows(pc.System(mechanism, mass, gravity([(m + n) / 2, n / 2])), x + pivot, v)


def test_spherical_pendulum():
    def acceleration(q, rate):
        sin, cos = np.sin(q[0]), np.cos(q[0])
        return [(rate[1] ** 2 * cos - 9.81 / 0.8) * sin, -2 * rate[0] * rate[1] * cos / sin]

    (tilt, turn), rate = (each.T for each in angles.solve(acceleration, [1.2, 0.3], [1, 2], TIME))
    out = np.stack([np.cos(turn), np.sin(turn), 0 * turn], -1)
    sin, cos, up = np.sin(tilt)[:, None], np.cos(tilt)[:, None], np.array([0, 0, 1])
    x = sin * out - cos * up
    v = rate[0, :, None] * (cos * out + sin * up) + rate[1, :, None] * np.cross(up, x)
    assert_follows(pc.ChainPendulum([0.8], dim=3), 0.8 * x[:, None], 0.8 * v[:, None])


@pytest.mark.long
def test_a_chain_in_space_keeps_its_plane():
    x, v = angles.point_masses(LENGTHS, MASSES, ANGLE, RATE, TIME)
    plane = np.array([[0.6, 0.8, 0.0], [0.0, 0.0, 1.0]])
    assert_follows(pc.ChainPendulum(LENGTHS, MASSES, dim=3), x @ plane, v @ plane)


def test_a_closed_loop():
    # A parallelogram swings as one simple pendulum, whatever its masses.
    x, v = angles.point_masses(np.array([0.7]), np.ones(1), [0.9], [1.0], TIME)
    linkage = pc.Mechanism(2, rods=[(0, 1, 1.5)], pivots=[(0, (0, 0), 0.7), (1, (1.5, 0), 0.7)])
    assert linkage.degrees_of_freedom == 1
    system = pc.System(linkage, [1.0, 3.0], gravity([1.0, 3.0]))
    assert_follows(system, x + np.array([[0, 0], [1.5, 0]]), v.repeat(2, 1))


def test_a_thrown_frame_with_a_redundant_brace():
    corners = np.array([[1.0, 0.5], [-1, 0.5], [-1, -0.5], [1, -0.5]])
    rods = [(a, b, np.linalg.norm(corners[a] - corners[b])) for a in range(4) for b in range(a)]
    frame = pc.Mechanism(4, rods=rods)
    assert frame.degrees_of_freedom == 3
    arms = corners @ Rotation.from_rotvec(np.outer(TIME, [0, 0, 3])).as_matrix()[:, :2, :2].mT
    t, thrown, fall = TIME[:, None, None], np.array([1, 4]), np.array([0, -9.81])
    x, v = arms + thrown * t + fall * t**2 / 2, 3 * arms[..., ::-1] * [-1, 1] + thrown + fall * t
    assert_follows(pc.System(frame, np.ones(4), gravity([1.0] * 4)), x, v)


def test_no_constraints():
    # Kepler's ellipse, by its eccentric anomaly.
    anomaly, e = np.linspace(0, 7, 5), 0.8
    axes = np.array([1, np.sqrt(1 - e**2)])
    x = axes * np.stack([np.cos(anomaly) - e, np.sin(anomaly)], -1)
    v = (
        axes
        * np.stack([-np.sin(anomaly), np.cos(anomaly)], -1)
        / (1 - e * np.cos(anomaly))[:, None]
    )
    system = pc.System(pc.Mechanism(1), [2.0], lambda x: -2 / x.norm())
    assert_follows(system, x[:, None], v[:, None], anomaly - e * np.sin(anomaly))


def test_a_constraint_function():
    def acceleration(q, rate):
        return -2 * q * (9.81 + 2 * rate**2) / (1 + 4 * q**2)

    q, rate = angles.solve(acceleration, [0.5], [0.3], TIME[:3])
    bead = pc.Mechanism(1, constraint=lambda x: x[0, 1] - x[0, 0] ** 2)
    x, v = np.stack([q, q**2], -1), np.stack([rate, 2 * q * rate], -1)
    assert_follows(pc.System(bead, [2.0], gravity([2.0])), x, v, TIME[:3])


def test_a_constraint_function_beside_a_rod():
    mechanism = pc.Mechanism(
        2,
        pivots=[(0, (0, 0), LENGTHS[0])],
        constraint=lambda x: (x[1] - x[0]).norm() - LENGTHS[1],
    )
    truth = angles.point_masses(LENGTHS[:2], MASSES[:2], ANGLE[:2], RATE[:2], TIME[:3])
    assert_follows(pc.System(mechanism, MASSES[:2], gravity(MASSES[:2])), *truth, TIME[:3])


def stepped(dynamics, method, size, start, time):
    field, projection = flat_equations(dynamics.mechanism, lambda: dynamics)
    integrator = Integrator(field, project=projection, method=method, step_size=size)
    return integrator(start.flatten(-3), time).states.unflatten(-1, start.shape[-3:])


def chain_states(time):
    truth = angles.point_masses(LENGTHS, MASSES, ANGLE, RATE, time)
    return pc.ChainPendulum(LENGTHS, MASSES)._dynamics, torch.tensor(np.stack(truth, 1))


@pytest.mark.parametrize(
    ("method", "order", "steps"),
    [("euler", 1, 64), ("midpoint", 2, 32), ("rk4", 4, 24), ("dopri5", 5, 24), ("dop853", 8, 6)],
)
def test_order(method, order, steps):
    dynamics, (start, end) = chain_states([0.0, 0.3])
    errors = []
    for count in (steps, 2 * steps):
        path = stepped(dynamics, method, 0.3 / count, start, [0.0, 0.3])
        errors.append((path[1] - end).norm().item())
    assert np.log2(errors[0] / errors[1]) == pytest.approx(order, rel=0.15)


@pytest.mark.long
def test_long_coarse_rollouts_stay_on_the_rods():
    dynamics, states = chain_states([0.0, 0.5, 1.0])
    path = stepped(dynamics, "rk4", 0.02, states, np.arange(11.0))
    rod, swing = np.moveaxis(np.diff(path.numpy(), axis=-2, prepend=0), 2, 0)
    assert abs(np.linalg.norm(rod, axis=-1) - LENGTHS).max() < 1e-6
    assert abs((rod * swing).sum(-1)).max() < 1e-12
    assert abs(swing[:, -1]).max() > 1


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_small_systems_are_solved_to_rounding_in_any_units(size):
    matrix, x = size * torch.tensor([[2.0, 0.7], [0.7, 1.1]]).double(), torch.rand(2).double()
    found = batch.solve(matrix[..., None], (matrix @ x)[:, None])[:, 0]
    torch.testing.assert_close(found, x, rtol=1e-12, atol=0)
