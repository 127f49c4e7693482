"""Cross-entropy with no pass over the logits, besides the three products.

The kernel stores each class's odds against the label, before their sum is known. bfloat16 has the
range for that. A row's gradient is those odds times one factor, which is applied to the features.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from gpulosses._categorical.heads import PerClass, RowInputs
from gpulosses._categorical.softmax import Logits, PerRow
from gpulosses._core import collectives
from gpulosses._core.numerics import divide_or_zero, safe_mul
from gpulosses._cross_entropy.statistics import RowPart, Statistics, exp_shifted, shifted
from gpulosses._linear.fused.tiles import Classes, Tile, map_logits, quick_exp
from gpulosses._linear.layer import Features, OutputLayer
from gpulosses._linear.passes import BlockGradient, LinearHead, Params
from gpulosses._mosaic.launch import pad_to
from gpulosses._mosaic.products import TILE_WIDTH

_MAX_LOG_ODDS = 40.0  # This leaves room in float32 for their sums.
_SMALLEST_FACTOR = 1e-30  # Below this, a feature times its row's factor could underflow.
# To test whether a block needs a pass, the host must wait. Up to here, the pass costs less.
_MAX_ALWAYS_RESCALED = 2**24


def head(classes: Classes) -> LinearHead:
    def values(params: Params, features: Features, rows: RowInputs) -> PerRow:
        statistics = _Block(classes, params, features, rows, stores=False).statistics
        return safe_mul(rows.scales, statistics.losses(rows.targets[1], rows.kept)[0])

    return LinearHead(values, lambda *args: _Block(classes, *args, stores=True).gradient())


class _Block:
    """Runs the kernel. `parts` has each tile's sums, with its shift for its largest logit."""

    def __init__(
        self, classes: Classes, params: Params, features: Features, rows: RowInputs, stores: bool
    ) -> None:
        self.classes, self.layer = classes, params.layer
        self.kept, self.scales = rows.kept, jnp.where(rows.kept, rows.scales, 0)
        labels, self.options = rows.targets
        self.labels, self.class_weights = classes.local(labels), params.class_weights
        if self.options.smoothing is not None and self.class_weights is None:
            self.class_weights = classes.is_real().astype(jnp.float32)
        label_logit, self.label_derivative = _at_labels(self.layer, classes, features, self.labels)
        row = self.labels, jnp.maximum(label_logit, jnp.finfo(jnp.float32).min)
        shares = jax.tree.map(lambda x: x / classes.total, self.class_weights)

        def epilogue(*args: Any) -> PyTree:
            odds, parts = _odds(*args)
            return odds if stores else None, parts

        self.odds, self.parts = map_logits(
            "odds", epilogue, self.layer, classes, features, row, shares
        )
        has_weights = params.class_weights is not None
        self.statistics = Statistics.of(_merged(self.parts, classes), label_logit, has_weights)

    def gradient(self) -> BlockGradient:
        kept, statistics = self.kept, self.statistics
        terms = statistics.gradient(jnp.ones_like(self.scales), self.options, self.classes.total)
        factor, offset, at_label = (jnp.where(kept, x, 0) for x in terms)
        if self.class_weights is None and self.odds.size > _MAX_ALWAYS_RESCALED:
            odds, pending = self._rescaled_if_need_be(factor)
            at_label *= divide_or_zero(self.scales, pending)
        else:
            odds, pending = self._rescaled(self.odds, factor, offset), None
            at_label *= self.scales
        columns = jnp.where(self.labels < 0, odds.shape[1], self.labels)
        entries = (at_label * self.label_derivative).astype(odds.dtype)
        places = odds.at[jnp.arange(len(odds), dtype=jnp.int32), columns]
        odds = places.set(entries, mode="drop", unique_indices=True)
        losses, derivatives = statistics.losses(self.options, kept)
        return BlockGradient(odds, losses, (None, derivatives), pending)

    def _rescaled_if_need_be(self, factor: PerRow) -> tuple[Logits, PerRow]:
        """The odds, and what to multiply their rows by. A loss of over 40 has them rescaled."""
        is_shifted = jnp.any(self.parts.max_logit != self.statistics.max_logit[None], axis=0)
        is_tiny = (self.scales != 0) & (jnp.abs(factor * self.scales) < _SMALLEST_FACTOR)
        is_needed = jnp.any(self.kept & (is_shifted | is_tiny))

        def rescale(state: tuple[Array, Logits]) -> tuple[Array, Logits]:
            return jnp.zeros_like(is_needed), self._rescaled(state[1], factor, None)

        # Unlike `cond`, a loop of at most one turn is sure to work in place.
        _, odds = lax.while_loop(lambda state: state[0], rescale, (is_needed, self.odds))
        return odds, jnp.where(is_needed, 1, factor * self.scales)

    def _rescaled(self, odds: Logits, factor: PerRow, offset: PerRow | None) -> Logits:
        """To the gradient itself, off the label."""
        by_tile = factor[None] * exp_shifted(self.parts.max_logit, self.statistics.max_logit[None])
        by_class = jnp.repeat(by_tile.T, TILE_WIDTH, axis=1)[:, : odds.shape[1]]
        gradient = odds.astype(jnp.float32) * by_class
        if offset is not None and self.class_weights is not None:
            offset = offset if self.layer.temperature is None else offset / self.layer.temperature
            gradient -= offset[:, None] * pad_to(self.class_weights, odds.shape[1])[None]
        # The scale comes last, as its product with the factor may underflow.
        return (gradient * self.scales[:, None]).astype(odds.dtype)


