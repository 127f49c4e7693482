"""The spectral norm of Gaussian matrices, beside SVD, plain squaring and naive power steps."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy.sparse.linalg import LinearOperator, svds

import gpulosses
from benchmarks import discriminator
from benchmarks.case import OURS, Case, Contender, Point
from benchmarks.floor import Work

TITLE = "Spectral norms"
_SIZES = [(16, 16), (300, 200), (512, 512), (1024, 1024), (4096, 4096)]
_WIDE = [(128, 1152), (64, 4608), (1024, 14336)]
_KERNEL, _IMAGE = (64, 64, 3, 3), (1, 64, 32, 32)


def cases(quick: bool) -> list[Case]:
    ours = Contender(OURS, "jax", _ours, is_peer=False)
    squaring = Contender("20 plain squarings", "jax", _plain_squaring)
    by_svd = (  # In float32, they can be further from the truth than the tolerance.
        Contender("jnp.linalg.norm", "jax", _jax_svd, is_rough=True),
        Contender("torch.linalg.matrix_norm", "torch", _torch_svd, is_rough=True),
    )
    rough = functools.partial(Contender, is_peer=False, is_rough=True)
    naive = [
        rough(f"{n} naive steps", "jax", functools.partial(naive_steps, n, True)) for n in (10, 100)
    ]
    if quick:
        return [_case("spectral_norm", (30, 20), ours, naive[0])]
    lanczos = rough("operator_norm", "jax", _lanczos)
    iteration = (
        *_iterations(10),
        rough("through the loop", "jax", functools.partial(naive_steps, 10, False)),
    )
    return [
        *(_case("spectral_norm", shape, ours, *by_svd, squaring, *naive) for shape in _SIZES),
        _case("spectral_norm", (256, 128, 128), ours, squaring, *naive),
        *(_case("spectral_norm", (n, n), ours, squaring, lanczos, naive[1]) for n in (8192, 16384)),
        *(_case("power_iteration", shape, *iteration) for shape in _SIZES),
        *(_case("power_iteration", shape, *iteration[:2], in_chart=False) for shape in _WIDE),
        _case("one step of power_iteration", (1024, 1024), *_iterations(1), in_chart=False),
        Case(
            "operator_norm 3x3 convolution of 64x32x32",
            functools.partial(_inputs, _KERNEL),
            (
                Contender(OURS, "jax", functools.partial(_convolution, 128), is_peer=False),
                rough("32 steps", "jax", functools.partial(_convolution, 32)),
            ),
            # The convolution and its adjoint, in each of 128 steps.
            Work(0, float32_instructions=2 * 128 * math.prod(_KERNEL + _IMAGE[2:])),
            tolerance=0,
            truth=_convolution_truth,
        ),
        Case(
            "convolution_norm_bound 3x3 convolution of 64x32x32",
            functools.partial(_inputs, _KERNEL),
            (Contender(OURS, "jax", _convolution_bound, is_peer=False),),
            Work(memory_bytes=8 * math.prod(_KERNEL)),
            tolerance=0,
            truth=_convolution_truth,
        ),
        discriminator.case(),
    ]


def _iterations(count: int) -> tuple[Contender, Contender]:
    name = "1 naive step" if count == 1 else f"{count} naive steps"
    return (
        Contender(OURS, "jax", functools.partial(_our_iteration, count), is_peer=False),
        Contender(name, "jax", functools.partial(naive_steps, count, True)),
    )


def _case(name: str, shape: tuple[int, ...], *contenders: Contender, in_chart: bool = True) -> Case:
    return Case(
        f"{name} {'x'.join(map(str, shape))}",
        functools.partial(_inputs, shape),
        contenders,
        Work(memory_bytes=8 * math.prod(shape)),
        tolerance=0.01,  # For the gradient, which a gap of g makes 1 / g times as sensitive.
        truth=functools.partial(_truth, shape),
        point=Point(name, "Shorter side", shape[1]) if in_chart and len(shape) == 2 else None,
    )


def _inputs(shape: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    rng = np.random.default_rng(0)
    return tuple(rng.standard_normal(s, np.float32) for s in (shape, (*shape[:-2], shape[-1])))


@functools.cache
def _truth(shape: tuple[int, ...]) -> float:
    matrix = _inputs(shape)[0].astype(np.float64)
    if min(shape[-2:]) <= 1024:
        return np.linalg.norm(matrix, 2, axis=(-2, -1)).sum()
    options: Any = {"ncv": 64, "tol": 1e-4, "return_singular_vectors": False}  # It squares `tol`.
    with jax.enable_x64():  # On the GPU, as the host would take minutes over the products.
        wide = jnp.asarray(matrix)
        products: Any = {
            "matvec": lambda x: np.array(wide @ x.ravel()),
            "rmatvec": lambda x: np.array(x.ravel() @ wide),
        }
        operator = LinearOperator(dtype=matrix.dtype, shape=shape, **products)
        return np.asarray(svds(operator, 1, **options)).item()


def _convolution_truth() -> float:
    blocks = np.fft.fft2(_inputs(_KERNEL)[0].astype(np.float64), _IMAGE[2:])
    return np.linalg.norm(blocks, 2, axis=(0, 1)).max()


def _convolution(num_steps: int, kernel: Any, _: Any) -> Any:
    """Circular, so that its Fourier transform gives the true norm."""

    def linear(x: Any) -> Any:
        padded = jnp.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], "wrap")
        return lax.conv(padded, kernel, (1, 1), "VALID")

    image = jnp.zeros(_IMAGE)
    return gpulosses.operator_norm(linear, image, key=jax.random.key(0), num_steps=num_steps)


def _convolution_bound(kernel: Any, _: Any) -> Any:
    return gpulosses.convolution_norm_bound(kernel, _IMAGE[2:])


def _ours(matrix: Any, _: Any) -> Any:
    return gpulosses.spectral_norm(matrix).sum()


def _lanczos(matrix: Any, start: Any) -> Any:
    return gpulosses.operator_norm(lambda x: matrix @ x, start, key=jax.random.key(0))


def _our_iteration(count: int, matrix: Any, start: Any) -> Any:
    return gpulosses.power_iteration(matrix, start, num_steps=count)[0]


def _jax_svd(matrix: Any, _: Any) -> Any:
    return jnp.linalg.norm(matrix, 2)


def _torch_svd(torch: Any, matrix: Any, _: Any) -> Any:
    return torch.linalg.matrix_norm(matrix, 2)


def _plain_squaring(matrix: Any, _: Any) -> Any:
    careful, fixed = lax.DotAlgorithmPreset.BF16_BF16_F32_X3, lax.stop_gradient(matrix)
    power = jnp.matmul(fixed.mT, fixed, precision=careful)
    for count in range(20):
        power /= jnp.linalg.norm(power, axis=(-2, -1), keepdims=True)
        power = jnp.matmul(power, power, precision=careful if count < 6 else None)
    best = jnp.argmax(jnp.diagonal(power, axis1=-2, axis2=-1), axis=-1)
    right = _unit(jnp.take_along_axis(power, best[..., None, None], axis=-1)[..., 0])
    with jax.default_matmul_precision("highest"):
        return jnp.linalg.norm(jnp.matvec(matrix, right), axis=-1).sum()


def naive_steps(count: int, stop_vectors: bool, matrix: Any, right: Any) -> Any:
    """Unrolled, which is the faster form."""
    iterated = lax.stop_gradient(matrix) if stop_vectors else matrix
    for _ in range(count - 1):
        right = _unit(jnp.vecmat(_unit(jnp.matvec(iterated, right)), iterated))
    left = _unit(jnp.matvec(iterated, right))
    return jnp.linalg.norm(jnp.vecmat(left, matrix), axis=-1).sum()


def _unit(x: Any) -> Any:
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)
