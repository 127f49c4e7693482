"""What the contract does not cover of `rank_divergence` and the sliced Wasserstein distance."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import gpulosses
from tests.compare import assert_close, in_float64
from tests.isl import reference
from tests.isl.test_pooled import samples

KEY = jax.random.key(0)
divergence = jax.jit(jax.value_and_grad(functools.partial(gpulosses.rank_divergence, key=KEY)))
distance = jax.jit(jax.value_and_grad(gpulosses.sliced_wasserstein_distance))


def test_long_samples_get_fewer_ranks_and_drawn_directions():
    fake, real, _ = samples(21, 32, 1, 9)
    directions = gpulosses.random_directions(jax.random.split(KEY)[0], 72, 9)
    truth = jax.value_and_grad(functools.partial(reference.rank_divergence, key=KEY, num_ranks=64))
    expected = in_float64(truth, fake, real, directions)
    assert_close(divergence(fake, real), expected)
    for scale in np.float32([1e-25, 1e25]):
        value, gradient = divergence(scale * fake, scale * real)
        assert_close((value, scale * gradient), expected)


@pytest.mark.parametrize("size", [0, 1e-15, 1e-6])
def test_a_direction_with_no_spread_does_not_rule_the_gradient(size):
    fake, real, _ = samples(100, 100, 1, 2)
    fake[:, 1], real[:, 1] = size * np.abs(fake[:, 1]), 0
    _, gradient = divergence(1e-3 * fake, 1e-3 * real, directions=np.eye(2))
    along, across = np.abs(gradient).max(0)
    assert along > 1 and across < 3 * along


def test_outliers_among_the_samples_that_set_the_temperature():
    fake, real, _ = samples(128, 128, 1, 1)
    clean = np.linalg.norm(divergence(fake, real)[1])
    real[:12:4] = 1e6
    assert np.linalg.norm(divergence(fake, real)[1]) > clean / 4


def test_units_do_not_matter_if_those_samples_all_tie():
    fake, real = np.zeros((2, 128, 1), np.float32)
    fake[1:50:2], real[1:50:2] = 1, 2
    value, gradient = divergence(1e-4 * fake, 1e-4 * real)
    assert_close((value, 1e-4 * gradient), divergence(fake, real))


def test_distant_scalar_fakes_are_pulled_in():
    fake, real, _ = samples(100, 70, 1, 1)
    value, gradient = divergence(fake[:, 0] + 1000, real[:, 0])
    assert 0.8 < value < 1 and np.all(gradient > 0)


@pytest.mark.parametrize(("m", "n"), [(1, 5), (12, 4), (31, 20), (131, 131)])
def test_distance_between_samples_of_any_sizes(m, n):
    fake, real, directions = samples(m, n, 3, 5)
    for p in 1.0, 2.0, 7.5:
        truth = jax.value_and_grad(functools.partial(reference.sliced_wasserstein, p=p))
        expected = in_float64(truth, fake, real, directions)
        assert_close(distance(fake, real, directions=directions, p=p), expected)
        for scale in np.float32([1e-30, 1e30]):
            value, gradient = distance(scale * fake, scale * real, directions=directions, p=p)
            assert_close((value / scale, gradient), expected)
    scalars = fake[:, 0], real[:, 0]
    assert_close(distance(*scalars, p=1)[0], stats.wasserstein_distance(*scalars))
    largest = max(np.abs(np.sort(scalars[0]).repeat(n) - np.sort(scalars[1]).repeat(m)))
    assert_close(distance(*scalars, p=np.inf)[0], largest)


@pytest.mark.parametrize("shape", [(7,), (37, 2), (131, 50), (67, 784)])
def test_a_perfect_fit_has_gradient_zero(shape):
    rng = np.random.default_rng(0)
    real = rng.standard_normal(shape, np.float32)
    for fake in real, rng.permutation(real), np.concatenate([real, real]):
        value, gradient = distance(fake, real, key=KEY)
        assert value == 0 and not np.any(gradient)


def test_an_infinite_sample_gives_the_limit():
    fake, real, directions = samples(5, 5, 3, 2)
    far = np.float64(fake)
    fake[0, 0], far[0, 0] = np.inf, 1e12
    value, gradient = distance(fake, real, directions=directions)
    assert value == np.inf
    assert_close(
        gradient, in_float64(jax.grad(reference.sliced_wasserstein), far, real, directions)
    )
    unseen = distance(fake, real, directions=np.float32([[0, 1]]))[0]
    assert_close(unseen, distance(fake[:, 1], real[:, 1])[0])
    real[1, 0] = np.inf
    assert np.isnan(distance(fake, real, directions=directions)[0])


def test_errors():
    x = np.zeros((4, 2))
    with pytest.raises(ValueError, match="`p` must be 1 or more"):
        gpulosses.sliced_wasserstein_distance(x, x, key=KEY, p=0.5)
    assert np.isnan(distance(x, x, key=KEY, p=jnp.float32(0.5))[0])
    with pytest.raises(ValueError, match="neither"):
        gpulosses.sliced_wasserstein_distance(x, x)
    with pytest.raises(ValueError, match="num_directions"):
        gpulosses.rank_divergence(x, x, key=KEY, num_directions=0)
    with pytest.raises(ValueError, match="`key` draws the dither"):
        gpulosses.rank_divergence(x, x, key=None, directions=x)
    with pytest.raises(ValueError, match="reshape"):
        gpulosses.rank_divergence(np.zeros((4, 3, 2)), x, key=KEY)
