"""What defines a posterior, as plain values and arrays. ``docs/saving.md`` has the format."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from pyro.distributions import MultivariateNormal
from torch import Tensor

from ...guides.mixture import Mixture
from ...mechanics.actuators import KINDS
from ...mechanics.mechanism import Mechanism
from ...models.baselines.chnn_ou.model import CHNNOU
from ...models.baselines.hnn import HNN
from ...models.baselines.neural_ode import NeuralODE
from ...models.chnn.model import CHNN
from ...models.learned.model import LearnedModel
from ...models.learned.parameterisation import Parameterisation
from ...models.learned.priors import from_plain, to_plain
from ...models.scales import Scales
from ...models.windows import Windows
from ..chains import Chains
from ..recalibration import Recalibration
from . import file as saved_file
from .functions import Function, check_function, fingerprint, name_of, probes
from .guide import SavedGuide
from .records import put_together, take_apart

_MODELS: dict[str, type[LearnedModel]] = {
    "CHNN": CHNN,
    "CHNNOU": CHNNOU,
    "HNN": HNN,
    "NeuralODE": NeuralODE,
}
# Left out of the header of a model that has none.
_IF_ANY = (
    ("mechanism", "sliders"),
    ("scales", "input_names"),
    ("windows", "input"),
    ("windows", "branches"),
)
_FRAMES = ("window", "frame", "kind", "body", "axis")
_DIMS = {
    "loc": ("member", "unknown"),
    "scale_tril": ("member", "unknown", "other_unknown"),
    "draws": ("chain", "draw", "unknown"),
    "scales_centre": ("body", "axis"),
    "scales_mean_force": ("body", "axis"),
    "windows_trajectory": ("window",),
    "windows_time": ("window", "frame"),
    "windows_recorded": _FRAMES,
    "windows_seen": _FRAMES,
    "windows_target": _FRAMES,
    "windows_guess": ("window", "state", "body", "axis"),
    "windows_branches": ("window", "branch", "state", "body", "axis"),
    "windows_input_time": ("window", "knot"),
    "windows_input_value": ("window", "knot", "actuator"),
    "probe_position": ("probe", "body", "axis"),
    "probe_potential": ("probe", "coordinate"),
    "probe_constraint": ("probe", "equation"),
}


class Contents(NamedTuple):
    """The arguments of `Posterior`, in order."""

    model: LearnedModel
    guide: Any
    mixture: Mixture
    chains: Chains | None
    windows: Windows
    recalibration: Recalibration
    info: dict[str, Any]
    reading: dict[str, Any]
    params: Parameterisation


def plain_mixture(loc: Tensor, scale_tril: Tensor | None) -> Mixture:
    """Rounding depends on the order in memory, and chaos would show it, so there is only one."""
    loc = loc.contiguous()
    if scale_tril is None:
        return Mixture(loc, None)
    root = scale_tril.contiguous()
    return Mixture(loc, MultivariateNormal(loc, scale_tril=root, validate_args=False))


def _as_path(path: str | os.PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is {path!r}; it must be the path of a file, such as 'pendulum.nc'.")
    return Path(path).expanduser()


def _sites_of(params: Parameterisation) -> list[list]:
    """Each site's name and unconstrained shape, in the order of the flat vector."""
    return [[name, list(prior.loc.shape)] for name, prior in params.priors.items()]


def _dims(name: str, x: Tensor) -> tuple[str, ...]:
    return _DIMS.get(name) or tuple(f"{name}_{axis}" for axis in range(x.dim()))


