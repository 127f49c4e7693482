"""Cross-entropy of probabilities, with clamped logs."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from gpulosses._core.derivatives import with_slopes
from gpulosses._core.devices import AxisName
from gpulosses._core.dispatch import Implementation
from gpulosses._core.entry import NEGATIVE, POSITIVE, compiled
from gpulosses._core.examples import Reduction
from gpulosses._core.inputs import floor_for
from gpulosses._core.numerics import ROUNDED_ONE, log1p_fraction, poison
from gpulosses._elementwise.entrywise import entrywise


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
    """`-y max(log p, log_floor) - (1 - y) max(log(1 - p), log_floor)`, as in PyTorch.

    The gradient in p is `-y / max(p, f) + (1 - y) / max(1 - p, f)`. Within f of 0 or 1 that is a
    surrogate, which gives a saturated wrong prediction a finite push the right way. No clamp can
    repair a sigmoid that has already rounded to 1: given logits, use
    `sigmoid_binary_cross_entropy`.

    Args:
        probabilities: p, from 0 to 1.
        labels: y, from 0 to 1.
        log_floor: the least that a logarithm can be.
        gradient_floor: f. By default 1e-12, or the smallest normal number of p's dtype if larger.
        where: which entries count.
        weights: what each loss is multiplied by.
        reduction: `"none"`, `"sum"`, or `"mean"`, which divides by the unmasked weight.
        axis_name: inside `jax.shard_map`, the axis of devices that a sum or mean also covers.
        implementation: `"xla"`, `"mosaic"`, or `None` for the fastest that can run.

    Examples:
        >>> import gpulosses
        >>> print(gpulosses.binary_cross_entropy([1.0, 0.0], [1, 1]))
        [  0. 100.]
    """
    inputs = {"probabilities": probabilities, "labels": labels}
    floors = {"log_floor": log_floor, "gradient_floor": floor_for(probabilities, gradient_floor)}
    return entrywise(
        _checked_formula, inputs, floors, where, weights, reduction, axis_name, implementation
    )


def _checked_formula(p: Array, y: Array, log_floor: Array, gradient_floor: Array) -> Array:
    y = poison(y, ~((jnp.minimum(p, 1 - p) >= 0) & (y >= 0) & (y <= ROUNDED_ONE)))
    return _binary_cross_entropy(p, y, log_floor, gradient_floor)


def _clamped_logs(p: Array, log_floor: Array) -> tuple[Array, Array]:
    """Of the smaller chance and the larger. Both are cheap from the smaller, which is exact."""
    smaller = jnp.minimum(p, 1 - p)
    low, high = jnp.log(smaller), log1p_fraction(-smaller)
    return jnp.maximum(low, log_floor), jnp.maximum(high, log_floor)


def _curvature(p: Array, y: Array, _: Array, floor: Array) -> Array:
    def side(label: Array, chance: Array) -> Array:
        inverse = 1 / jnp.maximum(chance, floor)  # XLA would turn two divisions into a square.
        return jnp.where(chance < floor, 0, label * inverse * inverse)

    return side(y, p) + side(1 - y, 1 - p)


def _mixed_slope(p: Array, y: Array, _: Array, floor: Array) -> Array:
    return -1 / jnp.maximum(p, floor) - 1 / jnp.maximum(1 - p, floor)


@with_slopes(_curvature, _mixed_slope)
def _slope(p: Array, y: Array, _: Array, floor: Array) -> Array:
    # Over one denominator, so that nothing cancels where p is near y.
    yes, no = jnp.maximum(p, floor), jnp.maximum(1 - p, floor)
    clamped = jnp.minimum(p, 1 - p) < floor
    return jnp.where(clamped, yes * (1 - y) - no * y, p - y) / (yes * no)


@with_slopes(_mixed_slope, lambda p, y, *_: jnp.zeros_like(y))
def _label_slope(p: Array, y: Array, log_floor: Array, _: Array) -> Array:
    low, high = _clamped_logs(p, log_floor)
    return jnp.where(p < 0.5, high - low, low - high)


def _floor_slope(p: Array, y: Array, log_floor: Array, _: Array) -> Array:
    yes, no = jnp.log(p) < log_floor, jnp.log1p(-p) < log_floor
    return -y * yes.astype(y.dtype) - (1 - y) * no.astype(y.dtype)


@with_slopes(_slope, _label_slope, _floor_slope)
def _binary_cross_entropy(p: Array, y: Array, log_floor: Array, _: Array) -> Array:
    low, high = _clamped_logs(p, log_floor)
    on_low, on_high = jnp.where(p < 0.5, y, 1 - y), jnp.where(p < 0.5, 1 - y, y)
    return jnp.where(on_low == 0, 0, -on_low * low) - on_high * high
