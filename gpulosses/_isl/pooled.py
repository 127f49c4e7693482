"""Rank histograms of real samples among one pool of fakes, from a sort along each direction."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from gpulosses._core import devices
from gpulosses._core.derivatives import custom_jvp, jvp_of_pullback, vary_with
from gpulosses._core.gap_limits import finite
from gpulosses._core.inputs import compute_dtype
from gpulosses._core.meshes import gathered
from gpulosses._core.numerics import poison
from gpulosses._isl import bernstein, temperatures
from gpulosses._isl.decays import Points, Scalar, decayed_sums
from gpulosses._isl.sorting import ORDER, sort_rows
from gpulosses._isl.xla import MAX_ELEMENTWISE_DIM

Histogram = Float[Array, " bins"]
Histograms = Float[Array, "directions bins"]

_PROJECTIONS_PER_BLOCK = 2**25
_SAMPLES_FOR_CENTRE = 9


@functools.partial(jax.jit, static_argnums=(5, 6))
def pooled_histograms(
    fake: Array,
    real: Array,
    directions: Array | None,
    temperature: Array | None,
    dither_key: PRNGKeyArray | None,
    num_fakes: int,
    axis_name: devices.AxisName,
) -> Histograms:
    """One histogram a direction. `directions=None` stands for scalar samples.

    The devices along `axis_name` each take all the samples, and share out the directions.
    """
    dtype = compute_dtype(fake, real, directions)
    fake, real = (gathered(x).astype(dtype).reshape(len(x), -1) for x in (fake, real))
    fake, real = (devices.concatenated(x, axis_name) for x in (fake, real))
    samples = finite(jnp.concatenate([fake, real]))
    if temperature is not None:
        temperature = temperatures.given(temperature, dtype)
    noise = None
    if dither_key is not None:
        noise = jnp.pad(jax.random.laplace(dither_key, (len(real),), dtype), (len(fake), 0))
    of_rows = functools.partial(_histograms, len(fake), num_fakes, temperature, noise)

    if directions is None:
        count, histograms = 1, of_rows(samples.T)
    else:
        # A common offset would not survive low-precision products.
        samples -= _centre(real)[None]
        precision = "highest" if samples.shape[1] <= MAX_ELEMENTWISE_DIM else None

        def along(block: Array) -> Histograms:
            return of_rows(finite(jnp.einsum("ld,nd->ln", block, samples, precision=precision)))

        count = len(directions)
        directions = gathered(directions).astype(dtype).reshape(count, -1)
        own = devices.own_part(_padded(directions, devices.count(axis_name)), axis_name)
        histograms = _in_blocks(along, own, _PROJECTIONS_PER_BLOCK // len(samples))
    histograms = poison(histograms, _has_no_ranks(*lax.stop_gradient((fake, real))))
    return devices.from_parts(histograms, axis_name)[:count]


def _padded(directions: Array, multiple: int) -> Array:
    return jnp.pad(directions, ((0, -len(directions) % multiple), (0, 0)), "edge")


def _in_blocks(along: Callable[[Array], Array], directions: Array, largest: int) -> Histograms:
    """With several blocks, the backward pass redoes all but the sorts, to save memory."""
    count = len(directions)
    num_blocks = -(-count // max(1, largest))
    if num_blocks == 1:
        return along(directions)
    padded = _padded(directions, num_blocks)
    along = jax.checkpoint(along, policy=jax.checkpoint_policies.save_only_these_names(ORDER))
    histograms = lax.map(along, padded.reshape(num_blocks, -1, padded.shape[1]))
    return histograms.reshape(len(padded), -1)[:count]


def _centre(real: Float[Array, "N dim"]) -> Float[Array, " dim"]:
    """A median, which one wild sample cannot drag away from the rest, as it would the mean."""
    few = lax.stop_gradient(real[:: -(-len(real) // _SAMPLES_FOR_CENTRE)])
    middle = jnp.sort(few, axis=0)[len(few) // 2]
    return jnp.where(jnp.isfinite(middle), finite(middle), 0)


def _has_no_ranks(fake: Array, real: Array) -> Bool[Array, ""]:
    """Whether there is a NaN, or one infinity in both samples."""
    highest = jnp.minimum(jnp.max(fake, axis=0), jnp.max(real, axis=0))
    lowest = jnp.maximum(jnp.min(fake, axis=0), jnp.min(real, axis=0))
    has_nan = jnp.isnan(fake).any() | jnp.isnan(real).any()
    return has_nan | jnp.any((highest == jnp.inf) | (lowest == -jnp.inf))


def _histograms(
    pool_size: int,
    num_fakes: int,
    temperature: Scalar | None,
    noise: Points | None,
    rows: Float[Array, "directions points"],
) -> Histograms:
    """A row has the fakes and then the real samples."""
    if temperature is None:
        positions, order = sort_rows(lax.stop_gradient(rows))
        scales = jax.vmap(_automatic_temperature, (0, 0, None))(
            positions, order < pool_size, pool_size
        )
    else:
        scales = jnp.full(len(rows), temperature)
    if noise is not None:
        rows += scales[:, None] * noise[None]
    positions, order = sort_rows(rows)  # Without noise, XLA does the two sorts as one.
    return jax.vmap(functools.partial(_sorted_histogram, pool_size, num_fakes))(
        vary_with(positions, scales), vary_with(scales, positions), order < pool_size
    )


def _automatic_temperature(positions: Points, is_fake: Array, pool_size: int) -> Scalar:
    """From each sample's gap to the median of the other kind. All pairs would be too many."""

    def median(is_member: Array, seen: Array, size: int) -> Scalar:
        shares = [jnp.where(seen == rank, 0.5, 0) for rank in ((size + 1) // 2, size // 2 + 1)]
        return jnp.sum(jnp.where(is_member, positions * sum(shares), 0))

    fakes_seen = jnp.cumsum(is_fake, dtype=jnp.int32)
    reals_seen = 1 + lax.iota(jnp.int32, len(positions)) - fakes_seen
    of_fakes = median(is_fake, fakes_seen, pool_size)
    of_reals = median(~is_fake, reals_seen, len(positions) - pool_size)
    gaps = positions - jnp.where(is_fake, of_reals, of_fakes)
    return temperatures.automatic(temperatures.log_gap_sums(gaps))


@dataclasses.dataclass(frozen=True)
class _Line:
    """Both samples in ascending order. What it gives for each point is meant for the real ones."""

    pool_size: int
    num_fakes: int
    positions: Points
    temperature: Scalar
    is_fake: Bool[Array, " points"]

    @functools.cached_property
    def _tails(self) -> tuple[Points, Points]:
        """The mass that fakes on the left spread beyond each point, and likewise on the right."""
        halves = self.is_fake.astype(self.positions.dtype) / 2
        return decayed_sums(self.positions, halves, self.temperature)

    @functools.cached_property
    def _shares(self) -> tuple[Points, Points]:
        """Of the smoothed fakes, below and above. Both keep their relative precision."""
        from_left, from_right = self._tails
        count = jnp.cumsum(self.is_fake, dtype=jnp.int32)
        below = count.astype(from_left.dtype) + (from_right - from_left)
        above = (self.pool_size - count).astype(from_left.dtype) - (from_right - from_left)
        return below / self.pool_size, above / self.pool_size

    @functools.cached_property
    def _weights(self) -> Points:
        return (~self.is_fake).astype(self.positions.dtype) / (len(self.positions) - self.pool_size)

    def histogram(self) -> Histogram:
        law = bernstein.binomial_law(self.num_fakes, *self._shares)
        return jnp.sum(law * self._weights[None], axis=1)

    def pullback(self, cotangent: Histogram) -> tuple[Points, Scalar]:
        """To the positions and the temperature."""
        per_rank = jnp.diff(cotangent) * (self.num_fakes / self.pool_size)
        d_count = self._weights * bernstein.polynomial(per_rank, *self._shares)
        # The Laplace density is even, so fakes feel the real samples as those feel the fakes.
        on_fakes = -sum(decayed_sums(self.positions, d_count / 2, self.temperature))
        on_reals = d_count * sum(self._tails)

        def tails(temperature: Scalar) -> tuple[Points, Points]:
            return dataclasses.replace(self, temperature=temperature)._tails

        from_left, from_right = jax.jvp(tails, (self.temperature,), (self.temperature,))[1]
        d_positions = jnp.where(self.is_fake, on_fakes, on_reals) / self.temperature
        return d_positions, jnp.sum(d_count * (from_right - from_left)) / self.temperature


@functools.partial(custom_jvp, nondiff_argnums=(0, 1))
def _sorted_histogram(*fields: Any) -> Histogram:
    return _Line(*fields).histogram()


def _jvp(pool_size: int, num_fakes: int, arrays: Any, tangents: Any) -> tuple[Histogram, Histogram]:
    line = _Line(pool_size, num_fakes, *arrays)
    histogram = line.histogram()
    return histogram, jvp_of_pullback(line.pullback, histogram, tangents[:2])


_sorted_histogram.defjvp(_jvp, symbolic_zeros=True)
