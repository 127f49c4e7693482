"""The two sums of `_isl.bernstein` as kernels, in which a thread keeps its points in registers."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from gpulosses._core.numerics import log1p_fraction
from gpulosses._isl.sorting import Rows
from gpulosses._mosaic import WARPGROUP, intrinsics
from gpulosses._mosaic.lanes import WARP
from gpulosses._mosaic.launch import block_index, f32_array, fold, launch, split_evenly
from gpulosses._mosaic.registers import Fragment, zeros
from gpulosses._mosaic.vectorize import vectorized

_UNROLL = 4
_BITS_OF_ROOT_HALF = int(np.float32(0.5**0.5).view(np.int32))


def mixture(trials: int, weights: Rows, p: Rows, q: Rows) -> Float[Array, "directions trials+1"]:
    """A block takes a batch of points and a group of counts. Each lane keeps one count's sum."""
    count, length = p.shape
    batch, num_batches = _batches(length, max_per_thread=8)
    num_groups, group_size = split_evenly(trials + 1, pl.cdiv(trials + 1, WARP))

    def body(weights_ref: Any, *refs: Any, table: Any) -> None:
        *operands, out_ref = refs
        task, group = block_index(num_groups)
        places, is_inside = _places(task, batch, length)
        if weights.shape == p.shape:
            given = intrinsics.gather(weights_ref, places, batch)
        else:
            given = batch.full(weights_ref[lax.div(task, num_batches)])
        factors = jnp.where(is_inside, given, 0)
        pmf_at, first = _pmf(trials, operands, table, places, batch), group * group_size
        lane = Fragment().iota() & (WARP - 1)

        def add_count(index: Array, sums: Array) -> Array:
            total = intrinsics.reduce_in_thread(factors * pmf_at(first + index), batch, False)
            for bit in range(WARP.bit_length() - 1):
                total += intrinsics.shuffle(total, Fragment(), 2**bit)
            return jnp.where(lane == index, total, sums)

        size = jnp.minimum(group_size, trials + 1 - first)
        out_ref[lax.axis_index("block")] = fold(size, add_count, zeros(), _UNROLL)

    num_blocks = count * num_batches * num_groups
    result = f32_array(num_blocks, WARPGROUP)
    kernel = launch(body, "binomial_mixture", result, num_blocks, table=_table(trials))
    by_warp = kernel(weights.ravel(), p.ravel(), q.ravel(), _log2_binomials(trials))
    sums = jnp.sum(by_warp.reshape(count, num_batches, num_groups, -1, WARP), axis=(1, 3))
    return sums[..., :group_size].reshape(count, -1)[:, : trials + 1]


def polynomial(coefficients: Float[Array, "directions degree+1"], x: Rows, rest: Rows) -> Rows:
    (count, length), degree = x.shape, coefficients.shape[1] - 1
    batch, num_batches = _batches(length, max_per_thread=4)

    def body(coefficients_ref: Any, *refs: Any, tables: Any) -> None:
        *operands, out_ref = refs
        direction, _ = block_index(num_batches)
        places, is_inside = _places(lax.axis_index("block"), batch, length)
        _fill(tables[0], coefficients_ref, direction * (degree + 1), degree + 1)
        pmf_at = _pmf(degree, operands, tables[1], places, batch)

        def add_term(index: Array, total: Array) -> Array:
            return total + tables[0][index] * pmf_at(index)

        total = fold(degree + 1, add_term, zeros(batch.shape, batch.layout), 2 * _UNROLL)
        intrinsics.scatter(out_ref, places, is_inside, total, batch)

    result, tables = f32_array(x.size), [_table(degree)] * 2
    kernel = launch(body, "bernstein_polynomial", result, count * num_batches, tables=tables)
    flat = kernel(*map(jnp.ravel, (coefficients, x, rest)), _log2_binomials(degree))
    return flat.reshape(x.shape)


def _table(trials: int) -> Any:
    """With an entry for each count. A loop would wait too long for each from global memory."""
    return plgpu.SMEM((WARPGROUP * pl.cdiv(trials + 1, WARPGROUP),), jnp.float32)


def _fill(table: Any, source: Any, start: Array | int, length: int) -> None:
    @pl.loop(0, table.shape[0], step=WARPGROUP)
    def _(offset: Array) -> None:
        places = start + jnp.minimum(offset + Fragment().iota(), length - 1)
        table[pl.ds(offset, WARPGROUP)] = intrinsics.gather(source, places, Fragment())


def _batches(length: int, max_per_thread: int) -> tuple[Fragment, int]:
    num_vectors = pl.cdiv(length, WARPGROUP)
    num_batches, per_thread = split_evenly(num_vectors, pl.cdiv(num_vectors, max_per_thread))
    return Fragment(per_thread), num_batches


def _places(task: Array, batch: Fragment, length: int) -> tuple[Array, Array]:
    """Of a batch's points in the flattened rows, and which of them exist."""
    num_batches = pl.cdiv(length, batch.shape[0])
    index = lax.rem(task, num_batches) * batch.shape[0] + batch.iota()
    return lax.div(task, num_batches) * length + jnp.minimum(index, length - 1), index < length


def _pmf(
    trials: int, operands: Any, table: Any, places: Array, batch: Fragment
) -> Callable[[Array], Array]:
    """From a count to its probability at each point."""
    *probabilities, log2_binomials = operands
    # Keep log 0 finite, so that 0 to the power 0 comes out as 1.
    floor, logs = batch.full(np.finfo(np.float32).min), []
    for ref in probabilities:
        [log] = vectorized(_log2, [intrinsics.gather(ref, places, batch)], batch.layout)
        logs.append(intrinsics.maximum(log, floor, batch.layout))

    _fill(table, log2_binomials, 0, trials + 1)
    intrinsics.synchronize()

    def at(count: Array) -> Array:
        successes = count.astype(jnp.float32)
        exponent = table[count] + successes * logs[0] + (trials - successes) * logs[1]
        return intrinsics.exp2(exponent, batch.layout)

    return at


def _log2(x: Array) -> Array:
    """The GPU's own is off by up to 2e-7 even near 1, and the count of trials multiplies that."""
    bits = lax.bitcast_convert_type(x, jnp.int32)
    exponent = (bits - _BITS_OF_ROOT_HALF) >> 23
    mantissa = lax.bitcast_convert_type(bits - (exponent << 23), jnp.float32)
    log = exponent.astype(jnp.float32) + log1p_fraction(mantissa - 1) * math.log2(math.e)
    return jnp.where(x >= np.finfo(np.float32).tiny, log, x - jnp.inf)  # A NaN stays one.


def _log2_binomials(trials: int) -> Array:
    logs = [math.log2(math.comb(trials, count)) for count in range(trials + 1)]
    return jnp.asarray(logs, jnp.float32)
