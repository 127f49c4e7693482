"""Losses of the error `predictions - targets`, one for each entry."""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from gpulosses._core.derivatives import with_slopes
from gpulosses._core.devices import AxisName
from gpulosses._core.dispatch import Implementation
from gpulosses._core.entry import NON_NEGATIVE, compiled
from gpulosses._core.examples import Examples, Reduction
from gpulosses._core.inputs import as_floats, as_real_array, check_same_shape, like
from gpulosses._core.numerics import log1p_fraction, polynomial, sigmoid_slope, times
from gpulosses._elementwise.entrywise import entrywise


@compiled()
def squared_error(
    predictions: ArrayLike,
    targets: ArrayLike | None = None,
    *,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
) -> Array:
    """`(predictions - targets)²`, for inputs of one shape. Without targets, they are 0.

    Examples:
        >>> import gpulosses
        >>> where = [True, False, True]
        >>> print(gpulosses.squared_error([1.0, 5.0, 3.0], where=where, reduction="mean"))
        5.0
    """
    check_same_shape(predictions=predictions, targets=targets)
    errors, examples = _errors(predictions, targets, where, weights, reduction, axis_name)
    return examples.apply(jnp.square, errors)


@compiled()
def l2_loss(
    predictions: ArrayLike,
    targets: ArrayLike | None = None,
    *,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
) -> Array:
    """Half of `squared_error`."""
    check_same_shape(predictions=predictions, targets=targets)
    errors, examples = _errors(predictions, targets, where, weights, reduction, axis_name)
    return examples.apply(_half_square, errors)


@compiled()
def absolute_error(
    predictions: ArrayLike,
    targets: ArrayLike | None = None,
    *,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
) -> Array:
    """`|predictions - targets|`, with gradient 0 where they are equal."""
    errors, examples = _errors(predictions, targets, where, weights, reduction, axis_name)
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
    axis_name: AxisName = None,
) -> Array:
    """`e² / 2` for an error e up to `delta` in size, and `delta (|e| - delta / 2)` beyond.

    Examples:
        >>> import gpulosses
        >>> print(gpulosses.huber_loss([0.5, 3.0], [0.0, 0.0]))
        [0.125 2.5  ]
    """
    errors, examples = _errors(predictions, targets, where, weights, reduction, axis_name)
    return examples.apply(_huber, errors, like(errors, "delta", delta))


@compiled()
def log_cosh(
    predictions: ArrayLike,
    targets: ArrayLike | None = None,
    *,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Array:
    """`log(cosh(predictions - targets))`, precise for tiny errors and finite for huge ones."""
    is_float32 = as_real_array("predictions", predictions).dtype == jnp.float32
    inputs = {"predictions": predictions, "targets": 0 if targets is None else targets}
    return entrywise(
        lambda x, y: _log_cosh(x - y),
        inputs,
        {},
        where,
        weights,
        reduction,
        axis_name,
        implementation,
        xla_keeps_up=is_float32,
    )


def _errors(
    predictions: ArrayLike,
    targets: ArrayLike | None,
    where: ArrayLike | None,
    weights: ArrayLike | None,
    reduction: Reduction,
    axis_name: AxisName,
) -> tuple[Array, Examples]:
    x, y = as_floats(predictions=predictions, targets=0 if targets is None else targets)
    errors, examples = x - y, Examples(x, where, weights, reduction, axis_name)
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


def _hyperbolic_series(error: Array, first_power: int) -> Array:
    """The sum of `error ** (2 n) / (2 n + first_power)!`, for errors below 1."""
    num_terms = 5 if error.dtype == jnp.float32 else 9
    coefficients = [1 / math.factorial(2 * n + first_power) for n in range(num_terms)]
    return polynomial(coefficients, jnp.square(error))


def _cosh_fraction(error: Array) -> Array:
    """The f in [0, 1] for which cosh e is `1 + f` below 1, and `(1 + f) exp(|e|) / 2` above."""
    size = jnp.abs(error)
    return jnp.where(size < 1, jnp.square(error) * _hyperbolic_series(error, 2), jnp.exp(-2 * size))


@with_slopes(lambda error: 4 * sigmoid_slope(2 * error))
def _tanh(error: Array) -> Array:
    """Shares most of its work with `_log_cosh`."""
    fraction = _cosh_fraction(error)
    far = jnp.where(error < 0, fraction - 1, 1 - fraction)
    return jnp.where(jnp.abs(error) < 1, error * _hyperbolic_series(error, 1), far) / (1 + fraction)


@with_slopes(_tanh)
def _log_cosh(error: Array) -> Array:
    size = jnp.abs(error)
    return log1p_fraction(_cosh_fraction(error)) + jnp.where(size < 1, 0, size - math.log(2))
