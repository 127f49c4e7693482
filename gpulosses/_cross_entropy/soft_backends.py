"""The back ends for long rows of soft labels: of the cross-entropy, and of the KL divergences."""

from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array

from gpulosses._categorical.softmax import Logits, PerRow
from gpulosses._core.arguments import static_shape
from gpulosses._core.autodiff import Formula
from gpulosses._core.dispatch import Kernel, Need, has_entries
from gpulosses._core.row_losses import is_large
from gpulosses._cross_entropy.backends import holding_rows


def long_row_kernels(
    term: Formula | None, x: Logits, y: Logits, with_gradient: bool, needs: Sequence[Need]
) -> list[Kernel]:
    """For a `RowLoss`. `term` is what a class adds to a divergence, or `None` for cross-entropy."""
    is_bfloat16 = x.dtype == y.dtype == jnp.bfloat16

    def run(x: Logits, y: Logits, scales: PerRow, kept: Array) -> list[Array]:
        from gpulosses._cross_entropy.soft_kernel import SoftKernel

        per_row = (jnp.broadcast_to(z, x.shape[:-1]) for z in (scales, kept))
        return SoftKernel(term, x.dtype if with_gradient else None)(x, y, *per_row)

    def divergence_wins(shape: tuple[int, ...], *_: tuple[int, ...]) -> Need:
        """XLA makes one pass too, but its loop over half precision is bound by arithmetic."""
        if is_bfloat16 and shape[-1] >= 2**13:
            return has_entries(2**23, shape)
        return Need(False, "XLA is as fast, except on long rows in bfloat16")

    if term is None:
        kernel = Kernel("soft cross-entropy", run, [], needs, is_large)
    else:
        kernel = Kernel("divergence", run, [], needs, divergence_wins)
    return holding_rows(kernel, static_shape(x)[-1] * (x.dtype.itemsize + y.dtype.itemsize))
