"""The four passes over all pairs of a sample and a direction, in plain JAX."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from gpulosses._core.arguments import static_shape
from gpulosses._core.autodiff import add_up
from gpulosses._core.compat import in_mesh, materialize
from gpulosses._core.sharding import broadcast_like, explicit_mesh
from gpulosses._isl import bins
from gpulosses._isl.bins import PerFake, Temperatures
from gpulosses._isl.directions import in_blocks, map_blocks
from gpulosses._isl.gaps import clip_to_finite
from gpulosses._isl.temperatures import log_gap_sums

Directions = Float[Array, "directions dim"]
BinSums = Float[Array, "directions bins"]
# Takes the same few fakes from any array that has them on its second axis.
Cut = Callable[[Array], Array]

_PROJECTIONS_PER_BLOCK = 2**23
# The most that a matrix product takes or gives for each sample: 125 MiB for a thousand of them.
_ENTRIES_PER_SAMPLE = 2**15
# Up to here a matrix product is slower than multiplying and adding, and less precise.
MAX_ELEMENTWISE_DIM = 4


class Passes:
    """The gaps `fake - real` along each direction, made and used in blocks of directions.

    Subtracting before projecting keeps a large common offset out of low-precision products. No loop
    runs over the samples, which may be sharded.

    Args:
        fake: the generated samples.
        real: the data.
        directions: what to project on.
        rbf_width: of the rbf histogram's bins, or `None` for the exact histogram.
        precision: of the matrix products.
    """

    def __init__(
        self,
        fake: Float[Array, "N K dim"],
        real: Float[Array, "N dim"],
        directions: Directions,
        rbf_width: float | None,
        precision: str,
    ) -> None:
        self._fake, self._real, self._directions = fake, real, directions
        self._all_gaps = _gaps(fake, real)
        # In jax 0.11.2, the zeros that start a loop keep their sharding only while a mesh is set.
        self._mesh = explicit_mesh(fake, real, directions)
        self._rbf_width = rbf_width
        self._einsum = functools.partial(jnp.einsum, precision=precision)
        num_samples, num_fakes, dim = static_shape(fake)
        self._is_elementwise = dim <= MAX_ELEMENTWISE_DIM
        self._block_size = max(1, _PROJECTIONS_PER_BLOCK // (num_samples * num_fakes))
        if not self._is_elementwise:
            # Each block reads all the gaps and rewrites their gradient, so it should outweigh both.
            self._block_size = max(self._block_size, min(2 * dim, _ENTRIES_PER_SAMPLE // num_fakes))
        per_sample = max(_ENTRIES_PER_SAMPLE, _PROJECTIONS_PER_BLOCK // num_samples)
        is_cut = fake.shape[1] == num_fakes and num_fakes * dim > per_sample  # Not if symbolic.
        self._fakes_per_product = max(1, per_sample // dim) if is_cut else None

    def log_gap_sums(self) -> Float[Array, "directions 4"]:
        """What the automatic temperature is made from."""
        return self._map_blocks(lambda block: log_gap_sums(self._project(block), axis=(1, 2)))

    def bin_sums(self, temperatures: Temperatures) -> BinSums:
        """The histograms before they are normalised."""

        def block(directions: Directions, temperatures: Temperatures) -> BinSums:
            return bins.sums(self._project(directions), temperatures, self._rbf_width)

        return self._map_blocks(block, temperatures)

    def fake_gradient(
        self, temperatures: Temperatures, cotangent: BinSums
    ) -> Float[Array, "N K dim"]:
        """The pullback of `bin_sums` to the fakes."""

        def to_fakes(derivatives: PerFake, directions: Directions) -> Array:
            if self._is_elementwise:
                axes = [jnp.sum(derivatives * x[:, None, None], axis=0) for x in directions.T]
                # Otherwise XLA would write out the rbf derivatives before it sums them.
                return jnp.stack(materialize(axes)).T
            if len(directions) >= static_shape(directions)[1]:
                return self._einsum("lkn,ld->nkd", derivatives, directions)
            # Otherwise XLA would transpose the product, which is larger than the derivatives.
            return self._einsum("nkl,ld->nkd", materialize(derivatives.T), directions)

        @jax.checkpoint
        def add_block(total: Array, block: list[Array]) -> tuple[Array, None]:
            derivatives = self._derivatives(*block)

            def add(total: Array, start: Array | int, cut: Cut) -> Array:
                part = cut(total) + to_fakes(cut(derivatives), block[0])
                return lax.dynamic_update_slice_in_dim(total, part, start, axis=1)

            return self._fold_fakes(add, total), None

        directions = self._directions
        with in_mesh(self._mesh):
            if len(directions) <= self._block_size:
                derivatives = self._derivatives(directions, temperatures, cotangent)
                return broadcast_like(to_fakes(derivatives, directions), self._fake)
            fills = (directions, 0), (temperatures, 1), (cotangent, 0)  # This padding adds 0.
            blocks = [in_blocks(x, self._block_size, constant_values=fill) for x, fill in fills]
            return lax.scan(add_block, jnp.zeros_like(self._all_gaps).swapaxes(0, 1), blocks)[0]

    def direction_gradient(self, temperatures: Temperatures, cotangent: BinSums) -> Directions:
        """The pullback of `bin_sums` to the directions."""
        # This contracts the sharded samples, so an explicit mesh needs the result's sharding.
        sharding = None if self._mesh is None else jax.NamedSharding(self._mesh, jax.P())
        product = functools.partial(self._einsum, "lkn,knd->ld", out_sharding=sharding)

        def block(*block: Array) -> Directions:
            derivatives = self._derivatives(*block)
            if self._is_elementwise:
                axes = jnp.unstack(self._all_gaps[None], axis=3)
                return jnp.stack([jnp.sum(derivatives * gaps, (1, 2)) for gaps in axes], axis=1)

            def add(total: Directions, _: Array | int, cut: Cut) -> Directions:
                return total + product(cut(derivatives), self._some_gaps(cut))

            return self._fold_fakes(add, jnp.zeros_like(product(derivatives, self._all_gaps)))

        return self._map_blocks(block, temperatures, cotangent)

    def _project(self, directions: Directions) -> PerFake:
        if self._is_elementwise:
            axes = range(directions.shape[1])
            return add_up(directions[:, i, None, None] * self._all_gaps[None, ..., i] for i in axes)
        product = functools.partial(self._einsum, "ld,knd->lkn", directions)

        def write(whole: PerFake, start: Array | int, cut: Cut) -> PerFake:
            part = product(self._some_gaps(cut))
            return lax.dynamic_update_slice_in_dim(whole, part, start, axis=1)

        return self._fold_fakes(write, jnp.zeros_like(product(self._all_gaps)))

    def _derivatives(
        self, directions: Directions, temperatures: Array, cotangent: Array
    ) -> PerFake:
        return bins.derivatives(self._project(directions), temperatures, cotangent, self._rbf_width)

    def _some_gaps(self, cut: Cut) -> Float[Array, "fakes N dim"]:
        if self._fakes_per_product is None:
            return self._all_gaps  # Made once, outside the loop over blocks.
        return _gaps(cut(self._fake), self._real)

    def _fold_fakes(self, step: Callable[[Array, Array | int, Cut], Array], carry: Array) -> Array:
        """Runs `step` on a few fakes at a time, as all their gaps are as large as the input."""
        if (size := self._fakes_per_product) is None:
            return step(carry, 0, lambda x: x)

        def on(start: Array | int, size: int, carry: Array) -> Array:
            return step(carry, start, lambda x: lax.dynamic_slice_in_dim(x, start, size, axis=1))

        count, rest = divmod(self._fake.shape[1], size)
        carry = lax.fori_loop(0, count, jax.checkpoint(lambda i, x: on(i * size, size, x)), carry)
        return on(count * size, rest, carry) if rest else carry

    def _map_blocks(self, function: Callable[..., Array], *per_direction: Array) -> Array:
        with in_mesh(self._mesh):
            return map_blocks(function, self._block_size, self._directions, *per_direction)


def _gaps(fake: Float[Array, "N K dim"], real: Float[Array, "N dim"]) -> Float[Array, "K N dim"]:
    return clip_to_finite(fake - real[:, None]).swapaxes(0, 1)
