"""The losses that are compared. Each gets the same fakes, real samples and directions."""

import functools
from collections.abc import Callable
from typing import Any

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


def _energy_distance(fake: Samples, real: Samples, *_: Any) -> Array:
    return gpulosses.energy_distance(fake, real)


LOSSES: dict[str, Loss] = {
    "ISL, authors'": functools.partial(_paired, histogram="rbf", temperature=0.1),
    "ISL": _paired,
    "pooled ISL": _pooled,
    "pooled ISL, tuned": _tuned,
    "rank divergence": _rank_divergence,
    "sliced Wasserstein": squared_sliced_wasserstein,
    "energy distance": _energy_distance,
}
