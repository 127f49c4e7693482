"""Heavy tails: noise that gives a generator one, and an estimate of how heavy the data's is."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, Real

from gpulosses._core.entry import compiled
from gpulosses._core.inputs import as_count, as_real_array, compute_dtype, fit
from gpulosses._core.meshes import gathered
from gpulosses._core.numerics import poison, polynomial

_EXPREL_SERIES = [1 / math.factorial(power + 1) for power in range(16)]


def pareto_noise(
    key: PRNGKeyArray, shape: int | Sequence[int], tail_index: Real[ArrayLike, "..."]
) -> Float[Array, "*shape"]:
    """Draws from the generalised Pareto law: `((1 - u)^-ξ - 1) / ξ`, with u uniform.

    A network with bounded slope cannot make Gaussian noise heavy-tailed. Fed with this, and with
    unbounded activations, it passes the tail index on.

    Args:
        key: a JAX random key.
        shape: of the result.
        tail_index: ξ, which broadcasts to `shape`. The chance of exceeding x falls as `x^(-1/ξ)`:
            1 is a Cauchy tail, 0 an exponential one, and below 0 the noise is bounded. It may be
            traced and differentiated.

    Examples:
        >>> import jax, gpulosses
        >>> gpulosses.pareto_noise(jax.random.key(0), (1000, 2), 0.5).shape
        (1000, 2)
    """
    return _pareto_noise(key, np.broadcast_shapes(shape), as_real_array("tail_index", tail_index))


@functools.partial(jax.jit, static_argnums=1)
def _pareto_noise(key: PRNGKeyArray, shape: tuple[int, ...], tail_index: Array) -> Array:
    dtype = compute_dtype(tail_index)
    tail_index = fit("tail_index", tail_index, shape, dtype)
    exponential = jax.random.exponential(key, shape, dtype)
    exponent = tail_index * exponential
    # Near 0 the quotient is 0 / 0, and its slope cancels.
    is_small = jnp.abs(exponent) < 0.5
    series = polynomial(_EXPREL_SERIES, jnp.where(is_small, exponent, 0))
    quotient = jnp.expm1(exponent) / jnp.where(is_small, 1, tail_index)
    return jnp.where(is_small, exponential * series, quotient)


@compiled("num_extremes")
def hill_estimator(
    samples: Real[ArrayLike, "N *event"], *, num_extremes: int | None = None
) -> Float[Array, "*event"]:
    """Estimates the tail index ξ of each coordinate, for `pareto_noise`.

    It is the mean of `log(|x| / threshold)` over the k largest `|x|`, where the threshold is the
    next largest. It assumes a power-law tail about 0, so subtract the median from data that has an
    offset. Light tails give a small positive number. Its relative error is about `1 / √k`.

    Args:
        samples: the data. For one tail alone, pass `jnp.maximum(samples, 0)`.
        num_extremes: k, by default `√N`. More lowers the variance, but reaches into the bulk.

    Returns:
        ξ, which is NaN if a sample is NaN or the threshold is 0 or infinite.

    Examples:
        >>> import jax, gpulosses
        >>> samples = jax.random.cauchy(jax.random.key(0), (1_000_000,))
        >>> print(f"{gpulosses.hill_estimator(samples):.1f}")
        1.0
    """
    samples = as_real_array("samples", samples)
    if samples.ndim == 0 or len(samples) < 2:
        raise ValueError(
            f"`samples` has shape {samples.shape}, but needs two or more on its first axis."
        )
    count = math.isqrt(len(samples)) if num_extremes is None else num_extremes
    if as_count("num_extremes", count) >= len(samples):
        raise ValueError(f"`num_extremes` is {count}, but must be below N, {len(samples)}.")
    sizes = jnp.abs(jnp.moveaxis(gathered(samples), 0, -1).astype(compute_dtype(samples)))
    largest = lax.top_k(sizes, count + 1)[0]
    logs = jnp.log(largest)
    is_bad = jnp.isnan(sizes).any(axis=-1) | (largest[..., -1] == 0)
    return poison(jnp.mean(logs[..., :-1] - logs[..., -1:], axis=-1), is_bad)
