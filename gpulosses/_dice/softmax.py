"""Each pixel's probabilities p and their complements 1 - p, both to their own relative precision.

`_categorical.softmax` suits a loss that sums over the classes. Dice sums over the pixels, so here
one pass finds two statistics of each pixel, and each later pass computes p afresh from those. XLA
would write a shared p to memory, so each use starts from its own `recomputed` copy of the logits.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from gpulosses._core.autodiff import straight_through
from gpulosses._core.compat import custom_jvp, materialize
from gpulosses._core.fusion import recomputed
from gpulosses._core.numerics import row_sum, sigmoid, sigmoid_derivative, subtraction_error
from gpulosses._core.sharding import spec_of

PerClass = Float[Array, "*pixels classes"]
PerPixel = Float[Array, "*pixels 1"]
Probabilities = tuple[PerClass, PerClass]  # p and 1 - p.
Link = Callable[[PerClass], Probabilities]  # Of the predictions, or of a copy of them.

# Up to here, one thread takes all of a pixel's classes. A reduction would give each its own thread.
_MAX_UNROLLED_CLASSES = 16


class Statistics(NamedTuple):
    """The largest logit, and the sum of `exp(logit - max_logit)` over the other classes."""

    max_logit: PerPixel
    sum_exp_others: PerPixel


def softmax_for(x: PerClass, is_contiguous: bool) -> Link:
    """`is_contiguous` says whether a pixel's classes are adjacent in memory."""
    x = lax.stop_gradient(x)
    is_sharded = spec_of(x)[-1] is not None  # Then it cannot be sliced.
    if is_sharded or not 0 < x.shape[-1] <= _MAX_UNROLLED_CLASSES:
        statistics = lax.platform_dependent(x, cuda=_in_one_pass, default=_in_two_passes)
        return functools.partial(_softmax, is_contiguous, statistics)
    if x.shape[-1] != 2:
        return functools.partial(_softmax, is_contiguous, _unrolled(x))
    # Two classes need no statistics, but XLA will not fuse a flip of adjacent ones into a sum.
    first_odds = materialize(_odds(x[..., :1], x[..., 1:])) if is_contiguous else None
    return functools.partial(_softmax_of_two, first_odds)


def _unrolled(x: PerClass) -> Statistics:
    logits = jnp.split(x, x.shape[-1], axis=-1)
    each = (Statistics(logit, jnp.zeros_like(logit)) for logit in logits)
    return materialize(functools.reduce(_merge, each))


def _in_one_pass(x: PerClass) -> Statistics:
    empty = Statistics._make(np.array([-np.inf, 0], x.dtype))
    reduced = lax.reduce(Statistics(x, jnp.zeros_like(x)), empty, _merge, [x.ndim - 1])
    return Statistics(*(statistic[..., None] for statistic in reduced))


def _in_two_passes(x: PerClass) -> Statistics:
    """A CPU does not vectorise a reduction with `_merge`."""
    max_logit = jnp.max(x, axis=-1, keepdims=True, initial=-jnp.inf)
    ties = row_sum((x == max_logit).astype(x.dtype)) - 1
    below = row_sum(jnp.where(x == max_logit, 0, _exp_difference(x, max_logit)))
    return Statistics(max_logit, below + ties)


@functools.partial(custom_jvp, nondiff_argnums=(0,))
def _softmax(is_contiguous: bool, statistics: Statistics, x: PerClass) -> Probabilities:
    max_logit, others = statistics
    p = _exp_difference(x, max_logit) / (1 + others)
    return p, jnp.where(dominates(p), others * p, 1 - p)


@_softmax.defjvp
def _softmax_jvp(is_contiguous: bool, primals: Any, tangents: Any) -> tuple[Any, Any]:
    (statistics, x), (_, d_x) = primals, tangents
    jvp = _contiguous_jvp if is_contiguous else _strided_jvp
    d_p = jvp(statistics, recomputed(x, 2), d_x)
    return _softmax(is_contiguous, *primals), (d_p, -d_p)


