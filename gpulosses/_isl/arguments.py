"""The checks on the samples, directions and options that ISL's public functions take."""

import math
import warnings

import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from gpulosses._core.arguments import (
    as_real_array,
    as_two_samples,
    compute_dtype,
    shapes_of_samples,
    static_shape,
    unless_empty,
)
from gpulosses._core.callers import frames_to_user
from gpulosses._core.jit import Range
from gpulosses._core.sharding import gathered, spec_of
from gpulosses._isl.directions import random_directions

# For the exact histogram, whose time grows with K².
_MAX_QUIET_FAKES = 256
_MAX_FAKES = 4096


def paired_samples(fake: ArrayLike, real: ArrayLike) -> tuple[Array, Array]:
    fake, real = as_real_array("fake", fake), as_real_array("real", real)
    if fake.ndim < 2 or fake.shape[:1] + fake.shape[2:] != real.shape:
        raise ValueError(
            f"{shapes_of_samples(fake, real)}, but they must be (N, K, *event) and (N, *event). "
            "Generate N * K fakes and pass `fake.reshape(N, K, *real.shape[1:])`."
        )
    return unless_empty(fake, real)


def scalar_samples(fake: ArrayLike, real: ArrayLike, cure: str) -> tuple[Array, Array]:
    fake, real = as_real_array("fake", fake), as_real_array("real", real)
    if fake.ndim > 2 or real.ndim > 1:
        raise ValueError(
            f"{shapes_of_samples(fake, real)}, but they must be (N, K) and (N,). Squeeze an axis "
            f"of length 1; for vectors or images, {cure}."
        )
    return paired_samples(fake, real)


def check_exact_is_affordable(num_fakes: int) -> None:
    if num_fakes <= _MAX_QUIET_FAKES:
        return
    advice = (
        f"`fake` has K = {num_fakes:,} fakes for each real sample, and the exact histogram's time "
        f"grows with K². It is meant for K up to {_MAX_QUIET_FAKES}, and takes at most "
        f"{_MAX_FAKES:,}. Use `pooled_invariant_statistical_loss`, in which all real samples share "
        "one pool of fakes, or pass fewer."
    )
    if num_fakes > _MAX_FAKES:
        raise ValueError(advice)
    warnings.warn(advice, stacklevel=frames_to_user() + 1)


def pooled_samples(fake: ArrayLike, real: ArrayLike) -> tuple[Array, Array]:
    fake, real = as_two_samples(fake, real)
    check_static(fake=fake, real=real)
    return fake, real


def drawn_or_given(
    fake: Array, real: Array, key: PRNGKeyArray | None, count: int, directions: ArrayLike | None
) -> Array:
    if directions is not None and key is None:
        given = given_directions(directions, real.shape[1:])
        # A device needs all directions for its samples, even if they are sharded parameters.
        return gathered(given) if spec_of(fake)[0] and any(spec_of(given)) else given
    if directions is None and key is not None:
        # Whatever JAX's default dtype is, the samples alone set the dtype of the loss.
        drawn = random_directions(key, count, math.prod(real.shape[1:]))
        return drawn.astype(compute_dtype(fake, real))
    raise ValueError(
        "Pass either `key=jax.random.key(...)`, to draw random directions, or your own "
        f"`directions`. Got {'neither' if key is None else 'both'}."
    )


def unless_scalar(
    fake: Array, real: Array, key: PRNGKeyArray | None, count: int, directions: ArrayLike | None
) -> Array | None:
    """`drawn_or_given`, or `None` if scalar samples come with neither."""
    if key is None and directions is None and real.size == len(real):
        return None
    return drawn_or_given(fake, real, key, count, directions)


def given_directions(directions: ArrayLike, event: tuple[int, ...]) -> Array:
    directions = as_real_array("directions", directions)
    dim = math.prod(event)
    if directions.ndim == 0 or directions.size == 0 or directions.shape[1:] not in (event, (dim,)):
        raise ValueError(
            f"`directions` has shape {directions.shape}, but the samples have event shape "
            f"{event}. Pass one or more directions as rows, in shape (num_directions, {dim})."
        )
    return directions


def check_static(**named: Array) -> None:
    for name, x in named.items():
        if static_shape(x) != x.shape:
            raise ValueError(
                f"`{name}` has the symbolic shape {x.shape}, but the steps that this function "
                "takes depend on the number of samples. Export it with fixed sizes."
            )


def as_positive_scalar(name: str, value: ArrayLike) -> Array:
    array = as_real_array(name, value)
    if array.ndim != 0:
        raise ValueError(f"`{name}` must be a scalar, but has shape {array.shape}.")
    tiny = np.finfo(compute_dtype(array)).tiny  # Devices flush anything smaller to 0.
    Range(f"positive, {tiny:.3g} or more", lambda x: np.greater_equal(x, tiny)).check(name, value)
    return array
