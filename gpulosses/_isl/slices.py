"""Two whole samples, and their projections on each direction, which the sorting losses share."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from gpulosses._core import collectives
from gpulosses._core.arguments import compute_dtype
from gpulosses._core.numerics import ceil_div
from gpulosses._core.sharding import gathered
from gpulosses._isl.directions import in_blocks
from gpulosses._isl.gaps import clip_to_finite
from gpulosses._isl.reference import MAX_ELEMENTWISE_DIM
from gpulosses._isl.sorting import ORDER

Rows = Float[Array, "directions points"]

_PROJECTIONS_PER_BLOCK = 2**25
_SAMPLES_FOR_CENTRE = 9


class Slices:
    """The devices along `axis_name` each take all the samples, and divide up the directions.

    Attributes:
        fake: of shape `(M, dim)`, in the compute dtype.
        real: of shape `(N, dim)`.
        directions: of shape `(count, dim)`, or `None` for scalar samples.
    """

    def __init__(
        self, fake: Array, real: Array, directions: Array | None, axis_name: collectives.AxisName
    ) -> None:
        self.dtype, self._axis_name = compute_dtype(fake, real, directions), axis_name

        def flat(x: Array) -> Array:
            return gathered(x).astype(self.dtype).reshape(len(x), -1)

        self.fake, self.real = (collectives.concatenated(flat(x), axis_name) for x in (fake, real))
        self.directions = None if directions is None else flat(directions)

    def some_gaps(self, count: int) -> Rows:
        """Between each of up to `count` evenly spaced fakes and each of as many real samples."""
        fake, real = (x[:: ceil_div(len(x), count)] for x in (self.fake, self.real))
        samples = clip_to_finite(jnp.concatenate([fake, real]))
        if self.directions is None:
            rows = samples.T
        else:
            rows = _project(samples - _centre(self.real)[None], self.directions)
        return (rows[:, : len(fake), None] - rows[:, None, len(fake) :]).reshape(len(rows), -1)

    def zero_shares(self) -> Float[Array, "2 dim"]:
        return jnp.stack([jnp.mean(x == 0, 0, self.dtype) for x in (self.fake, self.real)])

    def extent(self) -> Float[Array, ""]:
        """The largest difference between two values of one entry."""
        samples = clip_to_finite(jnp.concatenate([self.fake, self.real]))
        return jnp.max(jnp.ptp(samples, axis=0))

    def map(
        self, of_rows: Callable[[Rows, Array | None], Array], samples: Float[Array, "points dim"]
    ) -> Array:
        """One result a direction. `of_rows` takes these finite samples' projections on a block.

        It takes that block of directions too.
        """
        axis_name, directions = self._axis_name, self.directions
        if directions is None:
            return collectives.from_parts(of_rows(samples.T, None), axis_name)[:1]
        samples -= _centre(self.real)[None]
        padding = (0, -len(directions) % collectives.count(axis_name)), (0, 0)
        own = collectives.own_part(jnp.pad(directions, padding, "edge"), axis_name)
        block_size = _PROJECTIONS_PER_BLOCK // len(samples)
        results = _map_blocks(lambda x: of_rows(_project(samples, x), x), own, block_size)
        return collectives.from_parts(results, axis_name)[: len(directions)]

    def cannot_be_ordered(self) -> Bool[Array, ""]:
        """Whether there is a NaN, or the same infinity in both samples."""
        fake, real = lax.stop_gradient((self.fake, self.real))
        highest = jnp.minimum(jnp.max(fake, axis=0), jnp.max(real, axis=0))
        lowest = jnp.maximum(jnp.min(fake, axis=0), jnp.min(real, axis=0))
        has_nan = jnp.isnan(fake).any() | jnp.isnan(real).any()
        return has_nan | jnp.any((highest == jnp.inf) | (lowest == -jnp.inf))


def _project(samples: Float[Array, "points dim"], directions: Array) -> Rows:
    precision = "highest" if samples.shape[1] <= MAX_ELEMENTWISE_DIM else None
    return clip_to_finite(jnp.einsum("ld,nd->ln", directions, samples, precision=precision))


def _map_blocks(along: Callable[[Array], Array], directions: Array, max_size: int) -> Array:
    """With several blocks, the backward pass redoes all but the sorts, to save memory."""
    blocks = in_blocks(directions, max_size, mode="edge")
    if len(blocks) == 1:
        return along(directions)
    along = jax.checkpoint(along, policy=jax.checkpoint_policies.save_only_these_names(ORDER))
    return lax.collapse(lax.map(along, blocks), 0, 2)[: len(directions)]


def _centre(real: Float[Array, "N dim"]) -> Float[Array, " dim"]:
    """What to subtract, as a common offset would not survive low-precision products.

    It is a median, which unlike the mean stays among the samples if one is an outlier.
    """
    few = lax.stop_gradient(real[:: ceil_div(len(real), _SAMPLES_FOR_CENTRE)])
    middle = jnp.sort(few, axis=0)[len(few) // 2]
    return jnp.where(jnp.isfinite(middle), clip_to_finite(middle), 0)
