"""Scalar summaries of the errors."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from gpulosses._core.derivatives import custom_jvp, disguise, moving
from gpulosses._core.devices import AxisName, sum_across
from gpulosses._core.entry import compiled
from gpulosses._core.examples import Examples
from gpulosses._core.inputs import as_floats
from gpulosses._core.numerics import divide_or_zero, times
from gpulosses._elementwise.regression import absolute_error


def mean_absolute_error(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> Float[Array, ""]:
    """The weighted mean of `|predictions - targets|` over the entries that `where` keeps."""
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
    """The weighted mean of `(predictions - targets)²`, finite even if single squares overflow."""
    return _mean_square(axis_name, *_terms(predictions, targets, where, weights, axis_name))


@compiled()
def root_mean_squared_error(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> Float[Array, ""]:
    """The root of `mean_squared_error`, right at any scale, with gradient 0 at a perfect fit.

    Examples:
        >>> import gpulosses
        >>> print(f"{gpulosses.root_mean_squared_error([1e-25, 7e-25], [0.0, 0.0]):.3g}")
        5e-25
    """
    return _root_mean_square(axis_name, *_terms(predictions, targets, where, weights, axis_name))


def _terms(
    predictions: ArrayLike,
    targets: ArrayLike,
    where: ArrayLike | None,
    weights: ArrayLike | None,
    axis_name: AxisName,
) -> tuple[Array, Array, Array, Array]:
    x, y = as_floats(predictions=predictions, targets=targets)
    examples = Examples(x, where, weights, "mean", axis_name)
    weights = examples.ones if examples.weights is None else examples.weights
    return examples.hide(x), examples.hide(y), weights, examples.total_weight()


def _scaled_mean_square(
    axis_name: AxisName, x: Array, y: Array, weights: Array, total: Array
) -> tuple[Array, Array]:
    """The mean square of `(x - y) / unit`, and that unit.

    Finding the largest error first would take a second pass over memory. Instead three units are
    tried at once, and one of them neither overflows nor underflows.
    """
    half_range = jnp.finfo(x.dtype).maxexp // 2
    units, means = (2.0**-half_range, 1.0, 2.0 ** (half_range + 20)), []
    for unit in units:
        x = disguise(x)
        squares = jnp.sum(times(weights, jnp.square((x - y) / unit)))
        means.append(sum_across(squares, axis_name) / total)
    underflows, overflows = means[1] < 2.0 ** (-1.25 * half_range), jnp.isinf(means[1])
    choice = jnp.where(underflows, 0, jnp.where(overflows, 2, 1))
    return lax.select_n(choice, *means), lax.select_n(choice, *map(total.dtype.type, units))


@functools.partial(custom_jvp, nondiff_argnums=(0,))
def _mean_square(axis_name: AxisName, *terms: Array) -> Array:
    mean, unit = _scaled_mean_square(axis_name, *terms)
    return mean * unit * unit


@functools.partial(custom_jvp, nondiff_argnums=(0,))
def _root_mean_square(axis_name: AxisName, *terms: Array) -> Array:
    mean, unit = _scaled_mean_square(axis_name, *terms)
    return jnp.sqrt(mean) * unit


def _mean_square_jvp(axis_name: AxisName, primals: Any, tangents: Any) -> tuple[Array, Array]:
    x, y, weights, total = primals
    mean, slope = _mean_square(axis_name, *primals), times(weights, x - y) * (2 / total)
    slopes = slope, -slope, jnp.square(x - y) / total, -mean / total
    return mean, _change(slopes, tangents, axis_name)


def _root_mean_square_jvp(axis_name: AxisName, primals: Any, tangents: Any) -> tuple[Array, Array]:
    x, y, weights, total = primals
    root, errors = _root_mean_square(axis_name, *primals), x - y
    # In the limit of infinite errors, those share the whole root and the others have none of it.
    infinite_weight = jnp.sum(jnp.where(jnp.isinf(errors), weights, 0))
    infinite_share = sum_across(infinite_weight, axis_name) / total
    ratios = divide_or_zero(
        jnp.where(jnp.isinf(root), jnp.where(jnp.isinf(errors), jnp.sign(errors), 0), errors),
        jnp.where(jnp.isinf(root), jnp.sqrt(lax.stop_gradient(infinite_share)), root),
    )
    slope = times(weights, ratios) / total
    slopes = slope, -slope, ratios * errors / (2 * total), -root / (2 * total)
    return root, _change(slopes, tangents, axis_name)


def _change(slopes: tuple[Array, ...], tangents: Any, axis_name: AxisName) -> Array:
    """The last of the four terms is the total weight, which covers all devices already."""
    terms = [
        sum_across(jnp.sum(slopes[i] * tangent), axis_name if i < 3 else None)
        for i, tangent in moving(tangents).items()
    ]
    return sum(terms[1:], terms[0])


_mean_square.defjvp(_mean_square_jvp, symbolic_zeros=True)
_root_mean_square.defjvp(_root_mean_square_jvp, symbolic_zeros=True)
