"""`where`, `weights`, `reduction` and `axis_name`, for losses with one value an example."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from gpulosses._core import collectives
from gpulosses._core.arguments import bad_in_mask, check_option, fit_like, fit_to, static_shape
from gpulosses._core.autodiff import with_derivatives
from gpulosses._core.collectives import AxisName
from gpulosses._core.compat import block_cse
from gpulosses._core.numerics import along_leading_axes, nan_where, power_of_two_near, safe_mul

Reduction = Literal["none", "mean", "sum", "mean_over_count"]
REDUCTIONS = ("none", "mean", "sum", "mean_over_count")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Aggregation:
    """The options that all per-example losses share, as the user gave them."""

    where: ArrayLike | None = None
    weights: ArrayLike | None = None
    reduction: Reduction = dataclasses.field(default="none", metadata={"static": True})
    axis_name: AxisName = dataclasses.field(default=None, metadata={"static": True})

    def with_where(self, where: ArrayLike | None) -> "Aggregation":
        return dataclasses.replace(self, where=where)


class Reducer:
    """An `Aggregation`, checked against losses of the shape, dtype and sharding of `template`.

    Pass inputs through `mask` and their losses through `reduce`. Masking the inputs is what keeps a
    masked NaN out of the gradient. It also makes an example NaN if its mask is negative or NaN.

    Attributes:
        ones: with the losses' shape, dtype and sharding.
        kept: which examples count, or `None` for all.
        weights: with 0 for masked examples, or `None`.
    """

    def __init__(self, template: Array, aggregation: Aggregation) -> None:
        where, weights = aggregation.where, aggregation.weights
        self.reduction, self._axis_name = aggregation.reduction, aggregation.axis_name
        check_option("reduction", self.reduction, REDUCTIONS)
        if self.reduction == "none" and self._axis_name is not None:
            raise ValueError(
                f"`axis_name={self._axis_name!r}` names devices to reduce over, but the losses are "
                'not reduced. Pass another `reduction`, such as `"mean"`.'
            )
        if math.prod(template.shape) == 0:
            raise ValueError(
                f"The sample is empty: its examples have shape {template.shape}. To leave examples "
                "out, keep them and pass `where`."
            )
        self.ones = fit_like(template, "ones", jnp.ones((), template.dtype))
        where = None if where is None else fit_to("where", where, template.shape)
        self.kept = None if where is None else where.astype(bool)
        self._bad = None if where is None else bad_in_mask(where)
        self.weights = (
            None if weights is None else self._zero(fit_like(template, "weights", weights))
        )
        self._counts = None

    def mask(self, x: Array) -> Array:
        """Zeroes the masked examples of an array whose leading axes are the examples'."""
        return self._nan_where_bad(self._zero(x))

    def weigh(self, factors: Array, counts: Array | None = None) -> None:
        """Multiplies the weights by `factors`. Call it before anything is reduced.

        With `counts`, `"mean"` divides by the sum of `weights * counts`.
        """
        self.weights = self._zero(factors if self.weights is None else self.weights * factors)
        self._counts = counts

    def kept_or_all(self) -> Array:
        return jnp.ones_like(self.ones, bool) if self.kept is None else self.kept

    def weights_or_ones(self) -> Array:
        """What multiplies each loss before the sum is divided by `total_weight`."""
        weights = self._nan_where_bad(self.ones if self.weights is None else self.weights)
        return weights if self.weight_scale is None else weights * self.weight_scale

    def reduce(self, losses: Array) -> Array:
        losses = self.mask(losses)
        if self.weights is not None:
            losses = safe_mul(self.weights_or_ones(), losses)
        if self.reduction == "none":
            return losses
        # Dividing first keeps the sum from overflowing where the mean does not.
        return self._sum(losses if self.reduction == "sum" else losses * (1 / self.total_weight))

    def reduce_fused(self, scaled: Callable[[Array], Array]) -> Array:
        """A sum or mean, for a kernel that must know the final scale as it writes the gradient.

        `scaled` takes a scalar, and returns the masked and weighted losses times it, or their sum.
        """
        if self.reduction == "sum":
            return self._sum(scaled(jnp.ones((), self.ones.dtype)))
        # Differentiate 1 / total_weight outside the sum, to avoid 0 · inf.
        total = self.total_weight
        return self._sum(scaled(1 / lax.stop_gradient(total))) * _stop_gradient_ratio(total)

    def reduce_early(self, scaled: Callable[[Array, float], Array]) -> Array:
        """`reduce_fused` for any reduction. `scaled` also takes each loss's likeliest cotangent.

        Unreduced losses are most often averaged next.
        """
        if self.reduction != "none":
            return self.reduce_fused(lambda scale: scaled(scale, 1))
        return scaled(jnp.ones((), self.ones.dtype), 1 / math.prod(static_shape(self.ones)))

    @property
    def total_weight(self) -> Array:
        """What a mean divides by. If nothing counts it is 1, and so the mean is 0."""
        return self._scale_and_total[1]

    @property
    def weight_scale(self) -> Array | None:
        """A power of two on both sides of a weighted mean, which keeps extreme weights in range."""
        is_weighted_mean = self.reduction == "mean" and self.weights is not None
        return self._scale_and_total[0] if is_weighted_mean else None

    @functools.cached_property
    def _scale_and_total(self) -> tuple[Array | None, Array]:
        dtype = self.ones.dtype
        if self.reduction != "mean" or self.weights is None:
            if self.kept is not None:
                return None, jnp.maximum(self._sum(self.kept.astype(dtype)), 1)
            # As a float, the count may pass 2^31, and `jax.export` may leave it symbolic.
            return None, jnp.asarray(
                self.ones.size * float(collectives.count(self._axis_name)), dtype
            )
        weights = self.weights if self._counts is None else self.weights * self._counts
        # The second sum cannot overflow. Both take one pass, where finding the largest weight
        # first would take another.
        step = 2.0 ** (jnp.finfo(dtype).maxexp // 2)
        total, shrunk = self._sum(weights), self._sum(weights / step)
        scale = 1 / power_of_two_near(jnp.abs(total))
        shrunk = block_cse(shrunk)  # Otherwise XLA cancels the two factors of `step`.
        total = jnp.where(jnp.isfinite(total), total * scale, shrunk * (scale * step))
        # A smoothed loss is not 0 where its label weighs 0, but a mean of nothing must be.
        scale_of_nothing = 1 if self._counts is None else 0
        any_counts = collectives.any_across(weights != 0, self._axis_name)
        return jnp.where(any_counts, scale, scale_of_nothing), jnp.where(any_counts, total, 1)

    def _zero(self, x: Array) -> Array:
        return (
            x
            if self.kept is None
            else jnp.where(along_leading_axes(self.kept, x), x, jnp.zeros((), x.dtype))
        )

    def _nan_where_bad(self, x: Array) -> Array:
        if self._bad is None or not jnp.issubdtype(x.dtype, jnp.floating):
            return x
        return nan_where(x, along_leading_axes(self._bad, x))

    def _sum(self, x: Array) -> Array:
        return collectives.sum_across(jnp.sum(x), self._axis_name)


def _ratio_derivative(x: Array) -> Array:
    return -_stop_gradient_ratio(x) / x


@with_derivatives(_ratio_derivative)
def _stop_gradient_ratio(x: Array) -> Array:
    """`stop_gradient(x) / x`, written as the constant 1 so that XLA can drop it."""
    return jnp.ones_like(x)
