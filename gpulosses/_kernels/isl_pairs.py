"""ISL's arithmetic for one pair of a sample and a direction, which one GPU thread does alone.

A list entry is a register. A pair function takes the K projected gaps and the direction's
parameters: its rate, then for slopes the cotangent with every constant factor in it.
"""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from gpulosses._core.poisson_binomial import Tree
from gpulosses._kernels import mosaic
from gpulosses._kernels.mosaic import Lanes

Registers = Sequence[Lanes]
PairFunction = Callable[[Registers, Registers], Registers]
Parameters = Float[Array, "directions parameters"]

_FLOAT32 = np.finfo(np.float32)


def gap(fake: Array, real: Array) -> Array:
    return lax.clamp(-_FLOAT32.max / 4, fake - real, _FLOAT32.max / 4)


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
    below, above, _ = zip(*(_sigmoid(gap, rate) for gap in gaps), strict=True)
    return Tree.of(below, above).law


def exact_slopes(gaps: Registers, parameters: Registers) -> Registers:
    rate, *per_rank = parameters
    below, above, slopes = zip(*(_sigmoid(gap, rate) for gap in gaps), strict=True)
    return list(map(lax.mul, Tree.of(below, above).leave_one_out(per_rank), slopes))


def rbf_weights(gaps: Registers, parameters: Registers, *, width: float) -> Registers:
    [rate] = parameters
    _, rank = _soft_signs_and_rank(gaps, rate)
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
    signs, rank = _soft_signs_and_rank(gaps, rate)
    terms = []
    for parity, bin_ in enumerate(_nearest_even_and_odd(rank)):
        picked = jnp.zeros_like(rank)
        for j in range(parity, len(per_bin), 2):
            picked = jnp.where(bin_ == j, per_bin[j], picked)
        terms.append(picked * (rank - bin_) * _bump(rank - bin_, width))
    common = _sum(terms)
    return [common * (1 - sign * sign) for sign in signs]


def _sigmoid(gap: Lanes, rate: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """The chances that the fake is below and above, and their product, all precise in the tails."""
    odds = lax.exp2(lax.neg(lax.abs(lax.mul(gap, rate))))
    likely = mosaic.reciprocal(lax.add(odds, np.float32(1)))
    unlikely = lax.mul(odds, likely)
    is_below = lax.lt(gap, np.float32(0))
    below, above = lax.select(is_below, likely, unlikely), lax.select(is_below, unlikely, likely)
    return below, above, lax.mul(likely, unlikely)


def _soft_signs_and_rank(gaps: Registers, rate: Lanes) -> tuple[Registers, Lanes]:
    """`tanh` is one instruction, but imprecise in the tails. A float32 rank loses those anyway."""
    signs = [lax.tanh(lax.mul(gap, rate)) for gap in gaps]
    return signs, (len(gaps) - _sum(signs)) * 0.5


def _nearest_even_and_odd(rank: Lanes) -> tuple[Lanes, Lanes]:
    """Every other bin is at least 1 away, and gets under 1e-16 of the nearest one's weight."""
    to_even = lax.RoundingMethod.TO_NEAREST_EVEN
    return 2 * lax.round(rank * 0.5, to_even), 2 * lax.round(rank * 0.5 - 0.5, to_even) + 1


def _bump(offset: Lanes, width: float) -> Lanes:
    return lax.exp2(offset * offset * (-math.log2(math.e) / (2 * width**2)))


def _sum(terms: Registers) -> Lanes:
    """Pairwise, because the narrow rbf bins magnify any rounding in the rank."""
    middle = len(terms) // 2
    return lax.add(_sum(terms[:middle]), _sum(terms[middle:])) if middle else terms[0]
