"""Losses of the error `predictions - targets`, one for each entry."""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from gpulosses._core.arguments import as_floats, as_real_array, check_same_shape, fit_like
from gpulosses._core.autodiff import Formula, with_derivatives
from gpulosses._core.dispatch import Implementation
from gpulosses._core.jit import NON_NEGATIVE, compiled
from gpulosses._core.numerics import log1p_fraction, polynomial, safe_mul, sigmoid_derivative
from gpulosses._core.reduction import Aggregation, AxisName, Reduction
from gpulosses._elementwise.apply import apply_formula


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
    """The squared error of each entry.

    The loss is `(predictions - targets)²`.

    Args:
        predictions: the predicted values.
        targets: the true values, in the same shape. `None` means 0.
        where: which entries count. It broadcasts to the inputs.
        weights: multiplies each loss. It broadcasts to the unreduced losses.
        reduction: `"none"`, `"sum"`, `"mean"` over the unmasked weight, or `"mean_over_count"`,
            which ignores the weights in its denominator and so suits those of both signs.
        axis_name: inside `jax.shard_map`, the mesh axis that a sum or mean also covers.

    Returns:
        One loss for each entry, or a scalar if reduced.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> predictions, where = jnp.array([1.0, 5.0, 3.0]), jnp.array([True, False, True])
        >>> print(f"{gpulosses.squared_error(predictions, where=where, reduction='mean'):.3f}")
        5.000
    """
    check_same_shape(predictions=predictions, targets=targets)
    aggregation = Aggregation(where, weights, reduction, axis_name)
    return _of_errors(jnp.square, predictions, targets, aggregation)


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
    """Half the squared error of each entry.

    The loss is `(predictions - targets)² / 2`, so its derivative is the error itself.

    Args:
        predictions: the predicted values.
        targets: the true values, in the same shape. `None` means 0.
        where: which entries count. It broadcasts to the inputs.
        weights: multiplies each loss. It broadcasts to the unreduced losses.
        reduction: `"none"`, `"sum"`, `"mean"` over the unmasked weight, or `"mean_over_count"`,
            which ignores the weights in its denominator and so suits those of both signs.
        axis_name: inside `jax.shard_map`, the mesh axis that a sum or mean also covers.

    Returns:
        One loss for each entry, or a scalar if reduced.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> print(gpulosses.l2_loss(jnp.array([1.0, 4.0]), jnp.array([0.0, 1.0])))
        [0.5 4.5]
    """
    check_same_shape(predictions=predictions, targets=targets)
    aggregation = Aggregation(where, weights, reduction, axis_name)
    return _of_errors(_half_square, predictions, targets, aggregation)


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
    """The absolute error of each entry.

    The loss is `|predictions - targets|`, with gradient 0 where they are equal.

    Args:
        predictions: the predicted values.
        targets: the true values, which broadcast with `predictions`. `None` means 0.
        where: which entries count. It broadcasts to the inputs.
        weights: multiplies each loss. It broadcasts to the unreduced losses.
        reduction: `"none"`, `"sum"`, `"mean"` over the unmasked weight, or `"mean_over_count"`,
            which ignores the weights in its denominator and so suits those of both signs.
        axis_name: inside `jax.shard_map`, the mesh axis that a sum or mean also covers.

    Returns:
        One loss for each entry, or a scalar if reduced.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> print(gpulosses.absolute_error(jnp.array([1.0, -2.0]), jnp.array([0.5, 1.0])))
        [0.5 3. ]
    """
    aggregation = Aggregation(where, weights, reduction, axis_name)
    return _of_errors(_absolute, predictions, targets, aggregation)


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
    """The Huber loss: quadratic for small errors and linear for large ones.

    With `e = predictions - targets`, the loss is `e² / 2` where `|e| ≤ delta`, and
    `delta (|e| - delta / 2)` elsewhere.

    Args:
        predictions: the predicted values.
        targets: the true values, which broadcast with `predictions`. `None` means 0.
        delta: the size of error at which the loss turns linear, 0 or more.
        where: which entries count. It broadcasts to the inputs.
        weights: multiplies each loss. It broadcasts to the unreduced losses.
        reduction: `"none"`, `"sum"`, `"mean"` over the unmasked weight, or `"mean_over_count"`,
            which ignores the weights in its denominator and so suits those of both signs.
        axis_name: inside `jax.shard_map`, the mesh axis that a sum or mean also covers.

    Returns:
        One loss for each entry, or a scalar if reduced.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> print(gpulosses.huber_loss(jnp.array([0.5, 3.0]), jnp.zeros(2)))
        [0.125 2.5  ]
    """
    aggregation = Aggregation(where, weights, reduction, axis_name)
    return _of_errors(_huber, predictions, targets, aggregation, delta=delta)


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
    """The log-cosh loss, a smooth form of the absolute error.

    The loss is `log(cosh(predictions - targets))`. It is precise for tiny errors and finite for
    huge ones.

    Args:
        predictions: the predicted values.
        targets: the true values, which broadcast with `predictions`. `None` means 0.
        where: which entries count. It broadcasts to the inputs.
        weights: multiplies each loss. It broadcasts to the unreduced losses.
        reduction: `"none"`, `"sum"`, `"mean"` over the unmasked weight, or `"mean_over_count"`,
            which ignores the weights in its denominator and so suits those of both signs.
        axis_name: inside `jax.shard_map`, the mesh axis that a sum or mean also covers.
        implementation: `"mosaic"` (GPU kernel), `"xla"` (plain JAX), or `None` for the faster.

    Returns:
        One loss for each entry, or a scalar if reduced.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> print(*(f"{loss:.3g}" for loss in gpulosses.log_cosh(jnp.array([1e-10, 1.0, 500.0]))))
        5e-21 0.434 499
    """
    size = None if as_real_array("predictions", predictions).dtype == jnp.float32 else 2**22
    inputs = {"predictions": predictions, "targets": 0 if targets is None else targets}
    aggregation = Aggregation(where, weights, reduction, axis_name)
    return apply_formula(
        lambda x, y: _log_cosh(x - y), inputs, aggregation, implementation, kernel_wins_from=size
    )


