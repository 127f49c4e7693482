"""Running a traced function step by step. Like `compat`, it imports JAX's internals late."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

_CALLS = ("jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call")
_FOLDED = ("convert_element_type", "abs", "neg", "sqrt", "add", "sub", "mul", "div", "eq", "lt")


def interpret(
    function: Callable[..., Any],
    types: Sequence[jax.ShapeDtypeStruct],
    args: Sequence[Array],
    apply: Callable[..., Array],
) -> Any:
    """Traces `function` on `types`, and runs it on `args` by `apply(primitive, params, inputs)`.

    Steps that no result depends on are left out.
    """
    from jax.extend.core import Literal, jaxprs_in_params
    from jax.interpreters.partial_eval import dce_jaxpr

    def run(jaxpr: Any, args: Sequence[Array]) -> list[Array]:
        values = dict(zip(jaxpr.invars, args, strict=True))

        def read(x: Any) -> Array:
            dtype = x.aval.dtype
            return jnp.asarray(x.val, dtype) if isinstance(x, Literal) else values[x]

        for step in jaxpr.eqns:
            inputs = list(map(read, step.invars))
            if step.primitive.name in ("jit", "custom_jvp_call", "remat2"):
                outputs = run(next(jaxprs_in_params(step.params)), inputs)
            else:
                outputs = [apply(step.primitive, step.params, inputs)]
            values.update(zip(step.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    traced = jax.make_jaxpr(function)(*types).jaxpr
    return run(dce_jaxpr(traced, [True] * len(traced.outvars), instantiate=True)[0], args)


class Step(NamedTuple):
    """One call of a primitive in a traced function.

    Attributes:
        results: the shapes and dtypes of its outputs.
        place: the scopes around it and the line that it comes from, for a message.
        run: from its inputs to a list of its outputs.
    """

    name: str
    params: dict[str, Any]
    results: list[Any]
    place: str
    run: Callable[..., list[Array]]


def follow(
    function: Callable[..., Any], args: Sequence[Any], kind: type, apply: Callable[..., list[Any]]
) -> list[Any]:
    """Runs `function` on stand-ins of a `kind`, which have a `shape` and a `dtype`.

    A step that uses one goes to `apply(step, inputs)`, and any other runs as usual. Calls are
    inlined, scans unrolled, and a `cond` becomes a `select_n`. A number that is known while tracing
    stays a NumPy array, even when it is broadcast. Returns the leaves of the result.
    """
    from jax.extend.source_info_util import summarize

    def trace(function: Any, types: Sequence[Any], args: Sequence[Any], scope: str) -> list[Any]:
        own = [i for i, x in enumerate(args) if isinstance(x, kind)]
        shapes = {i: jax.ShapeDtypeStruct(types[i].shape, types[i].dtype) for i in own}
        traced = jax.make_jaxpr(lambda own: function(*(own.get(*x) for x in enumerate(args))))
        return run(traced(shapes), [args[i] for i in own], scope)

    def run(closed: Any, args: Sequence[Any], scope: str) -> list[Any]:
        jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", [])
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
        for step in jaxpr.eqns:
            if any(hasattr(x.aval, "inner_aval") for x in (*step.invars, *step.outvars)):
                raise ValueError("what is written to a `jax.Ref` cannot be followed")
            inputs = [_read(values, x) for x in step.invars]
            if any(isinstance(x, kind) for x in inputs):
                outputs = enter(step, inputs, f"{scope}/{step.source_info.name_stack}".strip("/"))
            else:
                outputs = _evaluate(jaxpr, step, inputs)
            values.update(zip(step.outvars, outputs, strict=True))
        return [_read(values, x) for x in jaxpr.outvars]

    def enter(step: Any, inputs: list[Any], scope: str) -> list[Any]:
        name, params = step.primitive.name, step.params
        if name in _CALLS:
            body = params["jaxpr" if "jaxpr" in params else "call_jaxpr"]
            return run(body, inputs, f"{scope}/{params.get('name', '')}".strip("/"))
        if written_out := {"scan": _unrolled, "cond": _every_branch}.get(name):
            types = [x.aval for x in step.invars]
            return trace(functools.partial(written_out, step), types, inputs, scope)
        place = ", ".join(filter(None, [scope, summarize(step.source_info)]))
        results, bind = [x.aval for x in step.outvars], functools.partial(_bind, step)
        return apply(Step(name, params, results, place, bind), inputs)

    return trace(function, args, args, "")


def is_number(x: Any) -> bool:
    """Whether a value from `follow` is one number that is known while tracing, of any shape."""
    return isinstance(x, np.ndarray) and x.size > 0 and (x.size == 1 or not any(x.strides))


def collective_axes(function: Callable[[Array], Array], x: Array) -> set[Hashable]:
    """The named axes, bound outside `function`, along which it exchanges what it makes from x."""
    from jax.extend.core import jaxprs_in_params

    names: set[Hashable] = set()

    def visit(jaxpr: Any, are_from_x: list[bool]) -> list[bool]:
        """From which inputs are made from x, to which outputs are."""
        from_x = set(map(id, itertools.compress(jaxpr.invars, are_from_x)))
        for step in jaxpr.eqns:
            if any(inputs := [id(v) in from_x for v in step.invars]):
                from_x.update(map(id, itertools.compress(step.outvars, enter(step, inputs))))
        return [id(v) in from_x for v in jaxpr.outvars]

    def enter(step: Any, inputs: list[bool]) -> list[bool]:
        name, bodies = step.primitive.name, list(jaxprs_in_params(step.params))
        if name in _CALLS:
            return visit(bodies[0], inputs)
        if name == "cond":
            return list(map(any, zip(*(visit(body, inputs[1:]) for body in bodies), strict=True)))
        if name == "scan":
            # x can reach a part of the carry only after some iterations.
            carry, outputs = _carry_positions(step), visit(bodies[0], inputs)
            reached = [i for i, output in zip(carry, outputs, strict=False) if output]
            following = [was or i in reached for i, was in enumerate(inputs)]
            return outputs if following == inputs else enter(step, following)
        for body in bodies:
            visit(body, [True] * len(body.invars))
        if name != "pvary":  # That one changes only a type.
            names.update(jax.tree.leaves([step.params.get("axes"), step.params.get("axis_name")]))
        return [True] * len(step.outvars)

    def spans_several(axis: Hashable) -> bool:
        try:
            return not isinstance(axis, int) and lax.axis_size(axis) > 1
        except NameError:  # The function binds this name itself.
            return False

    visit(jax.make_jaxpr(function)(x).jaxpr, [True])
    return set(filter(spans_several, names))


def _read(values: dict[Any, Any], x: Any) -> Any:
    if not hasattr(x, "val"):  # A variable, and not a literal.
        return values[x]
    return x.val if isinstance(x.val, jax.Array) else np.asarray(x.val, x.aval.dtype)


def _evaluate(jaxpr: Any, step: Any, inputs: list[Any]) -> list[Any]:
    from jax.core import eval_jaxpr

    if inputs and all(map(is_number, inputs)):
        if step.primitive.name == "broadcast_in_dim":
            return [np.broadcast_to(inputs[0].flat[0], step.params["shape"])]
        if step.primitive.name in _FOLDED:
            with jax.ensure_compile_time_eval():
                [number] = _bind(step, *(x.flat[0] for x in inputs))
            return [np.broadcast_to(np.asarray(number), step.outvars[0].aval.shape)]
    # As a program of one step, so that a custom derivative survives.
    given = {x: y for x, y in zip(step.invars, inputs, strict=True) if not hasattr(x, "val")}
    unnamed = jaxpr.debug_info.with_unknown_names()
    alone = type(jaxpr)([], list(given), step.outvars, [step], step.effects, unnamed)
    return eval_jaxpr(alone, [], *given.values())


def _bind(step: Any, *inputs: Any) -> list[Array]:
    outputs = step.primitive.bind(*inputs, **step.params)
    return list(outputs) if step.primitive.multiple_results else [outputs]


def _carry_positions(scan: Any) -> range:
    """Among its inputs. What is scanned over or stacked comes last, with one axis more outside."""
    body = scan.params["jaxpr"]
    num_whole, num_carried = (
        sum(x.aval.ndim == y.ndim for x, y in zip(outside, inside, strict=True))
        for outside, inside in [(scan.invars, body.in_avals), (scan.outvars, body.out_avals)]
    )
    return range(num_whole - num_carried, num_whole)


def _unrolled(scan: Any, *inputs: Array) -> list[Array]:
    from jax.extend.core import jaxpr_as_fun

    body, order = scan.params["jaxpr"], -1 if scan.params["reverse"] else 1
    positions = _carry_positions(scan)
    num_constants, num_carried, num_whole = positions.start, len(positions), positions.stop
    constants, carry = inputs[:num_constants], inputs[num_constants:num_whole]
    rows = []
    for index in range(scan.params["length"])[::order]:
        outputs = jaxpr_as_fun(body)(*constants, *carry, *(x[index] for x in inputs[num_whole:]))
        carry = outputs[:num_carried]
        rows.append(outputs[num_carried:])
    empty = [jnp.zeros(x.aval.shape, x.aval.dtype) for x in scan.outvars[num_carried:] if not rows]
    return [*carry, *empty, *map(jnp.stack, zip(*rows[::order], strict=True))]


def _every_branch(cond: Any, index: Array, *inputs: Array) -> list[Array]:
    from jax.extend.core import jaxpr_as_fun

    results = (jaxpr_as_fun(branch)(*inputs) for branch in cond.params["branches"])
    return [lax.select_n(index, *cases) for cases in zip(*results, strict=True)]
