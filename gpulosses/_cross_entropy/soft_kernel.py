"""A loss of two rows and its gradient, from one read of each.

As for integer labels, the blocks of a cluster hold the rows in their shared memory. For the
cross-entropy they exchange their sums before they write the gradient. A divergence is a sum of
independent terms, so its blocks exchange nothing.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from gpulosses._categorical.row_sums import RowSums
from gpulosses._categorical.softmax import Logits, PerRow
from gpulosses._core.autodiff import Formula, add_up
from gpulosses._core.numerics import nan_where
from gpulosses._cross_entropy.kernel import exp_shifted_for
from gpulosses._cross_entropy.kernel_rows import TILE, RowPlan, RowShard, Window
from gpulosses._cross_entropy.statistics import exp_shifted, shifted
from gpulosses._mosaic import cluster
from gpulosses._mosaic.launch import f32_array, launch, pad_to
from gpulosses._mosaic.pipeline import start_copy, wait_for_copies
from gpulosses._mosaic.vectorize import vectorized

Write = Callable[[Window, Array], None]


@dataclasses.dataclass(frozen=True)
class SoftKernel:
    """Call it for the rows' losses and, with `store_as`, the gradient of the scaled losses.

    A row that is not kept is not read, and gets 0 in both. `term` is as in `long_row_kernels`.
    """

    term: Formula | None
    store_as: Any

    def __call__(self, x: Logits, y: Logits, scales: PerRow, kept: Array) -> list[Array]:
        run = jax.custom_batching.custom_vmap(self._launch)

        @run.def_vmap
        def as_more_rows(size: int, batched: Any, *arrays: Array) -> Any:
            pairs = zip(arrays, batched, strict=True)
            results = run(
                *(z if is_batched else lax.broadcast(z, (size,)) for z, is_batched in pairs)
            )
            return results, [True] * len(results)

        partials, *gradient = run(x, y, scales, kept)
        by_block = jnp.moveaxis(jnp.where(kept[..., None, None], partials, 0), (-2, -1), (0, 1))
        if self.term is not None:
            return [jnp.sum(by_block[:, 0], axis=0), *gradient]
        return [_merge(list(by_block), exp_shifted)[1].loss(None), *gradient]

    def _launch(self, x: Logits, y: Logits, scales: PerRow, kept: Array) -> list[Array]:
        num_rows, plan = kept.size, RowPlan(x.shape[-1], x.itemsize, y.itemsize)
        # Flat, as TMA refuses rows whose length is not a multiple of 16 bytes.
        flat = [
            pad_to(z.reshape(num_rows, -1), num_rows, plan.padded_length).ravel() for z in (x, y)
        ]
        results = [f32_array(num_rows, plan.cluster_size, 5 if self.term is None else 1)]
        if self.store_as is not None:
            results.append(jax.ShapeDtypeStruct(flat[0].shape, self.store_as))
        buffers = [plgpu.SMEM((max(plan.body_size, TILE),), z.dtype) for z in flat]
        scratch = buffers, plgpu.Barrier(num_arrivals=2), cluster.gather_buffer(plan.cluster_size)
        body = functools.partial(self._body, plan)
        kernel = launch(body, "soft_labels", results, num_rows, plan.cluster_size, scratch=scratch)
        partials, *gradient = kernel(*flat, scales.ravel(), kept.ravel().astype(jnp.int32))
        gradient = [z.reshape(num_rows, -1)[:, : plan.length].reshape(x.shape) for z in gradient]
        return [partials.reshape(*kept.shape, *partials.shape[1:]), *gradient]

    def _body(self, plan: RowPlan, *refs: Any, scratch: Any) -> None:
        (x, y, scales, kept, partials, *gradient), (buffers, loaded, gather_buffer) = refs, scratch
        shard = RowShard(plan, lax.axis_index("block"))
        scale, is_kept = scales[shard.row], kept[shard.row]
        gathers = self.term is None and bool(gradient) and plan.cluster_size > 1

        def write(window: Window, derivatives: Array) -> None:
            if gradient:
                shard.view(gradient[0], window)[...] = (scale * derivatives).astype(self.store_as)

        @pl.when(is_kept != 0)
        def _() -> None:
            if plan.body_size:
                for source, buffer in zip((x, y), buffers, strict=True):
                    start_copy(shard.view(source, shard.body), buffer, loaded)
            if gathers:
                cluster.prepare_gather(gather_buffer)
            edges = [[edge.load(shard.view(z, edge)) for z in (x, y)] for edge in shard.edges]
            if plan.body_size:
                wait_for_copies(loaded)
            rows = _HeldRows(shard, buffers, edges)
            if self.term is None:
                own = self._cross_entropy(rows, write, gather_buffer if gathers else None)
            else:
                own = _divergence(self.term, rows, write)
            for index, value in enumerate(own):
                partials[shard.row, shard.rank, index] = value

        if gradient:
            pl.when(is_kept == 0)(lambda: shard.clear(gradient[0]))

    def _cross_entropy(self, rows: "_HeldRows", write: Write, gather_buffer: Any) -> list[Array]:
        """Returns this block's largest logit, and the sums relative to that."""
        exp = functools.partial(exp_shifted_for, rows.buffers[0].dtype)
        own_top = rows.shard.largest(rows.buffers[0], [x for x, _ in rows.edges])

        def terms(_: Window, x: Array, y: Array) -> list[Array]:
            return RowSums.terms(y, shifted(x, own_top), exp(x, own_top))[:-1]

        own = [own_top, *RowSums.of(*rows.sums(terms, 5), jnp.float32(0))[:-1]]
        if self.store_as is not None:
            # The gradient needs only four of the five numbers, which is all that a block can send.
            sent = (
                [own[:4]] if gather_buffer is None else cluster.all_gather(own[:4], gather_buffer)
            )
            top, sums = _merge([[*part, jnp.float32(0)] for part in sent], exp)
            gradient = sums.gradient(None)

            def write_gradient(window: Window, x: Array, y: Array) -> list[Array]:
                write(window, gradient.at(y, exp(x, top)))
                return []

            rows.sums(write_gradient, 0)
        return own


