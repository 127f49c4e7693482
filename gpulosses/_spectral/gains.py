"""Bounds how far each array in a graph can move, when the input moves by 1."""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from gpulosses._core.jaxprs import is_number
from gpulosses._core.numerics import ceil_div
from gpulosses._spectral import activations, layer_norms, rearrangements
from gpulosses._spectral.graph import Node, graph_of, is_inexact
from gpulosses._spectral.layer_norms import PendingNorm
from gpulosses._spectral.scaling import as_inexact

Gain = float | Array

_SLOPES = {
    **dict.fromkeys(["abs", "neg", "real", "imag", "conj"], 1.0),
    **dict.fromkeys(["sin", "cos", "tanh", "atan", "asinh", "reduce_max", "reduce_min"], 1.0),
    **dict.fromkeys(["erf", "erfc"], 2 / math.sqrt(math.pi)),
    "logistic": 0.25,
}
_FOR_COMPLEX_TOO = ("neg", "conj", "add", "add_any", "sub", "mul", "div", "select_n", "complex")
# Each entry of the result comes from just one operand, so their gains add as squares.
_CHOICES = ("max", "min", "clamp", "select_n", "complex")


class Unbounded(ValueError):
    """Names the operations whose gain has no known bound."""


class _Rule(NamedTuple):
    """A node's gain, from those of earlier ones. Each term is a node and the factors on it."""

    terms: Sequence[tuple[Node, Sequence[Gain | PendingNorm]]]
    adds_squares: bool = False


def gain_of(graph: tuple[list[Node], list[Node]], key: PRNGKeyArray | None) -> Gain:
    """Of the outputs together. It is a Python float if no array takes part."""
    nodes, outputs = graph
    rearrangements.find_origins(nodes)
    result = Node((), jnp.float32)
    rules = _rules(nodes, {result: _together(outputs)})
    factors = [x for rule in rules.values() for _, own in rule.terms for x in own]
    norms = layer_norms.in_batches([x for x in factors if isinstance(x, PendingNorm)], key)
    gains: dict[Node, Gain] = collections.defaultdict(lambda: 1.0)  # That of an input.
    for node, rule in reversed(rules.items()):
        terms = [
            math.prod((norms[x] if isinstance(x, PendingNorm) else x for x in own), start=gains[y])
            for y, own in rule.terms
        ]
        gains[node] = _root_of_squares(terms) if rule.adds_squares else sum(terms)
    return gains[result]


def gain_at_any_size(function: Callable[[Array], Any]) -> float | None:
    """Of an activation, a reshape or the like, if it is the same on inputs of several shapes."""
    gains = set()
    for shape in (4,), (6, 6), (8, 8, 8), (10, 10, 10):
        try:
            graph = graph_of(function, jax.ShapeDtypeStruct(shape, jnp.float32))
        except Exception:  # The function is the user's, and may need another shape.
            continue
        try:
            gain = gain_of(graph, None)
        except Unbounded:
            return None
        if not isinstance(gain, float) or any(map(rearrangements.picks_by_position, graph[0])):
            return None
        gains.add(gain)
    return gains.pop() if len(gains) == 1 else None


def _rules(nodes: list[Node], rules: dict[Node, _Rule]) -> dict[Node, _Rule]:
    """Adds those that they rest on, last first, so an activation's parts are never looked at."""
    needed = {node for rule in rules.values() for node, _ in rule.terms}
    unbounded = collections.defaultdict(dict)
    for node in reversed(nodes):
        if node not in needed or (node.step is None and is_inexact(node)):
            continue
        if rule := _rule(node):
            rules[node] = rule
            needed.update(parent for parent, _ in rule.terms)
        elif node.step is None:
            unbounded["`example_input`"]["indices"] = None
        else:
            unbounded[node.step.place][f"`{node.name}`"] = None
            needed.update(node.parents)
    if unbounded:
        listed = (f"{', '.join(names)} ({place})" for place, names in reversed(unbounded.items()))
        raise Unbounded("; ".join(listed))
    return rules


