"""Distances from matrix products, and the repair of those that cancellation has spoiled."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from gpulosses._energy.distances import (
    PerPoint,
    Points,
    Sums,
    by_differences,
    in_blocks,
    inverse_root,
)

_PAIRS_PER_BLOCK, _MIN_BLOCK_SIZE = 2**24, 256
# A point may lose this factor of its precision, as a root mean square over the others.
_MAX_CANCELLATION = 16
_POINTS_PER_REPAIR = 256
_multiply = functools.partial(jnp.matmul, precision="highest")

Expand = Callable[["Centred", "Centred", bool], "Expansion"]
Repair = Callable[[Points, Points, Sums, Bool[Array, " count"]], Sums]


class Centred(NamedTuple):
    """Points less the others' mean.

    Attributes:
        norms: their squared lengths.
        places: of each among the others, or -1.
    """

    points: Points
    norms: PerPoint
    places: Int[Array, " count"]


class Expansion(NamedTuple):
    """Sums from `|a - b|² = |a|² + |b|² - 2 a · b`, with w for `1 / |a - b|`.

    Attributes:
        distances: of `|a - b|`.
        risks: of the squared factor by which cancellation magnifies the rounding errors.
        weights: of w.
        moments: of `w b`.
    """

    distances: Array
    risks: Array
    weights: Array | None
    moments: Array | None


def expansion_terms(norms: Array, squares: Array, is_paired: Array) -> list[Array]:
    """Of the first three sums of an `Expansion`, where `norms` is `|a|² + |b|²`."""
    inverses = jnp.where(is_paired, inverse_root(squares), 0)
    return [squares * inverses, jnp.square(norms * inverses * inverses), inverses]


def expand(
    own: Centred,
    others: Centred,
    wants_gradient: bool,
    multiply: Callable[[Array, Array], Array] = _multiply,
) -> Expansion:
    def of_block(own: Centred) -> Expansion:
        norms = own.norms[:, None] + others.norms[None]
        squares = norms - 2 * multiply(own.points, others.points.T)
        terms = expansion_terms(norms, squares, own.places[:, None] != others.places[None])
        distances, risks, weights = (jnp.sum(x, axis=1) for x in terms)
        if not wants_gradient:
            return Expansion(distances, risks, None, None)
        return Expansion(distances, risks, weights, multiply(terms[2], others.points))

    return in_blocks(of_block, max(_PAIRS_PER_BLOCK // len(others.points), _MIN_BLOCK_SIZE), own)


def by_products(
    expand: Expand,
    repair: Repair,
    points: Points,
    others: Points,
    places: Int[Array, " count"],
    wants_gradient: bool,
) -> Sums:
    """A point whose neighbours are too close, for its distance from their mean, is repaired."""
    centre = jnp.mean(others, axis=0, keepdims=True)

    def centred(x: Points, places: Array) -> Centred:
        return Centred(x - centre, jnp.sum(jnp.square(x - centre), axis=1), places)

    own, count = centred(points, places), len(others)
    found = expand(own, centred(others, jnp.arange(count, dtype=jnp.int32)), wants_gradient)
    directions = jax.tree.map(
        lambda w, m: w[:, None] * own.points - m, found.weights, found.moments
    )
    is_doubtful = found.risks > count * float(_MAX_CANCELLATION) ** 2
    return repair(points, others, Sums(found.distances, directions), is_doubtful)


def repair(points: Points, others: Points, sums: Sums, is_doubtful: Bool[Array, " count"]) -> Sums:
    """Does the doubtful points again, a few at a time."""

    def step(state: tuple[Sums, Array]) -> tuple[Sums, Array]:
        sums, is_doubtful = state
        _, picked = lax.top_k(is_doubtful.astype(jnp.float32), min(_POINTS_PER_REPAIR, len(points)))
        exact = by_differences(points[picked], others, sums.directions is not None)
        sums = jax.tree.map(lambda x, new: x.at[picked].set(new), sums, exact)
        return sums, is_doubtful.at[picked].set(False)

    return lax.while_loop(lambda state: jnp.any(state[1]), step, (sums, is_doubtful))[0]
