"""How one real sample spreads over the bins, and the derivative of that, in plain JAX.

Fakes or bins are on the first axis of every array, then directions, then samples.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

PerFake = Float[Array, "K directions N"]
PerBin = Float[Array, "K+1 directions N"]
Polynomials = Float[Array, "count coefficients directions N"]


@jax.custom_jvp
def sides(gaps: PerFake, temperatures: Float[Array, " directions"]) -> tuple[PerFake, PerFake]:
    """The chances that a fake is below and above. Neither is `1 - other`, which would cancel."""
    odds = jnp.exp(-jnp.abs(gaps) / temperatures[None, :, None])
    likely = 1 / (1 + odds)
    unlikely = odds * likely
    return jnp.where(gaps < 0, likely, unlikely), jnp.where(gaps < 0, unlikely, likely)


@sides.defjvp
def _sides_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[tuple[PerFake, PerFake], tuple[PerFake, PerFake]]:
    (gaps, temperatures), (d_gaps, d_temperatures) = primals, tangents
    below, above = sides(gaps, temperatures)
    slope = below * above / temperatures[None, :, None]
    d_above = slope * d_gaps - (slope * gaps) * (d_temperatures / temperatures)[None, :, None]
    return (below, above), (-d_above, d_above)


def weights(below: PerFake, above: PerFake, rbf_width: float | None) -> PerBin:
    if rbf_width is not None:
        return jnp.exp(-jnp.square(_offsets_from_bins(below) / rbf_width) / 2)
    return _product_tree(below, above)[-1][0]


def slopes(
    gaps: PerFake,
    temperatures: Float[Array, " directions"],
    cotangent: Float[Array, "directions K+1"],
    *,
    rbf_width: float | None,
) -> PerFake:
    """The derivative of `Σ cotangent · weights` in the projected gaps."""
    below, above = sides(gaps, temperatures)
    per_bin = cotangent.T[:, :, None]
    if rbf_width is not None:
        d_weights = -_offsets_from_bins(below) / rbf_width**2 * weights(below, above, rbf_width)
        d_below = jnp.sum(per_bin * d_weights, axis=0, keepdims=True)
    else:
        # A fake that moves below raises the rank by one, from wherever the others put it.
        d_below = _leave_one_out(jnp.diff(per_bin, axis=0), _product_tree(below, above))
    return -d_below * (below * above) / temperatures[None, :, None]


def _offsets_from_bins(below: PerFake) -> PerBin:
    ranks = jnp.sum(below, axis=0, keepdims=True)
    return ranks - jnp.arange(len(below) + 1, dtype=below.dtype)[:, None, None]


def _product_tree(below: PerFake, above: PerFake) -> list[Polynomials]:
    """Multiplies the polynomials `above + below · t` in pairs, level by level, down to one.

    Its coefficients are the Poisson-binomial law. Every term is positive, so even the rarest rank
    keeps its relative precision.
    """
    levels = [jnp.stack([above, below], axis=1)]
    while len(levels[-1]) > 1:
        left, right = _halves(levels[-1])
        size = min(2 * left.shape[1] - 1, len(below) + 1)
        terms = [left[:, i, None] * _shift(right, i, size) for i in range(left.shape[1])]
        levels.append(sum(terms[1:], terms[0]))
    return levels


def _leave_one_out(per_rank: Float[Array, "K directions 1"], tree: list[Polynomials]) -> PerFake:
    """For each fake, the mean of `per_rank` at the rank that all the other fakes give.

    Going down the tree, each node averages its parent's values over its sibling's law.
    """
    values = per_rank[None]
    for level in reversed(tree[:-1]):
        left, right = _halves(level)
        size = level.shape[1] - 1
        windows = [_shift(values, -i, size) for i in range(size + 1)]
        halves = []
        for sibling in (right, left):
            terms = [sibling[:, i, None] * window for i, window in enumerate(windows)]
            halves.append(sum(terms[1:], terms[0]))
        values = jnp.concatenate(halves)[: len(level)]
    return values[:, 0]


def _halves(level: Polynomials) -> tuple[Polynomials, Polynomials]:
    """An odd one out is paired with the polynomial 1."""
    if len(level) % 2:
        level = jnp.concatenate([level, jnp.zeros_like(level[:1]).at[:, 0].set(1)])
    return level[: len(level) // 2], level[len(level) // 2 :]


def _shift(polynomials: Polynomials, power: int, size: int) -> Polynomials:
    """Multiplies by `t ** power` and keeps the coefficients from 0 to `size - 1`."""
    unchanged, shifted = (0, 0, 0), (power, size - polynomials.shape[1] - power, 0)
    zero = jnp.zeros((), polynomials.dtype)
    return lax.pad(polynomials, zero, (unchanged, shifted, unchanged, unchanged))
