"""Bounds on ISL's gaps between fake and real samples, on which its two back ends must agree."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array


def stand_in_for_infinity(dtype: Any) -> Any:
    return jnp.finfo(dtype).max / 4


def finite(x: Array) -> Array:
    """Infinities become huge numbers, so that a zero weight or slope times them is 0."""
    huge = stand_in_for_infinity(x.dtype)
    return jnp.clip(x, -huge, huge)


def least_counted_as_infinite(dtype: Any) -> Any:
    """Well below the stand-in, which a projection can shrink."""
    return jnp.finfo(dtype).max / 2**28
