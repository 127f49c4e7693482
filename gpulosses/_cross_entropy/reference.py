"""The definition of the loss, in a form whose derivatives of every order are precise."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from gpulosses._categorical.soft_cap import soft_capped
from gpulosses._categorical.softmax import Logits, PerRow, at_label, one_hot, softmax
from gpulosses._core.arguments import fit_like
from gpulosses._core.numerics import along_leading_axes, safe_mul


class Options(NamedTuple):
    """`None` drops the term while tracing; 0.0 would still compute it."""

    smoothing: PerRow | None
    z_loss: PerRow | None
    label_weight: PerRow | None = None  # Only with smoothing and class weights.
    # Only if some classes are masked, and so weigh 0: the number of all over that of the others.
    spread: PerRow | None = None
    soft_cap: PerRow | None = None

    def capped(self, logits: Logits) -> Logits:
        """In the options' dtype if there is a cap. It also takes one logit for each row."""
        if self.soft_cap is None:
            return logits
        cap = along_leading_axes(self.soft_cap, logits)
        return soft_capped(logits.astype(cap.dtype), cap)

    @property
    def smoothing_mass(self) -> PerRow | None:
        """What multiplies the weighted mean of `-log p` over all the classes."""
        if self.smoothing is None or self.spread is None:
            return self.smoothing
        return self.smoothing * self.spread


def losses(
    logits: Logits,
    labels: Int[Array, "*rows"],
    options: Options,
    class_weights: Array | None,
    entries: Array | None = None,
) -> PerRow:
    """Of logits that are capped already. Those of classes that `entries` masks must be -inf."""
    distribution = softmax(logits)
    nll = 0 - at_label(one_hot(labels, logits.shape[-1]), distribution.log_p)
    entries = jnp.ones(logits.shape, bool) if entries is None else entries
    count = jnp.maximum(jnp.sum(entries, axis=-1, keepdims=True, dtype=logits.dtype), 1)
    log_p = jnp.where(entries, distribution.log_p, 0)
    if class_weights is not None:
        log_p = safe_mul(fit_like(log_p, "class_weights", class_weights), log_p)
    mean_nll = -jnp.sum(log_p / count, axis=-1)
    return combine(nll, mean_nll, distribution.lse, options)


def combine(nll: PerRow, mean_nll: PerRow, lse: PerRow, options: Options) -> PerRow:
    """From the label's `-log p`, the weighted mean of that over the classes, and the logsumexp."""
    smoothing, z_loss, label_weight, *_ = options
    total = nll if label_weight is None else safe_mul(label_weight, nll)
    if smoothing is not None:
        total = safe_mul(1 - smoothing, total) + safe_mul(options.smoothing_mass, mean_nll)
    if z_loss is not None:
        z_loss = z_loss if label_weight is None else z_loss * label_weight
        lse = jnp.where((z_loss == 0) & jnp.isinf(lse), 0, lse)
        total += (z_loss * lse) * lse  # The square alone could overflow.
    return total
