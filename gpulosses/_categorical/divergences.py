"""Kullback-Leibler divergences, and losses built from a regularised maximum."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from gpulosses._categorical.softmax import expectation
from gpulosses._categorical.terms import reduce_terms
from gpulosses._core.autodiff import Formula, straight_through, with_derivatives
from gpulosses._core.axes import Axis, RowReducer, as_vectors
from gpulosses._core.compat import block_cse
from gpulosses._core.dispatch import Implementation
from gpulosses._core.explanation import explained
from gpulosses._core.jit import compiled
from gpulosses._core.numerics import as_probability, nan_where, polynomial
from gpulosses._core.reduction import Aggregation, AxisName, Reduction
from gpulosses._core.row_losses import RowLoss
from gpulosses._cross_entropy.soft_backends import long_row_kernels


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
    implementation: Implementation = None,
) -> Array:
    """The Kullback-Leibler divergence KL(targets ‖ predictions).

    The loss is `Σ targets (log targets - log_predictions)` over `axis`. A target of 0 adds 0. The
    derivative in it would be infinite, and is taken as 0, so that targets from a masked softmax can
    be trained.

    Args:
        log_predictions: the logarithms of the predicted probabilities.
        targets: the target probabilities. One outside 0 to 1 gives NaN.
        axis: the axis or axes of the classes. `None` means all.
        where: which entries count. It broadcasts to the inputs. To mask examples, give it length 1
            on `axis`.
        weights: multiplies each loss. It broadcasts to the unreduced losses.
        reduction: `"none"`, `"sum"`, `"mean"` over the unmasked weight, or `"mean_over_count"`,
            which ignores the weights in its denominator and so suits those of both signs.
        axis_name: inside `jax.shard_map`, the mesh axis that a sum or mean also covers.
        implementation: `"mosaic"` (GPU kernel), `"xla"` (plain JAX), or `None` for the faster.

    Returns:
        One loss for each example, or a scalar if reduced.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> log_predictions = jnp.log(jnp.array([0.5, 0.5]))
        >>> print(f"{gpulosses.kl_divergence(log_predictions, jnp.array([1.0, 0.0])):.3f}")
        0.693
    """
    inputs = {"log_predictions": log_predictions, "targets": targets}
    aggregation = Aggregation(where, weights, reduction, axis_name)
    return _divergence(_checked_kl, inputs, axis, aggregation, implementation)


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
    implementation: Implementation = None,
) -> Array:
    """The Kullback-Leibler divergence, with the targets given as logarithms too.

    The loss is `Σ exp(log_targets) (log_targets - log_predictions)` over `axis`.

    Args:
        log_predictions: the logarithms of the predicted probabilities.
        log_targets: the logarithms of the target probabilities. One of -inf adds 0, with
            gradient 0.
        axis: the axis or axes of the classes. `None` means all.
        where: which entries count. It broadcasts to the inputs. To mask examples, give it length 1
            on `axis`.
        weights: multiplies each loss. It broadcasts to the unreduced losses.
        reduction: `"none"`, `"sum"`, `"mean"` over the unmasked weight, or `"mean_over_count"`,
            which ignores the weights in its denominator and so suits those of both signs.
        axis_name: inside `jax.shard_map`, the mesh axis that a sum or mean also covers.
        implementation: `"mosaic"` (GPU kernel), `"xla"` (plain JAX), or `None` for the faster.

    Returns:
        One loss for each example, or a scalar if reduced.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> log_predictions, log_targets = jnp.log(jnp.array([[0.5, 0.5], [1.0, 0.0]]))
        >>> print(f"{gpulosses.kl_divergence_with_log_targets(log_predictions, log_targets):.3f}")
        0.693
    """
    inputs = {"log_predictions": log_predictions, "log_targets": log_targets}
    aggregation = Aggregation(where, weights, reduction, axis_name)
    return _divergence(_kl_of_logs, inputs, axis, aggregation, implementation)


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
    implementation: Implementation = None,
) -> Array:
    """The Kullback-Leibler divergence for predictions and targets that need not sum to 1.

    The loss is `Σ (targets (log targets - log_predictions) - targets + exp(log_predictions))` over
    `axis`. It equals `kl_divergence` if both sum to 1. As there, the derivative in a target of 0 is
    taken as 0.

    Args:
        log_predictions: the logarithms of the predictions.
        targets: 0 or more. A negative one gives NaN.
        axis: the axis or axes of the classes. `None` means all.
        where: which entries count. It broadcasts to the inputs. To mask examples, give it length 1
            on `axis`.
        weights: multiplies each loss. It broadcasts to the unreduced losses.
        reduction: `"none"`, `"sum"`, `"mean"` over the unmasked weight, or `"mean_over_count"`,
            which ignores the weights in its denominator and so suits those of both signs.
        axis_name: inside `jax.shard_map`, the mesh axis that a sum or mean also covers.
        implementation: `"mosaic"` (GPU kernel), `"xla"` (plain JAX), or `None` for the faster.

    Returns:
        One loss for each example, or a scalar if reduced.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> print(f"{gpulosses.generalized_kl_divergence(jnp.zeros(2), jnp.array([2.0, 0.0])):.3f}")
        1.386

    References:
        Bregman, *The relaxation method of finding the common point of convex sets and its
        application to the solution of problems in convex programming*, 1967.
        <https://www.sciencedirect.com/science/article/pii/0041555367900407>
    """
    inputs = {"log_predictions": log_predictions, "targets": targets}
    aggregation = Aggregation(where, weights, reduction, axis_name)
    return _divergence(_checked_generalized_kl, inputs, axis, aggregation, implementation)


def convex_kl_divergence(
    log_predictions: ArrayLike,
    targets: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Array:
    """A deprecated name for `generalized_kl_divergence`.

    The loss is `Σ (targets (log targets - log_predictions) - targets + exp(log_predictions))` over
    `axis`. optax has deprecated this name, and calling it emits a `DeprecationWarning`.

    Args:
        log_predictions: the logarithms of the predictions.
        targets: 0 or more. A negative one gives NaN.
        axis: the axis or axes of the classes. `None` means all.
        where: which entries count. It broadcasts to the inputs. To mask examples, give it length 1
            on `axis`.
        weights: multiplies each loss. It broadcasts to the unreduced losses.
        reduction: `"none"`, `"sum"`, `"mean"` over the unmasked weight, or `"mean_over_count"`,
            which ignores the weights in its denominator and so suits those of both signs.
        axis_name: inside `jax.shard_map`, the mesh axis that a sum or mean also covers.
        implementation: `"mosaic"` (GPU kernel), `"xla"` (plain JAX), or `None` for the faster.

    Returns:
        One loss for each example, or a scalar if reduced.

    Examples:
        >>> import gpulosses, jax.numpy as jnp, warnings
        >>> with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        ...     loss = gpulosses.convex_kl_divergence(jnp.zeros(2), jnp.array([2.0, 0.0]))
        >>> print(f"{loss:.3f}")
        1.386
    """
    message = "optax has deprecated convex_kl_divergence: use generalized_kl_divergence."
    warnings.warn(message, DeprecationWarning, stacklevel=2)
    options: dict[str, Any] = {"weights": weights, "reduction": reduction, "axis_name": axis_name}
    return generalized_kl_divergence(
        log_predictions, targets, axis, where, implementation=implementation, **options
    )


def make_fenchel_young_loss(max_fun: Callable[..., ArrayLike]) -> Callable[..., Array]:
    """Builds the Fenchel-Young loss of a regularised maximum.

    The loss is `max_fun(scores, *args, **kwargs) - scores · targets`, over the last axis. It is a
    difference, so its rounding error is relative to those two terms. A target of 0 on a score of
    -inf adds 0, and the derivative in it is taken as 0, as in `softmax_cross_entropy`.

    Args:
        max_fun: maps one vector of scores, and any further arguments, to a scalar.

    Returns:
        A function `loss(scores, targets, *args, **kwargs)`, which gives one loss for each example.

    Examples:
        >>> import gpulosses, jax, jax.numpy as jnp
        >>> loss = gpulosses.make_fenchel_young_loss(jax.nn.logsumexp)  # Softmax cross-entropy.
        >>> print(f"{loss(jnp.array([0.0, 1.0]), jnp.array([0.0, 1.0])):.3f}")
        0.313

    References:
        Blondel, Martins and Niculae, *Learning with Fenchel-Young Losses*, 2020.
        <https://arxiv.org/abs/1901.02324>
    """

    @explained
    def fenchel_young_loss(
        scores: ArrayLike, targets: ArrayLike, *args: Any, **kwargs: Any
    ) -> Array:
        x, y = as_vectors(-1, scores=scores, targets=targets)
        maxima = jnp.vectorize(lambda row: max_fun(row, *args, **kwargs), signature="(n)->()")(x)
        losses = maxima - expectation(y, x, jnp.asarray(targets).dtype)
        return nan_where(losses, jnp.isnan(losses))

    return fenchel_young_loss


def _divergence(
    term: Formula,
    inputs: dict[str, ArrayLike],
    axis: Axis,
    aggregation: Aggregation,
    implementation: Implementation,
) -> Array:
    """Sums `term` over `axis`, and reduces."""
    x, y = as_vectors(axis, **inputs)
    reducer = RowReducer(y, axis, aggregation)

    def losses(x: Array, y: Array) -> Array:
        return jnp.sum(term(x, y), axis=-1)

    kernels = functools.partial(long_row_kernels, term)
    rows = RowLoss("divergence", list(inputs.values()), losses, None, implementation, 1, kernels)
    if (result := rows.in_kernel(reducer, reducer.rows(x), reducer.rows(y))) is not None:
        return result
    terms = reducer.fill(term(reducer.take(x), reducer.take(y)))
    return reduce_terms(terms, reducer, aggregation)


def _checked_kl(log_q: Array, p: Array) -> Array:
    return _kl(log_q, as_probability(p))


def _checked_generalized_kl(log_q: Array, p: Array) -> Array:
    return _generalized_kl(log_q, nan_where(p, p < 0))


def _exp_derivative(x: Array) -> Array:
    return _exp(x)


@with_derivatives(_exp_derivative)
def _exp(x: Array) -> Array:
    """The kernel's own `exp` can give NaN where it overflows."""
    return jnp.where(x >= math.log(jnp.finfo(x.dtype).max), jnp.inf, jnp.exp(x))


