# %% [markdown]
# # Swinging up a pendulum
#
# A pendulum hangs from a motor that is too weak to lift it. To stand it upright, the motor must
# rock it to and fro, and catch it at the top. We know the rod's length, and nothing else. Can we
# learn enough from three seconds of random pushes, and know beforehand whether the attempt will
# work?
#
# The pendulum is `Pendulum-v1`, a standard task of reinforcement learning from
# [Gymnasium](https://gymnasium.farama.org). Install that with `pip install gymnasium`.

# %%
import os

import gymnasium
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import pyro_chaos as pc

quick = bool(os.environ.get("PYRO_CHAOS_QUICK"))  # tries fewer starts at the end

# %% [markdown]
# ## Three seconds of pushes
#
# Gymnasium takes a torque of up to 2 N·m every 0.05 s, and reports the rod's angle from upright and
# its rate. pyro_chaos works with points, so `sense` turns those into the position and velocity of
# the tip, 1 m from the pivot. `run` is the control loop. It asks a function for each torque, and
# returns a recording with those torques as its *input*.

# %%
env = gymnasium.make("Pendulum-v1").unwrapped
step, limit = 0.05, 2.0
hanging = np.array([np.pi, 0.0])


def sense(state):
    """The tip's position and velocity, each (body, axis)."""
    angle, rate = state
    sin, cos = np.sin(angle), np.cos(angle)
    return np.array([[-sin, cos]]), rate * np.array([[-cos, -sin]])


def run(control, seconds, state=hanging):
    """A recording of the pendulum under control(time, position, velocity)."""
    env.state, frames = state, []
    for time in step * np.arange(round(seconds / step)):
        position, velocity = sense(env.state)
        torque = control(time, position, velocity)
        frames.append((position, time, velocity, torque))
        env.step(torque)
    position, time, velocity, torque = map(np.array, zip(*frames, strict=True))
    return pc.trajectories(position, time, velocity, input=torque)


def degrees(motion):
    """The angle from hanging, of a recording (time,) or of a forecast (draw, time)."""
    x, y = np.moveaxis(motion["position"].isel(trajectory=0, body=0).values, -1, 0)
    return np.degrees(np.unwrap(np.arctan2(x, -y)))


pushes = np.random.default_rng(0).uniform(-limit, limit, (15, 1)).repeat(4, axis=0)
data = run(lambda time, *_: pushes[round(time / step)], 3)

fig, (above, below) = plt.subplots(2, figsize=(5.6, 3.8), sharex=True, layout="constrained")
above.plot(data["time"][0], degrees(data), "k.-")
below.step(data["time"][0], data["input"][0], "k", where="post")
above.set(ylabel="angle from hanging (°)")
below.set(xlabel="time (s)", ylabel="torque (N·m)")
plt.show()

# %% [markdown]
# Those 60 frames are all that the model will see. The rod never gets 60° from hanging.
#
# ## Learning it
#
# As for [the motor-driven pendulum](10_driven_pendulum.py), the model is a constrained Hamiltonian
# neural network with an *actuator*, here a torque at the pivot.

# %%
model = pc.CHNN(pc.Mechanism.chain([1.0]), actuators=[pc.Torque(joint=0)])
posterior = pc.fit(model, data, seed=0)
print(posterior.summary().loc[["mass[0, 0]", "g", "velocity_noise"]].to_string())

# %% [markdown]
# Gymnasium simulates a uniform rod of 1 kg, with g = 10 m/s². That moves exactly as 1/3 kg at the
# tip would with g = 15 m/s², and both numbers are inside their intervals.
#
# The fit also reports noise, although Gymnasium adds none. Gymnasium advances by one Euler step a
# frame, which no smooth motion quite matches, and the fit takes the mismatch for noise.
#
# ## A plan, and its chance
#
# `pc.plan` looks for torques that bring the tip to rest at a *goal*, and for *feedback*: how to
# change them when the pendulum strays from the expected path. It optimises both over draws of the
# posterior, each of which is a pendulum that could have given our recording.

# %%
upright = np.array([[0.0, 1.0]])
task = {"goal": upright, "duration": 5.0, "step": step, "limits": limit}
plan = pc.plan(posterior, sense(hanging), **task)  # warns: where the data never went
print(f"chance of success: {plan.success_probability:.0%}")

