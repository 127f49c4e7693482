"""Token statistics from a kernel that stores no logits, and their gradient from a second one."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from gpulosses._categorical.heads import RowInputs, scale_rows
from gpulosses._core import collectives
from gpulosses._cross_entropy.statistics import shifted
from gpulosses._linear.fused.tiles import Classes, Tile, map_logits, quick_exp
from gpulosses._linear.layer import Features
from gpulosses._linear.passes import BlockGradient, LinearHead, Params
from gpulosses._linear.statistics import LOWEST_EXPONENT, NO_CLASS, Summary


def head(classes: Classes) -> LinearHead:
    def values(params: Params, features: Features, rows: RowInputs) -> Summary:
        labels = classes.local(rows.targets)
        by_tile = map_logits("statistics", _sums, params.layer, classes, features, labels)
        tops, firsts, others, weighted, at_label = by_tile
        top = classes.max(tops)
        firsts = jnp.where(tops == top[None], firsts + classes.first, NO_CLASS)
        # Under jax 0.11.2, XLA on an H200 gets `-max(-firsts)` wrong, so this needs `min`.
        argmax = collectives.min_across(jnp.min(firsts, axis=0), classes.axis_name)
        s = jnp.maximum(shifted(tops, top[None]), LOWEST_EXPONENT)
        # A tile's sums leave out its own top class, which counts unless it is the row's.
        terms = others + jnp.where(firsts == argmax[None], 0, 1.0), weighted + s * (1 + others)
        others, weighted = (classes.sum(jnp.exp(s) * x) for x in terms)
        return Summary.of(top, argmax, others, weighted, shifted(classes.sum(at_label), top))

    def gradient(params: Params, features: Features, rows: RowInputs) -> BlockGradient:
        labels, summary, coefficients = rows.targets
        # A skipped row's summary is junk. With this one, each of its probabilities is at most 1.
        top = jnp.where(rows.kept, summary.top, jnp.inf)
        log_sum = jnp.where(rows.kept, summary.log_sum, 0)
        labels = classes.local(labels)
        if (mask := params.layer.class_mask) is not None:  # A masked label gets no gradient.
            labels = jnp.where(mask[labels], labels, -1)
        row = labels, top, log_sum, scale_rows(coefficients, rows.scales)
        name = "statistics_gradient"
        return BlockGradient(map_logits(name, _gradient, params.layer, classes, features, row))

    return LinearHead(values, gradient)


def _sums(tile: Tile, columns: Array, label: Array, _: None) -> tuple[Array, ...]:
    top = jnp.max(tile.logits)
    first = jnp.min(jnp.where(tile.logits == top, columns, NO_CLASS))
    s = jnp.maximum(shifted(tile.logits, top), LOWEST_EXPONENT)
    exps = jnp.where(columns == first, 0, quick_exp(s))
    at_label = jnp.sum(jnp.where(columns == label, tile.logits, 0))
    return top, first, jnp.sum(exps), jnp.sum(exps * s), at_label


def _gradient(tile: Tile, columns: Array, row: Any, _: None) -> Array:
    label, top, log_sum, (constant, slope, at_label) = row
    log_p = jnp.maximum(shifted(tile.logits, top) - log_sum, LOWEST_EXPONENT)
    others = quick_exp(log_p) * (constant + slope * log_p)
    return tile.pull_back(jnp.where(columns == label, at_label, others))
