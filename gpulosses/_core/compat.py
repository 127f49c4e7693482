"""Every use of JAX's internals, and the helpers that work around JAX or XLA.

`tests/core/test_compat.py` has a test named after each. Internals are imported where they are used,
so a jax that moves one cannot break `import gpulosses`. Mosaic's are in `_mosaic.intrinsics`.
"""

import contextlib
import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

R = TypeVar("R")


class custom_jvp(Generic[R]):
    """`jax.custom_jvp`, with a rule that survives `lax.scan`.

    Up to jax 0.11, the gradient of a scan replaces each custom function inside it by its body, so
    the next derivative would silently be the body's. Here that body is the custom function again,
    inside a `checkpoint`, which JAX leaves whole.
    """

    def __init__(self, function: Callable[..., R], nondiff_argnums: tuple[int, ...] = ()) -> None:
        self._inner = jax.custom_jvp(function, nondiff_argnums)
        body = jax.checkpoint(self._inner, prevent_cse=False, static_argnums=nondiff_argnums)
        self._outer = jax.custom_jvp(body, nondiff_argnums)

    def defjvp(self, rule: Callable[..., Any], symbolic_zeros: bool = False) -> Callable[..., Any]:
        self._inner.defjvp(rule, symbolic_zeros)
        return self._outer.defjvp(rule, symbolic_zeros)

    def __call__(self, *args: Any) -> R:
        return self._outer(*args)


def is_perturbed(tangent: Any) -> bool:
    """In a rule with `symbolic_zeros`: whether this tangent's argument is being differentiated."""
    from jax.custom_derivatives import SymbolicZero

    return not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0


def as_array(tangent: Any) -> Array:
    """In a rule with `symbolic_zeros`: such a zero as an array, of the right sharding."""
    from jax.custom_derivatives import SymbolicZero
    from jax.interpreters.ad import zeros_like_aval

    return zeros_like_aval(tangent.aval) if isinstance(tangent, SymbolicZero) else tangent


def is_traced(value: Any) -> bool:
    from jax.core import Tracer

    return isinstance(value, Tracer)


def matmul_precision() -> str:
    """The user's setting, to keep for a rule that is traced after their `with` block has ended."""
    return jax.config.jax_default_matmul_precision or "default"  # pyright: ignore


def vary_with(x: Array, *others: Array) -> Array:
    """x, typed inside `shard_map` as varying between devices if any of the others does.

    A custom rule must return a gradient of its argument's type. With x cast first, JAX sums the
    gradient of a replicated x over the devices, outside the rule.
    """
    return functools.reduce(jnp.add, (lax.full_like(y, 0, x.dtype, shape=()) for y in others), x)


def with_transpose(
    linear: Callable[[Array], Array], transposed: Callable[[Array], Array], x: Array
) -> Array:
    """`linear(x)`, which reverse mode transposes by `transposed`. Both keep x's type.

    A custom solve is the one way to say so that also has rules for `jvp` and `vmap`.
    """
    return lax.custom_linear_solve(
        lambda x: x, x, lambda _, x: linear(x), lambda _, x: transposed(x)
    )


def linear_call(
    linear: Callable[..., Array], transposed: Callable[..., Array], x: Array, *constants: Array
) -> Array:
    """`linear(x, *constants)`, which reverse mode transposes by `transposed(y, *constants)`.

    So a JVP rule can use kernels, which JAX cannot transpose. Unlike with `with_transpose`, the
    constants can be differentiated. JAX's function of this name has no rule for that or for `vmap`.
    """
    return _linear_primitive().bind(x, *constants, pair=(linear, transposed))


