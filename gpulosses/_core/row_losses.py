"""The route of a loss of rows, such as logits and labels, to a kernel that reads them once."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from gpulosses._core import explanation
from gpulosses._core.arguments import fit_like, fit_to, static_shape
from gpulosses._core.autodiff import partial_by_position
from gpulosses._core.axes import RowReducer
from gpulosses._core.collectives import AxisName
from gpulosses._core.dispatch import Implementation, Kernel, Need, Op, float32_only, has_entries
from gpulosses._core.early_gradients import Positions, with_early_gradients
from gpulosses._core.jaxprs import interpret
from gpulosses._core.partitioning import Coupling, Split, numbered
from gpulosses._core.sharding import broadcast_like, sharded_with

_MAX_SHORT_ROW = 8192  # A block of threads holds it in its registers.
# Below this, a call's time is that of its launches, and XLA can fuse the loss with its neighbours.
_MIN_SIZE_FOR_KERNEL = 2**15
_MAX_SIZE = 2**31 - 2**20  # A block counts a little past the end, in 32 bits.
MASKS_ONLY_ROWS = "the kernel takes masks of examples, but not of classes or features"


def short_row_kernel(
    name: str,
    run: Callable[..., Any],
    x: Array,
    needs: Sequence[Need],
    max_length: int = _MAX_SHORT_ROW,
) -> Kernel:
    """A back end that runs `_mosaic.short_rows` over the last axis of x, its first argument."""
    *rows, length = static_shape(x)
    lengths = f"the kernel takes rows of 2 to {max_length:,} entries, not {length:,}"
    sizes = f"the kernel takes up to {_MAX_SIZE:,} entries"
    fits = (
        Need(2 <= length <= max_length, lengths),
        Need(math.prod(rows) * length <= _MAX_SIZE, sizes),
    )
    return Kernel(name, run, [], [*needs, *fits], is_large, smem_bytes=80 * 2**10)


def is_large(shape: tuple[int, ...], *_: tuple[int, ...]) -> Need:
    return has_entries(_MIN_SIZE_FOR_KERNEL, shape)


def _at_any_size(kernel: Kernel, x: Array) -> Kernel:
    """The same kernel, as the default on a small x too, for which XLA takes more launches.

    That leaves out `vmap`, which would give each small example a block of mostly idle threads.
    """
    is_worth_a_block = is_large(static_shape(x)).is_met
    return kernel._replace(
        wins=lambda *_: Need(True, ""), wins_under_vmap=lambda *_: is_worth_a_block
    )


def as_row_option(reducer: RowReducer, name: str, value: ArrayLike) -> Array:
    """One for each row. A scalar stays one, which saves a kernel the launch that fills an array."""
    if jnp.ndim(value):
        return fit_like(reducer.ones, name, value)
    return fit_to(name, value, (), reducer.ones.dtype)


def stored_dtype(x: Array) -> Any:
    """That in which a kernel reads x. Half precision stays as it is."""
    return x.dtype if x.dtype in (jnp.bfloat16, jnp.float16) else jnp.float32


def takes_gradient_of(x: Array) -> Need:
    """A float16 gradient would underflow in the kernel, before a loss scale reached it."""
    return Need(stored_dtype(x) != jnp.float16, "the kernel does not take float16 inputs")


@dataclasses.dataclass(eq=False)
class RowLoss:
    """A loss of two or more rows, and of any options. Those are scalars, or have one entry a row.

    Attributes:
        name: for `explain`.
        given: the rows as the user gave them. Only their types are kept, as this outlives a trace.
        losses: from those arguments, in their compute dtype, to each row's loss. It runs anywhere,
            and gives every derivative.
        formula: from one row of each to its loss and its gradients, in a form that `_mosaic.lanes`
            can run. With `None`, short rows have no kernel of their own.
        num_gradients: in how many of the first rows the kernels give the gradient.
        long_row_kernels: from the rows, whether the gradient is wanted, and their needs.
        max_short_row: the length up to which `formula` is used in place of those.
        needs: what the kernels need of this loss's own options.
    """

    name: str
    given: Sequence[Any]
    losses: Callable[..., Array]
    formula: Callable[..., Sequence[Array]] | None
    implementation: Implementation
    num_gradients: int = 1
    long_row_kernels: Callable[..., list[Kernel]] = lambda *_: []
    max_short_row: int = _MAX_SHORT_ROW
    needs: Sequence[Need] = ()

    def __post_init__(self) -> None:
        self.given = [jax.typeof(jnp.asarray(x)) for x in self.given]

    def in_kernel(self, reducer: RowReducer, *arguments: Array) -> Array | None:
        """The reduced losses, or `None` if no kernel may run. If one was named, it must.

        The rows come first. They are broadcast and on the last axis, but need not be masked.
        """
        rows, options = self._rows_and_rest(arguments)
        x = rows[0]
        needs = [
            *self.needs,
            float32_only(x),
            *map(takes_gradient_of, self.given[: self.num_gradients]),
            Need(not reducer.masks_entries, MASKS_ONLY_ROWS),
            Need(static_shape(x)[-1] > 0, "the kernel needs rows of at least one entry"),
        ]
        if self.implementation is None:
            is_stored = reducer.is_contiguous and all(z.size == x.size for z in self.given)
            needs.append(Need(is_stored, "XLA is faster on a broadcast input or a leading `axis`"))
        rows = [z.astype(stored_dtype(given)) for z, given in zip(rows, self.given, strict=True)]
        if not self._op((), rows, needs).candidates(rows[0]):
            return None
        rows = [sharded_with(z, *rows, *options) for z in rows]  # As their gradients will be.

        def evaluate(wanted: Positions, scales: Array, kept: Array, *arrays: Array) -> Any:
            rows, options = self._rows_and_rest(arrays)
            arrays = (*rows, scales, kept, *options)
            return self._op(wanted, arrays)(*arrays)

        def scaled(scale: Array, expected: float) -> Array:
            # Where all rows are alike, scalars save the launches that would fill their arrays.
            is_plain = reducer.kept is None and reducer.weights is None
            scales = scale if is_plain else reducer.weights_or_ones() * scale
            kept = jnp.array(True) if reducer.kept is None else reducer.kept
            positions = tuple(range(self.num_gradients))
            losses = with_early_gradients(self._masked, evaluate, positions, expected)
            return losses(scales, kept, *rows, *options)

        return reducer.reduce_early(scaled)

    def _rows_and_rest(self, arrays: Sequence[Array]) -> tuple[Sequence[Array], Sequence[Array]]:
        return arrays[: len(self.given)], arrays[len(self.given) :]

    def _op(self, wanted: Positions, arrays: Sequence[Array], needs: Sequence[Need] = ()) -> Op:
        """From `(*rows, scales, kept, *options)` to the losses and the `wanted` gradients."""
        (rows, others), x = self._rows_and_rest(arrays), arrays[0]
        examples = numbered("rows", x.ndim - 1)
        whole = (*examples, None if self.formula is None else "entries")
        on_row = functools.partial(self._on_row, wanted)
        kernels, coupling = self.long_row_kernels(*rows, bool(wanted), needs), None
        if self.formula is not None:
            run = functools.partial(self._on_short_rows, wanted)
            kernel = short_row_kernel(self.name, run, x, needs, self.max_short_row)
            kernels = [_at_any_size(kernel, x), *kernels]
            coupling = Coupling("entries", functools.partial(_across_devices, on_row, x.shape[-1]))
        arguments = [*[whole] * len(rows), *(examples[: z.ndim] for z in others)]
        split = Split(arguments, [examples, *[whole] * len(wanted)], coupling)
        return Op(functools.partial(self._in_xla, wanted), kernels, split, self.implementation)

    def _in_xla(self, wanted: Positions, *arrays: Array) -> list[Array]:
        rows, (scales, kept, *options) = self._rows_and_rest(arrays)
        losses = partial_by_position(functools.partial(self._masked, kept), (*rows, *options))
        values, pullback = jax.vjp(losses, {i: arrays[i] for i in wanted})
        return [values, *pullback(broadcast_like(scales, values))[0].values()]

    def _masked(self, kept: Array, *arguments: Array) -> Array:
        rows, options = self._rows_and_rest(arguments)
        is_kept = kept[..., None] if kept.ndim else kept
        masked = (jnp.where(is_kept, z.astype(jnp.float32), 0) for z in rows)
        return jnp.where(kept, self.losses(*masked, *options), 0)

    def _on_row(self, wanted: Positions, *arrays: Array) -> list[Array]:
        rows, (scale, kept, *options) = self._rows_and_rest(arrays)
        formula: Any = self.formula
        loss, *gradients = formula(*(z.astype(jnp.float32) for z in rows), *options)
        scaled = (jnp.where(kept, gradients[i] * scale, 0).astype(arrays[i].dtype) for i in wanted)
        return [jnp.where(kept, loss, 0).reshape(()), *scaled]

    def _on_short_rows(self, wanted: Positions, *arrays: Array) -> list[Array]:
        from gpulosses._mosaic.short_rows import map_rows

        (rows, others), shape = self._rows_and_rest(arrays), arrays[0].shape
        flat = *(z.reshape(1, -1, shape[-1]) for z in rows), *(z.reshape(1, -1, 1) for z in others)
        losses, *gradients = map_rows("row_loss", functools.partial(self._on_row, wanted), *flat)
        return [losses.reshape(shape[:-1]), *(z.reshape(shape) for z in gradients)]


def _across_devices(
    on_row: Callable[..., Any], length: int, axis_name: AxisName, *shards: Array
) -> list[Array]:
    """Runs `on_row` on a part of each row, with its sums and maxima taken over all devices."""
    explanation.record("xla", "the kernel needs whole rows, and these are sharded")
    size = shards[0].shape[-1]
    is_real = lax.axis_index(axis_name) * size + jnp.arange(size, dtype=jnp.int32) < length

    def apply(primitive: Any, params: dict[str, Any], inputs: list[Array]) -> Array:
        if primitive is lax.reduce_sum_p:
            return lax.psum(jnp.sum(inputs[0], where=is_real), axis_name)
        if primitive is lax.reduce_max_p:
            return lax.pmax(jnp.max(inputs[0], where=is_real, initial=-jnp.inf), axis_name)
        return primitive.bind(*inputs, **params)

    def run(*row: Array) -> list[Array]:
        return interpret(on_row, [jax.ShapeDtypeStruct(z.shape, z.dtype) for z in row], row, apply)

    for _ in shards[0].shape[:-1]:
        run = jax.vmap(run, [0 if z.ndim else None for z in shards])
    return run(*shards)
