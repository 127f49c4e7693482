"""The route of every loss with one value an entry, from its arguments to its reduced result."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from types import EllipsisType

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from gpulosses._core import explanation
from gpulosses._core.arguments import as_floats, as_real_array, fit_like, static_shape
from gpulosses._core.autodiff import (
    Formula,
    Pullback,
    mask_cotangent,
    partial_by_position,
    with_vjp,
)
from gpulosses._core.compat import pads_sum
from gpulosses._core.dispatch import Implementation, Kernel, Need, Op, has_entries
from gpulosses._core.fusion import stored_if_few
from gpulosses._core.partitioning import Split, numbered
from gpulosses._core.reduction import Aggregation, Reducer
from gpulosses._core.sharding import broadcast_like

# A mask costs the kernel launches of its own, which take this many times the entries to repay.
_MASK_PENALTY = 16
# XLA makes two passes where it pads its sum, which doubles its time for any formula.
_WINS_FROM_IF_PADDED = 2**20


def apply_formula(
    formula: Formula,
    inputs: Mapping[str, ArrayLike],
    aggregation: Aggregation,
    implementation: Implementation | EllipsisType = ...,
    *,
    kernel_needs: Sequence[Need] = (),
    kernel_wins_from: int | None = None,
    options: Mapping[str, ArrayLike] = {},
) -> Array:
    """Checks, broadcasts and masks the inputs, applies `formula` to each entry, and reduces.

    Args:
        formula: takes the inputs in order, with masked entries zeroed, then the options by name.
            All have one shape.
        inputs: by the names that errors use, with the predictions first.
        aggregation: the mask, weights and reduction, as the user gave them.
        implementation: the user's, if `_mosaic.vectorize` can run the formula. Else leave it out.
        kernel_needs: any that are particular to this formula.
        kernel_wins_from: the number of entries from which the kernel is faster. It is `None` where
            XLA already runs the formula at the speed of memory.
        options: which may vary between entries, but not enlarge the inputs.
    """
    # The kernel takes only arrays, so `prepare` rebuilds the loss from a flat list of them.
    given = {**inputs, **options, **not_none(where=aggregation.where, weights=aggregation.weights)}
    named = {name: as_real_array(name, x) for name, x in given.items()}
    # The functions below outlive this trace, so they keep names, and no arrays.
    names, input_names, is_masked = list(named), list(inputs), aggregation.where is not None

    def prepare(
        arrays: Sequence[Array], aggregation: Aggregation
    ) -> tuple[Reducer, Callable[..., Array]]:
        rest = dict(zip(names, arrays, strict=True))
        x, *others = as_floats(**{name: rest.pop(name) for name in input_names})
        where, weights = rest.pop("where", None), rest.pop("weights", None)
        if weights is not None and "weight_scale" in rest:
            weights = fit_like(x, "weights", weights) * rest.pop("weight_scale")
        reducer = Reducer(x, dataclasses.replace(aggregation, where=where, weights=weights))
        fitted = {name: fit_like(x, name, option) for name, option in rest.items()}

        def reduced(store: Formula = lambda losses: losses) -> Array:
            return reducer.reduce(store(formula(*map(reducer.mask, (x, *others)), **fitted)))

        return reducer, reduced

    def scaled(*arrays_and_scale: Array) -> Array:
        _, losses = prepare(arrays_and_scale[:-1], Aggregation())
        return losses() * arrays_and_scale[-1]

    def scaled_sum(*arrays_and_scale: Array) -> Array:
        return jnp.sum(scaled(*arrays_and_scale))

    def in_kernel(*arrays_and_scale: Array) -> tuple[Array, Array]:
        from gpulosses._elementwise.kernel import sum_and_gradient

        return sum_and_gradient(scaled, *arrays_and_scale)

    reducer, reduced = prepare(list(named.values()), aggregation)
    if implementation is ...:
        return reduced()
    if reducer.weight_scale is not None:
        named["weight_scale"] = reducer.weight_scale
        names.append("weight_scale")

    def wins(shape: tuple[int, ...], *_: tuple[int, ...]) -> Need:
        threshold = _WINS_FROM_IF_PADDED if pads_sum(math.prod(shape)) else kernel_wins_from
        if threshold is None:
            return Need(False, "XLA is as fast with this dtype")
        return has_entries(threshold * (_MASK_PENALTY if is_masked else 1), shape)

    # The rows of a batch would not be aligned for the kernel's loads, so `vmap` is a loop.
    run = jax.custom_batching.sequential_vmap(in_kernel)
    needs = [*kernel_needs, *_needs(named, reducer.ones, aggregation)]
    kernel = Kernel("elementwise", run, [], needs, wins, wins_under_vmap=lambda *_: False)
    split = _split([*(x.shape for x in named.values()), ()])
    op = Op(jax.value_and_grad(scaled_sum), [kernel], split, implementation)
    if not op.candidates(*named.values()):
        # A formula that is costly enough to have a kernel is also slow inside a small sum.
        return reduced(stored_if_few)
    explanation.record("xla", "the kernel wins only with a gradient in the predictions", False)

    def vjp(wanted: Sequence[bool], x: Array, *rest: Array) -> tuple[Array, Pullback]:
        """The kernel gives the gradient in the predictions, and JAX any other."""
        others = {i: array for i, array in enumerate(rest, start=1) if wanted[i]}
        value, to_others = jax.vjp(partial_by_position(scaled_sum, (x, *rest)), others)
        value, gradient = op(x, *rest) if wanted[0] else (value, x)  # x only fills a place.
        entries, _ = prepare((x, *rest[:-1]), Aggregation())

        def pullback(cotangent: Array) -> list[Array | None]:
            factors = fit_like(entries.ones, "cotangent", cotangent)
            factors = factors if entries.kept is None else mask_cotangent(entries.kept, factors)
            d_x = gradient.astype(factors.dtype) * factors.reshape(x.shape)
            return [d_x.astype(x.dtype), *map(to_others(cotangent)[0].get, range(1, len(wanted)))]

        return value, pullback

    # With no gradient to write, the kernel would move more bytes than XLA does.
    value_only = (lambda *arrays: op(*arrays)[0]) if implementation == "mosaic" else scaled_sum
    fused = with_vjp(value_only, vjp, allows_jvp=True)
    # `with_vjp` drops weak types, and under x64 a Python number would then count as float64.
    x, *rest = (x.astype(jnp.float32) if x.weak_type else x for x in named.values())
    if x.shape == reducer.ones.shape:
        x = broadcast_like(x, reducer.ones)  # Its gradient comes out sharded as the losses are.
    return reducer.reduce_fused(lambda scale: fused(x, *rest, scale))


def not_none(**options: ArrayLike | None) -> dict[str, ArrayLike]:
    return {name: value for name, value in options.items() if value is not None}


def _split(shapes: Sequence[tuple[int, ...]]) -> Split:
    """The results are the sum, and its gradient in the first array. Any axis can be divided."""
    names = numbered("entries", max(map(len, shapes)))
    arguments = [
        tuple(None if size == 1 else names[i] for i, size in enumerate(shape, -len(shape)))
        for shape in shapes
    ]
    return Split(arguments, [(), arguments[0]])


def _needs(named: Mapping[str, Array], losses: Array, aggregation: Aggregation) -> list[Need]:
    name, x = next(iter(named.items()))
    # A float16 gradient would underflow in the kernel, before a loss scale reached it.
    dtypes_fit = x.dtype in (jnp.float32, jnp.bfloat16) and losses.dtype == jnp.float32
    sizes_fit = all(array.size in (1, x.size) for array in (losses, *named.values()))
    return [
        Need(aggregation.reduction != "none", 'the kernel needs `reduction="mean"` or `"sum"`'),
        Need(dtypes_fit, f"the kernel needs float32 or bfloat16 `{name}`, and no float64 input"),
        Need(sizes_fit, f"the kernel needs each array to have one entry, or as many as `{name}`"),
        Need(math.prod(static_shape(x)) < 2**31, "the kernel takes fewer than 2^31 entries"),
    ]
