"""Euclidean lengths and angles, for vectors of any size.

Scaling by the largest entry takes a pass to find it. To save that pass, each sum is taken at three
fixed scales, as in Blue's algorithm, and one that neither overflowed nor underflowed is kept.
Nothing here is differentiated.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from gpulosses._core.compat import block_cse, materialize
from gpulosses._core.fusion import recomputed
from gpulosses._core.numerics import divide_or_zero, power_of_two_near, row_sum, zero_where_infinite

Vectors = Float[Array, "*batch features"]
PerVector = Float[Array, "*batch 1"]
Exponents = Int[Array, "*batch 1"]


class Length(NamedTuple):
    """The length of x, as that of `x * scale`.

    If x has infinite entries then `scale` is 0, and each of those counts as 1 or -1.
    """

    scale: PerVector
    scaled: PerVector

    @property
    def value(self) -> PerVector:
        return divide_or_zero(self.scaled, self.scale) + jnp.where(self.scale == 0, jnp.inf, 0)

    @property
    def inverse(self) -> PerVector:
        """0 for a zero vector."""
        return jnp.where(self.scaled == 0, 0, divide_or_zero(self.scale, self.scaled))

    def rescale(self, x: Vectors) -> Vectors:
        return _rescale(x, self.scale)

    def direction(self, x: Vectors) -> Vectors:
        return divide_or_zero(self.rescale(x), self.scaled)


class Angle(NamedTuple):
    """Two vectors a and b.

    Attributes:
        cosine: to within the rounding of a sum. It serves derivatives only, and so may be wrong
            where those are 0: if both vectors are infinite, or one is and the other overflows.
        is_close: whether `b - a` is so short that it is the more precise way to compare them.
        projections: `a · (b - a)` and `b · (a - b)`, where `is_close`.
    """

    lengths: tuple[Length, Length]
    cosine: PerVector
    is_close: Bool[Array, "*batch 1"]
    projections: tuple[PerVector, PerVector]


def length_of(x: Vectors, eps: Float[Array, ""] | None = None) -> Length:
    """In two passes, of which the first finds the largest entry. `eps` is added under the root."""
    x = lax.stop_gradient(x)
    largest = jnp.max(jnp.abs(x), axis=-1, keepdims=True, initial=0)
    largest = largest if eps is None else jnp.maximum(largest, jnp.sqrt(eps))
    scale = jnp.where(largest == jnp.inf, 0, 1 / power_of_two_near(largest))
    squares = row_sum(jnp.square(_rescale(x, scale)))
    return Length(scale, jnp.sqrt(squares if eps is None else squares + eps * scale * scale))


def length_in_one_pass(x: Vectors) -> Length:
    return _length(*map(row_sum, _squares(lax.stop_gradient(x))))[0]


def difference(first: Length, second: Length) -> PerVector:
    """It can be finite where the two lengths overflow."""
    common = jnp.minimum(first.scale, second.scale)
    a, b = (x.scaled * divide_or_zero(common, x.scale) for x in (first, second))
    return jnp.where(common == 0, first.value - second.value, divide_or_zero(a - b, common))


def distances_from(a: Vectors, others: Sequence[Vectors], eps: Float[Array, ""]) -> list[Length]:
    """The length of each `a - other`, with `eps` added under the root."""
    a, others, eps = lax.stop_gradient((a, others, eps))
    sums = [[row_sum(_squares(recomputed(a, i + 1) - x)[i]) for i in range(4)] for x in others]
    up, down = (2.0**n for n in _exponents(eps))
    pads = block_cse(eps * up) * up, eps, block_cse(eps * down) * down, 0
    return materialize([_length(*map(jnp.add, each, pads))[0] for each in sums])


def angle_between(a: Vectors, b: Vectors, are_repeated: bool) -> Angle:
    """If both are repeated, as for all pairs, they come from the cache and passes cost little."""
    a, b = lax.stop_gradient((a, b))
    if are_repeated:
        return _angle_in_passes(a, b)
    return lax.platform_dependent(a, b, cuda=_angle_in_one_pass, default=_angle_in_passes)


def _angle_in_passes(a: Vectors, b: Vectors) -> Angle:
    """A CPU takes a pass for each sum, so there the fewest sums are fastest."""
    length_a, length_b = length_of(a), length_of(b)
    cosine = row_sum(length_a.direction(a) * length_b.direction(b))
    return _angle(length_a, length_b, cosine, row_sum(a * (b - a)), row_sum(b * (a - b)))


def _angle_in_one_pass(a: Vectors, b: Vectors) -> Angle:
    x, y = zero_where_infinite(a), zero_where_infinite(b)
    # Terms this large belong to a sum that is not kept, where they would give inf - inf.
    small, *others = map(jnp.multiply, _at_three_scales(x), _at_three_scales(y))
    limit = 2.0 ** (_exponents(a)[0] + 8)
    dots = [jnp.clip(small, -limit, limit), *others, _infinite_part(a) * y + x * _infinite_part(b)]
    terms = [_squares(a), _squares(b), dots, [x * (y - x), y * (x - y)]]
    squares_a, squares_b, dots, (along_a, along_b) = _sum_in_pairs(terms)
    (length_a, exponent_a), (length_b, exponent_b) = _length(*squares_a), _length(*squares_b)

    product, exponent = length_a.scaled * length_b.scaled, exponent_a + exponent_b
    is_infinite = (length_a.scale == 0) | (length_b.scale == 0)
    dot, dot_exponent = _keep(jnp.ldexp(product, -exponent), is_infinite, *dots)
    # Against a zero vector the largest scale is kept, at which the other may have overflowed.
    fraction, size = jnp.frexp(jnp.where(product == 0, 0, dot))
    cosine = jnp.ldexp(divide_or_zero(fraction, product), size + exponent - 2 * dot_exponent)
    return materialize(_angle(length_a, length_b, jnp.clip(cosine, -1, 1), along_a, along_b))


def _angle(
    a: Length, b: Length, cosine: PerVector, along_a: PerVector, along_b: PerVector
) -> Angle:
    # The projections are not scaled. They add up to minus the squared length of the difference.
    limit = 2.0 ** (_exponents(cosine)[0] // 2)
    size = jnp.minimum(a.value, b.value)
    is_close = (1 / limit < size) & (size < limit) & (4 * jnp.abs(along_a + along_b) < size**2)
    is_close &= (a.scale != 0) & (b.scale != 0)
    projections = jnp.where(is_close, along_a, 0), jnp.where(is_close, along_b, 0)
    return Angle((a, b), cosine, is_close, projections)


def _exponents(x: Array) -> tuple[int, int]:
    """Of the scale that keeps every square normal, and of one that keeps every sum finite."""
    largest = jnp.finfo(x.dtype).maxexp
    return largest // 2, -largest * 5 // 8


def _at_three_scales(x: Vectors) -> list[Vectors]:
    # Without `block_cse`, XLA would multiply first and scale afterwards.
    up, down = (block_cse(x * 2.0**n) for n in _exponents(x))
    return [up, x, down]


def _squares(x: Vectors) -> list[Vectors]:
    return [part * part for part in (*_at_three_scales(zero_where_infinite(x)), _infinite_part(x))]


def _length(
    up: PerVector, plain: PerVector, down: PerVector, num_infinite: PerVector
) -> tuple[Length, Exponents]:
    is_infinite = (num_infinite > 0) & ~jnp.isnan(plain)
    square, exponent = _keep(plain, is_infinite, up, plain, down, num_infinite)
    larger, smaller = (jnp.full_like(up, 2.0**n) for n in _exponents(up))
    scale = jnp.where(exponent > 0, larger, jnp.where(exponent < 0, smaller, 1))
    return Length(jnp.where(is_infinite, 0, scale), jnp.sqrt(square)), exponent


def _keep(
    size: PerVector, is_infinite: Array, up: Array, plain: Array, down: Array, infinite: Array
) -> tuple[PerVector, Exponents]:
    """The sum that suits terms of this total size, and the exponent of its factors' scale."""
    positive, negative = _exponents(size)
    is_small, is_large = size < 2.0**-positive, size > 2.0 ** (2 * positive - 8)
    kept = jnp.where(
        is_infinite, infinite, jnp.where(is_small, up, jnp.where(is_large, down, plain))
    )
    exponent = jnp.where(is_small, positive, jnp.where(is_large, negative, 0))
    return kept, jnp.where(is_infinite, 0, exponent).astype(jnp.int32)


def _rescale(x: Vectors, scale: PerVector) -> Vectors:
    return jnp.where(jnp.isinf(x), jnp.clip(x, -1, 1), zero_where_infinite(x) * scale)


def _infinite_part(x: Vectors) -> Vectors:
    return jnp.where(jnp.isinf(x), jnp.clip(x, -1, 1), 0)


def _sum_in_pairs(tree: Any) -> Any:
    """Sums an even number of leaves. One GPU kernel takes only eight sums, real or complex."""
    terms, structure = jax.tree.flatten(tree)
    sums = map(row_sum, map(lax.complex, terms[::2], terms[1::2]))
    return structure.unflatten([part for total in sums for part in (total.real, total.imag)])
