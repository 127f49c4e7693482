"""The score as a sum of terms that cannot cancel, and its derivatives.

With r the signed ranks, `Σ_ij |x_i - x_j| = 2 Σ_i r_i x_i`. The r add up to 0, so x may be measured
from the observation y. With D the number of members that each is paired with, the score is then

    Σ_i n_i (x_i - y) / (M D),  where  n_i = D sign(x_i - y) - r_i.

Each n_i is a whole number that is 0 or has the sign of `x_i - y`. It is also piecewise constant, so
`n_i / (M D)` is the derivative in x_i.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from gpulosses._core.autodiff import add_up, perturbed
from gpulosses._core.compat import custom_jvp
from gpulosses._core.numerics import row_sum
from gpulosses._crps.ranks import signed_ranks

Ensemble = Float[Array, "*batch members"]
PerExample = Float[Array, "*batch"]


class Terms(NamedTuple):
    """For each member: its share of the score, its n, and `sign(x - y)`."""

    share: Array
    coefficient: Array
    side: Array


def sign_of_difference(x: Array, y: Array) -> Array:
    """By comparisons, as the difference of equal infinities would be NaN."""
    return (x > y).astype(x.dtype) - (x < y).astype(x.dtype)


def terms(x: Array, y: Array, ranks: Array, num_members: Any, num_partners: Any) -> Terms:
    """It is elementwise, and the kernel runs it too."""
    side = sign_of_difference(x, y)
    coefficient = num_partners * side - ranks
    half_error = 0.5 * x - 0.5 * y  # The whole could overflow.
    # The fair score ignores how far out the outermost member is, even at infinity.
    half_error = jnp.where((coefficient == 0) & (half_error == half_error), 0, half_error)
    share = coefficient * (2 / (num_members * num_partners)) * half_error
    return Terms(share, coefficient, side)


@functools.partial(custom_jvp, nondiff_argnums=(0,))
def scores(fair: bool, x: Ensemble, y: PerExample) -> PerExample:
    return _with_derivatives(fair, x, y)[0]


def _with_derivatives(fair: bool, x: Ensemble, y: PerExample) -> tuple[PerExample, Ensemble, Array]:
    num_members = jnp.asarray(x.shape[-1], x.dtype)  # `jax.export` may leave it symbolic.
    num_partners = num_members - int(fair)
    ranks = signed_ranks(x).astype(x.dtype)
    share, coefficient, side = terms(x, y[..., None], ranks, num_members, num_partners)
    score = row_sum(share)
    one_or_nan = jnp.where(jnp.isnan(score), score, 1)
    d_x = coefficient * (one_or_nan / (num_members * num_partners))
    d_y = -row_sum(side) * (one_or_nan / num_members)
    return score[..., 0], d_x, d_y[..., 0]


def _scores_jvp(fair: bool, primals: Any, tangents: Any) -> tuple[PerExample, PerExample]:
    # The score is piecewise linear, so its derivatives have none of their own.
    score, d_x, d_y = _with_derivatives(fair, *map(lax.stop_gradient, primals))
    changes = (
        jnp.sum(d_x * tangent, axis=-1) if i == 0 else d_y * tangent
        for i, tangent in perturbed(tangents).items()
    )
    return _known_scores(fair, *primals, score), add_up(changes)


@functools.partial(custom_jvp, nondiff_argnums=(0,))
def _known_scores(fair: bool, x: Ensemble, y: PerExample, score: PerExample) -> PerExample:
    """`scores`, without ranking the members a second time. XLA does not merge two sorts."""
    return score


scores.defjvp(_scores_jvp, symbolic_zeros=True)
_known_scores.defjvp(lambda fair, x, dx: _scores_jvp(fair, x[:2], dx[:2]), symbolic_zeros=True)
