"""The triplet loss of each row, in plain JAX and for a kernel."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from gpulosses._core.autodiff import straight_through
from gpulosses._core.numerics import positive_part
from gpulosses._embeddings.lengths import Vectors, difference, distances_from, length_of
from gpulosses._embeddings.norms import norm

PerTriplet = Float[Array, "*#batch"]
Scalar = Float[Array, ""]


def of_any_degree(
    a: Vectors, p: Vectors, n: Vectors, margin: PerTriplet, eps: Scalar, degree: Scalar
) -> PerTriplet:
    near, far = (norm(a - x, degree, eps, None) for x in (p, n))
    return positive_part(near - far + margin)


def euclidean(a: Vectors, p: Vectors, n: Vectors, margin: PerTriplet, eps: Scalar) -> PerTriplet:
    lengths, degree = distances_from(a, [p, n], eps), jnp.full_like(eps, 2)
    near, far = (norm(a - x, degree, eps, size) for x, size in zip((p, n), lengths, strict=True))
    return positive_part(straight_through(near - far, difference(*lengths)[..., 0]) + margin)


def on_row(a: Vectors, p: Vectors, n: Vectors, margin: Scalar, eps: Scalar) -> list[Array]:
    """`euclidean` and its three gradients, for a kernel that holds the rows in registers."""
    near, far = length_of(a - p, eps), length_of(a - n, eps)
    loss = positive_part(difference(near, far) + margin)
    is_active = jnp.where(loss > 0, 1, loss)  # It is NaN if the loss is.
    pull, push = near.direction(a - p) * is_active, far.direction(a - n) * is_active
    return [loss, pull - push, -pull, push]
