"""Each way of finding the energy distance, against SciPy, where the plain formula goes wrong."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scipy.spatial.distance import cdist, pdist

import gpulosses as g
from tests import kernels
from tests.compare import assert_close, in_float64
from tests.pairs import reference
from tests.sweep import assert_no_nan_inside


def truth(fake, real):
    """The value, the mean distance, and the gradient in the fakes."""
    fake, real = np.float64(fake), np.float64(real)

    def pulls(others):
        distances = cdist(fake, others)
        weights = np.divide(1, distances, out=np.zeros_like(distances), where=distances > 0)
        centre = fake[0]
        return (fake - centre) * weights.sum(1, keepdims=True) - weights @ (others - centre)

    mean = cdist(fake, real).mean()
    gradient = 2 * (pulls(real) / len(real) - pulls(fake) / (len(fake) - 1)) / len(fake)
    return 2 * mean - pdist(fake).mean() - pdist(real).mean(), mean, gradient


def hazards(m, n, dim):
    rng = np.random.default_rng(dim)
    fake, real = rng.normal(size=(m, dim)), 1.5 * rng.normal(size=(n, dim)) + 0.5
    yield "plain", fake, real
    yield "far from the origin", fake + 1e5, real + 1e5
    yield "huge", fake * 1e36, real * 1e36
    yield "tiny", fake * 1e-30, real * 1e-30
    yield "distant clusters", fake + 1e4 * (fake[:, :1] > 0), real + 1e4 * (real[:, :1] > 0)
    yield "a few near misses", np.concatenate([real[:3] + 1e-4, fake[3:]]), real
    yield "an outlier", fake, np.concatenate([real[1:], 1e30 * real[:1]])
    yield "coincident", real[rng.integers(5, size=m)], real[rng.integers(9, size=n)]
    yield "collapsed", np.full((m, dim), 3), real


def check(m, n, dim, implementation, kinds=slice(None)):
    step = jax.jit(
        jax.value_and_grad(functools.partial(g.energy_distance, implementation=implementation))
    )
    for label, *samples in list(hazards(m, n, dim))[kinds]:
        samples = list(map(np.float32, samples))
        (value, gradient), (expected, mean, true_gradient) = step(*samples), truth(*samples)
        # An outlier's distances are all equal, so their rounding errors do not average out.
        tolerance = 4e-6 if label == "an outlier" else 1e-6
        assert abs(float(value) - expected) < tolerance * mean, label
        assert_close(gradient, true_gradient, 3e-5, label)
    return step, samples


@pytest.mark.parametrize(
    "shape", [(600, 700, 1), (50, 31, 3), (31, 50, 7), (300, 190, 40)], ids=str
)
@pytest.mark.across_versions
def test_in_xla(shape, optimised):
    """These take the sort, differences by coordinate and by vector, and products."""
    step, (fake, real) = check(*shape, "xla")
    for bad in np.nan, np.inf:
        real[3, 0] = bad
        assert all(np.isnan(x).all() for x in step(fake, real))


@pytest.mark.parametrize("dim", [20, 130])
@pytest.mark.across_versions
def test_products_in_a_kernel_and_their_repair(dim, mosaic, monkeypatch):
    monkeypatch.setattr("gpulosses._energy.backends._DIFFERENCES_IN_KERNEL", 0)
    check(*((70, 67) if dim < 128 or kernels.ON_HOPPER else (7, 9)), dim, mosaic, slice(5, 6))


def test_several_blocks_share_the_others(mosaic, monkeypatch):
    monkeypatch.setattr("gpulosses._energy.difference_kernel._MIN_ENTRIES_PER_PART", 12)
    check(4, 10, 4, mosaic, slice(1))


@kernels.on_gpu
@pytest.mark.parametrize(
    "shape",
    [
        (3001, 2500, 2),
        (700, 9000, 13),
        (257, 300, 64),
        (99, 301, 784),
        (9, 5101, 13),
        (2500, 3001, 90),
        (1001, 999, 784),
    ],
    ids=str,
)
def test_the_default_on_a_gpu(shape):
    step, samples = check(*shape, None)
    assert "mosaic" in {choice.backend for choice in g.explain(step, *samples)}


def test_one_dimension_is_scipy_less_its_bias():
    """SciPy gives the square root of the estimate that also pairs each sample with itself."""
    fake, real = np.float32(np.random.default_rng(0).normal(size=(2, 600)) * [[1], [2]])
    bias = sum(pdist(x[:, None]).mean() for x in (fake, real)) / 600
    assert_close(g.energy_distance(fake, real), stats.energy_distance(fake, real) ** 2 - bias, 1e-5)


def test_second_derivatives_beyond_the_products():
    _, fake, real = next(hazards(200, 190, 12))

    def curvature(loss, fake, real):
        return jax.grad(lambda x: jnp.sum(jax.grad(loss)(x, real) ** 2))(fake)

    ours = jax.jit(functools.partial(curvature, g.energy_distance))(fake, real)
    assert_close(ours, in_float64(functools.partial(curvature, reference.energy), fake, real))


def test_identical_points_give_zeros():
    x = np.full((3, 2, 2), 7, np.float32)
    assert_no_nan_inside(g.energy_distance, x, x)
    assert not any(
        map(np.any, jax.tree.leaves(jax.value_and_grad(g.energy_distance, (0, 1))(x, x)))
    )


@pytest.mark.parametrize("dim", [1, 3, 64])
def test_memory_is_linear(dim):
    x = jax.ShapeDtypeStruct((2**16, dim), np.float32)
    compiled = jax.jit(jax.value_and_grad(g.energy_distance)).lower(x, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**29


def test_errors_name_the_cause():
    x = np.ones((4, 3))
    with pytest.raises(ValueError, match="at least 2 samples"):
        g.energy_distance(x, x[:1])
    with pytest.raises(ValueError, match=r"\(4, 1\).*\(M, \*event\)"):
        g.energy_distance(x, x[:, :1])
