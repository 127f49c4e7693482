"""A large product of half-precision matrices, whose tiles go through a function before any store.

That function, the epilogue, is plain JAX on one row of a tile. Besides what `vectorize` can run, it
may broadcast, and take a sum, a maximum or a minimum of a vector.

Each block stays on its SM and takes many turns. One of its warpgroups copies panels of the factors
to shared memory, and two multiply them. The blocks of a cluster share the right factor's panels.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, PyTree

from gpulosses._core.jaxprs import interpret
from gpulosses._core.numerics import ceil_div
from gpulosses._mosaic import NUM_SMS, intrinsics, tiles
from gpulosses._mosaic.launch import launch, pad_to, split_evenly
from gpulosses._mosaic.vectorize import PASSED_THROUGH, apply_elementwise

# In a turn, a block multiplies out two tiles by two. An epilogue has the registers for only one.
_TILE_ROWS, TILE_WIDTH = 64, 128
_BLOCK_ROWS, BLOCK_WIDTH = 2 * _TILE_ROWS, 2 * TILE_WIDTH
_PANEL_DEPTH, _STAGES = 64, 4
_BAND_BYTES = 2**24  # Of the left factor. This much stays in the L2 cache while the right passes.
_TILE = plgpu.Layout.WGMMA
_REDUCTIONS = {lax.reduce_sum_p: jnp.sum, lax.reduce_max_p: jnp.max, lax.reduce_min_p: jnp.min}


def map_tiles(
    name: str,
    epilogue: Callable[[Array, Array, PyTree, PyTree], PyTree],
    left: Float[Array, "m k"],
    right: Float[Array, "k n"] | Float[Array, "n k"],
    per_row: PyTree,
    per_column: PyTree,
    transposed: bool,
) -> PyTree:
    """The epilogue's results: its scalars with shape `(tiles, m)`, and any one vector as `(m, n)`.

    Args:
        name: for profiles.
        epilogue: takes float32 products, their columns' indices, and the row's and the columns'
            part of the next two. The tiles run on to a multiple of `BLOCK_WIDTH`, with zeros.
        left: the left factor.
        right: the right factor.
        per_row: arrays of m entries.
        per_column: arrays of up to n entries.
        transposed: whether `right` is `(n, k)`.
    """
    (m, depth), n = left.shape, right.shape[0 if transposed else 1]
    plan = _Plan(m, n, depth, transposed)
    structure, padded_columns = (
        jax.tree.structure((per_row, per_column)),
        plan.turns[1] * BLOCK_WIDTH,
    )
    by_row = [pad_to(x, plan.padded_rows) for x in jax.tree.leaves(per_row)]
    by_column = [pad_to(x, padded_columns) for x in jax.tree.leaves(per_column)]
    types = [jax.ShapeDtypeStruct((TILE_WIDTH,), x) for x in (jnp.float32, jnp.int32)]
    types += [jax.ShapeDtypeStruct((), x.dtype) for x in by_row]
    types += [jax.ShapeDtypeStruct((TILE_WIDTH,), x.dtype) for x in by_column]

    def flat(products: Array, columns: Array, *extras: Array) -> PyTree:
        return epilogue(products, columns, *structure.unflatten(extras))

    def body(factors: Sequence[Any], rows: Any, columns: Any, *targets: Any, scratch: Any) -> None:
        block, run = _Block(plan, *scratch), functools.partial(interpret, flat, types, apply=_apply)
        is_copier = lax.axis_index("warpgroup") == 2
        pl.when(is_copier)(lambda: block.copy_panels(*factors))
        pl.when(~is_copier)(lambda: block.multiply_tiles(run, rows, columns, targets))

    results, result_structure = jax.tree.flatten(jax.eval_shape(flat, *types))
    by_tile = padded_columns // TILE_WIDTH, plan.padded_rows
    stored = [jax.ShapeDtypeStruct((m, n) if x.shape else by_tile, x.dtype) for x in results]
    scratch = plan.scratch(left.dtype, next((x.dtype for x in results if x.shape), left.dtype))
    kernel = launch(body, name, stored, plan.num_clusters, plan.cluster_size, 3, scratch=scratch)
    pairs = zip(kernel((left, right), by_row, by_column), results, strict=True)
    return result_structure.unflatten(x if result.shape else x[:, :m] for x, result in pairs)


@dataclasses.dataclass(frozen=True)
class _Plan:
    m: int
    n: int
    depth: int
    transposed: bool

    @property
    def cluster_size(self) -> int:
        """A cluster saves about 3%, so it does not repay many rows of padding."""
        count = ceil_div(self.m, _BLOCK_ROWS)
        return 1 if count % 2 and count < 32 else 2

    @property
    def turns(self) -> tuple[int, int]:
        """Of all the clusters together, along the rows and along the columns."""
        return ceil_div(self.m, self.cluster_size * _BLOCK_ROWS), ceil_div(self.n, BLOCK_WIDTH)

    @property
    def padded_rows(self) -> int:
        return self.turns[0] * self.cluster_size * _BLOCK_ROWS

    @property
    def num_panels(self) -> int:
        """In one turn."""
        return self.depth // _PANEL_DEPTH

    @property
    def num_clusters(self) -> int:
        # One too many would run after the others, and so double the time.
        num_sms = getattr(jax.local_devices()[0], "core_count", NUM_SMS)
        return min(num_sms // self.cluster_size, self.turns[0] * self.turns[1])

    def scratch(self, dtype: Any, stored: Any) -> tuple[Any, ...]:
        right = (BLOCK_WIDTH, _PANEL_DEPTH) if self.transposed else (_PANEL_DEPTH, BLOCK_WIDTH)
        freed = functools.partial(plgpu.ClusterBarrier, collective_axes=("cluster",))
        freed = freed if self.cluster_size > 1 else plgpu.Barrier
        return (
            tiles.swizzled_buffer(dtype, _STAGES, _BLOCK_ROWS, _PANEL_DEPTH),
            tiles.swizzled_buffer(dtype, _STAGES, *right),
            tiles.swizzled_buffer(stored, 2, 2, _TILE_ROWS, 128 // stored.itemsize),
            plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES),
            freed(num_arrivals=2, num_barriers=_STAGES),
        )


@dataclasses.dataclass(frozen=True)
class _Block:
    """Inside the kernel. Each stage has a barrier for being `loaded`, and one for being `freed`."""

    plan: _Plan
    left: Any
    right: Any
    staging: Any
    loaded: Any
    freed: Any

    def copy_panels(self, left: Any, right: Any) -> None:
        plan = self.plan
        plgpu.set_max_registers(40, action="decrease")

        def copy(turn: Array, rows: Any, columns: Any, panel: Array) -> None:
            stage, depth = self._stage(turn, panel), pl.ds(panel * _PANEL_DEPTH, _PANEL_DEPTH)
            is_reused = turn * plan.num_panels + panel >= _STAGES
            pl.when(is_reused)(lambda: plgpu.barrier_wait(self.freed.at[stage]))
            # One thread starts the copies. If it ran a lap ahead of another warp, that warp would
            # miss a phase of `freed`, and hang. Barrier 3 is Mosaic's for this warpgroup.
            pl.when(stage == 0)(lambda: intrinsics.ptx("bar.sync 3, 128;"))
            loaded, axes = self.loaded.at[stage], "cluster" if plan.cluster_size > 1 else None
            plgpu.copy_gmem_to_smem(left.at[rows, depth], self.left.at[stage], loaded)
            source = right.at[(columns, depth) if plan.transposed else (depth, columns)]
            plgpu.copy_gmem_to_smem(source, self.right.at[stage], loaded, collective_axes=axes)

        @pl.loop(0, self._num_turns())
        def _(turn: Array) -> None:
            row, column = self._place(turn)
            window = pl.ds(row, _BLOCK_ROWS), pl.ds(column, BLOCK_WIDTH)
            pl.loop(0, plan.num_panels)(functools.partial(copy, turn, *window))

        # The other block signals this one's barriers, so this one must not leave before that.
        num_used = jnp.minimum(self._num_turns() * plan.num_panels, _STAGES)
        pl.loop(0, num_used)(lambda stage: plgpu.barrier_wait(self.freed.at[stage]))

    def multiply_tiles(self, run: Any, per_row: Any, per_column: Any, targets: Any) -> None:
        plgpu.set_max_registers(232, action="increase")
        offset = lax.axis_index("warpgroup") * _TILE_ROWS

        def load(ref: Any, window: Any, axis: int) -> Array:
            return plgpu.load(ref.at[window], layout=_TILE.reduce(1 - axis), optimized=False)

        @pl.loop(0, self._num_turns())
        def _(turn: Array) -> None:
            row, column = self._place(turn)
            rows = pl.ds(row + offset, _TILE_ROWS)
            by_row = [load(x, rows, 0) for x in per_row]  # Early, to hide their latency.
            products = self._multiply(turn, offset)
            for j in range(0, BLOCK_WIDTH, TILE_WIDTH):
                tile, start = products[:, j : j + TILE_WIDTH], column + j
                columns = start + plgpu.broadcasted_iota(jnp.int32, tile.shape, 1, layout=_TILE)
                by_column = (_widen(load(x, pl.ds(start, TILE_WIDTH), 1), 1) for x in per_column)
                results = run([tile, columns, *by_row, *by_column])
                for target, x in zip(targets, results, strict=True):
                    if x.ndim == 1:
                        target[lax.div(start, TILE_WIDTH), rows] = x
                    else:
                        self._store(target, rows, start, x)

        plgpu.wait_smem_to_gmem(0)

    def _multiply(self, turn: Array, offset: Array) -> Array:
        plan = self.plan

        def free(panel: Array | int) -> None:
            plgpu.barrier_arrive(self.freed.at[self._stage(turn, panel)])

        def accumulate(total: Any) -> Array:
            @pl.loop(0, plan.num_panels)
            def _(panel: Array) -> None:
                stage = self._stage(turn, panel)
                plgpu.barrier_wait(self.loaded.at[stage])
                left, right = self.left.at[stage, pl.ds(offset, _TILE_ROWS)], self.right.at[stage]
                plgpu.wgmma(total, left, right.T if plan.transposed else right)
                plgpu.wgmma_wait(1)
                pl.when(panel > 0)(lambda: free(panel - 1))

            plgpu.wgmma_wait(0)
            free(plan.num_panels - 1)
            return total[...]

        total = plgpu.WGMMAAccumulatorRef((_TILE_ROWS, BLOCK_WIDTH), jnp.float32)
        return pl.run_scoped(accumulate, total)

    def _store(self, target: Any, rows: Any, column: Array, tile: Array) -> None:
        """In pieces, through two buffers. TMA drops what lies outside the target."""
        width = self.staging.shape[-1]
        for index, j in enumerate(range(0, TILE_WIDTH, width)):
            buffer = self.staging.at[lax.axis_index("warpgroup"), index % 2]
            plgpu.wait_smem_to_gmem(1, wait_read_only=True)
            buffer[...] = tile[:, j : j + width]
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(buffer, target.at[rows, pl.ds(column + j, width)])

    def _num_turns(self) -> Array:
        plan = self.plan
        rest = plan.turns[0] * plan.turns[1] - lax.axis_index("block")
        return lax.div(rest + plan.num_clusters - 1, plan.num_clusters)

    def _place(self, turn: Array) -> tuple[Array, Array]:
        """The block's first row and first column."""
        plan = self.plan
        num_bands = ceil_div(2 * plan.depth * plan.padded_rows, _BAND_BYTES)
        index = turn * plan.num_clusters + lax.axis_index("block")
        i, j = plgpu.planar_snake(index, plan.turns, 0, split_evenly(plan.turns[0], num_bands)[1])
        rank = lax.axis_index("cluster") if plan.cluster_size > 1 else 0
        return (i * plan.cluster_size + rank) * _BLOCK_ROWS, j * BLOCK_WIDTH

    def _stage(self, turn: Array, panel: Array | int) -> Array:
        return lax.rem(turn * self.plan.num_panels + panel, _STAGES)


def _apply(primitive: Any, params: dict[str, Any], inputs: list[Array]) -> Array:
    """A step of the epilogue. Its vectors are whole tiles, and its scalars one for each row."""
    if primitive.name in PASSED_THROUGH:
        return inputs[0]
    if primitive in _REDUCTIONS:
        return _REDUCTIONS[primitive](inputs[0], axis=1)
    if all(x.ndim < 2 for x in inputs):
        return apply_elementwise(_TILE.reduce(1), primitive, params, inputs)
    inputs = [_widen(x, 0) if x.ndim == 1 else x for x in inputs]
    return apply_elementwise(_TILE, primitive, params, inputs)


def _widen(x: Array, axis: int) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(x, (_TILE_ROWS, TILE_WIDTH), (axis,)), _TILE)
