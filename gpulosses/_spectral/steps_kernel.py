"""Power iteration in one launch for each step, or in one for all steps if the matrix is small.

A step reads the matrix once, where two products would read it twice: each block adds up
`(row · right) row` over its own rows, and the next launch starts by adding up the blocks' sums.
Each block also rescales its own rows, so that no pass is spent on finding a common scale.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from gpulosses._core.autodiff import add_up
from gpulosses._core.compat import materialize
from gpulosses._core.dispatch import CannotRun
from gpulosses._core.numerics import ceil_div, divide_or_zero
from gpulosses._mosaic import NUM_SMS, WARPGROUP, intrinsics
from gpulosses._mosaic.lanes import WARP, Lanes
from gpulosses._mosaic.launch import f32_array, launch, split_evenly
from gpulosses._mosaic.registers import Fragment, PerThread
from gpulosses._mosaic.row_groups import Row, Rows, exchange_buffer, sum_over_rows
from gpulosses._spectral.scaling import (
    divide_by_norm,
    divide_by_scale,
    largest_part,
    normalize,
    normalize_any,
    scale_of,
)
from gpulosses._spectral.steps import Matrix, Vector, fits_indices, nudged

_MAX_BLOCKS = 3 * NUM_SMS
# These count entries.
_ONE_BLOCK = 2**14  # The largest matrix that one block takes all the steps on.
_PER_BLOCK = 2**12  # The least that is worth another block.
_LARGE_BLOCK = 2**14
_SHARED_SUMS = 2**14  # The most that each block adds up for itself, to save XLA's launch.
_MAX_ROW_IN_A_WARP = 32 * WARP  # A block's sum of a longer one takes a barrier.


class _Step(NamedTuple):
    """What a step gives, for each block and in that block's scale."""

    sums: Float[Array, " blocks*n"]
    left: Float[Array, " blocks*rows"]
    squares: Float[Array, " blocks"]  # The sum of those of `left`.


def iterate(num_steps: int, matrix: Matrix, vector: Vector) -> list[Array]:
    """The estimate, and the left and the right vector."""
    plan, flat = _Plan(*matrix.shape), matrix.ravel()
    if plan.num_blocks == 1:
        left, value, right, factors = _all_steps(plan, num_steps, flat, vector)
    else:
        step, largest = _first_step(plan, flat, vector)
        # The maximum, broadcast. XLA fuses it with what follows only if it meets its own operand.
        overall = jnp.maximum(largest, jnp.max(largest))
        weights = materialize(_share(largest, overall) ** 2)[:, None]

        def sums_of(step: _Step) -> Array:
            if plan.blocks_add_sums:
                return step.sums
            return jnp.sum(step.sums.reshape(plan.num_blocks, -1) * weights, axis=0)

        def advance(_: Array, step: _Step) -> _Step:
            return _next_step(plan, flat, largest, sums_of(step))

        step = lax.fori_loop(1, num_steps, advance, step, unroll=16)
        left = step.left
        value, right, factors = _finish(plan, vector, largest, sums_of(step), step.squares)
    left = left.reshape(plan.num_blocks, -1) * factors[:, None]
    return [value[0], left.ravel()[: len(matrix)], right]


def gram_times(scaled: Matrix, vector: Vector) -> Vector:
    """`scaledᵀ scaled vector`, for a matrix from `rescale`."""
    plan = _Plan(*scaled.shape)

    def body(block: _Block, matrix: Any, vector: Any, *results: Any) -> None:
        block.write_step(block.own_rows(matrix), block.load(vector), *results)

    step = _Step(*plan.launch(body, plan.step_types)(scaled.ravel(), vector))
    return jnp.sum(step.sums.reshape(plan.num_blocks, -1), axis=0)


def _all_steps(plan: "_Plan", num_steps: int, matrix: Array, vector: Vector) -> Any:
    def body(block: _Block, matrix: Any, vector: Any, left: Any, *results: Any) -> None:
        rows, start = block.own_rows(matrix), block.start(vector)
        largest = block.largest(rows)
        rows = block.rescaled(rows, largest)

        def advance(_: Array, state: tuple[Array, PerThread]) -> tuple[Array, PerThread]:
            return block.step(rows, block.run(_to_unit_size, [state[0]]), left)

        first = block.run(nudged, [start]), _full(0.0)
        total, squares = lax.fori_loop(0, num_steps, advance, first)
        factor = block.finish(start, total, block.sum(squares), largest, *results[:2])
        block.store(results[2], 1, factor)

    return plan.launch(body, (plan.step_types.left, *plan.result_types))(matrix, vector)


