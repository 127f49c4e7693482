"""Runs a JAX function of one row on several rows at once, each held by a few threads.

The function takes and returns vectors of the row's length, and scalars. Besides what `vectorize`
can run, it may broadcast, count along the row, and take sums, maxima and dot products.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from gpulosses._core.jaxprs import interpret
from gpulosses._core.numerics import ceil_div, log1p_fraction
from gpulosses._mosaic import WARPGROUP, intrinsics
from gpulosses._mosaic.registers import Fragment, PerThread
from gpulosses._mosaic.vectorize import PASSED_THROUGH, apply_elementwise, vectorized

WARP = 32
_ENTRIES_PER_LANE = 16
# A block's sums go through shared memory, so a warp keeps a row while it has the registers.
_MAX_WARP_ROW = 28 * WARP


@dataclasses.dataclass(frozen=True)
class Lanes:
    """How threads share a row: `count` adjacent ones take turns to hold `vector_size` entries.

    A scalar of the row is an array with one entry for each thread, and a vector is a `fragment`.
    """

    length: int
    count: int
    vector_size: int

    @staticmethod
    def for_rows(length: int, itemsize: int) -> "Lanes":
        """The fewest that keep a thread's share small. They are a part of a warp, or a block."""
        size = math.gcd(length, 16 // itemsize)
        count = 2 ** math.ceil(math.log2(ceil_div(length, _ENTRIES_PER_LANE)))
        return Lanes(length, min(count, WARP) if length <= _MAX_WARP_ROW else WARPGROUP, size)

    def spread_over(self, num_rows: int) -> "Lanes":
        """Where a block has few rows, more threads than usual share each, so that none is idle."""
        count, most = self.count, min(WARP, self.length // self.vector_size)
        while count < most and WARPGROUP // count > num_rows:
            count *= 2
        return dataclasses.replace(self, count=count)

    @property
    def num_rows(self) -> int:
        """That a block holds at once."""
        return WARPGROUP // self.count

    @property
    def fragment(self) -> Fragment:
        return Fragment(ceil_div(self.length, self.count * self.vector_size), self.vector_size)

    def row(self) -> PerThread:
        """Which of the block's rows each thread holds."""
        return Fragment().iota() >> _log2(self.count)

    def columns(self) -> Array:
        """Where each vector starts. A thread's last one can lie beyond the row."""
        index = self.fragment.starts.iota()
        turn, lane = index >> _log2(WARPGROUP), index & (self.count - 1)
        return (turn * self.count + lane) * self.vector_size

    def load(self, ref: Any, width: int, row: PerThread) -> Array:
        """From a flat array of rows, whose `width` is `length` for vectors and 1 for scalars."""
        if width == 1:
            return intrinsics.gather(ref, row, Fragment())
        columns = jnp.minimum(self.columns(), width - self.vector_size)
        starts = intrinsics.spread(row * width, self.fragment.starts) + columns
        return intrinsics.gather(ref, starts, self.fragment)

    def store(self, ref: Any, width: int, row: PerThread, mask: Array, x: Array) -> None:
        """The opposite of `load`, for the rows that `mask` picks."""
        if width == 1:
            mask &= Fragment().iota() & (self.count - 1) == 0
            x = x if x.shape else Fragment().full(x)
            return intrinsics.scatter(ref, row, mask, x, Fragment())
        start, mask = (intrinsics.spread(y, self.fragment.starts) for y in (row * width, mask))
        mask &= self.columns() < width
        intrinsics.scatter(ref, start + self.columns(), mask, self.as_vector(x), self.fragment)

    def run(self, function: Callable[..., Any], args: Sequence[Array], types: Any) -> list[Array]:
        """`function` is traced on `types`. A result that all entries share may be a scalar."""
        return interpret(function, types, args, self._apply)

    def as_vector(self, x: Array) -> Array:
        if x.shape == self.fragment.shape:
            return x
        return intrinsics.spread(x, self.fragment) if x.shape else self.fragment.full(x)

    def sum_over_warp(self, x: Array) -> Array:
        """Of a vector, over the rows that one warp holds."""
        for bit in range(_log2(self.count), _log2(WARP)):
            x += intrinsics.shuffle(x, self.fragment, 2**bit)
        return x

    def _apply(self, primitive: Any, params: dict[str, Any], inputs: list[Array]) -> Array:
        if primitive.name in PASSED_THROUGH:
            return inputs[0]
        if primitive is lax.iota_p:
            offsets = self.fragment.iota() & (self.vector_size - 1)
            return (self.as_vector(self.columns()) + offsets).astype(params["dtype"])
        if primitive in (lax.reduce_sum_p, lax.reduce_max_p):
            is_max = primitive is lax.reduce_max_p
            return self._reduce(inputs[0], is_max) if params["axes"] else inputs[0]
        if primitive is lax.dot_general_p:
            return self._reduce(lax.mul(*map(self.as_vector, inputs)), is_max=False, fuses=True)
        fragment = Fragment()
        if any(x.shape == self.fragment.shape for x in inputs):
            fragment, inputs = self.fragment, list(map(self.as_vector, inputs))
        if primitive in _PRECISE:
            return vectorized(_PRECISE[primitive], inputs, fragment.layout)[0]
        return apply_elementwise(fragment.layout, primitive, params, inputs)

    def _reduce(self, x: Array, is_max: bool, fuses: bool = False) -> Array:
        wide = self.as_vector(x).astype(jnp.float32)
        if self.length % (self.count * self.vector_size):
            is_inside = self.as_vector(self.columns() < self.length)
            wide = jnp.where(is_inside, wide, -jnp.inf if is_max else 0)
        total = intrinsics.reduce_in_thread(wide, self.fragment, is_max, fuses)
        if self.count == WARPGROUP:
            return Fragment().full((jnp.max if is_max else jnp.sum)(total)).astype(x.dtype)
        for bit in range(_log2(self.count)):
            other = intrinsics.shuffle(total, Fragment(), 2**bit)
            total = intrinsics.maximum(total, other, Fragment().layout) if is_max else total + other
        return total.astype(x.dtype)


def _log2(power_of_two: int) -> int:
    return power_of_two.bit_length() - 1


def _log1p(x: Array) -> Array:
    return jnp.where((x >= -0.5) & (x <= 1), log1p_fraction(x), jnp.log(1 + x))


# Pallas has no `log1p`, and near 1 the GPU's `log` has only absolute precision.
_PRECISE = {
    lax.log1p_p: _log1p,
    lax.log_p: lambda x: jnp.where((x >= 0.5) & (x <= 2), log1p_fraction(x - 1), jnp.log(x)),
}
