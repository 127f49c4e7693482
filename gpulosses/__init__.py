"""JAX losses that are fast on the GPU and never lie."""

from gpulosses._isl.directions import random_directions
from gpulosses._isl.loss import (
    invariant_statistical_loss,
    rank_histogram,
    sliced_invariant_statistical_loss,
)

__all__ = [
    "invariant_statistical_loss",
    "random_directions",
    "rank_histogram",
    "sliced_invariant_statistical_loss",
]
