"""CTC's sum over alignments and its derivative, with as little as possible inside the loops."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from gpulosses._core.autodiff import add_up
from gpulosses._core.compat import custom_jvp
from gpulosses._core.dispatch import Implementation
from gpulosses._core.numerics import divide_or_zero
from gpulosses._ctc import backends
from gpulosses._ctc.states import Jumps, Split, States, shift, sources_of, split, transitions


@functools.partial(custom_jvp, nondiff_argnums=(0,))
def forward_log_probabilities(
    implementation: Implementation,
    start: States,
    jumps: Jumps,
    emissions: States,
    is_padding: Bool[Array, "frames batch 1"],
) -> Split:
    """The log-probability of each state after each frame. Every argument is a logarithm too.

    Args:
        implementation: the user's choice.
        start: before the first frame.
        jumps: the log-weight of reaching each state from one back, and from two back.
        emissions: of each state's class, in each frame.
        is_padding: which frames leave the states as they are.
    """
    return backends.history(implementation, split(start), jumps, emissions, is_padding)


@forward_log_probabilities.defjvp
def _jvp(implementation: Implementation, primals: Any, tangents: Any) -> tuple[Split, Split]:
    """A state's tangent mixes its sources' by their posteriors, which the history gives at once."""
    (start, jumps, _, is_padding), (d_start, d_jumps, d_emissions, _) = primals, tangents
    history = forward_log_probabilities(implementation, *primals)
    before = jax.tree.map(lambda x, xs: jnp.concatenate([x[None], xs[:-1]]), split(start), history)
    _, weights = jax.vmap(lambda x: transitions(sources_of(x), jumps))(before)
    posteriors = [jnp.where(is_padding, int(i == 0), x) for i, x in enumerate(_shares(weights))]
    direct = jnp.where(is_padding, 0, d_emissions)
    direct += posteriors[1] * d_jumps[0][None] + posteriors[2] * d_jumps[1][None]
    first = add_up(x[0] * shift(d_start, i, 0) for i, x in enumerate(posteriors))
    direct += jnp.pad(first[None], ((0, direct.shape[0] - 1), (0, 0), (0, 0)))
    d_history = backends.mixed(implementation, direct, posteriors)
    return history, Split(jnp.zeros_like(history.whole), d_history)


def with_previous_state(states: Split) -> States:
    """The log-probability of being in each state or in the one before it."""
    zeros = jnp.zeros_like(states.whole)
    top, weights = transitions(sources_of(states), (zeros, zeros - jnp.inf))
    total = add_up(weights)
    log_total = jnp.where(total == 0, -jnp.inf, jnp.log(jnp.where(total == 0, 1, total)))
    return top.whole + (top.rest + log_total)


def _shares(weights: list[States]) -> list[States]:
    """Each of three weights over their sum, or 0 if all are 0.

    The largest share is 1 less the others. A GPU's division is not rounded to nearest, and any bias
    in the shares' sum would compound over the frames.
    """
    stay, step, skip = (divide_or_zero(x, add_up(weights)) for x in weights)
    stays = (stay > 0) & (stay >= step) & (stay >= skip)
    steps = (step > stay) & (step >= skip)
    skips = (skip > stay) & (skip > step)
    return [
        jnp.where(stays, 1 - (step + skip), stay),
        jnp.where(steps, 1 - (stay + skip), step),
        jnp.where(skips, 1 - (stay + step), skip),
    ]
