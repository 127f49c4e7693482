"""Cross-entropy of probabilities, with clamped logs."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from gpulosses._core.entry import NEGATIVE, POSITIVE, compiled
from gpulosses._core.examples import Examples, Reduction
from gpulosses._core.inputs import as_floats, like
from gpulosses._core.numerics import ROUNDED_ONE, poison, with_slopes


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

    >>> import gpulosses
    >>> print(gpulosses.binary_cross_entropy([1.0, 0.0], [1, 1]))
    [  0. 100.]
    """
    p, y = as_floats(probabilities=probabilities, labels=labels)
    floors = floors_for(p, probabilities, log_floor, gradient_floor)
    examples = Examples(p.shape, p.dtype, where, weights, reduction)
    p, y = examples.hide(p), examples.hide(y)
    p = poison(p, ~((p >= 0) & (p <= 1) & (y >= 0) & (y <= ROUNDED_ONE)))
    return examples.reduce(_binary_cross_entropy(p, y, *floors))


def floors_for(
    p: Array, given: ArrayLike, log_floor: ArrayLike, gradient_floor: ArrayLike | None
) -> tuple[Array, Array]:
    """The default keeps the gradient finite in p's own dtype, and its square in float32."""
    if gradient_floor is None:
        dtype = jnp.asarray(given).dtype
        gradient_floor = float(jnp.finfo(dtype).tiny) if dtype == jnp.float16 else 1e-12
    return like(p, "log_floor", log_floor), like(p, "gradient_floor", gradient_floor)


def _clamped_logs(p: Array, log_floor: Array) -> tuple[Array, Array]:
    return jnp.maximum(jnp.log(p), log_floor), jnp.maximum(jnp.log1p(-p), log_floor)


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
    log_yes, log_no = _clamped_logs(p, log_floor)
    return log_no - log_yes


@with_slopes(_slope, _label_slope)
def _binary_cross_entropy(p: Array, y: Array, log_floor: Array, _: Array) -> Array:
    log_yes, log_no = _clamped_logs(p, log_floor)
    return jnp.where(y == 0, 0, -y * log_yes) + jnp.where(y == 1, 0, (y - 1) * log_no)
