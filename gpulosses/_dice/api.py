"""The public Dice losses."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from gpulosses._core.arguments import (
    as_real_array,
    check_option,
    check_same_shape,
    fit_like,
    fit_to,
)
from gpulosses._core.autodiff import with_derivatives
from gpulosses._core.axes import Axis
from gpulosses._core.collectives import AxisName, sum_across
from gpulosses._core.compat import is_traced
from gpulosses._core.dispatch import Implementation
from gpulosses._core.explanation import explained
from gpulosses._core.jit import NON_NEGATIVE, compiled
from gpulosses._core.numerics import divide_or_zero
from gpulosses._core.reduction import REDUCTIONS, Aggregation, Reducer, Reduction
from gpulosses._core.sharding import broadcast_like, row_template
from gpulosses._dice.arguments import class_position, classes_last, counted_axes, with_class_axis
from gpulosses._dice.backends import Counter
from gpulosses._dice.counts import not_normalised

# Added to a class's squared size in the generalised loss. A class below it counts as absent.
_SIZE_EPSILON = 1e-7


@explained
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
    squared: bool = False,
    class_axis: int = -1,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Array:
    """The Dice loss for segmentation, or the Tversky loss with other `alpha` and `beta`.

    For each example and class, the loss is
    `(alpha FP + beta FN) / (TP + alpha FP + beta FN + smooth)`. TP, FP and FN are soft counts of
    true positives, false positives and false negatives. With nothing to count, it is 0.

    For probabilities p and targets y, `TP = Σ p y`, `FP = Σ p (1 - y)` and `FN = Σ (1 - p) y`. With
    `squared`, FP is `Σ (p - y)²` over the pixels where `p > y`, and FN is that over the others. At
    the default `alpha` and `beta` this is V-Net's loss,
    `1 - 2 (Σ p y + smooth) / (Σ p² + Σ y² + 2 smooth)`.

    Args:
        predictions: logits or probabilities, of shape `(batch, ..., classes)`.
        targets: one-hot or soft labels, in the same shape, or integer class indices, in that shape
            without the class axis. An index outside the classes gives NaN, unless it is masked.
            With one class, they are labels from 0 to 1, and either input may lack that axis.
        class_weights: multiplies each class's loss.
        smooth: added to the denominator, 0 or more.
        alpha: the weight of false positives, 0 or more.
        beta: the weight of false negatives, 0 or more.
        apply_softmax: whether `predictions` are logits. One class takes a sigmoid. Probabilities
            must sum to 1 over several classes, to within 1/64.
        reduction: `"none"`, `"sum"` or `"mean"`. As in optax, it is over the classes, not the
            examples. `"mean_over_count"` is the same as `"mean"`.
        ignore_background: leaves out class 0, if there are several.
        axis: the axis or axes of `predictions` to count over. `None` means all but the batch and
            the classes.
        squared: squares the errors, so that the loss is least where `p = y`. Otherwise soft targets
            pull the probabilities to 0 or 1.
        class_axis: the axis of the classes, such as 1 for `(batch, classes, height, width)`.
        where: which pixels count. It broadcasts to the inputs' shape without a class axis.
        weights: multiplies each example's loss.
        implementation: `"mosaic"` (GPU kernel), `"xla"` (plain JAX), or `None` for the faster.

    Returns:
        One loss for each example, and with `reduction="none"` for each class too, on the last axis.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> logits, targets = jnp.zeros((1, 2, 2)), jnp.array([[[1, 0], [0, 1]]])
        >>> print(f"{gpulosses.dice_loss(logits, targets, smooth=0.0)[0]:.3f}")
        0.500
        >>> label_map = jnp.array([[0, 1]])
        >>> print(f"{gpulosses.dice_loss(logits, label_map, smooth=0.0, squared=True)[0]:.3f}")
        0.333

    References:
        Milletari et al., *V-Net: Fully Convolutional Neural Networks for Volumetric Medical Image
        Segmentation*, 2016. <https://arxiv.org/abs/1606.04797>
    """
    if not apply_softmax and not is_traced(predictions) and where is None:
        p = as_real_array("predictions", predictions)
        has_classes = p.ndim >= max(1, jnp.asarray(targets).ndim)
        # optax raises here, which costs a wait for the device. A traced call gets NaN.
        with jax.ensure_compile_time_eval():
            if has_classes and not_normalised(p, class_position(class_axis, p.shape)).any():
                raise ValueError(
                    "With `apply_softmax=False`, `predictions` must be valid probability "
                    f"distributions, which sum to 1 over `class_axis={class_axis}`."
                )
    options = class_weights, smooth, alpha, beta, apply_softmax, ignore_background, axis
    aggregation = Aggregation(where, weights, reduction)
    return _dice_loss(
        predictions, targets, *options, squared, class_axis, aggregation, implementation
    )


@compiled("apply_sigmoid", "squared", smooth=NON_NEGATIVE)
def binary_dice_loss(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    smooth: ArrayLike = 1.0,
    apply_sigmoid: bool = True,
    squared: bool = False,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
) -> Array:
    """The Dice loss for segmentation with one class.

    This is `dice_loss` for one class: `(FP + FN) / (2 TP + FP + FN + 2 smooth)`, in soft counts of
    false positives, false negatives and true positives.

    Args:
        predictions: logits or probabilities, of shape `(batch, ...)`. A last axis of length 1 is
            taken for the class axis.
        targets: labels from 0 to 1, in the same shape. Either input may lack the class axis.
        smooth: keeps the denominator away from 0. It must be 0 or more.
        apply_sigmoid: whether `predictions` are logits.
        squared: gives V-Net's loss, `Σ (p - y)² / (Σ p² + Σ y² + 2 smooth)` for probabilities p and
            targets y, which is least where `p = y`. Otherwise soft targets pull p to 0 or 1.
        where: which pixels count. It broadcasts to the inputs' shape without a class axis.
        weights: multiplies each loss. It broadcasts to the unreduced losses.
        reduction: `"none"`, `"sum"`, `"mean"` over the unmasked weight, or `"mean_over_count"`,
            which ignores the weights in its denominator and so suits those of both signs.
        axis_name: inside `jax.shard_map`, the mesh axis that a sum or mean also covers.

    Returns:
        One loss for each example, or a scalar if reduced.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> logits, targets = jnp.zeros((1, 4)), jnp.array([[1, 1, 0, 0]])
        >>> print(f"{gpulosses.binary_dice_loss(logits, targets, smooth=0.0)[0]:.3f}")
        0.500

    References:
        Milletari et al., *V-Net: Fully Convolutional Neural Networks for Volumetric Medical Image
        Segmentation*, 2016. <https://arxiv.org/abs/1606.04797>
    """
    x, y = as_real_array("predictions", predictions), as_real_array("targets", targets)
    if x.ndim == y.ndim and x.shape[-1:] != (1,):
        x, y = x[..., None], y[..., None]
    x, y = with_class_axis(x, y, -1), with_class_axis(y, x, -1)
    check_same_shape(predictions=x, targets=y)  # `dice_loss` would also take class indices.
    losses = dice_loss(
        x, y, smooth=smooth, apply_softmax=apply_sigmoid, squared=squared, where=where
    )
    if where is not None:
        # A negative or NaN entry is true here, so its example keeps the NaN that it has been given.
        pixels = fit_to("where", where, x.shape[:-1], bool)
        where = pixels.any(axis=tuple(range(1, pixels.ndim)))
    return Reducer(losses, Aggregation(where, weights, reduction, axis_name)).reduce(losses)


@compiled("apply_softmax", "ignore_background", "class_axis", smooth=NON_NEGATIVE)
def multiclass_generalized_dice_loss(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    smooth: ArrayLike = 1.0,
    apply_softmax: bool = True,
    ignore_background: bool = False,
    class_axis: int = -1,
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Array:
    """The mean Dice loss, with more weight on rare classes.

    This is the mean of `dice_loss` over the examples. A class weighs `1 / (n² + 1e-7)`, where n is
    the sum of its targets over the whole batch, and the weights are scaled to a mean of 1. A
    class that is absent from the batch, with n² below 1e-7, weighs as much as the rarest one that
    is present.

    Args:
        predictions: logits or probabilities, of shape `(batch, ..., classes)`.
        targets: one-hot or soft labels, in the same shape, or integer class indices, in that shape
            without the class axis. An index outside the classes gives NaN.
        smooth: added to the denominator of `dice_loss`, 0 or more.
        apply_softmax: whether `predictions` are logits. One class takes a sigmoid. Probabilities
            must sum to 1 over several classes, to within 1/64.
        ignore_background: leaves out class 0, if there are several.
        class_axis: the axis of the classes, such as 1 for `(batch, classes, height, width)`.
        axis_name: inside `jax.shard_map`, the mesh axis over which the batch is sharded. Each
            device must hold whole examples.
        implementation: `"mosaic"` (GPU kernel), `"xla"` (plain JAX), or `None` for the faster.

    Returns:
        The loss, a scalar.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> logits, targets = jnp.zeros((1, 3, 2)), jnp.array([[[1, 0], [1, 0], [0, 1]]])
        >>> print(f"{gpulosses.multiclass_generalized_dice_loss(logits, targets, smooth=0.0):.3f}")
        0.566

    References:
        Sudre et al., *Generalised Dice overlap as a deep learning loss function for highly
        unbalanced segmentations*, 2017. <https://arxiv.org/abs/1707.03237>
    """
    _, y = classes_last(predictions, targets, class_axis)
    sizes = sum_across(jnp.sum(y, axis=tuple(range(y.ndim - 1))), axis_name)
    squares = jnp.square(sizes)
    is_absent = squares < _SIZE_EPSILON
    rarest = jnp.min(jnp.where(is_absent, jnp.max(squares), squares))
    class_weights = 1 / (jnp.where(is_absent, rarest, squares) + _SIZE_EPSILON)
    losses = dice_loss(
        predictions,
        targets,
        class_weights=class_weights / jnp.mean(class_weights),
        smooth=smooth,
        apply_softmax=apply_softmax,
        ignore_background=ignore_background,
        class_axis=class_axis,
        implementation=implementation,
    )
    return Reducer(losses, Aggregation(None, None, "mean", axis_name)).reduce(losses)


@compiled(
    "apply_softmax",
    "ignore_background",
    "squared",
    "class_axis",
    smooth=NON_NEGATIVE,
    alpha=NON_NEGATIVE,
    beta=NON_NEGATIVE,
)
def _dice_loss(
    predictions: ArrayLike,
    targets: ArrayLike,
    class_weights: ArrayLike | None,
    smooth: ArrayLike,
    alpha: ArrayLike,
    beta: ArrayLike,
    apply_softmax: bool,
    ignore_background: bool,
    axis: Axis,
    squared: bool,
    class_axis: int,
    aggregation: Aggregation,
    implementation: Implementation,
) -> Array:
    reduction = aggregation.reduction  # As in optax, it is over the classes.
    check_option("reduction", reduction, REDUCTIONS)
    x, _ = classes_last(predictions, targets, class_axis)
    axes = counted_axes(axis, class_axis, x.shape)
    counter = Counter(class_axis % x.ndim, axes, apply_softmax, squared, implementation)
    pixels, per_class = Reducer(row_template(x), Aggregation(aggregation.where)), jnp.sum(x, axes)
    arrays = [as_real_array("predictions", predictions), as_real_array("targets", targets)]
    arrays += [fit_like(per_class, "alpha", alpha), fit_like(per_class, "beta", beta)]
    if aggregation.where is not None:
        arrays.append(broadcast_like(as_real_array("where", aggregation.where), pixels.ones))

    factors = fit_like(per_class, "class_weights", 1 if class_weights is None else class_weights)
    if aggregation.weights is not None:
        weights = fit_to("weights", aggregation.weights, per_class.shape[:-1], x.dtype)
        has_pixels = jnp.any(jnp.broadcast_to(pixels.kept_or_all()[..., None], x.shape), axes)
        factors *= jnp.where(has_pixels, weights[..., None], 0)
    options, num_classes = [fit_like(per_class, "smooth", smooth), factors], x.shape[-1]
    first_class = int(ignore_background and num_classes > 1)

    def finish(tp: Array, errors: Array, smooth: Array, factors: Array) -> Array:
        losses = _share(errors, tp + smooth) * factors
        if reduction == "none":
            return losses[..., first_class:]
        if first_class:  # A kernel cannot slice a row.
            classes = lax.broadcasted_iota(jnp.int32, losses.shape, losses.ndim - 1)
            losses = jnp.where(classes < first_class, 0, losses)
        return jnp.sum(losses, axis=-1) / (1 if reduction == "sum" else num_classes - first_class)

    if counter.may_use_kernel(x, reduction != "none", *arrays):
        is_weighted = class_weights is not None or aggregation.weights is not None
        are_uniform = [*(jnp.size(z) == 1 for z in (alpha, beta, smooth)), not is_weighted]
        return counter.losses_in_kernel(finish, options, are_uniform, *arrays)
    return finish(*counter.in_xla(*arrays), *options)


def _share_derivative(part: Array, rest: Array) -> Array:
    return divide_or_zero(_share(rest, part), part + rest)


@with_derivatives(_share_derivative, lambda part, rest: -_share_derivative(rest, part))
def _share(part: Array, rest: Array) -> Array:
    """`part / (part + rest)`. The quotient rule would cancel near 1, and square a tiny total."""
    return jnp.where(part == jnp.inf, 1, divide_or_zero(part, part + rest))
