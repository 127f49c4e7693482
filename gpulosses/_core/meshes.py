"""Arrays whose types say how they are sharded, as they do on a mesh with `Explicit` axes."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from gpulosses._core.derivatives import vary_with

R = TypeVar("R")


def explicit_mesh(*arrays: Any) -> Any:
    """The mesh of these arrays, or `None` if it has no `Explicit` axis."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays))
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def spec_of(x: Array) -> tuple[Any, ...]:
    """For each axis of x, the `Explicit` axes that it is sharded along."""
    return tuple(jax.typeof(x).sharding.spec)


def in_mesh_of(*arrays: Any) -> contextlib.AbstractContextManager[Any]:
    """Without `jax.set_mesh`, some operations on sharded arrays cannot be transposed."""
    mesh = explicit_mesh(*arrays)
    return contextlib.nullcontext() if mesh is None else jax.sharding.use_abstract_mesh(mesh)


def gathered(x: Array) -> Array:
    """Whole on every device."""
    mesh = explicit_mesh(x)
    return x if mesh is None else jax.sharding.reshard(x, jax.NamedSharding(mesh, jax.P()))


def broadcast_like(x: Array, template: Array) -> Array:
    """Sharded like the template too, or the gradient would be sent before it is summed."""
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
    if (mesh := explicit_mesh(arrays)) is None:
        return function(*arrays)
    shardings = _shardings(mesh, result_specs)
    auto: Any = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)
    return auto(*arrays)


def on_each_shard(
    function: Callable[..., R], mesh: Any, specs: tuple[Any, ...], result_specs: Any
) -> Callable[..., R]:
    """`jax.shard_map` over the `Explicit` axes, which first moves each argument to its spec."""
    axes = frozenset(mesh.explicit_axes)
    mapped = jax.shard_map(
        function, mesh=mesh, in_specs=specs, out_specs=result_specs, axis_names=axes
    )
    return lambda *arrays: mapped(*jax.sharding.reshard(arrays, _shardings(mesh, specs)))


def _shardings(mesh: Any, specs: Any) -> Any:
    return jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs)
