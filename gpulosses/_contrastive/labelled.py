"""NT-Xent and SupCon, in which unit vectors that share a label are positives.

Each function gives this device's part of the loss. The gradients are of all the parts' sum, in this
device's arrays.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from gpulosses._contrastive.blocks import Options, Results, Vectors
from gpulosses._contrastive.pairs import Kept, Pairs, Scalar, Settings
from gpulosses._contrastive.sums import ExpSums, decay, exp_sum, largest
from gpulosses._core import collectives
from gpulosses._core.numerics import nan_where, sigmoid, softplus


def ntxent(
    settings: Settings,
    wanted: Sequence[bool],
    units: Vectors,
    kept: Kept,
    labels: Array,
    rate: Scalar,
) -> tuple[Scalar, Sequence[Any]]:
    """The first pass sums each row's negatives, and the second sets its positives against them."""
    pairs, options = Pairs(units, units, kept, settings), Options(rate=rate)
    top, [total] = pairs.run(_negatives, options, labels, labels).by_row
    is_alone = total == 0
    log_total = jnp.where(is_alone, -jnp.inf, jnp.log(jnp.where(is_alone, 1, total)))
    negatives = _Negatives(jnp.where(is_alone, 0, top), log_total)
    losses, misses, counts = pairs.run(_positives, options, (labels, negatives), labels).by_row
    weight = _inverse_of_sum(counts, settings)
    mean = _mean(losses, weight, units)
    if not any(wanted):
        return mean, ()
    options = options._replace(bound=jnp.max(lax.stop_gradient(misses)))
    results = pairs.run(_ntxent_gradient, options, (labels, negatives, misses), labels)
    return mean, _gradients(results, units, weight, rate)


class _Negatives(NamedTuple):
    top: Array
    log_total: Array

    def log_odds(self, cosines: Array, is_wanted: Array, rate: Array) -> Array:
        """Of all the negatives together against each column, or -inf."""
        gaps = self.top - jnp.where(is_wanted, cosines, 0)
        return jnp.where(is_wanted, gaps * rate + self.log_total, -jnp.inf)


def _negatives(cosines: Array, label: Array, labels: Array, options: Options) -> Any:
    return exp_sum(jnp.where(label == labels, -jnp.inf, cosines), options.rate), None


def _positives(cosines: Array, row: Any, labels: Array, options: Options) -> Any:
    label, negatives = row
    is_positive = (label == labels) & (cosines > -jnp.inf)
    log_odds = negatives.log_odds(cosines, is_positive, options.rate)
    terms = softplus(log_odds), sigmoid(log_odds), _count(is_positive, cosines)
    return list(map(jnp.sum, terms)), None


def _ntxent_gradient(cosines: Array, row: Any, labels: Array, options: Options) -> Any:
    label, negatives, misses = row
    log_odds = negatives.log_odds(cosines, cosines > -jnp.inf, options.rate)
    # A negative's log-odds are 0 or more. With `abs`, it shares the sigmoid's exponential.
    as_negative = misses * jnp.exp(-jnp.abs(log_odds))
    return None, jnp.where(label == labels, -sigmoid(log_odds), as_negative)


def supervised(
    settings: Settings,
    wanted: Sequence[bool],
    units: Vectors,
    kept: Kept,
    labels: Array,
    rate: Scalar,
) -> tuple[Scalar, Sequence[Any]]:
    """Positives and negatives are summed apart, so that a small loss keeps its precision."""
    pairs, options = Pairs(units, units, kept, settings), Options(rate=rate)
    by_kind = pairs.run(_by_kind, options, labels, labels).by_row
    (top, (positives, negatives)), cosines, counts = by_kind
    is_anchor, counts = counts > 0, jnp.maximum(counts, 1)
    positives, negatives = jnp.where(is_anchor, positives, 1), jnp.where(is_anchor, negatives, 0)
    gaps = jnp.where(is_anchor, top - cosines / counts, 0)
    losses = rate * gaps + jnp.log1p((positives - 1) + negatives)
    weight = _inverse_of_sum(is_anchor.astype(rate.dtype), settings)
    mean = _mean(losses, weight, units)
    if not any(wanted):
        return mean, ()
    inverse_total = jnp.where(is_anchor, 1 / (positives + negatives), 0)
    found = labels, top, inverse_total, positives / counts, negatives / counts
    # With one positive no gradient exceeds the loss. With more, the loss is at least log 2.
    options = options._replace(bound=jnp.minimum(2 * jnp.max(lax.stop_gradient(losses)), 1))
    results = pairs.run(_supervised_gradient, options, found, labels)
    return mean, _gradients(results, units, weight, rate)


def _by_kind(cosines: Array, label: Array, labels: Array, options: Options) -> Any:
    is_positive, top = (label == labels) & (cosines > -jnp.inf), largest(cosines)
    terms, flags = decay(cosines - top, options.rate), _count(is_positive, cosines)
    sums = jnp.sum(terms * flags), jnp.sum(terms - terms * flags)
    return (ExpSums(top, sums), jnp.sum(jnp.where(is_positive, cosines, 0)), jnp.sum(flags)), None


def _supervised_gradient(cosines: Array, row: Any, labels: Array, options: Options) -> Any:
    label, top, inverse_total, positives, negatives = row
    terms = decay(cosines - top, options.rate)
    is_positive = (label == labels) & (cosines > -jnp.inf)
    return None, inverse_total * jnp.where(is_positive, (terms - positives) - negatives, terms)


def _count(flags: Array, like: Array) -> Array:
    """1 for each true flag. In a kernel, a conversion would take more instructions."""
    return jnp.where(flags, jnp.ones_like(like), 0)


def _inverse_of_sum(counts: Array, settings: Settings) -> Scalar:
    """If nothing counts it is 1, and so the mean is 0."""
    return 1 / jnp.maximum(collectives.sum_across(jnp.sum(counts), settings.axis_name), 1)


def _mean(losses: Array, weight: Scalar, units: Vectors) -> Scalar:
    """A NaN vector counts even if it is in no pair. It is NaN throughout, once normalised."""
    return jnp.sum(nan_where(losses * weight, jnp.isnan(units[:, :1]).any(axis=1)))


def _gradients(results: Results, units: Vectors, weight: Scalar, rate: Scalar) -> Sequence[Any]:
    d_units = (results.times_y + results.times_x) * weight * rate
    return d_units, None, None, jnp.sum(results.times_y * units) * weight
