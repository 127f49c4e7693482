"""The norm of a linear function that is known only by what it does."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from gpulosses._core.derivatives import vary_with
from gpulosses._core.inputs import as_count
from gpulosses._core.meshes import gathered, in_mesh_of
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


def operator_norm(
    linear_fn: Callable[[Any], Any],
    example_input: PyTree,
    *,
    key: PRNGKeyArray,
    num_steps: int = DEFAULT_STEPS,
) -> Float[Array, ""]:
    """The largest `|linear_fn(x)| / |x|`, by the Lanczos method, which approaches it from below.

    It is differentiable in the arrays that `linear_fn` holds or closes over.

    Args:
        linear_fn: such as a convolution. A bias is ignored, and a function that JAX cannot
            transpose raises an error. An Equinox module is run in float32 at least.
        example_input: gives x's shape and dtype. An array, a `jax.ShapeDtypeStruct`, or a pytree.
        key: for the starting vector.
        num_steps: each calls the function and its adjoint once, and keeps one x in memory.

    Examples:
        >>> import gpulosses, jax, jax.numpy as jnp
        >>> norm = gpulosses.operator_norm(jnp.diff, jnp.zeros(3), key=jax.random.key(0))
        >>> print(f"{norm**2:.4f}")
        3.0000
    """
    num_steps = as_count("num_steps", num_steps)
    like = jax.eval_shape(lambda x: x, example_input)
    leaves = jax.tree.leaves(like)
    if not all(jnp.issubdtype(x.dtype, jnp.inexact) for x in leaves) or not sum(
        x.size for x in leaves
    ):
        raise ValueError(f"`example_input` must hold real or complex floats, but is {like}.")
    if isinstance(linear_fn, eqx.Module):
        return _module_norm(linear_fn, like, num_steps, key)
    # Traced afresh, as a cache would keep the old values of whatever the function closes over.
    return jax.jit(functools.partial(_norm, linear_fn, like, num_steps))(key)


@eqx.filter_jit
def _module_norm(module: Any, like: PyTree, num_steps: int, key: PRNGKeyArray) -> Array:
    widened = jax.tree.map(lambda x: as_inexact(x) if eqx.is_inexact_array(x) else x, module)
    return _norm(
        widened, jax.eval_shape(lambda x: jax.tree.map(as_inexact, x), like), num_steps, key
    )


def _norm(function: Callable[[Any], Any], like: PyTree, num_steps: int, key: PRNGKeyArray) -> Array:
    zeros, unravel = ravel_pytree(jax.tree.map(jnp.zeros_like, like))

    def flat(x: Array) -> Array:
        image = jax.tree.map(gathered, function(unravel(x.astype(zeros.dtype))))
        return as_inexact(ravel_pytree(image)[0])

    start = jax.random.normal(key, zeros.shape, as_inexact(zeros).dtype)
    image = flat(start)
    start = vary_with(start, image)
    with jax.default_matmul_precision("highest"), in_mesh_of(image):
        traced = _trace_linear_part(flat, start)

    def apply(*arrays: Array) -> Array:
        return jax.core.eval_jaxpr(traced.jaxpr, arrays[:-1], arrays[-1])[0]

    def find(*arrays: Array) -> Singular:
        return _lanczos(functools.partial(apply, *arrays[:-1]), arrays[-1], num_steps)

    weights = list(map(jnp.asarray, traced.consts))
    with in_mesh_of(image):
        return differentiable(find, apply)(*weights, start).value


def _trace_linear_part(function: Linear, like: Array) -> Any:
    """Transposing twice drops a bias, and fails for anything else that is not linear."""
    result = jax.eval_shape(function, like)
    try:
        return jax.make_jaxpr(adjoint_of(adjoint_of(function, like), result))(like)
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
        basis, behind, current, largest = carry
        basis = basis.at[index].set(current)
        rest = gram(current) - behind
        along = jnp.sum(current.conj() * rest).real
        rest -= times_real(current, along)
        # Rounding brings back directions that have converged, and their copies could cancel.
        overlaps = multiply(basis, rest.conj()).real.astype(rest.dtype)
        following, across = normalize(rest - multiply(overlaps, basis))
        largest = jnp.maximum(largest, along)
        is_exhausted = across <= largest * float(jnp.finfo(across.dtype).eps)
        following, across = (
            jnp.where(is_exhausted, 0, following),
            jnp.where(is_exhausted, 0, across),
        )
        return (basis, times_real(current, across), following, largest), (along, across)

    first = lax.full_like(start, 0, shape=(num_steps, start.size)), 0 * start, start, 0 * size
    (basis, *_), (diagonal, beside) = lax.scan(step, first, jnp.arange(num_steps))
    projected = jnp.diag(diagonal) + jnp.diag(beside[:-1], 1) + jnp.diag(beside[:-1], -1)
    right, _ = normalize(multiply(top_by_squaring(projected).right.astype(basis.dtype), basis))
    left, value = normalize_any(linear(right))
    return Singular(value, left, right)
