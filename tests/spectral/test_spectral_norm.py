import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from gpulosses import spectral_norm, spectral_normalize
from gpulosses._spectral import squaring
from tests import kernels
from tests.compare import assert_close, in_a_scan
from tests.kernels import on_gpu
from tests.meshes import mesh_of
from tests.spectral.matrices import gaussian, hard, true_gradient, true_norm, widen


@functools.partial(jax.jit, static_argnums=1)
def everything(matrices, implementation=None):
    def total(matrices):
        results = spectral_norm(matrices, return_bounds=True, implementation=implementation)
        return results[0].sum(), results

    gradient, results = jax.grad(total, has_aux=True)(matrices)
    return *results, gradient


def check(matrices, implementation=None, gradient_tolerance=None):
    with jax.default_matmul_precision(None):  # The accuracy is promised whatever the setting.
        norm, lower, upper, gradient = everything(matrices, implementation)
    truth = true_norm(matrices)
    np.testing.assert_allclose(norm, truth, rtol=1e-5)
    lower, upper = widen(lower), widen(upper)
    assert np.all((lower <= truth) & (truth <= upper) & (upper - lower <= 5e-5 * truth))
    assert gradient.dtype == matrices.dtype
    if gradient_tolerance is None:  # Near a tie, any subgradient will do.
        derivatives = np.sum(widen(gradient) * widen(matrices), axis=(-2, -1)).real
        np.testing.assert_allclose(derivatives, truth, rtol=1e-5)
        np.testing.assert_allclose(np.linalg.norm(widen(gradient), axis=(-2, -1)), 1, rtol=1e-5)
    else:
        error = np.linalg.norm(widen(gradient) - true_gradient(matrices), axis=(-2, -1))
        assert np.max(error) < gradient_tolerance


@pytest.mark.parametrize(
    "shape", [(2, 2), (7, 30), (300, 200), (257, 260), pytest.param((700, 512), marks=on_gpu)]
)
def test_clusters_ties_and_rank_one(shape):
    check(hard(*shape), "xla")


@on_gpu
@pytest.mark.parametrize(
    "shape",
    [(2, 2), (64, 99), (128, 128), (300, 129), (256, 256), (257, 300), (700, 512), (1024, 1100)],
    ids=str,
)
def test_kernels_on_clusters_ties_and_rank_one(shape, mosaic):
    check(hard(*shape), mosaic)


@on_gpu
@pytest.mark.parametrize("shape", [(600, 200, 200), (40, 600, 600)], ids=str)
def test_kernel_repeats_itself_on_a_busy_gpu(shape, mosaic):
    matrices = gaussian(*shape)
    first, *others = (everything(x * matrices, mosaic)[0] / x for x in np.float32([1, 2, 4] * 9))
    assert_close(first, everything(matrices, "xla")[0], 1e-6)
    np.testing.assert_array_equal(others, [first] * len(others))


def test_products_in_blocks(monkeypatch):
    monkeypatch.setattr(squaring, "_MIN_SIDE_FOR_BLOCKS", 257)
    check(gaussian(280, 261) + 1, gradient_tolerance=5e-4)


@on_gpu
def test_products_in_blocks_at_full_size():
    rng = np.random.default_rng(0)
    values, normal = np.linspace(0.1, 1, 8200), rng.normal(size=8200)
    reflected = np.diag(values) - 2 * np.outer(normal, normal * values) / (normal @ normal)
    assert_close(spectral_norm(reflected), 1, 1e-5)


@on_gpu
def test_stopping_early(backend):
    for matrix in hard(2048, 2048)[[4, 13, 15, 18]]:
        check(matrix, backend)


@pytest.mark.parametrize("shape", [(2, 9, 5), (70, 66), (130, 140)], ids=str)
@pytest.mark.across_versions
def test_kernels_match_float64(shape, mosaic):
    check(gaussian(*shape) + 1, mosaic, 1e-5)


