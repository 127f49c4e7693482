"""Gradients that a kernel writes along with the losses, before their cotangent is known.

The kernel scales them for the cotangent that it expects, and the pullback makes up any difference.
If XLA can see that there is none, as under `losses.mean()`, that costs no pass over memory.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from gpulosses._core.autodiff import (
    Pullback,
    mask_cotangent,
    partial_by_position,
    straight_through,
    with_vjp,
)
from gpulosses._core.compat import with_transpose
from gpulosses._core.numerics import along_leading_axes, safe_mul
from gpulosses._core.sharding import broadcast_like, sharded_with

Positions = tuple[int, ...]


def with_early_gradients(
    reference: Callable[..., Array],
    evaluate: Callable[..., Sequence[Array]],
    positions: Positions,
    expected: float,
) -> Callable[..., Array]:
    """A function from `(scales, kept, *arrays)` to each example's loss times its scale.

    `scales` and `kept` are scalars, or have an entry for each example. `kept` may also have one for
    each part of an example, such as a pixel.

    Args:
        reference: from `(kept, *arrays)` to the losses, of what is `kept`. It gives the
            gradients that `evaluate` does not.
        evaluate: from `(wanted, scales, kept, *arrays)` to those losses, and then the scaled
            losses' gradient in each array whose position is `wanted`.
        positions: those that may be wanted. These arrays and the first two have the examples on
            their leading axes. If any other has, the caller must have sharded these with it.
        expected: the likeliest cotangent of each loss.
    """

    def scaled(scales: Array, losses: Array) -> Array:
        return safe_mul(broadcast_like(scales, losses), losses)

    def vjp(wanted: Sequence[bool], *args: Array) -> tuple[Array, Pullback]:
        scales, kept, *arrays = args
        early = tuple(i for i in positions if wanted[2 + i])
        losses, *gradients = evaluate(early, scales * expected, kept, *arrays)

        def in_xla(scales: Array, *rest: Array) -> Array:
            return scaled(scales, straight_through(reference(*rest), losses))

        late = {i: x for i, x in enumerate(args) if wanted[i] and i - 2 not in early}
        to_late: Any = jax.vjp(partial_by_position(in_xla, args), late)[1] if late else None

        def pullback(cotangent: Array) -> list[Array | None]:
            found = to_late(cotangent)[0] if late else {}
            factors = cotangent_ratio(cotangent, expected)
            if kept.ndim > factors.ndim:
                factors = broadcast_like(along_leading_axes(factors, kept), kept)
            factors = mask_cotangent(kept, factors)
            for i, gradient in zip(early, gradients, strict=True):
                factor = along_leading_axes(factors, gradient)
                found[2 + i] = (gradient.astype(factor.dtype) * factor).astype(gradient.dtype)
            return list(map(found.get, range(len(args))))

        return scaled(scales, losses), pullback

    losses = with_vjp(lambda *args: scaled(args[0], evaluate((), *args)[0]), vjp, allows_jvp=True)

    def call(scales: Array, kept: Array, *arrays: Array) -> Array:
        others = scales, kept, *arrays[:2]
        joint = (sharded_with(x, *others) if i in positions else x for i, x in enumerate(arrays))
        return losses(scales, sharded_with(kept, *others), *joint)

    return call


def cotangent_ratio(cotangent: Array, expected: float) -> Array:
    """XLA divides by a constant through its reciprocal, which could miss 1 by a rounding."""
    if expected == 1:
        return cotangent
    return with_transpose(
        lambda x: jnp.where(x == expected, 1, x / expected), lambda x: x / expected, cotangent
    )