# %% [markdown]
# The plan was tried on 200 other draws, which had no part in making it. Its chance is the share of
# them whose tip then stayed within 0.25 m of the goal.
#
# The call also warns that "the plan goes where the data never went". It is right: we have never
# seen the rod above the horizontal, and the chance assumes that the model holds there. With a real
# machine, this is the moment to make sure that a failure is safe.
#
# ## Trying it
#
# `plan.act(time, position, velocity)` gives the torque to apply now. After the plan's five seconds
# it holds the goal. `plan.forecast` has what the 200 draws did under the same rule. For comparison,
# we also replay the planned torques, `plan.input`, with no feedback.

# %%
attempt = run(plan.act, 8)
planned = np.pad(plan.input.values, [(0, 60), (0, 0)])  # and then no torque
replay = run(lambda time, *_: planned[round(time / step)], 8)

fig, axes = plt.subplots(2, 2, figsize=(10, 5), sharex="col", sharey="row", layout="constrained")
draws, faint = plan.forecast, {"color": "C0", "alpha": 0.2, "linewidth": 0.7}
axes[0, 0].plot(draws["horizon"], degrees(draws).T, **faint)
axes[1, 0].step(draws["horizon"], draws["input"][:10, 0, :, 0].T, where="pre", **faint)
for tried, style, label in [(attempt, "k", "with feedback"), (replay, "C3--", "without")]:
    axes[0, 1].plot(tried["time"][0], degrees(tried), style, label=label)
    axes[1, 1].step(tried["time"][0], tried["input"][0], style, where="post")
axes[0, 0].set(title="the plan's draws", ylabel="angle from hanging (°)", ylim=(-270, 270))
axes[0, 0].set(yticks=[-180, -90, 0, 90, 180])
axes[0, 1].set(title="what happened")
axes[1, 0].set(xlabel="time (s)", ylabel="torque (N·m), ten draws")
axes[1, 1].set(xlabel="time (s)")
axes[0, 1].legend(loc="lower left")
plt.show()

# %% [markdown]
# The pendulum rocks higher with each swing, reaches 180° and stays there, as nearly all the draws
# did. The few draws that fall back or overshoot are why the chance is short of 100%. Without
# feedback, almost the same torques bring it almost to the top, and it falls.
#
# The draws' torques are far more jagged than the real ones. Each draw is pushed about and measured
# with the noise that the fit found, and its feedback reacts to that. Gymnasium has no such noise.
#
# ## Learning from the attempt
#
# The attempt is a recording too, and it goes where the pushes did not. So we fit both, and plan
# again.

# %%
refitted = pc.fit(model, [data, attempt], seed=0)
print(refitted.summary().loc[["mass[0, 0]", "g"]].to_string())
second = pc.plan(refitted, sense(hanging), **task)
print(f"chance of success: {second.success_probability:.0%}")

# %% [markdown]
# The error bars are several times narrower, and no draw fails. The warning comes again, since the
# attempt went up only one side of the circle.
#
# But `g` is now three standard deviations above 15. The error of Euler's step is not random, so
# more data do not average it away. A posterior is only as good as its model, and so is a plan's
# chance.
#
# ## From anywhere
#
# One success can be luck. Gymnasium's own task starts at a random angle and rate, so we plan from
# ten such starts, with the new posterior. We count a success if the tip stays within 0.25 m of
# the goal from 6 to 8 s.

# %%
rows = []
for seed in range(2 if quick else 10):
    env.reset(seed=seed)
    state = env.state
    each = pc.plan(refitted, sense(state), **task)
    tried = run(each.act, 8, state)
    miss = np.linalg.norm(tried["position"].values[0, -40:] - upright, axis=-1).max()
    rows.append((round(degrees(tried)[0]), each.success_probability, miss, miss < 0.25))

print(pd.DataFrame(rows, columns=["start (°)", "chance", "miss (m)", "success"]).round(3))

# %% [markdown]
# Each plan gave itself a chance of 100%, and all ten succeed. That agrees, though ten tries cannot
# tell 100% from 90%.
#
# ## Where next
#
# - [Planning](../docs/planning.md) shows how to act from noisy positions alone, to plan again
#   after a knock, and to write your own cost.
# - [Driven mechanisms](../docs/driven.md) has the other actuators, such as the force on a cart.
