"""Distances from differences. A block holds a few points, and its threads share out the others."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool

from gpulosses._core.numerics import ceil_div
from gpulosses._energy.distances import Points, Sums, inverse_root
from gpulosses._mosaic import NUM_SMS, WARPGROUP
from gpulosses._mosaic.lanes import Lanes
from gpulosses._mosaic.launch import block_index, f32_array, launch, split_evenly
from gpulosses._mosaic.registers import Fragment
from gpulosses._mosaic.row_groups import Row, Rows, exchange_buffer, sum_over_rows

# More points in a block share each load of another, but take registers.
_HELD_ENTRIES, _MAX_POINTS_PER_BLOCK, _MIN_BLOCKS = 56, 8, 3 * NUM_SMS
# If the points are too few to fill the card, each block takes only a part of the others.
_RESIDENT_BLOCKS, _MIN_ENTRIES_PER_PART = 2 * NUM_SMS, 2**15
# One long running sum would drift if its terms are alike, so this many distances are summed apart.
_TURNS_PER_RUN = 64


def by_differences(
    points: Points,
    others: Points,
    wants_gradient: bool,
    wanted: Bool[Array, " count"] | None = None,
) -> Sums:
    """If only some points are `wanted`, the results for the rest are junk."""
    (count, dim), total = points.shape, len(others)
    lanes = Lanes.for_rows(dim, points.itemsize)
    entries = lanes.fragment.shape[0] // WARPGROUP
    max_parts = max(1, others.size // _MIN_ENTRIES_PER_PART)
    size = min(_HELD_ENTRIES // entries, _MAX_POINTS_PER_BLOCK, count * max_parts // _MIN_BLOCKS)
    size, scalars = max(1, size), Lanes(1, lanes.count, 1)
    num_groups = ceil_div(count, size)
    num_parts, part_size = split_evenly(total, min(max_parts, _RESIDENT_BLOCKS // num_groups))
    vector, scalar = f32_array(dim), f32_array()
    types = [vector, vector, scalar, scalar, vector][: 4 + wants_gradient]

    def add_pair(point: Array, other: Array, floor: Array, *sums: Array) -> list[Array]:
        square = jnp.dot(gap := point - other, gap)
        inverse = inverse_root(square, floor)
        return [x + term * inverse for x, term in zip(sums, (square, gap), strict=False)]

    def add_up_distances(points_ref: Any, others_ref: Any, *targets: Any, exchange: Any) -> None:
        group, part = block_index(num_parts)
        places = [Fragment().full(jnp.minimum(group * size + i, count - 1)) for i in range(size)]
        own = [lanes.load(points_ref, dim, place) for place in places]

        def add_other(sums: list[Any], other: Row) -> list[Any]:
            # Past the last one, an infinite floor makes the terms 0.
            floor = jnp.where(other.is_real, jnp.finfo(jnp.float32).tiny, jnp.inf)
            pairs = zip(own, sums, strict=True)
            return [lanes.run(add_pair, [x, other.entries, floor, *y], types) for x, y in pairs]

        zeros = [x.full(jnp.float32(0)) for x in (Fragment(), lanes.fragment)][: len(targets)]
        run_size = min(_TURNS_PER_RUN * lanes.num_rows, part_size)
        num_others = jnp.minimum(part_size, total - part * part_size)

        def add_run(run: Array, sums: list[Any]) -> list[Any]:
            length = jnp.minimum(run_size, num_others - run * run_size)
            rows = Rows.load(lanes, others_ref, part * part_size + run * run_size, length, run_size)
            found = rows.fold(add_other, [[zeros[0], *x[1:]] for x in sums])
            return [[x[0] + y[0], *y[1:]] for x, y in zip(sums, found, strict=True)]

        totals = lax.fori_loop(0, pl.cdiv(num_others, run_size), add_run, [zeros] * size)
        layouts = (scalars, lanes)[: len(targets)]
        totals = [
            [sum_over_rows(*x, exchange) for x in zip(layouts, y, strict=True)] for y in totals
        ]
        for place, sums in zip(places, totals, strict=True):
            for target, x, layout in zip(targets, sums, layouts, strict=True):
                layout.store(target, layout.length, part * count + place, lanes.row() == 0, x)

    def body(flags: Any, *refs: Any, exchange: Any) -> None:
        is_wanted = True if flags is None else flags[block_index(num_parts)[0]] != 0
        pl.when(is_wanted)(lambda: add_up_distances(*refs, exchange=exchange))

    flags = None
    if wanted is not None:
        flags = jnp.pad(wanted, (0, -count % size)).reshape(-1, size).any(axis=1).astype(jnp.int32)
    results = [f32_array(num_parts * count * width) for width in (1, dim)][: 1 + wants_gradient]
    kernel = launch(
        body, "differences", results, num_groups * num_parts, exchange=exchange_buffer(lanes)
    )
    sums = [x.reshape(num_parts, -1).sum(0) for x in kernel(flags, points.ravel(), others.ravel())]
    return Sums(sums[0], sums[1].reshape(count, dim) if wants_gradient else None)
