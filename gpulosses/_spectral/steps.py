"""Towards the top singular vectors of a matrix, by classic power iteration."""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Inexact

from gpulosses._core import explanation
from gpulosses._core.collectives import AxisName, sum_across
from gpulosses._core.compat import float_arange, materialize
from gpulosses._core.dispatch import Implementation, Kernel, Need, Op, float32_only
from gpulosses._core.partitioning import Coupling, Split
from gpulosses._spectral.scaling import divide_by_norm, normalize, normalize_any, rescale
from gpulosses._spectral.singular import Singular, multiply

Matrix = Inexact[Array, "m n"]


def top_by_steps(
    num_steps: int, implementation: Implementation, matrix: Matrix, vector: Inexact[Array, " n"]
) -> Singular:
    scaled, scale = rescale(matrix)
    scaled = materialize(scaled)  # XLA would scale it again for every product.
    op = _step_op(scaled, implementation)

    def step(right: Array) -> Array:
        return op(scaled, right)[0]

    def two_steps(_: Array, right: Array) -> Array:
        right = step(step(right))  # A step grows it by at most 32 m n, so three cannot overflow.
        return divide_by_norm(right, jnp.max(jnp.abs(right)))

    start, _ = normalize_any(vector)
    right = start + _nudge(start)
    right = right if num_steps % 2 else step(right)
    right = lax.fori_loop(0, (num_steps - 1) // 2, two_steps, right, unroll=4)
    left, _ = normalize(multiply(scaled, right))
    right, value = normalize(_adjoint_times(scaled, left))
    return Singular(value * scale, left, jnp.where(value > 0, right, start))


def _nudge(like: Array) -> Array:
    """A fixed vector as small as a rounding error, which moves a start out of the null space."""
    pattern = jnp.sin(jnp.square((1 + float_arange(len(like), jnp.float32)) % 1009))
    return (pattern * (float(jnp.finfo(like.dtype).eps) / len(like) ** 0.5)).astype(like.dtype)


def _adjoint_times(matrix: Matrix, left: Inexact[Array, " m"]) -> Inexact[Array, " n"]:
    # Sum a large matrix's columns in two stages. XLA would give a single one too few threads.
    num_groups = math.gcd(len(matrix), 8) if matrix.size > 2**20 else 1
    if num_groups == 1:
        return multiply(left.conj(), matrix).conj()
    terms = (matrix.conj() * left[:, None]).reshape(num_groups, -1, matrix.shape[1])
    return jnp.sum(materialize(jnp.sum(terms, axis=1)), axis=0)


def _step_op(matrix: Matrix, implementation: Implementation) -> Op:
    """From the matrix A and a vector v to `Aᴴ A v`."""

    def in_xla(matrix: Matrix, right: Array) -> list[Array]:
        return [_adjoint_times(matrix, multiply(matrix, right))]

    def in_kernel(matrix: Matrix, right: Array) -> list[Array]:
        from gpulosses._spectral.steps_kernel import gram_times

        return [gram_times(matrix, right)]

    def by_columns(axis_name: AxisName, shard: Matrix, right: Array) -> list[Array]:
        explanation.record("xla", "the kernel needs whole rows, and the columns are sharded")
        is_real = lax.axis_index(axis_name) * len(right) + jnp.arange(len(right)) < matrix.shape[1]
        shard, right = jnp.where(is_real[None], shard, 0), jnp.where(is_real, right, 0)
        return [_adjoint_times(shard, sum_across(multiply(shard, right), axis_name))]

    def wins(shape: tuple[int, ...], _: tuple[int, ...]) -> Need:
        side = 512 if math.prod(shape) >= 2**21 else 768
        return Need(min(shape) >= side, f"XLA is faster below {side} a side, and this is {shape}")

    fits = matrix.shape[1] % 128 == 0 and matrix.shape[1] <= 8192
    otherwise = "the kernel needs the number of columns to be a multiple of 128, up to 8,192"
    needs = [float32_only(matrix), Need(fits, otherwise)]
    kernel = Kernel("power step", in_kernel, [], needs, wins)
    columns = ("columns",)
    split = Split([("rows", *columns), columns], [columns], Coupling("columns", by_columns))
    return Op(in_xla, [kernel], split, implementation)
