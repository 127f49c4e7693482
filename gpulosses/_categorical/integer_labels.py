"""Margin and sparsemax losses against the index of one class."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from gpulosses._core.axes import Rows, labelled_rows
from gpulosses._core.derivatives import custom_jvp
from gpulosses._core.devices import AxisName
from gpulosses._core.entry import compiled
from gpulosses._core.examples import Reduction
from gpulosses._core.inputs import as_floats
from gpulosses._core.numerics import poison, positive_part
from gpulosses._core.softmax import at_label, below_largest, one_hot


@compiled()
def multiclass_hinge_loss(
    scores: ArrayLike,
    labels: ArrayLike,
    *,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
) -> Array:
    """`max(0, 1 + best other score - label's score)`, with the classes on the last axis.

    `where` is that of `softmax_cross_entropy_with_integer_labels`.
    """
    rows, x, hot = _rows(scores, labels, where, weights, reduction, axis_name)
    return rows.reduce(positive_part(1 + _best_rival_lead(x, hot)))


@compiled()
def multiclass_perceptron_loss(
    scores: ArrayLike,
    labels: ArrayLike,
    *,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
) -> Array:
    """`multiclass_hinge_loss` with a margin of 0."""
    rows, x, hot = _rows(scores, labels, where, weights, reduction, axis_name)
    return rows.reduce(positive_part(_best_rival_lead(x, hot)))


@compiled()
def multiclass_sparsemax_loss(
    scores: ArrayLike,
    labels: ArrayLike,
    *,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
) -> Array:
    """The loss whose gradient is `sparsemax(scores) - one_hot(labels)`, over the last axis.

    `where` is that of `softmax_cross_entropy_with_integer_labels`.
    """
    rows, x, hot = _rows(scores, labels, where, weights, reduction, axis_name)
    return rows.reduce(_sparsemax_loss(x, hot))


def _rows(
    scores: ArrayLike,
    labels: ArrayLike,
    where: ArrayLike | None,
    weights: ArrayLike | None,
    reduction: Reduction,
    axis_name: AxisName,
) -> tuple[Rows, Array, Array]:
    """The examples, their scores, which are NaN beside a bad label, and their one-hot labels."""
    [x] = as_floats(scores=scores)
    rows, labels, bad = labelled_rows("scores", x, labels, -1, where, weights, reduction, axis_name)
    return rows, poison(rows.take(x, -jnp.inf), bad[..., None]), one_hot(labels, x.shape[-1])


def _best_rival_lead(scores: Array, hot: Array) -> Array:
    return jnp.max(jnp.where(hot, -jnp.inf, scores), axis=-1) - at_label(hot, scores)


def _sparsemax_residual(scores: Array, hot: Array) -> tuple[Array, Array]:
    """`sparsemax(scores) - hot`, and how far the label's score is below the support."""
    shifted = below_largest(scores)
    ordered = jnp.sort(jax.lax.stop_gradient(shifted), axis=-1, descending=True)
    sizes = jnp.cumsum(jnp.ones_like(ordered), axis=-1)
    threshold = jnp.max((jnp.cumsum(ordered, axis=-1) - 1) / sizes, axis=-1, keepdims=True)
    # Once more from the support alone, which is the form that has the right derivative.
    support = shifted > threshold
    size = jnp.sum(support, axis=-1, keepdims=True, dtype=scores.dtype)
    threshold = (jnp.sum(jnp.where(support, shifted, 0), axis=-1, keepdims=True) - 1) / size
    rivals = jnp.where(hot, 0, positive_part(shifted - threshold))
    residual = jnp.where(hot, -jnp.sum(rivals, axis=-1, keepdims=True), rivals)
    return residual, positive_part(threshold[..., 0] - at_label(hot, shifted))


@custom_jvp
def _sparsemax_loss(scores: Array, hot: Array) -> Array:
    residual, shortfall = _sparsemax_residual(scores, hot)
    return jnp.sum(jnp.square(residual), axis=-1) / 2 + shortfall


@_sparsemax_loss.defjvp
def _sparsemax_loss_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    residual, _ = _sparsemax_residual(*primals)
    return _sparsemax_loss(*primals), jnp.sum(residual * tangents[0], axis=-1)
