"""The public energy distance, and its gradient."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Real

from gpulosses._core import collectives
from gpulosses._core.arguments import as_two_samples, compute_dtype, shapes_of_samples, static_shape
from gpulosses._core.autodiff import with_gradient
from gpulosses._core.collectives import AxisName
from gpulosses._core.dispatch import Implementation
from gpulosses._core.jit import compiled
from gpulosses._core.numerics import nan_where, power_of_two_near
from gpulosses._core.sharding import partitioned_by_xla
from gpulosses._energy.backends import distance_sums
from gpulosses._energy.distances import Points

# The largest coordinate is scaled to about this. No square overflows, and only tiny ones underflow.
_SCALED_EXTENT = 2.0**20


@compiled()
def energy_distance(
    fake: Real[ArrayLike, " M *event"],
    real: Real[ArrayLike, " N *event"],
    *,
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Float[Array, ""]:
    """The energy distance between two samples, from all pairs, in linear memory.

    It is `2 E|x - y| - E|x - x'| - E|y - y'|`, for fakes x, real samples y and the Euclidean
    length. No sample is paired with itself, so the estimate is unbiased: for two samples of one
    distribution it is 0 on average, and can be negative. A pair of coincident points has gradient
    0. The error is about 1e-7 of the mean distance, however far the samples are from the origin.

    Args:
        fake: the generated samples, of shape `(M, *event)`, with M at least 2.
        real: the data, of shape `(N, *event)`, with N at least 2.
        axis_name: inside `jax.shard_map`, the mesh axis over which the samples are sharded. The
            result is that of all the samples, which every device receives.
        implementation: `"mosaic"` (GPU kernels), `"xla"` (plain JAX), or `None` for the faster.

    Returns:
        The distance, a scalar in the units of the data. It is NaN if a sample is not finite.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> fake, real = jnp.array([0.0, 1.0]), jnp.array([3.0, 5.0])
        >>> print(f"{gpulosses.energy_distance(fake, real):.2f}")
        4.00

    References:
        Székely and Rizzo, *Energy statistics: A class of statistics based on distances*, 2013.
        <https://doi.org/10.1016/j.jspi.2013.03.018>
    """
    fake, real = as_two_samples(fake, real)
    if min(static_shape(x)[0] for x in (fake, real)) * collectives.count(axis_name) < 2:
        raise ValueError(
            f"{shapes_of_samples(fake, real)}, but each needs at least 2 samples. To score an "
            "ensemble against one observation, use `crps`."
        )
    dtype = compute_dtype(fake, real)
    samples = (x.astype(dtype).reshape(x.shape[0], -1) for x in (fake, real))
    share = with_gradient(functools.partial(_share, axis_name, implementation))
    return collectives.sum_across(partitioned_by_xla(share, jax.P(), *samples), axis_name)


def _share(
    axis_name: AxisName, implementation: Implementation, wanted: Sequence[bool], *samples: Points
) -> tuple[Array, Sequence[Any]]:
    """This device's share of the distance, and the gradients of the whole in its samples."""
    everyone = [collectives.concatenated(x, axis_name) for x in samples]
    extent = jnp.max(jnp.abs(jax.lax.stop_gradient(jnp.concatenate(everyone))))
    unit = power_of_two_near(extent / _SCALED_EXTENT)
    sizes = [jnp.asarray(x.shape[0], unit.dtype) for x in everyone]

    def mean(own: int, other: int) -> Any:
        """Each of this device's `own` samples' part of a mean distance, and its gradient."""
        count = samples[own].shape[0]
        places = collectives.index(axis_name) * count + jnp.arange(count, dtype=jnp.int32)
        places = places if own == other else jnp.full_like(places, -1)
        arrays = samples[own] / unit, everyone[other] / unit, places
        sums = distance_sums(*arrays, wanted[own], implementation)
        weight = 1 / (sizes[own] * (sizes[other] - int(own == other)))
        return jax.tree.map(lambda x: x * nan_where(weight, ~jnp.isfinite(extent)), sums)

    within = mean(0, 0), mean(1, 1)
    between = {i: mean(i, 1 - i) for i in range(2) if wanted[i]} or {0: mean(0, 1)}
    first = min(between)
    terms = 2 * between[first].distances - within[first].distances, -within[1 - first].distances
    gradients = [
        2 * (between[i].directions - within[i].directions) if wanted[i] else None for i in range(2)
    ]
    return jnp.sum(jnp.concatenate(terms)) * unit, gradients
