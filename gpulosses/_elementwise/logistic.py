"""Binary cross-entropy of logits, plain and focal."""

import functools

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from gpulosses._core.autodiff import Formula, with_derivatives
from gpulosses._core.dispatch import Implementation, Need
from gpulosses._core.jit import FRACTION, NON_NEGATIVE, compiled
from gpulosses._core.numerics import (
    as_probability,
    divide_or_zero,
    log1p_fraction,
    safe_mul,
    sigmoid,
    sigmoid_derivative,
    softplus,
)
from gpulosses._core.reduction import Aggregation, AxisName, Reduction
from gpulosses._elementwise.apply import apply_formula, not_none

_WHOLE_POWERS = range(6)  # As `gamma`, these are multiplied out and need no logarithm.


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
    """The binary cross-entropy of logits.

    The loss is `-w y log sigmoid(x) - (1 - y) log sigmoid(-x)`. An infinite logit gives the limit.
    If it matches a hard label, the derivative in that label is taken as 0, so that labels from a
    sigmoid can be trained.

    Args:
        logits: x, the log-odds of the positive class.
        labels: y, from 0 to 1. Any other value gives NaN.
        positive_weight: w, 0 or more, which is PyTorch's `pos_weight`: a scalar, or one for each
            class on the last axis. Unlike `weights`, it does not enter the denominator of a mean.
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
        >>> logits, labels = jnp.array([0.0, -30.0, jnp.inf]), jnp.array([1, 1, 1])
        >>> losses = gpulosses.sigmoid_binary_cross_entropy(logits, labels)
        >>> print(*(f"{loss:.3f}" for loss in losses))
        0.693 30.000 0.000
    """

    def formula(x: Array, y: Array, positive_weight: Array | None = None) -> Array:
        y = as_probability(y)
        if positive_weight is None:
            return _cross_entropy(x, y)
        return _weighted_cross_entropy(x, y * positive_weight, 1 - y)

    inputs = {"logits": logits, "labels": labels}
    aggregation = Aggregation(where, weights, reduction, axis_name)
    options = not_none(positive_weight=positive_weight)
    return apply_formula(
        formula, inputs, aggregation, implementation, kernel_wins_from=2**23, options=options
    )


@compiled(alpha=FRACTION, gamma=NON_NEGATIVE._replace(static=_WHOLE_POWERS))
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
    """The focal loss: a binary cross-entropy of logits that discounts easy examples.

    The loss is `m ** gamma` times `sigmoid_binary_cross_entropy`, where
    `m = y sigmoid(-x) + (1 - y) sigmoid(x)` is the probability of a wrong prediction.

    Args:
        logits: x, the log-odds of the positive class.
        labels: y, from 0 to 1. Any other value gives NaN.
        alpha: from 0 to 1. If given, positives weigh `alpha` and negatives `1 - alpha`.
        gamma: the exponent, 0 or more. A whole Python number up to 5 is fastest, as the power then
            takes no logarithm. The kernel needs one from 1 to 5.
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
        >>> losses = gpulosses.sigmoid_focal_loss(jnp.array([2.0, -2.0]), jnp.array([1, 1]))
        >>> print(*(f"{loss:.3f}" for loss in losses))
        0.002 1.650

    References:
        Lin, Goyal, Girshick, He and Dollár, *Focal Loss for Dense Object Detection*, 2017.
        <https://arxiv.org/abs/1708.02002>
    """
    power = int(gamma) if isinstance(gamma, int | float) and gamma in _WHOLE_POWERS else None

    def formula(x: Array, y: Array, gamma: Array, alpha: Array | None = None) -> Array:
        y = as_probability(y)
        losses = _focal(power)(x, y, gamma)
        return losses if alpha is None else safe_mul(alpha * y + (1 - alpha) * (1 - y), losses)

    inputs = {"logits": logits, "labels": labels}
    aggregation = Aggregation(where, weights, reduction, axis_name)
    needs = [Need(bool(power), "the kernel needs `gamma` to be a whole Python number from 1 to 5")]
    options = {"gamma": gamma, **not_none(alpha=alpha)}
    return apply_formula(
        formula,
        inputs,
        aggregation,
        implementation,
        kernel_needs=needs,
        kernel_wins_from=2**22,
        options=options,
    )


