"""Towards the top singular vectors of a matrix, by classic power iteration."""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Inexact

from gpulosses._core import collectives, explanation
from gpulosses._core.arguments import static_shape
from gpulosses._core.compat import materialize
from gpulosses._core.dispatch import Implementation, Kernel, Need, Op, float32_only
from gpulosses._core.partitioning import Coupling, MeshAxes, Split
from gpulosses._spectral.scaling import (
    divide_by_norm,
    divide_by_scale,
    largest_part,
    normalize,
    normalize_any,
    rescale,
    scale_of,
)
from gpulosses._spectral.singular import Linear, Singular, multiply

Matrix = Inexact[Array, "m n"]
Vector = Inexact[Array, " n"]

_MAX_COLUMNS = 8192  # The kernel keeps three rows in registers.
_MIN_STEPS_TO_TRANSPOSE = 2  # The first and the last half step are left to XLA.


def top_by_steps(
    num_steps: int, implementation: Implementation, matrix: Matrix, vector: Vector
) -> Singular:
    def in_kernel(matrix: Matrix, vector: Vector) -> list[Array]:
        from gpulosses._spectral.steps_kernel import iterate

        return iterate(num_steps, matrix, vector)

    on_shards = functools.partial(_on_shards, num_steps, implementation, matrix.shape)
    axes = "rows", "columns"
    split = Split([axes, (None,)], [(), ("rows",), (None,)], Coupling(axes, on_shards))
    kernels = [_transposing_kernel(num_steps, matrix), _kernel(in_kernel, matrix)]
    op = Op(functools.partial(_in_xla, num_steps), kernels, split, implementation)
    return Singular(*op(matrix, vector))


def nudged(start: Vector) -> Vector:
    """Adds a fixed vector a few rounding errors long, which moves it out of the null space."""
    # Multiples of the golden ratio, modulo 1, are far apart. So rounding keeps them distinct.
    bits = (lax.iota(jnp.uint32, len(start)) + 1) * np.uint32(0x9E3779B1)
    fractions = (bits >> 8).astype(start.real.dtype) * 2.0**-24
    size = 16 * float(jnp.finfo(start.dtype).eps) / len(start) ** 0.5
    # They are also nearly in arithmetic progression, which a stencil could cancel, unless bent.
    return start + ((fractions * (1 + fractions) - 1) * size).astype(start.dtype)


def fits_indices(shape: tuple[int, ...], *_: tuple[int, ...]) -> Need:
    fits = math.prod(shape) <= 2**32 and shape[0] < 2**31
    return Need(fits, "the kernel takes up to 2^32 entries, in under 2^31 rows")


def _kernel(run: Callable[..., list[Array]], matrix: Matrix) -> Kernel:
    too_wide = f"the kernel takes up to {_MAX_COLUMNS:,} columns"
    needs = [float32_only(matrix), Need(static_shape(matrix)[1] <= _MAX_COLUMNS, too_wide)]
    # For many vectors and one matrix, XLA has matrix products.
    return Kernel("power step", run, [], needs, fits_indices, lambda axis, _: axis is not None)


def _transposing_kernel(num_steps: int, matrix: Matrix) -> Kernel:
    """For rows too long for the kernel. It steps the left vector, on a transposed copy."""

    def run(matrix: Matrix, vector: Vector) -> list[Array]:
        from gpulosses._spectral.steps_kernel import gram_times

        (scaled, scale), (start, _) = rescale(matrix), normalize_any(vector)
        # Unless it is flattened, XLA keeps the old layout and so makes a second copy.
        transposed = materialize(scaled.T.ravel()).reshape(scaled.T.shape)
        left, _ = normalize(_adjoint_times(transposed, nudged(start)))
        left, _ = normalize(_repeat(num_steps - 1, functools.partial(gram_times, transposed), left))
        return _results(left, multiply(transposed, left), scale, start)

    rows, columns = static_shape(matrix)
    is_wide = rows <= _MAX_COLUMNS < columns and num_steps >= _MIN_STEPS_TO_TRANSPOSE
    needs = [
        float32_only(matrix),
        Need(is_wide, "a transposed copy would not pay"),
        fits_indices((columns, rows)),
    ]
    return _kernel(run, matrix)._replace(name="transposed power step", needs=needs)


