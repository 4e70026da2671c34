"""Between a CHNN's own unknowns and the paper's raw weights, which give the same motion."""

from typing import Any

import torch
from torch import Tensor

from ....mechanics.mechanism import Mechanism
from ...chnn.hamiltonian import WEIGHTS
from ...chnn.model import CHNN
from ...scales import NOISE_FLOOR
from .head import Head, rescaled
from .model import PaperCHNN


def check_model(model: Any) -> None:
    if not isinstance(model, CHNN):
        raise TypeError(
            f"The paper's preset trains a CHNN or a CHNNOU, not a {type(model).__name__}. Leave "
            "out preset= for the default fit."
        )
    settings = model._settings
    if settings["friction"] or settings["potential"] is not None or not settings["hidden"]:
        raise ValueError(
            "The paper's preset trains a network with no friction and no known potential. Make "
            "the model with hidden=(256, 256, 256) and no other option, or leave out preset=."
        )


def paper_form(model: CHNN, position: Tensor, full_mass: bool) -> PaperCHNN:
    """The model in raw units. The other arguments are those of :class:`PaperCHNN`."""
    params, full_mass = model._parameterisation, full_mass or has_rigid_body(model.mechanism)
    head = Head(params) if params.outputs_variance else None
    return PaperCHNN(model.mechanism, position, model._hidden or (), full_mass=full_mass, head=head)


def has_rigid_body(mechanism: Mechanism) -> bool:
    """Whether three of its rods make a triangle."""
    joined = {frozenset(ends) for *ends, _ in mechanism.rods}
    return any(a != b and a ^ b in joined for a in joined for b in joined)


def in_model_units(raw: PaperCHNN, flat: Tensor, misfit: Tensor, params: Any) -> Tensor:
    """The flat vectors of a CHNN's `Parameterisation`.

    :param misfit: Each member's rms error in metres, which stands for the noise.
    """
    parts, scales, priors = (raw.split(flat.detach().double()), params.scales, params.priors)
    mass = raw.mass(parts["mass"])
    # The model's unit of mass is the first body's, and its inputs are centred and scaled.
    unit = mass[:, :1, 0]
    layer = rescaled(parts["layer0"], scales.centre.flatten(), scales.length)
    # The paper's network sees none of the distances that the model's does.
    unused = layer.new_zeros(*layer.shape[:2], params.features.distances)
    values = {WEIGHTS + name: part for name, part in parts.items()} | {
        "mass": mass / unit[..., None],
        "noise": misfit.double().clamp(min=NOISE_FLOOR * scales.length),
        WEIGHTS + "field": priors[WEIGHTS + "field"].loc.expand(len(flat), -1),
        WEIGHTS + "layer0": torch.cat([layer[..., :-1], unused, layer[..., -1:]], -1),
        params.out: parts["out"] / (unit * params._force * scales.length),
    }
    if raw.head is not None:
        values |= raw.head.values(parts)
    out = values[params.out] / priors[params.out].scale
    values[params.amplitude] = out.square().mean(-1).sqrt()
    # Sites that the paper lacks stay at their priors' centres, where point sources have no weight.
    own = [
        p.transform.inv(values[name]) if name in values else p.loc.expand(len(flat), *p.loc.shape)
        for name, p in priors.items()
    ]
    return torch.cat([part.reshape(len(flat), -1) for part in own], 1)
