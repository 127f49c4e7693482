"""Losses of the ratio of a prediction to its target."""

import math

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from gpulosses._core.autodiff import with_derivatives
from gpulosses._core.compat import block_cse
from gpulosses._core.jit import compiled
from gpulosses._core.numerics import nan_where
from gpulosses._core.reduction import Aggregation, AxisName, Reduction
from gpulosses._elementwise.unbounded import apply_unbounded


@compiled()
def squared_log_error(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
) -> Array:
    """The squared logarithmic error of each entry, whose mean is the MSLE.

    The loss is `(log(1 + predictions) - log(1 + targets))²`. It keeps its relative precision where
    the two are close. Nothing is clipped.

    Args:
        predictions: the predicted values, -1 or more. Any other value gives NaN.
        targets: the true values, in the same range. They broadcast with `predictions`.
        where: which entries count. It broadcasts to the inputs.
        weights: multiplies each loss. It broadcasts to the unreduced losses.
        reduction: `"none"`, `"sum"`, `"mean"` over the unmasked weight, or `"mean_over_count"`,
            which ignores the weights in its denominator and so suits those of both signs.
        axis_name: inside `jax.shard_map`, the mesh axis that a sum or mean also covers.

    Returns:
        One loss for each entry, or a scalar if reduced.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> losses = gpulosses.squared_log_error(jnp.array([1.0, 1e7 + 1]), jnp.array([0.0, 1e7]))
        >>> print(*(f"{loss:.3g}" for loss in losses))
        0.48 1e-14
    """
    inputs = {"predictions": predictions, "targets": targets}
    aggregation = Aggregation(where, weights, reduction, axis_name)
    return apply_unbounded(_squared_log_error, inputs, aggregation)


@compiled()
def absolute_percentage_error(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
) -> Array:
    """The absolute error of each entry as a percentage of its target. Its mean is the MAPE.

    The loss is `100 |predictions - targets| / |targets|`. Where they are equal, even at 0, it is 0
    with gradient 0. Any other prediction of a target of 0 gives inf: to leave those out, pass
    `where=targets != 0`.

    Args:
        predictions: the predicted values.
        targets: the true values, which broadcast with `predictions`.
        where: which entries count. It broadcasts to the inputs.
        weights: multiplies each loss. It broadcasts to the unreduced losses.
        reduction: `"none"`, `"sum"`, `"mean"` over the unmasked weight, or `"mean_over_count"`,
            which ignores the weights in its denominator and so suits those of both signs.
        axis_name: inside `jax.shard_map`, the mesh axis that a sum or mean also covers.

    Returns:
        One loss for each entry, or a scalar if reduced.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> print(gpulosses.absolute_percentage_error(jnp.array([3.0, 6.0]), 4.0))
        [25. 50.]

    References:
        Hyndman and Koehler, *Another look at measures of forecast accuracy*, 2006.
    """
    inputs = {"predictions": predictions, "targets": targets}
    aggregation = Aggregation(where, weights, reduction, axis_name)
    return apply_unbounded(_percentage_error, inputs, aggregation)


@with_derivatives(lambda x, _: 1 / (1 + x), lambda _, y: -1 / (1 + y))
def _log_ratio(x: Array, y: Array) -> Array:
    """`log((1 + x) / (1 + y))`, as one logarithm. A difference of two would cancel."""
    low, limits = jnp.minimum(x, y), jnp.finfo(x.dtype)
    gap, step = nan_where(jnp.abs(x - y), low < -1), 4 / float(limits.eps)
    # A quotient that could overflow is made `step` times smaller. It still dwarfs the 1 in `log1p`.
    is_huge = (low < 0) & (gap > float(limits.max) / step)
    size = jnp.log1p(jnp.where(is_huge, gap / step, gap) / (1 + low))
    size = jnp.where(is_huge, size + math.log(step), size)
    return jnp.where(x < y, -size, size)


def _over_both(numerator: Array, x: Array, y: Array) -> Array:
    """`numerator / ((1 + x) (1 + y))`. XLA would merge the divisions, and that can overflow."""
    return block_cse(numerator / (1 + x)) / (1 + y)


def _finite_log_ratio(x: Array, y: Array) -> Array:
    """For dividing by `1 + x`: `log(x) / x` tends to 0, where inf / inf would be NaN."""
    log_ratio = _log_ratio(x, y)
    return jnp.where(jnp.isinf(x) & jnp.isinf(log_ratio), 0, log_ratio)


@with_derivatives(
    lambda x, y: _over_both(2 - 2 * _finite_log_ratio(x, y), x, x),
    lambda x, y: _over_both(jnp.full_like(x, -2), x, y),
)
def _log_error_derivative(x: Array, y: Array) -> Array:
    return 2 * _finite_log_ratio(x, y) / (1 + x)


@with_derivatives(_log_error_derivative, lambda x, y: _log_error_derivative(y, x))
def _squared_log_error(x: Array, y: Array) -> Array:
    return jnp.square(_log_ratio(x, y))


def _rescaled(x: Array, y: Array) -> tuple[Array, Array]:
    """A pair in the same ratio, whose difference neither overflows nor is flushed to 0."""
    step = 2.0 ** (jnp.finfo(x.dtype).maxexp // 2)
    scale = jnp.where(jnp.abs(y) < 1 / step, step, jnp.full_like(y, 0.5))
    is_infinite = jnp.isinf(y)
    return x * jnp.where(is_infinite, 0, scale), jnp.where(is_infinite, jnp.sign(y), y * scale)


def _over_size(numerator: Array, x: Array, y: Array) -> Array:
    """`numerator / |y|`, for a numerator that is 0 where x and y both are."""
    return numerator / jnp.where((x == 0) & (y == 0), 1, jnp.abs(y))


def _error_sign(x: Array, y: Array) -> Array:
    x, y = _rescaled(x, y)
    return jnp.sign(x - y)


def _over_minus_target(numerator: Array, x: Array, y: Array) -> Array:
    """`numerator / -y`. The select keeps XLA from merging it with an earlier division."""
    return _over_size(jnp.where(y < 0, numerator, -numerator), x, y)


def _mixed_percentage_derivative(x: Array, y: Array) -> Array:
    return _over_minus_target(_percentage_derivative(x, y), x, y)


@with_derivatives(lambda x, _: jnp.zeros_like(x), _mixed_percentage_derivative)
def _percentage_derivative(x: Array, y: Array) -> Array:
    return _over_size(100 * _error_sign(x, y), x, y)


def _second_target_derivative(x: Array, y: Array) -> Array:
    return 2 * _over_minus_target(_percentage_target_derivative(x, y), x, y)


@with_derivatives(_mixed_percentage_derivative, _second_target_derivative)
def _percentage_target_derivative(x: Array, y: Array) -> Array:
    """`∓100 x / y²`, in an order in which no step overflows or is flushed to 0."""
    is_small, sign = jnp.abs(x) < 1, _error_sign(x, y)
    ratio = _over_size(jnp.where(is_small, 100 * x, x), x, y)
    return ratio * _over_minus_target(jnp.where(is_small, sign, 100 * sign), x, y)


@with_derivatives(_percentage_derivative, _percentage_target_derivative)
def _percentage_error(x: Array, y: Array) -> Array:
    x, y = _rescaled(x, y)
    return 100 * _over_size(jnp.abs(x - y), x, y)
