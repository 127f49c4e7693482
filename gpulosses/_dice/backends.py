"""From pixels to soft counts, in XLA or in the kernels, and from those to each example's loss."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from gpulosses._core.arguments import static_shape
from gpulosses._core.dispatch import Implementation, Kernel, Need, Op, float32_only
from gpulosses._core.early_gradients import Positions, with_early_gradients
from gpulosses._core.partitioning import Split, numbered
from gpulosses._core.reduction import Aggregation, Reducer
from gpulosses._core.row_losses import is_large, short_row_kernel, takes_gradient_of
from gpulosses._core.sharding import broadcast_like, row_template, sharded_with
from gpulosses._dice.arguments import classes_last
from gpulosses._dice.counts import soft_counts

# A block takes the pixels of one example, so with fewer most of its threads would be idle.
_MIN_ENTRIES_PER_EXAMPLE = 2**11
# Idle threads cost nothing while the card has room for all the blocks at once.
_FEW_EXAMPLES = 2**10
# Up to these, one block takes a whole example sooner than several take the launches of two passes.
_MAX_ENTRIES_IN_ONE_LAUNCH, _MAX_PIXELS_IN_ONE_LAUNCH = 2**12, 2**10
_PER_CLASS = "examples", None


@dataclasses.dataclass(frozen=True)
class Counter:
    """Finds TP and `alpha FP + beta FN`.

    Its arrays are the predictions and the targets as the user gave them, `alpha` and `beta` for
    each count, and any mask of the pixels.

    Attributes:
        axes: to count over, once the classes are last.
    """

    class_axis: int
    axes: tuple[int, ...]
    are_logits: bool
    squared: bool
    implementation: Implementation

    def in_xla(
        self, x: Array, y: Array, alpha: Array, beta: Array, where: Array | None = None
    ) -> list[Array]:
        x, y = classes_last(x, y, self.class_axis)
        pixels = Reducer(row_template(x), Aggregation(where))
        arrays = pixels.mask(x), pixels.mask(y), pixels.kept_or_all()[..., None], alpha, beta
        options = self.axes, self.are_logits, self.squared, self.class_axis == x.ndim - 1
        return list(soft_counts(*arrays, *options))

    def may_use_kernel(self, x: Array, reduces_classes: bool, *arrays: Array) -> bool:
        """If it was named, it must. x is the predictions, as `classes_last` gives them."""
        counts_pixels = x.ndim > 2 and self.axes == tuple(range(1, x.ndim - 1))
        needs = [
            float32_only(x),
            takes_gradient_of(arrays[0]),
            Need(jnp.issubdtype(arrays[0].dtype, jnp.floating), "the kernel takes float logits"),
            Need(self.are_logits, "the kernel takes logits, and not probabilities"),
            Need(self.class_axis == x.ndim - 1, "the kernel needs the classes on the last axis"),
            Need(counts_pixels, "the kernel counts over all axes but the batch and the classes"),
            Need(reduces_classes, "the kernel needs a `reduction` over the classes"),
        ]
        # Nothing runs here, so any function can stand in for the kernels' own.
        kernels = [f(self.in_xla, x, needs) for f in (_one_launch_kernel, _one_pass_kernel)]
        return bool(Op(self.in_xla, kernels, None, self.implementation).candidates(x))

    def losses_in_kernel(
        self,
        finish: Callable[..., Array],
        options: Sequence[Array],
        are_uniform: Sequence[bool],
        *arrays: Array,
    ) -> Array:
        """`finish(tp, errors, *options)`, which is one loss for each example.

        `are_uniform` says which of `alpha`, `beta` and the options repeat a single number.
        """
        count = len(arrays)

        def reference(*inputs: Array) -> Array:
            return finish(*self.in_xla(*inputs[:count]), *inputs[count:])

        def in_xla(wanted: Positions, x: Array, *rest: Array) -> list[Array]:
            *others, scale = rest
            losses, pullback = jax.vjp(lambda x: reference(x, *others), x)
            return [losses, *(pullback(broadcast_like(scale, losses)) if wanted else ())]

        def in_two_passes(wanted: Positions, *inputs: Array) -> list[Array]:
            own, (*options, scale) = inputs[:count], inputs[count:]
            counts = self._counts_op(own)
            if not counts.candidates(own[0]):  # Split into two ops, XLA would count twice.
                return in_xla(wanted, *inputs)
            losses, pullback = jax.vjp(lambda *x: finish(*x, *options), *counts(*own))
            if not wanted:
                return [losses]
            return [losses, *self._gradient_op(own)(*own, *pullback(broadcast_like(scale, losses)))]

        def in_one_launch(wanted: Positions, *inputs: Array) -> list[Array]:
            from gpulosses._dice import kernel

            (x, y, alpha, beta, *where), (*options, scale) = inputs[:count], inputs[count:]
            # A scalar saves the launch that would fill an array.
            pairs = zip((alpha, beta, *options), are_uniform, strict=True)
            by_class = [scale, *(z[0, 0] if is_uniform else z for z, is_uniform in pairs)]
            return kernel.in_one_launch(
                self.squared, finish, bool(wanted), [x, y, *where], by_class
            )

        def evaluate(wanted: Positions, scale: Array, _: Array, *inputs: Array) -> Any:
            run, fallback = (functools.partial(f, wanted) for f in (in_one_launch, in_two_passes))
            kernels = [_one_launch_kernel(run, inputs[0])]
            op = Op(fallback, kernels, None, self.implementation, has_fallback=True)
            return op(*inputs, scale)

        expected = 1 / static_shape(arrays[0])[0]
        losses = with_early_gradients(lambda _, *x: reference(*x), evaluate, (0,), expected)
        kept = arrays[4].astype(bool) if count > 4 else jnp.array(True)
        x = sharded_with(arrays[0], *map(row_template, [*arrays[2:4], *options]))
        return losses(jnp.ones((), jnp.float32), kept, x, *arrays[1:], *options)

    def _counts_op(self, arrays: Sequence[Array]) -> Op:
        def in_kernel(*arrays: Array) -> list[Array]:
            from gpulosses._dice import kernel

            return kernel.counts(self.squared, *arrays)

        split = Split(_axes_of(*arrays), [_PER_CLASS] * 2)
        return Op(self.in_xla, [_one_pass_kernel(in_kernel, arrays[0])], split, self.implementation)

    def _gradient_op(self, arrays: Sequence[Array]) -> Op:
        """It also takes the cotangents of the counts, last."""

        def in_xla(x: Array, *rest: Array) -> list[Array]:
            return list(jax.vjp(lambda x: self.in_xla(x, *rest[:-2]), x)[1](list(rest[-2:])))

        def in_kernel(*arrays: Array) -> list[Array]:
            from gpulosses._dice import kernel

            return [kernel.gradient(self.squared, *arrays[-2:], *arrays[:-2])]

        axes = _axes_of(*arrays)
        split = Split([*axes, _PER_CLASS, _PER_CLASS], axes[:1])
        return Op(in_xla, [_one_pass_kernel(in_kernel, arrays[0])], split, self.implementation)


def _one_pass_kernel(run: Callable[..., Any], x: Array, needs: Sequence[Need] = ()) -> Kernel:
    def wins(shape: tuple[int, ...], *_: tuple[int, ...]) -> Need:
        return is_large(shape) if fills_blocks.is_met else fills_blocks

    fills_blocks = _fills_blocks(static_shape(x))
    return short_row_kernel("dice", run, x, needs)._replace(wins=wins)


def _one_launch_kernel(run: Callable[..., Any], x: Array, needs: Sequence[Need] = ()) -> Kernel:
    def wins(shape: tuple[int, ...], *_: tuple[int, ...]) -> Need:
        return Need(True, "") if shape[0] <= _FEW_EXAMPLES else _fills_blocks(shape)

    shape = static_shape(x)
    fits = math.prod(shape[1:]) <= _MAX_ENTRIES_IN_ONE_LAUNCH
    fits &= math.prod(shape[1:-1]) <= _MAX_PIXELS_IN_ONE_LAUNCH
    needs = [*needs, Need(fits, "the examples are too large for one launch")]
    kernel = short_row_kernel("one-launch dice", run, x, needs)
    return kernel._replace(wins=wins, wins_under_vmap=lambda *_: False)


def _fills_blocks(shape: tuple[int, ...]) -> Need:
    fills = math.prod(shape[1:]) >= _MIN_ENTRIES_PER_EXAMPLE
    return Need(fills, "XLA is faster where each example has so few pixels")


def _axes_of(x: Array, y: Array, *rest: Array) -> list[Any]:
    whole = "examples", *numbered("pixels", x.ndim - 2), None
    return [whole, whole[: y.ndim], _PER_CLASS, _PER_CLASS, *[whole[:-1]] * len(rest[2:])]
