import functools
import itertools

import jax
import numpy as np
import pytest

from gpulosses import power_iteration
from tests import kernels
from tests.compare import assert_close
from tests.kernels import on_gpu
from tests.spectral.matrices import gaussian, true_gradient, true_norm, widen
from tests.spectral.test_spectral_norm import curvature, true_curvature


@functools.partial(jax.jit, static_argnums=(2, 3))
def everything(matrix, vector, num_steps=10, implementation=None):
    def total(matrix):
        options = {"num_steps": num_steps, "implementation": implementation}
        estimate, following = power_iteration(matrix, vector, **options)
        return estimate.sum(), (estimate, following)

    gradient, results = jax.grad(total, has_aux=True)(matrix)
    return *results, gradient


@pytest.mark.parametrize(
    ("shape", "dtype", "num_steps"),
    [((9, 6), "float32", 1), ((6, 9), "complex64", 3), ((1104, 1000), "float32", 12)],
    ids=str,
)
def test_takes_the_classic_steps(shape, dtype, num_steps):
    matrix, start = gaussian(*shape, dtype=dtype), gaussian(shape[1], seed=1)
    right = widen(start)
    for _ in range(num_steps):
        left = widen(matrix) @ right
        left /= np.linalg.norm(left)
        right = widen(matrix).conj().T @ left
        estimate = np.linalg.norm(right)
        right /= estimate
    expected = estimate, right, np.outer(left.conj(), right)
    for ours, truth in zip(everything(matrix, start, num_steps), expected, strict=True):
        np.testing.assert_allclose(ours, truth, rtol=1e-5, atol=1e-6)


@pytest.fixture(params=["in the kernel", "in XLA"])
def many_blocks(request, mosaic, monkeypatch):
    """Splits even a tiny matrix among blocks. The parameter says where their sums are added."""
    from gpulosses._spectral import steps_kernel

    monkeypatch.setattr(steps_kernel, "_ONE_BLOCK", 0)
    monkeypatch.setattr(steps_kernel, "_PER_BLOCK", 1)
    monkeypatch.setattr(steps_kernel, "_SHARED_SUMS", 0 if request.param == "in XLA" else 2**14)
    with jax.make_user_context(None)(request.param):  # Keeps what is traced here from other tests.
        yield mosaic


LARGE = [(128, 128), (16384, 1), (300, 200), (3, 1001, 2304), (50257, 63), (77, 8191), (5, 1023)]
LARGE += [(1001, 14336), (2, 7, 50257)]


@pytest.mark.parametrize(
    "shape",
    [(150, 3), (3, 1030), (2, 8193), *(pytest.param(x, marks=on_gpu) for x in LARGE)],
    ids=str,
)
def test_kernel_takes_the_same_steps(shape, mosaic):
    matrix, start = gaussian(*shape), gaussian(*shape[:-2], shape[-1], seed=1)
    matrix *= np.geomspace(1, 100, shape[-2], dtype=np.float32)[:, None]
    assert_close(*(everything(matrix, start, 4, x) for x in (mosaic, "xla")), 1e-5)


def test_blocks_of_any_scale_add_up(many_blocks):
    matrix = np.float32([1e-30, 0, 4e-29, 1e-37, 1e-29])[:, None] * (gaussian(5, 3) + 2)
    results = (everything(matrix, gaussian(3), 2, x) for x in (many_blocks, "xla"))
    assert_close(*((estimate * 1e29, *rest) for estimate, *rest in results), 1e-5)
    spoiled = [np.where(np.eye(5, 3, -2), x, gaussian(5, 3)) for x in (-np.inf, np.nan)]
    for special in 0 * matrix, *spoiled:
        results = (everything(special, gaussian(3), 2, x) for x in (many_blocks, "xla"))
        for ours, xla in zip(*results, strict=True):
            np.testing.assert_allclose(ours, xla, atol=1e-6)


@pytest.mark.across_versions
def test_a_matrix_with_a_short_side_takes_the_kernel(kernel_support):
    for shape in (5000, 3), (9000, 8191), (5000, 8193), (8193, 8193):
        types = (jax.ShapeDtypeStruct(x, "float32") for x in (shape, shape[1:]))
        assert bool(kernels.count(everything, *types)) == (min(shape) <= 8192)


