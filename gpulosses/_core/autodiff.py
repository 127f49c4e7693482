"""Ways to give a function hand-written derivatives, which hold under every transform."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from gpulosses._core import collectives
from gpulosses._core.compat import (
    as_array,
    block_cse,
    custom_jvp,
    is_perturbed,
    vary_with,
    with_transpose,
)

Formula = Callable[..., Array]
Pullback = Callable[[Array], Any]
R = TypeVar("R")


def with_derivatives(*derivatives: Formula) -> Callable[[Formula], Formula]:
    """Gives an elementwise formula of equally shaped arrays its partial derivatives, in order.

    Each takes the formula's arguments, and may have derivatives of its own. JAX works out any that
    is left off.
    """

    def decorate(formula: Formula) -> Formula:
        function = custom_jvp(formula)

        def jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
            # Trace the derivatives before the value: the elementwise kernel is then faster.
            change = add_up(
                derivatives[i](block_cse(primals[0]), *primals[1:]) * tangent
                if i < len(derivatives)
                else partial_jvp(formula, primals, {i: tangent})
                for i, tangent in perturbed(tangents).items()
            )
            return function(*primals), change

        function.defjvp(jvp, symbolic_zeros=True)
        return function

    return decorate


def with_derivatives_of(reference: Callable[..., R], fast: Callable[..., R]) -> Callable[..., R]:
    """`fast`, a function of arrays, differentiated to any order as if it were `reference`."""
    function = custom_jvp(fast)

    def jvp(primals: Any, tangents: Any) -> tuple[R, R]:
        return function(*primals), partial_jvp(reference, primals, perturbed(tangents))

    function.defjvp(jvp, symbolic_zeros=True)
    return function


def with_vjp(
    function: Formula, vjp: Callable[..., tuple[Array, Pullback]], *, allows_jvp: bool
) -> Formula:
    """Attaches a gradient that a kernel, or any other hand-written pass, computes.

    Args:
        function: from pytrees of arrays to an array. It runs when nothing is differentiated.
        vjp: from `(wanted, *args)` to the result and its pullback, as `jax.vjp` gives them.
            `wanted` has a boolean for each leaf of `args`. Other gradients may be `None`.
        allows_jvp: gets forward mode by transposing the pullback, which must then be plain JAX and
            linear. Otherwise it may run kernels, and must be a `jax.tree_util.Partial`.
    """

    def forward(*args: Any) -> tuple[Array, Pullback]:
        return vjp(jax.tree.map(lambda _: True, args), *args)

    def jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
        wanted = jax.tree.map(is_perturbed, tuple(tangents))
        result, pullback = vjp(wanted, *primals)

        def select(tree: Any) -> Any:
            return jax.tree.map(lambda is_wanted, x: x if is_wanted else None, wanted, tuple(tree))

        # Reverse mode transposes this again, and so runs the pullback as it was written.
        transposed = jax.linear_transpose(lambda cotangent: select(pullback(cotangent)), result)
        return result, transposed(select(tangents))[0]

    if allows_jvp:
        attached = custom_jvp(function)
        attached.defjvp(jvp, symbolic_zeros=True)
    else:
        attached = jax.custom_vjp(function)
        attached.defvjp(forward, lambda pullback, cotangent: pullback(cotangent))
    return lambda *args: attached(*vary_together(args))


def sum_of_parts(
    evaluate: Callable[..., tuple[Array, Sequence[Any]]],
    axis_name: collectives.AxisName,
    *arrays: Array,
) -> Array:
    """A scalar that each device has a part of, and whose gradient is found along with it.

    Args:
        evaluate: from `(wanted, *arrays)` to this device's part, and for each array the gradient
            of the whole. `wanted` says which gradients are needed.
        axis_name: the devices.
        arrays: a gradient is rounded to its array's dtype only once the cotangent, which may hold
            a loss scale, has been applied.
    """

    def vjp(wanted: Sequence[bool], *arrays: Array) -> tuple[Array, Pullback]:
        value, gradients = evaluate(wanted, *arrays)
        return value, lambda cotangent: [
            (cotangent * gradient).astype(x.dtype) if is_wanted else None
            for is_wanted, x, gradient in zip(wanted, arrays, gradients, strict=True)
        ]

    part = with_vjp(lambda *x: evaluate([False] * len(x), *x)[0], vjp, allows_jvp=True)
    # The parts differ even if every device is given the same arrays.
    first = vary_with(arrays[0], jnp.asarray(collectives.index(axis_name)))
    return collectives.sum_across(part(first, *arrays[1:]), axis_name)


def with_partial_vjp(
    function: Callable[..., R],
    vjp: Callable[..., tuple[R, Pullback]],
    left_out: Callable[..., Any],
    reference: Callable[..., R],
) -> Callable[..., R]:
    """As `with_vjp` with no forward mode, for a `vjp` of `*args` that leaves some gradients out.

    JAX differentiates `reference` instead when one of the leaves of `left_out(*args)` varies.
    """

    def forward(*marked: Any) -> tuple[R, Pullback]:
        args = jax.tree.map(lambda x: x.value, marked)
        if any(x.perturbed for x in jax.tree.leaves(left_out(*marked))):
            return jax.vjp(reference, *args)
        return vjp(*args)

    def backward(pullback: Pullback, cotangents: Any) -> Any:
        return pullback(jax.tree.map(as_array, cotangents))

    attached = jax.custom_vjp(function)
    attached.defvjp(forward, backward, symbolic_zeros=True)
    return lambda *args: attached(*vary_together(args))


def vary_together(tree: R) -> R:
    """Inside `shard_map`, types every leaf as varying between devices if any does."""
    zero = vary_with(jnp.zeros((), bool), *jax.tree.leaves(tree))
    return jax.tree.map(lambda x: vary_with(x, zero), tree)


def mask_cotangent(kept: Array, cotangent: Array) -> Array:
    """For a pullback that multiplies `cotangent` by a gradient that is already 0 where not `kept`.

    Only what is not finite needs masking there. XLA can see that a constant cotangent of 1 is
    finite, and so makes no further pass over the gradient. The transpose masks every tangent.
    """
    return with_transpose(
        lambda x: jnp.where(kept | jnp.isfinite(x), x, 0),
        lambda x: jnp.where(kept, x, 0),
        cotangent,
    )


@custom_jvp
def straight_through(x: Array, value: Array) -> Array:
    """`value`, with the derivatives of x."""
    return value


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), tangents[0]))


def batched_with(x: Array, value: Array) -> Array:
    """`value`, in a form that `vmap` batches wherever it batches x. XLA removes it.

    JAX fails to differentiate a custom function whose tangent is batched and whose value is not.
    """
    return jnp.where(x > 0, value, value)


def perturbed(tangents: Any) -> dict[int, Array]:
    """By position, the tangents of those arguments that are being differentiated.

    Rules leave the others out, as an infinite derivative times a tangent of 0 would be NaN.
    """
    return {i: tangent for i, tangent in enumerate(tangents) if is_perturbed(tangent)}


def partial_jvp(function: Callable[..., R], primals: Any, tangents: dict[int, Array]) -> R:
    """The tangent of `function(*primals)`, when only the positions in `tangents` vary."""
    return jax.jvp(
        partial_by_position(function, primals), ({i: primals[i] for i in tangents},), (tangents,)
    )[1]


def partial_by_position(function: Callable[..., R], args: Any) -> Callable[[dict[int, Array]], R]:
    """`function(*args)`, as a function of replacements for some of them, by position."""
    return lambda some: function(*(some.get(i, x) for i, x in enumerate(args)))


def add_up(terms: Iterable[Array]) -> Array:
    """`sum`, without the leading 0, which would make a tangent's formula affine and not linear."""
    return functools.reduce(jnp.add, terms)
