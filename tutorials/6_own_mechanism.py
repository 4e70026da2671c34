# %% [markdown]
# # Your own mechanism
#
# A bead slides on a wire bent into a parabola, and a pendulum hangs from the bead. You know the
# geometry, and you know gravity. Yet the rig does not move as it should.
#
# This tutorial describes a mechanism that is not a chain of rods, gives the model the physics that
# we know, and lets it learn the rest. We then look at what it learned, and find the missing
# force. Finally, we train the model with Pyro's own tools in place of `pc.fit`.

# %%
import os

import matplotlib.pyplot as plt
import numpy as np
import pyro
import torch
from pyro.infer import SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoNormal, init_to_value

import pyro_chaos as pc

pyro.set_rng_seed(0)
rng = np.random.default_rng(0)
quick = bool(os.environ.get("PYRO_CHAOS_QUICK"))  # a small run, too small to learn from

# %% [markdown]
# ## The joints
#
# A `Mechanism` describes the tracked points, here body 0 (the bead) and body 1 (the bob), and the
# constraints on them. You list the rods. Any other constraint is a torch function that is zero
# wherever the points may be. There are no angles to choose and no equations of motion to derive.


# %%
def on_the_wire(x):  # x is (body, axis), in metres
    return x[0, 1] - x[0, 0] ** 2 / 2


mechanism = pc.Mechanism(2, rods=[(0, 1, 0.5)], constraint=on_the_wire)
print("degrees of freedom:", mechanism.degrees_of_freedom)

# %% [markdown]
# Four coordinates minus two constraints leave two degrees of freedom. Check that number first: it
# catches a forgotten rod.
#
# ## The recordings
#
# A `System` adds masses and a potential energy, and simulates. Ours has gravity, and a magnet under
# the bench that the experimenter does not know of. We release the rig from 200 poses, and film each
# for a quarter of a second, to half a millimetre. Short clips from many places teach more than one
# long swing, which stays at one energy.


# %%
def gravity(x):
    return 9.81 * (0.3 * x[0, 1] + 0.2 * x[1, 1])  # joules, for 0.3 kg and 0.2 kg


def magnet(x):
    return -0.04 * ((x[1, 0] - 0.25) ** 2 + (x[1, 1] + 0.45) ** 2 + 0.25**2) ** -0.5


rig = pc.System(mechanism, [0.3, 0.2], lambda x: gravity(x) + magnet(x))


def pose(along, angle):
    along, angle = np.broadcast_arrays(along, angle)
    bead = np.stack([along, along**2 / 2], -1)
    return np.stack([bead, bead + 0.5 * np.stack([np.sin(angle), -np.cos(angle)], -1)], -2)


def film(clips, frames, reach=1.0):
    starts = pose(reach * rng.uniform(-0.6, 0.6, clips), reach * rng.uniform(-1.2, 1.2, clips))
    time = np.arange(frames) / 30
    exact = rig.simulate(starts, 0, time)["position"].values
    return pc.trajectories(rng.normal(exact, 0.0005), time)


clips = film(30, 4) if quick else film(200, 8)

fig, ax = plt.subplots(figsize=(7, 3.4), layout="constrained")
wire = np.linspace(-0.8, 0.8)
ax.plot(wire, wire**2 / 2, color="0.6", linewidth=3)
ax.plot(*clips["position"].isel(body=1).values.T, color="C0", linewidth=1)
ax.plot(*pose(-0.3, -0.4).T, "o-", color="k", markersize=9)
ax.set(xlabel="x (m)", ylabel="y (m)", aspect="equal", title="The rig, and the bob in every clip")
plt.show()

# %% [markdown]
# ## The physics that we know
#
# A [constrained Hamiltonian neural network](4_learning_chaos.py) (CHNN) normally learns the
# potential energy. Given a `potential`, it has no network, and learns only the masses and the
# noise.

# %%
options = {"time_budget": 0.01, "recalibrate_forecasts": False} if quick else {}
textbook = pc.CHNN(mechanism, potential=gravity)
first = pc.fit(textbook, clips, **options)  # warns: The model misses the data
print(first.summary().round(4))
print(f"held-back clips inside the 90% intervals: {first.recalibration.coverage_before:.0%}")

# %% [markdown]
# `fit` warns that the model misses the data, and the table shows by how much. `process_noise.size`
# is a random acceleration that stands for whatever the model leaves out, and here it is far from
# zero. It also widens the masses' error bars, which so reach the true 0.3 and 0.2 kg.
#
# ## Learning the remainder
#
# `remainder=True` keeps the known potential, and learns a correction to it: a uniform field, any
# [point sources](../docs/maths.md#point-sources) that the data show, and a network for the rest.

# %%
open_minded = pc.CHNN(mechanism, potential=gravity, remainder=True)
second = pc.fit(open_minded, clips, **options)
print(second.summary().round(4))
print(f"held-back clips inside the 90% intervals: {second.recalibration.coverage_before:.0%}")

# %% [markdown]
# The process noise is gone, so nothing is left to explain. The price is that we lose the scale
# of the masses. The field can mimic gravity, so a heavier rig with a stronger pull would move
# alike, and only the ratio of the masses is still known. The wide error bars say so.
#
# Does it forecast? Both models get the first frames of new, longer runs.

# %%
runs = film(2, 10, reach=0.6) if quick else film(12, 128, reach=0.6)
history, horizon = runs.isel(frame=slice(8)), np.arange(1, runs.sizes["frame"] - 7) / 30

