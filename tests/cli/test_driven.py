"""The command on recordings with inputs, which SciPy simulates in other coordinates."""

import re
import shlex
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.integrate import solve_ivp

import pyro_chaos as pc
from pyro_chaos.cli.main import main
from pyro_chaos.cli.mechanism import actuators_of
from pyro_chaos.cli.options import parser
from pyro_chaos.cli.output import FILES
from pyro_chaos.data.schedule import Schedule
from pyro_chaos.experiments.replay import forecast_under
from tests.release.posteriors import FOLDER

G, MASS, ROD, CART, NOISE = 9.81, 0.4, 0.8, 1.5, 3e-4
RNG = np.random.default_rng(0)
TIME = np.append(0, RNG.uniform(0.03, 0.05, 300).cumsum())
PUSHES = RNG.normal(size=61).repeat(5)[:301]


def simulate(field, state, time, inputs):
    states = [state]
    for span, u in zip(pairwise(time), inputs, strict=False):
        states.append(solve_ivp(field, span, states[-1], args=(u,), rtol=1e-9, atol=1e-11).y[:, -1])
    return np.array(states)


def pendulum(_, z, torque):
    return [z[1], torque / (MASS * ROD**2) - G / ROD * np.sin(z[0]) - 0.3 * z[1]]


def cart_pole(_, z, force):
    sin, cos = np.sin(z[1]), np.cos(z[1])
    push = (force + MASS * sin * (ROD * z[3] ** 2 + G * cos)) / (CART + MASS * sin**2)
    return [z[2], z[3], push, -(push * cos + G * sin) / ROD]


def bob(angle):
    return ROD * np.stack([np.sin(angle), -np.cos(angle)], -1)


def write(name, header, *columns):
    np.savetxt(name, np.column_stack(columns), "%.9f", ",", header=header, comments="")


def noisy(position):
    return position + np.random.default_rng(1).normal(0, NOISE, position.shape)


def run(line):
    try:
        return main(shlex.split(line))
    except SystemExit as stop:
        return stop.code


def learned(folder, site):
    with xr.open_datatree(f"{folder}/arviz.nc", engine="h5netcdf") as result:
        return result[f"posterior/{site}"].values[0]


