"""`time_budget`, on a clock that moves only as the work is charged to it."""

import numpy as np
import pytest

import pyro_chaos as pc
from pyro_chaos.learning import chains as fit_solmc
from pyro_chaos.learning import recalibration
from pyro_chaos.learning import training as fit_training
from pyro_chaos.models.learned.training.trainer import Trainer
from pyro_chaos.runtime import budget
from tests.recordings import SINGLE, clock, filmed, fit, single

pytestmark = pytest.mark.filterwarnings("ignore:The model misses|The chains may not")

# There are 32 stretches to hold back.
SWINGS = filmed(single(128, clock(9)), 0.003)


@pytest.fixture
def charge(monkeypatch):
    """Makes each call of ``owner.name`` cost ``price(result)`` seconds."""
    now = [0.0]
    monkeypatch.setattr(budget, "monotonic", lambda: now[0])

    def charge(owner, name, price):
        original = getattr(owner, name)

        def charged(*args):
            result = original(*args)
            now[0] += price(result)
            return result

        monkeypatch.setattr(owner, name, charged)

    return charge


@pytest.mark.long
@pytest.mark.parametrize("guide", [pc.AutoLaplace, pc.AutoSWAG])
def test_every_part_of_a_fit_keeps_to_the_budget(guide, charge):
    charge(Trainer, "step", lambda _: 4)
    charge(fit_training, "_gauss_newton", lambda _: 7)
    charge(recalibration, "_Errors", lambda _: 9)
    model = pc.CHNN(SINGLE, hidden=())
    posterior = pc.fit(model, SWINGS, guide=guide(model), time_budget=30, progress=False)
    assert posterior.info["stopped_by"] == "time"
    assert 20 < posterior.info["seconds"] <= 30
    assert posterior.recalibration.stretches == 32


@pytest.mark.long
def test_a_budget_that_is_long_enough_changes_nothing(charge):
    charge(Trainer, "step", lambda _: 1)
    found, expected = fit(SINGLE, SWINGS, time_budget=1000), fit(SINGLE, SWINGS)
    assert found.recalibration == expected.recalibration and found.recalibration.stretches == 32
    assert found.summary().equals(expected.summary())


@pytest.mark.long
def test_a_budget_that_cannot_be_kept_is_warned_of_with_the_parts(charge):
    charge(Trainer, "step", lambda _: 10)
    with pytest.warns(UserWarning, match="was 5 s, .* took 10 s: training 10 s, the guide 0 s"):
        fit(SINGLE, SWINGS[{"trajectory": slice(8)}], time_budget=5, recalibrate_forecasts=False)


@pytest.mark.long
def test_chains_end_with_the_budget(charge):
    charge(fit_solmc, "_advance", lambda chains: len(chains[0][1]))
    time = np.linspace(0, 0.5, 5)
    throws = pc.trajectories(np.tile(np.c_[time, -4.9 * time**2][:, None], (8, 1, 1, 1)), time)
    options = {"num_chains": 1, "warmup_steps": 3, "recalibrate_forecasts": False}
    with pytest.warns(UserWarning, match="ran out of time. The result has 9 of 200 draws"):
        posterior = fit(pc.Mechanism(1), filmed(throws), kernel="solmc", time_budget=15, **options)
    assert (posterior.info["stopped_by"], posterior.info["seconds"]) == ("time", 12)
