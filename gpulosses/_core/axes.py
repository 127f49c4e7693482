"""Moves the axes that a loss sums over, of classes or features, into one last axis."""

import math

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from gpulosses._core import broadcasts
from gpulosses._core.arguments import (
    as_floats,
    as_integers,
    as_real_array,
    bad_in_mask,
    fit_like,
    fit_to,
)
from gpulosses._core.reduction import Aggregation, Reducer
from gpulosses._core.sharding import row_template

Axis = int | tuple[int, ...] | None


def axes_of(axis: Axis, shape: tuple[int, ...]) -> tuple[int, ...]:
    rank = len(shape)
    given = tuple(range(rank)) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    axes = tuple(a % rank for a in given if -rank <= a < rank)
    if len(set(axes)) != len(given):
        raise ValueError(f"`axis={axis}` does not name distinct axes of an input of shape {shape}.")
    return axes


def as_vectors(axis: Axis, **named: ArrayLike) -> list[Array]:
    """`as_floats`, for inputs that may broadcast over examples but not along a single `axis`."""
    arrays = as_floats(**named)
    full = arrays[0].shape
    axes = axes_of(axis, full)
    for name, value in named.items():
        shape = jnp.asarray(value).shape
        if len(axes) == 1 and ((1,) * len(full) + shape)[axes[0] - len(full)] != full[axes[0]]:
            raise ValueError(
                f"`{name}` has shape {shape}, and would be repeated along axis {axis} of shape "
                f"{full}. Give it every entry of that axis; make class indices one-hot."
            )
        if axes == (len(full) - 1,):
            broadcasts.warn_if_ambiguous(name, shape[:-1], full[:-1], row=full[-1:])
    return arrays


def as_class_weights(class_weights: ArrayLike, num_classes: int, dtype: jnp.dtype) -> Array:
    array = as_real_array("class_weights", class_weights)
    if array.shape != (num_classes,):
        raise ValueError(
            f"`class_weights` has shape {array.shape}, but there are {num_classes} classes. Give "
            "it one flat axis, with an entry for each. To weigh examples, pass `weights`."
        )
    return array.astype(dtype)


def to_last(x: Array, axis: Axis) -> Array:
    axes = axes_of(axis, x.shape)
    others = tuple(a for a in range(x.ndim) if a not in axes)
    size = math.prod(x.shape[a] for a in axes)
    return x.transpose(others + axes).reshape(*(x.shape[a] for a in others), size)


class RowReducer(Reducer):
    """A `Reducer` of examples that are rows of an array, whose single entries `where` can mask.

    A row with no entry left counts as masked.

    Args:
        template: an input, in the user's layout.
        axis: the axes of a row.
        aggregation: its `where` broadcasts to the template, and its `weights` to the rows.
        keep: a further mask, of whole rows.

    Attributes:
        entries: which entries count, in rows, or `None` for all.
        masks_entries: whether that can vary along a row.
        is_contiguous: whether a row's entries are adjacent in the user's layout.
    """

    def __init__(
        self, template: Array, axis: Axis, aggregation: Aggregation, keep: Array | None = None
    ) -> None:
        self._axis, self.entries, where = axis, None, aggregation.where
        axes, self.masks_entries = axes_of(axis, template.shape), False
        self.is_contiguous = axes == tuple(range(template.ndim - len(axes), template.ndim))
        if where is not None:
            self.entries = to_last(fit_to("where", where, template.shape, bool), axis)
            # Reduce before broadcasting, or a mask of whole rows would be read once for each entry.
            given = to_last(jnp.array(where, ndmin=template.ndim), axis)
            self.masks_entries = given.shape[-1] != 1
            occupied = jnp.broadcast_to(given.astype(bool).any(-1), self.entries.shape[:-1])
            keep = occupied if keep is None else keep & occupied
            if (bad := bad_in_mask(given)) is not None:
                # A row with a bad entry gets a bad entry of its own, in the mask of rows.
                keep = jnp.where(
                    keep & jnp.broadcast_to(bad.any(-1), keep.shape), -1, keep.astype(int)
                )
        super().__init__(row_template(to_last(template, axis)), aggregation.with_where(keep))

    def rows(self, x: Array) -> Array:
        """An input as rows, unmasked."""
        return to_last(x, self._axis)

    def take(self, x: Array, fill: float = 0) -> Array:
        """An input as rows, with `fill` for its masked entries and 0 throughout masked rows."""
        return self.mask(self.fill(self.rows(x), fill))

    def fill(self, rows: Array, value: float = 0) -> Array:
        """Puts `value` in the masked entries of an array that is already in rows."""
        return rows if self.entries is None else jnp.where(self.entries, rows, value)


def entry_mask(where: ArrayLike | None, template: Array, axis: Axis) -> Array | None:
    """Reads a `where` of lower rank than the input as a mask of examples, as optax does."""
    if where is None:
        return None
    if jnp.asarray(where).ndim >= template.ndim:
        return jnp.asarray(where)
    mask = fit_to("where", where, to_last(template, axis).shape[:-1])
    return jnp.expand_dims(mask, axes_of(axis, template.shape))


def labelled_rows(
    name: str,
    scores: Array,
    labels: ArrayLike,
    axis: Axis,
    aggregation: Aggregation,
    ignore_index: ArrayLike | None = None,
) -> tuple[RowReducer, Array, Array]:
    """The rows' reducer, their labels, and which labels are out of range. Those become 0."""
    labels = as_integers("labels", labels)
    by_row = to_last(scores, axis)
    given = labels.shape
    labels = fit_like(row_template(by_row).astype(labels.dtype), "labels", labels)
    if math.prod(given) != labels.size and labels.size != 0:
        broadcasts.warn(
            f"`labels` has shape {given}, and is repeated over examples of shape {labels.shape}. "
            "Give each example its own label. To repeat labels on purpose, use `jnp.broadcast_to`."
        )
    keep = None
    if ignore_index is not None:
        ignored = as_integers("ignore_index", ignore_index)
        if ignored.size != 1:
            raise ValueError(
                f"`ignore_index` must be one label, but has shape {ignored.shape}. To ignore "
                "several, pass `where=~jnp.isin(labels, ignored)`."
            )
        keep = labels != ignored.reshape(())
    where = entry_mask(aggregation.where, scores, axis)
    reducer = RowReducer(scores, axis, aggregation.with_where(where), keep)
    if by_row.shape[-1] == 0:
        raise ValueError(f"`{name}` has shape {scores.shape}: it is empty, with no class to pick.")
    labels = reducer.mask(labels)
    outside = (labels < 0) | (labels >= by_row.shape[-1])
    return reducer, jnp.where(outside, 0, labels), outside
