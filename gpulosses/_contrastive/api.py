"""The public contrastive losses."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Real

from gpulosses._contrastive import labelled, matched
from gpulosses._contrastive.pairs import Settings
from gpulosses._core.arguments import as_floats, as_real_array, compute_dtype
from gpulosses._core.autodiff import straight_through, sum_of_parts
from gpulosses._core.collectives import AxisName
from gpulosses._core.compat import matmul_precision
from gpulosses._core.dispatch import Implementation
from gpulosses._core.jit import POSITIVE, compiled
from gpulosses._core.numerics import nan_where
from gpulosses._core.reduction import Aggregation, Reducer
from gpulosses._core.sharding import partitioned_by_xla, row_template
from gpulosses._embeddings.cosines import divide, normalize


@compiled()
def clip_loss(
    x: Real[ArrayLike, "N d"],
    y: Real[ArrayLike, "N d"],
    *,
    scale: ArrayLike,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Float[Array, ""]:
    """CLIP's symmetric InfoNCE loss, in memory that is linear in the batch.

    The logits are `scale * x @ y.T`, and row i of x matches row i of y. The loss is the mean of the
    rows' and the columns' cross-entropies against those matches.

    Args:
        x: embeddings of shape `(N, d)`, such as of images. They are used as given, so normalise
            them first.
        y: their matches, of that shape too, such as of captions.
        scale: one number, the inverse of the temperature. If you learn its logarithm, pass
            `jnp.exp(logit_scale)`.
        where: of shape `(N,)`: which examples count. A masked one is in no pair at all.
        axis_name: inside `jax.shard_map`, the mesh axis over which the batch is sharded. The result
            is that of the whole batch, for which the devices exchange their embeddings.
        implementation: `"mosaic"` (GPU kernel), `"xla"` (plain JAX), or `None` for the faster.

    Returns:
        The loss, a scalar. If every example is masked it is 0.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> print(f"{gpulosses.clip_loss(jnp.eye(2), jnp.eye(2), scale=1.0):.3f}")
        0.313

    References:
        Radford et al., *Learning Transferable Visual Models From Natural Language Supervision*,
        2021. <https://arxiv.org/abs/2103.00020>
    """
    return _of_matches(matched.clip, x, y, where, axis_name, implementation, scale=scale)


@compiled()
def siglip_loss(
    x: Real[ArrayLike, "N d"],
    y: Real[ArrayLike, "N d"],
    *,
    scale: ArrayLike,
    bias: ArrayLike,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Float[Array, ""]:
    """SigLIP's sigmoid loss over all pairs, in memory that is linear in the batch.

    The logits are `z = scale * x @ y.T + bias`, and row i of x matches row i of y. A match costs
    `softplus(-z)`, and any other pair `softplus(z)`. The loss is their sum divided by N.

    Args:
        x: embeddings of shape `(N, d)`, such as of images. They are used as given, so normalise
            them first.
        y: their matches, of that shape too, such as of captions.
        scale: one number, the inverse of the temperature. The paper learns it from 10.
        bias: one number. The paper learns it from -10.
        where: of shape `(N,)`: which examples count. A masked one is in no pair at all.
        axis_name: inside `jax.shard_map`, the mesh axis over which the batch is sharded. The result
            is that of the whole batch, for which the devices exchange their embeddings.
        implementation: `"mosaic"` (GPU kernel), `"xla"` (plain JAX), or `None` for the faster.

    Returns:
        The loss, a scalar. N counts the unmasked examples, and with none the loss is 0.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> print(f"{gpulosses.siglip_loss(jnp.eye(2), jnp.eye(2), scale=10.0, bias=-10.0):.3f}")
        0.693

    References:
        Zhai, Mustafa, Kolesnikov and Beyer, *Sigmoid Loss for Language Image Pre-Training*, 2023.
        <https://arxiv.org/abs/2303.15343>
    """
    options = {"scale": scale, "bias": bias}
    return _of_matches(matched.siglip, x, y, where, axis_name, implementation, **options)


@compiled(temperature=POSITIVE)
def supervised_contrastive_loss(
    embeddings: Real[ArrayLike, "N d"],
    labels: ArrayLike,
    *,
    temperature: ArrayLike = 0.07,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Float[Array, ""]:
    """The supervised contrastive (SupCon) loss, in memory that is linear in the batch.

    Let s be the cosine similarity divided by `temperature`. Anchor i costs the mean, over the other
    examples j with its label, of `-log(exp(s[i, j]) / Σ exp(s[i, k]))`, where k runs over all the
    examples but i. This is the paper's L_out.

    Args:
        embeddings: of shape `(N, d)`. They are normalised here. Put all the views of an image on
            the first axis, and repeat its label.
        labels: of shape `(N,)`. Examples with equal labels are positive pairs.
        temperature: a positive scalar.
        where: of shape `(N,)`: which examples count. A masked one is in no pair at all.
        axis_name: inside `jax.shard_map`, the mesh axis over which the batch is sharded. The result
            is that of the whole batch, for which the devices exchange their embeddings.
        implementation: `"mosaic"` (GPU kernel), `"xla"` (plain JAX), or `None` for the faster.

    Returns:
        The mean over the anchors that have a positive, a scalar. With no such anchor it is 0.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> embeddings = jnp.array([[1.0, 0.0], [2.0, 0.0], [0.0, 1.0]])
        >>> labels = jnp.array([0, 0, 1])
        >>> print(f"{gpulosses.supervised_contrastive_loss(embeddings, labels, temperature=1):.3f}")
        0.313

    References:
        Khosla et al., *Supervised Contrastive Learning*, 2020. <https://arxiv.org/abs/2004.11362>
    """
    options = where, axis_name, implementation
    return _of_labels(labelled.supervised, embeddings, labels, temperature, *options)


@compiled(temperature=POSITIVE)
def ntxent(
    embeddings: Real[ArrayLike, "N d"],
    labels: ArrayLike,
    temperature: ArrayLike = 0.07,
    *,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Float[Array, ""]:
    """The normalised temperature-scaled cross-entropy (NT-Xent) of SimCLR, in linear memory.

    Let s be the cosine similarity divided by `temperature`. An ordered pair (i, j) that shares a
    label costs `-log(exp(s[i, j]) / (exp(s[i, j]) + Σ exp(s[i, k])))`, where k runs over the
    examples with other labels.

    Args:
        embeddings: of shape `(N, d)`. They are normalised here.
        labels: of shape `(N,)`. Examples with equal labels are positive pairs.
        temperature: a positive scalar.
        where: of shape `(N,)`: which examples count. A masked one is in no pair at all.
        axis_name: inside `jax.shard_map`, the mesh axis over which the batch is sharded. The result
            is that of the whole batch, for which the devices exchange their embeddings.
        implementation: `"mosaic"` (GPU kernel), `"xla"` (plain JAX), or `None` for the faster.

    Returns:
        The mean over those pairs, a scalar. With no such pair it is 0.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> embeddings = jnp.array([[1.0, 0.0], [2.0, 0.0], [0.0, 1.0]])
        >>> print(f"{gpulosses.ntxent(embeddings, jnp.array([0, 0, 1]), temperature=1.0):.3f}")
        0.313

    References:
        Chen et al., *A Simple Framework for Contrastive Learning of Visual Representations*, 2020.
        <https://arxiv.org/abs/2002.05709>
    """
    options = where, axis_name, implementation
    return _of_labels(labelled.ntxent, embeddings, labels, temperature, *options)


def _of_matches(
    loss: Callable[..., Any],
    x: ArrayLike,
    y: ArrayLike,
    where: ArrayLike | None,
    axis_name: AxisName,
    implementation: Implementation,
    **options: ArrayLike,
) -> Array:
    x, y = as_real_array("x", x), as_real_array("y", y)
    if x.ndim != 2 or x.shape != y.shape:
        raise ValueError(
            f"`x` has shape {x.shape} and `y` has shape {y.shape}, but both must be (N, d), with "
            "matching rows. Flatten any other batch axes, or map over them with `jax.vmap`."
        )
    dtype = compute_dtype(x, y)
    settings = Settings(axis_name, implementation, matmul_precision(), has_unit_vectors=False)
    if x.dtype != y.dtype or x.dtype not in (jnp.bfloat16, jnp.float16):
        x, y = x.astype(dtype), y.astype(dtype)

    def masked(x: Array, y: Array, where: Array | None, *scalars: Array) -> Array:
        reducer = _reducer(x.astype(dtype), where, axis_name)
        weight = 1 / lax.stop_gradient(reducer.total_weight)
        arrays = reducer.mask(x), reducer.mask(y), reducer.kept_or_all(), weight, *scalars
        return sum_of_parts(functools.partial(loss, settings), axis_name, *arrays)

    scalars = (_as_scalar(name, value).astype(dtype) for name, value in options.items())
    return partitioned_by_xla(masked, jax.P(), x, y, where, *scalars)


def _of_labels(
    loss: Callable[..., Any],
    embeddings: ArrayLike,
    labels: ArrayLike,
    temperature: ArrayLike,
    where: ArrayLike | None,
    axis_name: AxisName,
    implementation: Implementation,
) -> Array:
    [x], labels = as_floats(embeddings=embeddings), as_real_array("labels", labels)
    if x.ndim != 2 or labels.shape != x.shape[:1]:
        raise ValueError(
            f"`embeddings` has shape {x.shape} and `labels` has shape {labels.shape}, but they "
            "must be (N, d) and (N,)."
        )
    settings = Settings(axis_name, implementation, matmul_precision(), has_unit_vectors=True)

    def masked(x: Array, labels: Array, where: Array | None, temperature: Array) -> Array:
        reducer = _reducer(x, where, axis_name)
        x, labels = reducer.mask(x), reducer.mask(lax.stop_gradient(labels))
        if jnp.issubdtype(labels.dtype, jnp.floating):
            x = nan_where(x, jnp.isnan(labels)[:, None])
        if labels.itemsize < 4:  # A kernel compares 32-bit numbers.
            labels = labels.astype(jnp.float32)
        rate = divide(jnp.ones_like(temperature), temperature)
        arrays = normalize(x), reducer.kept_or_all(), labels, rate
        value = sum_of_parts(functools.partial(loss, settings), axis_name, *arrays)
        # With no pair the gradient is 0, even under an infinite cotangent.
        return straight_through(jnp.where(value == 0, 0, value), value)

    temperature = _as_scalar("temperature", temperature).astype(x.dtype)
    return partitioned_by_xla(masked, jax.P(), x, labels, where, temperature)


def _reducer(x: Array, where: ArrayLike | None, axis_name: AxisName) -> Reducer:
    return Reducer(row_template(x), Aggregation(where, None, "mean", axis_name))


def _as_scalar(name: str, value: ArrayLike) -> Array:
    """Models often keep such a parameter with shape (1,)."""
    array = as_real_array(name, value)
    if array.size != 1:
        raise ValueError(f"`{name}` must be one number, but has shape {array.shape}.")
    return array.reshape(())
