"""The arguments that the three heads share."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from gpulosses._categorical.heads import RowInputs
from gpulosses._categorical.soft_cap import as_scalar_option
from gpulosses._core import broadcasts, collectives
from gpulosses._core.arguments import as_count, as_real_array, compute_dtype, fit_to
from gpulosses._core.compat import matmul_precision
from gpulosses._core.jit import POSITIVE, Range
from gpulosses._core.numerics import nan_where
from gpulosses._core.reduction import Reducer
from gpulosses._core.sharding import partitioned_by_xla, row_template, spec_of
from gpulosses._linear.layer import Features, OutputLayer
from gpulosses._linear.passes import Params
from gpulosses._linear.projection import BlockedProjection

R = TypeVar("R")

STATIC = "class_axis_name", "block_size", "transpose_kernel", "dtype"
LAYER_RANGES = {
    "soft_cap": POSITIVE,
    "temperature": Range("positive and finite", lambda x: (x > 0) & (x < np.inf), static=[1]),
}
_HALF = jnp.bfloat16, jnp.float16


class LayerOptions(NamedTuple):
    """As the user gave them. A teacher has the same, but for its cap."""

    soft_cap: ArrayLike | None
    temperature: ArrayLike
    transpose_kernel: bool
    class_mask: ArrayLike | None
    dtype: Any

    def layer(
        self, features: ArrayLike, kernel: ArrayLike, bias: ArrayLike | None, prefix: str = ""
    ) -> tuple[Features, OutputLayer]:
        """With no class masked yet. Errors put `prefix` before these arguments' names."""
        features = as_real_array(f"{prefix}features", features)
        kernel = as_real_array(f"{prefix}kernel", kernel)
        self._check_shapes(features, kernel, prefix)
        bias = None if bias is None else as_real_array(f"{prefix}bias", bias)
        wide = compute_dtype(features, kernel, bias)
        is_half = features.dtype == kernel.dtype and kernel.dtype in _HALF and wide == jnp.float32
        dtype = (
            self._checked_dtype() if self.dtype is not None else kernel.dtype if is_half else wide
        )
        features, kernel = (
            x.astype(x.dtype if jnp.issubdtype(x.dtype, jnp.floating) and not x.weak_type else wide)
            for x in (features, kernel)
        )
        transposed = bool(self.transpose_kernel)
        layer = OutputLayer(kernel, None, None, None, None, transposed, dtype, matmul_precision())
        shape, wide = (layer.num_classes,), layer.logit_dtype
        if bias is not None and bias.shape == (1,) != shape:
            broadcasts.warn(
                f"`{prefix}bias` has shape (1,), and is repeated over {shape[0]} classes. Give it "
                "an entry for each."
            )
        is_one = isinstance(self.temperature, int | float) and self.temperature == 1
        return features, layer.replace(
            bias=None if bias is None else fit_to(f"{prefix}bias", bias, shape, wide),
            soft_cap=as_scalar_option("soft_cap", self.soft_cap, wide),
            temperature=None if is_one else as_scalar_option("temperature", self.temperature, wide),
        )

    def mask_for(self, layer: OutputLayer) -> Array | None:
        if self.class_mask is None:
            return None
        mask = as_real_array("class_mask", self.class_mask)
        if mask.shape != (layer.num_classes,):
            raise ValueError(
                f"`class_mask` has shape {mask.shape}, but there are {layer.num_classes} classes. "
                "Give it one flat axis, with an entry for each. To mask examples, pass `where`."
            )
        return mask

    def run(
        self,
        project: Callable[..., R],
        is_summed: bool,
        params: Params,
        features: Features,
        rows: RowInputs,
    ) -> R:
        """`project(params, features, rows)` with the classes masked, however those are sharded."""

        def masked(mask: Array | None, params: Params, *rest: Any) -> R:
            return project(
                params if mask is None else params.map_layers(lambda x: x.masked(mask)), *rest
            )

        spec = jax.P() if is_summed else jax.P(*spec_of(rows.scales))
        return partitioned_by_xla(masked, spec, self.mask_for(params.layer), params, features, rows)

    def reduced(
        self,
        projection: BlockedProjection,
        reducer: Reducer,
        params: Params,
        features: Features,
        targets: PyTree,
        bad: Array | None = None,
    ) -> Array:
        """The head's losses, masked, weighted and reduced. They are NaN where `bad`."""
        is_summed = reducer.reduction != "none"

        def scaled(scales: Array) -> Array:
            scales = scales if bad is None else nan_where(scales, bad)
            rows = RowInputs(targets, scales, reducer.kept_or_all())
            project = functools.partial(projection.losses, is_summed)
            losses = self.run(project, is_summed, params, reducer.mask(features), rows)
            return collectives.sum_across(losses, projection.class_axis_name)

        if not is_summed:
            return reducer.reduce(scaled(reducer.ones))
        return reducer.reduce_fused(lambda scale: scaled(reducer.weights_or_ones() * scale))

    def _check_shapes(self, features: Array, kernel: Array, prefix: str) -> None:
        width_axis = int(bool(self.transpose_kernel))
        if kernel.ndim == 2 and features.shape[-1:] == (kernel.shape[width_axis],):
            return
        cures = (
            "(H, V). For a weight of shape (V, H), pass `weight.T` or set `transpose_kernel=True`.",
            "(V, H), as `transpose_kernel` is set.",
        )
        raise ValueError(
            f"`{prefix}features` has shape {features.shape} and `{prefix}kernel` has shape "
            f"{kernel.shape}, but they must be (..., H) and {cures[width_axis]}"
        )

    def _checked_dtype(self) -> Any:
        dtype = jax.dtypes.canonicalize_dtype(self.dtype)
        if dtype not in (*_HALF, jnp.float32, jnp.float64):
            raise ValueError(f"`dtype` must be bfloat16, float16, float32 or float64, not {dtype}.")
        return dtype


def logits_like(features: Features, layer: OutputLayer, axis_name: Any) -> Array:
    """A stand-in for the logits of the whole vocabulary, of which only the type is to be used."""
    shape = (*features.shape[:-1], layer.num_classes * collectives.count(axis_name))
    return jnp.broadcast_to(row_template(features).astype(layer.logit_dtype)[..., None], shape)


def as_block_size(block_size: int | None) -> int | None:
    return None if block_size is None else as_count("block_size", block_size)


def check_axis_names(axis_name: Any, class_axis_name: Any) -> None:
    if set(jax.tree.leaves(axis_name)) & set(jax.tree.leaves(class_axis_name)):
        raise ValueError(
            f"`axis_name={axis_name!r}` and `class_axis_name={class_axis_name!r}` share an axis, "
            "along which no device would have a whole row. Gather the kernel along it first."
        )
