"""One policy, improved over many draws in closed loop by Levenberg–Marquardt.

The unknowns are smooth changes of the inputs, and smooth factors on the gains of each body's
position and velocity. A change for every step would fit the draws' own noise.
"""

import torch
from torch import Tensor

from .plant import Plant
from .policy import Policy
from .task import URGENCY, Task

# The knots of those changes. More fit the draws at hand, and fewer cannot follow the swings.
_KNOTS = 12
# The iterations, and the gain in risk that ends them. More cost time, and fit the draws at hand.
_ITERATIONS, _SETTLED = 5, 0.005
# The steps that each iteration tries: a damping over the mean curvature, and a factor on the step,
# since the curvature is overstated. Fewer often find no gain, and more cost time.
_TRIALS = ((0.003, 1.0), (0.003, 4.0), (0.1, 1.0), (0.1, 4.0), (1.0, 1.0))
# A draw that only just stays up has a curvature without bound, and counts for at most so many usual
# ones. With more it would stop every step, and with less the draws that matter would be ignored.
_OUTLIER = 10.0


def refine(draws: Plant, task: Task, policy: Policy) -> Policy:
    """Of a batch of one. The hold stays as it is."""
    place = torch.linspace(0, _KNOTS - 1, task.steps).to(policy.input)
    hats = (1 - (place[:, None] - torch.arange(_KNOTS)).abs()).clamp(min=0)
    hats = torch.nn.functional.pad(hats, (0, 0, 0, 1))
    mechanism, numbers = draws.flow.mechanism, torch.arange(policy.state.shape[2])
    blocks = (numbers[:, None] // mechanism.dim == torch.arange(2 * mechanism.num_bodies)).to(hats)
    damping, stretch = hats.new_tensor(_TRIALS).T[..., None, None]
    paths = draws.follow(task.whole(policy))
    risk, weight = (x[0] for x in task.risks(draws, *paths))
    for _ in range(_ITERATIONS):
        gradient, curvature = _gauss_newton(draws, task, policy, paths, weight, hats, blocks)
        ridge = damping * curvature.diagonal().mean() * torch.eye(len(gradient))
        steps = -stretch * torch.linalg.solve_ex(curvature + ridge, gradient[None, :, None]).result
        change = (hats @ steps.view(len(ridge), _KNOTS, -1)).unflatten(2, (len(draws.limits), -1))
        gain = policy.gain * (1 + change[..., 1:] @ blocks.T)
        trials = Policy(policy.input + change[..., 0], policy.state.expand_as(gain[:, :, 0]), gain)
        found = draws.follow(task.whole(trials))
        risks, weights = task.risks(draws, *found)
        best = risks.mean(1).argmin()[None]
        if (gained := risk.mean() - risks[best].mean()) > 0:
            policy, paths = trials.pick(best), (found[0][best], found[1][best])
            risk, weight = risks[best][0], weights[best][0]
        if not gained > _SETTLED * risk.mean().abs().clamp(max=1):
            break
    return policy


def _gauss_newton(
    draws: Plant,
    task: Task,
    policy: Policy,
    paths: tuple[Tensor, Tensor],
    weight: Tensor,
    hats: Tensor,
    blocks: Tensor,
) -> tuple[Tensor, Tensor]:
    """The risk's gradient and curvature, from each draw's own sensitivities to the unknowns."""
    state, given = (x[0].nan_to_num(0, 0, 0) for x in paths)
    _, path, gain = task.whole(policy).pick(0)
    error, (count, steps, inputs) = state - path, given.shape
    # The derivatives of a draw that has left the path grow without bound, and say nothing.
    near = (draws.motion(error)[:, :, 0].norm(dim=-1).amax(-1) < task.size / 2).cumprod(1)
    times = draws.step * torch.arange(steps).to(state)
    slope, bend = task.cost.expand(times, state, given, URGENCY)
    weight = weight[:, None, None] * near[..., None]
    slope, bend = weight * slope, weight[..., None] * bend
    # In the hold, a draw's derivatives hardly change.
    planned, end = torch.arange(steps).clamp(max=task.steps), task.steps + 1
    each = [draws.linearise(state[k, :end], given[k, :end], k)[1] for k in range(count)]
    jacobian = torch.stack(each)[:, planned] * near[..., None, None]
    features = torch.nn.functional.pad((gain * error[:, :, None]) @ blocks, (1, 0), value=1.0)
    features = (features[..., None, :] * torch.eye(inputs)[..., None]).flatten(-2)
    free, size = (given.abs() < 1)[..., None], hats.shape[1] * features.shape[-1]
    moved = state.new_zeros(count, state.shape[2], size)
    gradient, curvature = state.new_zeros(count, 1, size), state.new_zeros(count, size, size)
    for k in range(steps):
        direct = (hats[planned[k], :, None] * features[:, k, :, None]).flatten(-2)
        both = torch.cat([moved, free[:, k] * (gain[k] @ moved + direct)], 1)
        gradient.baddbmm_(slope[:, k, None], both)
        curvature.baddbmm_(both.mT, bend[:, k] @ both)
        moved = jacobian[:, k] @ both
    stiffness = curvature.diagonal(0, 1, 2).sum(1)
    share = (_OUTLIER * stiffness.nanmedian() / stiffness).clamp(max=1)[:, None, None]
    return (share * gradient).nansum(0)[0], (share * curvature).nansum(0)
