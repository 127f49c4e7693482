"""Connectionist temporal classification: the input rules, and the states that the labels spell."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from gpulosses._core.devices import AxisName
from gpulosses._core.entry import NEGATIVE, compiled
from gpulosses._core.examples import Examples, Reduction
from gpulosses._core.inputs import as_floats, as_integers, as_real_array, fit
from gpulosses._core.meshes import broadcast_like
from gpulosses._core.numerics import poison, softplus
from gpulosses._core.softmax import at_label, below_largest, one_hot
from gpulosses._structured.alignments import forward_log_probabilities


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
    axis_name: AxisName = None,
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
        axis_name: inside `jax.shard_map`, the axis of devices that a sum or mean also covers.
    """
    x, frame_pads, labels, label_pads = _arrays(logits, logit_paddings, labels, label_paddings)
    examples = Examples(x[:, 0, 0], where, weights, reduction, axis_name)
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
    by_sequence = jnp.broadcast_to(x[:, :1, 0], labels.shape)
    return x, frame_pads, broadcast_like(labels, by_sequence), label_pads


def _forward(
    x: Array,
    frame_pads: Array,
    labels: Array,
    label_pads: Array,
    blank: int,
    log_epsilon: ArrayLike,
) -> tuple[Array, Array, Array]:
    num_classes = x.shape[2]
    if not 0 <= blank < num_classes:
        raise ValueError(f"`blank_id` must be from 0 to {num_classes - 1}, not {blank}.")
    log_zero = fit("log_epsilon", log_epsilon, (), x.dtype)
    bad_label = ~label_pads & ((labels < 0) | (labels >= num_classes) | (labels == blank))
    early_padding = label_pads[:, :-1] & ~label_pads[:, 1:]
    x = below_largest(jnp.where(frame_pads[..., None], 0, x))
    bad = bad_label.any(1) | early_padding.any(1) | jnp.isnan(x).any((1, 2))
    finite_zero = jnp.maximum(log_zero, jnp.finfo(x.dtype).min)  # It will be multiplied by 0.
    x = poison(jnp.where(x == -jnp.inf, finite_zero, x), bad[:, None, None])
    labels = jnp.where(label_pads, blank, labels)

    log_p = jax.nn.log_softmax(x)
    # A gather's gradient would add repeated labels in any order. The product must not round.
    hot = one_hot(labels, num_classes).astype(x.dtype)
    of_labels = jnp.einsum("btk,bnk->tbn", log_p, hot, precision="highest")
    # XLA's GPU compiler can crash when it fuses the interleaving's transpose into a product.
    of_labels = lax.optimization_barrier(of_labels)
    emissions = _interleave(log_p[..., blank].T[..., None], of_labels)

    zeros = jnp.zeros_like(of_labels[0])
    start = _interleave(log_zero, zeros + log_zero)
    start = jnp.where(jnp.arange(start.shape[1])[None] == 0, 0, start)
    # Only a blank can part a label from its repeat.
    is_repeat = jnp.pad(labels[:, 1:] == labels[:, :-1], ((0, 0), (1, 0)))
    skips = zeros + jnp.where(is_repeat, log_zero, 0)
    jumps = _interleave(softplus(log_zero), zeros), _interleave(-jnp.inf, skips)
    history = forward_log_probabilities(start, jumps, emissions, frame_pads.T[..., None])

    blanks, emitted = history[..., ::2], history[..., 1::2]
    # A sequence may end on its last label, with no blank after it.
    ends = jnp.concatenate([blanks[-1, :, :1], jnp.logaddexp(blanks[-1, :, 1:], emitted[-1])], 1)
    lengths = jnp.sum(~label_pads, axis=1)
    losses = 0 - _at_most_zero(at_label(one_hot(lengths, ends.shape[1]), ends))
    blanks = jnp.concatenate([blanks[:-1], ends[None]])
    return poison(losses, bad), _at_most_zero(blanks), _at_most_zero(emitted)


def _interleave(blanks: Array | float, labels: Array) -> Array:
    """One value for all blanks, before and after each of the labels' values."""
    padding = [(0, 0, 0)] * (labels.ndim - 1) + [(1, 1, 1)]
    states = lax.pad(labels, jnp.zeros((), labels.dtype), padding)
    is_blank = lax.broadcasted_iota(jnp.int32, states.shape, states.ndim - 1) % 2 == 0
    return jnp.where(is_blank, blanks, states)


def _at_most_zero(log_probability: Array) -> Array:
    """Takes off what rounding added, and leaves the slope alone."""
    return log_probability - lax.stop_gradient(jnp.maximum(log_probability, 0))
