"""The law of a count of independent events, unrolled into elementwise arithmetic.

A kernel runs this on registers and XLA on whole arrays. The law is the coefficients of the product
of the polynomials `fails + happens · t`, multiplied as a tree, which takes half the work of a
chain. Every term is positive, so even the rarest count keeps its relative precision. `lax` is used
directly because it traces much faster than `jnp`.
"""

import dataclasses
from collections.abc import Sequence

from jax import lax
from jaxtyping import Array

Terms = Sequence[Array]


@dataclasses.dataclass(frozen=True)
class Tree:
    law: Terms
    halves: tuple["Tree", "Tree"] | None = None

    @staticmethod
    def of(happens: Terms, fails: Terms) -> "Tree":
        if len(happens) == 1:
            return Tree([fails[0], happens[0]])
        middle = len(happens) // 2
        left = Tree.of(happens[:middle], fails[:middle])
        right = Tree.of(happens[middle:], fails[middle:])
        law = []
        for count in range(len(happens) + 1):
            splits = [i for i in range(len(left.law)) if 0 <= count - i < len(right.law)]
            law.append(dot([left.law[i] for i in splits], [right.law[count - i] for i in splits]))
        return Tree(law, (left, right))

    def leave_one_out(self, per_count: Terms) -> Terms:
        """For each event, the mean of `per_count` at the count of all the other events.

        On the way down, each half averages the values over the law of its sibling.
        """
        if self.halves is None:
            return per_count
        means = []
        for half, sibling in (self.halves, self.halves[::-1]):
            windows = (per_count[i : i + len(sibling.law)] for i in range(len(half.law) - 1))
            means += half.leave_one_out([dot(window, sibling.law) for window in windows])
        return means


def dot(xs: Terms, ys: Terms) -> Array:
    """A chain, so that each term after the first is one fused multiply-add."""
    total = lax.mul(xs[0], ys[0])
    for x, y in zip(xs[1:], ys[1:], strict=True):
        total = lax.add(lax.mul(x, y), total)
    return total
