"""Goes through the examples of the linear cross-entropy a block at a time, with its custom VJP."""

import dataclasses
import itertools
import math
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from gpulosses._categorical.cross_entropy import scaled_losses
from gpulosses._categorical.cross_entropy_rows import SKIPPED, Evaluator, Options
from gpulosses._core.derivatives import vary_with
from gpulosses._core.devices import AxisName, sum_across
from gpulosses._core.dispatch import Implementation
from gpulosses._core.inputs import compute_dtype
from gpulosses._core.numerics import times

_FLOAT16_LIFT = 256


class Batch(NamedTuple):
    features: Float[Array, "*examples H"]
    labels: Int[Array, "*examples"]
    scales: Float[Array, "*examples"]
    options: Options


class _Tiling:
    """Deals the examples out in turn to equal blocks, which keep their axes.

    However the batch is sharded, each device then has its part of every block.
    """

    def __init__(self, shape: tuple[int, ...], most: int) -> None:
        sizes = list(shape)
        while (total := math.prod(sizes)) > most:
            longest = max(sizes)
            sizes[sizes.index(longest)] = max(-(-longest // 2), most // (total // longest))
        self._shape = shape
        self._counts = [-(-length // size) for length, size in zip(shape, sizes, strict=True)]
        self._sizes = list(map(_least_size, shape, self._counts, sizes))

    def split(self, x: Array, fill: int) -> Array:
        """To `(blocks, *examples, ...)`, with `fill` as padding."""
        rank, pairs = len(self._shape), list(zip(self._sizes, self._counts, strict=True))
        rest = x.shape[rank:]
        padded = (*map(math.prod, pairs), *rest)
        padding = [(0, new - old, 0) for new, old in zip(padded, x.shape, strict=True)]
        x = lax.pad(x, jnp.asarray(fill, x.dtype), padding)
        x = x.reshape((*itertools.chain(*pairs), *rest))
        x = jnp.moveaxis(x, range(1, 2 * rank, 2), range(rank))
        return x.reshape(math.prod(self._counts), *self._sizes, *rest)

    def join(self, losses: Array) -> Array:
        rank = len(self._shape)
        losses = losses.reshape((*self._counts, *self._sizes))
        losses = jnp.moveaxis(losses, range(rank), range(1, 2 * rank, 2))
        padded = losses.reshape(tuple(map(operator.mul, self._sizes, self._counts)))
        return padded[tuple(map(slice, self._shape))]


def _least_size(length: int, count: int, most: int) -> int:
    multiple = 8 if most >= 256 and count > 1 else 1  # Tensor cores work in multiples of 8.
    return min(most, multiple * -(-length // (multiple * count)))


@dataclasses.dataclass(frozen=True)
class Sweep:
    """Call it for the scaled losses of a batch, or for their sum."""

    implementation: Implementation
    precision: str
    is_summed: bool
    block_size: int
    class_axis_name: AxisName

    def __call__(self, kernel: Array, bias: Array | None, batch: Batch) -> Array:
        tiling = _Tiling(batch.labels.shape, self.block_size)
        blocks = jax.tree.map(lambda x: tiling.split(x, SKIPPED if x is batch.labels else 0), batch)
        arguments = kernel, bias, blocks
        arguments = jax.tree.map(lambda x: vary_with(x, *jax.tree.leaves(arguments)), arguments)
        losses = (_by_autodiff if self.implementation == "xla" else _loss)(self, *arguments)
        # With the classes on several devices, `Evaluator` gives the losses to one of them.
        return sum_across(losses if self.is_summed else tiling.join(losses), self.class_axis_name)

    def evaluator(self, gradient_dtype: Any, in_one_pass: bool) -> Evaluator:
        return Evaluator(self.implementation, gradient_dtype, in_one_pass, self.class_axis_name)

    def multiply(self, left: Array, right: Array, axes: Any = 1) -> Array:
        dtype = compute_dtype(left, right)
        return jnp.tensordot(
            left, right, axes, precision=self.precision, preferred_element_type=dtype
        )

    def logits(self, kernel: Array, bias: Array | None, block: Batch) -> Array:
        product = self.multiply(block.features.astype(kernel.dtype), kernel)
        return product if bias is None else product + jnp.broadcast_to(bias, product.shape)

    def losses(self, kernel: Array, bias: Array | None, blocks: Batch) -> Array:
        def of_block(block: Batch) -> Array:
            evaluator = self.evaluator(block.scales.dtype, in_one_pass=False)
            return scaled_losses(evaluator, self.logits(kernel, bias, block), *block[1:])

        losses = lax.map(jax.checkpoint(of_block, prevent_cse=False), blocks)
        return jnp.sum(losses) if self.is_summed else losses

    def gradients(self, kernel: Array, bias: Array | None, blocks: Batch) -> tuple[Array, Any]:
        """The sum of the scaled losses, and its gradient, which is not yet rounded to float16."""
        dtype, is_float16 = blocks.scales.dtype, kernel.dtype == jnp.float16
        evaluator = self.evaluator(kernel.dtype, in_one_pass=True)
        # In float16 the scales would make the logits' gradient underflow. So that is lifted
        # instead, and the scales are applied in float32, relative to the largest.
        sizes = lax.stop_gradient(jnp.abs(blocks.scales))
        unit = jnp.max(sizes, initial=0, where=jnp.isfinite(sizes))
        unit = jnp.where(unit > 0, unit, 1)

        def step(sums: Any, block: Batch) -> Any:
            features, labels, scales, options = block
            lifts = jnp.full_like(scales, _FLOAT16_LIFT) if is_float16 else scales
            logits = self.logits(kernel, bias, block)
            losses, option_slopes, d_logits = evaluator(logits, labels, lifts, options)
            d_features, d_offsets = self.multiply(d_logits, kernel.T), d_logits.astype(dtype)
            if is_float16:
                d_features *= scales[..., None] / _FLOAT16_LIFT
                shares = scales[..., None] / unit
                features = (features.astype(dtype) * shares).astype(kernel.dtype)
                d_offsets *= shares
            else:
                d_features = d_features.astype(kernel.dtype)
            examples = tuple(range(labels.ndim))
            d_bias = None if bias is None else jnp.sum(d_offsets, examples)
            d_kernel = self.multiply(features, d_logits, (examples, examples))
            sums = jax.tree.map(jnp.add, sums, (d_kernel, d_bias))
            return sums, (d_features, losses, jax.tree.map(lambda x: scales * x, option_slopes))

        zeros = jax.tree.map(lambda x: jnp.zeros_like(x, dtype), (kernel, bias))
        sums, (d_features, losses, d_options) = lax.scan(step, zeros, blocks)
        if is_float16:
            sums = jax.tree.map(lambda x: x * (unit / _FLOAT16_LIFT), sums)
        return jnp.sum(times(blocks.scales, losses)), (*sums, (d_features, losses, d_options))


def _by_autodiff(sweep: Sweep, kernel: Array, bias: Array | None, blocks: Batch) -> Array:
    """Allows forward mode. The kernel is widened first, so that its gradient is summed wide."""
    return sweep.losses(kernel.astype(blocks.scales.dtype), bias, blocks)


def _forward(sweep: Sweep, *arguments: Any) -> tuple[Array, Any]:
    """A sum's gradient is known up to a factor, so it is found while each block is at hand."""
    if not sweep.is_summed:
        return sweep.losses(*arguments), (arguments, None)
    value, gradient = sweep.gradients(*arguments)
    return value, (arguments, gradient)


def _backward(sweep: Sweep, saved: Any, cotangent: Array) -> Any:
    (kernel, bias, blocks), gradient = saved
    if gradient is None:
        _, gradient = sweep.gradients(
            kernel, bias, blocks._replace(scales=blocks.scales * cotangent)
        )
    else:
        factor = jnp.where(jnp.any(blocks.labels != SKIPPED), cotangent, 0)
        gradient = jax.tree.map(lambda x: x.astype(factor.dtype) * factor, gradient)
    d_kernel, d_bias, (d_features, d_scales, d_options) = gradient
    d_scales = d_scales if sweep.is_summed else d_scales * cotangent
    d_blocks = Batch(d_features.astype(kernel.dtype), None, d_scales, d_options)  # pyright: ignore
    return d_kernel.astype(kernel.dtype), d_bias, d_blocks


_loss = jax.custom_vjp(Sweep.losses, nondiff_argnums=(0,))
_loss.defvjp(_forward, _backward)
