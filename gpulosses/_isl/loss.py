"""The public functions of the invariant statistical loss, and the checks on their arguments."""

import math
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, Real

from gpulosses._core.dispatch import IMPLEMENTATIONS, Implementation
from gpulosses._core.inputs import as_positive_scalar, as_real_array, check_option, compute_dtype
from gpulosses._isl.directions import random_directions
from gpulosses._isl.divergences import DIVERGENCES, Divergence
from gpulosses._isl.histograms import HISTOGRAMS, Histogram, sliced_histograms

DivergenceName = Literal["l2", "l1", "kl", "js", "hellinger"]


def rank_histogram(
    fake: Real[ArrayLike, "N K"],
    real: Real[ArrayLike, " N"],
    *,
    temperature: Real[ArrayLike, ""] | None = None,
    histogram: Histogram = "exact",
    implementation: Implementation = None,
) -> Float[Array, " K+1"]:
    """The differentiable histogram of each real sample's rank among its K fakes.

    Fake k lies below real sample n with probability `p = sigmoid((real[n] - fake[n, k]) / τ)`.
    Bin j is the share of real samples that have j fakes below them.

    Args:
        fake: K generated values for each real one.
        real: the data.
        temperature: τ, a positive scalar in the units of the data. `None` takes a tenth of the
            geometric mean of `|real - fake|`, with its gradient stopped.
        histogram: `"exact"` spreads a sample over the bins by the Poisson-binomial law of its
            `p`. `"rbf"`, the form of ISL's authors, by `exp(-(Σp - j)² / (2 · 0.1²))`.
        implementation: `"mosaic"` for the GPU kernels, `"xla"` for plain JAX, or `None` for the
            fastest that can run. `jax.jvp` needs `"xla"`.

    Returns:
        K + 1 weights that sum to 1.

    >>> import jax.numpy as jnp, gpulosses
    >>> fake, real = jnp.array([[1, 2, 3], [1, 2, 3]]), jnp.array([0.0, 2.5])
    >>> print(gpulosses.rank_histogram(fake, real, temperature=0.01).round(3))
    [0.5 0.  0.5 0. ]
    """
    fake, real = _scalar_samples(fake, real)
    temperature = _check_options(temperature, histogram, implementation)
    return sliced_histograms(fake, real, None, temperature, histogram, implementation)[0]


def invariant_statistical_loss(
    fake: Real[ArrayLike, "N K"],
    real: Real[ArrayLike, " N"],
    *,
    temperature: Real[ArrayLike, ""] | None = None,
    histogram: Histogram = "exact",
    divergence: DivergenceName | Divergence = "l2",
    implementation: Implementation = None,
) -> Float[Array, ""]:
    """The distance of `rank_histogram` from uniform, which it is if both samples share a law.

    Args:
        fake: K generated values for each real one.
        real: the data.
        temperature: as in `rank_histogram`.
        histogram: as in `rank_histogram`.
        divergence: with q the histogram and u = 1 / (K + 1), `"l2"` is `Σ(q - u)²`, `"l1"` is
            `Σ|q - u|`, `"kl"` is `Σ q log(q / u)`, `"js"` is the Jensen-Shannon divergence in
            nats and `"hellinger"` is `Σ(√q - √u)² / 2`. Or a function from q to a scalar.
        implementation: as in `rank_histogram`.

    >>> import jax.numpy as jnp, gpulosses
    >>> fake, real = jnp.array([[1, 2, 3], [1, 2, 3]]), jnp.array([0.0, 2.5])
    >>> print(f"{gpulosses.invariant_statistical_loss(fake, real, temperature=0.01):.3f}")
    0.250
    """
    fake, real = _scalar_samples(fake, real)
    return _loss(fake, real, None, temperature, histogram, divergence, implementation)


