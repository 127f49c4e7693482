"""A kernel that runs a JAX function on every row, reading each entry once.

The rows are short enough for the registers of one block. `lanes` says what the function may do.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from gpulosses._core.compat import materialize
from gpulosses._core.numerics import ceil_div
from gpulosses._mosaic import NUM_SMS, WARPGROUP, intrinsics
from gpulosses._mosaic.lanes import WARP, Lanes
from gpulosses._mosaic.launch import block_index, launch, pad_to
from gpulosses._mosaic.registers import Fragment

_TILE_BYTES, _MAX_STEPS = 2**14, 8
_VECTOR_BYTES = 16  # The most that a thread loads at once.
_MIN_BLOCKS = 8 * NUM_SMS  # A small input gets small tiles, so that it still fills the card.
_SUMMING_BLOCKS = 16 * NUM_SMS


def map_rows(name: str, function: Callable[..., Any], *arrays: Array) -> Any:
    """`function`'s results for each row.

    The first array has shape `(groups, rows, length)`, and the others broadcast to that. A last
    axis of 1, in an array or a result, stands for a scalar.
    """
    return _Kernel(name, function, arrays, sums_rows=False)()


def sum_rows(name: str, function: Callable[..., Any], *arrays: Array) -> list[Array]:
    """As `map_rows`, but adds up each group's results, which are float32 vectors."""
    parts = jnp.stack(_Kernel(name, function, arrays, sums_rows=True)())
    count, num_groups, num_parts, length = parts.shape
    # Sum in two stages. XLA would give one tall, narrow sum too few threads.
    parts = pad_to(parts, count, num_groups, WARP * ceil_div(num_parts, WARP), length)
    halfway = materialize(jnp.sum(parts.reshape(count, num_groups, -1, WARP, length), axis=2))
    return list(jnp.sum(halfway, axis=2))


