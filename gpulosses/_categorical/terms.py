"""Reduces a loss that is a sum of one term for each class, in the order that XLA fuses best."""

import jax.numpy as jnp
from jaxtyping import Array

from gpulosses._categorical.softmax import Logits
from gpulosses._core.arguments import static_shape
from gpulosses._core.compat import block_cse
from gpulosses._core.fusion import stored_if_few
from gpulosses._core.reduction import Aggregation, Reducer


def reduce_terms(terms: Logits, reducer: Reducer, aggregation: Aggregation) -> Array:
    """`reducer.reduce(terms.sum(-1))`. `reducer` was made from `aggregation`."""
    if 32 < static_shape(terms)[-1] <= 8192:
        # Kept apart from any mean over the rows, this sum can fuse with a softmax before it.
        return reducer.reduce(block_cse(jnp.sum(stored_if_few(terms, [-1]), axis=-1)))
    terms = stored_if_few(terms)
    # Shorter or longer rows share a pass with the gradient only as one sum over all the terms.
    if aggregation.reduction != "none" and reducer.kept is None and reducer.weights is None:
        return reducer.reduce_fused(lambda scale: terms * scale)
    return reducer.reduce(jnp.sum(terms, axis=-1))
