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
_LONGEST_RUN = 16  # Each is run again to find its gain, so a loop is cut into several.


def is_rearrangement(node: Node) -> bool:
    return node.name in _MOVES | _JOINS | _REPEATS | _SUMS and all(map(is_inexact, node.parents))


def find_origins(nodes: list[Node]) -> None:
    """Sets the `origin` of each node that rearranges just one array."""
    lengths = dict.fromkeys(nodes, 0)
    for node in filter(is_rearrangement, nodes):
        continued = [x for x in node.parents if x.origin and lengths[x] < _LONGEST_RUN]
        origins = {x.origin if x in continued else x for x in node.parents}
        if len(origins) == 1:
            node.origin = origins.pop()
            lengths[node] = 1 + max((lengths[x] for x in continued), default=0)


def gain(nodes: list[Node], origin: Node) -> float | Array:
    """From an origin to all of these nodes together. It is exact for copies.

    It is the root of the largest row sum times the largest column sum.
    """
    if len(nodes) == 1 and not any(map(_may_repeat, _between(nodes[0], origin))):
        return 1.0

    def joined(x: Array) -> Array:
        return jnp.concatenate([_linear_part(node, origin, x).ravel() for node in nodes])

    with jax.ensure_compile_time_eval():
        row_sums, transposed = jax.vjp(joined, jnp.ones(origin.shape, "float32"))
        [column_sums] = transposed(jnp.ones_like(row_sums))
        product = jnp.max(row_sums, initial=0) * jnp.max(column_sums, initial=0)
    return jnp.sqrt(product) if is_traced(product) else math.sqrt(product)


def repeated_sources(node: Node, origin: Node) -> Int[Array, "..."] | None:
    """If the node repeats entries of its origin and adds none: their flat indices, or else -1."""
    steps, size = list(_between(node, origin)), math.prod(origin.shape)
    copies = any(map(_may_repeat, steps)) and all(x.name not in _SUMS for x in steps)
    if not copies or size > _MAX_EXACT_INDEX:
        return None
    numbered = jnp.arange(1, size + 1, dtype="float32").reshape(origin.shape)
    return _linear_part(node, origin, numbered).astype(jnp.int32) - 1


def picks_by_position(node: Node) -> bool:
    return node.name in _JOINS | {"gather"}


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


def _linear_part(result: Node, origin: Node, x: Array) -> Array:
    """The result if the origin is x, with zeros for whatever is padded or joined on."""

    @functools.cache
    def value(node: Node) -> Array:
        if node is origin or node.step is None:
            return x
        return node.step.run(*map(operand, node.operands))[node.index]

    def operand(given: Any) -> Array:
        if isinstance(given, Node):
            return value(given)
        return jnp.zeros(given.shape, x.dtype) if is_inexact(given) else given

    return value(result)
