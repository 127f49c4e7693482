"""ISL written straight from its definition, in float64, sharing no code with the package."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import xlogy

DIVERGENCES = {
    "l2": lambda q, u: jnp.sum((q - u) ** 2),
    "l1": lambda q, u: jnp.sum(jnp.abs(q - u)),
    "kl": lambda q, u: jnp.sum(xlogy(q, q / u)),
    "js": lambda q, u: jnp.sum(xlogy(q, 2 * q / (q + u)) + u * jnp.log(2 * u / (q + u))) / 2,
    "hellinger": lambda q, u: jnp.sum((jnp.sqrt(q) - u**0.5) ** 2) / 2,
}


def histogram_of(gaps, temperature, histogram):
    """`gaps` is real - fake, of shape (N, K)."""
    num_samples, num_fakes = gaps.shape
    if temperature is None:
        temperature = jax.lax.stop_gradient(0.1 * jnp.exp(jnp.mean(jnp.log(jnp.abs(gaps)))))
    below = jax.nn.sigmoid(gaps / temperature)
    if histogram == "rbf":
        offsets = below.sum(1)[:, None] - jnp.arange(num_fakes + 1.0)[None]
        weights = jnp.exp(-(offsets**2) / (2 * 0.1**2))
    else:

        def add_fake(distribution, p):
            return distribution * (1 - p[:, None]) + jnp.roll(distribution, 1, axis=1) * p[
                :, None
            ], None

        certain_zero = jnp.zeros((num_samples, num_fakes + 1)).at[:, 0].set(1)
        weights, _ = jax.lax.scan(add_fake, certain_zero, below.T)
    return weights.sum(0) / weights.sum()


def loss(fake, real, directions, temperature=None, histogram="exact", divergence="l2"):
    def along(direction):
        q = histogram_of((real[:, None] - fake) @ direction, temperature, histogram)
        return DIVERGENCES[divergence](q, 1 / len(q))

    return jnp.mean(jax.lax.map(jax.checkpoint(along), directions, batch_size=16))


def median_temperatures(fake, real, directions):
    fake, real = directions @ fake.T, directions @ real.T
    middle = functools.partial(jnp.median, axis=1, keepdims=True)
    gaps = jnp.abs(jnp.concatenate([fake - middle(real), real - middle(fake)], axis=1))
    return 0.1 * jnp.exp(jnp.mean(jnp.log(gaps), axis=1, where=(gaps > 0) & (gaps < 1e30)))


def all_pairs(fake, real, directions, temperature=None, num_fakes=10, divergence="l2", noise=0.0):
    if temperature is None:
        temperature = jax.lax.stop_gradient(median_temperatures(fake, real, directions))
    gaps = jnp.einsum("nmd,ld->lnm", real[:, None] - fake[None], directions)
    gaps = gaps / jnp.reshape(temperature, (-1, 1, 1)) + jnp.reshape(noise, (1, -1, 1))
    tails = jnp.exp(jnp.where(gaps < 0, gaps, -gaps)) / 2
    below = jnp.where(gaps < 0, tails, 1 - tails).mean(2)
    above = jnp.where(gaps < 0, 1 - tails, tails).mean(2)
    ranks = np.arange(num_fakes + 1.0)[:, None, None]
    ways = np.reshape([float(math.comb(num_fakes, j)) for j in range(num_fakes + 1)], ranks.shape)
    below, above = (x[None] + 1e-150 for x in (below, above))  # The derivative of 0⁰ is NaN.
    bins = jnp.mean(ways * below**ranks * above ** (num_fakes - ranks), axis=2)
    return DIVERGENCES[divergence](bins, 1 / len(bins)) / len(directions)


def rank_divergence(fake, real, directions, key, num_ranks=256):
    """For up to 32 samples of each kind."""
    noise = jax.random.laplace(jax.random.split(key)[1], (len(fake),), jnp.float32)
    noise = noise.astype(fake.dtype)
    gaps = jnp.abs(jnp.einsum("nmd,ld->lnm", real[:, None] - fake[None], directions))
    temperature = jax.lax.stop_gradient(0.1 * jnp.exp(jnp.log(gaps).mean((1, 2))).mean())
    return all_pairs(real, fake, directions, temperature, num_ranks, "hellinger", noise)


def sliced_wasserstein(fake, real, directions, p=2):
    """Repeats each sample until both have one size, which leaves its distribution as it was."""
    pairs = (fake, len(real)), (real, len(fake))
    fake, real = (jnp.sort(jnp.repeat(x, count, 0) @ directions.T, axis=0) for x, count in pairs)
    return jnp.mean(jnp.abs(fake - real) ** p) ** (1 / p)


def samples(num_samples, num_fakes, num_directions, dim, seed=0):
    """Fakes a little off the real distribution, real samples and unit directions."""
    rng = np.random.default_rng(seed)
    fake = 1.2 * rng.normal(size=(num_samples, num_fakes, dim)) + 0.2
    real = rng.normal(size=(num_samples, dim))
    directions = rng.normal(size=(num_directions, dim))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    return tuple(x.astype(np.float32) for x in (fake, real, directions))