def _first_step(plan: "_Plan", matrix: Array, vector: Vector) -> tuple[_Step, Array]:
    """Also gives each block's largest entry."""

    def body(block: _Block, matrix: Any, vector: Any, largest: Any, *results: Any) -> None:
        rows, right = block.own_rows(matrix), block.run(nudged, [block.start(vector)])
        block.store(largest, 1, own := block.largest(rows))
        block.write_step(block.rescaled(rows, own), right, *results)

    results = f32_array(plan.num_blocks), *plan.step_types
    largest, *step = plan.launch(body, results)(matrix, vector)
    return _Step(*step), largest


def _next_step(plan: "_Plan", matrix: Array, largest: Array, sums: Array) -> _Step:
    def body(block: _Block, matrix: Any, largest: Any, sums: Any, *results: Any) -> None:
        rows, own = block.own_rows(matrix), block.lanes.load(largest, 1, _block_index())
        right = block.run(_to_unit_size, [block.add_sums(sums, largest)])
        block.write_step(block.rescaled(rows, own), right, *results)

    return _Step(*plan.launch(body, plan.step_types)(matrix, largest, sums))


def _finish(plan: "_Plan", vector: Vector, largest: Array, sums: Array, squares: Array) -> Any:
    def body(block: _Block, vector: Any, largest: Any, sums: Any, squares: Any, *out: Any) -> None:
        start, each_square = block.load(vector), block.per_block(squares)
        total, overall = block.add_sums(sums, largest), block.overall(largest)
        shares = [block.run(_share, [], x, overall) for x in block.per_block(largest)]
        is_real = [index < plan.num_blocks for index in block.block_indices()]
        terms = map(lambda real, x, y: jnp.where(real, x * x * y, 0), is_real, shares, each_square)
        square = _full(jnp.sum(add_up(terms)))
        factor = block.finish(block.run(_direction, [start]), total, square, overall, *out[:2])
        for index, real, share in zip(block.block_indices(), is_real, shares, strict=True):
            intrinsics.scatter(out[2], index, real, share * factor, Fragment())

    return plan.launch(body, plan.result_types, 1)(vector, largest, sums, squares)


def _share(largest: Array, overall: Array) -> Array:
    """A block's scale over the matrix's. A block of zeros has scale 1, which may be far more."""
    return jnp.minimum(divide_by_scale(scale_of(largest), scale_of(overall)), 1)


def _direction(x: Vector) -> Vector:
    return normalize_any(x)[0]


def _to_unit_size(x: Vector) -> Vector:
    return divide_by_norm(x, largest_part(x))


def _full(value: Any) -> PerThread:
    return Fragment().full(value)


def _block_index() -> PerThread:
    return _full(lax.axis_index("block"))


