"""The steps in a graph that only copy entries or add them up, such as reshapes and padding.

A run of them from one array is taken as a whole. So slices that are joined again, as in reflected
padding, count only the entries that they repeat.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from gpulosses._core.compat import is_traced
from gpulosses._spectral.graph import Node, is_inexact

_MOVES = {"reshape", "transpose", "squeeze", "rev", "slice", "dynamic_slice", "split", "unstack"}
_JOINS = {"concatenate", "stack", "pad", "dynamic_update_slice"}
_REPEATS = {"broadcast_in_dim", "gather", "tile"}
_SUMS = {"reduce_sum", "reduce_window_sum", "cumsum"}
_MAX_EXACT_INDEX = 2**24  # In float32.


def is_rearrangement(node: Node) -> bool:
    return node.name in _MOVES | _JOINS | _REPEATS | _SUMS and all(map(is_inexact, node.parents))


def origin_of(node: Node) -> Node:
    """The one array that the node is a rearrangement of. Failing that, the node itself."""

    @functools.cache
    def find(node: Node) -> Node:
        origins = set(map(find, node.parents)) if is_rearrangement(node) else set()
        return origins.pop() if len(origins) == 1 else node

    return find(node)


def gain(node: Node, origin: Node) -> float | Array:
    """The root of the largest row sum times the largest column sum, which is exact for copies."""
    if not any(map(_may_repeat, _between(node, origin))):
        return 1.0
    with jax.ensure_compile_time_eval():
        row_sums, transposed = jax.vjp(
            _linear_part(node, origin), jnp.ones(origin.shape, "float32")
        )
        [column_sums] = transposed(jnp.ones_like(row_sums))
        product = jnp.max(row_sums, initial=0) * jnp.max(column_sums, initial=0)
    return jnp.sqrt(product) if is_traced(product) else math.sqrt(product)


def repeated_sources(node: Node, origin: Node) -> Int[Array, "..."] | None:
    """If the node repeats entries of its origin and adds none: their flat indices, or else -1."""
    steps, size = list(_between(node, origin)), math.prod(origin.shape)
    if any(x.name in _SUMS for x in steps) or not any(map(_may_repeat, steps)):
        return None
    if size > _MAX_EXACT_INDEX:
        return None
    numbered = jnp.arange(1, size + 1, dtype="float32").reshape(origin.shape)
    return _linear_part(node, origin)(numbered).astype(jnp.int32) - 1


def _may_repeat(node: Node) -> bool:
    if node.name == "broadcast_in_dim":
        return math.prod(node.shape) > math.prod(node.parents[0].shape)
    if node.name in _JOINS:
        return len(node.parents) > 1 or (node.name == "pad" and isinstance(node.operands[1], Node))
    return node.name not in _MOVES


def _between(node: Node, origin: Node) -> Iterator[Node]:
    waiting, seen = [node], {origin}
    while waiting:
        if (step := waiting.pop()) not in seen:
            seen.add(step)
            waiting += step.parents
            yield step


def _linear_part(node: Node, origin: Node) -> Any:
    """From the origin to the node, in float32, with zeros for whatever is padded or joined on."""

    def function(x: Array) -> Array:
        @functools.cache
        def value(node: Node) -> Array:
            if node is origin or node.step is None:
                return x
            return node.step.run(*map(operand, node.operands))[node.index]

        def operand(given: Any) -> Array:
            if isinstance(given, Node):
                return value(given)
            return jnp.zeros(given.shape, x.dtype) if is_inexact(given) else given

        return value(node)

    return function
