"""The fits in ``files/posteriors``, which every later version must open.

``python -m tests.release.posteriors`` adds the files of today's format, and never replaces one.
"""

import json
import warnings
from pathlib import Path

import numpy as np
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoDelta

import pyro_chaos as pc
from pyro_chaos.learning.saving.file import FORMAT
from tests.recordings import BARS, DOUBLE, SINGLE, G, clock, double, filmed, single

FOLDER = Path(__file__).parent / "files/posteriors"
HORIZON = [0.15, 0.4]


def gravity(x):
    return G * (x.new_tensor([0.75, 0.25]) * x[:, 1]).sum()


def circle(x):
    return x.square().sum() - 1


#: What ``load`` needs, by example.
FUNCTIONS = {"known": {"potential": gravity}, "wire": {"constraint": circle}}


def sprung(runs, frames, drag=0.0):
    """A pendulum that no uniform field explains, so that every layer of a network matters."""
    return single(runs, clock(frames, 0.06), torque=lambda q, v: -3 * q**3 - drag * v)


def fits():
    bars = double(20, clock(4), arms=BARS)
    known = pc.CHNN(DOUBLE, potential=gravity, remainder=True, hidden=())
    yield "known", bars, pc.fit(known, bars, guide=AutoDelta(known))
    data = filmed(sprung(20, 14, 0.5), 0.002)
    yield "chnn", sprung(2, 2), pc.fit(pc.CHNN(SINGLE, friction=True, hidden=(3, 2)), data)
    # Friction that the model lacks calls for process noise.
    noisy = pc.fit(pc.CHNN(SINGLE, hidden=(2,)), sprung(24, 8, 0.5))
    assert noisy.recalibration.stray_force > 1e-3
    yield "process_noise", sprung(2, 2), noisy
    priors = {
        "mass": dist.LogNormal(torch.tensor([0.0, -0.7]), 0.1),
        "noise": dist.HalfNormal(0.01),
    }
    data = filmed(double(10, clock(10)), 0.002)
    yield "priors", double(1, clock(2)), pc.fit(pc.CHNN(DOUBLE, hidden=(), priors=priors), data)
    fixed = {"mass": torch.tensor([[1.0, 0.0], [0.0, 0.5]]), "noise": torch.tensor(0.002)}
    model = poutine.condition(pc.CHNN(DOUBLE, hidden=()), fixed)
    yield "conditioned", double(1, clock(2)), pc.fit(model, data)
    pulled = single(60, clock(12, 0.04), torque=lambda q, v: np.cos(q) / (3 - 2 * np.sin(q)) ** 1.5)
    charged = pc.fit(pc.CHNN(SINGLE, hidden=(2,)), pulled)
    assert charged.model._parameterisation.scales.estimate.sources
    yield "sources", pulled, charged
    priors = {"lengths": dist.Normal(1.0, 0.01), "camera.roll": dist.Normal(0.0, 0.01)}
    data = filmed(single(10, clock(10)), 0.002)
    yield "camera", single(1, clock(2)), pc.fit(pc.CHNN(SINGLE, hidden=(), priors=priors), data)
    motors = [pc.Torque(1, gain=2.0), pc.Force(0, (1, 0), delay=0.01), pc.MovingPivot((0, 1))]
    geared = pc.ChainPendulum(
        [1.0, 0.7], actuators=motors, dry_friction=0.2, rotor_inertia=[0, 0.05]
    )
    pushes = np.random.default_rng(0).normal(size=(4, 30, 3))
    data = geared.simulate(*geared.random_starts(4), clock(30), input=pushes)
    model = pc.CHNN(DOUBLE, friction=True, hidden=(), actuators=motors)
    yield "driven", data, pc.fit(model, filmed(data, 0.001).assign(input=data.input))
    data = sprung(8, 5)
    yield "chnnou", data, pc.fit(pc.CHNNOU(SINGLE, hidden=(2,)), filmed(sprung(12, 8), 0.002))
    hnn = pc.HNN(DOUBLE, hidden=(3,))
    yield "hnn", bars, pc.fit(hnn, bars, guide=AutoDelta(hnn))
    ode = pc.NeuralODE(pc.Mechanism(1, constraint=circle), hidden=(2,))
    yield "wire", data, pc.fit(ode, data, guide=AutoDelta(ode))
    data, model = filmed(single(8, clock(8, 0.06)), 0.002), pc.CHNN(SINGLE, hidden=())
    counts = {"num_chains": 2, "num_samples": 20, "warmup_steps": 10}
    yield "solmc", single(2, clock(2)), pc.fit(model, data, kernel="solmc", **counts)


def forecast(posterior, start, draws):
    """Positions ``(draw, horizon, body, axis)`` from a state ``(2, body, axis)``."""
    position, velocity = np.array(start)[:, None, None]
    history = pc.trajectories(position, [0.0], velocity)
    width = len(posterior.model._settings.get("actuators", ()))
    driven = {"input": np.outer([1.0, -2.0], np.ones(width))} if width else {}
    return posterior.forecast(history, HORIZON, num_samples=draws, **driven).position.values[:, 0]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for name, data, posterior in fits():
        path = FOLDER / f"format{FORMAT}-{name}.nc"
        if not path.exists():
            start = [data[kind].values[0, 0].tolist() for kind in ("position", "velocity")]
            draws = forecast(posterior, start, 4000)
            found = {"start": start, "mean": draws.mean(0).tolist(), "sd": draws.std(0).tolist()}
            path.with_suffix(".json").write_text(json.dumps(found) + "\n")
            posterior.save(path)
