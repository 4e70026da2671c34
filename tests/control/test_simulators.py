"""Swing-ups in simulators that others wrote, from a few seconds of random pushes."""

import numpy as np
import pytest

from tests.control import simulators as sim


@pytest.mark.long
@pytest.mark.parametrize("kind", [sim.Pendulum, sim.CartPole, sim.Pendubot])
def test_it_swings_up_and_holds(kind):
    world = kind(np.random.default_rng(0))
    posterior = sim.learn(world, [sim.pushed(world, world.first)])
    plan = sim.make_plan(world, posterior)
    assert plan.success_probability > 0.8
    assert sim.attempt(world, posterior, plan)[1]
    inputs = np.append(plan.input.values, np.zeros((1000, 1)), 0)
    blind = sim.run(world, lambda t, *_: inputs[round(t / world.step)], world.duration + 2)
    assert not blind[1][-20:].all()
