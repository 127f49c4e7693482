"""Runs a function on the products of all pairs of two sets of vectors, tile by tile.

It differs from `products` in what suits a long epilogue on a short product. The warpgroups
alternate. Only one of them is then at work on its products, with no other to hide its latencies, so
its tiles are small enough to leave registers free, and all that it reads is in shared memory.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int, PyTree

from gpulosses._core.jaxprs import interpret
from gpulosses._mosaic import intrinsics, panels, tiles
from gpulosses._mosaic.launch import pad_to
from gpulosses._mosaic.products import apply_to_tile
from gpulosses._mosaic.registers import load_per_thread

TILE, _TURN = panels.TILE_ROWS, panels.ALTERNATING_WIDTH  # Both are square.
_SHAPE = TILE, TILE


class Side(NamedTuple):
    """The rows or the columns.

    Attributes:
        numbers: 0 or more. A pair is excluded if its two are equal, or if either is 0.
        extras: 32-bit arrays with an entry for each vector.
    """

    vectors: Float[Array, "count depth"]
    numbers: Int[Array, " count"]
    extras: PyTree


def map_pairs(
    name: str,
    epilogue: Callable[[Array, PyTree, PyTree, PyTree], PyTree],
    rows: Side,
    columns: Side,
    factor: Float[Array, ""] | None,
    scalars: PyTree,
    both_ways: bool,
) -> list[PyTree]:
    """The epilogue's results: its scalars with shape `(tiles, m)`, and any one vector as `(m, n)`.

    Args:
        name: for profiles.
        epilogue: takes a row of a tile, the row's and the columns' extras, and the scalars. The
            tile has the products times `factor`, and -inf for excluded pairs and for padding. Its
            `exp` has a relative error of about `1e-7 |x|`, which is no more than products bring.
        rows: m of them.
        columns: n of them.
        factor: or `None` for 1.
        scalars: in float32.
        both_ways: adds a second result to the list, from running on each column of a tile as if it
            were a row. The epilogue must then give only scalars.
    """
    sizes = len(rows.vectors), len(columns.vectors)
    plan = panels.Plan(
        *sizes, rows.vectors.shape[1], rows.vectors.dtype, transposed=True, alternates=True
    )
    padded = plan.padded_rows, plan.padded_columns
    ways = [_Way(epilogue, rows.extras, columns.extras, scalars)]
    ways += [_Way(epilogue, columns.extras, rows.extras, scalars)] * both_ways

    def stored(axis: int, x: Any) -> jax.ShapeDtypeStruct:
        shape = plan.stored_shape if x.shape else (padded[1 - axis] // TILE, padded[axis])
        return jax.ShapeDtypeStruct(shape, x.dtype)

    def unpadded(axis: int, arrays: list[Array]) -> PyTree:
        results, structure = jax.tree.flatten(ways[axis].results)
        pairs = zip(arrays, results, strict=True)
        return structure.unflatten(x[:, : sizes[1 if y.shape else axis]] for x, y in pairs)

    by_side = [
        [pad_to(x, length) for x in jax.tree.leaves(side[1:])]
        for side, length in zip((rows, columns), padded, strict=True)
    ]
    numbers = [x[0].reshape(-1, _TURN) for x in by_side]
    inputs = _Inputs(
        by_side,
        [(x.min(axis=1), x.max(axis=1)) for x in numbers],
        jnp.stack(
            [1.0 if factor is None else factor, *jax.tree.leaves(scalars)], dtype=jnp.float32
        ),
    )
    results = [[stored(i, x) for x in jax.tree.leaves(way.results)] for i, way in enumerate(ways)]
    buffers = panels.store_buffers(rows.vectors.dtype)
    buffers = tiles.swizzled_buffer(jnp.float32, 2, *_SHAPE) if both_ways else buffers
    scratch = jax.tree.map(lambda x: plgpu.SMEM((2, _TURN), x.dtype), by_side), buffers
    consume = functools.partial(_consume, ways, factor is not None)
    arrays = plan.run(name, consume, results, (rows.vectors, columns.vectors), inputs, scratch)
    return list(itertools.starmap(unpadded, enumerate(arrays)))


class _Inputs(NamedTuple):
    """For the rows and the columns: their numbers and extras, and each turn's range of numbers."""

    by_side: list[list[Any]]
    ranges: list[tuple[Any, Any]]
    scalars: Any