def sliced_invariant_statistical_loss(
    fake: Real[ArrayLike, "N K *event"],
    real: Real[ArrayLike, "N *event"],
    *,
    key: PRNGKeyArray | None = None,
    num_directions: int = 100,
    directions: Real[ArrayLike, "directions ..."] | None = None,
    temperature: Real[ArrayLike, ""] | None = None,
    histogram: Histogram = "exact",
    divergence: DivergenceName | Divergence = "l2",
    implementation: Implementation = None,
) -> Float[Array, ""]:
    """The mean of `invariant_statistical_loss` over projections of the samples on directions.

    Args:
        fake: K generated samples for each real one.
        real: the data, with any event shape.
        key: draws `random_directions(key, num_directions, dim)`. Pass a new one at each step.
        num_directions: how many directions `key` draws.
        directions: your own in place of `key`, of shape `(directions, dim)` or
            `(directions, *event)`. They are used as given, so normalise them first.
        temperature: as in `rank_histogram`. `None` gives each direction its own.
        histogram: as in `rank_histogram`.
        divergence: as in `invariant_statistical_loss`.
        implementation: as in `rank_histogram`.

    >>> import jax, gpulosses
    >>> fake_key, real_key, key = jax.random.split(jax.random.key(0), 3)
    >>> fake = jax.random.normal(fake_key, (500, 10, 4, 4))
    >>> real = jax.random.normal(real_key, (500, 4, 4))
    >>> near = gpulosses.sliced_invariant_statistical_loss(fake, real, key=key)
    >>> far = gpulosses.sliced_invariant_statistical_loss(fake + 1, real, key=key)
    >>> print(near < 0.003, far > 0.03)
    True True
    """
    fake, real = _samples(fake, real)
    event = real.shape[1:]
    if directions is not None and key is None:
        directions = _directions(directions, event)
    elif directions is None and key is not None:
        # Whatever JAX's default dtype is, the samples alone set the dtype of the loss.
        drawn = random_directions(key, num_directions, math.prod(event))
        directions = drawn.astype(compute_dtype(fake, real))
    else:
        raise ValueError(
            "Pass either `key=jax.random.key(...)`, to draw random directions, or your own "
            f"`directions`. Got {'neither' if key is None else 'both'}."
        )
    return _loss(fake, real, directions, temperature, histogram, divergence, implementation)


def _loss(
    fake: Array,
    real: Array,
    directions: Array | None,
    temperature: ArrayLike | None,
    histogram: Histogram,
    divergence: DivergenceName | Divergence,
    implementation: Implementation,
) -> Float[Array, ""]:
    temperature = _check_options(temperature, histogram, implementation)
    if not callable(divergence):
        check_option("divergence", divergence, DIVERGENCES)
    histograms = sliced_histograms(fake, real, directions, temperature, histogram, implementation)
    # A user's function stays outside `jit`: it may be unhashable, or new at every call.
    if callable(divergence):
        return _mean_divergence(divergence, histograms)
    return _jitted_mean_divergence(DIVERGENCES[divergence], histograms)


def _mean_divergence(
    divergence: Divergence, histograms: Float[Array, "directions bins"]
) -> Float[Array, ""]:
    distances = jax.vmap(divergence)(histograms)
    if distances.ndim != 1:
        raise ValueError(
            f"`divergence` must return a scalar, but returned shape {distances.shape[1:]}. "
            "Sum over the bins."
        )
    return jnp.mean(distances)


_jitted_mean_divergence = jax.jit(_mean_divergence, static_argnums=0)


def _samples(fake: ArrayLike, real: ArrayLike) -> tuple[Array, Array]:
    fake, real = as_real_array("fake", fake), as_real_array("real", real)
    shapes = f"`fake` has shape {fake.shape} and `real` has shape {real.shape}"
    if fake.ndim < 2 or fake.shape[:1] + fake.shape[2:] != real.shape:
        raise ValueError(
            f"{shapes}, but they must be (N, K, *event) and (N, *event). Generate N * K fakes "
            "and pass `fake.reshape(N, K, *real.shape[1:])`."
        )
    if fake.size == 0:
        raise ValueError(f"{shapes}: the sample is empty. Every axis needs at least one entry.")
    return fake, real


def _scalar_samples(fake: ArrayLike, real: ArrayLike) -> tuple[Array, Array]:
    fake, real = as_real_array("fake", fake), as_real_array("real", real)
    if fake.ndim > 2 or real.ndim > 1:
        raise ValueError(
            f"`fake` has shape {fake.shape} and `real` has shape {real.shape}, but they must be "
            "(N, K) and (N,). Squeeze an axis of length 1; for vectors or images, use "
            "`sliced_invariant_statistical_loss`."
        )
    return _samples(fake, real)


def _directions(directions: ArrayLike, event: tuple[int, ...]) -> Array:
    directions = as_real_array("directions", directions)
    dim = math.prod(event)
    if directions.ndim == 0 or directions.size == 0 or directions.shape[1:] not in (event, (dim,)):
        raise ValueError(
            f"`directions` has shape {directions.shape}, but the samples have event shape "
            f"{event}. Pass one or more directions as rows, in shape (num_directions, {dim})."
        )
    return directions


def _check_options(
    temperature: ArrayLike | None, histogram: Histogram, implementation: Implementation
) -> Array | None:
    check_option("histogram", histogram, HISTOGRAMS)
    check_option("implementation", implementation, IMPLEMENTATIONS)
    return None if temperature is None else as_positive_scalar("temperature", temperature)
