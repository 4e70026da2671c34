"""Sliders against Lagrange's equations, closed forms and the same rail as a function."""

import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import pyro_chaos as pc
from pyro_chaos.models.learned.camera import Camera
from tests.mechanics import angles
from tests.mechanics.test_dynamics import TIME, assert_follows, gravity

RAIL = (0, (0, 0), (1, 0))
CART_POLE = pc.Mechanism(2, rods=[(0, 1, 0.5)], sliders=[RAIL])


def test_cart_pole_on_a_rail_off_the_origin():
    cart, bob, length, point = 1.3, 0.4, 0.5, np.array([2.0, -1.0])

    def acceleration(q, rate):
        sin, cos = np.sin(q[1]), np.cos(q[1])
        mass = [[cart + bob, bob * length * cos], [cos, length]]
        return np.linalg.solve(mass, [bob * length * sin * rate[1] ** 2, -9.81 * sin])

    q, rate = angles.solve(acceleration, [0.2, 2.5], [0.3, -1.0], TIME)
    pole = angles.cartesian([0, length], *(each[:, [1, 1]] for each in (q, rate)))
    x, v = (own + each[:, :1, None] * [1, 0] for own, each in zip(pole, (q, rate), strict=True))
    mechanism = pc.Mechanism(2, rods=[(0, 1, length)], sliders=[(0, point, (-3, 0))])
    assert mechanism.degrees_of_freedom == 2
    assert mechanism.sliders == ((0, (2.0, -1.0), (-1.0, 0.0)),)
    assert_follows(pc.System(mechanism, [cart, bob], gravity([cart, bob])), x + point, v)


def test_a_bead_runs_down_a_rail_in_space():
    point, along = np.array([1.0, 2.0, 3.0]), np.array([2.0, -1.0, 2.0]) / 3
    mechanism = pc.Mechanism(1, dim=3, sliders=[(0, point, 7 * along)])
    time, slope = TIME[:, None, None], -9.81 * along[2]
    x, v = point + along * (time + slope * time**2 / 2), along * (1 + slope * time)
    assert_follows(pc.System(mechanism, [2.0], gravity([2.0])), x, v)


def test_sliders_go_with_loops_functions_and_new_lengths():
    crank = {"rods": [(0, 1, 1.0)], "pivots": [(0, (0, 0), 0.3)]}
    rails = [(1, (0, 0), (1, 0)), (2, (0, 0), (1, 1))]
    both = pc.Mechanism(3, **crank, sliders=rails[:1], constraint=lambda x: x[2, 0] - x[2, 1])
    function = pc.Mechanism(
        3, **crank, constraint=lambda x: torch.stack([x[1, 1], x[2, 0] - x[2, 1]])
    )
    other = pc.Mechanism(3, rods=[(0, 1, 2.0)], pivots=[(0, (0, 0), 0.1)], sliders=rails)
    resized = other._resized(torch.tensor([0.3, 1.0], dtype=torch.float64))
    position = torch.tensor([[0, 0.3], [0.91**0.5, 0], [1, 1]], dtype=torch.float64)
    assert_allclose(resized._all_constraints(position), 0, atol=1e-15)
    state = torch.cat([position, torch.tensor([[1.0, 0], [1, 0], [2, 2]])]).flatten()
    rates = [
        pc.System(mechanism, [1, 2, 3], gravity([1, 2, 3])).field()(0, state)
        for mechanism in (function, both, pc.Mechanism(3, **crank, sliders=rails))
    ]
    assert_allclose(rates[1:], [rates[0]] * 2, atol=1e-12)


def test_a_rod_that_the_rail_implies_is_allowed():
    rails = [(body, (0, 1), (1, 1)) for body in range(3)]
    train = pc.Mechanism(3, rods=[(0, 1, 1.0), (1, 2, 1.0), (0, 2, 2.0)], sliders=rails)
    assert train.degrees_of_freedom == 1


def test_a_longer_pole_leaves_the_cart_on_its_rail():
    camera = Camera(CART_POLE, False, {"lengths": torch.Size([1])})
    state = torch.tensor([[[[1.0, 0], [1.3, 0.4]], [[2, 0], [2.4, -0.3]]]], dtype=torch.float64)
    true = camera.true({"lengths": torch.ones(1, 1).double()}, state[None], torch.tensor([0]))
    assert_allclose(true[0, 0, 0], [[[1, 0], [1.6, 0.8]], [[2, 0], [2.8, -0.6]]], atol=1e-12)
    ladder = pc.Mechanism(2, rods=[(0, 1, 1.0)], sliders=[RAIL, (1, (0, 0), (0, 1))])
    with pytest.raises(ValueError, match="form no loop"):
        Camera(ladder, False, {"lengths": torch.Size([1])})


def test_copies_are_the_same():
    mechanism = pc.Mechanism(1, dim=3, sliders=[(0, (0, 0, 1), (1, 3, 7))])
    for copy in (eval(f"pc.{mechanism!r}"), pickle.loads(pickle.dumps(mechanism))):
        assert copy.sliders == mechanism.sliders


@pytest.mark.parametrize(
    ("sliders", "message"),
    [
        (RAIL, r"list of \(body, fixed point, direction\)"),
        ([(2, (0, 0), (1, 0))], "slider names body 2"),
        ([(0, (0, 0, 0), (1, 0))], "rail is at .* 2 finite"),
        ([(0, (0, 0), 1.0)], "direction is 1.0; it needs 2 finite"),
        ([(0, (0, 0), (0, 0))], "direction is zero"),
        ([RAIL, (0, (0, 0), (0, 1))], "Body 0 is on two sliders"),
    ],
)
def test_bad_sliders_are_refused(sliders, message):
    with pytest.raises(ValueError, match=message):
        pc.Mechanism(2, sliders=sliders)


def test_points_off_the_rail_are_refused():
    system = pc.System(CART_POLE, [1, 1], gravity([1, 1]))
    with pytest.raises(ValueError, match=r"body 0 is typically 0\.5 away from its rail"):
        system.simulate([[40, -0.5], [40, 0]], 0, [0, 1])
