"""The sums over samples behind ISL, and their gradients, in plain JAX.

Directions go through in blocks, so memory does not grow with their number. `rbf_width=None` means
the exact histogram. `_kernels.isl` has the same four functions.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from gpulosses._isl import bins

Gaps = Float[Array, "N K dim"]
Directions = Float[Array, "directions dim"]
Temperatures = Float[Array, " directions"]
BinSums = Float[Array, "directions bins"]
Projections = Float[Array, "K directions N"]

_PROJECTIONS_PER_BLOCK = 2**22
# Up to here a matrix product is slower than multiplying and adding, and less precise.
_MAX_ELEMENTWISE_DIM = 4


def log_gap_sums(
    gaps: Gaps, directions: Directions, *, rbf_width: float | None, precision: str
) -> Float[Array, "directions 2"]:
    """The sum of log2 |projected gap| and the number of its terms, without ties and infinities."""
    del rbf_width
    limits = jnp.finfo(gaps.dtype)

    def block(directions: Directions) -> Array:
        sizes = jnp.abs(_project(gaps, directions, precision))
        counted = (sizes >= limits.tiny) & (sizes < limits.max / 2**18)
        terms = jnp.log2(jnp.where(counted, sizes, 1)), counted.astype(gaps.dtype)
        return jnp.stack([jnp.sum(term, axis=(0, 2)) for term in terms], axis=1)

    return _map_blocks(block, gaps, directions)


def bin_sums(
    gaps: Gaps,
    directions: Directions,
    temperatures: Temperatures,
    *,
    rbf_width: float | None,
    precision: str,
) -> BinSums:
    """The histograms before they are normalised."""

    def block(directions: Directions, temperatures: Temperatures) -> BinSums:
        below, above = bins.sides(_project(gaps, directions, precision), temperatures)
        return jnp.sum(bins.weights(below, above, rbf_width), axis=2).T

    return _map_blocks(block, gaps, directions, temperatures)


def gap_gradient(
    gaps: Gaps,
    directions: Directions,
    temperatures: Temperatures,
    cotangent: BinSums,
    *,
    rbf_width: float | None,
    precision: str,
) -> Gaps:
    """The pullback of `bin_sums` to `gaps`."""

    @jax.checkpoint
    def block(directions: Directions, *rest: Array) -> Gaps:
        slopes = bins.slopes(_project(gaps, directions, precision), *rest, rbf_width=rbf_width)
        if gaps.shape[2] <= _MAX_ELEMENTWISE_DIM:
            columns = [jnp.sum(slopes * weight[None, :, None], axis=1) for weight in directions.T]
            return jnp.stack(columns).T
        return jnp.einsum("kln,ld->nkd", slopes, directions, precision=precision)

    blocks = _split(gaps, directions, temperatures, cotangent)
    return lax.scan(lambda total, b: (total + block(*b), None), jnp.zeros_like(gaps), blocks)[0]


def direction_gradient(
    gaps: Gaps,
    directions: Directions,
    temperatures: Temperatures,
    cotangent: BinSums,
    *,
    rbf_width: float | None,
    precision: str,
) -> Directions:
    """The pullback of `bin_sums` to `directions`."""

    def block(directions: Directions, *rest: Array) -> Directions:
        slopes = bins.slopes(_project(gaps, directions, precision), *rest, rbf_width=rbf_width)
        if gaps.shape[2] <= _MAX_ELEMENTWISE_DIM:
            return jnp.stack([jnp.sum(slopes * g[:, None], axis=(0, 2)) for g in gaps.T], axis=1)
        return jnp.einsum("kln,nkd->ld", slopes, gaps, precision=precision)

    return _map_blocks(block, gaps, directions, temperatures, cotangent)


def _project(gaps: Gaps, directions: Directions, precision: str) -> Projections:
    if gaps.shape[2] <= _MAX_ELEMENTWISE_DIM:
        terms = [g[:, None] * w[None, :, None] for g, w in zip(gaps.T, directions.T, strict=True)]
        return sum(terms[1:], terms[0])
    return jnp.einsum("nkd,ld->kln", gaps, directions, precision=precision)


def _split(gaps: Gaps, *per_direction: Array) -> tuple[Array, ...]:
    """Cuts arrays into equal blocks of directions, padded with directions that add nothing."""
    num_samples, num_fakes, dim = gaps.shape
    count = len(per_direction[0])
    # Each block reads all the gaps, so with long vectors it must not be much smaller than them.
    largest = max(1, _PROJECTIONS_PER_BLOCK // (num_samples * num_fakes), dim // 4)
    num_blocks = -(-count // largest)
    size = -(-count // num_blocks)

    def split(array: Array) -> Array:
        padding = [(0, num_blocks * size - count)] + [(0, 0)] * (array.ndim - 1)
        is_temperature = array.ndim == 1
        padded = jnp.pad(array, padding, constant_values=1 if is_temperature else 0)
        return padded.reshape(num_blocks, size, *array.shape[1:])

    return tuple(map(split, per_direction))


def _map_blocks(block: Callable[..., Any], gaps: Gaps, *per_direction: Array) -> Array:
    results = lax.map(jax.checkpoint(lambda b: block(*b)), _split(gaps, *per_direction))
    return results.reshape(-1, results.shape[-1])[: len(per_direction[0])]
