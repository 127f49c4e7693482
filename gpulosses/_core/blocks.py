"""Splits a batch of any shape into equal blocks, and joins their results."""

import itertools
import math
import operator

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from gpulosses._core.arguments import static_shape
from gpulosses._core.numerics import ceil_div


class BatchBlocks:
    """Assigns the examples to blocks round-robin, along each of their axes.

    However the batch is sharded, each device then has its part of every block.
    """

    def __init__(self, template: Array, max_size: int, multiple: int = 1) -> None:
        """With one axis of examples, a block can be padded to a `multiple`."""
        max_size = multiple * ceil_div(max_size, multiple)
        shape, sizes = template.shape, list(static_shape(template))
        while (total := math.prod(sizes)) > max_size:
            longest = max(sizes)
            sizes[sizes.index(longest)] = max(ceil_div(longest, 2), max_size // (total // longest))
        self._shape = shape
        self._counts = [ceil_div(length, size) for length, size in zip(shape, sizes, strict=True)]
        lengths = map(_block_length, shape, self._counts, sizes)
        self._sizes = [multiple * ceil_div(length, multiple) for length in lengths]

    @property
    def is_single(self) -> bool:
        return all(isinstance(count, int) and count == 1 for count in self._counts)

    def split(self, x: Array) -> Array:
        """To `(blocks, *examples, ...)`, padded with zeros."""
        rank, pairs = len(self._shape), list(zip(self._sizes, self._counts, strict=True))
        rest = x.shape[rank:]
        padded = (*map(math.prod, pairs), *rest)
        padding = [(0, new - old, 0) for new, old in zip(padded, x.shape, strict=True)]
        x = lax.pad(x, jnp.zeros((), x.dtype), padding)
        x = x.reshape((*itertools.chain(*pairs), *rest))
        x = jnp.moveaxis(x, range(1, 2 * rank, 2), range(rank))
        return x.reshape(math.prod(self._counts), *self._sizes, *rest)

    def join(self, x: Array) -> Array:
        rank = len(self._shape)
        rest = x.shape[1 + rank :]
        x = x.reshape((*self._counts, *self._sizes, *rest))
        x = jnp.moveaxis(x, range(rank), range(1, 2 * rank, 2))
        padded = x.reshape((*map(operator.mul, self._sizes, self._counts), *rest))
        return padded[tuple(map(slice, self._shape))]


def _block_length(length: int, count: int, max_size: int) -> int:
    if jax.export.is_symbolic_dim(length):
        return ceil_div(length, count)  # pyright: ignore[reportArgumentType]
    multiple = 8 if max_size >= 256 and count > 1 else 1  # Tensor cores work in multiples of 8.
    return min(max_size, multiple * ceil_div(length, multiple * count))
