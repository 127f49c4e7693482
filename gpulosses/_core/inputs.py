"""The rules for arguments: which values are accepted, and the dtype they are computed in."""

import operator
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike


def as_real_array(name: str, value: ArrayLike) -> Array:
    array = jnp.asarray(value)
    if jnp.iscomplexobj(array):
        raise ValueError(f"`{name}` must be real, but has dtype {array.dtype}.")
    return array


def compute_dtype(*arrays: Array) -> np.dtype:
    """float64 if an array is, and otherwise float32. Python numbers have no say."""
    double = any(x.dtype == jnp.float64 and not jax.typeof(x).weak_type for x in arrays)
    return np.dtype(np.float64 if double else np.float32)


def check_option(name: str, value: Any, options: Collection[str | None]) -> None:
    if not isinstance(value, str | None) or value not in options:
        listed = ", ".join(map(repr, options))
        raise ValueError(f"Unknown {name} {value!r}. Pass one of {listed}.")


def as_count(name: str, value: Any) -> int:
    """A positive size, which fixes a shape and so cannot be traced."""
    if not isinstance(value, int | np.integer) or isinstance(value, bool) or value < 1:
        raise ValueError(
            f"`{name}` must be a positive Python integer (static under `jax.jit`), not {value!r}."
        )
    return operator.index(value)


def as_positive_scalar(name: str, value: ArrayLike) -> Array:
    """Checks the sign of a host value only: reading a device value would stall the GPU."""
    array = as_real_array(name, value)
    if array.ndim != 0:
        raise ValueError(f"`{name}` must be a scalar, but has shape {array.shape}.")
    tiny = np.finfo(compute_dtype(array)).tiny  # Devices flush anything smaller to 0.
    if not isinstance(value, jax.Array) and not np.greater_equal(value, tiny):
        raise ValueError(f"`{name}` must be positive, {tiny:.3g} or more, but is {value}.")
    return array
