"""CTC's sum over alignments, with as little as possible left inside the loop over frames.

State 2 n is the blank before label n, and state 2 n + 1 is that label. A frame reaches a state from
itself, from the one before, or from the one before that.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from gpulosses._core.derivatives import custom_jvp
from gpulosses._core.numerics import divide_or_zero

States = Float[Array, "*frames batch states"]
Jumps = tuple[States, States]

# On a GPU, a turn of a loop costs more launches than a frame does.
_UNROLL = 8


@custom_jvp
def forward_log_probabilities(
    start: States, jumps: Jumps, emissions: States, is_padding: Bool[Array, "frames batch 1"]
) -> States:
    """Of each state after each frame. Every argument is a logarithm too.

    Args:
        start: before the first frame.
        jumps: what it costs to reach each state from one back, and from two back.
        emissions: of each state's class, in each frame.
        is_padding: which frames leave the states as they are.
    """

    def step(states: States, frame: Any) -> States:
        emission, is_padding = frame
        top, odds = _arrivals(states, jumps)
        return jnp.where(is_padding, states, emission + (top + jnp.log(sum(odds))))

    return _history(step, start, (emissions, is_padding))


@forward_log_probabilities.defjvp
def _jvp(primals: Any, tangents: Any) -> tuple[States, States]:
    """Each way of arriving has its share, which the history gives for all frames at once."""
    (start, jumps, _, is_padding), (d_start, d_jumps, d_emissions, _) = primals, tangents
    history = forward_log_probabilities(*primals)
    before = jnp.concatenate([start[None], history[:-1]])
    _, odds = jax.vmap(_arrivals, (0, None))(before, jumps)
    total = sum(odds[1:], odds[0])
    shares = [
        jnp.where(is_padding, int(i == 0), divide_or_zero(x, total)) for i, x in enumerate(odds)
    ]
    direct = jnp.where(is_padding, 0, d_emissions)
    direct += shares[1] * d_jumps[0][None] + shares[2] * d_jumps[1][None]

    def step(d_states: States, frame: Any) -> States:
        direct, shares = frame
        return direct + sum(share * _shift(d_states, i, 0) for i, share in enumerate(shares))

    return history, _history(step, d_start, (direct, shares))


def _arrivals(states: States, jumps: Jumps) -> tuple[States, list[States]]:
    """The likeliest way into each state, and the odds of all three against it."""
    ways = [states, *(_shift(states, i, -jnp.inf) + jump for i, jump in enumerate(jumps, 1))]
    top = lax.stop_gradient(functools.reduce(jnp.maximum, ways))
    top = jnp.maximum(top, jnp.finfo(top.dtype).min)  # There may be no way.
    return top, [jnp.exp(way - top) for way in ways]


def _shift(states: States, count: int, fill: float) -> States:
    return lax.pad(states, jnp.asarray(fill, states.dtype), [(0, 0, 0), (count, -count, 0)])


def _history(step: Callable[[States, Any], States], start: States, frames: Any) -> States:
    def advance(states: States, frame: Any) -> tuple[States, States]:
        # XLA would work out each unrolled frame afresh from the first.
        states = lax.optimization_barrier(step(states, frame))
        return states, states

    def loop(unroll: int) -> Callable[[], States]:
        return lambda: lax.scan(advance, start, frames, unroll=unroll)[1]

    return lax.platform_dependent(cpu=loop(1), default=loop(_UNROLL))
