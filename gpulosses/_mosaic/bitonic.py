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
from gpulosses._mosaic.registers import Fragment, load_per_thread

_THREAD_BITS = WARPGROUP.bit_length() - 1


@dataclasses.dataclass(frozen=True)
class Row:
    """A block's entries, of which each thread holds `2 ** bits` that are neighbours once sorted.

    So the most frequent exchanges, between near neighbours, stay inside a thread. In shared memory
    the entries lie as in the `fragment`, where adjacent threads use different banks.

    With fewer `thread_bits`, each run of `2 ** thread_bits` threads has a row of its own. `ranks`
    and `take` are only for a whole block.
    """

    bits: int
    thread_bits: int = _THREAD_BITS

    @staticmethod
    def of_at_least(length: int) -> "Row":
        return Row(max(0, (length - 1).bit_length() - _THREAD_BITS))

    @property
    def length(self) -> int:
        return 1 << (self.thread_bits + self.bits)

    @property
    def fragment(self) -> Fragment:
        return Fragment(2**self.bits)

    def buffer(self, dtype: Any) -> Any:
        return plgpu.SMEM(self.fragment.shape, dtype)

    def ranks(self) -> Array:
        """Where each entry of the fragment stands in the sorted row."""
        return self._rank_of(self.fragment.iota())

    def take(self, buffer: Any, ranks: Array) -> Array:
        """The entries at those ranks, which wrap around."""
        vector, thread = ranks & (2**self.bits - 1), (ranks >> self.bits) & (WARPGROUP - 1)
        return _load(buffer, (vector << _THREAD_BITS) | thread)

    def count_below(self, buffer: Any, points: Array) -> Array:
        """How many of the sorted entries are less than each point, by bisection."""
        places = self._bisect(buffer, points)
        return self._rank_of(places) + (_load(buffer, places) < points).astype(jnp.int32)

    def sum_tied_bounds(self, buffer: Any, entries: Array) -> Array:
        """For some of the sorted integers, how many are less, plus how many are not greater.

        It overwrites the buffer with that sum at the start of each run of ties, which saves a
        second bisection for each entry.
        """
        places, first_rank = self._bisect(buffer, entries), self._rank_of(Fragment().iota())
        slots = [buffer.at[pl.ds(i * WARPGROUP, WARPGROUP)] for i in range(2**self.bits)]
        following = load_per_thread(slots[-1])
        end = self.count_below(buffer, following + 1)  # This run may go on in later threads.
        intrinsics.synchronize()
        for i in reversed(range(len(slots))):
            entry = load_per_thread(slots[i])
            end, following = jnp.where(entry == following, end, first_rank + (i + 1)), entry
            slots[i][...] = first_rank + i + end
        intrinsics.synchronize()
        return _load(buffer, places)

    def sort(self, arrays: Sequence[Array], buffers: Sequence[Any]) -> list[Array]:
        """Orders all arrays by the first. A second one of integers breaks its ties."""
        arrays = list(arrays)
        for level in range(1, self.bits + 1):
            arrays = self._in_threads(arrays, level, is_mirrored=True)

        def merge(level: Array, arrays: list[Array]) -> list[Array]:
            def halve(step: Array, arrays: list[Array]) -> list[Array]:
                return self._across_threads(arrays, buffers, level - 1 - step, is_mirrored=False)

            # A merge starts by pairing each entry with its mirror image in the other run.
            arrays = self._across_threads(arrays, buffers, level, is_mirrored=True)
            arrays = lax.fori_loop(0, level, halve, arrays)
            return self._in_threads(arrays, self.bits, is_mirrored=False)

        return lax.fori_loop(0, self.thread_bits, merge, arrays)

    def _bisect(self, buffer: Any, points: Array) -> Array:
        """The place of the first entry that is not less than each point, or else of the last."""
        fragment = Fragment(points.size // WARPGROUP)
        places = fragment.full(jnp.int32(0))
        if self.thread_bits < _THREAD_BITS:
            places = fragment.iota() & (WARPGROUP - 2**self.thread_bits)  # The row's first thread.
        # First it finds the thread, by each one's last entry, and then the entry in that thread.
        for unit, bits, offset in (
            (1, self.thread_bits, self.fragment.shape[0] - WARPGROUP),
            (WARPGROUP, self.bits, 0),
        ):
            for step in (unit << bit for bit in reversed(range(bits))):
                is_past = _load(buffer, places + (offset + step - unit)) < points
                places = jnp.where(is_past, places + step, places)
        return places

    def _rank_of(self, places: Array) -> Array:
        return ((places & (2**self.thread_bits - 1)) << self.bits) | (places >> _THREAD_BITS)

    def _across_threads(
        self, arrays: list[Array], buffers: Sequence[Any], bit: Array, is_mirrored: bool
    ) -> list[Array]:
        """Pairs the threads whose numbers differ in this bit."""
        share(arrays, buffers)
        index, distance = self.fragment.iota(), 1 << bit
        thread, start = index & (WARPGROUP - 1), index & -WARPGROUP
        flipped = (2 * distance - 1 if is_mirrored else distance) & (WARPGROUP - 1)
        # In this form, a thread's loads share one address and differ by constants.
        others = [_load(x, (thread ^ flipped) + start) for x in buffers]
        if is_mirrored:
            others = [intrinsics.swap_vectors(x, self.fragment, 2**self.bits - 1) for x in others]
        return _exchange(arrays, others, (thread & distance) != 0)

    def _in_threads(self, arrays: list[Array], level: int, is_mirrored: bool) -> list[Array]:
        """Merges runs of `2 ** level` entries."""
        for bit in reversed(range(level)):
            flipped = 2**level - 1 if is_mirrored and bit == level - 1 else 2**bit
            others = [intrinsics.swap_vectors(x, self.fragment, flipped) for x in arrays]
            arrays = _exchange(arrays, others, (self.fragment.iota() & (WARPGROUP << bit)) != 0)
        return arrays


def share(arrays: Sequence[Array], buffers: Sequence[Any]) -> None:
    """Once every thread has read what the buffers held, lets each read these arrays there."""
    intrinsics.synchronize()
    for array, buffer in zip(arrays, buffers, strict=True):
        buffer[...] = array
    intrinsics.synchronize()


def _load(buffer: Any, places: Array) -> Array:
    return intrinsics.gather(buffer, places, Fragment(places.size // WARPGROUP))


def _exchange(own: list[Array], others: list[Array], is_upper: Array) -> list[Array]:
    """The upper place of a pair keeps the larger entry."""
    is_less = others[0] < own[0]
    if len(own) == 1:
        takes = is_less ^ is_upper
    elif own[1].dtype == jnp.int32:
        takes = (is_less | ((others[0] == own[0]) & (others[1] < own[1]))) ^ is_upper
    else:
        takes = (is_less ^ is_upper) & (others[0] != own[0])  # Or a tie would lose one entry.
    return [lax.select(takes, other, x) for x, other in zip(own, others, strict=True)]


def argsort_rows(keys: Int[Array, "rows n"]) -> Int[Array, "rows n"]:
    """A stable sort, with one block for each row."""
    count, length = keys.shape
    row = Row.of_at_least(length)

    def body(keys_ref: Any, order_ref: Any, buffers: Any) -> None:
        start, index = block_index(1)[0] * length, row.fragment.iota()
        keys = intrinsics.gather(keys_ref, start + jnp.minimum(index, length - 1), row.fragment)
        keys = jnp.where(index < length, keys, np.iinfo(np.int32).max)
        share(row.sort([keys, index], buffers)[1:], buffers[1:])

        @pl.loop(0, pl.cdiv(length, WARPGROUP))
        def _(step: Array) -> None:
            ranks = step * WARPGROUP + Fragment().iota()
            order = row.take(buffers[1], ranks)
            intrinsics.scatter(order_ref, start + ranks, ranks < length, order, Fragment())

    result = jax.ShapeDtypeStruct((keys.size,), jnp.int32)
    kernel = launch(body, "argsort", result, count, buffers=[row.buffer(jnp.int32)] * 2)
    return kernel(keys.ravel()).reshape(keys.shape)
