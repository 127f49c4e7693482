"""Softmax cross-entropy of logits against the index of one class."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from gpulosses._categorical.heads import RowInputs, scaled_losses
from gpulosses._categorical.soft_cap import as_scalar_option
from gpulosses._core.arguments import as_floats, as_real_array, fit_like, fit_to, static_shape
from gpulosses._core.axes import Axis, RowReducer, entry_mask, labelled_rows, to_last
from gpulosses._core.dispatch import CannotRun, Implementation
from gpulosses._core.explanation import explained, record
from gpulosses._core.jit import compiled
from gpulosses._core.numerics import nan_where
from gpulosses._core.reduction import Aggregation, AxisName, Reduction
from gpulosses._core.row_losses import MASKS_ONLY_ROWS
from gpulosses._cross_entropy import reference
from gpulosses._cross_entropy.arguments import OPTION_RANGES, fit_options, unless_zero
from gpulosses._cross_entropy.backends import MAX_SHORT_ROW, Inputs, row_op
from gpulosses._cross_entropy.head import CrossEntropyHead


@explained
def softmax_cross_entropy_with_integer_labels(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    ignore_index: ArrayLike | None = None,
    class_weights: ArrayLike | None = None,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    soft_cap: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Array:
    """The cross-entropy of logits against the index of one class.

    The loss is `-log softmax(logits)[label]`. A label outside the classes gives NaN, unless it is
    masked.

    Args:
        logits: unnormalised log-probabilities, with the classes on `axis`.
        labels: class indices, in the logits' shape without `axis`.
        axis: the axis or axes of the classes. `None` means all. Several are flattened into one, in
            the order given.
        where: which classes count if it has the logits' rank, and which examples if it has less. A
            label on a masked class gives inf.
        ignore_index: masks the examples that have this label.
        class_weights: of shape `(classes,)`, 0 or more, as PyTorch's `weight`. A class's weight
            multiplies its `-log p` wherever that appears, under smoothing too, and the label's
            multiplies `z_loss`. `"mean"` then divides by the labels' total weight.
        label_smoothing: the share of the label, from 0 to 1, that is spread evenly over all
            unmasked classes.
        z_loss: adds this times `logsumexp(logits)²`. It must be 0 or more.
        soft_cap: a positive number. The logits first become `soft_cap * tanh(logits / soft_cap)`,
            so one of -inf no longer rules its class out. `where` does.
        weights: multiplies each loss. It broadcasts to the unreduced losses.
        reduction: `"none"`, `"sum"`, `"mean"` over the unmasked weight, or `"mean_over_count"`,
            which ignores the weights in its denominator and so suits those of both signs.
        axis_name: inside `jax.shard_map`, the mesh axis that a sum or mean also covers.
        implementation: `"mosaic"` (GPU kernel), `"xla"` (plain JAX), or `None` for the faster.

    Returns:
        One loss for each example, or a scalar if reduced.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> logits, labels = jnp.array([[1e8, 1e8], [0.0, 1.0]]), jnp.array([0, -100])
        >>> loss = gpulosses.softmax_cross_entropy_with_integer_labels
        >>> print(f"{loss(logits, labels, ignore_index=-100, reduction='mean'):.3f}")
        0.693
    """
    # The options travel in a dict, which `compiled` leaves alone, so its work is done here.
    options = {"label_smoothing": unless_zero(label_smoothing), "z_loss": unless_zero(z_loss)}
    options |= {"class_weights": class_weights, "soft_cap": soft_cap}
    for name, option in options.items():
        OPTION_RANGES[name].check(name, option)
    if isinstance(axis, tuple | list):
        # Flatten outside `jit`. Inside, XLA would order the sum by where the axes had been.
        axis, logits = tuple(axis), as_real_array("logits", logits)
        if (where := entry_mask(where, logits, axis)) is not None:
            where = to_last(fit_to("where", where, logits.shape), axis)
        axis, logits = -1, to_last(logits, axis)
    aggregation = Aggregation(where, weights, reduction, axis_name)
    return _cross_entropy(logits, labels, axis, aggregation, ignore_index, options, implementation)


@compiled()
def _cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: Axis,
    aggregation: Aggregation,
    ignore_index: ArrayLike | None,
    given_options: dict[str, ArrayLike | None],
    implementation: Implementation,
) -> Array:
    given, [x] = as_real_array("logits", logits), as_floats(logits=logits)
    reducer, labels, bad = labelled_rows("logits", x, labels, axis, aggregation, ignore_index)
    logits = to_last(given if jnp.issubdtype(given.dtype, jnp.floating) else x, axis)
    options, per_class = fit_options(reducer, labels, logits.shape[-1], given_options)
    if (cap := as_scalar_option("soft_cap", given_options["soft_cap"], x.dtype)) is not None:
        options = options._replace(soft_cap=fit_like(reducer.ones, "soft_cap", cap))
    # A bad option reaches the gradient through the rows' scales. Multiplying the result by NaN, as
    # `compiled` does, would cost another pass over a gradient that the kernel has already written.
    bad_option = jnp.zeros((), bool)
    for name, option in given_options.items():
        if option is not None:
            bad_option |= OPTION_RANGES[name].excludes(name, option, aggregation.axis_name)
    bad |= bad_option

    def scaled(scales: Array, store_as: jnp.dtype | None = None, expected: float = 1) -> Array:
        rows = RowInputs((labels, options), nan_where(scales, bad), reducer.kept_or_all())
        head = CrossEntropyHead(implementation)
        return scaled_losses(head, logits, rows, per_class, store_as, expected)

    if reducer.masks_entries:
        if implementation == "mosaic":
            raise CannotRun(MASKS_ONLY_ROWS)
        record("xla", MASKS_ONLY_ROWS)
        x = reducer.take(x, -jnp.inf) if cap is None else _take_capped(reducer, x, options)
        x = nan_where(x, bad[..., None])
        result = reducer.reduce(reference.losses(x, labels, options, per_class, reducer.entries))
    elif (
        # A wrong guess at the cotangent costs a pass, and long rows tend to be masked afterwards.
        (aggregation.reduction != "none" or static_shape(logits)[-1] <= MAX_SHORT_ROW)
        # A float16 gradient would underflow in the kernel, before a loss scale reached it.
        and logits.dtype != jnp.float16
        and row_op(
            Inputs(logits, labels, reducer.ones, options, per_class), implementation
        ).candidates(logits)
    ):
        weights = reducer.weights_or_ones()
        result = reducer.reduce_early(lambda scale, n: scaled(weights * scale, logits.dtype, n))
    else:
        result = reducer.reduce(scaled(reducer.ones))
    return result + nan_where(jnp.zeros((), x.dtype), bad_option)


def _take_capped(reducer: RowReducer, x: Array, options: reference.Options) -> Array:
    """Masks before the cap, to keep a NaN out of its derivative, and after, as it lifts -inf."""
    return reducer.mask(reducer.fill(options.capped(reducer.take(x)), -jnp.inf))
