"""What the sorting losses need to know about each entry of a sample, in few kernels."""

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
    """`zero_share` is that of exact zeros, or NaN if the entry ever is."""

    lowest: PerEntry
    highest: PerEntry
    zero_share: PerEntry


def summarize(samples: Float[Array, "N dim"]) -> Summary:
    x = lax.stop_gradient(samples)
    terms = [x, x, 1 - jnp.sign(jnp.abs(x))]
    identities = [jnp.asarray(value, x.dtype) for value in (jnp.inf, -jnp.inf, 0)]

    def combine(a: list[Array], b: list[Array]) -> list[Array]:
        return [lax.min(a[0], b[0]), lax.max(a[1], b[1]), a[2] + b[2]]

    # XLA would make a kernel of each reduction, or fuse one into a user that has few threads.
    def reduce(terms: list[Array]) -> list[Array]:
        return materialize(lax.reduce(terms, identities, combine, [terms[0].ndim - 2]))

    if len(x) > _MAX_ROWS_PER_BLOCK:
        padding = (0, -len(x) % _ROWS_PER_GROUP, 0), (0, 0, 0)
        padded = (lax.pad(*pair, padding) for pair in zip(terms, identities, strict=True))
        terms = reduce([term.reshape(-1, _ROWS_PER_GROUP, x.shape[1]) for term in padded])
    lowest, highest, zeros = reduce(terms)
    return Summary(lowest, highest, zeros / len(x))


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
