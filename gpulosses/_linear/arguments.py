"""The arguments that the three heads share."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from gpulosses._categorical.soft_cap import as_scalar_option
from gpulosses._core import broadcasts, collectives
from gpulosses._core.arguments import as_count, as_real_array, compute_dtype, fit_to
from gpulosses._core.axes import labelled_rows
from gpulosses._core.compat import matmul_precision
from gpulosses._core.jit import POSITIVE, Range
from gpulosses._core.reduction import Aggregation, Reducer
from gpulosses._core.sharding import row_template
from gpulosses._linear.layer import Features, OutputLayer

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
        default = kernel.dtype if is_half else wide
        dtype = default if self.dtype is None else self._checked_dtype()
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


def labelled_tokens(
    features: Features,
    layer: OutputLayer,
    labels: ArrayLike,
    aggregation: Aggregation,
    ignore_index: ArrayLike | None,
    class_axis_name: collectives.AxisName,
) -> tuple[Reducer, Array, Array]:
    """`labelled_rows` of the logits of the whole vocabulary. `where` masks only tokens."""
    shape = features.shape[:-1]
    if aggregation.where is not None:
        aggregation = aggregation.with_where(fit_to("where", aggregation.where, shape))
    # Only the type of this stand-in for the logits is used.
    template = row_template(features).astype(layer.logit_dtype)[..., None]
    num_classes = layer.num_classes * collectives.count(class_axis_name)
    logits = jnp.broadcast_to(template, (*shape, num_classes))
    return labelled_rows("features @ kernel", logits, labels, -1, aggregation, ignore_index)


def as_block_size(block_size: int | None) -> int | None:
    return None if block_size is None else as_count("block_size", block_size)


def check_axis_names(axis_name: Any, class_axis_name: Any) -> None:
    if set(jax.tree.leaves(axis_name)) & set(jax.tree.leaves(class_axis_name)):
        raise ValueError(
            f"`axis_name={axis_name!r}` and `class_axis_name={class_axis_name!r}` share an axis, "
            "along which no device would have a whole row. Gather the kernel along it first."
        )
