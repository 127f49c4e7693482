"""The norm of a linear function, which is known only by what it does."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from gpulosses._core.arguments import as_count
from gpulosses._core.explanation import explained
from gpulosses._spectral.lanczos import DEFAULT_STEPS, top_by_lanczos


@explained
def operator_norm(
    linear_fn: Callable[[Any], Any],
    example_input: PyTree,
    *,
    key: PRNGKeyArray,
    num_steps: int = DEFAULT_STEPS,
) -> Float[Array, ""]:
    """The spectral norm of a linear function, such as a convolution.

    It is the largest `|linear_fn(x)| / |x|`, by the Lanczos method, which approaches it from below.
    It is differentiable in the arrays that `linear_fn` holds or closes over.

    Args:
        linear_fn: a function of one argument. A bias is ignored, and a function that JAX cannot
            transpose raises an error. An Equinox module is run in float32 at least. Inside
            `shard_map`, a collective such as `psum` on what it makes from x gets a warning.
        example_input: gives x's shape and dtype: an array, a `jax.ShapeDtypeStruct`, or a pytree.
        key: draws the starting vector.
        num_steps: how many Lanczos steps to take. Each calls the function and its adjoint once, and
            keeps one x in memory.

    Returns:
        The norm, a scalar.

    Examples:
        >>> import gpulosses, jax, jax.numpy as jnp
        >>> norm = gpulosses.operator_norm(jnp.diff, jnp.zeros(3), key=jax.random.key(0))
        >>> print(f"{norm**2:.3f}")
        3.000
    """
    num_steps = as_count("num_steps", num_steps)
    like = jax.eval_shape(lambda x: x, example_input)
    leaves = jax.tree.leaves(like)
    is_inexact = all(jnp.issubdtype(x.dtype, jnp.inexact) for x in leaves)
    if not is_inexact or not any(x.size for x in leaves):
        raise ValueError(f"`example_input` must hold real or complex floats, but is {like}.")
    from gpulosses._spectral.models import Module, module_norm

    if isinstance(linear_fn, Module):
        return module_norm(linear_fn, like, num_steps, key)
    # Traced afresh, as a cache would keep the old values of whatever the function closes over.
    return jax.jit(lambda key: top_by_lanczos(linear_fn, like, num_steps, key).value)(key)
