"""Launching a kernel, and dividing its work among blocks and loops."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from gpulosses._core.compat import materialize
from gpulosses._core.numerics import ceil_div

T = TypeVar("T")


def launch(
    body: Callable[..., None],
    name: str,
    results: Any,
    num_blocks: int,
    cluster_size: int = 1,
    num_warpgroups: int = 1,
    **scratch: Any,
) -> Callable[..., Any]:
    """A kernel with the shapes and dtypes of `results`, whose blocks are numbered by `block_index`.

    With a `cluster_size`, each is a cluster of that many blocks, along the axis `"cluster"`.
    If a block has several warpgroups, they lie along the axis `"warpgroup"`.
    Threads synchronise only at `intrinsics.synchronize`, `commit_smem` and `wait_smem_to_gmem`.
    """

    def body_with_32_bit_indices(*refs: Any, **scratch_refs: Any) -> None:
        with jax.enable_x64(False):
            body(*refs, **scratch_refs)

    kernel = plgpu.kernel(
        body_with_32_bit_indices,
        out_type=results,
        scratch_types=scratch,
        grid=(num_blocks,),
        grid_names=("block",),
        cluster=(cluster_size,) if cluster_size > 1 else (),
        cluster_names=("cluster",) if cluster_size > 1 else (),
        num_threads=num_warpgroups if num_warpgroups > 1 else None,
        thread_name="warpgroup" if num_warpgroups > 1 else None,
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            unsafe_no_auto_barriers=True,
            # The default infers a layout for every value, which is slow on long unrolled bodies.
            lowering_semantics=plgpu.LoweringSemantics.Lane,
        ),
    )
    # XLA would pass `x[1:]` as a pointer into x, which a kernel refuses unless it is aligned. And
    # it fails to compile a kernel whose result feeds an aligned `dynamic_update_slice`.
    return lambda *arrays: materialize(kernel(*map(materialize, arrays)))


def f32_array(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def block_index(row_length: int) -> tuple[Array, Array]:
    """This block's row and column, when the blocks are laid out in rows."""
    block = lax.axis_index("block")
    return lax.div(block, row_length), lax.rem(block, row_length)


def fold(count: Array | int, step: Callable[[Array, T], T], carry: T, unroll: int) -> T:
    """`lax.fori_loop` from 0, which Pallas itself unrolls only by a divisor of a static count."""

    def group(index: Array, carry: T) -> T:
        for offset in range(unroll):
            carry = step(index * unroll + offset, carry)
        return carry

    num_groups = count // unroll if isinstance(count, int) else lax.div(count, unroll)
    carry = lax.fori_loop(0, num_groups, group, carry)
    if unroll == 1 or (isinstance(count, int) and count % unroll == 0):
        return carry
    return lax.fori_loop(num_groups * unroll, count, step, carry)


def pad_to(array: Array, *shape: int) -> Array:
    return jnp.pad(array, [(0, new - old) for new, old in zip(shape, array.shape, strict=True)])


def split_evenly(count: int, max_splits: int) -> tuple[int, int]:
    """Cuts `count` items into runs, none empty. Returns their number and their full size."""
    size = ceil_div(count, max(1, max_splits))
    return ceil_div(count, size), size
