"""From logits to each row's statistics, in XLA or in the kernel, and from those to the results."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from gpulosses._categorical.soft_cap import soft_cap_derivative
from gpulosses._categorical.softmax import Logits, PerRow, at_label, one_hot
from gpulosses._core import collectives
from gpulosses._core.arguments import fit_like, static_shape
from gpulosses._core.compat import block_cse
from gpulosses._core.dispatch import CLUSTERS, Implementation, Kernel, Need, Op
from gpulosses._core.numerics import safe_mul
from gpulosses._core.partitioning import Coupling, Split, numbered
from gpulosses._core.row_losses import short_row_kernel
from gpulosses._cross_entropy.reference import Options
from gpulosses._cross_entropy.statistics import RowPart, Statistics, exp_shifted, shifted
from gpulosses._mosaic import MAX_CLUSTER_SIZE, SMEM_BYTES

# The blocks of one cluster hold a row in their shared memory.
_MAX_ROW_BYTES = MAX_CLUSTER_SIZE * SMEM_BYTES
# Up to here a row is faster in registers than in shared memory.
MAX_SHORT_ROW = 3072
# A block of threads for each row repays its fixed cost only on long rows.
_MIN_CLASSES_FOR_KERNEL = 1536

SKIPPED = -1  # The label of a masked row.

# The losses, the scaled losses' gradient in the logits, and their derivative in each given option.
Results = list[Array]


class Inputs(NamedTuple):
    """What every back end takes. A label is a class or `SKIPPED`.

    The last two are not arrays. They are as in `Head` and `CrossEntropyHead`.
    """

    logits: Logits
    labels: Int[Array, "*rows"]
    scales: PerRow
    options: Options
    class_weights: Array | None
    store_as: Any = None
    class_axis_name: collectives.AxisName = None

    def arrays(self) -> list[Array]:
        return jax.tree.leaves(self[:5])

    def with_arrays(self, *arrays: Array) -> "Inputs":
        return Inputs._make([*jax.tree.structure(self[:5]).unflatten(arrays), *self[5:]])

    def types(self) -> "Inputs":
        """For a function that outlives the trace, and so must not keep its arrays."""
        return self.with_arrays(*map(jax.typeof, self.arrays()))

    def statistics(self, row: RowPart, label_logit: PerRow) -> Statistics:
        return Statistics.of(row, label_logit, self.class_weights is not None)

    def flatten(self, backend: Callable[["Inputs"], Any]) -> Callable[..., Any]:
        """`backend`, as a function of arrays like these."""
        types = self.types()
        return lambda *arrays: backend(types.with_arrays(*arrays))


def row_op(inputs: Inputs, implementation: Implementation, *, partial: bool = False) -> Op:
    """From `inputs.arrays()` to the `Results`, or with `partial` only to the rows' statistics."""
    dtype, length = inputs.logits.dtype, static_shape(inputs.logits)[-1]
    dtypes_fit = dtype in ("float32", "bfloat16", "float16") and inputs.scales.dtype == "float32"
    needs = [
        Need(dtypes_fit, f"the kernel needs float32, bfloat16 or float16 logits, not {dtype}"),
    ]
    backends = (_partial_in_xla, lambda x: _run_kernel(x)[0]) if partial else (_in_xla, _in_kernel)
    in_xla, in_kernel = map(inputs.flatten, backends)
    too_few = f"XLA is faster below {_MIN_CLASSES_FOR_KERNEL:,} classes, and there are {length:,}"
    wins = Need(length >= _MIN_CLASSES_FOR_KERNEL, too_few)
    settings = [x is None for x in (*inputs.options, inputs.class_weights)], inputs.store_as
    kernel = Kernel("cross-entropy", in_kernel, [], needs, lambda *_: wins, settings=settings)
    kernels = holding_rows(kernel, length * dtype.itemsize)
    if not partial and inputs.options.soft_cap is None:
        run = inputs.flatten(_on_short_rows)
        short = short_row_kernel(kernel.name, run, inputs.logits, needs, MAX_SHORT_ROW)
        kernels.insert(0, short._replace(settings=settings))
    return Op(in_xla, kernels, _split(inputs.types(), implementation, partial), implementation)


