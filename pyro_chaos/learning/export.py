"""A fitted model to ArviZ, with each frame as the filter predicts it from those before."""

from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from ..data.recordings import AXES
from ..export.draws import as_one_chain
from ..models.learned.filtering.passes import filter_of
from ..models.learned.filtering.predictive import predictive
from ..models.learned.parameterisation import Parameterisation
from ..models.windows import Windows
from ..results import tree
from ..runtime.limits import check_memory
from .chains import Chains

_POINTS = ("window", "frame", "body", "axis")
_SITES = ("position", "velocity")


def export_posterior(
    params: Parameterisation,
    windows: Windows,
    draws: Tensor,
    chains: Chains | None,
    predictions: xr.Dataset | None,
    attrs: dict[str, Any],
) -> tree.ArviZData:
    """:param draws: Flat, ``(draw, unknown)``; used if there are no chains."""
    groups: dict[str, Any] = {}
    if predictions is not None:
        groups["predictions"] = as_one_chain(predictions)
    if chains is None:
        flat, marks = draws[None], {"inference": "guide", "guide": attrs["method"]}
    else:
        flat, marks = chains.draws, {"inference": "mcmc", "sampler": attrs["method"]}
        groups["sample_stats"] = chains.stats
    count, points = flat.shape[:2].numel(), windows.recorded.numel()
    check_memory(
        8 * count * (8 * points + 2 * params.size),
        f"Exporting {count:,} draws at {points:,} recorded numbers",
        "Lower num_samples.",
    )
    values = params.constrain(flat.flatten(0, 1))
    values |= params.constants(values)
    posterior = {name: value.unflatten(0, flat.shape[:2]).numpy() for name, value in values.items()}
    labels = {name: params.labels(name) for name in values}
    dims = {name: label["dims"] for name, label in labels.items() if label}
    coords = {k: x for label in labels.values() for k, x in label.get("coords", {}).items()}

    mean, sd, _ = predictive(filter_of(params, params.has_network(values)), values, windows)
    for kind, name in enumerate(_SITES[: windows.seen.shape[2]]):
        loc, scale = (x[:, :, :, kind].unflatten(0, flat.shape[:2]) for x in (mean, sd))
        normal = torch.distributions.Normal(loc, scale, validate_args=False)
        arrays = {
            "log_likelihood": normal.log_prob(windows.recorded[:, :, kind]),
            "posterior_predictive": normal.sample(),
        }
        for group, array in {**arrays, "observed_data": windows.recorded[:, :, kind]}.items():
            kept = tree.drop_masked(
                _labelled(name, array, windows), windows.seen[:, :, kind].numpy()
            )
            groups.setdefault(group, xr.Dataset())[name] = kept
    if windows.input:
        knots = "window", "knot", "actuator"
        time, value = windows.input.time.numpy(), windows.input.value.numpy()
        groups["constant_data"] = xr.Dataset(
            {"input": (knots, value), "input_time": (knots[:2], time)}
        )
    return tree.build(
        {"posterior": posterior, **groups}, dims=dims, coords=coords, attrs=attrs | marks
    )


def _labelled(name: str, values: Tensor, windows: Windows) -> xr.DataArray:
    coords = {
        "trajectory": ("window", windows.trajectory.numpy()),
        "time": (_POINTS[:2], windows.time.numpy()),
        "body": np.arange(values.shape[-2]),
        "axis": AXES[: values.shape[-1]],
    }
    dims = (*tree.SAMPLE_DIMS, *_POINTS)[-values.dim() :]
    return xr.DataArray(values.numpy(), coords, dims, name)
