"""Softmax cross-entropy of logits against the index of one class."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from gpulosses._categorical.cross_entropy_rows import (
    SKIPPED,
    Evaluator,
    Options,
    plain_losses,
)
from gpulosses._core.axes import Axis, axes_of, entry_mask, labelled_rows, to_last
from gpulosses._core.derivatives import custom_jvp, moving, vary_with
from gpulosses._core.devices import AxisName
from gpulosses._core.dispatch import Implementation, cannot_run
from gpulosses._core.entry import FRACTION, NON_NEGATIVE, compiled
from gpulosses._core.examples import Reduction
from gpulosses._core.inputs import as_floats, as_real_array, fit, like
from gpulosses._core.numerics import poison, times
from gpulosses._core.row_statistics import PerRow
from gpulosses._core.softmax import Logits


def softmax_cross_entropy_with_integer_labels(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    ignore_index: ArrayLike | None = None,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Array:
    """`-log softmax(logits)[label]`. A label outside the classes gives NaN.

    Args:
        logits: with the classes on `axis`.
        labels: class indices, in the logits' shape without `axis`.
        axis: several axes are flattened into one, in the order given.
        where: masks classes if it has the logits' rank, and examples if it has less. A label on a
            masked class gives inf.
        ignore_index: masks the examples that have this label.
        label_smoothing: the share of the label that is spread over all unmasked classes.
        z_loss: adds this times `logsumexp(logits)²`.
        weights: what each example's loss is multiplied by.
        reduction: `"none"`, `"sum"`, or `"mean"`, which divides by the unmasked weight.
        axis_name: inside `jax.shard_map`, the axis of devices that a sum or mean also covers.
        implementation: `"xla"`, `"mosaic"`, or `None` for the fastest that can run.

    Examples:
        >>> import gpulosses
        >>> loss = gpulosses.softmax_cross_entropy_with_integer_labels
        >>> mean = loss([[1e8, 1e8], [0, 1]], [0, -100], ignore_index=-100, reduction="mean")
        >>> print(f"{mean:.6f}")
        0.693147
    """
    if isinstance(axis, tuple | list):
        # Outside `jit`, so that where the axes were cannot change the order of an eager sum.
        axis, logits = tuple(axis), as_real_array("logits", logits)
        if (where := entry_mask(where, logits, axis)) is not None:
            where = to_last(fit("where", where, logits.shape, bool), axis)
        axis, logits = -1, to_last(logits, axis)
    extras = unless_zero(label_smoothing), unless_zero(z_loss)
    return _cross_entropy(
        logits,
        labels,
        axis,
        where,
        ignore_index,
        *extras,
        weights,
        reduction,
        axis_name,
        implementation,
    )


def unless_zero(option: ArrayLike) -> ArrayLike | None:
    return None if isinstance(option, int | float) and option == 0 else option


def fit_options(losses: PerRow, smoothing: ArrayLike | None, z_loss: ArrayLike | None) -> Options:
    named = {"label_smoothing": smoothing, "z_loss": z_loss}
    return Options(*(x if x is None else like(losses, k, x) for k, x in named.items()))


@compiled(
    label_smoothing=FRACTION._replace(poisons_gradient=False),
    z_loss=NON_NEGATIVE._replace(poisons_gradient=False),
)
def _cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: Axis,
    where: ArrayLike | None,
    ignore_index: ArrayLike | None,
    label_smoothing: ArrayLike | None,
    z_loss: ArrayLike | None,
    weights: ArrayLike | None,
    reduction: Reduction,
    axis_name: AxisName,
    implementation: Implementation,
) -> Array:
    given, [x] = as_real_array("logits", logits), as_floats(logits=logits)
    rows, labels, bad = labelled_rows(
        "logits", x, labels, axis, where, weights, reduction, axis_name, ignore_index
    )
    options = fit_options(rows.ones, label_smoothing, z_loss)
    for option, allowed in (label_smoothing, FRACTION), (z_loss, NON_NEGATIVE):
        if option is not None:
            bad |= allowed.excludes(jnp.asarray(option), axis_name)

    mask = entry_mask(where, x, axis)
    if mask is not None and any(mask.shape[a] > 1 for a in axes_of(axis, x.shape)):
        if implementation == "mosaic":
            raise cannot_run("the kernel takes masks of examples, but not of classes")
        x = poison(rows.take(x, -jnp.inf), bad[..., None])
        return rows.reduce(plain_losses(x, labels, options, rows.entries))

    logits = to_last(given if jnp.issubdtype(given.dtype, jnp.floating) else x, axis)
    labels = rows.hide(labels, SKIPPED)
    one_pass = Evaluator(implementation, logits.dtype, in_one_pass=True)
    # A float16 gradient would underflow in the kernel, before the caller's loss scale reached it.
    if (
        reduction != "none"
        and logits.dtype != jnp.float16
        and one_pass.may_use_kernel(logits, x.dtype)
    ):
        return rows.reduce_with(
            lambda scales: scaled_losses(one_pass, logits, labels, poison(scales, bad), options)
        )
    two_passes = Evaluator(implementation, x.dtype, in_one_pass=False)
    return rows.reduce(scaled_losses(two_passes, logits, labels, poison(rows.ones, bad), options))


def scaled_losses(
    evaluator: Evaluator, logits: Logits, labels: Array, scales: PerRow, options: Options
) -> Array:
    """Each row's loss times its scale, and summed if the gradient comes in the same pass."""

    def total(x: PerRow) -> Array:
        return jnp.sum(x) if evaluator.in_one_pass else x

    @custom_jvp
    def function(logits: Logits, labels: Array, scales: PerRow, options: Options) -> Array:
        value_only = dataclasses.replace(evaluator, in_one_pass=False)
        return total(times(scales, value_only(logits, labels, scales, options).losses))

    def jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
        (_, labels, scales, _), (d_logits, _, d_scales, d_options) = primals, tangents
        losses, option_slopes, gradient = evaluator(*primals)
        slopes = [losses, *(scales * slope for slope in jax.tree.leaves(option_slopes))]
        moved = moving([d_scales, *(tangent for tangent in d_options if tangent is not None)])
        terms = [slopes[index] * tangent for index, tangent in moved.items()]
        if moving([d_logits]):
            products = gradient.astype(losses.dtype) * d_logits.astype(losses.dtype)
            terms.append(jnp.sum(products, axis=-1))
        change = _masked(vary_with(labels, losses) != SKIPPED, sum(terms[1:], terms[0]))
        return total(times(scales, losses)), total(change)

    function.defjvp(jvp, symbolic_zeros=True)
    return function(
        vary_with(logits, labels, scales, *jax.tree.leaves(options)), labels, scales, options
    )


def _masked(kept: Array, change: PerRow) -> PerRow:
    """`where(kept, change, 0)`, for a change that is 0 times a tangent where it is not kept.

    Its transpose masks only what is not finite. XLA can then see that a constant cotangent of 1
    needs no further pass over the gradient. A solve is JAX's one way to give both directions.
    """
    return lax.custom_linear_solve(
        lambda x: x,
        change,
        solve=lambda _, x: jnp.where(kept, x, 0),
        transpose_solve=lambda _, x: jnp.where(kept | jnp.isfinite(x), x, 0),
    )
