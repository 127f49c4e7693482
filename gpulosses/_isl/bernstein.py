"""The binomial law as a function of its chance: the Bernstein polynomials."""

import functools
import math

import jax.numpy as jnp
from jaxtyping import Array, Float

from gpulosses._core.derivatives import custom_jvp
from gpulosses._core.numerics import counting

Chances = Float[Array, " points"]


@functools.partial(custom_jvp, nondiff_argnums=(0,))
def binomial_law(trials: int, happens: Chances, fails: Chances) -> Float[Array, "trials+1 points"]:
    """`fails` is `1 - happens`, given apart as the subtraction would cancel. It gets no slope."""
    counts = counting(trials + 1, happens.dtype)
    log_ways = [math.log(math.comb(trials, count)) for count in range(trials + 1)]
    logs = jnp.asarray(log_ways, happens.dtype)[:, None]
    for powers, chance in [(counts, happens), (trials - counts, fails)]:
        # A finite logarithm of 0, so that its power 0 is 1.
        log = jnp.maximum(jnp.log(chance), jnp.finfo(chance.dtype).min)
        logs += powers[:, None] * log[None]
    return jnp.exp(logs)


@binomial_law.defjvp
def _jvp(
    trials: int, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    law = binomial_law(trials, *primals)
    if trials == 0:
        return law, jnp.zeros_like(law)
    fewer = jnp.pad(binomial_law(trials - 1, *primals), ((1, 1), (0, 0)))
    return law, (fewer[:-1] - fewer[1:]) * (trials * tangents[0])[None]


def polynomial(coefficients: Float[Array, " degree+1"], x: Chances, rest: Chances) -> Chances:
    """In the Bernstein basis, at x, with `rest = 1 - x`."""
    return jnp.sum(coefficients[:, None] * binomial_law(len(coefficients) - 1, x, rest), axis=0)
