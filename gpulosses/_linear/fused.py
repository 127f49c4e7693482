"""The three heads for a Hopper GPU, where the kernel of the first product runs the softmax too."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from gpulosses._categorical.heads import RowInputs, scale_rows
from gpulosses._categorical.softmax import Logits, PerRow
from gpulosses._core import collectives
from gpulosses._core.numerics import ceil_div, safe_mul
from gpulosses._cross_entropy.statistics import Statistics, exp_shifted
from gpulosses._linear.blocks import BatchBlocks
from gpulosses._linear.divergence import divergence
from gpulosses._linear.epilogues import TiledLayer
from gpulosses._linear.layer import Features, OutputLayer
from gpulosses._linear.passes import BlockGradient, Gradients, LinearHead, Weights
from gpulosses._linear.statistics import Summary
from gpulosses._mosaic.launch import pad_to
from gpulosses._mosaic.products import ROW_MULTIPLE, SIDE_MULTIPLE, TILE_WIDTH

Tiled = Callable[[Any], TiledLayer]  # Of a padded layer.

# Below this, a feature times its row's factor could underflow.
_SMALLEST_FACTOR = 1e-30


def run_fused(
    name: str,
    loop: Callable[..., PyTree],
    block_size_for: Callable[[OutputLayer, int], int],
    total_classes: int,
    axis_name: collectives.AxisName,
    weights: Weights,
    features: Features,
    rows: RowInputs,
) -> PyTree:
    """`loop` with the named head, on one device's examples, which it flattens and pads."""
    given, shape = weights.layer, rows.kept.shape
    num_classes = given.num_classes
    if num_classes * collectives.count(axis_name) != total_classes:  # XLA has added junk.
        columns = collectives.index(axis_name) * num_classes + jnp.arange(
            num_classes, dtype=jnp.int32
        )
        is_real = columns < total_classes
        class_weights = jax.tree.map(lambda x: jnp.where(is_real, x, 0), weights.class_weights)
        weights = weights.map_layers(lambda x: x.masked(is_real))._replace(
            class_weights=class_weights
        )

    def flattened(x: Array) -> Array:
        x = x.reshape(-1, *x.shape[len(shape) :])
        return pad_to(x, len(x), *map(_aligned, x.shape[1:]))

    features, rows = jax.tree.map(flattened, (features, rows))
    blocks = BatchBlocks(rows.kept, block_size_for(given, len(features)), ROW_MULTIPLE)
    head = _HEADS[name](lambda layer: TiledLayer(layer, num_classes, axis_name), total_classes)
    results = loop(
        head._replace(sums_along=axis_name), blocks, weights.map_layers(_padded), features, rows
    )

    def unflattened(x: Array) -> Array:
        return x.reshape(shape) if x.ndim == 1 else x[:, : given.width].reshape(*shape, -1)

    if not isinstance(results, Gradients):
        return jax.tree.map(unflattened, results)
    d_kernel = results.d_kernel[tuple(map(slice, given.kernel.shape))]
    d_bias = None if given.bias is None else results.d_bias[:num_classes]  # pyright: ignore
    return Gradients(d_kernel, d_bias, None, *jax.tree.map(unflattened, results[3:]))


def _aligned(length: int) -> int:
    return SIDE_MULTIPLE * ceil_div(length, SIDE_MULTIPLE)


def _padded(layer: OutputLayer) -> OutputLayer:
    return jax.tree.map(lambda x: pad_to(x, *map(_aligned, x.shape)) if x.ndim else x, layer.cast())


