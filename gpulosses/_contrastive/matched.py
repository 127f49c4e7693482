"""CLIP and SigLIP, in which row i of x is the one match of row i of y.

The matches are kept out of the passes. A small loss then keeps its relative precision, and the
largest term of each gradient is not rounded to half precision.

Each function gives this device's part of the loss, in which every example has that `weight`. The
gradients are of all the parts' sum, in this device's arrays.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from gpulosses._contrastive.blocks import Options, Vectors
from gpulosses._contrastive.pairs import Kept, Pairs, Scalar, Settings
from gpulosses._contrastive.sums import ExpSums, decay, exp_sum
from gpulosses._core import collectives
from gpulosses._core.fusion import sum_together
from gpulosses._core.numerics import safe_mul, sigmoid, softplus


def clip(
    settings: Settings,
    wanted: Sequence[bool],
    x: Vectors,
    y: Vectors,
    kept: Kept,
    weight: Scalar,
    scale: Scalar,
) -> tuple[Scalar, Sequence[Any]]:
    """One pass finds the rows' and the columns' softmax, and a second the gradient."""
    pairs, sign = Pairs(x, y, kept, settings), jnp.where(scale < 0, -1, jnp.ones_like(scale))
    options, matches = Options(sign, sign * scale), sign * _matches(x, y, scale.dtype)
    found = pairs.run(_mismatches, options, both_ways=True)
    sides = [_softmax(z, matches, options.rate) for z in (found.by_row, found.by_column)]
    losses, misses, normalisers = zip(*sides, strict=True)
    losses = jnp.where(kept, losses[0] + losses[1], 0) * (weight / 2)
    if not any(wanted):
        return jnp.sum(losses), ()
    at_matches = -(misses[0] + misses[1])
    bound = collectives.max_across(-2 * jnp.min(lax.stop_gradient(at_matches)), settings.axis_name)
    results = pairs.run(_clip_gradient, options._replace(bound=bound), *normalisers)
    d_x, d_y, d_scale = _gradients(x, y, scale, weight / 2, results, at_matches)
    loss, d_scale = sum_together([losses, d_scale])
    return loss, (d_x, d_y, None, None, d_scale)


class _Normaliser(NamedTuple):
    top: Array
    inverse_total: Array

    def probabilities(self, similarities: Array, rate: Array) -> Array:
        return self.inverse_total * decay(similarities - self.top, rate)


def _mismatches(similarities: Array, _: Any, __: Any, options: Options) -> Any:
    return exp_sum(similarities, options.rate), None


def _softmax(mismatches: ExpSums, matches: Array, rate: Scalar) -> tuple[Array, Array, _Normaliser]:
    """The cross-entropy, the probability of a mismatch, and what the next pass needs."""
    top = lax.stop_gradient(jnp.maximum(mismatches.top, matches))
    [others], own = mismatches.relative_to(top, rate), decay(matches - top, rate)
    shortfall = safe_mul(top - matches, jnp.broadcast_to(rate, top.shape))
    losses = shortfall + jnp.log1p((own - 1) + others)
    return losses, others / (own + others), _Normaliser(top, 1 / (own + others))


def _clip_gradient(similarities: Array, row: Any, columns: Any, options: Options) -> Any:
    by_row, by_column = (z.probabilities(similarities, options.rate) for z in (row, columns))
    return None, by_row + by_column


def siglip(
    settings: Settings,
    wanted: Sequence[bool],
    x: Vectors,
    y: Vectors,
    kept: Kept,
    weight: Scalar,
    scale: Scalar,
    bias: Scalar,
) -> tuple[Scalar, Sequence[Any]]:
    """The pairs are independent, so one pass also gives the gradient."""

    def formula(similarities: Array, _: Any, __: Any, options: Options) -> Any:
        logits = similarities + options.bias
        if not any(wanted):
            return [jnp.sum(softplus(logits))], None
        return [jnp.sum(softplus(logits)), jnp.sum(sigmoid(logits))], sigmoid(logits)

    options = Options(scale, bias=bias, bound=jnp.ones_like(scale))
    results = Pairs(x, y, kept, settings).run(formula, options)
    logits = jnp.where(kept, scale * _matches(x, y, scale.dtype) + bias, jnp.inf)
    losses = (results.by_row[0] + softplus(-logits)) * weight
    if not any(wanted):
        return jnp.sum(losses), ()
    at_matches = -lax.logistic(-logits)  # As one operation, XLA fuses it into its users.
    d_x, d_y, d_scale = _gradients(x, y, scale, weight, results, at_matches)
    loss, *d_options = sum_together([losses, d_scale, (results.by_row[1] + at_matches) * weight])
    return loss, (d_x, d_y, None, None, *d_options)


def _matches(x: Vectors, y: Vectors, dtype: Any) -> Float[Array, " count"]:
    return jnp.sum(x.astype(dtype) * y.astype(dtype), axis=1)


def _gradients(
    x: Vectors, y: Vectors, scale: Scalar, weight: Scalar, results: Any, at_matches: Array
) -> tuple[Vectors, Vectors, Float[Array, " count"]]:
    """From the gradient in the logits, that in x and y, and each row's part of the scale's."""
    x, y, at_matches = x.astype(scale.dtype), y.astype(scale.dtype), at_matches[:, None]
    d_x = (results.times_y + at_matches * y) * weight
    d_y = (results.times_x + at_matches * x) * weight
    largest = jnp.finfo(scale.dtype).max
    scale = jnp.clip(scale, -largest, largest)  # A gradient of 0 must stay so.
    return scale * d_x, scale * d_y, jnp.sum(d_x * x, axis=1)