def _rule(node: Node) -> _Rule | None:
    if found := activations.recognise(node):
        return _Rule([(found[1], [found[0]])])
    if not all(map(is_inexact, [node, *node.parents])):
        return None
    name, parents = node.name, node.parents
    if node.origin:
        return _together([node])
    if rearrangements.is_rearrangement(node):  # It joins several arrays.
        return _together(parents) if name != "pad" else None
    if name == "dot_general" and len(parents) == 1:
        return _Rule([(parents[0], [layer_norms.of_product(node)])])
    if name == "conv_general_dilated" and not isinstance(node.operands[1], Node):
        found = layer_norms.of_convolution(node)
        return found and _Rule([(found[1], [found[0]])])
    if jnp.issubdtype(node.dtype, jnp.complexfloating) and name not in _FOR_COMPLEX_TOO:
        return None
    if name in _SLOPES or (name == "sort" and len(node.operands) == 1):
        return _Rule([(parents[0], [_SLOPES.get(name, 1.0)])])
    if name in ("reduce_window_max", "reduce_window_min"):
        return _Rule([(parents[0], [math.sqrt(_overlapping_windows(**node.params))])])
    if name in _CHOICES and all(x.shape == node.shape for x in parents):
        return _together(parents)
    if name in ("add", "add_any", "sub", *_CHOICES):
        return _Rule([(x, [_broadcast(x, node)]) for x in parents], name in _CHOICES)
    first, *others = node.operands
    if len(parents) == 1 and (name == "mul" or (name == "div" and first is parents[0])):
        constant = others[0] if first is parents[0] else first
        return _Rule([(parents[0], [_broadcast(parents[0], node), _largest(constant, name)])])
    return None


def _together(nodes: list[Node]) -> _Rule:
    """For these arrays laid end to end. Parts of one array count as a whole."""
    by_origin = collections.defaultdict(list)
    for node in nodes:
        by_origin[node.origin or node].append(node)
    gains = {origin: rearrangements.gain(parts, origin) for origin, parts in by_origin.items()}
    if _is_sorted_pair(gains):
        return _together(next(iter(gains)).parents)
    return _Rule([(origin, [gain]) for origin, gain in gains.items()], adds_squares=True)


def _is_sorted_pair(gains: dict[Node, Gain]) -> bool:
    """The maximum and minimum of two arrays, as in the MaxMin activation, only swap entries."""
    if sorted(x.name for x in gains) != ["max", "min"]:
        return False
    first, second = gains
    is_plain = all(isinstance(x, float) and x == 1 for x in gains.values())
    shapes = [x.shape for x in first.parents]
    return is_plain and shapes == [first.shape] * 2 and set(first.parents) == set(second.parents)


def _broadcast(operand: Node, result: Node) -> float:
    return math.sqrt(math.prod(result.shape) / max(math.prod(operand.shape), 1))


def _largest(constant: Any, name: str) -> Gain:
    """The largest factor that `mul` or `div` applies."""
    if is_number(constant) and (size := abs(complex(constant.flat[0]))):
        return size if name == "mul" else 1 / size
    sizes = jnp.abs(as_inexact(constant))
    return jnp.max(sizes, initial=0) if name == "mul" else 1 / jnp.min(sizes, initial=jnp.inf)


def _overlapping_windows(
    window_dimensions: Any, window_strides: Any, window_dilation: Any, **_: Any
) -> int:
    axes = zip(window_dimensions, window_strides, window_dilation, strict=True)
    return math.prod(ceil_div(size, stride // math.gcd(stride, gap)) for size, stride, gap in axes)


def _root_of_squares(gains: Sequence[Gain]) -> Gain:
    numbers = [x for x in gains if isinstance(x, int | float)]
    arrays = [x for x in gains if not isinstance(x, int | float)]
    terms = [*arrays, math.hypot(*numbers)] if numbers or not arrays else arrays
    return functools.reduce(jnp.hypot, terms)
