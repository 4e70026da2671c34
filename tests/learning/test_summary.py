"""The table of a posterior, against pendulums that SciPy solves."""

from functools import cache

import numpy as np
import pyro
import pyro.distributions as dist
import pytest

import pyro_chaos as pc
from tests.recordings import (
    BARS,
    DOUBLE,
    SINGLE,
    G,
    clock,
    double,
    exact_fit,
    filmed,
    fit,
    noisy_fit,
    single,
)

pytestmark = pytest.mark.long


def assert_near(row, truth, most):
    assert abs(row["mean"] - truth) < 3 * row["sd"] < most


@cache
def damped():
    data = single(20, clock(30), torque=lambda angle, rate: -0.3 * rate)
    return fit(SINGLE, filmed(data, 0.001), friction=True)


def test_a_pendulum_gives_g_and_no_rows_for_process_noise_that_is_off():
    table = noisy_fit().summary()
    assert list(table.columns) == ["mean", "sd", "5%", "95%", "unit"]
    units = {"mass[0, 0]": "mass[0, 0]", "noise": "m", "g": "m/s²", "tilt": "rad"}
    assert table["unit"].to_dict() == units
    assert_near(table.loc["g"], G, 0.15)


def test_rigid_arms_give_g_and_a_turned_camera_its_tilt():
    turn = np.array([[np.cos(0.1), -np.sin(0.1)], [np.sin(0.1), np.cos(0.1)]])
    position = filmed(double(24, clock(20), arms=BARS), 0.001).position.values
    table = fit(DOUBLE, pc.trajectories(position @ turn.T, clock(20))).summary()
    assert_near(table.loc["g"], G, 0.05)
    assert_near(table.loc["tilt"], 0.1, 0.005)


def test_a_force_that_is_not_uniform_gives_no_g_and_its_misfit_shows():
    data = filmed(single(20, clock(20), torque=lambda q, rate: -3 * np.sin(4 * q)), 0.001)
    assert "g" not in fit(SINGLE, data, hidden=(6,)).summary().index
    with pytest.warns(UserWarning, match="misses the data"):
        table = fit(SINGLE, data).summary()
    assert table["unit"]["process_noise.time"] == "s"
    assert table["mean"].filter(regex="size|growth").max() > 0.3


@pytest.mark.long
def test_noisy_positions_do_not_slow_the_recorded_velocities_and_so_bias_the_masses():
    rng = np.random.default_rng(0)
    data = double(400, clock(25, 0.03), start=tuple(rng.uniform(-3, 3, (2, 400, 2))))
    data = data.map(lambda x: x + 0.05 * rng.standard_normal(x.shape))
    table = fit(DOUBLE, data, recalibrate_forecasts=False).summary()
    for name, truth in {"mass[0, 1]": 0.0, "mass[1, 1]": 0.5, "velocity_noise": 0.05}.items():
        assert abs(table["mean"][name] - truth) < 3 * table["sd"][name] < 0.003


def test_one_known_mass_puts_masses_and_friction_in_kg():
    table = exact_fit().summary(mass={1: 0.25})
    assert table["mean"][:3].values == pytest.approx([0.5, 0, 0.25], abs=1e-5)
    assert set(table["unit"][:3]) == {"kg"} and table["mean"]["g"] == pytest.approx(G, abs=1e-4)
    table = damped().summary(mass={0: 2.0})
    viscous = table.filter(like="viscous", axis=0)
    assert viscous["unit"].tolist() == ["kg/s", "kg m²/s"]
    assert viscous["mean"].sum() == pytest.approx(0.6, rel=0.1)
    assert damped().summary()["unit"]["dry friction, pivot 0"] == "mass[0, 0] m²/s²"


@pytest.mark.parametrize("mass", [0.25, {}, {0: 1, 1: 1}, {2: 1}, {0: -1}, {0: np.nan}, {0: "1"}])
def test_a_mass_that_makes_no_sense_is_refused(mass):
    with pytest.raises(ValueError, match="must map one body, from 0 to 1"):
        exact_fit().summary(mass=mass)


def test_a_prior_puts_masses_in_kg_and_a_subclass_adds_its_numbers():
    class Counted(pc.CHNN):
        def __call__(self, *args, **kwargs):
            pyro.sample("shift", dist.Normal(3.0, 0.1))
            pyro.sample("several", dist.Normal(0.0, 1.0).expand([3]).to_event())
            super().__call__(*args, **kwargs)

    model = Counted(SINGLE, hidden=(), priors={"mass": dist.LogNormal(np.log(0.2), 0.01)})
    posterior = pc.fit(model, filmed(single(12, clock(20)), 0.002), progress=False)
    table = posterior.summary()
    assert list(table.index) == ["mass[0, 0]", "noise", "g", "tilt", "shift"]
    assert table["unit"]["mass[0, 0]"] == "kg"
    assert_near(table.loc["mass[0, 0]"], 0.2, 0.01)
    assert_near(table.loc["g"], G, 0.05)
    assert table.loc["shift", ["mean", "sd"]].tolist() == pytest.approx([3, 0.1], abs=0.01)
    with pytest.raises(ValueError, match="in kg already"):
        posterior.summary(mass={0: 1.0})
