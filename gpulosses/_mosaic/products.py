"""A large product of half-precision matrices, whose tiles go through a function before any store.

That function, the epilogue, is plain JAX on one row of a tile. Besides what `vectorize` can run, it
may broadcast, and take a sum, a maximum or a minimum of a vector.

Each block stays on its SM and goes through many tiles. One of its warpgroups copies panels of the
factors to shared memory, and two multiply them. The blocks of a cluster share the right factor's.
"""

import dataclasses
import functools
import itertools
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
from gpulosses._mosaic.vectorize import apply_elementwise

# Of the left factor's rows, and of the other two sides.
ROW_MULTIPLE, SIDE_MULTIPLE = 8, 64

# What an epilogue takes at once. A warpgroup multiplies two, but for both it lacks the registers.
_TILE_ROWS, TILE_WIDTH = 64, 128
_BLOCK_ROWS, _DEPTH = 128, 64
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
    *,
    transposed: bool,
    takes_turns: bool,
) -> PyTree:
    """The epilogue's results: its scalars with shape `(tiles, m)`, and any one vector as `(m, n)`.

    Args:
        name: for profiles.
        epilogue: takes float32 products, their columns' indices, and the row's and the columns'
            part of the next two. The last two tiles can reach beyond n, and have zeros there.
        left: the left factor.
        right: the right factor, which is `(n, k)` if `transposed`.
        per_row: arrays of m entries.
        per_column: arrays of up to n entries.
        transposed: as above.
        takes_turns: gives each warpgroup panels of its own, so that one runs its epilogue while
            the other multiplies. Sharing them copies less, and so wins if the epilogue is short.
    """
    (m, depth), n = left.shape, right.shape[0 if transposed else 1]
    plan = _Plan(m, n, depth, transposed, takes_turns)
    num_tiles = plan.num_columns * plan.width // TILE_WIDTH
    extras, structure = jax.tree.flatten((per_row, per_column))
    num_per_row = len(jax.tree.leaves(per_row))
    by_row = [pad_to(x, plan.padded_rows) for x in extras[:num_per_row]]
    by_column = [pad_to(x, num_tiles * TILE_WIDTH) for x in extras[num_per_row:]]
    types = [jax.ShapeDtypeStruct((TILE_WIDTH,), x) for x in (jnp.float32, jnp.int32)]
    types += [jax.ShapeDtypeStruct((), x.dtype) for x in by_row]
    types += [jax.ShapeDtypeStruct((TILE_WIDTH,), x.dtype) for x in by_column]

    def flat(products: Array, columns: Array, *extras: Array) -> PyTree:
        return epilogue(products, columns, *structure.unflatten(extras))

    results, result_structure = jax.tree.flatten(jax.eval_shape(flat, *types))
    stored = next((x.dtype for x in results if x.shape), left.dtype)
    is_vector, by_tile = [bool(x.shape) for x in results], (num_tiles, plan.padded_rows)
    results = [jax.ShapeDtypeStruct((m, n) if x.shape else by_tile, x.dtype) for x in results]

    def body(factors: Sequence[Any], rows: Any, columns: Any, *targets: Any, scratch: Any) -> None:
        block = _Block(plan, *scratch)
        run = functools.partial(interpret, flat, types, apply=_apply)
        is_copier = lax.axis_index("warpgroup") == 2
        pl.when(is_copier)(lambda: block.copy_panels(*factors))
        pl.when(~is_copier)(lambda: block.multiply_tiles(run, rows, columns, targets))

    scratch = plan.scratch(left.dtype, stored)
    kernel = launch(body, name, results, plan.num_clusters, plan.cluster_size, 3, scratch=scratch)
    outputs = kernel((left, right), by_row, by_column)
    pairs = zip(outputs, is_vector, strict=True)
    return result_structure.unflatten(x if whole else x[:, :m] for x, whole in pairs)


