"""The sums of `_isl.laplace` in one kernel, which keeps a direction's sources in shared memory.

A block sorts the sources, and scans them from both sides. Then each target finds its two
neighbours among them by bisection. So the targets are never sorted, and nothing is put back in
order. Sources that do not fit are taken in chunks, as their sums add up. With so few samples that
each has a thread, comparing all pairs is quicker.
"""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from gpulosses._isl.laplace import SOURCES_PER_CHUNK, masses
from gpulosses._isl.sorting import Rows
from gpulosses._mosaic import NUM_SMS, WARPGROUP, intrinsics
from gpulosses._mosaic.bitonic import Row, share
from gpulosses._mosaic.launch import block_index, f32_array, fold, launch, split_evenly
from gpulosses._mosaic.registers import Fragment, PerThread, load_per_thread, zeros

Point = tuple[PerThread, PerThread]  # A position, and a decayed sum there.

_TARGETS_PER_THREAD = 8  # A bisection waits for each load, so several run side by side.
_UNROLL, _UNROLLED_PAIRS = 4, 8
_RESIDENT_BLOCKS = 2 * NUM_SMS
_MAX_PARTIAL_SUMS = 2**23  # Each group's sums are written to memory and read back.


def sums(
    sources: Rows, targets: Rows, scales: Float[Array, " directions"], *weights: Rows
) -> list[Rows]:
    """With weights, the density alone. Without, also the masses below and above."""
    (count, num_sources), num_targets = sources.shape, targets.shape[1]
    row = Row.of_at_least(min(num_sources, SOURCES_PER_CHUNK))
    num_chunks = pl.cdiv(num_sources, row.length)
    batch = Fragment(min(_TARGETS_PER_THREAD, pl.cdiv(num_targets, WARPGROUP)))
    num_batches = pl.cdiv(num_targets, batch.shape[0])
    # With few directions, each has several blocks. They first divide the chunks into groups, each
    # with partial sums of its own. Any that are left repeat a sort, and divide up the targets.
    num_blocks = _RESIDENT_BLOCKS // count
    max_groups = min(num_blocks, _MAX_PARTIAL_SUMS // targets.size)
    num_groups, group_size = split_evenly(num_chunks, max_groups)
    num_splits, split_size = split_evenly(num_batches, num_blocks // num_groups)
    has_a_thread_each = max(num_sources, num_targets) <= WARPGROUP

    def body(targets_ref: Any, rates_ref: Any, *refs: Any, buffers: Any) -> None:
        inputs, outputs = refs[: 1 + len(weights)], refs[1 + len(weights) :]
        output_row, split = block_index(num_splits)
        group, direction = lax.div(output_row, count), lax.rem(output_row, count)
        first_chunk, first_batch = group * group_size, split * split_size
        rate = rates_ref[direction]

        @pl.loop(first_chunk, jnp.minimum(first_chunk + group_size, num_chunks))
        def _(chunk: Array) -> None:
            size = jnp.minimum(row.length, num_sources - chunk * row.length)
            start = direction * num_sources + chunk * row.length
            if has_a_thread_each:
                _share_sources(inputs, start, size, buffers)
                sums_at = functools.partial(_all_pairs, num_sources)
            else:
                _sort_and_scan(row, inputs, start, size, rate, buffers)
                sums_at = functools.partial(_look_up, row)

            @pl.loop(first_batch, jnp.minimum(first_batch + split_size, num_batches))
            def _(step: Array) -> None:
                index = step * batch.shape[0] + batch.iota()
                column = jnp.minimum(index, num_targets - 1)
                points = intrinsics.gather(targets_ref, direction * num_targets + column, batch)
                places = output_row * num_targets + column
                results = masses(*sums_at(buffers, points, rate), size, num_sources)
                for ref, result in zip(outputs, results, strict=False):
                    if group_size > 1:
                        so_far = intrinsics.gather(ref, places, batch)
                        result += jnp.where(chunk > first_chunk, so_far, 0)
                    intrinsics.scatter(ref, places, index < num_targets, result, batch)

    results = [f32_array(num_groups * targets.size)] * (1 if weights else 3)
    buffers = [row.buffer(jnp.float32)] * 3 + [plgpu.SMEM((2 * WARPGROUP,), jnp.float32)]
    kernel = launch(body, "laplace_sums", results, num_groups * count * num_splits, buffers=buffers)
    # A rate of 0 would give NaN at the infinite distance to the padding.
    rates = -jnp.maximum(math.log2(math.e) / scales, np.finfo(np.float32).tiny)
    flat = kernel(targets.ravel(), rates, *map(jnp.ravel, (sources, *weights)))
    return [x.reshape(num_groups, *targets.shape).sum(axis=0) for x in flat]


def _share_sources(inputs: Any, start: Array, size: Array, buffers: Any) -> None:
    """Leaves the sources and their weights in the first two buffers."""
    places = start + jnp.minimum(Fragment().iota(), size - 1)
    positions, *given = (intrinsics.gather(ref, places, Fragment()) for ref in inputs)
    weights = given[0] if given else Fragment().full(1.0)
    share([positions, weights], [x.at[pl.ds(0, WARPGROUP)] for x in buffers[:2]])


def _all_pairs(count: int, buffers: Any, points: Array, rate: Array) -> tuple[Array, Array, Array]:
    """As `_look_up`, after `_share_sources`."""

    def add(index: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        position, weight = (Fragment().full(x[index]) for x in buffers[:2])
        is_below, term = position < points, _decayed(position, weight, points, rate)
        below, left, right = sums
        below += is_below.astype(jnp.int32)
        return below, left + jnp.where(is_below, term, 0), right + jnp.where(is_below, 0, term)

    return fold(count, add, (Fragment().full(0), zeros(), zeros()), min(count, _UNROLLED_PAIRS))


def _sort_and_scan(
    row: Row, inputs: Any, start: Array, size: Array, rate: Array, buffers: Any
) -> None:
    """Leaves in the buffers the sorted sources, and what `decays.decayed_sums` gives for them."""
    index, ranks = row.fragment.iota(), row.ranks()
    places = start + jnp.minimum(index, size - 1)
    arrays = [
        jnp.where(index < size, intrinsics.gather(ref, places, row.fragment), padding)
        for ref, padding in zip(inputs, (np.finfo(np.float32).max, 0), strict=False)
    ]
    positions, *carried = row.sort(arrays, buffers[: len(arrays)])
    weights = carried[0] if carried else jnp.where(ranks < size, row.fragment.full(1.0), 0)
    share([positions, weights, weights], buffers[:3])
    _scan(row, rate, *buffers)


def _scan(row: Row, rate: Array, positions: Any, lefts: Any, rights: Any, ends: Any) -> None:
    """Turns weights into decayed sums. A thread's own run is scanned, and then what enters it."""
    length, thread = 2**row.bits, Fragment().iota()
    sides = [(-1, lefts, lambda step: step), (1, rights, lambda step: length - 1 - step)]

    def at(buffer: Any, index: Array | int) -> Any:
        return buffer.at[pl.ds(index * WARPGROUP, WARPGROUP)]

    def sweep(starts: list[Point], is_final: bool) -> list[Point]:
        def advance(step: Array, points: list[Point]) -> list[Point]:
            advanced = []
            for (_, sums, index), point in zip(sides, points, strict=True):
                place = load_per_thread(at(positions, index(step)))
                total = load_per_thread(at(sums, index(step))) + _decayed(*point, place, rate)
                if is_final:
                    at(sums, index(step))[...] = total
                advanced.append((place, total))
            return advanced

        return fold(length, advance, starts, min(length, _UNROLL))

    def from_threads(points: list[Point], distance: Array | int) -> list[Point]:
        """The points of the threads so far to the left and to the right, or sums of 0."""
        share([total for _, total in points], [at(ends, 0), at(ends, 1)])
        received = []
        for side, (sign, _, index) in enumerate(sides):
            other = thread + sign * distance
            inside = other & (WARPGROUP - 1)
            place = intrinsics.gather(positions, inside + index(length - 1) * WARPGROUP, Fragment())
            total = intrinsics.gather(ends, inside + side * WARPGROUP, Fragment())
            received.append((place, jnp.where(other == inside, total, 0)))
        return received

    def double_reach(level: Array, points: list[Point]) -> list[Point]:
        pairs = zip(points, from_threads(points, 1 << level), strict=True)
        return [(place, total + _decayed(*other, place, rate)) for (place, total), other in pairs]

    points = sweep([(zeros(), zeros())] * 2, is_final=False)
    points = lax.fori_loop(0, WARPGROUP.bit_length() - 1, double_reach, points)
    sweep(from_threads(points, 1), is_final=True)
    intrinsics.synchronize()


def _look_up(row: Row, buffers: Any, points: Array, rate: Array) -> tuple[Array, Array, Array]:
    """How many sources are below each point, and the decayed sums from its left and right."""
    positions, lefts, rights, _ = buffers
    below = row.count_below(positions, points)

    def arriving(sums: Any, ranks: Array) -> Array:
        total = _decayed(row.take(positions, ranks), row.take(sums, ranks), points, rate)
        return jnp.where((ranks & row.length) == 0, total, 0)  # Beyond either end, that bit is set.

    return below, arriving(lefts, below - 1), arriving(rights, below)


def _decayed(origins: Array, sums: Array, points: Array, rate: Array) -> Array:
    layout = Fragment(points.size // WARPGROUP).layout
    return sums * intrinsics.exp2(intrinsics.absolute(points - origins, layout) * rate, layout)
