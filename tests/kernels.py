"""Runs the kernels without a GPU, in Pallas' interpreter."""

import contextlib
import threading
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gpulosses import _mosaic
from gpulosses._core import compat, dispatch

OBSTACLE = dispatch.jax_obstacle()
ON_HOPPER = getattr(jax.devices()[0], "compute_capability", None) == "9.0"
on_gpu = pytest.mark.skipif(not ON_HOPPER, reason="too slow without a GPU")


class Card(NamedTuple):
    device_kind: str
    compute_capability: str
    shared_memory_per_block_optin: int
    platform: str = "gpu"


A100, L40, H100, B200, RTX_5090 = CARDS = [
    Card("A100", "8.0", 163 * 2**10),
    Card("L40", "8.9", 99 * 2**10),
    Card("H100", "9.0", 227 * 2**10),
    Card("B200", "10.0", 227 * 2**10),
    Card("RTX 5090", "12.0", 99 * 2**10),
]
HOPPER_ONLY = ("wide ISL", "squaring", "tiled squaring")
HOPPER_ONLY += (
    "fused head",
    "token statistics",
    "distillation",
    "CLIP",
    "SigLIP",
    "SupCon",
    "NT-Xent",
)
HOPPER_ONLY += ("distance products",)

# One list for all tests, since each runs code that an earlier one may have traced.
_launches = []


