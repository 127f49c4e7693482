"""The public CTC losses: their input rules, and the lattice of states that the labels define."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from gpulosses._categorical.softmax import at_label, one_hot, subtract_max
from gpulosses._core.arguments import as_floats, as_integers, as_real_array, fit_to
from gpulosses._core.compat import custom_jvp, materialize
from gpulosses._core.dispatch import Implementation
from gpulosses._core.jit import NEGATIVE, compiled
from gpulosses._core.numerics import nan_where, softplus
from gpulosses._core.reduction import Aggregation, AxisName, Reducer, Reduction
from gpulosses._core.sharding import broadcast_like, row_template
from gpulosses._ctc.alignments import forward_log_probabilities, with_previous_state
from gpulosses._ctc.states import Split


@compiled("blank_id", "zero_infinity", log_epsilon=NEGATIVE)
def ctc_loss(
    logits: ArrayLike,
    logit_paddings: ArrayLike,
    labels: ArrayLike,
    label_paddings: ArrayLike,
    *,
    blank_id: int = 0,
    log_epsilon: ArrayLike = -1e5,
    zero_infinity: bool = False,
    where: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    axis_name: AxisName = None,
    implementation: Implementation = None,
) -> Array:
    """The connectionist temporal classification (CTC) loss.

    The loss is `-log Σ P(alignment)`, over all alignments that spell the labels once repeats are
    merged and blanks dropped. An alignment has one class for each frame, drawn from
    `softmax(logits)`.

    Args:
        logits: of shape `(batch, frames, classes)`.
        logit_paddings: of shape `(batch, frames)`: 1 for a padded frame, and otherwise 0. A
            negative or NaN entry, here or in `label_paddings`, gives NaN.
        labels: class indices, of shape `(batch, length)`. An unpadded one that is the blank, or
            outside the classes, gives NaN.
        label_paddings: of that shape too: 1 for padding, which must be at the end of a sequence.
        blank_id: the class of the blank, a Python integer.
        log_epsilon: a negative scalar that stands for log 0, so a sequence with no alignment costs
            about `-log_epsilon`.
        zero_infinity: gives a sequence with no alignment a loss of 0 and a gradient of 0. That is
            one with fewer frames than labels plus adjacent repeats, or one whose every alignment
            meets a logit of -inf. It still counts in a mean. Log 0 is then exact, and
            `log_epsilon` has no effect.
        where: which sequences count. It broadcasts to `(batch,)`.
        weights: multiplies each loss. It broadcasts to the unreduced losses.
        reduction: `"none"`, `"sum"`, `"mean"` over the unmasked weight, or `"mean_over_count"`,
            which ignores the weights in its denominator and so suits those of both signs.
        axis_name: inside `jax.shard_map`, the mesh axis that a sum or mean also covers.
        implementation: `"mosaic"` (GPU kernel), `"xla"` (plain JAX), or `None` for the faster.

    Returns:
        One loss for each sequence, or a scalar if reduced.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> logits, labels = jnp.zeros((1, 2, 2)), jnp.array([[1]])
        >>> losses = gpulosses.ctc_loss(logits, jnp.zeros((1, 2)), labels, jnp.zeros((1, 1)))
        >>> print(f"{jnp.exp(-losses[0]):.3f}")  # Three of the four alignments spell the label.
        0.750

    References:
        Graves et al., *Connectionist temporal classification: labelling unsegmented sequence data
        with recurrent neural networks*, 2006. <https://doi.org/10.1145/1143844.1143891>
    """
    batch = _sequences(logits, logit_paddings, labels, label_paddings)
    aggregation = Aggregation(where, weights, reduction, axis_name)
    reducer = Reducer(row_template(row_template(batch.logits)), aggregation)
    kept = reducer.kept_or_all()
    batch = batch._replace(
        logits=reducer.mask(batch.logits),
        label_pads=batch.label_pads | ~kept[:, None],
        has_bad_padding=batch.has_bad_padding & kept,
    )
    losses, *_ = _forward(
        batch, blank_id, -jnp.inf if zero_infinity else log_epsilon, implementation
    )
    if zero_infinity:
        losses = jnp.where(losses == jnp.inf, 0, losses)
    return reducer.reduce(losses)


@compiled("blank_id", log_epsilon=NEGATIVE)
def ctc_loss_with_forward_probs(
    logits: ArrayLike,
    logit_paddings: ArrayLike,
    labels: ArrayLike,
    label_paddings: ArrayLike,
    *,
    blank_id: int = 0,
    log_epsilon: ArrayLike = -1e5,
    implementation: Implementation = None,
) -> tuple[Array, Array, Array]:
    """The CTC loss, and the forward log-probabilities that it is computed from.

    The loss is that of `ctc_loss`. The forward probability of a state at frame t sums over all
    alignments of the frames up to t that end in that state.

    Args:
        logits: of shape `(batch, frames, classes)`.
        logit_paddings: of shape `(batch, frames)`: 1 for a padded frame, and otherwise 0. A
            negative or NaN entry, here or in `label_paddings`, gives NaN.
        labels: class indices, of shape `(batch, length)`. An unpadded one that is the blank, or
            outside the classes, gives NaN.
        label_paddings: of that shape too: 1 for padding, which must be at the end of a sequence.
        blank_id: the class of the blank, a Python integer.
        log_epsilon: a negative scalar that stands for log 0, so a sequence with no alignment costs
            about `-log_epsilon`.
        implementation: `"mosaic"` (GPU kernel), `"xla"` (plain JAX), or `None` for the faster.

    Returns:
        losses: one for each sequence, of shape `(batch,)`.
        blank_log_probs: of being on a blank after n labels, of shape `(frames, batch, length + 1)`.
            As in optax, the last frame also counts the alignments that end on the nth label.
        label_log_probs: of being on each label, of shape `(frames, batch, length)`.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> logits, labels = jnp.zeros((1, 2, 2)), jnp.array([[1]])
        >>> results = gpulosses.ctc_loss_with_forward_probs(
        ...     logits, jnp.zeros((1, 2)), labels, jnp.zeros((1, 1))
        ... )
        >>> [result.shape for result in results]
        [(1,), (2, 1, 2), (2, 1, 1)]

    References:
        Graves et al., *Connectionist temporal classification: labelling unsegmented sequence data
        with recurrent neural networks*, 2006. <https://doi.org/10.1145/1143844.1143891>
    """
    return _forward(
        _sequences(logits, logit_paddings, labels, label_paddings),
        blank_id,
        log_epsilon,
        implementation,
    )


class _Sequences(NamedTuple):
    logits: Float[Array, "batch frames classes"]
    frame_pads: Bool[Array, "batch frames"]
    labels: Int[Array, "batch length"]
    label_pads: Bool[Array, "batch length"]
    has_bad_padding: Bool[Array, " batch"]


def _sequences(
    logits: ArrayLike, logit_paddings: ArrayLike, labels: ArrayLike, label_paddings: ArrayLike
) -> _Sequences:
    [x], labels = as_floats(logits=logits), as_integers("labels", labels)
    frame_pads = as_real_array("logit_paddings", logit_paddings)
    label_pads = as_real_array("label_paddings", label_paddings)
    ranks_fit = (x.ndim, labels.ndim) == (3, 2) and x.shape[0] == labels.shape[0]
    if not ranks_fit or (frame_pads.shape, label_pads.shape) != (x.shape[:2], labels.shape):
        raise ValueError(
            f"The inputs have shapes {x.shape}, {frame_pads.shape}, {labels.shape} and "
            f"{label_pads.shape}, but must be (batch, frames, classes), (batch, frames), "
            "(batch, length) and (batch, length)."
        )
    if x.size == 0 or labels.size == 0:
        raise ValueError(f"The sample is empty: shapes {x.shape} and {labels.shape}. Pad it.")
    by_sequence = jnp.broadcast_to(x[:, :1, 0], labels.shape)
    labels = broadcast_like(labels, by_sequence)
    frame_pads, label_pads = frame_pads.astype(x.dtype), label_pads.astype(x.dtype)
    is_valid = (frame_pads >= 0).all(1) & (label_pads >= 0).all(1)
    return _Sequences(x, frame_pads > 0, labels, label_pads > 0, ~is_valid)


def _forward(
    batch: _Sequences, blank: int, log_epsilon: ArrayLike, implementation: Implementation
) -> tuple[Array, Array, Array]:
    x, frame_pads, labels, label_pads, has_bad_padding = batch
    num_classes = x.shape[2]
    if not 0 <= blank < num_classes:
        raise ValueError(f"`blank_id` must be from 0 to {num_classes - 1}, not {blank}.")
    log_zero = fit_to("log_epsilon", log_epsilon, (), x.dtype)
    bad_label = ~label_pads & ((labels < 0) | (labels >= num_classes) | (labels == blank))
    early_padding = label_pads[:, :-1] & ~label_pads[:, 1:]
    x = jnp.where(frame_pads[..., None], 0, x)
    # This maximum is shared with `subtract_max`. It shows a NaN, or a frame with no possible class.
    bad_frame = ~(jnp.max(lax.stop_gradient(x), axis=2, initial=-jnp.inf) > -jnp.inf)
    bad = has_bad_padding | bad_label.any(1) | early_padding.any(1) | bad_frame.any(1)
    x = subtract_max(x)
    lowest = jnp.finfo(x.dtype).min
    finite_zero = jnp.maximum(log_zero, lowest)  # It will be multiplied by 0.
    x = nan_where(jnp.where(x == -jnp.inf, finite_zero, x), bad[:, None, None])
    labels = jnp.where(label_pads, blank, labels)

    classes = jnp.pad(labels, ((0, 0), (1, 0)), constant_values=blank)
    log_p = _picked(x, classes) - jnp.log(jnp.sum(jnp.exp(x), axis=2)).T[..., None]
    of_labels = log_p[..., 1:]
    emissions = _interleave(log_p[..., :1], of_labels)
    # From here on, log 0 can be -inf again.
    emissions = jnp.where((emissions == lowest) & (log_zero == -jnp.inf), -jnp.inf, emissions)

    zeros = jnp.zeros_like(of_labels[0])
    start = _interleave(log_zero, zeros + log_zero)
    start = jnp.where(jnp.arange(start.shape[1])[None] == 0, 0, start)
    # A path may skip the blank between two labels, unless they are the same.
    is_repeat = jnp.pad(labels[:, 1:] == labels[:, :-1], ((0, 0), (1, 0)))
    skips = zeros + jnp.where(is_repeat, log_zero, 0)
    jumps = _interleave(softplus(log_zero), zeros), _interleave(-jnp.inf, skips)
    whole, rest = forward_log_probabilities(
        implementation, start, jumps, emissions, frame_pads.T[..., None]
    )

    history = whole + rest
    blanks, emitted = history[..., ::2], history[..., 1::2]
    # A sequence may end on its last label, with no blank after it.
    ends = with_previous_state(Split(whole[-1], rest[-1]))[:, ::2]
    lengths = jnp.sum(~label_pads, axis=1)
    losses = 0 - _at_most_zero(at_label(one_hot(lengths, ends.shape[1]), ends))
    blanks = jnp.concatenate([blanks[:-1], ends[None]])
    return nan_where(losses, bad), _at_most_zero(blanks), _at_most_zero(emitted)


@custom_jvp
def _picked(
    x: Float[Array, "batch frames classes"], classes: Int[Array, "batch length"]
) -> Float[Array, "frames batch length"]:
    return jax.vmap(functools.partial(jnp.take, axis=1, mode="clip"), out_axes=1)(x, classes)


@_picked.defjvp
def _picked_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """By an exact product. A gather's gradient would add repeated labels in no fixed order."""
    x, classes = primals
    hot = one_hot(classes, x.shape[2]).astype(x.dtype)
    # XLA's GPU compiler can crash when it fuses the interleaving's transpose into a product.
    change = materialize(jnp.einsum("btk,bnk->tbn", tangents[0], hot, precision="highest"))
    return _picked(x, classes), change


def _interleave(blanks: Array | float, labels: Array) -> Array:
    """One value for all blanks, before and after each of the labels' values."""
    padding = [(0, 0, 0)] * (labels.ndim - 1) + [(1, 1, 1)]
    states = lax.pad(labels, jnp.zeros((), labels.dtype), padding)
    is_blank = lax.broadcasted_iota(jnp.int32, states.shape, states.ndim - 1) % 2 == 0
    return jnp.where(is_blank, blanks, states)


def _at_most_zero(log_probability: Array) -> Array:
    """Removes any excess over 0, which is rounding, and leaves the derivative unchanged."""
    return log_probability - lax.stop_gradient(jnp.maximum(log_probability, 0))
