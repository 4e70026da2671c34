# %% [markdown]
# # A motor-driven pendulum
#
# A double pendulum has a geared motor at each joint. Each motor logs its angle and its torque, 500
# times a second. From those logs, can we weigh the arms, measure the friction in the gears, and say
# what a new sequence of torques will do?
#
# The logs are from the Underactuated Robotics Lab of DFKI RIC (BSD-3-Clause), and are downloaded on
# first use.

# %%
import os

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import pyro_chaos as pc

quick = bool(os.environ.get("PYRO_CHAOS_QUICK"))  # a small run, too small to learn from

# %% [markdown]
# ## Recordings with inputs
#
# An *input* is what drives the mechanism from outside: here, the two torques. A log is read like
# any other file, with `input=` for their columns:
#
# ```py
# pc.read_trajectories(
#     "143339.csv",
#     angles=["pos_meas1", "pos_meas2"],
#     angle_unit="rad",
#     relative_angles=True,  # the elbow's angle is measured from the upper arm
#     lengths=(0.2, 0.3),
#     input=["tau_meas1", "tau_meas2"],  # in N·m; each acts until the next row
# )
# ```
#
# `pc.datasets` makes that call for eight runs. In six the torques are sines, and in two they swing
# the pendulum up. After 4.5 s those two only stand upright, so we cut them there. We keep one run
# of each kind for the test.

# %%
data = pc.datasets.driven_double_pendulum()
kept = (data["time"] < 4.5) | ~data["trajectory"].isin(["154220", "154548"])
data = data.where(kept).assign_coords(time=data["time"].where(kept))
tests = ["143524", "154548"]
training = data.drop_sel(trajectory=tests).isel(frame=slice(200 if quick else None))


def joint_angles(position):
    """The shoulder's angle from hanging and the elbow's bend, of (..., time, body, axis)."""
    arms = np.diff(position, axis=-2, prepend=0)
    return np.unwrap(np.diff(np.arctan2(arms[..., 0], -arms[..., 1]), prepend=0), axis=-2)


fig, axes = plt.subplots(2, 3, figsize=(10, 4.4), sharex="col", layout="constrained")
for (above, below), name in zip(axes.T, ["143339", "143906", "154220"], strict=True):
    run = data.sel(trajectory=name)
    above.plot(run["time"], joint_angles(run["position"].values), label=["shoulder", "elbow"])
    below.plot(run["time"], run["input"], linewidth=0.5)
    above.set(title=f"run {name}")
    below.set(xlabel="time (s)")
axes[0, 0].set(ylabel="angle (rad)")
axes[1, 0].set(ylabel="torque (N·m)")
axes[0, 1].legend()
plt.show()

# %% [markdown]
# Look at the middle run. The elbow's motor is off and the whole pendulum swings, yet the elbow does
# not bend. Friction in its gears holds it: the joint *sticks*.
#
# ## Weighing it
#
# The model is a [constrained Hamiltonian neural network](4_learning_chaos.py) with an *actuator*
# for each input, in the inputs' order. Joint 0 is the shoulder, and joint 1 the elbow. We expect no
# force but gravity, the motors and friction, so `hidden=()` leaves out the network and keeps a
# uniform field. The field's strength is still unknown.

# %%
model = pc.CHNN(
    pc.Mechanism.chain([0.2, 0.3]),
    actuators=[pc.Torque(joint=0), pc.Torque(joint=1)],
    friction=True,
    hidden=(),
)
budget = 0.01 if quick else None  # warns: Training ran out of time
posterior = pc.fit(model, training, seed=0, time_budget=budget)

summary = posterior.summary()[["mean", "sd", "unit"]]
print(summary.filter(regex="mass|rotor|^g$", axis=0).to_string())

# %% [markdown]
# A free swing shows only the ratios of masses, since a pendulum twice as heavy swings the same way.
# A known torque sets the scale, so these are in kg. They are the masses that, placed at the elbow
# and the tip, would move as the arms do. As a check, `g` agrees with 9.81 m/s² within its error
# bar, though the model was never told it.
#
# A geared motor's rotor spins faster than its joint, which makes the joint harder to accelerate.
# That is the *rotor inertia*. The elbow's is small beside the lower arm's own, `mass[1, 1]` × (0.3
# m)², or about 0.05 kg m². The shoulder's has no row: it acts just as mass at the elbow does, and
# is part of `mass[0, 0]`.
#
# ## A joint that sticks
#
# *Dry friction* resists with the same torque at any speed, and holds a joint still against any
# smaller torque. Its unit, kg m²/s², is the N·m.

# %%
print(summary.filter(regex="dry friction, (pivot|joint)", axis=0).to_string())

# %% [markdown]
# That is a lot, beside the motors' 0.4 N·m in the middle run above. We can see its effect in an
# experiment that nobody ran. Start from rest, and slowly raise the elbow's torque. A driven model's
# forecast takes an `input` for each horizon, which acts over the interval that ends there.

