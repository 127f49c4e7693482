"""Binary losses that are exactly 0 beyond a margin."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from gpulosses._core.derivatives import with_slopes
from gpulosses._core.devices import AxisName
from gpulosses._core.entry import compiled
from gpulosses._core.examples import Examples, Reduction
from gpulosses._core.inputs import as_floats, check_same_shape
from gpulosses._core.numerics import poison, positive_part, times


@compiled()
def hinge_loss(
    predictor_outputs: ArrayLike,
    targets: ArrayLike,
    *,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
) -> Array:
    """`max(0, 1 - predictor_outputs * targets)`, for targets of -1 and 1."""
    x, y = as_floats(predictor_outputs=predictor_outputs, targets=targets)
    examples = Examples(x, where, weights, reduction, axis_name)
    return examples.apply(lambda x, y: positive_part(1 - times(y, x)), x, y)


@compiled()
def perceptron_loss(
    predictor_outputs: ArrayLike,
    targets: ArrayLike,
    *,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
) -> Array:
    """`max(0, -predictor_outputs * targets)`, for targets of -1 and 1 in the same shape."""
    check_same_shape(predictor_outputs=predictor_outputs, targets=targets)
    x, y = as_floats(predictor_outputs=predictor_outputs, targets=targets)
    examples = Examples(x, where, weights, reduction, axis_name)
    return examples.apply(lambda x, y: positive_part(-times(y, x)), x, y)


@compiled()
def sparsemax_loss(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
) -> Array:
    """With z the logit of the wrong label: 0 below -1, z above 1, and `(z + 1)² / 4` between.

    Labels are 0 or 1.
    """
    x, y = as_floats(logits=logits, labels=labels)
    examples = Examples(x, where, weights, reduction, axis_name)
    x, y = examples.hide(x), examples.hide(y)
    return examples.reduce(_sparse_plus(poison(jnp.where(y == 1, -x, x), (y != 0) & (y != 1))))


@with_slopes(lambda z: jnp.clip((z + 1) / 2, 0, 1))
def _sparse_plus(z: Array) -> Array:
    return jnp.where(z >= 1, z, jnp.square(jnp.maximum(z + 1, 0)) / 4)
