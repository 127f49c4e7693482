"""Directions to slice along: drawing them, checking them, and cutting them into blocks."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from gpulosses._core.arguments import as_count
from gpulosses._core.collectives import AxisName, any_across
from gpulosses._core.compat import float_arange
from gpulosses._core.numerics import ceil_div, nan_where
from gpulosses._core.sharding import spec_of


def random_directions(
    key: PRNGKeyArray, num_directions: int, dim: int, *, orthogonal: bool = False
) -> Float[Array, "num_directions dim"]:
    """Draws unit vectors to slice along, each uniform on the sphere.

    Args:
        key: a JAX random key.
        num_directions: how many to draw.
        dim: how many entries each has.
        orthogonal: whether each run of `dim` rows is orthonormal. The runs are independent.

    Returns:
        One direction a row, of shape `(num_directions, dim)`, in JAX's default float dtype.

    Examples:
        >>> import gpulosses, jax, jax.numpy as jnp
        >>> directions = gpulosses.random_directions(jax.random.key(0), 4, 3)
        >>> print(directions.shape, f"{jnp.linalg.norm(directions[0]):.3f}")
        (4, 3) 1.000
    """
    draw = _orthogonal if orthogonal else _independent
    return draw(key, as_count("num_directions", num_directions), as_count("dim", dim))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _independent(key: PRNGKeyArray, count: int, dim: int) -> Float[Array, "count dim"]:
    normal = jax.random.normal(key, (count, dim))
    return normal / jnp.linalg.norm(normal, axis=1, keepdims=True)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _orthogonal(key: PRNGKeyArray, count: int, dim: int) -> Float[Array, "count dim"]:
    runs = jax.random.orthogonal(key, min(count, dim), (ceil_div(count, dim),), m=dim)
    return runs.reshape(-1, dim)[:count]


def nan_unless_shared(loss: Array, directions: Array | None, axis_name: AxisName) -> Array:
    """A key for each device is a common habit, and would mix results of different directions.

    One projection shows whether the devices' copies are further apart than rounding.
    """
    if axis_name is None or directions is None:
        return loss
    x = lax.stop_gradient(directions).ravel().astype(jnp.float32)
    terms = x * jnp.sin(1 + float_arange(len(x), x.dtype))
    highest, minus_lowest = lax.pmax(jnp.stack([terms.sum(), -terms.sum()]), axis_name)
    differ = highest + minus_lowest > 1e-4 * jnp.linalg.norm(terms)
    return nan_where(loss, any_across(differ, axis_name))


def in_blocks(x: Array, max_size: int, **padding: Any) -> Array:
    """Cuts an array with one row a direction into equal blocks. `padding` is for `jnp.pad`."""
    num_blocks = ceil_div(len(x), max(1, max_size))
    padded = jnp.pad(x, [(0, -len(x) % num_blocks)] + [(0, 0)] * (x.ndim - 1), **padding)
    return padded.reshape(num_blocks, -1, *x.shape[1:])


def map_blocks(function: Callable[..., Array], max_size: int, *per_direction: Array) -> Array:
    """`function(*per_direction)`, which has one row a direction, a block of rows at a time."""
    count = len(per_direction[0])
    num_blocks = ceil_div(count, max(1, max_size))
    # Outside a loop, XLA can share work between the passes. And JAX cannot slice a sharded axis.
    if num_blocks == 1 or spec_of(per_direction[0])[0]:
        return function(*per_direction)
    size = ceil_div(count, num_blocks)

    @jax.checkpoint
    def block(start: Array | int) -> Array:
        return function(*(lax.dynamic_slice_in_dim(x, start, size) for x in per_direction))

    # The last block overlaps the one before it, as padding would copy the arrays.
    def write(i: Array, whole: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(whole, block(i * size), i * size, axis=0)

    row = jnp.zeros_like(block(0)[:1])  # Only its type is used, which has its sharding.
    return lax.fori_loop(0, num_blocks, write, jnp.broadcast_to(row, (count, *row.shape[1:])))
