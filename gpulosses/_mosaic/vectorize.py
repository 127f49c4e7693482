"""Runs a JAX function of scalars on vectors in a kernel, with cheap division and a precise `exp`.

`log` is the GPU's own, which is right to 3 ulp only outside [0.5, 2].
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from gpulosses._core.jaxprs import interpret
from gpulosses._mosaic import intrinsics
from gpulosses._mosaic.registers import precise_exp, zeros

# An interpreter that lays out values by itself gives the input of these primitives back.
PASSED_THROUGH = ("broadcast_in_dim", "reshape", "squeeze", "stop_gradient", "copy")


def vectorized(function: Callable[..., Any], args: Sequence[Array], layout: Any) -> list[Array]:
    """Maps `function` over those `args` that are vectors in `layout`. The others are scalars."""
    scalars = [jax.ShapeDtypeStruct((), arg.dtype) for arg in args]
    return interpret(function, scalars, args, functools.partial(apply_elementwise, layout))


def apply_elementwise(
    layout: Any, primitive: Any, params: dict[str, Any], inputs: Sequence[Array]
) -> Array:
    """Each input is a scalar, or a vector in `layout`."""
    if primitive.name == "add_any":  # Autodiff's own sum.
        primitive = lax.add_p
    if primitive is lax.integer_pow_p and params["y"] in (0, 1):  # Pallas lacks these.
        return inputs[0] if params["y"] else jnp.ones((), inputs[0].dtype)
    if primitive is lax.convert_element_type_p and params["new_dtype"] == jnp.bool:
        return inputs[0].astype(jnp.float32) != 0  # Pallas would keep the lowest bit.
    if shape := max(x.shape for x in inputs):
        substitutes = {
            lax.div_p: lambda x, y, layout: x * intrinsics.reciprocal(y, layout),
            lax.exp_p: _exp,
            lax.exp2_p: intrinsics.exp2,
            lax.rsqrt_p: intrinsics.rsqrt,
            lax.floor_p: intrinsics.floor,
            lax.abs_p: intrinsics.absolute,
            lax.max_p: intrinsics.maximum,
            lax.min_p: intrinsics.minimum,
        }
        inputs = [x if x.shape else plgpu.layout_cast(jnp.full(shape, x), layout) for x in inputs]
        if primitive in substitutes and inputs[0].dtype == jnp.float32:
            return substitutes[primitive](*inputs, layout)
    return primitive.bind(*inputs, **params)


def _exp(x: Array, layout: Any) -> Array:
    x = intrinsics.maximum(x, zeros(x.shape, layout) - 100, layout)
    return precise_exp(x, lambda power: intrinsics.exp2(power, layout))
