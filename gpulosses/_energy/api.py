"""The public energy distance, and its gradient."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Real

from gpulosses._core import collectives
from gpulosses._core.arguments import as_two_samples, compute_dtype, shapes_of_samples, static_shape
from gpulosses._core.autodiff import sum_of_parts
from gpulosses._core.collectives import AxisName
from gpulosses._core.dispatch import Implementation
from gpulosses._core.fusion import MAX, SUM, reduce_together
from gpulosses._core.jit import compiled
from gpulosses._core.numerics import nan_where, power_of_two_near
from gpulosses._core.sharding import partitioned_by_xla
from gpulosses._energy.backends import distance_sums
from gpulosses._energy.distances import Points

_MAX_EXTENT = 2.0**50  # No sum of squares of such coordinates overflows.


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
    0. The error is within 4e-6 of the mean distance, even far from the origin.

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
    distance = functools.partial(sum_of_parts, functools.partial(_part, axis_name, implementation))
    return partitioned_by_xla(functools.partial(distance, axis_name), jax.P(), *samples)


def _part(
    axis_name: AxisName, implementation: Implementation, wanted: Sequence[bool], *samples: Points
) -> tuple[Array, Sequence[Any]]:
    """This device's part of the distance, and the gradients of the whole in its samples."""
    everyone = [collectives.concatenated(x, axis_name) for x in samples]
    unit, is_finite = _unit_of(jnp.concatenate(everyone))
    sizes = [jnp.asarray(x.shape[0], unit.dtype) for x in everyone]

    def mean(own: int, other: int) -> Any:
        """Each of this device's `own` samples' part of a mean distance, and its gradient."""
        count = samples[own].shape[0]
        places = collectives.index(axis_name) * count + jnp.arange(count, dtype=jnp.int32)
        places = places if own == other else jnp.full_like(places, -1)
        arrays = samples[own] / unit, everyone[other] / unit, places
        sums = distance_sums(*arrays, wanted[own], implementation)
        weight = 1 / (sizes[own] * (sizes[other] - int(own == other)))
        return jax.tree.map(lambda x: x * nan_where(weight, ~is_finite), sums)

    within = mean(0, 0), mean(1, 1)
    between = {i: mean(i, 1 - i) for i in range(2) if wanted[i]} or {0: mean(0, 1)}
    first = min(between)
    terms = 2 * between[first].distances - within[first].distances, -within[1 - first].distances
    gradients = [
        2 * (between[i].directions - within[i].directions) if wanted[i] else None for i in range(2)
    ]
    return jnp.sum(jnp.concatenate(terms)) * unit, gradients


def _unit_of(points: Points) -> tuple[Array, Array]:
    """A power of two near a typical coordinate, as an outlier would make the rest underflow.

    The second result is whether all are finite.
    """
    sizes = jnp.abs(jax.lax.stop_gradient(points))
    terms = [sizes, (sizes != 0).astype(sizes.dtype), jnp.log(jnp.where(sizes == 0, 1, sizes))]
    extent, count, logs = reduce_together([MAX, SUM, SUM], terms, (0, 1))
    typical = jnp.exp(logs / jnp.maximum(count, 1))
    return power_of_two_near(jnp.maximum(typical, extent / _MAX_EXTENT)), jnp.isfinite(extent)
