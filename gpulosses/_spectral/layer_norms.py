"""The norms of the matrix products and convolutions in a graph. Those of one shape share a call."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from gpulosses._core.sharding import gathered, stack
from gpulosses._spectral import rearrangements
from gpulosses._spectral.graph import Node
from gpulosses._spectral.lanczos import DEFAULT_STEPS, top_by_lanczos
from gpulosses._spectral.matrices import spectral_norm
from gpulosses._spectral.scaling import as_inexact


@dataclasses.dataclass(eq=False)
class PendingNorm:
    """It is `method(key, *arrays)`. Methods are compared by value."""

    method: Callable[..., Float[Array, ""]]
    arrays: Sequence[Array]


def in_batches(pending: list[PendingNorm], key: PRNGKeyArray | None) -> dict[PendingNorm, Array]:
    groups = collections.defaultdict(lambda: collections.defaultdict(list))
    for norm in pending:
        types = tuple((x.shape, x.dtype) for x in norm.arrays)
        groups[norm.method, types][tuple(map(id, norm.arrays))].append(norm)
    results = {}
    for (method, _), distinct in groups.items():
        values = _batched(method, key, [uses[0].arrays for uses in distinct.values()])
        for uses, value in zip(distinct.values(), values, strict=True):
            results |= dict.fromkeys(uses, value)
    return results


@functools.partial(jax.jit, static_argnums=0)
def _batched(method: Any, key: PRNGKeyArray | None, layers: list[Sequence[Array]]) -> list[Array]:
    stacks = (stack(map(gathered, x)) for x in zip(*layers, strict=True))
    return list(jax.vmap(functools.partial(method, key))(*stacks))


def of_product(node: Node) -> PendingNorm:
    side = int(isinstance(node.operands[0], Node))
    weight = node.operands[side]
    summed, batch = (tuple(axes[side]) for axes in node.params["dimension_numbers"])
    return PendingNorm(_Product(batch, summed), [weight])


def of_convolution(node: Node) -> tuple[PendingNorm, Node] | None:
    """With the node that it applies to, which is from before any padding that repeats entries."""
    (x, weight), params = node.operands, node.params
    if params["batch_group_count"] != 1:
        return None
    names = "window_strides", "padding", "lhs_dilation", "rhs_dilation", "dimension_numbers"
    settings = tuple((name, params[name]) for name in (*names, "feature_group_count"))
    origin = x.origin or x
    if (sources := rearrangements.repeated_sources(x, origin)) is not None:
        return PendingNorm(_Convolution(origin.shape, settings), [weight, sources]), origin
    batch_axis = params["dimension_numbers"].lhs_spec[0]
    one_example = tuple(1 if axis == batch_axis else size for axis, size in enumerate(x.shape))
    return PendingNorm(_Convolution(one_example, settings), [weight]), x


class _Product(NamedTuple):
    batch_axes: tuple[int, ...]
    summed_axes: tuple[int, ...]

    def __call__(self, _: Any, weight: Array) -> Array:
        axes = (*self.batch_axes, *self.summed_axes)
        shape = [math.prod(weight.shape[axis] for axis in own) for own in self]
        if weight.size == 0:
            return jnp.zeros(())
        return jnp.max(
            spectral_norm(jnp.moveaxis(weight, axes, range(len(axes))).reshape(*shape, -1))
        )


class _Convolution(NamedTuple):
    input_shape: tuple[int, ...]
    settings: tuple[tuple[str, Any], ...]

    def __call__(
        self, key: PRNGKeyArray | None, weight: Array, sources: Array | None = None
    ) -> Array:
        weight, key = as_inexact(weight), jax.random.key(0) if key is None else key

        def convolve(x: Array) -> Array:
            if sources is not None:
                x = jnp.where(sources < 0, 0, x.ravel()[sources])
            return lax.conv_general_dilated(x, weight, **dict(self.settings))

        like = jax.ShapeDtypeStruct(self.input_shape, weight.dtype)
        top = top_by_lanczos(convolve, like, DEFAULT_STEPS, key)
        return top.value * top.bound_ratio  # pyright: ignore[reportOperatorIssue]
