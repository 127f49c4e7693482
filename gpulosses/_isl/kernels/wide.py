"""Goes through every pair of a sample and a direction when the samples are long vectors.

The tensor cores project a tile of gaps into shared memory (`tile_products`). Then each thread takes
one direction and loops over the tile's samples. For a gradient, it leaves derivatives for the
tensor cores to multiply by the directions or by the gaps.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from gpulosses._isl.bins import Temperatures
from gpulosses._isl.kernels import pairs
from gpulosses._isl.kernels.pairs import AddPair, Parameters, Registers
from gpulosses._isl.kernels.passes import Passes, Totals
from gpulosses._isl.kernels.tile_products import ROWS, TileProducts, Tiling
from gpulosses._isl.reference import BinSums
from gpulosses._mosaic import NUM_SMS, WARPGROUP, tiles
from gpulosses._mosaic.launch import block_index, f32_array, fold, launch, pad_to, split_evenly
from gpulosses._mosaic.registers import load_per_thread, zeros

_RESIDENT_BLOCKS = 2 * NUM_SMS
_SKEW = 8  # Unused columns that put consecutive rows in different banks of shared memory.
_PROJECTIONS = plgpu.SMEM((ROWS, WARPGROUP + _SKEW), jnp.float32)


class Wide(Passes):
    @property
    def _tiling(self) -> Tiling:
        num_samples, num_fakes, dim = self.fake.shape
        return Tiling(num_samples, num_fakes, len(self.directions), dim, 2 if self._is_fast else 3)

    @property
    def _unroll(self) -> int:
        limit = pairs.unroll(self.fake.shape[1], len(self.fake) * len(self.directions))
        return max(n for n in range(1, limit + 1) if self._tiling.samples_per_tile % n == 0)

    def _sum(self, add: AddPair, parameters: Parameters, width: int) -> Totals:
        tiling = self._tiling
        max_splits = _RESIDENT_BLOCKS // tiling.num_blocks
        num_splits, split_size = split_evenly(tiling.num_tiles, max_splits)

        def body(*refs: Any, pipelines: Any, projections: Any) -> None:
            *operands, parameters_ref, out_ref = refs
            split, block = block_index(tiling.num_blocks)
            first = split * split_size
            num_tasks = jnp.minimum(split_size, tiling.num_tiles - first)
            tasks = TileProducts(
                tiling, operands, pipelines, num_tasks, lambda i: (first + i, block)
            )
            pair = self._pairs(parameters_ref, block, projections)

            def add_sample(sample: Array, totals: Registers) -> Registers:
                return add(totals, *pair(sample))

            def add_tile(index: Array, totals: Registers) -> Registers:
                tasks.project(index, projections)
                remaining = tiling.num_samples - (first + index) * tiling.samples_per_tile
                count = jnp.minimum(tiling.samples_per_tile, remaining)
                return fold(count, add_sample, totals, self._unroll)

            totals = lax.fori_loop(0, num_tasks, add_tile, [zeros()] * width)
            for i, total in enumerate(totals):
                out_ref[split, i, pl.ds(block * WARPGROUP, WARPGROUP)] = total

        shape = (num_splits, width, tiling.num_blocks * WARPGROUP)
        grid = num_splits * tiling.num_blocks
        partial_sums = self._run(body, "sum", shape, grid, parameters, projections=_PROJECTIONS)
        return jnp.sum(partial_sums, axis=0).T[: tiling.num_directions]

    def fake_gradient(self, temperatures: Temperatures, cotangent: BinSums) -> Array:
        derivatives, parameters = self._derivatives(temperatures, cotangent)
        tiling = self._tiling

        def body(*refs: Any, pipelines: Any, shared: Any) -> None:
            *operands, parameters_ref, out_ref = refs
            projections, staging = shared
            tile = block_index(1)[0]
            out = out_ref.at[pl.ds(tile * tiling.used_rows, tiling.used_rows)]
            tasks = TileProducts(
                tiling,
                operands,
                pipelines,
                tiling.num_blocks,
                lambda i: (tile, i),
                direction_passes=2,
            )

            @pl.loop(0, tiling.num_blocks)
            def _(block: Array) -> None:
                pair = self._pairs(parameters_ref, block, projections)
                tasks.project(block, projections)

                def overwrite_with_derivatives(sample: Array, _: None) -> None:
                    for k, derivative in enumerate(derivatives(*pair(sample))):
                        projections[sample * tiling.num_fakes + k, :WARPGROUP] = derivative

                fold(tiling.samples_per_tile, overwrite_with_derivatives, None, self._unroll)
                tasks.multiply_directions(block, projections.at[:, :WARPGROUP], staging, out)

            plgpu.wait_smem_to_gmem(0)

        shared = tiles.overlaid(_PROJECTIONS, tiles.float_buffer(4, ROWS))
        padded = self._run(
            body, "fake_gradient", tiling.fake_shape, tiling.num_tiles, parameters, shared=shared
        )
        rows = padded[: tiling.num_samples * tiling.num_fakes, : tiling.dim]
        return rows.reshape(tiling.num_samples, tiling.num_fakes, tiling.dim)

    def direction_gradient(self, temperatures: Temperatures, cotangent: BinSums) -> Array:
        derivatives, parameters = self._derivatives(temperatures, cotangent)
        tiling = self._tiling
        # With two tiles or more for each block, its partial sums are no larger than the fakes.
        max_splits = min(_RESIDENT_BLOCKS // tiling.num_blocks, tiling.num_tiles // 2)
        num_splits, split_size = split_evenly(tiling.num_tiles, max_splits)

        def body(*refs: Any, pipelines: Any, shared: Any, transposed: Any, gaps: Any) -> None:
            *operands, parameters_ref, out_ref = refs
            projections, staging = shared
            split, block = block_index(tiling.num_blocks)
            out = out_ref.at[split, pl.ds(block * WARPGROUP, WARPGROUP)]
            first = split * split_size
            num_tasks = jnp.minimum(split_size, tiling.num_tiles - first)
            tasks = TileProducts(
                tiling, operands, pipelines, num_tasks, lambda i: (first + i, block), gap_passes=2
            )
            pair = self._pairs(parameters_ref, block, projections)
            for unused_row in range(tiling.used_rows, ROWS):
                transposed[:, unused_row] = zeros()

            @pl.loop(0, num_tasks)
            def _(index: Array) -> None:
                tasks.project(index, projections)

                # Samples past the end have gaps of 0, and so add nothing.
                @pl.loop(0, tiling.samples_per_tile)
                def _(sample: Array) -> None:
                    for k, derivative in enumerate(derivatives(*pair(sample))):
                        transposed[:, sample * tiling.num_fakes + k] = derivative

                tasks.multiply_gaps(index, transposed.at[:, :ROWS], staging, out, gaps)

            plgpu.wait_smem_to_gmem(0)

        partial_sums = self._run(
            body,
            "direction_gradient",
            (num_splits, tiling.num_blocks * WARPGROUP, tiling.num_chunks * tiles.CHUNK),
            num_splits * tiling.num_blocks,
            parameters,
            shared=tiles.overlaid(_PROJECTIONS, tiles.float_buffer(2, WARPGROUP)),
            transposed=plgpu.SMEM((WARPGROUP, ROWS + _SKEW), jnp.float32),
            gaps=tiles.piece_buffer(tiling.num_pieces, ROWS),
        )
        return jnp.sum(partial_sums, axis=0)[: tiling.num_directions, : tiling.dim]

    def _run(
        self,
        body: Callable[..., None],
        name: str,
        shape: tuple[int, ...],
        grid: int,
        parameters: Parameters,
        **scratch: Any,
    ) -> Array:
        pipelines = self._tiling.pipeline_scratch()
        result = f32_array(*shape)
        kernel = launch(body, f"isl_wide_{name}", result, grid, pipelines=pipelines, **scratch)
        columns = pad_to(parameters.T, parameters.shape[1], self._tiling.num_blocks * WARPGROUP)
        return kernel(*self._tiling.operands(self.fake, self.real, self.directions), columns)

    def _pairs(
        self, parameters: Any, block: Array, projections: Any
    ) -> Callable[[Array], tuple[Registers, Registers]]:
        """From a sample's place in the tile to its projected gaps and the block's parameters."""
        num_fakes, columns = self._tiling.num_fakes, pl.ds(block * WARPGROUP, WARPGROUP)
        values = [load_per_thread(parameters.at[i, columns]) for i in range(parameters.shape[0])]

        def pair(sample: Array) -> tuple[Registers, Registers]:
            rows = (sample * num_fakes + k for k in range(num_fakes))
            return [load_per_thread(projections.at[row, :WARPGROUP]) for row in rows], values

        return pair
