"""Losses that depend only on the probability of the label's class."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int

from gpulosses._categorical.heads import RowInputs, scaled_losses
from gpulosses._categorical.softmax import Logits, PerRow, at_label, one_hot
from gpulosses._core import broadcasts
from gpulosses._core.arguments import as_floats, as_real_array, fit_like
from gpulosses._core.autodiff import with_derivatives
from gpulosses._core.axes import Axis, RowReducer, as_class_weights, labelled_rows
from gpulosses._core.compat import custom_jvp
from gpulosses._core.dispatch import Implementation
from gpulosses._core.explanation import record
from gpulosses._core.jit import NON_NEGATIVE, Range, compiled
from gpulosses._core.numerics import ROUNDED_ONE, nan_where, safe_mul, zero_where_infinite
from gpulosses._core.reduction import Aggregation, AxisName, Reduction
from gpulosses._core.sharding import gathered, look_up, partitioned_by_xla, spec_of
from gpulosses._cross_entropy.head import CrossEntropyHead
from gpulosses._cross_entropy.reference import Options

Labels = Int[Array, "*rows"]
_EXPONENT = Range("0 or more, and finite", lambda x: (x >= 0) & (x < math.inf))


@compiled(class_weights=NON_NEGATIVE)
def nll_loss(
    log_probabilities: ArrayLike,
    labels: ArrayLike,
    *,
    axis: Axis = -1,
    ignore_index: ArrayLike | None = None,
    class_weights: ArrayLike | None = None,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
) -> Array:
    """The negative log-likelihood of the index of one class.

    The loss is `-log_probabilities[label]`. No other entry is read, so the others count as masked,
    whatever they hold. Given logits, use `softmax_cross_entropy_with_integer_labels`.

    Args:
        log_probabilities: with the classes on `axis`. At the label, one above 0 by more than
            rounding, 1e-6, gives NaN.
        labels: class indices, in that shape without `axis`. One outside the classes gives NaN,
            unless it is masked.
        axis: the axis or axes of the classes. `None` means all.
        ignore_index: masks the examples that have this label.
        class_weights: of shape `(classes,)`, 0 or more, as PyTorch's `weight`. The label's weight
            multiplies each loss, and `"mean"` divides by the labels' total weight.
        where: which classes count if it has the first input's rank, and which examples if it has
            less. A label on a masked class gives inf.
        weights: multiplies each loss. It broadcasts to the unreduced losses.
        reduction: `"none"`, `"sum"`, `"mean"` over the unmasked weight, or `"mean_over_count"`,
            which ignores the weights in its denominator and so suits those of both signs.
        axis_name: inside `jax.shard_map`, the mesh axis that a sum or mean also covers.

    Returns:
        One loss for each example, or a scalar if reduced.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> log_probabilities = jnp.log(jnp.array([[0.5, 0.5, 0.0], [0.1, 0.2, 0.7]]))
        >>> losses = gpulosses.nll_loss(log_probabilities, jnp.array([0, 2]))
        >>> print(*(f"{loss:.3f}" for loss in losses))
        0.693 0.357
    """
    aggregation = Aggregation(where, weights, reduction, axis_name)
    reducer, rows, labels, bad = _rows(
        "log_probabilities",
        log_probabilities,
        labels,
        axis,
        aggregation,
        ignore_index,
        class_weights,
    )
    log_p = reducer.mask(_pick(rows, labels).astype(reducer.ones.dtype))
    return reducer.reduce(0 - nan_where(log_p, bad | ~(log_p <= math.log(ROUNDED_ONE))))


@compiled(gamma=_EXPONENT, class_weights=NON_NEGATIVE)
def softmax_focal_loss(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    gamma: ArrayLike = 2.0,
    axis: Axis = -1,
    ignore_index: ArrayLike | None = None,
    class_weights: ArrayLike | None = None,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Array:
    """The focal loss for several classes: a cross-entropy that discounts easy examples.

    With `p = softmax(logits)[label]`, the loss is `-(1 - p) ** gamma log p`. It keeps its relative
    precision as p nears 1, and its gradient is finite there for every `gamma`.

    Args:
        logits: unnormalised log-probabilities, with the classes on `axis`.
        labels: class indices, in that shape without `axis`. One outside the classes gives NaN,
            unless it is masked.
        gamma: the exponent, finite and 0 or more. It broadcasts to the unreduced losses. With 0,
            the loss is `softmax_cross_entropy_with_integer_labels`.
        axis: the axis or axes of the classes. `None` means all.
        ignore_index: masks the examples that have this label.
        class_weights: the paper's alpha, of shape `(classes,)`, 0 or more. The label's weight
            multiplies each loss, and `"mean"` divides by the labels' total weight.
        where: which classes count if it has the first input's rank, and which examples if it has
            less. A label on a masked class gives inf.
        weights: multiplies each loss. It broadcasts to the unreduced losses.
        reduction: `"none"`, `"sum"`, `"mean"` over the unmasked weight, or `"mean_over_count"`,
            which ignores the weights in its denominator and so suits those of both signs.
        axis_name: inside `jax.shard_map`, the mesh axis that a sum or mean also covers.
        implementation: `"mosaic"` (GPU kernel), `"xla"` (plain JAX), or `None` for the faster.

    Returns:
        One loss for each example, or a scalar if reduced.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> logits, labels = jnp.array([[2.0, 0.0], [2.0, 0.0]]), jnp.array([0, 1])
        >>> print(*(f"{loss:.3f}" for loss in gpulosses.softmax_focal_loss(logits, labels)))
        0.002 1.650

    References:
        Lin, Goyal, Girshick, He and Dollár, *Focal Loss for Dense Object Detection*, 2017.
        <https://arxiv.org/abs/1708.02002>
    """
    aggregation = Aggregation(where, weights, reduction, axis_name)
    reducer, rows, labels, bad = _rows(
        "logits", logits, labels, axis, aggregation, ignore_index, class_weights
    )
    if implementation is None and (reducer.masks_entries or not reducer.is_contiguous):
        record("xla", "a kernel would copy logits with masked classes or a leading `axis`")
        implementation = "xla"
    # Each row's gradient is rescaled afterwards, so one that a kernel wrote would cost a pass more.
    targets = labels, Options(smoothing=None, z_loss=None)
    inputs = RowInputs(targets, nan_where(reducer.ones, bad), reducer.kept_or_all())
    nll = scaled_losses(CrossEntropyHead(implementation), rows, inputs, None, store_as=None)
    exponents = fit_like(nll, "gamma", gamma)
    with broadcasts.refused():
        broadcasts.warn_if_ambiguous("gamma", jnp.shape(gamma), nll.shape)
    return reducer.reduce(_focal(nll, exponents))


def _rows(
    name: str,
    scores: ArrayLike,
    labels: ArrayLike,
    axis: Axis,
    aggregation: Aggregation,
    ignore_index: ArrayLike | None,
    class_weights: ArrayLike | None,
) -> tuple[RowReducer, Logits, Labels, Bool[Array, "*rows"]]:
    """`labelled_rows`, with the rows themselves: in their own float dtype, and -inf if masked."""
    given, [x] = as_real_array(name, scores), as_floats(**{name: scores})
    with broadcasts.refused():
        reducer, labels, bad = labelled_rows(name, x, labels, axis, aggregation, ignore_index)
    rows = reducer.rows(given if jnp.issubdtype(given.dtype, jnp.floating) else x)
    if class_weights is not None:
        table = as_class_weights(class_weights, rows.shape[-1], x.dtype)
        reducer.weigh(look_up(gathered(table), labels))
    return reducer, reducer.fill(rows, -jnp.inf) if reducer.masks_entries else rows, labels, bad


@custom_jvp
def _pick(rows: Logits, labels: Labels) -> PerRow:
    """A gather, which reads one entry of each row."""

    def gather(rows: Logits, labels: Labels) -> PerRow:
        return jnp.take_along_axis(rows, labels[..., None], axis=-1, mode="clip")[..., 0]

    return partitioned_by_xla(gather, jax.P(*spec_of(labels)), rows, labels)


@_pick.defjvp
def _pick_jvp(primals: Any, tangents: Any) -> tuple[PerRow, PerRow]:
    """This writes the gradient in one launch. A gather's own rule fills it and then scatters."""
    rows, labels = primals
    return _pick(rows, labels), at_label(one_hot(labels, rows.shape[-1]), tangents[0])