def _of_errors(
    formula: Formula,
    predictions: ArrayLike,
    targets: ArrayLike | None,
    aggregation: Aggregation,
    **options: ArrayLike,
) -> Array:
    x, y = as_floats(predictions=predictions, targets=0 if targets is None else targets)
    errors = x - y
    if aggregation.weights is not None:
        # A weight of 0 must also cancel a square's infinite derivative at an infinite error.
        cancelled = (fit_like(errors, "weights", aggregation.weights) == 0) & jnp.isinf(errors)
        errors = jnp.where(cancelled, lax.stop_gradient(errors), errors)
    fitted = {name: fit_like(errors, name, option) for name, option in options.items()}
    return apply_formula(formula, {"errors": errors, **fitted}, aggregation)


@with_derivatives(lambda error: error)
def _half_square(error: Array) -> Array:
    return (error / 2) * error


@with_derivatives(jnp.sign)
def _absolute(error: Array) -> Array:
    return jnp.abs(error)


@with_derivatives(
    lambda error, delta: jnp.clip(error, -delta, delta),
    lambda error, delta: jnp.maximum(jnp.abs(error) - delta, 0),
)
def _huber(error: Array, delta: Array) -> Array:
    size = jnp.abs(error)
    return jnp.where(size <= delta, _half_square(error), safe_mul(delta, size - delta / 2))


def _hyperbolic_series(error: Array, first_power: int) -> Array:
    """The sum of `error ** (2 n) / (2 n + first_power)!`, for errors below 1."""
    num_terms = 5 if error.dtype == jnp.float32 else 9
    coefficients = [1 / math.factorial(2 * n + first_power) for n in range(num_terms)]
    return polynomial(coefficients, jnp.square(error))


def _cosh_fraction(error: Array) -> Array:
    """The f in [0, 1] for which cosh e is `1 + f` below 1, and `(1 + f) exp(|e|) / 2` above."""
    size = jnp.abs(error)
    return jnp.where(size < 1, jnp.square(error) * _hyperbolic_series(error, 2), jnp.exp(-2 * size))


@with_derivatives(lambda error: 4 * sigmoid_derivative(2 * error))
def _tanh(error: Array) -> Array:
    """Shares most of its work with `_log_cosh`."""
    fraction = _cosh_fraction(error)
    far = jnp.where(error < 0, fraction - 1, 1 - fraction)
    return jnp.where(jnp.abs(error) < 1, error * _hyperbolic_series(error, 1), far) / (1 + fraction)


@with_derivatives(_tanh)
def _log_cosh(error: Array) -> Array:
    size = jnp.abs(error)
    return log1p_fraction(_cosh_fraction(error)) + jnp.where(size < 1, 0, size - math.log(2))
