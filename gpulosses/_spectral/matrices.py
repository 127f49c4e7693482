"""The public functions of matrices."""

import functools
from collections.abc import Callable
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Inexact

from gpulosses._core.arguments import as_count
from gpulosses._core.compat import vary_with
from gpulosses._core.dispatch import Implementation
from gpulosses._core.jit import compiled
from gpulosses._core.sharding import partitioned_by_xla, spec_of
from gpulosses._spectral.scaling import as_inexact, divide_by_norm, rescale
from gpulosses._spectral.singular import Singular, differentiable
from gpulosses._spectral.squaring import top_by_squaring
from gpulosses._spectral.steps import top_by_steps

Norms = Float[Array, "*batch"]


@overload
def spectral_norm(
    matrix: ArrayLike, *, return_bounds: Literal[False] = ..., implementation: Implementation = ...
) -> Norms: ...
@overload
def spectral_norm(
    matrix: ArrayLike, *, return_bounds: Literal[True], implementation: Implementation = ...
) -> tuple[Norms, Norms, Norms]: ...
@compiled("return_bounds")
def spectral_norm(
    matrix: ArrayLike, *, return_bounds: bool = False, implementation: Implementation = None
) -> Norms | tuple[Norms, Norms, Norms]:
    """The largest singular value of a matrix.

    It is the largest `|matrix @ x| / |x|`, to a relative error of 1e-5 however close the other
    singular values are. In float32 it takes up to a million steps of power iteration, as 20
    squarings, and it needs no key or state. The gradient is `u vᵀ`, from the top singular vectors.

    Args:
        matrix: real or complex, of shape `(..., m, n)`. Leading axes are a batch.
        return_bounds: whether to return two bounds as well, between which the true norm lies.
        implementation: `"mosaic"` (GPU kernel), `"xla"` (plain JAX), or `None` for the faster.

    Returns:
        The norm, of shape `(...)`, or `(norm, lower, upper)` with `return_bounds`.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> matrix = jnp.array([[3.0, 0.0], [4.0, 5.0]])
        >>> print(f"{gpulosses.spectral_norm(matrix) ** 2:.2f}")
        45.00
    """
    matrix = _as_matrices(matrix)
    top = _for_each(functools.partial(_top, implementation), matrix)
    if not return_bounds:
        return top.value
    # Widen the bounds to cover rounding. Tensor cores round a sum down once for every 16 terms.
    terms = max(matrix.shape[-2:]) * (2 if jnp.iscomplexobj(matrix) else 1)
    margin = float(jnp.finfo(matrix.dtype).eps) * (48 + terms / 16)
    return (
        top.value,
        top.value * (1 - margin),
        top.value * jnp.maximum(top.bound_ratio, 1) * (1 + margin),
    )


@compiled()
def spectral_normalize(
    matrix: ArrayLike, *, implementation: Implementation = None
) -> Inexact[Array, "*batch m n"]:
    """Scales a matrix so that its largest singular value is 1.

    The result is `matrix / spectral_norm(matrix)`. A matrix of zeros is divided by 1, so that it
    can be trained.

    It is not for a convolution's kernel, which it would read as a batch of matrices. Wrap the layer
    in `nn.RunningSpectralNorm`, or divide the kernel by `convolution_norm_bound`.

    Args:
        matrix: real or complex, of shape `(..., m, n)`. Leading axes are a batch.
        implementation: `"mosaic"` (GPU kernel), `"xla"` (plain JAX), or `None` for the faster.

    Returns:
        The scaled matrix, in the same shape.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> normalized = gpulosses.spectral_normalize(jnp.array([[4.0, 0.0], [0.0, 1.0]]))
        >>> print(*(f"{entry:.3f}" for entry in jnp.diag(normalized)))
        1.000 0.250

    References:
        Miyato, Kataoka, Koyama and Yoshida, *Spectral Normalization for Generative Adversarial
        Networks*, 2018. <https://arxiv.org/abs/1802.05957>
    """

    def normalized(matrix: Array) -> Array:
        scaled, _ = rescale(matrix)
        return divide_by_norm(scaled, _top(implementation, scaled).value)

    return _for_each(normalized, _as_matrices(matrix), gives_matrices=True)


@compiled("num_steps")
def power_iteration(
    matrix: ArrayLike,
    vector: ArrayLike,
    *,
    num_steps: int = 10,
    implementation: Implementation = None,
) -> tuple[Norms, Inexact[Array, "*batch n"]]:
    """Estimates the largest singular value from a vector that you carry between calls.

    Each step replaces v with `Aᴴ A v`, normalised. The estimate is a lower bound, and can be
    several per cent short: prefer `spectral_norm`. The derivatives are those of the true norm, at
    the current vectors, and are 0 in `vector`.

    Args:
        matrix: A, real or complex, of shape `(..., m, n)`. Leading axes are a batch.
        vector: v, of shape `(..., n)` and any norm: random at first, and then the last result.
        num_steps: how many times to multiply by the matrix and by its adjoint.
        implementation: `"mosaic"` (GPU kernel), `"xla"` (plain JAX), or `None` for the faster.

    Returns:
        estimate: of the norm, of shape `(...)`.
        vector: for the next call. If the matrix is zero or has a NaN, it keeps its direction.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> matrix, vector = jnp.array([[4.0, 0.0], [0.0, 1.0]]), jnp.ones(2)
        >>> estimate, vector = gpulosses.power_iteration(matrix, vector)
        >>> print(f"{estimate:.3f}")
        4.000

    References:
        Miyato, Kataoka, Koyama and Yoshida, *Spectral Normalization for Generative Adversarial
        Networks*, 2018. <https://arxiv.org/abs/1802.05957>
    """
    matrix, vector = _as_matrices(matrix), as_inexact(vector)
    expected = (*matrix.shape[:-2], matrix.shape[-1])
    if vector.shape != expected:
        raise ValueError(
            f"`vector` has shape {vector.shape}, but `matrix` has shape {matrix.shape}. Give it "
            f"shape {expected}."
        )
    if jnp.iscomplexobj(vector) and not jnp.iscomplexobj(matrix):
        raise ValueError(f"`matrix` is real, so `vector` must be too, not {vector.dtype}.")
    num_steps = as_count("num_steps", num_steps)
    iterate = differentiable(functools.partial(top_by_steps, num_steps, implementation))
    top = _for_each(iterate, matrix, vary_with(vector.astype(matrix.dtype), matrix))
    return top.value, top.right


def _as_matrices(matrix: ArrayLike) -> Array:
    array = as_inexact(matrix)
    if array.ndim < 2 or 0 in array.shape[-2:]:
        raise ValueError(
            f"`matrix` has shape {array.shape}, but must be (..., m, n), with m and n at least 1."
        )
    return array


def _for_each(
    function: Callable[..., Any], matrix: Array, *vectors: Array, gives_matrices: bool = False
) -> Any:
    batch, spec = matrix.shape[:-2], spec_of(matrix)

    def mapped(*arrays: Array) -> Any:
        """One `vmap` for all batch axes, as a kernel has room for only one."""
        flat = (lax.collapse(x, 0, len(batch)) for x in arrays)
        return jax.tree.map(lambda x: x.reshape(batch + x.shape[1:]), jax.vmap(function)(*flat))

    result_spec = jax.P(*(spec if gives_matrices else spec[:-2]))
    return partitioned_by_xla(mapped if batch else function, result_spec, matrix, *vectors)


def _top(implementation: Implementation, matrix: Array) -> Singular:
    return differentiable(lambda matrix, _: top_by_squaring(matrix, implementation))(matrix, None)