def test_guards(backend):
    base, start = gaussian(3, 2) + 2, np.float32([0.6, 0.8])
    spoiled = [np.where([[0, 1], [0, 0], [0, 0]], x, base) for x in (-np.inf, np.nan)]
    null_start = np.outer([1, 2, 2], [4, -3])
    matrices = np.float32([base * 1e-30, base * 1e30, null_start, base, 0 * base, *spoiled])
    starts = np.float32([start * 1e30, start * 1e-30, start, 0 * start, start, start, start])
    estimate, following, gradient = map(np.asarray, everything(matrices, starts, 10, backend))
    np.testing.assert_allclose(estimate, [*true_norm(matrices[:5]), np.inf, np.nan], rtol=1e-6)
    assert_close(gradient[:4], true_gradient(matrices[:4]), 1e-5)
    assert not gradient[4].any() and gradient[5, 0, 1] < -0.999 and np.isnan(gradient[6]).all()
    assert_close(following[[4, 6]], np.stack([start] * 2), 1e-6)


def test_guards_on_the_transpose(mosaic, monkeypatch):
    monkeypatch.setattr("gpulosses._spectral.steps._MAX_COLUMNS", 2)
    base = gaussian(2, 3) + 2
    spoiled = [np.where(np.eye(2, 3, 2), x, base) for x in (-np.inf, np.nan)]
    matrices, starts = np.float32([base * 1e-30, base * 1e30, 0 * base, *spoiled]), gaussian(5, 3)
    for ours, xla in zip(
        *(everything(matrices, starts, 2, x) for x in (mosaic, "xla")), strict=True
    ):
        np.testing.assert_allclose(ours, xla, 1e-5, 1e-6 * (ours.ndim > 1))


def test_leaves_a_start_that_misses_the_top():
    rows = np.float32([a - b for a, b in itertools.combinations(np.eye(8), 2)])[:, None]
    assert_close(power_iteration(rows, np.ones((28, 8)), num_steps=2)[0], np.full(28, 2**0.5), 1e-6)
    assert_close(power_iteration([[2, -1], [-1, 2]], [1, 1], num_steps=20)[0], 3, 1e-6)


def test_batches_take_one_launch_or_matrix_products(kernel_support):
    matrices, vectors = np.ones((5, 4, 3, 2), "f"), np.ones((5, 4, 2), "f")
    text = kernels.lower_for_cuda(jax.vmap(power_iteration), matrices, vectors)
    assert "mosaic_gpu" in text and "stablehlo.while" not in text
    assert not kernels.count(jax.vmap(power_iteration, (None, 0)), matrices[0, 0], vectors[0])


def test_two_batch_axes_in_the_kernel(mosaic):
    def nested(implementation):
        call = functools.partial(power_iteration, num_steps=1, implementation=implementation)
        return jax.vmap(jax.vmap(call, 1), 1)(gaussian(4, 2, 3, 5), gaussian(5, 2, 3))

    assert_close(nested(mosaic), nested("xla"), 1e-5)


def test_second_derivative_once_converged():
    (matrix, direction), start = gaussian(2, 7, 4), gaussian(4)
    ours = curvature(lambda x: power_iteration(x, start, num_steps=200)[0], matrix, direction)
    assert_close(ours, true_curvature(matrix, direction))


def test_memory_does_not_grow_with_the_steps():
    lowered = (everything.lower(gaussian(64, 64), gaussian(64), steps) for steps in (100, 100_000))
    few, many = (x.compile().memory_analysis().temp_size_in_bytes for x in lowered)
    assert many <= few


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"Give it shape \(2, 3\)"):
        power_iteration(np.ones((2, 4, 3)), np.ones(3))
    with pytest.raises(ValueError, match="`num_steps` must be a positive"):
        power_iteration(np.ones((4, 3)), np.ones(3), num_steps=0)
    with pytest.raises(ValueError, match="must be too"):
        power_iteration(np.ones((4, 3)), 1j * np.ones(3))
