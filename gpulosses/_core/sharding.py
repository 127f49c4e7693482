"""Arrays whose types say how they are sharded, as they do on a mesh with `Explicit` axes."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from gpulosses._core.compat import vary_with

R = TypeVar("R")


def explicit_mesh(*arrays: Any) -> Any:
    """The mesh of these arrays, or `None` if it has no `Explicit` axis."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays))
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def spec_of(x: Array) -> tuple[Any, ...]:
    """For each axis of x, the `Explicit` axes that it is sharded along."""
    return tuple(jax.typeof(x).sharding.spec)


def gathered(x: Array) -> Array:
    """x, replicated on every device."""
    mesh = explicit_mesh(x)
    return x if mesh is None else jax.sharding.reshard(x, jax.NamedSharding(mesh, jax.P()))


def sharded_with(x: Array, *others: Array) -> Array:
    """x, also sharded wherever one of the others is. They line up with its leading axes.

    A custom rule must return a gradient of its argument's type, and a product takes on the
    sharding of both factors.
    """
    spec = list(spec_of(x))
    for other in others:
        for axis, names in enumerate(spec_of(other)[: x.ndim]):
            spec[axis] = spec[axis] or names
    if tuple(spec) == spec_of(x):
        return x
    return jax.sharding.reshard(x, jax.NamedSharding(explicit_mesh(x, others), jax.P(*spec)))


def look_up(table: Array, indices: Array) -> Array:
    """`table[indices]`, sharded as the indices are. The table must be replicated."""
    sharding = jax.typeof(indices).sharding if any(spec_of(indices)) else None
    return table.at[indices].get(mode="clip", out_sharding=sharding)


def stack(arrays: Iterable[ArrayLike]) -> Array:
    """Unlike `jnp.stack`, this works if a `vmap` along an `Explicit` axis maps only some arrays."""
    return jnp.concatenate([jnp.expand_dims(x, 0) for x in arrays])


def row_template(x: Array) -> Array:
    """An array with the type of x less its last axis. Its values are not to be used."""
    return jnp.sum(x, axis=-1)


def broadcast_like(x: Array, template: Array) -> Array:
    """Takes the template's sharding too, so each device sums its gradient before sending it."""
    sharding = jax.typeof(template).sharding if any(spec_of(template)) else None
    if sharding is not None:
        x = lax.broadcast_to_rank(x, template.ndim)
        axes = zip(x.shape, spec_of(template), strict=True)
        spec = jax.P(*(None if size == 1 else names for size, names in axes))
        x = jax.sharding.reshard(x, sharding.update(spec=spec))
    if x.shape == template.shape:
        return x
    return jnp.broadcast_to(vary_with(x, template), template.shape, out_sharding=sharding)


def partitioned_by_xla(function: Callable[..., R], result_specs: Any, *arrays: Any) -> R:
    """Calls `function` as on a mesh of `Auto` axes, where any operation can be partitioned."""
    mesh, is_sharded = explicit_mesh(arrays), any(any(spec_of(x)) for x in jax.tree.leaves(arrays))
    # Beside manual axes, JAX can fail to differentiate the change of mesh.
    if mesh is None or (mesh.manual_axes and not is_sharded):
        return function(*arrays)
    shardings = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), result_specs)
    auto: Any = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)
    return auto(*arrays)
