"""Matrix products on the tensor cores.

A float32 factor is split into bfloat16 pieces. Two keep 16 bits of it, more than tf32's 11, and
three keep all 24. Unlike tf32, bfloat16 can be multiplied transposed or straight from registers.
"""

# Pallas leaves a method of its transforms abstract.
# pyright: reportAbstractUsage=false

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

CHUNK = 32  # The columns of a tile.


def swizzled_buffer(dtype: Any, *shape: int, swizzle_bytes: int = 128) -> Any:
    """Shared memory that the tensor cores can read. A row is a multiple of `swizzle_bytes` long."""
    tiling = plgpu.TilingTransform((8, swizzle_bytes // jnp.dtype(dtype).itemsize))
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(swizzle_bytes)))


def piece_buffer(*rows: int) -> Any:
    return swizzled_buffer(jnp.bfloat16, *rows, CHUNK, swizzle_bytes=2 * CHUNK)


def float_buffer(*rows: int) -> Any:
    """Shared memory that threads can read and write with few bank conflicts."""
    return plgpu.SMEM((*rows, CHUNK), jnp.float32, transforms=(plgpu.SwizzleTransform(4 * CHUNK),))


def overlaid(*buffers: Any) -> Any:
    """Buffers that take turns in the same shared memory."""
    # jax 0.12 deprecates Mosaic's name for this in favour of Pallas', which 0.11 lacks.
    return (getattr(pl, "RefUnion", None) or plgpu.RefUnion)(*buffers)


def load(ref: Any) -> Array:
    return plgpu.load(ref, layout=plgpu.Layout.WGMMA, optimized=False)


def load_along(ref: Any, axis: int) -> Array:
    """From a flat array, one entry for each row of a tile, or with `axis=1` for each column."""
    return plgpu.load(ref, layout=plgpu.Layout.WGMMA.reduce(1 - axis), optimized=False)


def widen(shape: tuple[int, ...], x: Array, axis: int) -> Array:
    """Repeats what lies along that axis, to fill a tile."""
    return plgpu.layout_cast(lax.broadcast_in_dim(x, shape, (axis,)), plgpu.Layout.WGMMA)


def store_transposed(ref: Any, tile: Array) -> None:
    """`ref[...] = tile.T`, for 16-bit or 32-bit entries."""
    ref.T[...] = plgpu.layout_cast(tile, plgpu.Layout.WGMMA_TRANSPOSED)


def split(matrix: Array, num_pieces: int) -> list[Array]:
    pieces = []
    for _ in range(num_pieces - 1):
        # Masking cannot overflow as rounding can, and XLA does not optimise it away.
        bits = lax.bitcast_convert_type(matrix, jnp.int32) & -(2**16)
        pieces.append(lax.bitcast_convert_type(bits, jnp.float32))
        matrix = matrix - pieces[-1]
    return [piece.astype(jnp.bfloat16) for piece in (*pieces, matrix)]


def product(left: Sequence[Any], right: Sequence[Any], while_waiting: Callable[[], None]) -> Array:
    """The product of two split tiles, without the terms that are smaller than the last piece.

    `while_waiting` runs after the wgmma instructions are issued, and before their result is read.
    """

    def accumulate(total: Any) -> Array:
        for order in reversed(range(len(left))):
            for i in range(order + 1):
                plgpu.wgmma(total, left[i], right[order - i])
        while_waiting()
        return total[...]

    return pl.run_scoped(
        accumulate, plgpu.WGMMAAccumulatorRef((left[0].shape[0], right[0].shape[1]), jnp.float32)
    )
