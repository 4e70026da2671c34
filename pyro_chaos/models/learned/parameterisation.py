"""What is particular to a learned model: its priors and its dynamics."""

import uuid
from abc import ABC, abstractmethod
from copy import copy
from dataclasses import dataclass
from typing import Any, Self

import torch
from pyro.poutine.runtime import effectful
from torch import Tensor
from torch.distributions import Distribution
from torch.distributions.transforms import ExpTransform, Transform, identity_transform

from ...density.flat import split
from ...mechanics.actuators import Actuators
from ...mechanics.dynamics import Dynamics
from ...mechanics.mechanism import Mechanism
from ..scales import Scales
from .camera import Camera

Values = dict[str, Tensor]
#: Sites that exist only if they are given a prior. Otherwise each actuator has its own value.
GAIN, DELAY = "actuator.gain", "actuator.delay"


@dataclass(frozen=True)
class Prior:
    """A latent that is ``transform`` of independent Gaussians.

    :param given: The user's distribution, which the model then samples from.
    :param exact: False if the Gaussians only approximate that.
    """

    loc: Tensor
    scale: Tensor
    transform: Transform
    given: Distribution | None = None
    exact: bool = True


@effectful(type="recordings")
def wants_recordings(model: Any, values: Values, windows: Any) -> bool:
    """Asked by a model between its latents and its recordings.

    `fit` computes their likelihood itself, and answers no when it runs the rest of the program.

    :param windows: Those about to be observed, or None if they are subsampled or not observed.
    """
    return True


class Parameterisation(ABC):
    """A model's latents, once the data's scales are known.

    Values are dicts of tensors by site name, each with a leading dimension of members. Every model
    has the site ``noise``, and moves Cartesian states by M ẍ = f on the mechanism's constraints.
    One that learns accelerations in another way has unit masses, and offers them as f.
    """

    #: What the names of the network's sites begin with.
    weights = "network."
    #: What to try if the model misses the data.
    remedy = "try wider layers"
    #: Whether the model has a :meth:`shape_of_noise`, which then stands for process noise too.
    outputs_variance = False
    #: The values of the sites that are conditioned on, which have no priors here.
    fixed: Values = {}  # noqa: RUF012
    #: None unless a length, a marker or the camera has a prior.
    camera: Camera | None = None
    #: None unless the model is driven.
    actuators: Actuators | None = None
    #: Whether it has dry friction that sticks.
    sticks = False
    #: The amplitude of a network that is switched off, over the relative size of the noise.
    OFF = 1e-6
    #: Sites that the data may bound only from above.
    BOUNDED = "friction", "rotor", "process_noise.size", "process_noise.growth"

    def __init__(self, mechanism: Mechanism, scales: Scales, priors: dict[str, Prior]) -> None:
        self.mechanism, self.scales = mechanism, scales
        #: The names of the network's last layer, and of the latent that scales its prior.
        self.out, self.amplitude = self.weights + "out", self.weights + "amplitude"
        if scales.process_noise and not self.outputs_variance:
            priors = priors | more_noise_priors(scales)
        #: The shapes of the model's own sites, whatever a program adds or fixes.
        self.own = {name: prior.transform(prior.loc).shape for name, prior in priors.items()}
        self._lay_out(priors)

    def replaced(self, priors: dict[str, Prior], fixed: Values | None = None) -> Self:
        """A copy with these latents, in this order."""
        (twin := copy(self))._lay_out(priors)
        twin.fixed = self.fixed | (fixed or {})
        return twin

    def __eq__(self, other: object) -> bool:
        """A pickled copy equals its original, so a worker keeps the code compiled for it."""
        return isinstance(other, Parameterisation) and self._token == other._token

    def __hash__(self) -> int:
        return hash(self._token)

    def _lay_out(self, priors: dict[str, Prior]) -> None:
        self.priors, self._token = priors, uuid.uuid4().hex
        ends = torch.tensor([prior.loc.numel() for prior in priors.values()]).cumsum(0)
        #: Where each site's Gaussians lie in the flat vector that guides and samplers use.
        self.slices = {
            name: slice(end - prior.loc.numel(), end)
            for (name, prior), end in zip(priors.items(), ends.tolist(), strict=True)
        }
        self.size = int(ends[-1])

    @abstractmethod
    def dynamics(self, values: Values) -> Dynamics: ...

    def start(self) -> Values:
        """Values to start a fit from, for sites whose priors' centres are not the best."""
        return {}

    def curved(self) -> tuple[str, ...]:
        """What the names begin with, of sites besides the network's that act far from linearly."""
        return ()

    def moving(self, network: bool) -> dict[str, torch.Size]:
        """The sites that :meth:`dynamics` reads, with the network's hidden layers or without."""
        hidden = () if network else (self.weights + "layer", self.out)
        measuring = "velocity_noise", "variance.", "camera.", "marker."
        idle = "process_noise.", self.amplitude, *measuring, *hidden
        return {name: shape for name, shape in self.own.items() if not name.startswith(idle)}

    def has_network(self, values: Values) -> bool:
        """Whether, in any member, the hidden layers exert a force that could be felt."""
        felt = 100 * self.OFF * values["noise"].min() / self.scales.length
        return self.out in values and bool(values[self.out].abs().max() > felt)

    @property
    def needs_network(self) -> bool:
        """Whether a fit has the network from its start, and not only if the rest misfits."""
        amplitude = self.priors.get(self.amplitude)
        chosen = amplitude is None or amplitude.given is not None or self.out in self.fixed
        return self.out in self.own and chosen

    def split(self, flat: Tensor) -> Values:
        """Each site's unconstrained part of flat vectors ``(member, size)``."""
        return split(flat, {name: prior.loc.shape for name, prior in self.priors.items()})

    def constrain(self, flat: Tensor) -> Values:
        values = {name: self.priors[name].transform(x) for name, x in self.split(flat).items()}
        batch = flat.shape[:-1]
        return values | {name: x.to(flat).expand(batch + x.shape) for name, x in self.fixed.items()}

    def gaussians(self, flat: Tensor) -> tuple[Tensor, Tensor]:
        """The priors' means and sds ``(member, size)``, the last layer's times its amplitude."""
        loc = torch.cat([prior.loc.flatten() for prior in self.priors.values()])
        scales = {name: p.scale.flatten().expand(len(flat), -1) for name, p in self.priors.items()}
        if self.out in scales:
            scales[self.out] = scales[self.out] * self.constrain(flat)[self.amplitude][:, None]
        return loc.expand_as(flat), torch.cat(list(scales.values()), -1)

    def dynamics_at(self, flat: Tensor) -> Dynamics:
        return self.declared(self.constrain(flat))

    def declared(self, values: Values, input: Tensor | None = None) -> Dynamics:
        """The dynamics of states on the mechanism as declared, whatever its rods' true lengths.

        :param input: ``(member, input)``, the inputs that act now. Left out, they are zero.
        """
        dynamics = self.dynamics(values)
        if input is not None and (actuators := self.actuators):
            acting = (input * values.get(GAIN, actuators.gain.to(input)))[..., None]
            carried = self.carried(values) if actuators.shakes else None
            dynamics = dynamics.plus(lambda x, v: actuators.force(x, acting, carried))
        return self.camera.resized(dynamics, values) if self.camera else dynamics

    @property
    def num_inputs(self) -> int:
        return len(self.actuators or ())

    def delays(self, values: Values) -> Tensor:
        """Those of a driven model's actuators, ``(member, input)``, in seconds."""
        assert self.actuators is not None
        noise = values["noise"]
        return values.get(DELAY, self.actuators.delay.to(noise).expand(len(noise), -1))

    def carried(self, values: Values) -> Tensor:
        """The masses ``(member, body)`` that a moving pivot has to carry along."""
        return self.mass(values).sum(-1)

    def mass(self, values: Values) -> Tensor:
        """M, ``(member, body, body)``."""
        noise = values["noise"]
        return torch.eye(self.mechanism.num_bodies).to(noise).expand(len(noise), -1, -1)

    def potential(self, values: Values, position: Tensor) -> Tensor:
        """V at ``(point, body, axis)``, as ``(member, point)``."""
        raise TypeError("This model has no potential energy. A CHNN and an HNN learn one.")

    def shape_of_noise(self, values: Values, state: Tensor) -> Tensor | float:
        """A factor on the noise of each number of a filter's states, with members first."""
        return 1.0

    def constants(self, values: Values) -> Values:
        """Public sites whose values are fixed."""
        return {}

    def physical(self, values: Values) -> Values:
        """The single numbers that mean something to a physicist, by name."""
        rows = self.camera.physical(values) if self.camera else {}
        for name in (name for name in (GAIN, DELAY) if name in self.own):
            rows |= {f"{name}[{k}]": x for k, x in enumerate(values[name].T)}
        return rows | {k: values[k] for k in self.own if "noise" in k}

    def labels(self, name: str) -> dict:
        """A site's dimensions and their labels, for ArviZ."""
        return {"dims": ("actuator",)} if name in (GAIN, DELAY) else {}


