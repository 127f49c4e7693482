"""The product of the norms of a model's parts, for when its computation cannot be followed."""

import collections
import math
import re
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from gpulosses import nn
from gpulosses._core.numerics import ceil_div
from gpulosses._core.sharding import spec_of, stack
from gpulosses._spectral.gains import gain_at_any_size
from gpulosses._spectral.lanczos import DEFAULT_STEPS
from gpulosses._spectral.matrices import spectral_norm
from gpulosses._spectral.models import Convolution
from gpulosses._spectral.operators import operator_norm
from gpulosses._spectral.scaling import as_inexact

_AveragePool = eqx.nn.AvgPool1d | eqx.nn.AvgPool2d | eqx.nn.AvgPool3d
_Chain = eqx.nn.Linear | eqx.nn.Sequential | eqx.nn.MLP | eqx.nn.Lambda | eqx.nn.Identity

_REFUSED = {
    "its gain depends on the input or on running statistics": (
        eqx.nn.BatchNorm | eqx.nn.GroupNorm | eqx.nn.LayerNorm | eqx.nn.RMSNorm
    ),
    "it multiplies inputs by each other": (
        eqx.nn.MultiheadAttention | eqx.nn.GRUCell | eqx.nn.LSTMCell
    ),
    "its inputs are indices": eqx.nn.Embedding,
    "the weights that it holds are not those that it uses": (
        eqx.nn.SpectralNorm | eqx.nn.WeightNorm | eqx.nn.Shared | nn.RunningSpectralNorm
    ),
}
# Names that show an array to be something other than a chain's weight or bias.
_NOT_A_WEIGHT, _NOT_A_BIAS = "embed|pos|lora|recurrent", "scale|gain|gamma|weight|kernel|slope|var"


class _Parts:
    """What is found on a walk through a model.

    Attributes:
        norms: of the layers that are neither matrices nor convolutions.
        slopes: of the functions and the dropout between layers.
        doubts: the reasons why the product may not be a bound.
    """

    def __init__(self) -> None:
        self.matrices: list[Array] = []
        self.convolutions: list[tuple[str, Convolution]] = []
        self.norms: list[float | Array] = []
        self.slopes: list[float] = []
        self.doubts: list[str] = []

    def visit(self, path: str, node: Any, uses: int = 1) -> None:
        name = f"`model{path}`"
        if isinstance(node, eqx.nn.MLP) and getattr(node, "scan", False) and node.depth:
            self.matrices += list(node.layers[1].weight)
            node = eqx.tree_at(lambda mlp: mlp.layers[1], node, eqx.nn.Identity())
        _check(name, node)
        if isinstance(node, Convolution):
            self.convolutions.append((name, node))
        elif isinstance(node, nn.SpectralNorm):
            self.norms.append(1.0)
            if isinstance(node.layer, Convolution) and node.num_steps < DEFAULT_STEPS:
                self.doubts.append(f"{name} takes too few steps to be sure of norm 1")
            elif isinstance(node.layer, eqx.nn.Embedding):
                self.doubts.append(f"{name} is an embedding, whose inputs are indices")
        elif isinstance(node, eqx.nn.PReLU):
            slopes = jnp.abs(as_inexact(node.negative_slope))
            # An MLP holds a copy for each of its uses, along the first axis.
            by_use = slopes.reshape(uses, -1) if uses else jnp.ones((1, 1), slopes.dtype)
            self.norms.append(jnp.prod(jnp.max(by_use, axis=1, initial=1)))
        elif isinstance(node, eqx.nn.Pool) and node.operation in (lax.max, lax.min, lax.add):
            self.norms.append(_gain_of_pool(node) ** uses)
        elif isinstance(node, eqx.nn.Dropout):
            if not isinstance(node.p, int | float):
                self.doubts.append(f"{name} is a Dropout with a traced rate")
            elif node.inference is not True and node.p < 1:
                self.slopes.append((1 - node.p) ** -uses)
        elif eqx.is_array(node):
            self._visit_array(path, node)
        elif not jax.tree_util.all_leaves([node]):
            self._visit_children(path, node, uses)
        elif callable(node):
            if (slope := gain_at_any_size(node)) is None:
                self.doubts.append(f"{name} is a function of unknown slope")
            else:
                self.slopes.append(max(slope, 1.0) ** uses)

    def _visit_array(self, path: str, array: Any) -> None:
        words = re.findall(r"\w+", path.lower().removesuffix(".value")) or [""]
        if array.ndim == 2 and not words[-1].endswith("bias"):
            self.matrices.append(array)
            if re.search(_NOT_A_WEIGHT, " ".join(words[-2:])):
                self.doubts.append(f"`model{path}` counts as a layer of the chain")
        elif array.ndim < 2 and eqx.is_inexact_array(array) and re.search(_NOT_A_BIAS, words[-1]):
            self.doubts.append(f"`model{path}` counts as a bias")

    def _visit_children(self, path: str, node: Any, uses: int) -> None:
        kind = type(node)
        bases = {x.__name__ for x in kind.__mro__}  # By name, as Flax may not be installed.
        is_flax_linear = (kind.__module__, kind.__name__) == ("flax.nnx.nn.linear", "Linear")
        is_chain = is_flax_linear or any(kind.__call__ is x.__call__ for x in _Chain.__args__)
        has_code = "Module" in bases or (callable(node) and "Variable" not in bases)
        if has_code and not is_chain:
            self.doubts.append(f"`model{path}` is a {kind.__name__}, whose code is not seen")
        for keys, child in jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node):
            step = jax.tree_util.keystr(keys)
            repeats = node.depth if isinstance(node, eqx.nn.MLP) and step == ".activation" else 1
            self.visit(path + step, child, uses * repeats)


