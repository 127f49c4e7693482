"""The output layer, from features to logits."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from gpulosses._categorical.heads import PerClass
from gpulosses._categorical.soft_cap import soft_cap_derivative, soft_capped
from gpulosses._categorical.softmax import Logits
from gpulosses._core.arguments import bad_in_mask
from gpulosses._core.autodiff import straight_through
from gpulosses._core.compat import materialize
from gpulosses._core.numerics import nan_where, zero_where_infinite

Features = Float[Array, "*examples H"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OutputLayer:
    """`soft_cap * tanh((features @ kernel + bias) / soft_cap) / temperature`.

    What goes into the cap is called the products. `None` drops a part.

    Attributes:
        kernel: in the dtype of its gradient. It is `(V, H)` if `transposed`.
        class_mask: false for a class whose logit is -inf after the cap. Set it by `masked`.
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
        """The other classes' weights become 0, as a NaN in them would reach every gradient."""
        mask, bias = class_mask.astype(bool), self.bias
        kernel = jnp.where(jnp.expand_dims(mask, 1 - self.class_axis), self.kernel, 0)
        bias = jnp.zeros(mask.shape, self.logit_dtype) if bias is None else bias
        if (bad := bad_in_mask(class_mask)) is not None:
            bias = nan_where(bias, bad)
        if self.soft_cap is None:
            return self.replace(kernel=kernel, bias=jnp.where(mask, bias, -jnp.inf))
        bias = None if self.bias is None and bad is None else jnp.where(mask, bias, 0)
        mask = mask if self.class_mask is None else mask & self.class_mask
        return self.replace(kernel=kernel, bias=bias, class_mask=mask)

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
        product = self.multiply(features, self.kernel, (-1, 1 - self.class_axis))
        return product if self.bias is None else product + _as_row(self.bias, product)

    def logits_of(self, products: Logits) -> Logits:
        logits = products if self.soft_cap is None else soft_capped(products, self.soft_cap)
        if self.temperature is not None:
            # An infinite logit must not make the derivative in the temperature NaN.
            divided = zero_where_infinite(logits) / self.temperature
            logits = jnp.where(jnp.isinf(logits), logits, divided)
        if self.class_mask is None:
            return logits
        return jnp.where(_as_row(self.class_mask, logits), logits, -jnp.inf)

    def logits(self, features: Features) -> Logits:
        return self.logits_of(self.products(features))

    def pull_back(self, products: Logits, d_logits: Logits) -> Logits:
        """To the gradient in the products, ready to be multiplied."""
        if self.soft_cap is not None:
            d_logits *= soft_cap_derivative(products, self.soft_cap)
        if self.temperature is not None:
            d_logits /= self.temperature
        return d_logits.astype(self.dtype)

    def multiply(self, left: Array, right: Array, axes: Any, dtype: Any = None) -> Array:
        dtype = dtype or self.logit_dtype
        return jnp.tensordot(
            left, right, axes, precision=self.precision, preferred_element_type=dtype
        )

    def _rounded(self, x: Array) -> Array:
        """To the precision of the factors, in the logits' dtype. Its gradient is not rounded."""
        wide = x.astype(self.logit_dtype)
        if self.dtype in (x.dtype, wide.dtype):
            return wide
        # On a GPU, XLA would drop a cast that is followed by its inverse.
        return straight_through(wide, materialize(x.astype(self.dtype)).astype(wide.dtype))


def _as_row(per_class: Array, like: Logits) -> Array:
    return lax.broadcast_to_rank(per_class, like.ndim)
