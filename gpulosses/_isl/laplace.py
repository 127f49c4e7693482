"""A sample's CDF along each direction, smoothed by a Laplace kernel: back ends and derivatives.

The sample's points are the sources. The sums over them are taken at other points, the targets.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from gpulosses._core.autodiff import add_up, partial_jvp, perturbed, vary_together
from gpulosses._core.compat import custom_jvp, linear_call
from gpulosses._core.dispatch import Implementation, Kernel, Need, Op, float32_only
from gpulosses._core.partitioning import Split
from gpulosses._isl.decays import decayed_sums_at
from gpulosses._isl.sorting import KEPT, Rows, has_32_bit_offsets, sort_rows, take_along_rows

Scales = Float[Array, " directions"]

SOURCES_PER_CHUNK = 4096
_MAX_CHUNKS = 16
_SMEM_BYTES = 3 * 4 * SOURCES_PER_CHUNK
_ROWS = ("directions", None)


def cdf_and_survival(
    sources: Rows, targets: Rows, scales: Scales, implementation: Implementation
) -> tuple[Rows, Rows]:
    """The smoothed sources' share below each target, and above. Neither is `1 - other`."""
    below, above = _below_and_above(implementation, *vary_together((sources, targets, scales)))
    return below, above


def masses(count: Array, from_left: Array, from_right: Array, size: Any, total: int) -> list[Array]:
    """The density times the scale, and the masses below and above.

    They are those of `size` sources of which `count` are below, with a mass of `1 / total` each.
    Half of that is on each side of a source, and decays with the distance.
    """
    moved, dtype = (from_right - from_left) * 0.5, from_left.dtype
    below, above = count.astype(dtype) + moved, (size - count).astype(dtype) - moved
    return [x * (1 / total) for x in ((from_left + from_right) * 0.5, below, above)]


@functools.partial(custom_jvp, nondiff_argnums=(0,))
def _below_and_above(implementation: Implementation, *arrays: Array) -> list[Rows]:
    return list(_sums(implementation, *arrays)[1:])


def _jvp(implementation: Implementation, primals: Any, tangents: Any) -> Any:
    (sources, targets, scales), changes = primals, perturbed(tangents)
    density, below, above = (checkpoint_name(x, KEPT) for x in _sums(implementation, *primals))

    def at_targets(weights: Rows, sources: Rows, targets: Rows, scales: Scales) -> Rows:
        return _sums(implementation, sources, targets, scales, weights)[0]

    # The Laplace kernel is symmetric, so the transpose only swaps the two samples.
    def at_sources(weights: Rows, sources: Rows, targets: Rows, scales: Scales) -> Rows:
        return at_targets(weights, targets, sources, scales) * (targets.shape[1] / sources.shape[1])

    terms = []
    if 0 in changes:
        moves = -changes[0] / scales[:, None]
        terms.append(linear_call(at_targets, at_sources, moves, sources, targets, scales))
    if 1 in changes:
        terms.append(density * (changes[1] / scales[:, None]))
    if 2 in changes:
        per_log_scale = partial_jvp(_reference, primals, {2: scales})[1]
        terms.append(per_log_scale * (changes[2] / scales)[:, None])
    d_below = add_up(terms)
    return [below, above], [d_below, -d_below]


_below_and_above.defjvp(_jvp, symbolic_zeros=True)


def _sums(implementation: Implementation, *arrays: Array) -> Sequence[Rows]:
    """The `masses` of the sources at the targets. If weights follow the scales, the first alone."""
    needs = [float32_only(arrays[0]), *map(has_32_bit_offsets, arrays[:2])]
    kernel = Kernel("Laplace sums", _kernel, [], needs, _kernel_wins, smem_bytes=_SMEM_BYTES)
    axes = [_ROWS, _ROWS, ("directions",), _ROWS][: len(arrays)]
    split = Split(axes, [_ROWS] * (3 if len(arrays) == 3 else 1))
    return Op(_reference, [kernel], split, implementation)(*arrays)


def _reference(sources: Rows, targets: Rows, scales: Scales, *weights: Rows) -> list[Rows]:
    positions, order = sort_rows(sources, "xla")
    in_order = take_along_rows(weights[0], order) if weights else jnp.ones_like(positions)
    sums = jax.vmap(decayed_sums_at)(positions, in_order, scales, targets)
    return masses(*sums, sources.shape[1], sources.shape[1])[: 1 if weights else 3]


def _kernel(*arrays: Array) -> list[Rows]:
    from gpulosses._isl.kernels import laplace

    return laplace.sums(*arrays)


def _kernel_wins(sources: tuple[int, ...], *_: Any) -> Need:
    """Every target is looked up in each chunk."""
    limit = _MAX_CHUNKS * SOURCES_PER_CHUNK
    return Need(sources[1] <= limit, f"XLA is faster on more than {limit:,} samples")
