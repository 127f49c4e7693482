"""Sums of exponentially decaying weights over sorted points, in linear time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from gpulosses._core.compat import custom_jvp

Points = Float[Array, " points"]
Scalar = Float[Array, ""]
Comparison = Callable[[Array, Array], Array]

_CHUNK = 4


def decayed_sums_at(
    is_below: Comparison,
    positions: Points,
    weights: Points,
    scale: Scalar,
    targets: Float[Array, " targets"],
) -> tuple[Array, Array, Array]:
    """How many points are below each target, and `decayed_sums` there over those and the rest."""
    count, sums = _count_below(is_below, positions, targets), []
    sides = zip((-1, 1), (count - 1, count), decayed_sums(positions, weights, scale), strict=True)
    for sign, neighbours, totals in sides:
        nearest = jnp.clip(neighbours, 0, len(positions) - 1)
        exists = nearest == neighbours
        distances = jnp.where(exists, sign * (_take(positions, nearest) - targets), 0)
        sums.append(jnp.where(exists, _take(totals, nearest) * _decay(distances, scale), 0))
    return count, *sums


def _count_below(is_below: Comparison, positions: Points, targets: Array) -> Array:
    """A search in quarters. XLA makes a kernel of each step, so it has half a bisection's."""
    positions, targets = lax.stop_gradient((positions, targets))
    count, candidates = jnp.zeros_like(targets, jnp.int32), len(positions) + 1
    while candidates > 1:
        ways = min(candidates, 4)
        step = candidates // ways
        probes = (_take(positions, count + (i * step - 1)) for i in range(1, ways))
        count += step * sum(is_below(x, targets).astype(jnp.int32) for x in probes)
        candidates -= (ways - 1) * step
    return count


def _take(x: Points, indices: Array) -> Array:
    return x.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def decayed_sums(positions: Points, weights: Points, scale: Scalar) -> tuple[Points, Points]:
    """At each point, `Σ weight · exp(-distance / scale)` over the points up to it, and from it on.

    `positions` must ascend.
    """
    mirrored = jnp.stack([positions, -positions[::-1]]), jnp.stack([weights, weights[::-1]])
    left, right = jax.vmap(_from_the_left, (0, 0, None))(*mirrored, scale)
    return left, right[::-1]


def _from_the_left(positions: Points, weights: Points, scale: Scalar) -> Points:
    """Compares all pairs within each chunk, and then solves the same problem for the chunks' ends.

    Every exponent is a difference of two positions, so nothing overflows or cancels, as it would
    in a cumulative sum of `exp(position / scale)`.
    """
    count = len(positions)
    size = min(count, _CHUNK)
    positions = jnp.pad(positions, (0, -count % size), "edge").reshape(-1, size)
    weights = jnp.pad(weights, (0, -count % size)).reshape(-1, size)

    is_left = np.tri(size, dtype=bool)[None]
    distances = jnp.where(is_left, positions[:, :, None] - positions[:, None], 0)
    sums = jnp.sum(jnp.where(is_left, weights[:, None] * _decay(distances, scale), 0), axis=2)
    if len(sums) > 1:
        ends = positions[:-1, -1]
        carried = _from_the_left(ends, sums[:-1, -1], scale)
        arrived = carried[:, None] * _decay(positions[1:] - ends[:, None], scale)
        sums += jnp.pad(arrived, ((1, 0), (0, 0)))
    return sums.ravel()[:count]


@custom_jvp
def _decay(distances: Array, scale: Scalar) -> Array:
    return jnp.exp(distances * (-1 / scale))


@_decay.defjvp
def _decay_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (distances, scale), (d_distances, d_scale) = primals, tangents
    decay = _decay(distances, scale)
    # In this order, a decay of 0 cancels a huge distance before that can overflow.
    derivative = decay * (1 / scale)
    return decay, (derivative * distances) * (d_scale / scale) - derivative * d_distances
