"""Directions to slice along."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from gpulosses._core.inputs import as_count


def random_directions(
    key: PRNGKeyArray, num_directions: int, dim: int, *, orthogonal: bool = False
) -> Float[Array, "num_directions dim"]:
    """Draws unit vectors, each uniform on the sphere.

    Args:
        key: a JAX random key.
        num_directions: how many to draw.
        dim: their length.
        orthogonal: make each run of `dim` rows orthonormal. The runs are independent.

    Returns:
        One direction a row, in JAX's default float dtype.

    Examples:
        >>> import jax, gpulosses
        >>> gpulosses.random_directions(jax.random.key(0), 100, 784).shape
        (100, 784)
    """
    draw = _orthogonal if orthogonal else _independent
    return draw(key, as_count("num_directions", num_directions), as_count("dim", dim))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _independent(key: PRNGKeyArray, count: int, dim: int) -> Float[Array, "count dim"]:
    normal = jax.random.normal(key, (count, dim))
    return normal / jnp.linalg.norm(normal, axis=1, keepdims=True)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _orthogonal(key: PRNGKeyArray, count: int, dim: int) -> Float[Array, "count dim"]:
    runs = jax.random.orthogonal(key, min(count, dim), (-(-count // dim),), m=dim)
    return runs.reshape(-1, dim)[:count]
