"""Picks among an op's back ends, and records why for `explain`."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from gpulosses._core import compat, explanation, partitioning
from gpulosses._core.arguments import static_shape
from gpulosses._core.autodiff import with_derivatives_of
from gpulosses._core.callers import frames_to_user
from gpulosses._core.partitioning import Split

Implementation = Literal["xla", "mosaic"] | None
IMPLEMENTATIONS = (None, "xla", "mosaic")
Shape = tuple[int, ...]
Axes = tuple[int | None, ...]  # Each argument's mapped axis under `vmap`.

# Mosaic GPU's API changes between minor releases, so an untried one gets the XLA path.
_OLDEST_JAX, _FIRST_UNTRIED_JAX = (0, 11, 2), (0, 13, 0)
_HOPPER = "9.0"
# What Mosaic and a kernel's barriers take of a block's shared memory, with room to spare.
_RESERVED_SMEM_BYTES = 2**12
_MAX_BATCH = 2**16 - 1
MAX_ROW_WISE_ENTRIES = 2**30  # Their offsets, and a little past the end, fit in 32 bits.
_MAX_COPIED_ENTRIES = 2**23


class CannotRun(ValueError):
    def __init__(self, obstacle: str | None) -> None:
        super().__init__(obstacle)
        self.obstacle = obstacle

    def __str__(self) -> str:
        return (
            f'implementation="mosaic" cannot run: {self.obstacle}. '
            "Pass implementation=None to fall back to XLA."
        )


class Instruction(NamedTuple):
    """A feature of those GPUs whose major compute capability is in `generations`."""

    name: str
    generations: range


ASYNC_COPY = Instruction("asynchronous copies", range(8, 100))  # Mosaic itself needs as much.
TMA = Instruction("TMA", range(9, 100))
CLUSTERS = Instruction("clusters", range(9, 100))
WGMMA = Instruction("wgmma", range(9, 10))


class Need(NamedTuple):
    """A condition on dtypes, shapes or options, and what to tell the user if it is not met."""

    is_met: bool
    otherwise: str


class Kernel(NamedTuple):
    """A back end in Mosaic GPU.

    Attributes:
        name: for `explain`.
        run: takes and returns what the reference does, on any shard. It must import Pallas only
            when called.
        instructions: what it needs of the card.
        needs: what it needs of the arguments.
        wins: from their shapes on one device, whether it is faster than XLA. That decides if the
            user left the choice open.
        wins_under_vmap: from each argument's mapped axis, whether that still holds for a batch.
        is_row_wise: whether all its arrays have the same independent rows on their first axis.
            `vmap` then adds its batch to those, so that `wins` and `run` see how much work there
            is. It must take up to `MAX_ROW_WISE_ENTRIES` in an array, and more rows must never
            stop it from winning.
        smem_bytes: the most shared memory that a block takes.
        has_run_on: the compute capabilities that it is tested on. On others the user must name it.
        settings: any static values that `run` depends on and the op's reference may not. Sharded
            programs are told apart by the `repr` of these, and by that reference.
    """

    name: str
    run: Callable[..., Any]
    instructions: Sequence[Instruction]
    needs: Sequence[Need]
    wins: Callable[..., Need] = lambda *shapes: Need(True, "")
    wins_under_vmap: Callable[..., bool] = lambda *axes: True
    is_row_wise: bool = False
    smem_bytes: int = 48 * 2**10
    has_run_on: Sequence[str] = (_HOPPER,)
    settings: Any = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """A function from arrays to a sequence of arrays, with its back ends. A call runs the best.

    Attributes:
        reference: the back end in plain JAX, which runs anywhere and gives every derivative. Like
            the kernels, it must take a shard of the arrays too.
        kernels: in order of preference, with the most general last.
        split: how devices can share the work. With `None`, a sharded call runs the reference.
        implementation: the user's choice.
        has_fallback: whether the reference calls an op of its own, which then answers for that
            choice if none of these kernels can run.
    """

    reference: Callable[..., Any]
    kernels: Sequence[Kernel]
    split: Split | None
    implementation: Implementation
    has_fallback: bool = False

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        if not self.candidates(*arrays):
            return self.reference(*arrays)
        return with_derivatives_of(lambda *x: list(self.reference(*x)), self._choose)(*arrays)

    def candidates(self, *arrays: Array) -> list[Kernel]:
        """The kernels that may run, as far as is known before lowering.

        It needs only those arrays that `wins` looks at.
        """
        return self._without_obstacle(arrays, None)

    def kernel_for(self, target: compat.Target, *arrays: Array) -> compat.Lowering | None:
        """Of `arrays`, only the types are used."""
        kernels = self._without_obstacle(arrays, target)
        if not kernels:
            return None
        if target.is_partitioned:
            if self.split is None:
                return None
            settings = self.implementation, [(x.name, x.settings) for x in kernels]
            return partitioning.on_each_shard(self._choose, self.split, target, settings)
        explanation.record("mosaic", f"the {kernels[0].name} kernel, on {_type_of(arrays[0])}")
        return kernels[0].run

    def vmapped(self, axes: Axes, *arrays: Array) -> list[Array]:
        kernels = [_vmapped(x, axes, [*map(static_shape, arrays)]) for x in self.kernels]
        reference, split = jax.vmap(self.reference, axes), self.split and self.split.vmapped(axes)
        return list(Op(reference, kernels, split, self.implementation, self.has_fallback)(*arrays))

    def _choose(self, *arrays: Array) -> list[Array]:
        return compat.choose_while_lowering(self, *arrays)

    def _without_obstacle(
        self, arrays: Sequence[Array], target: compat.Target | None
    ) -> list[Kernel]:
        """Raises if the user named the kernel, and none is left."""
        is_named = self.implementation == "mosaic"
        left = [x for x in self.kernels if not self._obstacle(x, arrays, target, is_named)]
        if left and not jax_obstacle():
            if target is None:
                explanation.record("xla", "nothing uses the kernel's result", is_final=False)
            return left
        if left and not is_named and jax.__version_info__ >= _FIRST_UNTRIED_JAX:
            _warn_once_on_a_gpu()
        if self.has_fallback:
            return []
        obstacle = jax_obstacle() if left else self._nearest_obstacle(arrays, target, is_named)
        if is_named:
            raise CannotRun(obstacle)
        explanation.record("xla", str(obstacle), is_final=target is not None)
        return []

    def _nearest_obstacle(
        self, arrays: Sequence[Array], target: compat.Target | None, is_named: bool
    ) -> str | None:
        # What keeps out a kernel that the user could still ask for says most. Failing that, it is
        # what keeps out one that suits the arguments.
        able = [x for x in self.kernels if not self._obstacle(x, arrays, target, True)]
        suited = [x for x in self.kernels if not self._obstacle(x, arrays, None, is_named)]
        nearest = able[0] if able else (suited or self.kernels)[-1]
        return self._obstacle(nearest, arrays, target, is_named)

    def _obstacle(
        self, kernel: Kernel, arrays: Sequence[Array], target: compat.Target | None, is_named: bool
    ) -> str | None:
        if self.implementation == "xla":
            return 'the call passes implementation="xla"'
        needs = list(kernel.needs)
        if not is_named:
            shapes = map(static_shape, arrays)
            if kernel.is_row_wise and target is None:  # A `vmap` may yet bring enough rows to win.
                shapes = (_times_rows(_MAX_BATCH, x) for x in shapes)
            needs.append(kernel.wins(*shapes))
            needs.append(Need(bool(kernel.has_run_on), _opt_in("a GPU")))
        if target is not None:
            needs += _needs_of(target, kernel, is_named)
        return next((need.otherwise for need in needs if not need.is_met), None)


def _vmapped(kernel: Kernel, axes: Axes, shapes: Sequence[Shape]) -> Kernel:
    size, examples = _split_off_batch(shapes, axes)
    # Joining copies an unmapped array for each example, which only pays while it is small.
    limits = (_MAX_COPIED_ENTRIES if a is None else MAX_ROW_WISE_ENTRIES for a in axes)
    fits = all(size * math.prod(x) <= limit for x, limit in zip(examples, limits, strict=True))
    joins_rows = kernel.is_row_wise and fits

    def wins(*shapes: Shape) -> Need:
        if not kernel.wins_under_vmap(*axes):
            return Need(False, "XLA is faster under `vmap`")
        own_size, seen = _split_off_batch(shapes, axes)
        return kernel.wins(*(_times_rows(own_size, x) if joins_rows else x for x in seen))

    otherwise = f"`vmap` over a kernel takes 1 to {_MAX_BATCH:,}, not {size}"
    return kernel._replace(
        run=(_with_batch_in_rows if joins_rows else _with_one_batch_axis)(kernel.run, axes),
        needs=[*kernel.needs, Need(0 < size <= _MAX_BATCH, otherwise)],
        wins=wins,
        is_row_wise=joins_rows and all(a == 0 for a in axes),
    )


def _split_off_batch(shapes: Sequence[Shape], axes: Axes) -> tuple[int, list[Shape]]:
    """The size of the batch, and the shapes without it."""
    pairs = list(zip(shapes, axes, strict=True))
    size = next(x[a] for x, a in pairs if a is not None)
    return size, [x if a is None else x[:a] + x[a + 1 :] for x, a in pairs]


def _times_rows(factor: int, shape: Shape) -> Shape:
    return factor * shape[0], *shape[1:]


def _with_batch_in_rows(run: Callable[..., Any], axes: Axes) -> Any:
    def joined(*arrays: Array) -> list[Array]:
        batches = jax.vmap(lambda *x: x, axes)(*arrays)  # Each now has the batch first.
        results = run(*(_join_batches(x, 0) for x in batches))
        return [x.reshape(*batches[0].shape[:2], *x.shape[1:]) for x in results]

    return joined


def _with_one_batch_axis(run: Callable[..., Any], axes: Axes) -> Any:
    """TMA has room for no more. A further `vmap` joins that axis, or becomes a loop."""
    mapped = jax.vmap(run, axes)
    function = jax.custom_batching.custom_vmap(mapped)

    @function.def_vmap
    def rule(size: int, is_batched: list[bool], *arrays: Array) -> Any:
        pairs = list(zip(arrays, axes, strict=True))
        is_alike = is_batched == [a is not None for a in axes]
        if is_alike and all(a is None or size * x.shape[a + 1] <= _MAX_BATCH for x, a in pairs):
            joined = (x if a is None else _join_batches(x, a) for x, a in pairs)
            results = jax.tree.map(lambda x: x.reshape(size, -1, *x.shape[1:]), function(*joined))
        else:
            loop = jax.custom_batching.sequential_vmap(mapped)
            results = jax.vmap(loop, [0 if x else None for x in is_batched])(*arrays)
        return results, jax.tree.map(lambda _: True, results)

    return function


def _join_batches(x: Array, axis: int) -> Array:
    return jax.lax.collapse(jnp.moveaxis(x, 0, axis), axis, axis + 2)


def float32_only(x: Array) -> Need:
    return Need(
        x.dtype == "float32", f"the kernels compute in float32, and the inputs need {x.dtype}"
    )


def has_entries(threshold: int, shape: Shape) -> Need:
    size = math.prod(shape)
    otherwise = f"XLA is faster below {threshold:,} entries, and there are {size:,}"
    return Need(size >= threshold, otherwise)


def jax_obstacle() -> str | None:
    if _OLDEST_JAX <= jax.__version_info__ < _FIRST_UNTRIED_JAX:
        return None
    return f"the kernels need jax 0.11.2 to 0.12, and this is jax {jax.__version__}"


@functools.cache
def _warn_once_on_a_gpu() -> None:
    if jax.default_backend() == "gpu":
        warnings.warn(
            f"gpulosses is using its slower XLA path: {jax_obstacle()}. Upgrade gpulosses, or "
            "install it with its `cuda12` or `cuda13` extra, which picks a jax that they run on.",
            stacklevel=frames_to_user() + 1,
        )


def _needs_of(target: compat.Target, kernel: Kernel, is_named: bool) -> list[Need]:
    platforms = " and ".join(target.platforms)
    needs = [
        Need(target.is_cuda, f"the kernels need an NVIDIA GPU, and this is for {platforms}"),
        Need(is_named or not target.is_export, "an export may run on any card"),
    ]
    if obstacle := partitioning.obstacle_on(target):
        needs.append(Need(False, obstacle))
    for gpu in target.gpus:
        card, generation = gpu.device_kind, int(float(gpu.compute_capability))
        for x in (ASYNC_COPY, *kernel.instructions):
            lacks = f"the {kernel.name} kernel needs {x.name}, which {card} lacks"
            needs.append(Need(generation in x.generations, lacks))
        room = gpu.shared_memory_per_block_optin - _RESERVED_SMEM_BYTES
        too_large = f"the kernel needs {kernel.smem_bytes:,} bytes of shared memory"
        needs.append(Need(kernel.smem_bytes <= room, f"{too_large}, and {card} has {room:,}"))
        needs.append(Need(is_named or gpu.compute_capability in kernel.has_run_on, _opt_in(card)))
    return needs


def _opt_in(card: str) -> str:
    return (
        f"the kernel has not been tested on {card}. If `python -m gpulosses.check` passes, opt in "
        'with implementation="mosaic"'
    )


def _type_of(x: Array) -> str:
    return f"{x.dtype}{list(x.shape)}"
