"""Softmax cross-entropy of integer labels with all its first derivatives, in few passes.

Both the loss on logits and the loss on features are built on `Evaluator`.
"""

import dataclasses
import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from gpulosses._core import devices
from gpulosses._core.derivatives import custom_jvp, disguise, jvp_of_moving, vary_with
from gpulosses._core.dispatch import Implementation, Twins
from gpulosses._core.numerics import times
from gpulosses._core.row_statistics import Partial, PerRow, Slopes, Statistics, gap, odds
from gpulosses._core.softmax import Logits, at_label, one_hot, softmax

SKIPPED = -1

# Eight blocks hold a row in shared memory.
_MAX_KERNEL_ROW_BYTES = 8 * 220 * 2**10
# A block of threads for each row repays its fixed work only on long rows.
_FEWEST_CLASSES_FOR_KERNEL = 4096


class Options(NamedTuple):
    """Either may be `None`, which costs less than 0."""

    smoothing: PerRow | None
    z_loss: PerRow | None


class Evaluation(NamedTuple):
    """A skipped row has 0 in each.

    Attributes:
        losses: not scaled.
        option_slopes: the losses' derivatives in the options.
        gradient: of the scaled losses, in the logits.
    """

    losses: PerRow
    option_slopes: Options
    gradient: Logits


def plain_losses(
    logits: Logits, labels: Int[Array, "*rows"], options: Options, entries: Array | None = None
) -> PerRow:
    """The form whose derivatives of every order are precise. Masked `entries` hold -inf."""
    law = softmax(logits)
    surprise = 0 - at_label(one_hot(labels, logits.shape[-1]), law.log_p)
    entries = jnp.ones(logits.shape, bool) if entries is None else entries
    count = jnp.maximum(jnp.sum(entries, axis=-1, keepdims=True, dtype=logits.dtype), 1)
    mean_surprise = -jnp.sum(jnp.where(entries, law.log_p, 0) / count, axis=-1)
    return _combine(surprise, mean_surprise, law.log_normaliser, options)


def _combine(
    surprise: PerRow, mean_surprise: PerRow, log_total: PerRow, options: Options
) -> PerRow:
    losses, (smoothing, z_loss) = surprise, options
    if smoothing is not None:
        losses = times(1 - smoothing, losses) + times(smoothing, mean_surprise)
    if z_loss is not None:
        losses += z_loss * jnp.square(jnp.where((z_loss == 0) & jnp.isinf(log_total), 0, log_total))
    return losses


def _summarise(logits: Logits, labels: Array, dtype: Any) -> Partial:
    largest = jnp.max(logits, axis=-1, keepdims=True).astype(dtype)
    rivals = jnp.where(one_hot(labels, logits.shape[-1]), 0, odds(disguise(logits), largest))
    mean_gap = jnp.sum(gap(logits.astype(dtype), largest) / logits.shape[-1], axis=-1)
    return Partial(largest[..., 0], jnp.sum(rivals, axis=-1), mean_gap, jnp.ones_like(mean_gap))


def _picked(logits: Logits, labels: Array) -> PerRow:
    return jnp.take_along_axis(logits, labels[..., None], axis=-1, mode="clip")[..., 0]