def write(path: str | os.PathLike, contents: Contents) -> None:
    model, guide, mixture, chains, windows, recalibration, info, reading, params = contents
    _check_kinds(model, mixture)
    mechanism, settings = model.mechanism, dict(model._settings)
    if "priors" in settings:
        settings["priors"] = to_plain(settings["priors"])
    if "actuators" in settings:
        settings["actuators"] = [[type(x).__name__, asdict(x)] for x in settings["actuators"]]
    parts = "num_bodies", "dim", "rods", "pivots", "sliders"
    own = {"potential": settings.pop("potential", None), "constraint": mechanism.constraint}
    own = {kind: function for kind, function in own.items() if function is not None}
    header: dict[str, Any] = {
        "model": type(model).__name__,
        "settings": settings,
        "mechanism": {k: getattr(mechanism, k) for k in parts},
        "functions": {kind: name_of(function) for kind, function in own.items()},
        "sites": _sites_of(params),
        "guide": guide is not None,
        "verdict": None if chains is None else chains.verdict,
        "info": info,
        "reading": reading,
    }
    tensors = {"loc": mixture.loc}
    if isinstance(mixture.gaussians, MultivariateNormal):
        tensors["scale_tril"] = mixture.gaussians.scale_tril
    if chains is not None:
        tensors["draws"] = chains.draws
    if own:
        tensors["probe_position"] = points = probes(params, windows)
        tensors |= {f"probe_{kind}": fingerprint(kind, f, points) for kind, f in own.items()}
    tensors |= {f"fixed_{name}": value for name, value in params.fixed.items()}
    records = {"scales": params.scales, "recalibration": recalibration, "windows": windows}
    for part, record in records.items():
        header[part], arrays = take_apart(record, part)
        tensors |= arrays
    for part, name in _IF_ANY:
        if header[part].get(name, True) in (None, ()):
            del header[part][name]
    variables = {name: (_dims(name, x), x.numpy(force=True)) for name, x in tensors.items()}
    for name, values in chains.stats.items() if chains else ():
        variables[f"stats_{name}"] = ("chain", "draw"), np.asarray(values)
    saved_file.write(_as_path(path), header, variables)


def read(
    path: str | os.PathLike, potential: Function | None, constraint: Function | None
) -> Contents:
    file = _as_path(path)
    header, arrays = saved_file.read(file)
    tensors = {name: torch.tensor(array) for name, array in arrays.items()}
    for kind, given in {"potential": potential, "constraint": constraint}.items():
        check_function(file, kind, given, header["functions"].get(kind), tensors)
    try:
        return _assemble(header, tensors, potential, constraint)
    except (KeyError, TypeError) as error:
        raise ValueError(
            f"{file} holds a model or a setting that this pyro_chaos does not know ({error}). "
            "Upgrade it."
        ) from error


def _assemble(
    header: dict[str, Any],
    tensors: dict[str, Tensor],
    potential: Function | None,
    constraint: Function | None,
) -> Contents:
    def part(name: str) -> dict[str, Tensor]:
        return {k.removeprefix(name): x for k, x in tensors.items() if k.startswith(name)}

    mechanism = Mechanism(**header["mechanism"], constraint=constraint)
    known: dict[str, Any] = {} if potential is None else {"potential": potential}
    known["priors"] = from_plain(header["settings"].get("priors", {}))
    if actuators := header["settings"].get("actuators"):
        known["actuators"] = [KINDS[kind](**fields) for kind, fields in actuators]
    model = _MODELS[header["model"]](mechanism, **header["settings"] | known)
    model._fix(put_together(Scales, "scales", header["scales"], tensors))
    params, fixed = model._parameterisation, part("fixed_")
    params = params.replaced({k: p for k, p in params.priors.items() if k not in fixed}, fixed)
    if header["sites"] != _sites_of(params):
        raise TypeError(f"the sites {header['sites']}")
    chains = None
    if "draws" in tensors:
        stats = {name: values.numpy() for name, values in part("stats_").items()}
        chains = Chains(tensors["draws"], stats, header["verdict"])
    mixture = plain_mixture(tensors["loc"], tensors.get("scale_tril"))
    guide = SavedGuide(model, params, mixture) if header["guide"] else None
    # Format 1 also says how its windows were integrated.
    plain = {k: x for k, x in header["windows"].items() if k not in ("stepper", "settled")}
    windows = put_together(Windows, "windows", plain, tensors)
    recalibration = put_together(Recalibration, "recalibration", header["recalibration"], tensors)
    info, reading = header["info"], header["reading"]
    return Contents(model, guide, mixture, chains, windows, recalibration, info, reading, params)


def _check_kinds(model: LearnedModel, mixture: Mixture) -> None:
    """A subclass would come back as its parent, and move otherwise."""
    for part, known in (
        (model, _MODELS.values()),
        (model.mechanism, [Mechanism]),
        (mixture.gaussians, [type(None), MultivariateNormal]),
    ):
        if type(part) not in known:
            raise TypeError(
                f"A posterior with a {type(part).__name__} cannot be saved, since a file holds no "
                "code. Keep its draws and forecasts with to_arviz()."
            )
