"""Adds up each point's distances to a set of others, in plain JAX and with no cancellation."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from gpulosses._core.arguments import static_shape
from gpulosses._core.autodiff import add_up
from gpulosses._core.blocks import BatchBlocks
from gpulosses._core.fusion import recomputed

Points = Float[Array, "count dim"]
PerPoint = Float[Array, " count"]

_DIFFERENCES_PER_BLOCK = 2**24
_MAX_UNROLLED_DIM = 4


class Sums(NamedTuple):
    """Over the others b, for each point a.

    Attributes:
        distances: of `|a - b|`.
        directions: of `(a - b) / |a - b|`, its gradient, or `None` if that is not wanted.
    """

    distances: PerPoint
    directions: Points | None


def inverse_root(squares: Array, floor: Array | None = None) -> Array:
    """It is finite at 0. What it multiplies is 0 there."""
    return lax.rsqrt(
        jnp.maximum(squares, jnp.finfo(squares.dtype).tiny if floor is None else floor)
    )


def by_differences(points: Points, others: Points, wants_gradient: bool) -> Sums:
    """The definition. It has no cancellation, and gives every derivative."""
    count, dim = static_shape(others)

    def inverse_of(squares: Array) -> Array:
        return jnp.where(squares == 0, 0, inverse_root(jnp.where(squares == 0, 1, squares)))

    def by_coordinate(point: Array) -> Sums:
        gaps = [point[k] - others[:, k] for k in range(dim)]
        inverses = inverse_of(squares := add_up(map(jnp.square, gaps)))
        distances, *directions = (jnp.sum(x * inverses) for x in (squares, *gaps))
        return Sums(distances, jnp.stack(directions) if wants_gradient else None)

    def by_vector(point: Array) -> Sums:
        inverses = inverse_of(squares := jnp.sum(jnp.square(point[None] - others), axis=1))
        directions = jnp.sum((recomputed(point)[None] - others) * inverses[:, None], axis=0)
        return Sums(jnp.sum(squares * inverses), directions if wants_gradient else None)

    of_point = by_coordinate if dim <= _MAX_UNROLLED_DIM else by_vector
    return in_blocks(jax.vmap(of_point), _DIFFERENCES_PER_BLOCK // (count * dim), points)


def by_sorting(points: Points, others: Points, wants_gradient: bool) -> Sums:
    """In one dimension. Distances are made up of the gaps between neighbours, so none cancels."""
    points, line = points[:, 0], jnp.sort(others[:, 0])

    def from_below(points: Array, line: Array) -> tuple[Array, Array]:
        count = jnp.searchsorted(line, points, method="scan_unrolled")
        gaps = jnp.diff(line, prepend=line[:1])
        within = jnp.cumsum(gaps * jnp.arange(len(line), dtype=line.dtype))
        nearest, count = jnp.maximum(count - 1, 0), count.astype(line.dtype)
        return within[nearest] + count * (points - line[nearest]), count

    below, num_below = from_below(points, line)
    above, num_above = from_below(-points, -line[::-1])
    return Sums(below + above, (num_below - num_above)[:, None] if wants_gradient else None)


def in_blocks(function: Callable[[Any], PyTree], size: int, by_point: PyTree) -> PyTree:
    blocks = BatchBlocks(jax.tree.leaves(by_point)[0][:, 0], max(size, 1))
    if blocks.is_single:
        return function(by_point)
    split = jax.tree.map(blocks.split, by_point)
    return jax.tree.map(blocks.join, lax.map(jax.checkpoint(function, prevent_cse=False), split))