@dataclasses.dataclass(frozen=True)
class _Plan:
    """How blocks share the rows of an m by n matrix, and threads a row."""

    m: int
    n: int

    def __post_init__(self) -> None:
        if not (need := fits_indices((self.m, self.n))).is_met:  # Only a shard's size counts.
            raise CannotRun(need.otherwise)

    @property
    def rows_each(self) -> int:
        size, most_sums = self.m * self.n, _SHARED_SUMS // self.n
        count = 1 if size <= _ONE_BLOCK else ceil_div(size, _PER_BLOCK)
        if most_sums**2 >= self.m:
            # A block reads `count` sums and `m / count` rows, which is least near the root of m.
            count = min(count, most_sums, 2 * math.isqrt(self.m))
        elif count > NUM_SMS:
            # Once every SM has a block, more sums cost XLA more than they save, up to large blocks.
            count = max(NUM_SMS, size // _LARGE_BLOCK)
        return split_evenly(self.m, min(count, _MAX_BLOCKS))[1]

    @property
    def num_blocks(self) -> int:
        return ceil_div(self.m, self.rows_each)

    @property
    def blocks_add_sums(self) -> bool:
        return self.num_blocks * self.n <= _SHARED_SUMS

    @property
    def lanes(self) -> Lanes:
        lanes = Lanes.for_rows(self.n, itemsize=4)
        count = min(lanes.count, WARP) if self.n <= _MAX_ROW_IN_A_WARP else WARPGROUP
        return dataclasses.replace(lanes, count=count).spread_over(self.rows_each)

    @property
    def step_types(self) -> Any:
        sizes = self.n, self.rows_each, 1
        return _Step._make(f32_array(self.num_blocks * size) for size in sizes)

    @property
    def result_types(self) -> Any:
        """The estimate, the right vector, and what to multiply each block's `left` by."""
        return f32_array(1), f32_array(self.n), f32_array(self.num_blocks)

    def launch(self, body: Callable[..., None], results: Any, num_blocks: int = 0) -> Any:
        def on_block(*refs: Any, exchange: Any) -> None:
            body(_Block(self, self.lanes, exchange), *refs)

        num_blocks, exchange = num_blocks or self.num_blocks, exchange_buffer(self.lanes)
        return launch(on_block, "power_step", tuple(results), num_blocks, exchange=exchange)


@dataclasses.dataclass(frozen=True)
class _Block:
    """Inside a kernel. The threads of each row hold a copy of every vector, as `lanes` lays out."""

    plan: _Plan
    lanes: Lanes
    exchange: Any

    def run(self, function: Callable[..., Any], vectors: Sequence[Array], *scalars: Array) -> Any:
        types = [f32_array(self.plan.n)] * len(vectors) + [f32_array()] * len(scalars)
        results = self.lanes.run(function, [*vectors, *scalars], types)
        return results[0] if len(results) == 1 else results

    def load(self, ref: Any) -> Array:
        return self.lanes.load(ref, self.plan.n, _full(0))

    def store(self, ref: Any, width: int, x: Array) -> None:
        """Into this block's row."""
        self.lanes.store(ref, width, _block_index(), self.lanes.row() == 0, x)

    def block_indices(self) -> list[PerThread]:
        """They run on past the last block, to fill the threads."""
        return [Fragment().iota() + start for start in range(0, self.plan.num_blocks, WARPGROUP)]

    def per_block(self, ref: Any) -> list[PerThread]:
        last = self.plan.num_blocks - 1
        return [self.lanes.load(ref, 1, jnp.minimum(x, last)) for x in self.block_indices()]

    def sum(self, per_row: PerThread) -> PerThread:
        return _full(jnp.sum(per_row) * (1 / self.lanes.count))

    def start(self, vector: Any) -> Array:
        return self.run(_direction, [self.load(vector)])

    def own_rows(self, matrix: Any) -> Rows:
        most = self.plan.rows_each
        first = lax.axis_index("block") * most
        return Rows.load(self.lanes, matrix, first, jnp.minimum(most, self.plan.m - first), most)

    def largest(self, rows: Rows) -> PerThread:
        def update(largest: PerThread, row: Row) -> PerThread:
            own = intrinsics.absolute(row.entries, self.lanes.fragment.layout)
            own = intrinsics.reduce_in_thread(own, self.lanes.fragment, is_max=True)
            return intrinsics.maximum(largest, own, Fragment().layout)

        return _full(jnp.max(rows.fold(update, _full(0.0))))

    def overall(self, largest: Any) -> PerThread:
        return _full(jnp.max(functools.reduce(jnp.maximum, self.per_block(largest))))

    def rescaled(self, rows: Rows, largest: PerThread) -> Rows:
        scale = self.run(scale_of, [], largest)
        return rows.map(lambda entries: self.run(divide_by_scale, [entries], scale))

    def step(self, rows: Rows, right: Array, left: Any) -> tuple[Array, PerThread]:
        """Writes the block's part of `left`. Returns its sum, and each thread's sum of squares."""

        def update(sums: tuple[Array, PerThread], row: Row) -> tuple[Array, PerThread]:
            product = self.run(lambda x, y: jnp.sum(x * y), [row.entries, right])
            product = jnp.where(row.is_real, product, 0)
            self.lanes.store(left, 1, row.number, row.is_real, product)
            return sums[0] + self.lanes.as_vector(product) * row.entries, sums[1] + product**2

        total, squares = rows.fold(update, (self.lanes.fragment.full(0.0), _full(0.0)))
        return sum_over_rows(self.lanes, total, self.exchange), squares

    def write_step(self, rows: Rows, right: Array, sums: Any, left: Any, squares: Any) -> None:
        total, own_squares = self.step(rows, right, left)
        self.store(sums, self.plan.n, total)
        self.store(squares, 1, self.sum(own_squares))

    def add_sums(self, sums: Any, largest: Any) -> Array:
        """In the matrix's scale."""
        if not self.plan.blocks_add_sums:
            return self.load(sums)
        count, lanes = self.plan.num_blocks, self.lanes
        rows, overall = Rows.load(lanes, sums, 0, count, count), self.overall(largest)

        def update(total: Array, row: Row) -> Array:
            share = self.run(_share, [], lanes.load(largest, 1, row.number), overall)
            return total + lanes.as_vector(jnp.where(row.is_real, share**2, 0)) * row.entries

        return sum_over_rows(lanes, rows.fold(update, lanes.fragment.full(0.0)), self.exchange)

    def finish(
        self, start: Array, total: Array, square: PerThread, largest: PerThread, *results: Any
    ) -> PerThread:
        """Writes the estimate and the right vector. Returns 1 over the length of `left`."""

        def normalized(start: Vector, total: Vector, square: Array, largest: Array) -> Any:
            factor = divide_or_zero(1, jnp.sqrt(square))
            right, value = normalize(total * factor)
            return value * scale_of(largest), jnp.where(value > 0, right, start), factor

        value, right, factor = self.run(normalized, [start, total], square, largest)
        self.store(results[0], 1, value)
        self.store(results[1], self.plan.n, right)
        return factor
