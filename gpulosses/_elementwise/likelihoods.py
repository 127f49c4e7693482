"""Negative log-likelihoods of counts and of real numbers."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike

from gpulosses._core.autodiff import with_derivatives
from gpulosses._core.jit import compiled
from gpulosses._core.numerics import nan_where, polynomial, safe_mul
from gpulosses._core.reduction import Aggregation, AxisName, Reduction
from gpulosses._elementwise.unbounded import apply_unbounded

_HALF_LOG_TWO_PI = math.log(2 * math.pi) / 2
# Stirling's series in 1 / y², which is exact to float64's precision from `_LARGE_COUNT`.
_STIRLING_COEFFICIENTS = 1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188
_LARGE_COUNT = 16
# The Chebyshev interpolant of log(y!) / (y (y - 1)), from 0 to 1.
_FACTORIAL_COEFFICIENTS = (
    np.polynomial.Chebyshev.interpolate(
        np.vectorize(lambda y: math.lgamma(1 + y) / (y * (y - 1))), 9, (0, 1)
    )
    .convert(kind=np.polynomial.Polynomial, domain=(-1, 1))
    .coef.tolist()
)
# No rate that overflows by more than `exp` of this can be brought back into range by a count.
_LOG_HEADROOM = 16


@compiled("full")
def poisson_nll_loss(
    log_rates: ArrayLike,
    targets: ArrayLike,
    *,
    full: bool = False,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
) -> Array:
    """The negative log-likelihood of counts under Poisson distributions.

    The loss is `exp(x) - y x`, plus `log(y!)` if `full`. A count of 0 at a log-rate of -inf adds 0,
    and the derivative in that count is taken as 0.

    Args:
        log_rates: x, the logarithms of the expected counts.
        targets: y, 0 or more, and not necessarily whole. Any other value gives NaN. They broadcast
            with `log_rates`.
        full: whether to add `log(y!)`, which does not depend on x. It is the log-gamma function,
            where PyTorch has Stirling's approximation. It is static.
        where: which entries count. It broadcasts to the inputs.
        weights: multiplies each loss. It broadcasts to the unreduced losses.
        reduction: `"none"`, `"sum"`, `"mean"` over the unmasked weight, or `"mean_over_count"`,
            which ignores the weights in its denominator and so suits those of both signs.
        axis_name: inside `jax.shard_map`, the mesh axis that a sum or mean also covers.

    Returns:
        One loss for each entry, or a scalar if reduced.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> log_rates, counts = jnp.log(jnp.array([2.0, 1e8])), jnp.array([3, 10**8])
        >>> losses = gpulosses.poisson_nll_loss(log_rates, counts, full=True)
        >>> print(*(f"{loss:.2f}" for loss in losses))
        1.71 10.13
    """
    _check_full(full)

    def formula(x: Array, y: Array) -> Array:
        # Checking the result, and not y, lets XLA fuse a small input's sum with its gradient.
        return nan_where((_full_poisson if full else _poisson)(x, y), ~(y >= 0))

    inputs = {"log_rates": log_rates, "targets": targets}
    return apply_unbounded(formula, inputs, Aggregation(where, weights, reduction, axis_name))


@compiled("full")
def gaussian_nll_loss(
    means: ArrayLike,
    targets: ArrayLike,
    variances: ArrayLike,
    *,
    full: bool = False,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
) -> Array:
    """The negative log-likelihood of targets under normal distributions.

    The loss is `(log(variances) + (means - targets)² / variances) / 2`, plus `log(2π) / 2` if
    `full`. No variance is clamped, so give a learned one a floor, as in `softplus(s) + 1e-6`.

    Args:
        means: the predicted means.
        targets: the true values, which broadcast with `means`.
        variances: the predicted variances, which broadcast with both. A negative one gives NaN. One
            of 0 gives the limit: inf, or -inf where the mean equals the target.
        full: whether to add the constant. It is static.
        where: which entries count. It broadcasts to the inputs.
        weights: multiplies each loss. It broadcasts to the unreduced losses.
        reduction: `"none"`, `"sum"`, `"mean"` over the unmasked weight, or `"mean_over_count"`,
            which ignores the weights in its denominator and so suits those of both signs.
        axis_name: inside `jax.shard_map`, the mesh axis that a sum or mean also covers.

    Returns:
        One loss for each entry, or a scalar if reduced.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> losses = gpulosses.gaussian_nll_loss(jnp.array([2.0, 1e20]), 0.0, jnp.array([1, 1e38]))
        >>> print(*(f"{loss:.2f}" for loss in losses))
        2.00 93.75

    References:
        Nix and Weigend, *Estimating the mean and variance of the target probability distribution*,
        1994.
    """
    _check_full(full)

    def formula(x: Array, y: Array, variance: Array) -> Array:
        losses = _gaussian(x, y, variance)
        return losses + _HALF_LOG_TWO_PI if full else losses

    inputs = {"means": means, "targets": targets, "variances": variances}
    return apply_unbounded(formula, inputs, Aggregation(where, weights, reduction, axis_name))


def _check_full(full: bool) -> None:
    if full not in (True, False):
        raise ValueError(f"`full` must be True or False, not {full!r}.")


def _rate_minus(x: Array, y: Array, factor: Array) -> Array:
    """`exp(x) - y factor`, for a factor of at most x or 1. Both terms may overflow."""
    log_max, ones = math.log(jnp.finfo(x.dtype).max), jnp.ones_like(x)
    is_huge = x > log_max - _LOG_HEADROOM
    rate = jnp.exp(jnp.where(is_huge, x - _LOG_HEADROOM, x))
    # An infinite count outweighs a rate that has only overflowed. An infinite rate has no limit.
    rate = jnp.where(is_huge & jnp.isinf(y), nan_where(ones, jnp.isinf(x)), rate)
    y = jnp.where((factor == 0) & jnp.isinf(y), 0, y)
    y *= jnp.where(is_huge, math.exp(-_LOG_HEADROOM), ones)
    # Beyond the cap the rate is infinite, and a finite product keeps the difference from NaN.
    difference = rate - safe_mul(y, jnp.minimum(factor, 2 * log_max))
    return difference * jnp.where(is_huge, math.exp(_LOG_HEADROOM), ones)


@with_derivatives(lambda x, _: jnp.exp(x), lambda _, y: -jnp.ones_like(y))
def _poisson_derivative(x: Array, y: Array) -> Array:
    return _rate_minus(x, y, jnp.ones_like(x))


def _count_derivative(x: Array, y: Array) -> Array:
    # Counts that underflowed to 0 have derivative 0, and the chain rule would give NaN.
    return jnp.where((y == 0) & (x == -jnp.inf), 0, -x)


@with_derivatives(_poisson_derivative, _count_derivative)
def _poisson(x: Array, y: Array) -> Array:
    return _rate_minus(x, y, x)


def _log_factorial(y: Array) -> Array:
    """In float32 `lgamma` is off by 5e-7 at a zero, which would swamp a rare event's loss."""
    if y.dtype != jnp.float32:
        return lax.lgamma(1 + y)
    return jnp.where(
        y <= 1, y * (y - 1) * polynomial(_FACTORIAL_COEFFICIENTS, y), lax.lgamma(1 + y)
    )


