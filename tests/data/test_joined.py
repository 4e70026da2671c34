"""Recordings of several trials, given to `fit` as a list."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pyro_chaos as pc
from pyro_chaos.data.recordings import joined


def trial(runs, frames):
    position = np.random.default_rng(frames).normal(size=(runs, frames, 1, 2))
    return pc.trajectories(position, np.arange(frames), input=position[..., 0])


def test_trials_of_any_lengths_and_labels_become_one_set():
    long, short = trial(2, 5).assign_coords(trajectory=["a", "b"]), trial(1, 3)
    found = joined([long, short.isel(trajectory=0)], "data")
    assert_array_equal(found.position[:2], long.position)
    assert_array_equal(found.input[2, :3], short.input[0])
    assert_array_equal(found.time[2], [0, 1, 2, np.nan, np.nan])


def test_trials_that_record_different_things_are_refused():
    with pytest.raises(ValueError, match="same variables and sizes"):
        pc.fit(pc.CHNN(pc.Mechanism(1)), [trial(1, 4), trial(1, 4).drop_vars("input")])
