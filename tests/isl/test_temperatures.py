"""The automatic temperature on near-ties, and on data that only resembles them."""

import functools

import jax
import numpy as np
import pytest
from scipy import stats

import gpulosses
from gpulosses._isl import temperatures
from tests.compare import assert_close


def rain(dry_share, *shape):
    rng = np.random.default_rng(shape)
    return np.float32(rng.exponential(size=shape) * (rng.random(shape) > dry_share))


def check_near_ties_count_as_ties(loss, fake, real):
    step = jax.jit(jax.value_and_grad(loss))
    for units in np.float32([1, 1e15]):
        tied, nearly = (step(units * (fake + size), units * real) for size in (0, 1e-15))
        assert_close(nearly, tied, 0.15)


@pytest.mark.parametrize("dry_share", [0.6, 0.9])
@pytest.mark.parametrize("dim", [1, 9])
def test_near_ties_in_the_paired_loss(dry_share, dim, implementation):
    options = {"directions": np.eye(dim, dtype=np.float32)[:2], "implementation": implementation}
    loss = functools.partial(gpulosses.sliced_invariant_statistical_loss, **options)
    check_near_ties_count_as_ties(loss, rain(dry_share, 64, 2, dim), rain(dry_share, 64, dim))


def test_near_ties_in_the_pooled_loss():
    check_near_ties_count_as_ties(
        gpulosses.pooled_invariant_statistical_loss, rain(0.7, 300), rain(0.6, 200)
    )


@pytest.mark.parametrize("kind", ["cauchy", "lognormal", "outliers"])
def test_wide_but_ordinary_gaps_keep_their_geometric_mean(kind):
    normal, other = np.random.default_rng(0).standard_normal((2, 2000), np.float32)
    outliers = np.where(np.arange(2000) % 20, normal, np.float32(1e20))
    gaps = {"cauchy": normal / other, "lognormal": np.exp(2.5 * normal), "outliers": outliers}[kind]
    expected = 0.1 * stats.gmean(np.float64(np.abs(gaps)))
    assert_close(temperatures.automatic(temperatures.log_gap_sums(gaps)), expected, 1e-5)
