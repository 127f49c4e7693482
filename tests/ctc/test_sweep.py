"""CTC and its gradient on hard inputs, against a sum over all alignments and optax in float64."""

import functools
import itertools
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import optax
import pytest
from scipy.special import logsumexp

import gpulosses
from gpulosses._core.numerics import divide_or_zero
from tests.compare import assert_close, in_float64

INF, CASES, FRAMES, CLASSES, LENGTH = np.inf, 400, 5, 3, 3


def draw(with_infinities):
    """Scales from ties to certainty, repeats, and any amount of padding. Many have no alignment."""
    rng, shape = np.random.default_rng(0), (CASES, FRAMES, CLASSES)
    scale = rng.choice([0, 1e-3, 1, 10, 100, 1e4], (CASES, 1, 1))
    logits = np.round(16 * rng.normal(size=shape)) / 16 * scale + rng.choice(
        [0, 1e6], (CASES, 1, 1)
    )
    if with_infinities:
        is_infinite = rng.random(shape) < rng.choice([0, 0.3], (CASES, 1, 1))
        is_infinite[is_infinite.all(-1)] = False
        logits[is_infinite] = -INF
        logits[::16, 1, 2] = INF
    frame_pads = rng.random(shape[:2]) < rng.choice([0, 0, 0.3, 0.8], (CASES, 1))
    label_pads = np.arange(LENGTH) >= rng.integers(LENGTH + 1, size=(CASES, 1))
    return np.float32(logits), frame_pads, rng.integers(1, CLASSES, (CASES, LENGTH)), label_pads


@functools.cache
def alignments(frames, labels):
    paths = itertools.product(range(CLASSES), repeat=frames)
    spelled = [p for p in paths if tuple(c for c, _ in itertools.groupby(p) if c) == labels]
    return np.array(spelled, int).reshape(len(spelled), frames)


def by_enumeration(logits, frame_pads, labels, label_pads):
    x, gradient = np.float64(logits[~frame_pads]), np.zeros(logits.shape)
    x = np.where((x == INF).any(1, keepdims=True), np.where(x == INF, 0, -INF), x)
    log_p = x - logsumexp(x, 1, keepdims=True) if len(x) else x
    paths = alignments(len(x), tuple(labels[~label_pads]))
    scores = log_p[np.arange(len(x)), paths].sum(1)
    if not np.isfinite(scores).any():
        return INF, gradient
    total = logsumexp(scores)
    visits = np.tensordot(np.exp(scores - total), np.eye(CLASSES)[paths], 1)
    gradient[~frame_pads] = np.exp(log_p) - visits
    return -total, gradient


def with_gradients(loss, *args):
    losses, pullback = jax.vjp(loss, *args)
    return losses, *pullback(jax.numpy.ones_like(losses))


@pytest.mark.parametrize("options", [{"zero_infinity": True}, {"log_epsilon": -INF}])
def test_exact_loss(options):
    logits, *others = draw(with_infinities=True)
    truths = map(by_enumeration, logits, *others)
    true_losses, true_gradients = map(np.array, zip(*truths, strict=True))
    assert (true_losses == INF).sum() > 50 and (true_losses == 0).any()
    if "zero_infinity" in options:
        true_losses[true_losses == INF] = 0

    @jax.jit
    def step(logits, *others):
        return with_gradients(lambda x: gpulosses.ctc_loss(x, *others, **options), logits)

    losses, gradients = step(logits, *others)
    np.testing.assert_allclose(losses, true_losses, 1e-6, 1e-6)
    np.testing.assert_allclose(gradients, true_gradients, 0, 2e-5)


def test_finite_log_epsilon():
    """Each sequence has its own, and its derivative in it."""

    def step(module, logits, log_epsilon, *others):
        frame_pads, labels, label_pads = (x[None] for x in others)
        pads = frame_pads.astype(logits.dtype), label_pads.astype(logits.dtype)

        def loss(x, log_epsilon):
            return module.ctc_loss(x[None], pads[0], labels, pads[1], log_epsilon=log_epsilon)[0]

        return with_gradients(loss, logits, log_epsilon)

    logits, frame_pads, labels, label_pads = draw(with_infinities=False)
    labels[label_pads] = 0
    log_epsilon = np.resize(np.float32([-15, -20.5, -1e3, -1e5, -1e5]), CASES)
    args = logits, log_epsilon, frame_pads, labels, label_pads
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        truths = in_float64(jax.vmap(functools.partial(step, optax.losses)), *args)
    losses, *gradients = jax.jit(jax.vmap(functools.partial(step, gpulosses)))(*args)
    np.testing.assert_allclose(losses, np.maximum(truths[0], 0), 1e-6, 1e-6)
    for ours, truth in zip(gradients, truths[1:], strict=True):
        np.testing.assert_allclose(ours, truth, 0, 2e-5)


@pytest.mark.slow
def test_long_sequences():
    """In another process: under the tests' XLA flags, a scan's time grows as its length squared."""
    command = [sys.executable, "-c", f"import {__name__} as sweep; sweep.check_long_sequences()"]
    env = {**os.environ, "XLA_FLAGS": "", "JAX_DISABLE_MOST_OPTIMIZATIONS": "False"}
    subprocess.run(command, cwd=Path(__file__).parents[2], env=env, check=True)


def check_long_sequences():
    """In the last, the likely alignments run through states far below each frame's largest."""
    rng, frames = np.random.default_rng(0), 20_000
    logits = np.float32(rng.normal(size=(3, frames, 6)) * np.reshape([0, 3, 1], (3, 1, 1)))
    logits[2, : frames // 2, 2] += 1
    logits[2, frames // 2 :, 3] += 2
    others = np.zeros((3, frames)), np.tile([3, 1, 4, 1, 5, 2], (3, 1)), np.zeros((3, 6))

    def step(module, logits):
        return with_gradients(lambda x: module.ctc_loss(x, *others), logits)

    true_losses, true_gradients = in_float64(functools.partial(step, optax.losses), logits)
    losses, gradients = jax.jit(functools.partial(step, gpulosses))(logits)
    np.testing.assert_allclose(losses, true_losses, 3e-7)
    assert_close(list(gradients), list(true_gradients), 1e-4)

    # A GPU's division can be off in one direction, frame after frame.
    jax.clear_caches()
    with mock.patch(
        "gpulosses._ctc.alignments.divide_or_zero", lambda x, y: divide_or_zero(x, y) * (1 + 2**-23)
    ):
        _, gradients = jax.jit(functools.partial(step, gpulosses))(logits)
    assert_close(list(gradients), list(true_gradients), 1e-4)
