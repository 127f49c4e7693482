"""Two ways for a block's threads to hold ensembles, and to rank their members.

Each has `num_examples` ensembles at a time, with `threads` adjacent threads to each. What belongs
to an example is an array laid out as its `fragment`.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from gpulosses._core.autodiff import add_up
from gpulosses._crps.reference import sign_of_difference
from gpulosses._mosaic import NUM_SMS, WARPGROUP, intrinsics
from gpulosses._mosaic.bitonic import Row, share
from gpulosses._mosaic.lanes import WARP, Lanes
from gpulosses._mosaic.launch import f32_array
from gpulosses._mosaic.registers import Fragment

_MAX_COMPARED = 20  # Beyond this, comparing gains little on sorting and is slow to compile.
_MEMBERS_PER_THREAD, _MAX_EXAMPLES_PER_THREAD = 32, 8
_MAX_WARP_ROW = 2048  # A warp sorts this many faster than a block does.
# A small input is spread more thinly, so that it still fills the card.
_MIN_THREADS, _MIN_MEMBERS_PER_THREAD = 4 * NUM_SMS * WARPGROUP, 4

Load = Callable[[Array], Array]  # From the members' indices to their values.


class Members(NamedTuple):
    """Some members of each ensemble, and their signed ranks. An index past the last is padding."""

    indices: Array
    values: Array
    ranks: Array


@dataclasses.dataclass(frozen=True)
class Comparing:
    """A thread holds whole ensembles in its registers, and compares every pair of members."""

    num_members: int
    fragment: Fragment
    threads = 1

    @property
    def num_examples(self) -> int:
        return self.fragment.shape[0]

    def buffers(self) -> list[Any]:
        return []

    def rank(self, load: Load, buffers: Sequence[Any]) -> list[Members]:
        indices = [self.fragment.full(jnp.int32(i)) for i in range(self.num_members)]
        values = list(map(load, indices))
        ranks = [self.fragment.full(jnp.float32(0))] * self.num_members
        for i, j in itertools.combinations(range(self.num_members), 2):
            sign = sign_of_difference(values[i], values[j])
            ranks[i], ranks[j] = ranks[i] + sign, ranks[j] - sign
        return list(map(Members, indices, values, ranks))

    def sum(self, terms: Sequence[Array]) -> Array:
        return add_up(terms)


@dataclasses.dataclass(frozen=True)
class Sorting:
    """Threads sort a copy of an ensemble, in which each member then finds itself by bisection."""

    num_members: int
    row: Row
    fragment = Fragment()

    @property
    def threads(self) -> int:
        return 2**self.row.thread_bits

    @property
    def num_examples(self) -> int:
        return WARPGROUP // self.threads

    def buffers(self) -> list[Any]:
        return [self.row.buffer(jnp.int32)]

    def rank(self, load: Load, buffers: Sequence[Any]) -> list[Members]:
        slots = Lanes(self.row.length, self.threads, 1).columns()
        keys = jnp.where(slots < self.num_members, _keys(load(slots)), np.iinfo(np.int32).max)
        share(self.row.sort([keys], buffers), buffers)
        # Loading the members for each use frees their registers in between.
        indices = self._lanes.columns()
        ranks = self.row.sum_tied_bounds(buffers[0], _keys(load(indices))) - self.num_members
        return [Members(indices, load(indices), ranks.astype(jnp.float32))]

    def sum(self, terms: Sequence[Array]) -> Array:
        return self._lanes.run(jnp.sum, terms, [f32_array(self.num_members)])[0]

    @property
    def _lanes(self) -> Lanes:
        return Lanes(self.num_members, self.threads, 1)


Team = Comparing | Sorting


def team_for(num_examples: int, num_members: int, is_strided: bool) -> Team:
    """`is_strided` says that an ensemble's members are not adjacent in memory."""
    if num_members <= _MAX_COMPARED:
        most = min(_MEMBERS_PER_THREAD // num_members, _MAX_EXAMPLES_PER_THREAD)
        if is_strided and num_members > 8:
            most = 1  # Each member's address takes registers too.
        return Comparing(num_members, Fragment(max(1, min(most, num_examples // _MIN_THREADS))))
    length = 1 << (num_members - 1).bit_length()
    threads = length // _MEMBERS_PER_THREAD
    if length <= _MAX_WARP_ROW:
        threads = min(threads, WARP)
    while threads * num_examples < _MIN_THREADS and length // threads > _MIN_MEMBERS_PER_THREAD:
        threads *= 2
    threads = threads if threads <= WARP else WARPGROUP  # `Lanes` sums over a warp or a block.
    return Sorting(num_members, Row((length // threads).bit_length() - 1, threads.bit_length() - 1))


def spread(x: Array, like: Array) -> Array:
    """Repeats each example's entry for all those members of it that a thread holds."""
    return x if x.shape == like.shape else intrinsics.spread(x, fragment_of(like))


def fragment_of(x: Array) -> Fragment:
    return Fragment(x.size // WARPGROUP)


def _keys(x: Array) -> Array:
    """Integers in the same order, which take one instruction to exchange. Both zeros give 0."""
    bits = lax.bitcast_convert_type(x, jnp.int32)
    return jnp.where(bits < 0, np.iinfo(np.int32).min - bits, bits)
