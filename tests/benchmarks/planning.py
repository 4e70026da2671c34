"""Plans in Gymnasium and MuJoCo: swing-ups, the stated chance of success, and speed.

python -m tests.benchmarks.planning [swing-ups chances speed] [--seeds N]
"""

import argparse
import itertools
import resource
import time
import warnings

import numpy as np
import pandas as pd
import torch

import pyro_chaos as pc
from tests.control import simulators as sim

WORLDS = sim.Pendulum, sim.CartPole, sim.Pendubot
#: The seconds of random pushes that a posterior is fitted on. All but the last are little data.
SECONDS = 0.6, 1.0, 1.5, 5.0


def swing_ups(seeds):
    """Random pushes, and a refit after each failed try while the budget lasts. Then a last try."""
    for kind in WORLDS:
        found = []
        for seed in range(seeds):
            world = kind(np.random.default_rng(seed))
            runs, spent = [sim.pushed(world, world.first)], world.first
            for fits in itertools.count(1):  # noqa: B007
                plan = sim.make_plan(world, posterior := sim.learn(world, runs), seed=seed)
                if spent + world.duration + 2 > world.budget:
                    break
                frames, held = sim.attempt(world, posterior, plan)
                runs, spent = [*runs, frames], spent + world.duration + 2
                if held:
                    break
            found.append((sim.attempt(world, posterior, plan)[1], spent, fits))
        held, spent, fits = np.array(found).T
        print(
            f"{kind.__name__}: {held.sum():.0f} of {seeds} held, after up to {spent.max():g} s of "
            f"interaction; {(fits > 1).sum()} needed a refit",
            flush=True,
        )


def tries(kind, seed, shares):
    """A row for each amount of data and each share of the world's limit."""
    for k, seconds in enumerate(SECONDS):
        world = kind(np.random.default_rng([seed, k]))
        posterior = sim.learn(world, [sim.pushed(world, seconds)])
        for share in shares:
            row = {"world": kind.__name__, "seconds": seconds, "share": share}
            for name, options in {"draws": {}, "mean": {"num_samples": 1}}.items():
                limits = share * world.limit
                plan = sim.make_plan(world, posterior, limits=limits, seed=seed, **options)
                row[f"stated, {name}"] = plan.success_probability
                row[f"held, {name}"] = sim.attempt(world, posterior, plan)[1]
            print(*row.values(), flush=True)
            yield row


def chances(seeds):
    """Single links are quick, so they get more seeds, and limits at which they can hardly rise."""
    single = sim.Pendulum, sim.Arm
    jobs = [(kind, seed, (0.6, 0.7, 1.0)) for seed in range(seeds) for kind in single]
    jobs += [(kind, seed, (1.0,)) for seed in range(seeds // 5) for kind in WORLDS[1:]]
    report(pd.DataFrame(row for job in jobs for row in tries(*job)))


def report(table):
    print(table.groupby(["world", "seconds"]).mean().round(2))
    little = table[table.seconds < SECONDS[-1]]
    print(len(little), "with little data:", little.mean(numeric_only=True).round(2), sep="\n")
    for name in "draws", "mean":
        stated, held = table[f"stated, {name}"], table[f"held, {name}"]
        third = (3 * stated).astype(int).clip(upper=2).rename("third")
        for groups in [third], [table.world == "Pendulum", third]:
            print(pd.concat([stated, held], axis=1).groupby(groups).agg(["mean", "size"]).round(2))


def speed(seeds):
    def timed(function, *args, repeats=1, **options):
        spent = []
        for _ in range(repeats):
            began = time.process_time()
            result = function(*args, **options)
            spent.append(time.process_time() - began)
        return result, np.median(spent)

    for kind in WORLDS:
        world = kind(np.random.default_rng(0))
        posterior = sim.learn(world, [sim.pushed(world, world.first)])
        plan, first = timed(sim.make_plan, world, posterior)
        frames = sim.attempt(world, posterior, plan)[0][:11]
        history, tracker, now = sim.recordings([frames]), posterior.tracker(), frames[-1][1]
        for position, clock, velocity, u in frames:
            found = tracker.update(clock, position, u, velocity=velocity)
        state = found.position, found.velocity
        frame = pc.trajectories(state[0][None], [now], state[1][None])
        again = [timed(plan.replan, now, x, repeats=30)[1] for x in (found, frame, history)]
        act = timed(lambda *x: [plan.act(*x) for _ in range(1000)], now, *state)[1]  # noqa: B023
        print(
            f"{kind.__name__}: first plan {first:.1f} s; again from an estimate, a frame and a "
            f"history {np.round(1000 * np.array(again), 1)} ms; act {act:.3f} ms"
        )
    print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB")


if __name__ == "__main__":
    jobs = {"speed": speed, "swing-ups": swing_ups, "chances": chances}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(jobs))
    parser.add_argument("--seeds", type=int, default=10)
    given = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for job in given.jobs:
        jobs[job](given.seeds)