@functools.cache
def _linear_primitive() -> Any:
    from jax.extend.core import Primitive
    from jax.interpreters import ad, batching, mlir

    def evaluate(*arrays: Array, pair: Any) -> Array:
        return pair[0](*arrays)

    def abstract(*types: Any, pair: Any) -> tuple[Any, Any]:
        traced = jax.make_jaxpr(pair[0])(*types)
        return traced.out_avals[0], traced.effects

    def change(position: int, tangent: Array, *arrays: Array, pair: Any) -> Array:
        def of_one(x: Array) -> Array:
            return pair[0](*arrays[:position], x, *arrays[position + 1 :])

        if position == 0:
            return linear_call(*pair, tangent, *arrays[1:])
        return jax.jvp(of_one, (arrays[position],), (tangent,))[1]

    def jvp(primals: Any, tangents: Any, *, pair: Any) -> tuple[Array, Array]:
        given = [(i, x) for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)]
        changes = (change(i, x, *primals, pair=pair) for i, x in given)
        return linear_call(*pair, *primals), functools.reduce(jnp.add, changes)

    def transpose(cotangent: Any, _: Any, *constants: Array, pair: Any) -> list[Array | None]:
        pulled_back = linear_call(*pair[::-1], ad.instantiate_zeros(cotangent), *constants)
        return [pulled_back] + [None] * len(constants)

    def batch(arrays: Any, axes: Any, *, pair: Any) -> tuple[Array, int]:
        x, *constants = arrays
        # The transpose returns a batch on the first axis, so x must be one.
        x = jax.vmap(lambda x, *_: x, tuple(axes))(*arrays)
        return linear_call(*(jax.vmap(f, (0, *axes[1:])) for f in pair), x, *constants), 0

    primitive = Primitive("gpulosses_linear")
    primitive.def_impl(evaluate)
    primitive.def_effectful_abstract_eval(abstract)
    ad.primitive_jvps[primitive], ad.primitive_transposes[primitive] = jvp, transpose
    batching.primitive_batchers[primitive] = batch
    mlir.register_lowering(primitive, mlir.lower_fun(evaluate, multiple_results=False))
    return primitive


def hoist_constants(function: Callable[[Array], Array], x: Array) -> tuple[Any, list[Array]]:
    """`function` as a function of `(*constants, x)`, and the constants that it closes over.

    `jax.closure_convert` would leave out any that is not being differentiated yet.
    """
    from jax.core import eval_jaxpr

    traced = jax.make_jaxpr(function)(x)
    constants = list(map(jnp.asarray, traced.consts))
    # A jaxpr can hold its constants, which may be tracers, and must not outlive their trace.
    jaxpr = traced.jaxpr.replace(constvars=[], invars=traced.jaxpr.constvars + traced.jaxpr.invars)
    return lambda *arrays: eval_jaxpr(jaxpr, [], *arrays)[0], constants


def in_mesh(mesh: Any) -> contextlib.AbstractContextManager[Any]:
    """Sets `mesh` unless one is set. Without that, JAX cannot transpose some sharded operations."""
    if mesh is None or not jax.sharding.get_abstract_mesh().empty:
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(mesh)


def materialize(x: R) -> R:
    """Makes XLA write x to memory, and not fuse its computation into each of its users."""
    return lax.optimization_barrier(x)


