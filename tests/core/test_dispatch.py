"""Which implementation runs, and that the kernels lower for CUDA at full size."""

import functools
import math
import re
import subprocess
import sys
import warnings

import jax
import numpy as np
import pytest

import gpulosses
from gpulosses._core import dispatch
from tests import kernels
from tests.isl.reference import samples
from tests.isl.test_values import sliced

pytestmark = pytest.mark.across_versions

mosaic_loss = functools.partial(sliced, implementation="mosaic")


def abstract(n, k, directions, dim, dtype=np.float32):
    shapes = (n, k, dim), (n, dim), (directions, dim)
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


@pytest.mark.parametrize("histogram", ["exact", "rbf"])
@pytest.mark.parametrize("shape", [(16411, 10, 1031, 2), (10000, 10, 1031, 67)], ids=str)
def test_kernels_never_hold_all_projections(shape, histogram, kernel_support):
    loss = jax.grad(functools.partial(sliced, histogram=histogram), argnums=(0, 1, 2))
    text = kernels.lower_for_cuda(loss, *abstract(*shape))
    assert len(re.findall("custom_call @mosaic_gpu", text)) == 4
    sizes = (math.prod(map(int, s.split("x"))) for s in re.findall(r"tensor<([\dx]+)x\w+>", text))
    assert max(sizes) < math.prod(shape[:3]) / 4


def test_xla_path_never_holds_all_projections():
    shape = (16384, 10, 1024, 2)
    compiled = jax.jit(jax.grad(functools.partial(sliced, implementation="xla")))
    scratch = compiled.lower(*abstract(*shape)).compile().memory_analysis().temp_size_in_bytes
    assert scratch < 4 * math.prod(shape[:3])


@pytest.mark.parametrize("shape", [(3, 5, 2, 12), (300_000, 10, 100, 784), (9, 64, 9, 9)], ids=str)
def test_edge_shapes_lower(shape, kernel_support):
    loss = jax.grad(functools.partial(mosaic_loss, temperature=0.1, histogram="rbf"))
    assert kernels.count(loss, *abstract(*shape)) == 2


@pytest.mark.parametrize("dim", [2, 40])
def test_float32_kernels_lower_with_x64_on(dim, kernel_support):
    with jax.enable_x64():
        assert kernels.count(jax.grad(mosaic_loss, argnums=(0, 2)), *abstract(99, 3, 9, dim)) == 4


def test_falls_back_or_says_why(kernel_support):
    with jax.enable_x64():
        for args, reason in [
            (abstract(999, 65, 99, 2), "K up to 64"),
            (abstract(999, 4, 99, 2, np.float64), "compute in float32"),
        ]:
            assert kernels.count(sliced, *args) == 0
            with pytest.raises(ValueError, match=reason):
                kernels.count(mosaic_loss, *args)


@pytest.mark.parametrize("shape", [(10**6, 10, 1, 1), (256, 10, 100, 49152)], ids=str)
def test_xla_takes_the_shapes_that_it_is_faster_on(shape, kernel_support):
    assert kernels.count(sliced, *abstract(*shape)) == 0
    assert kernels.count(mosaic_loss, *abstract(*shape)) == 2


@pytest.mark.parametrize(
    ("batch", "length", "directions", "launches"),
    [(1, 60, 700, 0), (1, 600, 1, 1), (1, 8000, 9, 0), (1, 8000, 700, 1), (80, 8000, 9, 1)],
)
def test_xla_sorts_short_rows_and_a_few_long_ones(
    batch, length, directions, launches, kernel_support
):
    def distance(x, vectors):
        return gpulosses.sliced_wasserstein_distance(x, 2 * x, directions=vectors)

    samples, _, vectors = abstract(batch, length, directions, 2)
    assert kernels.count(jax.vmap(distance, (0, None)), samples, vectors) == launches


@pytest.mark.parametrize(
    ("inner", "outer", "shapes", "rows"),
    [
        ((0, 0), (0, 0), [(2, 3, 5, 4), (2, 3, 5)], 30),
        ((0, 0), (2, None), [(3, 5, 2, 4), (3, 5)], 30),
        ((1, None), (0, 1), [(2, 5, 3, 4), (5, 2)], 15),
    ],
)
def test_a_row_wise_kernel_takes_batches_as_more_rows(inner, outer, shapes, rows):
    """The interpreter bypasses the rule for `vmap`, so plain JAX stands in for a kernel."""
    seen = []

    def scaled_sums(x, scales):
        seen.append(len(x))
        return [x.cumsum(axis=1) * scales[:, None]]

    args = [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes]
    kernel = dispatch.Kernel("scaled sums", scaled_sums, [], [], is_row_wise=True)
    kernel = dispatch._vmapped(kernel, inner, dispatch._split_off_batch(shapes, outer)[1])
    results = dispatch._vmapped(kernel, outer, shapes).run(*args)
    assert set(seen) == {rows}
    np.testing.assert_array_equal(results, jax.vmap(jax.vmap(scaled_sums, inner), outer)(*args))


