"""The top singular vectors of a matrix, by squaring its Gram matrix: k squarings are 2^k steps."""

import functools
import importlib
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Inexact

from gpulosses._core.dispatch import Implementation, Twins
from gpulosses._core.numerics import divide_or_zero
from gpulosses._spectral.scaling import normalize, rescale
from gpulosses._spectral.singular import Singular, multiply

Square = Float[Array, "n n"]

# After k squarings, the norm is at most n^(2^-(k + 1)) times the estimate.
_MOST_SQUARINGS = {"float32": 20, "float64": 50}
# If squaring keeps this much of a unit trace or Frobenius norm, the next square has rank one.
_CONVERGED = {"float32": 1 - 5e-4, "float64": 1 - 1e-8}
# An error made in squaring k counts 2^-k times as much, so later ones may keep fewer bits.
_CAREFUL_SQUARINGS = 7
_MAX_SMALL_SIDE = 256
# A GPU stalls to ask whether to go on, which only large products outweigh.
_MIN_SIDE_TO_STOP_EARLY = 2048
# From here, copying blocks about costs less than the products that symmetry saves.
_MIN_SIDE_FOR_BLOCKS, _NUM_BLOCKS = 8192, 4
_HALF_SCALE = 2.0**13


def top_by_squaring(
    matrix: Inexact[Array, "m n"], implementation: Implementation = None
) -> Singular:
    if matrix.shape[0] < matrix.shape[1]:
        top = top_by_squaring(matrix.T, implementation)
        return top._replace(left=top.right.conj(), right=top.left.conj())
    scaled, unit = rescale(matrix)
    real = scaled
    if jnp.iscomplexobj(matrix):  # This has the same singular values, each twice.
        real = jnp.block([[scaled.real, -scaled.imag], [scaled.imag, scaled.real]])

    gram = _gram(real, careful=True)
    trace = jnp.sum(_diagonal(gram))
    power, log_bound = Twins(
        kernel=_in_kernel,
        reference=_in_xla,
        implementation=implementation,
        limitation=_kernel_limitation(real),
    )(gram * divide_or_zero(1, trace))
    # Unlike a fixed start, the column with the largest diagonal entry cannot miss the top.
    right = power[jnp.argmax(_diagonal(power))]
    if jnp.iscomplexobj(matrix):
        right = lax.complex(*jnp.split(right, 2))
    right, _ = normalize(right)
    # Not a matrix product, which on a CPU adds the terms in turn and so drifts.
    left, value = normalize(jnp.sum(scaled * right[None], axis=1))
    upper = jnp.sqrt(trace * jnp.exp(log_bound))
    return Singular(value * unit, left, right, divide_or_zero(upper, value))


def _kernel_limitation(matrix: Array) -> str | None:
    if matrix.dtype != jnp.float32:
        return f"the kernel computes in float32, and the matrix needs {matrix.dtype}"
    if matrix.shape[1] > _MAX_SMALL_SIDE:
        return f"the kernel takes a shorter side of up to {_MAX_SMALL_SIDE}, or half if complex"
    return None


def _in_kernel(gram: Square) -> tuple[Square, Array]:
    kernel = importlib.import_module("gpulosses._kernels.squaring").square_repeatedly
    return kernel(gram, _MOST_SQUARINGS["float32"], _CONVERGED["float32"])


class _Progress(NamedTuple):
    done: Array
    power: Square
    trace: Array
    log_bound: Array


def _in_xla(gram: Square) -> tuple[Square, Array]:
    """A high power of a matrix of trace 1, and the log of a bound on its largest eigenvalue."""
    most, converged = _MOST_SQUARINGS[gram.dtype.name], _CONVERGED[gram.dtype.name]
    is_small = len(gram) <= _MAX_SMALL_SIDE or gram.dtype != jnp.float32
    phases = [(True, 0, most)]
    if not is_small:
        phases = [(True, 0, _CAREFUL_SQUARINGS), (False, _CAREFUL_SQUARINGS, most)]

    def square(careful: bool, so_far: _Progress) -> _Progress:
        power = _gram(so_far.power * divide_or_zero(1, so_far.trace), careful)
        done, trace = so_far.done + 1, jnp.sum(_diagonal(power))
        return _Progress(done, power, trace, so_far.log_bound + jnp.log(trace) * 0.5**done)

    def until_converged(progress: _Progress) -> _Progress:
        for careful, _, end in phases:
            progress = lax.while_loop(
                lambda p, end=end: (p.done < end) & ((p.done == 0) | (p.trace < converged)),
                functools.partial(square, careful),
                progress,
            )
        return progress

    def to_the_end(progress: _Progress) -> _Progress:
        for careful, start, end in phases:
            progress = lax.fori_loop(
                start, end, lambda _, p, careful=careful: square(careful, p), progress, unroll=True
            )
        return progress

    zero = lax.full_like(gram, 0, shape=())
    on_device = until_converged if len(gram) >= _MIN_SIDE_TO_STOP_EARLY else to_the_end
    start = _Progress(zero, gram, zero + 1, zero)
    end = lax.platform_dependent(start, cpu=until_converged, default=on_device)
    return end.power, end.log_bound


def _gram(x: Float[Array, "m n"], careful: bool) -> Square:
    """`xᵀ x` for entries below 4, from float16 pieces: one keeps 11 bits, and two keep 22."""
    if x.dtype != jnp.float32 or x.size * x.shape[1] <= _MAX_SMALL_SIDE**3:
        return multiply(x.T, x)  # Pieces would not repay their launches.
    x *= _HALF_SCALE
    if not careful:
        return _symmetric_product(x) * _HALF_SCALE**-2
    high = lax.reduce_precision(x, 5, 10)  # XLA would cancel a cast to float16 and back.
    # The two mixed products are each other's transposes.
    half = _symmetric_product(high) + _product(high, 2 * (x - high))
    return (half + half.T) * (_HALF_SCALE**-2 / 2)


def _product(left: Float[Array, "m a"], right: Float[Array, "m b"]) -> Float[Array, "a b"]:
    halves = left.astype(jnp.float16).T, right.astype(jnp.float16)
    return jnp.matmul(*halves, preferred_element_type=jnp.float32)


def _symmetric_product(x: Float[Array, "m n"]) -> Square:
    """`_product(x, x)`. In a large one, the blocks below the diagonal are copied from above."""
    side = x.shape[1]
    if side < _MIN_SIDE_FOR_BLOCKS:
        return _product(x, x)
    x = lax.optimization_barrier(x.astype(jnp.float16))
    size = 64 * -(-side // (64 * _NUM_BLOCKS))
    cuts = [slice(start, start + size) for start in range(0, side, size)]
    columns = [_product(x[:, : cut.stop], x[:, cut]) for cut in cuts]

    def block(i: int, j: int) -> Array:
        return columns[j][cuts[i]] if i <= j else block(j, i).T

    return jnp.block([[block(i, j) for j in range(len(cuts))] for i in range(len(cuts))])


def _diagonal(square: Square) -> Float[Array, " n"]:
    return square.ravel()[:: len(square) + 1]
