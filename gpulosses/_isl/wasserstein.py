"""The Wasserstein distance along each direction, from a sort of each sample."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from gpulosses._core.autodiff import straight_through
from gpulosses._core.collectives import AxisName, any_across
from gpulosses._core.dispatch import Implementation
from gpulosses._core.numerics import nan_where
from gpulosses._embeddings.lengths import length_in_one_pass
from gpulosses._embeddings.norms import norm
from gpulosses._isl.gaps import infinity_threshold
from gpulosses._isl.slices import Slices
from gpulosses._isl.sorting import Rows, sort_both


def sliced_distance(
    fake: Array,
    real: Array,
    directions: Array | None,
    p: Array | float,
    axis_name: AxisName,
    implementation: Implementation,
) -> Float[Array, ""]:
    """`directions=None` stands for scalar samples."""
    slices = Slices(fake, real, directions, axis_name)

    def of_rows(fake: Rows, real: Rows) -> Array:
        return _power_mean(*_quantile_gaps(*sort_both(fake, real, implementation)), p)

    distances = slices.map(of_rows, finite=_huge_for_infinite)
    distance = _power_mean(distances, np.full(1, 1 / len(distances)), p)
    is_seen = True if slices.directions is None else jnp.abs(slices.directions).max(axis=0) != 0
    is_far = any_across(slices.has_infinity() & is_seen, axis_name)
    distance = straight_through(distance, jnp.where(is_far, jnp.inf, distance))
    return nan_where(distance, any_across(slices.cannot_be_ordered(), axis_name))


def _huge_for_infinite(samples: Array) -> Array:
    """The gradient has a limit at an infinite sample, which a huge one reaches."""
    huge = jnp.sign(samples) * infinity_threshold(samples.dtype)
    return straight_through(samples, jnp.where(jnp.isinf(samples), huge, samples))


def _quantile_gaps(fake: Rows, real: Rows) -> tuple[Rows, np.ndarray]:
    """The steps of the difference of two sorted samples' quantile functions, and their widths."""
    m, n = fake.shape[1], real.shape[1]
    if m == n:
        return fake - real, np.full(1, 1 / n)
    # In units of 1 / (m n), one quantile function steps at multiples of n, and the other of m.
    starts = np.union1d(np.arange(m) * n, np.arange(n) * m)
    take = functools.partial(jnp.take, axis=1, mode="clip", indices_are_sorted=True)
    gaps = take(fake, np.int32(starts // n)) - take(real, np.int32(starts // m))
    return gaps, np.diff(starts, append=m * n) / (m * n)


def _power_mean(x: Array, weights: np.ndarray, p: Array | float) -> Array:
    """`(Σ weight |x|^p)^(1/p)` over the last axis. No power overflows. At 0 the gradient is 0."""
    degree = jnp.asarray(p, x.dtype)
    x *= lax.broadcast_to_rank(jnp.asarray(weights, x.dtype) ** (1 / degree), x.ndim)
    is_euclidean = isinstance(p, int | float) and p == 2
    return norm(x, degree, jnp.zeros_like(degree), length_in_one_pass(x) if is_euclidean else None)
