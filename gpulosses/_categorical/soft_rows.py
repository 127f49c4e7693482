"""The softmax cross-entropy of rows of soft labels: its definition, and its fast forms.

As in `row_sums`, y is a label, s is its logit less the largest, and e is `exp(s)`.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from gpulosses._categorical.row_sums import LOW_ODDS, NUM_TERMS, RowSums, is_near_top
from gpulosses._categorical.softmax import Logits, PerRow, expectation, shift_error, softmax
from gpulosses._core.arguments import static_shape
from gpulosses._core.autodiff import add_up, partial_jvp, perturbed, with_derivatives_of
from gpulosses._core.compat import block_cse, custom_jvp, materialize
from gpulosses._core.numerics import row_sum
from gpulosses._core.sharding import broadcast_like, row_template, sharded_with

# Up to here, XLA on a GPU can hold a row in registers while it takes several sums in turn.
_MAX_SHORT_ROW = 4096
# With more axes, finding the tiles for that kernel takes XLA up to a minute.
_MAX_SHORT_RANK = 3
# That kernel saves launches, but on many rows XLA can pick tiles that make it several times slower.
_MAX_FEW_ROWS, _MAX_FEW_ENTRIES = 2**12, 2**22


@dataclasses.dataclass(frozen=True)
class SoftLabelLoss:
    """A function of logits x, labels y and, for PolyLoss, one `epsilon` or each row's.

    Those come in their compute dtype. The attributes are the dtypes that the user gave.
    """

    logits_dtype: jnp.dtype
    labels_dtype: jnp.dtype

    @staticmethod
    def of(logits: ArrayLike, labels: ArrayLike) -> "SoftLabelLoss":
        return SoftLabelLoss(jnp.asarray(logits).dtype, jnp.asarray(labels).dtype)

    def __call__(self, x: Logits, y: Logits, *epsilon: PerRow) -> PerRow:
        losses = custom_jvp(lambda *arrays: self.evaluate(*arrays)[0])
        losses.defjvp(self._jvp, symbolic_zeros=True)
        x, y = (sharded_with(z, *epsilon) for z in (x, y))
        return losses(x, y, *(broadcast_like(z, row_template(x)) for z in epsilon))

    def reference(self, x: Logits, y: Logits, epsilon: PerRow | None = None) -> PerRow:
        """The definition, which gives every derivative but the first in the logits."""
        distribution = softmax(x)
        scores = distribution.log_p
        if epsilon is not None:
            scores -= epsilon[..., None] * distribution.one_minus_p
        return 0 - expectation(y, scores, self.labels_dtype)

    def evaluate(self, x: Logits, y: Logits, *epsilon: PerRow) -> tuple[PerRow, Logits]:
        """The losses and their gradient."""
        *rows, length = static_shape(x)
        is_few = math.prod(rows) <= _MAX_FEW_ROWS and math.prod(rows) * length <= _MAX_FEW_ENTRIES
        is_short = is_few and length <= _MAX_SHORT_ROW and x.ndim <= _MAX_SHORT_RANK
        form = self._in_two_passes if is_short else self._in_three_passes
        losses, gradient = form(x, y, epsilon[0][..., None] if epsilon else None)
        return losses[..., 0], gradient

    def on_row(self, x: Logits, y: Logits, epsilon: Array | None = None) -> tuple[Array, Logits]:
        """The loss and its gradient, for a kernel that holds the row in registers."""
        s, e = self._shift(x, _max(x))
        sums = RowSums.of(*map(row_sum, RowSums.terms(y, s, e)))
        return sums.loss(epsilon), sums.gradient(epsilon).at(y, e)

    def _in_two_passes(self, x: Logits, y: Logits, epsilon: Array | None) -> tuple[Array, Logits]:
        """One for the losses and one for the gradient, which must share nothing."""

        def softmax_terms(x: Logits, y: Logits) -> tuple[RowSums, Logits, Logits, Logits]:
            """The sums, e, p, and the odds against the top class if they are low."""
            # XLA fuses a reduction with what follows only if it next meets its own operand.
            s, e = self._shift(x, jnp.maximum(x, _max(x)))
            exps, other_exps, *rest = map(row_sum, RowSums.terms(y, s, e))
            p = e * (1 / exps)
            return RowSums.of(exps, other_exps, *rest), e, p, other_exps

        sums, _, p, odds = softmax_terms(x, y)
        losses, likely = sums.loss(None), 1 / (1 + LOW_ODDS)
        if epsilon is not None:
            losses += row_sum(y * (epsilon * jnp.where(p > likely, odds * p, 1 - p)))
        y = block_cse(y)
        _, e, p, odds = softmax_terms(block_cse(x), y)
        y = y if epsilon is None else y * (1 + epsilon * p)
        at_top = (row_sum(jnp.where(is_near_top(e), 0, y)) - y * odds) * p
        return losses, jnp.where(p > likely, at_top, p * row_sum(y) - y)

    def _in_three_passes(self, x: Logits, y: Logits, epsilon: Array | None) -> tuple[Array, Logits]:
        """One for the largest logit, one for the sums and one for the gradient."""
        top, columns = _max(x), []
        for index in range(NUM_TERMS):
            columns.append(row_sum(RowSums.terms(y, *self._shift(x, top))[index]))
            x = block_cse(x)  # XLA would write to memory whatever two sums share.
        sums = RowSums.of(*columns)
        # Otherwise XLA repeats each row's division for every class.
        gradient = materialize(sums.gradient(epsilon))
        return sums.loss(epsilon), gradient.at(y, self._shift(x, top)[1])

    def _shift(self, x: Logits, top: Array) -> tuple[Logits, Logits]:
        """s and e. Logits of inf tie for the top, and a row with no possible class is NaN."""
        is_top = (x == top) & (x > -jnp.inf)
        s = jnp.where(is_top, 0, x) - jnp.where(is_top, 0, top)
        e = jnp.exp(s)
        # The difference of two half-precision logits loses far less than they did in rounding.
        is_half = self.logits_dtype in (jnp.bfloat16, jnp.float16) and x.dtype == jnp.float32
        return s, e if is_half else e * (1 + shift_error(x, top))

    def _by_autodiff(self, x: Logits, *others: Array) -> tuple[PerRow, Logits]:
        losses, pullback = jax.vjp(lambda x: self.reference(x, *others), x)
        return losses, pullback(jnp.ones_like(losses))[0]

    def _jvp(self, primals: Any, tangents: Any) -> tuple[PerRow, PerRow]:
        losses, gradient = with_derivatives_of(self._by_autodiff, self.evaluate)(*primals)
        others = perturbed(tangents)
        changes = [jnp.sum(gradient * others.pop(0), axis=-1)] if 0 in others else []
        if others:
            changes.append(partial_jvp(self.reference, primals, others))
        return losses, add_up(changes)


def _max(x: Logits) -> Array:
    return jnp.max(x, axis=-1, keepdims=True, initial=-jnp.inf)
