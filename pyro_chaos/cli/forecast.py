"""``pyro-chaos forecast``."""

import math
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ..experiments.replay import forecast_under
from ..experiments.scores import LEVEL, default_tolerance
from ..learning.posterior import Posterior, load
from ..models.learned.history import last_frames
from ..models.motion import Motion
from ..results.draws import ordered, quantiles
from ..results.probabilities import trust_time
from .console import Console, counted, encodable, mm
from .figures import draw_forecast, draw_recordings
from .future import check_flags, future_inputs
from .options import as_flag
from .output import Output
from .recordings import inherited, read_recordings, reading_flags

# In time scales of the motion, each about a radian of swing.
_HORIZON, _LONGEST_STEP = 20.0, 0.25
_FEWEST_STEPS, _MOST_STEPS = 200, 5000
_POINTS = {"": 0.5, "_low": (1 - LEVEL) / 2, "_high": (1 + LEVEL) / 2}
# The printed horizons, as shares of the longest.
_PRINTED = np.array([0, 0.1, 0.3, 0.6, 1])


def run(options: Namespace, console: Console, output: Output) -> None:
    posterior = _load(options.saved, console)
    reading = _reading(posterior, options, console)
    check_flags(posterior._params.num_inputs, options, reading)
    data = read_recordings(options.files, reading)
    console.say(data.attrs["reading"])
    history = _until(data, options.start)
    for run, file in enumerate(options.files):
        _check(posterior, history.isel(trajectory=[run]), str(file))
    mechanism, scales = posterior.model.mechanism, posterior.model._parameterisation.scales
    inputs = future_inputs(data, history, options, reading, console)
    usual = float(f"{_HORIZON * scales.time:.2g}")
    reach = options.horizon or min([usual, *(schedule.end for schedule in inputs)])
    forecast = forecast_under(
        posterior,
        history,
        _horizons(reach, scales.time),
        inputs,
        num_samples=options.draws,
        observation_noise=options.observation_noise,
        seed=options.seed,
        device=options.device,
    )
    forecast = forecast.assign_coords(source=("trajectory", list(map(_name, options.files))))
    forecast.attrs |= {"reading": encodable(data.attrs["reading"]), "seed": options.seed}
    # A point estimate's draws agree however wrong they are.
    if posterior.recalibration.weights:
        chain = float(mechanism._lengths.sum()) or scales.length
        tolerance = options.tolerance or default_tolerance(chain, scales.length)
        trusted = trust_time(forecast, tolerance=tolerance, level=LEVEL)
        forecast = forecast.assign(trust_time=trusted.assign_attrs(tolerance=tolerance, units="s"))
    else:
        console.warn("This is a point estimate: its intervals leave out the model's uncertainty.")
    tables = [_table(forecast.isel(trajectory=run)) for run in range(len(options.files))]
    for run, table in enumerate(tables):
        console.say(_in_words(forecast.isel(trajectory=run), table))
    draw_recordings(data, output)
    with output.reporting(console) as folder:
        forecast.to_netcdf(folder / "forecast.nc", engine="h5netcdf")
        pd.concat(tables).to_csv(folder / "forecast.csv", index=False)
        draw_forecast(forecast, data, folder / "forecast.png")


def _load(path: Path, console: Console) -> Posterior:
    if path.is_dir():
        raise ValueError(f"{path} is a folder. Name the file, as in {path / 'posterior.nc'}.")
    posterior = load(path)
    info, model = posterior.info, posterior.model
    console.say(
        f"{path}: a {type(model).__name__} of {counted(model.mechanism.num_bodies, 'point')}, "
        f"fitted by {info['method']}; stopped by {info['stopped_by']}."
    )
    if info.get("interrupted"):
        console.warn("That fit was interrupted, so its forecasts and error bars may be far off.")
    return posterior


