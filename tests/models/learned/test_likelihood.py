"""The learned models as Pyro programs. For a linear system the truth is a dense Gaussian."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Predictive
from scipy.linalg import expm
from scipy.stats import multivariate_normal

import pyro_chaos as pc
from pyro_chaos.density.model import ModelDensity
from pyro_chaos.models.learned.filtering import kalman
from pyro_chaos.models.learned.filtering.passes import LOST
from tests.recordings import DOUBLE, SINGLE, G, clock, double, filmed, single

pytestmark = pytest.mark.long

STIFFNESS, TIME = 8.0, clock(30)
#: The mass, the noise, and the process noise's sd and time.
TRUE = 2.0, 0.01, 1.0, 0.3


def covariance(mass, noise, size, lasting):
    """Of one axis's frames under m ẍ = −k x + m u, from a start that is next to unknown."""
    drift = np.array([[0, 1, 0], [-STIFFNESS / mass, 0, 1], [0, 0, -1 / lasting]])
    diffusion = np.diag([0, 0, 2 * size**2 / lasting])
    both = expm(np.block([[-drift, diffusion], [0 * drift, drift.T]]) * TIME[1])
    step, states = both[3:, 3:].T, [np.diag([100, 100, size**2])]
    for _ in TIME[1:]:
        states.append(step @ states[-1] @ step.T + step @ both[:3, 3:])
    found = np.zeros((len(TIME), len(TIME)))
    for i, j in zip(*np.tril_indices(len(TIME)), strict=True):
        found[i, j] = found[j, i] = (np.linalg.matrix_power(step, i - j) @ states[j])[0, 0]
    return found + noise**2 * np.eye(len(TIME))


def oscillator(size, missing):
    """A prepared model, its windows, and their frames ``(run, axis, frame)``."""
    rng = np.random.default_rng(0)
    x = rng.multivariate_normal(0 * TIME, covariance(*TRUE[:2], size, TRUE[3]), (4, 2))
    x[..., 3:][rng.random(x[..., 3:].shape) < missing] = np.nan
    model = pc.CHNN(pc.Mechanism(1), potential=lambda x: STIFFNESS / 2 * x.square().sum())
    windows = model.prepare(pc.trajectories(x.transpose(0, 2, 1)[:, :, None], TIME))
    assert windows.time.shape == (4, len(TIME))
    return model, windows, x


def at(model, mass, noise, size, lasting):
    values = {"mass": [[mass]], "noise": noise, "process_noise.size": size + 1e-12}
    values |= {"process_noise.growth": 1e-12, "process_noise.time": lasting}
    return poutine.condition(model, {k: torch.tensor(np.array(x)) for k, x in values.items()})


def log_likelihood(program, *args):
    trace = poutine.trace(program).get_trace(*args)
    return trace.log_prob_sum(lambda name, _: name in ("position", "velocity", "marginal"))


@pytest.mark.parametrize("missing", [0, 0.2])
@pytest.mark.parametrize("size", [0, TRUE[2]], ids=["exact dynamics", "process noise"])
@pytest.mark.parametrize("glitches", [False, True], ids=["Gaussian", "heavy tails"])
def test_the_likelihood_of_an_oscillator_is_a_dense_gaussians(glitches, size, missing, monkeypatch):
    if not glitches:
        monkeypatch.setattr(kalman, "_GLITCH", 1e-100)
    model, windows, x = oscillator(size, missing)

    def exact(*values):
        whole, rows = covariance(*values), x.reshape(-1, len(TIME))
        parts = ((row[seen], whole[seen][:, seen]) for row in rows for seen in [row == row])
        return sum(multivariate_normal(cov=cov, allow_singular=False).logpdf(y) for y, cov in parts)

    true = np.array([*TRUE[:2], size, TRUE[3]])
    factors = [[1.1 if size else 1.001, 1, 1, 1], [1, 1.3, 1, 1], [1, 1, 1.6, 1], [1, 1, 1, 4.0]]
    points = true * np.array([[1, 1, 1, 1], *factors[: 4 if size else 2]])
    found = np.array([float(log_likelihood(at(model, *point), windows)) for point in points])
    expected = np.array([exact(*point) for point in points])
    assert abs(expected[1:] - expected[0]).min() > 1
    close = {"rel": 0.05, "abs": 0.2} if glitches else {"rel": 0.01, "abs": 0.05}
    assert found[1:] - found[0] == pytest.approx(expected[1:] - expected[0], **close)


