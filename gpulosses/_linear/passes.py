"""The two loops over blocks of examples: for a head's values, and for its gradients."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from gpulosses._categorical.heads import PerClass, RowInputs, scale_rows, sum_rows
from gpulosses._categorical.softmax import Logits, PerRow
from gpulosses._core import collectives
from gpulosses._linear.blocks import BatchBlocks
from gpulosses._linear.layer import Features, OutputLayer

_FLOAT16_LOSS_SCALE = 256


class Weights(NamedTuple):
    """What all examples share. Each head uses some of the last three."""

    layer: OutputLayer
    class_weights: PerClass | None = None
    teacher: OutputLayer | None = None
    beta: Float[Array, ""] | None = None

    def map_layers(self, function: Callable[[OutputLayer], OutputLayer]) -> "Weights":
        teacher = self.teacher and function(self.teacher)
        return self._replace(layer=function(self.layer), teacher=teacher)


class BlockGradient(NamedTuple):
    """A skipped row has 0 in each, or in `factors`.

    Attributes:
        d_products: the scaled losses' gradient, in the dtype of the layer's factors.
        losses: not scaled.
        target_derivatives: of the unscaled losses, with `None` for a constant target.
        factors: what the rows of `d_products` still have to be multiplied by.
        class_derivatives: of the unscaled losses, in the class weights.
    """

    d_products: Logits
    losses: PerRow | None = None
    target_derivatives: PyTree = None
    factors: PerRow | None = None
    class_derivatives: Logits | None = None


class LinearHead(NamedTuple):
    """A loss of one block of features. Both take `(weights, features, rows)`.

    Attributes:
        values: gives the scaled losses, or any other arrays with an entry for each row.
        gradient: gives a `BlockGradient`.
        weighs_classes: whether that has `class_derivatives`.
        sums_along: devices that split the classes, if no autodiff adds up their `d_features`.
    """

    values: Callable[[Weights, Features, RowInputs], PyTree]
    gradient: Callable[[Weights, Features, RowInputs], BlockGradient]
    weighs_classes: bool = False
    sums_along: collectives.AxisName = None


class Gradients(NamedTuple):
    """Of the sum of the scaled losses. `losses` are not scaled, and `None` if the head has none."""

    d_kernel: Array
    d_bias: PerClass | None
    d_class_weights: PerClass | None
    d_features: Features
    d_targets: PyTree
    losses: Any


def values_of(
    head: LinearHead, blocks: BatchBlocks, weights: Weights, features: Features, rows: RowInputs
) -> PyTree:
    """The layers of `weights` must be cast or widened."""

    def of_block(block: tuple[Features, RowInputs]) -> PyTree:
        return head.values(weights, *block)

    # Padding is 0, and so it is not `kept`.
    split = jax.tree.map(blocks.split, (features, rows))
    return jax.tree.map(blocks.join, lax.map(jax.checkpoint(of_block, prevent_cse=False), split))


def gradients_of(
    head: LinearHead,
    blocks: BatchBlocks,
    weights: Weights,
    features: Features,
    rows: RowInputs,
    kernel_dtype: Any,
) -> Gradients:
    """The layers must be cast. Nothing is rounded to float16 yet, as a loss scale may follow."""
    layer, dtype = weights.layer, rows.scales.dtype
    # In float16 the scales would make the logits' gradient underflow. So the head gets a fixed
    # loss scale instead, and the true scales are applied in float32, relative to the largest.
    is_float16 = layer.dtype == jnp.float16
    unit = largest_size(rows.scales) / _FLOAT16_LOSS_SCALE if is_float16 else 1
    # One block needs no sum in float32, which would take twice the memory of the kernel.
    summed_as = kernel_dtype if blocks.is_single and layer.dtype == kernel_dtype else dtype

    def of_block(features: Features, rows: RowInputs) -> Any:
        scales, examples = rows.scales, tuple(range(rows.scales.ndim))
        if is_float16:
            rows = rows._replace(scales=jnp.full_like(scales, _FLOAT16_LOSS_SCALE))
        d_products, losses, derivatives, factors, by_class = head.gradient(weights, features, rows)
        factors = scales / _FLOAT16_LOSS_SCALE if is_float16 else factors
        d_features = layer.multiply(d_products, layer.kernel, (-1, layer.class_axis))
        inputs, d_offsets = features.astype(layer.dtype), d_products.astype(dtype)
        if factors is not None:
            d_features = scale_rows(d_features, factors)
            inputs, d_offsets = scale_rows((inputs, d_offsets), factors / unit)
        inputs = inputs.astype(layer.dtype)
        left, right = (d_products, inputs) if layer.transposed else (inputs, d_products)
        d_kernel = layer.multiply(left, right, (examples, examples), summed_as)
        d_features = collectives.sum_across(d_features, head.sums_along)
        if features.dtype != jnp.float16:
            d_features = d_features.astype(features.dtype)
        d_bias = None if layer.bias is None else sum_rows(d_offsets)
        shared = d_kernel, d_bias, sum_rows(scale_rows(by_class, scales))
        return shared, (d_features, scale_rows(derivatives, scales), losses)

    def step(sums: Any, block: tuple[Features, RowInputs]) -> Any:
        shared, per_example = of_block(*block)
        return jax.tree.map(jnp.add, sums, shared), per_example

    split = jax.tree.map(blocks.split, (features, rows))
    if blocks.is_single:
        sums, per_example = of_block(*jax.tree.map(lambda x: x[0], split))
        per_example = jax.tree.map(lambda x: x[None], per_example)
    else:
        shared = layer.kernel, layer.bias, weights.class_weights if head.weighs_classes else None
        zeros = jax.tree.map(lambda x: jnp.zeros_like(x, dtype), shared)
        sums, per_example = lax.scan(step, zeros, split)
    d_kernel, d_bias = jax.tree.map(lambda x: x * unit, sums[:2]) if is_float16 else sums[:2]
    shared = d_kernel.astype(kernel_dtype), d_bias, sums[2]
    return Gradients._make([*shared, *jax.tree.map(blocks.join, per_example)])


def largest_size(x: Array) -> Float[Array, ""]:
    """Of the finite entries, as a constant. It is 1 if they are all 0."""
    sizes = lax.stop_gradient(jnp.abs(x))
    largest = jnp.max(sizes, initial=0, where=jnp.isfinite(sizes))
    return jnp.where(largest > 0, largest, 1)
