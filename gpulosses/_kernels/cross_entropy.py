"""Softmax cross-entropy that reads each logit once and writes each gradient once.

The blocks of a cluster hold a row in shared memory while they agree on its sum.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from gpulosses._core.row_statistics import Partial, Slopes, Statistics, gap, rounding_of_gap
from gpulosses._kernels import cluster, mosaic
from gpulosses._kernels.row_parts import TILE, Part, Plan, Share


@dataclasses.dataclass(frozen=True)
class CrossEntropy:
    """The kernel, for any number of rows.

    Attributes:
        slopes: from a row's statistics and its options, or `None` to write no gradient.
        gradient_dtype: also sets how precise the exponentials are.
        needs_mean_gap: if not, that statistic is junk.
    """

    slopes: Callable[..., Slopes] | None
    gradient_dtype: Any
    needs_mean_gap: bool

    def __call__(
        self, logits: Float[Array, "N V"], labels: Int[Array, " N"], *options: Float[Array, " N"]
    ) -> tuple[list[Partial], Float[Array, "N V"] | None]:
        """A negative label marks a row to skip: its gradient is 0, and its statistics are junk.

        Without `slopes`, a label may lie beyond the row, which then has only rivals.
        """
        run = jax.custom_batching.custom_vmap(self._launch)

        @run.def_vmap
        def as_more_rows(size: int, batched: Any, *arrays: Array) -> Any:
            pairs = zip(arrays, batched, strict=True)
            full = (x if is_batched else lax.broadcast(x, (size,)) for x, is_batched in pairs)
            results = run(*(lax.collapse(x, 0, 2) for x in full))
            return [x.reshape(size, -1, *x.shape[1:]) for x in results], [True] * len(results)

        board, *gradient = run(logits, labels, *options)
        partials = [Partial(*fields) for fields in jnp.moveaxis(board, 0, -1)]
        return partials, gradient[0] if gradient else None

    def _launch(self, logits: Array, *per_row: Array) -> list[Array]:
        num_rows, plan = len(logits), Plan(logits.shape[1], logits.dtype.itemsize)
        # Flat, as the copy engine refuses rows whose length is not a multiple of 16 bytes.
        flat = mosaic.pad_to(logits, num_rows, plan.padded_length).ravel()
        results = [mosaic.floats(num_rows, plan.members, len(Partial._fields))]
        if self.slopes:
            results.append(jax.ShapeDtypeStruct(flat.shape, self.gradient_dtype))
        board, *gradient = mosaic.launch(
            functools.partial(self._body, plan, len(per_row)),
            "cross_entropy",
            results,
            num_rows,
            plan.members,
            buffer=plgpu.SMEM((max(plan.span, TILE),), logits.dtype),
            arrived=plgpu.Barrier(),
            mail=cluster.mailbox(plan.members),
        )(flat, *per_row)
        return [board, *(x.reshape(num_rows, -1)[:, : plan.length] for x in gradient)]

    def _body(
        self, plan: Plan, num_per_row: int, *refs: Any, buffer: Any, arrived: Any, mail: Any
    ) -> None:
        logits, board, *gradient = refs[0], *refs[1 + num_per_row :]
        row = lax.axis_index("block")
        label, *options = (ref[row] for ref in refs[1 : 1 + num_per_row])
        share, gathers = Share(plan, row), self.slopes is not None and plan.members > 1

        def work() -> None:
            if plan.span:
                mosaic.fetch(share.window(logits, share.body), buffer, arrived)
            if gathers:
                cluster.open_mail(mail)
            edges = [part.load(share.window(logits, part)) for part in share.edges]
            label_logit = logits[share.position(label if self.slopes else 0)].astype(jnp.float32)
            if plan.span:
                plgpu.barrier_wait(arrived)
            own = self._summarise(share, buffer, edges, label)
            for index, value in enumerate(own):
                board[row, share.member, index] = value
            if not self.slopes:
                return
            gathered = cluster.all_gather(own, mail) if gathers else [own]
            whole = Partial.merge([Partial(*x) for x in gathered], self._odds)
            statistics = Statistics.of(whole, label_logit)
            factor, offset, at_label = self.slopes(statistics, *options)

            def write(part: Part, x: Array, _: None = None) -> None:
                slopes = factor * self._odds(x.astype(jnp.float32), statistics.largest) - offset
                slopes = jnp.where(part.is_at(label), at_label, slopes)
                share.window(gradient[0], part)[...] = slopes.astype(self.gradient_dtype)

            share.fold(write, None, buffer)
            for part, x in zip(share.edges, edges, strict=True):
                write(part, x)

        def clear(part: Part) -> None:
            share.window(gradient[0], part)[...] = part.full(0, self.gradient_dtype)

        def skip() -> None:
            lax.fori_loop(0, plan.span // TILE, lambda index, _: clear(share.tile(index)), None)
            for part in share.edges:
                clear(part)

        pl.when(label >= 0)(work)
        if self.slopes:
            pl.when(label < 0)(skip)

    def _summarise(self, share: Share, buffer: Any, edges: list[Array], label: Array) -> Partial:
        parts = [(part, x.astype(jnp.float32)) for part, x in zip(share.edges, edges, strict=True)]
        tile, weight = share.tile(0), 1 / share.plan.length
        tops = tile.full(-jnp.inf, buffer.dtype)
        tops = share.fold(lambda _, x, tops: jnp.maximum(tops, x), tops, buffer)
        largest = jnp.max(tops.astype(jnp.float32))
        for part, x in parts:
            largest = jnp.maximum(largest, jnp.max(part.counted(x, -jnp.inf)))

        def terms(part: Part, x: Array) -> list[Array]:
            rivals = jnp.where(part.is_at(label), 0, self._odds(x, largest))
            return [rivals, weight * gap(x, largest)] if self.needs_mean_gap else [rivals]

        def add(part: Part, x: Array, sums: list[Array]) -> list[Array]:
            return jax.tree.map(jnp.add, sums, terms(part, x.astype(jnp.float32)))

        sums = share.fold(add, [tile.full(0)] * (1 + self.needs_mean_gap), buffer)
        totals, fraction = list(map(jnp.sum, sums)), jnp.float32(weight * share.plan.span)
        for part, x in parts:
            totals = [
                t + jnp.sum(part.counted(u, 0)) for t, u in zip(totals, terms(part, x), strict=True)
            ]
            fraction += weight * part.num_counted().astype(jnp.float32)
        return Partial(largest, totals[0], totals[-1], fraction)

    def _odds(self, x: Array, largest: Array) -> Array:
        if self.gradient_dtype != jnp.float32:
            return jnp.exp(gap(x, largest))
        exponent = jnp.maximum(gap(x, largest), -100)
        power = exponent * math.log2(math.e)
        rough = jnp.exp2(power)
        # The first difference is exact, as one fused multiply-add.
        return rough + rough * ((exponent - power * math.log(2)) + rounding_of_gap(x, largest))
