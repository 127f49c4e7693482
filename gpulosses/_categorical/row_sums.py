"""The few sums that a row of logits and soft labels reduces to, and the results that they give.

Below, y is a label, s is its logit less the largest, and e is `exp(s)`.
The kernels run this, so it keeps to operations that Pallas has.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool

from gpulosses._categorical.softmax import PerRow
from gpulosses._core.numerics import safe_mul

# With lower odds against it, a top class has no tie, and is so likely that `1 - p` would cancel.
LOW_ODDS = 0.5
NUM_TERMS = 6


def is_near_top(e: Array) -> Bool[Array, "*rows classes"]:
    """If the odds are low, this picks the top class alone, however each pass has rounded e."""
    return e > (1 + LOW_ODDS) / 2


class RowGradient(NamedTuple):
    """The gradient is `e (factor - label_factor y) - y`, but `at_top` for a likely top class."""

    factor: PerRow
    label_factor: PerRow | None
    at_top: PerRow
    is_likely: Bool[Array, "*rows"]

    def at(self, y: Array, e: Array) -> Array:
        factor = self.factor if self.label_factor is None else self.factor - self.label_factor * y
        return jnp.where(is_near_top(e) & self.is_likely, self.at_top, e * factor - y)


class RowSums(NamedTuple):
    """Some leave out the top class, so that nothing cancels when it is nearly certain.

    Attributes:
        odds: `(1 - p) / p` for a top class, which is `Σ e - 1`.
        labels: `Σ y`.
        other_labels: `Σ y` over the classes that are not near the top.
        shifts: `Σ y s`.
        products: `Σ y e`, less the labels near the top. Only PolyLoss needs it.
    """

    odds: PerRow
    labels: PerRow
    other_labels: PerRow
    shifts: PerRow
    products: PerRow

    @staticmethod
    def terms(y: Array, s: Array, e: Array) -> list[Array]:
        """What each class adds to the arguments of `of`."""
        is_near = is_near_top(e)
        other_e, other_y = jnp.where(is_near, 0, e), jnp.where(is_near, 0, y)
        shifts = jnp.where(s == 0, 0, y) * jnp.where(y == 0, 0, s)  # Either may be infinite.
        return [e, other_e, y, other_y, shifts, y * jnp.where(is_near, e - 1, e)]

    @staticmethod
    def of(exps: PerRow, other_exps: PerRow, *rest: PerRow) -> "RowSums":
        """`other_exps` need only be right if the odds are low."""
        return RowSums(jnp.where(exps < 1 + LOW_ODDS, other_exps, exps - 1), *rest)

    def loss(self, epsilon: PerRow | None) -> PerRow:
        """`epsilon` is PolyLoss's."""
        loss = safe_mul(jnp.log1p(self.odds), self.labels) - self.shifts
        if epsilon is None:
            return loss
        on_top = (self.labels - self.other_labels) * self.odds
        return loss + epsilon * (self.other_labels + (on_top - self.products) / (1 + self.odds))

    def gradient(self, epsilon: PerRow | None) -> RowGradient:
        top_p, top_labels = 1 / (1 + self.odds), self.labels - self.other_labels
        pull = top_labels * (self.odds * top_p)
        factor, at_top, label_factor = self.labels * top_p, self.other_labels * top_p - pull, None
        if epsilon is not None:
            label_factor = epsilon * top_p
            factor += label_factor * ((top_labels + self.products) * top_p)
            at_top += label_factor * (self.products * top_p - pull)
        return RowGradient(factor, label_factor, at_top, self.odds < LOW_ODDS)
