"""A running estimate of a layer's norm, which the Equinox and Flax layers share.

One vector of power iteration is not enough. The gradient shrinks only the direction that it has
found, so an optimiser soon lifts another one above it, of which the vector holds almost nothing.
Here several vectors run side by side, with momentum, and the largest estimate counts. All but the
first are nudged at each step, so that they always hold some of every direction.
"""

import math
import typing
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Inexact, PRNGKeyArray

from gpulosses._core.arguments import as_count
from gpulosses._core.autodiff import straight_through
from gpulosses._core.compat import in_mesh, vary_with
from gpulosses._core.sharding import explicit_mesh, gathered
from gpulosses._spectral.lanczos import DEFAULT_STEPS, top_by_lanczos
from gpulosses._spectral.scaling import as_inexact, divide_by_norm, rescale
from gpulosses._spectral.singular import Singular, adjoint_of

Operator = Callable[[Array, Array], Array]  # Of a weight and one input, and linear in each.
# Each vector, and what it was a step ago. Users' checkpoints hold this.
Vectors = Inexact[Array, "2 vectors *input"]

DEFAULT_VECTORS = 8
_MOMENTUM = 0.38
_LARGEST_NUDGE, _SMALLEST_NUDGE = 0.3, 0.01
_STEPS_TO_SETTLE = 12


def converged(
    operator: Operator, weight: Array, shape: tuple[int, ...], count: int, key: PRNGKeyArray
) -> Vectors:
    """The first is the top singular vector. The others are still spread over those near the top."""
    count = as_count("num_vectors", count)

    @jax.jit
    def find(weight: Array, key: PRNGKeyArray) -> Vectors:
        scaled, keys = rescale(gathered(as_inexact(weight)))[0], jax.random.split(key)
        drawn = jax.random.normal(keys[0], (count, *shape), scaled.dtype) / math.prod(shape) ** 0.5
        _, vectors = _steps(operator, scaled, jnp.stack([drawn] * 2), _STEPS_TO_SETTLE)
        top = top_by_lanczos(lambda x: operator(scaled, x), drawn[0], DEFAULT_STEPS, keys[1])
        first = jnp.where(top.value > 0, top.right.reshape(shape), drawn[0])
        return vectors.at[:, 0].set(jnp.stack([first] * 2))

    return find(lax.stop_gradient(weight), key)


def advance(
    operator: Operator, weight: Array, vectors: Vectors, num_steps: int
) -> tuple[Array, Vectors]:
    """The weight over its estimated norm, and the vectors after `num_steps`."""
    scaled, _ = rescale(as_inexact(weight))
    whole = gathered(scaled)
    top, advanced = _steps(operator, whole, vectors.astype(scaled.dtype), num_steps)
    along = jnp.sum(top.left.conj() * operator(whole, top.right).ravel()).real
    normalized = divide_by_norm(scaled, straight_through(along, top.value))
    return normalized.astype(weight.dtype), advanced.astype(vectors.dtype)


def check_call(layer: Any, kinds: Any) -> None:
    """A subclass, such as one for LoRA, may do more than apply its weight."""
    if all(type(layer).__call__ is not kind.__call__ for kind in typing.get_args(kinds)):
        raise ValueError(
            f"{type(layer).__name__} has a `__call__` of its own, so dividing its weight may not "
            "give it norm 1. Wrap the plain layer."
        )


def check_input(shape: tuple[int, ...], vectors: Vectors) -> None:
    if shape != vectors.shape[2:]:
        raise ValueError(
            f"The input has shape {shape}, but the norm is for inputs of shape "
            f"{vectors.shape[2:]}. To use it on others, call the layer that `normalized` returns."
        )


def _steps(
    operator: Operator, weight: Array, vectors: Vectors, num_steps: int
) -> tuple[Singular, Vectors]:
    """For a weight from `rescale`, so that no square leaves the range. `left` is flat."""
    weight, (_, count, *shape) = lax.stop_gradient(weight), vectors.shape
    linear = jax.vmap(lambda x: operator(weight, x.reshape(shape)).ravel())

    def step(vectors: Array) -> tuple[Singular, Array]:
        current, previous = vectors
        images = linear(current)
        returned = adjoint_of(linear, current)(images)
        sizes, lengths = (jnp.linalg.norm(x, axis=1, keepdims=True) for x in (images, returned))
        right = divide_by_norm(returned, lengths)
        following = right + _MOMENTUM * (right - previous) + _nudges(right).astype(right.dtype)
        # A weight of zeros, or with a NaN, says nothing about the directions.
        vectors = jnp.where(lengths[None] > 0, jnp.stack([following, current]), vectors)
        values = divide_by_norm(lengths, sizes)[:, 0]
        return Singular(values, divide_by_norm(images, sizes), right), vectors

    flat = vary_with(lax.stop_gradient(vectors), weight).reshape(2, count, -1)
    with in_mesh(explicit_mesh(weight)):
        if num_steps > 1:
            flat = lax.fori_loop(1, num_steps, lambda _, x: step(x)[1], flat)
        each, flat = step(flat)
        best = jnp.argmax(each.value)
        # Unlike indexing, `max` shares a launch with `argmax`.
        top = Singular(jnp.max(each.value), each.left[best], each.right[best].reshape(shape))
    return top, flat.reshape(vectors.shape)


def _nudges(like: Inexact[Array, "vectors n"]) -> Float[Array, "vectors n"]:
    """Irregular, but the same at every step: they then add up, where random ones partly cancel."""
    bits = jnp.arange(1, like.size + 1, dtype=jnp.uint32).reshape(like.shape)
    for _ in range(2):  # A multiplicative hash, which is far cheaper than `jax.random`.
        bits *= np.uint32(0x9E3779B1)
        bits ^= bits >> 15
    lengths = np.r_[0, np.geomspace(_LARGEST_NUDGE, _SMALLEST_NUDGE, len(like) - 1)]
    sizes = jnp.asarray(lengths[:, None] / like.shape[1] ** 0.5, jnp.float32)
    return jnp.where(bits >> 31 == 0, sizes, -sizes)
