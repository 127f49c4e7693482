"""Goes through every pair of a sample and a direction when projecting is most of the work.

The projected gaps of long vectors are small beside the vectors. So one library product writes them
out, and XLA shares it between the passes. A thread owns one direction, and loops over the samples.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from gpulosses._isl.bins import Temperatures
from gpulosses._isl.kernels import pairs
from gpulosses._isl.kernels.pairs import AddPair, Parameters, Registers
from gpulosses._isl.kernels.passes import Passes, Totals
from gpulosses._isl.reference import BinSums
from gpulosses._mosaic import NUM_SMS, WARPGROUP
from gpulosses._mosaic.launch import block_index, f32_array, launch, pad_to, split_evenly
from gpulosses._mosaic.registers import load_per_thread, zeros

_BLOCKS = 4 * NUM_SMS
_MIN_LOOP_LENGTH = 4


class Stored(Passes):
    def _sum(self, add: AddPair, parameters: Parameters, width: int) -> Totals:
        def run(samples: Any, pair: Any, columns: Any, out_ref: Any) -> None:
            start, stop = samples
            totals = lax.fori_loop(start, stop, lambda i, x: add(x, *pair(i)), [zeros()] * width)
            for i, total in enumerate(totals):
                out_ref[block_index(self._num_blocks)[0], i, columns] = total

        partial_sums = self._launch(run, "sum", (self._splits[0], width), parameters)
        return jnp.sum(partial_sums, axis=0).T[: len(self.directions)]

    def fake_gradient(self, temperatures: Temperatures, cotangent: BinSums) -> Array:
        derivatives = self._stored_derivatives(temperatures, cotangent)
        return self._product(derivatives, self._padded_directions).reshape(self.fake.shape)

    def direction_gradient(self, temperatures: Temperatures, cotangent: BinSums) -> Array:
        derivatives = self._stored_derivatives(temperatures, cotangent)
        return self._product(derivatives.T, self._gaps)[: len(self.directions)]

    def _stored_derivatives(
        self, temperatures: Temperatures, cotangent: BinSums
    ) -> Float[Array, "fakes padded_directions"]:
        derivatives, parameters = self._derivatives(temperatures, cotangent)
        num_samples, num_fakes, _ = self.fake.shape

        def run(samples: Any, pair: Any, columns: Any, out_ref: Any) -> None:
            @pl.loop(*samples)
            def _(sample: Array) -> None:
                for k, derivative in enumerate(derivatives(*pair(sample))):
                    out_ref[sample * num_fakes + k, columns] = derivative

        return self._launch(run, "derivatives", (num_samples * num_fakes,), parameters)

    def _launch(
        self, run: Callable[..., None], name: str, rows: tuple[int, ...], parameters: Parameters
    ) -> Array:
        """`run` takes a block's range of samples, their pairs, its directions and the result."""
        (num_samples, num_fakes, _), (num_splits, split_size) = self.fake.shape, self._splits
        width = self._num_blocks * WARPGROUP

        def body(projections_ref: Any, parameters_ref: Any, out_ref: Any) -> None:
            split, block = block_index(self._num_blocks)
            columns, first = pl.ds(block * WARPGROUP, WARPGROUP), split * split_size

            def load(ref: Any, start: Array | int, count: int) -> Registers:
                return [load_per_thread(ref.at[start + i, columns]) for i in range(count)]

            values = load(parameters_ref, 0, parameters.shape[1])

            def pair(sample: Array) -> tuple[Registers, Registers]:
                return load(projections_ref, sample * num_fakes, num_fakes), values

            run((first, jnp.minimum(first + split_size, num_samples)), pair, columns, out_ref)

        result, num_blocks = f32_array(*rows, width), num_splits * self._num_blocks
        kernel = launch(body, f"isl_stored_{name}", result, num_blocks)
        projections = self._product(self._gaps, self._padded_directions.T)
        return kernel(projections, pad_to(parameters.T, parameters.shape[1], width))

    @property
    def _gaps(self) -> Float[Array, "fakes dim"]:
        return pairs.gap(self.fake, self.real[:, None]).reshape(-1, self.fake.shape[2])

    @property
    def _num_blocks(self) -> int:
        return pl.cdiv(len(self.directions), WARPGROUP)

    @property
    def _padded_directions(self) -> Float[Array, "padded_directions dim"]:
        return pad_to(self.directions, self._num_blocks * WARPGROUP, self.fake.shape[2])

    @property
    def _splits(self) -> tuple[int, int]:
        count = len(self.fake)
        return split_evenly(count, min(_BLOCKS // self._num_blocks, count // _MIN_LOOP_LENGTH))

    def _product(self, left: Array, right: Array) -> Array:
        return jnp.matmul(left, right, precision=self.precision)