def _log_ratio(log_q: Array, p: Array) -> Array:
    """`log(p / q)`, but 0 where p is 0: a softmax that made p would turn an infinity into NaN."""
    finite_log_q = jnp.where((p == 0) & ~jnp.isnan(log_q), 0, log_q)
    return jnp.log(jnp.where(p == 0, 1, p)) - straight_through(log_q, finite_log_q)


@with_derivatives(
    # A select is cheap enough for XLA to repeat, so a `log_softmax` before it stores no cotangent.
    lambda log_q, p: jnp.where(jnp.isnan(log_q), log_q, -p),
    lambda log_q, p: _log_ratio(log_q, p) + (p != 0).astype(p.dtype),
)
def _kl(log_q: Array, p: Array) -> Array:
    ratio = _log_ratio(log_q, p)
    # Both sides agree at 0. Without the select, XLA's sum on a CPU stores each factor first.
    return jnp.where(p == 0, ratio, p * ratio)


def _log_target_derivative(log_q: Array, log_p: Array) -> Array:
    return _kl_of_logs(log_q, log_p) + _exp(log_p)


@with_derivatives(
    lambda log_q, log_p: nan_where(-_exp(log_p), jnp.isnan(log_q)), _log_target_derivative
)
def _kl_of_logs(log_q: Array, log_p: Array) -> Array:
    p = _exp(log_p)
    # A probability that only underflows to 0 does not cancel an infinite ratio.
    vanishes = (p == 0) & ((log_q > -jnp.inf) | (log_q == log_p))
    ratio = jnp.where(vanishes, 0, log_p) - jnp.where(vanishes, 0, log_q)
    return jnp.where(ratio == jnp.inf, ratio, p * jnp.where(ratio == jnp.inf, 0, ratio))


