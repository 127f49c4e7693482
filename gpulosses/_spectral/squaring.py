"""The top singular vectors of a matrix, by squaring its Gram matrix: k squarings are 2^k steps."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Inexact

from gpulosses._core import dispatch
from gpulosses._core.compat import materialize, round_to_float16
from gpulosses._core.dispatch import CLUSTERS, TMA, WGMMA, Implementation, Kernel, Need, Op
from gpulosses._core.numerics import ceil_div, divide_or_zero
from gpulosses._core.partitioning import Split
from gpulosses._mosaic import SMEM_BYTES
from gpulosses._spectral.scaling import normalize, rescale
from gpulosses._spectral.singular import Singular, multiply

Square = Float[Array, "n n"]

# After k squarings, the norm is at most n^(2^-(k + 1)) times the estimate.
_MAX_SQUARINGS = {"float32": 20, "float64": 50}
# If squaring keeps this much of a unit trace or Frobenius norm, the next square has rank one.
_CONVERGED = {"float32": 1 - 5e-4, "float64": 1 - 1e-8}
# An error made in squaring k counts 2^-k times as much, so later ones may keep fewer bits.
_PRECISE_SQUARINGS = 7
_MAX_SMALL_SIDE, _MAX_TILED_SIDE = 256, 3072
# A `while_loop` on a GPU waits for the host at each test, which only large products repay.
_MIN_SIDE_TO_STOP_EARLY = 2048
# From this size, copying blocks costs less than the products that symmetry saves.
_MIN_SIDE_FOR_BLOCKS, _NUM_BLOCKS = 8192, 4
_FLOAT16_SCALE = 2.0**13


def top_by_squaring(
    matrix: Inexact[Array, "m n"], implementation: Implementation = None
) -> Singular:
    if matrix.shape[0] < matrix.shape[1]:
        top = top_by_squaring(matrix.T, implementation)
        return top._replace(left=top.right.conj(), right=top.left.conj())
    scaled, scale = rescale(matrix)
    real = scaled
    if jnp.iscomplexobj(matrix):  # This has the same singular values, each twice.
        real = jnp.block([[scaled.real, -scaled.imag], [scaled.imag, scaled.real]])

    gram = _gram(real, precise=True)
    trace = jnp.sum(_diagonal(gram))
    power, log_bound = _squaring_op(gram, implementation)(gram * divide_or_zero(1, trace))
    # Unlike a fixed start, the column with the largest diagonal entry cannot miss the top.
    right = power[jnp.argmax(_diagonal(power))]
    if jnp.iscomplexobj(matrix):
        right = lax.complex(*jnp.split(right, 2))
    right, _ = normalize(right)
    # Not a matrix product, which on a CPU adds the terms in turn and so drifts.
    left, value = normalize(jnp.sum(scaled * right[None], axis=1))
    upper = jnp.sqrt(trace * jnp.exp(log_bound))
    return Singular(value * scale, left, right, divide_or_zero(upper, value))


def _squaring_op(gram: Square, implementation: Implementation) -> Op:
    limit, converged = _MAX_SQUARINGS["float32"], _CONVERGED["float32"]

    def in_one_launch(gram: Square) -> tuple[Square, Array]:
        from gpulosses._spectral.squaring_kernel import square_repeatedly

        return square_repeatedly(gram, limit, converged)

    def in_tiles(gram: Square) -> tuple[Square, Array]:
        from gpulosses._spectral.tiled_squaring_kernel import square_in_tiles

        return square_in_tiles(gram, limit, _PRECISE_SQUARINGS, converged)

    def tiles_win(shape: tuple[int, ...]) -> Need:
        otherwise = f"XLA is faster from a shorter side of {_MAX_TILED_SIDE + 1:,}"
        return Need(shape[0] <= _MAX_TILED_SIDE, otherwise)

    is_float32, is_small = dispatch.float32_only(gram), len(gram) <= _MAX_SMALL_SIDE
    small = Need(is_small, f"the kernel takes a shorter side of up to {_MAX_SMALL_SIDE}")
    kernels = [
        Kernel("squaring", in_one_launch, [TMA, CLUSTERS, WGMMA], [is_float32, small]),
        Kernel(
            "tiled squaring", in_tiles, [TMA, WGMMA], [is_float32], tiles_win, smem_bytes=SMEM_BYTES
        ),
    ]
    return Op(_in_xla, kernels, Split([(None, None)], [(None, None), ()]), implementation)


class _Progress(NamedTuple):
    done: Array
    power: Square
    trace: Array
    log_bound: Array


def _in_xla(gram: Square) -> tuple[Square, Array]:
    """A high power of a matrix of trace 1, and the log of a bound on its largest eigenvalue."""
    limit, converged = _MAX_SQUARINGS[gram.dtype.name], _CONVERGED[gram.dtype.name]
    is_small = len(gram) <= _MAX_SMALL_SIDE or gram.dtype != jnp.float32
    num_precise = limit if is_small else _PRECISE_SQUARINGS
    phases = [(True, 0, num_precise)] + ([] if is_small else [(False, num_precise, limit)])

    def square(precise: bool, so_far: _Progress) -> _Progress:
        power = _gram(so_far.power * divide_or_zero(1, so_far.trace), precise)
        done, trace = so_far.done + 1, jnp.sum(_diagonal(power))
        return _Progress(done, power, trace, so_far.log_bound + jnp.log(trace) * 0.5**done)

    def until_converged(progress: _Progress) -> _Progress:
        for precise, _, end in phases:
            progress = lax.while_loop(
                lambda p, end=end: (p.done < end) & ((p.done == 0) | (p.trace < converged)),
                functools.partial(square, precise),
                progress,
            )
        return progress

    def to_the_end(progress: _Progress) -> _Progress:
        for precise, start, end in phases:
            progress = lax.fori_loop(
                start, end, lambda _, p, precise=precise: square(precise, p), progress, unroll=True
            )
        return progress

    zero = lax.full_like(gram, 0, shape=())
    on_device = until_converged if len(gram) >= _MIN_SIDE_TO_STOP_EARLY else to_the_end
    start = _Progress(zero, gram, zero + 1, zero)
    end = lax.platform_dependent(start, cpu=until_converged, default=on_device)
    return end.power, end.log_bound


def _gram(x: Float[Array, "m n"], precise: bool) -> Square:
    """`xᵀ x` for entries below 4, from float16 pieces: one keeps 11 bits, and two keep 22."""
    if x.dtype != jnp.float32 or x.size * x.shape[1] <= _MAX_SMALL_SIDE**3:
        x = materialize(x)  # To fuse its scaling into the product, XLA would add launches.
        return multiply(x.T, x)  # Pieces would not repay their launches.
    x *= _FLOAT16_SCALE
    if not precise:
        return _symmetric_product(x) * _FLOAT16_SCALE**-2
    high = round_to_float16(x)
    # The two mixed products are each other's transposes.
    half = _symmetric_product(high) + _product(high, 2 * (x - high))
    return (half + half.T) * (_FLOAT16_SCALE**-2 / 2)


def _product(left: Float[Array, "m a"], right: Float[Array, "m b"]) -> Float[Array, "a b"]:
    halves = left.astype(jnp.float16).T, right.astype(jnp.float16)
    return jnp.matmul(*halves, preferred_element_type=jnp.float32)


def _symmetric_product(x: Float[Array, "m n"]) -> Square:
    """`_product(x, x)`. In a large one, the blocks below the diagonal are copied from above."""
    side = x.shape[1]
    if side < _MIN_SIDE_FOR_BLOCKS:
        return _product(x, x)
    x = materialize(x.astype(jnp.float16))
    size = 64 * ceil_div(side, 64 * _NUM_BLOCKS)
    cuts = [slice(start, start + size) for start in range(0, side, size)]
    columns = [_product(x[:, : cut.stop], x[:, cut]) for cut in cuts]

    def block(i: int, j: int) -> Array:
        return columns[j][cuts[i]] if i <= j else block(j, i).T

    return jnp.block([[block(i, j) for j in range(len(cuts))] for i in range(len(cuts))])


def _diagonal(square: Square) -> Float[Array, " n"]:
    return square.ravel()[:: len(square) + 1]
