"""The generalised Jensen-Shannon divergence between a student's distribution and a teacher's."""

import jax.numpy as jnp
from jaxtyping import Array

from gpulosses._categorical.softmax import Logits, PerRow
from gpulosses._core import collectives
from gpulosses._core.compat import block_cse
from gpulosses._linear.statistics import LOWEST_EXPONENT


def divergence(
    student: Logits, teacher: Logits, beta: Array | float, axis_name: collectives.AxisName
) -> tuple[PerRow, Logits]:
    """From log-probabilities to each row's loss, and its gradient in the student's logits.

    A `beta` that is a Python number must be 0 or 1.
    """

    def kl(log_p: Logits, log_m: Logits) -> PerRow:
        return collectives.sum_across(jnp.sum(_kl_terms(log_p, log_m), axis=-1), axis_name)

    def reverse_gradient(student: Logits, log_m: Logits, loss: PerRow) -> Logits:
        return jnp.exp(student) * (_log_ratio(student, log_m) - loss[..., None])

    if isinstance(beta, int | float):
        if beta == 0:
            return kl(teacher, student), jnp.exp(student) - jnp.exp(teacher)
        loss = kl(student, teacher)
        return loss, reverse_gradient(student, teacher, loss)
    log_m = _log_mixture(student, teacher, beta)
    of_student, of_teacher = kl(student, log_m), kl(teacher, log_m)
    # At either end the mixture is one of the two, and the other's term counts in full.
    between = beta * of_teacher + (1 - beta) * of_student
    loss = jnp.where(beta == 0, of_teacher, jnp.where(beta == 1, of_student, between))
    student, teacher = block_cse(student), block_cse(teacher)  # Or XLA would store the mixture.
    gradient = reverse_gradient(student, _log_mixture(student, teacher, beta), of_student)
    gradient *= jnp.where(beta == 1, 1, 1 - beta)
    return loss, jnp.where(beta == 0, jnp.exp(student) - jnp.exp(teacher), gradient)


def _kl_terms(log_p: Logits, log_m: Logits) -> Logits:
    """`p log(p / m) - p + m`. The last two sum to 0, and cancel any error in the normalisers."""
    p, ratio = jnp.exp(log_p), _log_ratio(log_p, log_m)
    is_infinite = jnp.isinf(ratio)  # p may have underflowed, and 0 · inf is NaN.
    terms = p * jnp.where(is_infinite, 0, ratio) + (jnp.exp(log_m) - p)
    return jnp.where(is_infinite, jnp.inf, terms)


def _log_ratio(log_p: Logits, log_m: Logits) -> Logits:
    """It is 0 where p is, whatever m."""
    is_zero = log_p == -jnp.inf
    return jnp.where(is_zero, 0, log_p) - jnp.where(is_zero, 0, log_m)


def _log_mixture(student: Logits, teacher: Logits, beta: Array) -> Logits:
    is_end = (beta == 0) | (beta == 1)
    share = jnp.where(is_end, 0.5, beta)
    # Where both are impossible, any finite pair will do: only `exp` of the result is used.
    are_zero = (student == -jnp.inf) & (teacher == -jnp.inf)
    s, t = (jnp.where(are_zero, LOWEST_EXPONENT, x) for x in (student, teacher))
    is_higher = s > t
    top, gap = jnp.where(is_higher, s, t), jnp.where(is_higher, t - s, s - t)
    lower_share = jnp.where(is_higher, share, 1 - share)
    higher_share = jnp.where(is_higher, 1 - share, share)
    between = top + jnp.log(higher_share + lower_share * jnp.exp(gap))
    return jnp.where(is_end, jnp.where(beta == 0, student, teacher), between)
