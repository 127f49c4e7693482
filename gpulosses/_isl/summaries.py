"""What ISL needs to know about each entry of a sample, in few kernels."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from gpulosses._core.compat import materialize
from gpulosses._core.numerics import ceil_div
from gpulosses._isl.gaps import clip_to_finite

PerEntry = Float[Array, " dim"]

_SAMPLES_FOR_CENTRE = 9
# On a GPU, XLA gives one block all the rows of 32 columns, so a tall array leaves the card idle.
_MAX_ROWS_PER_BLOCK, _ROWS_PER_GROUP = 1024, 128


class Summary(NamedTuple):
    """The extremes are NaN if the entry ever is. `zero_share` is that of exact zeros."""

    lowest: PerEntry
    highest: PerEntry
    zero_share: PerEntry


def summarize(samples: Float[Array, "N dim"]) -> Summary:
    # XLA would fuse an array's other users into its reduction, which is then several times slower.
    x, to_count = materialize([lax.stop_gradient(samples)] * 2)

    def reduce(function: Callable[..., Array], terms: Array, padding: float) -> PerEntry:
        # Without `materialize`, XLA may fuse a reduction into a user that has few threads.
        if len(x) > _MAX_ROWS_PER_BLOCK:
            terms = jnp.pad(
                terms, ((0, -len(x) % _ROWS_PER_GROUP), (0, 0)), constant_values=padding
            )
            terms = materialize(function(terms.reshape(-1, _ROWS_PER_GROUP, x.shape[1]), axis=1))
        return materialize(function(terms, axis=0))

    zeros = len(x) - reduce(jnp.sum, one_unless_zero(jnp.abs(to_count)), 0)
    return Summary(reduce(jnp.min, x, jnp.inf), reduce(jnp.max, x, -jnp.inf), zeros / len(x))


def one_unless_zero(sizes: Array) -> Array:
    """A float, as XLA would write out booleans and convert them before it counted them."""
    return jnp.minimum(sizes * (1 / jnp.finfo(sizes.dtype).tiny), 1)


def centre_of(real: Float[Array, "N dim"]) -> PerEntry:
    """What to subtract, as a common offset would not survive low-precision products.

    It is a median, which unlike the mean stays among the samples if one is an outlier.
    """
    few = list(lax.stop_gradient(real[:: ceil_div(len(real), _SAMPLES_FOR_CENTRE)]))
    # A selection sort as far as the middle, which is one kernel with the slice.
    for i in range(len(few) // 2 + 1):
        for j in range(i + 1, len(few)):
            few[i], few[j] = lax.min(few[i], few[j]), lax.max(few[i], few[j])
    middle = few[len(few) // 2]
    return materialize(jnp.where(jnp.isfinite(middle), clip_to_finite(middle), 0))
