"""A large product of half-precision matrices, whose tiles go through a function before any store.

That function, the epilogue, is plain JAX on one row of a tile. Besides what `vectorize` can run, it
may broadcast, and take a sum, a maximum or a minimum of a vector.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, PyTree

from gpulosses._core.jaxprs import interpret
from gpulosses._mosaic import panels, tiles
from gpulosses._mosaic.launch import pad_to
from gpulosses._mosaic.panels import TILE_ROWS
from gpulosses._mosaic.vectorize import PASSED_THROUGH, apply_elementwise

# In a turn, a warpgroup multiplies out two tiles. An epilogue has the registers for only one.
BLOCK_WIDTH, TILE_WIDTH = panels.SHARED_WIDTH, panels.SHARED_WIDTH // 2
_TILE = plgpu.Layout.WGMMA
_REDUCTIONS = {lax.reduce_sum_p: jnp.sum, lax.reduce_max_p: jnp.max, lax.reduce_min_p: jnp.min}


def map_tiles(
    name: str,
    epilogue: Callable[[Array, Array, PyTree, PyTree], PyTree],
    left: Float[Array, "m k"],
    right: Float[Array, "k n"] | Float[Array, "n k"],
    per_row: PyTree,
    per_column: PyTree,
    transposed: bool,
) -> PyTree:
    """The epilogue's results: its scalars with shape `(tiles, m)`, and any one vector as `(m, n)`.

    Args:
        name: for profiles.
        epilogue: takes float32 products, their columns' indices, and the row's and the columns'
            part of the next two. The tiles run on to a multiple of `BLOCK_WIDTH`, with zeros.
        left: the left factor.
        right: the right factor.
        per_row: arrays of m entries.
        per_column: arrays of up to n entries.
        transposed: whether `right` is `(n, k)`.
    """
    (m, depth), n = left.shape, right.shape[0 if transposed else 1]
    plan, shape = panels.Plan(m, n, depth, left.dtype, transposed), (TILE_ROWS, TILE_WIDTH)
    structure = jax.tree.structure((per_row, per_column))
    by_row = [pad_to(x, plan.padded_rows) for x in jax.tree.leaves(per_row)]
    by_column = [pad_to(x, plan.padded_columns) for x in jax.tree.leaves(per_column)]
    types = [jax.ShapeDtypeStruct((TILE_WIDTH,), x) for x in (jnp.float32, jnp.int32)]
    types += [jax.ShapeDtypeStruct((), x.dtype) for x in by_row]
    types += [jax.ShapeDtypeStruct((TILE_WIDTH,), x.dtype) for x in by_column]

    def flat(products: Array, columns: Array, *extras: Array) -> PyTree:
        return epilogue(products, columns, *structure.unflatten(extras))

    def consume(block: panels.Block, inputs: Any, targets: Any, buffers: Any) -> None:
        @block.for_each_turn
        def _(row: Array, column: Array, multiply: Callable[[], Array]) -> None:
            rows = pl.ds(row, TILE_ROWS)
            own = [tiles.load_along(x.at[rows], 0) for x in inputs[0]]  # Early, for latency.
            products = multiply()
            for j in range(0, BLOCK_WIDTH, TILE_WIDTH):
                tile, start = products[:, j : j + TILE_WIDTH], column + j
                columns = start + plgpu.broadcasted_iota(jnp.int32, shape, 1, layout=_TILE)
                others = (tiles.load_along(x.at[pl.ds(start, TILE_WIDTH)], 1) for x in inputs[1])
                args = [tile, columns, *own, *(tiles.widen(shape, x, 1) for x in others)]
                results = interpret(flat, types, args, functools.partial(apply_to_tile, shape))
                for target, x in zip(targets, results, strict=True):
                    if x.ndim == 1:
                        target[lax.div(start, TILE_WIDTH), rows] = x
                    else:
                        panels.store(buffers, target, row, start, x)

    results, result_structure = jax.tree.flatten(jax.eval_shape(flat, *types))
    by_tile = plan.padded_columns // TILE_WIDTH, plan.padded_rows
    stored = [
        jax.ShapeDtypeStruct(plan.stored_shape if x.shape else by_tile, x.dtype) for x in results
    ]
    buffers = panels.store_buffers(next((x.dtype for x in results if x.shape), left.dtype))
    arrays = plan.run(name, consume, stored, (left, right), (by_row, by_column), buffers)
    pairs = zip(arrays, results, strict=True)
    return result_structure.unflatten(x[:, : n if result.shape else m] for x, result in pairs)


def apply_to_tile(shape: Any, primitive: Any, params: dict[str, Any], inputs: list[Array]) -> Array:
    """A step of an epilogue. Its vectors are whole tiles, and its scalars one for each row."""
    if primitive.name in PASSED_THROUGH:
        return inputs[0]
    if primitive in _REDUCTIONS:
        return _REDUCTIONS[primitive](inputs[0], axis=1)
    if all(x.ndim < 2 for x in inputs):
        return apply_elementwise(_TILE.reduce(1), primitive, params, inputs)
    inputs = [tiles.widen(shape, x, 0) if x.ndim == 1 else x for x in inputs]
    return apply_elementwise(_TILE, primitive, params, inputs)
