"""The scores and their gradients in one pass over memory. `teams` ranks the members."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from gpulosses._core.early_gradients import Positions
from gpulosses._core.numerics import ceil_div
from gpulosses._crps.reference import terms
from gpulosses._crps.teams import Team, fragment_of, spread, team_for
from gpulosses._mosaic import intrinsics
from gpulosses._mosaic.lanes import WARP
from gpulosses._mosaic.launch import f32_array, launch
from gpulosses._mosaic.short_rows import Window, synchronize

_NUM_BANKS = 32  # Of shared memory.


@dataclasses.dataclass(frozen=True)
class Kernel:
    """Gives the weighted scores or their sum, and then the `wanted` gradients.

    `arrays` are as `backends.Scorer` describes, and end with the cotangent. Here x has its members
    on `axis`. Where they are adjacent and few threads share them, a block's ensembles are staged:
    copied whole through shared memory, so that loads and stores are coalesced.
    """

    fair: bool
    axis: int
    is_summed: bool
    wanted: Positions
    arrays: Sequence[Array]

    def __call__(self) -> list[Array]:
        x, y, where, *factors = self.arrays
        team, num_blocks = self._team, ceil_div(y.size, self._team.num_examples)
        results = [
            f32_array(num_blocks if self.is_summed else y.size),
            *(
                jax.ShapeDtypeStruct((self.arrays[i].size,), self.arrays[i].dtype)
                for i in self.wanted
            ),
        ]
        tiles = [plgpu.SMEM((team.num_examples * team.num_members,), x.dtype)] * self._is_staged
        kernel = launch(
            self._body, "crps", results, num_blocks, tiles=tiles, buffers=team.buffers()
        )
        # Mosaic packs booleans into bits, where XLA gives each a byte.
        where = where.astype(jnp.uint8 if where.dtype == jnp.bool else jnp.float32)
        scores, *gradients = kernel(*map(jnp.ravel, (x, y, where, *factors)))
        return [
            jnp.sum(scores) if self.is_summed else scores.reshape(y.shape),
            *(z.reshape(self.arrays[i].shape) for i, z in zip(self.wanted, gradients, strict=True)),
        ]

    @functools.cached_property
    def _team(self) -> Team:
        return team_for(self.arrays[1].size, self.arrays[0].shape[self.axis])

    @property
    def _stride(self) -> int:
        """From one member to the next."""
        return math.prod(self.arrays[0].shape[self.axis + 1 :])

    @property
    def _is_staged(self) -> bool:
        return self._stride == 1 and self._team.threads < WARP

    def _body(self, *refs: Any, tiles: Sequence[Any], buffers: Sequence[Any]) -> None:
        team, num_examples, count = self._team, self.arrays[1].size, len(self.arrays)
        (x_ref, *others), scores_ref = refs[:count], refs[count]
        gradient_refs = dict(zip(self.wanted, refs[count + 1 :], strict=True))
        num_members, num_partners = team.num_members, team.num_members - self.fair

        block, slot = lax.axis_index("block"), team.fragment.iota()
        first, local = block * team.num_examples, slot >> (team.threads.bit_length() - 1)
        is_real, example = (
            first + local < num_examples,
            jnp.minimum(first + local, num_examples - 1),
        )
        is_leader = is_real & (slot & (team.threads - 1) == 0)
        y, where, *factors, cotangent = (
            _load(ref, _broadcast_offsets(example, z.shape, self.arrays[1].shape))
            for ref, z in zip(others, self.arrays[1:], strict=True)
        )
        window = self._window(first)
        for tile in tiles:
            window.stage(tile, window.load(x_ref))
            synchronize()

        def places(indices: Array) -> Array:
            indices = jnp.minimum(indices, num_members - 1)
            return self._in_tile(local, indices) if tiles else self._in_array(example, indices)

        members = team.rank(lambda i: _load(tiles[0] if tiles else x_ref, places(i)), buffers)
        parts = [terms(x, spread(y, x), r, num_members, num_partners) for _, x, r in members]
        score = team.sum([part.share for part in parts])

        # These are `Reducer`'s rules: a bad mask gives NaN, and a weight of 0 cancels an infinity.
        is_kept = ~(where == 0)
        weight = jnp.where(where > 0, functools.reduce(jnp.multiply, factors), jnp.nan)
        weighted = weight * jnp.where((weight == 0) & (score == jnp.inf), 0, score)
        weighted = jnp.where(is_kept & is_leader, weighted, 0)
        if self.is_summed:
            scores_ref[block] = jnp.sum(weighted)
        else:
            _store(scores_ref, example, is_leader, weighted)

        scale = jnp.where(is_kept, jnp.where(score == score, weight * cotangent, jnp.nan), 0)
        if 1 in gradient_refs:
            sides = team.sum([part.side for part in parts])
            _store(gradient_refs[1], example, is_leader, sides * (-1 / num_members) * scale)
        if 0 in gradient_refs:
            for (indices, _, _), part in zip(members, parts, strict=True):
                gradient = part.count * (1 / (num_members * num_partners)) * spread(scale, indices)
                is_member = (indices < num_members) & (True if tiles else spread(is_real, indices))
                _store(
                    tiles[0] if tiles else gradient_refs[0], places(indices), is_member, gradient
                )
            for tile in tiles:
                synchronize()
                window.store(gradient_refs[0], tile)

    def _window(self, first_example: Array) -> Window:
        x, team = self.arrays[0], self._team
        size = team.num_examples * team.num_members
        vector_size = math.gcd(size, x.size, 16 // x.itemsize)
        return Window(first_example * team.num_members, jnp.int32(x.size), size, vector_size)

    def _in_array(self, example: Array, indices: Array) -> Array:
        outer, inner = lax.div(example, self._stride), lax.rem(example, self._stride)
        start = outer * (self._team.num_members * self._stride) + inner
        return spread(start, indices) + indices * self._stride

    def _in_tile(self, local: Array, indices: Array) -> Array:
        """Ensembles that start in the same bank take their members in different orders.

        That avoids bank conflicts, and the score does not depend on the order.
        """
        team = self._team
        period = math.gcd(team.num_members, _NUM_BANKS)
        swizzle = (lax.div(local, _NUM_BANKS // period) * team.threads) & (period - 1)
        return spread(local * team.num_members, indices) + (indices ^ spread(swizzle, indices))


def _broadcast_offsets(example: Array, shape: tuple[int, ...], full: tuple[int, ...]) -> Array:
    """Where each example's entry lies, in an array of a `shape` that broadcasts to `full`."""
    if math.prod(shape) == math.prod(full):
        return example
    offsets = example * 0
    for axis, size in enumerate(shape):
        if size > 1:
            position = lax.rem(lax.div(example, math.prod(full[axis + 1 :])), size)
            offsets += position * math.prod(shape[axis + 1 :])
    return offsets


def _load(ref: Any, places: Array) -> Array:
    return intrinsics.gather(ref, places, fragment_of(places)).astype(jnp.float32)


def _store(ref: Any, places: Array, mask: Array, values: Array) -> None:
    intrinsics.scatter(ref, places, mask, values.astype(ref.dtype), fragment_of(places))
