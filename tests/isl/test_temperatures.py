"""The automatic temperature on near-ties, and on data that only resembles them."""

import functools

import jax
import numpy as np
import pytest
from scipy import stats

import gpulosses
from tests.compare import assert_close


def rain(dry_share, *shape):
    rng = np.random.default_rng(shape)
    return np.float32(rng.exponential(size=shape) * (rng.random(shape) > dry_share))


def check_near_ties_count_as_ties(loss, fake, real):
    step = jax.jit(jax.value_and_grad(loss))
    for units in np.float32([1, 1e15]):
        tied, nearly = (step(units * (fake + size), units * real) for size in (0, 1e-15))
        assert_close(nearly, tied, 0.15)


@pytest.mark.slow
@pytest.mark.parametrize("dim", [1, 9])
def test_near_ties_in_the_paired_loss(dim, backend):
    options = {"directions": np.eye(dim, dtype=np.float32)[:2], "implementation": backend}
    loss = functools.partial(gpulosses.sliced_invariant_statistical_loss, **options)
    for dry_share in 0.6, 0.9:
        check_near_ties_count_as_ties(loss, rain(dry_share, 64, 2, dim), rain(dry_share, 64, dim))


def test_near_ties_in_the_pooled_loss():
    for fake in rain(0.7, 300), np.zeros(300, np.float32):
        check_near_ties_count_as_ties(
            gpulosses.pooled_invariant_statistical_loss, fake, rain(0.6, 200)
        )


@pytest.mark.parametrize("kind", ["lognormal", "outliers", "missing", "modes", "wild rain"])
def test_wide_gaps_that_are_not_near_ties_keep_their_geometric_mean(kind):
    normal = np.random.default_rng(0).standard_normal((100, 4), np.float32)
    rows, columns = np.indices(normal.shape)
    is_tenth = (rows % 10 == 0) & (columns == 0)
    samples = {
        "lognormal": np.exp(5 * normal),
        "outliers": np.where(is_tenth, 1e6, normal),
        "missing": np.where(is_tenth, 0, normal + 1e5),
        "modes": np.where(normal[::-1] > 0, normal + 1e4, normal),
        "wild rain": np.where(rows + columns == 0, 1e20, rain(0.5, 100, 4) + 0.1 * columns),
    }[kind].astype(np.float32)
    fake, real = samples[:, 1:], samples[:, 0]
    gaps = np.abs(np.float64(fake) - real[:, None])
    temperature = np.float32(0.1 * stats.gmean(gaps[gaps > 0]))
    histogram = functools.partial(gpulosses.rank_histogram, fake, real)
    assert_close(histogram(), histogram(temperature=temperature), 1e-5)
