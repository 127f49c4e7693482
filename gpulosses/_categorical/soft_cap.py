"""`cap * tanh(logits / cap)`, which keeps logits between `-cap` and `cap`."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from gpulosses._categorical.softmax import Logits
from gpulosses._core.arguments import as_real_array
from gpulosses._core.autodiff import vary_together, with_derivatives
from gpulosses._core.numerics import polynomial, sigmoid_derivative, zero_where_infinite
from gpulosses._core.sharding import broadcast_like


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
