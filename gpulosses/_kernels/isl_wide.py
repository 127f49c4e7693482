"""Visits every pair of a sample and a direction when the samples are long vectors.

A visit takes one tile, 64 rows of gaps that hold as many whole samples as fit, and one block of
128 directions. The tensor cores project the tile into shared memory. Then each thread takes one
direction and goes through the samples. For a gradient, the tensor cores multiply its slopes by the
directions or by the gaps.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from gpulosses._kernels import mosaic
from gpulosses._kernels.isl_pairs import PairFunction, Registers
from gpulosses._kernels.mosaic import LANES
from gpulosses._kernels.stream import CHUNK, Stream, product, split_in_kernel, split_in_xla

Parameters = Float[Array, "directions parameters"]

_ROWS = 64
_SKEW = 8  # Unused columns that put consecutive rows in different banks of shared memory.
_RESIDENT_BLOCKS = 2 * mosaic.MULTIPROCESSORS
_PROJECTIONS = plgpu.SMEM((_ROWS, LANES + _SKEW), jnp.float32)


@dataclasses.dataclass(frozen=True)
class Wide:
    gaps: Float[Array, "N K dim"]
    directions: Float[Array, "directions dim"]
    num_pieces: int

    def sum(
        self, function: PairFunction, parameters: Parameters, width: int
    ) -> Float[Array, "directions width"]:
        """Sums the `width` results of `function` over samples."""
        num_shares, share_size = mosaic.share_out(
            self._num_tiles, _RESIDENT_BLOCKS // self._num_blocks
        )

        def body(*refs: Any, projections: Any, **scratch: Any) -> None:
            *operands, parameters_ref, out_ref = refs
            share, block = mosaic.block_index(self._num_blocks)
            first = share * share_size
            num_visits = jnp.minimum(share_size, self._num_tiles - first)
            visits = self._visits(operands, scratch, num_visits, lambda i: (first + i, block))
            values = _load_parameters(parameters_ref, block)

            def visit(index: Array, totals: Registers) -> Registers:
                def add_sample(sample: Array, totals: Registers) -> Registers:
                    terms = function(self._load_sample(projections, sample), values)
                    return list(map(lax.add, terms, totals))

                visits.project(index, projections)
                remaining = len(self.gaps) - (first + index) * self._samples_per_tile
                count = jnp.minimum(self._samples_per_tile, remaining)
                return lax.fori_loop(0, count, add_sample, totals)

            totals = lax.fori_loop(0, num_visits, visit, [mosaic.zeros()] * width)
            for i, total in enumerate(totals):
                out_ref[share, i, pl.ds(block * LANES, LANES)] = total

        shares = self._run(
            body,
            "isl_wide_sum",
            (num_shares, width, self._num_blocks * LANES),
            num_shares * self._num_blocks,
            parameters,
            projections=_PROJECTIONS,
        )
        return jnp.sum(shares, axis=0).T[: len(self.directions)]

    def gap_gradient(self, slopes: PairFunction, parameters: Parameters) -> Float[Array, "N K dim"]:
        num_samples, num_fakes, dim = self.gaps.shape
        used_rows = self._samples_per_tile * num_fakes

        def body(*refs: Any, workspace: Any, **scratch: Any) -> None:
            *operands, parameters_ref, out_ref = refs
            projections, staging = workspace
            tile, _ = mosaic.block_index(1)
            visits = self._visits(
                operands, scratch, self._num_blocks, lambda i: (tile, i), direction_passes=2
            )

            def visit(block: Array, _: None) -> None:
                values = _load_parameters(parameters_ref, block)

                def overwrite_with_slopes(sample: Array, _: None) -> None:
                    for k, slope in enumerate(
                        slopes(self._load_sample(projections, sample), values)
                    ):
                        projections[sample * num_fakes + k, :LANES] = slope

                visits.project(block, projections)
                lax.fori_loop(0, self._samples_per_tile, overwrite_with_slopes, None)
                left = self._load_split(projections.at[:, :LANES])
                out = out_ref.at[pl.ds(tile * used_rows, used_rows)]
                visits.pull_back(block, left, visits.directions, staging, out)

            lax.fori_loop(0, self._num_blocks, visit, None)
            plgpu.wait_smem_to_gmem(0)

        # The copy engine drops what falls outside the result, so that seldom needs padding.
        columns = dim if dim % 4 == 0 and dim >= CHUNK else self._num_chunks * CHUNK
        gradient = self._run(
            body,
            "isl_wide_gap_gradient",
            (max(num_samples * num_fakes, used_rows), columns),
            self._num_tiles,
            parameters,
            workspace=plgpu.RefUnion(_PROJECTIONS, _staging(_ROWS)),
        )
        return gradient[: num_samples * num_fakes, :dim].reshape(self.gaps.shape)

    def direction_gradient(
        self, slopes: PairFunction, parameters: Parameters
    ) -> Float[Array, "directions dim"]:
        _, num_fakes, dim = self.gaps.shape
        # A share's result is as large as two tiles of gaps for each block of directions.
        max_shares = min(_RESIDENT_BLOCKS // self._num_blocks, self._num_tiles // 2)
        num_shares, share_size = mosaic.share_out(self._num_tiles, max_shares)

        def body(*refs: Any, workspace: Any, transposed: Any, **scratch: Any) -> None:
            *operands, parameters_ref, out_ref = refs
            projections, staging = workspace
            share, block = mosaic.block_index(self._num_blocks)
            first = share * share_size
            num_visits = jnp.minimum(share_size, self._num_tiles - first)
            visits = self._visits(
                operands, scratch, num_visits, lambda i: (first + i, block), gap_passes=2
            )
            values = _load_parameters(parameters_ref, block)
            for unused_row in range(self._samples_per_tile * num_fakes, _ROWS):
                transposed[:, unused_row] = mosaic.zeros()

            def store_slopes(sample: Array, _: None) -> None:
                for k, slope in enumerate(slopes(self._load_sample(projections, sample), values)):
                    transposed[:, sample * num_fakes + k] = slope

            def visit(index: Array, _: None) -> None:
                visits.project(index, projections)
                lax.fori_loop(0, self._samples_per_tile, store_slopes, None)
                left = self._load_split(transposed.at[:, :_ROWS])
                out = out_ref.at[share, pl.ds(block * LANES, LANES)]
                visits.pull_back(index, left, visits.gaps, staging, out)

            lax.fori_loop(0, num_visits, visit, None)
            plgpu.wait_smem_to_gmem(0)

        shares = self._run(
            body,
            "isl_wide_direction_gradient",
            (num_shares, self._num_blocks * LANES, self._num_chunks * CHUNK),
            num_shares * self._num_blocks,
            parameters,
            workspace=plgpu.RefUnion(_PROJECTIONS, _staging(LANES)),
            transposed=plgpu.SMEM((LANES, _ROWS + _SKEW), jnp.float32),
        )
        return jnp.sum(shares, axis=0)[: len(self.directions), :dim]

    @property
    def _samples_per_tile(self) -> int:
        return _ROWS // self.gaps.shape[1]

    @property
    def _num_tiles(self) -> int:
        return pl.cdiv(len(self.gaps), self._samples_per_tile)

    @property
    def _num_blocks(self) -> int:
        return pl.cdiv(len(self.directions), LANES)

    @property
    def _num_chunks(self) -> int:
        return pl.cdiv(self.gaps.shape[2], CHUNK)

    def _run(
        self,
        body: Callable[..., None],
        name: str,
        out_shape: tuple[int, ...],
        grid_size: int,
        parameters: Parameters,
        **scratch: Any,
    ) -> Array:
        """Launches `body` on the operands, padded with zeros to whole tiles and then split."""
        _, num_fakes, dim = self.gaps.shape
        columns, lanes = self._num_chunks * CHUNK, self._num_blocks * LANES
        gaps = mosaic.pad_to(self.gaps, self._num_tiles * self._samples_per_tile, num_fakes, dim)
        tiles = mosaic.pad_to(
            gaps.reshape(self._num_tiles, -1, dim), self._num_tiles, _ROWS, columns
        )
        kernel = mosaic.launch(
            body,
            name,
            out_shape,
            grid_size,
            gap_stream=Stream.allocate(_ROWS, self.num_pieces),
            direction_stream=Stream.allocate(LANES, self.num_pieces),
            **scratch,
        )
        return kernel(
            *split_in_xla(tiles.reshape(-1, columns), self.num_pieces),
            *split_in_xla(mosaic.pad_to(self.directions, lanes, columns), self.num_pieces),
            mosaic.pad_to(parameters.T, parameters.shape[1], lanes),
        )

    def _visits(
        self,
        operands: list[Any],
        scratch: dict[str, Any],
        num_visits: Array | int,
        place: Callable[[Array], tuple[Array, Array]],
        gap_passes: int = 1,
        direction_passes: int = 1,
    ) -> "_Visits":
        """Starts loading for a run of visits. `place` gives each one's tile and block."""

        def operand(side: int, name: str, passes: int) -> _Operand:
            def locate(number: Array) -> tuple[Array, Array]:
                visit, step = mosaic.divide(number, passes * self._num_chunks)
                return place(visit)[side], mosaic.divide(step, self._num_chunks)[1]

            pieces = operands[side * self.num_pieces :][: self.num_pieces]
            stream = Stream(pieces, scratch[name], locate, num_visits * passes * self._num_chunks)
            stream.start()
            return _Operand(stream, passes * self._num_chunks)

        return _Visits(
            operand(0, "gap_stream", gap_passes),
            operand(1, "direction_stream", direction_passes),
            self._num_chunks,
        )

    def _load_sample(self, projections: Any, sample: Array) -> Registers:
        num_fakes = self.gaps.shape[1]
        rows = (sample * num_fakes + k for k in range(num_fakes))
        return [mosaic.load_lanes(projections.at[row, :LANES]) for row in rows]

    def _load_split(self, slopes: Any) -> list[Array]:
        plgpu.commit_smem()
        tile = plgpu.load(slopes, layout=plgpu.Layout.WGMMA, optimized=False)
        return split_in_kernel(tile, self.num_pieces)


