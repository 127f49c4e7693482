"""The generalised Jensen-Shannon divergence between a student's distribution and a teacher's.

These take log-probabilities, of whole rows or of parts, and can run in a kernel. A beta that is a
Python number is 0 or 1.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from gpulosses._categorical.softmax import Logits, PerRow
from gpulosses._linear.statistics import LOWEST_EXPONENT

Beta = Array | float


class Sums(NamedTuple):
    """Each one's KL divergence from the mixture, or `None` if the loss does not use it."""

    of_student: Any
    of_teacher: Any


def sums(student: Logits, teacher: Logits, beta: Beta) -> Sums:
    log_m = _log_mixture(student, teacher, beta)
    if isinstance(beta, int | float):
        return Sums(_kl(student, log_m), None) if beta else Sums(None, _kl(teacher, log_m))
    return Sums(_kl(student, log_m), _kl(teacher, log_m))


def loss(sums: Sums, beta: Beta) -> PerRow:
    if isinstance(beta, int | float):
        return sums.of_student if beta else sums.of_teacher
    # At either end the mixture is one of the two, and the other's term counts in full.
    between = beta * sums.of_teacher + (1 - beta) * sums.of_student
    return jnp.where(beta == 0, sums.of_teacher, jnp.where(beta == 1, sums.of_student, between))


def gradient(student: Logits, teacher: Logits, beta: Beta, of_student: Any) -> Logits:
    """In the student's logits. `of_student` is the whole row's, and broadcasts against those."""
    p = jnp.exp(student)
    forward = p - jnp.exp(teacher)
    if of_student is None:
        return forward
    reverse = p * (_log_ratio(student, _log_mixture(student, teacher, beta)) - of_student)
    if isinstance(beta, int | float):
        return reverse
    return jnp.where(beta == 0, forward, reverse * jnp.where(beta == 1, 1, 1 - beta))


def _kl(log_p: Logits, log_m: Logits) -> PerRow:
    """`Σ p log(p / m) - p + m`. The last two add up to 0, and cancel an error in a normaliser."""
    p, ratio = jnp.exp(log_p), _log_ratio(log_p, log_m)
    is_infinite = ratio == jnp.inf  # p may have underflowed, and 0 · inf is NaN.
    terms = p * jnp.where(is_infinite, 0, ratio) + (jnp.exp(log_m) - p)
    return jnp.sum(jnp.where(is_infinite, jnp.inf, terms), axis=-1)


def _log_ratio(log_p: Logits, log_m: Logits) -> Logits:
    """It is 0 where p is, whatever m."""
    is_zero = log_p == -jnp.inf
    return jnp.where(is_zero, 0, log_p) - jnp.where(is_zero, 0, log_m)


def _log_mixture(student: Logits, teacher: Logits, beta: Beta) -> Logits:
    if isinstance(beta, int | float):
        return teacher if beta else student
    is_end = (beta == 0) | (beta == 1)
    share = jnp.where(is_end, 0.5, beta)
    s, t = (jnp.maximum(x, LOWEST_EXPONENT) for x in (student, teacher))
    is_higher = s > t
    top, gap = jnp.where(is_higher, s, t), jnp.where(is_higher, t - s, s - t)
    lower_share = jnp.where(is_higher, share, 1 - share)
    higher_share = jnp.where(is_higher, 1 - share, share)
    between = top + jnp.log(higher_share + lower_share * jnp.exp(gap))
    return jnp.where(is_end, jnp.where(beta == 0, student, teacher), between)
