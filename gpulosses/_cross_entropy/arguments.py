"""The options that the loss on logits and the loss on features share."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from gpulosses._core import collectives
from gpulosses._core.arguments import fit_like
from gpulosses._core.axes import as_class_weights
from gpulosses._core.jit import FRACTION, NON_NEGATIVE, POSITIVE
from gpulosses._core.numerics import power_of_two_near
from gpulosses._core.reduction import Reducer
from gpulosses._core.sharding import gathered, look_up
from gpulosses._cross_entropy.reference import Options

OPTION_RANGES = {
    "class_weights": NON_NEGATIVE,
    "label_smoothing": FRACTION._replace(static=[0]),
    "soft_cap": POSITIVE,
    "z_loss": NON_NEGATIVE._replace(static=[0]),
}


def unless_zero(option: ArrayLike | None) -> ArrayLike | None:
    return None if isinstance(option, int | float) and option == 0 else option


def fit_options(
    reducer: Reducer,
    labels: Array,
    num_classes: int,
    given: dict[str, ArrayLike | None],
    class_axis_name: collectives.AxisName = None,
) -> tuple[Options, Array | None]:
    """Each row's options, and the class weights if smoothing needs them all.

    Class weights also change the weights of `reducer`. `num_classes` is this device's.
    """
    named = {name: unless_zero(given[name]) for name in ("label_smoothing", "z_loss")}
    smoothing, z_loss = (x if x is None else fit_like(reducer.ones, k, x) for k, x in named.items())
    if given["class_weights"] is None:
        return Options(smoothing, z_loss), None
    class_weights = as_class_weights(given["class_weights"], num_classes, reducer.ones.dtype)
    whole = collectives.from_parts(gathered(class_weights), class_axis_name)
    if smoothing is None:
        reducer.weigh(look_up(whole, labels))
        return Options(smoothing, z_loss), None
    # The head gets weights near 1, which a float16 gradient needs, and the reducer their size.
    size = power_of_two_near(jnp.where(jnp.any(whole != 0), jnp.max(whole), 1))
    label_weight = look_up(whole / size, labels)
    reducer.weigh(reducer.ones * size, counts=label_weight)
    return Options(smoothing, z_loss, label_weight), class_weights / size


def smoothed_over(
    class_mask: Array, options: Options, per_class: Array | None, axis_name: collectives.AxisName
) -> tuple[Options, Array | None]:
    """What `fit_options` gave, with the smoothing spread over the unmasked classes alone."""
    if options.smoothing is None:
        return options, per_class
    ones, kept = (
        jnp.ones_like(options.smoothing),
        class_mask.astype(bool).astype(options.smoothing.dtype),
    )
    count = jnp.maximum(collectives.sum_across(jnp.sum(kept), axis_name), 1)
    options = options._replace(spread=ones * (len(kept) * collectives.count(axis_name) / count))
    if per_class is None:
        return options._replace(label_weight=ones), kept
    return options, per_class * kept
