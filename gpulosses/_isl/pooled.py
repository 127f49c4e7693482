"""Rank histograms of real samples among one pool of fakes, from a sort along each direction."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from gpulosses._core import collectives
from gpulosses._core.autodiff import Pullback, with_vjp
from gpulosses._core.numerics import nan_where
from gpulosses._isl import bernstein, temperatures
from gpulosses._isl.decays import Points, Scalar, decayed_sums
from gpulosses._isl.gaps import clip_to_finite
from gpulosses._isl.slices import Rows, Slices
from gpulosses._isl.sorting import sort_rows

Histogram = Float[Array, " bins"]
Histograms = Float[Array, "directions bins"]


@functools.partial(jax.jit, static_argnums=(5, 6))
def pooled_histograms(
    fake: Array,
    real: Array,
    directions: Array | None,
    temperature: Array | None,
    dither_key: PRNGKeyArray | None,
    num_fakes: int,
    axis_name: collectives.AxisName,
) -> Histograms:
    """One histogram a direction. `directions=None` stands for scalar samples."""
    slices, noise = Slices(fake, real, directions, axis_name), None
    if temperature is not None:
        temperature = temperatures.given(temperature, slices.dtype)
    if dither_key is not None:
        noise = jax.random.laplace(dither_key, (len(slices.real),), slices.dtype)
    return histograms_along(slices, num_fakes, temperature, noise)


def histograms_along(
    slices: Slices, num_fakes: int, temperature: Scalar | None, noise: Float[Array, " N"] | None
) -> Histograms:
    """`noise` moves the real samples, in units of the temperature."""
    pool_size, is_unordered = len(slices.fake), slices.cannot_be_ordered()
    noise = None if noise is None else jnp.pad(noise, (pool_size, 0))
    shares = slices.zero_shares()
    # Zeros that make up most of a sample are its median, which all of the other kind may be near.
    shares = jnp.where(shares >= 0.5, 1, shares)

    def of_rows(rows: Rows, directions: Array | None) -> Histograms:
        zeros = temperatures.zeros_along(shares, directions)
        histograms = _histograms(pool_size, num_fakes, temperature, noise, zeros, rows)
        return nan_where(histograms, is_unordered)

    return slices.map(of_rows, clip_to_finite(jnp.concatenate([slices.fake, slices.real])))


def _histograms(
    pool_size: int,
    num_fakes: int,
    temperature: Scalar | None,
    noise: Points | None,
    zeros: Float[Array, " directions"],
    rows: Rows,
) -> Histograms:
    """A row has the fakes and then the real samples."""
    positions, order = sort_rows(rows)  # Dead code if there is both a temperature and noise.
    if temperature is None:
        automatic = jax.vmap(functools.partial(_automatic_temperature, pool_size))
        scales = automatic(lax.stop_gradient(positions), order < pool_size, zeros)
    else:
        scales = jnp.full(len(rows), temperature)
    if noise is not None:
        positions, order = sort_rows(rows + scales[:, None] * noise[None])
    samples = functools.partial(_SortedSamples, pool_size, num_fakes)
    histogram = with_vjp(
        lambda *x: samples(*x).histogram(), lambda _, *x: samples(*x).vjp(), allows_jvp=True
    )
    return jax.vmap(histogram)(positions, scales, order < pool_size)


def _automatic_temperature(
    pool_size: int, positions: Points, is_fake: Array, zeros: Scalar
) -> Scalar:
    """From each sample's gap to the median of the other kind. All pairs would be too many."""

    def median(is_member: Array, seen: Array, size: int) -> Scalar:
        shares = [jnp.where(seen == rank, 0.5, 0) for rank in ((size + 1) // 2, size // 2 + 1)]
        return jnp.sum(jnp.where(is_member, positions * sum(shares), 0))

    fakes_seen = jnp.cumsum(is_fake, dtype=jnp.int32)
    reals_seen = 1 + lax.iota(jnp.int32, len(positions)) - fakes_seen
    of_fakes = median(is_fake, fakes_seen, pool_size)
    of_reals = median(~is_fake, reals_seen, len(positions) - pool_size)
    gaps = positions - jnp.where(is_fake, of_reals, of_fakes)
    return temperatures.automatic(temperatures.log_gap_sums(gaps), zeros)


@dataclasses.dataclass(frozen=True)
class _SortedSamples:
    """Both samples, merged in ascending order. Only the real points have a nonzero weight."""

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
    def _cdf_and_survival(self) -> tuple[Points, Points]:
        """The smoothed fakes' mass below each point, and above. Neither is `1 - other`."""
        from_left, from_right = self._tails
        count = jnp.cumsum(self.is_fake, dtype=jnp.int32)
        below = count.astype(from_left.dtype) + (from_right - from_left)
        above = (self.pool_size - count).astype(from_left.dtype) - (from_right - from_left)
        return below / self.pool_size, above / self.pool_size

    @functools.cached_property
    def _weights(self) -> Points:
        return (~self.is_fake).astype(self.positions.dtype) / (len(self.positions) - self.pool_size)

    def histogram(self) -> Histogram:
        return bernstein.mixture(self.num_fakes, self._weights, *self._cdf_and_survival)

    def vjp(self) -> tuple[Histogram, Pullback]:
        return self.histogram(), lambda cotangent: (*self._pullback(cotangent), None)

    def _pullback(self, cotangent: Histogram) -> tuple[Points, Scalar]:
        """To the positions and the temperature."""
        per_rank = jnp.diff(cotangent) * (self.num_fakes / self.pool_size)
        d_count = self._weights * bernstein.polynomial(per_rank, *self._cdf_and_survival)
        # The Laplace kernel is symmetric, so the VJP reuses `decayed_sums`.
        on_fakes = -sum(decayed_sums(self.positions, d_count / 2, self.temperature))
        on_reals = d_count * sum(self._tails)

        def tails(temperature: Scalar) -> tuple[Points, Points]:
            return dataclasses.replace(self, temperature=temperature)._tails

        from_left, from_right = jax.jvp(tails, (self.temperature,), (self.temperature,))[1]
        d_positions = jnp.where(self.is_fake, on_fakes, on_reals) / self.temperature
        return d_positions, jnp.sum(d_count * (from_right - from_left)) / self.temperature
