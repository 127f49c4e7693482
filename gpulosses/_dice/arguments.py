"""The shapes that the Dice losses take, brought into one form with the classes last."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike

from gpulosses._core.arguments import as_floats, as_integers, as_real_array, check_same_shape
from gpulosses._core.axes import Axis, axes_of
from gpulosses._core.compat import float_arange
from gpulosses._core.numerics import nan_where


def classes_last(predictions: ArrayLike, targets: ArrayLike, class_axis: int) -> list[Array]:
    """Both as floats of shape `(..., classes)`. XLA fuses the one-hot labels into their users."""
    x, y = as_real_array("predictions", predictions), as_real_array("targets", targets)
    position = class_position(class_axis, max(x.shape, y.shape, key=len))
    if x.ndim > y.ndim and x.shape[position] != 1:
        pixels = x.shape[:position] + x.shape[position + 1 :]
        if y.shape != pixels or jnp.issubdtype(y.dtype, jnp.floating):
            raise ValueError(
                f"`predictions` has shape {x.shape} and `targets` has shape {y.shape} and dtype "
                f"{y.dtype}. Give them one shape, or pass integer class indices of shape {pixels}. "
                f"The classes are taken to be on `class_axis={class_axis}`."
            )
        [x] = as_floats(predictions=jnp.moveaxis(x, position, -1))
        return as_floats(predictions=x, targets=_one_hot(as_integers("targets", y), x))
    if y.dtype == jnp.bfloat16:
        # XLA may skip the rounding of a teacher's softmax, and leave a target just over 1.
        y = lax.reduce_precision(y, exponent_bits=8, mantissa_bits=7)
    x, y = with_class_axis(x, y, position), with_class_axis(y, x, position)
    check_same_shape(predictions=x, targets=y)
    return [jnp.moveaxis(a, position, -1) for a in as_floats(predictions=x, targets=y)]


def _one_hot(labels: Array, x: Array) -> Array:
    """NaN for a label outside x's classes. XLA would store a comparison's booleans in memory."""
    is_outside = (labels < 0) | (labels >= x.shape[-1])
    classes = lax.broadcast_to_rank(float_arange(x.shape[-1], x.dtype), x.ndim)
    distances = nan_where(labels.astype(x.dtype), is_outside)[..., None] - classes
    return jnp.maximum(1 - jnp.abs(distances), 0)


def class_position(class_axis: int, shape: tuple[int, ...]) -> int:
    if not isinstance(class_axis, int | np.integer) or not -len(shape) <= class_axis < len(shape):
        raise ValueError(f"`class_axis={class_axis}` is not an axis of an input of shape {shape}.")
    return int(class_axis) % len(shape)


def with_class_axis(x: Array, other: Array, class_axis: int) -> Array:
    return jnp.expand_dims(x, class_axis) if x.ndim == other.ndim - 1 else x


def counted_axes(axis: Axis, class_axis: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Where the user's `axis` is, once the classes have been moved to the end."""
    if axis is None:
        return tuple(range(1, len(shape) - 1))
    order = sorted(range(len(shape)), key=lambda a: a == class_axis % len(shape))
    return tuple(map(order.index, axes_of(axis, shape)))
