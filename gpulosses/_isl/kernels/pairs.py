"""ISL's arithmetic for one pair of a sample and a direction, which one GPU thread does alone.

A list entry is a register. A pair is the K projected gaps and the direction's parameters, which
XLA prepares so that every constant factor is already in them.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from gpulosses._isl.gaps import infinity_threshold, stand_in_for_infinity
from gpulosses._isl.poisson_binomial import ProductTree
from gpulosses._mosaic import intrinsics
from gpulosses._mosaic.registers import PER_THREAD, PerThread

Registers = Sequence[PerThread]
AddPair = Callable[[Registers, Registers, Registers], Registers]
Parameters = Float[Array, "directions parameters"]

_FLOAT32 = np.finfo(np.float32)
_MIN_PAIRS_TO_UNROLL = 2**20


def unroll(num_fakes: int, num_pairs: int) -> int:
    """How many pairs a thread should interleave, so that one's sigmoids overlap another's sums."""
    return 1 if num_pairs < _MIN_PAIRS_TO_UNROLL else max(1, min(4, 40 // num_fakes))


def gap(fake: Array, real: Array) -> Array:
    huge = stand_in_for_infinity(jnp.float32)
    return lax.clamp(-huge, fake - real, huge)


def add_log_gaps(totals: Registers, gaps: Registers, parameters: Registers) -> Registers:
    """As `temperatures.log_gap_sums`."""
    del parameters
    count, logs, squares, cubes = totals
    for size in map(lax.abs, gaps):
        counted = (size >= _FLOAT32.tiny) & (size < infinity_threshold(jnp.float32))
        log = lax.select(counted, lax.log(size) * math.log2(math.e), jnp.zeros_like(size))
        square = log * log
        count = lax.select(counted, count + 1, count)
        logs, squares, cubes = logs + log, squares + square, cubes + square * log
    return [count, logs, squares, cubes]


class Exact:
    """`add_weights` and `derivatives` run in the kernel. XLA prepares their parameters."""

    def rates(self, temperatures: Parameters) -> Parameters:
        return math.log2(math.e) / temperatures

    def derivative_factors(self, cotangent: Parameters) -> Parameters:
        return -jnp.diff(cotangent, axis=1)

    def add_weights(self, totals: Registers, gaps: Registers, parameters: Registers) -> Registers:
        [rate] = parameters
        return list(map(lax.add, totals, ProductTree.of(*_below_and_above(gaps, rate)).pmf))

    def derivatives(self, gaps: Registers, parameters: Registers) -> Registers:
        rate, *per_rank = parameters
        below, above = _below_and_above(gaps, rate)
        means = ProductTree.of(below, above).leave_one_out(per_rank)
        return list(map(lax.mul, means, map(lax.mul, below, above)))


@dataclasses.dataclass(frozen=True)
class Rbf:
    """With `use_tanh`, a sigmoid costs one SFU instruction, not two, and is right to about 1e-5."""

    width: float
    use_tanh: bool

    def rates(self, temperatures: Parameters) -> Parameters:
        return (0.5 if self.use_tanh else math.log2(math.e)) / temperatures

    def derivative_factors(self, cotangent: Parameters) -> Parameters:
        return cotangent / self.width**2 / (4 if self.use_tanh else 1)

    def add_weights(self, totals: Registers, gaps: Registers, parameters: Registers) -> Registers:
        [rate] = parameters
        rank, _ = self._rank_and_derivatives(gaps, rate)
        nearest = [(bin_, self._gaussian(rank - bin_)) for bin_ in _nearest_even_and_odd(rank)]
        # A NaN compares false. This form adds it to bin 0, where a test of `== 0` would drop it.
        updated = [lax.select(nearest[0][0] > 0, totals[0], totals[0] + nearest[0][1])]
        for j, total in enumerate(totals[1:], start=1):
            bin_, weight = nearest[j % 2]
            updated.append(lax.select(bin_ == j, total + weight, total))
        return updated

    def derivatives(self, gaps: Registers, parameters: Registers) -> Registers:
        rate, *per_bin = parameters
        rank, derivatives = self._rank_and_derivatives(gaps, rate)
        terms = []
        for parity, bin_ in enumerate(_nearest_even_and_odd(rank)):
            picked = jnp.zeros_like(rank)
            for j in range(parity, len(per_bin), 2):
                picked = jnp.where(bin_ == j, per_bin[j], picked)
            terms.append(picked * (rank - bin_) * self._gaussian(rank - bin_))
        common = _sum(terms)
        return [lax.mul(common, derivative) for derivative in derivatives]

    def _rank_and_derivatives(
        self, gaps: Registers, rate: PerThread
    ) -> tuple[PerThread, Registers]:
        if self.use_tanh:
            signs = [lax.tanh(lax.mul(gap, rate)) for gap in gaps]
            return (len(gaps) - _sum(signs)) * 0.5, [1 - sign * sign for sign in signs]
        below, above = _below_and_above(gaps, rate)
        return _sum(below), list(map(lax.mul, below, above))

    def _gaussian(self, offset: PerThread) -> PerThread:
        return lax.exp2(offset * offset * (-math.log2(math.e) / (2 * self.width**2)))


def _below_and_above(gaps: Registers, rate: PerThread) -> tuple[Registers, Registers]:
    """The probabilities that each fake is below and above, both precise in the tails."""
    odds = [lax.exp2(lax.mul(gap, rate)) for gap in gaps]
    below = [intrinsics.reciprocal(x + 1, PER_THREAD) for x in odds]
    # The difference cancels where `p` is near 1, and the product is inf · 0 where it is 0.
    return below, [lax.select(p < 0.5, 1 - p, x * p) for x, p in zip(odds, below, strict=True)]


def _nearest_even_and_odd(rank: PerThread) -> tuple[PerThread, PerThread]:
    """Every other bin is at least 1 away, and gets under 1e-16 of the nearest one's weight."""
    to_even = lax.RoundingMethod.TO_NEAREST_EVEN
    return 2 * lax.round(rank * 0.5, to_even), 2 * lax.round(rank * 0.5 - 0.5, to_even) + 1


def _sum(terms: Registers) -> PerThread:
    """Pairwise, because the narrow rbf bins magnify any rounding in the rank."""
    middle = len(terms) // 2
    return lax.add(_sum(terms[:middle]), _sum(terms[middle:])) if middle else terms[0]
