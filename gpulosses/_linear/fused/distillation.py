"""Distillation, which stores a block of both sets of logits, and goes through it once or twice.

The kernel of each product also gives the normalisers, which would each take two more passes.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from gpulosses._categorical.heads import RowInputs
from gpulosses._categorical.softmax import Logits, PerRow
from gpulosses._core.numerics import safe_mul
from gpulosses._cross_entropy.statistics import exp_shifted, shifted
from gpulosses._linear import divergence
from gpulosses._linear.fused.tiles import Classes, Tile, map_logits, quick_exp
from gpulosses._linear.layer import Features
from gpulosses._linear.passes import BlockGradient, LinearHead, Params
from gpulosses._mosaic import SIDE_MULTIPLE
from gpulosses._mosaic.short_rows import map_rows

_MAX_PART_LENGTH = 768  # A warp can hold two parts of this length.


class _Distribution(NamedTuple):
    logits: Logits
    top: PerRow
    log_sum: PerRow

    @property
    def log_p(self) -> Logits:
        return shifted(self.logits, self.top) - self.log_sum


class _Block(NamedTuple):
    """What the second kernel takes. There, it is one part of one row."""

    student: _Distribution
    teacher: _Distribution
    beta: Any
    soft_cap: Array | None
    temperature: Array | None
    scales: PerRow
    kept: Array
    of_student: PerRow | None = None

    def sums(self) -> divergence.Sums:
        return divergence.sums(self.student.log_p, self.teacher.log_p, self.beta)

    def gradient(self) -> Logits:
        both = self.student.log_p, self.teacher.log_p
        d_logits = self.scales * divergence.gradient(*both, self.beta, self.of_student)
        tile = Tile(self.student.logits, self.soft_cap, self.temperature)
        return jnp.where(self.kept, tile.pull_back(d_logits), 0)

    def map_parts(self, function: Callable[["_Block"], PyTree], fixed_beta: Any) -> PyTree:
        """Results have the rows on their first axis, and the parts on their second."""
        count, num_classes = self.student.logits.shape
        leaves, structure = jax.tree.flatten(self)
        lengths = range(SIDE_MULTIPLE, _MAX_PART_LENGTH + 1, SIDE_MULTIPLE)
        length = max(x for x in lengths if num_classes % x == 0)

        def on_part(*leaves: Array) -> PyTree:
            part = structure.unflatten(leaves)
            return function(part if fixed_beta is None else part._replace(beta=fixed_beta))

        parts = (x.reshape((count, -1, length) if x.ndim == 2 else (-1, 1, 1)) for x in leaves)
        return map_rows("head_divergence", on_part, *parts)


def head(fixed_beta: float | None, classes: Classes) -> LinearHead:
    def evaluate(with_gradient: bool, params: Params, features: Features, rows: RowInputs) -> Any:
        """The scaled losses, or a `BlockGradient`."""
        layer, beta = params.layer, params.beta if fixed_beta is None else fixed_beta
        pairs = (layer, features), (params.teacher, rows.targets)
        student, teacher = (_distribution(*x, classes) for x in pairs)
        options = params.beta, layer.soft_cap, layer.temperature
        block = _Block(student, teacher, *options, rows.scales, rows.kept)
        # The forward divergence's gradient does not depend on its value.
        is_early = with_gradient and fixed_beta == 0
        by_part, d_products = block.map_parts(
            lambda x: (x.sums(), x.gradient() if is_early else None), fixed_beta
        )
        sums = jax.tree.map(lambda x: classes.sum(x[..., 0].T), by_part)
        losses = jnp.where(rows.kept, divergence.loss(sums, beta), 0)  # pyright: ignore
        if not with_gradient:
            return safe_mul(rows.scales, losses)
        if not is_early:
            block = block._replace(of_student=sums.of_student)
            d_products = block.map_parts(_Block.gradient, fixed_beta)
        return BlockGradient(d_products.reshape(len(features), -1), losses)

    return LinearHead(functools.partial(evaluate, False), functools.partial(evaluate, True))


def _distribution(layer: Any, features: Features, classes: Classes) -> _Distribution:
    def epilogue(tile: Tile, *_: Any) -> tuple[Array, ...]:
        top = jnp.max(tile.logits)
        return tile.logits, top, jnp.sum(quick_exp(shifted(tile.logits, top)))

    logits, tops, sums = map_logits("logits", epilogue, layer, classes, features)
    top = classes.max(tops)
    return _Distribution(logits, top, jnp.log(classes.sum(sums * exp_shifted(tops, top[None]))))
