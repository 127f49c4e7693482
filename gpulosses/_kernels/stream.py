"""Hides the latency of device memory, with the copy engine."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

STAGES = 3


@dataclasses.dataclass(frozen=True)
class Stream:
    """Copies tiles to shared memory a few steps before they are used.

    Attributes:
        sources: from a step to the windows of device memory that it needs.
        scratch: references to what `Stream.allocate` asked for.
        num_steps: when to stop.
    """

    sources: Callable[[Array], Sequence[Any]]
    scratch: tuple[Sequence[Any], Any]
    num_steps: Array | int

    @staticmethod
    def allocate(*buffers: Any) -> tuple[Sequence[Any], Any]:
        """Takes one buffer for each window, with `STAGES` on its first axis."""
        return buffers, plgpu.Barrier(num_arrivals=len(buffers), num_barriers=STAGES)

    def start(self) -> None:
        for step in range(STAGES - 1):
            self._fetch(jnp.asarray(step))

    def wait(self, step: Array) -> list[Any]:
        buffers, barriers = self.scratch
        stage = lax.rem(step, STAGES)
        plgpu.barrier_wait(barriers.at[stage])
        return [buffer.at[stage] for buffer in buffers]

    def advance(self, step: Array) -> None:
        """Refills the stage before `step`. Threads must have synchronised since they read it."""
        self._fetch(step + STAGES - 1)

    def _fetch(self, step: Array) -> None:
        buffers, barriers = self.scratch

        @pl.when(step < self.num_steps)
        def _() -> None:
            stage = lax.rem(step, STAGES)
            for source, buffer in zip(self.sources(step), buffers, strict=True):
                plgpu.copy_gmem_to_smem(source, buffer.at[stage], barriers.at[stage])
