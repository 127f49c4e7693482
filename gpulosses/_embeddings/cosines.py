"""Directions, and the cosine between two, with their derivatives."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from gpulosses._core.autodiff import add_up, batched_with, perturbed, straight_through
from gpulosses._core.compat import custom_jvp
from gpulosses._core.fusion import recomputed
from gpulosses._core.numerics import divide_or_zero, row_sum
from gpulosses._embeddings.lengths import (
    Angle,
    Length,
    PerVector,
    Vectors,
    angle_between,
    length_of,
)

PerPair = Float[Array, "*batch"]
Scalar = Float[Array, ""]


def normalize(x: Vectors) -> Vectors:
    """`x / |x|`, or 0 for a zero vector."""
    return _direction(x, length_of(x))[0]


def divide(x: Array, divisor: Array) -> Array:
    """`x / divisor`. JAX's derivative squares the divisor, which can overflow or underflow."""
    fixed = lax.stop_gradient(divisor)
    return x / fixed / straight_through(divisor / fixed, batched_with(fixed, jnp.ones_like(fixed)))


def similarity_and_distance(
    a: Vectors, b: Vectors, epsilon: Scalar, are_repeated: bool
) -> tuple[PerPair, PerPair]:
    """The cosine and 1 minus it, where a squared length counts as at least `epsilon`.

    One pass finds the `Angle`, and a second gives both the result and its gradient.
    """
    return _compare(a, b, epsilon, angle_between(a, b, are_repeated))


def on_row(is_distance: bool, a: Vectors, b: Vectors, epsilon: Scalar) -> list[Array]:
    """The cosine, or 1 minus it, and both gradients, for a kernel that holds a and b in registers.

    It works on copies that are scaled by powers of two, which is exact.
    """
    lengths = length_of(a), length_of(b)
    u, v = _Unit(a, lengths[0], epsilon), _Unit(b, lengths[1], epsilon)
    a, b = lengths[0].rescale(a), lengths[1].rescale(b)
    dot, squares = row_sum(a * b), (row_sum(a * a), row_sum(b * b))
    to_u, to_v = (divide_or_zero(x.length, y.scaled) for x, y in zip((u, v), lengths, strict=True))
    cosine, b_across = dot * to_u * to_v, _across(b, a, dot, squares[0])
    if is_distance:
        # 1 - cos would cancel at small angles, but sin² / (1 + cos) does not.
        sine_squared = divide_or_zero(row_sum(b_across * b_across), squares[1])
        is_acute = (cosine > 0.5) & ~u.is_short & ~v.is_short
        value = jnp.where(is_acute, sine_squared / (1 + jnp.maximum(cosine, 0)), 1 - cosine)
        to_u, to_v = -to_u, -to_v
    else:
        value = cosine
    d_a = jnp.where(u.is_short, b, b_across) * to_v * u.inverse
    d_b = jnp.where(v.is_short, a, _across(a, b, dot, squares[1])) * to_u * v.inverse
    return [value, d_a, d_b]


def _across(x: Vectors, axis: Vectors, dot: PerVector, square: PerVector) -> Vectors:
    """x less its projection on `axis`. A second step removes the rounding error of the first."""
    rest = x - jnp.where(dot == square, 1, divide_or_zero(dot, square)) * axis
    return rest - divide_or_zero(row_sum(rest * axis), square) * axis


class _Unit:
    """A vector x over `max(|x|, √epsilon)`.

    Attributes:
        vector: that quotient.
        inverse: 1 over that divisor, or 0 if it is 0.
        is_short: whether the quotient is shorter than 1.
        length: the quotient's. It is not differentiable.
    """

    def __init__(self, x: Vectors, length: Length, epsilon: Scalar) -> None:
        direction, inverse = _direction(x, length)
        floor = jnp.sqrt(lax.stop_gradient(epsilon))
        self.is_short = (length.inverse * floor > 1) | (length.scaled == 0)
        is_clamped = self.is_short & (epsilon > 0)
        root = jnp.sqrt(jnp.where(epsilon == 0, 1, epsilon))
        self.vector = jnp.where(is_clamped, divide(jnp.where(is_clamped, x, 0), root), direction)
        self.inverse = jnp.where(is_clamped, divide(jnp.ones_like(root), root), inverse)
        self.length = jnp.where(self.is_short, divide_or_zero(length.value, floor), 1)


@custom_jvp
def _compare(a: Vectors, b: Vectors, epsilon: Scalar, angle: Angle) -> tuple[PerPair, PerPair]:
    u, v = _Unit(a, angle.lengths[0], epsilon), _Unit(b, angle.lengths[1], epsilon)
    is_short, dot = u.is_short | v.is_short, u.vector * v.vector
    # Half the squared chord is the distance, without the cancellation at small angles.
    terms = jnp.where(is_short, -dot, jnp.square(u.vector - v.vector) / 2)
    return jnp.sum(dot, axis=-1), jnp.sum(terms, axis=-1) + is_short[..., 0].astype(a.dtype)


def _compare_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    change = add_up(_cosine_jvp(i, d, *primals) for i, d in perturbed(tangents[:3]).items())
    return _compare(*primals), (change, -change)


def _cosine_jvp(
    position: int, tangent: Array, a: Vectors, b: Vectors, epsilon: Scalar, angle: Angle
) -> PerPair:
    """The cosine's change for a tangent of a, b or epsilon, at `position` 0, 1 or 2."""
    a, b = (recomputed(x, position + 1) for x in (a, b))
    u, v = _Unit(a, angle.lengths[0], epsilon), _Unit(b, angle.lengths[1], epsilon)
    cosine = jnp.sum(u.vector * v.vector, axis=-1, keepdims=True)
    if position == 2:
        num_short = u.is_short.astype(a.dtype) + v.is_short.astype(a.dtype)
        relative = divide(tangent, jnp.where(epsilon == 0, 1, epsilon))
        return (-cosine * num_short / 2 * relative)[..., 0]
    if position == 1:
        a, b, u, v = b, a, v, u
    # The first pass has found the cosine. The sum above gives only its derivatives.
    cosine = straight_through(cosine, angle.cosine * v.length)
    across = v.vector - jnp.where(u.is_short, 0, cosine) * u.vector
    # That cancels for close vectors, but the part of `b - a` across a does not.
    is_close = angle.is_close & ~u.is_short & ~v.is_short
    difference = jnp.where(is_close, b, 0) - jnp.where(is_close, a, 0)
    precise = (difference - angle.projections[position] * u.inverse * u.vector) * v.inverse
    across = straight_through(across, jnp.where(is_close, precise, across))
    # Reverse mode then scales last, so that an overflow gives inf and not inf - inf.
    return jnp.sum(across * (tangent * u.inverse), axis=-1)


_compare.defjvp(_compare_jvp, symbolic_zeros=True)


@custom_jvp
def _direction(x: Vectors, length: Length) -> tuple[Vectors, PerVector]:
    """`x / |x|` and `1 / |x|`. Both are 0 for a zero vector."""
    return length.direction(x), length.inverse


@_direction.defjvp
def _direction_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    (direction, inverse_norm), (d_x, _) = _direction(*primals), tangents
    # Reverse mode then scales last, so that an overflow gives inf and not inf - inf.
    relative = d_x * inverse_norm
    along = jnp.sum(direction * relative, axis=-1, keepdims=True)
    return (direction, inverse_norm), (relative - direction * along, -along * inverse_norm)
