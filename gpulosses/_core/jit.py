"""The decorator on public losses, which compiles them and checks their numeric options."""

import functools
import inspect
from collections.abc import Callable, Container
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from gpulosses._core import broadcasts
from gpulosses._core.arguments import as_real_array, check_option, without_long_double
from gpulosses._core.collectives import AxisName, any_across
from gpulosses._core.dispatch import IMPLEMENTATIONS
from gpulosses._core.explanation import explained
from gpulosses._core.numerics import nan_where

P = ParamSpec("P")
R = TypeVar("R")


class Range(NamedTuple):
    """The values that a numeric option may take.

    Attributes:
        description: completes "`option` must be".
        contains: an elementwise test.
        static: Python numbers that reach the loss as they are, and not traced, so that it can
            simplify its formula.
    """

    description: str
    contains: Callable[[Any], Any]
    static: Container[float] = ()

    def check(self, name: str, value: Any) -> None:
        """Raises for a value on the host. Reading one from a device would stall that device."""
        leaves = jax.tree.leaves(value)
        on_host = all(isinstance(x, int | float | np.generic | np.ndarray) for x in leaves)
        if leaves and on_host and not np.all(self.contains(np.asarray(value))):
            raise ValueError(f"`{name}` must be {self.description}, not {value}.")

    def excludes(self, name: str, value: Any, *axis_names: AxisName) -> Bool[Array, ""]:
        """Whether any entry is outside, on any device. A scalar is taken to be the same on all."""
        option = as_real_array(name, value)
        bad = jnp.any(~self.contains(option))
        # One axis at a time, as the option may vary along some and not others.
        return functools.reduce(any_across, jax.tree.leaves(axis_names) if option.ndim else [], bad)


POSITIVE = Range("positive", lambda x: x > 0)
NEGATIVE = Range("negative", lambda x: x < 0)
NON_NEGATIVE = Range("0 or more", lambda x: x >= 0)
FRACTION = Range("from 0 to 1", lambda x: (x >= 0) & (x <= 1))

_ALWAYS_STATIC = ("axis", "reduction", "axis_name", "implementation")


def compiled(*static: str, **ranges: Range) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Jits a loss. The arguments named in `static` and in `_ALWAYS_STATIC` are static.

    An option outside its range raises an error if it is on the host, and makes the result NaN if it
    is a JAX array.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        parameters = inspect.signature(function).parameters
        positional = [name for name, p in parameters.items() if p.kind != p.KEYWORD_ONLY]
        call: Callable[..., R] = function

        def traced(
            constants: tuple[tuple[str, float], ...], /, **given: Any
        ) -> tuple[R, _Messages]:
            check_option("implementation", given.get("implementation"), IMPLEMENTATIONS)
            with broadcasts.collected() as messages:
                result = call(**given, **dict(constants))
            axis_names = given.get("axis_name"), given.get("class_axis_name")
            for name, allowed in ranges.items():
                if given.get(name) is not None:
                    bad = allowed.excludes(name, given[name], *axis_names)
                    result = jax.tree.map(functools.partial(_spoiled, bad), result)
            return result, _Messages(dict.fromkeys(messages))

        traced.__name__ = function.__name__  # For profiles.
        static_names = (*_ALWAYS_STATIC, *static)
        jitted = jax.jit(traced, static_argnums=0, static_argnames=static_names)

        @functools.wraps(function)
        def checked(*args: P.args, **kwargs: P.kwargs) -> R:
            given = dict(zip(positional, args, strict=False), **kwargs)
            if len(given) != len(args) + len(kwargs) or not given.keys() <= parameters.keys():
                return function(*args, **kwargs)  # Python raises its own TypeError.
            constants = []
            for name, allowed in ranges.items():
                allowed.check(name, value := given.get(name))
                if isinstance(value, int | float) and value in allowed.static:
                    constants.append((name, given.pop(name)))
            if isinstance(given.get("axis"), list):
                given["axis"] = tuple(given["axis"])  # pyright: ignore
            dynamic = {name: x for name, x in given.items() if name not in static_names}
            result, messages = jitted(tuple(constants), **given | _as_leaves(dynamic))
            for message in messages:
                broadcasts.warn(message)
            return result

        return explained(checked)

    return decorate


def _spoiled(bad: Array, x: Array) -> Array:
    return nan_where(x, bad) if jnp.issubdtype(x.dtype, jnp.inexact) else x


@jax.tree_util.register_static
class _Messages(tuple[str, ...]):
    """As a static result, these are cached with the traced function."""


def _as_leaves(arguments: dict[str, Any]) -> dict[str, Any]:
    """Makes a list one array. `jit` would trace each of its numbers as an argument of its own."""

    def is_list(x: Any) -> bool:
        return isinstance(x, list | tuple)

    return jax.tree.map(
        lambda x: jnp.asarray(x) if is_list(x) else without_long_double(x),
        arguments,
        is_leaf=is_list,
    )
