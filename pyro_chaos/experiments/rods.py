"""The rods of a chain, and the rail that it may hang from, measured from its recordings."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from ..data.geometry import rods
from ..runtime.spelling import option


def rod_lengths(
    data: xr.Dataset, known: Sequence[float] = (), *, pivoted: bool = True
) -> list[float]:
    """Return each rod's length from the pivot out, having checked that it keeps it.

    :param data: From ``read_trajectories``.
    :param known: The first lengths, where they are not to be taken from the data.
    :param pivoted: Whether a rod joins the first point to the origin.
    """
    names = data["source"].values
    lengths = np.linalg.norm(rods(data["position"].values), axis=-1)[..., 0 if pivoted else 1 :]
    typical = np.array(
        [
            [_steady(length, f"In {name}, rod {rod}") for rod, length in enumerate(run.T, 1)]
            for name, run in zip(names, lengths, strict=True)
        ]
    )
    for rod, each in enumerate(typical.T, 1):
        if np.ptp(each) > 0.05 * each.min():
            short, long = each.argmin(), each.argmax()
            raise ValueError(
                f"Rod {rod} is {each[short]:.4g} m long in {names[short]} and {each[long]:.4g} m "
                f"in {names[long]}. All files must show one pendulum. If only their scales "
                f"differ, give {option('lengths')}, which sets each file's own."
            )
    return [*known, *np.median(typical, axis=0)[len(known) :].tolist()]


def rail_point(data: xr.Dataset, along: Sequence[float]) -> list[float]:
    """Return a point of the first body's rail, having checked that it keeps to that.

    :param along: The rail's direction, a unit vector.
    """
    path = data["position"].values[:, :, 0]
    path = path[np.isfinite(path).all(axis=-1)]
    if len(path) < 2:
        raise ValueError("The first point is whole in fewer than two rows. Check the columns.")
    travel = path @ along
    across = path - np.outer(travel, along)
    point = np.median(across, axis=0)
    off = np.quantile(np.linalg.norm(across - point, axis=-1), 0.9)
    jitter = np.quantile(np.linalg.norm(np.diff(across, axis=0), axis=-1), 0.9)
    if off > max(1.5 * jitter, 0.03 * np.ptp(np.quantile(travel, [0.1, 0.9]))):
        raise ValueError(
            f"The first point strays {off:.3g} m from its rail. Check the direction in "
            f"{option('slider')}, the order of the columns in {option('positions')}, and that all "
            "files have one origin."
        )
    return point.tolist()


def _steady(length: np.ndarray, rod: str) -> float:
    """Return the median of one rod's length in each frame. Quantiles see past glitches."""
    length = length[np.isfinite(length)]
    if len(length) < 2:
        raise ValueError(f"{rod} has both its ends in fewer than two rows. Check the columns.")
    low, middle, high = np.quantile(length, [0.1, 0.5, 0.9])
    if not middle > 0:
        raise ValueError(
            f"{rod} has no length. If the first point is the pivot, give "
            f"{option('pivot', 'first')}."
        )
    # White noise spans 1.1 times the 90% point of its steps. A slow change spans far more.
    jitter = np.quantile(np.abs(np.diff(length)), 0.9)
    if high - low > np.clip(1.5 * jitter, 0.06 * middle, 0.3 * middle):
        raise ValueError(
            f"{rod} changes length, from {low:.3g} to {high:.3g} m. The points must form a chain "
            f"of rigid rods from the origin outwards: check {option('pivot')} and the order of the "
            f"columns in {option('positions')}."
        )
    return float(middle)
