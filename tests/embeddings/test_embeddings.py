"""Large degrees of the triplet loss, close vectors, and padding."""

import functools
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gpulosses as g
from tests.compare import assert_close, in_float64
from tests.platforms import as_on_a_gpu
from tests.sweep import assert_no_nan_inside

INF = np.inf


@pytest.mark.usefixtures("optimised")
def test_a_large_degree_follows_the_largest_difference():
    a, p, n = np.random.default_rng(0).normal(size=(3, 200, 8)).astype(np.float32)
    a, p, n = (x * np.geomspace(1e2, 3e37, 200, dtype=np.float32)[:, None] for x in (a, p, n / 99))
    p = a - 2 * p

    def loss(a, degree):
        return g.triplet_margin_loss(a, p, a + n, norm_degree=degree, reduction="sum")

    sizes = np.abs(a - p)
    truth = np.sign(a - p) * (sizes == sizes.max(1, keepdims=True))
    for degree in 1e7, 1e30, INF:
        assert_close(jax.jit(jax.grad(loss))(a, degree), truth, 1e-6)


def test_the_infinity_norm_shares_a_tie_and_has_no_curvature():
    loss = functools.partial(g.triplet_margin_loss, norm_degree=INF)
    derivatives = jax.jit(lambda *args: (jax.grad(loss)(*args), jax.hessian(loss)(*args)))
    for anchor, truth in ([41, 1], [1, -1]), ([41, 41], [0.5, -0.5]):
        gradient, hessian = derivatives(*np.float32([anchor, [0, 0], [41, 0]]))
        np.testing.assert_allclose(gradient, truth)
        assert not np.any(hessian)


@pytest.mark.across_versions
@pytest.mark.parametrize(("platform", "width"), [(as_on_a_gpu, 37), (nullcontext, 38)])
def test_close_vectors_keep_the_relative_precision_of_their_gradient(platform, width):
    a, noise = np.random.default_rng(0).normal(size=(2, width))
    a, b = np.float32(a), np.float32(a + 1e-5 * noise)
    with platform():
        ours = jax.jit(jax.grad(g.cosine_distance, (0, 1)))(a, b)
    a, b = np.float64(a), np.float64(b)
    norms = np.linalg.norm(a) * np.linalg.norm(b)
    assert_close(ours, [(x * (x @ y) / (x @ x) - y) / norms for x, y in ((a, b), (b, a))], 1e-6)


def test_a_huge_vector_against_zero():
    huge = np.float32([[1, 2, 3, 0, 0]]) * np.float32([[1e20], [1e38]])
    with as_on_a_gpu():
        gradients = jax.grad(g.cosine_similarity, (0, 1))(huge, 0 * huge, reduction="sum")
    assert not np.any(gradients)


def test_distances_that_both_overflow(backend):
    loss = functools.partial(g.triplet_margin_loss, implementation=backend)
    a = np.float32([[3e38, 3e38]] * 2)
    near, far = np.float32([[0.1], [0]]) * a, np.float32([[0], [0.5]]) * a
    np.testing.assert_allclose(loss(a, near, far), [0, 3e38 / 2**0.5], 1e-6)
    # The largest entries of these two differences lie on either side of a power of two.
    a = np.full(144, 5e37, np.float32)
    np.testing.assert_allclose(loss(a, 0 * a, a / 4), 12 * 5e37 / 4, 1e-5)


def test_triplets_take_a_mask_weights_and_a_margin_each(backend):
    a, p, n = np.float32(np.random.default_rng(0).normal(size=(3, 2, 5, 7)))
    margin, weights, kept = np.float32([0.1, 0.5, 1, 2, 3]), np.abs(a[..., 0]), p[..., 0] < 0.5

    def plain(a, p, n, margin):
        losses = optax.losses.triplet_margin_loss(a, p, n, margin=margin[None])
        return jnp.sum(losses * np.float64(weights * kept)) / np.sum(np.float64(weights * kept))

    def ours(a, p, n, margin):
        options = {"where": kept, "weights": weights, "implementation": backend}
        return g.triplet_margin_loss(a, p, n, margin=margin, reduction="mean", **options)

    truth = in_float64(jax.value_and_grad(plain, range(4)), a, p, n, margin)
    n[~kept] = np.nan
    assert_close(jax.jit(jax.value_and_grad(ours, range(4)))(a, p, n, margin), truth, 1e-5)


# Two equal vectors, and a row of padding.
VECTORS = np.float32([[1, 0], [1, 0], [3, 4], [0, 0]])
CLEAN = {
    "cosine_distance": (lambda a, b, e: g.cosine_distance(a, b, epsilon=e), VECTORS[::-1], 0.0),
    "ntxent": (g.ntxent, np.array([0, 0, 1, 2]), 0.1),
    **{
        f"triplet-{degree}": (
            lambda a, p, degree, eps: g.triplet_margin_loss(a, p, a[::-1], -1, degree, eps=eps),
            *(VECTORS, degree, 0.0),
        )
        for degree in (2.0, INF)
    },
}


@pytest.mark.parametrize("name", CLEAN)
def test_clean_input_makes_no_nan_inside(name):
    loss, *others = CLEAN[name]
    assert_no_nan_inside(loss, VECTORS, *others)
