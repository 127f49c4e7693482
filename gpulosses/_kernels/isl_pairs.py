"""ISL's arithmetic for one pair of a sample and a direction, which one GPU thread does alone.

A list entry is a register. Each public function takes the pair's K projected gaps and its
direction's parameters: the rate, then for slopes the cotangent with all constant factors in it.
`_isl.bins` explains the maths. `lax` is used directly because it traces much faster than `jnp`.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from gpulosses._kernels import mosaic
from gpulosses._kernels.mosaic import Lanes

Registers = Sequence[Lanes]
PairFunction = Callable[[Registers, Registers], Registers]

_FLOAT32 = np.finfo(np.float32)


def log_gaps(gaps: Registers, parameters: Registers) -> Registers:
    del parameters
    logs, counts = [], []
    for size in map(lax.abs, gaps):
        counted = (size >= _FLOAT32.tiny) & (size < _FLOAT32.max / 2**18)
        logs.append(lax.select(counted, lax.log(size), jnp.zeros_like(size)))
        counts.append(lax.select(counted, jnp.ones_like(size), jnp.zeros_like(size)))
    return [_sum(logs) * math.log2(math.e), _sum(counts)]


def exact_weights(gaps: Registers, parameters: Registers) -> Registers:
    [rate] = parameters
    return _product_tree([_Fake.at(gap, rate) for gap in gaps]).law


def exact_slopes(gaps: Registers, parameters: Registers) -> Registers:
    rate, *per_rank = parameters
    fakes = [_Fake.at(gap, rate) for gap in gaps]
    means = _leave_one_out(per_rank, _product_tree(fakes))
    return [lax.mul(mean, fake.slope) for mean, fake in zip(means, fakes, strict=True)]


def rbf_weights(gaps: Registers, parameters: Registers, *, width: float) -> Registers:
    [rate] = parameters
    rank = _sum([mosaic.reciprocal(1 + lax.exp2(lax.mul(gap, rate))) for gap in gaps])
    nearest = [(bin_, _bump(rank - bin_, width)) for bin_ in _nearest_even_and_odd(rank)]
    zero = jnp.zeros_like(rank)
    # A NaN compares false, so this form sends it to bin 0 where `== 0` would hide it.
    weights = [lax.select(nearest[0][0] > 0, zero, nearest[0][1])]
    for j in range(1, len(gaps) + 1):
        bin_, weight = nearest[j % 2]
        weights.append(lax.select(bin_ == j, weight, zero))
    return weights


def rbf_slopes(gaps: Registers, parameters: Registers, *, width: float) -> Registers:
    rate, *per_bin = parameters
    fakes = [_Fake.at(gap, rate) for gap in gaps]
    rank = _sum([fake.below for fake in fakes])
    terms = []
    for parity, bin_ in enumerate(_nearest_even_and_odd(rank)):
        picked = jnp.zeros_like(rank)
        for j in range(parity, len(per_bin), 2):
            picked = jnp.where(bin_ == j, per_bin[j], picked)
        terms.append(picked * (rank - bin_) * _bump(rank - bin_, width))
    common = _sum(terms)
    return [lax.mul(common, fake.slope) for fake in fakes]


def _nearest_even_and_odd(rank: Lanes) -> tuple[Lanes, Lanes]:
    """Every other bin is at least 1 away, and gets under 1e-16 of the nearest one's weight."""
    to_even = lax.RoundingMethod.TO_NEAREST_EVEN
    return 2 * lax.round(rank * 0.5, to_even), 2 * lax.round(rank * 0.5 - 0.5, to_even) + 1


def _bump(offset: Lanes, width: float) -> Lanes:
    return lax.exp2(offset * offset * (-math.log2(math.e) / (2 * width**2)))


@dataclasses.dataclass(frozen=True)
class _Fake:
    below: Lanes
    above: Lanes
    slope: Lanes

    @classmethod
    def at(cls, gap: Lanes, rate: Lanes) -> "_Fake":
        odds = lax.exp2(lax.neg(lax.abs(lax.mul(gap, rate))))
        likely = mosaic.reciprocal(lax.add(odds, np.float32(1)))
        unlikely = lax.mul(odds, likely)
        is_below = lax.lt(gap, np.float32(0))
        return cls(
            below=lax.select(is_below, likely, unlikely),
            above=lax.select(is_below, unlikely, likely),
            slope=lax.mul(likely, unlikely),
        )


@dataclasses.dataclass(frozen=True)
class _Node:
    """The law of the rank among a run of fakes."""

    law: Registers
    halves: tuple["_Node", "_Node"] | None = None


def _product_tree(fakes: Sequence[_Fake]) -> _Node:
    if len(fakes) == 1:
        return _Node([fakes[0].above, fakes[0].below])
    middle = len(fakes) // 2
    left, right = _product_tree(fakes[:middle]), _product_tree(fakes[middle:])
    law = []
    for rank in range(len(fakes) + 1):
        splits = [i for i in range(len(left.law)) if 0 <= rank - i < len(right.law)]
        law.append(dot([left.law[i] for i in splits], [right.law[rank - i] for i in splits]))
    return _Node(law, (left, right))


def _leave_one_out(per_rank: Registers, node: _Node) -> Registers:
    if node.halves is None:
        return per_rank
    means = []
    for half, sibling in (node.halves, node.halves[::-1]):
        size = len(sibling.law)
        averaged = [dot(per_rank[i : i + size], sibling.law) for i in range(len(half.law) - 1)]
        means += _leave_one_out(averaged, half)
    return means


def dot(xs: Registers, ys: Registers) -> Lanes:
    """A chain, so that each term after the first is one fused multiply-add."""
    total = lax.mul(xs[0], ys[0])
    for x, y in zip(xs[1:], ys[1:], strict=True):
        total = lax.add(lax.mul(x, y), total)
    return total


def _sum(terms: Registers) -> Lanes:
    """Pairwise, because the narrow rbf bins magnify any rounding in the rank."""
    middle = len(terms) // 2
    return lax.add(_sum(terms[:middle]), _sum(terms[middle:])) if middle else terms[0]
