"""The mean CTC loss of sequences with no padding, named by batch, frames, classes and labels."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

import gpulosses
from benchmarks.case import OURS, Case, Contender, Point
from benchmarks.floor import Work

TITLE = "CTC"
_BATCH = 32
# Frames, classes and labels: of characters, of word pieces, and of a long transcript.
_SIZES = (8, 32, 2), (500, 32, 100), (5000, 32, 100), (500, 1024, 100), (3000, 32, 700)


def cases(quick: bool) -> list[Case]:
    return [_case(*size) for size in _SIZES[: 1 if quick else None]]


def _case(frames: int, classes: int, length: int) -> Case:
    # Over thousands of frames, the peers' float32 gradients are several per cent from float64's.
    peer = functools.partial(Contender, is_rough=frames > 1000)
    contenders = (
        Contender(OURS, "jax", functools.partial(_in_jax, gpulosses.ctc_loss), is_peer=False),
        peer("optax", "jax", functools.partial(_in_jax, optax.losses.ctc_loss)),
        peer("torch", "torch", _in_torch, library="torch"),
    )
    states = _BATCH * frames * (2 * length + 1)
    return Case(
        f"ctc {_BATCH}x{frames}x{classes}x{length}",
        functools.partial(_inputs, frames, classes, length),
        contenders,
        # Two exponentials and a logarithm for each state, in each direction.
        Work(memory_bytes=8 * _BATCH * frames * classes, special_functions=6 * states),
        tolerance=0.01,
        point=Point(f"CTC, {_BATCH} sequences of {classes:,} classes", "Frames", frames),
    )


def _inputs(frames: int, classes: int, length: int) -> tuple[np.ndarray, ...]:
    rng = np.random.default_rng(0)
    logits = rng.standard_normal((_BATCH, frames, classes), np.float32)
    return logits, rng.integers(1, classes, (_BATCH, length))


def _in_jax(loss: Any, logits: Any, labels: Any) -> Any:
    return loss(logits, jnp.zeros(logits.shape[:2]), labels, jnp.zeros(labels.shape)).mean()


def _in_torch(torch: Any, logits: Any, labels: Any) -> Any:
    lengths = [logits.shape[1]] * _BATCH, [labels.shape[1]] * _BATCH
    log_p = logits.log_softmax(-1).transpose(0, 1)
    return torch.nn.functional.ctc_loss(log_p, labels, *lengths, reduction="none").mean()
