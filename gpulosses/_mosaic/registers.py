"""Arrays in the registers of a warpgroup."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, ArrayLike, Float

from gpulosses._mosaic import WARPGROUP

PER_THREAD = plgpu.Layout.WG_STRIDED((WARPGROUP,), vec_size=1)

PerThread = Float[Array, "128"]


class Fragment(NamedTuple):
    """A flat array, of which each thread holds `num_vectors` vectors.

    Reshaped to `(num_vectors, 128, vector_size)`, it has the thread on its middle axis.
    """

    num_vectors: int = 1
    vector_size: int = 1

    @property
    def shape(self) -> tuple[int]:
        return (self.num_vectors * WARPGROUP * self.vector_size,)

    @property
    def layout(self) -> Any:
        return plgpu.Layout.WG_STRIDED(self.shape, self.vector_size)

    @property
    def starts(self) -> "Fragment":
        """With one entry for each vector."""
        return Fragment(self.num_vectors)

    def iota(self) -> Array:
        return plgpu.broadcasted_iota(jnp.int32, self.shape, 0, layout=self.layout)

    def full(self, value: ArrayLike) -> Array:
        return plgpu.layout_cast(jnp.full(self.shape, value), self.layout)


def load_per_thread(ref: Any) -> PerThread:
    return plgpu.load(ref, layout=PER_THREAD, optimized=False)


def zeros(shape: tuple[int, ...] = (WARPGROUP,), layout: Any = PER_THREAD) -> Array:
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), layout)


def precise_exp(x: Array, exp2: Callable[[Array], Array], x_error: Array | None = None) -> Array:
    """`exp(x + x_error)`, for x from -100 to 88 and a tiny error.

    The GPU's `exp2` is precise, but rounding its argument would cost up to 32 ulp.
    """
    power = x * math.log2(math.e)
    rough, lost = exp2(power), x - power * math.log(2)  # Exact, as one fused multiply-add.
    return rough + rough * (lost if x_error is None else lost + x_error)
