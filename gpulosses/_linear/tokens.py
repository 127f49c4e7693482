"""What reinforcement learning and evaluation need of each token, without all the logits."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from gpulosses._categorical.heads import RowInputs
from gpulosses._core import broadcasts, collectives
from gpulosses._core.autodiff import Pullback
from gpulosses._core.dispatch import Implementation
from gpulosses._core.jit import compiled
from gpulosses._core.numerics import nan_where
from gpulosses._core.reduction import Aggregation, AxisName
from gpulosses._linear import heads
from gpulosses._linear.arguments import (
    LAYER_RANGES,
    STATIC,
    LayerOptions,
    as_block_size,
    labelled_tokens,
)
from gpulosses._linear.calls import run_masked
from gpulosses._linear.layer import Features
from gpulosses._linear.passes import Params
from gpulosses._linear.projection import BlockedProjection, Fusion, as_cotangents
from gpulosses._linear.statistics import Coefficients, Summary


class TokenStatistics(NamedTuple):
    """What `linear_token_statistics` returns, with one entry for each token.

    Attributes:
        log_prob: the label's log-probability.
        entropy: of the predicted distribution, in nats.
        logsumexp: of the logits.
        argmax: the first class with the largest logit, or -1 if the logits have a NaN.
    """

    log_prob: Float[Array, "*tokens"]
    entropy: Float[Array, "*tokens"]
    logsumexp: Float[Array, "*tokens"]
    argmax: Int[Array, "*tokens"]


@compiled(*STATIC, **LAYER_RANGES)
@broadcasts.refused()
def linear_token_statistics(
    features: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    soft_cap: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    transpose_kernel: bool = False,
    class_mask: ArrayLike | None = None,
    dtype: Any = None,
    where: ArrayLike | None = None,
    ignore_index: ArrayLike | None = None,
    class_axis_name: AxisName = None,
    block_size: int | None = None,
    implementation: Implementation = None,
) -> TokenStatistics:
    """A linear layer's log-probabilities and entropies, without ever holding all the logits.

    With `logits = soft_cap * tanh((features @ kernel + bias) / soft_cap) / temperature` and
    `p = softmax(logits)`, it gives `log p[label]`, `-Σ p log p`, `logsumexp(logits)` and
    `argmax(logits)`. They take one matrix product, and any gradient of the first three takes three
    more. The logits are in float32 at least.

    Args:
        features: the layer's inputs, of shape `(..., H)`.
        kernel: its weights, of shape `(H, V)`, or `(V, H)` with `transpose_kernel`.
        labels: class indices, of shape `(...)`. One outside the classes makes `log_prob` NaN.
        bias: of shape `(V,)`.
        soft_cap: a positive number, or `None`. It lifts a `bias` of -inf, but not `class_mask`.
        temperature: a positive number.
        transpose_kernel: true for a tied embedding or an Equinox `Linear`. It saves a copy.
        class_mask: of shape `(V,)`, false for a class to rule out, such as padding.
        dtype: what the features and the kernel are rounded to for the products, as in Flax. Their
            gradients keep their own dtypes.
        where: which tokens count. It broadcasts to `(...)`. The others get 0 in every field.
        ignore_index: masks the tokens that have this label.
        class_axis_name: inside `jax.shard_map`, the mesh axis over which the classes of the
            weights and of `class_mask` are sharded.
        block_size: the most examples in a block. `None` picks one that is fast.
        implementation: `"mosaic"` (GPU kernel), `"xla"` (plain JAX), or `None` for the faster.
            `jax.jvp` needs `"xla"`.

    Returns:
        A named tuple of `log_prob`, `entropy`, `logsumexp` and `argmax`, each of shape `(...)`.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> features, kernel = jnp.ones((1, 1)), jnp.log(jnp.array([[1.0, 2.0, 1.0]]))
        >>> token = gpulosses.linear_token_statistics(features, kernel, jnp.array([0]))
        >>> print(f"{jnp.exp(token.log_prob[0]):.2f} {token.entropy[0]:.2f} {token.argmax[0]}")
        0.25 1.04 1
    """
    options = LayerOptions(soft_cap, temperature, transpose_kernel, class_mask, dtype)
    features, layer = options.layer(features, kernel, bias)
    reducer, labels, bad = labelled_tokens(
        features, layer, labels, Aggregation(where), ignore_index, class_axis_name
    )
    projection = BlockedProjection(
        heads.token_statistics(class_axis_name),
        Fusion("token_statistics"),
        as_block_size(block_size),
        implementation,
        class_axis_name,
    )
    rows = RowInputs(labels.astype(jnp.int32), reducer.ones, reducer.kept_or_all())
    project = functools.partial(_statistics, projection)
    mask, features = options.mask_for(layer), reducer.mask(features)
    results = run_masked(project, mask, Params(layer), features, rows)
    results = (reducer.mask(collectives.sum_across(x, class_axis_name)) for x in results)
    log_prob, *others = results
    return TokenStatistics(nan_where(log_prob, bad), *others)


def _statistics(projection: BlockedProjection, *args: Any) -> TokenStatistics:
    def finish(row: Summary) -> TokenStatistics:
        results = row.log_prob, row.entropy, row.top + row.log_sum, row.argmax
        return TokenStatistics(
            *(heads.on_first_device(x, projection.class_axis_name) for x in results)
        )

    def pull_back(
        params: Params, features: Features, rows: RowInputs, row: Summary, cotangents: Any
    ) -> Any:
        found = Coefficients.of(row, cotangents.log_prob, cotangents.entropy, cotangents.logsumexp)
        coefficients = jax.tree.map(lambda x: jnp.where(rows.kept, x, 0), found)
        rows = rows._replace(targets=(rows.targets, row, coefficients))
        return as_cotangents(params, features, projection.gradients(params, features, rows), None)

    def vjp(*args: Any) -> tuple[TokenStatistics, Pullback]:
        row = projection.values(*args)
        return finish(row), jax.tree_util.Partial(pull_back, *args, row)

    return projection.differentiable(finish, vjp, *args)
