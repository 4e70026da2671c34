"""Uncertain rods, markers and camera, against SciPy's pendulums filmed by a known wrong camera."""

from functools import cache

import numpy as np
import pyro.distributions as dist
import pytest
import torch
import xarray as xr
from pyro import poutine

import pyro_chaos as pc
from tests.recordings import (
    DOUBLE,
    LENGTHS,
    SINGLE,
    G,
    clock,
    coverage,
    double,
    filmed,
    misses,
    rms,
    single,
    swings,
)

pytestmark = pytest.mark.long
RUNS, NOISE = 6, 0.001
RNG = np.random.default_rng(0)
ROLLS, OFFSETS = RNG.normal(0, 0.01, RUNS), RNG.normal(0, 0.008, (RUNS, 2))


def through(data, scale=1.0, roll=0.0, offset=(0.0, 0.0)):
    """Each of the three may have a first dimension of runs."""
    turn = np.reshape(scale * np.exp(1j * np.asarray(roll)), (-1, 1, 1))
    z, rate = (turn * (data[name].values @ [1, 1j]) for name in ("position", "velocity"))
    z = z + np.reshape(np.asarray(offset) @ [1, 1j], (-1, 1, 1))
    x, v = (np.stack([each.real, each.imag], -1) for each in (z, rate))
    return pc.trajectories(x, data.time.values, v)


def fit(mechanism, data, priors, **options):
    model = pc.CHNN(mechanism, hidden=(), priors=priors)
    return pc.fit(model, data, progress=False, **options)


def gravity(posterior):
    """Draws of the first body's weight over its mass."""
    bodies = posterior.model.mechanism.num_bodies
    points = np.zeros((3, bodies, 2))
    points[1, 0, 0] = points[2, 0, 1] = 1
    return np.hypot(*posterior.potential(points, num_samples=2000).values[:, 1:].T)


def within(posterior, name, truths, sd):
    """Whether the rows of that name hold their truths within 3 sds, which are below ``sd``."""
    rows = posterior.summary().filter(like=name, axis=0)
    assert len(rows) == np.size(truths)
    return (abs(rows["mean"] - np.ravel(truths)) < 3 * rows["sd"]).all() and rows["sd"].max() < sd


@cache
def moved_camera():
    truth = through(double(RUNS, clock(90)), 1.0, ROLLS, OFFSETS)
    priors = {
        "camera.roll": dist.Normal(torch.zeros(RUNS), 0.01),
        "camera.offset": dist.Normal(torch.zeros(RUNS, 1), 0.01),
    }
    return fit(DOUBLE, filmed(truth, NOISE), priors)


def test_angles_say_nothing_of_a_length_so_g_has_the_rulers_error():
    angle = single(8, clock(60)).position.values @ [1, 1j]
    z = 1.02 * angle * np.exp(1j * NOISE * np.random.default_rng(0).normal(size=angle.shape))
    data = pc.trajectories(np.stack([z.real, z.imag], -1), clock(60))
    mechanism = pc.Mechanism.chain([1.02])
    sure = gravity(fit(mechanism, data, None))
    assert abs(sure.mean() - G) > 20 * sure.std()
    posterior = fit(mechanism, data, {"lengths": dist.Normal(1.02, 0.01)})
    assert posterior.summary().loc["lengths[0]", "sd"] == pytest.approx(0.01, rel=0.1)
    g = gravity(posterior)
    assert g.std() == pytest.approx(0.01 * G, rel=0.1) and abs(g.mean() - G) < 3 * g.std()


def test_positions_correct_rods_that_were_measured_wrongly():
    told = LENGTHS * [1.02, 0.985]
    priors = {"lengths": dist.Normal(torch.tensor(told), 0.02)}
    posterior = fit(pc.Mechanism.chain(told), filmed(double(8, clock(60)), NOISE), priors)
    assert within(posterior, "lengths", LENGTHS, 2e-4)
    assert within(posterior, "mass[1, 1]", 0.5, 2e-3)
    assert posterior.summary().loc["noise", "mean"] == pytest.approx(NOISE, rel=0.07)
    g = gravity(posterior)
    assert abs(g.mean() - G) < 3 * g.std() < 0.05
    truth = double(4, clock(12), seed=1)
    assert rms(misses(posterior, truth)) < 4 * NOISE
    energy = posterior.smooth(filmed(truth, NOISE), num_samples=20).energy
    assert energy.std("frame").max() < 1e-3


