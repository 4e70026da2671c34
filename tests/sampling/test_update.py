"""`update` against the closed form of a regression, and where it must start again."""

import json

import arviz as az
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoNormal
from scipy import stats

import pyro_chaos as pc
from pyro_chaos.sampling.arguments import argument_shapes, cut_back
from tests.evidence import line, regression

OLD, NEW, NEWEST = (regression(count=count) for count in (100, 110, 500))
QUIET = {"seed": 0, "progress": False}


@pytest.fixture(scope="module")
def first():
    return pc.sample(line, *OLD.args, kernel="smc", **QUIET)


def assert_posterior(result, x, y):
    x, y = x.numpy(), y.numpy()
    covariance = np.linalg.inv(4 * x.T @ x + np.eye(5) / 100)
    mean = covariance @ (4 * x.T @ y)
    z = np.linalg.solve(np.linalg.cholesky(covariance), (result.posterior["w"].values[0] - mean).T)
    np.testing.assert_allclose(z.mean(1), 0, atol=0.1)
    np.testing.assert_allclose(np.cov(z), np.eye(5), atol=0.12)


def gradients(result):
    return result.attrs["warmup_gradients"] + result.sample_stats["n_steps"].sum()


@pytest.mark.long
def test_updates_carry_the_evidence_at_a_small_cost(first, tmp_path):
    second = pc.update(first, line, *NEW.args, **QUIET)
    assert_posterior(second, *NEW.args)
    change = NEW.log_evidence - OLD.log_evidence
    assert second.attrs["log_evidence_change"] == pytest.approx(change, abs=0.05)
    # An update's gradient runs the model on both the old and the new data.
    assert 2 * gradients(second) < gradients(first) / 5
    assert second.log_likelihood["y"].shape == (1, 4000, 110)

    second.to_netcdf(tmp_path / "second.nc")
    third = pc.update(az.from_netcdf(tmp_path / "second.nc"), line, *NEWEST.args, **QUIET)
    assert_posterior(third, *NEWEST.args)
    assert abs(third.attrs["log_evidence"] - NEWEST.log_evidence) < 0.15
    assert third.attrs["log_evidence_se"] > first.attrs["log_evidence_se"]


@pytest.mark.long
@pytest.mark.parametrize("known", ["all", "no shapes", "no density"])
def test_chains_are_updated_too(known):
    result = pc.sample(line, model_kwargs=dict(zip("xy", OLD.args, strict=True)), **QUIET)
    if known != "all":
        for attrs in (result.attrs, result.posterior.attrs):
            attrs.pop("argument_shapes", None)
    if known == "no density":
        del result.sample_stats["lp"]
    new = pc.update(result, line, model_kwargs=dict(zip("xy", NEW.args, strict=True)), **QUIET)
    assert_posterior(new, *NEW.args)
    assert np.isnan(new.attrs["log_evidence"])
    change = NEW.log_evidence - OLD.log_evidence
    assert new.attrs["log_evidence_change"] == pytest.approx(change, abs=0.06)


def test_a_factor_and_a_constrained_latent():
    def model(waits):
        rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
        pyro.factor("waits", dist.Exponential(rate).log_prob(waits).sum())

    waits = torch.tensor(np.random.default_rng(0).exponential(0.5, 60))
    result = pc.update(pc.sample(model, waits[:5], **QUIET), model, waits, **QUIET)
    exact = stats.gamma(62, scale=1 / (1 + waits.sum().item()))
    assert stats.kstest(result.posterior["rate"].values[0], exact.cdf).statistic < 0.04


def test_data_in_containers_and_their_count_are_cut_back():
    def call(count):
        rows = np.arange(2 * count).reshape(count, 2)
        table = pd.DataFrame(rows, index=rows[:, 0] + 0.5)
        runs = [torch.arange(count)] * (count // 5)
        return ({"rows": rows, "order": 2}, count), {"pair": (table, runs), "list": [*range(count)]}

    found = cut_back(*call(15), json.loads(argument_shapes(*call(10))))
    assert repr(found) == repr(call(10))


def test_an_argument_that_holds_itself_has_shapes():
    tree = {"y": np.ones(3)}
    tree["root"] = tree
    assert json.loads(argument_shapes((tree,), {}))["0/y"] == [3]


def test_a_model_of_a_dict_is_updated():
    def model(data):
        line(**data)

    old, new = (dict(zip("xy", known.args, strict=True)) for known in (OLD, NEW))
    assert_posterior(pc.update(pc.sample(model, old, **QUIET), model, new, **QUIET), *NEW.args)


def sine(t, y):
    frequency = pyro.sample("frequency", dist.Uniform(0.0, 10.0))
    pyro.sample("y", dist.Normal((frequency * t).sin(), 0.3).to_event(1), obs=y)


@pytest.mark.long
@pytest.mark.parametrize("seed", [0, 4, 9])
def test_a_mode_that_the_old_data_had_ruled_out_is_found_again(seed):
    """One point says 2, and three later ones 2 + 2π. Those hardly move the mode at 2.

    With some seeds a few draws stray into the new mode, which must not pass for finding it.
    """
    quiet = QUIET | {"seed": seed}
    t = torch.cat([torch.arange(9), torch.full((4,), 0.5)]).double()
    y = torch.cat([(2 * t[:10]).sin(), ((2 + 2 * torch.pi) * t[10:]).sin()])
    old = pc.sample(sine, t[:10], y[:10], kernel="smc", **quiet)
    assert old.posterior["frequency"].max() < 5
    with pytest.warns(UserWarning, match="a mode that the old draws lack.*'frequency'"):
        new = pc.update(old, sine, t, y, **quiet)
    assert new.posterior["frequency"].min() > 5
    grid = torch.linspace(0, 10, 5000)[:, None]
    exact = dist.Normal((grid * t).sin(), 0.3).log_prob(y).sum(1).exp().mean().log().item()
    assert new.attrs["log_evidence"] == pytest.approx(exact, abs=0.1)


def two_shapes(y):
    """Modes at ±5 that are long in different directions, so that SMC cannot jump between them."""
    scales = torch.tensor([[0.1] + [0.3, 0.03] * 4, [0.1] + [0.03, 0.3] * 4])
    parts = dist.Normal(torch.tensor([[-5.0], [5.0]]), scales).to_event(1)
    x = pyro.sample("x", dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), parts))
    pyro.sample("y", dist.Normal(x[0], 10.0).expand(y.shape).to_event(1), obs=y)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:The (particles moved too little|draws descend from so few)")
