"""CTC's loops over the frames, in XLA and in the kernel."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from gpulosses._core import partitioning
from gpulosses._core.arguments import static_shape
from gpulosses._core.autodiff import add_up
from gpulosses._core.compat import linear_call, materialize
from gpulosses._core.dispatch import Implementation, Kernel, Need, Op, float32_only
from gpulosses._ctc.states import Jumps, Split, States, advance, shift, sources_of, unreachable

# On a GPU, each iteration of XLA's loop costs more launches than the frame inside it.
_UNROLL = 8
_MAX_STATES, _MAX_ENTRIES = 4096, 2**31 - 2**20  # A block holds the states, and counts in 32 bits.


def history(
    implementation: Implementation,
    start: Split,
    jumps: Jumps,
    emissions: States,
    is_padding: Bool[Array, "frames batch 1"],
) -> Split:
    """The states after each frame. It is not to be differentiated."""
    arrays = emissions, is_padding, *start, *jumps
    return Split(*_run(_history_in_xla, _history_in_kernel, 2, implementation, arrays))


def mixed(implementation: Implementation, direct: States, posteriors: list[States]) -> States:
    """In each frame, `direct` plus the last frame's results, mixed by their posteriors."""

    def transposed(*arrays: Array) -> States:
        return _run(_unmixed_in_xla, _unmixed_in_kernel, 1, implementation, arrays)[0]

    return linear_call(_mixed_in_xla, transposed, direct, *posteriors)


def _run(
    in_xla: Any, in_kernel: Any, num_results: int, implementation: Implementation, arrays: Any
) -> Any:
    frames, batch, states = static_shape(arrays[0])
    too_long = f"the kernel takes up to {_MAX_STATES // 2 - 1:,} labels, not {states // 2:,}"
    too_large = f"the kernel takes up to {_MAX_ENTRIES:,} states in all frames"
    needs = [
        float32_only(arrays[0]),
        Need(states <= _MAX_STATES, too_long),
        Need(frames * batch * states <= _MAX_ENTRIES, too_large),
    ]
    kernel = Kernel("CTC", in_kernel, [], needs, smem_bytes=24 * (states + 128))
    axes = None, "batch", None
    split = partitioning.Split([axes[-x.ndim :] for x in arrays], [axes] * num_results)
    return Op(in_xla, [kernel], split, implementation)(*arrays)


def _history_in_xla(
    emissions: States, is_padding: Array, whole: States, rest: States, *jumps: Any
) -> Any:
    # The two parts travel as one complex array, so that a frame is one kernel with one output.
    def step(packed: States, frame: Any) -> States:
        sources = sources_of(Split(packed.real, packed.imag))
        return jnp.where(frame[1], packed, lax.complex(*advance(sources, jumps, frame[0])))

    packed = _scan(step, lax.complex(whole, rest), (emissions, is_padding))
    return [packed.real, packed.imag]


def _history_in_kernel(emissions: States, is_padding: Array, *by_state: States) -> list[States]:
    from gpulosses._ctc.kernel import scan

    def step(sources: list[Any], jumps: Any, frame: list[Array]) -> Any:
        advanced = advance(list(map(Split._make, sources)), jumps, frame[0])
        states = list(map(functools.partial(jnp.where, frame[1] != 0), sources[0], advanced))
        return states, states

    outside = unreachable(jnp.float32)
    return scan(
        step, by_state[:2], outside, by_state[2:], [emissions, is_padding], 2, reverse=False
    )


def _mixed_in_xla(direct: States, *posteriors: States) -> States:
    def step(last: States, frame: Any) -> States:
        return frame[0] + add_up(x * shift(last, i, 0) for i, x in enumerate(frame[1:]))

    return _scan(step, jnp.zeros_like(direct[0]), (direct, *posteriors))


def _unmixed_in_xla(cotangents: States, *posteriors: States) -> list[States]:
    """A frame's cotangents flow back through the transitions of the frame after it."""

    def step(later: States, frame: Any) -> States:
        return frame[0] + add_up(shift(x * later, -i, 0) for i, x in enumerate(frame[1:]))

    following = (jnp.roll(x, -1, axis=0) for x in posteriors)
    return [_scan(step, jnp.zeros_like(cotangents[0]), (cotangents, *following), reverse=True)]


def _unmixed_in_kernel(*frames: States) -> list[States]:
    from gpulosses._ctc.kernel import scan

    def step(sources: list[Any], _: Any, frame: list[Array]) -> Any:
        """A state carries what it sends back along each of its three transitions."""
        total = frame[0] + add_up(x[i] for i, x in enumerate(sources))
        return [total * x for x in frame[1:]], [total]

    return scan(step, [jnp.zeros_like(frames[0][0])] * 3, [0] * 3, [], frames, 1, reverse=True)


def _scan(
    step: Callable[[States, Any], States], start: States, frames: Any, reverse: bool = False
) -> States:
    def on_frame(states: States, frame: Any) -> tuple[States, States]:
        # Otherwise XLA would recompute each unrolled frame from the first.
        states = materialize(step(states, frame))
        return states, states

    def loop(unroll: int) -> Callable[[], States]:
        return lambda: lax.scan(on_frame, start, frames, unroll=unroll, reverse=reverse)[1]

    return lax.platform_dependent(cpu=loop(1), default=loop(_UNROLL))
