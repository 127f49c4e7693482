"""Each member's signed rank, `Σ_j sign(x_i - x_j)`: the members below it, less those above."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from gpulosses._core.arguments import static_shape
from gpulosses._core.autodiff import add_up
from gpulosses._core.sharding import partitioned_by_xla, spec_of

_MAX_COMPARED = 100  # From about this many members, a GPU sorts faster than it compares all pairs.
_FUSED_ON_CPU = 32  # There XLA writes the terms of a longer sum to memory.


def signed_ranks(x: Float[Array, "*batch members"]) -> Int[Array, "*batch members"]:
    is_small = static_shape(x)[-1] <= _MAX_COMPARED
    return partitioned_by_xla(_by_pairs if is_small else _by_sorting, jax.P(*spec_of(x)), x)


def _by_pairs(x: Array) -> Array:
    """XLA fuses the comparisons into their sum, and so never holds them."""

    def among(x: Array, others: Array) -> Array:
        x, others = x[..., :, None], others[..., None, :]
        signs = (x > others).astype(jnp.int32) - (x < others).astype(jnp.int32)
        return jnp.sum(signs, axis=-1, dtype=jnp.int32)

    def in_parts(x: Array) -> Array:
        starts = range(0, x.shape[-1], _FUSED_ON_CPU)
        return add_up(among(x, x[..., start : start + _FUSED_ON_CPU]) for start in starts)

    return lax.platform_dependent(x, cpu=in_parts, default=lambda x: among(x, x))


def _by_sorting(x: Array) -> Array:
    if x.ndim > 1:
        return jax.vmap(_by_sorting)(x)
    index = lax.iota(jnp.int32, x.shape[0])
    ordered, order = lax.sort((x, index), is_stable=False)
    # Tied members share a rank, which follows from where their run starts and ends.
    below = lax.cummax(jnp.where(ordered != jnp.roll(ordered, 1), index, 0))
    above = lax.cummax(jnp.where(ordered != jnp.roll(ordered, -1), index[::-1], 0), reverse=True)
    return jnp.zeros_like(order).at[order].set(below - above, unique_indices=True)