def test_the_ruler_and_the_cameras_scale_share_the_error_of_g():
    data = filmed(through(single(8, clock(60)), 1.012, 0.0, (0.006, -0.01)), NOISE)
    priors = {
        "lengths": dist.Normal(1.0, 0.01),
        "camera.scale": dist.LogNormal(0.0, 0.01),
        "camera.offset": dist.Normal(0.0, 0.02),
    }
    posterior = fit(SINGLE, data, priors)
    assert within(posterior, "camera.offset", (0.006, -0.01), 1e-3)
    assert within(posterior, "camera.scale", 1.012, 0.008)
    g = gravity(posterior)
    assert g.std() == pytest.approx(0.01 * G / 2**0.5, rel=0.15)
    assert abs(g.mean() - G) < 3 * g.std()


def test_each_runs_pose_is_found_and_saved(tmp_path):
    posterior = moved_camera()
    assert within(posterior, "camera.offset", OFFSETS, 5e-4)
    # A roll that all runs share is a turn of gravity, so only their differences are sharp.
    assert within(posterior, "camera.roll", ROLLS, 0.005)
    errors = posterior.summary().filter(like="camera.roll", axis=0)["mean"] - ROLLS
    assert errors.std() < 5e-4
    posterior.save(tmp_path / "fit.nc")
    again, history = pc.load(tmp_path / "fit.nc"), filmed(double(2, clock(10)), NOISE)
    assert again.summary().equals(posterior.summary())
    assert again.forecast(history, [0.1]).equals(posterior.forecast(history, [0.1]))
    predicted = again.to_arviz(num_samples=4)
    errors = predicted.posterior_predictive.position - predicted.observed_data.position
    assert float(errors.std()) < 3 * NOISE


def test_forecasts_and_smoothed_states_are_in_the_frame_of_their_run():
    run = np.arange(36) % RUNS
    truth = through(double(36, clock(30), seed=2), 1.0, ROLLS[run], OFFSETS[run])
    history = filmed(truth.isel(frame=slice(20)), NOISE, seed=1)
    named = history.assign_coords(run=("trajectory", run))
    known, new = (misses(moved_camera(), truth, each, 60) for each in (named, history))
    assert 0.82 < coverage(known) < 0.97 and rms(known.mean(0)) < NOISE
    assert coverage(new) > 0.8 and rms(new.mean(0)) > 3 * NOISE
    smoothed = moved_camera().smooth(named, num_samples=60).position
    errors = smoothed.values - truth.position.values[:, :20]
    assert 0.82 < coverage(errors) < 0.97 and rms(errors.mean(0)) < NOISE / 2
    with pytest.raises(ValueError, match="number of a fitted run, from 0 to 5"):
        moved_camera().forecast(named.assign_coords(run=named.run + 1), [0.1])


def test_a_tracker_sees_through_the_camera():
    pose = 1.0, 0.0, (0.015, -0.01)
    data = filmed(through(single(8, clock(60)), *pose), NOISE)
    posterior = fit(SINGLE, data, {"camera.offset": dist.Normal(0.0, 0.02)})
    scores, errors = [], []
    truth = through(single(20, clock(25), seed=1), *pose)
    for run, seen in zip(truth.position.values, filmed(truth, NOISE).position.values, strict=True):
        tracker = posterior.tracker()
        found = [tracker.update(time, frame) for time, frame in zip(clock(20), seen, strict=False)]
        scores.append((found[-1].position - run[19]) / found[-1].position_sd)
        errors.append(tracker.forecast(clock(6)[1:], num_samples=50).position[:, 0] - run[20:])
    assert rms(scores) == pytest.approx(1, abs=0.4)
    assert coverage(np.stack(errors, 1)) > 0.75 and rms(np.mean(errors, 1)) < NOISE


