"""The public losses between two samples that need no tuning."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, Real

from gpulosses._core.arguments import as_count
from gpulosses._core.collectives import AxisName
from gpulosses._core.dispatch import Implementation
from gpulosses._core.jit import Range, compiled
from gpulosses._isl import arguments, temperatures, wasserstein
from gpulosses._isl.directions import nan_unless_shared
from gpulosses._isl.divergences import distances_by
from gpulosses._isl.pooled import histograms_of
from gpulosses._isl.slices import Slices

_SAMPLES_FOR_TEMPERATURE = 32


@compiled("num_directions")
def rank_divergence(
    fake: Real[ArrayLike, " M *event"],
    real: Real[ArrayLike, " N *event"],
    *,
    key: PRNGKeyArray,
    num_directions: int | None = None,
    directions: Real[ArrayLike, "directions ..."] | None = None,
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Float[Array, ""]:
    """Trains a generator with no discriminator: ISL, with the settings that train best.

    If the two samples have one distribution, then along any direction a fake's rank among K real
    samples is uniform. The loss is `Σ(√q - √u)² / 2` for the smoothed histogram q of those ranks
    and `u = 1 / (K + 1)`, averaged over the directions. It lies between 0 and 1, and on a finite
    batch it levels off above 0.

    It is `pooled_invariant_statistical_loss(real, fake)` with `divergence="hellinger"` and dither.
    K is 256 for samples of up to 8 entries, and otherwise 64. Each direction's scale is the
    geometric mean of its `|real - fake|`, without ties and near-ties at 0, among up to 32 evenly
    spaced samples of each kind. The temperature is a tenth of the mean of those scales, with its
    gradient stopped. A direction whose scale is even smaller gets up to 5 times that, so that it
    cannot rule the gradient. The loss does not depend on the data's units, but features in
    different units should be standardised.

    Args:
        fake: the generated samples, of shape `(M, *event)`.
        real: the data, of shape `(N, *event)`.
        key: draws the dither, and any random directions. Pass a new one at each step.
        num_directions: how many to draw. `None` takes 8 for each entry of a sample, up to 1,000.
            Scalar samples need none.
        directions: your own, of shape `(count, dim)` or `(count, *event)`. They are used as given,
            so normalise them first.
        axis_name: inside `jax.shard_map`, the mesh axis over which the samples are sharded. The
            result is that of all the samples, which every device receives. Give every device the
            same key.
        implementation: `"mosaic"` (GPU kernels), `"xla"` (plain JAX), or `None` for the faster.

    Returns:
        The loss, a scalar.

    Examples:
        >>> import gpulosses, jax
        >>> fake_key, real_key, key = jax.random.split(jax.random.key(0), 3)
        >>> fake = jax.random.normal(fake_key, (500, 2))
        >>> real = jax.random.normal(real_key, (400, 2))
        >>> near = gpulosses.rank_divergence(fake, real, key=key)
        >>> far = gpulosses.rank_divergence(fake + 2.0, real, key=key)
        >>> print(near < 0.02, far > 0.2)
        True True

    References:
        - Stein and de Frutos, *Approximating f-Divergences with Rank Statistics*, 2026.
          <https://arxiv.org/abs/2601.22784>
        - de Frutos, Vázquez, Olmos and Míguez, *Explicit Density Approximation for Neural Implicit
          Samplers Using a Bernstein-Based Convex Divergence*, 2025.
          <https://arxiv.org/abs/2506.04700>
    """
    fake, real = arguments.pooled_samples(fake, real)
    if key is None:
        raise ValueError("`key` draws the dither, so pass one even with your own `directions`.")
    dim = math.prod(real.shape[1:])
    direction_key, dither_key = jax.random.split(key)
    count = min(8 * dim, 1000) if num_directions is None else num_directions
    count = as_count("num_directions", count)
    direction_key = direction_key if directions is None and dim > 1 else None
    directions = arguments.unless_scalar(fake, real, direction_key, count, directions)
    # Fine bins part the modes that show along a direction. In many dimensions those overlap.
    num_ranks = 256 if dim <= 8 else 64
    dual = Slices(real, fake, directions, axis_name)
    zeros = temperatures.zeros_along(dual.zero_shares(), dual.directions)
    gaps, extent = lax.stop_gradient((dual.some_gaps(_SAMPLES_FOR_TEMPERATURE), dual.extent()))
    scales = temperatures.shared(gaps, zeros, extent)
    noise = jax.random.laplace(dither_key, (len(dual.real),), jnp.float32).astype(dual.dtype)
    of_rows = functools.partial(
        histograms_of, dual.cannot_be_ordered(), num_ranks, noise, implementation
    )
    _, loss = distances_by("hellinger")(dual.map(of_rows, scales))
    return nan_unless_shared(loss, directions, axis_name)


@compiled("num_directions", p=Range("1 or more", lambda x: x >= 1, static=(2,)))
def sliced_wasserstein_distance(
    fake: Real[ArrayLike, " M *event"],
    real: Real[ArrayLike, " N *event"],
    *,
    key: PRNGKeyArray | None = None,
    num_directions: int = 100,
    directions: Real[ArrayLike, "directions ..."] | None = None,
    p: Real[ArrayLike, ""] = 2,
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Float[Array, ""]:
    """The sliced Wasserstein distance between two samples, which may differ in size.

    It is `(mean over directions of Wp^p)^(1/p)`. Along a direction, `Wp^p` is the integral over t
    from 0 to 1 of `|F(t) - G(t)|^p`, where F and G are the quantile functions of the two projected
    samples. Where the distance is 0, so is its gradient.

    Args:
        fake: the generated samples, of shape `(M, *event)`.
        real: the data, of shape `(N, *event)`.
        key: draws `random_directions(key, num_directions, dim)`. Pass a new one at each step.
            Scalar samples need neither this nor `directions`.
        num_directions: how many directions `key` draws.
        directions: your own in place of `key`, of shape `(count, dim)` or `(count, *event)`. They
            are used as given, so normalise them first.
        p: the order, a scalar from 1 to infinity.
        axis_name: inside `jax.shard_map`, the mesh axis over which the samples are sharded. The
            result is that of all the samples, which every device receives. Give every device the
            same key.
        implementation: `"mosaic"` (GPU kernels), `"xla"` (plain JAX), or `None` for the faster.

    Returns:
        The distance, a scalar in the units of the data.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> fake, real = jnp.array([0.0, 3.0]), jnp.array([0.0, 3.0, 6.0])
        >>> print(f"{gpulosses.sliced_wasserstein_distance(fake, real, p=1):.2f}")
        1.50

    References:
        Rabin, Peyré, Delon and Bernot, *Wasserstein Barycenter and Its Application to Texture
        Mixing*, 2011. <https://doi.org/10.1007/978-3-642-24785-9_37>
    """
    fake, real = arguments.pooled_samples(fake, real)
    directions = arguments.unless_scalar(fake, real, key, num_directions, directions)
    p = p if isinstance(p, int | float) else arguments.as_positive_scalar("p", p)
    distance = wasserstein.sliced_distance(fake, real, directions, p, axis_name, implementation)
    return nan_unless_shared(distance, directions, axis_name)
