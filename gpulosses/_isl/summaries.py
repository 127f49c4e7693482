"""What ISL needs to know about each entry of a sample, in few kernels."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from gpulosses._core.compat import materialize
from gpulosses._core.fusion import MAX, MIN, SUM, Monoid, reduce_together
from gpulosses._core.numerics import ceil_div
from gpulosses._isl.gaps import clip_to_finite

PerEntry = Float[Array, " dim"]

_SAMPLES_FOR_CENTRE = 9
# On a GPU, XLA gives one block all the rows of 32 columns, so a tall array leaves the card idle.
# It is first reduced to about this many groups of rows.
_NUM_GROUPS, _MAX_ROWS_PER_GROUP = 64, 128


class Extremes(NamedTuple):
    """They are NaN if the entry ever is."""

    lowest: PerEntry
    highest: PerEntry


def extremes_of(*samples: Float[Array, "_ dim"]) -> list[Extremes]:
    # XLA would fuse an array's other users into its reduction, which is then several times slower.
    terms = [x for x in materialize(lax.stop_gradient(samples)) for _ in Extremes._fields]
    found = _reduce_rows([MIN, MAX] * len(samples), terms)
    return list(map(Extremes, found[::2], found[1::2]))


def zero_shares_of(*samples: Float[Array, "_ dim"]) -> list[PerEntry]:
    """The share of exact zeros."""
    terms = [one_unless_zero(jnp.abs(x)) for x in materialize(lax.stop_gradient(samples))]
    counts = _reduce_rows([SUM] * len(terms), terms)
    return [(len(x) - count) / len(x) for x, count in zip(samples, counts, strict=True)]


def _reduce_rows(monoids: Sequence[Monoid], terms: Sequence[Array]) -> list[PerEntry]:
    height, dim = max(map(len, terms)), terms[0].shape[1]
    size = min(ceil_div(height, _NUM_GROUPS), _MAX_ROWS_PER_GROUP)
    size = size if height > 2 * _NUM_GROUPS else 1
    terms = [
        jnp.pad(x, ((0, height + -height % size - len(x)), (0, 0)), constant_values=monoid.identity)
        for x, monoid in zip(terms, monoids, strict=True)
    ]
    # Without `materialize`, XLA may fuse a reduction into a user that has few threads.
    if size > 1:
        groups = [x.reshape(-1, size, dim) for x in terms]
        terms = materialize(reduce_together(monoids, groups, [1]))
    return materialize(reduce_together(monoids, terms, [0]))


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
