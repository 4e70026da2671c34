"""The regression and the search for sources, against the systems that made the data."""

from functools import cache

import numpy as np
import pytest
import torch

import pyro_chaos as pc
from pyro_chaos.mechanics.batch import batch_last
from pyro_chaos.mechanics.dynamics import Dynamics
from pyro_chaos.mechanics.friction import Friction
from pyro_chaos.mechanics.potential import Potential
from pyro_chaos.mechanics.simulation import simulate
from pyro_chaos.mechanics.systems.catalogue import CASES
from pyro_chaos.mechanics.systems.pendulums import MagneticPendulum
from pyro_chaos.models.chnn import search
from pyro_chaos.models.chnn.balance import intervals
from pyro_chaos.models.chnn.search import estimate
from pyro_chaos.models.motion import Motion
from pyro_chaos.models.scales import Scales
from tests.recordings import DOUBLE, MASSES, clock, double, filmed

pytestmark = pytest.mark.long

MAGNETS = np.array([(0.15, 0, -1.05), (-0.075, 0.13, -1.05), (-0.075, -0.13, -1.05)])


@cache
def recorded(name, seed=0):
    system = MagneticPendulum(magnets=MAGNETS) if name == "magnets" else CASES[name].build()
    return system, system.simulate(*system.random_starts(40, seed=seed), 0.03 * np.arange(100))


def spoiled(data, noise=0.0, glitches=0.0):
    rng, position = np.random.default_rng(0), data.position.values
    size = noise + 0.3 * (rng.random(position.shape[:2]) < glitches)[..., None, None]
    return pc.trajectories(position + size * rng.standard_normal(position.shape), data.time.values)


def regress(mechanism, data, **options):
    motion = Motion.read(data, mechanism, "data")
    return estimate(motion, mechanism, Scales.measure(motion, mechanism), **options)


def error(name, found):
    """The rms error of the accelerations on other runs, over their rms."""
    system, data = recorded(name, seed=1)
    x, v = (batch_last(torch.tensor(data[kind].values).flatten(0, 1))[None] for kind in data)
    force = sum((s.force(s.estimates(), x) for s in found.sources), found.field[..., None] + 0 * x)
    learned = Dynamics(system.mechanism, found.mass[None], lambda *_: force).acceleration(x, v)
    true = system._dynamics.acceleration(x, v)
    return float((learned - true).norm() / true.norm())


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("arms", set()),
        ("gyroscope", set()),
        ("rotor", set()),
        ("spring", {(0, None)}),
        ("coupled", {(0, 1), (1, 2)}),
    ],
)
def test_exact_data_give_the_true_forces(name, ends):
    system, data = recorded(name)
    found = regress(system.mechanism, data)
    assert len(found.sources) == len(ends)
    assert {(source.body, source.other) for source in found.sources} == ends
    assert error(name, found) < 1e-4
    assert torch.linalg.cond(found.mass) < 1e3


@pytest.mark.parametrize(("noise", "off"), [(0.0, 0.002), (0.001, 0.02)])
def test_magnets_are_found(noise, off):
    system, data = recorded("magnets")
    found = regress(system.mechanism, spoiled(data, noise) if noise else data)
    # On a sphere, only the direction of a source shows in the motion.
    centres = np.array([source.centre / source.centre.norm() for source in found.sources])
    for magnet in MAGNETS:
        assert np.linalg.norm(centres - magnet / np.linalg.norm(magnet), axis=1).min() < off
    assert noise or error("magnets", found) < 1e-3


def test_springs_are_found_among_glitches_and_gaps():
    system, data = recorded("coupled")
    data = spoiled(data, noise=0.001, glitches=0.005)
    data.position.values[:, 37, 1] = np.nan
    found = regress(system.mechanism, data)
    assert sorted((source.body, source.other) for source in found.sources) == [(0, 1), (1, 2)]
    assert error("coupled", found) < 0.05


