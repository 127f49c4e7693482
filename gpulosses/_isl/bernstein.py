"""The binomial distribution as a function of its probability: the Bernstein polynomials."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gpulosses._core.autodiff import Formula, with_derivatives_of
from gpulosses._core.compat import custom_jvp, linear_call, materialize
from gpulosses._core.dispatch import Implementation, Kernel, Op, float32_only
from gpulosses._core.partitioning import Split
from gpulosses._isl.sorting import Rows, has_32_bit_offsets

Probabilities = Float[Array, " points"]
PerCount = Float[Array, "directions counts"]

_MIN_TRIALS_TO_FACTOR = 24


@functools.partial(custom_jvp, nondiff_argnums=(0,))
def binomial_pmf(
    trials: int, p: Probabilities, q: Probabilities
) -> Float[Array, "trials+1 points"]:
    """`q` is `1 - p`, passed separately because the subtraction would cancel.

    The whole derivative goes through `p`.
    """
    return _pmf_at(range(trials + 1), trials, p, q)


def _pmf_at(counts: Sequence[int], trials: int, p: Probabilities, q: Probabilities) -> Array:
    successes = materialize(jnp.asarray(counts, p.dtype))  # As in `float_arange`.
    logs = jnp.asarray([math.log(math.comb(trials, count)) for count in counts], p.dtype)[:, None]
    for powers, probability in [(successes, p), (trials - successes, q)]:
        # Keep log 0 finite, so that 0 to the power 0 comes out as 1.
        log = jnp.maximum(jnp.log(probability), jnp.finfo(probability.dtype).min)
        logs += powers[:, None] * log[None]
    return jnp.exp(logs)


@binomial_pmf.defjvp
def _jvp(
    trials: int, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    pmf = binomial_pmf(trials, *primals)
    if trials == 0:
        return pmf, jnp.zeros_like(pmf)
    fewer = jnp.pad(binomial_pmf(trials - 1, *primals), ((1, 1), (0, 0)))
    return pmf, (fewer[:-1] - fewer[1:]) * (trials * tangents[0])[None]


@functools.partial(custom_jvp, nondiff_argnums=(0, 1))
def mean_pmf(trials: int, implementation: Implementation, p: Rows, q: Rows) -> PerCount:
    """For each row, the mean of its points' `binomial_pmf`."""
    return _mixtures(trials, implementation, jnp.ones_like(p[:, :1]), p, q) / p.shape[1]


@mean_pmf.defjvp
def _mean_pmf_jvp(
    trials: int, implementation: Implementation, primals: Any, tangents: Any
) -> tuple[PerCount, PerCount]:
    mixtures = functools.partial(_mixtures, trials - 1, implementation)
    polynomials = functools.partial(_polynomials, implementation)
    fewer = jnp.pad(linear_call(mixtures, polynomials, tangents[0], *primals), ((0, 0), (1, 1)))
    change = (fewer[:, :-1] - fewer[:, 1:]) * (trials / primals[0].shape[1])
    return mean_pmf(trials, implementation, *primals), change


def _mixtures(trials: int, implementation: Implementation, *arrays: Rows) -> PerCount:
    """A row's weights may be one for all of its points."""

    def kernel(*arrays: Rows) -> PerCount:
        from gpulosses._isl.kernels import binomials

        return binomials.mixture(trials, *arrays)

    return _by_rows(functools.partial(mixture, trials), kernel, trials, implementation, *arrays)


def _polynomials(implementation: Implementation, *arrays: Array) -> Rows:
    def kernel(*arrays: Array) -> Rows:
        from gpulosses._isl.kernels import binomials

        return binomials.polynomial(*arrays)

    return _by_rows(polynomial, kernel, arrays[0].shape[1] - 1, implementation, *arrays)


def _by_rows(
    of_row: Formula, run: Formula, trials: int, implementation: Implementation, *arrays: Array
) -> Array:
    needs, axes = [float32_only(arrays[1]), has_32_bit_offsets(arrays[1])], ("directions", None)
    kernel = Kernel("binomial", lambda *x: [run(*x)], [], needs, smem_bytes=8 * trials)
    op = Op(lambda *x: [jax.vmap(of_row)(*x)], [kernel], Split([axes] * 3, [axes]), implementation)
    return op(*arrays)[0]


def mixture(
    trials: int, weights: Float[Array, " points"], p: Probabilities, q: Probabilities
) -> Float[Array, " trials+1"]:
    """The weighted sum of the points' binomial distributions."""

    def direct(weights: Array, p: Array, q: Array) -> Array:
        return jnp.sum(binomial_pmf(trials, p, q) * weights[None], axis=1)

    def factored(weights: Array, p: Array, q: Array) -> Array:
        coarse, fine, ratios = _factors(trials, p, q)
        sums = _product(coarse, (fine * weights[None]).T) * ratios
        return jnp.concatenate([sums[:-1].ravel(), sums[-1, -(trials + 1) % len(fine) :]])

    return _either(trials, direct, factored, weights, p, q)


def polynomial(
    coefficients: Float[Array, " degree+1"], x: Probabilities, rest: Probabilities
) -> Probabilities:
    """In the Bernstein basis, at x, with `rest = 1 - x`."""
    degree = len(coefficients) - 1

    def direct(coefficients: Array, x: Array, rest: Array) -> Array:
        return jnp.sum(coefficients[:, None] * binomial_pmf(degree, x, rest), axis=0)

    def factored(coefficients: Array, x: Array, rest: Array) -> Array:
        coarse, fine, ratios = _factors(degree, x, rest)
        whole, last = jnp.split(coefficients, [ratios[:-1].size])
        table = jnp.concatenate([whole, jnp.pad(last, (len(fine) - len(last), 0))])
        return jnp.sum(fine * _product((table.reshape(ratios.shape) * ratios).T, coarse), axis=0)

    return _either(degree, direct, factored, coefficients, x, rest)


def _either(trials: int, direct: Formula, factored: Formula, *arrays: Array) -> Array:
    if trials < _MIN_TRIALS_TO_FACTOR:
        return direct(*arrays)
    return with_derivatives_of(direct, factored)(*arrays)


def _factors(trials: int, p: Probabilities, q: Probabilities) -> tuple[Array, Array, Array]:
    """`coarse[a] * fine[b] * ratios[a, b]` is the probability of the count b in the run a.

    That takes one exponential for each run of counts, and leaves the rest to a matrix product. The
    last run overlaps the one before it, so as to end at `trials`.
    """
    # The ratios reach C(trials, length - 1), and must leave room in float32's range.
    length = 8 if trials <= 512 else 4
    others = trials + 1 - length
    starts = [min(start, others) for start in range(0, trials + 1, length)]
    row = [math.comb(length - 1, b) for b in range(length)]
    ratios = [
        [math.comb(trials, a + b) / math.comb(others, a) / ways for b, ways in enumerate(row)]
        for a in starts
    ]
    fine = _pmf_at(range(length), length - 1, p, q)
    return _pmf_at(starts, others, p, q), fine, jnp.asarray(ratios, p.dtype)


def _product(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision="highest")
