"""The few numbers that a row of logits and its label reduce to, and the gradient that they give.

The kernel runs all but `losses` on scalars, so they keep to operations that Pallas has.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from gpulosses._categorical.softmax import PerRow, shift_error
from gpulosses._core.numerics import nan_where
from gpulosses._cross_entropy.reference import Options, combine


class RowPart(NamedTuple):
    """`Statistics` of a part of a row, relative to that part's largest logit.

    `fraction` is its number of classes, or their weight, over the row's number of classes.
    """

    max_logit: PerRow
    sum_exp_others: PerRow
    mean_shifted: PerRow
    fraction: PerRow

    @staticmethod
    def merge(
        parts: Sequence["RowPart"], exp_shifted: Callable[[Array, Array], Array]
    ) -> "RowPart":
        """The parts of a row, as one whole row."""
        top = functools.reduce(jnp.maximum, (part.max_logit for part in parts))
        sums = [part.sum_exp_others * exp_shifted(part.max_logit, top) for part in parts]
        # A part of weight 0 adds 0, even if all its logits are -inf.
        shifts = [jnp.where(part.fraction == 0, 0, shifted(part.max_logit, top)) for part in parts]
        means = [
            x.mean_shifted + x.fraction * shift for x, shift in zip(parts, shifts, strict=True)
        ]
        fractions = [part.fraction for part in parts]
        return RowPart(top, *(functools.reduce(jnp.add, x) for x in (sums, means, fractions)))


class Statistics(NamedTuple):
    """The label is kept out of the sum, so that nothing cancels when it is nearly certain.

    Attributes:
        max_logit: the largest logit.
        label_shifted: the label's logit, less the largest.
        sum_exp_others: the sum of `exp(logit - max_logit)` over the other classes.
        mean_shifted: the mean of `logit - max_logit`, if labels are smoothed. Class weights
            multiply its terms.
        mean_weight: the mean of those weights, or `None`.
    """

    max_logit: PerRow
    label_shifted: PerRow
    sum_exp_others: PerRow
    mean_shifted: PerRow
    mean_weight: PerRow | None

    @staticmethod
    def of(row: RowPart, label_logit: PerRow, has_class_weights: bool) -> "Statistics":
        top = nan_where(row.max_logit, row.max_logit == -jnp.inf)  # No class is possible.
        mean_weight = row.fraction if has_class_weights else None
        return Statistics(
            top, shifted(label_logit, top), row.sum_exp_others, row.mean_shifted, mean_weight
        )

    def losses(self, options: Options, kept: Array) -> tuple[PerRow, Options]:
        """And their derivatives in the options. Both are 0 where not `kept`."""
        max_logit, label, others, mean, mean_weight = self
        log_sum = jnp.where(label == 0, jnp.log1p(others), jnp.log(others + jnp.exp(label)))
        nll = log_sum - label
        if options.soft_cap is not None:
            # A kernel rounds a cap otherwise than XLA, so even the top label's shift may not be 0.
            nll = jnp.where(label > -1, jnp.log1p(others * jnp.exp(-jnp.maximum(label, -1))), nll)
        mean_nll = (log_sum if mean_weight is None else mean_weight * log_sum) - mean
        terms = nll, mean_nll, max_logit + log_sum
        losses, pullback = jax.vjp(functools.partial(combine, *terms), options)
        results = losses, *pullback(jnp.ones_like(losses))
        return jax.tree.map(lambda x: jnp.where(kept, x, 0), results)

    def gradient(
        self, scale: PerRow, options: Options, num_classes: int
    ) -> tuple[PerRow, PerRow, PerRow]:
        """`(factor, offset, at_label)`.

        Off the label, the gradient is `factor * exp_shifted - offset * the class's weight`.
        """
        (smoothing, z_loss, label_weight, *_), exp_label = options, jnp.exp(self.label_shifted)
        total = self.sum_exp_others + exp_label
        factor, offset, at_label = 1 / total, jnp.zeros_like(total), -self.sum_exp_others / total
        if smoothing is not None and (mass := options.smoothing_mass) is not None:
            offset = mass / num_classes
            if label_weight is None or self.mean_weight is None:
                at_label += smoothing - offset
            else:
                on_label, spread = (1 - smoothing) * label_weight, mass * self.mean_weight
                # Each part's own derivative, so that nothing cancels where the label weighs little.
                at_label = on_label * at_label + spread * exp_label * factor - offset * label_weight
                factor *= on_label + spread
        if z_loss is not None:
            z_loss = z_loss if label_weight is None else z_loss * label_weight
            z_term = 2 * z_loss * jnp.where(z_loss == 0, 0, self.max_logit + jnp.log(total)) / total
            factor, at_label = factor + z_term, at_label + z_term * exp_label
        return scale * factor, scale * offset, scale * at_label


def shifted(logit: Array, max_logit: Array) -> Array:
    """`logit - max_logit`, where equal infinities give 0. Its derivative is wrong at a tie."""
    return jnp.where(logit == max_logit, 0, logit - max_logit)


def exp_shifted(logit: Array, max_logit: Array) -> Array:
    """`exp(logit - max_logit)`, as precise as the logit's own dtype needs."""
    wide = logit.astype(max_logit.dtype)
    rough = jnp.exp(shifted(wide, max_logit))
    return rough * (1 + shift_error(wide, max_logit)) if logit.dtype == wide.dtype else rough
