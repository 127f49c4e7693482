"""Rank histograms of real samples among one pool of fakes, from a sort along each direction."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from gpulosses._core import collectives
from gpulosses._core.dispatch import Implementation
from gpulosses._core.numerics import nan_where
from gpulosses._isl import bernstein, laplace, temperatures
from gpulosses._isl.laplace import Scales
from gpulosses._isl.slices import Slices
from gpulosses._isl.sorting import KEPT, Rows, sort_rows

Histograms = Float[Array, "directions bins"]


@functools.partial(jax.jit, static_argnums=(5, 6, 7))
def pooled_histograms(
    fake: Array,
    real: Array,
    directions: Array | None,
    temperature: Array | None,
    dither_key: PRNGKeyArray | None,
    num_fakes: int,
    axis_name: collectives.AxisName,
    implementation: Implementation,
) -> Histograms:
    """One histogram a direction. `directions=None` stands for scalar samples."""
    slices, noise = Slices(fake, real, directions, axis_name), None
    if dither_key is not None:
        noise = jax.random.laplace(dither_key, (len(slices.real),), slices.dtype)
    histograms = functools.partial(
        histograms_of, slices.cannot_be_ordered(), num_fakes, noise, implementation
    )
    if temperature is not None:
        scales = jnp.full(slices.num_directions, temperatures.given(temperature, slices.dtype))
        return slices.map(histograms, scales)

    def automatic(fake: Rows, real: Rows, zeros: Float[Array, " directions"]) -> Histograms:
        scales = _temperatures(*lax.stop_gradient((fake, real)), zeros, implementation)
        return histograms(fake, real, checkpoint_name(scales, KEPT))

    shares = slices.zero_shares()
    # Zeros that make up most of a sample are its median, which all of the other kind may be near.
    zeros = temperatures.zeros_along(jnp.where(shares >= 0.5, 1, shares), slices.directions)
    return slices.map(automatic, zeros)


def histograms_of(
    is_unordered: Bool[Array, ""],
    num_fakes: int,
    noise: Float[Array, " N"] | None,
    implementation: Implementation,
    fake: Rows,
    real: Rows,
    scales: Scales,
) -> Histograms:
    """`noise` moves the real samples, in units of each direction's temperature."""
    if noise is not None:
        real += scales[:, None] * noise[None]
    below, above = laplace.cdf_and_survival(fake, real, scales, implementation)
    return nan_where(bernstein.mean_pmf(num_fakes, implementation, below, above), is_unordered)


def _temperatures(
    fake: Rows, real: Rows, zeros: Float[Array, " directions"], implementation: Implementation
) -> Scales:
    """From each sample's gap to the median of the other kind. All pairs would be too many."""
    # The other kernels take longer rows than this one, so naming them must not insist on it.
    sorter = None if implementation == "mosaic" else implementation

    def log_gap_sums(rows: Rows, others: Rows) -> Array:
        ascending, size = sort_rows(others, sorter)[0], others.shape[1]
        median = ascending[:, (size - 1) // 2] / 2 + ascending[:, size // 2] / 2
        return temperatures.log_gap_sums(rows - median[:, None], axis=1)

    return temperatures.automatic(log_gap_sums(fake, real) + log_gap_sums(real, fake), zeros)