@dataclasses.dataclass(frozen=True)
class _Plan:
    """In a turn, each block of a cluster multiplies out `_BLOCK_ROWS` by `width` entries."""

    m: int
    n: int
    depth: int
    transposed: bool
    takes_turns: bool

    @property
    def width(self) -> int:
        return TILE_WIDTH if self.takes_turns else 2 * TILE_WIDTH

    @property
    def own_rows(self) -> int:
        """Of one warpgroup."""
        return _BLOCK_ROWS if self.takes_turns else _BLOCK_ROWS // 2

    @property
    def num_stages(self) -> int:
        return 6 if self.takes_turns else 4

    @property
    def num_steps(self) -> int:
        return self.depth // _DEPTH

    @property
    def cluster_size(self) -> int:
        """A cluster saves about 3%, so it does not repay many rows of padding."""
        count = ceil_div(self.m, _BLOCK_ROWS)
        return 1 if count % 2 and count < 32 else 2

    @property
    def num_rows(self) -> int:
        """Of the clusters' turns, as is `num_columns`."""
        return ceil_div(self.m, self.cluster_size * _BLOCK_ROWS)

    @property
    def num_columns(self) -> int:
        return ceil_div(self.n, self.width)

    @property
    def padded_rows(self) -> int:
        return self.num_rows * self.cluster_size * _BLOCK_ROWS

    @property
    def num_clusters(self) -> int:
        # One too many would run after the others, and so double the time.
        num_sms = getattr(jax.local_devices()[0], "core_count", NUM_SMS)
        return min(num_sms // self.cluster_size, self.num_rows * self.num_columns)

    def scratch(self, dtype: Any, stored: Any) -> tuple[Any, ...]:
        stages, users = self.num_stages, 1 if self.takes_turns else 2
        right = (self.width, _DEPTH) if self.transposed else (_DEPTH, self.width)
        freed = functools.partial(plgpu.ClusterBarrier, collective_axes=("cluster",))
        freed = freed if self.cluster_size > 1 else plgpu.Barrier
        return (
            tiles.swizzled_buffer(dtype, stages, _BLOCK_ROWS, _DEPTH),
            tiles.swizzled_buffer(dtype, stages, *right),
            tiles.swizzled_buffer(stored, 2, 2, _TILE_ROWS, 128 // stored.itemsize),
            # A warpgroup must see each use of a barrier, so those that take turns have their own.
            plgpu.Barrier(num_arrivals=2, num_barriers=stages * 2 // users),
            freed(num_arrivals=users, num_barriers=stages),
        )


@dataclasses.dataclass(frozen=True)
class _Block:
    """Inside the kernel."""

    plan: _Plan
    left: Any
    right: Any
    staging: Any
    loaded: Any
    freed: Any

    def copy_panels(self, left: Any, right: Any) -> None:
        plan = self.plan
        plgpu.set_max_registers(40, action="decrease")

        def copy(turn: Array, row: Array, columns: Any, step: Array) -> None:
            stage, depth = self._stage(turn, step), pl.ds(step * _DEPTH, _DEPTH)
            is_reused = turn * plan.num_steps + step >= plan.num_stages
            pl.when(is_reused)(lambda: plgpu.barrier_wait(self.freed.at[stage]))
            # Mosaic's barrier for this warpgroup, so that no warp falls a whole phase behind.
            intrinsics.ptx("bar.sync 3, 128;")
            loaded = self._loaded(turn, stage)
            rows = left.at[pl.ds(row, _BLOCK_ROWS), depth]
            plgpu.copy_gmem_to_smem(rows, self.left.at[stage], loaded)
            panel = right.at[(columns, depth) if plan.transposed else (depth, columns)]
            axes = "cluster" if plan.cluster_size > 1 else None
            plgpu.copy_gmem_to_smem(panel, self.right.at[stage], loaded, collective_axes=axes)

        @pl.loop(0, self._num_turns())
        def _(turn: Array) -> None:
            row, column = self._place(turn)
            columns = pl.ds(column, plan.width)
            pl.loop(0, plan.num_steps)(functools.partial(copy, turn, row, columns))

        # The other block signals this one's barriers, so this one must not leave before that.
        num_used = jnp.minimum(self._num_turns() * plan.num_steps, plan.num_stages)
        pl.loop(0, num_used)(lambda stage: plgpu.barrier_wait(self.freed.at[stage]))

    def multiply_tiles(self, run: Any, per_row: Any, per_column: Any, targets: Any) -> None:
        plan, warpgroup, count = self.plan, lax.axis_index("warpgroup"), self._num_turns()
        plgpu.set_max_registers(232, action="increase")
        first, stride = (warpgroup, 2) if plan.takes_turns else (0, 1)
        offset = 0 if plan.takes_turns else warpgroup * plan.own_rows

        def load(ref: Any, window: Any, axis: int) -> Array:
            return plgpu.load(ref.at[window], layout=_TILE.reduce(1 - axis), optimized=False)

        @pl.loop(0, lax.div(count - first + stride - 1, stride))
        def _(index: Array) -> None:
            row, column = self._place(turn := first + index * stride)
            row, tops = row + offset, range(0, plan.own_rows, _TILE_ROWS)
            # These are loaded early, to hide their latency.
            by_row = {i: [load(x, pl.ds(row + i, _TILE_ROWS), 0) for x in per_row] for i in tops}
            products = self._multiply(turn, offset)
            for i, j in itertools.product(tops, range(0, plan.width, TILE_WIDTH)):
                tile, start = products[i : i + _TILE_ROWS, j : j + TILE_WIDTH], column + j
                columns = start + plgpu.broadcasted_iota(jnp.int32, tile.shape, 1, layout=_TILE)
                by_column = (_widen(load(x, pl.ds(start, TILE_WIDTH), 1), 1) for x in per_column)
                results = run([tile, columns, *by_row[i], *by_column])
                for target, x in zip(targets, results, strict=True):
                    if x.ndim == 1:
                        target[lax.div(start, TILE_WIDTH), pl.ds(row + i, _TILE_ROWS)] = x
                    else:
                        self._store(target, row + i, start, x)

        plgpu.wait_smem_to_gmem(0)

    def _multiply(self, turn: Array, offset: Array | int) -> Array:
        plan = self.plan

        def free(step: Array | int) -> None:
            plgpu.barrier_arrive(self.freed.at[self._stage(turn, step)])

        def accumulate(total: Any) -> Array:
            @pl.loop(0, plan.num_steps)
            def _(step: Array) -> None:
                stage = self._stage(turn, step)
                plgpu.barrier_wait(self._loaded(turn, stage))
                left, right = (
                    self.left.at[stage, pl.ds(offset, plan.own_rows)],
                    self.right.at[stage],
                )
                plgpu.wgmma(total, left, right.T if plan.transposed else right)
                plgpu.wgmma_wait(1)
                pl.when(step > 0)(lambda: free(step - 1))

            plgpu.wgmma_wait(0)
            free(plan.num_steps - 1)
            return total[...]

        shape = plan.own_rows, plan.width
        return pl.run_scoped(accumulate, plgpu.WGMMAAccumulatorRef(shape, jnp.float32))

    def _store(self, target: Any, row: Array, column: Array, tile: Array) -> None:
        """In pieces, through two buffers. TMA drops what lies outside the target."""
        width = self.staging.shape[-1]
        for index, j in enumerate(range(0, TILE_WIDTH, width)):
            buffer = self.staging.at[lax.axis_index("warpgroup"), index % 2]
            plgpu.wait_smem_to_gmem(1, wait_read_only=True)
            buffer[...] = tile[:, j : j + width]
            plgpu.commit_smem()
            window = pl.ds(row, _TILE_ROWS), pl.ds(column + j, width)
            plgpu.copy_smem_to_gmem(buffer, target.at[window])

    def _num_turns(self) -> Array:
        plan = self.plan
        rest = plan.num_rows * plan.num_columns - lax.axis_index("block")
        return lax.div(rest + plan.num_clusters - 1, plan.num_clusters)

    def _place(self, turn: Array) -> tuple[Array, Array]:
        """The block's first row and first column."""
        plan, rank = self.plan, lax.axis_index("cluster") if self.plan.cluster_size > 1 else 0
        num_bands = ceil_div(2 * plan.depth * plan.padded_rows, _BAND_BYTES)
        index = turn * plan.num_clusters + lax.axis_index("block")
        shape = plan.num_rows, plan.num_columns
        i, j = plgpu.planar_snake(index, shape, 0, split_evenly(plan.num_rows, num_bands)[1])
        return (i * plan.cluster_size + rank) * _BLOCK_ROWS, j * plan.width

    def _stage(self, turn: Array, step: Array | int) -> Array:
        return lax.rem(turn * self.plan.num_steps + step, self.plan.num_stages)

    def _loaded(self, turn: Array, stage: Array) -> Any:
        own = lax.rem(turn, 2) * self.plan.num_stages if self.plan.takes_turns else 0
        return self.loaded.at[own + stage]


def _apply(primitive: Any, params: dict[str, Any], inputs: list[Array]) -> Array:
    """A step of the epilogue. Its vectors are whole tiles, and its scalars one for each row."""
    if primitive.name in ("broadcast_in_dim", "reshape", "squeeze", "stop_gradient", "copy"):
        return inputs[0]
    if primitive in _REDUCTIONS:
        return _REDUCTIONS[primitive](inputs[0], axis=1)
    if all(x.ndim < 2 for x in inputs):
        return apply_elementwise(_TILE.reduce(1), primitive, params, inputs)
    inputs = [_widen(x, 0) if x.ndim == 1 else x for x in inputs]
    return apply_elementwise(_TILE, primitive, params, inputs)


def _widen(x: Array, axis: int) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(x, (_TILE_ROWS, TILE_WIDTH), (axis,)), _TILE)
