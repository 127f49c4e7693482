"""Losses of the error `predictions - targets`, one for each entry."""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from gpulosses._core.entry import NON_NEGATIVE, compiled
from gpulosses._core.examples import Examples, Reduction
from gpulosses._core.inputs import as_floats, check_same_shape, like
from gpulosses._core.numerics import log1p_fraction, polynomial, sigmoid_slope, times, with_slopes


@compiled()
def squared_error(
    predictions: ArrayLike,
    targets: ArrayLike | None = None,
    *,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
) -> Array:
    """`(predictions - targets)²`, for inputs of one shape. Without targets, they are 0.

    >>> import gpulosses
    >>> print(gpulosses.squared_error([1.0, 5.0, 3.0], where=[True, False, True], reduction="mean"))
    5.0
    """
    check_same_shape(predictions=predictions, targets=targets)
    errors, examples = _errors(predictions, targets, where, weights, reduction)
    return examples.apply(jnp.square, errors)


@compiled()
def l2_loss(
    predictions: ArrayLike,
    targets: ArrayLike | None = None,
    *,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
) -> Array:
    """Half of `squared_error`."""
    check_same_shape(predictions=predictions, targets=targets)
    errors, examples = _errors(predictions, targets, where, weights, reduction)
    return examples.apply(_half_square, errors)


@compiled()
def absolute_error(
    predictions: ArrayLike,
    targets: ArrayLike | None = None,
    *,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
) -> Array:
    """`|predictions - targets|`, with gradient 0 where they are equal."""
    errors, examples = _errors(predictions, targets, where, weights, reduction)
    return examples.apply(_absolute, errors)


@compiled(delta=NON_NEGATIVE)
def huber_loss(
    predictions: ArrayLike,
    targets: ArrayLike | None = None,
    *,
    delta: ArrayLike = 1.0,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
) -> Array:
    """`e² / 2` for an error e up to `delta` in size, and `delta (|e| - delta / 2)` beyond.

    >>> import gpulosses
    >>> print(gpulosses.huber_loss([0.5, 3.0], [0.0, 0.0]))
    [0.125 2.5  ]
    """
    errors, examples = _errors(predictions, targets, where, weights, reduction)
    return examples.apply(_huber, errors, like(errors, "delta", delta))


@compiled()
def log_cosh(
    predictions: ArrayLike,
    targets: ArrayLike | None = None,
    *,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
) -> Array:
    """`log(cosh(predictions - targets))`, precise for tiny errors and finite for huge ones."""
    errors, examples = _errors(predictions, targets, where, weights, reduction)
    return examples.apply(_log_cosh, errors)


def _errors(
    predictions: ArrayLike,
    targets: ArrayLike | None,
    where: ArrayLike | None,
    weights: ArrayLike | None,
    reduction: Reduction,
) -> tuple[Array, Examples]:
    x, y = as_floats(predictions=predictions, targets=0 if targets is None else targets)
    errors, examples = x - y, Examples(x.shape, x.dtype, where, weights, reduction)
    if examples.weights is not None:
        # A square's slope is infinite there too, and the weight must cancel that as well.
        cancelled = (examples.weights == 0) & jnp.isinf(errors)
        errors = jnp.where(cancelled, lax.stop_gradient(errors), errors)
    return errors, examples


@with_slopes(lambda error: error)
def _half_square(error: Array) -> Array:
    return (error / 2) * error


@with_slopes(jnp.sign)
def _absolute(error: Array) -> Array:
    return jnp.abs(error)


@with_slopes(
    lambda error, delta: jnp.clip(error, -delta, delta),
    lambda error, delta: jnp.maximum(jnp.abs(error) - delta, 0),
)
def _huber(error: Array, delta: Array) -> Array:
    size = jnp.abs(error)
    return jnp.where(size <= delta, _half_square(error), times(delta, size - delta / 2))


@with_slopes(lambda error: 4 * sigmoid_slope(2 * error))
def _tanh(error: Array) -> Array:
    return jnp.tanh(error)


@with_slopes(_tanh)
def _log_cosh(error: Array) -> Array:
    size, square = jnp.abs(error), jnp.square(error)
    num_terms = 5 if error.dtype == jnp.float32 else 9
    series = [1 / math.factorial(2 * n) for n in range(1, num_terms + 1)]
    # Below 1 this is log1p(cosh - 1), and above it |e| - log 2 + log1p(exp(-2 |e|)).
    fraction = jnp.where(size < 1, square * polynomial(series, square), jnp.exp(-2 * size))
    return log1p_fraction(fraction) + jnp.where(size < 1, 0, size - math.log(2))
