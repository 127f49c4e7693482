"""An upper bound on a convolution's norm, from its frequency response."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Inexact

from gpulosses._core.arguments import as_count
from gpulosses._core.autodiff import batched_with, straight_through
from gpulosses._core.explanation import explained
from gpulosses._core.numerics import ceil_div
from gpulosses._core.sharding import gathered
from gpulosses._spectral.matrices import spectral_norm
from gpulosses._spectral.scaling import as_inexact, rescale

Sizes = tuple[int, ...]

# For each tap after the first. Between such frequencies, the response can be only 0.2% higher.
_MAX_FREQUENCIES = 24
_ENTRIES_PER_BLOCK = 2**23


@explained
def convolution_norm_bound(
    weight: Inexact[ArrayLike, "out in *window"],
    spatial_shape: Sequence[int],
    *,
    stride: int | Sequence[int] = 1,
    dilation: int | Sequence[int] = 1,
) -> Float[Array, ""]:
    """An upper bound on the spectral norm of a convolution, with any amount of zero padding.

    The convolution is part of a circular one on a larger grid. The bound is that one's norm: the
    largest, over the grid's frequencies ω, of the norm of the matrix `Σ weight[:, :, t] exp(-iωt)`.
    A stride s first splits the window into s phases, which count as more input channels.

    It does not hold for circular, reflected or replicated padding. For a transposed convolution,
    swap the weight's first two axes and pass the shape of the output.

    Args:
        weight: real or complex, of shape `(out, in, *window)`, as in Equinox and PyTorch. For
            Flax's layout, pass `jnp.moveaxis(kernel, (-1, -2), (0, 1))`. With groups the result
            still holds, but is looser.
        spatial_shape: the input's size along each axis of the window.
        stride: one for all of those axes, or one for each.
        dilation: of the window, likewise.

    Returns:
        The bound, a scalar.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> difference = jnp.array([[[1.0, -1.0]]])
        >>> print(f"{gpulosses.convolution_norm_bound(difference, (9,)):.3f}")
        2.000

    References:
        Sedghi, Gupta and Long, *The Singular Values of Convolutional Layers*, 2018.
        <https://arxiv.org/abs/1805.10408>
    """
    weight = as_inexact(weight)
    if weight.ndim < 3 or weight.size == 0 or np.shape(spatial_shape) != (weight.ndim - 2,):
        raise ValueError(
            f"`weight` has shape {weight.shape} and `spatial_shape` is {spatial_shape}. They must "
            "be (out, in, *window), with no empty axis, and one size for each axis of the window."
        )
    named = {"spatial_shape": spatial_shape, "stride": stride, "dilation": dilation}
    sizes, strides, dilations = (_per_axis(*x, weight.ndim - 2) for x in named.items())
    # A dilated convolution is several undilated ones, each on its own part of the input.
    sizes = tuple(map(ceil_div, sizes, dilations))
    strides = tuple(s // math.gcd(s, d) for s, d in zip(strides, dilations, strict=True))
    return _bound(weight, sizes, strides)


def _per_axis(name: str, value: int | Sequence[int], rank: int) -> Sizes:
    values = value if isinstance(value, Sequence | np.ndarray) else [value] * rank
    if len(values) != rank:
        raise ValueError(f"`{name}` is {value}, but the window has {rank} axes.")
    return tuple(as_count(name, x) for x in values)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _bound(weight: Array, sizes: Sizes, strides: Sizes) -> Float[Array, ""]:
    weight = gathered(weight)
    scaled, scale = rescale(lax.stop_gradient(weight))
    shifts, slack = _fourier_basis(weight, sizes, strides)

    def upper(weight: Array, shifts: Array) -> Array:
        taps = _in_phases(weight, strides).astype(shifts.dtype)
        response = jnp.einsum("oit,t->oi", taps, shifts, precision="highest")
        return spectral_norm(response, return_bounds=True)[2] * slack

    block = max(1, _ENTRIES_PER_BLOCK // _in_phases(weight, strides)[..., 0].size)
    bounds = lax.map(functools.partial(upper, scaled), shifts, batch_size=min(block, len(shifts)))
    # Under a `vmap` along an `Explicit` axis, JAX cannot index an array that is not mapped.
    shifts = batched_with(bounds[0], shifts)
    at_top = upper(weight, shifts[jnp.argmax(bounds)])  # The only one to differentiate.
    return straight_through(at_top, jnp.max(bounds) * scale)


def _in_phases(weight: Array, strides: Sizes) -> Inexact[Array, "out phases_in taps"]:
    for axis, stride in reversed(list(enumerate(strides, start=2))):
        weight = jnp.moveaxis(weight, axis, -1)
        length = weight.shape[-1]
        phases = min(stride, length)
        weight = jnp.pad(weight, [(0, 0)] * (weight.ndim - 1) + [(0, -length % phases)])
        weight = jnp.moveaxis(
            weight.reshape(*weight.shape[:-1], -1, phases), (-1, -2), (1, axis + 1)
        )
        weight = lax.collapse(weight, 1, 3)
    return lax.collapse(weight, 2)


def _fourier_basis(
    weight: Array, sizes: Sizes, strides: Sizes
) -> tuple[Inexact[Array, "frequencies taps"], float]:
    """`exp(-iωt)`, and a factor that covers any frequencies which are left out."""
    by_axis, slack, is_symmetric = [], 1.0, not jnp.iscomplexobj(weight)
    for window, size, stride in zip(weight.shape[2:], sizes, strides, strict=True):
        taps, period = ceil_div(window, stride), ceil_div(size + window - 1, stride)
        if taps == 1:
            period = 1
        elif period > _MAX_FREQUENCIES * (taps - 1):
            # A trigonometric polynomial falls from its peak no faster than a cosine of its degree.
            period = _MAX_FREQUENCIES * (taps - 1)
            slack /= math.cos(math.pi / (2 * _MAX_FREQUENCIES))
        count = period
        if is_symmetric and period > 1:  # A real kernel responds equally to ω and -ω.
            count, is_symmetric = period // 2 + 1, False
        by_axis.append(np.exp(-2j * np.pi / period * np.outer(range(count), range(taps))))
    dtype = np.result_type(weight.dtype, np.complex64)
    return functools.reduce(jnp.kron, [jnp.asarray(x, dtype) for x in by_axis]), slack