def _cross_entropy(tiled: Tiled, total_classes: int) -> LinearHead:
    """The kernel stores each class's odds against the label, before their sum is known.

    A row's gradient is those times one factor, which can wait until after the other two products.
    """

    def evaluate(weights: Weights, features: Features, rows: RowInputs, stores: bool) -> Any:
        (labels, options), layer = rows.targets, tiled(weights.layer)
        label_logit, slope = _at_labels(layer, features, labels)
        class_weights = weights.class_weights
        if class_weights is None:
            own = jnp.arange(layer.num_classes, dtype=jnp.int32)
            own += collectives.index(layer.axis_name) * layer.num_classes
            class_weights = (own < total_classes).astype(jnp.float32)
        shares = None if options.smoothing is None else class_weights / total_classes
        guess = jnp.maximum(label_logit, jnp.finfo(jnp.float32).min)
        odds, parts = layer.odds(features, labels, guess, shares, stores)
        row = layer.merge_odds(parts)
        statistics = Statistics.of(row, label_logit, weights.class_weights is not None)
        losses, derivatives = statistics.losses(options, rows.kept)
        if odds is None:
            return safe_mul(rows.scales, losses)

        terms = statistics.gradient(jnp.ones_like(losses), options, total_classes)
        factor, offset, at_label = (jnp.where(rows.kept, x, 0) for x in terms)

        def rescaled(odds: Logits) -> Logits:
            """To the unscaled gradient itself."""
            by_tile = (factor[None] * exp_shifted(parts.max_logit, row.max_logit[None])).T
            by_class = jnp.repeat(by_tile, TILE_WIDTH, axis=1)[:, : odds.shape[1]]
            gradient = odds.astype(jnp.float32) * by_class
            if shares is not None:
                offsets = offset[:, None] * pad_to(class_weights, odds.shape[1])[None]
                gradient -= offsets / (
                    1 if weights.layer.temperature is None else weights.layer.temperature
                )
            return gradient.astype(odds.dtype)

        if shares is None:
            is_shifted = jnp.any(parts.max_logit != row.max_logit[None], axis=0)
            is_tiny = (
                jnp.abs(factor * jnp.where(rows.scales == 0, 1, rows.scales)) < _SMALLEST_FACTOR
            )
            is_needed = jnp.any(rows.kept & (is_shifted | is_tiny))
            # Unlike `cond`, a loop of at most one turn is sure to work in place.
            _, odds = lax.while_loop(
                lambda x: x[0], lambda x: (jnp.zeros_like(x[0]), rescaled(x[1])), (is_needed, odds)
            )
            left = jnp.where(is_needed | ~rows.kept, 1, factor)
        else:
            odds, left = rescaled(odds), jnp.ones_like(factor)
        local = layer.local(labels)
        places = jnp.arange(len(odds), dtype=jnp.int32), jnp.where(local < 0, odds.shape[1], local)
        entries = (at_label * slope / left).astype(odds.dtype)
        odds = odds.at[places].set(entries, mode="drop", unique_indices=True)
        factors = jnp.where(rows.kept, left * rows.scales, 0)
        return BlockGradient(odds, losses, (None, derivatives), factors)

    return LinearHead(lambda *x: evaluate(*x, stores=False), lambda *x: evaluate(*x, stores=True))


def _at_labels(tiled: TiledLayer, features: Features, labels: Array) -> tuple[PerRow, PerRow]:
    """Each label's logit, and its derivative in the product on the device that has the label."""
    layer, local = tiled.layer, tiled.local(labels)
    picked = jnp.take(layer.kernel, local, axis=layer.class_axis, mode="clip")
    factors = features.astype(layer.dtype), picked if layer.transposed else picked.T
    products = jnp.sum(jnp.multiply(*(x.astype(jnp.float32) for x in factors)), axis=1)
    bias, mask = jax.tree.map(
        lambda x: jnp.take(x, local, mode="clip"), (layer.bias, layer.class_mask)
    )
    products = products if bias is None else products + bias
    one_class = layer.replace(class_mask=mask, dtype=jnp.float32)
    logits = jnp.where(local < 0, 0, one_class.logits_of(products))
    slopes = one_class.pull_back(products, jnp.ones_like(products))
    return collectives.sum_across(logits, tiled.axis_name), slopes


def _token_statistics(tiled: Tiled, _: int) -> LinearHead:
    def values(weights: Weights, features: Features, rows: RowInputs) -> Summary:
        return tiled(weights.layer).summarize(features, rows.targets)

    def gradient(weights: Weights, features: Features, rows: RowInputs) -> BlockGradient:
        labels, summary, coefficients = rows.targets
        # A skipped row's summary is junk. With this one, each of its probabilities is at most 1.
        top, log_sum = (
            jnp.where(rows.kept, summary.top, jnp.inf),
            jnp.where(rows.kept, summary.log_sum, 0),
        )
        row = summary._replace(top=top, log_sum=log_sum), scale_rows(coefficients, rows.scales)
        return BlockGradient(tiled(weights.layer).statistics_gradient(features, labels, *row))

    return LinearHead(values, gradient)


def _distillation(beta: float | None) -> Callable[[Tiled, int], LinearHead]:
    def head(tiled: Tiled, _: int) -> LinearHead:
        def gradient(weights: Weights, features: Features, rows: RowInputs) -> BlockGradient:
            layer = tiled(weights.layer)
            student, products = layer.log_softmax(features)
            teacher, _ = tiled(weights.teacher).log_softmax(rows.targets)
            share: Any = weights.beta if beta is None else beta
            losses, d_logits = divergence(student, teacher, share, layer.axis_name)
            d_logits = jnp.where(rows.kept[:, None], scale_rows(d_logits, rows.scales), 0)
            d_products = weights.layer.pull_back(products, d_logits)
            return BlockGradient(d_products, jnp.where(rows.kept, losses, 0))

        def values(weights: Weights, features: Features, rows: RowInputs) -> PerRow:
            return safe_mul(rows.scales, gradient(weights, features, rows).losses)

        return LinearHead(values, gradient)

    return head


_HEADS = {
    "cross-entropy": _cross_entropy,
    "token statistics": _token_statistics,
    **{f"distillation, beta {beta}": _distillation(beta) for beta in (0, 1, None)},
}
