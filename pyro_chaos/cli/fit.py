"""``pyro-chaos fit``."""

import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
import pyro.distributions as dist
import xarray as xr

from ..experiments.gravity import check_gravity
from ..experiments.holdout import hold_out
from ..experiments.scores import default_tolerance
from ..guides.ensemble import AutoEnsemble
from ..guides.laplace import AutoLaplace
from ..guides.members import MemberGuide
from ..guides.swag import AutoSWAG
from ..learning.fit import fit
from ..models.chnn.model import CHNN
from ..models.motion import Motion
from ..models.scales import Scales
from ..runtime.checkpoint import Checkpoint
from ..runtime.devices import checked_device
from .console import Console
from .figures import draw_recordings
from .mechanism import actuators_of, check_flags, mechanism_of
from .output import Output
from .recordings import read_recordings, reading_flags
from .report import report

_GUIDES = {"laplace": AutoLaplace, "ensemble": AutoEnsemble, "swag": AutoSWAG}
# The prior sd of a delay, in time scales of the motion. With much less a real lag is shrunk, and
# with much more the draws pass the longest delay that a model can have.
_DELAY = 0.3


def run(options: Namespace, console: Console, output: Output) -> None:
    checked_device(options.device)
    _check_checkpoint(options.checkpoint, output)
    check_flags(options)
    reading = reading_flags(options)
    data = read_recordings(options.files, reading)
    console.say(data.attrs["reading"])
    mechanism, lengths = mechanism_of(data, options)
    actuators = actuators_of(options.actuators, mechanism)
    console.say(_in_words(data, lengths, options))
    motion = Motion.read(data, mechanism, "the recordings", len(actuators))
    scales = Scales.measure(motion, mechanism)
    holdout = hold_out(data, scales.time, options.horizon)
    priors = (
        {"actuator.delay": dist.Normal(0.0, _DELAY * scales.time)} if options.learn_delay else None
    )
    model = CHNN(mechanism, friction=not options.no_friction, actuators=actuators, priors=priors)
    # This finds what is still wrong with the data before anything is written.
    model.prepare(holdout.training)
    # Only a rod that swings freely shows gravity by itself.
    if lengths and not actuators:
        check_gravity(data, scales.time)
    if output.resuming:
        console.say(f"\nGoing on from {options.checkpoint}.")
    else:
        draw_recordings(data, output)
        picture = output.folder / "recordings.png"
        console.say(f"\nFitting. Check in {picture} that it hangs as it should.")
    if options.time_budget:
        console.say(f"The fit has about {options.time_budget:g} s. Scoring it comes on top.")
    posterior = fit(
        model,
        holdout.training,
        guide=_guide(model, options),
        time_budget=options.time_budget,
        seed=options.seed,
        checkpoint=options.checkpoint,
        device=options.device,
        progress=sys.stderr.isatty(),
    )
    if output.resuming:
        # Only now is the checkpoint known to be that of these recordings.
        draw_recordings(data, output)
    posterior._reading = reading
    ends = holdout.history["time"].max("frame").values
    sources = data["source"].values[holdout.runs]
    report(
        posterior,
        holdout,
        console,
        output,
        names=[f"{source} at {end:.4g} s" for source, end in zip(sources, ends, strict=True)],
        tolerance=options.tolerance
        or default_tolerance(sum(lengths) or scales.length, scales.length),
        seed=options.seed,
    )


def _check_checkpoint(path: Path | None, output: Output) -> None:
    Checkpoint(path, "fit")
    if path and not path.parent.is_dir() and path.parent.resolve() != output.folder.resolve():
        raise ValueError(f"Cannot write {path}: there is no folder {path.parent}.")


def _guide(model: CHNN, options: Namespace) -> MemberGuide | None:
    if options.guide is None and options.members is None:
        return None
    members = {} if options.members is None else {"num_members": options.members}
    return _GUIDES[options.guide or "laplace"](model, **members)


def _in_words(data: xr.Dataset, lengths: list[float], options: Namespace) -> str:
    time = data["time"]
    seconds = float((time.max("frame") - time.min("frame")).sum())
    rods = ", ".join(f"{length:.4g}" for length in lengths)
    frames = np.isfinite(data["position"].values).any(axis=(2, 3)).sum()
    words = [f"{frames} frames over {seconds:.4g} s."]
    if lengths:
        words.append(f"Rods from the {'slider' if options.slider else 'pivot'} out: {rods} m.")
    for column, actuator in zip(options.input or (), options.actuators, strict=True):
        words.append(f"Column {column!r} drives {actuator.text}.")
    return " ".join(words)
