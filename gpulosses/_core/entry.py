"""The decorator on public losses, which compiles them and checks their numeric options."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from gpulosses._core.devices import AxisName, any_across
from gpulosses._core.dispatch import IMPLEMENTATIONS
from gpulosses._core.inputs import as_real_array, check_option, without_long_double
from gpulosses._core.numerics import poison

P = ParamSpec("P")
R = TypeVar("R")


class Range(NamedTuple):
    """With `poisons_gradient` false, the loss must itself make its gradient NaN outside the range.

    That is for a kernel that writes the gradient, which it would take another pass to poison.
    """

    description: str
    contains: Callable[[Any], Any]
    poisons_gradient: bool = True

    def excludes(self, option: Array, axis_name: AxisName) -> Bool[Array, ""]:
        """Any entry, on any device. A scalar is taken to be the same on all."""
        return any_across(~self.contains(option), axis_name if option.ndim else None)


POSITIVE = Range("positive", lambda x: x > 0)
NEGATIVE = Range("negative", lambda x: x < 0)
NON_NEGATIVE = Range("0 or more", lambda x: x >= 0)
FRACTION = Range("from 0 to 1", lambda x: (x >= 0) & (x <= 1))

_STATIC = ("axis", "reduction", "axis_name", "implementation")


def compiled(*static: str, **ranges: Range) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Jits a loss. The arguments named in `_STATIC` and in `static` are static.

    An option outside its range raises an error if it is on the host. If it is a JAX array, whose
    value could not be read without stalling the device, it makes the result NaN.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        names = list(inspect.signature(function).parameters)

        def by_name(args: Any, kwargs: Any) -> dict[str, Any]:
            return dict(zip(names, args, strict=False), **kwargs)

        def ranged(args: Any, kwargs: Any) -> list[tuple[str, Any]]:
            given = by_name(args, kwargs)
            return [(name, given[name]) for name in ranges if given.get(name) is not None]

        @functools.wraps(function)
        def traced(*args: P.args, **kwargs: P.kwargs) -> R:
            given = by_name(args, kwargs)
            check_option("implementation", given.get("implementation"), IMPLEMENTATIONS)
            result = function(*args, **kwargs)
            for name, value in ranged(args, kwargs):
                bad = ranges[name].excludes(as_real_array(name, value), given.get("axis_name"))
                spoil = poison if ranges[name].poisons_gradient else _poison_value
                result = jax.tree.map(functools.partial(spoil, bad=bad), result)
            return result

        jitted = jax.jit(traced, static_argnames=[n for n in names if n in (*_STATIC, *static)])

        @functools.wraps(function)
        def checked(*args: P.args, **kwargs: P.kwargs) -> R:
            for name, value in ranged(args, kwargs):
                on_host = isinstance(value, int | float | np.generic | np.ndarray)
                if on_host and not np.all(ranges[name].contains(value)):
                    raise ValueError(f"`{name}` must be {ranges[name].description}, not {value}.")
            if len(args) > len(names):
                raise TypeError(f"{function.__name__}() got too many positional arguments.")
            options = {name: _for_jit(name, value) for name, value in kwargs.items()}
            return jitted(*map(_for_jit, names, args), **options)

        return checked

    return decorate


def _poison_value(x: Any, bad: Any) -> Any:
    return x + poison(jnp.zeros_like(x), bad)


def _for_jit(name: str, value: Any) -> Any:
    return (
        tuple(value) if name == "axis" and isinstance(value, list) else without_long_double(value)
    )
