"""Runs a function on each tile of a layer's logits, and combines what it gives for the tiles."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from gpulosses._categorical.soft_cap import MAX_LOW_CAP, capped_in_a_kernel
from gpulosses._categorical.softmax import PerRow
from gpulosses._core import collectives
from gpulosses._core.numerics import nan_where
from gpulosses._linear.layer import Features, OutputLayer
from gpulosses._mosaic import products

ByTile = Float[Array, "tiles rows"]


class Classes(NamedTuple):
    """This device's part of the vocabulary, which has `size` classes before it is padded."""

    size: int
    total: int
    axis_name: collectives.AxisName

    @property
    def first(self) -> Array | int:
        return collectives.index(self.axis_name) * self.size

    def is_real(self) -> Bool[Array, " size"]:
        return self.first + jnp.arange(self.size, dtype=jnp.int32) < self.total

    def local(self, labels: Array) -> Array:
        """Counted from this device's first class. Another device's label is -1."""
        labels = labels.astype(jnp.int32) - self.first
        return jnp.where((labels >= 0) & (labels < self.size), labels, -1)

    def sum(self, x: ByTile) -> PerRow:
        return collectives.sum_across(jnp.sum(x, axis=0), self.axis_name)

    def max(self, x: ByTile) -> PerRow:
        """It is NaN if no class is possible."""
        top = collectives.max_across(jnp.max(x, axis=0), self.axis_name)
        return nan_where(top, top == -jnp.inf)


class Tile(NamedTuple):
    """One row of a tile of logits, and the options that made them."""

    logits: Array
    soft_cap: Array | None
    temperature: Array | None

    def pull_back(self, d_logits: Array) -> Array:
        """To the gradient in the products, in bfloat16."""
        if self.temperature is not None:
            d_logits *= 1 / self.temperature
        if self.soft_cap is not None:
            # From the logits, as there are no registers to keep the cap's own derivative in.
            rate = (1 if self.temperature is None else self.temperature) / self.soft_cap
            tanh = self.logits * jnp.maximum(rate, 1e-30)  # A masked logit must stay -inf.
            d_logits *= jnp.maximum(1 - tanh * tanh, 0)
        return d_logits.astype(jnp.bfloat16)


def map_logits(
    name: str,
    epilogue: Callable[[Tile, Array, Any, Any], PyTree],
    layer: OutputLayer,
    classes: Classes,
    features: Features,
    per_row: PyTree = None,
    per_class: PyTree = None,
) -> PyTree:
    """As `products.map_tiles`, with a `Tile` in place of the products. Padding is -inf."""
    cap, mask = layer.soft_cap, layer.class_mask
    options = jax.tree.map(lambda x: jnp.full(len(features), x), (cap, layer.temperature))
    flags = None if mask is None else mask.astype(jnp.int32)  # Mosaic would read booleans as bits.

    def on_products(is_low: bool, x: Array, columns: Array, row: Any, by_class: Any) -> PyTree:
        ((cap, temperature), row), (bias, flags, by_class) = row, by_class
        x = x if bias is None else x + bias
        x = x if cap is None else capped_in_a_kernel(x, cap, is_low)[0]
        x = x if temperature is None else x * (1 / temperature)
        x = x if flags is None else jnp.where(flags != 0, x, -jnp.inf)
        if flags is None and classes.size % products.BLOCK_WIDTH:
            x = jnp.where(columns < classes.size, x, -jnp.inf)
        return epilogue(Tile(x, cap, temperature), columns, row, by_class)

    def run(is_low: bool) -> PyTree:
        return products.map_tiles(
            f"head_{name}",
            functools.partial(on_products, is_low),
            features.astype(layer.dtype),
            layer.kernel,
            (options, per_row),
            (layer.bias, flags, per_class),
            layer.transposed,
        )

    if cap is None:
        return run(False)
    # XLA keeps only one branch if the cap is a constant.
    return lax.cond(cap <= MAX_LOW_CAP, lambda: run(True), lambda: run(False))


def quick_exp(x: Array) -> Array:
    """Its relative error is about `1e-7 |x|`, which is no more than the logits bring."""
    return jnp.exp2(x * math.log2(math.e))
