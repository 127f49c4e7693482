"""A head is a loss of logits that computes its own first derivatives, along with its value.

`scaled_losses` makes one differentiable, and `_linear.projection` runs one on blocks of logits.
"""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from gpulosses._categorical.softmax import Logits, PerRow
from gpulosses._core.autodiff import Pullback, mask_cotangent, with_vjp
from gpulosses._core.early_gradients import cotangent_ratio
from gpulosses._core.numerics import along_leading_axes, safe_mul
from gpulosses._core.sharding import sharded_with

PerClass = Float[Array, " classes"]


class RowInputs(NamedTuple):
    """What goes with each row of logits. Every array has the rows on its leading axes.

    Attributes:
        targets: whatever the head compares the logits with, and its options.
        scales: what each loss is multiplied by.
        kept: false for a row to skip, whatever it holds.
    """

    targets: PyTree
    scales: PerRow
    kept: Bool[Array, "*rows"]


class Evaluation(NamedTuple):
    """A skipped row has 0 in each.

    Attributes:
        losses: not scaled.
        d_logits: the gradient of the scaled losses.
        target_derivatives: of the unscaled losses, with `None` for integer targets.
        class_derivatives: of the unscaled losses, in `per_class` if that was given.
    """

    losses: PerRow
    d_logits: Logits
    target_derivatives: PyTree
    class_derivatives: Logits | None = None


class Head(Protocol):
    def __call__(
        self, logits: Logits, rows: RowInputs, per_class: PerClass | None, store_as: Any = None
    ) -> Evaluation:
        """`per_class` is a parameter that all rows share, such as class weights.

        `store_as` is the dtype in which the caller will hold `d_logits` in memory. A kernel can
        then write it while it has the logits at hand. With `None`, the head leaves it to XLA, which
        drops it if it is unused, and otherwise fuses it into what uses it.
        """
        ...


def scaled_losses(
    head: Head,
    logits: Logits,
    rows: RowInputs,
    per_class: PerClass | None,
    store_as: Any = None,
    expected: float = 1,
) -> PerRow:
    """Each row's loss times its scale, with the head's derivatives.

    The head scales its gradient for the `expected` cotangent, as in `_core.early_gradients`.
    """

    def losses(logits: Logits, rows: RowInputs, per_class: Array | None) -> PerRow:
        return safe_mul(rows.scales, head(logits, rows, per_class).losses)

    def vjp(_: Any, logits: Logits, rows: RowInputs, per_class: Any) -> tuple[PerRow, Pullback]:
        early = rows._replace(scales=rows.scales * expected)
        losses, gradient, *derivatives = head(logits, early, per_class, store_as)
        gradients = losses, *scale_rows(derivatives, rows.scales)

        def pullback(cotangent: PerRow) -> tuple[Logits, Any, Array | None]:
            factors = mask_cotangent(rows.kept, cotangent)
            d_scales, d_targets, d_classes = scale_rows(gradients, factors)
            ratios = mask_cotangent(rows.kept, cotangent_ratio(cotangent, expected))
            d_logits = scale_rows(gradient, ratios)
            d_rows = RowInputs._make([d_targets, d_scales, None])
            return d_logits.astype(logits.dtype), d_rows, sum_rows(d_classes)

        return safe_mul(rows.scales, losses), pullback

    logits = sharded_with(logits, *jax.tree.leaves(rows))
    return with_vjp(losses, vjp, allows_jvp=True)(logits, rows, per_class)


def sum_rows(x: Logits | None) -> PerClass | None:
    return None if x is None else jnp.sum(x, tuple(range(x.ndim - 1)))


def scale_rows(tree: PyTree, factors: PerRow) -> PyTree:
    """Multiplies each row of each array by its factor, in the factors' dtype."""
    return jax.tree.map(lambda x: x.astype(factors.dtype) * along_leading_axes(factors, x), tree)
