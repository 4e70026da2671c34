"""The trainer on thrown balls, where the field's posterior is that of a linear regression."""

import numpy as np
import pytest
import torch
from pyro import poutine

import pyro_chaos as pc
from pyro_chaos.models.chnn import search
from pyro_chaos.models.learned.training.curvature import Linearised
from pyro_chaos.models.learned.training.problem import Problem
from tests.recordings import SINGLE, clock, filmed, fit, single

pytestmark = pytest.mark.long
NOISE, TIME, RUNS = 0.01, clock(10, 0.05), 150


@pytest.fixture(scope="module")
def thrown():
    """The data, and the mean and sd of each component of gravity given them."""
    rng, t = np.random.default_rng(0), TIME[:, None]
    start, speed = rng.standard_normal((2, RUNS, 1, 2))
    x = start + speed * t + [0, -9.81] * t**2 / 2 + NOISE * rng.standard_normal((RUNS, len(t), 2))
    inverse = np.linalg.pinv(np.hstack([t**0, t, t**2 / 2]))[2]
    sd = NOISE * np.linalg.norm(inverse) / RUNS**0.5
    return pc.trajectories(x[:, :, None], TIME), (inverse @ x).mean(0), sd


def whitened_gravity(thrown, make, draws):
    data, mean, sd = thrown
    model = poutine.condition(
        pc.CHNN(pc.Mechanism(1), hidden=()), {"noise": torch.tensor(NOISE, dtype=torch.float64)}
    )
    posterior = pc.fit(model, data, guide=make(model), recalibrate_forecasts=False, progress=False)
    assert posterior.info["stopped_by"] == "convergence"
    energy = posterior.potential([[[0, 0]], [[1, 0]], [[0, 1]]], num_samples=draws).values
    return (-energy[:, 1:] - mean) / sd


def test_the_mode_and_the_gaussian_are_the_posteriors(thrown):
    white = whitened_gravity(thrown, pc.AutoLaplace, 20_000)
    assert abs(white.mean(0)).max() < 0.1
    assert np.cov(white.T) == pytest.approx(np.eye(2), abs=0.05)


# The bootstrap estimates a variance from 150 windows, to about 12%, and 100 draws add 14%.
@pytest.mark.parametrize(
    "make", [lambda m: pc.AutoEnsemble(m, 100), pc.AutoSWAG], ids=["de", "swag"]
)
def test_the_other_guides_spread_like_the_posterior(thrown, make):
    white = whitened_gravity(thrown, make, 4000)
    assert white.T @ white / len(white) == pytest.approx(np.eye(2), abs=0.5)


@pytest.mark.parametrize(("strength", "needed"), [(0, False), (1, True)])
def test_the_network_is_fitted_only_if_the_rest_misfits(strength, needed, monkeypatch):
    # A point source would explain this force too.
    monkeypatch.setattr(search, "_search", lambda regression, fit, *_: fit)
    data = single(40, clock(20), torque=lambda angle, rate: strength * np.sin(3 * angle))
    posterior = fit(SINGLE, filmed(data, 1e-3), hidden=(6,), recalibrate_forecasts=False)
    angle = np.linspace(-1, 1, 9)
    points = np.stack([np.sin(angle), -np.cos(angle)], -1)[:, None]
    energy = -9.81 * np.cos(angle) + strength * np.cos(3 * angle) / 3
    assert posterior.potential(points).values.mean(0) == pytest.approx(energy - energy[0], abs=0.01)
    params = posterior._params
    assert params.has_network(params.constrain(posterior._mixture.loc)) == needed


def test_the_amplitude_does_not_fall_away_from_weights_that_have_not_followed_it():
    model = pc.CHNN(SINGLE, hidden=(3,))
    windows = model.prepare(filmed(single(4, clock(10))))
    params = model._parameterisation
    flat = params.gaussians(torch.zeros(1, params.size).double())[0].clone()
    prior_sd = params.gaussians(flat)[1][:, params.slices[params.out]]
    flat[:, params.slices[params.out]] = 10 * prior_sd
    near = Linearised(Problem(params, windows), flat)
    near.rescale(0 * near.origin, torch.ones_like(near.origin) / 10)
    assert params.constrain(near.whole(near.origin))[params.amplitude] > 0.1