def holding_rows(kernel: Kernel, row_bytes: int) -> list[Kernel]:
    """A kernel that holds a row in shared memory: a cluster's, or failing that one block's."""
    fits = Need(
        row_bytes <= _MAX_ROW_BYTES, f"the kernel takes rows up to {_MAX_ROW_BYTES:,} bytes"
    )
    kernel = kernel._replace(needs=[*kernel.needs, fits], smem_bytes=row_bytes)
    return [
        kernel._replace(instructions=[CLUSTERS], smem_bytes=row_bytes // MAX_CLUSTER_SIZE),
        kernel,
    ]


def _split(inputs: Inputs, implementation: Implementation, partial: bool) -> Split:
    rows, classes = numbered("rows", inputs.labels.ndim), None if partial else "classes"
    per_option = [rows] * len(jax.tree.leaves(inputs.options))
    arguments = [(*rows, classes), rows, rows, *per_option]
    arguments += [] if inputs.class_weights is None else [(classes,)]
    if partial:
        return Split(arguments, [rows] * len(RowPart._fields))

    def coupled(axis_name: collectives.AxisName, *shards: Array) -> Results:
        local = inputs.with_arrays(*shards)._replace(class_axis_name=axis_name)
        return across_devices(implementation, local, inputs.logits.shape[-1])

    return Split(arguments, [rows, arguments[0], *per_option], Coupling("classes", coupled))


def across_devices(
    implementation: Implementation, inputs: Inputs, num_classes: int | None = None
) -> Results:
    """The devices exchange a few numbers a row. Each then forms its part of the gradient.

    Any logits beyond `num_classes` are junk that fills up the last device's shard.
    """
    labels, size, axis_name = inputs.labels, inputs.logits.shape[-1], inputs.class_axis_name
    index, count = collectives.index(axis_name), collectives.count(axis_name)
    num_classes = num_classes or size * count
    local = labels - size * jnp.asarray(index, labels.dtype)
    is_local = (local >= 0) & (local < size)
    # `size` marks a label that is on another device.
    local = jnp.where(labels == SKIPPED, SKIPPED, jnp.where(is_local, local, size))
    inputs = inputs._replace(labels=local)

    def of_first(length: int) -> Sequence[Array]:
        part = inputs._replace(
            logits=inputs.logits[..., :length],
            labels=jnp.minimum(local, length),
            class_weights=jax.tree.map(lambda x: x[:length], inputs.class_weights),
            store_as=None,
        )
        return list(row_op(part, implementation, partial=True)(*part.arrays()))

    lengths = [size] * (count - 1) + [last := num_classes - size * (count - 1)]
    if last == size:
        own = of_first(size)
    else:
        own = lax.cond(index == count - 1, lambda: of_first(last), lambda: of_first(size))
    label_logit = jnp.where(is_local, gather_label_logit(inputs), 0)
    # Without class weights, every device knows the others' fractions.
    sent = [label_logit, *own[: 3 if inputs.class_weights is None else 4]]
    gathered = collectives.concatenated(jnp.stack(sent)[None], axis_name)
    parts = []
    for length, (_, top, others, mean, *rest) in zip(lengths, gathered, strict=True):
        share, fraction = length / num_classes, rest[0] if rest else jnp.ones_like(top)
        parts.append(RowPart(top, others, mean * share, fraction * share))
    row = RowPart.merge(parts, exp_shifted)
    statistics = inputs.statistics(row, jnp.sum(gathered[:, 0], axis=0))
    return finish(inputs, statistics, num_classes=num_classes)


def _in_xla(inputs: Inputs) -> Results:
    return finish(inputs, _statistics(inputs))


def _statistics(inputs: Inputs) -> Statistics:
    logits, labels, scales, *_ = inputs
    label_logit = at_label(one_hot(labels, logits.shape[-1]), logits.astype(scales.dtype))
    return inputs.statistics(_partial_in_xla(inputs), inputs.options.capped(label_logit))


def _partial_in_xla(inputs: Inputs) -> RowPart:
    logits, labels, scales, options, *_ = inputs
    top = options.capped(jnp.max(logits, axis=-1, keepdims=True).astype(scales.dtype))
    if options.soft_cap is not None:
        logits = options.capped(block_cse(logits))  # Shared with the gradient, it would be stored.
    others = jnp.where(one_hot(labels, logits.shape[-1]), 0, exp_shifted(block_cse(logits), top))
    terms, fraction = shifted(logits.astype(scales.dtype), top), jnp.ones_like(scales)
    if inputs.class_weights is not None:
        terms = safe_mul(fit_like(terms, "class_weights", inputs.class_weights), terms)
        fraction *= jnp.mean(inputs.class_weights)
    mean = jnp.sum(terms / logits.shape[-1], axis=-1)
    return RowPart(top[..., 0], jnp.sum(others, axis=-1), mean, fraction)


def _on_short_rows(inputs: Inputs) -> Results:
    """The kernel runs XLA's formulas. Without `store_as`, it leaves the gradient to XLA."""
    from gpulosses._mosaic.short_rows import map_rows

    rows, length = inputs.labels.shape, inputs.logits.shape[-1]
    flat = Inputs(
        inputs.logits.reshape(1, -1, length),
        inputs.labels.astype(jnp.int32).reshape(1, -1, 1),
        inputs.scales.reshape(1, -1, 1),
        jax.tree.map(lambda x: x.reshape(1, -1, 1), inputs.options),
        jax.tree.map(lambda x: x.reshape(1, 1, length), inputs.class_weights),
    )
    formula = inputs.flatten(_statistics if inputs.store_as is None else _in_xla)
    results = map_rows("cross_entropy", formula, *flat.arrays())
    results = jax.tree.map(
        lambda x: x.reshape(inputs.logits.shape if x.shape[2] > 1 else rows), results
    )
    return finish(inputs, results) if inputs.store_as is None else results


def _in_kernel(inputs: Inputs) -> Results:
    row, gradient = _run_kernel(inputs)
    return finish(inputs, inputs.statistics(row, gather_label_logit(inputs)), gradient)


def _run_kernel(inputs: Inputs) -> tuple[RowPart, Logits | None]:
    from gpulosses._cross_entropy.kernel import RowKernel

    return RowKernel(inputs)()


def gather_label_logit(inputs: Inputs) -> PerRow:
    picked = jnp.take_along_axis(inputs.logits, inputs.labels[..., None], axis=-1, mode="clip")
    return inputs.options.capped(picked[..., 0].astype(inputs.scales.dtype))


def finish(
    inputs: Inputs,
    statistics: Statistics,
    gradient: Logits | None = None,
    num_classes: int | None = None,
) -> Results:
    """Without a `gradient`, XLA forms one. That reads the logits again, but fuses with its user."""
    logits, labels, scales, options, class_weights, store_as, _ = inputs
    max_logit, kept = statistics.max_logit, labels != SKIPPED
    losses, *derivatives = jax.tree.leaves(statistics.losses(options, kept))

    if gradient is None:
        terms = statistics.gradient(scales, options, num_classes or logits.shape[-1])
        factor, offset, on_label = (x[..., None] for x in terms)
        if class_weights is not None:
            offset *= lax.broadcast_to_rank(class_weights, offset.ndim)
        gradient = factor * exp_shifted(options.capped(logits), max_logit[..., None]) - offset
        gradient = jnp.where(one_hot(labels, logits.shape[-1]), on_label, gradient)
        if options.soft_cap is not None:
            gradient *= soft_cap_derivative(
                logits.astype(scales.dtype), options.soft_cap[..., None]
            )
        gradient = jnp.where(kept[..., None], gradient, 0)
    return [losses, gradient if store_as is None else gradient.astype(store_as), *derivatives]
