"""The main loop of a large product on the tensor cores, which truncate float32 to tf32.

Each block stays on its SM and takes many turns. One of its warpgroups copies panels of the factors
to shared memory, and two multiply them. The blocks of a cluster share the right factor's panels.

The two warpgroups share each turn, which loads the fewest panels. Or they alternate, in CUTLASS's
"ping-pong", so that one works on its products while the other multiplies.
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
from jaxtyping import Array

from gpulosses._core.numerics import ceil_div
from gpulosses._mosaic import NUM_SMS, intrinsics, tiles
from gpulosses._mosaic.launch import launch, split_evenly

TILE_ROWS = 64  # Of one wgmma instruction.
BLOCK_ROWS = 2 * TILE_ROWS
SHARED_WIDTH, ALTERNATING_WIDTH = 256, 128  # Either way, a thread holds 128 products.
_PANEL_BYTES = 128  # Of each row.
_BAND_BYTES = 2**24  # Of the left factor. This much stays in the L2 cache while the right passes.


@dataclasses.dataclass(frozen=True)
class Plan:
    """For an `(m, depth)` matrix times a `(depth, n)` one, which may be stored `transposed`.

    In float32 it must be.
    """

    m: int
    n: int
    depth: int
    dtype: Any
    transposed: bool
    alternates: bool = False

    @property
    def width(self) -> int:
        """Of a turn."""
        return ALTERNATING_WIDTH if self.alternates else SHARED_WIDTH

    @property
    def num_stages(self) -> int:
        return 5 if self.alternates else 4

    @property
    def cluster_size(self) -> int:
        """A cluster saves about 3%, so it does not repay many rows of padding."""
        count = ceil_div(self.m, BLOCK_ROWS)
        return 1 if count % 2 and count < 32 else 2

    @property
    def turns(self) -> tuple[int, int]:
        """Of all the clusters together, along the rows and along the columns."""
        return ceil_div(self.m, self.cluster_size * BLOCK_ROWS), ceil_div(self.n, self.width)

    @property
    def padded_rows(self) -> int:
        return self.turns[0] * self.cluster_size * BLOCK_ROWS

    @property
    def padded_columns(self) -> int:
        return self.turns[1] * self.width

    @property
    def stored_shape(self) -> tuple[int, int]:
        """Of a target for `store`, which must be more than one piece wide.

        Mosaic would drop that axis of TMA's indices, and later pieces would overwrite the first.
        """
        return self.m, max(self.n, 128)

    @property
    def panel_depth(self) -> int:
        return _PANEL_BYTES // self.dtype.itemsize

    @property
    def num_panels(self) -> int:
        """In one turn."""
        return self.depth // self.panel_depth

    @property
    def num_clusters(self) -> int:
        # One too many would run after the others, and so double the time.
        num_sms = getattr(jax.local_devices()[0], "core_count", NUM_SMS)
        return min(num_sms // self.cluster_size, self.turns[0] * self.turns[1])

    def run(
        self,
        name: str,
        consume: Callable[..., None],
        results: Any,
        factors: Sequence[Array],
        inputs: Any,
        scratch: Any,
    ) -> Any:
        """The two warpgroups call `consume(block, inputs, results, scratch)`, with references."""

        def body(factors: Any, inputs: Any, *results: Any, panels: Any, scratch: Any) -> None:
            block, is_copier = Block(self, *panels), lax.axis_index("warpgroup") == 2
            pl.when(is_copier)(lambda: block.copy_panels(*factors))

            @pl.when(~is_copier)
            def _() -> None:
                plgpu.set_max_registers(232, action="increase")
                consume(block, inputs, results, scratch)
                plgpu.wait_smem_to_gmem(0)

        buffers = {"panels": self._buffers(), "scratch": scratch}
        kernel = launch(body, name, results, self.num_clusters, self.cluster_size, 3, **buffers)
        return kernel(factors, inputs)

    def _buffers(self) -> tuple[Any, ...]:
        right = (
            (self.width, self.panel_depth) if self.transposed else (self.panel_depth, self.width)
        )
        freed = functools.partial(plgpu.ClusterBarrier, collective_axes=("cluster",))
        freed = freed if self.cluster_size > 1 else plgpu.Barrier
        return (
            tiles.swizzled_buffer(self.dtype, self.num_stages, BLOCK_ROWS, self.panel_depth),
            tiles.swizzled_buffer(self.dtype, self.num_stages, *right),
            plgpu.Barrier(num_arrivals=2, num_barriers=self.num_stages * (1 + self.alternates)),
            freed(num_arrivals=1 if self.alternates else 2, num_barriers=self.num_stages),
            plgpu.Barrier(num_barriers=2) if self.alternates else None,
        )


@dataclasses.dataclass(frozen=True)
class Block:
    """Inside the kernel. Each stage has a barrier for being `loaded`, and one for being `freed`.

    Warpgroups that alternate have one each for when the tensor cores are `handed_over`.
    """

    plan: Plan
    left: Any
    right: Any
    loaded: Any
    freed: Any
    handed_over: Any

    def for_each_turn(self, step: Callable[[Array, Array, Callable[[], Array]], None]) -> None:
        """`step` takes this warpgroup's first row and column, and a function that multiplies."""
        warpgroup = lax.axis_index("warpgroup")
        first, stride = (warpgroup, 2) if self.plan.alternates else (0, 1)
        offset = 0 if self.plan.alternates else warpgroup * TILE_ROWS

        @pl.loop(first, self._num_turns(), step=stride)
        def _(turn: Array) -> None:
            row, column = self._place(turn)
            step(row + offset, column, lambda: self._multiply(turn, offset))

    def copy_panels(self, left: Any, right: Any) -> None:
        plan = self.plan
        plgpu.set_max_registers(40, action="decrease")

        def copy(turn: Array, rows: Any, columns: Any, panel: Array) -> None:
            stage = self._stage(turn, panel)
            depth = pl.ds(panel * plan.panel_depth, plan.panel_depth)
            is_reused = turn * plan.num_panels + panel >= plan.num_stages
            pl.when(is_reused)(lambda: plgpu.barrier_wait(self.freed.at[stage]))
            # One thread starts the copies. If it ran a lap ahead of another warp, that warp would
            # miss a phase of `freed`, and hang. Barrier 3 is Mosaic's for this warpgroup.
            pl.when(stage == 0)(lambda: intrinsics.ptx("bar.sync 3, 128;"))
            loaded, axes = self._loaded(turn, stage), "cluster" if plan.cluster_size > 1 else None
            plgpu.copy_gmem_to_smem(left.at[rows, depth], self.left.at[stage], loaded)
            source = right.at[(columns, depth) if plan.transposed else (depth, columns)]
            plgpu.copy_gmem_to_smem(source, self.right.at[stage], loaded, collective_axes=axes)

        @pl.loop(0, self._num_turns())
        def _(turn: Array) -> None:
            row, column = self._place(turn)
            window = pl.ds(row, BLOCK_ROWS), pl.ds(column, plan.width)
            pl.loop(0, plan.num_panels)(functools.partial(copy, turn, *window))

        # The other block signals this one's barriers, so this one must not leave before that.
        num_used = jnp.minimum(self._num_turns() * plan.num_panels, plan.num_stages)
        pl.loop(0, num_used)(lambda stage: plgpu.barrier_wait(self.freed.at[stage]))

    def _multiply(self, turn: Array, offset: Array | int) -> Array:
        plan = self.plan
        shape = BLOCK_ROWS if plan.alternates else TILE_ROWS, plan.width

        def free(panel: Array | int) -> None:
            plgpu.barrier_arrive(self.freed.at[self._stage(turn, panel)])

        def accumulate(total: Any) -> Array:
            if plan.alternates:
                pl.when(turn > 0)(lambda: plgpu.barrier_wait(self.handed_over.at[turn & 1]))

            @pl.loop(0, plan.num_panels)
            def _(panel: Array) -> None:
                stage = self._stage(turn, panel)
                plgpu.barrier_wait(self._loaded(turn, stage))
                left, right = self.left.at[stage, pl.ds(offset, shape[0])], self.right.at[stage]
                plgpu.wgmma(total, left, right.T if plan.transposed else right)
                plgpu.wgmma_wait(1)
                pl.when(panel > 0)(lambda: free(panel - 1))

            if plan.alternates:
                other = self.handed_over.at[(turn + 1) & 1]
                pl.when(turn + 1 < self._num_turns())(lambda: plgpu.barrier_arrive(other))
            plgpu.wgmma_wait(0)
            free(plan.num_panels - 1)
            return total[...]

        return pl.run_scoped(accumulate, plgpu.WGMMAAccumulatorRef(shape, jnp.float32))

    def _num_turns(self) -> Array:
        plan = self.plan
        rest = plan.turns[0] * plan.turns[1] - lax.axis_index("block")
        return lax.div(rest + plan.num_clusters - 1, plan.num_clusters)

    def _place(self, turn: Array) -> tuple[Array, Array]:
        """The block's first row and first column."""
        plan = self.plan
        num_bands = ceil_div(plan.dtype.itemsize * plan.depth * plan.padded_rows, _BAND_BYTES)
        index = turn * plan.num_clusters + lax.axis_index("block")
        i, j = plgpu.planar_snake(index, plan.turns, 0, split_evenly(plan.turns[0], num_bands)[1])
        rank = lax.axis_index("cluster") if plan.cluster_size > 1 else 0
        return (i * plan.cluster_size + rank) * BLOCK_ROWS, j * plan.width

    def _stage(self, turn: Array, panel: Array | int) -> Array:
        return lax.rem(turn * self.plan.num_panels + panel, self.plan.num_stages)

    def _loaded(self, turn: Array, stage: Array) -> Any:
        """A warpgroup must see every phase of a barrier, so those that alternate have their own."""
        plan = self.plan
        return self.loaded.at[stage + (turn & 1) * plan.num_stages if plan.alternates else stage]


def store_buffers(dtype: Any) -> Any:
    """For `store`: two for each warpgroup."""
    return tiles.swizzled_buffer(dtype, 2, 2, TILE_ROWS, 128 // jnp.dtype(dtype).itemsize)


def store(
    buffers: Any, target: Any, row: Array, column: Array, tile: Array, count: int = 0
) -> None:
    """In pieces, which take turns in the buffers. `count` such tiles have gone before in this turn.

    TMA drops what lies outside the target.
    """
    width = buffers.shape[-1]
    for index, j in enumerate(range(0, tile.shape[1], width), count * tile.shape[1] // width):
        buffer = buffers.at[lax.axis_index("warpgroup"), index % 2]
        plgpu.wait_smem_to_gmem(1, wait_read_only=True)
        buffer[...] = tile[:, j : j + width]
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(buffer, target.at[pl.ds(row, TILE_ROWS), pl.ds(column + j, width)])
