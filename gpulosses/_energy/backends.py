"""Picks how to add up distances, by the dimension and the number of pairs."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array, Int

from gpulosses._core import dispatch
from gpulosses._core.arguments import static_shape
from gpulosses._core.autodiff import with_derivatives_of
from gpulosses._core.dispatch import Implementation, Kernel, Need, Op, float32_only
from gpulosses._core.partitioning import Split
from gpulosses._energy import distances, expansion
from gpulosses._energy.distances import Points, Sums

_MIN_DIM_FOR_PRODUCTS, _MIN_DIM_FOR_PRODUCT_KERNEL, _MAX_DIM_FOR_KERNELS = 5, 9, 8192
# These count pairs times the dimension. XLA is slow at differences, so it leaves them sooner.
_DIFFERENCES_IN_XLA, _DIFFERENCES_IN_KERNEL, _MIN_DIFFERENCES_FOR_KERNEL = 2**18, 2**26, 2**16
_MAX_ENTRIES = 2**30  # A kernel counts in 32 bits.

_products_in_xla = functools.partial(expansion.by_products, expansion.expand, expansion.repair)


def distance_sums(
    points: Points,
    others: Points,
    places: Int[Array, " count"],
    wants_gradient: bool,
    implementation: Implementation,
) -> Sums:
    """`places` says where each point stands among the others, or is -1."""
    count, dim = static_shape(others)
    is_static = all(static_shape(x) == x.shape for x in (points, others))

    def flat(method: Callable[..., Sums]) -> Callable[..., list[Array]]:
        return lambda *arrays: jax.tree.leaves(method(*arrays, wants_gradient))

    in_xla = exact = flat(_without_places(distances.by_differences))
    if is_static and len(points) * count * dim >= _DIFFERENCES_IN_XLA:
        if dim == 1:
            in_xla = flat(_without_places(distances.by_sorting))
        elif dim >= _MIN_DIM_FOR_PRODUCTS:
            in_xla = flat(_products_in_xla)
    arguments = [("points", None), (None, None), ("points",)]
    split = Split(arguments, [("points",), ("points", None)][: 1 + wants_gradient], is_joint=True)
    op = Op(in_xla, _kernels(points, others, flat), split, implementation)
    sums = with_derivatives_of(exact, lambda *x: list(op(*x)))(points, others, places)
    return Sums(sums[0], sums[1] if wants_gradient else None)


def _kernels(points: Points, others: Points, flat: Any) -> list[Kernel]:
    (num_points, dim), count = static_shape(points), static_shape(others)[0]
    too_wide = f"the kernels take up to {_MAX_DIM_FOR_KERNELS:,} dimensions, not {dim:,}"
    too_large = f"the kernels take up to {_MAX_ENTRIES:,} entries"
    needs = [
        float32_only(points),
        Need(dim <= _MAX_DIM_FOR_KERNELS, too_wide),
        Need(max(num_points, count) * dim <= _MAX_ENTRIES, too_large),
    ]

    def wins(points: tuple[int, ...], others: tuple[int, ...], _: Any) -> Need:
        if dim == 1 and points[0] * others[0] >= _DIFFERENCES_IN_KERNEL:
            return Need(False, "in one dimension a sort is faster")
        least = _MIN_DIFFERENCES_FOR_KERNEL // dim
        return Need(points[0] * others[0] >= least, f"XLA is faster below {least:,} pairs")

    kernels = [Kernel("differences", flat(_differences), [], needs, wins)]
    if dim >= _MIN_DIM_FOR_PRODUCT_KERNEL and num_points * count * dim >= _DIFFERENCES_IN_KERNEL:
        instructions = dispatch.TMA, dispatch.WGMMA
        name, smem_bytes = "distance products", 96 * 2**10
        kernels.insert(0, Kernel(name, flat(_products), instructions, needs, smem_bytes=smem_bytes))
    return kernels


def _without_places(method: Callable[[Points, Points, bool], Sums]) -> Callable[..., Sums]:
    return lambda points, others, _, wants_gradient: method(points, others, wants_gradient)


@_without_places
def _differences(points: Points, others: Points, wants_gradient: bool) -> Sums:
    from gpulosses._energy.difference_kernel import by_differences

    return by_differences(points, others, wants_gradient)


def _products(*args: Any) -> Sums:
    from gpulosses._energy.product_kernel import by_products

    return by_products(*args)
