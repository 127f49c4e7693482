"""Connectionist temporal classification: optax's recursion, behind our input rules."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from gpulosses._core.entry import NEGATIVE, compiled
from gpulosses._core.examples import Examples, Reduction
from gpulosses._core.inputs import as_floats, as_integers, as_real_array, fit
from gpulosses._core.numerics import poison
from gpulosses._core.softmax import below_largest


@compiled("blank_id", log_epsilon=NEGATIVE)
def ctc_loss(
    logits: ArrayLike,
    logit_paddings: ArrayLike,
    labels: ArrayLike,
    label_paddings: ArrayLike,
    *,
    blank_id: int = 0,
    log_epsilon: ArrayLike = -1e5,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
) -> Array:
    """The negative log-probability of each label sequence, over all its alignments.

    Args:
        logits: of shape `(batch, frames, classes)`.
        logit_paddings: of shape `(batch, frames)`, and 1 for a padded frame.
        labels: of shape `(batch, length)`. A blank or a label outside the classes gives NaN.
        label_paddings: of that shape too, and 1 for the padding at the end of a sequence.
        blank_id: the class of the blank.
        log_epsilon: stands for log 0, so a sequence with no alignment costs about `-log_epsilon`.
        where: which sequences count.
        weights: what each sequence's loss is multiplied by.
        reduction: `"none"`, `"sum"`, or `"mean"`, which divides by the unmasked weight.
    """
    x, frame_pads, labels, label_pads = _arrays(logits, logit_paddings, labels, label_paddings)
    examples = Examples(x.shape[:1], x.dtype, where, weights, reduction)
    label_pads = ~examples.hide(~label_pads)
    losses, *_ = _forward(examples.hide(x), frame_pads, labels, label_pads, blank_id, log_epsilon)
    return examples.reduce(losses)


@compiled("blank_id", log_epsilon=NEGATIVE)
def ctc_loss_with_forward_probs(
    logits: ArrayLike,
    logit_paddings: ArrayLike,
    labels: ArrayLike,
    label_paddings: ArrayLike,
    *,
    blank_id: int = 0,
    log_epsilon: ArrayLike = -1e5,
) -> tuple[Array, Array, Array]:
    """`ctc_loss`, then the forward log-probabilities of the blank and the label states.

    Those have shapes `(frames, batch, length + 1)` and `(frames, batch, length)`.
    """
    return _forward(*_arrays(logits, logit_paddings, labels, label_paddings), blank_id, log_epsilon)


def _arrays(
    logits: ArrayLike, logit_paddings: ArrayLike, labels: ArrayLike, label_paddings: ArrayLike
) -> tuple[Array, Array, Array, Array]:
    [x], labels = as_floats(logits=logits), as_integers("labels", labels)
    frame_pads = as_real_array("logit_paddings", logit_paddings).astype(bool)
    label_pads = as_real_array("label_paddings", label_paddings).astype(bool)
    ranks_fit = (x.ndim, labels.ndim) == (3, 2) and len(x) == len(labels)
    if not ranks_fit or (frame_pads.shape, label_pads.shape) != (x.shape[:2], labels.shape):
        raise ValueError(
            f"The inputs have shapes {x.shape}, {frame_pads.shape}, {labels.shape} and "
            f"{label_pads.shape}, but must be (batch, frames, classes), (batch, frames), "
            "(batch, length) and (batch, length)."
        )
    if x.size == 0 or labels.size == 0:
        raise ValueError(f"The sample is empty: shapes {x.shape} and {labels.shape}. Pad it.")
    return x, frame_pads, labels, label_pads


def _forward(
    x: Array,
    frame_pads: Array,
    labels: Array,
    label_pads: Array,
    blank: int,
    log_epsilon: ArrayLike,
) -> tuple[Array, Array, Array]:
    import optax  # Here, because importing it takes longer than all the rest of the package.

    num_classes = x.shape[2]
    if not 0 <= blank < num_classes:
        raise ValueError(f"`blank_id` must be from 0 to {num_classes - 1}, not {blank}.")
    log_zero = fit("log_epsilon", log_epsilon, (), x.dtype)
    bad_label = ~label_pads & ((labels < 0) | (labels >= num_classes) | (labels == blank))
    early_padding = label_pads[:, :-1] & ~label_pads[:, 1:]
    x = below_largest(jnp.where(frame_pads[..., None], 0, x))
    bad = bad_label.any(1) | early_padding.any(1) | jnp.isnan(x).any((1, 2))
    x = poison(jnp.where(x == -jnp.inf, log_zero, x), bad[:, None, None])
    # optax picks each label's log-probability with a matrix product, which must not round it.
    with (
        jax.default_matmul_precision("highest"),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        losses, blanks, emissions = optax.losses.ctc_loss_with_forward_probs(
            x,
            frame_pads.astype(x.dtype),
            jnp.where(label_pads, blank, labels),
            label_pads.astype(x.dtype),
            blank_id=blank,
            log_epsilon=log_zero,  # pyright: ignore[reportArgumentType]
        )
    return poison(losses.astype(x.dtype), bad), blanks.astype(x.dtype), emissions.astype(x.dtype)
