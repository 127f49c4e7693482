"""The soft counts of a softmax in one pass over the pixels, and their gradient in a second.

Both run formulas of one pixel in `_mosaic.short_rows`. Its marker is 1, or 0 if it is masked, or
NaN if its mask is invalid.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from gpulosses._categorical.softmax import one_hot
from gpulosses._core.arguments import as_integers
from gpulosses._core.numerics import as_probability, nan_where, row_sum
from gpulosses._core.reduction import Aggregation, Reducer
from gpulosses._core.row_losses import stored_dtype
from gpulosses._cross_entropy.statistics import exp_shifted
from gpulosses._dice.counts import count_terms, weigh_errors
from gpulosses._dice.softmax import PerClass, Probabilities, dominates
from gpulosses._mosaic.short_rows import map_rows, sum_rows


def counts(
    squared: bool, x: Array, y: Array, alpha: Array, beta: Array, *where: Array
) -> list[Array]:
    """What `soft_counts` gives for each example and class."""
    sums = sum_rows("dice_counts", functools.partial(_terms, squared), *_in_rows(x, y, *where))
    return list(weigh_errors(alpha, beta, *sums))


def gradient(
    squared: bool, d_tp: Array, d_errors: Array, x: Array, y: Array, *rest: Array
) -> Array:
    """In the logits, from the cotangents of `counts`. The other arguments are as there."""
    alpha, beta, *where = rest
    _, pullback = jax.vjp(functools.partial(weigh_errors, alpha, beta), *[jnp.ones_like(d_tp)] * 3)
    cotangents = [z[:, None] for z in pullback((d_tp, d_errors))]
    logits, *others = _in_rows(x, y, *where)
    formula = functools.partial(_gradient, squared)
    return map_rows("dice_gradient", formula, logits, *cotangents, *others).reshape(x.shape)


def _in_rows(x: Array, y: Array, *where: Array) -> list[Array]:
    y = y.astype(stored_dtype(y)) if y.ndim == x.ndim else _as_int32(y, x.shape[-1])[..., None]
    ones = jnp.ones(x.shape[:-1], jnp.float32)
    markers = [Reducer(ones, Aggregation(mask)).mask(ones)[..., None] for mask in where]
    return [z.reshape(len(x), -1, z.shape[-1]) for z in (x, y, *markers)]


def _as_int32(labels: Array, num_classes: int) -> Array:
    labels = as_integers("targets", labels)
    return labels if labels.dtype == jnp.int32 else labels.clip(-1, num_classes).astype(jnp.int32)


def _terms(squared: bool, x: PerClass, y: Array, *marker: Array) -> list[PerClass]:
    y = _targets(y, len(x))
    tp, over, under = count_terms(squared, *_softmax(x), as_probability(y))
    return [_marked(z, *marker) for z in (tp, over, under)]


def _gradient(squared: bool, x: PerClass, *arrays: Array) -> PerClass:
    cotangents, (y, *marker) = arrays[:3], arrays[3:]
    (p, not_p), y = _softmax(x), _targets(y, len(x))
    d_p, d_not_p = jax.vjp(functools.partial(count_terms, squared, y=y), p, not_p)[1](cotangents)
    # Relative to a dominant class's cotangent, its derivative is a sum of the other p.
    relative = d_p - d_not_p
    relative -= row_sum(jnp.where(dominates(p), relative, 0))
    return _marked(p * (relative - row_sum(p * relative)), *marker).astype(x.dtype)


def _softmax(x: PerClass) -> Probabilities:
    top = jnp.max(x.astype(jnp.float32))
    exps = exp_shifted(x, nan_where(top, top == -jnp.inf))
    inverse, others = 1 / row_sum(exps), row_sum(jnp.where(dominates(exps), 0, exps))
    p = exps * inverse
    return p, jnp.where(dominates(p), others * inverse, 1 - p)


def _targets(y: Array, num_classes: int) -> PerClass:
    if y.ndim:
        return y.astype(jnp.float32)
    offset = nan_where(jnp.float32(0), (y < 0) | (y >= num_classes))
    return jnp.where(one_hot(y, num_classes), offset + 1, offset)


def _marked(x: PerClass, marker: Array | None = None) -> PerClass:
    return x if marker is None else jnp.where(marker == 0, 0, x * marker)
