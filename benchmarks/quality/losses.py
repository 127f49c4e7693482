"""The losses that are compared. Each gets the same fakes, real samples and directions."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

import gpulosses

Samples = Float[Array, "count dim"]
Loss = Callable[[Samples, Samples, Array, PRNGKeyArray], Array]

_NUM_FAKES = 10


def _paired(fake: Samples, real: Samples, directions: Array, _: Any, **options: Any) -> Array:
    """The fakes are enough for only a tenth as many real samples."""
    fake = fake.reshape(-1, _NUM_FAKES, fake.shape[1])
    return gpulosses.sliced_invariant_statistical_loss(
        fake, real[: len(fake)], directions=directions, **options
    )


def _pooled(fake: Samples, real: Samples, directions: Array, _: Any) -> Array:
    return gpulosses.pooled_invariant_statistical_loss(fake, real, directions=directions)


def _tuned(fake: Samples, real: Samples, directions: Array, key: PRNGKeyArray) -> Array:
    return gpulosses.pooled_invariant_statistical_loss(
        real, fake, directions=directions, num_fakes=256, divergence="hellinger", dither_key=key
    )


def _rank_divergence(fake: Samples, real: Samples, directions: Array, key: PRNGKeyArray) -> Array:
    return gpulosses.rank_divergence(fake, real, key=key, directions=directions)


def squared_sliced_wasserstein(fake: Samples, real: Samples, directions: Array, *_: Any) -> Array:
    """Exact, if the number of fakes is a multiple of the number of real samples."""
    fake, real = (jnp.sort(directions @ samples.T) for samples in (fake, real))
    return jnp.mean((fake.reshape(*real.shape, -1) - real[..., None]) ** 2)


def energy_distance(fake: Samples, real: Samples, *_: Any) -> Array:
    """The unbiased estimate of `2 E|x - y| - E|x - x'| - E|y - y'|`."""
    if fake.shape[1] == 1:
        within = [_sum_of_gaps(samples[:, 0]) for samples in (fake, real)]
        between = (_sum_of_gaps(jnp.concatenate([fake, real])[:, 0]) - sum(within)) / 2
    else:
        within = [_sum_of_distances(samples, samples) for samples in (fake, real)]
        between = _sum_of_distances(fake, real)
    m, n = float(len(fake)), float(len(real))
    return 2 * between / (m * n) - within[0] / (m * (m - 1)) - within[1] / (n * (n - 1))


def _sum_of_gaps(points: Array) -> Array:
    """Over all ordered pairs, from one sort."""
    lead = jnp.linspace(1 - len(points), len(points) - 1, len(points))
    return 2 * jnp.sum(jnp.sort(points) * lead)


def _sum_of_distances(a: Samples, b: Samples) -> Array:
    if a.shape[1] <= 4:
        squares = sum((x[:, None] - y[None]) ** 2 for x, y in zip(a.T, b.T, strict=True))
    else:
        squares = jnp.sum(a**2, axis=1)[:, None] + jnp.sum(b**2, axis=1)[None] - 2 * a @ b.T
    is_apart = (squares > 0) & ~jnp.eye(len(a), dtype=bool) if a is b else squares > 0
    return jnp.sum(jnp.where(is_apart, jax.lax.sqrt(jnp.where(is_apart, squares, 1.0)), 0))


LOSSES: dict[str, Loss] = {
    "ISL, authors'": functools.partial(_paired, histogram="rbf", temperature=0.1),
    "ISL": _paired,
    "pooled ISL": _pooled,
    "pooled ISL, tuned": _tuned,
    "rank divergence": _rank_divergence,
    "sliced Wasserstein": squared_sliced_wasserstein,
    "energy distance": energy_distance,
}
