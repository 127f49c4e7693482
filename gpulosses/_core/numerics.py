"""The few safe operations that the losses are built from."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from gpulosses._core.autodiff import with_derivatives

# Mixing or resizing labels can round a 1 up by a few ulp.
ROUNDED_ONE = 1 + 1e-6


def ceil_div(x: int, y: int) -> int:
    return (x + y - 1) // y


def row_sum(x: Array) -> Array:
    """Over the last axis, which is kept, so that the result broadcasts against x."""
    return jnp.sum(x, axis=-1, keepdims=True)


def along_leading_axes(per_example: Array, x: Array) -> Array:
    """With axes of length 1 appended, so that it broadcasts against x."""
    return jnp.expand_dims(per_example, range(per_example.ndim, x.ndim))


def zero_where_infinite(x: Array) -> Array:
    return jnp.where(jnp.isinf(x), 0, x)


def subtraction_error(x: Array, y: Array) -> Array:
    """What `x - y` loses in rounding, by TwoSum. That difference must be finite."""
    difference = x - y
    recovered = difference + y
    return (x - recovered) - (y + (difference - recovered))


def nan_where(x: Array, bad: Array) -> Array:
    """NaN where `bad`, in the value and in the gradient. `jnp.where` would give gradient 0."""
    # A NaN constant would set off `jax.debug_nans` and `checkify`. LLVM folds this into one.
    nan_or_zero = jnp.where(bad, jnp.inf, 0).astype(x.dtype) * 0
    # It is added too, as XLA turns a product with a converted boolean into a select.
    return x * (1 + nan_or_zero) + nan_or_zero


def as_probability(x: Array) -> Array:
    return nan_where(x, (x < 0) | (x > ROUNDED_ONE))


@with_derivatives(lambda weight, x: x, lambda weight, x: weight)
def safe_mul(weight: Array, x: Array) -> Array:
    """A product in which a weight of 0 cancels an infinity, but not a NaN."""
    return weight * jnp.where((weight == 0) & jnp.isinf(x), 0, x)


@with_derivatives(lambda x: jnp.maximum(jnp.sign(x), 0))
def positive_part(x: Array) -> Array:
    """`relu`, whose derivative is 0 at the kink and NaN at NaN."""
    return jnp.maximum(x, 0)


def power_of_two_near(size: Array) -> Array:
    """Rounds down, within the range where both it and its reciprocal are normal numbers."""
    limits = jnp.finfo(size.dtype)
    size = jnp.clip(lax.stop_gradient(size), limits.tiny, 1 / limits.tiny)
    bits = lax.bitcast_convert_type(size, f"int{limits.bits}") & -(2**limits.nmant)
    return lax.bitcast_convert_type(bits, size.dtype)


def divide_or_zero(x: Array | float, y: Array) -> Array:
    """`x / y`, where x is known to be 0 wherever y is."""
    return x / jnp.where(y == 0, 1, y)


def sigmoid_derivative(x: Array) -> Array:
    return sigmoid(x) * sigmoid(-x)


@with_derivatives(sigmoid_derivative)
def sigmoid(x: Array) -> Array:
    """Precise in both tails. Calls at x and -x share their exponential and their division."""
    odds = jnp.exp(-jnp.abs(x))
    return jnp.where(x >= 0, 1, odds) * (1 / (1 + odds))


@with_derivatives(sigmoid)
def softplus(x: Array) -> Array:
    return jnp.maximum(x, 0) + log1p_fraction(jnp.exp(-jnp.abs(x)))


def log1p_fraction(x: Array) -> Array:
    """`log1p` on [-0.5, 1]. In float32, `2 atanh(x / (2 + x))` is half the work, within 4 ulp."""
    if x.dtype != jnp.float32:
        return jnp.log1p(x)
    ratio = x / (2 + x)
    return ratio * polynomial(_ATANH_COEFFICIENTS, ratio * ratio)


def polynomial(coefficients: Any, x: Array) -> Array:
    """By Horner's rule. The constant term comes first."""
    total = jnp.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


# The Chebyshev interpolant of 2 atanh(s) / s, as a polynomial in s² from 0 to 1 / 9.
_ATANH_COEFFICIENTS = (
    np.polynomial.Chebyshev.interpolate(lambda z: 2 * np.arctanh(z**0.5) / z**0.5, 4, (0, 1 / 9))
    .convert(kind=np.polynomial.Polynomial, domain=(-1, 1))
    .coef.tolist()
)
