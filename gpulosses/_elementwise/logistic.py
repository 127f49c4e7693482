"""Binary cross-entropy of logits, plain and focal."""

import functools

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from gpulosses._core.derivatives import Formula, with_slopes
from gpulosses._core.devices import AxisName
from gpulosses._core.dispatch import Implementation
from gpulosses._core.entry import FRACTION, NON_NEGATIVE, compiled
from gpulosses._core.examples import Reduction
from gpulosses._core.numerics import (
    as_probability,
    divide_or_zero,
    log1p_fraction,
    sigmoid,
    sigmoid_slope,
    softplus,
    times,
)
from gpulosses._elementwise.entrywise import entrywise, present


@compiled(positive_weight=NON_NEGATIVE)
def sigmoid_binary_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    positive_weight: ArrayLike | None = None,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Array:
    """`-w y log sigmoid(x) - (1 - y) log sigmoid(-x)`, for labels y from 0 to 1.

    w is `positive_weight`, which is PyTorch's `pos_weight`: a scalar, or one for each class on the
    last axis. Unlike `weights`, it does not enter the denominator of a mean.

    Examples:
        >>> import gpulosses
        >>> print(gpulosses.sigmoid_binary_cross_entropy([float("inf"), -30.0], [1, 1]))
        [ 0. 30.]
    """

    def formula(x: Array, y: Array, positive_weight: Array | None = None) -> Array:
        y = as_probability(y)
        if positive_weight is None:
            return _cross_entropy(x, y)
        return _weighted_cross_entropy(x, y * positive_weight, 1 - y)

    inputs, options = {"logits": logits, "labels": labels}, present(positive_weight=positive_weight)
    return entrywise(formula, inputs, options, where, weights, reduction, axis_name, implementation)


def sigmoid_focal_loss(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    alpha: ArrayLike | None = None,
    gamma: ArrayLike = 2.0,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Array:
    """`sigmoid_binary_cross_entropy` times `m ** gamma`, where m is the chance of a wrong guess.

    With `alpha`, positives weigh `alpha` and negatives `1 - alpha`. It is fastest when `gamma` is a
    whole Python number up to 5, which takes no logarithm.
    """
    power = int(gamma) if isinstance(gamma, int | float) and gamma in range(6) else None
    return _focal_loss(
        logits, labels, alpha, gamma, power, where, weights, reduction, axis_name, implementation
    )


@compiled("power", alpha=FRACTION, gamma=NON_NEGATIVE)
def _focal_loss(
    logits: ArrayLike,
    labels: ArrayLike,
    alpha: ArrayLike | None,
    gamma: ArrayLike,
    power: int | None,
    where: ArrayLike | None,
    weights: ArrayLike | None,
    reduction: Reduction,
    axis_name: AxisName,
    implementation: Implementation,
) -> Array:
    def formula(x: Array, y: Array, gamma: Array, alpha: Array | None = None) -> Array:
        y = as_probability(y)
        losses = _focal(power)(x, y, gamma)
        return losses if alpha is None else times(alpha * y + (1 - alpha) * (1 - y), losses)

    inputs = {"logits": logits, "labels": labels}
    options = {"gamma": gamma, **present(alpha=alpha)}
    limit = None if power else "the kernel needs `gamma` to be a whole Python number from 1 to 5"
    return entrywise(
        formula,
        inputs,
        options,
        where,
        weights,
        reduction,
        axis_name,
        implementation,
        limitation=limit,
    )


def _weighted_slope(x: Array, yes: Array, no: Array) -> Array:
    return no * sigmoid(x) - yes * sigmoid(-x)


@with_slopes(_weighted_slope, lambda x, *_: softplus(-x), lambda x, *_: softplus(x))
def _weighted_cross_entropy(x: Array, yes: Array, no: Array) -> Array:
    size = jnp.abs(x)
    return times(jnp.where(x >= 0, no, yes), size) + (yes + no) * log1p_fraction(jnp.exp(-size))


@with_slopes(lambda x, y: _weighted_slope(x, y, 1 - y), lambda x, y: -x)
def _cross_entropy(x: Array, y: Array) -> Array:
    return times(jnp.where(x >= 0, 1 - y, y), jnp.abs(x)) + log1p_fraction(jnp.exp(-jnp.abs(x)))


@functools.cache
def _focal(power: int | None) -> Formula:
    """The derivatives go through `m' / m`, which stays bounded where m itself underflows."""

    def miss(x: Array, y: Array) -> Array:
        return y * sigmoid(-x) + (1 - y) * sigmoid(x)

    def focus(x: Array, y: Array, gamma: Array) -> Array:
        return miss(x, y) ** (gamma if power is None else power)

    def log_miss_slope(x: Array, y: Array) -> Array:
        return (1 - 2 * y) * divide_or_zero(sigmoid_slope(x), miss(x, y))

    def curvature(x: Array, y: Array, gamma: Array) -> Array:
        ratio = log_miss_slope(x, y)
        bend = gamma * ratio * (sigmoid(-x) - sigmoid(x) + (gamma - 1) * ratio)
        cross = 2 * gamma * ratio * _weighted_slope(x, y, 1 - y)
        return focus(x, y, gamma) * (sigmoid_slope(x) + cross + times(bend, _cross_entropy(x, y)))

    @with_slopes(curvature)
    def slope(x: Array, y: Array, gamma: Array) -> Array:
        if power:  # A whole power needs no division.
            through_focus = times(gamma * (1 - 2 * y) * sigmoid_slope(x), _cross_entropy(x, y))
            direct = miss(x, y) * _weighted_slope(x, y, 1 - y)
            return miss(x, y) ** (power - 1) * (direct + through_focus)
        through_focus = times(gamma * log_miss_slope(x, y), _cross_entropy(x, y))
        return focus(x, y, gamma) * (_weighted_slope(x, y, 1 - y) + through_focus)

    def label_slope(x: Array, y: Array, gamma: Array) -> Array:
        # For a hard label that is met with certainty, cross-entropy over m tends to 1.
        ratio = jnp.where(miss(x, y) == 0, 1, divide_or_zero(_cross_entropy(x, y), miss(x, y)))
        return times(focus(x, y, gamma), -x - times(gamma * jnp.tanh(x / 2), ratio))

    def gamma_slope(x: Array, y: Array, gamma: Array) -> Array:
        hit = y * sigmoid(x) + (1 - y) * sigmoid(-x)
        log_miss = jnp.where(hit < 0.5, jnp.log1p(-hit), jnp.log(miss(x, y)))
        return times(focal(x, y, gamma), log_miss)

    @with_slopes(slope, label_slope, gamma_slope)
    def focal(x: Array, y: Array, gamma: Array) -> Array:
        return focus(x, y, gamma) * _cross_entropy(x, y)

    return focal
