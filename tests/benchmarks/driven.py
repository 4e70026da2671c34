"""Driven mechanisms: forecasts of the real double pendulum, and masses in kg of simulated ones.

python -m tests.benchmarks.driven real|masses [--seeds 3]

`real` needs PYRO_CHAOS_DATA.
"""

import argparse
import time

import numpy as np
import torch

import pyro_chaos as pc

MOTORS = [pc.Torque(joint=0), pc.Torque(joint=1)]
TESTS, HORIZONS = ("143524", "154548"), np.array([0.25, 0.5, 1.0])


def joint_angles(position):
    rods = np.diff(position, axis=-2, prepend=0)
    return np.diff(np.arctan2(rods[..., 0], -rods[..., 1]), prepend=0)


def scores(posterior, run):
    """The RMS error of the draws' median at each horizon, and the coverage up to each."""
    clock, errors, covered = run.time.values[np.isfinite(run.time.values)], [], []
    for k in np.searchsorted(clock, np.arange(0.25, clock[-1] - 1, 0.25)):
        ends = np.searchsorted(clock, clock[k] + HORIZONS - 0.001) - k
        ahead = slice(k + 1, k + 1 + ends[-1])
        drawn = posterior.forecast(
            run.isel(frame=slice(k + 1)),
            clock[ahead] - clock[k],
            input=run.input[k : k + ends[-1]],
            num_samples=100,
            observation_noise=True,
            seed=k,
        )
        error = joint_angles(drawn.position.values[:, 0]) - joint_angles(run.position.values[ahead])
        low, middle, high = np.quantile((error + np.pi) % (2 * np.pi) - np.pi, [0.05, 0.5, 0.95], 0)
        errors.append(middle[ends - 1])
        covered.append([band.mean() for band in np.split((low < 0) & (high > 0), ends[:-1])])
    return np.sqrt(np.square(errors).mean((0, 2))), np.mean(covered, 0)


def real(seed):
    data = pc.datasets.driven_double_pendulum()
    # The swing-ups are held upright by feedback after 4.5 s.
    kept = (data.time < 4.5) | (data.trajectory < "15")
    data = data.where(kept).assign_coords(time=data.time.where(kept))
    model = pc.CHNN(pc.Mechanism.chain([0.2, 0.3]), friction=True, actuators=MOTORS)
    began = time.process_time()
    posterior = pc.fit(model, data.drop_sel(trajectory=list(TESTS)), seed=seed, progress=False)
    print(f"fit: {time.process_time() - began:.0f} CPU s", posterior.summary().iloc[:3], sep="\n")
    for name in TESTS:
        error, coverage = scores(posterior, data.sel(trajectory=name))
        print(name, "error", error.round(3), "coverage", coverage.round(2), flush=True)


def masses(seed):
    rng, clock = np.random.default_rng(seed), 0.02 * np.arange(250)
    loads = {"dry_friction": [0.3, 0.1], "viscous_friction": 0.05}
    chain = {"lengths": [0.8, 0.5], "masses": [1.5, 0.7], "actuators": MOTORS}
    for name, system, sizes in [
        ("two motors", pc.ChainPendulum(**chain), [3, 1]),
        ("geared", pc.ChainPendulum(**chain, **loads, rotor_inertia=[0, 0.02]), [3, 1]),
        ("cart-pole", pc.CartPole(dry_friction=[0.3, 0.002]), [5]),
    ]:
        pushes = np.repeat(rng.normal(size=(4, 50, len(sizes))), 5, 1) * sizes
        data = system.simulate(*system.random_starts(4, seed=seed), clock, input=pushes)
        data = data.drop_vars("velocity")
        data["position"] += 1e-3 * rng.normal(size=data.position.shape)
        friction = name != "two motors"
        model = pc.CHNN(system.mechanism, friction=friction, actuators=system.actuators)
        found = pc.fit(model, data, seed=seed, progress=False).summary().iloc[:3]
        errors = (found["mean"] - system.mass[np.triu_indices(2)]) / found.sd
        print(name, "errors in sd", errors.values.round(1), "sd in kg", found.sd.values, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("job", choices=["real", "masses"])
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    for seed in range(options.seeds):
        {"real": real, "masses": masses}[options.job](seed)