def lower_for_cuda(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def count(function, *args):
    return lower_for_cuda(function, *args).count("custom_call @mosaic_gpu")


_card = jax.make_user_context(None)  # Part of the key of JAX's caches.


@contextlib.contextmanager
def compiled_for(card):
    """Gives kernels their form for that card. A Hopper GPU can run those for an older one."""
    from jax.experimental.mosaic.gpu import utils  # noqa: TID251

    arch = tuple(map(int, card.compute_capability.split(".")))
    with _card(card), mock.patch.object(utils, "_infer_arch", lambda: arch):
        yield


def all_gather(values, buffer):
    """Through the host. The interpreter gives each block of a cluster a thread."""
    slots = np.zeros((buffer.shape[0] - 1, 4), np.float32)
    barrier = threading.Barrier(len(slots), timeout=60)

    def exchange(rank, *values):
        slots[int(rank)] = values
        barrier.wait()
        gathered = slots.copy()
        barrier.wait()
        return gathered

    return list(jax.pure_callback(exchange, slots, jax.lax.axis_index("cluster"), *values))


def by_thread(x, fragment):
    return x.reshape(fragment.num_vectors, 128, fragment.vector_size)


def entries_from(starts, fragment):
    """A real load or store needs its start aligned, so here a wrong one gives wrong entries."""
    size = fragment.vector_size
    return (starts[:, None] // size * size + jnp.arange(size)[None]).ravel()


def scatter(ref, starts, mask, values, fragment):
    places = entries_from(jnp.where(mask, starts, ref.size), fragment)
    ref[...] = ref[...].at[places].set(values, mode="drop")


def spread(x, fragment):
    return jnp.resize(jnp.repeat(x, fragment.vector_size), fragment.shape)


def reduce_in_thread(x, fragment, is_max, fuses=False):
    return (jnp.max if is_max else jnp.sum)(by_thread(x, fragment), (0, 2))


def map_tiles(name, epilogue, left, right, per_row, per_column, transposed):
    """`products.map_tiles` in plain JAX, which is far quicker and can run on several devices."""
    from gpulosses._mosaic import products

    right, width = right.T if transposed else right, products.TILE_WIDTH
    assert len(left) % _mosaic.ROW_MULTIPLE == 0
    assert all(side % _mosaic.SIDE_MULTIPLE == 0 for side in right.shape)
    length = right.shape[1] + -right.shape[1] % products.BLOCK_WIDTH

    def in_tiles(x):
        padding = [(0, 0)] * (x.ndim - 1) + [(0, length - x.shape[-1])]
        return jnp.pad(x, padding).reshape(*x.shape[:-1], -1, width)

    whole = jnp.matmul(left, right, preferred_element_type=jnp.float32), jnp.arange(length)
    on_row = jax.vmap(epilogue, (0, 0, None, 0))
    results = jax.vmap(on_row, (0, None, 0, None))(
        *map(in_tiles, whole), per_row, jax.tree.map(in_tiles, per_column)
    )
    return jax.tree.map(
        lambda x: x.T if x.ndim == 2 else x.reshape(len(x), -1)[:, : right.shape[1]], results
    )


def map_rows(name, function, *arrays):
    """`short_rows.map_rows` in plain JAX."""
    full = (jnp.broadcast_to(x, (*arrays[0].shape[:2], x.shape[2])) for x in arrays)
    results = jax.vmap(jax.vmap(function))(*(x[..., 0] if x.shape[2] == 1 else x for x in full))
    return jax.tree.map(jnp.atleast_3d, results)


@contextlib.contextmanager
def interpreted():
    """Dispatches as on a Hopper GPU. Gives a list of the names of the kernels that have run."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from gpulosses._mosaic import cluster, intrinsics

    kernel, copy_out, wgmma = plgpu.kernel, plgpu.copy_smem_to_gmem, plgpu.wgmma
    copy_with_barrier = plgpu.copy_gmem_to_smem

    def counted_kernel(*args, kernel_name, **options):
        jax.debug.callback(lambda: _launches.append(kernel_name))
        return kernel(*args, kernel_name=kernel_name, **options)

    def wgmma_from_anywhere(total, left, right):
        def through_memory(staged):
            staged[...] = left
            plgpu.commit_smem()
            wgmma(total, staged, right)

        if isinstance(left, jax.Array):
            pl.run_scoped(through_memory, plgpu.SMEM(left.shape, left.dtype))
        else:
            wgmma(total, left, right)

    def copy_out_or_add(source, target, reduction_op=None):
        def add(total, barrier):
            plgpu.copy_gmem_to_smem(target, total, barrier)
            plgpu.barrier_wait(barrier)
            total[...] += source[...]
            plgpu.commit_smem()
            copy_out(total, target)
            plgpu.wait_smem_to_gmem(0)

        if reduction_op is None:
            copy_out(source, target)
        else:
            assert reduction_op == "add"
            pl.run_scoped(add, plgpu.SMEM(source.shape, source.dtype), plgpu.Barrier())

    def copy_in(source, target, barrier, **options):
        if barrier is None:
            target[...] = source[...]
        else:
            copy_with_barrier(source, target, barrier, **options)

    def choose(op, *arrays):
        return list(op.kernel_for(compat.Target(["cuda"], True), *arrays)(*arrays))

    _launches.clear()
    with (
        # This is part of the key of JAX's caches, so nothing traced here is used outside.
        plgpu.force_gpu_interpret_mode(),
        # The interpreter's callbacks cannot run inside the primitive that chooses while lowering.
        mock.patch.object(compat, "choose_while_lowering", choose),
        # It also lacks inline code and some forms of instructions.
        mock.patch.multiple(
            intrinsics,
            reciprocal=lambda x, _: 1 / x,
            exp2=lambda x, _: jnp.exp2(x),
            rsqrt=lambda x, _: jax.lax.rsqrt(x),
            floor=lambda x, _: jnp.floor(x),
            absolute=lambda x, _: jnp.abs(x),
            maximum=lambda x, y, _: jnp.maximum(x, y),
            minimum=lambda x, y, _: jnp.minimum(x, y),
            load_repeated=lambda ref, repeats, rows: ref[...].repeat(repeats, 0)[:rows],
            gather=lambda ref, starts, fragment: ref[...][entries_from(starts, fragment)],
            scatter=scatter,
            spread=spread,
            reduce_in_thread=reduce_in_thread,
            shuffle=lambda x, to, distance: by_thread(x, to)[:, jnp.arange(128) ^ distance].ravel(),
            swap_vectors=lambda x, _, distance: x[jnp.arange(x.size) ^ (128 * distance)],
            ptx=lambda *_: None,
        ),
        mock.patch.object(cluster, "all_gather", all_gather),
        mock.patch.multiple(
            plgpu,
            kernel=counted_kernel,
            copy_gmem_to_smem=copy_in,
            wait_gmem_to_smem=lambda _: None,
            copy_smem_to_gmem=copy_out_or_add,
            wgmma=wgmma_from_anywhere,
        ),
    ):
        yield _launches
        jax.effects_barrier()


_uses_references = jax.make_user_context(None)  # Also part of the key of JAX's caches.


@contextlib.contextmanager
def replaced_by_references():
    """Runs all that surrounds a kernel, where the interpreter cannot: on several devices.

    It dispatches as on Hopper GPUs, and gives a list of the first argument's shape for each kernel.
    """
    target_of, kernel_for, shapes = compat._target, dispatch.Op.kernel_for, []

    def reference_for(op, target, *arrays):
        kernel = kernel_for(op, target, *arrays)
        if kernel is None or target.is_partitioned:
            return kernel
        shapes.append(arrays[0].shape)
        return op.reference

    with (
        _uses_references(object()),
        mock.patch.object(compat, "_target", lambda ctx, _: target_of(ctx, True)),
        mock.patch.object(dispatch.Op, "kernel_for", reference_for),
    ):
        yield shapes
