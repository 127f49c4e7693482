"""CTC's states, and their transitions in one frame.

State 2 n is the blank before label n, and state 2 n + 1 is that label. A frame reaches a state from
itself, from the one before, or from the one before that.

Log-probabilities fall with every frame, and the gradient depends on their differences, which one
float would round away in a long sequence. So each is kept as a whole number and a small remainder.
Unlike subtracting each frame's largest state, that needs no reduction inside the loop, and it keeps
the states precise that are far below the largest.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from gpulosses._core.autodiff import add_up

States = Float[Array, "*frames batch states"]
Jumps = Sequence[States]


class Split(NamedTuple):
    """The log-probabilities `whole + rest`.

    Attributes:
        whole: finite whole numbers, whose differences are exact. They have no derivative.
        rest: about 1 in size, or -inf for a state that cannot be reached.
    """

    whole: States
    rest: States


def split(x: States) -> Split:
    whole = _whole(x)
    return Split(whole, x - whole)


def unreachable(dtype: Any) -> tuple[float, float]:
    """The two parts of log 0."""
    return float(jnp.finfo(dtype).min), -jnp.inf


def sources_of(states: Split) -> list[Split]:
    """Each state itself, the one before it, and the one before that."""
    fills = unreachable(states.whole.dtype)
    return [Split(*map(shift, states, (i, i), fills)) for i in range(3)]


def transitions(sources: Sequence[Split], jumps: Jumps) -> tuple[Split, list[States]]:
    """The log-probability of the best transition into each state, and all three relative to it."""
    pairs = list(zip(sources, (0, *jumps), strict=True))
    base = lax.stop_gradient(functools.reduce(jnp.maximum, (x.whole + jump for x, jump in pairs)))
    paths = [((x.whole - base) + jump) + x.rest for x, jump in pairs]
    top = lax.stop_gradient(functools.reduce(jnp.maximum, paths))
    top = jnp.maximum(top, jnp.finfo(top.dtype).min)  # A state may be unreachable.
    return Split(base, top), [jnp.exp(path - top) for path in paths]


def advance(sources: Sequence[Split], jumps: Jumps, emission: States) -> Split:
    """By one frame. It is elementwise, and the kernel runs it too."""
    top, weights = transitions(sources, jumps)
    whole = _whole(top.whole + emission + top.rest)
    return Split(whole, ((top.whole - whole) + emission) + (top.rest + jnp.log(add_up(weights))))


def shift(states: States, count: int, fill: float) -> States:
    return lax.pad(states, jnp.asarray(fill, states.dtype), [(0, 0, 0), (count, -count, 0)])


def _whole(x: States) -> States:
    return jnp.maximum(jnp.floor(lax.stop_gradient(x) + 0.5), jnp.finfo(x.dtype).min)
