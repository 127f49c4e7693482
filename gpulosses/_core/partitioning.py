"""Runs an op on each device's shard under a sharded `jit`, where XLA cannot split a kernel.

On `Explicit` axes the arguments' types give the shards, so this is a `shard_map`. On `Auto` axes
only the compiler knows them, and it calls back with them.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding
from jaxtyping import Array, Int

from gpulosses._core import compat, explanation
from gpulosses._core.numerics import ceil_div

# A name for each axis of an array, or `None` for an axis that a device needs whole.
Axes = tuple[str | None, ...]
MeshAxes = tuple[str, ...]
OnArrays = Callable[..., Sequence[Array]]


class Coupling(NamedTuple):
    """An axis that devices can share only by exchanging data, as the classes of a softmax.

    Attributes:
        axis: its name, or a tuple with the names of several.
        run: replaces the op. It takes the mesh axes to exchange along, likewise in a tuple for
            several, and then the shards. If an axis does not divide evenly, the last shard is
            filled up with junk.
    """

    axis: str | tuple[str, ...]
    run: OnArrays


class Split(NamedTuple):
    """The axes of an op, as in an `einsum`: a result is summed over any that it lacks.

    It `is_joint` if no argument has them all, as in a product. Each argument's sharding then
    counts, in their order. Otherwise the largest argument decides.
    """

    arguments: Sequence[Axes]
    results: Sequence[Axes]
    coupling: Coupling | None = None
    is_joint: bool = False

    @property
    def coupled(self) -> list[str]:
        return jax.tree.leaves(self.coupling and self.coupling.axis)

    def vmapped(self, positions: Sequence[int | None]) -> "Split":
        name, coupling = f"batch{len(self.results[0])}", self.coupling
        pairs = zip(self.arguments, positions, strict=True)
        arguments = [x if i is None else (*x[:i], name, *x[i:]) for x, i in pairs]
        if coupling is not None:
            coupling = coupling._replace(run=jax.vmap(coupling.run, (None, *positions)))
        return Split(arguments, [(name, *x) for x in self.results], coupling, self.is_joint)


def numbered(name: str, count: int) -> Axes:
    return tuple(f"{name}{i}" for i in range(count))


def obstacle_on(target: compat.Target) -> str | None:
    if not target.is_partitioned or target.explicit_mesh is not None:
        return None
    if target.has_manual_axes:
        return "a `shard_map` around a kernel must leave no `Auto` axis"
    if target.is_export:
        return "an export cannot split a kernel along `Auto` axes"
    if target.uses_gspmd:
        return "only the Shardy partitioner can split a kernel along `Auto` axes"
    return None


def on_each_shard(
    function: OnArrays, split: Split, target: compat.Target, settings: Any
) -> compat.Lowering:
    """`function`, of whole arrays. `settings` is what decides its result besides its reference."""
    if (mesh := target.explicit_mesh) is not None:
        return functools.partial(_by_types, function, split, mesh)
    explanation.needs_compiling()

    def partition(shapes: Sequence[Any], tilings: Sequence[Any]) -> compat.Partition:
        groups = [tilings] if split.is_joint else [[x] for x in tilings]
        layout = _Layout.of(split, shapes, [x for y in groups for x in _on_one_mesh(y)])
        run = functools.partial(layout.run, function)
        return compat.Partition(run, *map(layout.shardings, (split.arguments, split.results)))

    return compat.ByCompiler(partition, split.arguments, split.results, settings)


def _by_types(function: OnArrays, split: Split, mesh: Any, *arrays: Array) -> Sequence[Array]:
    shardings = [NamedSharding(mesh, jax.typeof(x).sharding.spec) for x in arrays]
    layout = _Layout.of(split, [x.shape for x in arrays], shardings)
    arguments, results = map(layout.shardings, (split.arguments, split.results))
    with compat.in_mesh(mesh):
        return jax.shard_map(
            functools.partial(layout.run, function),
            mesh=mesh,
            in_specs=tuple(x.spec for x in arguments),
            out_specs=[x.spec for x in results],
            axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
            check_vma=False,
        )(*jax.sharding.reshard(list(arrays), arguments))


@dataclasses.dataclass(frozen=True)
class _Layout:
    """Which axes of a mesh divide each named axis of an op."""

    split: Split
    lengths: dict[str, int]
    mesh: Any
    divisions: dict[str, MeshAxes]

    @staticmethod
    def of(split: Split, shapes: Sequence[Any], shardings: Sequence[NamedSharding]) -> "_Layout":
        """XLA reshards any argument that does not match."""
        lengths = {
            name: length
            for axes, shape in zip(split.arguments, shapes, strict=True)
            for name, length in zip(axes, shape, strict=True)
            if name
        }
        if split.is_joint:
            return _Layout(split, lengths, shardings[0].mesh, _first_come(split, shardings))
        sizes = [any(x.spec) * math.prod(y) for x, y in zip(shardings, shapes, strict=True)]
        axes, sharding = split.arguments[i := int(np.argmax(sizes))], shardings[i]
        mesh, divisions, spare = sharding.mesh, {}, ()
        coupled = split.coupled
        for name, along in zip(axes, map(_leaves, sharding.spec), strict=False):
            if name is None or (name in coupled and _ends_empty(lengths[name], _size(mesh, along))):
                spare += along
            elif along:
                divisions[name] = along
        # An axis that must be whole hands its devices to another. Gathering would need more memory.
        for name in axes:
            if spare and name and name not in coupled:
                along = divisions.get(name, ()) + spare
                if lengths[name] % _size(mesh, along) == 0:
                    divisions[name], spare = along, ()
        return _Layout(split, lengths, mesh, divisions)

    def shardings(self, arrays: Sequence[Axes]) -> list[NamedSharding]:
        specs = (jax.P(*(self.divisions.get(name or "") for name in axes)) for axes in arrays)
        return [NamedSharding(self.mesh, spec) for spec in specs]

    def run(self, function: OnArrays, *shards: Array) -> list[Array]:
        independent, coupling = dict(self.divisions), self.split.coupling
        if coupling is not None and independent.keys() & self.split.coupled:
            along = jax.tree.map(lambda name: independent.pop(name, ()), coupling.axis)
            function = functools.partial(coupling.run, along)
        for name, along in independent.items():
            if self.lengths[name] % _size(self.mesh, along):
                function = functools.partial(self._without_padding, name, function)
        results = []
        for result, axes in zip(function(*shards), self.split.results, strict=True):
            summed = _leaves([along for name, along in independent.items() if name not in axes])
            results.append(lax.psum(result, summed) if summed else result)
        return results

    def _without_padding(self, name: str, function: OnArrays, *shards: Array) -> list[Array]:
        """XLA fills an uneven axis up with junk. Without it, a shard is full, short or empty."""
        along, split = self.divisions[name], self.split
        full = ceil_div(self.lengths[name], _size(self.mesh, along))
        num_full, rest = divmod(self.lengths[name], full)

        def resize(length: int, x: Array, axes: Axes) -> Array:
            pairs = zip(axes, x.shape, strict=True)
            padding = [(0, length - old if axis == name else 0, 0) for axis, old in pairs]
            return lax.pad(x, jnp.zeros((), x.dtype), padding)

        def on_first(length: int) -> list[Array]:
            if length == 0:
                return list(map(jnp.zeros_like, jax.eval_shape(lambda: on_first(full))))
            results = function(*map(functools.partial(resize, length), shards, split.arguments))
            return list(map(functools.partial(resize, full), results, split.results))

        branches = [functools.partial(on_first, length) for length in (full, rest, 0)]
        return lax.switch(lax.axis_index(along) - num_full + 1, branches)


def _first_come(split: Split, shardings: Sequence[NamedSharding]) -> dict[str, MeshAxes]:
    divisions: dict[str, MeshAxes] = {}
    for axes, sharding in zip(split.arguments, shardings, strict=True):
        for name, along in zip(axes, map(_leaves, sharding.spec), strict=False):
            free = tuple(x for x in along if x not in _leaves(list(divisions.values())))
            if name and free:
                divisions.setdefault(name, free)
    return divisions


def _on_one_mesh(tilings: Sequence[Int[np.ndarray, "devices _axes"]]) -> list[NamedSharding]:
    """Rebuilds a mesh from each device's position along each axis of some arrays.

    The compiler does not name its mesh. But along an axis of it, positions go up in equal steps.
    """
    tiling, sizes, steps = np.concatenate(tilings, axis=1), [], []
    while len(tiling) > 1:
        is_in_step = (tiling == np.arange(len(tiling))[:, None] * tiling[1]).all(axis=1)
        size = len(tiling) if is_in_step.all() else int(np.argmin(is_in_step))
        sizes.insert(0, size)
        steps.insert(0, tiling[1])
        tiling = tiling[::size]
    names = tuple(f"devices{i}" for i in range(len(sizes)))
    by_axis = (
        tuple(names[i] for i in np.argsort(-column) if column[i]) or None
        for column in np.array(steps).T
    )
    mesh = AbstractMesh(tuple(sizes), names)
    return [NamedSharding(mesh, jax.P(*itertools.islice(by_axis, x.shape[1]))) for x in tilings]


def _ends_empty(length: int, num_shards: int) -> bool:
    return ceil_div(length, num_shards) * (num_shards - 1) >= length


def _leaves(mesh_axes: Any) -> MeshAxes:
    return tuple(jax.tree.leaves(tuple(mesh_axes) if isinstance(mesh_axes, jax.P) else mesh_axes))


def _size(mesh: Any, axes: MeshAxes) -> int:
    return math.prod(mesh.shape[name] for name in axes)
