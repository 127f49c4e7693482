"""Softmax cross-entropy that reads each logit once and writes each gradient once.

The blocks of a cluster hold a row in shared memory while they exchange their partial sums.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from gpulosses._categorical.soft_cap import capped_in_a_kernel
from gpulosses._categorical.softmax import Logits, shift_error
from gpulosses._cross_entropy.backends import Inputs
from gpulosses._cross_entropy.kernel_rows import TILE, RowPlan, RowShard, Window
from gpulosses._cross_entropy.statistics import RowPart, exp_shifted, shifted
from gpulosses._mosaic import WARPGROUP, cluster
from gpulosses._mosaic.launch import f32_array, launch, pad_to
from gpulosses._mosaic.pipeline import start_copy, wait_for_copies
from gpulosses._mosaic.registers import precise_exp
from gpulosses._mosaic.vectorize import vectorized


@dataclasses.dataclass(frozen=True)
class RowKernel:
    """Call it for each row's statistics, and for the gradient if `inputs.store_as` is given.

    A skipped row gets gradient 0, and junk for statistics. With no gradient to write, a label may
    lie beyond the row. Every class then counts as other than the label.
    """

    inputs: Inputs

    def __call__(self) -> tuple[RowPart, Logits | None]:
        logits, labels, scales, options, class_weights, *_ = self.inputs
        run = jax.custom_batching.custom_vmap(self._launch)

        @run.def_vmap
        def as_more_rows(size: int, batched: Any, class_weights: Any, *arrays: Array) -> Any:
            pairs = zip(arrays, batched[1:], strict=True)
            full = [x if is_batched else lax.broadcast(x, (size,)) for x, is_batched in pairs]
            if batched[0]:  # A launch has one set of class weights.
                results = lax.map(lambda x: run(*x), (class_weights, *full))
            else:
                flat = run(class_weights, *(lax.collapse(x, 0, 2) for x in full))
                results = [x.reshape(size, -1, *x.shape[1:]) for x in flat]
            return results, [True] * len(results)

        per_row = [labels.astype(jnp.int32), options.soft_cap]
        per_row.append((scales, options) if self._writes_gradient else ())
        flat = map(jnp.ravel, jax.tree.leaves(per_row))
        partials, *gradient = run(class_weights, logits.reshape(-1, logits.shape[-1]), *flat)
        by_block = jnp.moveaxis(partials, 0, -1).reshape(*partials.shape[1:], *labels.shape)
        row = RowPart.merge([RowPart(*fields) for fields in by_block], exp_shifted)
        return row, gradient[0].reshape(logits.shape) if gradient else None

    @property
    def _writes_gradient(self) -> bool:
        return self.inputs.store_as is not None

    def _launch(self, class_weights: Array | None, logits: Array, *per_row: Array) -> list[Array]:
        num_rows, plan = len(logits), RowPlan(logits.shape[1], logits.dtype.itemsize)
        # Flat, as TMA refuses rows whose length is not a multiple of 16 bytes.
        flat = pad_to(logits, num_rows, plan.padded_length).ravel()
        results = [f32_array(num_rows, plan.cluster_size, len(RowPart._fields))]
        if self._writes_gradient:
            results.append(jax.ShapeDtypeStruct(flat.shape, self.inputs.store_as))

        tables = [] if class_weights is None else [plan.per_class_table(class_weights)]

        def body(source: Any, *refs: Any, scratch: Any) -> None:
            shard, count = RowShard(plan, lax.axis_index("block")), len(per_row)
            scalars = [ref[shard.row] for ref in refs[:count]]
            weights_at = functools.partial(shard.load_per_class, refs[count]) if tables else None
            self._body(shard, source, scalars, weights_at, refs[count + len(tables) :], scratch)

        buffer = plgpu.SMEM((max(plan.body_size, TILE),), logits.dtype)
        scratch = buffer, plgpu.Barrier(), cluster.gather_buffer(plan.cluster_size)
        kernel = launch(
            body, "cross_entropy", results, num_rows, plan.cluster_size, scratch=scratch
        )
        partials, *gradient = kernel(flat, *per_row, *tables)
        return [partials, *(x.reshape(num_rows, -1)[:, : plan.length] for x in gradient)]

    def _body(
        self,
        shard: RowShard,
        logits: Any,
        scalars: Any,
        weights_at: Any,
        results: Any,
        scratch: Any,
    ) -> None:
        (label, *scale_and_options), (partials, *gradient) = scalars, results
        cap = None if self.inputs.options.soft_cap is None else scale_and_options.pop(0)
        buffer, loaded, gather_buffer = scratch
        plan, dtype = shard.plan, self.inputs.store_as
        gathers = self._writes_gradient and plan.cluster_size > 1

        def work() -> None:
            if plan.body_size:
                start_copy(shard.view(logits, shard.body), buffer, loaded)
            if gathers:
                cluster.prepare_gather(gather_buffer)
            edges = [window.load(shard.view(logits, window)) for window in shard.edges]
            label_logit = logits[shard.position(label if self._writes_gradient else 0)]
            if plan.body_size:
                wait_for_copies(loaded)
            own = self._partial(shard, buffer, edges, label, weights_at, cap)
            for index, value in enumerate(own):
                partials[shard.row, shard.rank, index] = value
            if not self._writes_gradient:
                return
            gathered = cluster.all_gather(own, gather_buffer) if gathers else [own]
            whole = RowPart.merge([RowPart(*x) for x in gathered], self._exp_shifted)
            statistics = self.inputs.statistics(whole, _capped(label_logit, cap)[0])
            scale, options = jax.tree.structure(self.inputs[2:4]).unflatten(scale_and_options)
            factor, offset, at_label = statistics.gradient(scale, options, plan.length)

            def write(window: Window, x: Array, _: None = None) -> None:
                x, derivatives = _capped(x, cap, window)
                exps = self._exp_shifted(x, statistics.max_logit)
                offsets = offset if weights_at is None else offset * weights_at(window)
                values = jnp.where(window.is_at(label), at_label, factor * exps - offsets)
                values = values if derivatives is None else values * derivatives
                shard.view(gradient[0], window)[...] = values.astype(dtype)

            shard.fold(write, None, buffer)
            for window, x in zip(shard.edges, edges, strict=True):
                write(window, x)

        pl.when(label >= 0)(work)
        if self._writes_gradient:
            pl.when(label < 0)(lambda: shard.clear(gradient[0]))

    def _partial(
        self,
        shard: RowShard,
        buffer: Any,
        edges: list[Array],
        label: Array,
        weights_at: Any,
        cap: Any,
    ) -> RowPart:
        needs_mean = self.inputs.options.smoothing is not None  # Otherwise `mean_shifted` is junk.
        tile, share = shard.tile(0), 1 / shard.plan.length
        max_logit, _ = _capped(shard.largest(buffer, edges), cap)

        def terms(window: Window, x: Array) -> list[Array]:
            x, _ = _capped(x, cap, window)
            others = jnp.where(window.is_at(label), 0, self._exp_shifted(x, max_logit))
            if weights_at is None:
                return [others, share * shifted(x, max_logit)] if needs_mean else [others]
            shares = share * weights_at(window)
            return [others, shares, jnp.where(shares == 0, 0, shares * shifted(x, max_logit))]

        def add(window: Window, x: Array, sums: list[Array]) -> list[Array]:
            return jax.tree.map(jnp.add, sums, terms(window, x))

        num_terms = 1 + needs_mean + (weights_at is not None)
        sums = shard.fold(add, [tile.full(0)] * num_terms, buffer)
        totals, fraction = list(map(jnp.sum, sums)), jnp.float32(share * shard.plan.body_size)
        for window, x in zip(shard.edges, edges, strict=True):
            own = (jnp.sum(window.keep_own(term, 0)) for term in terms(window, x))
            totals = list(map(jnp.add, totals, own))
            fraction += share * window.num_own().astype(jnp.float32)
        fraction = fraction if weights_at is None else totals[1]
        return RowPart(max_logit, totals[0], totals[-1], fraction)

    def _exp_shifted(self, x: Array, max_logit: Array) -> Array:
        dtype = self.inputs.store_as if self._writes_gradient else self.inputs.logits.dtype
        return exp_shifted_for(dtype, x, max_logit)


def _capped(x: Array, cap: Array | None, window: Window | None = None) -> Any:
    """A scalar or a window's logits in float32, and their derivatives if there is a cap."""
    x = x.astype(jnp.float32)
    if cap is None:
        return x, None
    if window is not None:
        return vectorized(capped_in_a_kernel, [x, cap], window.layout)
    # With the instructions of a vector, the largest logit is capped to the same bits.
    one = Window(0, WARPGROUP)
    return jnp.max(_capped(one.full(0) + x, cap, one)[0]), None


def exp_shifted_for(dtype: Any, x: Array, max_logit: Array) -> Array:
    """`exp_shifted` in a kernel. A half-precision `dtype` does not need the last bits."""
    if dtype != jnp.float32:
        return jnp.exp(shifted(x, max_logit))
    exponent = jnp.maximum(shifted(x, max_logit), -100)
    return precise_exp(exponent, jnp.exp2, shift_error(x, max_logit))
