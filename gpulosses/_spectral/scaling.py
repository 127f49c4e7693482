"""Brings real or complex arrays to a size at which squares neither overflow nor underflow."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Inexact

from gpulosses._core.arguments import compute_dtype, without_long_double
from gpulosses._core.autodiff import straight_through
from gpulosses._core.numerics import divide_or_zero, power_of_two_near


def as_inexact(value: ArrayLike) -> Array:
    """In its compute dtype, which for a complex array is its own."""
    array = jnp.asarray(without_long_double(value))
    return array.astype(array.dtype if jnp.iscomplexobj(array) else compute_dtype(array))


def rescale(x: Inexact[Array, "*shape"]) -> tuple[Inexact[Array, "*shape"], Float[Array, ""]]:
    """`x / scale` and `scale`, a power of two that puts the largest entry between 1 and 4.

    The scale of zeros is 1. With infinities it is inf: they become ±1, and all else nearly 0.
    """
    scale = scale_of(largest_part(x))
    return divide_by_scale(x, scale), scale


def largest_part(x: Inexact[Array, "*shape"]) -> Float[Array, ""]:
    sizes = jnp.maximum(abs(x.real), abs(x.imag)) if jnp.iscomplexobj(x) else abs(x)
    return lax.stop_gradient(jnp.max(sizes))


def scale_of(largest: Array) -> Array:
    scale = jnp.where(largest < jnp.finfo(largest.dtype).tiny, 1, power_of_two_near(largest))
    return jnp.where(jnp.isinf(largest), largest, scale)


def divide_by_scale(x: Inexact[Array, "*shape"], scale: Array) -> Inexact[Array, "*shape"]:
    if jnp.iscomplexobj(x):
        return lax.complex(divide_by_scale(x.real, scale), divide_by_scale(x.imag, scale))
    # An infinite scale shrinks x twice, with a clamp between that makes an infinity ±1 in the end.
    # A `where` on x would cost more launches, as XLA writes its mask to memory.
    tiny, is_infinite = float(jnp.finfo(scale.dtype).tiny), jnp.isinf(scale)
    shrunk = x * jnp.where(is_infinite, tiny, 1 / scale)
    clamped = jnp.minimum(jnp.maximum(shrunk, -1 / tiny), 1 / tiny)
    return straight_through(x * (1 / scale), clamped * jnp.where(is_infinite, tiny, 1))


def times_real(x: Inexact[Array, "*shape"], factor: Array) -> Inexact[Array, "*shape"]:
    return x * factor.astype(x.dtype)


def divide_by_norm(x: Inexact[Array, "*shape"], norm: Array) -> Inexact[Array, "*shape"]:
    """A norm of 0 counts as 1."""
    return times_real(x, divide_or_zero(1, norm))


def normalize(x: Inexact[Array, " n"]) -> tuple[Inexact[Array, " n"], Float[Array, ""]]:
    """`x / |x|` and `|x|`, for entries whose squares are in range. Zeros stay zeros."""
    length = jnp.linalg.norm(x)
    return divide_by_norm(x, length), length


def normalize_any(x: Inexact[Array, " n"]) -> tuple[Inexact[Array, " n"], Float[Array, ""]]:
    scaled, scale = rescale(x)
    direction, length = normalize(scaled)
    return direction, length * scale
