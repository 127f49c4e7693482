"""Cross-entropies against a distribution over the classes."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from gpulosses._core.axes import Axis, Rows, as_vectors, axes_of, entry_mask
from gpulosses._core.derivatives import with_slopes
from gpulosses._core.devices import AxisName
from gpulosses._core.entry import FRACTION, NEGATIVE, POSITIVE, compiled
from gpulosses._core.examples import Reduction
from gpulosses._core.inputs import as_floats, fit, floor_for, like
from gpulosses._core.numerics import as_probability, times
from gpulosses._core.softmax import Softmax, softmax


@compiled()
def softmax_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
) -> Array:
    """`-Σ labels · log softmax(logits)` over `axis`. A label of 0 on a logit of -inf adds 0.

    A `where` of the logits' rank masks classes, and one of lower rank masks examples. As in
    optax, the labels may be any weights.

    Examples:
        >>> import gpulosses
        >>> print(f"{gpulosses.softmax_cross_entropy([0.0, 1.0, -float('inf')], [0, 1, 0]):.6f}")
        0.313262
    """
    rows, law, y = _softmax_and_labels(logits, labels, axis, where, weights, reduction, axis_name)
    return rows.reduce(_cross_entropy(rows, law, y))


def safe_softmax_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
) -> Array:
    """`softmax_cross_entropy` over the last axis, which is always safe."""
    return softmax_cross_entropy(
        logits, labels, -1, where, weights=weights, reduction=reduction, axis_name=axis_name
    )


@compiled()
def poly_loss_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    epsilon: ArrayLike = 2.0,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
) -> Array:
    """`softmax_cross_entropy` plus `epsilon Σ labels (1 - softmax(logits))`."""
    rows, law, y = _softmax_and_labels(logits, labels, axis, where, weights, reduction, axis_name)
    miss = jnp.sum(y * law.one_minus_p, axis=-1)
    return rows.reduce(_cross_entropy(rows, law, y) + like(miss, "epsilon", epsilon) * miss)


@compiled(log_floor=NEGATIVE, gradient_floor=POSITIVE)
def cross_entropy(
    probabilities: ArrayLike,
    labels: ArrayLike,
    *,
    log_floor: ArrayLike = -100.0,
    gradient_floor: ArrayLike | None = None,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
) -> Array:
    """`-Σ y max(log p, log_floor)` over `axis`, with gradient `-y / max(p, gradient_floor)`.

    The floors are those of `binary_cross_entropy`, and `where` is that of `softmax_cross_entropy`.
    The probabilities are not normalised again.
    """
    p, y = as_vectors(axis, probabilities=probabilities, labels=labels)
    rows = Rows(p, axis, entry_mask(where, p, axis), weights, reduction, axis_name)
    p, y = (as_probability(rows.take(x)) for x in (p, y))
    gradient_floor = like(p, "gradient_floor", floor_for(probabilities, gradient_floor))
    log_p = _clamped_log(p, like(p, "log_floor", log_floor), gradient_floor)
    return rows.reduce(0 - jnp.sum(times(y, log_p), axis=-1))


@compiled("reduce_fn")
def ranking_softmax_loss(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduce_fn: Callable[..., Any] | None = jnp.mean,
    axis_name: AxisName = None,
) -> Array:
    """`-Σ weights · labels · log softmax(logits)` over the items on the last axis.

    As in optax, `where` and `weights` apply to items, and labels are relevances of any size.
    `reduce_fn(losses, where=...)` reduces over the lists that have an item left. With
    `axis_name`, it must be `jnp.mean` or `jnp.sum`.
    """
    reduction = "mean" if reduce_fn is jnp.mean else "sum" if reduce_fn is jnp.sum else "none"
    if reduction == "none" and axis_name is not None:
        raise ValueError(f"With `axis_name`, `reduce_fn` must be jnp.mean or jnp.sum: {reduce_fn}.")
    x, y = as_vectors(-1, logits=logits, labels=labels)
    rows = Rows(x, -1, where, None, reduction, axis_name)
    y = rows.take(y) if weights is None else rows.take(y) * rows.take(like(y, "weights", weights))
    losses = rows.reduce(_cross_entropy(rows, softmax(rows.take(x, -jnp.inf)), y))
    if reduce_fn is None or reduction != "none":
        return losses
    return reduce_fn(losses, where=None if rows.entries is None else rows.entries.any(-1))


@compiled(alpha=FRACTION)
def smooth_labels(
    labels: ArrayLike, alpha: ArrayLike, *, axis: Axis = -1, where: ArrayLike | None = None
) -> Array:
    """`(1 - alpha) labels + alpha / n`, where n counts the classes that `where` keeps.

    Masked classes get 0, so that the result is still a distribution.
    """
    [y] = as_floats(labels=labels)
    kept = fit("where", True if where is None else where, y.shape, bool)
    count = jnp.sum(kept, axes_of(axis, y.shape), keepdims=True, dtype=y.dtype)
    alpha, y = like(y, "alpha", alpha), as_probability(jnp.where(kept, y, 0))
    return jnp.where(kept, (1 - alpha) * y + alpha / jnp.maximum(count, 1), 0)


def _softmax_and_labels(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: Axis,
    where: ArrayLike | None,
    weights: ArrayLike | None,
    reduction: Reduction,
    axis_name: AxisName,
) -> tuple[Rows, Softmax, Array]:
    x, y = as_vectors(axis, logits=logits, labels=labels)
    rows = Rows(x, axis, entry_mask(where, x, axis), weights, reduction, axis_name)
    return rows, softmax(rows.take(x, -jnp.inf)), rows.take(y)


def _cross_entropy(rows: Rows, law: Softmax, labels: Array) -> Array:
    return 0 - jnp.sum(times(labels, rows.fill(law.log_p)), axis=-1)


@with_slopes(lambda p, _, floor: 1 / jnp.maximum(p, floor))
def _clamped_log(p: Array, log_floor: Array, _: Array) -> Array:
    return jnp.maximum(jnp.log(p), log_floor)
