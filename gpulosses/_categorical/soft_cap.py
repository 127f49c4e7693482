"""`cap * tanh(logits / cap)`, which keeps logits between `-cap` and `cap`."""

import math

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from gpulosses._categorical.softmax import Logits
from gpulosses._core.arguments import as_real_array
from gpulosses._core.autodiff import vary_together, with_derivatives
from gpulosses._core.numerics import polynomial, sigmoid_derivative, zero_where_infinite
from gpulosses._core.sharding import broadcast_like

MAX_LOW_CAP = 64


def as_scalar_option(name: str, value: ArrayLike | None, dtype: jnp.dtype) -> Array | None:
    if value is None:
        return None
    array = as_real_array(name, value)
    if array.size != 1:
        raise ValueError(f"`{name}` must be one number, but has shape {array.shape}.")
    return array.reshape(()).astype(dtype)


def soft_capped(logits: Logits, cap: Array) -> Logits:
    """An infinite cap changes nothing."""
    logits, cap = vary_together((logits, cap))
    return _capped(logits, broadcast_like(cap, logits))


def soft_cap_derivative(logits: Logits, cap: Array) -> Logits:
    """In the logits. `1 - tanh²` would cancel where they are far beyond the cap."""
    return 4 * sigmoid_derivative(2 * _ratio(logits, cap))


def capped_in_a_kernel(x: Array, cap: Array, is_low: bool = False) -> tuple[Array, Array]:
    """And the derivative, in few float32 steps. The GPU's own `tanh` has only 11 bits.

    The short form is off by about `1e-7 * cap`, so it is for a cap that `is_low`.
    """
    cap, rate = jnp.minimum(cap, 1e30), 2 * math.log2(math.e)
    power = x * (rate / cap)
    gap = 1 / (1 + jnp.exp2(power))  # This is half of 1 - tanh(x / cap).
    capped, derivative = cap - (2 * cap) * gap, gap * (4 - 4 * gap)
    if is_low:
        return capped, derivative
    square = power * power  # Up to x = cap / 16, two terms of the series are within 2e-6.
    series = x * (1 - square * (1 / (3 * rate**2)))
    return jnp.where(square < (rate / 16) ** 2, series, capped), derivative


def _ratio(logits: Logits, cap: Array) -> Logits:
    return jnp.where(jnp.isinf(cap), 0, logits) / cap


def _derivative_in_cap(logits: Logits, cap: Array) -> Logits:
    ratio = _ratio(logits, cap)
    closed = jnp.tanh(ratio) - zero_where_infinite(ratio) * soft_cap_derivative(logits, cap)
    # That cancels near 0, so there the series takes over.
    is_small = jnp.abs(ratio) < float(jnp.finfo(ratio.dtype).eps) ** (1 / 8)
    u = jnp.where(is_small, ratio, 0)
    return jnp.where(is_small, u**3 * polynomial([2 / 3, -8 / 15, 34 / 105], u * u), closed)


@with_derivatives(soft_cap_derivative, _derivative_in_cap)
def _capped(logits: Logits, cap: Array) -> Logits:
    ratio = _ratio(logits, cap)
    # Below this, `tanh` changes no digit, and the ratio may have underflowed.
    is_small = jnp.abs(ratio) < float(jnp.finfo(ratio.dtype).eps)
    return jnp.where(is_small, logits, zero_where_infinite(cap) * jnp.tanh(ratio))
