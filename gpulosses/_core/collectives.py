"""Collectives along the mesh axis that `axis_name` names. With `None`, there is one device."""

from collections.abc import Hashable
from typing import TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

T = TypeVar("T")
AxisName = Hashable | tuple[Hashable, ...] | None


def count(axis_name: AxisName) -> int:
    return 1 if axis_name is None else lax.axis_size(axis_name)


def index(axis_name: AxisName) -> Int[Array, ""] | int:
    return 0 if axis_name is None else lax.axis_index(axis_name)


def sum_across(x: T, axis_name: AxisName) -> T:
    return x if axis_name is None else lax.psum(x, axis_name)


def max_across(x: Array, axis_name: AxisName) -> Array:
    """It has no derivative."""
    return x if axis_name is None else lax.pmax(x, axis_name)


def min_across(x: Array, axis_name: AxisName) -> Array:
    return x if axis_name is None else lax.pmin(x, axis_name)


def any_across(flags: Array, axis_name: AxisName) -> Bool[Array, ""]:
    return sum_across(jnp.any(flags).astype(jnp.int32), axis_name) > 0


def concatenated(x: Array, axis_name: AxisName, axis: int = 0) -> Array:
    return x if axis_name is None else lax.all_gather(x, axis_name, axis=axis, tiled=True)


def own_part(whole: Array, axis_name: AxisName, axis: int = 0) -> Array:
    """This device's share of an array that all of them hold."""
    if axis_name is None:
        return whole
    size = whole.shape[axis] // count(axis_name)
    return lax.dynamic_slice_in_dim(whole, index(axis_name) * size, size, axis)


def own_part_of_sum(whole: Array, axis_name: AxisName) -> Array:
    """`own_part` of `sum_across`, which sends each device no more than that."""
    return whole if axis_name is None else lax.psum_scatter(whole, axis_name, tiled=True)


def from_parts(part: Array, axis_name: AxisName) -> Array:
    """`concatenated`, for small arrays, by a sum: `shard_map` then knows it to be replicated."""
    if axis_name is None:
        return part
    whole = jnp.tile(jnp.zeros_like(part), (count(axis_name),) + (1,) * (part.ndim - 1))
    start = index(axis_name) * part.shape[0]
    return sum_across(lax.dynamic_update_slice_in_dim(whole, part, start, 0), axis_name)
