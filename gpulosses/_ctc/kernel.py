"""A loop over the frames inside one kernel, with a block for each sequence.

Each thread holds a few states, and passes them to its neighbours through shared memory.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from gpulosses._core.numerics import ceil_div
from gpulosses._mosaic import WARPGROUP, intrinsics
from gpulosses._mosaic.lanes import Lanes
from gpulosses._mosaic.launch import f32_array, launch
from gpulosses._mosaic.registers import Fragment
from gpulosses._mosaic.short_rows import synchronize

# A load from global memory takes as long as several frames, so a group of them is loaded ahead.
_LOADED_ENTRIES, _MAX_GROUP = 64, 8

# From the carried values of a state and of its two neighbours, its constants and its frame's
# inputs, to its next carried values and its results. All are scalars.
Step = Callable[[list[list[Array]], list[Array], list[Array]], tuple[list[Array], list[Array]]]


def scan(
    step: Step,
    start: Sequence[Float[Array, "batch states"]],
    outside: Sequence[float],
    constants: Sequence[Float[Array, "batch states"]],
    frames: Sequence[Float[Array, "frames batch _states"]],
    num_results: int,
    reverse: bool,
) -> list[Float[Array, "frames batch states"]]:
    """The results of every frame.

    Args:
        step: what each state does.
        start: the carried values before the first frame.
        outside: those of a neighbour that lies beyond the states.
        constants: for each state.
        frames: the inputs, for each state or with one for all.
        num_results: of the step.
        reverse: goes back in time, with the next two states as neighbours and not the last two.
    """
    (num_frames, batch, width), count = frames[0].shape, len(start)
    lanes = Lanes(width, WARPGROUP, 1)
    fragment, [size] = lanes.fragment, lanes.fragment.shape
    group = max(1, min(_LOADED_ENTRIES // (fragment.num_vectors * len(frames)), _MAX_GROUP))
    types = [f32_array()] * (3 * count + len(constants) + len(frames))

    def flat_step(*values: Array) -> Any:
        sources = [list(values[i * count : (i + 1) * count]) for i in range(3)]
        return step(sources, list(values[3 * count : -len(frames)]), list(values[-len(frames) :]))

    def body(starts: Any, constants: Any, inputs: Any, *targets: Any, buffers: Any) -> None:
        sequence = lax.axis_index("block")
        carried, fixed = (
            [lanes.load(x, width, Fragment().full(sequence)) for x in refs]
            for refs in (starts, constants)
        )

        def row_of(time: Array) -> Array:
            time = jnp.minimum(time, num_frames - 1)
            return Fragment().full((num_frames - 1 - time if reverse else time) * batch + sequence)

        def load_group(first: Array) -> list[list[Array]]:
            pairs = list(zip(inputs, frames, strict=True))
            return [
                [lanes.load(x, y.shape[2], row_of(first + i)) for x, y in pairs]
                for i in range(group)
            ]

        def neighbours(carried: list[Array], time: Array) -> list[Array]:
            # Frames take turns in two halves of the buffers, so that one barrier is enough.
            half, states, found = (time & 1) * size, lanes.columns(), []
            for buffer, x in zip(buffers, carried, strict=True):
                intrinsics.scatter(buffer, half + states, states >= 0, x, fragment)
            synchronize()
            for others in (states + i if reverse else states - i for i in (1, 2)):
                places = half + jnp.minimum(jnp.maximum(others, 0), width - 1)
                for buffer, fill in zip(buffers, outside, strict=True):
                    value = intrinsics.gather(buffer, places, fragment)
                    found.append(jnp.where((others >= 0) & (others < width), value, fill))
            return found

        def on_group(index: Array, state: Any) -> Any:
            (carried, loaded), ahead = state, load_group((index + 1) * group)
            for i, frame in enumerate(loaded):
                time = index * group + i
                args = [*carried, *neighbours(carried, time), *fixed, *frame]
                values = lanes.run(flat_step, args, types)
                carried, is_real = values[:count], Fragment().full(time) < num_frames
                for target, x in zip(targets, values[count:], strict=True):
                    lanes.store(target, width, row_of(time), is_real, x)
            return carried, ahead

        lax.fori_loop(0, ceil_div(num_frames, group), on_group, (carried, load_group(jnp.int32(0))))

    results = [f32_array(frames[0].size)] * num_results
    buffers = [plgpu.SMEM((2 * size,), jnp.float32)] * count
    arrays = ([x.ravel().astype(jnp.float32) for x in y] for y in (start, constants, frames))
    return [
        x.reshape(frames[0].shape)
        for x in launch(body, "ctc", results, batch, buffers=buffers)(*arrays)
    ]
