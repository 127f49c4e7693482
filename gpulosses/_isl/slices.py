"""Two whole samples, and their projections on each direction, which the sorting losses share."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from gpulosses._core import collectives
from gpulosses._core.arguments import compute_dtype
from gpulosses._core.autodiff import batched_with, straight_through, vary_together
from gpulosses._core.numerics import ceil_div
from gpulosses._core.sharding import explicit_mesh, gathered
from gpulosses._isl.directions import in_blocks
from gpulosses._isl.gaps import clip_to_finite
from gpulosses._isl.reference import MAX_ELEMENTWISE_DIM
from gpulosses._isl.sorting import KEPT, Rows
from gpulosses._isl.summaries import Extremes, centre_of, extremes_of, zero_shares_of

_PROJECTIONS_PER_BLOCK = 2**25


class Slices:
    """The devices along `axis_name` each take all the samples, and divide up the directions.

    Attributes:
        fake: of shape `(M, dim)`, in the compute dtype.
        real: of shape `(N, dim)`.
        directions: of shape `(num_directions, dim)`, or `None` for scalar samples, which have one.
    """

    def __init__(
        self, fake: Array, real: Array, directions: Array | None, axis_name: collectives.AxisName
    ) -> None:
        self.dtype, self._axis_name = compute_dtype(fake, real, directions), axis_name

        def flat(x: Array) -> Array:
            return gathered(x).astype(self.dtype).reshape(len(x), -1)

        fake, real = (collectives.concatenated(flat(x), axis_name) for x in (fake, real))
        if explicit_mesh(fake, real) is not None:
            # If a `vmap` along such an axis mapped only one, JAX could not stack or index the two.
            fake, real = batched_with(real[0, 0], fake), batched_with(fake[0, 0], real)
        self.fake, self.real = fake, real
        self.directions = None if directions is None else flat(directions)
        self.num_directions = 1 if directions is None else len(directions)
        self._centre = None if directions is None else centre_of(self.real)

    def some_gaps(self, count: int) -> Rows:
        """Between each of up to `count` evenly spaced fakes and each of as many real samples."""
        fake, real = (clip_to_finite(x[:: ceil_div(len(x), count)]) for x in (self.fake, self.real))
        fake, real = self._project(fake, real, self.directions)
        return (fake[:, :, None] - real[:, None]).reshape(len(fake), -1)

    def zero_shares(self) -> Float[Array, "2 dim"]:
        return jnp.stack(zero_shares_of(self.fake, self.real))

    def extent(self) -> Float[Array, ""]:
        """The largest difference between two values of one entry."""
        fake, real = self._extremes
        lowest, highest = (
            jnp.minimum(fake.lowest, real.lowest),
            jnp.maximum(fake.highest, real.highest),
        )
        return jnp.max(clip_to_finite(highest) - clip_to_finite(lowest))

    def cannot_be_ordered(self) -> Bool[Array, ""]:
        """Whether there is a NaN, or the same infinity in both samples."""
        fake, real = self._extremes
        share_infinity = jnp.minimum(fake.highest, real.highest) == jnp.inf
        share_infinity |= jnp.maximum(fake.lowest, real.lowest) == -jnp.inf
        return jnp.any(share_infinity | jnp.isnan(fake.highest) | jnp.isnan(real.highest))

    def has_infinity(self) -> Bool[Array, " dim"]:
        fake, real = (jnp.isinf(x.lowest) | jnp.isinf(x.highest) for x in self._extremes)
        return fake | real

    def map(
        self,
        of_rows: Callable[..., Array],
        *per_direction: Array,
        finite: Callable[[Array], Array] = clip_to_finite,
    ) -> Array:
        """`of_rows(fake, real, *per_direction)` on the projections, in blocks of directions.

        Its result has one row a direction. `finite` replaces the infinities among the samples.
        """
        axis_name, fake, real = self._axis_name, finite(self.fake), finite(self.real)
        if self.directions is None:
            result = of_rows(*self._project(fake, real, None), *per_direction)
            return collectives.from_parts(result, axis_name)[:1]

        def own_part(x: Array) -> Array:
            padding = [(0, -len(x) % collectives.count(axis_name))] + [(0, 0)] * (x.ndim - 1)
            return collectives.own_part(jnp.pad(x, padding, "edge"), axis_name)

        def along(block: list[Array]) -> Array:
            return of_rows(*self._project(fake, real, block[0]), *block[1:])

        own = [own_part(x) for x in (self.directions, *per_direction)]
        results = _map_blocks(along, own, _PROJECTIONS_PER_BLOCK // (len(fake) + len(real)))
        return collectives.from_parts(results, axis_name)[: self.num_directions]

    @functools.cached_property
    def _extremes(self) -> list[Extremes]:
        return extremes_of(self.fake, self.real)

    def _project(self, fake: Array, real: Array, directions: Array | None) -> tuple[Rows, Rows]:
        if directions is None or self._centre is None:
            return fake.T, real.T
        precision = "highest" if fake.shape[1] <= MAX_ELEMENTWISE_DIM else None
        product = functools.partial(jnp.einsum, "ld,nd->ln", precision=precision)
        samples = vary_together([x - self._centre[None] for x in (fake, real)])
        # One product rounds equal samples equally. Only the derivatives come from two, so that a
        # sample which is not differentiated costs the backward pass nothing.
        both = product(*lax.stop_gradient((directions, jnp.concatenate(samples))))
        pairs = zip(samples, jnp.split(both, [len(fake)], axis=1), strict=True)
        fake, real = (straight_through(product(directions, x), rows) for x, rows in pairs)
        return clip_to_finite(fake), clip_to_finite(real)


def _map_blocks(along: Callable[[list[Array]], Array], arrays: list[Array], max_size: int) -> Array:
    """With several blocks, the backward pass redoes all but the sorts, to save memory."""
    blocks = [in_blocks(x, max_size, mode="edge") for x in arrays]
    if len(blocks[0]) == 1:
        return along(arrays)
    along = jax.checkpoint(along, policy=jax.checkpoint_policies.save_only_these_names(KEPT))
    return lax.collapse(lax.map(along, blocks), 0, 2)[: len(arrays[0])]
