"""The top singular vectors of a linear function, by the Lanczos method."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PRNGKeyArray, PyTree

from gpulosses._core.callers import frames_to_user
from gpulosses._core.compat import hoist_constants, in_mesh, vary_with
from gpulosses._core.jaxprs import collective_axes
from gpulosses._core.sharding import explicit_mesh, gathered
from gpulosses._spectral.scaling import (
    as_inexact,
    divide_by_norm,
    normalize,
    normalize_any,
    times_real,
)
from gpulosses._spectral.singular import Linear, Singular, adjoint_of, differentiable, multiply
from gpulosses._spectral.squaring import top_by_squaring

DEFAULT_STEPS = 128


def top_by_lanczos(
    function: Callable[[Any], Any], like: PyTree, num_steps: int, key: PRNGKeyArray
) -> Singular:
    """The vectors are flat, and a bias is ignored."""
    zeros, unravel = ravel_pytree(jax.tree.map(jnp.zeros_like, like))

    @jax.default_matmul_precision("highest")
    def flat(x: Array) -> Array:
        image = jax.tree.map(gathered, function(unravel(x.astype(zeros.dtype))))
        return as_inexact(ravel_pytree(image)[0])

    start = jax.random.normal(key, zeros.shape, as_inexact(zeros).dtype)
    image = flat(start)
    start = vary_with(start, image)
    with in_mesh(explicit_mesh(image)):
        _warn_of_collectives(flat, start)
        apply, weights = _linear_part(_batched_like(image, flat), start)

        def find(*arrays: Array) -> Singular:
            return _lanczos(functools.partial(apply, *arrays[:-1]), arrays[-1], num_steps)

        return differentiable(find, apply)(*weights, start)


def _warn_of_collectives(function: Linear, x: Array) -> None:
    """The iteration's inner products see one device's x, and nothing says how the rest relate."""
    if axes := collective_axes(function, x):
        warnings.warn(
            "The norm may be wrong: the function has a collective, such as `psum`, over "
            f"{', '.join(sorted(map(repr, axes)))}, but the norm is taken one shard at a time. "
            "Wrap only the function in `shard_map` or `vmap`, and take its norm outside.",
            stacklevel=1 + frames_to_user(),
        )


def _batched_like(image: Array, function: Linear) -> Linear:
    """Whenever `vmap` batches `image`, it now batches the inputs of `function` and its adjoint.

    On a mesh, JAX cannot transpose a grouped convolution and then batch its weight alone.
    `batched_with` would work too, but its transpose leaves XLA more to run under `vmap`.
    """
    empty = lax.stop_gradient(image[:0].real)

    def batched(x: Array) -> Array:
        return x * jnp.prod(empty).astype(x.dtype)  # An empty product is 1.

    return lambda x: batched(function(batched(x)))


def _linear_part(function: Linear, like: Array) -> Any:
    """Transposing twice drops a bias, and fails for anything else that is not linear."""
    result = jax.eval_shape(function, like)
    try:
        return hoist_constants(adjoint_of(adjoint_of(function, like), result), like)
    except (AssertionError, RuntimeError) as error:
        raise ValueError(
            "`linear_fn` is not linear, or JAX cannot transpose it. For the norm of a Jacobian at "
            "x, pass `jax.linearize(function, x)[1]`."
        ) from error


def _lanczos(linear: Linear, start: Array, num_steps: int) -> Singular:
    """In the real inner product, as a complex map may be linear only over the reals."""
    num_steps = min(num_steps, start.size * (2 if jnp.iscomplexobj(start) else 1))
    start, _ = normalize(start)
    adjoint = adjoint_of(linear, start)
    _, size = normalize_any(linear(start))

    def gram(x: Array) -> Array:
        image = divide_by_norm(linear(x), size)
        return divide_by_norm(adjoint(image), size)

    def step(carry: Any, index: Array) -> Any:
        basis, previous_term, current, largest = carry
        basis = basis.at[index].set(current)
        residual = gram(current) - previous_term
        alpha = jnp.sum(current.conj() * residual).real
        residual -= times_real(current, alpha)
        # Reorthogonalise, as rounding brings back converged directions, whose copies could cancel.
        overlaps = multiply(basis, residual.conj()).real.astype(residual.dtype)
        following, beta = normalize(residual - multiply(overlaps, basis))
        largest = jnp.maximum(largest, alpha)
        is_exhausted = beta <= largest * float(jnp.finfo(beta.dtype).eps)
        following, beta = (jnp.where(is_exhausted, 0, x) for x in (following, beta))
        return (basis, times_real(current, beta), following, largest), (alpha, beta)

    first = lax.full_like(start, 0, shape=(num_steps, start.size)), 0 * start, start, 0 * size
    (basis, *_), (diagonal, off_diagonal) = lax.scan(step, first, jnp.arange(num_steps))
    upper = jnp.diag(off_diagonal[:-1], 1)
    projected = jnp.diag(diagonal) + upper + upper.T
    right, _ = normalize(multiply(top_by_squaring(projected).right.astype(basis.dtype), basis))
    left, value = normalize_any(linear(right))
    # An eigenvalue lies within the residual of the estimate. From a random start it is the top one.
    residual = jnp.linalg.norm(divide_by_norm(adjoint(left), value) - right)
    return Singular(value, left, right, jnp.sqrt(1 + residual))
