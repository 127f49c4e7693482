"""The three heads in plain JAX, on one block of examples.

With the classes on several devices, only the first gets a loss, so sum those over the devices.
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from gpulosses._categorical.heads import Head, RowInputs, scale_rows, scaled_losses
from gpulosses._categorical.softmax import Logits, PerRow
from gpulosses._core import collectives
from gpulosses._core.collectives import AxisName
from gpulosses._core.compat import block_cse
from gpulosses._core.numerics import safe_mul
from gpulosses._linear import divergence
from gpulosses._linear.layer import Features
from gpulosses._linear.passes import BlockGradient, LinearHead, Params
from gpulosses._linear.statistics import LOWEST_EXPONENT, Summary, columns_of, summarize


def on_logits(head: Head, weighs_classes: bool) -> LinearHead:
    def values(params: Params, features: Features, rows: RowInputs) -> PerRow:
        return scaled_losses(head, params.layer.logits(features), rows, params.class_weights)

    def gradient(params: Params, features: Features, rows: RowInputs) -> BlockGradient:
        layer, products = params.layer, params.layer.products(features)
        store_as = layer.dtype if layer.is_affine else None
        result = head(layer.logits_of(products), rows, params.class_weights, store_as)
        d_products = layer.pull_back(products, result.d_logits)
        by_class = result.class_derivatives if weighs_classes else None
        return BlockGradient(d_products, result.losses, result.target_derivatives, None, by_class)

    return LinearHead(values, gradient, weighs_classes)


def token_statistics(axis_name: AxisName) -> LinearHead:
    """Its targets are the labels, and for the gradient also a `Summary` and `Coefficients`."""

    def values(params: Params, features: Features, rows: RowInputs) -> Summary:
        logits = jnp.where(rows.kept[..., None], params.layer.logits(features), 0)
        return summarize(logits, rows.targets, axis_name)

    def gradient(params: Params, features: Features, rows: RowInputs) -> BlockGradient:
        (labels, summary, coefficients), layer = rows.targets, params.layer
        constant, slope, at_label = (x[..., None] for x in scale_rows(coefficients, rows.scales))
        products = layer.products(features)
        logits = jnp.where(rows.kept[..., None], layer.logits_of(products), -jnp.inf)
        log_p = jnp.maximum(summary.log_p(logits), LOWEST_EXPONENT)
        is_label = columns_of(logits, axis_name) == labels[..., None]
        d_logits = jnp.where(is_label, at_label, jnp.exp(log_p) * (constant + slope * log_p))
        return BlockGradient(layer.pull_back(products, d_logits))

    return LinearHead(values, gradient)


def distillation(fixed_beta: float | None, axis_name: AxisName) -> LinearHead:
    """Its targets are the teacher's features. Unless beta is fixed, `params` holds it."""

    def evaluate(logits: Logits, params: Params, rows: RowInputs) -> tuple[PerRow, Logits]:
        both = logits, params.teacher.logits(rows.targets)  # pyright: ignore
        both = (jnp.where(rows.kept[..., None], x, 0) for x in both)
        student, teacher = (summarize(x, None, axis_name).log_p(x) for x in both)
        beta: Any = params.beta if fixed_beta is None else fixed_beta
        sums = collectives.sum_across(divergence.sums(student, teacher, beta), axis_name)
        own = None if sums.of_student is None else sums.of_student[..., None]
        # If the gradient shared steps with the sums, XLA would fuse them into one slow kernel.
        d_logits = divergence.gradient(block_cse(student), block_cse(teacher), beta, own)
        losses = on_first_device(divergence.loss(sums, beta), axis_name)
        return losses, scale_rows(d_logits, rows.scales)

    def values(params: Params, features: Features, rows: RowInputs) -> PerRow:
        return safe_mul(rows.scales, evaluate(params.layer.logits(features), params, rows)[0])

    def gradient(params: Params, features: Features, rows: RowInputs) -> BlockGradient:
        layer, products = params.layer, params.layer.products(features)
        losses, d_logits = evaluate(layer.logits_of(products), params, rows)
        d_logits = jnp.where(rows.kept[..., None], d_logits, 0)
        return BlockGradient(layer.pull_back(products, d_logits), losses)

    return LinearHead(values, gradient)


def on_first_device(x: Array, axis_name: AxisName) -> Array:
    return x if axis_name is None else jnp.where(collectives.index(axis_name) == 0, x, 0)
