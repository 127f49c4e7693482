"""The output layer, from features to logits."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from gpulosses._categorical.heads import PerClass
from gpulosses._categorical.soft_cap import soft_cap_derivative, soft_capped
from gpulosses._categorical.softmax import Logits
from gpulosses._core.arguments import bad_in_mask, static_shape
from gpulosses._core.autodiff import Formula, straight_through, with_derivatives_of
from gpulosses._core.compat import materialize
from gpulosses._core.numerics import ceil_div, nan_where, zero_where_infinite

Features = Float[Array, "*examples H"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OutputLayer:
    """`soft_cap * tanh((features @ kernel + bias) / soft_cap) / temperature`.

    What goes into the cap is called the products. `None` drops a part.

    Attributes:
        kernel: in the dtype of its gradient. It is `(V, H)` if `transposed`.
        class_mask: false for a class whose logit is -inf, whatever its weights. `masked` sets it.
        dtype: of the products' factors.
        precision: of the products.
    """

    kernel: Float[Array, "H V"] | Float[Array, "V H"]
    bias: PerClass | None
    soft_cap: Float[Array, ""] | None
    temperature: Float[Array, ""] | None
    class_mask: Bool[Array, " V"] | None
    transposed: bool = dataclasses.field(metadata={"static": True})
    dtype: Any = dataclasses.field(metadata={"static": True})
    precision: str = dataclasses.field(metadata={"static": True})

    @property
    def class_axis(self) -> int:
        return 0 if self.transposed else 1

    @property
    def num_classes(self) -> int:
        return self.kernel.shape[self.class_axis]

    @property
    def width(self) -> int:
        return self.kernel.shape[1 - self.class_axis]

    @property
    def logit_dtype(self) -> Any:
        return self.dtype if self.dtype == jnp.float64 else jnp.dtype(jnp.float32)

    @property
    def is_affine(self) -> bool:
        """Whether the logits are the products."""
        return self.soft_cap is None and self.temperature is None and self.class_mask is None

    def replace(self, **changes: Any) -> "OutputLayer":
        return dataclasses.replace(self, **changes)

    def masked(self, class_mask: Array) -> "OutputLayer":
        """A negative or NaN entry of the mask makes every row NaN, through the bias."""
        mask, bias = class_mask.astype(bool), self.bias
        if (bad := bad_in_mask(class_mask)) is not None:
            bias = nan_where(jnp.zeros(mask.shape, self.logit_dtype) if bias is None else bias, bad)
        mask = mask if self.class_mask is None else mask & self.class_mask
        return self.replace(bias=bias, class_mask=mask)

    def cast(self) -> "OutputLayer":
        """For use in a loop, which would otherwise cast the kernel for each block."""
        return self.replace(kernel=self.kernel.astype(self.dtype))

    def widened(self) -> "OutputLayer":
        """With the same products, but for autodiff, which then sums gradients in float32."""
        return self.replace(kernel=self._rounded(self.kernel))

    def products(self, features: Features) -> Logits:
        """Of a layer from `cast` or `widened`."""
        is_cast = self.kernel.dtype == self.dtype
        features = features.astype(self.dtype) if is_cast else self._rounded(features)
        multiply = functools.partial(self._types().multiply, axes=(-1, 1 - self.class_axis))
        product = self._with_clean_derivatives(multiply, lambda *x: multiply(*x[:2]), features)
        product = product if self.bias is None else product + _as_row(self.bias, product)
        return self._where_unmasked(product, 0)

    def features_gradient(self, d_products: Logits) -> Features:
        """A masked class adds 0 times its weights. If that is NaN, this runs again without them."""
        like = self._types()
        multiply = functools.partial(like.multiply, axes=(-1, self.class_axis))
        # A clean copy of a strip of the kernel takes less memory than the block's logits.
        num_rows = math.prod(static_shape(d_products)[:-1])
        width = min(self.width, max(num_rows // 4, 1))

        def unless_spoiled(d_products: Logits, kernel: Array, mask: Array) -> Features:
            def redo(index: Array, result: Features) -> Features:
                strip = lax.dynamic_slice_in_dim(kernel, index * width, width, 1 - like.class_axis)
                part = multiply(d_products, like._clean(strip, mask))
                return lax.dynamic_update_slice_in_dim(result, part, index * width, -1)

            result, num_strips = multiply(d_products, kernel), ceil_div(like.width, max(width, 1))
            return lax.fori_loop(0, jnp.where(jnp.isnan(result).any(), num_strips, 0), redo, result)

        return self._with_clean_derivatives(multiply, unless_spoiled, d_products)

    def logits_of(self, products: Logits) -> Logits:
        logits = products if self.soft_cap is None else soft_capped(products, self.soft_cap)
        if self.temperature is not None:
            # An infinite logit must not make the derivative in the temperature NaN.
            divided = zero_where_infinite(logits) / self.temperature
            logits = jnp.where(jnp.isinf(logits), logits, divided)
        return self._where_unmasked(logits, -jnp.inf)

    def logits(self, features: Features) -> Logits:
        return self.logits_of(self.products(features))

    def pull_back(self, products: Logits, d_logits: Logits) -> Logits:
        """To the gradient in the products."""
        if self.soft_cap is not None:
            d_logits *= soft_cap_derivative(products, self.soft_cap)
        if self.temperature is not None:
            d_logits /= self.temperature
        return self._where_unmasked(d_logits, 0)

    def multiply(self, left: Array, right: Array, axes: Any, dtype: Any = None) -> Array:
        dtype = dtype or self.logit_dtype
        return jnp.tensordot(
            left, right, axes, precision=self.precision, preferred_element_type=dtype
        )

    def _types(self) -> "OutputLayer":
        """For a derivative rule, which outlives the trace, and so must not keep the arrays."""
        return jax.tree.map(jax.typeof, self)

    def _where_unmasked(self, x: Logits, otherwise: float) -> Logits:
        mask = self.class_mask
        return x if mask is None else jnp.where(_as_row(mask, x), x, otherwise)

    def _clean(self, kernel: Array, mask: Array) -> Array:
        return jnp.where(jnp.expand_dims(mask, 1 - self.class_axis), kernel, 0)

    def _with_clean_derivatives(self, multiply: Formula, with_mask: Formula, x: Array) -> Array:
        """`multiply(x, kernel)`, or `with_mask(x, kernel, mask)`, which need not copy the kernel.

        Only if JAX differentiates that does it get a copy whose masked classes are 0.
        """
        if self.class_mask is None:
            return multiply(x, self.kernel)
        clean = self._types()._clean

        def reference(x: Array, kernel: Array, mask: Array) -> Array:
            return multiply(x, clean(kernel, mask))

        return with_derivatives_of(reference, with_mask)(x, self.kernel, self.class_mask)

    def _rounded(self, x: Array) -> Array:
        """To the precision of the factors, in the logits' dtype. Its gradient is not rounded."""
        wide = x.astype(self.logit_dtype)
        if self.dtype in (x.dtype, wide.dtype):
            return wide
        # On a GPU, XLA would drop a cast that is followed by its inverse.
        return straight_through(wide, materialize(x.astype(self.dtype)).astype(wide.dtype))


def _as_row(per_class: Array, like: Logits) -> Array:
    return lax.broadcast_to_rank(per_class, like.ndim)
