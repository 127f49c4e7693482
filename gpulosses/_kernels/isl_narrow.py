"""Visits every pair of a sample and a direction when a sample's gaps fit in registers.

Projections are float32 multiply-adds. Each thread owns one item of the kind that the result is
indexed by and loops over the other kind, so threads never talk to each other.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from gpulosses._core.poisson_binomial import dot
from gpulosses._kernels import mosaic
from gpulosses._kernels.isl_pairs import PairFunction, Parameters, Registers
from gpulosses._kernels.mosaic import LANES

_BLOCKS = 8 * mosaic.MULTIPROCESSORS
_MIN_LOOP_LENGTH = 8


@dataclasses.dataclass(frozen=True)
class Narrow:
    gaps: Float[Array, "N K dim"]
    directions: Float[Array, "directions dim"]

    @staticmethod
    def fits(fake: Float[Array, "N K dim"]) -> bool:
        _, num_fakes, dim = fake.shape
        return dim <= 8 and num_fakes * dim <= 64

    def sum(
        self, function: PairFunction, parameters: Parameters, width: int
    ) -> Float[Array, "directions width"]:
        """Sums the `width` results of `function` over samples."""

        def terms(direction: Registers, sample: Registers) -> Registers:
            return self._apply(function, sample, direction)

        samples, directions = self._tables(parameters)
        return _sweep(terms, "isl_narrow_sum", directions, samples, width)

    def fake_gradient(self, slopes: PairFunction, parameters: Parameters) -> Float[Array, "N K dim"]:
        _, num_fakes, dim = self.gaps.shape

        def terms(sample: Registers, direction: Registers) -> Registers:
            per_fake = self._apply(slopes, sample, direction)
            return [lax.mul(slope, weight) for slope in per_fake for weight in direction[:dim]]

        samples, directions = self._tables(parameters)
        gradient = _sweep(terms, "isl_narrow_fake_gradient", samples, directions, num_fakes * dim)
        return gradient.reshape(self.gaps.shape)

    def direction_gradient(
        self, slopes: PairFunction, parameters: Parameters
    ) -> Float[Array, "directions dim"]:
        dim = self.gaps.shape[2]

        def terms(direction: Registers, sample: Registers) -> Registers:
            per_fake = self._apply(slopes, sample, direction)
            return [dot(per_fake, sample[axis::dim]) for axis in range(dim)]

        samples, directions = self._tables(parameters)
        return _sweep(terms, "isl_narrow_direction_gradient", directions, samples, dim)

    def _tables(self, parameters: Parameters) -> tuple[Array, Array]:
        """One row of numbers for each sample, and one for each direction."""
        return self.gaps.reshape(len(self.gaps), -1), jnp.hstack([self.directions, parameters])

    def _apply(self, function: PairFunction, sample: Registers, direction: Registers) -> Registers:
        dim = self.gaps.shape[2]
        gaps = [dot(sample[i : i + dim], direction[:dim]) for i in range(0, len(sample), dim)]
        return function(gaps, direction[dim:])


def _sweep(
    terms: Callable[[Registers, Registers], Registers],
    name: str,
    owned: Float[Array, "rows a"],
    summed: Float[Array, "count b"],
    width: int,
) -> Float[Array, "rows width"]:
    """For each row of `owned`, sums `terms(row, other)` over the rows of `summed`."""
    count = len(summed)
    lane_blocks = pl.cdiv(len(owned), LANES)
    # The loop is shared out until the GPU is full, and XLA adds up the shares.
    max_shares = min(_BLOCKS // lane_blocks, count // _MIN_LOOP_LENGTH)
    num_shares, share_size = mosaic.share_out(count, max_shares)

    def body(owned_ref: Any, summed_ref: Any, out_ref: Any) -> None:
        share, lane_block = mosaic.block_index(lane_blocks)
        lanes = pl.ds(lane_block * LANES, LANES)
        row = [mosaic.load_lanes(owned_ref.at[i, lanes]) for i in range(owned.shape[1])]

        def add_terms(index: Array, totals: Registers) -> Registers:
            other = [summed_ref[index, i] for i in range(summed.shape[1])]
            return list(map(lax.add, terms(row, other), totals))

        start = share * share_size
        stop = jnp.minimum(start + share_size, count)
        totals = lax.fori_loop(start, stop, add_terms, [mosaic.zeros()] * width)
        for i, total in enumerate(totals):
            out_ref[share, i, lanes] = total

    columns = mosaic.pad_to(owned.T, owned.shape[1], lane_blocks * LANES)
    # Rows of whole 16-byte words take a quarter of the loads.
    rows = mosaic.pad_to(summed, count, 4 * pl.cdiv(summed.shape[1], 4))
    out_shape = (num_shares, width, lane_blocks * LANES)
    shares = mosaic.launch(body, name, out_shape, num_shares * lane_blocks)(columns, rows)
    return jnp.sum(shares, axis=0).T[: len(owned)]
