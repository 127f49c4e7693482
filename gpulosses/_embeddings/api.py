"""The public losses of embeddings."""

import contextlib
import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from gpulosses._core import broadcasts
from gpulosses._core.arguments import fit_to
from gpulosses._core.axes import Axis, RowReducer, as_vectors, entry_mask
from gpulosses._core.dispatch import Implementation, Need
from gpulosses._core.jit import NON_NEGATIVE, POSITIVE, compiled
from gpulosses._core.reduction import Aggregation, AxisName, Reducer, Reduction
from gpulosses._core.row_losses import RowLoss, as_row_option
from gpulosses._embeddings import triplets
from gpulosses._embeddings.cosines import on_row, similarity_and_distance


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
    implementation: Implementation = None,
) -> Array:
    """The cosine of the angle between two vectors.

    It is `a · b / (|a| |b|)`, and is right even where the squares would overflow or underflow. With
    `epsilon=0`, a zero vector gives 0, with gradient 0.

    Args:
        predictions: a, vectors along `axis`.
        targets: b, vectors along `axis`.
        epsilon: the least that a squared norm counts as, 0 or more.
        axis: the axis or axes of the features. `None` means all.
        where: which entries count. It broadcasts to the inputs. To mask examples, give it length 1
            on `axis`.
        weights: multiplies each loss. It broadcasts to the unreduced losses.
        reduction: `"none"`, `"sum"`, `"mean"` over the unmasked weight, or `"mean_over_count"`,
            which ignores the weights in its denominator and so suits those of both signs.
        axis_name: inside `jax.shard_map`, the mesh axis that a sum or mean also covers.
        implementation: `"mosaic"` (GPU kernel), `"xla"` (plain JAX), or `None` for the faster.

    Returns:
        One cosine for each pair of vectors, or a scalar if reduced.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> a, b = jnp.array([3e20, 4e20]), jnp.array([1.0, 0.0])
        >>> print(f"{gpulosses.cosine_similarity(a, b):.3f}")
        0.600
    """
    a, b = _cosine_inputs(predictions, targets, axis, reduction)
    reducer = RowReducer(a, axis, Aggregation(where, weights, reduction, axis_name))
    return _compare(False, reducer, a, b, epsilon, (predictions, targets), implementation)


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
    implementation: Implementation = None,
) -> Array:
    """One minus the cosine of the angle between two vectors.

    It is `1 - cosine_similarity(a, b)`, without the cancellation at small angles. A vector with
    every entry masked gives 1, as in optax, but a sum or mean leaves it out.

    Args:
        predictions: a, vectors along `axis`.
        targets: b, vectors along `axis`.
        epsilon: the least that a squared norm counts as, 0 or more.
        axis: the axis or axes of the features. `None` means all.
        where: which entries count. It broadcasts to the inputs. To mask examples, give it length 1
            on `axis`.
        weights: multiplies each loss. It broadcasts to the unreduced losses.
        reduction: `"none"`, `"sum"`, `"mean"` over the unmasked weight, or `"mean_over_count"`,
            which ignores the weights in its denominator and so suits those of both signs.
        axis_name: inside `jax.shard_map`, the mesh axis that a sum or mean also covers.
        implementation: `"mosaic"` (GPU kernel), `"xla"` (plain JAX), or `None` for the faster.

    Returns:
        One distance for each pair of vectors, or a scalar if reduced.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> a, b = jnp.array([1.0, 1e-4]), jnp.array([1.0, 0.0])
        >>> print(f"{gpulosses.cosine_distance(a, b):.3g}")
        5e-09
    """
    a, b = _cosine_inputs(predictions, targets, axis, reduction)
    aggregation = Aggregation(where, weights, reduction, axis_name)
    reducer = RowReducer(a, axis, Aggregation(where) if reduction == "none" else aggregation)
    distances = _compare(True, reducer, a, b, epsilon, (predictions, targets), implementation)
    if reduction != "none":
        return distances
    distances += (~reducer.kept_or_all()).astype(a.dtype)
    return Reducer(distances, aggregation.with_where(None)).reduce(distances)


