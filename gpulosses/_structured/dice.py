"""Dice and Tversky losses for segmentation."""

import jax
import jax.core
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from gpulosses._core.axes import Axis, axes_of
from gpulosses._core.devices import AxisName, sum_across
from gpulosses._core.entry import NON_NEGATIVE, compiled
from gpulosses._core.examples import REDUCTIONS, Examples, Reduction
from gpulosses._core.inputs import (
    as_floats,
    as_real_array,
    check_option,
    check_same_shape,
    fit,
    like,
)
from gpulosses._core.meshes import row_template
from gpulosses._core.numerics import as_probability, divide_or_zero, poison, sigmoid
from gpulosses._core.softmax import softmax


def dice_loss(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    class_weights: ArrayLike | None = None,
    smooth: ArrayLike = 1.0,
    alpha: ArrayLike = 0.5,
    beta: ArrayLike = 0.5,
    apply_softmax: bool = True,
    reduction: Reduction = "mean",
    ignore_background: bool = False,
    axis: Axis = None,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> Array:
    """`(alpha FP + beta FN) / (TP + alpha FP + beta FN + smooth)` for each example and class.

    TP, FP and FN are soft counts of true positives, false positives and false negatives. With
    nothing to count, the loss is 0.

    Args:
        predictions: of shape `(batch, ..., classes)`.
        targets: one-hot or soft, in the same shape. With one class, either may lack that axis.
        class_weights: what each class's loss is multiplied by.
        smooth: added to the denominator.
        alpha: the weight of false positives.
        beta: the weight of false negatives.
        apply_softmax: whether predictions are logits. One class takes a sigmoid.
        reduction: over the classes, as in optax.
        ignore_background: leaves out class 0, if there are several.
        axis: what to count over. By default, all but the first axis and the last.
        where: a mask of pixels, which broadcasts to the inputs' shape without the classes.
        weights: what each example's loss is multiplied by.
    """
    if not apply_softmax and not isinstance(predictions, jax.core.Tracer) and where is None:
        p = as_real_array("predictions", predictions)
        # optax raises here, which costs a wait for the device. A traced call gets NaN.
        with jax.ensure_compile_time_eval():
            if p.shape == jnp.asarray(targets).shape and _not_normalised(p, p.dtype).any():
                raise ValueError(
                    "With `apply_softmax=False`, `predictions` must be valid probability "
                    "distributions, which sum to 1 over the last axis."
                )
    options = class_weights, smooth, alpha, beta, apply_softmax, reduction, ignore_background
    return _dice_loss(predictions, targets, *options, axis, where, weights)


@compiled("apply_sigmoid", smooth=NON_NEGATIVE)
def binary_dice_loss(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    smooth: ArrayLike = 1.0,
    apply_sigmoid: bool = True,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
) -> Array:
    """`dice_loss` for one class, whose axis may be left off. It gives one loss an example.

    `where` masks pixels, and broadcasts to the inputs' shape without a class axis.
    """
    x, y = as_real_array("predictions", predictions), as_real_array("targets", targets)
    if x.ndim == y.ndim and x.shape[-1:] != (1,):
        x, y = x[..., None], y[..., None]
    losses = dice_loss(x, y, smooth=smooth, apply_softmax=apply_sigmoid, where=where)
    if where is not None:
        pixels = fit("where", where, max(x.shape, y.shape, key=len)[:-1], bool)
        where = pixels.reshape(len(pixels), -1).any(axis=1)
    return Examples(losses, where, weights, reduction, axis_name).reduce(losses)


@compiled("apply_softmax", "ignore_background", smooth=NON_NEGATIVE)
def multiclass_generalized_dice_loss(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    smooth: ArrayLike = 1.0,
    apply_softmax: bool = True,
    ignore_background: bool = False,
    axis_name: AxisName = None,
) -> Array:
    """The mean of `dice_loss`, with classes weighted by their inverse squared frequency.

    With `axis_name`, each device must hold whole examples.
    """
    check_same_shape(predictions=predictions, targets=targets)
    _, y = as_floats(predictions=predictions, targets=targets)
    frequencies = sum_across(jnp.sum(y, axis=tuple(range(y.ndim - 1))), axis_name)
    class_weights = 1 / (jnp.square(frequencies) + 1e-7)
    losses = dice_loss(
        predictions,
        y,
        class_weights=class_weights / jnp.mean(class_weights),
        smooth=smooth,
        apply_softmax=apply_softmax,
        ignore_background=ignore_background,
    )
    return Examples(losses, None, None, "mean", axis_name).reduce(losses)


@compiled(
    "apply_softmax", "ignore_background", smooth=NON_NEGATIVE, alpha=NON_NEGATIVE, beta=NON_NEGATIVE
)
def _dice_loss(
    predictions: ArrayLike,
    targets: ArrayLike,
    class_weights: ArrayLike | None,
    smooth: ArrayLike,
    alpha: ArrayLike,
    beta: ArrayLike,
    apply_softmax: bool,
    reduction: Reduction,
    ignore_background: bool,
    axis: Axis,
    where: ArrayLike | None,
    weights: ArrayLike | None,
) -> Array:
    check_option("reduction", reduction, REDUCTIONS)
    given, y = as_real_array("predictions", predictions), as_real_array("targets", targets)
    x, y = (a[..., None] if a.ndim == b.ndim - 1 else a for a, b in [(given, y), (y, given)])
    check_same_shape(predictions=x, targets=y)
    x, y = as_floats(predictions=x, targets=y)
    axes_of(-1, x.shape)  # Refuses a scalar.
    pixels = Examples(row_template(x), where, None, "none")
    x, y = pixels.hide(x), as_probability(pixels.hide(y))
    p, not_p = _chances(x, apply_softmax, given.dtype)

    axes = tuple(range(1, x.ndim - 1)) if axis is None else axes_of(axis, x.shape)
    terms = p * y, p * (1 - y), not_p * y
    hits, false_alarms, misses = (jnp.sum(pixels.hide(term), axes) for term in terms)
    errors = like(hits, "alpha", alpha) * false_alarms + like(hits, "beta", beta) * misses
    losses = divide_or_zero(errors, hits + errors + like(hits, "smooth", smooth))

    if class_weights is not None:
        losses *= like(losses, "class_weights", class_weights)
    if weights is not None:
        kept = jnp.any(pixels.hide(jnp.ones(x.shape, bool)), axes)
        weights = fit("weights", weights, losses.shape[:-1], losses.dtype)
        losses *= jnp.where(kept, weights[..., None], 0)
    if ignore_background and x.shape[-1] > 1:
        losses = losses[..., 1:]
    if reduction == "none":
        return losses
    return jnp.sum(losses, axis=-1) if reduction == "sum" else jnp.mean(losses, axis=-1)


def _chances(x: Array, are_logits: bool, given_dtype: jnp.dtype) -> tuple[Array, Array]:
    if not are_logits:
        p = poison(as_probability(x), _not_normalised(x, given_dtype))
        return p, 1 - p
    if x.shape[-1] == 1:
        return sigmoid(x), sigmoid(-x)
    law = softmax(x)
    return law.p, law.one_minus_p


def _not_normalised(p: Array, given_dtype: jnp.dtype) -> Array:
    is_half = given_dtype in (jnp.float16, jnp.bfloat16)
    tolerance = 2 * float(jnp.finfo(given_dtype).eps) if is_half else 1e-5
    totals = jnp.sum(p.astype(float), axis=-1, keepdims=True)
    return (jnp.abs(totals - 1) > tolerance) & (p.shape[-1] > 1)
