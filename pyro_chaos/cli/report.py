"""What ``fit`` and ``demo`` do with a fitted posterior: save, forecast, score and print."""

import numpy as np

from ..experiments.holdout import Holdout
from ..experiments.replay import forecast_under
from ..experiments.scores import LEVEL, Scores
from ..learning.posterior import Posterior
from ..learning.summary import NEGLIGIBLE
from .console import Console, counted, mm
from .figures import draw_calibration, draw_scored
from .output import INTERRUPTED, Output

_DRAWS = 100
_POOR_COVERAGE = 0.75


def report(
    posterior: Posterior,
    holdout: Holdout,
    console: Console,
    output: Output,
    *,
    names: list[str],
    tolerance: float,
    seed: int,
) -> None:
    """:param names: What to call each start."""
    _keep(posterior, console, output)
    console.say(_fit_in_words(posterior))
    console.say(
        f"\nForecasting {holdout.horizon[-1]:.3g} s from {counted(len(holdout.runs), 'start')} in "
        f"{counted(holdout.stretches, 'stretch', 'es')} that the fit never saw"
        f"{', under the recorded inputs' * bool(holdout.inputs)}."
    )
    forecast = forecast_under(
        posterior,
        holdout.history,
        holdout.horizon,
        holdout.inputs,
        num_samples=_DRAWS,
        observation_noise=True,
        seed=seed,
    )
    scores = Scores(forecast, holdout, tolerance)
    console.say(_scores_in_words(scores))
    with output.reporting(console) as folder:
        draw_scored(scores, names, folder / "forecast.png")
        draw_calibration(scores, folder / "calibration.png")
        scores.by_horizon().to_csv(folder / "scores.csv", index=False, float_format="%.6g")
        result = posterior.to_arviz(predictions=forecast, num_samples=_DRAWS, seed=seed)
        result.to_netcdf(str(folder / "arviz.nc"), engine="h5netcdf")


def _keep(posterior: Posterior, console: Console, output: Output) -> None:
    """Save the fit before scoring can lose it. One that Ctrl-C cut short is not scored."""
    interrupted = posterior.info["interrupted"]
    with output.writing() as folder:
        posterior.save(folder / (INTERRUPTED if interrupted else "posterior.nc"))
    if interrupted:
        console.say(f"Wrote the unfinished fit to {output.folder / INTERRUPTED}.")
        raise KeyboardInterrupt
    (output.folder / INTERRUPTED).unlink(missing_ok=True)


def _fit_in_words(posterior: Posterior) -> str:
    info, change = posterior.info, posterior.recalibration
    lines = [
        f"Fitted {info['method']} with {counted(info['num_members'], 'member')} in "
        f"{info['seconds']:.0f} s; stopped by {info['stopped_by']}.",
        "",
        posterior.summary().to_string(float_format="{:.5g}".format),
        "",
    ]
    if change.stray_force > NEGLIGIBLE:
        lines.append(
            f"Process noise, which stands for what the model leaves out, was fitted at "
            f"{change.stray_force:.2g} of the typical acceleration."
        )
    if change.held_back:
        lines += [
            f"Recalibration on {counted(change.stretches, 'held-back stretch', 'es')}: 90% "
            f"intervals held {change.coverage_before:.0%} before and {change.coverage_after:.0%} "
            "after, with",
            f"the weights' spread and the process noise x {change.weights:.3g}, and the start's "
            f"spread x {change.start:.3g}.",
        ]
    else:
        lines.append("Recalibration: none; the data are too few to check the error bars on.")
    return "\n".join(lines)


def _scores_in_words(scores: Scores) -> str:
    table = scores.by_horizon()
    lines = [
        "",
        f"{'horizon (s)':<14}{'tip error (mm)':>16}{'CRPS (mm)':>12}"
        f"{'50% coverage':>15}{'90% coverage':>15}",
    ]
    for band in table.itertuples():
        lines.append(
            f"{f'{band.from_s:.3g} to {band.to_s:.3g}':<14}{mm(band.tip_error_m):>16}"
            f"{mm(band.crps_m):>12}{band.coverage_50:>15.0%}{band.coverage_90:>15.0%}"
        )
    count, endless = len(scores.valid), scores.trusted == scores.holdout.horizon[-1]
    if scores.trivial.mean() > 0.5:
        lines.append(
            f"\nNo valid time: after most starts the tip moves less than the tolerance of "
            f"{mm(scores.tolerance)} mm, so any forecast would pass. Give a smaller --tolerance."
        )
    else:
        lines += [
            f"\nValid time, until the tip is {mm(scores.tolerance)} mm off: "
            f"{_median(scores.valid, scores.lasted)}; {scores.lasted.sum()} of {count} lasted.",
            f"Trust time, which the draws alone promise with {LEVEL:.0%}: "
            f"{_median(scores.trusted, endless)}; {scores.kept_promise.sum()} of {count} kept it.",
        ]
    if table["coverage_90"].min() < _POOR_COVERAGE:
        lines.append("The error bars were too narrow here: trust them less than they say.")
    if scores.holdout.stretches < 10:
        lines.append("With so few stretches these scores are rough.")
    return "\n".join(lines)


def _median(seconds: np.ndarray, cut_short: np.ndarray) -> str:
    bound = "at least " if cut_short.mean() >= 0.5 else ""
    return f"median {bound}{np.median(seconds):.3g} s"
