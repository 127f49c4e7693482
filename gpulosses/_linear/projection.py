"""A projection to logits and a head on them, with their back ends and their derivatives."""

import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from gpulosses._categorical.heads import RowInputs
from gpulosses._core import collectives, dispatch, explanation
from gpulosses._core.arguments import static_shape
from gpulosses._core.autodiff import Pullback, mask_cotangent, vary_together, with_partial_vjp
from gpulosses._core.blocks import BatchBlocks
from gpulosses._core.dispatch import Implementation, Kernel, Need, Op, has_entries
from gpulosses._core.numerics import safe_mul
from gpulosses._core.partitioning import Axes, Coupling, Split, numbered
from gpulosses._linear import passes
from gpulosses._linear.layer import Features, OutputLayer
from gpulosses._linear.passes import Gradients, LinearHead, Params

# Each block also rewrites the kernel's whole gradient, so it needs enough examples to repay that.
_LOGITS_PER_BLOCK, _MIN_BLOCK_SIZE = 2**27, 1024
_MIN_FORWARD_BLOCK_SIZE = 256
_FUSED_BLOCK_BYTES = 2**30
_MIN_LOGITS_FOR_KERNEL, _MIN_CLASSES_FOR_KERNEL, _MIN_TOKENS_FOR_KERNEL = 2**20, 1024, 32


class Fusion(NamedTuple):
    """A head's form in `fused`, where the kernel of the first product runs the softmax too.

    Attributes:
        head: its module there.
        options: what that module's `head` takes first.
        needs: besides those of the kernel.
        has_other_kernel: whether the plain head runs a kernel too.
        bytes_per_logit: what it holds of a block.
        min_block_size: of the default blocks.
        max_logits: of any block.
    """

    head: Literal["cross_entropy", "token_statistics", "distillation"]
    options: tuple[Any, ...] = ()
    needs: Sequence[Need] = ()
    has_other_kernel: bool = False
    bytes_per_logit: int = 2
    min_block_size: int = 4096
    max_logits: int = sys.maxsize


