"""Hand-written derivatives, and the few safe operations that the losses are built from."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

Formula = Callable[..., Array]

# Mixing or resizing labels can round a 1 up by a few ulp.
ROUNDED_ONE = 1 + 1e-6


def with_slopes(*slopes: Formula | None) -> Callable[[Formula], Formula]:
    """Gives an elementwise formula of equally shaped arrays its partial derivatives, in order.

    A slope takes the formula's arguments, and may have slopes of its own. JAX works out any that
    is `None` or left off. An argument that is not being differentiated is skipped, so an infinite
    slope in it does no harm.
    """

    def decorate(formula: Formula) -> Formula:
        function = jax.custom_jvp(formula)

        def jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
            terms = []
            for index, (slope, tangent) in enumerate(itertools.zip_longest(slopes, tangents)):
                if isinstance(tangent, SymbolicZero):
                    continue
                if slope is None:
                    terms.append(partial_jvp(formula, primals, index, tangent))
                else:
                    terms.append(slope(disguise(primals[0]), *primals[1:]) * tangent)
            return function(*primals), sum(terms[1:], terms[0])

        function.defjvp(jvp, symbolic_zeros=True)
        return function

    return decorate


def partial_jvp(formula: Formula, primals: Any, index: int, tangent: Array) -> Array:
    def of_one(x: Array) -> Array:
        return formula(*primals[:index], x, *primals[index + 1 :])

    return jax.jvp(of_one, (primals[index],), (tangent,))[1]


@jax.custom_jvp
def disguise(x: Array) -> Array:
    """x, in a form that LLVM sees through and XLA does not.

    XLA writes a costly result to memory if both a value and a slope use it. When the slope starts
    from a disguised input they share nothing, so they fuse into one kernel, where LLVM merges them.
    """
    bits = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
    return lax.bitcast_convert_type(bits ^ 1 ^ 1, x.dtype)


disguise.defjvp(lambda primals, tangents: (disguise(*primals), tangents[0]))


def poison(x: Array, bad: Array) -> Array:
    """NaN where `bad`, in the value and in the gradient. `jnp.where` would give gradient 0."""
    return x * jnp.where(bad, jnp.nan, 1).astype(x.dtype)


def as_probability(x: Array) -> Array:
    return poison(x, (x < 0) | (x > ROUNDED_ONE))


@with_slopes(lambda weight, x: x, lambda weight, x: weight)
def times(weight: Array, x: Array) -> Array:
    """A product in which a weight of 0 cancels an infinity, but not a NaN."""
    return jnp.where((weight == 0) & jnp.isinf(x), 0, weight * x)


@with_slopes(lambda x: jnp.maximum(jnp.sign(x), 0))
def positive_part(x: Array) -> Array:
    """`relu`, whose slope is 0 at the kink and NaN at NaN."""
    return jnp.maximum(x, 0)


def divide_or_zero(x: Array, y: Array) -> Array:
    """For quotients whose numerator vanishes with the denominator."""
    return x / jnp.where(y == 0, 1, y)


def sigmoid_slope(x: Array) -> Array:
    return sigmoid(x) * sigmoid(-x)


@with_slopes(sigmoid_slope)
def sigmoid(x: Array) -> Array:
    """Precise in both tails. Calls at x and -x share their exponential and their division."""
    odds = jnp.exp(-jnp.abs(x))
    return jnp.where(x >= 0, 1, odds) * (1 / (1 + odds))


@with_slopes(sigmoid)
def softplus(x: Array) -> Array:
    return jnp.maximum(x, 0) + log1p_fraction(jnp.exp(-jnp.abs(x)))


def log1p_fraction(x: Array) -> Array:
    """`log1p` on [0, 1]. In float32 it is `2 atanh(x / (2 + x))`, half the work, within 4 ulp."""
    if x.dtype != jnp.float32:
        return jnp.log1p(x)
    ratio = x / (2 + x)
    return ratio * polynomial(_ATANH_COEFFICIENTS, ratio * ratio)


def polynomial(coefficients: Any, x: Array) -> Array:
    """From the constant term up."""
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
