"""The public function."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from gpulosses._core import broadcasts
from gpulosses._core.arguments import as_real_array, compute_dtype, static_shape
from gpulosses._core.axes import axes_of
from gpulosses._core.dispatch import Implementation
from gpulosses._core.jit import compiled
from gpulosses._core.reduction import Aggregation, AxisName, Reducer, Reduction
from gpulosses._core.sharding import broadcast_like, row_template, spec_of
from gpulosses._crps.backends import Scorer
from gpulosses._crps.reference import scores


@compiled("fair")
def crps(
    ensemble: ArrayLike,
    observations: ArrayLike,
    *,
    fair: bool = True,
    axis: int = -1,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Array:
    """The continuous ranked probability score (CRPS) of an ensemble forecast. Lower is better.

    For M members x and an observation y, it is `Σ_i |x_i - y| / M - Σ_ij |x_i - x_j| / (2 M D)`,
    where D is `M - 1` if `fair`, and M if not. It is never negative, and never holds all the pairs.
    At a tie, `|0|` has derivative 0.

    Args:
        ensemble: x, with the members on `axis`.
        observations: y, with the shape of `ensemble` less that axis. It is not broadcast.
        fair: whether to estimate, without bias, the score of the distribution that the members are
            drawn from. That needs two members. Otherwise it is the score of their empirical
            distribution, which rewards a small ensemble for too little spread. It is static.
        axis: the axis of the members.
        where: which examples count. It broadcasts to `observations`.
        weights: multiplies each score, as area weights do. It broadcasts to `observations`.
        reduction: `"none"`, `"sum"`, `"mean"` over the unmasked weight, or `"mean_over_count"`,
            which ignores the weights in its denominator and so suits those of both signs.
        axis_name: inside `jax.shard_map`, the mesh axis that a sum or mean also covers.
        implementation: `"mosaic"` (GPU kernel), `"xla"` (plain JAX), or `None` for the faster.

    Returns:
        One score for each observation, in its units, or a scalar if reduced.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> ensemble = jnp.array([1.0, 2.0, 4.0])
        >>> print(f"{gpulosses.crps(ensemble, 3.0):.3f}")
        0.333
        >>> print(f"{gpulosses.crps(ensemble, 3.0, fair=False):.3f}")
        0.667

    References:
        Gneiting and Raftery, *Strictly Proper Scoring Rules, Prediction, and Estimation*, 2007.

        Ferro, *Fair scores for ensemble forecasts*, 2014.
    """
    x, y = as_real_array("ensemble", ensemble), as_real_array("observations", observations)
    axis = _member_axis(x, y, fair, axis)
    dtype = compute_dtype(x, y)
    x, y = _sharded_alike(jnp.moveaxis(x, axis, -1), y)
    aggregation = Aggregation(where, weights, reduction, axis_name)
    with broadcasts.refused():
        reducer = Reducer(y.astype(dtype), aggregation)
    scorer = Scorer(fair, axis, reduction != "none", implementation)
    if (result := scorer.in_kernel(aggregation, reducer, x, y)) is not None:
        return result
    return reducer.reduce(scores(fair, *(reducer.mask(z.astype(dtype)) for z in (x, y))))


def _member_axis(x: Array, y: Array, fair: bool, axis: int) -> int:
    """Checks the arguments, and counts `axis` from the front."""
    if fair not in (True, False):
        raise ValueError(f"`fair` must be True or False, not {fair!r}.")
    if axis is None or isinstance(axis, tuple):
        raise ValueError(f"`axis` must be one integer, the axis of the members, not {axis}.")
    [axis] = axes_of(axis, x.shape)
    examples = x.shape[:axis] + x.shape[axis + 1 :]
    if y.shape != examples:
        raise ValueError(
            f"`observations` has shape {y.shape}, but `ensemble` has shape {x.shape} with the "
            f"members on axis {axis}, so it must have shape {examples}. Pass the `axis` of the "
            "members, or give each example its observation, with `squeeze` or `jnp.broadcast_to`."
        )
    num_members = static_shape(x)[axis]
    if num_members == 0:
        raise ValueError(f"`ensemble` has shape {x.shape}: it is empty, with no member.")
    if fair and num_members == 1:
        raise ValueError(
            f"`ensemble` has shape {x.shape}, with one member, but the fair score needs two to "
            "estimate the spread. With `fair=False`, one member scores its absolute error."
        )
    return axis


def _sharded_alike(x: Array, y: Array) -> tuple[Array, Array]:
    """On `Explicit` axes, the members cannot be sharded along one that the examples use."""
    y = broadcast_like(y, row_template(x))
    if set(jax.tree.leaves(spec_of(x)[-1])) & set(jax.tree.leaves(spec_of(y))):
        x = jax.sharding.reshard(x, jax.typeof(y).sharding.update(spec=jax.P(*spec_of(y), None)))
    return x, y