def test_a_mode_that_the_old_draws_weigh_wrongly_is_weighed_again():
    def positive(result):
        return result.posterior["x"].values[0, :, 0] > 0

    y = torch.tensor([0.0, 5.0]).double()
    likelihoods = [
        stats.multivariate_normal([x, x], 100 * np.eye(2) + 0.01).pdf(y) for x in (5, -5)
    ]
    exact = pytest.approx(likelihoods[0] / sum(likelihoods), abs=0.06)
    old = pc.sample(two_shapes, y[:1], kernel="smc", **QUIET)
    assert positive(pc.update(old, two_shapes, y, **QUIET)).mean() == exact
    # A quarter of the draws, for half of the mass.
    kept = np.flatnonzero(~positive(old) | (np.arange(4000) % 3 == 0))
    with pytest.warns(UserWarning, match="misjudge the weights of the modes.*starts again"):
        new = pc.update(old.isel(draw=kept), two_shapes, y, **QUIET)
    assert positive(new).mean() == exact


def test_chains_that_disagree_or_are_too_short_start_it_again():
    t = torch.arange(9).double()
    y, starts = (2 * t).sin(), {"frequency": [2.0, 2.0, 2.0, 8.3]}
    with pytest.warns(UserWarning, match="R-hat|ESS"):
        old = pc.sample(sine, t[:8], y[:8], initial_values=starts, **QUIET)
    with pytest.warns(UserWarning, match="because the result's chains disagree"):
        new = pc.update(old, sine, t, y, **QUIET)
    assert (new.posterior["frequency"] < 5).mean() == pytest.approx(0.5, abs=0.06)
    with pytest.warns(UserWarning, match="because the result has only 12 draws"):
        pc.update(old.isel(draw=slice(3)), sine, t, y, **QUIET)


@pytest.mark.long
def test_contradicting_data_are_named(first):
    x, y = regression(count=130).args
    y = torch.cat([y[:100], y[100:] + 3 * x[100:, 0]])
    with pytest.warns(UserWarning, match="contradict the old: they move 'w'.*starts again"):
        result = pc.update(first, line, x, y, **QUIET)
    assert_posterior(result, x, y)
    assert "log_evidence_change" not in result.attrs


@pytest.mark.long
def test_changed_old_data_start_it_again(first):
    x, y = NEW.args[0], NEW.args[1].clone()
    y[3] += 1
    with pytest.warns(UserWarning, match="starts again from the prior, because the result is not"):
        assert_posterior(pc.update(first, line, x, y, **QUIET), x, y)


@pytest.mark.long
def test_a_guides_draws_start_it_again():
    guide = AutoNormal(line)
    guide(*OLD.args)
    result = pc.to_arviz(guide, *OLD.args, num_samples=4000)
    with pytest.warns(UserWarning, match="a guide's draws only approximate"):
        assert_posterior(pc.update(result, line, *NEW.args, **QUIET), *NEW.args)


def test_new_latents_start_it_again():
    def model(y):
        with pyro.plate("group", len(y)):
            pyro.sample("y", dist.Normal(pyro.sample("x", dist.Normal(0.0, 1.0)), 1.0), obs=y)

    with pytest.warns(UserWarning, match="no draws of 'x' with the shape"):
        result = pc.update(pc.sample(model, torch.ones(2), **QUIET), model, torch.ones(3), **QUIET)
    np.testing.assert_allclose(result.posterior["x"].mean(("chain", "draw")), 0.5, atol=0.06)


def test_arguments_in_the_wrong_order_are_refused(first):
    with pytest.raises(TypeError, match="earlier result with a posterior first"):
        pc.update(line, first, *NEW.args)