@dataclasses.dataclass(frozen=True)
class _Way:
    """The epilogue along one axis, with arrays of the types that it takes."""

    epilogue: Callable[..., PyTree]
    own: PyTree
    others: PyTree
    scalars: PyTree

    @functools.cached_property
    def results(self) -> PyTree:
        return jax.eval_shape(self._flat, *self._types)

    def run(self, tile: Array, own: list[Any], others: list[Any], scalars: list[Array]) -> Any:
        """`own` and `others` are references to the tile's part."""
        by_row = [tiles.load_along(x, 0) for x in own]
        by_column = [tiles.widen(_SHAPE, tiles.load_along(x, 1), 1) for x in others]
        return interpret(self._flat, self._types, [tile, *by_row, *by_column, *scalars], _apply)

    @property
    def _types(self) -> list[jax.ShapeDtypeStruct]:
        types = [jax.ShapeDtypeStruct((TILE,), jnp.float32)]
        for arrays, shape in (self.own, ()), (self.others, (TILE,)), (self.scalars, ()):
            types += [jax.ShapeDtypeStruct(shape, x.dtype) for x in jax.tree.leaves(arrays)]
        return types

    def _flat(self, tile: Array, *extras: Array) -> PyTree:
        structure = jax.tree.structure((self.own, self.others, self.scalars))
        return self.epilogue(tile, *structure.unflatten(extras))


def _consume(
    ways: list[_Way],
    is_scaled: bool,
    block: panels.Block,
    inputs: _Inputs,
    targets: Any,
    scratch: Any,
) -> None:
    warpgroup, buffers = lax.axis_index("warpgroup"), scratch[1]
    staged = [[x.at[warpgroup] for x in side] for side in scratch[0]]
    factor, *scalars = (inputs.scalars[i] for i in range(inputs.scalars.shape[0]))

    @block.for_each_turn
    def _(row: Array, column: Array, multiply: Callable[[], Array]) -> None:
        # Load these early, to hide their latency.
        starts = row, column
        extras = [
            [load_per_thread(x.at[pl.ds(start, _TURN)]) for x in side]
            for side, start in zip(inputs.by_side, starts, strict=True)
        ]
        excludes_any = _may_exclude(inputs.ranges, *starts)
        products = multiply()
        intrinsics.synchronize_warpgroup()  # Other threads may still be reading the last turn's.
        for buffer, x in zip(itertools.chain(*staged), itertools.chain(*extras), strict=True):
            buffer[...] = x
        intrinsics.synchronize_warpgroup()
        sums = []
        for count, offsets in enumerate(itertools.product(range(0, _TURN, TILE), repeat=2)):
            own, others = (
                [x.at[pl.ds(i, TILE)] for x in side]
                for i, side in zip(offsets, staged, strict=True)
            )
            tile = products[tuple(slice(i, i + TILE) for i in offsets)]
            tile = tile * factor if is_scaled else tile
            # Few tiles have an excluded pair, and to test each would slow them all.
            tile = lax.cond(
                excludes_any, functools.partial(_excluded, own[0], others[0]), lambda x: x, tile
            )
            first, across = row + offsets[0], column + offsets[1]
            for way, into in zip(ways, targets, strict=True):
                if way is not ways[0]:
                    tile = _transposed(buffers.at[warpgroup], tile)
                    own, others, first, across = others, own, across, first
                for target, x in zip(
                    into, way.run(tile, own[1:], others[1:], scalars), strict=True
                ):
                    if x.ndim == 1:
                        sums.append((target.at[lax.div(across, TILE), pl.ds(first, TILE)], x))
                    else:
                        panels.store(buffers, target, first, across, x, count)
        # These come last, as the fence in `store` would wait for them.
        for target, x in sums:
            target[...] = x


def _may_exclude(ranges: Any, row: Array, column: Array) -> Array:
    (low, high), (other_low, other_high) = (
        [x[lax.div(start, _TURN)] for x in side]
        for side, start in zip(ranges, (row, column), strict=True)
    )
    return ((low <= other_high) & (other_low <= high)) | (low == 0) | (other_low == 0)


def _excluded(row_numbers: Any, column_numbers: Any, tile: Array) -> Array:
    own = tiles.widen(_SHAPE, tiles.load_along(row_numbers, 0), 0)
    others = tiles.widen(_SHAPE, tiles.load_along(column_numbers, 1), 1)
    return jnp.where((own == others) | (own == 0) | (others == 0), -jnp.inf, tile)


def _transposed(buffer: Any, tile: Array) -> Array:
    """Through shared memory. Summing along a column would take many more shuffles."""
    intrinsics.synchronize_warpgroup()  # Other threads may still be reading the last one.
    tiles.store_transposed(buffer, tile)
    intrinsics.synchronize_warpgroup()
    return tiles.load(buffer)


def _apply(primitive: Any, params: dict[str, Any], inputs: list[Array]) -> Array:
    if primitive is lax.exp_p:
        primitive, inputs = lax.exp2_p, [inputs[0] * math.log2(math.e)]
    return apply_to_tile(_SHAPE, primitive, params, inputs)