def pads_sum(size: int) -> bool:
    """Whether XLA on a GPU pads this many terms to add them up, and so cannot fuse the gradient.

    It sums in two stages, over a nearly square matrix of the terms.
    """
    side = math.isqrt(size)
    return all(size % length for length in range(side // 2 + 1, side + 1))


def float_arange(stop: int, dtype: Any) -> Array:
    """`arange`, in a form that XLA cannot turn into an iota.

    On the CPU under jax 0.11.2, a float iota that XLA fuses into a sum can come out wrong,
    depending on what the process ran before.
    """
    return materialize(jnp.arange(stop, dtype=dtype))


def round_to_float16(x: Array) -> Array:
    """Keeps x's dtype. On a GPU, XLA would drop a cast to float16 and back."""
    return lax.reduce_precision(x, exponent_bits=5, mantissa_bits=10)


@custom_jvp
def block_cse(x: Array) -> Array:
    """x, in a form that XLA does not recognise as x, though LLVM does.

    XLA writes a costly result to memory if both a value and its derivative use it. When one of them
    starts from this copy they share nothing, so they fuse into one kernel, where LLVM merges them.
    """
    bits = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
    return lax.bitcast_convert_type(bits ^ 1 ^ 1, x.dtype)


block_cse.defjvp(lambda primals, tangents: (block_cse(*primals), tangents[0]))


def tagged(tag: str) -> contextlib.AbstractContextManager[Any]:
    """Sets `current_tag`, for the body and for whatever later differentiates or lowers it."""
    from jax.experimental.xla_metadata import set_xla_metadata

    return set_xla_metadata(gpulosses_call=tag or None)


def current_tag() -> str:
    from jax._src.xla_metadata_lib import current_xla_metadata

    return (current_xla_metadata() or {}).get("gpulosses_call", "")


class Target(NamedTuple):
    """What a computation is being lowered for.

    Attributes:
        gpus: this host's.
        is_partitioned: whether XLA has yet to divide the arrays among several devices.
        explicit_mesh: the mesh of those devices, if it has no `Auto` axis.
        has_manual_axes: whether it is inside a `shard_map`.
        uses_gspmd: whether the user has asked for XLA's older partitioner.
    """

    platforms: Sequence[str]
    is_cuda: bool
    gpus: Sequence[Any] = ()
    is_export: bool = False
    is_partitioned: bool = False
    explicit_mesh: Any = None
    has_manual_axes: bool = False
    uses_gspmd: bool = False


class Partition(NamedTuple):
    """What each device runs, and the shardings of its arguments and results, on one mesh."""

    run: Callable[..., list[Array]]
    arguments: Sequence[jax.NamedSharding]
    results: Sequence[jax.NamedSharding]


class ByCompiler(NamedTuple):
    """A function that is split among devices once the compiler has chosen the shardings.

    Attributes:
        partition: takes the arguments' shapes and tilings. A tiling has a row for each device,
            with the position of its shard along each axis.
        arguments: for each, names for its axes. Shardings spread between axes of one name.
        results: likewise.
        settings: whatever decides its result, besides its reference and this package's source.
    """

    partition: Callable[..., Partition]
    arguments: Sequence[Sequence[str | None]]
    results: Sequence[Sequence[str | None]]
    settings: Any


Lowering = Callable[..., Sequence[Array]] | ByCompiler


class Dispatcher(Protocol):
    """A function from arrays to a list of arrays, which may run as a kernel."""

    def reference(self, *arrays: Array) -> list[Array]: ...
    def kernel_for(self, target: Target, *arrays: Array) -> Lowering | None: ...
    def vmapped(self, axes: tuple[int | None, ...], *arrays: Array) -> list[Array]: ...


def choose_while_lowering(choice: Dispatcher, *arrays: Array) -> list[Array]:
    """Runs `choice.kernel_for(target)`, or else the reference. It has no derivative.

    Lowering is the first moment at which the platform and the sharding are known.
    `lax.platform_dependent` would trace the kernel for everyone, CPU users included.
    """
    return _choice_primitive().bind(*arrays, choice=choice)


@functools.cache
def _choice_primitive() -> Any:
    from jax.core import ShapedArray
    from jax.extend.core import Primitive
    from jax.interpreters import batching, mlir

    def evaluate(*arrays: Array, choice: Dispatcher) -> list[Array]:
        # Every loss is jitted inside, so only `jax.disable_jit` leads here.
        with jax.disable_jit(False):
            return jax.jit(functools.partial(choose_while_lowering, choice))(*arrays)

    def batch(arrays: Any, axes: Any, *, choice: Dispatcher) -> tuple[list[Array], list[int]]:
        results = choice.vmapped(tuple(axes), *arrays)
        return results, [0] * len(results)

    def lower(is_cuda: bool, ctx: Any, *args: Any, choice: Dispatcher) -> Any:
        target = _target(ctx, is_cuda)
        kernel = choice.kernel_for(target, *ctx.avals_in)
        if kernel is None:
            return mlir.lower_fun(choice.reference)(ctx, *args)
        # How arrays vary inside a `shard_map` matters no longer, and most routes need no mesh.
        keeps_mesh = target.explicit_mesh is not None
        avals_in, avals_out = (
            [
                ShapedArray(
                    x.shape, x.dtype, x.weak_type, sharding=x.sharding if keeps_mesh else None
                )
                for x in avals
            ]
            for avals in (ctx.avals_in, ctx.avals_out)
        )
        ctx = ctx.replace(avals_in=avals_in, avals_out=avals_out)
        with contextlib.nullcontext() if keeps_mesh else _without_mesh(), _without_leak_check():
            if isinstance(kernel, ByCompiler):
                return _lower_by_compiler(kernel, choice.reference, ctx, *args)
            return mlir.lower_fun(kernel)(ctx, *args)

    primitive = Primitive("gpulosses_choice")
    primitive.multiple_results = True
    primitive.def_impl(evaluate)
    primitive.def_abstract_eval(lambda *x, choice: jax.make_jaxpr(choice.reference)(*x).out_avals)
    batching.primitive_batchers[primitive] = batch
    mlir.register_lowering(primitive, functools.partial(lower, False))
    mlir.register_lowering(primitive, functools.partial(lower, True), platform="cuda")
    return primitive


def _without_mesh() -> contextlib.AbstractContextManager[Any]:
    """A kernel sees one device's arrays, and Pallas rejects a mesh in their types."""
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))


def _without_leak_check() -> contextlib.AbstractContextManager[Any]:
    """Pallas keeps tracers in a kernel's jaxpr. While lowering, none of them is the user's."""
    return jax.check_tracer_leaks(False)


