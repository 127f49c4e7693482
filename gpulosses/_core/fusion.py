"""Trades arithmetic for passes over memory, which XLA is slow to do on a GPU."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from gpulosses._core.autodiff import straight_through
from gpulosses._core.compat import block_cse


def recomputed(x: Array, copy: int = 1) -> Array:
    """x, such that nothing computed from it is shared with x or with another `copy`.

    XLA writes a result with several users to memory, where computing it in each would be faster.
    On a CPU it would not be, so there this does nothing.
    """

    def hide(x: Array) -> Array:
        return functools.reduce(lambda x, _: block_cse(x), range(copy), x)

    value = lax.platform_dependent(lax.stop_gradient(x), cuda=hide, default=lambda x: x)
    return straight_through(x, value)


def sum_together(terms: list[Array]) -> list[Array]:
    """The sum of each array. On a GPU, separate sums would each end with a launch of their own."""

    def add(first: list[Array], second: list[Array]) -> list[Array]:
        return list(map(jnp.add, first, second))

    def apart(*terms: Array) -> list[Array]:
        return list(map(jnp.sum, terms))

    def together(*terms: Array) -> list[Array]:
        zeros = [np.zeros((), x.dtype) for x in terms]
        return lax.reduce(list(terms), zeros, add, range(terms[0].ndim))

    return lax.platform_dependent(*terms, cuda=together, default=apart)
