"""A divergence between two language-model heads, without ever holding all the logits of either."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from gpulosses._categorical.soft_cap import as_scalar_option
from gpulosses._core import broadcasts
from gpulosses._core.dispatch import Implementation
from gpulosses._core.jit import FRACTION, POSITIVE, compiled
from gpulosses._core.reduction import Aggregation, AxisName, Reducer, Reduction
from gpulosses._core.sharding import row_template, sharded_with
from gpulosses._linear import heads
from gpulosses._linear.arguments import (
    LAYER_RANGES,
    STATIC,
    LayerOptions,
    as_block_size,
    check_axis_names,
)
from gpulosses._linear.calls import reduced_losses
from gpulosses._linear.layer import Features, OutputLayer
from gpulosses._linear.passes import Params
from gpulosses._linear.projection import BlockedProjection, Fusion

# The second kernel indexes a block, with its padding, in 32 bits.
_FUSION = Fusion("distillation", bytes_per_logit=10, min_block_size=2048, max_logits=2**31 - 2**24)


@compiled(*STATIC, **LAYER_RANGES, beta=FRACTION._replace(static=[0, 1]), teacher_soft_cap=POSITIVE)
@broadcasts.refused()
def linear_distillation_loss(
    features: ArrayLike,
    kernel: ArrayLike,
    teacher_features: ArrayLike,
    teacher_kernel: ArrayLike,
    *,
    beta: ArrayLike = 0.0,
    bias: ArrayLike | None = None,
    soft_cap: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    transpose_kernel: bool = False,
    class_mask: ArrayLike | None = None,
    dtype: Any = None,
    teacher_bias: ArrayLike | None = None,
    teacher_soft_cap: ArrayLike | None = None,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
    class_axis_name: AxisName = None,
    block_size: int | None = None,
    implementation: Implementation = None,
) -> Array:
    """How far a student's distribution is from a teacher's, without ever holding all the logits.

    Each has `logits = soft_cap * tanh((features @ kernel + bias) / soft_cap) / temperature`. With S
    and T their softmaxes, the loss is `KL(T‖S)` at `beta=0` and `KL(S‖T)` at `beta=1`. Between
    those it is `β KL(T‖M) + (1 - β) KL(S‖M)`, with `M = β T + (1 - β) S`, which tends to 0 at both
    ends. There is no factor of `temperature²`.

    The teacher is a constant: its features, kernel and bias get gradient 0.

    Args:
        features: the student layer's inputs, of shape `(..., H)`.
        kernel: its weights, of shape `(H, V)`, or `(V, H)` with `transpose_kernel`.
        teacher_features: likewise, with any width in place of H.
        teacher_kernel: likewise. Options apply to both layers, unless the teacher has its own.
        beta: from 0 to 1. At 0.5 the loss is the Jensen-Shannon divergence.
        bias: the student's, of shape `(V,)`.
        soft_cap: a positive number, or `None`. It lifts a `bias` of -inf, but not `class_mask`.
        temperature: a positive number.
        transpose_kernel: true for a tied embedding or an Equinox `Linear`. It saves a copy.
        class_mask: of shape `(V,)`, false for a class to rule out, such as padding.
        dtype: what the features and the kernel are rounded to for the products, as in Flax. Their
            gradients keep their own dtypes.
        teacher_bias: of shape `(V,)`.
        teacher_soft_cap: the teacher's cap, if it is not `soft_cap`. `math.inf` means none.
        where: which examples count. It broadcasts to `(...)`.
        weights: multiplies each loss. It broadcasts to the unreduced losses.
        reduction: `"none"`, `"sum"`, `"mean"` over the unmasked weight, or `"mean_over_count"`,
            which ignores the weights in its denominator and so suits those of both signs.
        axis_name: inside `jax.shard_map`, the mesh axis that a sum or mean also covers.
        class_axis_name: inside `jax.shard_map`, the mesh axis over which the classes of the
            weights and of `class_mask` are sharded.
        block_size: the most examples in a block. `None` picks one that is fast.
        implementation: `"mosaic"` (GPU kernel), `"xla"` (plain JAX), or `None` for the faster.
            `jax.jvp` needs `"xla"`.

    Returns:
        One loss for each example, or a scalar if reduced.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> student = jnp.ones((1, 2)), jnp.zeros((2, 2))
        >>> teacher = jnp.ones((1, 1)), jnp.log(jnp.array([[3.0, 1.0]]))
        >>> loss = gpulosses.linear_distillation_loss(*student, *teacher, reduction="mean")
        >>> print(f"{loss:.3f}")  # 3/4 log(3/2) + 1/4 log(1/2)
        0.131

    References:
        Hinton, Vinyals and Dean, *Distilling the Knowledge in a Neural Network*, 2015.
        <https://arxiv.org/abs/1503.02531>

        Agarwal and others, *On-Policy Distillation of Language Models: Learning from Self-Generated
        Mistakes*, 2024. <https://arxiv.org/abs/2306.13649>
    """
    check_axis_names(axis_name, class_axis_name)
    options = LayerOptions(soft_cap, temperature, transpose_kernel, class_mask, dtype)
    features, layer = options.layer(features, kernel, bias)
    constants = jax.tree.map(lax.stop_gradient, (teacher_features, teacher_kernel, teacher_bias))
    cap = as_scalar_option("teacher_soft_cap", teacher_soft_cap, layer.logit_dtype)
    own = options if cap is None else options._replace(soft_cap=cap)
    teacher_features, teacher = own.layer(*constants, prefix="teacher_")
    _check_alike(features, layer, teacher_features, teacher)
    if layer.logit_dtype != teacher.logit_dtype:
        layer, teacher = map(_in_float64, (layer, teacher))
    template = sharded_with(row_template(features), row_template(teacher_features))
    aggregation = Aggregation(where, weights, reduction, axis_name)
    reducer = Reducer(template.astype(layer.logit_dtype), aggregation)
    fixed = int(beta) if isinstance(beta, int | float) else None
    traced = None if fixed is not None else as_scalar_option("beta", beta, layer.logit_dtype)
    projection = BlockedProjection(
        heads.distillation(fixed, class_axis_name),
        _FUSION._replace(options=(fixed,)),
        as_block_size(block_size),
        implementation,
        class_axis_name,
    )
    params = Params(layer, teacher=teacher, beta=traced)
    targets = reducer.mask(teacher_features)
    return reduced_losses(projection, reducer, options.mask_for(layer), params, features, targets)


def _check_alike(
    features: Features, layer: OutputLayer, teacher_features: Features, teacher: OutputLayer
) -> None:
    if features.shape[:-1] != teacher_features.shape[:-1]:
        raise ValueError(
            f"`features` has shape {features.shape} and `teacher_features` has shape "
            f"{teacher_features.shape}. They may differ only in their last axis."
        )
    if layer.num_classes != teacher.num_classes:
        raise ValueError(
            f"`kernel` has {layer.num_classes} classes and `teacher_kernel` has "
            f"{teacher.num_classes}. Give them one vocabulary, by slicing off any padding."
        )
    if layer.num_classes == 0:
        raise ValueError(f"`kernel` has shape {layer.kernel.shape}: it is empty, with no class.")


def _in_float64(layer: OutputLayer) -> OutputLayer:
    wide = jnp.dtype(jnp.float64)
    return jax.tree.map(lambda x: x.astype(wide), layer).replace(dtype=wide)