def test_tiles_match_float64(mosaic, monkeypatch):
    """Few squarings still pass through each kind of launch: precise, rough, a copy and the last."""
    monkeypatch.setattr(squaring, "_PRECISE_SQUARINGS", 1)
    monkeypatch.setitem(squaring._MAX_SQUARINGS, "float32", 4)
    monkeypatch.setattr(squaring, "_MAX_SMALL_SIDE", 128)
    matrix = gaussian(131, 129) + 0.5
    norm, lower, upper, gradient = everything(matrix, mosaic)
    assert_close((norm, gradient), (true_norm(matrix), true_gradient(matrix)), 2e-4)
    assert lower <= true_norm(matrix) <= upper <= 1.0001 * norm


@pytest.mark.parametrize(
    ("shape", "dtype", "tolerance"),
    [
        ((1, 1), "float32", 1e-6),
        ((2, 3, 1, 4), "float32", 1e-6),
        ((270, 300), "float32", 1e-3),
        ((9, 6), "bfloat16", 1e-2),
        ((9, 6), "float16", 1e-3),
        ((9, 6), "complex64", 1e-5),
        ((3, 6, 9), "complex64", 1e-5),
    ],
)
def test_shapes_and_dtypes(shape, dtype, tolerance):
    matrices = gaussian(*shape, dtype=jnp.dtype(dtype))
    check(matrices, None, tolerance)
    assert everything(matrices)[0].dtype == jnp.float32


def test_long_sums_do_not_drift():
    assert_close(spectral_norm(np.full((16, 2**16), 0.7)), 0.7 * 2**10, 1e-6)


def test_float64_stays_float64():
    matrices = hard(6, 5).astype(float)
    with jax.enable_x64():
        np.testing.assert_allclose(spectral_norm(matrices), true_norm(matrices), rtol=1e-13)
        assert jax.eval_shape(everything, hard(6, 5))[0].dtype == jnp.float32


def test_scales_zero_nan_and_infinity(backend):
    base = gaussian(3, 2)
    extreme = [base * scale for scale in (1e-36, 1e-30, 1e30, 1e38)] + [np.eye(3, 2) * [3e38, 1]]
    spoiled = [np.where([[0, 1], [0, 0], [0, 0]], x, base) for x in (-np.inf, np.nan)]
    matrices = np.float32([*extreme, 0 * base, *spoiled])
    norm, lower, upper, gradient = map(np.asarray, everything(matrices, backend))
    np.testing.assert_allclose(norm[:5], true_norm(extreme), rtol=1e-6)
    assert_close(gradient[:5], true_gradient(extreme), 1e-5)
    np.testing.assert_array_equal([norm[5:], lower[5:], upper[5:]], [[0, np.inf, np.nan]] * 3)
    np.testing.assert_allclose(gradient[5:7], [0 * base, [[0, -1], [0, 0], [0, 0]]], atol=1e-6)
    assert np.isnan(gradient[7]).all()


@pytest.mark.parametrize("shape", [(20, 12), pytest.param((400, 300), marks=on_gpu)], ids=str)
def test_stays_right_while_it_is_minimised(shape):
    def step(matrix, rate):
        norm, gradient = jax.value_and_grad(spectral_norm)(matrix)
        return matrix - rate * gradient, (matrix, norm)

    rates = np.geomspace(0.3, 1e-5, 1000, dtype=np.float32)
    _, (matrices, norms) = jax.lax.scan(step, gaussian(*shape), rates)
    np.testing.assert_allclose(norms[::25], true_norm(matrices[::25]), rtol=1e-5)
    singular_values = np.linalg.svd(widen(matrices[-1]), compute_uv=False)
    assert singular_values[5] > 0.9999 * singular_values[0]


def curvature(function, matrix, direction):
    return jax.jvp(jax.grad(function), (matrix,), (direction,))[1]


