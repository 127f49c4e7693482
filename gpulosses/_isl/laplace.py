"""A sample's CDF along each direction, smoothed by a Laplace kernel: back ends and derivatives.

The sample's points are the sources. The sums over them are taken at other points, the targets.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from gpulosses._core.autodiff import add_up, partial_jvp, perturbed, vary_together
from gpulosses._core.compat import custom_jvp, linear_call
from gpulosses._core.dispatch import Implementation, Kernel, Need, Op, float32_only
from gpulosses._core.partitioning import Split
from gpulosses._isl.decays import Comparison, decayed_sums_at
from gpulosses._isl.sorting import (
    KEPT,
    Rows,
    has_32_bit_offsets,
    sort_both,
    sort_rows,
    take_along_rows,
)

Scales = Float[Array, " directions"]

SOURCES_PER_CHUNK = 4096
_MAX_KERNEL_SOURCES = 12 * SOURCES_PER_CHUNK  # The kernel looks up every target in each chunk.
_SMEM_BYTES = 3 * 4 * SOURCES_PER_CHUNK
_ROWS = ("directions", None)


class _Route(NamedTuple):
    implementation: Implementation
    is_sorted: bool
    is_below: Comparison = jnp.less


def cdf_and_survival(
    sources: Rows, targets: Rows, scales: Scales, implementation: Implementation
) -> tuple[Rows, Rows]:
    """The smoothed sources' share below each target, and above, in any order of the targets.

    Neither is `1 - other`.
    """
    # Looking up many targets in a long row is far faster if they ascend.
    is_long = min(sources.shape[1], targets.shape[1]) > _MAX_KERNEL_SOURCES
    if is_long:
        sources, targets = sort_both(sources, targets, "xla")
    route = _Route(implementation, is_long)
    below, above = _below_and_above(route, *vary_together((sources, targets, scales)))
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
def _below_and_above(route: _Route, *arrays: Array) -> list[Rows]:
    return list(_sums(route, *arrays)[1:])


def _jvp(route: _Route, primals: Any, tangents: Any) -> Any:
    (sources, targets, scales), changes = primals, perturbed(tangents)
    density, below, above = (checkpoint_name(x, KEPT) for x in _sums(route, *primals))

    def at_targets(weights: Rows, sources: Rows, targets: Rows, scales: Scales) -> Rows:
        return _sums(route, sources, targets, scales, weights)[0]

    # The Laplace kernel is symmetric, so the transpose only swaps the two samples. A tie must stay
    # on the same side, which second derivatives can tell.
    def at_sources(weights: Rows, sources: Rows, targets: Rows, scales: Scales) -> Rows:
        swapped = route._replace(is_below=jnp.less_equal), targets, sources
        return _sums(*swapped, scales, weights)[0] * (targets.shape[1] / sources.shape[1])

    terms = []
    if 0 in changes:
        moves = -changes[0] / scales[:, None]
        terms.append(linear_call(at_targets, at_sources, moves, sources, targets, scales))
    if 1 in changes:
        terms.append(density * (changes[1] / scales[:, None]))
    if 2 in changes:
        per_log_scale = partial_jvp(functools.partial(_reference, route), primals, {2: scales})[1]
        terms.append(per_log_scale * (changes[2] / scales)[:, None])
    d_below = add_up(terms)
    return [below, above], [d_below, -d_below]


_below_and_above.defjvp(_jvp, symbolic_zeros=True)


def _sums(route: _Route, *arrays: Array) -> Sequence[Rows]:
    """The `masses` of the sources at the targets. If weights follow the scales, the first alone."""
    needs = [float32_only(arrays[0]), *map(has_32_bit_offsets, arrays[:2])]
    kernel = Kernel(
        "Laplace sums", _kernel, [], needs, _kernel_wins, is_row_wise=True, smem_bytes=_SMEM_BYTES
    )
    axes = [_ROWS, _ROWS, ("directions",), _ROWS][: len(arrays)]
    split = Split(axes, [_ROWS] * (3 if len(arrays) == 3 else 1))
    return Op(functools.partial(_reference, route), [kernel], split, route.implementation)(*arrays)


def _reference(
    route: _Route, sources: Rows, targets: Rows, scales: Scales, *given: Rows
) -> list[Rows]:
    weights = given[0] if given else jnp.ones_like(sources)
    if not route.is_sorted:
        sources, order = sort_rows(sources, "xla")
        weights = take_along_rows(weights, order) if given else weights
    sums = jax.vmap(functools.partial(decayed_sums_at, route.is_below))(
        sources, weights, scales, targets
    )
    return masses(*sums, sources.shape[1], sources.shape[1])[: 1 if given else 3]


def _kernel(*arrays: Array) -> list[Rows]:
    from gpulosses._isl.kernels import laplace

    return laplace.sums(*arrays)


def _kernel_wins(sources: tuple[int, ...], *_: Any) -> Need:
    otherwise = f"XLA is faster on more than {_MAX_KERNEL_SOURCES:,} samples"
    return Need(sources[1] <= _MAX_KERNEL_SOURCES, otherwise)