@dataclasses.dataclass(frozen=True)
class Evaluator:
    """Takes logits, labels that are classes or `SKIPPED`, each row's scale, and `Options`.

    Attributes:
        gradient_dtype: what to round the gradient to.
        in_one_pass: has the kernel write the gradient. Otherwise XLA forms it from the kernel's
            statistics, which reads the logits again but fuses with whatever uses it.
        class_axis_name: the devices among which the classes are shared out. Each gets its own
            part of the gradient, and the first gets the other results, so sum those over devices.
    """

    implementation: Implementation
    gradient_dtype: Any
    in_one_pass: bool
    class_axis_name: devices.AxisName = None

    def __call__(
        self, logits: Logits, labels: Array, scales: PerRow, options: Options
    ) -> Evaluation:
        leaves, structure = jax.tree.flatten((logits, labels, scales, options))

        def flat(method: Callable[..., Evaluation]) -> Callable[..., list[Array]]:
            return lambda *leaves: jax.tree.leaves(method(*structure.unflatten(leaves)))

        twins = self._twins(logits, scales.dtype, flat(self._in_kernel), flat(self._in_xla))
        evaluate = twins if self.class_axis_name is None else flat(self._on_devices)
        function = custom_jvp(lambda *leaves: list(evaluate(*leaves)))

        def jvp(primals: Any, tangents: Any) -> tuple[list[Array], list[Array]]:
            return function(*primals), jvp_of_moving(flat(self._plainly), primals, tangents)

        function.defjvp(jvp, symbolic_zeros=True)
        results = function(vary_with(logits, *leaves), *leaves[1:])
        return jax.tree.structure(Evaluation(labels, options, logits)).unflatten(results)

    def may_use_kernel(self, logits: Logits, dtype: Any) -> bool:
        return self._twins(logits, dtype, None, None).may_use_kernel()

    def _twins(self, logits: Logits, dtype: Any, kernel: Any, reference: Any) -> Twins:
        limitation = None
        if dtype != jnp.float32 or logits.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
            limitation = f"the kernel needs float32, bfloat16 or float16 logits, not {logits.dtype}"
        elif logits.shape[-1] * logits.dtype.itemsize > _MAX_KERNEL_ROW_BYTES:
            limitation = f"the kernel takes rows of up to {_MAX_KERNEL_ROW_BYTES:,} bytes"
        is_faster = logits.shape[-1] >= _FEWEST_CLASSES_FOR_KERNEL
        return Twins(kernel, reference, self.implementation, limitation, is_faster)

    def _plainly(
        self, logits: Logits, labels: Array, scales: PerRow, options: Options
    ) -> Evaluation:
        kept = labels != SKIPPED

        def losses(logits: Logits, options: Options) -> PerRow:
            hidden = jnp.where(kept[..., None], logits, 0)
            return jnp.where(kept, plain_losses(hidden, jnp.maximum(labels, 0), options), 0)

        rows = devices.concatenated(logits.astype(scales.dtype), self.class_axis_name, axis=-1)
        values, pullback = jax.vjp(losses, rows, options)
        gradient = devices.own_part(pullback(scales)[0], self.class_axis_name, axis=-1)
        option_slopes = pullback(jnp.ones_like(values))[1]
        return self._share(Evaluation(values, option_slopes, gradient.astype(self.gradient_dtype)))

    def _share(self, results: Evaluation) -> Evaluation:
        is_first = devices.index(self.class_axis_name) == 0
        losses, option_slopes = jax.tree.map(lambda x: jnp.where(is_first, x, 0), results[:2])
        return Evaluation(losses, option_slopes, results.gradient)

    def _on_devices(
        self, logits: Logits, labels: Array, scales: PerRow, options: Options
    ) -> Evaluation:
        """The devices swap four numbers a row. XLA then forms each one's part of the gradient."""
        size, axis_name = logits.shape[-1], self.class_axis_name
        own = labels - size * jnp.asarray(devices.index(axis_name), labels.dtype)
        is_own = (own >= 0) & (own < size)
        own = jnp.where(labels == SKIPPED, SKIPPED, jnp.where(is_own, own, size))

        def in_kernel(logits: Logits, labels: Array) -> Sequence[Array]:
            return self._kernel(logits, labels, None, options)[0][:3]

        def in_xla(logits: Logits, labels: Array) -> Sequence[Array]:
            return _summarise(logits, labels, scales.dtype)[:3]

        summary = self._twins(logits, scales.dtype, in_kernel, in_xla)(logits, own)
        picked = jnp.where(is_own, _picked(logits, own).astype(scales.dtype), 0)
        board = devices.concatenated(jnp.stack([*summary, picked])[None], axis_name)
        share = jnp.full_like(picked, 1 / len(board))
        parts = [Partial(top, rivals, share * gaps, share) for top, rivals, gaps, _ in board]
        statistics = Statistics.of(Partial.merge(parts, odds), jnp.sum(board[:, 3], axis=0))
        return self._share(self._finish(statistics, None, logits, own, scales, options))

    def _in_xla(
        self, logits: Logits, labels: Array, scales: PerRow, options: Options
    ) -> Evaluation:
        picked = at_label(one_hot(labels, logits.shape[-1]), logits.astype(scales.dtype))
        statistics = Statistics.of(_summarise(logits, labels, scales.dtype), picked)
        return self._finish(statistics, None, logits, labels, scales, options)

    def _in_kernel(
        self, logits: Logits, labels: Array, scales: PerRow, options: Options
    ) -> Evaluation:
        row, gradient = self._kernel(logits, labels, scales if self.in_one_pass else None, options)
        statistics = Statistics.of(row, _picked(logits, labels).astype(scales.dtype))
        return self._finish(statistics, gradient, logits, labels, scales, options)

    def _kernel(
        self, logits: Logits, labels: Array, scales: PerRow | None, options: Options
    ) -> tuple[Partial, Array | None]:
        """Given `scales`, it writes the gradient too."""
        per_row, structure = jax.tree.flatten(() if scales is None else (scales, options))

        def slopes(statistics: Statistics, *scalars: Array) -> Slopes:
            scale, (smoothing, z_loss) = structure.unflatten(scalars)
            return statistics.slopes(scale, smoothing, z_loss, logits.shape[-1])

        kernel = importlib.import_module("gpulosses._kernels.cross_entropy").CrossEntropy(
            None if scales is None else slopes,
            logits.dtype if scales is None else self.gradient_dtype,
            needs_mean_gap=options.smoothing is not None,
        )
        partials, gradient = kernel(
            logits.reshape(-1, logits.shape[-1]),
            labels.ravel().astype(jnp.int32),
            *(x.ravel() for x in per_row),
        )
        partials = jax.tree.map(lambda x: x.reshape(labels.shape), partials)
        return Partial.merge(partials, odds), gradient

    def _finish(
        self,
        statistics: Statistics,
        gradient: Array | None,
        logits: Logits,
        labels: Array,
        scales: PerRow,
        options: Options,
    ) -> Evaluation:
        kept = labels != SKIPPED
        largest, label_gap, rivals, mean_gap = statistics
        log_sum = jnp.where(label_gap == 0, jnp.log1p(rivals), jnp.log(rivals + jnp.exp(label_gap)))
        terms = log_sum - label_gap, log_sum - mean_gap, largest + log_sum
        losses, pullback = jax.vjp(functools.partial(_combine, *terms), options)
        per_row = losses, pullback(jnp.ones_like(losses))[0]

        if gradient is None:
            num_classes = logits.shape[-1] * devices.count(self.class_axis_name)
            slopes = statistics.slopes(scales, *options, num_classes)
            factor, offset, label_slope = (x[..., None] for x in slopes)
            gradient = factor * odds(logits, largest[..., None]) - offset
            gradient = jnp.where(one_hot(labels, logits.shape[-1]), label_slope, gradient)
            gradient = jnp.where(kept[..., None], gradient, 0).astype(self.gradient_dtype)
        losses, option_slopes = jax.tree.map(lambda x: jnp.where(kept, x, 0), per_row)
        return Evaluation(losses, option_slopes, gradient.reshape(logits.shape))
