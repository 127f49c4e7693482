"""Ties, infinities, NaN, extreme scales and dtypes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gpulosses
from tests.compare import assert_close, in_float64
from tests.isl import reference
from tests.isl.reference import samples
from tests.isl.test_values import sliced

both_histograms = pytest.mark.parametrize("histogram", ["exact", "rbf"])
both_kernels = pytest.mark.parametrize("dim", [2, 9])
with_gradients = functools.partial(jax.value_and_grad, argnums=(0, 1, 2))


def all_finite(tree):
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))


@both_kernels
@pytest.mark.slow
def test_infinite_fake_gives_the_limit(dim, backend):
    fake, real, directions = samples(4, 11, 3, dim)
    directions[0, 0] = 0
    far = fake.copy()
    fake[1, 2, 0], far[1, 2, 0] = np.inf, 1e9
    fake[3, 0, 1], far[3, 0, 1] = -np.inf, -1e9
    ours = with_gradients(sliced)(fake, real, directions, 0.3, implementation=backend)
    truth = in_float64(with_gradients(reference.loss), far, real, directions, 0.3)
    # Tilting direction 0 towards the infinite axis changes the loss infinitely fast.
    assert_close((ours[0], ours[1][:2], ours[1][2][1:]), (truth[0], truth[1][:2], truth[1][2][1:]))


def test_automatic_temperature_leaves_out_ties_and_infinities(backend):
    fake, real = np.array([[0, 2, np.inf], [-8, 0, 0]]), np.zeros(2)
    histogram = functools.partial(gpulosses.rank_histogram, implementation=backend)
    assert_close(histogram(fake, real), histogram(fake, real, temperature=0.4), 1e-5)


def test_infinity_under_a_small_weight_stays_out_of_the_temperature():
    fake, real = np.array([[[np.inf, 0], [0, 2], [0, -8]]]), np.zeros((1, 2))
    directions = np.array([[1e-7, 1]])
    assert_close(sliced(fake, real, directions), sliced(fake, real, directions, 0.4), 1e-5)


def test_constant_data_is_a_coin_toss(backend):
    fake, real = np.full((3, 2), 7.0), np.full(3, 7.0)
    histogram = gpulosses.rank_histogram(fake, real, implementation=backend)
    assert_close(histogram, np.array([0.25, 0.5, 0.25]), 1e-6)
    loss = functools.partial(gpulosses.invariant_statistical_loss, implementation=backend)
    assert all_finite(jax.grad(loss)(fake, real))


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_derivatives_at_a_tie(implementation):
    fake, real, directions = samples(3, 2, 2, 1)
    fake[0, 0] = real[0]
    ours = jax.hessian(sliced)(fake, real, directions, 0.5, implementation=implementation)
    assert_close(ours, in_float64(jax.hessian(reference.loss), fake, real, directions, 0.5))


@both_histograms
@both_kernels
def test_nan_reaches_the_value_and_its_gradient(dim, histogram, backend):
    fake, real, directions = samples(3, 4, 2, dim)
    fake[1, 2, 0] = np.nan
    options = {"histogram": histogram, "implementation": backend}
    value, gradient = jax.value_and_grad(sliced)(fake, real, directions, 0.3, **options)
    assert np.isnan(value) and np.isnan(gradient[1]).all()


@pytest.mark.parametrize("divergence", reference.DIVERGENCES)
def test_no_divergence_hides_nan(divergence):
    fake, real, directions = samples(3, 4, 2, 2)
    real[1, 0] = np.nan
    value, gradient = jax.value_and_grad(sliced)(fake, real, directions, divergence=divergence)
    assert np.isnan(value) and np.isnan(gradient[1]).all()


@pytest.mark.parametrize("temperature", [0.0, -1.0, np.nan])
def test_bad_traced_temperature_gives_nan(temperature):
    loss = jax.jit(jax.value_and_grad(sliced, argnums=(0, 3)))
    assert all(np.isnan(x).all() for x in jax.tree.leaves(loss(*samples(3, 4, 2, 2), temperature)))


@pytest.mark.parametrize(
    ("divergence", "expected"),
    [
        ("l2", 3 / 4),
        ("l1", 3 / 2),
        ("kl", np.log(4)),
        ("js", (np.log(8 / 5) + np.log(2 / 5) / 4 + np.log(2) * 3 / 4) / 2),
        ("hellinger", 1 / 2),
    ],
)
def test_empty_bins(divergence, expected):
    def loss(fake):
        options = {"temperature": 0.1, "divergence": divergence}
        return gpulosses.invariant_statistical_loss(fake, np.zeros(2), **options)

    fake = np.array([[5.0, 6, 7], [100, 200, 1e30]])
    assert loss(fake) == pytest.approx(expected, rel=1e-6)
    assert all_finite((jax.grad(loss)(fake), jax.hessian(loss)(fake)))


def test_l1_has_gradient_0_at_the_uniform_histogram():
    loss = functools.partial(gpulosses.invariant_statistical_loss, divergence="l1")
    assert jax.grad(loss)(np.zeros((1, 1)), np.zeros(1)) == 0


@pytest.mark.parametrize("side", [-1, 1])
def test_far_fakes_keep_their_gradient(side, backend):
    """Thirty temperatures away, `1 - sigmoid` has long since rounded to 0."""
    fake, real = side * np.array([[[3.0], [3.2]]], np.float32), np.zeros((1, 1), np.float32)
    ours = jax.grad(sliced)(fake, real, np.ones((1, 1)), 0.1, implementation=backend)
    # The loss is even, and on this side the reference has nothing to cancel.
    truth = in_float64(jax.grad(reference.loss), np.abs(fake), real, np.ones((1, 1)), 0.1)
    assert_close(ours, side * truth)


@both_kernels
@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_extreme_scales(scale, dim, backend):
    fake, real, directions = samples(4, 3, 2, dim)
    args = (np.float32(scale) * fake, np.float32(scale) * real, directions, np.float32(scale / 3))
    everything = functools.partial(jax.value_and_grad, argnums=range(4))
    ours = everything(sliced)(*args, implementation=backend)
    assert_close(ours, in_float64(everything(reference.loss), *args))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_is_computed_in_float32(dtype):
    fake, real, directions = samples(30, 3, 4, 5)
    fake = fake.astype(dtype)
    value, (d_fake, d_real, _) = with_gradients(sliced)(fake, real, directions)
    assert (value.dtype, d_fake.dtype, d_real.dtype) == (jnp.float32, dtype, jnp.float32)
    assert_close(value, in_float64(reference.loss, fake, real, directions))


def test_integers_booleans_and_host_float64_give_float32():
    fake, real = np.array([[0, 1], [2, 1]]), np.array([True, False])
    ours = gpulosses.rank_histogram(fake, real, temperature=1)
    assert ours.dtype == jnp.float32
    np.testing.assert_array_equal(ours, gpulosses.rank_histogram(fake * 1.0, real, temperature=1.0))


def test_x64_keeps_each_width():
    args = samples(30, 3, 4, 5)
    assert_close(
        in_float64(with_gradients(sliced), *args),
        in_float64(with_gradients(reference.loss), *args),
        1e-12,
    )
    with jax.enable_x64():
        loss = gpulosses.sliced_invariant_statistical_loss
        assert loss(*args[:2], key=jax.random.key(0), temperature=0.1).dtype == jnp.float32
