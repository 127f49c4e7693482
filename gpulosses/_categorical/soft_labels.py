"""Cross-entropies against a distribution over the classes."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from gpulosses._categorical.soft_rows import SoftLabelLoss
from gpulosses._categorical.softmax import expectation_terms
from gpulosses._categorical.terms import reduce_terms
from gpulosses._core.arguments import as_floats, bad_in_mask, fit_like, fit_to, gradient_floor_for
from gpulosses._core.autodiff import batched_with, with_derivatives
from gpulosses._core.axes import (
    Axis,
    RowReducer,
    as_class_weights,
    as_vectors,
    axes_of,
    entry_mask,
)
from gpulosses._core.dispatch import Implementation
from gpulosses._core.explanation import explained
from gpulosses._core.jit import FRACTION, NEGATIVE, NON_NEGATIVE, POSITIVE, compiled
from gpulosses._core.numerics import as_probability, nan_where
from gpulosses._core.reduction import Aggregation, AxisName, Reduction
from gpulosses._core.row_losses import RowLoss, as_row_option
from gpulosses._cross_entropy.backends import MAX_SHORT_ROW
from gpulosses._cross_entropy.soft_backends import long_row_kernels


@compiled(class_weights=NON_NEGATIVE)
def softmax_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    class_weights: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Array:
    """The cross-entropy of logits against a distribution over the classes.

    The loss is `-Σ w · labels · log softmax(logits)` over `axis`.

    A label or class weight of 0 on a logit of -inf adds 0. The derivative in it would be infinite,
    and is taken as 0, so that labels from a masked softmax can be trained. The same holds for a
    mask such as `finfo.min`: any log-probability below a quarter of the least number in the labels'
    dtype.

    Args:
        logits: unnormalised log-probabilities, with the classes on `axis`.
        labels: one-hot or soft labels. As in optax, they may be any weights.
        axis: the axis or axes of the classes. `None` means all.
        where: which classes count if it has the inputs' rank, and which examples if it has less.
        class_weights: w, of shape `(classes,)`, each 0 or more. `None` means all 1. As in PyTorch
            with probabilities for targets, they do not change what a mean divides by.
        weights: multiplies each loss. It broadcasts to the unreduced losses.
        reduction: `"none"`, `"sum"`, `"mean"` over the unmasked weight, or `"mean_over_count"`,
            which ignores the weights in its denominator and so suits those of both signs.
        axis_name: inside `jax.shard_map`, the mesh axis that a sum or mean also covers.
        implementation: `"mosaic"` (GPU kernel), `"xla"` (plain JAX), or `None` for the faster.

    Returns:
        One loss for each example, or a scalar if reduced.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> logits, labels = jnp.array([0.0, 1.0, -jnp.inf]), jnp.array([0, 1, 0])
        >>> print(f"{gpulosses.softmax_cross_entropy(logits, labels):.3f}")
        0.313
    """
    x, y = as_vectors(axis, logits=logits, labels=labels)
    aggregation = Aggregation(entry_mask(where, x, axis), weights, reduction, axis_name)
    reducer, losses = RowReducer(x, axis, aggregation), SoftLabelLoss.of(logits, labels)

    def weigh(y: Array) -> Array:
        if class_weights is None:
            return y
        per_class = as_class_weights(class_weights, y.shape[-1], y.dtype)
        return y * fit_like(y, "class_weights", per_class)

    given = logits, (labels if class_weights is None else y)
    kernels = functools.partial(long_row_kernels, None)
    rows = RowLoss(
        "soft cross-entropy",
        given,
        losses,
        losses.on_row,
        implementation,
        1,
        kernels,
        MAX_SHORT_ROW,
    )
    masked = weigh(reducer.take(y))
    # The kernels mask for themselves, but a NaN must not reach the class weights' gradient.
    targets = reducer.rows(y) if class_weights is None else masked
    if (result := rows.in_kernel(reducer, reducer.rows(x), targets)) is not None:
        return result
    return reducer.reduce(losses(reducer.take(x, -jnp.inf), masked))


@explained
def safe_softmax_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    where: ArrayLike | None = None,
    class_weights: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Array:
    """`softmax_cross_entropy` over the last axis, under the name of optax's safe variant.

    The loss is `-Σ w · labels · log softmax(logits)`. Here both functions are safe: a label or
    class weight of 0 on a logit of -inf adds 0, and the derivative in it is taken as 0.

    Args:
        logits: unnormalised log-probabilities, with the classes on the last axis.
        labels: one-hot or soft labels. As in optax, they may be any weights.
        where: which classes count if it has the inputs' rank, and which examples if it has less.
        class_weights: w, of shape `(classes,)`, each 0 or more. `None` means all 1. As in PyTorch
            with probabilities for targets, they do not change what a mean divides by.
        weights: multiplies each loss. It broadcasts to the unreduced losses.
        reduction: `"none"`, `"sum"`, `"mean"` over the unmasked weight, or `"mean_over_count"`,
            which ignores the weights in its denominator and so suits those of both signs.
        axis_name: inside `jax.shard_map`, the mesh axis that a sum or mean also covers.
        implementation: `"mosaic"` (GPU kernel), `"xla"` (plain JAX), or `None` for the faster.

    Returns:
        One loss for each example, or a scalar if reduced.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> logits, labels = jnp.array([0.0, 1.0, -jnp.inf]), jnp.array([0, 1, 0])
        >>> print(f"{gpulosses.safe_softmax_cross_entropy(logits, labels):.3f}")
        0.313
    """
    return softmax_cross_entropy(
        logits,
        labels,
        where=where,
        class_weights=class_weights,
        weights=weights,
        reduction=reduction,
        axis_name=axis_name,
        implementation=implementation,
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
    implementation: Implementation = None,
) -> Array:
    """PolyLoss: the softmax cross-entropy plus a term that is linear in the probabilities.

    The loss is `softmax_cross_entropy` plus `epsilon Σ labels (1 - softmax(logits))`. As there, a
    label of 0 on a logit of -inf adds 0, and the derivative in it is taken as 0.

    Args:
        logits: unnormalised log-probabilities, with the classes on `axis`.
        labels: one-hot or soft labels. As in optax, they may be any weights.
        epsilon: the coefficient of the added term.
        axis: the axis or axes of the classes. `None` means all.
        where: which classes count if it has the inputs' rank, and which examples if it has less.
        weights: multiplies each loss. It broadcasts to the unreduced losses.
        reduction: `"none"`, `"sum"`, `"mean"` over the unmasked weight, or `"mean_over_count"`,
            which ignores the weights in its denominator and so suits those of both signs.
        axis_name: inside `jax.shard_map`, the mesh axis that a sum or mean also covers.
        implementation: `"mosaic"` (GPU kernel), `"xla"` (plain JAX), or `None` for the faster.

    Returns:
        One loss for each example, or a scalar if reduced.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> print(f"{gpulosses.poly_loss_cross_entropy(jnp.zeros(2), jnp.array([1, 0])):.3f}")
        1.693

    References:
        Leng et al., *PolyLoss: A Polynomial Expansion Perspective of Classification Loss
        Functions*, 2022. <https://arxiv.org/abs/2204.12511>
    """
    x, y = as_vectors(axis, logits=logits, labels=labels)
    where = entry_mask(where, x, axis)
    reducer = RowReducer(x, axis, Aggregation(where, weights, reduction, axis_name))
    epsilon, losses = as_row_option(reducer, "epsilon", epsilon), SoftLabelLoss.of(logits, labels)
    rows = RowLoss("PolyLoss", (logits, labels), losses, losses.on_row, implementation)
    if (result := rows.in_kernel(reducer, reducer.rows(x), reducer.rows(y), epsilon)) is not None:
        return result
    return reducer.reduce(losses(reducer.take(x, -jnp.inf), reducer.take(y), epsilon))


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
    """The cross-entropy of probabilities, with clamped logarithms.

    The loss is `-Σ y max(log p, log_floor)` over `axis`, and its gradient in p is `-y / max(p, f)`.
    The probabilities are not normalised again. Given logits, as PyTorch's function of this name
    takes, use `softmax_cross_entropy`. With `log_floor=-inf`, a label of 0 on a probability of 0
    adds 0, and the derivative in that label is taken as 0.

    Args:
        probabilities: p, from 0 to 1. Any other value gives NaN.
        labels: y, from 0 to 1. Any other value gives NaN.
        log_floor: the least that a logarithm can be. It must be negative.
        gradient_floor: f, which must be positive. `None` means 1e-12, or for float16 probabilities
            their smallest normal number, 6.1e-5.
        axis: the axis or axes of the classes. `None` means all.
        where: which classes count if it has the inputs' rank, and which examples if it has less.
        weights: multiplies each loss. It broadcasts to the unreduced losses.
        reduction: `"none"`, `"sum"`, `"mean"` over the unmasked weight, or `"mean_over_count"`,
            which ignores the weights in its denominator and so suits those of both signs.
        axis_name: inside `jax.shard_map`, the mesh axis that a sum or mean also covers.

    Returns:
        One loss for each example, or a scalar if reduced.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> print(f"{gpulosses.cross_entropy(jnp.array([0.25, 0.75]), jnp.array([1, 0])):.3f}")
        1.386
    """
    p, y = as_vectors(axis, probabilities=probabilities, labels=labels)
    aggregation = Aggregation(entry_mask(where, p, axis), weights, reduction, axis_name)
    reducer = RowReducer(p, axis, aggregation)
    p, y = (as_probability(reducer.take(x)) for x in (p, y))
    gradient_floor = fit_like(
        p, "gradient_floor", gradient_floor_for(probabilities, gradient_floor)
    )
    log_p = _clamped_log(p, fit_like(p, "log_floor", log_floor), gradient_floor)
    # Negating the terms, and not their sum, lets XLA merge that sum with a mean over the examples.
    terms = expectation_terms(y, 0 - log_p, jnp.asarray(labels).dtype)
    return reduce_terms(terms, reducer, aggregation)


@compiled("reduce_fn")
def ranking_softmax_loss(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduce_fn: Callable[..., Any] | None = jnp.mean,
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Array:
    """The softmax loss for ranking the items of a list.

    A list's loss is `-Σ weights · labels · log softmax(logits)` over its items. As in optax,
    `where` and `weights` apply to items, not to lists. A label or weight of 0 on a logit of -inf
    adds 0, and the derivative in it is taken as 0, as in `softmax_cross_entropy`.

    Args:
        logits: the items' scores, of shape `(..., items)`.
        labels: their relevances, of any size.
        where: which items count. It broadcasts to the inputs.
        weights: multiplies each item's label. It broadcasts to the inputs.
        reduce_fn: called as `reduce_fn(losses, where=...)`, over the lists that have an unmasked
            item. `None` gives one loss for each list.
        axis_name: inside `jax.shard_map`, the mesh axis that a sum or mean also covers. `reduce_fn`
            must then be `jnp.mean` or `jnp.sum`.
        implementation: `"mosaic"` (GPU kernel), `"xla"` (plain JAX), or `None` for the faster.

    Returns:
        The result of `reduce_fn`, by default the mean over the lists.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> logits, relevances = jnp.array([[2.0, 1.0, 3.0]]), jnp.array([[1.0, 0.0, 0.0]])
        >>> print(f"{gpulosses.ranking_softmax_loss(logits, relevances):.3f}")
        1.408
    """
    reduction = "mean" if reduce_fn is jnp.mean else "sum" if reduce_fn is jnp.sum else "none"
    if reduction == "none" and axis_name is not None:
        raise ValueError(f"With `axis_name`, `reduce_fn` must be jnp.mean or jnp.sum: {reduce_fn}.")
    x, y = as_vectors(-1, logits=logits, labels=labels)
    reducer = RowReducer(x, -1, Aggregation(where, None, reduction, axis_name))
    factors = 1 if weights is None else reducer.take(fit_like(y, "weights", weights))
    y, of_rows = reducer.take(y) * factors, SoftLabelLoss.of(logits, labels)
    given = logits, (labels if weights is None else y)
    rows = RowLoss("soft cross-entropy", given, of_rows, of_rows.on_row, implementation)
    if (losses := rows.in_kernel(reducer, x, y)) is None:
        losses = reducer.reduce(of_rows(reducer.take(x, -jnp.inf), y))
    if reduce_fn is None or reduction != "none":
        return losses
    return reduce_fn(losses, where=None if reducer.entries is None else reducer.entries.any(-1))


@compiled(alpha=FRACTION)
def smooth_labels(
    labels: ArrayLike, alpha: ArrayLike, *, axis: Axis = -1, where: ArrayLike | None = None
) -> Array:
    """Mixes labels with the uniform distribution.

    The result is `(1 - alpha) labels + alpha / n`, where n counts the unmasked classes. Masked
    classes get 0, so a distribution over the others is still a distribution.

    Args:
        labels: one-hot or soft labels, from 0 to 1.
        alpha: the uniform distribution's share, from 0 to 1.
        axis: the axis or axes of the classes. `None` means all.
        where: which classes count. It broadcasts to `labels`. A negative or NaN entry gives NaN.

    Returns:
        The smoothed labels, in the same shape.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> print(*(f"{y:.2f}" for y in gpulosses.smooth_labels(jnp.array([0, 1, 0, 0]), 0.2)))
        0.05 0.85 0.05 0.05

    References:
        Müller et al., *When does label smoothing help?*, 2019. <https://arxiv.org/abs/1906.02629>
    """
    [y] = as_floats(labels=labels)
    mask = fit_to("where", True if where is None else where, y.shape)
    kept, bad = mask.astype(bool), bad_in_mask(mask)
    count = jnp.sum(kept, axes_of(axis, y.shape), keepdims=True, dtype=y.dtype)
    alpha, y = fit_like(y, "alpha", alpha), as_probability(jnp.where(kept, y, 0))
    smoothed = jnp.where(kept, (1 - alpha) * y + alpha / jnp.maximum(count, 1), 0)
    return smoothed if bad is None else nan_where(smoothed, bad)


@with_derivatives(lambda p, _, floor: 1 / jnp.maximum(p, floor))
def _clamped_log(p: Array, log_floor: Array, gradient_floor: Array) -> Array:
    return batched_with(gradient_floor, jnp.maximum(jnp.log(p), log_floor))
