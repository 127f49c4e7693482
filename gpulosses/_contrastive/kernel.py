"""Runs a pass's formula in the epilogue of its first product, so that no logit is stored."""

import functools
from typing import Any

import jax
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
from gpulosses._core.numerics import ceil_div
from gpulosses._mosaic import ROW_MULTIPLE, SIDE_MULTIPLE, pair_tiles
from gpulosses._mosaic.launch import pad_to

# Each block also rewrites the whole of `times_x`, so it needs enough rows to repay that.
_BYTES_PER_BLOCK, _MIN_BLOCK_SIZE = 2**29, 2048


def run(task: Pass, rows: Side, columns: Side, options: Options) -> Results:
    (count, width), x, y = columns.vectors.shape, rows.vectors, columns.vectors
    if task.has_unit_vectors:
        # float16 has tf32's 11 bits at twice its speed, and for these it has the range too.
        x, y = ((z * FLOAT16_TOP).astype(jnp.float16) for z in (x, y))
        options = options._replace(factor=jnp.float32(FLOAT16_TOP**-2))
    elif x.dtype == jnp.float32:  # Truncating would shrink every product.
        x, y = (lax.reduce_precision(z, exponent_bits=8, mantissa_bits=10) for z in (x, y))
    rows = rows._replace(vectors=pad_to(x, len(x), _aligned(width)))
    columns = columns._replace(vectors=pad_to(y, _aligned(count), _aligned(width)))
    size = max(_BYTES_PER_BLOCK // (count * x.itemsize), _MIN_BLOCK_SIZE)
    blocks, on_block = (
        BatchBlocks(rows.numbers, size, ROW_MULTIPLE),
        functools.partial(_on_block, task),
    )
    by_row, times_y, by_column, times_x = task.over_blocks(on_block, blocks, rows, columns, options)
    if times_y is not None:
        times_y, times_x = times_y[:, :width], times_x[:count, :width]
        if task.has_unit_vectors:
            times_y, times_x = times_y / FLOAT16_TOP, times_x / FLOAT16_TOP
    return Results(by_row, times_y, jax.tree.map(lambda z: z[:count], by_column), times_x)


def _on_block(task: Pass, rows: Side, columns: Side, options: Options) -> Any:
    def epilogue(similarities: Array, own: Any, others: Any, scalars: Any) -> PyTree:
        by_row, gradient = task.formula(similarities, own, others, scalars[0])
        return by_row, stored(gradient, rows.vectors.dtype, scalars[1])

    sides = pair_tiles.Side(*rows), pair_tiles.Side(*columns)
    scalars = Options(rate=options.rate, bias=options.bias), gradient_scale(rows, options)
    results = pair_tiles.map_pairs(
        "pairs", epilogue, *sides, options.factor, scalars, task.both_ways
    )
    (by_row, gradient), by_column = results[0], results[1][0] if task.both_ways else None
    return sums.merged(by_row, options.rate), gradient, sums.merged(by_column, options.rate)


def _aligned(length: int) -> int:
    return SIDE_MULTIPLE * ceil_div(length, SIDE_MULTIPLE)