def test_a_misplaced_marker_is_found_from_angles_alone():
    z = double(16, clock(60)).position.values @ [1, 1j] * [1.0, 1.02]
    rods = np.diff(z, prepend=0) * np.exp(1j * NOISE * RNG.normal(size=z.shape))
    z = np.cumsum(LENGTHS * rods / abs(rods), -1)
    data = pc.trajectories(np.stack([z.real, z.imag], -1), clock(60))
    priors = {"marker.scale": dist.Normal(1.0, torch.tensor([1e-6, 0.02]))}
    assert within(fit(DOUBLE, data, priors), "marker.scale[1]", 1.02, 1e-3)


def test_the_programs_density_has_the_gradient_of_its_differences():
    priors = {"lengths": dist.Normal(1.0, 0.01), "camera.offset": dist.Normal(0.0, 0.01)}
    model = pc.CHNN(SINGLE, hidden=(), priors=priors)
    windows = model.prepare(filmed(single(2, clock(8)), 0.01))
    params = model._parameterisation

    def density(flat):
        values = {name: x[0] for name, x in params.constrain(flat[None]).items()}
        return poutine.trace(poutine.condition(model, values)).get_trace(windows).log_prob_sum()

    flat = torch.cat([prior.loc.flatten() for prior in params.priors.values()]) + 0.003
    (gradient,) = torch.autograd.grad(density(leaf := flat.clone().requires_grad_()), leaf)
    steps = 1e-6 * torch.eye(len(flat)).double()[-3:]
    differences = [float(density(flat + x) - density(flat - x)) / 2e-6 for x in steps]
    assert gradient[-3:].tolist() == pytest.approx(differences, rel=1e-3)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"camera.roll": (3,)}, "for 3 runs, but data has 2"),
        ({"camera.roll": (2,), "camera.offset": (3, 2)}, "differ in their first dimension"),
        ({"lengths": (2,)}, r"does not broadcast to \(1,\)"),
        ({"camera.zoom": ()}, "may also add any of .*camera.scale"),
    ],
)
def test_priors_that_do_not_suit_the_data_are_refused(shapes, message):
    priors = {name: dist.Normal(torch.ones(shape), 0.01) for name, shape in shapes.items()}
    with pytest.raises(ValueError, match=message):
        pc.CHNN(SINGLE, hidden=(), priors=priors).prepare(single(2, clock(8)))


def test_lengths_need_rods_alone():
    ring = pc.Mechanism(1, constraint=lambda x: x.square().sum() - 1)
    with pytest.raises(ValueError, match="rods that form no loop"):
        pc.CHNN(ring, hidden=(), priors={"lengths": dist.Normal(1.0, 0.01)}).prepare(
            single(2, clock(8))
        )


@pytest.mark.long
def test_a_string_that_was_tied_anew_for_each_run(tmp_path):
    lengths, time = [0.98, 1.0, 1.015], clock(150)
    runs = [
        swings(lambda q, _, x=x: -G / x * np.sin(q), [x], 1, time, k) for k, x in enumerate(lengths)
    ]
    truth = xr.concat(runs, "trajectory")
    data = filmed(truth, 0.001)
    model = pc.CHNN(SINGLE, hidden=(), priors={"lengths": dist.Normal(torch.ones(3, 1), 0.02)})
    pc.fit(model, data.isel(frame=slice(100)), progress=False).save(tmp_path / "tied.nc")
    posterior = pc.load(tmp_path / "tied.nc")
    table = posterior.summary().loc[[f"lengths[{k}, 0]" for k in range(3)] + ["g"]]
    assert (abs(table["mean"] - [*lengths, G]) < 3 * table.sd).all()
    assert (table.sd < [3e-4, 3e-4, 3e-4, 3e-3]).all()

    order = [2, 0]
    past = data.isel(trajectory=order, frame=slice(100)).assign_coords(run=("trajectory", order))
    ahead = posterior.forecast(past, time[1:51]).position.mean("draw").values
    assert abs(ahead - truth.position.values[order, 100:]).max() < 0.002
    energy = posterior.smooth(past, num_samples=20).energy.mean("draw")
    assert energy.std("frame").max() < 1e-3
    tracker = posterior.tracker()
    for now, frame in zip(time[:30], data.position.values[1], strict=False):
        found = tracker.update(now, frame)
    assert abs(found.velocity - truth.velocity.values[1, 29]).max() < 0.02
