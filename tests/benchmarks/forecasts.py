"""Accuracy and coverage of default forecasts, on simulated and real pendulums.

python -m tests.benchmarks.forecasts [ROW ...] [--data-sets 3] [--draws 100]

The rows on real recordings need PYRO_CHAOS_DATA.
"""

import argparse
import os
import resource
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyro.distributions as dist
import torch

import pyro_chaos as pc
from pyro_chaos.results.accuracy import geometric_mean_error
from tests.benchmarks import true_equations

LENGTHS, MASSES = (1.1167, 0.9389, 1.0359), (1.0822, 1.1722, 1.0391)
INTERVAL = 0.03
GUIDES = {"default": lambda model: None, "ensemble": pc.AutoEnsemble, "swag": pc.AutoSWAG}


def with_spring(x):
    gravity = 9.81 * (x.new_tensor(MASSES) * x[:, 1]).sum()
    return gravity + 2 / 3 * (1 + (x[2] - x.new_tensor([1.0, 0.0])).square().sum()) ** 1.5


def fitted(model, data, guide, seed):
    began = time.process_time()
    posterior = pc.fit(model, data, guide=GUIDES[guide](model), seed=seed, progress=False)
    print(" ", posterior, flush=True)
    return posterior, {"fit s": posterior.info["seconds"], "CPU s": time.process_time() - began}


def by_band(forecast, truth, edges):
    report = pc.calibration(forecast, truth, levels=[0.9])
    bands = report.groupby_bins("horizon", edges).mean()
    return {
        f"{name} to {edge} s": float(value)
        for name in ("coverage", "crps")
        for edge, value in zip(edges[1:], bands[name].values.ravel(), strict=True)
    }


def simulated(seed, draws, *, segments=800, spring=False, noise=0.0, guide="default"):
    """The protocol of Gruver et al. (2021): one 25-frame segment of each run of 10 s."""
    rng, chain = np.random.default_rng(seed), pc.ChainPendulum(LENGTHS, MASSES)
    system = pc.System(chain.mechanism, MASSES, with_spring) if spring else chain
    clock = INTERVAL * np.arange(358)
    runs = system.simulate(*chain.random_starts(segments + 100, seed=seed), clock)
    picked = np.arange(segments)[:, None], rng.integers(0, 309, (segments, 1)) + np.arange(25)
    x, v = runs.position.values[picked], runs.velocity.values[picked]
    truth = runs.isel(trajectory=slice(segments, None))
    if noise:
        data = pc.trajectories(x + noise * rng.standard_normal(x.shape), clock[:25])
        history = truth[["position"]].isel(frame=slice(25))
        history = history + noise * rng.standard_normal(history.position.shape)
    else:
        data, history = pc.trajectories(x, clock[:25], v), truth.isel(frame=[0])
    posterior, row = fitted(pc.CHNN(chain.mechanism), data, guide, seed)
    horizon = np.concatenate([clock[1:101], clock[105:334:5]])
    forecast = posterior.forecast(history, horizon, num_samples=draws, seed=seed)
    row["GM"] = float(geometric_mean_error(forecast, truth).mean())
    row |= by_band(forecast, truth, [0, 1, 3, 10])
    if noise:
        end = truth.isel(frame=24)
        best = true_equations.forecast(
            chain, LENGTHS, MASSES, history, end, noise, horizon, draws, rng
        ).assign_coords(time=forecast.time)
        scores = by_band(best, truth, [0, 1, 3, 10])
        row |= {f"true equations' {name}": value for name, value in scores.items()}
    return row


def film(seed, draws, *, guide="default", priors=None):
    """Fit runs 2 to 7. In runs 8 to 11, forecast 3 s from the 100 frames before every 1,000th."""
    model = pc.CHNN(pc.Mechanism.chain([0.091, 0.070]), friction=True, priors=priors)
    posterior, row = fitted(model, pc.datasets.filmed_double_pendulum(range(2, 8)), guide, seed)
    runs = pc.datasets.filmed_double_pendulum(range(8, 12)).position.values
    starts = [(run, frame) for run in runs for frame in range(1000, 14001, 1000)]
    past = np.stack([run[frame - 100 : frame] for run, frame in starts])
    ahead = np.arange(5, 1501, 5)
    truth = np.stack([run[frame - 1 + ahead] for run, frame in starts])
    history = pc.trajectories(past, np.arange(100) / 500)
    options = {"num_samples": draws, "observation_noise": True, "seed": seed}
    forecast = posterior.forecast(history, ahead / 500, **options)
    row["valid time s"] = float(pc.valid_time(forecast, truth, tolerance=0.0161).median())
    return row | by_band(forecast.isel(body=[1]), truth[:, :, 1:], [0, 0.25, 1, 3])


