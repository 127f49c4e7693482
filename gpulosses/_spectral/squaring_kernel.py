"""Squares a small symmetric matrix again and again, in one launch.

Up to 128 rows, one block keeps the matrix in shared memory. Up to 256, eight blocks own a tile each
and swap them through the L2 cache. A float32 entry is multiplied as two float16 pieces.
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from gpulosses._mosaic import WARPGROUP, cluster, tiles
from gpulosses._mosaic.launch import f32_array, launch, pad_to
from gpulosses._mosaic.pipeline import start_copy
from gpulosses._mosaic.registers import load_per_thread, zeros

# Fills float16's range, so that the second piece of an entry is seldom subnormal.
SCALE = 2.0**14
_CLUSTER_SIDE, _TILE_ROWS, _TILE_COLUMNS = 256, 64, 128
_NUM_TILES = _CLUSTER_SIDE**2 // (_TILE_ROWS * _TILE_COLUMNS)

Square = Float[Array, "n n"]


def square_repeatedly(
    matrix: Square, max_squarings: int, converged: float
) -> tuple[Square, Float[Array, ""]]:
    """A high power of `matrix`, and the logarithm of an upper bound on its largest eigenvalue.

    Args:
        matrix: positive semidefinite, with trace 1 or 0 and at most 256 rows.
        max_squarings: when to stop at the latest.
        converged: stops once the square of a matrix of Frobenius norm 1 has this norm.
    """

    def iterate(square: Callable[..., Any], source: Any, target: Any) -> Array:
        """`square` takes a tile and a count, and gives the next tile and the first one's norm²."""

        def step(state: Any) -> Any:
            count, tile, _, weight, log_bound = state
            tile, norm_squared = square(tile, count)
            tile *= SCALE / jnp.maximum(norm_squared, 1)
            norm = jnp.sqrt(norm_squared) / SCALE
            return count + 1, tile, norm, weight / 2, log_bound + weight * jnp.log(norm)

        zero = jnp.float32(0)
        _, tile, _, _, log_bound = lax.while_loop(
            lambda state: (state[0] < max_squarings) & (state[2] < converged),
            step,
            (0, tiles.load(source) * SCALE, zero, zero + 1, zero),
        )
        target[...] = tile
        return log_bound

    size = len(matrix)
    side = 64 * pl.cdiv(size, 64) if size <= 128 else _CLUSTER_SIDE
    run = _in_one_block if size <= 128 else _in_a_cluster
    power, log_bounds, *_ = run(iterate, pad_to(matrix, side, side))
    return power[:size, :size], log_bounds[0]


def _in_one_block(iterate: Callable[..., Array], matrix: Square) -> Any:
    side = len(matrix)

    def body(source: Any, target: Any, log_bound: Any, *, pieces: Any, row_sums: Any) -> None:
        def square(tile: Array, _: Array) -> tuple[Array, Array]:
            _store_pieces(tile, pieces, row_sums.at[pl.ds(0, side)])
            both = [pieces.at[0], pieces.at[1]]
            product = tiles.product(both, [piece.T for piece in both], lambda: None)
            return product, jnp.sum(load_per_thread(row_sums))  # The sum synchronises too.

        row_sums[...] = zeros()
        plgpu.commit_smem()
        log_bound[0] = iterate(square, source, target)

    results = f32_array(side, side), f32_array(1)
    scratch = {
        "pieces": float16_buffer(2, side, side),
        "row_sums": plgpu.SMEM((128,), jnp.float32),
    }
    return launch(body, "squaring", results, 1, **scratch)(matrix)


