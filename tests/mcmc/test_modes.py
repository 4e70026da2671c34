"""A mode that the search has found is sampled with its weight, or named in a warning."""

import math
import re
import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import MCMC

import pyro_chaos as pc
from pyro_chaos.density.model import ModelDensity
from pyro_chaos.mcmc.problem import Problem
from pyro_chaos.mcmc.solmc.kernel import SOLMCKernel
from pyro_chaos.mcmc.starts import modes, search
from tests import references
from tests.mcmc.chains import new_chain


def mixture(weight, first, second):
    """``weight`` is that of ``first``, which lies at negative x[0]."""

    def model():
        x = pyro.sample("x", dist.Normal(0.0, 5.0).expand(first.event_shape).to_event().mask(False))
        parts = first.log_prob(x) + math.log(weight), second.log_prob(x) + math.log(1 - weight)
        pyro.factor("density", torch.logaddexp(*parts))

    return model


def normal(loc, scale, size=1):
    return dist.Normal(torch.full((size,), loc).double(), scale).to_event(1)


def askew(size):
    """A thousand times thinner along the diagonal than across it."""
    covariance = torch.eye(size).double() - (1 - 1e-6) * torch.ones(size, size).double() / size
    return dist.MultivariateNormal(torch.full((size,), -3.0).double(), covariance)


TWO_MODES = {
    "narrow and wide": (0.5, normal(-6.0, 0.02), normal(6.0, 1.0)),
    "light": (0.05, normal(-4.0, 0.5, 5), normal(4.0, 0.5, 5)),
    "askew": (0.7, askew(6), normal(3.0, 0.003, 6)),
    "heavy tails": (
        0.3,
        dist.StudentT(4.0, torch.full((3,), -6.0).double(), 0.05).to_event(1),
        normal(5.0, 0.5, 3),
    ),
}


def runs(model, seeds, *args):
    """The starts and the warning of one chain for each seed, from one compilation."""
    density = ModelDensity(model, args)
    problem = Problem(density, SOLMCKernel, "compiled", np.random.default_rng(0))
    for rng in map(np.random.default_rng, range(seeds)):
        pool, message = density.starts(search.POOL, rng), None
        starts = search.search(problem.potential, pool, density.anchor, 1, 500, rng)
        if found := starts.modes:
            chain = new_chain(problem.potential, 200, rng)
            chain.begin(starts.points[0], problem.spread)
            xs = chain.advance(1200)[0][None, 200:]
            message = modes.misweighted(found, modes.nearest(found, xs), density.constrain)
        yield starts, message


@pytest.mark.parametrize("seeds", [2, pytest.param(100, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", TWO_MODES)
def test_both_modes_are_weighed_and_named(name, seeds, monkeypatch):
    ends, descend = [], search.descend
    monkeypatch.setattr(search, "descend", lambda *a: ends.append(descend(*a)) or ends[-1])
    both = 0
    for starts, message in runs(mixture(*TWO_MODES[name]), seeds):
        if len({end.x.mean() > 0 for end in ends if not end.below}) == 2:
            both += 1
            assert "2 separate modes" in message
            negative = np.array([mode.centre.mean() < 0 for mode in starts.modes])
            share = modes.shares(starts.modes)[negative].item()
            assert share == pytest.approx(TWO_MODES[name][0], rel=0.5)
        ends.clear()
    assert both >= 0.9 * seeds


def funnel(size):
    v = pyro.sample("v", dist.Normal(0.0, 3.0))
    pyro.sample("x", dist.Normal(torch.zeros(size), (v / 2).exp()).to_event(1))


def weak_groups():
    y = torch.tensor(np.random.default_rng(0).normal(0, math.sqrt(10), 40))
    tau = pyro.sample("tau", dist.HalfNormal(2.0))
    with pyro.plate("group", 40):
        pyro.sample("y", dist.Normal(pyro.sample("theta", dist.Normal(0.0, tau)), 3.0), obs=y)


def ring():
    x = pyro.sample("x", dist.Normal(torch.zeros(2), 5.0).to_event(1))
    pyro.sample("y", dist.Normal(x.norm(), 0.1), obs=torch.tensor(3.0))


ONE_MODE = {
    "funnel": (funnel, 9),
    "wide funnel": (funnel, 100),
    "weak groups": (weak_groups,),
    "ring": (ring,),
    "shallow dip": (mixture(0.5, normal(-1.8, 1.0), normal(1.8, 1.0)),),
    "massless": (mixture(1e-4, normal(-6.0, 1e-4), normal(6.0, 1.0)),),
}


@pytest.mark.parametrize("seeds", [1, pytest.param(20, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", ONE_MODE)
def test_there_is_no_alarm_where_one_chain_sees_all_the_mass(name, seeds):
    model, *args = ONE_MODE[name]
    assert [message for _, message in runs(model, seeds, *args) if message] == []


@pytest.mark.long
@pytest.mark.parametrize("effort", [500, 2000])
def test_a_funnels_neck_is_neither_a_mode_nor_a_start(effort, monkeypatch):
    """Pilots misjudge a neck's mass by many nats, so it must not come to weighing it."""
    monkeypatch.setattr(search, "weigh_modes", lambda *_: pytest.fail("The funnel was divided."))
    density = ModelDensity(weak_groups)
    for rng in map(np.random.default_rng, range(3)):
        starts = Problem(density, SOLMCKernel, "compiled", rng).starts(4, effort, None)
        # Near zero the posterior of tau is flat, so under 1% of it lies below exp(−6).
        assert starts.points[:, 0].min() > -6


@pytest.mark.long
def test_the_false_modes_of_lotka_volterra_are_abandoned(shared_data):
    reference = references.load("lotka_volterra", shared_data)
    for starts, _ in runs(reference.model, 20, *reference.args):
        assert starts.abandoned and not starts.modes


def narrow_and_wide():
    parts = dist.Normal(torch.tensor([-6.0, 6.0]), torch.tensor([0.02, 1.0]))
    pyro.sample("x", dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), parts))


def assert_named(run):
    with warnings.catch_warnings(record=True, action="always") as caught:
        run()
    (warning,) = [w for w in caught if "2 separate modes" in str(w.message)]
    assert warning.filename == __file__
    places = re.findall(r"x = (\S+) has about 50% of the mass", str(warning.message))
    assert sorted(map(float, places)) == pytest.approx([-6, 6], abs=0.01)


@pytest.mark.parametrize("chains", [1, 4])
def test_sample_names_the_modes_and_again_from_its_checkpoint(chains, tmp_path):
    options = {"num_chains": chains, "num_samples": 50, "checkpoint": tmp_path / "run"}
    for _ in range(2):
        assert_named(lambda: pc.sample(narrow_and_wide, seed=0, progress=False, **options))


def test_the_kernel_names_the_modes_under_pyros_mcmc():
    assert_named(MCMC(pc.SOLMC(narrow_and_wide), 50, 200, disable_progbar=True).run)