def test_a_row_wise_kernel_reads_a_large_unmapped_array_in_place(kernel_support):
    loss = functools.partial(gpulosses.pooled_invariant_statistical_loss, temperature=0.1)
    args = (jax.ShapeDtypeStruct(shape, np.float32) for shape in [(40_000,), (1000, 64)])
    text = kernels.lower_for_cuda(jax.vmap(loss, (None, 0)), *args)
    assert "@mosaic_gpu" in text and "1000x1x40000" not in text


def test_batch_too_large_for_the_grid_falls_back(kernel_support):
    args = [x.update(shape=(2**16, *x.shape)) for x in abstract(9, 2, 9, 2)]
    assert kernels.count(jax.vmap(sliced), *args) == 0
    with pytest.raises(ValueError, match="65,535"):
        kernels.count(jax.vmap(mosaic_loss), *args)


def on_card(monkeypatch, card):
    monkeypatch.setattr(jax, "local_devices", lambda backend=None: [card])
    return kernels.compiled_for(card)


@pytest.mark.parametrize("card", [kernels.A100, kernels.RTX_5090], ids=lambda x: x.device_kind)
def test_other_cards_get_a_kernel_only_if_it_is_named(card, monkeypatch, kernel_support):
    with on_card(monkeypatch, card):
        assert kernels.count(sliced, *abstract(1001, 4, 99, 2)) == 0
        assert kernels.count(mosaic_loss, *abstract(1001, 4, 99, 2)) == 2
        with pytest.raises(ValueError, match=f"(TMA|wgmma), which {card.device_kind} lacks"):
            kernels.count(mosaic_loss, *abstract(1001, 4, 99, 40))


@pytest.mark.parametrize(
    "card, most_classes",
    [(kernels.A100, 40_704), (kernels.RTX_5090, 194_560)],
    ids=["A100", "5090"],
)
def test_a_row_must_fit_the_shared_memory(card, most_classes, monkeypatch, kernel_support):
    def count(num_classes):
        def loss(x):
            options = {"reduction": "sum", "implementation": "mosaic"}
            return gpulosses.softmax_cross_entropy_with_integer_labels(x, 3, **options)

        return kernels.count(jax.grad(loss), jax.ShapeDtypeStruct((num_classes,), np.float32))

    with on_card(monkeypatch, card):
        assert count(most_classes) == 1
        with pytest.raises(ValueError, match="shared memory"):
            count(most_classes + 8)


def test_a_card_before_ampere_gets_no_kernel(monkeypatch, kernel_support):
    with (
        on_card(monkeypatch, kernels.Card("T4", "7.5", 2**16)),
        pytest.raises(ValueError, match="asynchronous copies, which T4 lacks"),
    ):
        kernels.count(mosaic_loss, *abstract(1001, 4, 99, 2))


def test_a_jax_too_new_warns_once_on_a_gpu(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (9, 0, 0))
    for backend, expected in ("cpu", 0), ("gpu", 1):
        monkeypatch.setattr(jax, "default_backend", lambda backend=backend: backend)
        dispatch._warn_once_on_a_gpu.cache_clear()
        with warnings.catch_warnings(record=True, action="always") as caught:
            for n in 1003, 1004:
                assert kernels.count(sliced, *abstract(n + 2 * expected, 2, 9, 2)) == 0
        assert ["slower XLA path" in str(x.message) for x in caught] == [True] * expected


def test_an_export_holds_a_kernel_only_if_it_is_named(kernel_support):
    def exported(loss):
        checks = [jax.export.DisabledSafetyCheck.custom_call("mosaic_gpu_v2")]
        export = jax.export.export(jax.jit(loss), platforms=["cuda"], disabled_checks=checks)
        return export(*abstract(1002, 4, 99, 2)).mlir_module()

    assert kernels.count(sliced, *abstract(1002, 4, 99, 2)) > 0
    assert "mosaic_gpu" not in exported(sliced) and "mosaic_gpu" in exported(mosaic_loss)


def test_naming_the_kernel_on_a_cpu_says_why():
    with (
        jax.default_device(jax.devices("cpu")[0]),
        pytest.raises(ValueError, match=kernels.OBSTACLE or "NVIDIA GPU.*cpu"),
    ):
        mosaic_loss(*samples(4, 3, 2, 2))


def test_cpu_users_never_import_pallas():
    program = (
        "import sys, jax, gpulosses; jax.config.update('jax_platforms', 'cpu');"
        "x = jax.numpy.ones((999, 3, 2));"
        "jax.grad(gpulosses.sliced_invariant_statistical_loss)(x, x[:, 0], key=jax.random.key(0));"
        "print('jax.experimental.pallas' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