def test_predictions_are_the_dense_gaussians_given_the_frames_before():
    model, windows, x = oscillator(TRUE[2], 0)
    values = TRUE[0], TRUE[1], 10.0, TRUE[3]
    whole = covariance(*values)
    gain = np.linalg.solve(whole[:-1, :-1], whole[:-1, -1])
    mean, sd = x[..., :-1] @ gain, np.sqrt(whole[-1, -1] - gain @ whole[:-1, -1])
    assert sd > 2 * TRUE[1]
    drawn = Predictive(at(model, *values), num_samples=100, return_sites=["position"])
    errors = drawn(windows, observe=False)["position"][:, :, -1, 0].numpy() - mean
    assert errors.std() == pytest.approx(sd, rel=0.1) and abs(errors.mean(0)).max() < 0.4 * sd


def known(x):
    return G * x[:, 1].sum()


MODELS = {
    "CHNN": lambda: pc.CHNN(DOUBLE, hidden=(2,), friction=True),
    "known": lambda: pc.CHNN(SINGLE, hidden=(), potential=known, remainder=True),
    "CHNNOU": lambda: pc.CHNNOU(SINGLE, hidden=()),
    "HNN": lambda: pc.HNN(SINGLE, hidden=(2,)),
    "NeuralODE": lambda: pc.NeuralODE(SINGLE, hidden=(2,)),
}


@pytest.fixture(scope="module", params=MODELS)
def prepared(request):
    model = MODELS[request.param]()
    data = (double if model.mechanism is DOUBLE else single)(4, clock(6))
    data = filmed(data, 0.02)
    data.position[0, 3] = np.nan
    return model, model.prepare(data)


def test_the_gradient_is_that_of_finite_differences(prepared):
    model, windows = prepared
    density, rng = ModelDensity(model, (windows,)), np.random.default_rng(0)
    parts = density.unflatten(torch.tensor(density.anchor + 0.1 * rng.normal(size=density.size)))
    for name in {"process_noise.size", "process_noise.growth"} & parts.keys():
        parts[name] = torch.zeros_like(parts[name])
    x = torch.tensor(density.flatten(parts), requires_grad=True)
    (gradient,) = torch.autograd.grad(density.potential(x), x)
    for name in parts:
        move = {k: 1e-6 * (k == name) * torch.randn_like(part) for k, part in parts.items()}
        move = torch.tensor(density.flatten(move))
        with torch.no_grad():
            expected = (density.potential(x + move) - density.potential(x - move)) / 2
        assert float(gradient @ move) == pytest.approx(float(expected), rel=1e-4, abs=1e-11), name


def test_draws_from_the_prior_have_finite_densities_and_gradients(prepared):
    model, windows = prepared
    pyro.set_rng_seed(0)
    finite = []
    for _ in range(8):
        drawn = poutine.trace(model).get_trace(windows, observe=False)
        assert drawn.nodes["position"]["value"].isfinite().all()
        latents = {k: drawn.nodes[k]["value"] for k in model._parameterisation.priors}
        latents = {name: x.clone().requires_grad_() for name, x in latents.items()}
        total = poutine.trace(poutine.condition(model, latents)).get_trace(windows).log_prob_sum()
        assert total.isfinite()
        gradients = torch.autograd.grad(total, [*latents.values()])
        finite.append(all(x.isfinite().all() for x in gradients))
        assert finite[-1] or total < -LOST  # A path that has blown up has no gradient.
    assert sum(finite) >= 6


