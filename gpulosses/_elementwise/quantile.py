"""The loss of quantile regression."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from gpulosses._core.autodiff import with_derivatives
from gpulosses._core.jit import FRACTION, compiled
from gpulosses._core.numerics import safe_mul
from gpulosses._core.reduction import Aggregation, AxisName, Reduction
from gpulosses._elementwise.unbounded import apply_unbounded


@compiled(quantile=FRACTION)
def quantile_loss(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    quantile: ArrayLike = 0.5,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
) -> Array:
    """The quantile, or pinball, loss. Its mean is least at that quantile of the targets.

    With `e = targets - predictions`, the loss is `max(quantile e, (quantile - 1) e)`, with gradient
    0 where e is 0. For the median it is half the absolute error.

    Args:
        predictions: the predicted quantiles.
        targets: the true values, which broadcast with `predictions`.
        quantile: from 0 to 1. It broadcasts to the inputs, so for Q quantiles at once pass
            predictions of shape `(N, Q)`, targets of `(N, 1)` and quantiles of `(Q,)`.
        where: which entries count. It broadcasts to the inputs.
        weights: multiplies each loss. It broadcasts to the unreduced losses.
        reduction: `"none"`, `"sum"`, `"mean"` over the unmasked weight, or `"mean_over_count"`,
            which ignores the weights in its denominator and so suits those of both signs.
        axis_name: inside `jax.shard_map`, the mesh axis that a sum or mean also covers.

    Returns:
        One loss for each entry, or a scalar if reduced.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> print(gpulosses.quantile_loss(jnp.array([1.0, 5.0]), 3.0, quantile=0.75))
        [1.5 0.5]

    References:
        Koenker and Bassett, *Regression Quantiles*, 1978.
    """
    inputs = {"predictions": predictions, "targets": targets}
    aggregation = Aggregation(where, weights, reduction, axis_name)
    return apply_unbounded(_pinball, inputs, aggregation, quantile=quantile)


def _cost_per_unit(x: Array, y: Array, quantile: Array) -> Array:
    return jnp.where(x < y, quantile, 1 - quantile)


def _derivative(x: Array, y: Array, quantile: Array) -> Array:
    return jnp.sign(x - y) * _cost_per_unit(x, y, quantile)


@with_derivatives(_derivative, lambda *args: -_derivative(*args), lambda x, y, _: y - x)
def _pinball(x: Array, y: Array, quantile: Array) -> Array:
    # The error can overflow where the loss does not, so it is then halved and its cost doubled.
    overflows, cost = jnp.isinf(x - y), _cost_per_unit(x, y, quantile)
    scale = jnp.where(overflows, 0.5, jnp.ones_like(x))
    return safe_mul(jnp.where(overflows, 2 * cost, cost), jnp.abs(x * scale - y * scale))
