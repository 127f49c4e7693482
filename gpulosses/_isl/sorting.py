"""Sorts many rows at once, in the way that suits their length."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from gpulosses._core.compat import vary_with, with_transpose
from gpulosses._core.dispatch import (
    MAX_ROW_WISE_ENTRIES,
    Implementation,
    Kernel,
    Need,
    Op,
    float32_only,
)
from gpulosses._core.partitioning import Split

Rows = Float[Array, "directions points"]
Order = Int[Array, "directions points"]

# On a GPU, XLA gives a long row one block of threads, so a few such rows leave the card idle.
_LONG_ROW = 2**15
_MAX_KERNEL_ROW = 2**13
# The kernel gives each row 128 threads, which are too many for a short row. For a long one they
# are too few, unless there are enough rows to fill the card.
_SHORT_ROW, _LONG_KERNEL_ROW, _ENOUGH_ROWS = 384, 2**12, 2**7
_PERMUTATION: Any = {
    "mode": "promise_in_bounds",
    "unique_indices": True,
    "wrap_negative_indices": False,
}
KEPT = "gpulosses_from_a_sort"  # Names what a `jax.checkpoint` should not work out again.


def sort_rows(rows: Rows, implementation: Implementation) -> tuple[Rows, Order]:
    """Each row in ascending order, and where its entries came from. Ties keep their order."""
    order = _order_of(rows, implementation)
    return take_along_rows(rows, order), order


def sort_both(first: Rows, second: Rows, implementation: Implementation) -> list[Rows]:
    """Rows of one length share a sort. On short ones, that takes no longer than either would."""
    if first.shape != second.shape or first.shape[1] > _MAX_KERNEL_ROW:
        return [sort_rows(x, implementation)[0] for x in (first, second)]
    # Interleaved, the two stay on the same devices if the rows are sharded.
    both = lax.collapse(jnp.stack(lax.stop_gradient([first, second]), axis=1), 0, 2)
    orders = _order_of(both, implementation).reshape(len(first), 2, -1)
    return [take_along_rows(x, orders[:, i]) for i, x in enumerate((first, second))]


def _order_of(rows: Rows, implementation: Implementation) -> Order:
    # Integers in the same order are cheaper to compare.
    bits = lax.bitcast_convert_type(lax.stop_gradient(rows), f"int{8 * rows.dtype.itemsize}")
    keys = jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)
    length, axes = rows.shape[1], [("directions", None)]
    too_long = f"the sort kernel takes up to {_MAX_KERNEL_ROW:,} samples, and there are {length:,}"
    needs = [
        float32_only(rows),
        Need(length <= _MAX_KERNEL_ROW, too_long),
        has_32_bit_offsets(rows),
    ]
    smem_bytes = 16 * min(length, _MAX_KERNEL_ROW // 2)
    kernel = Kernel(
        "sort", _kernel, [], needs, _kernel_wins, is_row_wise=True, smem_bytes=smem_bytes
    )
    [order] = Op(_reference, [kernel], Split(axes, axes), implementation)(keys)
    return checkpoint_name(order, KEPT)


def take_along_rows(rows: Rows, order: Order) -> Rows:
    # Gather from the flattened rows, or XLA would write out a pair of indices for each entry.
    flat_order = order + rows.shape[1] * lax.broadcasted_iota(order.dtype, order.shape, 0)
    return _permute(rows.ravel(), vary_with(flat_order, rows).ravel()).reshape(rows.shape)


def has_32_bit_offsets(rows: Rows) -> Need:
    otherwise = f"the kernels take up to {MAX_ROW_WISE_ENTRIES:,} projections at a time"
    return Need(rows.size <= MAX_ROW_WISE_ENTRIES, otherwise)


def _reference(keys: Int[Array, "rows n"]) -> list[Order]:
    if len(keys) > 1 and keys.shape[1] >= _LONG_ROW:
        return [lax.platform_dependent(keys, cuda=_argsort_as_one_row, default=_argsort)]
    return [_argsort(keys)]


def _kernel(keys: Int[Array, "rows n"]) -> list[Order]:
    from gpulosses._mosaic import bitonic

    return [bitonic.argsort_rows(keys)]


def _kernel_wins(shape: tuple[int, ...]) -> Need:
    count, length = shape
    if length > _LONG_KERNEL_ROW:
        return Need(count >= _ENOUGH_ROWS, "XLA is faster with so few directions")
    return Need(length > _SHORT_ROW, f"XLA is faster on up to {_SHORT_ROW} samples")


def _permute(x: Array, order: Array) -> Array:
    """`x[order]`, whose transpose writes each entry where a gather's would add to it.

    That is over twice as fast on a GPU.
    """

    def take(x: Array) -> Array:
        return x.at[order].get(**_PERMUTATION)

    def put_back(x: Array) -> Array:
        return jnp.zeros_like(x).at[order].set(x, **_PERMUTATION)

    return with_transpose(take, put_back, x)


def _argsort(keys: Array) -> Array:
    return jnp.argsort(keys, axis=-1, dtype=jnp.int32)


def _argsort_as_one_row(keys: Int[Array, "rows n"]) -> Int[Array, "rows n"]:
    """Sorts everything by key, and then stably by row. Both sorts fill the card."""
    count, length = keys.shape
    order = _argsort(keys.ravel())
    row = (order // length).astype(jnp.uint8 if count <= 256 else jnp.uint16)
    return lax.sort((row, order), num_keys=1)[1].reshape(count, length) % length
