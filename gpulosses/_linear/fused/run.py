"""Fits one device's examples and weights to the kernel, and the results back to them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from gpulosses._categorical.heads import RowInputs
from gpulosses._core import collectives
from gpulosses._core.blocks import BatchBlocks
from gpulosses._core.numerics import ceil_div
from gpulosses._linear.fused import cross_entropy, distillation, token_statistics
from gpulosses._linear.fused.tiles import Classes
from gpulosses._linear.layer import Features, OutputLayer
from gpulosses._linear.passes import Gradients, Params
from gpulosses._linear.projection import Fusion
from gpulosses._mosaic import ROW_MULTIPLE, SIDE_MULTIPLE
from gpulosses._mosaic.launch import pad_to

_MODULES = {
    "cross_entropy": cross_entropy,
    "token_statistics": token_statistics,
    "distillation": distillation,
}


def run_fused(
    fusion: Fusion,
    loop: Callable[..., PyTree],
    block_size_for: Callable[[OutputLayer, int], int],
    total_classes: int,
    axis_name: collectives.AxisName,
    params: Params,
    features: Features,
    rows: RowInputs,
) -> PyTree:
    """A `loop` from `passes`, with the fused head. `axis_name` splits the classes."""
    given, shape = params.layer, rows.kept.shape
    classes = Classes(given.num_classes, total_classes, axis_name)
    if classes.size * collectives.count(axis_name) != total_classes:  # XLA has added junk.
        is_real = classes.is_real()
        class_weights = jax.tree.map(lambda x: jnp.where(is_real, x, 0), params.class_weights)
        params = params._replace(class_weights=class_weights)
        params = params.map_layers(lambda x: x.masked(is_real))

    def flattened(x: Array) -> Array:
        x = x.reshape(-1, *x.shape[len(shape) :])
        return pad_to(x, len(x), *map(_aligned, x.shape[1:]))

    def unflattened(x: Array) -> Array:
        return x.reshape(shape) if x.ndim == 1 else x[:, : given.width].reshape(*shape, -1)

    features, rows = jax.tree.map(flattened, (features, rows))
    blocks = BatchBlocks(rows.kept, block_size_for(given, len(features)), ROW_MULTIPLE)
    head = _MODULES[fusion.head].head(*fusion.options, classes)._replace(sums_along=axis_name)
    results = loop(head, blocks, params.map_layers(_padded), features, rows)
    if not isinstance(results, Gradients):
        return jax.tree.map(unflattened, results)
    d_kernel = results.d_kernel[tuple(map(slice, given.kernel.shape))]
    d_bias = jax.tree.map(lambda x: x[: classes.size], results.d_bias)
    return Gradients(d_kernel, d_bias, None, *jax.tree.map(unflattened, results.by_example))


def _aligned(length: int) -> int:
    return SIDE_MULTIPLE * ceil_div(length, SIDE_MULTIPLE)


def _padded(layer: OutputLayer) -> OutputLayer:
    return jax.tree.map(lambda x: pad_to(x, *map(_aligned, x.shape)) if x.ndim else x, layer.cast())
