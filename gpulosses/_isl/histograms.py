"""Rank histograms along many directions: the temperature, the back ends and the VJP."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from gpulosses._core import collectives
from gpulosses._core.arguments import compute_dtype, static_shape
from gpulosses._core.autodiff import Formula, Pullback, with_vjp
from gpulosses._core.compat import matmul_precision
from gpulosses._core.dispatch import TMA, WGMMA, Implementation, Kernel, Need, Op, float32_only
from gpulosses._core.partitioning import Axes, Split
from gpulosses._core.sharding import gathered, spec_of
from gpulosses._isl import reference, temperatures
from gpulosses._isl.summaries import one_unless_zero

HistogramKind = Literal["exact", "rbf"]
HISTOGRAMS = ("exact", "rbf")

_RBF_WIDTH = 0.1
# Storing the gaps and their projections pays for long vectors, and takes up to 256 MiB for each.
_MIN_STORED_DIM, _MAX_STORED = 256, 2**26

_PER_FAKE, _PER_DIRECTION = ("samples", None, None), ("directions", None)
# Of the fakes, the real samples, the directions, their temperatures and a cotangent.
_ARGUMENTS = _PER_FAKE, ("samples", None), _PER_DIRECTION, ("directions",), _PER_DIRECTION


@dataclasses.dataclass(frozen=True)
class _Backends:
    """Runs one of the four passes that `reference.Passes` and `kernels.passes.Passes` both have."""

    rbf_width: float | None
    precision: str
    finds_temperature: bool
    implementation: Implementation

    def run(self, pick: Callable[[Any], Formula], result: Axes, *arrays: Array) -> Array:
        """`pick` takes a `Passes`, and returns the method to call on the arrays after the third."""

        def through(passes: Callable[..., Any]) -> Callable[..., list[Array]]:
            return lambda *x: [pick(passes(*x[:3], self.rbf_width, self.precision))(*x[3:])]

        (num_samples, num_fakes, dim), count = static_shape(arrays[0]), static_shape(arrays[2])[0]
        few_fakes = Need(num_fakes <= 64, f"the ISL kernels take K up to 64, and K is {num_fakes}")
        needs = [float32_only(arrays[0]), few_fakes]
        fits_registers = Need(dim <= 8 and num_fakes * dim <= 64, "the samples are too long")
        fits_memory = num_samples * num_fakes * max(dim, count) <= _MAX_STORED
        is_worth_storing = Need(dim >= _MIN_STORED_DIM and fits_memory, "the gaps are too many")
        kernel = functools.partial(Kernel, settings=(self.rbf_width, self.precision))
        narrow, stored, wide = map(through, (_narrow_passes, _stored_passes, _wide_passes))
        kernels = [
            kernel("narrow ISL", narrow, [], [*needs, fits_registers], _narrow_wins),
            kernel("stored ISL", stored, [], [*needs, is_worth_storing], _stored_wins),
            kernel("wide ISL", wide, [TMA, WGMMA], needs, self._wide_wins),
        ]
        split = Split(_ARGUMENTS[: len(arrays)], [result])
        return Op(through(reference.Passes), kernels, split, self.implementation)(*arrays)[0]

    def bin_sums(self, *arrays: Array) -> Float[Array, "directions bins"]:
        return self.run(lambda passes: passes.bin_sums, _PER_DIRECTION, *arrays)

    def vjp(self, _: Any, *arrays: Array) -> tuple[Array, Pullback]:
        return self.bin_sums(*arrays), jax.tree_util.Partial(self._pullback, arrays)

    def _pullback(self, arrays: tuple[Array, ...], cotangent: Array) -> tuple[Array, ...]:
        _, _, directions, scales = arrays
        # Two passes, so that XLA drops the one whose gradient nobody asked for.
        d_fake = self.run(lambda passes: passes.fake_gradient, _PER_FAKE, *arrays, cotangent)
        d_directions = self.run(
            lambda passes: passes.direction_gradient, _PER_DIRECTION, *arrays, cotangent
        )
        # The sums depend only on `fake - real` and on `directions / scales`.
        d_scales = -jnp.sum(d_directions * directions, axis=1) / scales
        return d_fake, -jnp.sum(d_fake, axis=1), d_directions, d_scales

    def _wide_wins(
        self, fake: tuple[int, ...], _: Any, directions: tuple[int, ...], *__: Any
    ) -> Need:
        """It pays for a whole tile of directions, and needs many fakes to fill the card."""
        count, dim = fake[0] * fake[1], fake[2]
        # What XLA spends on a fake grows with the directions, and for the exact histogram with K.
        work = directions[0] * (10 + (fake[1] if self.rbf_width is None else 2))
        # The kernel projects again in each pass, where XLA projects long vectors once.
        min_count = max(4096, dim * (16 if self.finds_temperature else 8))
        sizes = f"{count:,} fakes of {dim:,} entries along {directions[0]:,} directions"
        return Need(work >= 640 and count >= min_count, f"XLA is faster on {sizes}")


def _narrow_wins(_: Any, __: Any, directions: tuple[int, ...], *___: Any) -> Need:
    """Its threads are divided by direction."""
    return Need(directions[0] >= 4, "XLA is faster along fewer than 4 directions")


def _stored_wins(_: Any, __: Any, directions: tuple[int, ...], *___: Any) -> Need:
    """It pays for 128 directions."""
    return Need(directions[0] >= 48, "XLA is faster along fewer than 48 directions")


def _narrow_passes(*args: Any) -> Any:
    from gpulosses._isl.kernels.narrow import Narrow

    return Narrow(*args)


def _stored_passes(*args: Any) -> Any:
    from gpulosses._isl.kernels.stored import Stored

    return Stored(*args)


def _wide_passes(*args: Any) -> Any:
    from gpulosses._isl.kernels.wide import Wide

    return Wide(*args)


@functools.partial(jax.jit, static_argnums=(5, 6, 7))
def sliced_histograms(
    fake: Array,
    real: Array,
    directions: Array | None,
    temperature: Array | None,
    dither_key: PRNGKeyArray | None,
    histogram: HistogramKind,
    axis_name: collectives.AxisName,
    implementation: Implementation,
) -> Float[Array, "directions bins"]:
    """One normalised histogram a direction. `directions=None` stands for scalar samples."""
    dtype = compute_dtype(fake, real, directions)
    if directions is None:
        directions = jnp.ones((1, 1), dtype)
    fake = fake.astype(dtype).reshape(*fake.shape[:2], -1)
    real = real.astype(dtype).reshape(real.shape[0], -1)
    directions = directions.astype(dtype).reshape(len(directions), -1)
    rbf_width = _RBF_WIDTH if histogram == "rbf" else None
    backends = _Backends(rbf_width, matmul_precision(), temperature is None, implementation)

    if temperature is None:
        constants = lax.stop_gradient((fake, real, directions))
        log_gap_sums = backends.run(lambda passes: passes.log_gap_sums, _PER_DIRECTION, *constants)
        zeros = temperatures.zeros_along(_zero_shares(*constants[:2], axis_name), directions)
        scales = temperatures.automatic(collectives.sum_across(log_gap_sums, axis_name), zeros)
    else:
        scales = jnp.full(len(directions), temperatures.given(temperature, dtype))
    if dither_key is not None:
        # The noise becomes one more coordinate, which each direction weights by its temperature.
        shape = (real.shape[0] * collectives.count(axis_name), 1)
        noise = collectives.own_part(jax.random.logistic(dither_key, shape, dtype), axis_name)
        fake = jnp.pad(fake, ((0, 0), (0, 0), (0, 1)))
        real = jnp.pad(real, ((0, 0), (0, 1))) + jnp.pad(noise, ((0, 0), (real.shape[1], 0)))
        directions = jnp.concatenate([directions, scales[:, None]], axis=1)
    bin_sums = with_vjp(backends.bin_sums, backends.vjp, allows_jvp=implementation == "xla")
    sums = collectives.sum_across(bin_sums(fake, real, directions, scales), axis_name)
    return sums / jnp.sum(sums, axis=1, keepdims=True)


def _zero_shares(
    fake: Array, real: Array, axis_name: collectives.AxisName
) -> Float[Array, "1 dim"]:
    """For each entry, the share of the pairs in which either sample is exactly 0."""
    # One fake for each real sample is enough, but JAX cannot slice a sharded axis.
    few = fake if spec_of(fake)[1] else fake[:, :1]
    nonzero = jnp.mean(
        one_unless_zero(jnp.minimum(jnp.abs(few), jnp.abs(real)[:, None])), axis=(0, 1)
    )
    total = collectives.sum_across(gathered(nonzero), axis_name)
    return 1 - total[None] / collectives.count(axis_name)