@compiled(norm_degree=POSITIVE._replace(static=(2,)), eps=NON_NEGATIVE)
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
    implementation: Implementation = None,
) -> Array:
    """The triplet loss: an anchor should be nearer its positive than its negative, by a margin.

    The loss is `max(0, d(anchor, positive) - d(anchor, negative) + margin)`. The distance `d(a, b)`
    is `(Σ |a - b| ** p + eps) ** (1 / p)`, and for p = inf the largest `|a - b|`. Features that
    tie for the largest share its gradient equally.

    Args:
        anchors: embeddings, with the features on `axis`.
        positives: embeddings that should be near the anchors.
        negatives: embeddings that should be far from them.
        axis: the axis or axes of the features. `None` means all.
        norm_degree: p, a positive scalar.
        margin: how much farther the negative should be.
        eps: a scalar added under the root, 0 or more.
        where: which features count if it has the inputs' rank, and which triplets if it has less.
        weights: multiplies each loss. It broadcasts to the unreduced losses.
        reduction: `"none"`, `"sum"`, `"mean"` over the unmasked weight, or `"mean_over_count"`,
            which ignores the weights in its denominator and so suits those of both signs.
        axis_name: inside `jax.shard_map`, the mesh axis that a sum or mean also covers.
        implementation: `"mosaic"` (GPU kernel), `"xla"` (plain JAX), or `None` for the faster.

    Returns:
        One loss for each triplet, or a scalar if reduced.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> anchor, positive, negative = jnp.array([[0.0, 0.0], [3.0, 4.0], [0.0, 2.0]])
        >>> print(f"{gpulosses.triplet_margin_loss(anchor, positive, negative):.3f}")
        4.000

    References:
        Balntas et al., *Learning local feature descriptors with triplets and shallow convolutional
        neural networks*, 2016.
    """
    a, p, n = as_vectors(axis, anchors=anchors, positives=positives, negatives=negatives)
    where = entry_mask(where, a, axis)
    reducer = RowReducer(a, axis, Aggregation(where, weights, reduction, axis_name))
    degree, eps = fit_to("norm_degree", norm_degree, (), a.dtype), fit_to("eps", eps, (), a.dtype)
    margin = as_row_option(reducer, "margin", margin)
    is_euclidean = isinstance(norm_degree, int | float) and norm_degree == 2
    rows = RowLoss(
        "triplet",
        (anchors, positives, negatives),
        triplets.euclidean,
        triplets.on_row,
        implementation,
        num_gradients=3,
        needs=[Need(is_euclidean, "the kernel needs a `norm_degree` that is the Python number 2")],
    )
    if (result := rows.in_kernel(reducer, *map(reducer.rows, (a, p, n)), margin, eps)) is not None:
        return result
    arrays = reducer.take(a), reducer.take(p), reducer.take(n), margin, eps
    return reducer.reduce(
        triplets.euclidean(*arrays) if is_euclidean else triplets.of_any_degree(*arrays, degree)
    )


def _cosine_inputs(
    predictions: ArrayLike, targets: ArrayLike, axis: Axis, reduction: Reduction
) -> list[Array]:
    # Two usual broadcasts stay quiet: a matrix of all the cosines, and one vector against many.
    ranks = {jnp.ndim(predictions), jnp.ndim(targets)}
    is_usual = 1 in ranks or (len(ranks) == 1 and reduction == "none")
    with broadcasts.collected() if is_usual else contextlib.nullcontext():
        return as_vectors(axis, predictions=predictions, targets=targets)


def _compare(
    is_distance: bool,
    reducer: RowReducer,
    a: Array,
    b: Array,
    epsilon: ArrayLike,
    given: Sequence[ArrayLike],
    implementation: Implementation,
) -> Array:
    """The reduced cosines or distances. a and b are the `given` arrays, broadcast."""
    epsilon = fit_to("epsilon", epsilon, (), a.dtype)
    are_repeated = all(jnp.size(x) != a.size for x in given)

    def losses(a: Array, b: Array, epsilon: Array) -> Array:
        return similarity_and_distance(a, b, epsilon, are_repeated)[is_distance]

    formula = functools.partial(on_row, is_distance)
    rows = RowLoss("cosine", given, losses, formula, implementation, num_gradients=2)
    if (result := rows.in_kernel(reducer, reducer.rows(a), reducer.rows(b), epsilon)) is not None:
        return result
    return reducer.reduce(losses(reducer.take(a), reducer.take(b), epsilon))
