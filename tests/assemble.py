"""Compiles the kernels for cards that need not be here.

Lowering accepts an instruction that a card lacks, and only ptxas rejects it. This also compiles
sharded steps for four cards. It needs `pip install jax-cuda13-plugin nvidia-cuda-nvcc`, the first
in the version of jax, and is a program of its own because that plugin must not look for a GPU.
"""

import argparse
import functools
import importlib.resources
import os
import re
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np
from jax.experimental import topologies

import gpulosses
from gpulosses._core.compat import pads_sum
from gpulosses._core.dispatch import CannotRun
from gpulosses._kernel_cases import CASES

# These must come before anything looks at the devices.
CUDA = importlib.resources.files("nvidia") / "cu13"
os.environ["XLA_FLAGS"] = f"--xla_gpu_autotune_level=0 --xla_gpu_cuda_data_dir={CUDA}"
os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
jax.config.update("jax_platforms", "cpu")

from tests import kernels, meshes  # noqa: E402

NEED_ALL_SAMPLES = "pooled ISL", "small pooled ISL", "sort", "CLIP", "SigLIP", "SupCon", "NT-Xent"
NEED_ALL_SAMPLES += "differences", "distance products"
DESCRIPTION = """
gpu_device_info {{
  cuda_compute_capability {{ major: {0[0]} minor: {0[1]} feature_extension: {3} }}
  shared_memory_per_block_optin: {1} shared_memory_per_core: {1} shared_memory_per_block: 49152
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 1536
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  core_count: 128 fpus_per_core: 128 clock_rate_ghz: 2 l2_cache_size: 40000000
  memory_bandwidth: 2000000000000 device_memory_size: 80000000000
}}
platform_name: "CUDA" device_description_str: "{2}"
dnn_version_info {{ major: 9 minor: 7 }} runtime_version {{ major: 13 }}
"""


def devices_like(card, count):
    version = card.compute_capability.split(".")
    features = "ACCELERATED_FEATURES" if int(version[0]) >= 9 else "NONE"  # As in sm_90a.
    config = DESCRIPTION.format(
        version, card.shared_memory_per_block_optin, card.device_kind, features
    )
    options = {"target_config": config, "topology": f"1x1x{count}"}
    return topologies.get_topology_desc(card.device_kind, "cuda", **options).devices


def compile_for(case, implementation, shardings, multiple=1):
    """The first size is rounded up to a `multiple`."""
    case = case._replace(sizes=(case.sizes[0] + -case.sizes[0] % multiple, *case.sizes[1:]))
    inputs = jax.eval_shape(lambda: case.inputs(quick=False))
    inputs = [x.update(sharding=shardings(x, case.sizes[0])) for x in inputs]
    return jax.jit(case.step(implementation)).lower(*inputs).compile()


def on_one_card(case, card):
    sharding = jax.sharding.SingleDeviceSharding(*devices_like(card, 1))
    try:
        with kernels.compiled_for(card):
            assert "mosaic_gpu" in compile_for(case, "mosaic", lambda *_: sharding).as_text()
    except CannotRun:
        assert case.name in kernels.HOPPER_ONLY and card != kernels.H100
        return "refused"
    return "built"


def on_four_cards(case, axis_type):
    mesh = jax.sharding.Mesh(np.array(devices_like(kernels.H100, 4)), ("batch",), (axis_type,))

    def shardings(x, length):
        return jax.NamedSharding(mesh, jax.P("batch") if x.shape[0] == length else jax.P())

    compiled = compile_for(case, "mosaic", shardings, multiple=4)
    assert "mosaic_gpu" in compiled.as_text()
    if case.name not in NEED_ALL_SAMPLES:
        assert {kind for kind, _ in meshes.exchanged(compiled)} <= {"all-reduce"}
    return "built"


def check_padded_sums():
    sharding = jax.sharding.SingleDeviceSharding(*devices_like(kernels.H100, 1))
    for size in 1400001, 3000009, 3 * 2**21, 7000003, 7000005:
        x = jax.ShapeDtypeStruct((size,), np.float32, sharding=sharding)
        assert (" pad(" in jax.jit(jax.numpy.sum).lower(x).compile().as_text()) == pads_sum(size)


def check_slices_are_copied():
    """A pointer into the longer array would not be aligned, which fails only on a card."""
    sharding = jax.sharding.SingleDeviceSharding(*devices_like(kernels.H100, 1))
    x = jax.ShapeDtypeStruct((2**20 + 1,), np.float32, sharding=sharding)
    loss = functools.partial(gpulosses.log_cosh, reduction="mean", implementation="mosaic")
    with kernels.compiled_for(kernels.H100):
        text = jax.jit(lambda x: loss(x[1:], x[:-1])).lower(x).compile().as_text()
    assert "mosaic_gpu" in text and "dynamic_slice_fusion" not in text


def report(card, pattern, is_sample):
    if card == kernels.H100:
        check_padded_sums()
        check_slices_are_copied()
    others = [other for other in kernels.CARDS if other != kernels.H100]
    for index, case in enumerate(CASES):
        if not re.search(pattern, case.name):
            continue
        is_built, axis_types = True, meshes.AXIS_TYPES
        if is_sample:
            is_built, axis_types = card == others[index % len(others)], [axis_types[index % 2]]
        cells = [on_one_card(case, card)] if is_built else []
        if card == kernels.H100:
            cells += [f"{x.name} mesh {on_four_cards(case, x)}" for x in axis_types]
        if cells:
            print(f"{card.device_kind}, {case.name}: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m tests.assemble", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regex for the kernels' names")
    parser.add_argument(
        "--sample", action="store_true", help="give each kernel one mesh and one other card"
    )
    args = parser.parse_args()
    of_card = functools.partial(report, pattern=args.pattern, is_sample=args.sample)
    cards = sorted(kernels.CARDS, key=lambda card: card != kernels.H100)  # It takes longest.
    # Mosaic keeps the first architecture that it assembles for, so each card gets a new process.
    with ProcessPoolExecutor(2, max_tasks_per_child=1) as pool:
        list(pool.map(of_card, cards))
