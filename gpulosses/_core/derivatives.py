"""Hand-written derivatives that hold under every transform."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad
from jaxtyping import Array

Formula = Callable[..., Array]
R = TypeVar("R")


class custom_jvp(Generic[R]):
    """`jax.custom_jvp`, with a rule that survives `lax.scan`.

    The gradient of a scan replaces each custom function inside it by its body, so the next
    derivative would silently be the body's. Here that body is the custom function again, inside
    a `checkpoint`, which is left whole.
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


def moving(tangents: Any) -> dict[int, Array]:
    """By position, the tangents of those arguments that are being differentiated."""
    return {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero | ad.Zero)}


def jvp_of_moving(function: Callable[..., R], primals: Any, tangents: Any) -> R:
    """An argument that does not move is left out, as an infinite slope times 0 would be NaN."""
    moved = moving(tangents)

    def of_moved(some: dict[int, Array]) -> R:
        return function(*(some.get(i, x) for i, x in enumerate(primals)))

    return jax.jvp(of_moved, ({i: primals[i] for i in moved},), (moved,))[1]


def jvp_of_pullback(pullback: Callable[[Array], Any], result: Array, tangents: Any) -> Array:
    """The transpose of a hand-written VJP, which reverse mode transposes back."""
    moved = moving(tangents)

    def to_moved(cotangent: Array) -> list[Array]:
        gradients = pullback(cotangent)
        return [gradients[i] for i in moved]

    return jax.linear_transpose(to_moved, result)(list(moved.values()))[0]


def vary_with(x: Array, *others: Array) -> Array:
    """x, which inside `shard_map` now varies between devices if one of the others does.

    A custom derivative needs that. JAX then sums the gradient of a shared x, outside the rule.
    """
    return x + sum(lax.full_like(other, 0, x.dtype, shape=()) for other in others)


def with_slopes(*slopes: Formula) -> Callable[[Formula], Formula]:
    """Gives an elementwise formula of equally shaped arrays its partial derivatives, in order.

    A slope takes the formula's arguments, and may have slopes of its own. JAX works out any that
    is left off. An argument that is not being differentiated is skipped, so an infinite
    slope in it does no harm.
    """

    def decorate(formula: Formula) -> Formula:
        function = custom_jvp(formula)

        def jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
            terms = []
            for index, tangent in moving(tangents).items():
                if index >= len(slopes):
                    terms.append(partial_jvp(formula, primals, index, tangent))
                else:
                    terms.append(slopes[index](disguise(primals[0]), *primals[1:]) * tangent)
            return function(*primals), sum(terms[1:], terms[0])

        function.defjvp(jvp, symbolic_zeros=True)
        return function

    return decorate


def partial_jvp(formula: Formula, primals: Any, index: int, tangent: Array) -> Array:
    def of_one(x: Array) -> Array:
        return formula(*primals[:index], x, *primals[index + 1 :])

    return jax.jvp(of_one, (primals[index],), (tangent,))[1]


@custom_jvp
def disguise(x: Array) -> Array:
    """x, in a form that LLVM sees through and XLA does not.

    XLA writes a costly result to memory if both a value and a slope use it. When the slope starts
    from a disguised input they share nothing, so they fuse into one kernel, where LLVM merges them.
    """
    bits = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
    return lax.bitcast_convert_type(bits ^ 1 ^ 1, x.dtype)


disguise.defjvp(lambda primals, tangents: (disguise(*primals), tangents[0]))
