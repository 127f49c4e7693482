"""All pairs between one device's embeddings and the whole batch's, with the passes' back ends."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from gpulosses._contrastive import sums
from gpulosses._contrastive.blocks import Formula, Options, Pass, Results, Side, Vectors
from gpulosses._core import collectives, dispatch
from gpulosses._core.arguments import static_shape
from gpulosses._core.blocks import BatchBlocks
from gpulosses._core.dispatch import Implementation, Kernel, Need, Op
from gpulosses._core.partitioning import Axes, Coupling, Split

Scalar = Float[Array, ""]
Kept = Bool[Array, " count"]

# Each block also rewrites the whole of `times_x`, so it needs enough rows to repay that.
_PAIRS_PER_BLOCK, _MIN_BLOCK_SIZE = 2**24, 512
_MIN_PAIRS_FOR_KERNEL = 1200**2
# The settings of `jax.default_matmul_precision` under which a GPU multiplies float32 in tf32.
_TF32 = ("default", "bfloat16", "high", "tensorfloat32", "TF32_TF32_F32")


@dataclasses.dataclass(frozen=True)
class Settings:
    """The static part of a call. `Pass` explains the last two."""

    axis_name: collectives.AxisName
    implementation: Implementation
    precision: str
    has_unit_vectors: bool


class Pairs:
    """x and y are this device's, and are 0 where they are not `kept`. Rows are x, and columns y."""

    def __init__(self, x: Vectors, y: Vectors, kept: Kept, settings: Settings) -> None:
        first = 1 + collectives.index(settings.axis_name) * x.shape[0]
        numbers = jnp.where(kept, first + jnp.arange(x.shape[0], dtype=jnp.int32), 0)
        self._settings, self._rows = settings, Side(x, numbers, None)
        self._columns = self._gathered(Side(y, numbers, None))

    def run(
        self,
        formula: Formula,
        options: Options,
        per_row: PyTree = None,
        per_column: PyTree = None,
        both_ways: bool = False,
    ) -> Results:
        """Arguments and results are for this device's own rows and columns."""
        axis_name, rows = self._settings.axis_name, self._rows._replace(extras=per_row)
        columns = self._columns._replace(extras=self._gathered(per_column))
        task = Pass(formula, both_ways, self._settings.precision, self._settings.has_unit_vectors)
        results = _dispatch(task, self._settings.implementation, rows, columns, options)
        by_column = sums.merged_across(results.by_column, options.rate, axis_name)
        by_column = jax.tree.map(lambda x: collectives.own_part(x, axis_name), by_column)
        times_x = jax.tree.map(lambda x: collectives.own_part_of_sum(x, axis_name), results.times_x)
        return results._replace(by_column=by_column, times_x=times_x)

    def _gathered(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: collectives.concatenated(x, self._settings.axis_name), tree)


def _in_xla(task: Pass, rows: Side, columns: Side, options: Options) -> Results:
    count, width = static_shape(columns.vectors)
    size = max(_PAIRS_PER_BLOCK // count, _MIN_BLOCK_SIZE, width)
    blocks = BatchBlocks(rows.numbers, size)
    # On unaligned sides, a GPU's products take several times as long.
    multiple = 1 if blocks.is_single else 8
    return task.over_blocks(task.on_whole_rows, blocks, multiple, rows, columns, options)


def _in_kernel(task: Pass, rows: Side, columns: Side, options: Options) -> Results:
    from gpulosses._contrastive import kernel

    return kernel.run(task, rows, columns, options)


def _dispatch(task: Pass, implementation: Implementation, *args: Any) -> Results:
    arrays, structure = jax.tree.flatten(args)
    (rows, columns, _), position_of_y = args, len(jax.tree.leaves(args[0]))
    num_rows = rows.vectors.shape[0]

    def flat(backend: Any, *arrays: Array) -> list[Array]:
        return jax.tree.leaves(backend(task, *structure.unflatten(arrays)))

    def wins(*shapes: tuple[int, ...]) -> Need:
        count = shapes[0][0] * shapes[position_of_y][0]
        otherwise = f"XLA is faster below {_MIN_PAIRS_FOR_KERNEL:,} pairs, and there are {count:,}"
        return Need(count >= _MIN_PAIRS_FOR_KERNEL, otherwise)

    def op(split: Split) -> Op:
        run, needs = functools.partial(flat, _in_kernel), _needs(task, arrays)
        instructions = dispatch.TMA, dispatch.CLUSTERS, dispatch.WGMMA
        kernel = Kernel("all-pairs", run, instructions, needs, wins, settings=task.has_unit_vectors)
        return Op(functools.partial(flat, _in_xla), [kernel], split, implementation)

    def on_shards(axis_name: collectives.AxisName, *shards: Array) -> list[Array]:
        """XLA may have filled up the last rows with junk."""
        own, others, options = structure.unflatten(shards)
        size = len(own.vectors)
        is_real = lax.axis_index(axis_name) * size + jnp.arange(size) < num_rows
        own = jax.tree.map(lambda x: jnp.where(is_real, x.T, jnp.zeros_like(x.T)).T, own)
        part = _dispatch(task, implementation, own, others, options)
        shared = sums.merged_across((part.by_column, part.times_x), options.rate, axis_name)
        return jax.tree.leaves(Results(part.by_row, part.times_y, *shared))

    if not op(Split([], [])).candidates(*arrays):
        return _in_xla(task, *args)
    types = jax.eval_shape(functools.partial(_in_xla, task), *args)
    arguments = _axes("rows", rows) + _axes(None, (columns, args[2]))
    results = _axes("rows", types[:2]) + _axes(None, types[2:])
    split = Split(arguments, results, Coupling("rows", on_shards), is_joint=True)
    return jax.tree.structure(types).unflatten(op(split)(*arrays))


def _needs(task: Pass, arrays: list[Array]) -> list[Need]:
    x = arrays[0]
    too_precise = f"the kernel multiplies float32 as tf32, and the precision is {task.precision!r}"
    return [
        Need(all(z.itemsize <= 4 for z in arrays), "the kernel takes no 64-bit inputs or labels"),
        Need(x.itemsize == 2 or task.precision in _TF32, too_precise),
        Need(static_shape(x)[1] > 0, "the kernel needs at least one feature"),
    ]


def _axes(first: str | None, tree: PyTree) -> list[Axes]:
    return [(first, None)[: x.ndim] for x in jax.tree.leaves(tree)]
