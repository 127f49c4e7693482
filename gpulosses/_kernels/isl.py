"""The sums over samples behind ISL, and their gradients, as fused kernels.

These are the four functions of `_isl.xla`. Each joins the arithmetic for one pair of a sample and
a direction (`isl_pairs`) to a way of visiting all pairs (`isl_narrow` or `isl_wide`).
"""

import functools
import math

import jax.numpy as jnp
from jaxtyping import Array, Float

from gpulosses._kernels import isl_pairs
from gpulosses._kernels.isl_narrow import Narrow
from gpulosses._kernels.isl_wide import Wide

Gaps = Float[Array, "N K dim"]
Directions = Float[Array, "directions dim"]
Temperatures = Float[Array, " directions"]
BinSums = Float[Array, "directions bins"]

_FAST_PRECISIONS = ("default", "high", "bfloat16", "tensorfloat32")


def log_gap_sums(
    gaps: Gaps, directions: Directions, *, rbf_width: float | None, precision: str
) -> Float[Array, "directions 2"]:
    del rbf_width
    unused = jnp.zeros((len(directions), 1), jnp.float32)
    return _pairs(gaps, directions, precision).sum(isl_pairs.log_gaps, unused, 2)


def bin_sums(
    gaps: Gaps,
    directions: Directions,
    temperatures: Temperatures,
    *,
    rbf_width: float | None,
    precision: str,
) -> BinSums:
    weights = isl_pairs.exact_weights
    if rbf_width is not None:
        weights = functools.partial(isl_pairs.rbf_weights, width=rbf_width)
    num_bins = gaps.shape[1] + 1
    return _pairs(gaps, directions, precision).sum(weights, _rates(temperatures), num_bins)


def gap_gradient(
    gaps: Gaps,
    directions: Directions,
    temperatures: Temperatures,
    cotangent: BinSums,
    *,
    rbf_width: float | None,
    precision: str,
) -> Gaps:
    pairs = _pairs(gaps, directions, precision)
    return pairs.gap_gradient(*_slopes(temperatures, cotangent, rbf_width))


def direction_gradient(
    gaps: Gaps,
    directions: Directions,
    temperatures: Temperatures,
    cotangent: BinSums,
    *,
    rbf_width: float | None,
    precision: str,
) -> Directions:
    pairs = _pairs(gaps, directions, precision)
    return pairs.direction_gradient(*_slopes(temperatures, cotangent, rbf_width))


def _pairs(gaps: Gaps, directions: Directions, precision: str) -> Narrow | Wide:
    if Narrow.fits(gaps):
        return Narrow(gaps, directions)
    return Wide(gaps, directions, num_pieces=2 if precision in _FAST_PRECISIONS else 3)


def _rates(temperatures: Temperatures) -> Float[Array, "directions 1"]:
    """`exp(gap / temperature)` is `exp2(gap * rate)`, which is one instruction."""
    return math.log2(math.e) / temperatures[:, None]


def _slopes(
    temperatures: Temperatures, cotangent: BinSums, rbf_width: float | None
) -> tuple[isl_pairs.PairFunction, Float[Array, "directions parameters"]]:
    if rbf_width is None:
        slopes, factors = isl_pairs.exact_slopes, -jnp.diff(cotangent, axis=1)
    else:
        slopes = functools.partial(isl_pairs.rbf_slopes, width=rbf_width)
        factors = cotangent / rbf_width**2
    return slopes, jnp.hstack([_rates(temperatures), factors / temperatures[:, None]])
