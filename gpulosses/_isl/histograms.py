"""Rank histograms along many directions: the temperature, the dispatch and the custom VJP."""

import dataclasses
import functools
import importlib
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from gpulosses._core import devices
from gpulosses._core.derivatives import custom_jvp, jvp_of_pullback, vary_with
from gpulosses._core.dispatch import Implementation, Twins
from gpulosses._core.inputs import compute_dtype, matmul_precision
from gpulosses._isl import temperatures

Histogram = Literal["exact", "rbf"]
HISTOGRAMS = ("exact", "rbf")

_RBF_WIDTH = 0.1
_MAX_KERNEL_FAKES = 64


@dataclasses.dataclass(frozen=True)
class _Backend:
    """Calls a method of `Slices`, which `_isl.xla` and `_kernels.isl` both define."""

    histogram: Histogram
    implementation: Implementation
    precision: str

    def __call__(self, method: str, *arrays: Array) -> Array:
        rbf_width = _RBF_WIDTH if self.histogram == "rbf" else None

        def run(module: str, *arrays: Array) -> tuple[Array]:
            slices = importlib.import_module(module).Slices(*arrays[:3], rbf_width, self.precision)
            return (getattr(slices, method)(*arrays[3:]),)

        return Twins(
            kernel=functools.partial(run, "gpulosses._kernels.isl"),
            reference=functools.partial(run, "gpulosses._isl.xla"),
            implementation=self.implementation,
            limitation=_kernel_limitation(arrays[0]),
            kernel_is_faster=_kernel_is_faster(arrays[0], arrays[2]),
        )(*arrays)[0]


def _kernel_limitation(fake: Float[Array, "N K dim"]) -> str | None:
    if fake.dtype != jnp.float32:
        return f"the ISL kernels compute in float32, and the inputs are {fake.dtype}"
    if fake.shape[1] > _MAX_KERNEL_FAKES:
        return f"the ISL kernels take K up to {_MAX_KERNEL_FAKES}, and K is {fake.shape[1]}"
    return None


def _kernel_is_faster(fake: Float[Array, "N K dim"], directions: Array) -> bool:
    """Not where much work meets few threads, which are shared out by direction and by fake."""
    num_fakes, dim = fake.shape[0] * fake.shape[1], fake.shape[2]
    return not ((len(directions) < 4 and num_fakes > 2**17) or (num_fakes < 4096 and dim > 1024))


@functools.partial(jax.jit, static_argnums=(5, 6, 7))
def sliced_histograms(
    fake: Array,
    real: Array,
    directions: Array | None,
    temperature: Array | None,
    dither_key: PRNGKeyArray | None,
    histogram: Histogram,
    axis_name: devices.AxisName,
    implementation: Implementation,
) -> Float[Array, "directions bins"]:
    """One normalised histogram a direction. `directions=None` stands for scalar samples."""
    dtype = compute_dtype(fake, real, directions)
    if directions is None:
        directions = jnp.ones((1, 1), dtype)
    fake = fake.astype(dtype).reshape(*fake.shape[:2], -1)
    real = real.astype(dtype).reshape(len(real), -1)
    directions = directions.astype(dtype).reshape(len(directions), -1)
    backend = _Backend(histogram, implementation, matmul_precision())

    if temperature is None:
        unmoved = lax.stop_gradient((fake, real, directions))
        log_gap_sums = devices.sum_across(backend("log_gap_sums", *unmoved), axis_name)
        scales = temperatures.automatic(log_gap_sums)
    else:
        scales = jnp.full(len(directions), temperatures.given(temperature, dtype))
    if dither_key is not None:
        # As one more coordinate, to which each direction gives its own temperature as weight.
        noise = jax.random.logistic(dither_key, (len(real) * devices.count(axis_name), 1), dtype)
        noise = devices.own_part(noise, axis_name)
        fake = jnp.pad(fake, ((0, 0), (0, 0), (0, 1)))
        real = jnp.pad(real, ((0, 0), (0, 1))) + jnp.pad(noise, ((0, 0), (real.shape[1], 0)))
        directions = jnp.concatenate([directions, scales[:, None]], axis=1)
    arrays = (fake, real, directions, scales)
    bin_sums = _bin_sums_with_jvp if implementation == "xla" else _bin_sums_with_vjp
    sums = bin_sums(backend, *(vary_with(array, *arrays) for array in arrays))
    sums = devices.sum_across(sums, axis_name)
    return sums / jnp.sum(sums, axis=1, keepdims=True)


def _bin_sums(backend: _Backend, *arrays: Array) -> Float[Array, "directions bins"]:
    return backend("bin_sums", *arrays)


def _forward(backend: _Backend, *arrays: Array) -> tuple[Array, tuple[Array, ...]]:
    return _bin_sums(backend, *arrays), arrays


def _backward(backend: _Backend, arrays: tuple[Array, ...], cotangent: Array) -> tuple[Array, ...]:
    _, _, directions, scales = arrays
    # Two passes, so that XLA drops the one whose gradient nobody asked for.
    d_fake = backend("fake_gradient", *arrays, cotangent)
    d_directions = backend("direction_gradient", *arrays, cotangent)
    # The sums depend only on `fake - real` and on `directions / scales`.
    d_scales = -jnp.sum(d_directions * directions, axis=1) / scales
    return d_fake, -jnp.sum(d_fake, axis=1), d_directions, d_scales


def _jvp(backend: _Backend, arrays: Any, tangents: Any) -> tuple[Array, Array]:
    sums = _bin_sums(backend, *arrays)
    return sums, jvp_of_pullback(functools.partial(_backward, backend, arrays), sums, tangents)


# `custom_vjp` rules out forward mode, and a kernel cannot be transposed.
_bin_sums_with_jvp = custom_jvp(_bin_sums, nondiff_argnums=(0,))
_bin_sums_with_jvp.defjvp(_jvp, symbolic_zeros=True)
_bin_sums_with_vjp = jax.custom_vjp(_bin_sums, nondiff_argnums=(0,))
_bin_sums_with_vjp.defvjp(_forward, _backward)
