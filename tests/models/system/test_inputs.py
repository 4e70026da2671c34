"""SystemModel on driven recordings, against the system that made them."""

import numpy as np
import pyro.distributions as dist
import pytest
import torch
import xarray as xr
from numpy.testing import assert_allclose
from pyro import poutine

import pyro_chaos as pc
from tests.models.system.test_system_model import QUICK

LATE = [pc.Force(0, (1, 0), gain=2.0, delay=0.07)]
TIME = 0.03 * np.arange(50)
MASSES = {"cart_mass": dist.LogNormal(0.0, 0.5), "pole_mass": dist.LogNormal(-1.5, 0.5)}


def recorded(noise, **truth):
    system, rng = pc.CartPole(actuators=LATE, **truth), np.random.default_rng(0)
    u = np.repeat(rng.normal(0, 2, (2, 10, 1)), 5, 1)
    data = system.simulate(*system.random_starts(2), TIME, input=u).drop_vars("velocity")
    data["position"] += rng.normal(0, noise, data["position"].shape)
    return data


@pytest.mark.long
def test_a_cart_pole_gives_back_its_masses_in_kg_and_its_friction():
    truth = {"cart_mass": 0.8, "pole_mass": 0.3, "viscous_friction": np.array([2.0, 0.03])}
    priors = MASSES | {"viscous_friction": dist.LogNormal(torch.tensor([0.3, -3.0]), 0.5)}
    model = pc.SystemModel(pc.CartPole(actuators=LATE, viscous_friction=0), priors)
    windows = model.prepare(recorded(1e-3, **truth))
    result = pc.sample(model, windows, num_samples=700, **QUICK)
    for name, value in truth.items():
        draws = result.posterior[name]
        mean, sd = draws.mean(("chain", "draw")), draws.std(("chain", "draw"))
        assert (abs(mean - value) < 3.5 * sd).all() and (sd < 0.1 * value).all()


@pytest.mark.long
def test_a_forecast_takes_the_inputs_that_are_still_to_act_and_the_new_ones():
    data = recorded(1e-7, cart_mass=0.8, pole_mass=0.3)
    data["position"][0, 24] = np.nan
    model = pc.SystemModel(pc.CartPole(actuators=LATE), MASSES, noise=1e-6)
    model.prepare(data)
    draws = {"cart_mass": [[0.8]], "pole_mass": [[0.3]]}
    result = xr.Dataset({name: (("chain", "draw"), x) for name, x in draws.items()})
    history, future = data.isel(frame=slice(25)).copy(deep=True), data["input"][:, 24:-1]
    history["input"][:, -1] = 99
    found = model.forecast(result, history, TIME[1:26], input=future, num_samples=1)
    assert_allclose(found["position"][0], data["position"][:, 25:], atol=1e-4)
    with pytest.raises(ValueError, match="needs input="):
        model.forecast(result, history, TIME[1:26], num_samples=1)


@pytest.mark.long
def test_dry_friction_is_a_parameter_that_sticks():
    truth = {"cart_mass": 0.8, "pole_mass": 0.3, "dry_friction": [2.0, 0.03]}
    system, u = pc.CartPole(actuators=LATE, **truth), 2 * np.sin(8 * TIME[:25])
    data = system.simulate([[0, 0], [0.3, -0.4]], 0, TIME[:25], input=u)
    assert 2 < (abs(data["velocity"][0, :, 0, 0]) < 1e-9).sum() < 20
    unknown = pc.CartPole(actuators=LATE, **truth | {"dry_friction": 0})
    model = pc.SystemModel(
        unknown,
        {"dry_friction": dist.LogNormal(torch.zeros(2), 1.0)},
        noise=1e-9,
        velocity_noise=1e-9,
    )
    windows = model.prepare(data, window=10)
    windows.guess[0] = torch.tensor([[[0, 0], [0.3, -0.4]], [[0, 0], [0, 0]]])
    given = {"dry_friction": torch.tensor([2.0, 0.03]), "start": torch.zeros(1, 4)}
    found = poutine.condition(model, given)(windows, observe=False)
    assert_allclose(found["position"], data["position"], atol=1e-3)


def test_inputs_are_never_ignored():
    data = recorded(1e-3)
    driven, free = (pc.SystemModel(pc.CartPole(actuators=each), MASSES) for each in (LATE, []))
    with pytest.raises(ValueError, match="has no actuator"):
        free.prepare(data)
    with pytest.raises(ValueError, match="has no inputs"):
        driven.prepare(data.drop_vars("input"))
    with pytest.raises(ValueError, match="windows has no inputs"):
        driven(free.prepare(data.drop_vars("input")))
    with pytest.raises(ValueError, match="follows the free motion"):
        pc.lyapunov_spectrum(driven.system, data)
    with pytest.raises(ValueError, match="follows the free motion"):
        pc.perturbed_rollouts(driven.system, data, [1.0])


def test_named_inputs_in_another_order_are_refused():
    system = pc.CartPole(actuators=[pc.Force(0, (1, 0)), pc.Torque(0)])
    pushes = np.random.default_rng(0).normal(size=(25, 2))
    data = system.simulate(*system.random_starts(1, seed=0), TIME[:25], input=pushes)
    data = data.assign_coords(actuator=["cart", "pole"])
    model, swapped = pc.SystemModel(system, MASSES), data.isel(actuator=[1, 0])
    model.prepare(data)
    for call in (
        lambda: model.prepare(swapped),
        lambda: model.forecast(None, swapped, TIME[1:3], input=0),
        lambda: model.forecast(None, data, TIME[1:3], input=swapped.input[0, :2]),
    ):
        with pytest.raises(ValueError, match=r"in the order \['cart', 'pole'\]"):
            call()
