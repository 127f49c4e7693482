"""Distances on the tensor cores. As in FlashAttention, a tile stays in registers between products.

A block holds 64 points, and tiles of the others pass through shared memory.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from gpulosses._core.numerics import along_leading_axes, ceil_div
from gpulosses._energy import expansion
from gpulosses._energy.difference_kernel import by_differences
from gpulosses._energy.distances import Points, Sums
from gpulosses._energy.expansion import Centred, Expansion, expansion_terms
from gpulosses._mosaic import NUM_SMS, tiles
from gpulosses._mosaic.launch import block_index, f32_array, launch, pad_to, split_evenly
from gpulosses._mosaic.pipeline import STAGES, Pipeline
from gpulosses._mosaic.registers import zeros
from gpulosses._mosaic.vectorize import vectorized

_ROWS, _COLUMNS = 64, 64
_MAX_DIM = 128
_MIN_BLOCKS = 12 * NUM_SMS
_TILE = plgpu.Layout.WGMMA


def by_products(points: Points, others: Points, places: Array, wants_gradient: bool) -> Sums:
    """A wide tile would not fit in registers. Its products are long, so XLA can store it."""
    is_wide = points.shape[1] > _MAX_DIM
    expand = functools.partial(expansion.expand, multiply=_multiply) if is_wide else _expand
    return expansion.by_products(expand, _repair, points, others, places, wants_gradient)


def _repair(points: Points, others: Points, sums: Sums, is_doubtful: Array) -> Sums:
    """The kernel skips the other points itself, so the host need not wait to learn of any."""
    exact = by_differences(points, others, sums.directions is not None, is_doubtful)
    return jax.tree.map(
        lambda x, y: jnp.where(along_leading_axes(is_doubtful, x), x, y), exact, sums
    )


def _multiply(left: Array, right: Array) -> Array:
    """As one product of pieces, of three times the depth."""
    (a, a_low), (b, b_low) = _pieces(left), _pieces(right)
    factors = jnp.concatenate([a_low, a, a], axis=1), jnp.concatenate([b, b_low, b])
    return jnp.matmul(*factors, precision="default", preferred_element_type=jnp.float32)


def _expand(own: Centred, others: Centred, wants_gradient: bool) -> Expansion:
    (count, dim), total = own.points.shape, len(others.points)
    width, shape = tiles.CHUNK * ceil_div(dim, tiles.CHUNK), (_ROWS, _COLUMNS)
    num_groups, num_tiles = ceil_div(count, _ROWS), ceil_div(total, _COLUMNS)
    num_parts, part_size = split_evenly(num_tiles, ceil_div(_MIN_BLOCKS, num_groups))
    rows, columns = num_groups * _ROWS, num_tiles * _COLUMNS

    def on_pair(product: Array, norm: Array, other_norm: Array, place: Array, column: Array) -> Any:
        is_paired = (place != column) & (column < total) if total % _COLUMNS else place != column
        return expansion_terms(norm + other_norm, (norm + other_norm) + product, is_paired)

    def body(by_row: Any, by_column: Any, *targets: Any, scratch: Any) -> None:
        group, part = block_index(num_parts)
        window, first = pl.ds(group * _ROWS, _ROWS), part * part_size
        num_steps = jnp.minimum(part_size, num_tiles - first)

        def tile_at(step: Array) -> Any:
            return pl.ds((first + step) * _COLUMNS, _COLUMNS)

        pipeline = Pipeline(lambda i: [x.at[tile_at(i)] for x in by_column[0]], scratch, num_steps)
        pipeline.start()
        left = [tiles.load(x.at[window]) for x in by_row[0]]
        norms, places = (
            tiles.widen(shape, tiles.load_along(x.at[window], 0), 0) for x in by_row[1:]
        )

        def add_tile(step: Array, sums: list[Array]) -> list[Array]:
            right = pipeline.take(step)
            other_norms = tiles.widen(shape, tiles.load_along(by_column[1].at[tile_at(step)], 1), 1)
            products = tiles.product(left, [x.T for x in right], lambda: None)
            indices = plgpu.broadcasted_iota(jnp.int32, shape, 1, layout=_TILE)
            args = products, norms, other_norms, places, (first + step) * _COLUMNS + indices
            terms = vectorized(on_pair, args, _TILE)
            found = [jnp.sum(x, axis=1) for x in terms[: len(sums)]]
            if wants_gradient:
                # The tensor cores truncate as they add, so the running sum is kept outside them.
                found.append(tiles.product(tiles.split(terms[2], 2), right, lambda: None))
            return list(map(lax.add, sums, found))

        starts = [zeros((_ROWS,), _TILE.reduce(1))] * 3 + [zeros((_ROWS, width), _TILE)]
        sums = lax.fori_loop(0, num_steps, add_tile, starts[: len(targets)])
        for target, x in zip(targets, sums, strict=True):
            target[part, window] = x

    results = [f32_array(num_parts, rows)] * 3 + [f32_array(num_parts, rows, width)]
    swizzle = 2 * tiles.CHUNK if width % 64 else 128
    buffer = tiles.swizzled_buffer(jnp.bfloat16, STAGES, _COLUMNS, width, swizzle_bytes=swizzle)
    kernel = launch(
        body,
        "distance_products",
        results[: 4 if wants_gradient else 2],
        num_groups * num_parts,
        scratch=Pipeline.allocate(buffer, buffer),
    )
    by_row = (
        _pieces(pad_to(-2 * own.points, rows, width)),
        pad_to(own.norms, rows),
        pad_to(own.places, rows),
    )
    by_column = _pieces(pad_to(others.points, columns, width)), pad_to(others.norms, columns)
    distances, risks, *rest = (jnp.sum(x, axis=0)[:count] for x in kernel(by_row, by_column))
    return Expansion(distances, risks, *((rest[0], rest[1][:, :dim]) if rest else (None, None)))


def _pieces(points: Array) -> list[Array]:
    """Two in bfloat16. The first is rounded, or the product that is left out would be biased."""
    high = lax.reduce_precision(points, exponent_bits=8, mantissa_bits=7)
    return [high.astype(jnp.bfloat16), (points - high).astype(jnp.bfloat16)]
