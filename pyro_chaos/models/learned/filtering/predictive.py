"""What a Pyro model observes: each frame as the filter predicts it, and the windows' likelihood."""

import torch
from torch import Tensor

from ...windows import Windows
from ..parameterisation import Values
from ..process_noise import Noise
from . import kalman
from .branches import Branches
from .passes import Filter, Rows, Stage, total

# The least sd of a coordinate that is held by the constraints, over the noise. At 0 it would have
# no density, and with much more its predictions would look too wide.
_HELD = 0.05


def predictive(found: Filter, values: Values, windows: Windows) -> tuple[Tensor, Tensor, Tensor]:
    """The means and sds ``(member, window, frame, 2, body, axis)``, and each log-likelihood.

    A window's first frames fix its state. They stand about their own estimates. Only the
    log-likelihood has a gradient. A window with several branches follows its likeliest.
    """
    if windows.branches is not None and windows.branches.shape[1] > 1:
        each = Branches.of(windows, found.params.scales)
        *moments, totals = predictive(found, values, each.windows)
        totals, best = each.log_odds(totals).max(-1)
        chosen = torch.arange(len(best))[:, None], each.index[torch.arange(len(windows)), best]
        return moments[0][chosen], moments[1][chosen], totals
    rows, params, flow = found.rows(windows), found.params, found.flow
    free, length = params.mechanism.degrees_of_freedom, params.scales.length

    def member(own: Values) -> tuple[Tensor, Tensor, Tensor]:
        noise = Noise.of({name: x.detach() for name, x in own.items()}, params)

        def keep(stage: Stage, rows: Rows) -> tuple[Tensor, ...]:
            numbers = rows.frame.isfinite().sum(-1).clamp(max=free).sum(2)
            later = (numbers.cumsum(1) - numbers >= 2 * free)[..., None, None]
            belief = kalman.Belief(*(x.detach() for x in stage.prediction.belief))
            state = belief.state.where(later, stage.belief.state.detach())
            if rows.view:
                state = flow.camera.shown(rows.view, state).detach()
            return state, belief.basis, later * kalman.variance(belief), total(stage)

        state, basis, predicted, totals = found(own, rows, keep)
        variance = noise.measurement(state[None], params)[0].square()
        if params.scales.on_constraints and not params.outputs_variance:
            # Frames that lie on the constraints have noise along them only.
            variance = variance * basis.square().sum(2, keepdim=True).clamp(min=_HELD**2)
        sd = (variance + predicted).sqrt().nan_to_num(length, length)
        return flow.in_si(state.nan_to_num(0.0, 0.0, 0.0)), flow.in_si(sd), totals

    members = [{k: x[i : i + 1] for k, x in values.items()} for i in range(len(values["noise"]))]
    mean, sd, totals = map(torch.stack, zip(*map(member, members), strict=True))
    return mean, sd, totals
