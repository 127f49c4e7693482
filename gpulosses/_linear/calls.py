"""Calls a projection under the masks, weights and reduction that the user gave."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jaxtyping import Array, PyTree

from gpulosses._categorical.heads import RowInputs
from gpulosses._core import collectives
from gpulosses._core.numerics import nan_where
from gpulosses._core.reduction import Reducer
from gpulosses._core.sharding import partitioned_by_xla, spec_of
from gpulosses._linear.layer import Features
from gpulosses._linear.passes import Params
from gpulosses._linear.projection import BlockedProjection

R = TypeVar("R")


def run_masked(
    project: Callable[[Params, Features, RowInputs], R],
    class_mask: Array | None,
    params: Params,
    features: Features,
    rows: RowInputs,
    is_summed: bool = False,
) -> R:
    """`project` gives arrays with an entry for each row, or if it `is_summed` a scalar."""

    def masked(class_mask: Array | None, params: Params, *rest: Any) -> R:
        if class_mask is not None:
            params = params.map_layers(lambda layer: layer.masked(class_mask))
        return project(params, *rest)

    spec = jax.P() if is_summed else jax.P(*spec_of(rows.scales))
    return partitioned_by_xla(masked, spec, class_mask, params, features, rows)


def reduced_losses(
    projection: BlockedProjection,
    reducer: Reducer,
    class_mask: Array | None,
    params: Params,
    features: Features,
    targets: PyTree,
    bad: Array | None = None,
) -> Array:
    """The head's losses, masked, weighted and reduced. They are NaN where `bad`."""
    is_summed = reducer.reduction != "none"
    project = functools.partial(projection.losses, is_summed)

    def scaled(scales: Array) -> Array:
        scales = scales if bad is None else nan_where(scales, bad)
        rows = RowInputs(targets, scales, reducer.kept_or_all())
        losses = run_masked(project, class_mask, params, reducer.mask(features), rows, is_summed)
        return collectives.sum_across(losses, projection.class_axis_name)

    if not is_summed:
        return reducer.reduce(scaled(reducer.ones))
    return reducer.reduce_fused(lambda scale: scaled(reducer.weights_or_ones() * scale))