def _p_wrong(nll: PerRow) -> PerRow:
    return -jnp.expm1(-nll)


def _nll_over_p_wrong(nll: PerRow) -> PerRow:
    """It tends to 1 at 0. At inf it gives 0, as every use multiplies it by `exp(-nll)`."""
    return jnp.where(nll == 0, 1, zero_where_infinite(nll) / jnp.where(nll == 0, 1, _p_wrong(nll)))


def _log_p_wrong(nll: PerRow) -> PerRow:
    """At 0 it gives 0, as every use multiplies it by a power of `1 - p`."""
    # Each logarithm gets a harmless argument where the other is the precise one.
    is_likely = nll < math.log(2)
    near_one = jnp.log1p(-jnp.where(is_likely, 0, jnp.exp(-nll)))
    return near_one + jnp.log(jnp.where(is_likely & (nll != 0), _p_wrong(nll), 1))


def _focal_second_derivative(nll: PerRow, gamma: PerRow) -> PerRow:
    # At 0 this may be infinite, but is then multiplied by the gradient of `nll`, which is 0.
    p, p_wrong = jnp.exp(-nll), jnp.where(nll == 0, 1, _p_wrong(nll))
    return gamma * p_wrong ** (gamma - 1) * p * (2 + (gamma * p - 1) * _nll_over_p_wrong(nll))


def _mixed_derivative(nll: PerRow, gamma: PerRow) -> PerRow:
    from_factor = _p_wrong(nll) ** gamma * jnp.exp(-nll) * _nll_over_p_wrong(nll)
    return _log_p_wrong(nll) * _focal_derivative(nll, gamma) + from_factor


@with_derivatives(_focal_second_derivative, _mixed_derivative)
def _focal_derivative(nll: PerRow, gamma: PerRow) -> PerRow:
    return _p_wrong(nll) ** gamma * (1 + gamma * jnp.exp(-nll) * _nll_over_p_wrong(nll))


def _gamma_derivative(nll: PerRow, gamma: PerRow) -> PerRow:
    return safe_mul(_log_p_wrong(nll), _focal(nll, gamma))


@with_derivatives(_focal_derivative, _gamma_derivative)
def _focal(nll: PerRow, gamma: PerRow) -> PerRow:
    """As a function of the cross-entropy, `nll = -log p`, from which `1 - p` does not cancel."""
    return _p_wrong(nll) ** gamma * nll
