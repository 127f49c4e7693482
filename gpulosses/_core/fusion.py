"""Steers what XLA fuses on a GPU, to save passes over memory and launches."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from gpulosses._core.arguments import static_shape
from gpulosses._core.autodiff import straight_through, vary_together
from gpulosses._core.compat import block_cse, materialize

_FEW_ENTRIES, _SHORT_SUM = 2**14, 128


class Monoid(NamedTuple):
    """An operation on two arrays, the reduction by it, and the number that changes nothing."""

    combine: Callable[..., Array]
    reduce: Callable[..., Array]
    identity: float


SUM = Monoid(jnp.add, jnp.sum, 0)
MIN, MAX = Monoid(jnp.minimum, jnp.min, np.inf), Monoid(jnp.maximum, jnp.max, -np.inf)


def recomputed(x: Array, copy: int = 1) -> Array:
    """x, such that nothing computed from it is shared with x or with another `copy`.

    XLA writes a result with several users to memory, where computing it in each would be faster.
    On a CPU it would not be, so there this does nothing.
    """

    def hide(x: Array) -> Array:
        return functools.reduce(lambda x, _: block_cse(x), range(copy), x)

    value = lax.platform_dependent(lax.stop_gradient(x), cuda=hide, default=lambda x: x)
    return straight_through(x, value)


def sum_together(terms: Sequence[Array]) -> list[Array]:
    return reduce_together([SUM] * len(terms), terms, range(terms[0].ndim))


def reduce_together(
    monoids: Sequence[Monoid], terms: Sequence[Array], axes: Sequence[int]
) -> list[Array]:
    """Reduces each array by its monoid. They have one shape.

    On a GPU, separate reductions would each take a launch of their own.
    """

    def combine(first: list[Array], second: list[Array]) -> list[Array]:
        return [m.combine(a, b) for m, a, b in zip(monoids, first, second, strict=True)]

    def apart(*terms: Array) -> list[Array]:
        return [m.reduce(x, tuple(axes)) for m, x in zip(monoids, terms, strict=True)]

    def together(*terms: Array) -> list[Array]:
        starts = [np.array(m.identity, x.dtype) for m, x in zip(monoids, terms, strict=True)]
        return lax.reduce(list(terms), starts, combine, axes)

    return lax.platform_dependent(*vary_together(terms), cuda=together, default=apart)


def are_few(x: Array) -> bool:
    """Whether the time of a pass over x's entries is little more than that of its launch."""
    return math.prod(static_shape(x)) <= _FEW_ENTRIES


def stored_if_few(x: Array, axes: Sequence[int] | None = None) -> Array:
    """The terms x of sums over `axes`, which XLA on a GPU then writes to memory if they are few.

    A long sum of few terms is one block's work, so each thread would evaluate a fused formula many
    times in a row. Under `vmap` the terms need not be few, so there this does nothing.
    """
    length = math.prod(static_shape(x)[a] for a in (range(x.ndim) if axes is None else axes))
    if not are_few(x) or length <= _SHORT_SUM:
        return x
    store = jax.custom_batching.custom_vmap(
        lambda x: lax.platform_dependent(x, cuda=materialize, default=lambda x: x)
    )
    store.def_vmap(lambda _, is_batched, x: (x, is_batched[0]))
    return straight_through(x, store(lax.stop_gradient(x)))
