"""Runs a pass's formula in the epilogue of its first product, so that no logit is stored."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from gpulosses._contrastive import sums
from gpulosses._contrastive.blocks import (
    Options,
    Pass,
    Results,
    Side,
    Vectors,
    float16_unit,
    gradient_scale,
    stored,
)
from gpulosses._core.blocks import BatchBlocks
from gpulosses._core.numerics import ceil_div
from gpulosses._mosaic import ROW_MULTIPLE, SIDE_MULTIPLE, pair_tiles
from gpulosses._mosaic.launch import pad_to

# Each block also rewrites the whole of `d_y`, so it needs enough rows to repay that.
_PAIRS_PER_BLOCK, _MIN_BLOCK_SIZE = 2**28, 2048


def run(task: Pass, rows: Side, columns: Side, options: Options) -> Results:
    (count, width), units = columns.vectors.shape, None
    x, y = rows.vectors, columns.vectors
    if x.dtype == jnp.float32:
        (x, y), units = zip(*map(_as_float16, (x, y)), strict=True)
        factor = 1 if options.factor is None else options.factor
        options = options._replace(factor=factor * units[0] * units[1])
    rows = rows._replace(vectors=pad_to(x, len(x), _aligned(width)))
    columns = columns._replace(vectors=pad_to(y, _aligned(count), _aligned(width)))
    blocks = BatchBlocks(
        rows.numbers, max(_PAIRS_PER_BLOCK // count, _MIN_BLOCK_SIZE), ROW_MULTIPLE
    )
    on_block = functools.partial(_on_block, task)
    by_row, d_x, by_column, d_y = task.over_blocks(on_block, blocks, rows, columns, options)
    if d_x is not None:
        d_x, d_y = d_x[:, :width], d_y[:count, :width]
        if units is not None:
            d_x, d_y = d_x * units[1], d_y * units[0]
    return Results(by_row, d_x, jax.tree.map(lambda x: x[:count], by_column), d_y)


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


def _as_float16(x: Vectors) -> tuple[Vectors, Array]:
    """x in units of a power of two, and that. float16 has tf32's 11 bits, at twice its speed."""
    unit = float16_unit(jnp.max(jnp.abs(x)))
    return (x / unit).astype(jnp.float16), unit


def _aligned(length: int) -> int:
    return SIDE_MULTIPLE * ceil_div(length, SIDE_MULTIPLE)