fig, axes = plt.subplots(2, figsize=(8, 4.8), sharex=True, sharey=True, layout="constrained")
for ax, name, posterior in zip(axes, ["gravity", "with remainder"], [first, second], strict=True):
    forecast = posterior.forecast(history, horizon, num_samples=100, observation_noise=True)
    pc.plot_forecast(forecast, runs, history=history, ax=ax).set(ylabel=f"{name}\nbob's x (m)")
    ax.label_outer()
    report = pc.calibration(forecast, runs)
    error, inside = report["rmse"].mean(), report["coverage"].sel(level=0.9).mean()
    print(f"{name:>14}: error {1e3 * error:5.1f} mm, {inside:.0%} inside the 90% intervals")
axes[1].get_legend().remove()
plt.show()

# %% [markdown]
# With gravity alone the forecast is soon wrong, and its wide bands say so. With the remainder, the
# error is a few millimetres. Its narrow bands hold the truth less often than they should, because
# the twelve runs share the error of one fit. With other clips they may as well hold it too often.
#
# ## What did it learn?
#
# `potential` gives draws of the energy at any poses, relative to the first. We scale each draw to
# joules by the known mass of the bead, and subtract gravity. The same `num_samples` and `seed` give
# the same draws in both calls.

# %%
places, angles = np.array([-0.4, 0.0, 0.4]), np.linspace(-2.4, 2.4, 61)
poses = np.concatenate([[pose(0, 0)], *(pose(along, angles) for along in places)])

energy = second.potential(poses, num_samples=100, seed=0).values
bead = second.to_arviz(num_samples=100, seed=0).posterior["mass"].values[0, :, 0, 0]


def relative(potential):
    return np.array([potential(x) - potential(poses[0]) for x in poses])


learned = 1e3 * (energy * 0.3 / bead[:, None] - relative(gravity))[:, 1:].reshape(100, 3, -1)
actual = 1e3 * relative(magnet)[1:].reshape(3, -1)

fig, axes = plt.subplots(1, 3, figsize=(8, 3.2), sharey=True, layout="constrained")
for i, ax in enumerate(axes):
    band = np.quantile(learned[:, i], [0.05, 0.95], axis=0)
    ax.axvspan(-1.2, 1.2, color="0.92", label="angles of release")
    ax.fill_between(angles, *band, color="C0", alpha=0.6, label="learned, 90%")
    ax.plot(angles, actual[i], "k--", linewidth=1, label="the magnet")
    ax.set(xlabel="rod's angle (rad)", title=f"bead at x = {places[i]} m")
axes[0].set(ylabel="energy beyond gravity (mJ)")
fig.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
plt.show()

# %% [markdown]
# There is a well, about 0.1 J deep, and it moves to smaller angles as the bead moves right. So it
# belongs to a place and not to the joint: something near x = 0.25 m pulls the bob.
#
# The model found it as a point source. Its bands are narrow where the clips went, and widen
# beyond, where the shape is a guess. Once you have recognised a force, give its form as a known
# potential, as we do next. That also brings back the scale of the masses.
#
# ## Pyro's own tools
#
# With the magnet found, its energy joins the known physics, and only the masses and the noise are
# left to learn. `pc.fit` would do that at once. But a CHNN is an ordinary Pyro model, so let us use
# Pyro's stochastic variational inference (`SVI`) instead. It fits an approximate posterior, or
# *guide*, by gradient descent on a loss called the negative ELBO. `prepare` cuts the recordings
# into short *windows*, which are the model's argument.

# %%
model = pc.CHNN(mechanism, potential=lambda x: gravity(x) + magnet(x))
windows = model.prepare(clips.isel(frame=slice(4)))

guess = {"mass": 0.25 * torch.eye(2).double(), "noise": torch.tensor(0.001).double()}
guide = AutoNormal(model, init_loc_fn=init_to_value(values=guess), init_scale=0.01)
svi = SVI(model, guide, pyro.optim.ClippedAdam({"lr": 0.05, "lrd": 0.97}), Trace_ELBO())
losses = [svi.step(windows, batch_size=100) for _ in range(3 if quick else 120)]

drawn = Predictive(
    model, guide=guide, num_samples=40, parallel=True, return_sites=["mass", "position"]
)(windows, observe=False)
masses = drawn["mass"].reshape(-1, 2, 2).diagonal(dim1=1, dim2=2)

fig, (left, right) = plt.subplots(1, 2, figsize=(8, 3), layout="constrained")
left.plot(losses)
left.set(xlabel="step", ylabel="loss (−ELBO)")
right.plot(*masses.T, ".", label="draws")
right.plot(0.3, 0.2, "k+", markersize=14, label="truth")
right.set(xlabel="bead (kg)", ylabel="bob (kg)")
fig.legend(loc="outside upper right", ncols=2, frameon=False)
plt.show()
print("simulated recordings (draw, window, frame, body, axis):", tuple(drawn["position"].shape))

# %% [markdown]
# The loss has levelled off, and the draws lie about the true masses. `batch_size` makes each step
# use a random subset of the windows. With `observe=False` the model simulates recordings, here one
# for each draw. The guess at the noise matters: Pyro's default initial value is about a metre. With
# so much noise the data say nothing, and gradient descent is slow to recover.
#
# ## Where next
#
# - Take the magnet out of `rig`. The remainder should fade to nothing.
# - [Mechanisms](../docs/mechanisms.md) has linkages, three dimensions and rigid arms.
# - [Guides](../docs/guides.md) shows how to train our three guides with `SVI`, on any Pyro model.
