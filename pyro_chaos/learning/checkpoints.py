"""Which checkpoint is a fit's own, and what a fit takes from one of format 1."""

import math
import shutil
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..models.learned.model import LearnedModel
from ..models.learned.parameterisation import Parameterisation
from ..models.learned.program import Program
from ..models.learned.remainder import Remainder
from ..models.motion import Motion, evenly
from ..models.scales import Scales
from ..models.windows import usable
from ..runtime.caller import warn_user
from ..runtime.files import atomic
from ..runtime.identity import Roughly
from ..runtime.long_run import LongRun
from .split import Split


def resume(
    run: LongRun,
    model: LearnedModel,
    recordings: Split,
    settings: dict[str, Any],
    program: Program | None = None,
) -> dict[str, Any]:
    """The state in the run's checkpoint, if there is one. That of another fit is refused.

    In format 1 the model had no process noise, and another trainer. Its members become the state's
    ``starts``, unconstrained by site, the best first. The paper's preset has not changed.
    """
    if not run.resumable:
        return {}
    params = program.params if program else model._parameterisation
    motion = recordings.motion
    data = {name: x for name, x in vars(motion).items() if x is not None}
    identity = settings | {"data": data, "held_back": bool(recordings.stretches)}
    identity |= _signature(params, program.remainder if program else None, motion)
    if params.actuators:
        identity["actuators"] = repr(params.actuators.each)
    found = run.checkpoint.found
    if found is None or found["format"] > 1:
        return run.resume(lambda: identity)
    old, recorded = _old_parameterisation(model), found["identity"]
    plain = not (params.fixed or "priors" in model._settings)
    if plain and _is_old_model(old, recordings, recorded["model"]["roughly"]):
        del recorded["model"]
    if "group_size" not in settings:
        del recorded["group_size"]
    saved = run.resume(lambda: identity)
    if training := saved.pop("training", None):
        flat, loss = training["members"]["flat"], training["members"]["loss"]
        saved["starts"] = old.split(flat[loss.argsort(stable=True)])
    if saved.pop("chains", None):
        _set_aside(run)
    return saved


def _signature(
    params: Parameterisation, remainder: Remainder | None, motion: Motion
) -> dict[str, Roughly]:
    """Numbers in which the mechanism, the priors and any code of the user's show."""
    frames, flat, scales = motion.position[motion.seen], _off_centre(params), params.scales
    position = frames[evenly(len(frames), 8)]
    position = position.where(position.isfinite(), scales.centre)
    states = torch.stack([position, (position.roll(1, 0) - scales.centre) / scales.time], 1)
    sums = [x.abs().sum() for x in params.constrain(flat).values()]
    rest = remainder.value(flat) if remainder else flat.new_zeros(1)
    numbers = torch.cat([torch.stack(sums), rest])[:, None].numpy()
    return {"model": Roughly(_accelerations(params, states)), "priors": Roughly(numbers)}


def _off_centre(params: Parameterisation) -> Tensor:
    return torch.cat([(p.loc + 0.1 * p.scale).flatten() for p in params.priors.values()])[None]


def _accelerations(params: Parameterisation, states: Tensor) -> np.ndarray:
    rates = params.dynamics_at(_off_centre(params)).vector_field(states[None].movedim(1, -1))
    return rates[0, 1].flatten(0, 1).T.numpy(force=True)


def _old_parameterisation(model: LearnedModel) -> Parameterisation:
    """With only those scales that format 1 had, and so only its sites."""
    now = model._parameterisation.scales
    sizes = now.centre, now.length, now.time, now.noise, now.velocity_ratio
    return model._build(Scales(*sizes, now.on_constraints, now.unit_mass, now.mean_force))


def _is_old_model(old: Parameterisation, recordings: Split, signature: list[list[float]]) -> bool:
    """Format 1 knows a model by its accelerations at the first states of a few of its windows. The
    constants are those with which it cut them, and are not to be tuned."""
    state, scales = recordings.motion.state.clone(), old.scales
    for row, frames in recordings.stretches:
        state[row, frames] = math.nan
    motion = replace(recordings.motion, state=state)
    span = scales.time * min(2.5, 14 * (scales.noise / scales.length) ** 0.25)
    least, interval = motion.fewest_frames, motion.interval
    size = max(round(span / interval) + 1, 2 * least) if interval > 0 else least
    runs = motion.runs(motion.time.isfinite(), longest_gap=max(4.5 * interval, span / 8))
    lengths = np.array([len(frames) for _, frames in runs])
    usual = int(np.median(lengths[lengths >= np.median(np.repeat(lengths, lengths)) / 4]))
    size = max(math.ceil(usual / max(round(usual / size), 1)), min(size, 2 * least))
    stride = math.ceil(size / 26)
    cuts = motion.cut(runs, lambda time: range(size, len(time), size), least=least, stride=stride)
    rows = _accelerations(old, usable(motion, cuts, old.mechanism, scales, "in a row.").guess)
    if rows.shape[1] != len(signature[0]):
        return False
    nearest = [rows[np.nan_to_num(abs(rows - row)).sum(1).argmin()] for row in signature]
    return Roughly(signature).matches(nearest)


def _set_aside(run: LongRun) -> None:
    """Draws of two models must not be mixed, and hours of them must not be overwritten."""
    path = run.checkpoint.path
    assert path is not None
    copy = path.with_name(path.name + ".format1")
    with atomic(copy) as draft:
        shutil.copyfile(path, draft)
    warn_user(
        f"The chains in {path} are from an earlier pyro_chaos, whose model had no process noise. "
        f"They start again from that file's fit. The file is kept as {copy}, from which the "
        "earlier version can still finish them.",
        UserWarning,
    )
