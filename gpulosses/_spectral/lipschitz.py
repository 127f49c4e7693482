"""The public bound on a model's Lipschitz constant."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from gpulosses._core.callers import frames_to_user
from gpulosses._core.explanation import explained
from gpulosses._spectral.gains import Unbounded, gain_of
from gpulosses._spectral.graph import Node, graph_of
from gpulosses._spectral.scaling import as_inexact


@explained
def lipschitz_bound(
    model: PyTree, example_input: PyTree = None, *, key: PRNGKeyArray | None = None
) -> Float[Array, ""]:
    """An upper bound on `|model(x) - model(y)| / |x - y|`, from the layers' spectral norms.

    With `example_input`, it follows what the model computes. Along a chain the gains multiply,
    branches add, a layer counts each time it is used, and an activation counts its steepest slope.

    Without, it sees only the model's parts, and gives the product of their norms. That is a bound
    for a chain that uses each part once.

    Whatever it cannot bound is named in a `ValueError`, or in a `UserWarning` beside that product.
    The result is differentiable in the model's weights.

    Args:
        model: with `example_input`, any function of one argument, such as an Equinox or Flax NNX
            model. Without, an Equinox model or a pytree of weights, in which every matrix counts
            unless its name ends in `bias`.
        example_input: gives the input's shape and dtype: an array, a `jax.ShapeDtypeStruct`, or a
            pytree. The model is traced on it, and is not run.
        key: draws starting vectors, to find each convolution's norm as `operator_norm` does.
            Without a key they are fixed.

    Returns:
        The bound, a scalar.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> weight = 3.0 * jnp.eye(2)
        >>> residual = lambda x: x + weight @ jnp.tanh(weight @ x)
        >>> print(f"{gpulosses.lipschitz_bound(residual, jnp.zeros(2)):.3f}")
        10.000
        >>> print(f"{gpulosses.lipschitz_bound([weight, weight]):.3f}")
        9.000

    References:
        Miyato, Kataoka, Koyama and Yoshida, *Spectral Normalization for Generative Adversarial
        Networks*, 2018. <https://arxiv.org/abs/1802.05957>
    """
    if example_input is None:
        return _from_parts(model, key)
    try:
        graph = _graph(model, example_input)
    except Exception as error:  # The model may need more arguments, and its parts may still do.
        obstacle = f"`model(example_input)` failed with {type(error).__name__}: {error}"
        return _despite(obstacle, model, example_input, key)
    try:
        return as_inexact(jnp.asarray(gain_of(graph, key)))
    except Unbounded as error:
        return _despite(f"No bound is known for {error}", model, example_input, key)


def _graph(model: Any, example_input: PyTree) -> tuple[list[Node], list[Node]]:
    leaves, structure = jax.tree.flatten(jax.eval_shape(lambda x: x, example_input))
    # The call is on a copy, as a model of Flax NNX may update itself.
    return graph_of(lambda *x: jax.tree.map(lambda y: y, model)(structure.unflatten(x)), *leaves)


def _from_parts(model: PyTree, key: PRNGKeyArray | None) -> Array:
    from gpulosses._spectral.parts import product_of_norms

    product, doubts = product_of_norms(model, None, key)
    if doubts:
        cure = "Pass a callable model and `example_input`, to follow what it computes."
        _warn(f"{'. '.join(doubts)}. {cure}")
    return product


def _despite(obstacle: str, model: PyTree, example_input: PyTree, key: Any) -> Array:
    from gpulosses._spectral.parts import product_of_norms

    try:
        product, _ = product_of_norms(model, example_input, key)
    except Exception as error:
        raise ValueError(f"`lipschitz_bound` cannot bound this model. {obstacle}.") from error
    _warn(f"{obstacle}.")
    return product


def _warn(reason: str) -> None:
    message = f"`lipschitz_bound` gives only a product of norms, which may not be a bound. {reason}"
    warnings.warn(message, stacklevel=1 + frames_to_user())