def _full_count_derivative(x: Array, y: Array) -> Array:
    return jnp.where((y == 0) & (x == -jnp.inf), 0, lax.digamma(1 + y) - x)


@with_derivatives(_poisson_derivative, _full_count_derivative)
def _full_poisson(x: Array, y: Array) -> Array:
    """For a large count, `y x` and `log(y!)` nearly cancel, so they are subtracted on paper.

    With `t = x - log y`, that leaves `y (exp(t) - 1 - t)` and the small terms of Stirling's series.
    """
    is_large, large = y >= _LARGE_COUNT, jnp.maximum(y, _LARGE_COUNT)
    log_y, inverse = jnp.log(large), 1 / large
    t = x - log_y
    near = jnp.clip(t, -1, 1)
    far = _rate_minus(x, y, jnp.where(is_large, 1 + t, x))
    leading = jnp.where(is_large & (jnp.abs(t) < 1), large * (jnp.expm1(near) - near), far)
    series = inverse * polynomial(_STIRLING_COEFFICIENTS, inverse * inverse)
    log_factorial = _log_factorial(jnp.minimum(y, _LARGE_COUNT))
    return leading + jnp.where(is_large, log_y / 2 + _HALF_LOG_TWO_PI + series, log_factorial)


def _mixed_derivative(x: Array, y: Array, variance: Array) -> Array:
    return -_mean_derivative(x, y, variance) / variance


@with_derivatives(
    lambda x, y, variance: 1 / variance, lambda x, y, variance: -1 / variance, _mixed_derivative
)
def _mean_derivative(x: Array, y: Array, variance: Array) -> Array:
    """`(x - y) / variance`, where 0 / 0 is 0. Every derivative has it, so it checks the range."""
    # The error is halved where the division could undo its overflow.
    is_large, ones = variance > 1, jnp.ones_like(x)
    scale = jnp.where(is_large, 0.5, ones)
    error = x * scale - y * scale
    divisor = jnp.where((error == 0) & (variance == 0), 1, jnp.abs(variance))  # It may be -0.
    return nan_where(jnp.where(is_large, 2, ones), variance < 0) * (error / divisor)


def _unless_dominated(variance: Array, error: Array) -> Array:
    """The variance for its logarithm, or 1 where it is 0 and the squared error outgrows that."""
    return jnp.where((variance == 0) & (error != 0), 1, variance)


def _second_variance_derivative(x: Array, y: Array, variance: Array) -> Array:
    d_mean, size = _mean_derivative(x, y, variance), jnp.abs(variance)
    return (d_mean * d_mean - 0.5 / _unless_dominated(size, d_mean)) / size


@with_derivatives(
    _mixed_derivative, lambda *args: -_mixed_derivative(*args), _second_variance_derivative
)
def _variance_derivative(x: Array, y: Array, variance: Array) -> Array:
    d_mean = _mean_derivative(x, y, variance)
    return 0.5 / jnp.abs(_unless_dominated(variance, d_mean)) - (d_mean / 2) * d_mean


@with_derivatives(_mean_derivative, lambda *args: -_mean_derivative(*args), _variance_derivative)
def _gaussian(x: Array, y: Array, variance: Array) -> Array:
    """Halving the error, and dividing before squaring it, keep each step in range.

    With more operations than these, XLA takes another launch for the sum of a small input.
    """
    half_error = x / 2 - y / 2
    quotient = half_error / jnp.where(half_error == 0, 1, jnp.abs(variance))
    return jnp.log(_unless_dominated(variance, half_error)) / 2 + 2 * (quotient * half_error)
