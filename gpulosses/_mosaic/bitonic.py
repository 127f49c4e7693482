"""Sorts a row inside one block, with a bitonic network."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int

from gpulosses._mosaic import WARPGROUP, intrinsics
from gpulosses._mosaic.launch import block_index, launch
from gpulosses._mosaic.registers import Fragment

_THREAD_BITS = WARPGROUP.bit_length() - 1


@dataclasses.dataclass(frozen=True)
class Row:
    """A block's entries, of which each thread holds `2 ** bits` that are neighbours once sorted.

    So the most frequent exchanges, between near neighbours, stay inside a thread. In shared memory
    the entries lie as in the `fragment`, where adjacent threads use different banks.
    """

    bits: int

    @staticmethod
    def of_at_least(length: int) -> "Row":
        return Row(max(0, (length - 1).bit_length() - _THREAD_BITS))

    @property
    def length(self) -> int:
        return WARPGROUP << self.bits

    @property
    def fragment(self) -> Fragment:
        return Fragment(2**self.bits)

    def buffer(self, dtype: Any) -> Any:
        return plgpu.SMEM((self.length,), dtype)

    def ranks(self) -> Array:
        """Where each entry of the fragment stands in the sorted row."""
        index = self.fragment.iota()
        return ((index & (WARPGROUP - 1)) << self.bits) | (index >> _THREAD_BITS)

    def take(self, buffer: Any, ranks: Array) -> Array:
        """The entries at those ranks, which wrap around."""
        vector, thread = ranks & (2**self.bits - 1), (ranks >> self.bits) & (WARPGROUP - 1)
        places = (vector << _THREAD_BITS) | thread
        return intrinsics.gather(buffer, places, Fragment(ranks.size // WARPGROUP))

    def sort(self, arrays: Sequence[Array], buffers: Sequence[Any]) -> list[Array]:
        """Orders all arrays by the first. A second one of integers breaks its ties."""
        arrays = list(arrays)
        for level in range(1, self.bits + 1):
            arrays = self._in_threads(arrays, level, is_mirrored=True)

        def merge(level: Array, arrays: list[Array]) -> list[Array]:
            def across_threads(step: Array, arrays: list[Array]) -> list[Array]:
                distance = 1 << (level - step)
                # A merge starts by pairing each entry with its mirror image in the other run.
                mirror = (self.length - WARPGROUP) | (2 * distance - 1)
                index = self.fragment.iota()
                partners = index ^ jnp.where(step == 0, mirror, distance)
                share(arrays, buffers)
                others = [intrinsics.gather(x, partners, self.fragment) for x in buffers]
                return _exchange(arrays, others, (index & distance) != 0)

            arrays = lax.fori_loop(0, level + 1, across_threads, arrays)
            return self._in_threads(arrays, self.bits, is_mirrored=False)

        return lax.fori_loop(0, _THREAD_BITS, merge, arrays)

    def _in_threads(self, arrays: list[Array], level: int, is_mirrored: bool) -> list[Array]:
        """Merges runs of `2 ** level` entries."""
        for bit in reversed(range(level)):
            flipped = 2**level - 1 if is_mirrored and bit == level - 1 else 2**bit
            others = [intrinsics.swap_vectors(x, self.fragment, flipped) for x in arrays]
            arrays = _exchange(arrays, others, (self.fragment.iota() & (WARPGROUP << bit)) != 0)
        return arrays


def share(arrays: Sequence[Array], buffers: Sequence[Any]) -> None:
    """Once every thread has read what the buffers held, lets each read these arrays there."""
    plgpu.commit_smem()
    for array, buffer in zip(arrays, buffers, strict=True):
        buffer[...] = array
    plgpu.commit_smem()


def _exchange(own: list[Array], others: list[Array], is_upper: Array) -> list[Array]:
    """The upper place of a pair keeps the larger entry. Neither side takes an equal one."""
    if len(own) > 1 and own[1].dtype == jnp.int32:
        is_less = (others[0] < own[0]) | ((others[0] == own[0]) & (others[1] < own[1]))
        takes = is_less ^ is_upper
    else:
        takes = (is_upper & (others[0] > own[0])) | (~is_upper & (others[0] < own[0]))
    return [lax.select(takes, other, x) for x, other in zip(own, others, strict=True)]


def argsort_rows(keys: Int[Array, "rows n"]) -> Int[Array, "rows n"]:
    """A stable sort, with one block for each row."""
    count, length = keys.shape
    row = Row.of_at_least(length)

    def body(keys_ref: Any, order_ref: Any, buffers: Any) -> None:
        start, index = block_index(1)[0] * length, row.fragment.iota()
        keys = intrinsics.gather(keys_ref, start + jnp.minimum(index, length - 1), row.fragment)
        keys = jnp.where(index < length, keys, np.iinfo(np.int32).max)
        _, order = row.sort([keys, index], buffers)
        share([order], buffers[1:])

        @pl.loop(0, pl.cdiv(length, WARPGROUP))
        def _(step: Array) -> None:
            ranks = step * WARPGROUP + Fragment().iota()
            order = row.take(buffers[1], ranks)
            intrinsics.scatter(order_ref, start + ranks, ranks < length, order, Fragment())

    result = jax.ShapeDtypeStruct((keys.size,), jnp.int32)
    kernel = launch(body, "argsort", result, count, buffers=[row.buffer(jnp.int32)] * 2)
    return kernel(keys.ravel()).reshape(keys.shape)