def test_minibatches_and_outer_plates_give_the_same_likelihood(prepared):
    model, windows = prepared
    pyro.set_rng_seed(1)
    names = list(model._parameterisation.priors)
    draws = Predictive(model, num_samples=2, return_sites=names)(windows, observe=False)
    own = [poutine.condition(model, {k: x[i] for k, x in draws.items()}) for i in range(2)]
    batch = poutine.trace(own[0]).get_trace(windows, batch_size=2)
    chosen = windows[batch.nodes["window"]["value"]]
    scaled = log_likelihood(poutine.replay(own[0], batch), windows, 2)
    assert float(scaled) == pytest.approx(2 * float(log_likelihood(own[0], chosen)))

    with pyro.plate("draw", 2, dim=-2):
        together = log_likelihood(poutine.condition(model, draws), windows)
    assert float(together) == pytest.approx(sum(float(log_likelihood(x, windows)) for x in own))
    found = Predictive(model, draws, parallel=True)(windows, observe=False)["position"]
    assert found.shape == (2, *windows.recorded[:, :, 0].shape)


class Weighed(pc.CHNN):
    def __call__(self, *args, **kwargs):
        with poutine.trace() as tracer:
            super().__call__(*args, **kwargs)
        gain = pyro.sample("gain", dist.Normal(0.0, 1.0))
        field = tracer.trace.nodes["potential.field"]["value"][..., 0]
        pyro.sample("reading", dist.Normal(field + gain, 0.5), obs=torch.tensor(1.0))


@pytest.mark.parametrize("plain", [True, False], ids=["plain", "a subclass with priors"])
def test_sample_agrees_with_the_fit_and_holds_the_truth(plain):
    data = filmed(single(8, clock(12)), 0.003)
    priors = {"noise": dist.LogNormal(np.log(0.003), 0.02)}
    model = pc.CHNN(SINGLE, hidden=()) if plain else Weighed(SINGLE, hidden=(), priors=priors)
    result = pc.sample(model, model.prepare(data), seed=0, progress=False).posterior
    assert result.attrs["route"] == "compiled"
    fitted = pc.fit(model, data, recalibrate_forecasts=False, progress=False)
    laplace, scales = fitted.to_arviz(num_samples=500).posterior, model._parameterisation.scales
    truth = {"noise": 0.003, "potential.field": np.array([0, G]) * scales.time**2 / scales.length}
    for name, true in (truth | ({} if plain else {"gain": 0.8})).items():
        (mean, sd), (other, spread) = (
            (x[name].values.mean((0, 1)), x[name].values.std((0, 1))) for x in (result, laplace)
        )
        assert (abs(mean - true) < 3 * sd).all() and (abs(mean - other) < 0.5 * sd).all(), name
        assert sd == pytest.approx(spread, rel=0.25), name
    assert plain or result["noise"].std() < 0.003 * 0.022


def test_rounding_leaves_no_false_peak_where_the_noise_is_far_too_small():
    """There the process noise accounts for all, so the noise's size changes only its prior."""
    model = pc.CHNN(SINGLE, hidden=())
    windows = model.prepare(filmed(single(2, clock(8)), 0.003))

    def likelihood(noise):
        values = {"noise": noise, "potential.field": [0.0, 2.0], "process_noise.size": 80.0}
        values |= {"process_noise.growth": 0.002, "process_noise.time": 0.5}
        given = {name: torch.tensor(x, dtype=torch.float64) for name, x in values.items()}
        trace = poutine.trace(poutine.condition(model, given)).get_trace(windows)
        return float(trace.log_prob_sum(lambda name, _: name in ("position", "marginal")))

    assert likelihood(1e-13) == pytest.approx(likelihood(1e-9), abs=0.01)