def _divergence(term: Formula, rows: "_HeldRows", write: Write) -> list[Array]:
    def terms(window: Window, x: Array, y: Array) -> list[Array]:
        values, derivatives = vectorized(jax.value_and_grad(term), [x, y], window.layout)
        write(window, derivatives)
        return [values]

    return rows.sums(terms, 1)


def _merge(parts: Sequence[Any], exp: Formula) -> tuple[Array, RowSums]:
    """The row's largest logit and its sums, from what `_cross_entropy` returns for each block."""
    top = functools.reduce(jnp.maximum, (part[0] for part in parts))
    top = nan_where(top, top == -jnp.inf)  # No class is possible.
    terms = []
    for own_top, odds, labels, other_labels, shifts in parts:
        s, exps = shifted(own_top, top), (1 + odds) * exp(own_top, top)
        others = jnp.where(s == 0, odds, exps), jnp.where(s == 0, other_labels, labels)
        shifts += labels * jnp.where(labels == 0, 0, s)
        terms.append([exps, others[0], labels, others[1], shifts])
    return top, RowSums.of(*map(add_up, zip(*terms, strict=True)), jnp.zeros_like(top))


@dataclasses.dataclass(frozen=True)
class _HeldRows:
    """A block's part of both rows: the bodies in shared memory, and the edges in registers."""

    shard: RowShard
    buffers: Sequence[Any]
    edges: Sequence[Sequence[Array]]

    def sums(self, terms: Callable[[Window, Array, Array], list[Array]], count: int) -> list[Array]:
        """Calls `terms` on each window, and adds up each of its `count` results."""

        def wide_terms(window: Window, x: Array, y: Array) -> list[Array]:
            return terms(window, x.astype(jnp.float32), y.astype(jnp.float32))

        def add(window: Window, x: Array, y: Array, sums: list[Array]) -> list[Array]:
            return list(map(jnp.add, sums, wide_terms(window, x, y)))

        zeros = [self.shard.tile(0).full(0)] * count
        totals = list(map(jnp.sum, self.shard.fold(add, zeros, *self.buffers)))
        for window, pair in zip(self.shard.edges, self.edges, strict=True):
            own = [jnp.sum(window.keep_own(term, 0)) for term in wide_terms(window, *pair)]
            totals = list(map(jnp.add, totals, own))
        return totals
