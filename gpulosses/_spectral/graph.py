"""What a function computes from its input, as a graph of JAX's primitives."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from gpulosses._core.jaxprs import Step, follow

_IDENTITIES = {
    *("copy", "device_put", "name", "optimization_barrier", "pvary", "reduce_precision"),
    *("reshard", "sharding_constraint", "stop_gradient"),
}


@dataclasses.dataclass(eq=False)
class Node:
    """An array that depends on the input. The input itself has no `step`.

    Attributes:
        operands: of the step. Each is a node, or an array that does not depend on the input.
        index: which of the step's results this is.
        origin: an earlier node that this one only rearranges, if `rearrangements` has found one.
    """

    shape: tuple[int, ...]
    dtype: Any
    step: Step | None = None
    operands: Sequence[Any] = ()
    index: int = 0
    origin: "Node | None" = None

    @property
    def name(self) -> str:
        return self.step.name if self.step else "input"

    @property
    def params(self) -> dict[str, Any]:
        return self.step.params if self.step else {}

    @property
    def parents(self) -> list["Node"]:
        return [x for x in self.operands if isinstance(x, Node)]


def graph_of(function: Callable[..., Any], *types: Any) -> tuple[list[Node], list[Node]]:
    """Every node, each after its parents, and those that the function returns.

    Steps that change no value, apart from rounding it, are left out.
    """
    nodes = [Node(x.shape, x.dtype) for x in types]

    def record(step: Step, operands: list[Any]) -> list[Any]:
        is_cast = step.name == "convert_element_type"
        if step.name in _IDENTITIES or (is_cast and is_inexact(step.results[0])):
            return operands
        results = [Node(x.shape, x.dtype, step, operands, i) for i, x in enumerate(step.results)]
        nodes.extend(results)
        return results

    outputs = follow(function, list(nodes), Node, record)
    return nodes, [x for x in outputs if isinstance(x, Node)]


def is_inexact(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)
