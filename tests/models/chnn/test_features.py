"""The distances that a CHNN's network sees."""

import pytest
import torch
from numpy.testing import assert_allclose

import pyro_chaos as pc
from pyro_chaos.mechanics.batch import batch_last
from pyro_chaos.models.chnn.features import loose_pairs
from tests.recordings import DOUBLE, clock


@pytest.mark.parametrize(
    ("mechanism", "rows"),
    [
        (DOUBLE, []),
        (pc.Mechanism(1, constraint=lambda x: x[0, 1]), []),
        (pc.Mechanism(20), []),
        (pc.Mechanism(2), [[1, -1], [1, 0], [0, 1]]),
        (pc.CoupledPendulums(masses=[1, 1]).mechanism, [[1, -1]]),
        (
            pc.Mechanism(3, rods=[(0, 1, 1.0)], pivots=[(0, (0, 0), 1.0)]),
            [[1, 0, -1], [0, 1, -1], [0, 0, 1]],
        ),
    ],
)
def test_only_points_that_no_rods_join_have_a_distance(mechanism, rows):
    assert loose_pairs(mechanism).tolist() == rows


def test_the_force_is_that_of_the_potential():
    system = pc.CoupledPendulums()
    model = pc.CHNN(system.mechanism, hidden=(3, 2))
    windows = model.prepare(system.simulate(*system.random_starts(4), clock(3)))
    unknowns, generator = model._parameterisation, torch.Generator().manual_seed(0)
    flat = torch.randn(1, unknowns.size, generator=generator, dtype=torch.float64)
    position = windows.guess[:, 0].clone().requires_grad_()
    energy = unknowns.potential(unknowns.constrain(flat), position).sum()
    points, (gradient,) = batch_last(position.detach()[None]), torch.autograd.grad(energy, position)
    force = unknowns.dynamics_at(flat).force(points, points)[0]
    assert_allclose(force, -batch_last(gradient), atol=1e-12)


@pytest.mark.long
def test_four_units_learn_a_spring():
    system = pc.SpringPendulum(dim=2)
    runs = system.simulate(*system.random_starts(60), clock(23)).isel(frame=slice(20, None))
    training, test = runs.isel(trajectory=slice(40)), runs.isel(trajectory=slice(40, None))
    model = pc.CHNN(system.mechanism, hidden=(4,))
    posterior = pc.fit(model, training, progress=False, recalibrate_forecasts=False)
    forecast = posterior.forecast(test.isel(frame=[0]), clock(3)[1:], num_samples=10)
    # From coordinates alone the error is over ten times this.
    assert pc.relative_error(forecast, test).median() < 1e-4
