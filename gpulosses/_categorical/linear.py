"""A projection and its softmax cross-entropy together, without ever holding all the logits."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from gpulosses._categorical.cross_entropy import fit_options, unless_zero
from gpulosses._categorical.cross_entropy_rows import SKIPPED
from gpulosses._categorical.linear_blocks import Batch, Sweep
from gpulosses._core import devices
from gpulosses._core.axes import labelled_rows
from gpulosses._core.devices import AxisName
from gpulosses._core.dispatch import Implementation
from gpulosses._core.entry import FRACTION, NON_NEGATIVE, compiled
from gpulosses._core.examples import Reduction
from gpulosses._core.inputs import (
    as_count,
    as_real_array,
    compute_dtype,
    fit,
    matmul_precision,
)
from gpulosses._core.meshes import partitioned_by_xla, row_template, spec_of
from gpulosses._core.numerics import poison

# Each block also rewrites the kernel's whole gradient, which only tall blocks outweigh.
_LOGITS_PER_BLOCK, _FEWEST_PER_BLOCK = 2**27, 1024


def linear_softmax_cross_entropy(
    features: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    where: ArrayLike | None = None,
    ignore_index: ArrayLike | None = None,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
    class_axis_name: AxisName = None,
    block_size: int | None = None,
    implementation: Implementation = None,
) -> Array:
    """`softmax_cross_entropy_with_integer_labels(features @ kernel + bias, labels)`.

    It never holds more than a block of the logits. They, and all sums over blocks, are in float32.
    A sum or mean and its gradient take three matrix products, and `reduction="none"` takes four.

    Args:
        features: of shape `(..., H)`.
        kernel: of shape `(H, V)`. For an Equinox `Linear`, that is `weight.T`.
        labels: class indices, of shape `(...)`.
        bias: of shape `(V,)`. An entry of -inf rules its class out, unless labels are smoothed.
        where: which examples count.
        ignore_index: as for the loss on logits, as are `label_smoothing`, `z_loss`, `weights`,
            `reduction` and `axis_name`.
        class_axis_name: inside `jax.shard_map`, the axis of devices among which the columns of
            `kernel` and `bias` are shared out. Labels still index the whole vocabulary.
        block_size: the most examples in a block. By default, 1,024, H / 2 or 2^27 / V, whichever
            is largest.
        implementation: `"xla"`, which allows forward mode, `"mosaic"`, or `None` for the fastest.

    Examples:
        >>> import gpulosses, numpy as np
        >>> loss = gpulosses.linear_softmax_cross_entropy(np.ones((5, 3)), np.ones((3, 2)), [0] * 5)
        >>> print(f"{loss.mean():.6f}")
        0.693147
    """
    extras = ignore_index, unless_zero(label_smoothing), unless_zero(z_loss), weights
    static = reduction, axis_name, class_axis_name, block_size, implementation
    return _linear(features, kernel, labels, bias, where, *extras, *static)


@compiled("class_axis_name", "block_size", label_smoothing=FRACTION, z_loss=NON_NEGATIVE)
def _linear(
    features: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    bias: ArrayLike | None,
    where: ArrayLike | None,
    ignore_index: ArrayLike | None,
    label_smoothing: ArrayLike | None,
    z_loss: ArrayLike | None,
    weights: ArrayLike | None,
    reduction: Reduction,
    axis_name: AxisName,
    class_axis_name: AxisName,
    block_size: int | None,
    implementation: Implementation,
) -> Array:
    if set(jax.tree.leaves(axis_name)) & set(jax.tree.leaves(class_axis_name)):
        raise ValueError(
            f"`axis_name={axis_name!r}` and `class_axis_name={class_axis_name!r}` share an axis, "
            "along which no device would have a whole row. Gather the kernel along it first."
        )
    features, kernel, bias, dtype = _operands(features, kernel, bias)
    shape, num_classes = features.shape[:-1], kernel.shape[1]
    where = None if where is None else fit("where", where, shape, bool)
    # The logits are never made. This has their type.
    logits_shape = (*shape, num_classes * devices.count(class_axis_name))
    template = jnp.broadcast_to(row_template(features).astype(dtype)[..., None], logits_shape)
    rows, labels, bad = labelled_rows(
        "features @ kernel",
        template,
        labels,
        -1,
        where,
        weights,
        reduction,
        axis_name,
        ignore_index,
    )
    labels = rows.hide(labels, SKIPPED)
    if block_size is None:
        block_size = max(_FEWEST_PER_BLOCK, len(kernel) // 2, _LOGITS_PER_BLOCK // num_classes)
    block_size, is_summed = as_count("block_size", block_size), reduction != "none"
    sweep = Sweep(implementation, matmul_precision(), is_summed, block_size, class_axis_name)

    def scaled(scales: Array) -> Array:
        options = fit_options(rows.ones, label_smoothing, z_loss)
        batch = Batch(rows.hide(features), labels, poison(scales, bad), options)
        result_spec = jax.P() if is_summed else jax.P(*spec_of(rows.ones))
        return partitioned_by_xla(sweep, result_spec, kernel, bias, batch)

    return rows.reduce_with(scaled) if is_summed else rows.reduce(scaled(rows.ones))


def _operands(
    features: ArrayLike, kernel: ArrayLike, bias: ArrayLike | None
) -> tuple[Array, Array, Array | None, Any]:
    """The factors in one dtype, which is half precision if both were, and the compute dtype."""
    features, kernel = as_real_array("features", features), as_real_array("kernel", kernel)
    if kernel.ndim != 2 or features.shape[-1:] != kernel.shape[:1]:
        raise ValueError(
            f"`features` has shape {features.shape} and `kernel` has shape {kernel.shape}, but "
            "they must be (..., H) and (H, V). For a weight of shape (V, H), pass `weight.T`."
        )
    biases = [] if bias is None else [as_real_array("bias", bias)]
    dtype = compute_dtype(features, kernel, *biases)
    is_half = features.dtype == kernel.dtype and kernel.dtype in (jnp.bfloat16, jnp.float16)
    if not (is_half and dtype == jnp.float32):
        features, kernel = features.astype(dtype), kernel.astype(dtype)
    return (
        features,
        kernel,
        None if bias is None else fit("bias", bias, kernel.shape[1:], dtype),
        dtype,
    )