def _at_zero_label(label: Array, derivative: Array) -> Array:
    """0 in place of an infinite derivative in a label that is 0.

    A label that is itself a sigmoid has derivative 0 there, and the chain rule would give NaN.
    """
    return jnp.where((label == 0) & jnp.isinf(derivative), 0, derivative)


def _label_derivative(x: Array, y: Array) -> Array:
    return _at_zero_label(jnp.where(x >= 0, 1 - y, y), -x)


def _weighted_derivative(x: Array, positive: Array, negative: Array) -> Array:
    return negative * sigmoid(x) - positive * sigmoid(-x)


@with_derivatives(
    _weighted_derivative,
    lambda x, positive, _: _at_zero_label(positive, softplus(-x)),
    lambda x, _, negative: _at_zero_label(negative, softplus(x)),
)
def _weighted_cross_entropy(x: Array, positive: Array, negative: Array) -> Array:
    linear = safe_mul(jnp.where(x >= 0, negative, positive), jnp.abs(x))
    return linear + (positive + negative) * log1p_fraction(jnp.exp(-jnp.abs(x)))


@with_derivatives(lambda x, y: _weighted_derivative(x, y, 1 - y), _label_derivative)
def _cross_entropy(x: Array, y: Array) -> Array:
    return safe_mul(jnp.where(x >= 0, 1 - y, y), jnp.abs(x)) + log1p_fraction(jnp.exp(-jnp.abs(x)))


@functools.cache
def _focal(power: int | None) -> Formula:
    """With m for `p_wrong`, the derivatives use `m' / m`, which is bounded where m underflows."""

    def p_wrong(x: Array, y: Array) -> Array:
        return y * sigmoid(-x) + (1 - y) * sigmoid(x)

    def modulation(x: Array, y: Array, gamma: Array) -> Array:
        return p_wrong(x, y) ** (gamma if power is None else power)

    def log_derivative(x: Array, y: Array) -> Array:
        return (1 - 2 * y) * divide_or_zero(sigmoid_derivative(x), p_wrong(x, y))

    def second_derivative(x: Array, y: Array, gamma: Array) -> Array:
        ratio = log_derivative(x, y)
        of_modulation = gamma * ratio * (sigmoid(-x) - sigmoid(x) + (gamma - 1) * ratio)
        cross = 2 * gamma * ratio * _weighted_derivative(x, y, 1 - y)
        plain = sigmoid_derivative(x) + cross
        return modulation(x, y, gamma) * (plain + safe_mul(of_modulation, _cross_entropy(x, y)))

    @with_derivatives(second_derivative)
    def derivative(x: Array, y: Array, gamma: Array) -> Array:
        if not power:
            via_modulation = safe_mul(gamma * log_derivative(x, y), _cross_entropy(x, y))
            return modulation(x, y, gamma) * (_weighted_derivative(x, y, 1 - y) + via_modulation)
        # A whole power needs no division.
        d_wrong = gamma * (1 - 2 * y) * sigmoid_derivative(x)
        via_modulation = safe_mul(d_wrong, _cross_entropy(x, y))
        direct = p_wrong(x, y) * _weighted_derivative(x, y, 1 - y)
        return p_wrong(x, y) ** (power - 1) * (direct + via_modulation)

    def label_derivative(x: Array, y: Array, gamma: Array) -> Array:
        m = p_wrong(x, y)
        # For a hard label that is met with certainty, cross-entropy over m tends to 1.
        ratio = jnp.where(m == 0, 1, divide_or_zero(_cross_entropy(x, y), m))
        return safe_mul(modulation(x, y, gamma), -x - safe_mul(gamma * jnp.tanh(x / 2), ratio))

    def gamma_derivative(x: Array, y: Array, gamma: Array) -> Array:
        p_right = y * sigmoid(x) + (1 - y) * sigmoid(-x)
        log_p_wrong = jnp.where(p_right < 0.5, jnp.log1p(-p_right), jnp.log(p_wrong(x, y)))
        return safe_mul(focal(x, y, gamma), log_p_wrong)

    @with_derivatives(derivative, label_derivative, gamma_derivative)
    def focal(x: Array, y: Array, gamma: Array) -> Array:
        return modulation(x, y, gamma) * _cross_entropy(x, y)

    return focal
