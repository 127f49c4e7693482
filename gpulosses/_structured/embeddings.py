"""Losses that compare vectors by angle or by distance."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from gpulosses._core import devices
from gpulosses._core.axes import Axis, Rows, as_vectors, entry_mask
from gpulosses._core.derivatives import custom_jvp, moving, partial_jvp
from gpulosses._core.devices import AxisName
from gpulosses._core.entry import NON_NEGATIVE, POSITIVE, compiled
from gpulosses._core.examples import Examples, Reduction
from gpulosses._core.inputs import as_floats, as_real_array, fit, like
from gpulosses._core.meshes import gathered
from gpulosses._core.numerics import divide_or_zero, poison, positive_part, softplus
from gpulosses._core.softmax import softmax

Vectors = Float[Array, "*batch features"]


@compiled(epsilon=NON_NEGATIVE)
def cosine_similarity(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    epsilon: ArrayLike = 0.0,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
) -> Array:
    """The cosine of the angle between vectors of any size. A zero vector gives 0, with gradient 0.

    A squared norm counts as at least `epsilon`. `where` broadcasts to the inputs, and masks their
    entries.

    Examples:
        >>> import gpulosses
        >>> print(f"{gpulosses.cosine_similarity([3e20, 4e20], [1.0, 0.0]):.3f}")
        0.600
    """
    a, b = as_vectors(axis, predictions=predictions, targets=targets)
    rows = Rows(a, axis, where, weights, reduction, axis_name)
    (u, _), (v, _) = (_unit(rows.take(x), epsilon) for x in (a, b))
    return rows.reduce(jnp.sum(u * v, axis=-1))


@compiled(epsilon=NON_NEGATIVE)
def cosine_distance(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    epsilon: ArrayLike = 0.0,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
) -> Array:
    """`1 - cosine_similarity`, without its cancellation at small angles.

    A vector with every entry masked gives 1, as in optax, but a sum or a mean leaves it out.
    """
    a, b = as_vectors(axis, predictions=predictions, targets=targets)
    rows = Rows(a, axis, where, weights, reduction, axis_name)
    (u, u_is_short), (v, v_is_short) = (_unit(rows.take(x), epsilon) for x in (a, b))
    from_chord = jnp.sum(jnp.square(u - v), axis=-1) / 2
    distances = jnp.where(u_is_short | v_is_short, 1 - jnp.sum(u * v, axis=-1), from_chord)
    if reduction == "none":
        rows = Examples(distances, None, weights, reduction, axis_name)
    return rows.reduce(distances)


@compiled(norm_degree=POSITIVE, eps=NON_NEGATIVE)
def triplet_margin_loss(
    anchors: ArrayLike,
    positives: ArrayLike,
    negatives: ArrayLike,
    axis: Axis = -1,
    norm_degree: ArrayLike = 2,
    margin: ArrayLike = 1.0,
    eps: ArrayLike = 1e-6,
    *,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
) -> Array:
    """`max(0, d(anchor, positive) - d(anchor, negative) + margin)`.

    With p the `norm_degree`, `d(a, b)` is `(Σ |a - b| ** p + eps) ** (1 / p)`, and for p = inf
    the largest `|a - b|`. A `where` of the inputs' rank masks features, and one of lower rank
    masks triplets.
    """
    a, p, n = as_vectors(axis, anchors=anchors, positives=positives, negatives=negatives)
    rows = Rows(a, axis, entry_mask(where, a, axis), weights, reduction, axis_name)
    degree, eps = fit("norm_degree", norm_degree, (), a.dtype), fit("eps", eps, (), a.dtype)
    near, far = (_norm(rows.take(a - other), degree, eps) for other in (p, n))
    return rows.reduce(positive_part(near - far + like(near, "margin", margin)))


@compiled(temperature=POSITIVE)
def ntxent(
    embeddings: ArrayLike,
    labels: ArrayLike,
    temperature: ArrayLike = 0.07,
    *,
    axis_name: AxisName = None,
) -> Array:
    """The normalised temperature-scaled cross-entropy of SimCLR, a scalar.

    It is the mean, over ordered pairs that share a label, of the cross-entropy of picking the
    partner from among it and all examples of other labels. With no such pair it is 0. As it
    compares all pairs, several devices must send each other their normalised embeddings.
    """
    [x], labels = as_floats(embeddings=embeddings), as_real_array("labels", labels)
    if x.ndim != 2 or labels.shape != x.shape[:1]:
        raise ValueError(
            f"`embeddings` has shape {x.shape} and `labels` has shape {labels.shape}, but they "
            "must be (N, features) and (N,)."
        )
    units, _ = _unit(x, 0)
    all_units, all_labels = (devices.concatenated(gathered(a), axis_name) for a in (units, labels))
    logits = units @ all_units.T / fit("temperature", temperature, (), x.dtype)
    same = labels[:, None] == all_labels[None, :]
    positions = jnp.arange(len(all_labels))
    is_pair = same & (devices.own_part(positions, axis_name)[:, None] != positions[None, :])
    has_rival = ~jnp.all(same, axis=1, keepdims=True)
    rivals = softmax(jnp.where(same & has_rival, -jnp.inf, logits)).log_normaliser[:, None]
    pairs = Examples(logits, is_pair, None, "mean", axis_name)
    loss = pairs.reduce(jnp.where(has_rival, softplus(rivals - logits), 0))
    return poison(loss, devices.any_across(jnp.isnan(x).any(1) | jnp.isnan(labels), axis_name))


def _rescale(x: Vectors, least: ArrayLike = 0) -> tuple[Vectors, Float[Array, "*batch 1"]]:
    """Divides by the largest entry, so that powers neither overflow nor underflow."""
    largest = jnp.max(jnp.abs(x), axis=-1, keepdims=True, initial=0)
    scale = lax.stop_gradient(jnp.maximum(largest, least))
    # The reciprocal of a number near the largest float would be flushed to 0.
    scale = jnp.where(jnp.isinf(scale), scale, jnp.minimum(scale, 1 / jnp.finfo(x.dtype).tiny))
    scaled = divide_or_zero(jnp.where(jnp.isinf(x), 0, x), scale)
    return jnp.where(jnp.isinf(x), jnp.sign(x), scaled), scale


def _unit(x: Vectors, epsilon: ArrayLike) -> tuple[Vectors, Array]:
    """`x / max(|x|, √epsilon)`, and whether that is shorter than 1."""
    floor = fit("epsilon", epsilon, (), x.dtype)
    direction, inverse_norm = _direction(x)
    is_short = (inverse_norm * lax.stop_gradient(jnp.sqrt(floor)) > 1) | _is_zero(x)
    clamped = jnp.where(is_short, x, 0) * lax.rsqrt(jnp.where(floor == 0, 1, floor))
    return jnp.where(is_short & (floor > 0), clamped, direction), is_short[..., 0]


def _is_zero(x: Vectors) -> Array:
    return jnp.all(x == 0, axis=-1, keepdims=True)


@custom_jvp
def _direction(x: Vectors) -> tuple[Vectors, Float[Array, "*batch 1"]]:
    """`x / |x|` and `1 / |x|`. Both are 0 for a zero vector."""
    scaled, scale = _rescale(x)
    norm = jnp.sqrt(jnp.sum(jnp.square(scaled), axis=-1, keepdims=True))
    return divide_or_zero(scaled, norm), jnp.where(scale == 0, 0, 1 / scale / norm)


@_direction.defjvp
def _direction_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    (direction, inverse_norm), [d_x] = _direction(*primals), tangents
    along = jnp.sum(direction * d_x, axis=-1, keepdims=True)
    changes = (d_x - direction * along) * inverse_norm, -(along * inverse_norm) * inverse_norm
    return (direction, inverse_norm), changes


def _norm_and_slope(x: Vectors, degree: Array, eps: Array) -> tuple[Array, Vectors]:
    floor = jnp.where(jnp.isinf(degree), 0, eps ** (1 / degree))
    scaled, scale = _rescale(x, floor)
    # At 0, the slope is 0 if the power has a kink there, and otherwise keeps its curvature.
    signs = jnp.where(scaled == 0, (degree >= 2).astype(x.dtype), jnp.sign(scaled))
    sizes = jnp.where(signs == 0, 1, signs * scaled)
    powers = jnp.abs(signs) * sizes**degree
    total = jnp.sum(powers, axis=-1, keepdims=True) + divide_or_zero(floor, scale) ** degree
    total = jnp.where(scale == 0, 1, total)
    slope = signs * sizes ** (degree - 1) / total ** (1 - 1 / degree)
    return (scale * total ** (1 / degree))[..., 0], slope


@custom_jvp
def _norm(x: Vectors, degree: Array, eps: Array) -> Float[Array, "*batch"]:
    return _norm_and_slope(x, degree, eps)[0]


def _norm_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    _, slope = _norm_and_slope(*primals)
    terms = [
        partial_jvp(lambda *args: _norm_and_slope(*args)[0], primals, index, tangent)
        if index > 0
        else jnp.sum(slope * tangent, axis=-1)
        for index, tangent in moving(tangents).items()
    ]
    return _norm(*primals), sum(terms[1:], terms[0])


_norm.defjvp(_norm_jvp, symbolic_zeros=True)