def _in_xla(num_steps: int, matrix: Matrix, vector: Vector) -> list[Array]:
    scaled, scale = rescale(matrix)
    start, _ = normalize_any(vector)
    right = _repeat(num_steps - 1, functools.partial(_gram_times, scaled), nudged(start))
    left, _ = normalize(multiply(scaled, right))
    return _results(left, _adjoint_times(scaled, left), scale, start)


def _results(left: Array, adjoint_times_left: Vector, scale: Array, start: Vector) -> list[Array]:
    right, value = normalize(adjoint_times_left)
    return [value * scale, left, jnp.where(value > 0, right, start)]


def _on_shards(
    num_steps: int,
    implementation: Implementation,
    shape: tuple[int, ...],
    axes: tuple[MeshAxes, MeshAxes],
    shard: Matrix,
    vector: Vector,
) -> list[Array]:
    """As `_in_xla`. Each device has a part of the matrix and of `left`, and all of `right`."""
    rows, columns = (x or None for x in axes)
    everywhere, length = (*axes[0], *axes[1]), shape[1]
    for axis, along in enumerate((rows, columns)):
        place = lax.broadcasted_iota(jnp.int32, shard.shape, axis)
        is_real = collectives.index(along) * shard.shape[axis] + place < shape[axis]
        shard = jnp.where(is_real, shard, 0)
    scale = scale_of(lax.pmax(largest_part(shard), everywhere))
    scaled = divide_by_scale(shard, scale)

    def times(right: Vector) -> Array:
        padded = jnp.pad(right, (0, collectives.count(columns) * shard.shape[1] - length))
        own = collectives.own_part(padded, columns)
        return collectives.sum_across(multiply(scaled, own), columns)

    def adjoint_times(left: Array) -> Vector:
        own = collectives.sum_across(_adjoint_times(scaled, left), rows)
        return collectives.from_parts(own, columns)[:length]

    def step(right: Vector) -> Vector:
        if columns is None:
            return lax.psum(_gram_op(scaled, implementation)(scaled, right)[0], rows)
        explanation.record("xla", "the kernel needs whole rows, and the columns are sharded")
        return adjoint_times(times(right))

    if num_steps == 1:
        explanation.record("xla", "on a sharded matrix, the last step has no kernel")
    start, _ = normalize_any(vector)
    left = times(_repeat(num_steps - 1, step, nudged(start)))
    left = divide_by_norm(left, jnp.sqrt(collectives.sum_across(jnp.sum(left * left), rows)))
    return _results(left, adjoint_times(left), scale, start)


def _repeat(count: int, step: Linear, right: Vector) -> Vector:
    def two_steps(_: Array, right: Vector) -> Vector:
        right = step(step(right))  # A step grows it by at most 32 m n, so three cannot overflow.
        return divide_by_norm(right, jnp.max(jnp.abs(right)))

    return lax.fori_loop(0, count // 2, two_steps, step(right) if count % 2 else right, unroll=4)


def _gram_op(scaled: Matrix, implementation: Implementation) -> Op:
    """`_gram_times` on one device."""

    def in_kernel(scaled: Matrix, right: Vector) -> list[Array]:
        from gpulosses._spectral.steps_kernel import gram_times

        return [gram_times(scaled, right)]

    split = Split([(None, None), (None,)], [(None,)])
    return Op(lambda *x: [_gram_times(*x)], [_kernel(in_kernel, scaled)], split, implementation)


def _gram_times(matrix: Matrix, right: Vector) -> Vector:
    return _adjoint_times(matrix, multiply(matrix, right))


def _adjoint_times(matrix: Matrix, left: Inexact[Array, " m"]) -> Vector:
    # Sum a large matrix's columns in two stages. XLA would give a single one too few threads.
    num_groups = math.gcd(len(matrix), 8) if matrix.size > 2**20 else 1
    if num_groups == 1:
        return multiply(left.conj(), matrix).conj()
    terms = (matrix.conj() * left[:, None]).reshape(num_groups, -1, matrix.shape[1])
    return jnp.sum(materialize(jnp.sum(terms, axis=1)), axis=0)
