"""Applies a formula to every entry and reduces, in a kernel where XLA is bound by arithmetic."""

import dataclasses
import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from gpulosses._core.derivatives import custom_jvp, moving, partial_jvp, vary_with
from gpulosses._core.devices import AxisName
from gpulosses._core.dispatch import Implementation, Twins
from gpulosses._core.examples import Examples, Reduction
from gpulosses._core.inputs import as_floats, as_real_array, like

# Below this, the kernel saves less than XLA may by fusing the loss with its neighbours.
_FEWEST_FOR_KERNEL = 2**22


def entrywise(
    formula: Callable[..., Array],
    inputs: Mapping[str, ArrayLike],
    options: Mapping[str, ArrayLike],
    where: ArrayLike | None,
    weights: ArrayLike | None,
    reduction: Reduction,
    axis_name: AxisName,
    implementation: Implementation,
    *,
    limitation: str | None = None,
    xla_keeps_up: bool = False,
) -> Array:
    """The whole of an elementwise loss, but for its formula.

    Args:
        formula: takes the inputs in order, with masked entries zeroed, then the options by name.
            All have one shape. `_kernels.formula` must be able to run it.
        inputs: the predictions and the labels.
        options: which may vary between entries, but not enlarge the inputs.
        where: the user's, as are `weights`, `reduction`, `axis_name` and `implementation`.
        limitation: why the kernel cannot run this formula, if it cannot.
        xla_keeps_up: whether XLA runs this formula at the speed of memory.
    """
    given = {**inputs, **options, **present(where=where, weights=weights)}
    arrays = {name: as_real_array(name, value) for name, value in given.items()}
    loss = _Loss(formula, tuple(arrays), tuple(options))
    x, *others = arrays.values()
    examples, broadcast, _ = loss.prepare(x, *others, reduction=reduction, axis_name=axis_name)
    twins = Twins(
        # Rows of a batch would not be aligned for the kernel's loads.
        kernel=jax.custom_batching.sequential_vmap(loss.in_kernel),
        reference=jax.value_and_grad(loss.scaled_sum),
        implementation=implementation,
        limitation=limitation or _limitation(arrays, broadcast, reduction),
        # Masking the caller's cotangent takes the kernel another pass.
        kernel_is_faster=x.size >= _FEWEST_FOR_KERNEL and where is None and not xla_keeps_up,
        stays_faster_under_vmap=False,
    )
    if not twins.may_use_kernel():
        return loss(x, *others, reduction=reduction, axis_name=axis_name)
    scaled_sum = _through_kernel(loss, twins)
    return examples.reduce_with_one_scale(
        lambda scale: scaled_sum(vary_with(x, *others), *others, scale)
    )


def present(**optional: ArrayLike | None) -> dict[str, ArrayLike]:
    return {name: value for name, value in optional.items() if value is not None}


@dataclasses.dataclass(frozen=True)
class _Loss:
    """The loss as a function of arrays alone, which `names` names."""

    formula: Callable[..., Array]
    names: tuple[str, ...]
    options: tuple[str, ...]

    def prepare(
        self, *arrays: Array, reduction: Reduction = "none", axis_name: AxisName = None
    ) -> tuple[Examples, Array, Array]:
        named = dict(zip(self.names, arrays, strict=True))
        x, y = as_floats(**{name: named[name] for name in self.names[:2]})
        where, weights = named.get("where"), named.get("weights")
        return Examples(x, where, weights, reduction, axis_name), x, y

    def __call__(self, *arrays: Array, **how_to_reduce: Any) -> Array:
        examples, x, y = self.prepare(*arrays, **how_to_reduce)
        options = {name: like(x, name, arrays[self.names.index(name)]) for name in self.options}
        return examples.apply(functools.partial(self.formula, **options), x, y)

    def scaled_sum(self, *arrays_and_scale: Array) -> Array:
        return jnp.sum(self._scaled(*arrays_and_scale))

    def in_kernel(self, *arrays_and_scale: Array) -> tuple[Array, Array]:
        kernels = importlib.import_module("gpulosses._kernels.entrywise")
        return kernels.sum_and_gradient(self._scaled, *arrays_and_scale)

    def _scaled(self, *arrays_and_scale: Array) -> Array:
        return self(*arrays_and_scale[:-1]) * arrays_and_scale[-1]


def _limitation(arrays: dict[str, Array], broadcast: Array, reduction: Reduction) -> str | None:
    name, x = next(iter(arrays.items()))
    if reduction == "none":
        return 'the kernel needs `reduction="mean"` or `"sum"`'
    # A float16 gradient would underflow in the kernel, before the caller's loss scale reached it.
    if x.dtype not in (jnp.float32, jnp.bfloat16) or broadcast.dtype != jnp.float32:
        return f"the kernel needs float32 or bfloat16 `{name}`, and no float64 input"
    if x.size != broadcast.size or any(a.size not in (1, x.size) for a in arrays.values()):
        return f"the kernel needs each array to have one entry, or as many as `{name}`"
    if x.size >= 2**31:
        return "the kernel takes fewer than 2^31 entries"
    return None


def _through_kernel(loss: _Loss, twins: Twins) -> Callable[..., Array]:
    """`loss.scaled_sum`, with its first gradient from `twins`."""

    @custom_jvp
    def function(*arrays: Array) -> Array:
        # With no gradient to write, the kernel would move more bytes than XLA does.
        return twins(*arrays)[0] if twins.implementation == "mosaic" else loss.scaled_sum(*arrays)

    def jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
        moved = moving(tangents)
        terms = [partial_jvp(loss.scaled_sum, primals, i, t) for i, t in moved.items() if i > 0]
        if 0 not in moved:
            return function(*primals), sum(terms[1:], terms[0])
        value, gradient = twins(*primals)
        examples, x, _ = loss.prepare(*primals[:-1])
        d_x = examples.hide(like(x, "tangent", tangents[0]))
        return value, sum(terms, jnp.sum(gradient.astype(x.dtype).reshape(x.shape) * d_x))

    function.defjvp(jvp, symbolic_zeros=True)
    return function
