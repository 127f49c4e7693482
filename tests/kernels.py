"""Runs the kernels without a GPU, in Pallas' interpreter."""

import contextlib
import threading
from unittest import mock

import jax
import numpy as np
import pytest

from gpulosses._core import dispatch

OBSTACLE = dispatch.jax_obstacle()
ON_HOPPER = getattr(jax.devices()[0], "compute_capability", None) == "9.0"
on_gpu = pytest.mark.skipif(not ON_HOPPER, reason="too slow without a GPU")


def lower_for_cuda(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def count(function, *args):
    return lower_for_cuda(function, *args).count("custom_call @mosaic_gpu")


def all_gather(values, mail):
    """Through the host. The interpreter gives each block of a cluster a thread."""
    board = np.zeros((mail.shape[0] - 1, 4), np.float32)
    meeting = threading.Barrier(len(board), timeout=60)

    def exchange(member, *values):
        board[int(member)] = values
        meeting.wait()
        gathered = board.copy()
        meeting.wait()
        return gathered

    return list(jax.pure_callback(exchange, board, jax.lax.axis_index("member"), *values))


@contextlib.contextmanager
def interpreted():
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from gpulosses._kernels import cluster, formula, mosaic, tiles

    copy_out, wgmma = plgpu.copy_smem_to_gmem, plgpu.wgmma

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

    jax.clear_caches()
    with (
        plgpu.force_gpu_interpret_mode(),
        # The interpreter's callbacks cannot run inside the dispatching primitive.
        mock.patch.object(dispatch.Twins, "__call__", lambda self, *args: self.kernel(*args)),
        # It also lacks inline code and two forms of instructions.
        mock.patch.object(mosaic, "reciprocal", lambda x: 1 / x),
        mock.patch.object(cluster, "_run", lambda *_: None),
        mock.patch.object(cluster, "all_gather", all_gather),
        mock.patch.object(formula, "SUBSTITUTES", {}),
        mock.patch.object(tiles, "load_repeated", lambda x, n, rows: x[...].repeat(n, 0)[:rows]),
        mock.patch.object(plgpu, "copy_smem_to_gmem", copy_out_or_add),
        mock.patch.object(plgpu, "wgmma", wgmma_from_anywhere),
    ):
        yield
    jax.clear_caches()


@contextlib.contextmanager
def replaced_by_their_twins():
    """Runs all that surrounds a kernel, where the interpreter cannot: on several devices."""
    jax.clear_caches()
    with mock.patch.object(dispatch.Twins, "__call__", lambda self, *args: self.reference(*args)):
        yield
    jax.clear_caches()
