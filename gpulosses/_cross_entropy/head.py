"""Softmax cross-entropy as a `Head`, with the classes on one device or on several."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from gpulosses._categorical.heads import Evaluation, PerClass, RowInputs
from gpulosses._categorical.softmax import Logits, PerRow, softmax
from gpulosses._core import collectives
from gpulosses._core.arguments import fit_like
from gpulosses._core.autodiff import with_derivatives_of
from gpulosses._core.dispatch import Implementation
from gpulosses._core.numerics import safe_mul
from gpulosses._core.sharding import broadcast_like
from gpulosses._cross_entropy import backends, reference
from gpulosses._cross_entropy.backends import SKIPPED, Inputs, Results
from gpulosses._cross_entropy.reference import Options


@dataclasses.dataclass(frozen=True)
class CrossEntropyHead:
    """Its targets are a pair of the labels and the `Options`, and `per_class` is class weights.

    Attributes:
        class_axis_name: the devices among which the classes are split. Each gets its own part of
            the logits' gradient, and the first gets the other results, so sum those over devices.
    """

    implementation: Implementation
    class_axis_name: collectives.AxisName = None

    def __call__(
        self, logits: Logits, rows: RowInputs, per_class: PerClass | None, store_as: Any = None
    ) -> Evaluation:
        labels, options = rows.targets
        labels = jnp.where(rows.kept, labels, SKIPPED)
        inputs = Inputs(
            logits, labels, rows.scales, options, per_class, store_as, self.class_axis_name
        )
        if self.class_axis_name is None:
            fast = backends.row_op(inputs, self.implementation)
        else:
            fast = inputs.flatten(functools.partial(backends.across_devices, self.implementation))
        evaluate = with_derivatives_of(inputs.flatten(_by_autodiff), fast)
        losses, d_logits, *derivatives = evaluate(*inputs.arrays())
        if options.soft_cap is not None:  # This is dead code unless the cap is being trained.
            derivatives[-1] = _by_autodiff(inputs)[-1]
        if self.class_axis_name is not None:
            is_first = collectives.index(self.class_axis_name) == 0
            losses, *derivatives = (jnp.where(is_first, x, 0) for x in (losses, *derivatives))
        in_targets = None, jax.tree.structure(options).unflatten(derivatives)
        return Evaluation(losses, d_logits, in_targets, _class_derivatives(inputs))


def _class_derivatives(inputs: Inputs) -> Logits | None:
    """Of the smoothing term. This is dead code unless the class weights are being trained."""
    logits, labels, scales, options, class_weights, _, axis_name = inputs
    if class_weights is None or (mass := options.smoothing_mass) is None:
        return None
    kept = (labels != SKIPPED)[..., None]
    capped = options.capped(jnp.where(kept, logits.astype(scales.dtype), 0))
    whole = collectives.concatenated(capped, axis_name, -1)
    nll = collectives.own_part(-softmax(whole).log_p, axis_name, axis=-1)
    share = jnp.where(kept, mass[..., None] / whole.shape[-1], 0)
    # As for soft labels, the derivative in a weight of 0 is taken as 0 where it would be infinite.
    is_ruled_out = (fit_like(nll, "class_weights", class_weights) == 0) & jnp.isinf(nll)
    return safe_mul(broadcast_like(share, nll), jnp.where(is_ruled_out, 0, nll))


def _by_autodiff(inputs: Inputs) -> Results:
    """The same results from `reference`, which gives the higher derivatives."""
    logits, labels, scales, options, class_weights, store_as, axis_name = inputs
    kept = labels != SKIPPED
    if class_weights is not None:
        class_weights = collectives.concatenated(class_weights, axis_name)

    def losses(logits: Logits, options: Options) -> PerRow:
        masked = options.capped(jnp.where(kept[..., None], logits, 0))
        return jnp.where(
            kept, reference.losses(masked, jnp.maximum(labels, 0), options, class_weights), 0
        )

    whole = collectives.concatenated(logits.astype(scales.dtype), axis_name, axis=-1)
    values, pullback = jax.vjp(losses, whole, options)
    gradient = collectives.own_part(pullback(scales)[0], axis_name, axis=-1)
    gradient = gradient if store_as is None else gradient.astype(store_as)
    return [values, gradient, *jax.tree.leaves(pullback(jnp.ones_like(values))[1])]
