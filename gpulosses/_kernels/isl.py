"""The sums over samples behind ISL, and their gradients, as fused kernels."""

import dataclasses
import functools
import math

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
        return self._pairs().sum(isl_pairs.log_gaps, unused, 2)

    def bin_sums(self, temperatures: Temperatures) -> BinSums:
        weights = isl_pairs.exact_weights
        if self.rbf_width is not None:
            weights = functools.partial(isl_pairs.rbf_weights, width=self.rbf_width)
        return self._pairs().sum(weights, self._rates(temperatures), self.fake.shape[1] + 1)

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

    def _rates(self, temperatures: Temperatures) -> Float[Array, "directions 1"]:
        """What a gap is multiplied by, on its way into `exp2` (exact) or `tanh` (rbf)."""
        return (math.log2(math.e) if self.rbf_width is None else 0.5) / temperatures[:, None]

    def _slopes(
        self, temperatures: Temperatures, cotangent: BinSums
    ) -> tuple[isl_pairs.PairFunction, isl_pairs.Parameters]:
        if self.rbf_width is None:
            slopes, factors = isl_pairs.exact_slopes, -jnp.diff(cotangent, axis=1)
        else:
            slopes = functools.partial(isl_pairs.rbf_slopes, width=self.rbf_width)
            factors = cotangent / (4 * self.rbf_width**2)
        return slopes, jnp.hstack([self._rates(temperatures), factors / temperatures[:, None]])
