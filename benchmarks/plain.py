"""The plain formulas of the losses that optax lacks, under our names and with our defaults."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

import gpulosses
from benchmarks import isl_peers, pooled, spectral

_NUM_DIRECTIONS = 100


def absolute_error(predictions: Any, targets: Any) -> Any:
    return jnp.abs(predictions - targets)


def mean_absolute_error(predictions: Any, targets: Any) -> Any:
    return jnp.abs(predictions - targets).mean()


def mean_squared_error(predictions: Any, targets: Any) -> Any:
    return jnp.square(predictions - targets).mean()


def root_mean_squared_error(predictions: Any, targets: Any) -> Any:
    return jnp.sqrt(mean_squared_error(predictions, targets))


def quantile_loss(predictions: Any, targets: Any, quantile: float = 0.5) -> Any:
    errors = targets - predictions
    return jnp.maximum(quantile * errors, (quantile - 1) * errors)


def squared_log_error(predictions: Any, targets: Any) -> Any:
    return jnp.square(jnp.log1p(predictions) - jnp.log1p(targets))


def absolute_percentage_error(predictions: Any, targets: Any) -> Any:
    return 100 * jnp.abs((predictions - targets) / targets)


def poisson_nll_loss(log_rates: Any, targets: Any) -> Any:
    return jnp.exp(log_rates) - targets * log_rates


def gaussian_nll_loss(means: Any, targets: Any, variances: Any) -> Any:
    return (jnp.log(variances) + jnp.square(means - targets) / variances) / 2


def nll_loss(log_probabilities: Any, labels: Any) -> Any:
    return -jnp.take_along_axis(log_probabilities, labels[..., None], axis=-1)[..., 0]


def softmax_focal_loss(logits: Any, labels: Any, gamma: float = 2.0) -> Any:
    nll = optax.losses.softmax_cross_entropy_with_integer_labels(logits, labels)
    return (1 - jnp.exp(-nll)) ** gamma * nll


def binary_cross_entropy(probabilities: Any, labels: Any) -> Any:
    return -labels * jnp.log(probabilities) - (1 - labels) * jnp.log1p(-probabilities)


def cross_entropy(probabilities: Any, labels: Any) -> Any:
    return -jnp.sum(labels * jnp.log(probabilities), axis=-1)


def linear_softmax_cross_entropy(features: Any, kernel: Any, labels: Any) -> Any:
    logits = (features @ kernel).astype(jnp.float32)
    return optax.losses.softmax_cross_entropy_with_integer_labels(logits, labels)


def linear_token_statistics(features: Any, kernel: Any, labels: Any) -> Any:
    """Only the first statistic, as the benchmark uses no other."""
    return -linear_softmax_cross_entropy(features, kernel, labels)


def linear_distillation_loss(*factors: Any) -> Any:
    logits = ((x @ kernel).astype(jnp.float32) for x, kernel in (factors[:2], factors[2:]))
    student, teacher = map(jax.nn.log_softmax, logits)
    return optax.losses.kl_divergence_with_log_targets(student, teacher)


def clip_loss(x: Any, y: Any, scale: Any) -> Any:
    """The products are rounded to the inputs' dtype, which is the fastest form."""
    logits = scale * (x @ y.T).astype(jnp.float32)
    totals = jax.nn.logsumexp(logits, axis=0) + jax.nn.logsumexp(logits, axis=1)
    return jnp.mean(totals / 2) - jnp.trace(logits) / len(x)


def siglip_loss(x: Any, y: Any, scale: Any, bias: Any) -> Any:
    logits = scale * (x @ y.T).astype(jnp.float32) + bias
    return -jnp.sum(jax.nn.log_sigmoid((2 * jnp.eye(len(x)) - 1) * logits)) / len(x)


def ntxent(embeddings: Any, labels: Any, temperature: float) -> Any:
    """optax has this one, but is far slower."""
    logits, is_alike, is_self = _logits_and_kinds(embeddings, labels, temperature)
    negatives = jax.nn.logsumexp(jnp.where(is_alike, -jnp.inf, logits), axis=1, keepdims=True)
    return jnp.mean(jax.nn.softplus(negatives - logits), where=is_alike & ~is_self)


def supervised_contrastive_loss(embeddings: Any, labels: Any, temperature: float = 0.07) -> Any:
    """Every anchor must have a positive."""
    logits, is_alike, is_self = _logits_and_kinds(embeddings, labels, temperature)
    totals = jax.nn.logsumexp(jnp.where(is_self, -jnp.inf, logits), axis=1)
    return jnp.mean(totals - jnp.mean(logits, axis=1, where=is_alike & ~is_self))


