"""Sums over a part of a row of similarities, and how the parts' sums are combined."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from gpulosses._core import collectives
from gpulosses._core.autodiff import with_derivatives
from gpulosses._core.numerics import zero_where_infinite


class ExpSums(NamedTuple):
    """Sums of `exp(rate * (s - top))` over similarities s, of which `top` is the largest.

    The rate is applied last, so that a logit never has to be finite. `top` has no derivative.
    """

    top: Array
    sums: tuple[Array, ...]

    def relative_to(self, top: Array, rate: Array) -> tuple[Array, ...]:
        factor = decay(self.top - top, rate)
        return tuple(x * factor for x in self.sums)


def largest(similarities: Array) -> Array:
    """It is finite even if all are -inf, so that they can have it subtracted."""
    return jnp.max(lax.stop_gradient(similarities), initial=jnp.finfo(similarities.dtype).min)


def exp_sum(similarities: Array, rate: Array) -> ExpSums:
    top = largest(similarities)
    return ExpSums(top, (jnp.sum(decay(similarities - top, rate)),))


def decay(gap: Array, rate: Array) -> Array:
    """`exp(rate * gap)`, for a gap of at most 0. A gap of -inf gives 0, even at a rate of 0."""
    return _decay(gap, jnp.broadcast_to(rate, gap.shape))


def _by_gap(gap: Array, rate: Array) -> Array:
    return rate * _decay(gap, rate)


def _by_rate(gap: Array, rate: Array) -> Array:
    return zero_where_infinite(gap) * _decay(gap, rate)


@with_derivatives(_by_gap, _by_rate)
def _decay(gap: Array, rate: Array) -> Array:
    limits = jnp.finfo(gap.dtype)
    return jnp.exp2(
        gap * jnp.minimum(jnp.maximum(rate * math.log2(math.e), limits.tiny), limits.max)
    )


def merged(parts: PyTree, rate: Array) -> PyTree:
    """Of `ExpSums` and plain sums, whose parts lie along the first axis."""
    top, total = (functools.partial(f, axis=0) for f in (jnp.max, jnp.sum))
    return _merged(parts, rate, top, total)


def merged_across(parts: PyTree, rate: Array, axis_name: collectives.AxisName) -> PyTree:
    """Likewise, where each device has one part."""
    if axis_name is None:
        return parts
    top, total = (functools.partial(f, axis_name=axis_name) for f in (lax.pmax, lax.psum))
    return _merged(parts, rate, top, total)


def empty_like(sums: PyTree) -> PyTree:
    """The sums of no terms."""

    def empty(x: Any) -> Any:
        zeros = jax.tree.map(jnp.zeros_like, x)
        return zeros._replace(top=zeros.top + jnp.finfo(x.top.dtype).min) if _is_exp(x) else zeros

    return jax.tree.map(empty, sums, is_leaf=_is_exp)


def _merged(parts: PyTree, rate: Array, top_of: Callable, total_of: Callable) -> PyTree:
    def merge(x: Any) -> Any:
        if not _is_exp(x):
            return total_of(x)
        top = top_of(lax.stop_gradient(x.top))
        sums = x.relative_to(jnp.broadcast_to(top, x.top.shape), rate)
        return ExpSums(top, tuple(map(total_of, sums)))

    return jax.tree.map(merge, parts, is_leaf=_is_exp)


def _is_exp(x: Any) -> bool:
    return isinstance(x, ExpSums)
