"""Kullback-Leibler divergences, and losses built from a regularised maximum."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from gpulosses._core.axes import Axis, Rows, as_vectors
from gpulosses._core.derivatives import with_slopes
from gpulosses._core.devices import AxisName
from gpulosses._core.entry import compiled
from gpulosses._core.examples import Reduction
from gpulosses._core.numerics import as_probability, poison, polynomial, times


@compiled()
def kl_divergence(
    log_predictions: ArrayLike,
    targets: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
) -> Array:
    """`Σ targets (log targets - log_predictions)` over `axis`. A target of 0 adds 0.

    `where` broadcasts to the inputs, and masks their entries.
    """
    log_q, p = as_vectors(axis, log_predictions=log_predictions, targets=targets)
    rows = Rows(p, axis, where, weights, reduction, axis_name)
    return rows.reduce(jnp.sum(_kl(rows.take(log_q), as_probability(rows.take(p))), axis=-1))


@compiled()
def kl_divergence_with_log_targets(
    log_predictions: ArrayLike,
    log_targets: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
) -> Array:
    """`kl_divergence` with the targets given as logarithms, which may be -inf."""
    log_q, log_p = as_vectors(axis, log_predictions=log_predictions, log_targets=log_targets)
    rows = Rows(log_p, axis, where, weights, reduction, axis_name)
    return rows.reduce(jnp.sum(_kl_of_logs(rows.take(log_q), rows.take(log_p)), axis=-1))


@compiled()
def generalized_kl_divergence(
    log_predictions: ArrayLike,
    targets: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
) -> Array:
    """`kl_divergence` plus `Σ (exp(log_predictions) - targets)`, for targets of 0 or more."""
    log_q, p = as_vectors(axis, log_predictions=log_predictions, targets=targets)
    rows = Rows(p, axis, where, weights, reduction, axis_name)
    log_q, p = rows.take(log_q), rows.take(p)
    return rows.reduce(jnp.sum(rows.fill(_generalized_kl(log_q, poison(p, p < 0))), axis=-1))


def convex_kl_divergence(
    log_predictions: ArrayLike,
    targets: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
) -> Array:
    """The name for `generalized_kl_divergence` that optax has deprecated."""
    message = "optax has deprecated convex_kl_divergence: use generalized_kl_divergence."
    warnings.warn(message, DeprecationWarning, stacklevel=2)
    return generalized_kl_divergence(
        log_predictions,
        targets,
        axis,
        where,
        weights=weights,
        reduction=reduction,
        axis_name=axis_name,
    )


def make_fenchel_young_loss(max_fun: Callable[..., ArrayLike]) -> Callable[..., Array]:
    """Returns `loss(scores, targets, *args, **kwargs)`, which works over the last axis.

    The loss is `max_fun(scores, *args, **kwargs) - scores · targets`, where `max_fun` takes one
    vector. It is a difference, so its error is relative to those two terms.
    """

    def fenchel_young_loss(
        scores: ArrayLike, targets: ArrayLike, *args: Any, **kwargs: Any
    ) -> Array:
        x, y = as_vectors(-1, scores=scores, targets=targets)
        maxima = jnp.vectorize(lambda row: max_fun(row, *args, **kwargs), signature="(n)->()")(x)
        losses = maxima - jnp.sum(times(y, x), axis=-1)
        return poison(losses, jnp.isnan(losses))

    return fenchel_young_loss


def _log_ratio(log_q: Array, log_p: Array) -> Array:
    """Where both chances are 0, they are equal."""
    return jnp.where((log_p == -jnp.inf) & (log_q == -jnp.inf), 0, log_p - log_q)


@with_slopes(
    lambda log_q, p: poison(-p, jnp.isnan(log_q)),
    lambda log_q, p: _log_ratio(log_q, jnp.log(p)) + 1,
)
def _kl(log_q: Array, p: Array) -> Array:
    return times(p, _log_ratio(log_q, jnp.log(p)))


def _log_target_slope(log_q: Array, log_p: Array) -> Array:
    return _kl_of_logs(log_q, log_p) + jnp.exp(log_p)


@with_slopes(lambda log_q, log_p: poison(-jnp.exp(log_p), jnp.isnan(log_q)), _log_target_slope)
def _kl_of_logs(log_q: Array, log_p: Array) -> Array:
    ratio = _log_ratio(log_q, log_p)
    # A chance that only underflows to 0 does not cancel an infinite ratio.
    return jnp.where(ratio == jnp.inf, ratio, times(jnp.exp(log_p), ratio))


@with_slopes(lambda log_q, p: jnp.exp(log_q), lambda log_q, p: -jnp.ones_like(p))
def _excess(log_q: Array, p: Array) -> Array:
    d = log_q - jnp.log(p)
    return jnp.where(jnp.abs(d) < 1, p * jnp.expm1(d), jnp.exp(log_q) - p)


@with_slopes(_excess, lambda log_q, p: _log_ratio(log_q, jnp.log(p)))
def _generalized_kl(log_q: Array, p: Array) -> Array:
    # Where q is near p the terms cancel, and `p (exp(d) - 1 - d)` is summed as a series.
    d = -_log_ratio(log_q, jnp.log(p))
    series = [1 / math.factorial(n) for n in range(2, 11 if p.dtype == jnp.float32 else 19)]
    far = jnp.where(jnp.isinf(d) & (p > 0), jnp.inf, times(p, -d - 1) + jnp.exp(log_q))
    return jnp.where(jnp.abs(d) < 1, p * d * d * polynomial(series, d), far)
