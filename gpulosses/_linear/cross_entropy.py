"""A projection and its softmax cross-entropy together, without ever holding all the logits."""

from typing import Any

from jaxtyping import Array, ArrayLike

from gpulosses._core.dispatch import Implementation, Need
from gpulosses._core.jit import compiled
from gpulosses._core.reduction import Aggregation, AxisName, Reduction
from gpulosses._cross_entropy.arguments import OPTION_RANGES, fit_options, smoothed_over
from gpulosses._cross_entropy.head import CrossEntropyHead
from gpulosses._linear import heads
from gpulosses._linear.arguments import (
    LAYER_RANGES,
    STATIC,
    LayerOptions,
    as_block_size,
    check_axis_names,
    labelled_tokens,
)
from gpulosses._linear.calls import reduced_losses
from gpulosses._linear.passes import Params
from gpulosses._linear.projection import BlockedProjection, Fusion


@compiled(*STATIC, **OPTION_RANGES | LAYER_RANGES)
def linear_softmax_cross_entropy(
    features: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    soft_cap: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    transpose_kernel: bool = False,
    class_mask: ArrayLike | None = None,
    dtype: Any = None,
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

    The loss is `-log softmax(logits)[label]`, with
    `logits = soft_cap * tanh((features @ kernel + bias) / soft_cap) / temperature`, computed for
    one block of examples at a time. The logits and all sums over blocks are in float32 at least.

    A sum or mean and its gradient take three matrix products. With `reduction="none"` or
    `implementation="xla"` they take four.

    Args:
        features: the layer's inputs, of shape `(..., H)`.
        kernel: its weights, of shape `(H, V)`, or `(V, H)` with `transpose_kernel`.
        labels: class indices, of shape `(...)`. One outside the classes gives NaN.
        bias: of shape `(V,)`.
        soft_cap: a positive number, or `None`. It lifts a `bias` of -inf, but not `class_mask`.
        temperature: a positive number.
        transpose_kernel: true for a tied embedding or an Equinox `Linear`. It saves a copy.
        class_mask: of shape `(V,)`, false for a class to rule out, such as padding. Smoothing
            leaves it out too, and a label on it gives inf.
        dtype: what the features and the kernel are rounded to for the products, as in Flax. Their
            gradients keep their own dtypes.
        where: which examples count. It broadcasts to `(...)`.
        ignore_index: masks the examples that have this label.
        class_weights: of shape `(V,)`, 0 or more, as PyTorch's `weight`. A class's weight
            multiplies its `-log p` wherever that appears, under smoothing too, and the label's
            multiplies `z_loss`. `"mean"` then divides by the labels' total weight.
        label_smoothing: the share of the label, from 0 to 1, that is spread evenly over all
            unmasked classes.
        z_loss: adds this times `logsumexp(logits)²`. It must be 0 or more.
        weights: multiplies each loss. It broadcasts to the unreduced losses.
        reduction: `"none"`, `"sum"`, `"mean"` over the unmasked weight, or `"mean_over_count"`,
            which ignores the weights in its denominator and so suits those of both signs.
        axis_name: inside `jax.shard_map`, the mesh axis that a sum or mean also covers.
        class_axis_name: inside `jax.shard_map`, the mesh axis over which the classes of `kernel`
            and the entries of `bias`, `class_mask` and `class_weights` are sharded. Labels still
            index the whole vocabulary.
        block_size: the most examples in a block. `None` picks one that is fast.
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
    check_axis_names(axis_name, class_axis_name)
    layer_options = LayerOptions(soft_cap, temperature, transpose_kernel, class_mask, dtype)
    features, layer = layer_options.layer(features, kernel, bias)
    aggregation = Aggregation(where, weights, reduction, axis_name)
    reducer, labels, bad = labelled_tokens(
        features, layer, labels, aggregation, ignore_index, class_axis_name
    )
    given = {"class_weights": class_weights, "label_smoothing": label_smoothing, "z_loss": z_loss}
    options, per_class = fit_options(reducer, labels, layer.num_classes, given, class_axis_name)
    weighs_classes = per_class is not None
    if (mask := layer_options.mask_for(layer)) is not None:
        options, per_class = smoothed_over(mask, options, per_class, class_axis_name)
    is_plain = soft_cap is None and not weighs_classes
    otherwise = "the fused kernel smooths labels only without a cap and class weights"
    fits = Need(options.smoothing is None or is_plain, otherwise)
    projection = BlockedProjection(
        heads.on_logits(CrossEntropyHead(implementation, class_axis_name), weighs_classes),
        Fusion("cross_entropy", needs=[fits], has_other_kernel=True),
        as_block_size(block_size),
        implementation,
        class_axis_name,
    )
    params = Params(layer, per_class)
    return reduced_losses(projection, reducer, mask, params, features, (labels, options), bad)
