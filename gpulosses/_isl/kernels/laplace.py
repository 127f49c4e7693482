"""The sums of `_isl.laplace` in one kernel, which keeps a direction's sources in shared memory.

A block sorts the sources, and scans them from both sides. Then each target finds its two
neighbours among them by bisection. So the targets are never sorted, and nothing is put back in
order. Sources that do not fit are taken a chunk at a time, as their sums add up.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from gpulosses._isl.laplace import SOURCES_PER_CHUNK, masses
from gpulosses._isl.sorting import Rows
from gpulosses._mosaic import NUM_SMS, WARPGROUP, intrinsics
from gpulosses._mosaic.bitonic import Row, share
from gpulosses._mosaic.launch import block_index, f32_array, launch, split_evenly
from gpulosses._mosaic.registers import Fragment

_TARGETS_PER_THREAD = 8  # A bisection waits for each load, so several run side by side.


def sums(
    sources: Rows, targets: Rows, scales: Float[Array, " directions"], *weights: Rows
) -> list[Rows]:
    """With weights, the density alone. Without, also the masses below and above."""
    (count, num_sources), num_targets = sources.shape, targets.shape[1]
    row = Row.of_at_least(min(num_sources, SOURCES_PER_CHUNK))
    num_chunks = pl.cdiv(num_sources, row.length)
    batch = Fragment(min(_TARGETS_PER_THREAD, pl.cdiv(num_targets, WARPGROUP)))
    num_batches = pl.cdiv(num_targets, batch.shape[0])
    # With few directions, several blocks repeat the sort and divide up the targets.
    num_splits, split_size = split_evenly(num_batches, 2 * NUM_SMS // count)

    def body(targets_ref: Any, rates_ref: Any, *refs: Any, buffers: Any) -> None:
        inputs, outputs = refs[: 1 + len(weights)], refs[1 + len(weights) :]
        direction, split = block_index(num_splits)
        rate, first_batch = rates_ref[direction], split * split_size

        @pl.loop(0, num_chunks)
        def _(chunk: Array) -> None:
            size = jnp.minimum(row.length, num_sources - chunk * row.length)
            start = direction * num_sources + chunk * row.length
            _sort_and_scan(row, inputs, start, size, rate, buffers)

            @pl.loop(first_batch, jnp.minimum(first_batch + split_size, num_batches))
            def _(step: Array) -> None:
                index = step * batch.shape[0] + batch.iota()
                places = direction * num_targets + jnp.minimum(index, num_targets - 1)
                points = intrinsics.gather(targets_ref, places, batch)
                results = masses(*_look_up(row, buffers, points, rate, batch), size, num_sources)
                for ref, result in zip(outputs, results, strict=False):
                    if num_chunks > 1:
                        result += jnp.where(chunk > 0, intrinsics.gather(ref, places, batch), 0)
                    intrinsics.scatter(ref, places, index < num_targets, result, batch)

    results = [f32_array(targets.size)] * (1 if weights else 3)
    buffers = [row.buffer(jnp.float32)] * 3
    kernel = launch(body, "laplace_sums", results, count * num_splits, buffers=buffers)
    flat = kernel(
        targets.ravel(), -math.log2(math.e) / scales, *map(jnp.ravel, (sources, *weights))
    )
    return [x.reshape(targets.shape) for x in flat]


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
    share([positions, weights, weights], buffers)

    def double_reach(level: Array, sums: list[Array]) -> list[Array]:
        updated = []
        for sign, total, buffer in zip((-1, 1), sums, buffers[1:], strict=True):
            others = ranks + sign * (1 << level)
            arrived = _arriving(row, buffers[0], buffer, others, positions, rate)
            updated.append(total + arrived)
        share(updated, buffers[1:])
        return updated

    lax.fori_loop(0, row.length.bit_length() - 1, double_reach, [weights, weights])


def _look_up(
    row: Row, buffers: Any, points: Array, rate: Array, batch: Fragment
) -> tuple[Array, Array, Array]:
    """How many sources are below each point, and the decayed sums from its left and right."""
    positions, lefts, rights = buffers
    below = batch.full(jnp.int32(0))
    # The last step is repeated, for a point that is above every source.
    for step in [2**bit for bit in reversed(range(row.length.bit_length() - 1))] + [1]:
        below = jnp.where(row.take(positions, below + (step - 1)) < points, below + step, below)
    from_left = _arriving(row, positions, lefts, below - 1, points, rate)
    return below, from_left, _arriving(row, positions, rights, below, points, rate)


def _arriving(
    row: Row, positions: Any, sums: Any, ranks: Array, points: Array, rate: Array
) -> Array:
    """What is left at the points of the sums at those ranks, or 0 beyond the row's ends."""
    layout = Fragment(ranks.size // WARPGROUP).layout
    distances = intrinsics.absolute(points - row.take(positions, ranks), layout)
    decayed = row.take(sums, ranks) * intrinsics.exp2(distances * rate, layout)
    return jnp.where((ranks & row.length) == 0, decayed, 0)
