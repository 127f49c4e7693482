"""Matrix products on the tensor cores, and the streams of tiles that feed them.

A float32 factor is split into bfloat16 pieces. Two keep 16 bits of it, more than tf32's 11, and
three keep all 24. Unlike tf32, bfloat16 can be multiplied transposed or straight from registers.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, memref
from jaxtyping import Array

from gpulosses._kernels import mosaic

CHUNK = 32  # The columns of a tile.
STAGES = 3


def piece_buffer(*rows: int) -> Any:
    """Shared memory that the tensor cores can read."""
    transforms = (plgpu.TilingTransform((8, CHUNK)), plgpu.SwizzleTransform(2 * CHUNK))
    return plgpu.SMEM((*rows, CHUNK), jnp.bfloat16, transforms=transforms)


def float_buffer(*rows: int) -> Any:
    """Shared memory that threads can read and write with few bank conflicts."""
    return plgpu.SMEM((*rows, CHUNK), jnp.float32, transforms=(plgpu.SwizzleTransform(4 * CHUNK),))


def load(ref: Any) -> Array:
    return plgpu.load(ref, layout=plgpu.Layout.WGMMA, optimized=False)


def load_repeated(ref: Any, repeats: int, rows: int) -> Array:
    """`jnp.repeat(load(ref), repeats, axis=0)[:rows]`, which Pallas cannot lower."""
    shape, layout = (rows, ref.shape[1]), plgpu.Layout.WGMMA

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(), layout),
        return_type=plgpu.ShapeDtypeStruct(shape, jnp.float32, layout=layout),
    )
    def gather(_: Any, source: Any, template: Any) -> Any:
        def element(_: Any, index: Any) -> Any:
            row = arith.divui(index[0], mgpu.c(repeats, ir.IndexType.get()))
            return memref.load(source, [row, index[1]])

        return template.foreach(element, create_array=True)

    return gather(ref, mosaic.zeros(shape, layout))


def split(matrix: Array, num_pieces: int) -> list[Array]:
    pieces = []
    for _ in range(num_pieces - 1):
        # Masking cannot overflow as rounding can, and XLA does not optimise it away.
        bits = lax.bitcast_convert_type(matrix, jnp.int32) & -(2**16)
        pieces.append(lax.bitcast_convert_type(bits, jnp.float32))
        matrix = matrix - pieces[-1]
    return [piece.astype(jnp.bfloat16) for piece in (*pieces, matrix)]


def product(left: Sequence[Any], right: Sequence[Any], meanwhile: Callable[[], None]) -> Array:
    """The product of two split tiles, without the terms that are below the last piece."""

    def accumulate(total: Any) -> Array:
        for order in reversed(range(len(left))):
            for i in range(order + 1):
                plgpu.wgmma(total, left[i], right[order - i])
        meanwhile()
        return total[...]

    return pl.run_scoped(accumulate, plgpu.ACC((left[0].shape[0], right[0].shape[1]), jnp.float32))


@dataclasses.dataclass(frozen=True)
class Stream:
    """Copies tiles to shared memory a few steps before they are used.

    Attributes:
        sources: from a step to the windows of device memory that it needs.
        buffers: one for each window, with `STAGES` on the first axis.
        barriers: one for each stage.
        num_steps: when to stop.
    """

    sources: Callable[[Array], Sequence[Any]]
    buffers: Sequence[Any]
    barriers: Any
    num_steps: Array | int

    @staticmethod
    def scratch(*buffers: Any) -> tuple[Sequence[Any], Any]:
        return buffers, plgpu.Barrier(num_arrivals=len(buffers), num_barriers=STAGES)

    def start(self) -> None:
        for step in range(STAGES - 1):
            self._fetch(jnp.asarray(step))

    def wait(self, step: Array) -> list[Any]:
        stage = lax.rem(step, STAGES)
        plgpu.barrier_wait(self.barriers.at[stage])
        return [buffer.at[stage] for buffer in self.buffers]

    def advance(self, step: Array) -> None:
        """Refills the stage before `step`. Threads must have synchronised since they read it."""
        self._fetch(step + STAGES - 1)

    def _fetch(self, step: Array) -> None:
        @pl.when(step < self.num_steps)
        def _() -> None:
            stage = lax.rem(step, STAGES)
            for source, buffer in zip(self.sources(step), self.buffers, strict=True):
                plgpu.copy_gmem_to_smem(source, buffer.at[stage], self.barriers.at[stage])