@dataclasses.dataclass(frozen=True)
class BlockedProjection:
    """Runs a head on the logits of one block of examples at a time.

    Attributes:
        head: in plain JAX, which gives every derivative.
        block_size: the most examples in a block, if the user has set that.
        implementation: `"xla"` leaves the loop over blocks to JAX's autodiff, which is slower.
        class_axis_name: inside `shard_map`, the devices among which the classes are split.
    """

    head: LinearHead
    fusion: Fusion
    block_size: int | None
    implementation: Implementation
    class_axis_name: collectives.AxisName

    def losses(self, is_summed: bool, params: Params, features: Features, rows: RowInputs) -> Array:
        """The scaled losses, or their sum, whose gradient takes one product fewer."""

        def finish(losses: Array) -> Array:
            return jnp.sum(losses) if is_summed else losses

        def vjp(params: Params, features: Features, rows: RowInputs) -> tuple[Array, Pullback]:
            args = params, features, rows
            if not is_summed:
                return self.values(*args), jax.tree_util.Partial(self._pull_back_each, *args)
            # A sum's gradient is known up to a factor, so it is found while each block is at hand.
            gradients = self.gradients(*args)
            total = jnp.sum(safe_mul(rows.scales, gradients.losses))
            return total, jax.tree_util.Partial(_pull_back_sum, *args, gradients)

        return self.differentiable(finish, vjp, params, features, rows)

    def differentiable(self, finish: Callable[[PyTree], PyTree], vjp: Any, *args: Any) -> PyTree:
        """`finish` of the values. `vjp` need not give derivatives in the caps and other options."""

        def by_autodiff(params: Params, features: Features, rows: RowInputs) -> PyTree:
            params, features, rows = vary_together((params, features, rows))
            blocks, wide = self._blocks(params, rows), params.map_layers(OutputLayer.widened)
            return finish(passes.values_of(self.head, blocks, wide, features, rows))

        if self.implementation == "xla":
            explanation.record("xla", 'the call passes implementation="xla"')
            return by_autodiff(*args)

        def alone(params: Params, features: Features, rows: RowInputs) -> PyTree:
            """With no gradient to rewrite, smaller blocks cost little."""
            most = max(math.prod(static_shape(rows.kept)) // 4, _MIN_FORWARD_BLOCK_SIZE)
            return finish(self._dispatch(passes.values_of, most, params, features, rows))

        return with_partial_vjp(alone, vjp, _options, by_autodiff)(*args)

    def values(self, params: Params, features: Features, rows: RowInputs) -> PyTree:
        """On the blocks of `gradients`. If there is one, XLA can share its product between them."""
        return self._dispatch(passes.values_of, math.inf, params, features, rows)

    def gradients(self, params: Params, features: Features, rows: RowInputs) -> Gradients:
        layer, count = params.layer, math.prod(static_shape(rows.kept))
        # A sum over blocks is in float32 anyway, and waits for its cotangent to be rounded once.
        is_single = count <= self._fused_block_size(layer, count)
        is_rounded = is_single and layer.kernel.dtype == jnp.bfloat16
        dtype = jnp.bfloat16 if is_rounded else rows.scales.dtype
        loop = functools.partial(passes.gradients_of, kernel_dtype=dtype)
        return self._dispatch(loop, math.inf, params, features, rows)

    def _pull_back_each(
        self, params: Params, features: Features, rows: RowInputs, cotangent: Array
    ) -> Any:
        gradients = self.gradients(params, features, rows._replace(scales=rows.scales * cotangent))
        return as_cotangents(params, features, gradients, gradients.losses * cotangent)

    def _blocks(self, params: Params, rows: RowInputs, most: float = math.inf) -> BatchBlocks:
        """For the plain path."""
        layer, budget = params.layer, _LOGITS_PER_BLOCK // (4 if params.teacher else 1)
        default = max(_MIN_BLOCK_SIZE, layer.width, budget // layer.num_classes)
        return BatchBlocks(rows.kept, self.block_size or int(min(default, most)))

    def _fused_block_size(self, layer: OutputLayer, count: int) -> int:
        row_bytes = self.fusion.bytes_per_logit * layer.num_classes
        size = max(self.fusion.min_block_size, layer.width, _FUSED_BLOCK_BYTES // row_bytes)
        # One block saves the float32 sum, and so may hold that many more bytes of logits.
        size = count if count <= size + 4 * layer.kernel.size // row_bytes else size
        return min(self.block_size or size, self.fusion.max_logits // layer.num_classes)

    def _dispatch(
        self, loop: Any, most: float, params: Params, features: Features, rows: RowInputs
    ) -> PyTree:
        """Runs a `loop` from `passes`. `most` limits the plain path's default block size."""
        arrays, structure = jax.tree.flatten((features, params, rows))
        sizes = self._fused_block_size, params.layer.num_classes

        def in_xla(*arrays: Array) -> PyTree:
            features, params, rows = structure.unflatten(arrays)
            blocks, cast = self._blocks(params, rows, most), params.map_layers(OutputLayer.cast)
            return loop(self.head, blocks, cast, features, rows)

        def in_kernel(axis_name: collectives.AxisName, *arrays: Array) -> list[Array]:
            from gpulosses._linear.fused.run import run_fused

            features, params, rows = structure.unflatten(arrays)
            results = run_fused(self.fusion, loop, *sizes, axis_name, params, features, rows)
            return jax.tree.leaves(results)

        def op(split: Split) -> Op:
            kernels = [self._kernel(functools.partial(in_kernel, None), params)]
            options = self.implementation, self.fusion.has_other_kernel
            return Op(lambda *x: jax.tree.leaves(in_xla(*x)), kernels, split, *options)

        if not op(Split([], [])).candidates(features):
            return in_xla(*arrays)
        results = jax.eval_shape(in_xla, *arrays)
        axes = _axes(params, features, rows, results)
        split = Split(*axes, Coupling("classes", in_kernel), is_joint=True)
        return jax.tree.structure(results).unflatten(op(split)(*arrays))

    def _kernel(self, run: Callable[..., list[Array]], params: Params) -> Kernel:
        layers = [x for x in (params.layer, params.teacher) if x]
        num_classes = params.layer.num_classes
        # For fewer tokens than features, a cast kernel would take more memory than the logits.
        is_cast = any(x.kernel.dtype != x.dtype for x in layers)
        min_tokens = max(_MIN_TOKENS_FOR_KERNEL, params.layer.width if is_cast else 0)

        def wins(features: tuple[int, ...], *_: tuple[int, ...]) -> Need:
            if num_classes < _MIN_CLASSES_FOR_KERNEL:
                return Need(False, f"XLA is faster below {_MIN_CLASSES_FOR_KERNEL:,} classes")
            if math.prod(features[:-1]) < min_tokens:
                return Need(False, f"XLA does better below {min_tokens:,} tokens")
            return has_entries(_MIN_LOGITS_FOR_KERNEL, (*features[:-1], num_classes))

        is_bfloat16 = all(x.dtype == jnp.bfloat16 for x in layers)
        needs = [
            Need(is_bfloat16, "the fused kernel needs products in bfloat16, which `dtype` can set"),
            Need(self.class_axis_name is None, "the fused kernel takes no `class_axis_name`"),
            Need(all(x.width for x in layers), "the fused kernel needs at least one feature"),
            *self.fusion.needs,
        ]
        settings = self.fusion.head, self.fusion.options, self.block_size
        instructions = dispatch.TMA, dispatch.CLUSTERS, dispatch.WGMMA
        return Kernel("fused head", run, instructions, needs, wins, settings=settings)


def as_cotangents(params: Params, features: Features, gradients: Gradients, d_scales: Any) -> Any:
    """In the structure and dtypes of `(params, features, rows)`."""
    nothing = jax.tree.map(lambda _: None, params.layer)
    d_kernel = gradients.d_kernel.astype(params.layer.kernel.dtype)
    d_layer = nothing.replace(kernel=d_kernel, bias=gradients.d_bias)
    d_params = Params(d_layer, gradients.d_class_weights)
    d_rows = RowInputs._make([gradients.d_targets, d_scales, None])
    return d_params, gradients.d_features.astype(features.dtype), d_rows


def _pull_back_sum(
    params: Params, features: Features, rows: RowInputs, gradients: Gradients, cotangent: Array
) -> Any:
    factor = mask_cotangent(jnp.any(rows.kept), cotangent)
    gradients = jax.tree.map(lambda x: x.astype(factor.dtype) * factor, gradients)
    return as_cotangents(params, features, gradients, gradients.losses)


def _options(params: Params, *_: Any) -> PyTree:
    layers = (x for x in (params.layer, params.teacher) if x)
    return params.beta, [(x.soft_cap, x.temperature) for x in layers]


def _axes(
    params: Params, features: Features, rows: RowInputs, results: PyTree
) -> tuple[list[Axes], list[Axes]]:
    examples = numbered("rows", rows.kept.ndim)

    def by_example(tree: PyTree) -> list[Axes]:
        return [(*examples, *[None] * (x.ndim - len(examples))) for x in jax.tree.leaves(tree)]

    def by_class(tree: PyTree) -> list[Axes]:
        matrix = ("classes", None) if params.layer.transposed else (None, "classes")
        return [[(), ("classes",), matrix][x.ndim] for x in jax.tree.leaves(tree)]

    is_gradient = isinstance(results, Gradients)
    sums, own = (results.by_class, results.by_example) if is_gradient else (None, results)
    arguments = by_example(features) + by_class(params) + by_example(rows)
    return arguments, by_class(sums) + by_example(own)