# %%
draws = 20 if quick else 100
hanging = np.array([[[0, -0.2], [0, -0.5]]])
at_rest = pc.trajectories(hanging, [0.0], velocity=0 * hanging)
horizon = np.linspace(0.02, 4, 200)
ramp = np.stack([0 * horizon, 0.1 * horizon], axis=-1)  # (horizon, actuator)
pushed = posterior.forecast(at_rest, horizon, input=ramp, num_samples=draws)


def draw_band(ax, x, paths, color):
    """The median and the 90% interval of (draw, x)."""
    low, middle, high = np.quantile(paths, [0.05, 0.5, 0.95], axis=0)
    ax.fill_between(x, low, high, color=color, alpha=0.3, linewidth=0, label="90% interval")
    ax.plot(x, middle, color=color, label="median")


fig, ax = plt.subplots(figsize=(5.6, 3.2), layout="constrained")
draw_band(ax, ramp[:, 1], joint_angles(pushed["position"].values)[:, 0, :, 1], "C1")
ax.set(xlabel="torque at the elbow (N·m)", ylabel="elbow's angle (rad)")
ax.legend(loc="upper left")
plt.show()

# %% [markdown]
# Without dry friction this would be a straight line from the origin. Here the median stays at zero
# until the torque nears the elbow's friction, and only then rises.
#
# ## Forecasting new runs
#
# Now the two runs that the model has never seen, and for comparison the training run in which the
# elbow sticks. We give it 0.2 s of history and the next three seconds of measured torques, and no
# further angles. The motors' clock is uneven, so each forecast takes its horizons from its own run.


# %%
def forecast_from(name, start, seconds):
    """A forecast of a run under its measured torques, and the frames that it should match."""
    run = data.sel(trajectory=[name])
    time = run["time"].values[0]
    now, end = np.searchsorted(time, [start, start + seconds])
    history, truth = run.isel(frame=slice(now - 100, now + 1)), run.isel(frame=slice(now + 1, end))
    forecast = posterior.forecast(
        history,
        time[now + 1 : end] - time[now],
        input=run["input"].values[:, now : end - 1],
        num_samples=draws,
        observation_noise=True,
    )
    return forecast, truth


fig, axes = plt.subplots(2, 3, figsize=(10, 4.8), sharex="col", layout="constrained")
starts = {"143524": 4, "154548": 1.4, "143906": 6}
for column, (name, start) in zip(axes.T, starts.items(), strict=True):
    forecast, truth = forecast_from(name, start, 0.2 if quick else 3)
    paths, actual = (joint_angles(each["position"].values) for each in (forecast, truth))
    for joint, ax in enumerate(column):
        draw_band(ax, truth["time"][0], paths[:, 0, :, joint], f"C{joint}")
        ax.plot(truth["time"][0], actual[0, :, joint], "k--", linewidth=1, label="recorded")
    column[0].set(title=f"run {name}")
    column[1].set(xlabel="time (s)")
axes[0, 0].set(ylabel="shoulder (rad)")
axes[1, 0].set(ylabel="elbow (rad)")
axes[0, 1].legend()
plt.show()

# %% [markdown]
# On the left the forecast keeps step for all three seconds, and its bands stop growing: friction
# makes the pendulum forget where it began, and follow its torques. On the right the elbow hardly
# moves (note the scale), though the model lets it slip a little more than the real one does.
#
# The swing-up, in the middle, is followed closely until the last throw, at about 3.8 s. Then the
# draws fan out, and the median falls short of the top. The real pendulum got there because a
# controller was correcting it all the way. Its torques suit the errors of that one run, and
# replayed without feedback they do not bring a slightly different pendulum upright.
#
# ## How good are the forecasts?
#
# One start can be lucky. So we start every half second in both test runs, and score the joints'
# angles.

# %%
rows = []
for name, last in zip(tests, [8.5, 3.5], strict=True):
    for start in np.arange(0.5, 0.75 if quick else last + 0.01, 0.5):
        forecast, truth = forecast_from(name, start, 1.0)
        paths = joint_angles(forecast["position"].values)[:, 0]
        errors = paths - joint_angles(truth["position"].values)[0]
        low, middle, high = np.quantile(errors, [0.05, 0.5, 0.95], axis=0)
        for ahead in (0.25, 0.5, 1.0):
            k = np.abs(forecast["horizon"].values - ahead).argmin()
            rows.append((name, ahead, np.mean(middle[k] ** 2), np.mean(low[k] * high[k] < 0)))

scores = pd.DataFrame(rows, columns=["run", "ahead (s)", "rms error (rad)", "inside 90%"])
scores = scores.groupby(["run", "ahead (s)"]).mean()
scores["rms error (rad)"] **= 0.5
print(scores.round(3))

# %% [markdown]
# Under the sines the error stays within a few hundredths of a radian. In the swing-up it grows
# quickly with the time ahead. The 90% intervals hold at least nine angles in ten in both runs, so
# they err on the side of caution. With only 24 starts, those shares are rough.
#
# ## Where next
#
# - [Driven mechanisms](../docs/driven.md) has the other actuators, and learns an actuator's gain
#   and delay.
# - Try `pc.datasets.driven_double_pendulum(torque="commanded")`, which is all that many robots log.
# - [The command](../docs/command.md#driven-recordings) fits your own logs in one line.
