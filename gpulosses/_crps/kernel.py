"""The scores and their gradients in one pass over memory. `teams` ranks the members."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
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
class ScoreKernel:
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
        team, inputs = self._team, [self.arrays[i] for i in self.wanted]
        num_blocks = ceil_div(y.size, team.num_examples)
        results = [f32_array(num_blocks if self.is_summed else y.size)]
        results += [jax.ShapeDtypeStruct((z.size,), z.dtype) for z in inputs]
        scratch: dict[str, Any] = {"buffers": team.buffers()}
        if self._stride == 1 and team.threads < WARP:
            scratch["tile"] = plgpu.SMEM((team.num_examples * team.num_members,), x.dtype)
        kernel = launch(self._body, "crps", results, num_blocks, **scratch)
        # Mosaic packs booleans into bits, where XLA gives each a byte.
        where = where.astype(jnp.uint8 if where.dtype == jnp.bool else jnp.float32)
        scores, *gradients = kernel(*map(jnp.ravel, (x, y, where, *factors)))
        scores = jnp.sum(scores) if self.is_summed else scores.reshape(y.shape)
        return [scores, *map(jnp.reshape, gradients, (z.shape for z in inputs))]

    @functools.cached_property
    def _team(self) -> Team:
        return team_for(self.arrays[1].size, self.arrays[0].shape[self.axis], self._stride > 1)

    @property
    def _stride(self) -> int:
        """From one member to the next."""
        return math.prod(self.arrays[0].shape[self.axis + 1 :])

    def _body(self, *refs: Any, buffers: Sequence[Any], tile: Any = None) -> None:
        team, shape, count = self._team, self.arrays[1].shape, len(self.arrays)
        (x_ref, *others), scores_ref = refs[:count], refs[count]
        gradient_refs = dict(zip(self.wanted, refs[count + 1 :], strict=True))
        num_members, num_partners = team.num_members, team.num_members - self.fair

        block, slot = lax.axis_index("block"), team.fragment.iota()
        first, local = block * team.num_examples, slot >> (team.threads.bit_length() - 1)
        # Threads past the end repeat the last example, so they may write its gradient too.
        example = jnp.minimum(first + local, math.prod(shape) - 1)
        is_leader = (example == first + local) & (slot & (team.threads - 1) == 0)

        window, is_staged = self._window(first), tile is not None
        loaded = [window.load(x_ref)] if is_staged else []  # The longest wait starts first.
        y, where, *factors, cotangent = (
            _load(ref, _broadcast_offsets(example, z.shape, shape))
            for ref, z in zip(others, self.arrays[1:], strict=True)
        )
        if is_staged:
            window.stage(tile, *loaded)
            synchronize()

        def places(indices: Array) -> Array:
            indices = jnp.minimum(indices, num_members - 1)
            return self._in_tile(local, indices) if is_staged else self._in_array(example, indices)

        members = team.rank(lambda i: _load(tile if is_staged else x_ref, places(i)), buffers)
        parts = [terms(x, spread(y, x), r, num_members, num_partners) for _, x, r in members]
        score, scale = _weigh(team.sum([part.share for part in parts]), where, factors, cotangent)
        if self.is_summed:
            scores_ref[block] = jnp.sum(jnp.where(is_leader, score, 0))
        else:
            _store(scores_ref, example, is_leader, score)

        if 1 in gradient_refs:
            sides = team.sum([part.side for part in parts])
            _store(gradient_refs[1], example, is_leader, sides * (-1 / num_members) * scale)
        if 0 in gradient_refs:
            target = tile if is_staged else gradient_refs[0]
            for (indices, _, _), part in zip(members, parts, strict=True):
                derivative = part.coefficient * (1 / (num_members * num_partners))
                gradient = derivative * spread(scale, indices)
                _store(target, places(indices), indices < num_members, gradient)
            if is_staged:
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


def _weigh(score: Array, where: Array, factors: list[Array], cotangent: Array) -> list[Array]:
    """The weighted score and its gradients' factor, by the rules of `Reducer`."""
    weight = jnp.where(where > 0, functools.reduce(jnp.multiply, factors), jnp.nan)
    weighted = weight * jnp.where((weight == 0) & (score == jnp.inf), 0, score)
    scale = jnp.where(score == score, weight * cotangent, jnp.nan)
    return [jnp.where(where == 0, 0, x) for x in (weighted, scale)]


def _broadcast_offsets(example: Array, shape: tuple[int, ...], full: tuple[int, ...]) -> Array:
    """Where each example's entry lies, in an array of a `shape` that broadcasts to `full`."""
    if math.prod(shape) == math.prod(full):
        return example
    example = example.astype(jnp.uint32)  # It is cheaper to divide.
    offsets = example * 0
    # Adjacent axes that the array varies along count as one.
    for varies, run in itertools.groupby(range(len(shape)), lambda i: shape[i] == full[i]):
        if varies:
            axes = list(run)
            step, length = math.prod(full[axes[-1] + 1 :]), math.prod(full[i] for i in axes)
            position = lax.rem(lax.div(example, np.uint32(step)), np.uint32(length))
            offsets += position * math.prod(shape[axes[-1] + 1 :])
    return offsets.astype(jnp.int32)


def _load(ref: Any, places: Array) -> Array:
    return intrinsics.gather(ref, places, fragment_of(places)).astype(jnp.float32)


def _store(ref: Any, places: Array, mask: Array, values: Array) -> None:
    intrinsics.scatter(ref, places, mask, values.astype(ref.dtype), fragment_of(places))
