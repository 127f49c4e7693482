"""The tensor cores' part of the ISL kernels for long vectors.

A visit pairs one tile, 64 rows of fakes that hold as many whole samples as fit, with one block of
128 directions. Its matrix products go through the vectors chunk by chunk.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from gpulosses._kernels import isl_pairs, mosaic, tiles
from gpulosses._kernels.mosaic import LANES
from gpulosses._kernels.stream import STAGES, Stream
from gpulosses._kernels.tiles import CHUNK

ROWS = 64


@dataclasses.dataclass(frozen=True)
class Tiling:
    num_samples: int
    num_fakes: int
    num_directions: int
    dim: int
    num_pieces: int

    @property
    def samples_per_tile(self) -> int:
        return ROWS // self.num_fakes

    @property
    def used_rows(self) -> int:
        return self.samples_per_tile * self.num_fakes

    @property
    def num_tiles(self) -> int:
        return pl.cdiv(self.num_samples, self.samples_per_tile)

    @property
    def num_blocks(self) -> int:
        return pl.cdiv(self.num_directions, LANES)

    @property
    def used_lanes(self) -> int:
        """How many of a block's directions are worth projecting on."""
        return min(LANES, 8 * pl.cdiv(self.num_directions, 8))

    @property
    def num_chunks(self) -> int:
        return pl.cdiv(self.dim, CHUNK)

    @property
    def fake_shape(self) -> tuple[int, int]:
        """The fakes as a matrix that the copy engine accepts, which seldom takes any padding.

        Past the edges, the engine reads zeros and writes nothing.
        """
        return max(self.num_samples * self.num_fakes, ROWS), max(4 * pl.cdiv(self.dim, 4), CHUNK)

    def operands(
        self,
        fake: Float[Array, "N K dim"],
        real: Float[Array, "N dim"],
        directions: Float[Array, "directions dim"],
    ) -> tuple[Array, Array, Array]:
        columns = self.num_chunks * CHUNK
        blocks = mosaic.pad_to(directions, self.num_blocks * LANES, columns).reshape(
            -1, LANES, columns
        )
        return (
            mosaic.pad_to(fake.reshape(-1, self.dim), *self.fake_shape),
            mosaic.pad_to(real, max(self.num_samples, self._real_rows), self.fake_shape[1]),
            # The pieces share the row axis, which leaves the copy engine an axis for `vmap`.
            jnp.hstack(tiles.split(blocks, self.num_pieces)).reshape(-1, columns),
        )

    def stream_scratch(self) -> tuple[Any, Any]:
        real = plgpu.SMEM((STAGES, self._real_rows, CHUNK), jnp.float32)
        return (
            Stream.allocate(tiles.float_buffer(STAGES, ROWS), real),
            Stream.allocate(tiles.piece_buffer(STAGES, self.num_pieces * LANES)),
        )

    @property
    def _real_rows(self) -> int:
        return pl.cdiv(ROWS, self.num_fakes)


