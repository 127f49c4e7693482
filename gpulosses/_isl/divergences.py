"""Distances of a rank histogram from the uniform one."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float

Divergence = Callable[[Float[Array, " bins"]], Float[Array, ""]]


def _l2(histogram: Float[Array, " bins"]) -> Float[Array, ""]:
    return jnp.sum(jnp.square(histogram - 1 / histogram.size))


def _l1(histogram: Float[Array, " bins"]) -> Float[Array, ""]:
    excess = histogram - 1 / histogram.size
    return jnp.sum(excess * jnp.sign(excess))  # Unlike `abs`, this has slope 0 at 0.


def _kl(histogram: Float[Array, " bins"]) -> Float[Array, ""]:
    return jnp.mean(_relative_entropy(_ratio_to_uniform(histogram)))


def _js(histogram: Float[Array, " bins"]) -> Float[Array, ""]:
    ratio = _ratio_to_uniform(histogram)
    return jnp.mean(_relative_entropy(ratio) / 2 - _relative_entropy((ratio + 1) / 2))


def _hellinger(histogram: Float[Array, " bins"]) -> Float[Array, ""]:
    return jnp.mean(jnp.square(jnp.sqrt(_ratio_to_uniform(histogram)) - 1)) / 2


def _ratio_to_uniform(histogram: Float[Array, " bins"]) -> Float[Array, " bins"]:
    """Floored, as `log` and `sqrt` have infinite slope at an empty bin, where the loss has not.

    The floor's square is still a normal number, which keeps second derivatives finite too.
    """
    floor = 4 * float(jnp.finfo(histogram.dtype).tiny) ** 0.5
    return jnp.maximum(histogram * histogram.size, floor)


def _relative_entropy(ratio: Float[Array, " bins"]) -> Float[Array, " bins"]:
    # The linear term sums to 0 over bins. With it, the bins do not cancel each other.
    return ratio * jnp.log(ratio) - (ratio - 1)


DIVERGENCES: dict[str, Divergence] = {
    "l2": _l2,
    "l1": _l1,
    "kl": _kl,
    "js": _js,
    "hellinger": _hellinger,
}
