"""The four passes over all pairs of a sample and a direction, as fused kernels."""

import abc
import dataclasses
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from gpulosses._isl.bins import Temperatures
from gpulosses._isl.kernels import pairs
from gpulosses._isl.reference import BinSums

Totals = Float[Array, "directions width"]

_FAST_PRECISIONS = ("default", "high", "bfloat16", "tensorfloat32")


@dataclasses.dataclass(frozen=True)
class Passes(abc.ABC):
    """Has the methods of `_isl.reference.Passes`, which documents them.

    `pairs` has the arithmetic for one pair, and a subclass is a way to go through all of them.
    """

    fake: Float[Array, "N K dim"]
    real: Float[Array, "N dim"]
    directions: Float[Array, "directions dim"]
    rbf_width: float | None
    precision: str

    def log_gap_sums(self) -> Float[Array, "directions 4"]:
        unused = jnp.zeros((len(self.directions), 1), jnp.float32)
        return self._sum(pairs.add_log_gaps, unused, 4)

    def bin_sums(self, temperatures: Temperatures) -> BinSums:
        histogram = self._histogram()
        rates = histogram.rates(temperatures[:, None])
        return self._sum(histogram.add_weights, rates, self.fake.shape[1] + 1)

    @abc.abstractmethod
    def _sum(self, add: pairs.AddPair, parameters: pairs.Parameters, width: int) -> Totals:
        """For each direction, runs `add` over the samples, from `width` totals of 0."""

    @property
    def _is_fast(self) -> bool:
        return self.precision in _FAST_PRECISIONS

    def _histogram(self) -> pairs.Exact | pairs.Rbf:
        if self.rbf_width is None:
            return pairs.Exact()
        return pairs.Rbf(self.rbf_width, use_tanh=self._is_fast)

    def _derivatives(self, temperatures: Temperatures, cotangent: BinSums) -> tuple[Any, Array]:
        """The function from a pair to the derivatives in its gaps, and its parameters."""
        histogram, column = self._histogram(), temperatures[:, None]
        parameters = [histogram.rates(column), histogram.derivative_factors(cotangent) / column]
        return histogram.derivatives, jnp.hstack(parameters)