@dataclasses.dataclass(frozen=True)
class _Operand:
    stream: Stream
    steps_per_visit: int


@dataclasses.dataclass(frozen=True)
class _Visits:
    """The two matrix products of a visit, which go through the vectors chunk by chunk."""

    gaps: _Operand
    directions: _Operand
    num_chunks: int

    def project(self, visit: Array, projections: Any) -> None:
        def add_chunk(chunk: Array, total: Array) -> Array:
            gap_step = visit * self.gaps.steps_per_visit + chunk
            direction_step = visit * self.directions.steps_per_visit + chunk
            gaps = self.gaps.stream.wait(gap_step)
            directions = self.directions.stream.wait(direction_step)
            # Tensor cores round their sums towards zero, which would add up over long vectors.
            term = product(gaps, [piece.transpose((1, 0)) for piece in directions])
            plgpu.commit_smem()
            self.gaps.stream.release(gap_step)
            self.directions.stream.release(direction_step)
            return total + term

        zeros = mosaic.zeros((_ROWS, LANES), plgpu.Layout.WGMMA)
        total = lax.fori_loop(0, self.num_chunks, add_chunk, zeros)
        # The last visit's results may be leaving from this memory, for where this one adds to.
        plgpu.wait_smem_to_gmem(0)
        projections[:, :LANES] = total
        plgpu.commit_smem()

    def pull_back(
        self, visit: Array, slopes: list[Array], operand: _Operand, staging: Any, out: Any
    ) -> None:
        """Adds `slopes @ operand` to `out`, which the first visit overwrites."""

        def write_chunk(chunk: Array, _: None) -> None:
            step = visit * operand.steps_per_visit + self.num_chunks + chunk
            result = product(slopes, operand.stream.wait(step))
            plgpu.wait_smem_to_gmem(staging.shape[0] - 1, wait_read_only=True)
            plgpu.commit_smem()
            operand.stream.release(step)
            stage = staging.at[mosaic.divide(chunk, staging.shape[0])[1]]
            stage[...] = result
            plgpu.commit_smem()
            source, target = stage.at[: out.shape[0]], out.at[:, pl.ds(chunk * CHUNK, CHUNK)]
            lax.cond(
                visit == 0,
                lambda: plgpu.copy_smem_to_gmem(source, target),
                lambda: plgpu.copy_smem_to_gmem(source, target, reduction_op="add"),
            )

        lax.fori_loop(0, self.num_chunks, write_chunk, None)


def _staging(rows: int) -> Any:
    return plgpu.SMEM((2, rows, CHUNK), jnp.float32)


def _load_parameters(parameters: Any, block: Array) -> Registers:
    lanes = pl.ds(block * LANES, LANES)
    return [mosaic.load_lanes(parameters.at[i, lanes]) for i in range(parameters.shape[0])]