def _reading(posterior: Posterior, options: Namespace, console: Console) -> dict[str, Any]:
    given = reading_flags(options)
    kept = {} if options.forget_flags else inherited(posterior._reading, given)
    if kept:
        flags = " ".join(as_flag(name, value) for name, value in kept.items())
        console.say(f"Reading with the fit's {flags}; --forget-flags leaves them out.")
    return kept | given


def _check(posterior: Posterior, history: xr.Dataset, name: str) -> None:
    """One file at a time: among many, a file of another pendulum would pass for glitches."""
    params = posterior.model._parameterisation
    motion = Motion.read(history, params.mechanism, name, params.num_inputs)
    motion.check_fit(params.mechanism, name, params.scales.noise)
    try:
        last_frames(motion, params)
    except ValueError as error:
        raise ValueError(
            f"{name} does not fix a state: the frames before the start must show every point at "
            "least twice, or once with velocities."
        ) from error


def _until(data: xr.Dataset, start: float | None) -> xr.Dataset:
    if start is None:
        return data
    time = data["time"]
    slack = 1e-6 * np.nan_to_num(float(time.diff("frame").median()))
    for name, first, last in zip(
        data["source"].values, time.min("frame").values, time.max("frame").values, strict=True
    ):
        if not first - slack <= start <= last + slack:
            raise ValueError(
                f"--start {start:g} is outside {name}, which runs from {first:g} to {last:g} s."
            )
    before = time <= start + slack
    return data.where(before).assign_coords(time=time.where(before))


def _horizons(reach: float, time_scale: float) -> np.ndarray:
    """From 0 to ``reach``, in round steps that resolve a swing."""
    longest = max(min(reach / _FEWEST_STEPS, _LONGEST_STEP * time_scale), reach / _MOST_STEPS)
    unit = 10.0 ** math.floor(math.log10(longest))
    step = unit * max(digit for digit in (1, 2, 5) if digit * unit <= longest * (1 + 1e-9))
    return np.append(step * np.arange(math.ceil(reach / step - 1e-6)), reach)


def _name(file: Path) -> str:
    """The same path, in a form that no spreadsheet takes for a formula."""
    text = encodable(str(file))
    return f"./{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _table(one: xr.Dataset) -> pd.DataFrame:
    """Each coordinate's median and interval, by horizon. Points count from 1, as in a header."""
    found = quantiles(*ordered(one["position"].values), list(_POINTS.values()))
    columns = {
        "file": one["source"].item(),
        "time_s": one["time"].values.round(9),
        "horizon_s": one["horizon"].values.round(9),
    }
    for body in range(one.sizes["body"]):
        for index, axis in enumerate(one["axis"].values):
            for point, values in zip(_POINTS, found, strict=True):
                columns[f"{axis}{body + 1}{point}_m"] = values[:, body, index]
    return pd.DataFrame(columns)


def _in_words(one: xr.Dataset, table: pd.DataFrame) -> str:
    horizon, axes, tip = one["horizon"].values, one["axis"].values, one.sizes["body"]
    lines = [
        f"\n{one['source'].item()}, from {table['time_s'][0]:g} s: the tip's median and "
        f"{LEVEL:.0%} interval over {counted(one.sizes['draw'], 'draw')}.",
        f"{'horizon (s)':<12}" + "".join(f"{f'{axis} (m)':>34}" for axis in axes),
    ]
    for row in np.abs(horizon - horizon[-1] * _PRINTED[:, None]).argmin(1):
        cells = (
            "{:.4f} ({:.4f} to {:.4f})".format(*(table[f"{axis}{tip}{p}_m"][row] for p in _POINTS))
            for axis in axes
        )
        lines.append(f"{horizon[row]:<12.4g}" + "".join(f"{cell:>34}" for cell in cells))
    if "trust_time" in one:
        seconds, tolerance = float(one["trust_time"]), one["trust_time"].attrs["tolerance"]
        lines.append(
            f"Trust time, while {LEVEL:.0%} of the draws stay within {mm(tolerance)} mm of the "
            f"median: {'at least ' * (seconds == horizon[-1].item())}{seconds:.3g} s."
        )
    return "\n".join(lines)
