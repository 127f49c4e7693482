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
    rules = _rules(nodes, outputs, key is not None)
    factors = [x for rule in rules.values() for _, own in rule.terms for x in own]
    norms = layer_norms.in_batches([x for x in factors if isinstance(x, PendingNorm)], key)
    gains: dict[Node, Gain] = collections.defaultdict(lambda: 1.0)  # That of an input.
    for node, rule in reversed(rules.items()):
        terms = [
            math.prod((norms[x] if isinstance(x, PendingNorm) else x for x in own), start=gains[y])
            for y, own in rule.terms
        ]
        gains[node] = _root_of_squares(terms) if rule.adds_squares else sum(terms)
    return _root_of_squares([gains[x] for x in outputs])


def gain_at_any_size(function: Callable[[Array], Any]) -> float | None:
    """Of an activation, a reshape or the like, if it is the same on two sizes of input."""
    try:
        types = (jax.ShapeDtypeStruct((size,) * 3, jnp.float32) for size in (4, 6))
        small, large = (gain_of(graph_of(function, x), None) for x in types)
    except Exception:  # The function is the user's, and may need another shape or more arguments.
        return None
    return (
        small if isinstance(small, float) and isinstance(large, float) and small == large else None
    )


def _rules(nodes: list[Node], outputs: list[Node], has_key: bool) -> dict[Node, _Rule]:
    """From the outputs back, so that the parts of an activation are never looked at."""
    needed, rules, unbounded = set(outputs), {}, collections.defaultdict(dict)
    for node in reversed(nodes):
        if node not in needed or (node.step is None and is_inexact(node)):
            continue
        if rule := _rule(node, has_key):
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


def _rule(node: Node, has_key: bool) -> _Rule | None:
    if found := activations.recognise(node):
        return _Rule([(found[1], [found[0]])])
    if not all(map(is_inexact, [node, *node.parents])):
        return None
    name, parents = node.name, node.parents
    if rearrangements.is_rearrangement(node):
        origin = rearrangements.origin_of(node)
        if origin is not node:
            return _Rule([(origin, [rearrangements.gain(node, origin)])])
        return _Rule([(x, []) for x in parents], True) if name != "pad" else None
    if name == "dot_general" and len(parents) == 1:
        return _Rule([(parents[0], [layer_norms.of_product(node)])])
    if name == "conv_general_dilated" and not isinstance(node.operands[1], Node):
        found = layer_norms.of_convolution(node, has_key)
        return found and _Rule([(found[1], [found[0]])])
    if jnp.issubdtype(node.dtype, jnp.complexfloating) and name not in _FOR_COMPLEX_TOO:
        return None
    if name in _SLOPES or (name == "sort" and len(node.operands) == 1):
        return _Rule([(parents[0], [_SLOPES.get(name, 1.0)])])
    if name in ("reduce_window_max", "reduce_window_min"):
        return _Rule([(parents[0], [math.sqrt(_overlapping_windows(**node.params))])])
    if name in ("add", "add_any", "sub", *_CHOICES):
        return _Rule([(x, [_broadcast(x, node)]) for x in parents], name in _CHOICES)
    first, *others = node.operands
    if len(parents) == 1 and (name == "mul" or (name == "div" and first is parents[0])):
        constant = others[0] if first is parents[0] else first
        return _Rule([(parents[0], [_broadcast(parents[0], node), _largest(constant, name)])])
    return None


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