def _in_a_cluster(iterate: Callable[..., Array], matrix: Square) -> Any:
    """The exchange is double-buffered, so a fast block cannot overwrite what a slow one reads."""
    side, num_sums = _CLUSTER_SIDE, _NUM_TILES * _TILE_ROWS
    parts = side // _TILE_COLUMNS

    def body(*refs: Any, left: Any, right: Any, sums: Any, barriers: Any) -> None:
        published, loaded, summed = barriers
        source, target, log_bounds, scratch_tiles, scratch_sums = refs
        block = lax.axis_index("cluster")
        row, column = lax.div(block, parts) * _TILE_ROWS, lax.rem(block, parts) * _TILE_COLUMNS

        def square(tile: Array, count: Array) -> tuple[Array, Array]:
            parity = lax.rem(count, 2)

            def window(piece: int, row: Array, num_rows: int, column: Array | int) -> Any:
                rows = pl.ds((2 * parity + piece) * side + row, num_rows)
                return scratch_tiles.at[rows, pl.ds(column, _TILE_COLUMNS)]

            own_sums = sums.at[pl.ds(0, _TILE_ROWS)]
            _store_pieces(tile, left.at[0], own_sums)
            for piece in range(2):
                plgpu.copy_smem_to_gmem(left.at[0, piece], window(piece, row, _TILE_ROWS, column))
            own_window = pl.ds(parity * num_sums + block * _TILE_ROWS, _TILE_ROWS)
            plgpu.copy_smem_to_gmem(own_sums, scratch_sums.at[own_window])
            cluster.publish(published)

            # By symmetry, the columns on the right are rows too.
            for part, piece in itertools.product(range(parts), range(2)):
                for buffer, first in (left, row), (right, column):
                    rows = window(piece, first, buffer.shape[2], part * _TILE_COLUMNS)
                    plgpu.copy_gmem_to_smem(rows, buffer.at[part, piece], loaded.at[part])
            start_copy(scratch_sums.at[pl.ds(parity * num_sums, num_sums)], sums, summed)

            def accumulate(total: Any) -> Array:
                for part in range(parts):
                    plgpu.barrier_wait(loaded.at[part])
                    for i, j in (0, 1), (1, 0), (0, 0):
                        plgpu.wgmma(total, left.at[part, i], right.at[part, j].T)
                return total[...]

            total = plgpu.WGMMAAccumulatorRef((_TILE_ROWS, _TILE_COLUMNS), jnp.float32)
            product = pl.run_scoped(accumulate, total)
            plgpu.barrier_wait(summed)
            layout = plgpu.Layout.WG_STRIDED((num_sums,), vec_size=num_sums // WARPGROUP)
            return product, jnp.sum(plgpu.load(sums, layout=layout))  # The sum synchronises too.

        own = pl.ds(row, _TILE_ROWS), pl.ds(column, _TILE_COLUMNS)
        log_bounds[block] = iterate(square, source.at[own], target.at[own])

    scratch_tiles = jax.ShapeDtypeStruct((4 * side, side), jnp.float16), f32_array(2 * num_sums)
    return launch(
        body,
        "squaring_in_a_cluster",
        (f32_array(side, side), f32_array(_NUM_TILES), *scratch_tiles),
        1,
        cluster_size=_NUM_TILES,
        left=float16_buffer(parts, 2, _TILE_ROWS, _TILE_COLUMNS),
        right=float16_buffer(parts, 2, _TILE_COLUMNS, _TILE_COLUMNS),
        sums=plgpu.SMEM((num_sums,), jnp.float32),
        barriers=(
            plgpu.ClusterBarrier(collective_axes=("cluster",)),
            plgpu.Barrier(num_arrivals=4, num_barriers=parts),
            plgpu.Barrier(),
        ),
    )(matrix)


def float16_buffer(*shape: int) -> Any:
    return tiles.swizzled_buffer(jnp.float16, *shape)


def float16_pieces(tile: Array) -> tuple[Array, Array]:
    high = tile.astype(jnp.float16)
    return high, (tile - high.astype(jnp.float32)).astype(jnp.float16)


def _store_pieces(tile: Array, pieces: Any, row_sums: Any) -> None:
    """Writes a tile's pieces and the sums of squares of its rows, for all threads to see."""
    pieces[0], pieces[1] = float16_pieces(tile)
    row_sums[...] = jnp.sum(tile * tile, axis=1)
    plgpu.commit_smem()
