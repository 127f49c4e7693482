"""CTC against optax's recursion in float64, and against a sum over every alignment."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gpulosses
from tests import kernels
from tests.compare import assert_close, in_float64


@pytest.mark.slow
def test_every_result_and_gradient_matches_optax(backend):
    """The frames are no multiple of a GPU loop's length, and one sequence has no label."""
    rng = np.random.default_rng(0)
    logits, labels = rng.normal(size=(4, 19, 4)).astype(np.float32), rng.choice([0, 1, 3], (4, 5))
    frame_pads, label_pads = rng.random((4, 19)) < 0.2, np.arange(5) >= np.c_[[5, 3, 1, 0]]
    labels[label_pads] = 2  # Ours reads padding as blanks, in the states beyond the end.

    def results(module, logits, log_epsilon, labels):
        def total(logits, log_epsilon):
            pads = frame_pads.astype(logits.dtype), label_pads.astype(logits.dtype)
            options = {"implementation": backend} if module is gpulosses else {}
            losses, *states = module.ctc_loss_with_forward_probs(
                logits, pads[0], labels, pads[1], blank_id=2, log_epsilon=log_epsilon, **options
            )
            probabilities = [jnp.exp(x) for x in states]
            return losses.sum() + sum(x.sum() for x in probabilities), (losses, probabilities)

        return jax.grad(total, (0, 1), has_aux=True)(logits, log_epsilon)

    ours, theirs = (functools.partial(results, module) for module in (gpulosses, optax.losses))
    for log_epsilon in np.float32([-1e5, -3]):
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            truth = in_float64(theirs, logits, log_epsilon, labels)
        assert_close(jax.jit(ours)(logits, log_epsilon, labels), truth, 1e-5)


def test_sum_over_every_alignment():
    logits = np.random.default_rng(0).normal(size=(5, 3))
    p = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    total = sum(
        p[range(5), path].prod()
        for path in itertools.product(range(3), repeat=5)
        if [label for label, _ in itertools.groupby(path) if label] == [1, 1, 2]
    )
    args = logits[None], np.zeros((1, 5)), np.array([[1, 1, 2]]), np.zeros((1, 3))
    assert_close(gpulosses.ctc_loss(*args, log_epsilon=-np.inf)[0], -np.log(total), 1e-6)


def test_states_that_cannot_be_reached():
    def loss(logits, labels, **options):
        pads = np.zeros((1, len(logits))), np.zeros((1, 2))
        return gpulosses.ctc_loss(logits[None], pads[0], labels[None], pads[1], **options)[0]

    logits, labels = np.random.default_rng(0).normal(size=(4, 3)), np.array([1, 2])
    low, lowest = logits.copy(), logits.copy()
    low[:2, 0], lowest[:2, 0] = -1e9, np.finfo(np.float32).min
    step = jax.jit(jax.value_and_grad(loss))
    assert_close(step(lowest, labels), step(low, labels), 1e-6)
    assert step(logits[:1], labels, log_epsilon=-np.inf)[0] == np.inf


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_bad_values_give_nan_unless_masked(zero_infinity):
    """No sequence has an alignment. The last two are a masked one and a clean one."""
    logits, labels = np.zeros((8, 2, 3), np.float32), np.ones((8, 2), int)
    frame_pads, label_pads = np.zeros((2, 8, 2))
    frame_pads[0], frame_pads[1, 1], label_pads[2, 1], label_pads[3, 1] = -1, np.nan, -1, np.nan
    logits[4, 0, 2], labels[5, 0], frame_pads[6], label_pads[6] = np.nan, 3, np.nan, -1
    options = {"where": np.arange(8) != 6, "zero_infinity": zero_infinity}

    def total(logits):
        losses = gpulosses.ctc_loss(logits, frame_pads, labels, label_pads, **options)
        return losses.sum(), losses

    gradient, losses = jax.device_get(jax.jit(jax.grad(total, has_aux=True))(logits))
    assert np.isnan(losses[:6]).all() and np.isnan(gradient[:6]).all()
    assert losses[6] == 0 and not gradient[6].any()
    assert (losses[7] == 0) == (not gradient[7].any()) == zero_infinity


@kernels.on_gpu
@pytest.mark.parametrize("shape", [(500, 1024, 100), (5000, 32, 100), (4500, 9, 2047)], ids=str)
def test_the_kernel_at_real_sizes(shape):
    (frames, classes, length), rng = shape, np.random.default_rng(0)
    logits = rng.standard_normal((3, frames, classes), np.float32)
    frame_pads = np.arange(frames) >= np.c_[[frames, frames - 7, frames // 2]]
    label_pads = np.arange(length) >= np.c_[[length, 1, length // 3]]
    args = logits, frame_pads, rng.integers(classes - 1, size=(3, length)), label_pads

    def step(implementation):
        options = {"blank_id": classes - 1, "reduction": "sum", "implementation": implementation}
        return jax.value_and_grad(lambda *args: gpulosses.ctc_loss(*args, **options))

    assert_close(jax.jit(step("mosaic"))(*args), in_float64(step("xla"), *args), 1e-4)
