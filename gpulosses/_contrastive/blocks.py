"""A pass over the matrix `x @ y.T`, which holds one block of its rows at a time."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from gpulosses._contrastive import sums
from gpulosses._core.arguments import compute_dtype, static_shape
from gpulosses._core.blocks import BatchBlocks
from gpulosses._core.compat import materialize, vary_with
from gpulosses._core.numerics import power_of_two_near

Vectors = Float[Array, "count features"]
_MAX_SPLIT_PRODUCT = 2**18
FLOAT16_TOP = 2.0**14  # Twice this still fits.


class Side(NamedTuple):
    """The rows or the columns. Padding is 0 throughout.

    Attributes:
        numbers: each vector's place in the whole batch, from 1, or 0 if it is masked.
        extras: arrays with an entry for each vector.
    """

    vectors: Vectors
    numbers: Int[Array, " count"]
    extras: PyTree


class Options(NamedTuple):
    """Scalars. A similarity is `factor * product`, and a logit `rate * similarity + bias`.

    Attributes:
        bound: on the size of a formula's gradient, which float16 needs to stay in range.
    """

    factor: Any = None
    rate: Any = None
    bias: Any = None
    bound: Any = None


class Results(NamedTuple):
    """With G for the matrix of a formula's gradients, `times_y` is G y and `times_x` is Gᵀ x."""

    by_row: PyTree
    times_y: Any
    by_column: PyTree
    times_x: Any


# From a part of a row of similarities, the row's and its columns' extras, and the options, to sums
# that `sums.merged` can combine, and to the gradient in the logits or `None`. A similarity is -inf
# if either vector is masked, or if they have one number.
Formula = Callable[[Array, Any, Any, Options], tuple[PyTree, Array | None]]


@dataclasses.dataclass(frozen=True)
class Pass:
    """A formula, and how to run it.

    Attributes:
        both_ways: whether it runs on each column too. It must then give no gradient.
        precision: of the products.
        has_unit_vectors: whether none is longer than 1. There must then be no `factor`.
    """

    formula: Formula
    both_ways: bool
    precision: str
    has_unit_vectors: bool

    def on_whole_rows(self, rows: Side, columns: Side, options: Options) -> tuple[Any, ...]:
        """In plain JAX: the rows' sums, the gradient from `stored`, and the columns' sums."""
        products = self._multiply(rows.vectors, columns.vectors.T)
        products = products if options.factor is None else options.factor * products
        own, others = rows.numbers[:, None], columns.numbers[None]
        similarities = jnp.where((own == others) | (own == 0) | (others == 0), -jnp.inf, products)
        if options.bias is not None and math.prod(static_shape(products)) <= _MAX_SPLIT_PRODUCT:
            # XLA splits a small product's depth. A sigmoid's two users would each add up the parts.
            similarities = materialize(similarities)

        def along(axis: int, own: Side, others: Side) -> tuple[PyTree, Array | None]:
            formula = jax.vmap(self.formula, (axis, 0, None, None))
            return formula(similarities, own.extras, others.extras, options)

        by_row, gradient = along(0, rows, columns)
        by_column = along(1, columns, rows)[0] if self.both_ways else None
        gradient = stored(gradient, rows.vectors.dtype, gradient_scale(rows, options))
        return by_row, gradient, by_column

    def over_blocks(
        self,
        on_block: Any,
        blocks: BatchBlocks,
        multiple: int,
        rows: Side,
        columns: Side,
        options: Options,
    ) -> Results:
        """`on_block` is `on_whole_rows`, or a kernel that does the same.

        The columns and the features are padded to a `multiple`.
        """
        count, width = columns.vectors.shape

        def padded(x: Array, axes: tuple[int, ...]) -> Array:
            return jnp.pad(x, [(0, -n % multiple * (i in axes)) for i, n in enumerate(x.shape)])

        rows = jax.tree.map(lambda x: padded(x, (1,)), rows)
        columns = jax.tree.map(lambda x: padded(x, (0, 1)), columns)
        by_row, times_y, by_column, times_x = self._loop(on_block, blocks, rows, columns, options)
        if times_y is not None:
            times_y, times_x = times_y[:, :width], times_x[:count, :width]
            if rows.vectors.dtype == jnp.float16:
                times_y, times_x = (x * _float16_step(options.bound) for x in (times_y, times_x))
        return Results(by_row, times_y, jax.tree.map(lambda x: x[:count], by_column), times_x)

    def _loop(
        self, on_block: Any, blocks: BatchBlocks, rows: Side, columns: Side, options: Options
    ) -> Results:
        def of_block(rows: Side) -> tuple[Any, Any]:
            by_row, gradient, by_column = on_block(rows, columns, options)
            if gradient is None:
                return (by_column, None), (by_row, None)
            times_y = self._multiply(gradient, columns.vectors)
            return (by_column, self._multiply(gradient.T, rows.vectors)), (by_row, times_y)

        def add_block(so_far: Any, rows: Side) -> tuple[Any, Any]:
            (by_column, times_x), own = of_block(rows)
            both = jax.tree.map(lambda *x: jnp.stack(x), so_far[0], by_column)
            return (sums.merged(both, options.rate), jax.tree.map(jnp.add, so_far[1], times_x)), own

        split = jax.tree.map(blocks.split, rows)
        first = jax.tree.map(lambda x: x[0], split)
        if blocks.is_single:
            shared, own = of_block(first)
            own = jax.tree.map(lambda x: x[None], own)
        else:
            empty = sums.empty_like(jax.eval_shape(of_block, first)[0])
            empty = jax.tree.map(lambda x: vary_with(x, rows.vectors), empty)
            shared, own = lax.scan(jax.checkpoint(add_block, prevent_cse=False), empty, split)
        return Results(*jax.tree.map(blocks.join, own), *shared)

    def _multiply(self, left: Array, right: Array) -> Array:
        dtype = compute_dtype(left)
        return jnp.matmul(left, right, precision=self.precision, preferred_element_type=dtype)


def stored(gradient: Array | None, dtype: Any, scale: Array | None) -> Array | None:
    """As a factor for the next two products."""
    if gradient is None:
        return None
    return (gradient if scale is None else gradient * scale).astype(dtype)


def gradient_scale(rows: Side, options: Options) -> Array | None:
    is_needed = rows.vectors.dtype == jnp.float16 and options.bound is not None
    return 1 / _float16_step(options.bound) if is_needed else None


def _float16_step(bound: Any) -> Array:
    """The power of two that `bound` must be divided by to be near the top of float16's range."""
    return power_of_two_near(bound / FLOAT16_TOP)
