"""A model's windows as a least-squares problem, whose residuals are the filter's innovations."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ....optim.marquardt import Misfit
from ....runtime.devices import CPU
from ...windows import Windows, project_frames
from ..filtering.branches import likeliest, lost
from ..filtering.passes import LOST, Filter, Rows, Stage, filter_of, held
from ..filtering.responses import pushes, readings, responses, under
from ..filtering.starts import levels, screened, settled
from ..parameterisation import Parameterisation, Values
from ..remainder import Remainder

# The most residuals to fit, and numbers in a Jacobian (160 MB). More gain little for their time.
_RESIDUALS, _JACOBIAN = 80_000, 20_000_000
# The least noise over the motion's size. Less costs more steps, and more blurs exact data.
_DITHER = 3e-7
# The least factor by which a window's noise differs from the rest's. With less, chance would do it.
_RUNG = 4.0
# Of a finite difference, in prior sds. A smaller one shows rounding, and a larger one curvature.
_STEP = 1e-5


@dataclass(frozen=True)
class Problem:
    """The unknowns are the latents, unconstrained and flattened in the order of their sites.

    :param remainder: What the Pyro program says besides the recordings and the Gaussian priors.
    :param network: Whether the network's hidden layers take part.
    :param device: Where the Jacobian's products are taken. The filter is fastest on the CPU.
    :param lost: Windows that `thinned` leaves out, since their erratic losses would stall a step.
    """

    params: Parameterisation
    windows: Windows
    remainder: Remainder | None = None
    network: bool = True
    device: torch.device = CPU
    lost: tuple[int, ...] = ()

    @property
    def filter(self) -> Filter:
        return filter_of(self.params, self.network)

    def mask(self, *prefixes: str) -> Tensor:
        """The unknowns of the sites whose names begin so."""
        mask = torch.zeros(self.params.size, dtype=torch.bool)
        for name, place in self.params.slices.items():
            mask[place] = name.startswith(prefixes) and name in self.params.own
        return mask

    @property
    def noises(self) -> Tensor:
        return self.mask("noise", "velocity_noise", "process_noise.")

    @property
    def bounded(self) -> Tensor:
        """The logs of the sizes that the data may bound only from above."""
        priors = self.params.priors
        return self.mask(*(k for k in self.params.BOUNDED if k in priors and not priors[k].given))

    @property
    def inner(self) -> Tensor:
        return self.mask(self.params.weights + "layer")

    @property
    def free(self) -> Tensor:
        """The unknowns that a least-squares step moves."""
        still = self.noises | self.mask(self.params.amplitude, "variance.")
        return ~(still if self.network else still | self.inner | self.mask(self.params.out))

    @property
    def residuals(self) -> int:
        """The independent numbers in the windows."""
        free = self.params.mechanism.degrees_of_freedom
        return int(self.windows.seen.flatten(-2).sum(-1).clamp(max=free).sum())

    def thinned(self, residuals: int = _RESIDUALS) -> "Problem":
        """With about so many residuals at most, and no more than a Jacobian has room for."""
        residuals = min(residuals, _JACOBIAN // max(int(self.free.sum()), 1))
        kept = max(len(self.windows) * residuals // max(self.residuals, 1), 1)
        usable = torch.ones(len(self.windows), dtype=torch.bool)
        usable[list(self.lost)] = False
        return replace(self, windows=self.windows[usable].thinned(kept), lost=())

    def dithered(self, generator: torch.Generator) -> "Problem":
        """With a little noise. In exact data, what is left to fit would otherwise be the error
        of integrators, which is systematic, so that no error bar would cover it."""
        windows, scales = self.windows, self.params.scales
        size = _DITHER * scales.length * torch.tensor([1.0, scales.velocity_ratio])
        noise = torch.randn(windows.seen.shape, generator=generator, dtype=torch.float64)
        noise = size[: noise.shape[2], None, None] * noise * windows.seen
        target = project_frames(self.params.mechanism, windows.target + noise, windows.seen, 2)[0]
        return replace(
            self, windows=replace(windows, target=target, recorded=windows.recorded + noise)
        )

    def on_branches(self, flat: Tensor) -> "Problem":
        """With each window on the branch that is likeliest under these unknowns."""
        if not self.windows.partial.any():
            return self
        windows = likeliest(*(given := (self.filter, self.params.constrain(flat))), self.windows)
        gone = lost(*given, windows).nonzero().flatten()
        return replace(self, windows=windows, lost=tuple(gone.tolist()))

    def readied(self, flat: Tensor, exact: bool) -> "Problem":
        """Without glitches in the windows' first frames, with better guesses of their states, and
        with the noise of those that were plainly recorded in another way."""
        given = self.filter, self.params.constrain(flat)
        windows = screened(*given, self.windows)
        windows = windows if exact else replace(windows, level=levels(*given, windows, _RUNG))
        return replace(self, windows=settled(*given, windows))

    def innovations(self, flat: Tensor) -> Callable[[Tensor], Tensor]:
        """A function of flat vectors near this one: ``(window, row)``, whitened and weighted."""
        found, constrain, rows = self.filter, self.params.constrain, self.filter.rows(self.windows)
        rows = rows.holding(found(constrain(flat), rows, held))
        return lambda near: found(constrain(near), rows, _errors)[0]

    def refit_variance(self, flat: Tensor, *, precision: bool = False) -> Tensor:
        """``flat`` with any model of the noise's shape refitted, or else its weights' precision."""
        return torch.zeros_like(flat) if precision else flat


class Innovations:
    """One member's residuals near ``flat`` ``(1, unknown)``, as a function of the free unknowns.

    :param more: Gives further columns for the Jacobian, as `pushes` does.
    :param jitter: Added to the residuals, to randomise a member.
    """

    def __init__(
        self,
        problem: Problem,
        flat: Tensor,
        *,
        more: Callable[[Stage, Rows], Tensor] | None = None,
        jitter: Tensor | float = 0.0,
    ) -> None:
        self._problem, self._flat, self._free, self._jitter = problem, flat, problem.free, jitter
        self._logs = problem.bounded & self._free
        found, origin = problem.filter, flat[:, self._free]
        self._rows, theta = found.rows(problem.windows), found.flow.pack(self._values(origin))
        chain = torch.autograd.functional.jacobian(
            lambda x: found.flow.pack(self._values(x))[0], origin, vectorize=True
        )[..., 0, :]
        params = problem.params
        optical = problem.mask(*params.camera.shapes if params.camera else ())
        steps = (_STEP * params.gaussians(flat)[1][0]).diag()[optical]
        columns = optical[self._free].nonzero()[:, 0]

        def keep(stage: Stage, rows: Rows) -> tuple:
            pushed = under(pushes(found.flow, stage, rows, theta), chain, rows)
            pushed = pushed if more is None else torch.cat([pushed, more(stage, rows)], -1)
            read = None
            if len(steps):
                some = readings(found.flow, stage, rows, params.constrain(flat + steps))
                read = some.new_zeros(*some.shape[:3], pushed.shape[-1])
                read[..., columns] = some / steps.sum(1)
            changes = (
                responses(stage, pushed, read)[0] * stage.innovation.weight.sqrt()[..., None, None]
            )
            jacobian = changes.nan_to_num(0.0, 0.0, 0.0).flatten(1, 2)
            return _errors(stage, rows), jacobian, stage.innovation.numbers, held(stage, rows)

        errors, jacobian, count, verdicts = found(self._values(origin), self._rows, keep)
        self._rows = self._rows.holding(verdicts)
        if isinstance(jitter, Tensor):  # Process noise has no part in errors across constraints.
            each = jitter.unflatten(1, (self._rows.first.shape[1], -1))
            more_rows = jacobian.shape[1] // each.shape[1] - each.shape[2]
            self._jitter = torch.nn.functional.pad(each, (0, more_rows)).flatten(1)
        #: ``(1, window, row, free unknown)``.
        self.jacobian, self.misfit = jacobian[None], self._misfit(*errors)
        #: The independent numbers that are left once the windows' states are known.
        self.count = max(int(count.nansum()) - 2 * len(count) * self._rows.fresh[1].shape[2], 1)

    def __call__(self, free: Tensor) -> Misfit:
        return self._misfit(*self._problem.filter(self._values(free), self._rows, _errors))

    def whole(self, free: Tensor) -> Tensor:
        flat = self._flat.index_copy(1, self._free.nonzero()[:, 0], free)
        # Forces are linear in these, so a step of δ in a log asks for a factor of 1 + δ. One of
        # exp δ would overshoot, to where the equations are stiff and slow.
        rise = (flat - self._flat).clamp(min=0) * self._logs
        return flat + (rise.log1p() - rise)

    def _values(self, free: Tensor) -> Values:
        return self._problem.params.constrain(self.whole(free))

    def _misfit(self, residual: Tensor, loss: Tensor) -> Misfit:
        return Misfit(
            (residual + self._jitter)[None], (loss + (residual * self._jitter).sum(1))[None]
        )


def _errors(stage: Stage, rows: Rows) -> tuple[Tensor, Tensor]:
    """Each window's weighted residuals, and its negative log-likelihood."""
    found = stage.innovation
    residual = (found.whitened * found.weight.sqrt()[..., None]).nan_to_num(0.0, 0.0, 0.0)
    return residual.flatten(1), (found.misfit + found.spread).nan_to_num(LOST, LOST, LOST).sum(1)