@eqx.filter_jit
def product_of_norms(
    model: PyTree, example_input: PyTree, key: PRNGKeyArray | None
) -> tuple[Float[Array, ""], list[str]]:
    """With the reasons why it may not be a bound."""
    parts, groups = _Parts(), collections.defaultdict(list)
    parts.visit("", model)
    for matrix in parts.matrices:  # Those of one shape share their launches.
        groups[matrix.shape, matrix.dtype, spec_of(matrix)].append(matrix)
    norms = parts.norms + [x for group in groups.values() for x in spectral_norm(stack(group))]
    if parts.convolutions:
        if example_input is None or key is None:
            raise ValueError(
                f"{parts.convolutions[0][0]} is a convolution, whose norm depends on the size of "
                "its input. Pass a callable model and `example_input`."
            )
        calls = _calls(model, parts.convolutions, example_input)
        norms += [operator_norm(layer, like, key=key) for layer, like in calls]
    if not norms:
        raise ValueError(
            "`model` holds no matrix and no convolution. If it is a function, pass `example_input`."
        )
    # Under a `vmap` along an `Explicit` axis, JAX cannot differentiate `jnp.prod` here.
    return jnp.cumprod(stack(norms))[-1] * math.prod(parts.slopes), parts.doubts


def _gain_of_pool(pool: eqx.nn.Pool) -> float:
    if isinstance(pool, _AveragePool):
        return 1.0
    overlaps = math.prod(map(ceil_div, pool.kernel_size, pool.stride))
    return math.sqrt(overlaps * (math.prod(pool.kernel_size) if pool.operation is lax.add else 1))


def _check(name: str, leaf: Any) -> None:
    for reason, kinds in _REFUSED.items():
        if isinstance(leaf, kinds):
            raise ValueError(
                f"{name} is a {type(leaf).__name__}, which a product of norms does not bound: "
                f"{reason}. Pass `example_input`, or put `eqx.nn.Identity()` in its place."
            )
    if isinstance(leaf, Convolution):
        if leaf.weight.ndim != leaf.num_spatial_dims + 2:
            raise ValueError(f"{name} is a stack of convolutions. Pass `example_input`.")
    elif eqx.is_array(leaf) and leaf.ndim == 2 and not eqx.is_inexact_array(leaf):
        raise ValueError(f"{name} has dtype {leaf.dtype}. Cast it if it is a weight, or drop it.")
    elif eqx.is_array(leaf) and leaf.ndim > 2:
        raise ValueError(
            f"{name} has shape {leaf.shape}. If it is a convolution's kernel, reshaping it would "
            "understate the norm. For that or a stack of layers, pass a callable model and "
            "`example_input`."
        )


class _Recorder(eqx.Module):
    layer: Any
    report: Callable[[Array], None]

    def __call__(self, x: Array, **options: Any) -> Array:
        self.report(x)
        return self.layer(x, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "layer"), name)


def _calls(
    model: Any, convolutions: list[tuple[str, Convolution]], example_input: PyTree
) -> list[tuple[Convolution, jax.ShapeDtypeStruct]]:
    """Each call of a convolution, and the shape of its input."""
    calls = []

    def watch(node: Any) -> Any:
        if not isinstance(node, Convolution):
            return node
        return _Recorder(
            node, lambda x: calls.append((node, jax.ShapeDtypeStruct(x.shape, x.dtype)))
        )

    whole = Convolution | nn.SpectralNorm
    watched = jax.tree.map(watch, model, is_leaf=lambda x: isinstance(x, whole))
    jax.eval_shape(lambda x: watched(x), example_input)
    for name, layer in convolutions:
        if not any(layer is called for called, _ in calls):
            raise ValueError(f"{name} was never called, so the size of its input is unknown.")
    return calls