def _logits_and_kinds(embeddings: Any, labels: Any, temperature: float) -> Any:
    units = embeddings / jnp.linalg.norm(embeddings, axis=1, keepdims=True)
    is_self = jnp.eye(len(units), dtype=bool)
    return units @ units.T / temperature, labels[:, None] == labels[None], is_self


def energy_distance(fake: Any, real: Any, sqrt: Any = jnp.sqrt) -> Any:
    """For two samples of one size, in JAX or PyTorch. Beyond four dimensions it is not exact."""

    def total(a: Any, b: Any) -> Any:
        if a.shape[1] <= 4:
            squares: Any = sum((a[:, k, None] - b[None, :, k]) ** 2 for k in range(a.shape[1]))
        else:
            squares = (a**2).sum(1)[:, None] + (b**2).sum(1)[None] - 2 * a @ b.T
        return sqrt(squares.clip(min=1e-12)).sum()

    count, within = float(len(fake)), total(fake, fake) + total(real, real)
    return (2 * total(fake, real) / count - within / (count - 1)) / count


def crps(ensemble: Any, observations: Any) -> Any:
    count, pairs = ensemble.shape[-1], jnp.abs(ensemble[..., :, None] - ensemble[..., None, :])
    errors = jnp.abs(ensemble - observations[..., None]).mean(-1)
    return errors - pairs.sum((-1, -2)) / (2 * count * (count - 1))


def invariant_statistical_loss(fake: Any, real: Any) -> Any:
    return isl_peers.with_defaults(fake[..., None], real[:, None], jnp.ones((1, 1)))


def sliced_invariant_statistical_loss(
    fake: Any, real: Any, key: Any = None, directions: Any = None
) -> Any:
    if directions is None:
        directions = gpulosses.random_directions(key, _NUM_DIRECTIONS, real.shape[1])
    return isl_peers.with_defaults(fake, real, directions)


def pooled_invariant_statistical_loss(fake: Any, real: Any, key: Any) -> Any:
    directions = gpulosses.random_directions(key, _NUM_DIRECTIONS, real.shape[1])
    x, y = jax.lax.stop_gradient((fake @ directions.T, real @ directions.T))
    gaps = jnp.concatenate([x - jnp.median(y, axis=0), y - jnp.median(x, axis=0)])
    # That peer's temperature is 0.1, so the automatic one is a change of units.
    units = jnp.exp(jnp.log(jnp.where(gaps == 0, 1, jnp.abs(gaps))).mean(0))
    return pooled.all_pairs_in_a_loop(fake, real, directions / units[:, None])


def rank_divergence(fake: Any, real: Any, key: Any, directions: Any = None) -> Any:
    """All pairs, a few directions at a time."""
    dim, (direction_key, dither_key) = real.shape[1], jax.random.split(key)
    if directions is None:
        directions = gpulosses.random_directions(direction_key, min(8 * dim, 1000), dim)
    x, y, num_ranks = directions @ fake.T, directions @ real.T, 256 if dim <= 8 else 64
    few_x, few_y = (z[:, :: -(-z.shape[1] // 32)] for z in (x, y))
    logs = jnp.log(jnp.abs(few_x[:, :, None] - few_y[:, None]) + 1e-30)
    temperature = jax.lax.stop_gradient(0.1 * jnp.exp(logs.mean((1, 2))).mean())
    x = x / temperature + jax.random.laplace(dither_key, (len(fake),))[None]

    @jax.checkpoint
    def along(rows: Any) -> Any:
        gaps = rows[0][:, None] - rows[1][None]
        tails = jnp.exp(-jnp.abs(gaps)) / 2
        below = jnp.where(gaps < 0, tails, 1 - tails).mean(1, keepdims=True)
        ranks = jnp.arange(num_ranks + 1.0)[None]
        histogram = jax.scipy.stats.binom.pmf(ranks, num_ranks, below.clip(1e-15, 1 - 1e-7)).mean(0)
        return 1 - jnp.sqrt((histogram + 1e-15) / (num_ranks + 1)).sum()

    return jax.lax.map(along, (x, y / temperature), batch_size=50).mean()


def sliced_wasserstein_distance(
    fake: Any, real: Any, key: Any, num_directions: int = _NUM_DIRECTIONS
) -> Any:
    directions = gpulosses.random_directions(key, num_directions, real.shape[1])
    x, y = (jnp.sort(directions @ samples.T) for samples in (fake, real))
    return jnp.sqrt(jnp.mean(jnp.square(x - y)))


def spectral_norm(matrix: Any) -> Any:
    return jnp.linalg.norm(matrix, 2)


def spectral_normalize(matrix: Any) -> Any:
    return matrix / spectral_norm(matrix)


def power_iteration(matrix: Any, vector: Any) -> Any:
    return spectral.naive_steps(10, True, matrix, vector)
