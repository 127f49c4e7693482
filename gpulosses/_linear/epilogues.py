"""What the kernel of the first product does with each tile, and how the tiles' sums combine."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from gpulosses._categorical.softmax import Logits, PerRow
from gpulosses._core import collectives
from gpulosses._core.numerics import nan_where
from gpulosses._cross_entropy.statistics import RowPart, exp_shifted, shifted
from gpulosses._linear.layer import Features, OutputLayer
from gpulosses._linear.statistics import LOWEST_EXPONENT, NO_CLASS, Coefficients, Summary
from gpulosses._mosaic import products

_LOG2_E = math.log2(math.e)
# How far a tile's logits may lie above its shift. It leaves room in float32 for the sums of odds.
_MAX_EXPONENT = 40.0
_MAX_SHALLOW_WIDTH = 1024  # With no more features, any epilogue is long beside the product.


class Tile(NamedTuple):
    """One row of a tile. `slopes` are the logits' derivatives in the products, if not 1."""

    logits: Array
    slopes: Array | None
    columns: Array

    def pull_back(self, d_logits: Array) -> Array:
        return (d_logits if self.slopes is None else d_logits * self.slopes).astype(jnp.bfloat16)


class TiledLayer(NamedTuple):
    """A layer that is padded for the kernel.

    Attributes:
        num_classes: without the padding.
        axis_name: the devices among which the classes are split.
    """

    layer: OutputLayer
    num_classes: int
    axis_name: collectives.AxisName

    def local(self, labels: Array) -> Array:
        """Counted from this device's first class. Another device's label is -1."""
        labels = labels.astype(jnp.int32) - self._offset
        return jnp.where((labels >= 0) & (labels < self.num_classes), labels, -1)

    def odds(
        self, features: Features, labels: Array, guess: PerRow, shares: Array | None, stores: bool
    ) -> tuple[Logits | None, RowPart]:
        """`exp(logit - shift)` off the label, pulled back, and each tile's sums.

        The row's largest logit is not known yet, but bfloat16 has the range to do without it. So
        the shift is `guess`, unless the tile has a far larger logit. It is the part's `max_logit`.
        `shares` weigh the classes in the mean, if labels are smoothed.
        """

        def epilogue(tile: Tile, row: Any, shares: Array | None) -> PyTree:
            label, guess = row
            others = jnp.where(tile.columns == label, -jnp.inf, tile.logits)
            top = jnp.max(others)
            shift = jnp.where(top > guess + _MAX_EXPONENT, top, guess)
            odds, mean, fraction = _exp(shifted(others, shift)), None, None
            if shares is not None:
                terms = jnp.where(shares == 0, 0, shares * shifted(tile.logits, shift))
                mean, fraction = jnp.sum(terms), jnp.sum(shares)
            return tile.pull_back(odds) if stores else None, (shift, jnp.sum(odds), mean, fraction)

        stored, parts = self._map("odds", epilogue, features, (self.local(labels), guess), shares)
        return stored, RowPart._make(parts)

    def merge_odds(self, parts: RowPart) -> RowPart:
        top = collectives.max_across(jnp.max(parts.max_logit, axis=0), self.axis_name)
        others = self._total(parts.sum_exp_others * exp_shifted(parts.max_logit, top[None]))
        if parts.fraction is None:
            return RowPart(top, others, jnp.zeros_like(top), jnp.ones_like(top))
        shifts = jnp.where(parts.fraction == 0, 0, shifted(parts.max_logit, top[None]))
        mean = self._total(parts.mean_shifted + parts.fraction * shifts)
        return RowPart(top, others, mean, self._total(parts.fraction))

    def summarize(self, features: Features, labels: Array) -> Summary:
        def epilogue(tile: Tile, label: Array, _: None) -> PyTree:
            top = jnp.max(tile.logits)
            first = jnp.min(jnp.where(tile.logits == top, tile.columns, NO_CLASS))
            s = jnp.maximum(shifted(tile.logits, top), LOWEST_EXPONENT)
            exps = jnp.where(tile.columns == first, 0, _exp(s))
            at_label = jnp.sum(jnp.where(tile.columns == label, tile.logits, 0))
            return top, first, jnp.sum(exps), jnp.sum(exps * s), at_label

        parts = self._map("statistics", epilogue, features, self.local(labels))
        tops, firsts, others, weighted, at_label = parts
        top = self._largest(tops)
        firsts = jnp.where(tops == top[None], firsts + self._offset, NO_CLASS)
        argmax = -collectives.max_across(-jnp.min(firsts, axis=0), self.axis_name)
        s = jnp.maximum(shifted(tops, top[None]), LOWEST_EXPONENT)
        all_but_top = others + jnp.where(firsts == argmax[None], 0, 1.0)
        by_tile = all_but_top, weighted + s * (1 + others)
        others, weighted = (self._total(jnp.exp(s) * x) for x in by_tile)
        return Summary.of(top, argmax, others, weighted, shifted(self._total(at_label), top))

    def statistics_gradient(
        self, features: Features, labels: Array, summary: Summary, coefficients: Coefficients
    ) -> Logits:
        def epilogue(tile: Tile, row: Any, _: None) -> Array:
            label, top, log_sum, (constant, slope, at_label) = row
            log_p = jnp.maximum(shifted(tile.logits, top) - log_sum, LOWEST_EXPONENT)
            others = _exp(log_p) * (constant + slope * log_p)
            return tile.pull_back(jnp.where(tile.columns == label, at_label, others))

        row = self.local(labels), summary.top, summary.log_sum, coefficients
        return self._map("statistics_gradient", epilogue, features, row)

    def log_softmax(self, features: Features) -> tuple[Logits, Logits]:
        """And the products. The kernel stores those, and XLA fuses the rest into what uses it."""

        def epilogue(tile: Tile, *_: None) -> PyTree:
            top = jnp.max(tile.logits)
            return top, jnp.sum(_exp(shifted(tile.logits, top)))

        stored, (tops, sums) = self._map("logits", epilogue, features, None, stores_products=True)
        top = self._largest(tops)[:, None]
        log_sum = jnp.log(self._total(sums * exp_shifted(tops, top.T)))[:, None]
        is_real = jnp.arange(stored.shape[1], dtype=jnp.int32)[None] < self.num_classes
        logits = jnp.where(is_real, self.layer.logits_of(stored), -jnp.inf)
        return shifted(logits, top) - log_sum, stored

    @property
    def _takes_turns(self) -> bool:
        return self.layer.soft_cap is not None or self.layer.width <= _MAX_SHALLOW_WIDTH

    @property
    def _offset(self) -> Array | int:
        return collectives.index(self.axis_name) * self.num_classes

    def _largest(self, by_tile: Array) -> PerRow:
        top = collectives.max_across(jnp.max(by_tile, axis=0), self.axis_name)
        return nan_where(top, top == -jnp.inf)  # No class is possible.

    def _total(self, by_tile: Array) -> PerRow:
        return collectives.sum_across(jnp.sum(by_tile, axis=0), self.axis_name)

    def _map(
        self,
        name: str,
        epilogue: Callable[[Tile, PyTree, PyTree], PyTree],
        features: Features,
        per_row: PyTree,
        per_class: PyTree = None,
        stores_products: bool = False,
    ) -> PyTree:
        layer, mask = self.layer, self.layer.class_mask
        options = jax.tree.map(
            lambda x: jnp.full(len(features), x), (layer.soft_cap, layer.temperature)
        )
        offsets = None if mask is None else jnp.where(mask, jnp.float32(0), -jnp.inf)

        def on_products(x: Array, columns: Array, row: Any, by_class: Any) -> PyTree:
            ((cap, temperature), row), (bias, offsets, by_class) = row, by_class
            x = x if bias is None else x + bias
            logits, slopes = (x, None) if cap is None else _soft_capped(x, cap)
            if temperature is not None:
                logits *= 1 / temperature
                slopes = 1 / temperature if slopes is None else slopes * (1 / temperature)
            logits = logits if offsets is None else logits + offsets
            if self.num_classes % (2 * products.TILE_WIDTH):
                logits = jnp.where(columns < self.num_classes, logits, -jnp.inf)
            results = epilogue(Tile(logits, slopes, columns), row, by_class)
            return (x, results) if stores_products else results

        return products.map_tiles(
            f"head_{name}",
            on_products,
            features.astype(layer.dtype),
            layer.kernel,
            (options, per_row),
            (layer.bias, offsets, per_class),
            transposed=layer.transposed,
            takes_turns=self._takes_turns,
        )


def _exp(x: Array) -> Array:
    """Its relative error is about `1e-7 |x|`, which is less than the logits bring."""
    return jnp.exp2(x * _LOG2_E)


def _soft_capped(x: Array, cap: Array) -> tuple[Array, Array]:
    """With its derivative, in few steps. The GPU's own `tanh` has only 11 bits."""
    cap = jnp.minimum(cap, 1e30)
    power = x * (2 * _LOG2_E / cap)
    twice_lower = 1 / (0.5 + jnp.exp2(power - 1))  # This is 1 - tanh(x / cap).
    # That cancels near 0, where two terms of the series are within 2e-6.
    square, unit = power * power, (2 * _LOG2_E) ** 2
    series = x * (1 - square * (1 / (3 * unit)))
    capped = jnp.where(square < unit / 256, series, cap - cap * twice_lower)
    return capped, twice_lower * (2 - twice_lower)
