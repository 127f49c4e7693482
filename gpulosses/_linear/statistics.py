"""What a row of logits reduces to: its label's log-probability, its entropy and its logsumexp."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from gpulosses._categorical.softmax import Logits, PerRow, at_label
from gpulosses._core import collectives
from gpulosses._core.autodiff import straight_through
from gpulosses._core.numerics import nan_where
from gpulosses._cross_entropy.statistics import shifted

NO_CLASS = 2**31 - 1
LOWEST_EXPONENT = -1000.0  # Its `exp` is 0, and unlike -inf it can be multiplied by that.


class Summary(NamedTuple):
    """The logsumexp is `top + log_sum`. Apart, they keep a `log p` near 0 precise."""

    top: PerRow
    log_sum: PerRow
    log_prob: PerRow
    entropy: PerRow
    argmax: Int[Array, "*rows"]

    @staticmethod
    def of(
        top: PerRow, argmax: Array, others: PerRow, weighted: PerRow, label: PerRow
    ) -> "Summary":
        """With s a logit less the top one: the other classes' sums of `exp(s)` and of `s exp(s)`,
        and the label's s."""
        log_sum = jnp.log1p(others)
        entropy = log_sum - weighted / (1 + others)
        argmax = jnp.where(jnp.isnan(log_sum), -1, argmax)
        return Summary(top, log_sum, label - log_sum, entropy, argmax)

    def log_p(self, logits: Logits) -> Logits:
        return below(logits, self.top[..., None]) - self.log_sum[..., None]


class Coefficients(NamedTuple):
    """The gradient in a logit is `p (constant + slope log p)`, and in the label's `at_label`."""

    constant: PerRow
    slope: PerRow
    at_label: PerRow

    @staticmethod
    def of(row: Summary, d_log_prob: PerRow, d_entropy: PerRow, d_lse: PerRow) -> "Coefficients":
        log_prob, shared = (
            jnp.maximum(row.log_prob, LOWEST_EXPONENT),
            d_lse - d_entropy * row.entropy,
        )
        own = jnp.exp(log_prob) * (shared - d_entropy * log_prob)
        return Coefficients(shared - d_log_prob, -d_entropy, own - d_log_prob * jnp.expm1(log_prob))


def summarize(logits: Logits, labels: Any, axis_name: collectives.AxisName) -> Summary:
    """In plain JAX, with precise derivatives of every order. `labels` may be `None`."""
    columns, fixed = columns_of(logits, axis_name), lax.stop_gradient(logits)
    own_top = jnp.max(fixed, axis=-1)
    top = collectives.max_across(own_top, axis_name)
    top = nan_where(top, top == -jnp.inf)  # No class is possible.
    first = jnp.argmax(fixed, axis=-1).astype(jnp.int32) + _offset(logits, axis_name)
    argmax = collectives.min_across(jnp.where(own_top == top, first, NO_CLASS), axis_name)
    is_top = columns == argmax[..., None]

    def total(x: PerRow) -> PerRow:
        return collectives.sum_across(x, axis_name)

    top = straight_through(total(at_label(is_top, logits)), top)
    s = below(logits, top[..., None])
    bounded = jnp.maximum(s, LOWEST_EXPONENT)
    exps = jnp.where(is_top, 0, jnp.exp(bounded))
    label = jnp.zeros_like(top)
    if labels is not None:
        label = total(at_label((columns == labels[..., None]) & ~is_top, s))
    others, weighted = (total(jnp.sum(x, axis=-1)) for x in (exps, exps * bounded))
    return Summary.of(top, argmax, others, weighted, label)


def below(logits: Logits, top: Array) -> Logits:
    """`logits - top`, where equal infinities give 0."""
    return straight_through(logits - top, shifted(logits, top))


def columns_of(logits: Logits, axis_name: collectives.AxisName) -> Int[Array, "*rows classes"]:
    """Each entry's index in the whole vocabulary."""
    local = lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
    return local + _offset(logits, axis_name)


def _offset(logits: Logits, axis_name: collectives.AxisName) -> Array | int:
    return collectives.index(axis_name) * logits.shape[-1]
