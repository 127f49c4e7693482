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
from gpulosses._core.blocks import BatchBlocks
from gpulosses._core.numerics import power_of_two_near
from gpulosses._linear.layer import Features, OutputLayer

_FLOAT16_LOSS_SCALE = 256


class Params(NamedTuple):
    """What all examples share. Each head uses some of the last three."""

    layer: OutputLayer
    class_weights: PerClass | None = None
    teacher: OutputLayer | None = None
    beta: Float[Array, ""] | None = None

    def map_layers(self, function: Callable[[OutputLayer], OutputLayer]) -> "Params":
        teacher = self.teacher and function(self.teacher)
        return self._replace(layer=function(self.layer), teacher=teacher)


class BlockGradient(NamedTuple):
    """A skipped row has 0 in each, or in `factors`.

    Attributes:
        d_products: the scaled losses' gradient. The loop rounds it, unless the head has.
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
    """A loss of one block of features. Both take `(params, features, rows)`.

    Attributes:
        values: gives the scaled losses, or any other arrays with an entry for each row.
        gradient: gives a `BlockGradient`.
        weighs_classes: whether that has `class_derivatives`.
        sums_along: devices that split the classes, if no autodiff adds up their `d_features`.
    """

    values: Callable[[Params, Features, RowInputs], PyTree]
    gradient: Callable[[Params, Features, RowInputs], BlockGradient]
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

    @property
    def by_class(self) -> PyTree:
        return self.d_kernel, self.d_bias, self.d_class_weights

    @property
    def by_example(self) -> PyTree:
        return self.d_features, self.d_targets, self.losses


def values_of(
    head: LinearHead, blocks: BatchBlocks, params: Params, features: Features, rows: RowInputs
) -> PyTree:
    """The layers of `params` must be cast or widened."""

    def of_block(block: tuple[Features, RowInputs]) -> PyTree:
        return head.values(params, *block)

    # Padding is 0, and so it is not `kept`.
    split = jax.tree.map(blocks.split, (features, rows))
    return jax.tree.map(blocks.join, lax.map(jax.checkpoint(of_block, prevent_cse=False), split))


def gradients_of(
    head: LinearHead,
    blocks: BatchBlocks,
    params: Params,
    features: Features,
    rows: RowInputs,
    kernel_dtype: Any,
) -> Gradients:
    """The layers must be cast. Nothing is rounded to float16 yet, as a loss scale may follow."""
    layer, dtype = params.layer, rows.scales.dtype
    # In float16 the scales would make the logits' gradient underflow. So the head gets a fixed
    # loss scale instead, and the true scales are applied in float32, relative to the largest.
    is_float16 = layer.dtype == jnp.float16
    unit = _largest_size(rows.scales) / _FLOAT16_LOSS_SCALE if is_float16 else 1
    # One block needs no sum in float32, which would take twice the memory of the kernel.
    summed_as = kernel_dtype if blocks.is_single and layer.dtype == kernel_dtype else dtype

    def of_block(features: Features, rows: RowInputs) -> Any:
        scales, examples = rows.scales, tuple(range(rows.scales.ndim))
        if is_float16:
            rows = rows._replace(scales=jnp.full_like(scales, _FLOAT16_LOSS_SCALE))
        d_products, losses, derivatives, factors, by_class = head.gradient(params, features, rows)
        growth = None  # Of this block's largest factor, over `unit`.
        if is_float16:
            factors = scales / _FLOAT16_LOSS_SCALE
        if is_float16 and d_products.dtype != jnp.float16:
            d_products, sizes = _within_float16(d_products)
            factors = sizes * scales / _FLOAT16_LOSS_SCALE
            growth = _largest_size(factors) / unit
        d_products = d_products.astype(layer.dtype)
        d_features = layer.features_gradient(d_products)
        inputs, d_offsets = features.astype(layer.dtype), d_products.astype(dtype)
        if factors is not None:
            d_features = scale_rows(d_features, factors)
            d_offsets = scale_rows(d_offsets, factors / unit)
            relative = factors / (unit if growth is None else unit * growth)
            inputs = scale_rows(inputs, relative).astype(layer.dtype)
        left, right = (d_products, inputs) if layer.transposed else (inputs, d_products)
        d_kernel = layer.multiply(left, right, (examples, examples), summed_as)
        d_kernel = d_kernel if growth is None else d_kernel * growth
        d_features = collectives.sum_across(d_features, head.sums_along)
        if features.dtype != jnp.float16:
            d_features = d_features.astype(features.dtype)
        d_bias = None if layer.bias is None else sum_rows(d_offsets)
        terms = d_kernel, d_bias, sum_rows(scale_rows(by_class, scales))
        return terms, (d_features, scale_rows(derivatives, scales), losses)

    def step(sums: Any, block: tuple[Features, RowInputs]) -> Any:
        terms, per_example = of_block(*block)
        return jax.tree.map(jnp.add, sums, terms), per_example

    split = jax.tree.map(blocks.split, (features, rows))
    if blocks.is_single:
        sums, per_example = of_block(*jax.tree.map(lambda x: x[0], split))
        per_example = jax.tree.map(lambda x: x[None], per_example)
    else:
        like = layer.kernel, layer.bias, params.class_weights if head.weighs_classes else None
        zeros = jax.tree.map(lambda x: jnp.zeros_like(x, dtype), like)
        sums, per_example = lax.scan(step, zeros, split)
    d_kernel, d_bias, d_class_weights = sums
    if is_float16:
        d_kernel, d_bias = jax.tree.map(lambda x: x * unit, (d_kernel, d_bias))
    by_class = d_kernel.astype(kernel_dtype), d_bias, d_class_weights
    return Gradients._make([*by_class, *jax.tree.map(blocks.join, per_example)])


def _within_float16(d_products: Logits) -> tuple[Logits, PerRow]:
    """Rows that reach about the loss scale, and what they were divided by.

    Only the cross-entropy's gradient is bounded, and only with no temperature.
    """
    largest = jnp.max(jnp.abs(lax.stop_gradient(d_products)), axis=-1)
    largest = jnp.where(jnp.isfinite(largest) & (largest > 0), largest, _largest_size(largest))
    sizes = power_of_two_near(largest / _FLOAT16_LOSS_SCALE)
    return scale_rows(d_products, 1 / sizes), sizes


def _largest_size(x: Array) -> Float[Array, ""]:
    """Of the finite entries, as a constant. It is 1 if they are all 0."""
    sizes = lax.stop_gradient(jnp.abs(x))
    largest = jnp.max(sizes, initial=0, where=jnp.isfinite(sizes))
    return jnp.where(largest > 0, largest, 1)
