"""Sliced ISL as a careful user would write it, in the forms that compilers do best on.

Each form runs in JAX and in PyTorch, with `xp` standing for `jax.numpy` or `torch`.
"""

import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.case import Contender

_BLOCK = 64


def contenders(histogram: str, temperature: float | None) -> list[Contender]:
    def loss(function: Any, form: str) -> Any:
        return functools.partial(function, form=form, histogram=histogram, temperature=temperature)

    return [
        Contender("jax.jit, stacked bins", "jax", loss(_jax_loss, "stacked")),
        Contender("jax.jit, separate bins", "jax", loss(_jax_loss, "separate")),
        Contender("jax.jit, in blocks", "jax", loss(_blocked_jax_loss, "stacked")),
        Contender("torch.compile, stacked bins", "torch", _TorchLoss(loss(_loss, "stacked"))),
        Contender("torch.compile, separate bins", "torch", _TorchLoss(loss(_loss, "separate"))),
    ]


class _TorchLoss:
    """Imports torch only in the process that runs it."""

    def __init__(self, loss: Any) -> None:
        self._loss = loss

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._loss, self._torch = state["_loss"], importlib.import_module("torch")

    def __call__(self, *inputs: Any) -> Any:
        return self._loss(self._torch, self._torch.sigmoid, self._torch.detach, *inputs)


def _jax_loss(*inputs: Any, **options: Any) -> Any:
    return _loss(jnp, jax.nn.sigmoid, jax.lax.stop_gradient, *inputs, **options)


def _blocked_jax_loss(fake: Any, real: Any, directions: Any, **options: Any) -> Any:
    def block(directions: Any) -> Any:
        return _jax_loss(fake, real, directions, **options)

    size = max(s for s in range(1, _BLOCK + 1) if len(directions) % s == 0)
    return jax.lax.map(jax.checkpoint(block), directions.reshape(-1, size, real.shape[1])).mean()


def _loss(
    xp: Any,
    sigmoid: Any,
    detach: Any,
    fake: Any,
    real: Any,
    directions: Any,
    *,
    form: str,
    histogram: str,
    temperature: Any,
) -> Any:
    gaps = xp.einsum("nkd,ld->kln", real[:, None] - fake, directions)
    if temperature is None:
        logs = xp.log(xp.where(gaps == 0, 1.0, xp.abs(gaps)))
        temperature = detach(0.1 * xp.exp(logs.sum((0, 2)) / (gaps != 0).sum((0, 2))))[:, None]
    below = sigmoid(gaps / temperature)
    sums = _BIN_SUMS[histogram, form](xp, below)
    return ((sums / sums.sum(0) - 1 / len(sums)) ** 2).sum(0).mean()


def _exact_stacked(xp: Any, below: Any) -> Any:
    zero = xp.zeros_like(below[:1])
    law = zero + 1
    for p in below:
        law = xp.concatenate([law * (1 - p), zero]) + xp.concatenate([zero, law * p])
    return law.sum(2)


def _exact_separate(xp: Any, below: Any) -> Any:
    law = [1]
    for p in below:
        law = [stay * (1 - p) + rise * p for stay, rise in zip([*law, 0], [0, *law], strict=True)]
    return xp.stack([weights.sum(1) for weights in law])


def _rbf_stacked(xp: Any, below: Any) -> Any:
    bins = xp.cumsum(xp.ones_like(xp.concatenate([below[:, :1, :1], below[:1, :1, :1]])), 0) - 1
    return xp.exp(-50 * (below.sum(0) - bins) ** 2).sum(2)


def _rbf_separate(xp: Any, below: Any) -> Any:
    ranks = below.sum(0)
    return xp.stack([xp.exp(-50 * (ranks - j) ** 2).sum(1) for j in range(len(below) + 1)])


_BIN_SUMS = {
    ("exact", "stacked"): _exact_stacked,
    ("exact", "separate"): _exact_separate,
    ("rbf", "stacked"): _rbf_stacked,
    ("rbf", "separate"): _rbf_separate,
}
