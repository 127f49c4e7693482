"""The sums over samples behind ISL, and their gradients, as fused kernels."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float

from gpulosses._kernels import isl_pairs
from gpulosses._kernels.isl_narrow import Narrow
from gpulosses._kernels.isl_wide import Wide

Temperatures = Float[Array, " directions"]
BinSums = Float[Array, "directions bins"]

_FAST_PRECISIONS = ("default", "high", "bfloat16", "tensorfloat32")


@dataclasses.dataclass(frozen=True)
class Slices:
    """The twin of `_isl.xla.Slices`, which documents the methods.

    Each joins the arithmetic for one pair of a sample and a direction (`isl_pairs`) to a way of
    going through all pairs (`Narrow` or `Wide`).
    """

    fake: Float[Array, "N K dim"]
    real: Float[Array, "N dim"]
    directions: Float[Array, "directions dim"]
    rbf_width: float | None
    precision: str

    def log_gap_sums(self) -> Float[Array, "directions 2"]:
        unused = jnp.zeros((len(self.directions), 1), jnp.float32)
        return self._pairs().sum(isl_pairs.add_log_gaps, unused, 2)

    def bin_sums(self, temperatures: Temperatures) -> BinSums:
        histogram = self._histogram()
        rates = histogram.rates(temperatures[:, None])
        return self._pairs().sum(histogram.add_weights, rates, self.fake.shape[1] + 1)

    def fake_gradient(
        self, temperatures: Temperatures, cotangent: BinSums
    ) -> Float[Array, "N K dim"]:
        return self._pairs().fake_gradient(*self._slopes(temperatures, cotangent))

    def direction_gradient(
        self, temperatures: Temperatures, cotangent: BinSums
    ) -> Float[Array, "directions dim"]:
        return self._pairs().direction_gradient(*self._slopes(temperatures, cotangent))

    def _pairs(self) -> Narrow | Wide:
        if Narrow.fits(self.fake):
            return Narrow(isl_pairs.gap(self.fake, self.real[:, None]), self.directions)
        num_pieces = 2 if self.precision in _FAST_PRECISIONS else 3
        return Wide(self.fake, self.real, self.directions, num_pieces)

    def _histogram(self) -> isl_pairs.Exact | isl_pairs.Rbf:
        if self.rbf_width is None:
            return isl_pairs.Exact()
        return isl_pairs.Rbf(self.rbf_width, use_tanh=self.precision in _FAST_PRECISIONS)

    def _slopes(
        self, temperatures: Temperatures, cotangent: BinSums
    ) -> tuple[isl_pairs.PairSlopes, isl_pairs.Parameters]:
        histogram, column = self._histogram(), temperatures[:, None]
        parameters = [histogram.rates(column), histogram.slope_factors(cotangent) / column]
        return histogram.slopes, jnp.hstack(parameters)