@pytest.mark.parametrize("runs", [1, 2, 5, 40])
@pytest.mark.parametrize(("noise", "glitches"), [(0, 0), (0.01, 0), (0.001, 0.01)])
def test_a_plain_chain_has_no_source(runs, noise, glitches):
    system, data = recorded("chain3")
    data = spoiled(data.isel(trajectory=slice(runs)), noise, glitches)
    assert regress(system.mechanism, data).sources == ()


def test_too_few_frames_give_no_estimate():
    system, data = recorded("chain3")
    assert regress(system.mechanism, data.isel(trajectory=[0], frame=slice(4))) is None
    assert regress(system.mechanism, data[["position"]].isel(frame=slice(2))) is None


def test_pairs_of_frames_with_velocities_are_enough():
    system, data = recorded("chain3")
    assert error("chain3", regress(system.mechanism, data.isel(frame=slice(2)))) < 0.01


def test_a_known_potential_gives_kilograms_and_leaves_the_rest_to_sources():
    system, data = recorded("spring")
    known = Potential(lambda x: 3 * 20 * (x.square().sum().sqrt() - 1) ** 2)
    found = regress(system.mechanism, data, known=known)
    # The recorded spring is a third as stiff, on 1 kg.
    assert found.known == pytest.approx(1 / 3, rel=1e-5)
    assert found.field[0].tolist() == pytest.approx([0, 0, -9.81], abs=1e-4)
    assert found.sources == ()


def test_friction_is_not_taken_for_a_source_in_dense_frames():
    system = CASES["chain2"].build()
    mechanism, mass = system.mechanism, torch.tensor(system.mass)
    friction = Friction(mechanism, speed=2.0, length=1.0)
    coefficients = torch.zeros(1, len(friction.channels), 3, dtype=torch.float64)
    coefficients[0, 1, 2], coefficients[0, 3, 1] = 0.05, 0.2

    def force(x, v):
        return system._force(x, v) + friction.force(coefficients, x, v)

    start, time = torch.tensor(np.stack(system.random_starts(5), 1)), np.arange(2000) / 500
    path = simulate(Dynamics(mechanism, mass[None], force), start, time).numpy()
    found = regress(mechanism, pc.trajectories(path[:, :, 0], time), friction=friction)
    assert found.sources == ()
    torch.testing.assert_close(found.mass, mass / mass[0, 0], atol=1e-3, rtol=0)
    assert float(found.friction[3, 1] * mass[0, 0]) == pytest.approx(0.2, rel=0.01)
    assert float(found.friction[1, 2] * mass[0, 0]) == pytest.approx(0.05, rel=0.01)


@cache
def clips_near_a_magnet():
    """A double pendulum, in many clips that are each too short for two intervals."""

    def potential(x):
        pull = 0.2 * ((x[1] - x.new_tensor([0.4, -1.5])).square().sum() + 0.4**2) ** -0.5
        return 9.81 * (x[0, 1] + 0.5 * x[1, 1]) - pull

    system, starts = pc.System(DOUBLE, MASSES, potential), double(200, clock(2)).isel(frame=0)
    return filmed(system.simulate(starts.position.values, 0, clock(8)), 2e-4)


def test_every_short_clip_is_used():
    motion = Motion.read(clips_near_a_magnet(), DOUBLE, "data")
    runs = intervals(motion, DOUBLE, Scales.measure(motion, DOUBLE), 1000)[1]
    assert set(runs.tolist()) == set(range(200))
    (source,) = regress(DOUBLE, clips_near_a_magnet()).sources
    assert source.body == 1 and np.hypot(*(source.centre.numpy() - [0.4, -1.5])) < 0.1


def test_a_network_that_stands_in_for_a_source_leaves_the_masses_in_doubt(monkeypatch):
    monkeypatch.setattr(search, "_search", lambda regression, fit, *_: fit)
    posterior = pc.fit(pc.CHNN(DOUBLE), clips_near_a_magnet(), progress=False)
    table = posterior.summary()
    assert "g" not in table.index
    for name, truth in {"mass[1, 1]": 0.5, "mass[0, 1]": 0.0}.items():
        assert abs(table["mean"][name] - truth) < 3 * table["sd"][name] < 0.02