def _odds(tile: Tile, columns: Array, row: Any, shares: PerClass | None) -> tuple[Array, RowPart]:
    """`exp(logit - shift)` off the label. The shift is the label's logit, unless too low."""
    label, label_logit = row
    others = jnp.where(columns == label, -jnp.inf, tile.logits)
    top = jnp.max(others)
    shift = jnp.where(top > label_logit + _MAX_LOG_ODDS, top, label_logit)
    # Under a cap, no logit is +inf.
    odds = quick_exp(shifted(others, shift) if tile.soft_cap is None else others - shift)
    smoothed = None, None
    if shares is not None:
        terms = jnp.where(shares == 0, 0, shares * shifted(tile.logits, shift))
        smoothed = jnp.sum(terms), jnp.sum(shares)
    parts = RowPart._make([shift, jnp.sum(odds), *smoothed])
    return tile._replace(logits=others).pull_back(odds), parts


def _merged(parts: RowPart, classes: Classes) -> RowPart:
    """As `RowPart.merge`, of a thousand parts that lie along an axis."""
    top = classes.max(parts.max_logit)
    others = classes.sum(parts.sum_exp_others * exp_shifted(parts.max_logit, top[None]))
    if parts.fraction is None:
        return RowPart(top, others, jnp.zeros_like(top), jnp.ones_like(top))
    shifts = jnp.where(parts.fraction == 0, 0, shifted(parts.max_logit, top[None]))
    mean = classes.sum(parts.mean_shifted + parts.fraction * shifts)
    return RowPart(top, others, mean, classes.sum(parts.fraction))


def _at_labels(
    layer: OutputLayer, classes: Classes, features: Features, labels: Array
) -> tuple[PerRow, PerRow]:
    """Each label's logit, and on the device that has the label its derivative in the product."""
    picked = jnp.take(layer.kernel, labels, axis=layer.class_axis, mode="clip")
    factors = features.astype(layer.dtype), picked if layer.transposed else picked.T
    products = jnp.sum(jnp.multiply(*(x.astype(jnp.float32) for x in factors)), axis=1)
    per_class = layer.bias, layer.class_mask
    bias, mask = jax.tree.map(lambda x: jnp.take(x, labels, mode="clip"), per_class)
    products = products if bias is None else products + bias
    one_class = layer.replace(class_mask=mask)
    logits = jnp.where(labels < 0, 0, one_class.logits_of(products))
    derivatives = one_class.pull_back(products, jnp.ones_like(products))
    return collectives.sum_across(logits, classes.axis_name), derivatives