def _near(log_q: Array, p: Array) -> tuple[Array, Array]:
    """Where q is so near p that their terms cancel, and there `log(q / p)`. Elsewhere it is 0."""
    d = -_log_ratio(log_q, p)
    is_near = (jnp.abs(d) < 1) & (p > 0)
    return is_near, jnp.where(is_near, d, 0)


def _exp_remainder(d: Array) -> Array:
    """`exp(d) - 1 - d`, summed as a series for d from -1 to 1."""
    series = [1 / math.factorial(n) for n in range(2, 11 if d.dtype == jnp.float32 else 19)]
    return d * d * polynomial(series, d)


@with_derivatives(lambda log_q, p: _exp(log_q), lambda log_q, p: -jnp.ones_like(p))
def _excess(log_q: Array, p: Array) -> Array:
    is_near, d = _near(log_q, block_cse(p))  # Or XLA writes `log p` to memory for the value too.
    return jnp.where(is_near, p * (d + _exp_remainder(d)), _exp(log_q) - p)


@with_derivatives(_excess, _log_ratio)
def _generalized_kl(log_q: Array, p: Array) -> Array:
    (is_near, d), q = _near(log_q, p), _exp(log_q)
    # An infinite q outgrows the other term, which could be -inf.
    far = q + p * jnp.where(q == jnp.inf, 1, _log_ratio(log_q, p) - 1)
    return jnp.where(is_near, p * _exp_remainder(d), far)