@pytest.fixture(scope="module")
def swing():
    return simulate(pendulum, [0.5, 0], TIME, PUSHES)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, swing):
    """Files, and a fit of a pendulum whose torque is logged in mN·m."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("driven"))
        patch.setattr("pyro_chaos.cli.fit.CHNN", partial(pc.CHNN, hidden=()))
        write("swing.csv", "t,x,y,tau (mNm)", TIME, noisy(bob(swing[:, 0])), 1e3 * PUSHES)
        assert run("fit swing.csv --input tau --actuators torque:0 --horizon 1") == 0
        yield folder


@pytest.fixture
def saved(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in (folder / "swing.csv", folder / "fit-output/posterior.nc"):
        Path(path.name).write_bytes(path.read_bytes())
    Path("free.nc").write_bytes((FOLDER / "format1-chnn.nc").read_bytes())


@pytest.mark.long
def test_a_fit_finds_the_mass_in_kg_and_is_scored_under_the_inputs(folder):
    out = folder / "fit-output"
    assert {path.name for path in out.iterdir()} == set(FILES["fit"])
    printed = (out / "report.txt").read_text("utf-8")
    assert "Column 'tau' drives torque:0" in printed and "warning" not in printed
    assert re.search(r"mass\[0, 0\].* kg", printed)
    assert learned(out, "mass").mean() == pytest.approx(MASS, rel=0.01)
    scores = pd.read_csv(out / "scores.csv")
    assert scores["tip_error_m"].max() < 5 * NOISE and scores["coverage_90"].mean() > 0.75


@pytest.mark.long
def test_a_forecast_follows_the_recorded_inputs_or_those_of_a_file(saved, swing, capsys):
    def end(flags):
        assert run(f"forecast posterior.nc swing.csv --draws 20 --overwrite {flags}") == 0
        return pd.read_csv("forecast-output/forecast.csv").iloc[-1]

    last = end(f"--start {TIME[280]}")
    assert "the fit's --input tau;" in capsys.readouterr().out
    assert last["time_s"] == pytest.approx(TIME[-1])
    assert [last["x1_m"], last["y1_m"]] == pytest.approx(bob(swing[-1, 0]), abs=0.003)

    # A blow that is shorter than the step between horizons.
    Path("plan.csv").write_text("Tau (Nm),time (ms)\n0.5,0\n200,301\n-1,302\n,1000\n")
    last = end("--future-input plan.csv")
    angle = simulate(pendulum, swing[-1], [0, 0.301, 0.302, 1], [0.5, 200, -1])[-1, 0]
    assert last["horizon_s"] == 1
    assert [last["x1_m"], last["y1_m"]] == pytest.approx(bob(angle), abs=0.003)


@pytest.mark.long
def test_each_start_keeps_its_own_inputs_in_any_call(saved, swing):
    posterior, horizon = pc.load("posterior.nc"), np.array([0.2, 0.4])
    data = pc.read_trajectories("swing.csv", input="tau")
    history = xr.concat([data.isel(frame=slice(-30, None))] * 3, "trajectory")
    plans = [([0, 0.1, 0.4], [1, -1, 0]), ([0, 0.3, 0.4], [0, 2, 0]), ([0, 0.1, 0.4], [-2, 0, 0])]
    truth = bob(np.array([simulate(pendulum, swing[-1], *plan)[-1, 0] for plan in plans]))
    inputs = [Schedule(np.array(time), np.array(value)[:, None]) for time, value in plans]
    forecast = forecast_under(posterior, history, horizon, inputs, num_samples=20)
    np.testing.assert_allclose(forecast["position"].median("draw")[:, -1, 0], truth, atol=0.003)

    history, truth = data.isel(frame=slice(250, 281)), data.isel(frame=slice(281, None))
    input, horizon = data["input"].values[:, 280:-1], TIME[281:] - TIME[280]
    table = pc.compare_posteriors({"fit": posterior}, history, horizon, truth, input=input)
    assert table.loc["fit", "rmse"] < 3 * NOISE


@pytest.mark.long
def test_a_cart_pole_whose_force_comes_late(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pyro_chaos.cli.fit.CHNN", partial(pc.CHNN, hidden=()))
    time, force = 0.02 * np.arange(400), 4 * np.diff(PUSHES[::5], prepend=0).repeat(10)[:400]
    states = simulate(cart_pole, [0, 1, 0, 0], time, np.append(force[0], force))
    cart = np.c_[states[:, 0], 0 * time + 0.3]
    write("cart.csv", "t,F,x1,y1,x2,y2", time, force, noisy(np.c_[cart, cart + bob(states[:, 1])]))
    flags = "--slider right --input F --actuators force:0:right --learn-delay --no-friction"
    assert run(f"fit cart.csv {flags}") == 0
    mass = learned("fit-output", "mass").mean(0)
    np.testing.assert_allclose(mass, np.diag([CART, MASS]), atol=0.03)
    assert learned("fit-output", "actuator.delay").mean() == pytest.approx(0.02, abs=0.002)


@pytest.mark.parametrize(
    ("dim", "flags", "actuators"),
    [
        (2, "torque:1 force:0:left", [pc.Torque(1), pc.Force(0, (-1, 0))]),
        (2, "pivot:up", [pc.MovingPivot((0, 1))]),
        (3, "torque:0:back force:1:up", [pc.Torque(0, (0, -1, 0)), pc.Force(1, (0, 0, 1))]),
    ],
)
def test_flags_name_actuators(dim, flags, actuators):
    options = parser().parse_args(["fit", "a.csv", "--actuators", *flags.split()])
    assert actuators_of(options.actuators, pc.Mechanism.chain([1, 1], dim=dim)) == actuators


def refusal(line, capsys):
    before = set(Path().iterdir())
    assert run(line) in (1, 2)
    (message,) = capsys.readouterr().err.splitlines()
    assert message.startswith("pyro-chaos: error: ") and "=" not in message
    assert set(Path().iterdir()) == before
    return message


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--input u", "1 column and --actuators 0 actuators"),
        ("--actuators torque:0", "0 columns and --actuators 1 actuator"),
        ("--input u gap --actuators torque:0", "2 columns and --actuators 1 actuator"),
        ("--input gap --actuators torque:0", "line 4 has no input in column 'gap'"),
        ("--input u --actuators motor", "'motor' is not torque:JOINT"),
        ("--input u --actuators force:0", "as in torque:0, force:1:right"),
        ("--input u --actuators torque:1", "no joint 1 for torque:1: the recordings show 1 joint,"),
        ("--input u --actuators force:1:up", "no point 1"),
        ("--input u --actuators torque:0:back", "as torque:0."),
        ("--input u --actuators pivot:forward", "planar"),
        ("--learn-delay", "Give --input and --actuators"),
        ("--slider right", "from its rail"),
        ("--slider right --lengths 1", "which --slider replaces"),
    ],
)
def test_a_fit_refuses_bad_actuators(flags, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    gap = np.where(np.arange(301) == 2, np.nan, PUSHES)
    write("swing.csv", "t,x,y,u,gap", TIME, bob(np.sin(3 * TIME)), PUSHES, gap)
    assert cause in refusal(f"fit swing.csv {flags}", capsys)


@pytest.mark.long
@pytest.mark.parametrize(
    ("line", "plan", "cause"),
    [
        ("posterior.nc swing.csv", "", "swing.csv has no inputs after the forecast's start"),
        ("posterior.nc swing.csv --start 11 --horizon 5", "", "The inputs in swing.csv end"),
        ("posterior.nc swing.csv --forget-flags", "", "1 actuator, but --input names 0 columns"),
        ("posterior.nc swing.csv --input 3 2", "", "1 actuator, but --input names 2 columns"),
        ("free.nc swing.csv --input tau", "", "no actuator for --input"),
        ("free.nc swing.csv", "t,tau\n0,1\n1,1", "no actuator for --future-input"),
        ("posterior.nc swing.csv --horizon 2", "t,tau\n0,1\n1,1", "plan.csv end 1 s after"),
        ("posterior.nc swing.csv", "t,tau\n0,1\n1,\n2,1", "line 3 has no input in column 'tau'"),
        ("posterior.nc swing.csv", "t,tau\n12,1\n13,1", "its first time is 12 s"),
        ("posterior.nc swing.csv", "t,tau\n0,1", "two rows or more"),
        ("posterior.nc swing.csv", "t,u\n0,1\n1,1", "['tau'], under the same name"),
        ("posterior.nc swing.csv", "frame,tau\n0,1\n1,1", "one column named time"),
        ("posterior.nc swing.csv", "0,1,5\n1,1,5", "for each actuator, 2 in all"),
    ],
)
def test_a_forecast_refuses_bad_inputs(line, plan, cause, saved, capsys):
    Path("plan.csv").write_text(plan)
    assert cause in refusal(f"forecast {line}{' --future-input plan.csv' * bool(plan)}", capsys)
