"""A projection and its softmax cross-entropy together: the arguments, and their sharding."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from gpulosses._categorical.cross_entropy import fit_options, unless_zero
from gpulosses._categorical.cross_entropy_rows import SKIPPED
from gpulosses._categorical.linear_blocks import Batch, Sweep
from gpulosses._core import devices
from gpulosses._core.axes import labelled_rows
from gpulosses._core.devices import AxisName, sum_across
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
from gpulosses._core.meshes import explicit_mesh, on_each_shard, spec_of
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
    features, kernel, bias, dtype = _operands(features, kernel, bias)
    shape, num_classes = features.shape[:-1], kernel.shape[1]
    where = None if where is None else fit("where", where, shape, bool)
    # The logits are never made. This has their type.
    logits_shape = (*shape, num_classes * devices.count(class_axis_name))
    template = jnp.broadcast_to(features.sum(-1, dtype, keepdims=True), logits_shape)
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
        return _on_explicit_shards(sweep, kernel, bias, batch)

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


def _on_explicit_shards(sweep: Sweep, kernel: Array, bias: Array | None, batch: Batch) -> Array:
    """The types say where the examples and the classes are, so each device can take its own."""
    mesh = explicit_mesh(kernel, bias, batch)
    if mesh is None:
        return sweep(kernel, bias, batch)
    examples = spec_of(batch.features)[:-1]
    example_axes = tuple(jax.tree.leaves(examples))
    # A weight that is sharded along the batch's axes is gathered, as in any layer.
    class_axes = tuple(a for a in jax.tree.leaves(spec_of(kernel)[1]) if a not in example_axes)
    if class_axes and sweep.class_axis_name is not None:
        raise ValueError("With `class_axis_name`, the kernel cannot be sharded further by class.")
    sweep = dataclasses.replace(sweep, class_axis_name=class_axes or sweep.class_axis_name)

    def on_device(*arguments: Any) -> Array:
        return sum_across(sweep(*arguments), example_axes if sweep.is_summed else None)

    specs = jax.P(None, class_axes), jax.P(class_axes), jax.P(*examples)
    result_spec = jax.P() if sweep.is_summed else jax.P(*examples)
    return on_each_shard(on_device, mesh, specs, result_spec)(kernel, bias, batch)
