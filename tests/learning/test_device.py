"""``device="cuda"``: on a pretended GPU everywhere, and on a real one where there is one."""

import threading
from collections import Counter

import numpy as np
import pytest
import torch
import xarray as xr
from pyro import poutine

import pyro_chaos as pc
from pyro_chaos.runtime import devices
from tests.global_state import unchanged_globals
from tests.pretend_gpu import CUDA, PretendGPU
from tests.recordings import DOUBLE, SINGLE, clock, double, filmed, fit, misses, rms, single

pytestmark = pytest.mark.filterwarnings("ignore:The model misses|The chains may|The data do not")
needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def pretended(monkeypatch):
    """The counts of all that is done away from the CPU."""
    counts, away = Counter(), devices._away

    def watched(*args):
        with PretendGPU() as gpu:
            result = away(*args)
        counts.update(gpu.counts)
        return result

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(devices, "_away", watched)
    return counts


def gravity():
    weight = torch.tensor([0.0, 9.81], dtype=torch.float64)
    return lambda x: (x * weight).sum() + 0 * (x * torch.ones(2)).sum()


CIRCLE = pc.Mechanism(1, constraint=lambda x: x.square().sum() - 1)
MODELS = {
    "friction": (lambda: pc.CHNN(DOUBLE, hidden=(2,), friction=True), pc.AutoEnsemble),
    "potential": (lambda: pc.CHNN(SINGLE, hidden=(), potential=gravity(), remainder=True), None),
    "constraint": (lambda: pc.CHNN(CIRCLE, hidden=()), pc.AutoEnsemble),
    "variance": (lambda: pc.CHNNOU(SINGLE, hidden=()), None),
    "hnn": (lambda: pc.HNN(SINGLE, hidden=(2,)), pc.AutoEnsemble),
    "neural ode": (lambda: pc.NeuralODE(SINGLE, hidden=(2,)), pc.AutoEnsemble),
    "swag": (lambda: pc.CHNN(SINGLE, hidden=()), pc.AutoSWAG),
}


def fit_and_forecast(name, **where):
    if name == "solmc":
        return sample_and_forecast(**where)
    make, guide = MODELS[name]
    model = make()
    data = (double if model.mechanism is DOUBLE else single)(3, clock(3, 0.02))
    options = {"time_budget": 1e-9, "recalibrate_forecasts": False, "progress": False}
    posterior = pc.fit(model, data, guide=guide and guide(model, 2), **options, **where)
    return posterior.forecast(data.isel(frame=[0]), [0.01], num_samples=2, **where)


def sample_and_forecast(**where):
    """With process noise that does not grow, so that both devices' solvers take the same steps."""
    model, data = pc.CHNN(pc.Mechanism(1), hidden=()), filmed(single(4, clock(5, 0.15)), 0.001)
    model = poutine.condition(model, {"process_noise.growth": torch.tensor(1e-9).double()})
    options = {"num_chains": 2, "num_samples": 8, "warmup_steps": 0, "progress": False}
    posterior = pc.fit(model, data, kernel="solmc", recalibrate_forecasts=False, **options, **where)
    assert posterior.recalibration.stray_force > 0.1
    return posterior.forecast(data, [0.1], num_samples=2, **where)


@pytest.mark.long
@pytest.mark.parametrize("name", [*MODELS, "solmc"])
def test_a_fit_and_its_forecast_keep_cudas_rules_and_equal_the_cpus(name, pretended):
    with unchanged_globals():
        found = fit_and_forecast(name, device="cuda")
    xr.testing.assert_allclose(found, fit_and_forecast(name), rtol=1e-9)
    assert pretended["gpu"] > 5 * (pretended["cpu"] + pretended["copies"])


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (lambda x: x + torch.from_numpy(np.ones(2)), RuntimeError),
        (lambda x: torch.vmap(lambda y: y * torch.ones(2, device="cpu"))(x), RuntimeError),
        (lambda x: x.cpu()[x.long()], RuntimeError),
        (lambda x: torch.zeros(2).numpy(), TypeError),
        (torch.randn_like, AssertionError),
    ],
)
def test_the_pretended_gpu_sees_a_planted_fault(fault, error):
    with pytest.raises(error, match=r"same device|to numpy|generator"), PretendGPU(), CUDA:
        fault(torch.zeros(2))


def test_a_function_that_cannot_be_pickled_runs_on_the_device_and_keeps_its_tensors(pretended):
    lock, kept = threading.Lock(), torch.arange(3.0)

    def function(x):
        with lock:
            return (kept @ x + kept @ x,)

    assert devices.on_device(CUDA, function, torch.ones(3)) == (6,)
    assert (pretended["gpu"], pretended["cpu"], pretended["copies"]) == (3, 0, 3)


@pytest.mark.parametrize(
    ("name", "message"),
    [("cuda:99", r"sees \d+ GPUs.*Leave device out"), ("mps", "must be 'cpu'"), (0, "'cuda:1'")],
)
def test_a_device_that_is_not_there_is_refused(name, message):
    data = single(3, clock(3))
    with pytest.raises(ValueError, match=message):
        pc.fit(pc.CHNN(SINGLE), data, device=name)
    posterior = fit(SINGLE, data, time_budget=1e-9, recalibrate_forecasts=False)
    with pytest.raises(ValueError, match=message):
        posterior.forecast(data, [0.1], device=name)


@needs_a_gpu
@pytest.mark.parametrize("name", [*MODELS, "solmc"])
def test_a_real_gpu_gives_the_cpus_fit_and_forecast(name):
    torch.cuda.reset_peak_memory_stats()
    before, found = torch.cuda.memory_allocated(), fit_and_forecast(name, device="cuda")
    assert torch.cuda.max_memory_allocated() > before
    xr.testing.assert_allclose(found, fit_and_forecast(name), atol=1e-4)


@needs_a_gpu
@pytest.mark.parametrize("guide", [pc.AutoLaplace, pc.AutoEnsemble, pc.AutoSWAG])
def test_a_real_gpu_learns_and_forecasts(guide):
    model, truth = pc.CHNN(DOUBLE, hidden=(4,)), double(10, clock(5, 0.25), seed=1)
    state = torch.cuda.get_rng_state()
    torch.cuda.reset_peak_memory_stats()
    posterior = pc.fit(
        model, double(40, clock(8)), guide=guide(model), device="cuda", progress=False
    )
    assert torch.cuda.max_memory_allocated() > 0
    assert rms(misses(posterior, truth).mean(0)) < 1e-3
    there, here = (
        posterior.forecast(truth.isel(frame=[0]), [0.5, 1.0], device=name)
        for name in ("cuda", "cpu")
    )
    xr.testing.assert_allclose(there, here, atol=1e-6)
    assert torch.equal(state, torch.cuda.get_rng_state())
