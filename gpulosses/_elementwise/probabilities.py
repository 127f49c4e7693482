"""Cross-entropy of probabilities, with clamped logs."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from gpulosses._core.arguments import gradient_floor_for
from gpulosses._core.autodiff import batched_with, with_derivatives
from gpulosses._core.dispatch import Implementation
from gpulosses._core.jit import NEGATIVE, POSITIVE, compiled
from gpulosses._core.numerics import ROUNDED_ONE, log1p_fraction, nan_where
from gpulosses._core.reduction import Aggregation, AxisName, Reduction
from gpulosses._elementwise.apply import apply_formula


@compiled(log_floor=NEGATIVE, gradient_floor=POSITIVE)
def binary_cross_entropy(
    probabilities: ArrayLike,
    labels: ArrayLike,
    *,
    log_floor: ArrayLike = -100.0,
    gradient_floor: ArrayLike | None = None,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Array:
    """The binary cross-entropy of probabilities, with clamped logarithms.

    The loss is `-y max(log p, log_floor) - (1 - y) max(log(1 - p), log_floor)`, as in PyTorch.

    The gradient in p is `-y / max(p, f) + (1 - y) / max(1 - p, f)`. Within f of 0 or 1 that is a
    surrogate, which gives a saturated wrong prediction a finite push the right way. No clamp can
    repair a sigmoid that has already rounded to 1: given logits, use
    `sigmoid_binary_cross_entropy`.

    Args:
        probabilities: p, from 0 to 1. Any other value gives NaN.
        labels: y, from 0 to 1. Any other value gives NaN.
        log_floor: the least that a logarithm can be. It must be negative.
        gradient_floor: f, which must be positive. `None` means 1e-12, or the smallest normal
            number of p's dtype if that is larger: 6.1e-5 for float16.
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
        >>> losses = gpulosses.binary_cross_entropy(jnp.array([0.5, 0.0]), jnp.array([1, 1]))
        >>> print(*(f"{loss:.3f}" for loss in losses))
        0.693 100.000
    """
    inputs = {"probabilities": probabilities, "labels": labels}
    if gradient_floor is not None:  # The value does not depend on it, but the derivative does.
        log_floor = batched_with(jnp.max(gradient_floor), jnp.asarray(log_floor))
    floor = gradient_floor_for(probabilities, gradient_floor)
    floors = {"log_floor": log_floor, "gradient_floor": floor}
    aggregation = Aggregation(where, weights, reduction, axis_name)
    return apply_formula(
        _checked_formula,
        inputs,
        aggregation,
        implementation,
        kernel_wins_from=2**20,
        options=floors,
    )


def _checked_formula(p: Array, y: Array, log_floor: Array, gradient_floor: Array) -> Array:
    y = nan_where(y, ~((jnp.minimum(p, 1 - p) >= 0) & (y >= 0) & (y <= ROUNDED_ONE)))
    return _binary_cross_entropy(p, y, log_floor, gradient_floor)


def _clamped_logs(p: Array, log_floor: Array) -> tuple[Array, Array]:
    """Of the smaller of p and 1 - p, and of the larger. Both use the smaller, which is exact."""
    smaller = jnp.minimum(p, 1 - p)
    low, high = jnp.log(smaller), log1p_fraction(-smaller)
    return jnp.maximum(low, log_floor), jnp.maximum(high, log_floor)


def _second_derivative(p: Array, y: Array, _: Array, floor: Array) -> Array:
    def side(label: Array, probability: Array) -> Array:
        # Two divisions would be merged by XLA into one by a square, which can underflow.
        inverse = 1 / jnp.maximum(probability, floor)
        return jnp.where(probability < floor, 0, label * inverse * inverse)

    return side(y, p) + side(1 - y, 1 - p)


def _mixed_derivative(p: Array, y: Array, _: Array, floor: Array) -> Array:
    return -1 / jnp.maximum(p, floor) - 1 / jnp.maximum(1 - p, floor)


@with_derivatives(_second_derivative, _mixed_derivative)
def _derivative(p: Array, y: Array, _: Array, floor: Array) -> Array:
    # Over one denominator, so that nothing cancels where p is near y.
    floored_p, floored_q = jnp.maximum(p, floor), jnp.maximum(1 - p, floor)
    clamped = jnp.minimum(p, 1 - p) < floor
    return jnp.where(clamped, floored_p * (1 - y) - floored_q * y, p - y) / (floored_p * floored_q)


@with_derivatives(_mixed_derivative, lambda p, y, *_: jnp.zeros_like(y))
def _label_derivative(p: Array, y: Array, log_floor: Array, _: Array) -> Array:
    low, high = _clamped_logs(p, log_floor)
    return batched_with(y, jnp.where(p < 0.5, high - low, low - high))


def _floor_derivative(p: Array, y: Array, log_floor: Array, _: Array) -> Array:
    p_is_clamped, q_is_clamped = jnp.log(p) < log_floor, jnp.log1p(-p) < log_floor
    return -y * p_is_clamped.astype(y.dtype) - (1 - y) * q_is_clamped.astype(y.dtype)


@with_derivatives(_derivative, _label_derivative, _floor_derivative)
def _binary_cross_entropy(p: Array, y: Array, log_floor: Array, _: Array) -> Array:
    low, high = _clamped_logs(p, log_floor)
    on_low, on_high = jnp.where(p < 0.5, y, 1 - y), jnp.where(p < 0.5, 1 - y, y)
    return jnp.where(on_low == 0, 0, -on_low * low) - on_high * high
