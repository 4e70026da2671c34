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
# The dampings that each iteration tries, over the mean curvature.
_DAMPINGS = (0.003, 0.1, 3.0)


def refine(draws: Plant, task: Task, policy: Policy) -> Policy:
    """Of a batch of one. The hold stays as it is."""
    place = torch.linspace(0, _KNOTS - 1, task.steps).to(policy.input)
    hats = (1 - (place[:, None] - torch.arange(_KNOTS)).abs()).clamp(min=0)
    hats = torch.nn.functional.pad(hats, (0, 0, 0, 1))
    mechanism, numbers = draws.flow.mechanism, torch.arange(policy.state.shape[2])
    blocks = (numbers[:, None] // mechanism.dim == torch.arange(2 * mechanism.num_bodies)).to(hats)
    paths = draws.follow(task.whole(policy))
    risk, weight = (x[0] for x in task.risks(draws, *paths))
    for _ in range(_ITERATIONS):
        gradient, curvature = _gauss_newton(draws, task, policy, paths, weight, hats, blocks)
        ridge = hats.new_tensor(_DAMPINGS)[:, None, None] * torch.eye(len(gradient))
        damped = curvature + ridge * curvature.diagonal().mean()
        steps = -torch.linalg.solve_ex(damped, gradient.expand(len(ridge), -1)).result
        change = (hats @ steps.view(len(ridge), _KNOTS, -1)).unflatten(2, (len(draws.limits), -1))
        gain = policy.gain * (1 + change[..., 1:] @ blocks.T)
        trials = Policy(
            policy.input + change[..., 0], policy.state.expand(len(ridge), -1, -1), gain
        )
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
    near = (draws.motion(error)[:, :, 0].norm(dim=-1).amax(-1) < task.size).cumprod(1)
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
    gradient, curvature = state.new_zeros(size), state.new_zeros(size, size)
    for k in range(steps):
        direct = (hats[planned[k], :, None] * features[:, k, :, None]).flatten(-2)
        both = torch.cat([moved, free[:, k] * (gain[k] @ moved + direct)], 1)
        gradient += slope[:, k].flatten() @ both.flatten(0, 1)
        curvature.addmm_(both.flatten(0, 1).T, (bend[:, k] @ both).flatten(0, 1))
        moved = jacobian[:, k] @ both
    return gradient, curvature
