"""Squares a symmetric matrix that is too large for one cluster, in one launch for each squaring.

Between launches the matrix is stored as float16 pieces, with each tile's sum of squares. A block
multiplies out a tile on or above the diagonal, and writes its mirror image too. Once the matrix has
converged, blocks only copy their tiles, so the host never has to wait for a test.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from gpulosses._core.autodiff import add_up
from gpulosses._core.numerics import ceil_div
from gpulosses._mosaic import NUM_SMS, WARPGROUP, tiles
from gpulosses._mosaic.launch import block_index, f32_array, launch, pad_to
from gpulosses._mosaic.pipeline import STAGES, Pipeline
from gpulosses._mosaic.registers import Fragment, load_per_thread
from gpulosses._spectral.squaring_kernel import SCALE, Square, float16_buffer, float16_pieces

_TILE_ROWS = 64
_STAGE_COLUMNS = 128  # Of all the pieces together.


class _Power(NamedTuple):
    """A matrix of trace `SCALE`. Its squared Frobenius norm is the sum of `squares`."""

    pieces: Sequence[Float[Array, "side side"]]
    squares: Float[Array, " tiles"]


def square_in_tiles(
    matrix: Square, max_squarings: int, num_precise: int, converged: float
) -> tuple[Square, Float[Array, ""]]:
    """As `square_repeatedly`, but after `num_precise` squarings an entry keeps one piece."""
    size, side = len(matrix), _STAGE_COLUMNS * ceil_div(len(matrix), _STAGE_COLUMNS)
    power, squares = _split(pad_to(matrix, side, side)), []
    for count in range(1, max_squarings + 1):
        squares.append(power.squares)
        # The last one always multiplies, which averages out the rounding errors of one piece.
        is_last = count == max_squarings
        num_pieces = 2 if is_last or count < num_precise else 1
        power = _square(power, num_pieces, None if is_last else converged)
    norms = jnp.sqrt(jnp.sum(jnp.stack(squares)[:, : _num_tiles(side)], axis=1)) / SCALE
    # A copy must not count. The margin covers rounding, and to miss a term only loosens the bound.
    has_squared = jnp.append(True, norms[:-1] < converged - 1e-5)
    weights = 0.5 ** jnp.arange(max_squarings, dtype=norms.dtype)
    log_bound = jnp.sum(jnp.where(has_squared, weights * jnp.log(norms), 0))
    high, low = (x[:size, :size].astype(matrix.dtype) for x in power.pieces)
    return high + low, log_bound


def _split(matrix: Square) -> _Power:
    def tile_of(source: Any, window: Any, _: Any) -> Array:
        return tiles.load(source.at[window]) * SCALE

    return _for_each_tile(tile_of, matrix, len(matrix), 2, None)


@functools.partial(jax.jit, static_argnums=(1, 2))  # So that equal launches are lowered once.
def _square(power: _Power, num_pieces: int, converged: float | None) -> _Power:
    side, count = len(power.pieces[0]), len(power.pieces)
    depth, heights = _STAGE_COLUMNS // count, (_TILE_ROWS, _tile_columns(side))

    def tile_of(source: _Power, window: Any, scratch: Any) -> Array:
        norm_squared = _sum_of_first(source.squares, _num_tiles(side))

        def panels(step: Array) -> list[Any]:
            """By symmetry, the columns on the right are rows too."""
            return [
                x.at[rows, pl.ds(step * depth, depth)] for rows in window for x in source.pieces
            ]

        def multiply() -> Array:
            product = _product(Pipeline(panels, scratch, side // depth), count, heights)
            return product * (SCALE / jnp.maximum(norm_squared, 1))

        def copy() -> Array:
            return add_up(tiles.load(x.at[window]).astype(jnp.float32) for x in source.pieces)

        if converged is None:
            return multiply()
        return lax.cond(norm_squared < (converged * SCALE) ** 2, multiply, copy)

    buffers = (float16_buffer(STAGES, rows, depth) for rows in heights for _ in range(count))
    return _for_each_tile(tile_of, power, side, num_pieces, Pipeline.allocate(*buffers))


def _product(pipeline: Pipeline, num_pieces: int, shape: tuple[int, int]) -> Array:
    # The tensor cores round a sum down at each addition, so the small terms get their own.
    terms = [(0, 0, 0), (1, 0, 1), (1, 1, 0)] if num_pieces == 2 else [(0, 0, 0)]

    def accumulate(*totals: Any) -> Array:
        def add(step: Array, _: None) -> None:
            panels = pipeline.wait(step)
            for total, i, j in terms:
                plgpu.wgmma(totals[total], panels[i], panels[num_pieces + j].T)
            plgpu.wgmma_wait(len(terms))  # For those of the step before.
            plgpu.commit_smem()
            pipeline.advance(step)

        pipeline.start()
        lax.fori_loop(0, pipeline.num_steps, add, None)
        return add_up([total[...] for total in totals])

    return pl.run_scoped(accumulate, *[plgpu.WGMMAAccumulatorRef(shape, jnp.float32)] * num_pieces)


def _for_each_tile(
    tile_of: Callable[..., Array], source: Any, side: int, num_pieces: int, scratch: Any
) -> _Power:
    """Stores the symmetric matrix whose tiles are `tile_of(source, window, scratch)`."""
    width = _tile_columns(side)

    def body(source: Any, *results: Any, scratch: Any, direct: Any, mirrored: Any) -> None:
        *targets, squares = results
        i, j = block_index(side // width)
        row, column, block = i * _TILE_ROWS, j * width, lax.axis_index("block")
        window = pl.ds(row, _TILE_ROWS), pl.ds(column, width)
        has_mirror, is_needed = row < column, row < column + width

        @pl.when(~is_needed)
        def _() -> None:
            squares[block] = jnp.float32(0)

        @pl.when(is_needed)
        def _() -> None:
            tile = tile_of(source, window, scratch)
            for index, piece in enumerate(float16_pieces(tile)[:num_pieces]):
                direct[index] = piece
                tiles.store_transposed(mirrored.at[index], piece)
            plgpu.commit_smem()
            for index, target in enumerate(targets):
                plgpu.copy_smem_to_gmem(direct.at[index], target.at[window])

            @pl.when(has_mirror)
            def _() -> None:
                for index, target in enumerate(targets):
                    plgpu.copy_smem_to_gmem(mirrored.at[index], target.at[window[::-1]])

            squares[block] = jnp.sum(jnp.sum(tile * tile, axis=1)) * jnp.where(has_mirror, 2.0, 1.0)
            plgpu.wait_smem_to_gmem(0)

    pieces = [jax.ShapeDtypeStruct((side, side), jnp.float16)] * num_pieces
    *pieces, squares = launch(
        body,
        "squaring_in_tiles",
        (*pieces, f32_array(WARPGROUP * ceil_div(_num_tiles(side), WARPGROUP))),
        _num_tiles(side),
        scratch=scratch,
        direct=float16_buffer(num_pieces, _TILE_ROWS, width),
        mirrored=float16_buffer(num_pieces, width, _TILE_ROWS),
    )(source)
    return _Power(pieces, squares)


def _sum_of_first(ref: Any, count: int) -> Array:
    """The other entries were never written."""
    total, thread = 0, Fragment().iota()
    for start in range(0, count, WARPGROUP):
        total += jnp.where(
            start + thread < count, load_per_thread(ref.at[pl.ds(start, WARPGROUP)]), 0
        )
    return jnp.sum(total)


def _tile_columns(side: int) -> int:
    """Narrow tiles finish sooner, as long as each gets an SM to itself."""
    count = side // _TILE_ROWS
    return _TILE_ROWS if count * (count + 1) // 2 <= NUM_SMS else 2 * _TILE_ROWS


def _num_tiles(side: int) -> int:
    return side**2 // (_TILE_ROWS * _tile_columns(side))
