"""The rules for the temperature that every form of ISL shares."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from gpulosses._core.compat import materialize
from gpulosses._core.numerics import nan_where
from gpulosses._isl.gaps import infinity_threshold

_TEMPERATURE_PER_GAP = 0.1
# Standard deviations of log2 |gap|, between which small gaps come to count as ties. That of normal
# samples is 1.6, and that of Cauchy samples 2.3.
_ORDINARY_SPREAD, _SPREAD_OF_NEAR_TIES = 4, 6
# Shares of the gaps, between which the large ones go from being outliers to setting the scale.
_SHARE_OF_OUTLIERS, _SHARE_OF_DATA = 0.02, 0.04
# Ratios of exact zeros to small gaps, between which the zeros come to explain those gaps.
_FEW_ZEROS, _ENOUGH_ZEROS = 0.7, 0.85


def log_gap_sums(gaps: Array, axis: Any = None) -> Float[Array, "... 4"]:
    """The sums of the powers 0 to 3 of log2 |gap|, without ties and infinities."""
    sizes = jnp.abs(gaps)
    is_counted = sizes >= jnp.finfo(sizes.dtype).tiny
    is_counted &= sizes < infinity_threshold(sizes.dtype)
    logs = jnp.log2(jnp.where(is_counted, sizes, 1))
    terms = is_counted.astype(sizes.dtype), logs, logs**2, logs**3
    return jnp.stack([jnp.sum(term, axis) for term in terms], axis=-1)


def zeros_along(
    shares: Float[Array, "kinds dim"], directions: Float[Array, "directions dim"] | None
) -> Float[Array, " directions"]:
    """At most this share of a sample is 0 in all the entries that a direction weighs.

    `shares` are those of the exact zeros in each entry, with a row for each kind of sample.
    """
    if directions is None:
        return jnp.max(shares)[None]
    return jnp.max(jnp.min(jnp.where(directions[None] == 0, 1, shares[:, None]), axis=2), axis=0)


def automatic(
    log_gap_sums: Float[Array, "*directions 4"], zeros: Float[Array, "*directions"]
) -> Float[Array, "*directions"]:
    """A fraction of the geometric mean of the gaps, without those that are nearly ties.

    Near-ties spread the logarithms far wider than ordinary data does. Their first three moments
    are then matched by two points, and the upper one stands for the gaps that are not ties.
    Outliers and distant modes spread them too, but their small gaps are not around exact zeros.
    """
    counts, *sums = jnp.unstack(log_gap_sums, axis=-1)
    mean, squares, cubes = (x / jnp.maximum(counts, 1) for x in sums)
    spread = jnp.sqrt(jnp.maximum(squares - mean**2, 1))
    half_skewness = (cubes - 3 * mean * squares + 2 * mean**3) / (2 * spread**3)
    # In standard deviations above the mean.
    upper_point = jnp.exp(jnp.arcsinh(half_skewness))
    weight = _ramp(spread, _ORDINARY_SPREAD, _SPREAD_OF_NEAR_TIES)
    large, small = 1 / (1 + upper_point**2), 1 / (1 + upper_point**-2)
    weight *= _ramp(large, _SHARE_OF_OUTLIERS, _SHARE_OF_DATA)
    weight *= _ramp(zeros / small, _FEW_ZEROS, _ENOUGH_ZEROS)
    return _at_least_tiny(_TEMPERATURE_PER_GAP * jnp.exp2(mean + weight * spread * upper_point))


def shared(
    gaps: Float[Array, "directions gaps"], zeros: Float[Array, " directions"], extent: Array
) -> Float[Array, " directions"]:
    """The mean of the directions' own temperatures, widened for those with almost no spread.

    A gradient grows with the density of the smoothed samples. Where the gaps are even smaller than
    the temperature, a wider one keeps that density near the other directions'. If all the gaps are
    ties, the `extent` of the whole samples stands in for them.
    """
    sums = log_gap_sums(gaps, axis=1)
    has_gaps = sums[:, 0] > 0
    has_a_say = has_gaps | ~has_gaps.any()
    if_tied = _TEMPERATURE_PER_GAP * jnp.where(extent > 0, extent, 1)
    own = jnp.where(has_gaps, automatic(sums, zeros), jnp.where(has_a_say, if_tied, 0))
    own = materialize(own)  # Or XLA would work all of them out again in each block of threads.
    mean = _at_least_tiny(jnp.mean(own, where=has_a_say))
    return mean * (5 - 4 * _ramp(own / mean, 0, _TEMPERATURE_PER_GAP))


def given(temperature: Array, dtype: Any) -> Float[Array, ""]:
    temperature = temperature.astype(dtype)
    # A finite stand-in, with room for the dither's noise.
    temperature = jnp.where(temperature == jnp.inf, jnp.finfo(dtype).max / 256, temperature)
    return _at_least_tiny(nan_where(temperature, ~(temperature > 0)))


def _at_least_tiny(temperature: Array) -> Array:
    return jnp.maximum(temperature, jnp.finfo(temperature.dtype).tiny)


def _ramp(x: Array, start: float, end: float) -> Array:
    return jnp.clip((x - start) / (end - start), 0, 1)