def _contiguous_jvp(statistics: Statistics, x: PerClass, d_x: PerClass) -> PerClass:
    """On a GPU, XLA recognises `exps / sum(exps)`, and makes the whole gradient one kernel."""
    # With TwoSum it would not. Subtracting this integer is exact for any logit within 60 of the
    # largest, and keeps the sum in range.
    shift = jnp.ceil(statistics.max_logit - jnp.clip(statistics.max_logit, 0, 60))
    exps = jnp.exp(jnp.where(x == jnp.inf, 0, x - shift))
    p = straight_through(_softmax(True, statistics, x)[0], exps / row_sum(exps))
    # With tangents relative to a dominant class's, its derivative is a sum of the other p.
    is_top = dominates(p)
    terms = p * jnp.where(is_top, 0, d_x - row_sum(jnp.where(is_top, d_x, 0)))
    return terms - p * row_sum(terms)


def _strided_jvp(statistics: Statistics, x: PerClass, d_x: PerClass) -> PerClass:
    """Here a sum that depends on another would cost a pass, so the two are independent."""
    copies = x, recomputed(x), recomputed(x, 2)
    (p, not_p), (q, _), (r, _) = (_softmax(False, statistics, copy) for copy in copies)
    is_top, terms = dominates(p), p * d_x
    at_top, elsewhere = row_sum(jnp.where(is_top, terms, 0)), row_sum(jnp.where(is_top, 0, terms))
    own = jnp.where(is_top, not_p * terms, terms)
    return own - q * elsewhere - jnp.where(dominates(r), 0, r) * at_top


def _odds(x: Array, other: Array) -> Array:
    """The smaller of two probabilities over the larger, negated if x's is the smaller."""
    odds = _exp_difference(jnp.minimum(x, other), jnp.maximum(x, other))
    return jnp.where(x < other, -odds, odds)


@custom_jvp
def _softmax_of_two(first_odds: PerPixel | None, x: PerClass) -> Probabilities:
    if first_odds is None:
        odds = _odds(x, jnp.flip(x, -1))
    else:
        is_first = lax.broadcasted_iota(np.int32, x.shape, x.ndim - 1) == 0
        odds = jnp.where(is_first, first_odds, -first_odds)
    is_smaller, odds = jnp.signbit(odds), jnp.abs(odds)
    return jnp.where(is_smaller, odds, 1) / (1 + odds), jnp.where(is_smaller, 1, odds) / (1 + odds)


@_softmax_of_two.defjvp
def _softmax_of_two_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    (first_odds, x), (_, d_x) = primals, tangents
    first_odds = None if first_odds is None else recomputed(first_odds, 2)
    p, not_p = _softmax_of_two(first_odds, recomputed(x, 2))
    terms = p * not_p * d_x
    d_p = terms - jnp.flip(terms, -1)
    return _softmax_of_two(*primals), (d_p, -d_p)


@custom_jvp
def sigmoids(x: PerClass) -> Probabilities:
    """For a single class."""
    return sigmoid(x), sigmoid(-x)


@sigmoids.defjvp
def _sigmoids_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    d_p = sigmoid_derivative(recomputed(primals[0], 2)) * tangents[0]
    return sigmoids(*primals), (d_p, -d_p)


def dominates(p: PerClass) -> Array:
    """Where 1 - p would cancel. However p is rounded, that is at most one class of a pixel."""
    return p > 0.75


def _merge(a: Statistics, b: Statistics) -> Statistics:
    """The statistics of two sets of classes together, as in the online softmax."""
    max_logit = jnp.maximum(a.max_logit, b.max_logit)
    above_minus_inf = jnp.maximum(max_logit, jnp.finfo(max_logit.dtype).min)
    ratio = _exp_difference(jnp.minimum(a.max_logit, b.max_logit), above_minus_inf)
    higher = jnp.where(a.max_logit > b.max_logit, a.sum_exp_others, b.sum_exp_others)
    lower = jnp.where(a.max_logit > b.max_logit, b.sum_exp_others, a.sum_exp_others)
    return Statistics(max_logit, higher + (1 + lower) * ratio)


def _exp_difference(x: Array, max_logit: Array) -> Array:
    """`exp(x - max_logit)`. TwoSum recovers the difference's rounding, which `exp` magnifies."""
    x, max_logit = (jnp.where(x == jnp.inf, 0, a) for a in (x, max_logit))
    exps = jnp.exp(x - max_logit)
    x, max_logit = (jnp.where(exps == 0, 0, a) for a in (x, max_logit))  # Avoids inf - inf.
    return exps * (1 + subtraction_error(x, max_logit))
