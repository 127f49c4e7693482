"""The route from the arguments to the kernel, which also masks, weighs and sums the scores.

It reads the mask and the weights in the shapes that the user gave them, so that area weights are
never broadcast in memory.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from gpulosses._core.arguments import as_real_array, static_shape
from gpulosses._core.autodiff import partial_by_position
from gpulosses._core.dispatch import Implementation, Need, Op, float32_only
from gpulosses._core.early_gradients import Positions, with_early_gradients
from gpulosses._core.numerics import along_leading_axes
from gpulosses._core.partitioning import Split, numbered
from gpulosses._core.reduction import Aggregation, Reducer
from gpulosses._core.row_losses import short_row_kernel
from gpulosses._core.sharding import broadcast_like, sharded_with
from gpulosses._crps.reference import Ensemble, PerExample, scores

_FILLS_THE_CARD = 2**16  # Examples.


@dataclasses.dataclass(frozen=True)
class Scorer:
    """Its arrays are `(x, y, where, *factors)`, and each score is multiplied by all the factors.

    x has the members last. The others are scalars, or have y's rank and broadcast to it.

    Attributes:
        axis: where the user's array has the members. The kernel reads them from there.
    """

    fair: bool
    axis: int
    is_summed: bool
    implementation: Implementation

    def in_kernel(
        self, aggregation: Aggregation, reducer: Reducer, x: Ensemble, y: PerExample
    ) -> Array | None:
        """The reduced scores, or `None` if the kernel may not run. If it was named, it must."""
        if not self.op((), [x, y], [float32_only(reducer.ones)]).candidates(x):
            return None
        # A float16 gradient would underflow in the kernel, before a loss scale reached it.
        x, y = (z if z.dtype == jnp.bfloat16 else z.astype(jnp.float32) for z in (x, y))
        where, weights = jnp.array(True), []
        if aggregation.where is not None:
            where = lax.broadcast_to_rank(as_real_array("where", aggregation.where), y.ndim)
        if aggregation.weights is not None:
            given = as_real_array("weights", aggregation.weights).astype(jnp.float32)
            weights = [lax.broadcast_to_rank(given, y.ndim)]
            y = sharded_with(y, reducer.weights_or_ones())
        if reducer.weight_scale is not None:
            weights.append(reducer.weight_scale)

        def evaluate(wanted: Positions, cotangent: Array, _: Array, *arrays: Array) -> Any:
            return self.op(wanted, [*arrays, cotangent])(*arrays, cotangent)

        def scaled(scale: Array, expected: float) -> Array:
            losses = with_early_gradients(
                lambda _, *arrays: self._weighted(*arrays), evaluate, (0, 1), expected
            )
            kept = jnp.array(True) if reducer.kept is None else reducer.kept
            # The scale is a factor of each score, as their sum could overflow without it.
            return losses(jnp.ones((), jnp.float32), kept, x, y, where, *weights, scale)

        return reducer.reduce_early(scaled)

    def op(self, wanted: Positions, arrays: Sequence[Array], needs: Sequence[Need] = ()) -> Op:
        """From the arrays and a scalar cotangent to the scores and the `wanted` gradients."""
        x, y, *others = arrays
        examples = numbered("examples", y.ndim)
        inputs = [(*examples, None), examples]
        broadcast = [
            tuple(
                None if size == 1 else name for name, size in zip(examples, z.shape, strict=False)
            )
            for z in others
        ]
        results = [() if self.is_summed else examples, *(inputs[i] for i in wanted)]
        kernel = short_row_kernel("CRPS", functools.partial(self._run, wanted), x, needs)
        # It takes fewer launches than XLA, and so wins at any size.
        kernel = kernel._replace(wins=lambda *_: Need(True, ""), settings=self.axis)
        reference = functools.partial(self._in_xla, wanted)
        split = Split([*inputs, *broadcast], results)
        return _JoiningOp(
            reference, [kernel], split, self.implementation, scorer=self, wanted=wanted
        )

    def _run(self, wanted: Positions, x: Ensemble, *others: Array) -> list[Array]:
        from gpulosses._crps.kernel import ScoreKernel

        # XLA cancels these transposes against those that moved the members last.
        arrays = jnp.moveaxis(x, -1, self.axis), *others
        results = ScoreKernel(self.fair, self.axis, self.is_summed, wanted, arrays)()
        if 0 in wanted:
            results[1] = jnp.moveaxis(results[1], self.axis, -1)
        return results

    def _in_xla(self, wanted: Positions, *arrays: Array) -> list[Array]:
        weighted = partial_by_position(self._weighted, arrays[:-1])
        values, pullback = jax.vjp(weighted, {i: arrays[i] for i in wanted})
        return [values, *pullback(broadcast_like(arrays[-1], values))[0].values()]

    def _weighted(self, x: Ensemble, y: PerExample, where: Array, *factors: Array) -> Array:
        x, y = x.astype(jnp.float32), y.astype(jnp.float32)
        weights = functools.reduce(jnp.multiply, factors)
        reducer = Reducer(y, Aggregation(where, weights, "sum" if self.is_summed else "none"))
        return reducer.reduce(scores(self.fair, reducer.mask(x), reducer.mask(y)))


@dataclasses.dataclass(frozen=True, eq=False)
class _JoiningOp(Op):
    """Under `vmap`, the batch becomes one more axis of examples, so that blocks are still full."""

    scorer: Scorer = dataclasses.field(kw_only=True)
    wanted: Positions = dataclasses.field(kw_only=True)

    def vmapped(self, axes: tuple[int | None, ...], *arrays: Array) -> list[Array]:
        if axes[0] is None:  # Joining would copy the ensemble for each entry of the batch.
            return super().vmapped(axes, *arrays)
        x, y = jax.vmap(lambda x, y: (x, y), axes[:2])(*arrays[:2])
        is_summed = self.scorer.is_summed
        if is_summed and math.prod(static_shape(y)[1:]) >= _FILLS_THE_CARD:
            return super().vmapped(axes, *arrays)  # Joining would write each score to memory.
        others = (
            along_leading_axes(z[None] if axis is None else jnp.moveaxis(z, axis, 0), y)
            for z, axis in zip(arrays[2:], axes[2:], strict=True)
        )
        joined = x, y, *others
        scorer = dataclasses.replace(self.scorer, axis=self.scorer.axis + 1, is_summed=False)
        scores, *gradients = scorer.op(self.wanted, joined)(*joined)
        return [jnp.sum(scores, range(1, y.ndim)) if is_summed else scores, *gradients]
