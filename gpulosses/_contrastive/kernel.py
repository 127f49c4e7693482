"""Runs a pass's formula in the epilogue of its first product, so that no logit is stored."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from gpulosses._contrastive import sums
from gpulosses._contrastive.blocks import (
    FLOAT16_TOP,
    Options,
    Pass,
    Results,
    Side,
    gradient_scale,
    stored,
)
from gpulosses._core.blocks import BatchBlocks
from gpulosses._mosaic import ROW_MULTIPLE, SIDE_MULTIPLE, pair_tiles

# Each block also rewrites the whole of `times_x`, so it needs enough rows to repay that.
_BYTES_PER_BLOCK, _MIN_BLOCK_SIZE = 2**29, 2048


def run(task: Pass, rows: Side, columns: Side, options: Options) -> Results:
    x, y = rows.vectors, columns.vectors
    if task.has_unit_vectors:
        # float16 has tf32's 11 bits at twice its speed, and for these it has the range too.
        x, y = ((z * FLOAT16_TOP).astype(jnp.float16) for z in (x, y))
        options = options._replace(factor=jnp.float32(FLOAT16_TOP**-2))
    elif x.dtype == jnp.float32:  # Truncating would shrink every product.
        x, y = (lax.reduce_precision(z, exponent_bits=8, mantissa_bits=10) for z in (x, y))
    size = max(_BYTES_PER_BLOCK // (len(y) * x.itemsize), _MIN_BLOCK_SIZE)
    blocks = BatchBlocks(rows.numbers, size, ROW_MULTIPLE)
    args = rows._replace(vectors=x), columns._replace(vectors=y), options
    results = task.over_blocks(functools.partial(_on_block, task), blocks, SIDE_MULTIPLE, *args)
    if results.times_y is None or not task.has_unit_vectors:
        return results
    return results._replace(
        times_y=results.times_y / FLOAT16_TOP, times_x=results.times_x / FLOAT16_TOP
    )


def _on_block(task: Pass, rows: Side, columns: Side, options: Options) -> Any:
    def epilogue(similarities: Array, own: Any, others: Any, scalars: Any) -> PyTree:
        by_row, gradient = task.formula(similarities, own, others, scalars[0])
        return by_row, stored(gradient, rows.vectors.dtype, scalars[1])

    sides = pair_tiles.Side(*rows), pair_tiles.Side(*columns)
    scalars = Options(rate=options.rate, bias=options.bias), gradient_scale(rows, options)
    args = options.factor, scalars, task.both_ways
    results = pair_tiles.map_pairs("pairs", epilogue, *sides, *args)
    (by_row, gradient), by_column = results[0], results[1][0] if task.both_ways else None
    return sums.merged(by_row, options.rate), gradient, sums.merged(by_column, options.rate)
