"""A block's loop over many rows, which it loads in groups so that their latencies overlap."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from gpulosses._core.autodiff import add_up
from gpulosses._core.numerics import ceil_div
from gpulosses._mosaic import WARPGROUP, intrinsics
from gpulosses._mosaic.lanes import WARP, Lanes
from gpulosses._mosaic.launch import split_evenly
from gpulosses._mosaic.registers import Fragment, PerThread

T = TypeVar("T")

# Entries for each thread: of a group, and of rows that are few enough to stay in registers.
_IN_A_GROUP, _HELD = 64, 128
_MAX_GROUP_ROWS = 8
_NUM_WARPS = WARPGROUP // WARP


class Row(NamedTuple):
    """One for each set of lanes. Past the last row come copies of it, which are not `is_real`."""

    entries: Array
    number: PerThread
    is_real: PerThread


class Rows(NamedTuple):
    """If there is one group, it is loaded at once, and so is read only once however it is used."""

    group: Callable[[Any], list[Row]]
    num_groups: int

    @staticmethod
    def load(lanes: Lanes, ref: Any, first: Array | int, count: Array | int, most: int) -> "Rows":
        """`count` rows of a flat array, from row `first`. There are at most `most`."""
        turns, entries = ceil_div(most, lanes.num_rows), lanes.fragment.shape[0] // WARPGROUP
        is_held = turns * entries <= _HELD and lanes.count < WARPGROUP
        size = min(max(1, (_HELD if is_held else _IN_A_GROUP) // entries), _MAX_GROUP_ROWS)
        num_groups, size = split_evenly(turns, ceil_div(turns, size))

        def group(index: Array | int) -> list[Row]:
            wanted = [(index * size + i) * lanes.num_rows + lanes.row() for i in range(size)]
            indices = [first + jnp.minimum(x, count - 1) for x in wanted]
            pairs = zip(indices, wanted, strict=True)
            return [Row(lanes.load(ref, lanes.length, i), i, x < count) for i, x in pairs]

        return Rows._of(group, num_groups)

    @staticmethod
    def _of(group: Callable[[Any], list[Row]], num_groups: int) -> "Rows":
        if num_groups > 1:
            return Rows(group, num_groups)
        held = group(0)
        return Rows(lambda _: held, 1)

    def map(self, function: Callable[[Array], Array]) -> "Rows":
        def group(index: Array | int) -> list[Row]:
            return [row._replace(entries=function(row.entries)) for row in self.group(index)]

        return Rows._of(group, self.num_groups)

    def fold(self, update: Callable[[T, Row], T], carry: T) -> T:
        def on_group(index: Array, carry: T) -> T:
            for row in self.group(index):
                carry = update(carry, row)
            return carry

        return lax.fori_loop(0, self.num_groups, on_group, carry)


def exchange_buffer(lanes: Lanes) -> Any:
    """For `sum_over_rows`, which does not use it if the whole block shares a row."""
    return plgpu.SMEM((_NUM_WARPS * (lanes.length if lanes.num_rows > 1 else 1),), jnp.float32)


def sum_over_rows(lanes: Lanes, x: Array, exchange: Any) -> Array:
    """Gives each set of lanes the sum of the vectors that all of them hold."""
    if lanes.num_rows == 1:
        return x
    x, thread = lanes.sum_over_warp(x), Fragment().iota()
    intrinsics.synchronize()  # Other threads may still be reading the last sum.
    lanes.store(exchange, lanes.length, thread // WARP, (thread & (WARP - 1)) < lanes.count, x)
    intrinsics.synchronize()
    return add_up(lanes.load(exchange, lanes.length, Fragment().full(i)) for i in range(_NUM_WARPS))