class Visits:
    """A run of visits by one block of threads. Making it starts the first copies.

    Args:
        tiling: the sizes.
        operands: references to what `Tiling.operands` returned.
        scratch: references to what `Tiling.stream_scratch` asked for.
        num_visits: the length of the run.
        place: from a visit's number to its tile and its block of directions.
        gap_passes: 2 if each visit calls `multiply_gaps`.
        direction_passes: 2 if each visit calls `multiply_directions`.
    """

    def __init__(
        self,
        tiling: Tiling,
        operands: Sequence[Any],
        scratch: tuple[Any, Any],
        num_visits: Array | int,
        place: Callable[[Array], tuple[Array, Array]],
        gap_passes: int = 1,
        direction_passes: int = 1,
    ) -> None:
        fake, real, directions = operands
        gap_scratch, direction_scratch = scratch
        self._tiling = tiling
        self._gap_steps = gap_passes * tiling.num_chunks
        self._direction_steps = direction_passes * tiling.num_chunks

        def columns(step: Array) -> Any:
            return pl.ds(lax.rem(step, tiling.num_chunks) * CHUNK, CHUNK)

        def gap_sources(step: Array) -> Sequence[Any]:
            tile, _ = place(lax.div(step, self._gap_steps))
            samples = pl.ds(tile * tiling.samples_per_tile, pl.cdiv(ROWS, tiling.num_fakes))
            rows = pl.ds(tile * tiling.used_rows, ROWS)
            return fake.at[rows, columns(step)], real.at[samples, columns(step)]

        def direction_sources(step: Array) -> Sequence[Any]:
            _, block = place(lax.div(step, self._direction_steps))
            rows = tiling.num_pieces * LANES
            return (directions.at[pl.ds(block * rows, rows), columns(step)],)

        self._gaps = Stream(gap_sources, gap_scratch, num_visits * self._gap_steps)
        self._directions = Stream(
            direction_sources, direction_scratch, num_visits * self._direction_steps
        )
        self._gaps.start()
        self._directions.start()

    def project(self, visit: Array, projections: Any) -> None:
        """Writes the projected gaps to shared memory, one direction a column."""
        used = self._tiling.used_lanes

        def add_chunk(chunk: Array, total: Array) -> Array:
            gap_step = visit * self._gap_steps + chunk
            direction_step = visit * self._direction_steps + chunk

            def advance() -> None:
                plgpu.commit_smem()
                self._gaps.advance(gap_step)
                self._directions.advance(direction_step)

            gaps = self._gap_pieces(gap_step)
            directions = [
                p.at[:used].transpose((1, 0)) for p in self._direction_pieces(direction_step)
            ]
            # Tensor cores round their own sums towards zero, which adds up over long vectors.
            return total + tiles.product(gaps, directions, advance)

        zeros = mosaic.zeros((ROWS, used), plgpu.Layout.WGMMA)
        total = lax.fori_loop(0, self._tiling.num_chunks, add_chunk, zeros)
        # The last visit's copies read this memory, and write where this visit's will add.
        plgpu.wait_smem_to_gmem(0)
        projections[:, :used] = total
        if used < LANES:
            projections[:, used:LANES] = mosaic.zeros((ROWS, LANES - used), plgpu.Layout.WGMMA)
        plgpu.commit_smem()

    def multiply_directions(self, visit: Array, slopes: Any, staging: Any, out: Any) -> None:
        """Adds `slopes @ directions` to `out`, which the first visit overwrites."""
        first_step = visit * self._direction_steps + self._tiling.num_chunks
        right = self._directions, first_step, self._direction_pieces
        self._multiply(visit, slopes, *right, staging, out)

    def multiply_gaps(self, visit: Array, slopes: Any, staging: Any, out: Any, buffer: Any) -> None:
        """Adds `slopes @ gaps` to `out` likewise. The gaps go through the piece `buffer`."""

        def pieces(step: Array) -> list[Any]:
            for i, piece in enumerate(self._gap_pieces(step)):
                buffer[i] = piece
            plgpu.commit_smem()
            return [buffer.at[i] for i in range(self._tiling.num_pieces)]

        first_step = visit * self._gap_steps + self._tiling.num_chunks
        self._multiply(visit, slopes, self._gaps, first_step, pieces, staging, out)

    def _multiply(
        self,
        visit: Array,
        slopes: Any,
        stream: Stream,
        first_step: Array,
        pieces: Callable[[Array], list[Any]],
        staging: Any,
        out: Any,
    ) -> None:
        plgpu.commit_smem()
        left = tiles.split(tiles.load(slopes), self._tiling.num_pieces)
        num_stages = staging.shape[0]

        @pl.loop(0, self._tiling.num_chunks)
        def _(chunk: Array) -> None:
            def advance() -> None:
                plgpu.wait_smem_to_gmem(num_stages - 1, wait_read_only=True)
                stream.advance(first_step + chunk)

            stage = staging.at[lax.rem(chunk, num_stages)]
            stage[...] = tiles.product(left, pieces(first_step + chunk), advance)
            plgpu.commit_smem()
            target = out.at[:, pl.ds(chunk * CHUNK, CHUNK)]
            copy = functools.partial(plgpu.copy_smem_to_gmem, stage.at[: out.shape[0]], target)
            lax.cond(visit == 0, lambda: copy(), lambda: copy(reduction_op="add"))

    def _gap_pieces(self, step: Array) -> list[Array]:
        fake, real = self._gaps.wait(step)
        real = tiles.load_repeated(real, self._tiling.num_fakes, ROWS)
        return tiles.split(isl_pairs.gap(tiles.load(fake), real), self._tiling.num_pieces)

    def _direction_pieces(self, step: Array) -> list[Any]:
        [pieces] = self._directions.wait(step)
        return [pieces.at[pl.ds(i * LANES, LANES)] for i in range(self._tiling.num_pieces)]
