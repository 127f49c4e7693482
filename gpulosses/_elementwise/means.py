"""Scalar summaries of the errors."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from gpulosses._core.arguments import as_floats
from gpulosses._core.autodiff import add_up, perturbed
from gpulosses._core.collectives import AxisName, sum_across
from gpulosses._core.compat import block_cse, custom_jvp, is_perturbed
from gpulosses._core.explanation import explained
from gpulosses._core.fusion import sum_together
from gpulosses._core.jit import compiled
from gpulosses._core.numerics import divide_or_zero, safe_mul
from gpulosses._core.reduction import Aggregation, Reducer
from gpulosses._elementwise.regression import absolute_error


@explained
def mean_absolute_error(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> Float[Array, ""]:
    """The mean absolute error (MAE).

    The loss is `Σ weights |predictions - targets| / Σ weights`, over the unmasked entries.

    Args:
        predictions: the predicted values.
        targets: the true values, which broadcast with `predictions`.
        where: which entries count. It broadcasts to the inputs.
        weights: each entry's weight in the mean. It broadcasts to the inputs. For weights of both
            signs, use the per-entry loss with `reduction="mean_over_count"`.
        axis_name: inside `jax.shard_map`, the mesh axis that a sum or mean also covers.

    Returns:
        A scalar, which is 0 if no entry counts.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> print(f"{gpulosses.mean_absolute_error(jnp.array([1.0, -3.0]), jnp.zeros(2)):.3f}")
        2.000
    """
    return absolute_error(
        predictions, targets, where=where, weights=weights, reduction="mean", axis_name=axis_name
    )


@compiled()
def mean_squared_error(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> Float[Array, ""]:
    """The mean squared error (MSE).

    The loss is `Σ weights (predictions - targets)² / Σ weights`, over the unmasked entries. Single
    squares may overflow: it is finite as long as their mean is.

    Args:
        predictions: the predicted values.
        targets: the true values, which broadcast with `predictions`.
        where: which entries count. It broadcasts to the inputs.
        weights: each entry's weight in the mean. It broadcasts to the inputs. For weights of both
            signs, use the per-entry loss with `reduction="mean_over_count"`.
        axis_name: inside `jax.shard_map`, the mesh axis that a sum or mean also covers.

    Returns:
        A scalar, which is 0 if no entry counts.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> print(f"{gpulosses.mean_squared_error(jnp.array([1.0, -3.0]), jnp.zeros(2)):.3f}")
        5.000
    """
    aggregation = Aggregation(where, weights, "mean", axis_name)
    return _mean_square(axis_name, *_terms(predictions, targets, aggregation))


@compiled()
def root_mean_squared_error(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> Float[Array, ""]:
    """The root mean squared error (RMSE).

    The loss is the square root of `mean_squared_error`. It is right even where the squares would
    overflow or underflow, and has gradient 0 at a perfect fit.

    Args:
        predictions: the predicted values.
        targets: the true values, which broadcast with `predictions`.
        where: which entries count. It broadcasts to the inputs.
        weights: each entry's weight in the mean. It broadcasts to the inputs. For weights of both
            signs, use the per-entry loss with `reduction="mean_over_count"`.
        axis_name: inside `jax.shard_map`, the mesh axis that a sum or mean also covers.

    Returns:
        A scalar, which is 0 if no entry counts.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> predictions = jnp.array([1e-25, 7e-25])
        >>> print(f"{gpulosses.root_mean_squared_error(predictions, jnp.zeros(2)):.3g}")
        5e-25
    """
    aggregation = Aggregation(where, weights, "mean", axis_name)
    return _root_mean_square(axis_name, *_terms(predictions, targets, aggregation))


def _terms(predictions: ArrayLike, targets: ArrayLike, aggregation: Aggregation) -> list[Array]:
    """The masked inputs, the weights, and the total weight on all devices."""
    x, y = as_floats(predictions=predictions, targets=targets)
    reducer = Reducer(x, aggregation)
    return [reducer.mask(x), reducer.mask(y), reducer.weights_or_ones(), reducer.total_weight]


def _scaled_mean_square(
    axis_name: AxisName, x: Array, y: Array, weights: Array, total: Array
) -> tuple[Array, Array]:
    """The mean square of `(x - y) / scale`, and that scale.

    Finding the largest error first would take a second pass over memory. Instead three scales are
    tried at once, and one of them neither overflows nor underflows.
    """
    half_range = jnp.finfo(x.dtype).maxexp // 2
    scales, terms = (2.0**-half_range, 1.0, 2.0 ** (half_range + 20)), []
    for scale in scales:
        x = block_cse(x)
        terms.append(safe_mul(weights, jnp.square((x - y) / scale)))
    means = [sum_across(squares, axis_name) / total for squares in sum_together(terms)]
    # With weights of both signs, a mean can be small because large terms cancel.
    underflows = (jnp.abs(means[1]) < 2.0 ** (-1.25 * half_range)) & jnp.isfinite(means[0])
    overflows = ~jnp.isfinite(means[1])
    choice = jnp.where(underflows, 0, jnp.where(overflows, 2, 1))
    return lax.select_n(choice, *means), lax.select_n(choice, *map(total.dtype.type, scales))


@functools.partial(custom_jvp, nondiff_argnums=(0,))
def _mean_square(axis_name: AxisName, *terms: Array) -> Array:
    mean, scale = _scaled_mean_square(axis_name, *terms)
    return mean * scale * scale


@functools.partial(custom_jvp, nondiff_argnums=(0,))
def _root_mean_square(axis_name: AxisName, *terms: Array) -> Array:
    mean, scale = _scaled_mean_square(axis_name, *terms)
    return jnp.sqrt(mean) * scale


def _mean_square_jvp(axis_name: AxisName, primals: Any, tangents: Any) -> tuple[Array, Array]:
    x, y, weights, total = primals
    mean, derivative = _mean_square(axis_name, *primals), safe_mul(weights, x - y) * (2 / total)
    per_entry = derivative, -derivative, jnp.square(x - y) / total
    return mean, _tangent(per_entry, -mean / total, tangents, axis_name)


def _root_mean_square_jvp(axis_name: AxisName, primals: Any, tangents: Any) -> tuple[Array, Array]:
    x, y, weights, total = primals
    root, errors = _root_mean_square(axis_name, *primals), x - y
    # As some errors tend to infinity, `error / root` tends to 0 for the others, and for those to
    # ±1 over the root of their share of the weight.
    infinite_weight = jnp.sum(jnp.where(jnp.isinf(errors), weights, 0))
    infinite_share = sum_across(infinite_weight, axis_name) / total
    ratios = divide_or_zero(
        jnp.where(jnp.isinf(root), jnp.where(jnp.isinf(errors), jnp.sign(errors), 0), errors),
        jnp.where(jnp.isinf(root), jnp.sqrt(lax.stop_gradient(infinite_share)), root),
    )
    derivative = safe_mul(weights, ratios) / total
    per_entry = derivative, -derivative, ratios * errors / (2 * total)
    return root, _tangent(per_entry, -root / (2 * total), tangents, axis_name)


def _tangent(
    per_entry: tuple[Array, ...], in_total: Array, tangents: Any, axis_name: AxisName
) -> Array:
    """From the derivatives in the four `_terms`. Only the first three are summed over devices."""
    *local, d_total = tangents
    terms = [sum_across(jnp.sum(per_entry[i] * t), axis_name) for i, t in perturbed(local).items()]
    return add_up([*terms, in_total * d_total] if is_perturbed(d_total) else terms)


_mean_square.defjvp(_mean_square_jvp, symbolic_zeros=True)
_root_mean_square.defjvp(_root_mean_square_jvp, symbolic_zeros=True)
