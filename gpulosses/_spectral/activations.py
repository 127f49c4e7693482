"""Recognises activations in a graph. Most have a bounded slope only when taken as a whole."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gpulosses._core.jaxprs import is_number
from gpulosses._spectral.graph import Node, graph_of
from gpulosses._spectral.scaling import as_inexact

Activation = Callable[[Any], Any]

# In a pattern, this stands for any constant. The slope is then the larger of 1 and its size.
_ANY = math.nan
_STEEPEST: list[tuple[Activation, float]] = [
    (lambda x: jax.nn.leaky_relu(x, _ANY), 1),
    (lambda x: jax.nn.elu(x, _ANY), 1),
    (lambda x: jnp.where(x < 0, _ANY * x, x), 1),
    (lambda x: jnp.maximum(x, _ANY * x), 1),
    (lambda x: jnp.where(x > 0, x, 0), 1),
    (lambda x: jnp.where(x < 0, 0, x), 1),
    (lambda x: x * (x > 0).astype(x.dtype), 1),
    (jax.nn.celu, 1),
    (jax.nn.hard_tanh, 1),
    (jax.nn.soft_sign, 1),
    (jax.nn.softplus, 1),
    (jax.nn.sparse_plus, 1),
    (jax.nn.squareplus, 1),
    (jax.nn.mish, 1.0884982),
    (jax.nn.silu, 1.0998394),
    (functools.partial(jax.nn.gelu, approximate=False), 1.1289042),
    (jax.nn.gelu, 1.1289931),
    (jax.nn.hard_silu, 1.5),
]
# Every pattern is continuous, so it does not matter which branch takes a tie.
_SYNONYMS = {"gt": "ge", "lt": "le"}
_COMMUTATIVE = ("add", "mul", "max", "min")


def recognise(node: Node) -> tuple[Any, Node] | None:
    """If the node is a known activation's result: its Lipschitz constant, and its input."""
    if not jnp.issubdtype(node.dtype, jnp.floating):
        return None
    patterns = _elementwise(node.dtype)
    if node.name in ("div", "sub"):
        patterns = patterns + _along_an_axis(node.shape, node.dtype)
    for pattern, slope in patterns:
        found = _match(pattern, node, {})
        if found and found["input"].shape == node.shape:
            if "constant" in found:
                slope = _at_least_one(found["constant"])
            return slope, found["input"]
    return None


def _at_least_one(constant: Any) -> Any:
    if is_number(constant):
        return max(abs(float(constant.flat[0])), 1.0)
    return jnp.max(jnp.abs(as_inexact(constant)), initial=1)


@functools.cache
def _elementwise(dtype: Any) -> list[tuple[Node, float]]:
    return [(_pattern(function, (2,), dtype), slope) for function, slope in _STEEPEST]


@functools.lru_cache(64)
def _along_an_axis(shape: tuple[int, ...], dtype: Any) -> list[tuple[Node, float]]:
    return [
        (_pattern(functools.partial(function, axis=axis), shape, dtype), slope)
        for axis, size in enumerate(shape)
        for function, slope in [(jax.nn.softmax, 0.5), (jax.nn.log_softmax, size**0.5)]
        if size
    ]


def _pattern(function: Activation, shape: tuple[int, ...], dtype: Any) -> Node:
    return graph_of(function, jax.ShapeDtypeStruct(shape, dtype))[1][0]


def _match(pattern: Any, x: Any, found: dict[str, Any]) -> dict[str, Any] | None:
    """`found`, with what the pattern's input and `_ANY` stand for, or `None` if x differs."""
    if isinstance(pattern, Node) != isinstance(x, Node):
        return None
    if not isinstance(pattern, Node):
        if not is_number(pattern):
            return None
        if np.isnan(number := float(pattern.flat[0])):
            return found | {"constant": x}
        return found if is_number(x) and float(x.flat[0]) == number else None
    if pattern.step is None:
        return found | {"input": x} if found.get("input", x) is x else None
    if _signature(pattern) != _signature(x):
        return None
    for operands in [x.operands, x.operands[::-1]][: 1 + (x.name in _COMMUTATIVE)]:
        result: dict[str, Any] | None = found
        for part, operand in zip(pattern.operands, operands, strict=True):
            result = None if result is None else _match(part, operand, result)
        if result is not None:
            return result
    return None


def _signature(node: Node) -> Any:
    settings = [node.params.get(name) for name in ("y", "axes", "broadcast_dimensions")]
    return _SYNONYMS.get(node.name, node.name), len(node.operands), settings
