"""Operands for the tensor cores: float32 matrices as bfloat16 pieces, streamed in tiles.

Two pieces keep 16 bits of a value, more than tf32's 11, and three keep all 24. Unlike tf32,
bfloat16 tiles can be multiplied transposed or straight from registers.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from gpulosses._kernels import mosaic

CHUNK = 32
_STAGES = 3
_TILED = (plgpu.TilingTransform((8, CHUNK)), plgpu.SwizzleTransform(2 * CHUNK))


def split_in_xla(matrix: Array, num_pieces: int) -> list[Array]:
    pieces = []
    for _ in range(num_pieces):
        # XLA would remove a conversion to bfloat16 and back.
        piece = lax.reduce_precision(matrix, exponent_bits=8, mantissa_bits=7)
        pieces.append(piece.astype(jnp.bfloat16))
        matrix = matrix - piece
    return pieces


def split_in_kernel(tile: Array, num_pieces: int) -> list[Array]:
    pieces = []
    for _ in range(num_pieces):
        pieces.append(tile.astype(jnp.bfloat16))
        tile = tile - pieces[-1].astype(jnp.float32)
    return pieces


def product(left: Sequence[Any], right: Sequence[Any]) -> Array:
    """The matrix product of two split tiles, without the terms below the last piece."""

    def accumulate(total: Any) -> Array:
        for order in reversed(range(len(left))):
            for i in range(order + 1):
                plgpu.wgmma(total, left[i], right[order - i])
        return total[...]

    shape = (left[0].shape[0], right[0].shape[1])
    return pl.run_scoped(accumulate, plgpu.ACC(shape, jnp.float32))


@dataclasses.dataclass(frozen=True)
class Stream:
    """Copies a numbered sequence of tiles to shared memory, ahead of their use.

    Attributes:
        pieces: the split matrix, in device memory.
        scratch: what `Stream.allocate` asked for.
        locate: from a tile's number to its block of rows and its chunk of columns.
        length: the number of tiles.
    """

    pieces: Sequence[Any]
    scratch: tuple[Any, Any]
    locate: Callable[[Array], tuple[Array, Array]]
    length: Array | int

    @staticmethod
    def allocate(rows: int, num_pieces: int) -> tuple[Any, Any]:
        return (
            plgpu.SMEM((_STAGES, num_pieces, rows, CHUNK), jnp.bfloat16, transforms=_TILED),
            plgpu.Barrier(num_arrivals=num_pieces, num_barriers=_STAGES),
        )

    def start(self) -> None:
        for number in range(_STAGES):
            self._fetch(jnp.asarray(number))

    def wait(self, number: Array) -> list[Any]:
        tiles, barriers = self.scratch
        _, stage = mosaic.divide(number, _STAGES)
        plgpu.barrier_wait(barriers.at[stage])
        return [tiles.at[stage, i] for i in range(len(self.pieces))]

    def release(self, number: Array) -> None:
        """Reuses a tile's memory. All threads must have synchronised since they last read it."""
        self._fetch(number + _STAGES)

    def _fetch(self, number: Array) -> None:
        tiles, barriers = self.scratch
        rows = tiles.shape[2]

        @pl.when(number < self.length)
        def _() -> None:
            _, stage = mosaic.divide(number, _STAGES)
            block, chunk = self.locate(number)
            window = pl.ds(block * rows, rows), pl.ds(chunk * CHUNK, CHUNK)
            for i, piece in enumerate(self.pieces):
                plgpu.copy_gmem_to_smem(piece.at[window], tiles.at[stage, i], barriers.at[stage])
