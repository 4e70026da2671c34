"""The release's checkpoints go on, to the result that the release reached, or one like it."""

import json
import shutil
import zipfile
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine

import pyro_chaos as pc
from pyro_chaos.learning import training
from tests.release import user
from tests.release.answers import (
    EARLIER,
    assert_same_posterior,
    posterior_answers,
    tiny_reproduction,
)
from tests.release.user import FILES

# The runs are too short to pass their own diagnostics.
pytestmark = pytest.mark.filterwarnings(
    "ignore:R-hat|The effective sample|The chains|There were|The model misses|The data do not"
)

SAMPLES, FITS = (json.loads((FILES / f"{name}.json").read_text()) for name in ("samples", "fits"))
QUICK = ("sample-solmc", "sample-solved")


def kept(kind):
    names = sorted(path.stem for path in FILES.glob(f"checkpoints/{kind}-*.npz"))
    return [pytest.param(x, marks=() if x.startswith(QUICK) else pytest.mark.long) for x in names]


@pytest.fixture
def checkpoint(case, tmp_path):
    return shutil.copy(FILES / f"checkpoints/{case}.npz", tmp_path)


@pytest.mark.parametrize("case", kept("sample"))
def test_sampling_goes_on(case, checkpoint):
    result, wanted = user.sample(case.split("-")[1], checkpoint=checkpoint), SAMPLES[case]
    assert result.attrs["sampling_time"] > EARLIER and not result.attrs["interrupted"]
    height, before = result.posterior["height"].values, np.array(wanted["kept"])
    assert height.shape == (2, 40) and before.shape == (2, 10 if case.endswith("draws") else 0)
    np.testing.assert_allclose(height[:, : before.shape[1]], before, rtol=1e-12)
    since = height[:, before.shape[1] :]
    assert abs(since.mean() - wanted["mean"]) < wanted["sd"]
    assert 0.5 < since.std() / wanted["sd"] < 1.6


def assert_consistent(posterior, wanted):
    """The model has gained process noise, which moves and widens a posterior of so few frames."""
    found, points = posterior_answers(posterior, 300, wanted["rows"]), -len(wanted["rows"])
    assert set(found["attributes"]) >= set(wanted["attributes"])
    assert found["info"].keys() >= wanted["info"].keys()
    mean, old, new = wanted["mean"], np.nan_to_num(wanted["sd"]), np.nan_to_num(found["sd"])
    shift = abs(np.subtract(found["mean"], mean))
    # In exact data the noise is what `fit` adds, which is 0.3 of what the release added.
    noise = mean[-1] * (0.3 if mean[-1] < 1e-5 else 1)
    # A few exact frames give it only to a quarter, which its own sd shows.
    slack = np.clip(2 * new[-1] / noise, 0.3, 0.4) if mean[-1] < 1e-5 else 0.25
    assert found["mean"][-1] == pytest.approx(noise, rel=slack)
    np.testing.assert_array_less(shift[:-1], 3 * np.hypot(old, new)[:-1] + 1e-4)
    # The film has drag, which most of these models lack, and the release's bands left out.
    np.testing.assert_array_less(new[:points], 4 * old[:points] + 1e-4)
    # The sd of an ensemble's few members, or of a dozen draws a chain, is itself that uncertain.
    narrower = {"AutoEnsemble": 4, "solmc": 2}.get(found["info"]["method"], 1.5)
    np.testing.assert_array_less(old[:points], narrower * new[:points] + 1e-4)


@pytest.mark.parametrize("case", kept("fit"))
def test_a_fit_goes_on(case, checkpoint):
    name, before = case.split("-")[1], Path(checkpoint).read_bytes()
    chains, copy = case in ("fit-solmc-warmup", "fit-solmc-draws"), Path(f"{checkpoint}.format1")
    with pytest.warns(UserWarning, match="They start again") if chains else nullcontext():
        posterior = user.fit(name, checkpoint=checkpoint)
    assert copy.read_bytes() == before if chains else not copy.exists()
    assert posterior.info["seconds"] > EARLIER and not posterior.info["interrupted"]
    if name.startswith("paper"):
        assert_same_posterior(posterior, FITS[name], slack=0.5)
    else:
        assert_consistent(posterior, FITS[name])


@pytest.mark.parametrize("case", ["fit-laplace-finished"])
def test_a_fit_starts_from_the_members_even_if_it_is_stopped_first(case, checkpoint, monkeypatch):
    def stop(trainer, now):
        starts.append(now.problem.params.constrain(torch.cat([x.flat for x in now.members])))
        raise KeyboardInterrupt

    starts = []
    monkeypatch.setattr(training.Trainer, "step", stop)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            user.fit("laplace", checkpoint=checkpoint)
        for name in ("potential.field", "noise"):
            middle = starts[-1][name].mean(0)
            np.testing.assert_allclose(middle, FITS["laplace"]["median"][name], 0.02, 0.02)


def chnn(mechanism=user.rod, **settings):
    return pc.CHNN(mechanism(), **{"friction": True, "hidden": (3, 2)} | settings)


@pytest.mark.parametrize("case", ["fit-laplace-early"])
@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        (chnn(), {"seed": 1}, "seed=0, not 1"),
        (chnn(), {"data": user.recording("film").isel(frame=slice(8))}, "its data"),
        (chnn(friction=False), {}, "its model"),
        (chnn(hidden=(2, 3)), {}, "its model"),
        (chnn(lambda: pc.Mechanism.chain([1.0001])), {}, "its model"),
        (chnn(priors={"noise": dist.LogNormal(-6.0, 1.0)}), {}, "its model"),
        (poutine.condition(chnn(), {"noise": torch.tensor(0.003)}), {}, "its model"),
    ],
)
def test_another_fit_is_refused(case, model, options, words, checkpoint):
    before, options = Path(checkpoint).read_bytes(), {"data": user.recording("film")} | options
    with pytest.raises(ValueError, match=f"another run: .*{words}"):
        pc.fit(model, guide=user.GUIDES["laplace"](model), checkpoint=checkpoint, **options)
    assert Path(checkpoint).read_bytes() == before


@pytest.mark.long
def test_a_reproduction_goes_on(tmp_path):
    with zipfile.ZipFile(FILES / "reproduction.zip") as archive:
        archive.extractall(tmp_path)
    wanted = pd.read_csv(tmp_path / "methods.csv")
    parts = {part: part.read_bytes() for part in tmp_path.glob("parts/*")}
    tiny_reproduction(tmp_path)
    assert len(list(tmp_path.glob("parts/*"))) == len(parts) + 1
    assert parts == {part: part.read_bytes() for part in parts}
    found = pd.read_csv(tmp_path / "methods.csv")
    pd.testing.assert_frame_equal(found[wanted.columns], wanted, rtol=0.01)