def encoder(seed, draws, *, pieces_fitted=None, following=False):
    """Fit the pieces marked ``id``, and run each marked ``val`` from its first sample.

    Coverage is of forecasts from 0.5 s of positions, at 11 places in each piece.

    :param pieces_fitted: Fit only so many in a row, which begin at a place that the seed picks.
    :param following: Test on the four pieces after those, and not on the far slower ``val``.
    """
    (file,) = (Path(os.environ["PYRO_CHAOS_DATA"]) / "encoder_double_pendulum").glob("*.csv")
    table, lengths = pd.read_csv(file), np.array([0.1727, 0.2])
    pieces = {"id": [], "val": []}
    for _, piece in table.groupby("segment"):
        state = piece.iloc[:, 1:5].to_numpy() - [np.pi, np.pi, 0, 0]
        pieces[piece["split"].iloc[0]].append((piece.iloc[:, 0].to_numpy(), state))

    def motion(parts):
        x, v = zip(*(true_equations.cartesian(state, lengths) for _, state in parts), strict=True)
        return pc.trajectories(list(x), [clock for clock, _ in parts], list(v))

    model = pc.CHNN(pc.Mechanism.chain(lengths), friction=True)
    chosen = pieces["id"][5 * seed :][:pieces_fitted] if pieces_fitted else pieces["id"]
    if following:
        pieces["val"] = pieces["id"][5 * seed + pieces_fitted :][:4]
    posterior, row = fitted(model, motion(chosen), "default", seed)
    frames = min(len(clock) for clock, _ in pieces["val"])
    truth = motion(pieces["val"]).isel(frame=slice(frames))
    horizon = (truth.time - truth.time[:, 0]).values[0]
    forecast = posterior.forecast(truth.isel(frame=[0]), horizon, num_samples=draws, seed=seed)
    found, true = (
        true_equations.angles(part.position.values, part.velocity.values, lengths)[..., :2]
        for part in (forecast.mean("draw"), truth)
    )
    row["angle RMSE"] = np.sqrt(np.mean(np.angle(np.exp(1j * (found - true))) ** 2))
    cases = np.concatenate([truth.position.values[:, k : k + 430] for k in range(0, 101, 10)])
    return row | from_history(posterior, cases, 1 / 200, 100, [0, 0.25, 0.75, 1.65], draws, seed)


def classroom(seed, draws, *, name, skip):
    """Fit two thirds of a student's swing. In the other, forecast 2 s from each second."""
    file = Path(os.environ["PYRO_CHAOS_DATA"]) / "classroom" / name
    clock, angle = np.loadtxt(file, skiprows=skip, usecols=(0, 1)).T
    interval = np.ptp(clock) / (len(clock) - 1)
    thirds = np.array_split(np.stack([np.sin(angle), -np.cos(angle)], -1)[:, None], 3)
    test, second = thirds.pop(seed % 3), round(1 / interval)
    data = pc.trajectories(thirds, [interval * np.arange(len(x)) for x in thirds])
    model = pc.CHNN(pc.Mechanism.chain([1.0]), friction=True)
    posterior, row = fitted(model, data, "default", seed)
    cases = np.stack([test[k : k + 3 * second] for k in range(len(test) - 3 * second)])
    return row | from_history(posterior, cases, interval, second, [0, 0.5, 1, 2], draws, seed)


def from_history(posterior, cases, interval, frames, edges, draws, seed):
    history = pc.trajectories(cases[:, :frames], interval * np.arange(frames))
    horizon = interval * np.arange(1, cases.shape[1] - frames + 1)
    options = {"num_samples": draws, "observation_noise": True, "seed": seed}
    return by_band(posterior.forecast(history, horizon, **options), cases[:, frames:], edges)


POOLED = {
    "exact": simulated,
    "spring": partial(simulated, spring=True),
    "few": partial(simulated, segments=20),
    "noisy": partial(simulated, noise=0.01),
    "film": film,
    "film-markers": partial(film, priors={"marker.offset": dist.Normal(0.0, 0.002)}),
    "encoder": encoder,
    "encoder-20s": partial(encoder, pieces_fitted=7, following=True),
    "encoder-20s-slow": partial(encoder, pieces_fitted=7),
    "lefebvre": partial(classroom, name="lefebvre_q4b_data1.txt", skip=1),
    "tian": partial(classroom, name="tian_trial1_rawdata.txt", skip=0),
}
ROWS = POOLED | {
    "exact-ensemble": partial(simulated, guide="ensemble"),
    "film-ensemble": partial(film, guide="ensemble"),
    "film-swag": partial(film, guide="swag"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=", ".join(ROWS))
    parser.add_argument("--data-sets", type=int, default=3)
    parser.add_argument("--draws", type=int, default=100)
    options = parser.parse_args()
    print(f"torch threads: {torch.get_num_threads()}")
    for name in options.rows:
        rows = []
        for seed in range(options.data_sets if name in POOLED else 1):
            rows.append(ROWS[name](seed, options.draws))
            print(" ", name, {key: float(f"{x:.3g}") for key, x in rows[-1].items()}, flush=True)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(f"{name}, mean of {len(rows)}; peak memory so far {peak:.1f} GB")
        print(pd.DataFrame(rows).mean().to_string(float_format="{:.3g}".format), flush=True)


if __name__ == "__main__":
    main()
