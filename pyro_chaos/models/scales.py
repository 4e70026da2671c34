"""The sizes of a recorded motion, which make a model's priors and steps free of units."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..mechanics.manifold import check_fit, distance
from ..mechanics.mechanism import Mechanism
from ..mechanics.sources import Source
from .motion import Motion, evenly
from .unrecorded import UNRECORDED

#: The least noise that is modelled, as a share of the motion's size.
NOISE_FLOOR = 1e-6


@dataclass(frozen=True)
class Estimate:
    """M a = field + known × the known force + friction + the sources', with ``mass[0, 0]`` = 1.

    :param field: The uniform force, ``(body, axis)``.
    :param known: One over the first body's mass in kg, if a force is known in newtons.
    :param friction: ``(channel, law)``, if asked for. A coefficient may be negative.
    :param misfit: What most intervals leave unexplained, as a share of the typical acceleration.
    """

    mass: Tensor
    field: Tensor
    known: float | None
    friction: Tensor | None
    sources: tuple[Source, ...]
    misfit: float


@dataclass(frozen=True)
class Scales:
    """
    :param centre: The mean configuration, ``(body, axis)``.
    :param length: A body's rms distance from its mean, but for a cart at most its rods' length.
    :param time: The time in which a body typically covers ``length``: a radian of a swing.
    :param noise: A first estimate of the positions' noise, too high if frames are far apart.
    :param velocity_ratio: The velocities' noise over the positions', in 1/s.
    :param on_constraints: Whether the frames satisfy the constraints, as those from angles do.
    :param unit_mass: The expected mass in kg, if a known force gives one.
    :param mean_force: If so, a known potential's mean force in newtons, ``(body, axis)``.
    :param process_noise: False in a model that was saved in format 1, and so lacks those latents.
    :param velocity_noise: Whether velocities were recorded, so that their noise is a latent.
    :param estimate: A CHNN's first, by regression, with the point sources that it has.
    :param input_names: Those of the recordings' inputs, in their order, if they had names.
    """

    centre: Tensor
    length: float
    time: float
    noise: float
    velocity_ratio: float
    on_constraints: bool
    unit_mass: float | None = None
    mean_force: Tensor | None = None
    process_noise: bool = False
    velocity_noise: bool = False
    estimate: Estimate | None = None
    input_names: tuple[str, ...] = ()

    @property
    def speed(self) -> float:
        return self.length / self.time

    def remoteness(self, state: Tensor) -> Tensor:
        """The nats by which states ``(..., 2, body, axis)`` are less usual than the centre."""
        return (state[..., 0, :, :] - self.centre).square().sum((-2, -1)) / (2 * self.length**2)

    @classmethod
    def measure(cls, motion: Motion, mechanism: Mechanism) -> "Scales":
        noise = _noise(motion.time, motion.position)
        frames = motion.completed_positions(mechanism, noise)
        if len(frames) < 2:
            raise ValueError(
                "data has no usable rows: fewer than two frames show every body. Check the "
                f"columns, the units and the rods' lengths. {UNRECORDED}"
            )
        # A tracker that loses a point may put it anywhere.
        radius = (frames - frames.median(0).values).flatten(1).norm(dim=1)
        usual = frames[radius <= 4 * radius.quantile(0.9)]
        centre = usual.mean(0)
        length = float((usual - centre).square().sum(-1).mean().sqrt())
        if len(mechanism._lengths) and (motion.input or mechanism.sliders):
            # A cart may travel far, while what it carries still swings on the scale of its rods.
            length = min(length, float(mechanism._lengths.sum()))
        check_fit(mechanism, frames, "data", min(noise, 0.1 * length))
        if not length > 1e-12 * float(centre.abs().max()):
            raise ValueError("Nothing moves in data: every frame has the same positions.")
        time = _time(motion, length, usual - centre)
        recorded = motion.complete_positions()
        off = float(distance(mechanism, recorded).median()) if len(recorded) else math.inf
        noise = min(max(noise, NOISE_FLOOR * length), 0.3 * length)
        ratio = _noise(motion.time, motion.state[:, :, 1]) / noise if motion.has_velocity else 0.0
        # Velocities are often smoothed, and then look more exact than they are.
        ratio, on_constraints = max(ratio, 1 / time), off < 0.1 * noise
        return cls(
            centre,
            length,
            time,
            noise,
            ratio,
            on_constraints,
            process_noise=True,
            velocity_noise=motion.has_velocity,
        )


def _time(motion: Motion, length: float, offsets: Tensor) -> float:
    """It is that of the recorded coordinates, in which a part of the length is covered."""
    if (absent := motion.unrecorded).any():
        variance = offsets.square().mean(0)
        length *= float((variance * ~absent).sum() / (variance.sum() * len(absent))) ** 0.5
        motion = replace(motion, state=motion.state.where(~absent[:, None, None], 0))
    return length / _speed(motion, length)


def _speed(motion: Motion, length: float) -> float:
    """The rms speed, over the shortest lag at which the motion stands clear of any noise."""
    speed, lag = 0.0, 1
    while lag < motion.time.shape[1]:
        move = (motion.position[:, lag:] - motion.position[:, :-lag]).square().sum(-1).mean(-1)
        wait = motion.time[:, lag:] - motion.time[:, :-lag]
        move, wait = move[move.isfinite()], wait[move.isfinite()]
        if len(move):
            kept = evenly(len(move), 100_000)
            move, squared = move[kept], (move / wait.square())[kept]
            # Glitches are jumps, and would count as speed.
            speed = float(squared.clamp(max=squared.quantile(0.9)).mean().sqrt())
            if move.clamp(max=move.quantile(0.9)).mean().sqrt() > 0.3 * length:
                break
        lag = math.ceil(lag * 1.5)
    if not speed > 0:
        raise ValueError(
            "data shows no motion: no trajectory has two frames with every body in different "
            "places. Check that frames run along the 'frame' dimension."
        )
    return speed


def _noise(time: Tensor, values: Tensor) -> float:
    """The noise that is left in high divided differences, from which smooth motion drops out."""
    for size in range(min(7, time.shape[1]), 2, -1):
        runs = values.flatten(2).unfold(1, size, 1)
        rows, starts = runs.isfinite().all(-1).any(-1).nonzero().T
        if len(rows) == 0:
            continue
        kept = evenly(len(rows), 5000)
        clock = time.unfold(1, size, 1)[rows[kept], starts[kept]]
        gaps = (clock[:, :, None] - clock[:, None]) / (clock[:, -1] - clock[:, 0])[:, None, None]
        weights = torch.nn.functional.normalize(1 / (gaps + torch.eye(size)).prod(-1), dim=-1)
        differences = (runs[rows[kept], starts[kept]] * weights[:, None]).sum(-1)
        return 1.1 * float(differences.square().nanmean(-1).median().sqrt())
    return 0.0
