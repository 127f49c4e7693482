"""The four numbers to which a row of logits and its label come down, and what follows from them.

Kernels run these on scalars, so they keep to operations that Pallas has.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

PerRow = Float[Array, "*rows"]


class Slopes(NamedTuple):
    """The gradient is `at_label` there, and `factor exp(logit - largest) - offset` elsewhere."""

    factor: PerRow
    offset: PerRow
    at_label: PerRow


class Partial(NamedTuple):
    """`Statistics` of a `fraction` of a row, relative to that part's largest logit."""

    largest: PerRow
    rivals: PerRow
    mean_gap: PerRow
    fraction: PerRow

    @staticmethod
    def merge(parts: Sequence["Partial"], odds: Callable[[Array, Array], Array]) -> "Partial":
        """The parts of a row, as one whole row."""
        largest = functools.reduce(jnp.maximum, (part.largest for part in parts))
        rivals = [part.rivals * odds(part.largest, largest) for part in parts]
        gaps = [part.mean_gap + part.fraction * gap(part.largest, largest) for part in parts]
        totals = (functools.reduce(jnp.add, terms) for terms in (rivals, gaps))
        return Partial(largest, *totals, fraction=jnp.ones_like(largest))


class Statistics(NamedTuple):
    """The label is kept out of the sum, so that nothing cancels when it is nearly certain.

    Attributes:
        largest: the largest logit.
        label_gap: the label's logit, less the largest.
        rivals: the sum of `exp(logit - largest)` over the other classes.
        mean_gap: the mean of `logit - largest`, if labels are smoothed.
    """

    largest: PerRow
    label_gap: PerRow
    rivals: PerRow
    mean_gap: PerRow

    @staticmethod
    def of(row: Partial, label_logit: PerRow) -> "Statistics":
        largest = jnp.where(row.largest == -jnp.inf, jnp.nan, row.largest)  # No class is possible.
        return Statistics(largest, gap(label_logit, largest), row.rivals, row.mean_gap)

    def slopes(
        self, scale: PerRow, smoothing: PerRow | None, z_loss: PerRow | None, num_classes: int
    ) -> Slopes:
        label_odds = jnp.exp(self.label_gap)
        total = self.rivals + label_odds
        factor, offset, at_label = 1 / total, jnp.zeros_like(total), -self.rivals / total
        if smoothing is not None:
            offset = smoothing / num_classes
            at_label += smoothing - offset
        if z_loss is not None:
            pull = 2 * z_loss * jnp.where(z_loss == 0, 0, self.largest + jnp.log(total)) / total
            factor, at_label = factor + pull, at_label + pull * label_odds
        return Slopes(scale * factor, scale * offset, scale * at_label)


def gap(logit: Array, largest: Array) -> Array:
    """`logit - largest`, where infinities tie. Not for differentiating."""
    return jnp.where(logit == largest, 0, logit - largest)


def odds(logit: Array, largest: Array) -> Array:
    """`exp(logit - largest)`, as precise as the logit's own dtype needs."""
    wide = logit.astype(largest.dtype)
    rough = jnp.exp(gap(wide, largest))
    return rough * (1 + rounding_of_gap(wide, largest)) if logit.dtype == wide.dtype else rough


def rounding_of_gap(logit: Array, largest: Array) -> Array:
    """What rounding takes from `logit - largest`, which `exp` would magnify up to 88 times."""
    difference = logit - largest
    recovered = difference + largest
    lost = (logit - recovered) - (largest + (difference - recovered))
    return jnp.where(jnp.abs(lost) < 1, lost, 0)
