"""The inputs that act during the forecasts of ``pyro-chaos forecast``."""

from argparse import Namespace
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from ..data.schedule import Schedule, read_schedule
from .console import Console, counted


def check_flags(actuators: int, options: Namespace, reading: Mapping[str, Any]) -> None:
    """:param actuators: How many the saved model has."""
    columns = len(reading.get("input", ()))
    if not actuators and (columns or options.future_input):
        flag = "--input" if columns else "--future-input"
        raise ValueError(
            f"{options.saved} has no actuator for {flag} to act through. Leave {flag} out, or fit "
            "again with --input and --actuators."
        )
    if columns != actuators:
        raise ValueError(
            f"{options.saved} has {counted(actuators, 'actuator')}, but --input names "
            f"{counted(columns, 'column')}. Give the recordings' column for each, in their order."
        )


def future_inputs(
    data: xr.Dataset,
    history: xr.Dataset,
    options: Namespace,
    reading: Mapping[str, Any],
    console: Console,
) -> list[Schedule]:
    """For each file, those of ``--future-input``, or else its own after the start."""
    if "input" not in data:
        return []
    if options.future_input:
        names = data["actuator"].values.tolist() if "actuator" in data.coords else None
        text = {name: reading[name] for name in ("decimal", "encoding") if name in reading}
        schedule, account = read_schedule(
            options.future_input, data.sizes["actuator"], names, **text
        )
        console.say(account)
        found = [(options.future_input, schedule)] * len(options.files)
    else:
        past = np.isfinite(history["time"].values).sum(axis=1)
        found = [
            (file, Schedule.recorded(data, run, slice(past[run] - 1, None)))
            for run, file in enumerate(options.files)
        ]
    file, reach = min(((file, each.end) for file, each in found), key=lambda pair: pair[1])
    if not reach:
        raise ValueError(
            f"The model is driven, and {file} has no inputs after the forecast's start. Give them "
            "in a file with --future-input, or use the recorded ones from an earlier --start."
        )
    if options.horizon and options.horizon > reach * (1 + 1e-6):
        raise ValueError(
            f"The inputs in {file} end {reach:.6g} s after the start, before --horizon "
            f"{options.horizon:g}. Shorten that, or give a --future-input with a row at that time."
        )
    if not options.future_input:
        console.say("The inputs are those that were recorded after the start.")
    return [schedule for _, schedule in found]
