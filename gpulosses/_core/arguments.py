"""The rules for arguments: which values are accepted, and the dtype they are computed in."""

import math
import operator
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from gpulosses._core import broadcasts
from gpulosses._core.sharding import broadcast_like, spec_of

# These have one entry an example. Other options are often meant for the last axis, of classes.
_PER_EXAMPLE = ("where", "weights", "label_smoothing", "z_loss", "margin", "epsilon")


def as_real_array(name: str, value: ArrayLike) -> Array:
    array = jnp.asarray(without_long_double(value))
    if jnp.iscomplexobj(array):
        raise ValueError(f"`{name}` must be real, but has dtype {array.dtype}.")
    return array


def static_shape(x: Array) -> tuple[int, ...]:
    """For choosing sizes and back ends. A symbolic axis, under `jax.export`, counts as 1,024."""
    return tuple(1024 if jax.export.is_symbolic_dim(length) else length for length in x.shape)


def compute_dtype(*arrays: Array | None) -> np.dtype:
    """The widest float among the arrays, and at least float32. Python numbers do not widen it."""
    given = (x for x in arrays if x is not None)
    floats = [x for x in given if jnp.issubdtype(x.dtype, jnp.floating) and not x.weak_type]
    if not floats:
        return jnp.result_type(float)
    return np.dtype(np.float64 if any(x.dtype == jnp.float64 for x in floats) else np.float32)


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


def as_floats(**named: ArrayLike) -> list[Array]:
    """The inputs in their compute dtype, broadcast to one shape."""
    arrays = {name: as_real_array(name, value) for name, value in named.items()}
    shapes = [array.shape for array in arrays.values()]
    listed = " and ".join(f"`{name}` has shape {x.shape}" for name, x in arrays.items())
    try:
        shape = jnp.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"{listed}, which do not broadcast. Give them one shape.") from None
    if not any(math.prod(x) == math.prod(shape) for x in shapes):
        pairs = (
            f"{listed}, which broadcast to the larger shape {shape} and so pair every entry with "
            "every other. Give them one shape, with `squeeze`, `reshape` or `transpose`. To pair "
            "them on purpose, pass them through `jnp.broadcast_arrays`."
        )
        if len({len(x) for x in shapes if x}) > 1 and math.prod(shape) != 0:
            raise ValueError(pairs)
        broadcasts.warn(pairs)
    for name, array in arrays.items():
        broadcasts.warn_if_ambiguous(name, array.shape, shape)
    dtype = compute_dtype(*arrays.values())
    largest = max(arrays.values(), key=lambda x: (math.prod(static_shape(x)), any(spec_of(x))))
    largest = jnp.broadcast_to(largest, shape)
    return [broadcast_like(array.astype(dtype), largest) for array in arrays.values()]


def as_two_samples(fake: ArrayLike, real: ArrayLike) -> tuple[Array, Array]:
    """Of shapes `(M, *event)` and `(N, *event)`."""
    fake, real = as_real_array("fake", fake), as_real_array("real", real)
    if 0 in (fake.ndim, real.ndim) or fake.shape[1:] != real.shape[1:]:
        raise ValueError(
            f"{shapes_of_samples(fake, real)}, but they must be (M, *event) and (N, *event). Put "
            "all the fakes on one axis, with `fake.reshape(-1, *real.shape[1:])`."
        )
    return unless_empty(fake, real)


def unless_empty(fake: Array, real: Array) -> tuple[Array, Array]:
    if fake.size == 0 or real.size == 0:
        raise ValueError(
            f"{shapes_of_samples(fake, real)}: the sample is empty. Every axis needs at least one "
            "entry."
        )
    return fake, real


def shapes_of_samples(fake: Array, real: Array) -> str:
    return f"`fake` has shape {fake.shape} and `real` has shape {real.shape}"


def check_same_shape(**named: ArrayLike | None) -> None:
    shapes = {name: jnp.asarray(x).shape for name, x in named.items() if x is not None}
    if len(set(shapes.values())) > 1:
        listed = " and ".join(f"`{name}` has shape {shape}" for name, shape in shapes.items())
        raise ValueError(f"{listed}. Give them one shape, with `squeeze` or `reshape`.")


def fit_to(name: str, value: ArrayLike, shape: tuple[int, ...], dtype: Any = None) -> Array:
    """Broadcasts a mask, a weight or an option, which may never enlarge what it applies to."""
    array = _check_fits(name, value, shape)
    return jnp.broadcast_to(array if dtype is None else array.astype(dtype), shape)


def fit_like(array: Array, name: str, value: ArrayLike) -> Array:
    """`fit_to` an array's shape, dtype and sharding."""
    return broadcast_like(_check_fits(name, value, array.shape).astype(array.dtype), array)


def _check_fits(name: str, value: ArrayLike, shape: tuple[int, ...]) -> Array:
    array = as_real_array(name, value)
    if not broadcasts.fits(array.shape, shape):
        raise ValueError(
            f"`{name}` has shape {array.shape}, which does not broadcast to {shape}. Give it that "
            "shape, with 1 for any axis that it does not vary along."
        )
    if name in _PER_EXAMPLE:
        broadcasts.warn_if_ambiguous(name, array.shape, shape)
    return array


def bad_in_mask(where: Array) -> Array | None:
    """The negative and NaN entries, as in an additive mask. `None` if the dtype has none."""
    if jnp.isdtype(where.dtype, ("bool", "unsigned integer")):
        return None
    return ~(where.astype(jnp.float32) >= 0)  # A kernel cannot compare 8-bit integers.


def gradient_floor_for(probabilities: ArrayLike, gradient_floor: ArrayLike | None) -> ArrayLike:
    """The given floor, or one that keeps a gradient finite in its dtype, and its float32 square."""
    if gradient_floor is not None:
        return gradient_floor
    dtype = jnp.asarray(probabilities).dtype
    limits = jnp.finfo(dtype if jnp.issubdtype(dtype, jnp.floating) else jnp.float32)
    return max(1e-12, float(limits.tiny), 2 / float(limits.max))


def as_integers(name: str, value: ArrayLike) -> Array:
    """Class indices as signed integers. A fraction, NaN or overflow becomes one out of range."""
    array = as_real_array(name, value)
    integers = array.astype(int)
    if jnp.isdtype(array.dtype, ("signed integer", "bool")):
        return integers
    is_exact = (integers.astype(array.dtype) == array) & ((integers < 0) == (array < 0))
    return jnp.where(is_exact, integers, jnp.iinfo(integers.dtype).min)


def without_long_double(value: Any) -> Any:
    """Narrows NumPy's long double, the one float width that JAX refuses."""
    is_long = isinstance(value, np.ndarray | np.generic) and value.dtype == np.longdouble
    return value.astype(np.float64) if is_long else value
