"""Faults of a model that a sampler passes over without a sign, found from its draws.

Machine code can raise no exception. It rejects a point at which an index is out of range, and it
steps without those parts of a gradient that are not finite. On any route, distributions do not
check their arguments, so a model that would catch their ``ValueError`` never does.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyro
import torch
from torch import Tensor

from ..native.gradient import gradient_of
from ..native.leaves import nodes_behind
from ..native.unsupported import where_raised
from ..runtime.caller import warn_user
from .compiled import Potential
from .flat import Density, is_numerical

_DRAWS, _IN_TORCH = 200, 3
_LIBRARIES = [Path(torch.__file__).parent, Path(pyro.__file__).parent, Path(__file__).parents[1]]


def warn_of_faults(density: Density, potential: Potential, xs: np.ndarray) -> None:
    """``xs`` are the draws, ``(..., size)``."""
    for message in _faults(density, potential, xs):
        warn_user(message, UserWarning)


def _faults(density: Density, potential: Potential, xs: np.ndarray) -> Iterator[str]:
    rng, xs = np.random.default_rng(0), xs.reshape(-1, density.size)
    count = min(len(xs), _DRAWS if potential.route == "compiled" else _DRAWS // 10)
    some = xs[rng.choice(len(xs), count, replace=False)]
    zeros = np.array([(potential(x)[1] == 0).sum() for x in some if potential.may_lack_gradient])
    for i in np.argsort(-zeros)[: min(_IN_TORCH, np.count_nonzero(zeros))]:
        if cause := gradient_fault(density, some[i]):
            yield (
                f"At some draws {cause} The chains moved without it there, which is still exact "
                "but mixes slowly."
            )
            break
    # The draws end where an index does, so points a little beyond them show it.
    beyond = np.vstack([xs[np.r_[xs.argmin(0)[:count], xs.argmax(0)[:count]]], some])
    beyond += 0.5 * (beyond - xs[rng.choice(len(xs), len(beyond))])
    rejected = [x for x in beyond if _is_rejected(potential, x)]
    for x in rejected[:: max(1, len(rejected) // (2 * _IN_TORCH))]:
        if message := _wrongly_rejected(density, torch.tensor(x, requires_grad=True)):
            yield message
            break


def gradient_fault(density: Density, x: np.ndarray) -> str | None:
    """If the gradient at ``x`` is not finite, a clause that says for what and from which line."""
    places: list[str] = []

    def watch(node: Any) -> None:
        def hook(made: tuple, given: tuple) -> None:
            if _is_finite(given) and not _is_finite(made):
                places.append(f"{node.name()}{_users_line(node.metadata.get('traceback_', []))}")

        node.register_hook(hook)

    with torch.enable_grad(), torch.autograd.set_detect_anomaly(True, check_nan=False):
        point = torch.tensor(x, requires_grad=True)
        value = density.potential(point)
    for node in nodes_behind(value):
        watch(node)
    (found,) = gradient_of(value, [point])
    if found is None or found.isfinite().all():
        return None
    names = [name for name, part in density.unflatten(found).items() if not part.isfinite().all()]
    source = f" It comes from {places[-1]}." if places else ""
    return f"the density is finite, but its gradient for {names} is NaN or infinite.{source}"


def _is_rejected(potential: Potential, x: np.ndarray) -> bool:
    try:
        return not np.isfinite(potential(x)[0])
    except Exception:  # In torch this would have ended the run, so no chain came here.
        return False


@torch.enable_grad()  # As for a sampler's own steps, whose solves are not judged.
def _wrongly_rejected(density: Density, x: Tensor) -> str | None:
    try:
        if density.potential(x).isfinite():  # An erratic solve may fail in machine code alone.
            return None
    except Exception as error:
        if is_numerical(error):
            return None
        return (
            f"Next to the draws the model raises {type(error).__name__} ({error}), at "
            f"{where_raised(error)}. Such points were rejected, which cuts the posterior there. "
            "Clamp the index, or keep the latent in range by its prior."
        )
    if density.is_finite_if_validated(x):
        return (
            "Next to the draws the model relies on catching a distribution's ValueError, but "
            "distributions do not check their arguments during sampling. Such points were "
            "rejected, which cuts the posterior there. Test the argument with if or torch.where."
        )
    return None


def _is_finite(parts: tuple[Tensor | None, ...]) -> bool:
    return all(part is None or part.isfinite().all() for part in parts)


def _users_line(stack: list[str]) -> str:
    for entry in reversed(stack):
        found = re.match(r'\s*File "(.*)", line (\d+), in .*\n\s*(.*)', entry)
        if found and not any(map(Path(found[1]).is_relative_to, _LIBRARIES)):
            return f", at {found[1]}:{found[2]}: `{found[3]}`"
    return ""
