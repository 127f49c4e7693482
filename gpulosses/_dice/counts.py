"""Soft counts of true positives and of errors, in one pass over the pixels."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from gpulosses._core.autodiff import straight_through
from gpulosses._core.compat import with_transpose
from gpulosses._core.fusion import SUM, are_few, recomputed, reduce_together, stored_if_few
from gpulosses._core.numerics import as_probability, nan_where
from gpulosses._core.sharding import spec_of
from gpulosses._dice.softmax import Link, PerClass, sigmoids, softmax_for

# How far from 1 a pixel's probabilities may sum. It allows for a bfloat16 softmax whatever the
# dtype, as that may have been cast since.
_SUM_TOLERANCE = 2**-6


def soft_counts(
    x: PerClass,
    y: PerClass,
    kept: Bool[Array, "*pixels 1"],
    alpha: Array,
    beta: Array,
    axes: tuple[int, ...],
    are_logits: bool,
    squared: bool,
    is_contiguous: bool,
) -> tuple[Array, Array]:
    """TP and `alpha FP + beta FN` over `axes`. The latter is NaN if a target is not a probability.

    The predictions x and the targets y must be 0 where not `kept`. `is_contiguous` says whether a
    pixel's classes are adjacent in memory.
    """
    if x.shape[-1] == 1 and x.ndim - 1 not in axes:
        # On a CPU, a last axis of length 1 keeps the sums from being vectorised.
        x, y, kept, alpha, beta = (a[..., 0] for a in (x, y, kept, alpha, beta))
        link = _binary_link(are_logits)
        counts = _count(link, x, y, kept, alpha, beta, axes, squared, is_binary=True)
        return counts[0][..., None], counts[1][..., None]
    if is_contiguous and x.shape[-1] > 2:
        (x, y, kept), axes = _merge_axes([x, y, kept], axes)
        is_contiguous = x.ndim <= 3  # With more axes, that form takes minutes to compile.
    link = _link(x, kept, are_logits, is_contiguous)
    return _count(link, x, y, kept, alpha, beta, axes, squared)


def _count(
    link: Link,
    x: Array,
    y: Array,
    kept: Array,
    alpha: Array,
    beta: Array,
    axes: tuple[int, ...],
    squared: bool,
    is_binary: bool = False,
) -> tuple[Array, Array]:
    def terms(x: PerClass, y: PerClass) -> tuple[PerClass, PerClass, PerClass]:
        p, not_p = link(x)
        return count_terms(squared, jnp.where(kept, p, 0), not_p, y)

    tp, errors = weigh_errors(alpha, beta, *(jnp.sum(term, axes) for term in terms(x, y)))
    # One GPU kernel takes only two sums over a leading axis. So the errors are weighed pixel by
    # pixel, and XLA drops FP and FN unless it needs the derivative in `alpha` or `beta`.
    hits, over, under = terms(recomputed(x), as_probability(recomputed(y)))
    each = weighted_errors(jnp.expand_dims(alpha, axes), jnp.expand_dims(beta, axes), over, under)
    # This saves a launch. With a softmax, XLA would store terms, and under `vmap` they are many.
    if is_binary and are_few(x):
        stored = [stored_if_few(z, axes) for z in lax.stop_gradient([hits, each])]
        sums = reduce_together([SUM, SUM], stored, axes)
        return straight_through(tp, sums[0]), straight_through(errors, sums[1])
    return tp, straight_through(errors, lax.stop_gradient(jnp.sum(each, axes)))


def count_terms(
    squared: bool, p: PerClass, not_p: PerClass, y: PerClass
) -> tuple[PerClass, PerClass, PerClass]:
    """What each pixel adds to TP, FP and FN."""
    over, under = p * (1 - y), not_p * y
    if squared:
        error = over - under  # p - y, without the cancellation where both are near 1.
        over, under = jnp.where(error > 0, error**2, 0), jnp.where(error > 0, 0, error**2)
    return p * y, over, under


def weigh_errors(alpha: Array, beta: Array, *counts: Array) -> tuple[Array, Array]:
    """From TP, FP and FN to TP and `alpha FP + beta FN`."""
    tp, fp, fn = map(_finite_cotangent, counts)
    return tp, weighted_errors(alpha, beta, fp, fn)


def weighted_errors(alpha: Array, beta: Array, fp: Array, fn: Array) -> Array:
    return _weigh(alpha, fp) + _weigh(beta, fn)


def clip_cotangent(x: Array) -> Array:
    """With tiny counts and a scaled loss, a count's can overflow and meet a target of 0."""
    largest = jnp.finfo(x.dtype).max / 4  # The gradient adds and subtracts the three.
    return jnp.clip(x, -largest, largest)


def not_normalised(p: Array, class_axis: int) -> Array:
    totals = jnp.sum(p.astype(float), axis=class_axis, keepdims=True)
    return (jnp.abs(totals - 1) > _SUM_TOLERANCE) & (p.shape[class_axis] > 1)


def _link(x: PerClass, kept: Array, are_logits: bool, is_contiguous: bool) -> Link:
    if x.shape[-1] == 1:
        return _binary_link(are_logits)
    if are_logits:
        return softmax_for(x, is_contiguous)
    has_wrong_sum = not_normalised(x, -1) & kept

    def checked(p: PerClass) -> tuple[PerClass, PerClass]:
        # Under `jit`, a half-precision softmax can round to just over 1. The sum limits that.
        p = nan_where(p, (p < 0) | has_wrong_sum)
        p -= lax.stop_gradient(jnp.maximum(p - 1, 0))
        return p, 1 - p

    return checked


def _binary_link(are_logits: bool) -> Link:
    if are_logits:
        return sigmoids
    return lambda p: (as_probability(p), 1 - as_probability(p))


def _merge_axes(arrays: list[Array], axes: tuple[int, ...]) -> tuple[list[Array], tuple[int, ...]]:
    """Makes adjacent `axes` one. On a GPU, each further axis multiplies the time to compile."""
    first, stop = min(axes, default=0), max(axes, default=0) + 1
    # Merging would gather an inner axis that is sharded, and types do not show `Auto` shardings.
    may_be_sharded = any(
        any(spec_of(x)[first + 1 : stop]) or jax.typeof(x).sharding.mesh.auto_axes for x in arrays
    )
    if stop - first != len(axes) or stop == arrays[0].ndim or may_be_sharded:
        return arrays, axes
    return [lax.collapse(x, first, stop) for x in arrays], (first,)


def _weigh(weight: Array, count: Array) -> Array:
    """A product whose value and derivatives never multiply an infinite weight by 0."""
    is_infinite = weight == jnp.inf
    finite = jnp.where(is_infinite, 0, weight) * count
    return finite + jnp.where(is_infinite & (count > 0), jnp.inf, 0)


def _finite_cotangent(count: Array) -> Array:
    return with_transpose(lambda x: x, clip_cotangent, count)
