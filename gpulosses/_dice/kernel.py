"""The soft counts of a softmax in one pass over the pixels, and their gradient in a second.

Both run formulas of one pixel, in `_mosaic.short_rows` or for small examples in a single launch. A
pixel's marker is 1, or 0 if it is masked, or NaN if its mask is invalid.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from gpulosses._categorical.softmax import one_hot
from gpulosses._core.arguments import as_integers
from gpulosses._core.numerics import as_probability, ceil_div, nan_where, row_sum
from gpulosses._core.reduction import Aggregation, Reducer
from gpulosses._core.row_losses import stored_dtype
from gpulosses._cross_entropy.statistics import exp_shifted
from gpulosses._dice.counts import clip_cotangent, count_terms, weigh_errors, weighted_errors
from gpulosses._dice.softmax import PerClass, Probabilities, dominates
from gpulosses._mosaic.lanes import Lanes
from gpulosses._mosaic.launch import f32_array, launch
from gpulosses._mosaic.registers import Fragment
from gpulosses._mosaic.row_groups import exchange_buffer, sum_over_rows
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


def in_one_launch(
    squared: bool,
    finish: Callable[..., Array],
    wants_gradient: bool,
    by_pixel: Sequence[Array],
    by_class: Sequence[Array],
) -> list[Array]:
    """Each example's loss, and the gradient in the logits. A block makes both passes over one.

    Args:
        squared: as in `counts`.
        finish: from TP, the errors and the options to an example's loss.
        wants_gradient: whether there is a second pass.
        by_pixel: the logits, the targets and any mask.
        by_class: the losses' cotangent, `alpha`, `beta` and the options. Each is a scalar, or has
            an entry for each example and class.
    """
    arrays = _in_rows(*by_pixel)
    num_examples, num_pixels, num_classes = arrays[0].shape
    lanes = Lanes.for_rows(num_classes, itemsize=4).spread_over(num_pixels)
    vector = f32_array(num_classes)
    types = [jax.ShapeDtypeStruct(x.shape[2:] if x.shape[2] > 1 else (), x.dtype) for x in arrays]
    option_types = [vector if x.ndim else f32_array() for x in by_class]
    num_steps = ceil_div(num_pixels, lanes.num_rows)

    def body(inputs: Any, option_refs: Any, losses: Any, *gradients: Any, exchange: Any) -> None:
        example = Fragment().full(lax.axis_index("block"))
        options = [
            lanes.load(ref, num_classes, example) if x.ndim else Fragment().full(ref[0])
            for ref, x in zip(option_refs, by_class, strict=True)
        ]

        def pixels_at(step: Array) -> tuple[Array, Array, list[Array]]:
            pixel = step * lanes.num_rows + lanes.row()
            row = example * num_pixels + jnp.minimum(pixel, num_pixels - 1)
            loaded = (
                lanes.load(ref, x.shape[2], row) for ref, x in zip(inputs, arrays, strict=True)
            )
            return row, pixel < num_pixels, list(loaded)

        def count(step: Array, sums: list[Array]) -> list[Array]:
            _, is_real, args = pixels_at(step)
            terms = lanes.run(functools.partial(_terms, squared), args, types)
            terms = (jnp.where(lanes.as_vector(is_real), x, 0) for x in terms)
            return list(map(jnp.add, sums, terms))

        sums = lax.fori_loop(0, num_steps, count, [lanes.fragment.full(jnp.float32(0))] * 3)
        args = [*(sum_over_rows(lanes, x, exchange) for x in sums), *options]
        formula = functools.partial(_loss_and_cotangents, finish)
        loss, *cotangents = lanes.run(formula, args, [vector] * 3 + option_types)
        lanes.store(losses, 1, example, lanes.row() == 0, loss)

        def write_gradient(step: Array, _: None) -> None:
            row, is_real, (logits, *others) = pixels_at(step)
            args, shapes = [logits, *cotangents, *others], [types[0], *[vector] * 3, *types[1:]]
            [result] = lanes.run(functools.partial(_gradient, squared), args, shapes)
            lanes.store(gradients[0], num_classes, row, is_real, result)

        if wants_gradient:
            lax.fori_loop(0, num_steps, write_gradient, None)

    flat = [x.ravel() for x in arrays]
    results = [f32_array(num_examples), jax.ShapeDtypeStruct(flat[0].shape, flat[0].dtype)]
    kernel = launch(
        body, "dice", results[: 1 + wants_gradient], num_examples, exchange=exchange_buffer(lanes)
    )
    losses, *gradients = kernel(flat, [x.ravel() for x in by_class])
    return [losses, *(x.reshape(by_pixel[0].shape) for x in gradients)]


def _loss_and_cotangents(finish: Callable[..., Array], *arrays: PerClass) -> list[Array]:
    counts, (scale, alpha, beta, *options) = arrays[:3], arrays[3:]

    def loss_of(tp: PerClass, fp: PerClass, fn: PerClass) -> Array:
        return finish(tp, weighted_errors(alpha, beta, fp, fn), *options)

    loss, pullback = jax.vjp(loss_of, *counts)
    return [loss, *map(clip_cotangent, pullback(scale))]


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
