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
        buffers: one for each window, with `STAGES` on the first axis.
        barriers: one for each stage.
        num_steps: when to stop.
    """

    sources: Callable[[Array], Sequence[Any]]
    buffers: Sequence[Any]
    barriers: Any
    num_steps: Array | int

    @staticmethod
    def scratch(*buffers: Any) -> tuple[Sequence[Any], Any]:
        return buffers, plgpu.Barrier(num_arrivals=len(buffers), num_barriers=STAGES)

    def start(self) -> None:
        for step in range(STAGES - 1):
            self._fetch(jnp.asarray(step))

    def wait(self, step: Array) -> list[Any]:
        stage = lax.rem(step, STAGES)
        plgpu.barrier_wait(self.barriers.at[stage])
        return [buffer.at[stage] for buffer in self.buffers]

    def advance(self, step: Array) -> None:
        """Refills the stage before `step`. Threads must have synchronised since they read it."""
        self._fetch(step + STAGES - 1)

    def _fetch(self, step: Array) -> None:
        @pl.when(step < self.num_steps)
        def _() -> None:
            stage = lax.rem(step, STAGES)
            for source, buffer in zip(self.sources(step), self.buffers, strict=True):
                plgpu.copy_gmem_to_smem(source, buffer.at[stage], self.barriers.at[stage])