def log_normal(median: Tensor | float, scale: float) -> Prior:
    loc = torch.as_tensor(median, dtype=torch.float64).log()
    return Prior(loc, torch.full_like(loc, scale), ExpTransform())


def noise_prior(scales: Scales) -> dict[str, Prior]:
    return {"noise": log_normal(scales.noise, 3.0)}


def more_noise_priors(scales: Scales) -> dict[str, Prior]:
    """Process noise is next to nothing unless the data call for it, at about five nats' cost."""
    none = log_normal(1e-9 * scales.speed / scales.time, 6.0)
    sites = {"size": none, "growth": none, "time": log_normal(scales.time / 2, 1.5)}
    priors = {f"process_noise.{name}": prior for name, prior in sites.items()}
    velocity = log_normal(scales.noise * scales.velocity_ratio, 3.0)
    return priors | ({"velocity_noise": velocity} if scales.velocity_noise else {})


def weight_priors(prefix: str, sizes: dict[str, Tensor], amplitude: bool) -> dict[str, Prior]:
    """Priors for a network's weights, given their natural sizes.

    :param amplitude: Whether a latent scales the last layer's prior.
    """
    priors = {prefix + "amplitude": log_normal(0.1, 5.0)} if amplitude else {}
    # Hidden layers are centred on fixed random features. Centred on zero, a unit that the data
    # do not need would vanish, and with it the uncertainty about whether it is needed.
    generator = torch.Generator().manual_seed(0)
    for name, scale in sizes.items():
        loc = torch.zeros_like(scale)
        if name.startswith("layer"):
            loc = 0.7 * scale * torch.randn(scale.shape, generator=generator, dtype=loc.dtype)
            scale = 0.5 * scale
        priors[prefix + name] = Prior(loc, scale, identity_transform)
    return priors


def weights_of(values: Values, prefix: str) -> Values:
    """One network's sites, by their own names."""
    return {k.removeprefix(prefix): value for k, value in values.items() if k.startswith(prefix)}


def strongest_field(mechanism: Mechanism, scales: Scales) -> float:
    """In a small swing, gravity is far stronger than the force that is seen to act."""
    return 10 * max([scales.length, *mechanism._lengths.tolist()]) / scales.length