def true_curvature(matrix, direction):
    ahead, behind = (true_gradient(widen(matrix) + h * widen(direction)) for h in (1e-6, -1e-6))
    return (ahead - behind) / 2e-6


@pytest.mark.parametrize(("shape", "dtype"), [((7, 4), "float32"), ((4, 7), "complex64")], ids=str)
def test_second_derivative(shape, dtype):
    matrix, direction = gaussian(2, *shape, dtype=dtype)

    @jax.jit
    def both_ways(matrix):
        gradient = jax.grad(in_a_scan(jax.checkpoint(spectral_norm)))
        backward = jax.grad(lambda x: jnp.sum(gradient(x) * direction).real)(matrix)
        return curvature(spectral_norm, matrix, direction), backward

    for scale in 1, 1e-30, 1e30:
        results = [widen(x) * scale for x in both_ways(matrix * np.float32(scale))]
        expected = true_curvature(matrix, direction)
        np.testing.assert_allclose(results, [expected] * 2, atol=2e-5)
    assert not np.any(both_ways(0 * matrix))
    assert np.isfinite(both_ways(np.eye(*shape, dtype=dtype))).all()
    assert np.isnan(both_ways(np.nan * matrix)).all()


def test_third_derivative():
    matrix, direction = gaussian(2, 4, 3)
    third = jax.jit(jax.grad(jax.grad(jax.grad(lambda t: spectral_norm(matrix + t * direction)))))
    norms = [true_norm(widen(matrix) + i * 1e-3 * widen(direction)) for i in (-2, -1, 1, 2)]
    assert_close(third(0.0), np.dot([-1, 2, -2, 1], norms) / 2e-9, 1e-3)


def test_normalize():
    matrix, direction = gaussian(2, 5, 4)
    scales = np.float32([1, 1e-30, 1e38, 0])[:, None, None]
    results, changes = jax.jvp(spectral_normalize, (scales * matrix,), (np.stack([direction] * 4),))
    assert_close(results, (scales > 0) * matrix / true_norm(matrix), 1e-6)
    ahead, behind = (widen(matrix) + h * widen(direction) for h in (1e-6, -1e-6))
    assert_close(changes[0], (ahead / true_norm(ahead) - behind / true_norm(behind)) / 2e-6, 1e-5)
    np.testing.assert_array_equal(changes[3], direction)


def test_batch_on_two_devices():
    matrices = gaussian(4, 5, 3)
    mesh = mesh_of(batch=2)
    mapped = jax.shard_map(everything, mesh=mesh, in_specs=P("batch"), out_specs=P("batch"))
    sharded = jax.device_put(matrices, NamedSharding(mesh, P("batch")))
    for norm, *_, gradient in everything(sharded), jax.jit(mapped)(sharded):
        assert_close((norm, gradient), (true_norm(matrices), true_gradient(matrices)), 1e-5)


@pytest.mark.parametrize(
    ("shape", "count"),
    [((300, 200), 1), ((16, 16, 128, 999), 1), ((1000, 999), 5), ((4096, 4096), 0)],
    ids=str,
)
@pytest.mark.across_versions
def test_lowers_for_cuda_without_a_solver(shape, count, kernel_support):
    with jax.enable_x64():
        text = kernels.lower_for_cuda(everything, jax.ShapeDtypeStruct(shape, jnp.float32))
    assert text.count("custom_call") == text.count("custom_call @mosaic_gpu") == count


def test_bad_arguments():
    for shape in (3,), (2, 0):
        with pytest.raises(ValueError, match=r"must be \(\.\.\., m, n\)"):
            spectral_norm(np.ones(shape))
    with pytest.raises(ValueError, match="compute in float32"), jax.enable_x64():
        spectral_norm(np.ones((2, 2)), implementation="mosaic")
    with pytest.raises(ValueError, match="Unknown implementation"):
        spectral_normalize(np.ones((2, 2)), implementation="svd")
