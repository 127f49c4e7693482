"""Towards the top singular vectors of a matrix, by classic power iteration."""

import importlib
import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Inexact

from gpulosses._core.dispatch import Implementation, Twins
from gpulosses._core.numerics import counting
from gpulosses._spectral.scaling import divide_by_norm, normalize, normalize_any, rescale
from gpulosses._spectral.singular import Singular, multiply

Matrix = Inexact[Array, "m n"]


def top_by_steps(
    num_steps: int, implementation: Implementation, matrix: Matrix, vector: Inexact[Array, " n"]
) -> Singular:
    scaled, unit = rescale(matrix)
    scaled = lax.optimization_barrier(scaled)  # XLA would scale it again for every product.
    twins = Twins(
        kernel=_step_in_kernel,
        reference=lambda matrix, right: (_adjoint_times(matrix, multiply(matrix, right)),),
        implementation=implementation,
        limitation=_kernel_limitation(matrix),
        kernel_is_faster=min(matrix.shape) >= 2048,
    )

    def step(right: Array) -> Array:
        return twins(scaled, right)[0]

    def two_steps(_: Array, right: Array) -> Array:
        right = step(step(right))  # A step grows it by at most 32 m n, so three cannot overflow.
        return divide_by_norm(right, jnp.max(jnp.abs(right)))

    start, _ = normalize_any(vector)
    right = start + _nudge(start)
    right = right if num_steps % 2 else step(right)
    right = lax.fori_loop(0, (num_steps - 1) // 2, two_steps, right, unroll=4)
    left, _ = normalize(multiply(scaled, right))
    right, value = normalize(_adjoint_times(scaled, left))
    return Singular(value * unit, left, jnp.where(value > 0, right, start))


def _nudge(like: Array) -> Array:
    """A fixed vector the size of rounding, without which a start in the null space stays there."""
    pattern = jnp.sin(jnp.square((1 + counting(len(like), jnp.float32)) % 1009))
    return (pattern * (float(jnp.finfo(like.dtype).eps) / len(like) ** 0.5)).astype(like.dtype)


def _adjoint_times(matrix: Matrix, left: Inexact[Array, " m"]) -> Inexact[Array, " n"]:
    # XLA would give a large sum of columns too few threads.
    num_groups = math.gcd(len(matrix), 8) if matrix.size > 2**20 else 1
    if num_groups == 1:
        return multiply(left.conj(), matrix).conj()
    terms = (matrix.conj() * left[:, None]).reshape(num_groups, -1, matrix.shape[1])
    return jnp.sum(lax.optimization_barrier(jnp.sum(terms, axis=1)), axis=0)


def _step_in_kernel(matrix: Matrix, right: Array) -> tuple[Array]:
    return (importlib.import_module("gpulosses._kernels.power_step").gram_times(matrix, right),)


def _kernel_limitation(matrix: Matrix) -> str | None:
    if matrix.dtype != jnp.float32:
        return f"the kernel computes in float32, and the matrix needs {matrix.dtype}"
    if matrix.shape[1] % 128 or matrix.shape[1] > 8192:
        return "the kernel needs the number of columns to be a multiple of 128, up to 8,192"
    return None
