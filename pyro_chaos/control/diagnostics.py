"""The warnings that come with a plan."""

import math

from torch import Tensor

from ..models.windows import Windows
from ..runtime.caller import warn_user
from .task import Task

#: A chance of success below this is warned of.
LOW = 0.8
# How far a body may be from every recorded configuration, over the mechanism's size, and how many
# times faster or harder than was recorded it may go. With less, nearly every plan would warn.
_FAR, _BEYOND = 0.5, 2.0


def warn_if_unlikely(chance: float, task: Task, step: float, reached: bool) -> None:
    """:param reached: Whether the plan succeeds for the posterior's centre."""
    if not chance < LOW:
        return
    remedy = "The draws disagree: record more, such as a try of this plan, and fit again."
    if not reached:
        remedy = "It fails even for the best fit: raise duration or limits, or try another seed."
    if (hold := task.hold) and task.goal is not None and not reached:
        moved = (hold.state[: task.goal.numel()].view_as(task.goal) - task.goal).norm(dim=1).max()
        if hold.input.abs().max() > 1 or moved > task.tolerance:
            remedy = "No steady input within the limits holds the best fit at this goal."
    if step > task.time:
        remedy += (
            f" Feedback may also need a step below the motion's time scale, {task.time:.2g} s."
        )
    warn_user(f"The plan's chance of success is only {chance:.0%}. {remedy}", UserWarning)


def fastest(data: Windows) -> float:
    """The greatest rms speed of the bodies between two recorded frames, or ∞ if none shows it."""
    complete, moves = data.seen[:, :, 0].flatten(2).all(2), data.target[:, :, 0].diff(dim=1)
    speeds = (_rms(moves) / data.time.diff(dim=1))[complete[:, 1:] & complete[:, :-1]]
    return float(speeds.max()) if len(speeds) else math.inf


def warn_if_unseen(motion: Tensor, given: Tensor, data: Windows, task: Task) -> None:
    """:param motion: The planned ``(step, 2, body, axis)``, with its inputs in their own units."""
    frames, found = data.target[:, :, 0][data.seen[:, :, 0].flatten(2).all(2)], []
    if len(frames):
        far = max(float((frames - x).norm(dim=-1).amax(1).min()) for x in motion[:, 0])
        if far > _FAR * task.size:
            found.append(f"a body passes {far:.2g} m from any recorded configuration")
    if (speed := float(_rms(motion[:, 1]).max())) > _BEYOND * (seen := fastest(data)):
        found.append(f"the bodies reach {speed:.2g} m/s, and the fastest recorded is {seen:.2g}")
    if data.input is not None:
        largest, used = data.input.value.abs().amax((0, 1)), given.abs().amax(0)
        for k in (used > _BEYOND * largest).nonzero()[:, 0].tolist():
            found.append(
                f"input {k} reaches {used[k]:.2g}, and the largest recorded is {largest[k]:.2g}"
            )
    if found:
        warn_user(
            f"The plan goes where the data never went: {'; '.join(found)}. Its chance of success "
            "assumes that the model holds there. Record a try of the plan, and fit again.",
            UserWarning,
        )


def _rms(vectors: Tensor) -> Tensor:
    return vectors.square().sum(-1).mean(-1).sqrt()
