"""The route of an elementwise loss whose derivatives can be infinite, from arguments to result."""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from gpulosses._core import broadcasts
from gpulosses._core.arguments import as_floats, fit_like
from gpulosses._core.autodiff import Formula, partial_jvp
from gpulosses._core.reduction import Aggregation, Reducer


def apply_unbounded(
    formula: Formula,
    inputs: Mapping[str, ArrayLike],
    aggregation: Aggregation,
    **options: ArrayLike,
) -> Array:
    """As `apply_formula` with no kernel, for a formula that may have a pole at 0.

    Masked entries become 1 and not 0, a weight of 0 cancels an infinite derivative, and doubtful
    shapes raise an error. `formula` takes the inputs and then the options, all by position.
    """
    with broadcasts.refused():
        arrays = as_floats(**inputs)
        reducer = Reducer(arrays[0], aggregation)
        fitted = [fit_like(reducer.ones, name, option) for name, option in options.items()]
    if reducer.kept is not None:
        arrays = [jnp.where(reducer.kept, reducer.mask(x), 1) for x in arrays]
    arrays += fitted
    if reducer.weights is not None:
        arrays = _without_infinite_derivatives(formula, arrays, reducer.weights == 0)
    return reducer.reduce(formula(*arrays))


def _without_infinite_derivatives(
    formula: Formula, arrays: Sequence[Array], weightless: Array
) -> list[Array]:
    """Stops the gradients that would be 0 · inf.

    The finite ones stay, as a second derivative in a weight of 0 needs them.
    """
    constants = [lax.stop_gradient(x) for x in arrays]

    def is_infinite(position: int) -> Array:
        ones = jnp.ones_like(constants[position])
        return jnp.isinf(partial_jvp(formula, constants, {position: ones}))

    return [jnp.where(weightless & is_infinite(i), constants[i], x) for i, x in enumerate(arrays)]
