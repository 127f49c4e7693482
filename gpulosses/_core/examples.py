"""`where`, `weights`, `reduction` and `axis_name`, for losses with one value an example."""

import math
from collections.abc import Callable
from typing import Literal

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from gpulosses._core import devices
from gpulosses._core.derivatives import with_slopes
from gpulosses._core.inputs import check_option, fit, like
from gpulosses._core.numerics import times

Reduction = Literal["none", "mean", "sum"]
REDUCTIONS = ("none", "mean", "sum")


class Examples:
    """Which examples count, and how much.

    Pass inputs through `hide` and their losses through `reduce`. Hiding the inputs is what keeps a
    masked NaN out of the gradient. Only the type of `template` matters, which is the losses'.
    """

    def __init__(
        self,
        template: Array,
        where: ArrayLike | None,
        weights: ArrayLike | None,
        reduction: Reduction,
        axis_name: devices.AxisName = None,
    ) -> None:
        shape, dtype = template.shape, template.dtype
        check_option("reduction", reduction, REDUCTIONS)
        if reduction == "none" and axis_name is not None:
            raise ValueError(
                f"`axis_name={axis_name!r}` names devices to reduce over, but the losses are not "
                'reduced. Pass `reduction="mean"` or `"sum"`.'
            )
        if math.prod(shape) == 0:
            raise ValueError(
                f"The sample is empty: its examples have shape {shape}. To leave examples out, "
                "keep them and pass `where`."
            )
        self._shape, self._dtype, self._reduction = shape, dtype, reduction
        self._axis_name, self.ones = axis_name, like(template, "ones", jnp.ones((), dtype))
        self._where = None if where is None else fit("where", where, shape, bool)
        self.weights = None if weights is None else self.hide(like(template, "weights", weights))

    def hide(self, x: Array, fill: int = 0) -> Array:
        """Puts `fill` for masked examples in an array whose leading axes are the examples'."""
        if self._where is None:
            return x
        where = jnp.expand_dims(self._where, range(len(self._shape), x.ndim))
        return jnp.where(where, x, jnp.full((), fill, x.dtype))

    def apply(self, formula: Callable[..., Array], *inputs: Array) -> Array:
        return self.reduce(formula(*map(self.hide, inputs)))

    def reduce(self, losses: Array) -> Array:
        losses = self.hide(losses)
        if self.weights is not None:
            losses = times(self.weights, losses)
        if self._reduction == "none":
            return losses
        # Dividing first keeps the sum from overflowing where the mean does not.
        return self._sum(losses if self._reduction == "sum" else losses * (1 / self.total_weight()))

    def reduce_with(self, scaled_sum: Callable[[Array], Array]) -> Array:
        """A sum or mean, by a function that sums the losses times the scales that it is given."""
        weights = self.ones if self.weights is None else self.weights
        return self.reduce_with_one_scale(lambda scale: scaled_sum(weights * scale))

    def reduce_with_one_scale(self, scaled_sum: Callable[[Array], Array]) -> Array:
        """`reduce_with`, for a function that applies the weights itself, and takes one scale."""
        if self._reduction == "sum":
            return self._sum(scaled_sum(jnp.ones((), self._dtype)))
        # The divisor's derivative goes round the sum. Through it, 0 could meet an infinite loss.
        total = self.total_weight()
        return self._sum(scaled_sum(1 / lax.stop_gradient(total))) * _fixed_over_moving(total)

    def total_weight(self) -> Array:
        """What a mean divides by. If nothing counts it is 1, and so the mean is 0."""
        if self.weights is not None:
            any_counts = devices.any_across(self.weights != 0, self._axis_name)
            return jnp.where(any_counts, self._sum(self.weights), 1)
        if self._where is not None:
            return jnp.maximum(self._sum(self._where.astype(self._dtype)), 1)
        count = math.prod(self._shape) * devices.count(self._axis_name)
        return jnp.asarray(float(count), self._dtype)

    def _sum(self, x: Array) -> Array:
        return devices.sum_across(jnp.sum(x), self._axis_name)


def _ratio_slope(x: Array) -> Array:
    return -_fixed_over_moving(x) / x


@with_slopes(_ratio_slope)
def _fixed_over_moving(x: Array) -> Array:
    """`stop_gradient(x) / x`, as a constant that XLA can drop."""
    return jnp.ones_like(x)