def _target(ctx: Any, is_cuda: bool) -> Target:
    context = ctx.module_context
    if not is_cuda:
        return Target(context.platforms, is_cuda)
    gpus = [x for x in jax.local_devices(backend=context.backend) if x.platform == "gpu"]
    target = Target(context.platforms, is_cuda, gpus, context.lowering_parameters.for_export)
    axes = context.axis_context
    if has_manual_axes := hasattr(axes, "manual_axes"):
        sizes = axes.mesh.shape
        num_parts = math.prod(sizes[name] for name in sizes if name not in axes.manual_axes)
    else:
        num_parts = axes.num_devices
    if num_parts == 1:
        return target
    meshes = (x.sharding.mesh for x in ctx.avals_in)
    explicit = (x for x in meshes if math.prod(map(x.shape.get, x.explicit_axes)) == num_parts)
    return target._replace(
        is_partitioned=True,
        explicit_mesh=next(explicit, None),
        has_manual_axes=has_manual_axes,
        uses_gspmd=not jax.config.values["jax_use_shardy_partitioner"],
    )


def _lower_by_compiler(function: ByCompiler, reference: Any, ctx: Any, *args: Any) -> Any:
    """`custom_partitioning`, without its three costs to the program around it.

    JAX would have that program lowered with real devices and a single mesh. It would name the
    callback by its address, so that the program is never found in the compilation cache. And it
    would fail to pickle the callback when the executable is serialised.
    """
    from jax._src.custom_partitioning import _sharding_callbacks
    from jax.experimental.custom_partitioning import (
        ArrayMapping,
        SdyShardingRule,
        custom_partitioning,
    )
    from jax.extend.mlir import ir
    from jax.interpreters import mlir

    context, tag = ctx.module_context, current_tag()
    num_devices = context.axis_context.num_devices

    def partition(_: Any, arguments: Any, results: Any) -> Any:
        tilings = [_tiling(x, num_devices) for x in arguments]
        run, in_shardings, out_shardings = function.partition([x.shape for x in arguments], tilings)

        def on_shards(*shards: Array) -> list[Array]:
            with _without_mesh(), _without_leak_check(), tagged(tag):
                return run(*shards)

        return in_shardings[0].mesh, on_shards, out_shardings, tuple(in_shardings)

    factors = tuple(
        ArrayMapping(*(name or f"whole{i}_{j}" for j, name in enumerate(axes)))
        for i, axes in enumerate([*function.arguments, *function.results])
    )
    # It refuses a function that has constants, unless they are inside a `jit`.
    partitioned = custom_partitioning(jax.jit(lambda *arrays: list(reference(*arrays))))
    partitioned.def_partition(
        partition,
        decode_shardings=False,
        sharding_rule=SdyShardingRule(factors[: len(args)], factors[len(args) :]),
    )
    # Only the number of devices matters: the compiler knows them by their positions.
    devices = tuple(jax.local_devices()[:1]) * num_devices
    axes = dataclasses.replace(context.axis_context, device_assignment=devices, abstract_mesh=None)
    inner = context.replace(axis_context=axes, keepalives=[])
    results = mlir.lower_fun(partitioned)(ctx.replace(module_context=inner), *args)

    formula = jax.make_jaxpr(reference)(*ctx.avals_in)
    contents = formula, function.settings, _source_digest(), context.platforms, num_devices, tag
    name, attributes = _digest(repr(contents).encode()), results[0].owner.attributes
    callback = _sharding_callbacks[attributes["backend_config"].value.encode()]
    context.add_keepalive(_NotPickled([_sharding_callbacks.setdefault(name.encode(), callback)]))
    # JAX has an option to leave the first of these out of the cache's key.
    attributes["backend_config"] = attributes["gpulosses.name"] = ir.StringAttr.get(name)
    return results


class _NotPickled(list[Any]):
    """Keeps alive what only the compiler needs. It is pickled as an empty list."""

    def __reduce_ex__(self, _: Any) -> tuple[type, tuple[()]]:
        return list, ()


def _tiling(argument: Any, num_devices: int) -> np.ndarray:
    rank = len(argument.shape)
    sharding = argument.sharding._to_xla_hlo_sharding(rank)
    if sharding.is_replicated():
        return np.zeros((num_devices, rank), int)
    places = np.argsort(sharding.tile_assignment_devices())
    return np.transpose(np.unravel_index(places, sharding.tile_assignment_dimensions()))[:, :rank]


@functools.cache
def _source_digest() -> str:
    return _digest(b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py")))))


def _digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()
