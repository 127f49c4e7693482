"""A projection and its softmax cross-entropy together, without ever holding all the logits."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from gpulosses._categorical.heads import RowInputs
from gpulosses._core import collectives
from gpulosses._core.arguments import as_count, as_real_array, compute_dtype, fit_to
from gpulosses._core.axes import labelled_rows
from gpulosses._core.compat import matmul_precision
from gpulosses._core.dispatch import Implementation
from gpulosses._core.jit import compiled
from gpulosses._core.numerics import nan_where
from gpulosses._core.reduction import Aggregation, AxisName, Reduction
from gpulosses._core.sharding import partitioned_by_xla, row_template, spec_of
from gpulosses._cross_entropy.arguments import OPTION_RANGES, fit_options
from gpulosses._cross_entropy.head import CrossEntropyHead
from gpulosses._linear.projection import BlockedProjection

# Each block also rewrites the kernel's whole gradient, so it needs enough examples to repay that.
_LOGITS_PER_BLOCK, _MIN_BLOCK_SIZE = 2**27, 1024


@compiled("class_axis_name", "block_size", **OPTION_RANGES)
def linear_softmax_cross_entropy(
    features: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    where: ArrayLike | None = None,
    ignore_index: ArrayLike | None = None,
    class_weights: ArrayLike | None = None,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
    class_axis_name: AxisName = None,
    block_size: int | None = None,
    implementation: Implementation = None,
) -> Array:
    """A linear layer and its cross-entropy, without ever holding all the logits.

    The loss is `softmax_cross_entropy_with_integer_labels(features @ kernel + bias, labels)`,
    computed for one block of examples at a time. The logits, and all sums over blocks, are in
    float32 at least.

    A sum or mean and its gradient take three matrix products. With `reduction="none"` or
    `implementation="xla"` they take four.

    Args:
        features: the layer's inputs, of shape `(..., H)`.
        kernel: its weights, of shape `(H, V)`. For an Equinox `Linear`, that is `weight.T`.
        labels: class indices, of shape `(...)`. One outside the classes gives NaN.
        bias: of shape `(V,)`. An entry of -inf rules its class out, unless labels are smoothed
            and its class weight is not 0.
        where: which examples count. It broadcasts to `(...)`.
        ignore_index: masks the examples that have this label.
        class_weights: of shape `(V,)`, 0 or more, as PyTorch's `weight`. A class's weight
            multiplies its `-log p` wherever that appears, under smoothing too, and the label's
            multiplies `z_loss`. `"mean"` then divides by the labels' total weight.
        label_smoothing: the share of the label, from 0 to 1, that is spread evenly over all
            classes.
        z_loss: adds this times `logsumexp(logits)²`. It must be 0 or more.
        weights: multiplies each loss. It broadcasts to the unreduced losses.
        reduction: `"none"`, `"sum"`, `"mean"` over the unmasked weight, or `"mean_over_count"`,
            which ignores the weights in its denominator and so suits those of both signs.
        axis_name: inside `jax.shard_map`, the mesh axis that a sum or mean also covers.
        class_axis_name: inside `jax.shard_map`, the mesh axis over which the columns of `kernel`
            and the entries of `bias` and `class_weights` are sharded. Labels still index the whole
            vocabulary.
        block_size: the most examples in a block. `None` means `max(1024, H / 2, 2**27 / V)`.
        implementation: `"mosaic"` (GPU kernel), `"xla"` (plain JAX), or `None` for the faster.
            `jax.jvp` needs `"xla"`.

    Returns:
        One loss for each example, or a scalar if reduced.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> features, kernel, labels = jnp.ones((2, 3)), jnp.ones((3, 4)), jnp.array([0, 3])
        >>> loss = gpulosses.linear_softmax_cross_entropy(features, kernel, labels, reduction="sum")
        >>> print(f"{loss:.3f}")  # 2 log 4
        2.773
    """
    if set(jax.tree.leaves(axis_name)) & set(jax.tree.leaves(class_axis_name)):
        raise ValueError(
            f"`axis_name={axis_name!r}` and `class_axis_name={class_axis_name!r}` share an axis, "
            "along which no device would have a whole row. Gather the kernel along it first."
        )
    features, kernel, bias, dtype = _operands(features, kernel, bias)
    shape, num_classes = features.shape[:-1], kernel.shape[1]
    where = None if where is None else fit_to("where", where, shape)
    aggregation = Aggregation(where, weights, reduction, axis_name)
    # Only the type of this stand-in for the logits is used.
    logits_shape = (*shape, num_classes * collectives.count(class_axis_name))
    logits = jnp.broadcast_to(row_template(features).astype(dtype)[..., None], logits_shape)
    reducer, labels, bad = labelled_rows(
        "features @ kernel", logits, labels, -1, aggregation, ignore_index
    )
    given = {"class_weights": class_weights, "label_smoothing": label_smoothing, "z_loss": z_loss}
    options, per_class = fit_options(reducer, labels, num_classes, given, class_axis_name)
    if block_size is None:
        block_size = max(_MIN_BLOCK_SIZE, len(kernel) // 2, _LOGITS_PER_BLOCK // num_classes)
    projection = BlockedProjection(
        CrossEntropyHead(implementation, class_axis_name),
        as_count("block_size", block_size),
        matmul_precision(),
        is_summed=reduction != "none",
        allows_jvp=implementation == "xla",
    )

    def scaled(scales: Array) -> Array:
        rows = RowInputs((labels, options), nan_where(scales, bad), reducer.kept_or_all())
        spec = jax.P() if projection.is_summed else jax.P(*spec_of(reducer.ones))
        operands = (kernel, bias, per_class), reducer.mask(features), rows
        losses = partitioned_by_xla(projection, spec, *operands)
        return collectives.sum_across(losses, class_axis_name)

    if reduction == "none":
        return reducer.reduce(scaled(reducer.ones))
    return reducer.reduce_fused(lambda scale: scaled(reducer.weights_or_ones() * scale))


def _operands(
    features: ArrayLike, kernel: ArrayLike, bias: ArrayLike | None
) -> tuple[Array, Array, Array | None, Any]:
    """The operands and the compute dtype. The factors stay in half precision if both were."""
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
    bias = None if bias is None else fit_to("bias", bias, kernel.shape[1:], dtype)
    return features, kernel, bias, dtype