@dataclasses.dataclass(frozen=True)
class _Kernel:
    """A block goes through its tiles of rows, and through each tile in steps of `lanes.num_rows`.

    Where few threads share a row, their loads and stores would each touch a small part of many
    cache lines. A tile is then staged: copied whole through shared memory.
    """

    name: str
    function: Callable[..., Any]
    arrays: Sequence[Array]
    sums_rows: bool

    def __call__(self) -> Any:
        num_groups, num_rows, length = self.arrays[0].shape
        results, structure = jax.tree.flatten(jax.eval_shape(self.function, *self._types))
        if self.sums_rows:
            shapes = [(num_groups, self._num_blocks * self._sums_per_block, length)] * len(results)
        else:
            shapes = [(num_groups, num_rows, x.size) for x in results]
        results = [jax.ShapeDtypeStruct(x, y.dtype) for x, y in zip(shapes, results, strict=True)]
        staged = self._by_row([*self.arrays, *([] if self.sums_rows else results)])
        buffers = {
            i: plgpu.SMEM((self._tile_rows * x.shape[2],), _in_memory(x.dtype))
            for i, x in staged.items()
            if self._is_staged
        }
        flat = [jax.ShapeDtypeStruct((x.size,), x.dtype) for x in results]
        body = functools.partial(self._body, [*self.arrays, *results])
        kernel = launch(
            body,
            self.name,
            flat,
            num_groups * self._num_blocks,
            buffers=buffers,
        )
        # Mosaic packs booleans into bits, where XLA gives each a byte.
        outputs = kernel(*(x.ravel().astype(_in_memory(x.dtype)) for x in self.arrays))
        return structure.unflatten(map(jnp.reshape, outputs, shapes))

    @property
    def _types(self) -> list[jax.ShapeDtypeStruct]:
        shapes = (() if x.shape[2] == 1 else x.shape[2:] for x in self.arrays)
        return [jax.ShapeDtypeStruct(x, y.dtype) for x, y in zip(shapes, self.arrays, strict=True)]

    @property
    def _num_rows(self) -> int:
        return self.arrays[0].shape[1]

    def _by_row(self, arrays: Sequence[Any]) -> dict[int, Any]:
        return {i: x for i, x in enumerate(arrays) if x.shape[:2] == self.arrays[0].shape[:2]}

    @functools.cached_property
    def _lanes(self) -> Lanes:
        widest = max(x.itemsize for x in self._by_row(self.arrays).values() if x.shape[2] > 1)
        return Lanes.for_rows(self.arrays[0].shape[2], widest)

    @property
    def _is_staged(self) -> bool:
        row_bytes = self._lanes.length * self.arrays[0].itemsize
        return self._lanes.count < WARP and row_bytes > _VECTOR_BYTES

    @property
    def _tile_rows(self) -> int:
        row_bytes = sum(x.shape[2] * x.itemsize for x in self._by_row(self.arrays).values())
        steps = min(_TILE_BYTES // (row_bytes * self._lanes.num_rows), _MAX_STEPS)
        total_rows = math.prod(self.arrays[0].shape[:2])
        steps = min(steps, total_rows // (_MIN_BLOCKS * self._lanes.num_rows))
        return self._lanes.num_rows * (max(steps, 1) if self._is_staged else 1)

    @property
    def _tiles_per_block(self) -> int:
        if not self.sums_rows:
            return 1
        blocks = ceil_div(_SUMMING_BLOCKS, len(self.arrays[0]))
        return ceil_div(self._num_rows, self._tile_rows * blocks)

    @property
    def _num_blocks(self) -> int:
        """For each group."""
        return ceil_div(self._num_rows, self._tile_rows * self._tiles_per_block)

    @property
    def _sums_per_block(self) -> int:
        return WARPGROUP // max(self._lanes.count, WARP)

    def _body(self, types: Sequence[Any], *refs: Any, buffers: dict[int, Any]) -> None:
        lanes, (group, block) = self._lanes, block_index(self._num_blocks)
        inputs, outputs = range(len(self.arrays)), range(len(self.arrays), len(refs))
        by_row, widths = self._by_row(self.arrays), [x.shape[2] for x in types]
        shared = {
            i: lanes.load(refs[i], widths[i], Fragment().full(group * int(len(types[i]) > 1)))
            for i in inputs
            if i not in by_row
        }

        def on_tile(tile: Array, sums: list[Array]) -> list[Array]:
            first = (block * self._tiles_per_block + tile) * self._tile_rows

            def on_rows(step: Array, sums: list[Array]) -> list[Array]:
                local = step * lanes.num_rows + lanes.row()
                is_real = first + local < self._num_rows
                row = group * self._num_rows + jnp.minimum(first + local, self._num_rows - 1)
                memory, row = (buffers, local) if buffers else (refs, row)
                own = {i: lanes.load(memory[i], widths[i], row) for i in by_row}
                args = [(own | shared)[i] for i in inputs]
                args = [
                    x != 0 if y.dtype == jnp.bool else x for x, y in zip(args, types, strict=False)
                ]
                results = lanes.run(self.function, args, self._types)
                if self.sums_rows:
                    terms = (jnp.where(lanes.as_vector(is_real), x, 0) for x in results)
                    return list(map(jnp.add, sums, terms))
                for i, result in zip(outputs, results, strict=True):
                    lanes.store(memory[i], widths[i], row, is_real, result)
                return sums

            windows = {i: self._window(types[i], group, first) for i in buffers}
            if buffers:
                loaded = {i: windows[i].load(refs[i]) for i in by_row}
                if self._tiles_per_block > 1:
                    synchronize()  # Other threads may still be reading the last tile.
                for i, values in loaded.items():
                    windows[i].stage(buffers[i], values)
                synchronize()
            sums = lax.fori_loop(0, self._tile_rows // lanes.num_rows, on_rows, sums)
            if buffers and not self.sums_rows:
                synchronize()
                for i in outputs:
                    windows[i].store(refs[i], buffers[i])
            return sums

        zeros = [lanes.fragment.full(jnp.float32(0))] * (len(outputs) if self.sums_rows else 0)
        sums = lax.fori_loop(0, self._tiles_per_block, on_tile, zeros)
        rows_each = lanes.num_rows // self._sums_per_block
        place = lax.axis_index("block") * self._sums_per_block + lanes.row() // rows_each
        for i, total in zip(outputs, sums, strict=False):
            is_first = lanes.row() % rows_each == 0
            lanes.store(refs[i], widths[i], place, is_first, lanes.sum_over_warp(total))

    def _window(self, array: Any, group: Array, first_row: Array) -> "Window":
        width, size = array.shape[2], self._tile_rows * array.shape[2]
        vector_size = math.gcd(
            size, self._num_rows * width, _VECTOR_BYTES // _in_memory(array.dtype).itemsize
        )
        start, stop = group * self._num_rows + first_row, (group + 1) * self._num_rows
        return Window(start * width, stop * width, size, vector_size)


@dataclasses.dataclass(frozen=True)
class Window:
    """`size` entries of a flat array, from `start`. Any from `stop` on are junk."""

    start: Array
    stop: Array
    size: int
    vector_size: int

    def load(self, ref: Any) -> Array:
        starts = jnp.minimum(self.start + self._offsets(), self.stop - self.vector_size)
        return intrinsics.gather(ref, starts, self._fragment)

    def stage(self, buffer: Any, values: Array) -> None:
        offsets = self._offsets()
        intrinsics.scatter(buffer, offsets, offsets < self.size, values, self._fragment)

    def store(self, ref: Any, buffer: Any) -> None:
        offsets, starts = self._offsets(), self.start + self._offsets()
        inside = jnp.minimum(offsets, self.size - self.vector_size)
        values = intrinsics.gather(buffer, inside, self._fragment)
        mask = (offsets < self.size) & (starts < self.stop)
        intrinsics.scatter(ref, starts, mask, values, self._fragment)

    @property
    def _fragment(self) -> Fragment:
        return Fragment(ceil_div(self.size, WARPGROUP * self.vector_size), self.vector_size)

    def _offsets(self) -> Array:
        return self._fragment.starts.iota() * self.vector_size


def _in_memory(dtype: Any) -> Any:
    return jnp.dtype(jnp.int32) if dtype == jnp.bool else dtype


def synchronize() -> None:
    intrinsics.ptx("bar.sync 0;")
