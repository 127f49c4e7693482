"""The dice losses and their gradient in every argument, against the textbook formulas in mpmath."""

import functools

import jax
import mpmath
import numpy as np
import pytest

import gpulosses
from tests.kernels import on_gpu

INF, CASES, PIXELS = np.inf, 32, 3
# Stands for an infinite logit or option. Its effect is far below float32's smallest number.
HUGE_LOGIT, HUGE_OPTION = 400, mpmath.mpf(10) ** 100


def draw(classes, are_logits):
    """One example a case: predictions, targets, `smooth`, `alpha`, `beta` and class weights."""
    rng, shape = np.random.default_rng(classes), (CASES, 1, PIXELS, classes)

    def choice(*values):
        return rng.choice(values, (CASES, 1, 1, 1))

    hard = np.eye(max(classes, 2))[rng.integers(max(classes, 2), size=shape[:-1])][..., :classes]
    y = np.where(choice(0, 0, 1), rng.random(shape), hard * choice(0, 1, 1, 1))
    scale, fit = choice(0, 1e-3, 1, 3, 8), choice(0, 0, 9, -9) * (2 * hard - 1)
    x = scale * rng.normal(size=shape) + fit
    x[3::4] += -15 if classes == 1 else 1e4
    x[::8, 0, 0, 0], x[1::8, 0, 1, 0] = -INF, INF
    if not are_logits:
        weights = np.where(choice(0, 0, 1), hard, rng.random(shape))
        x = weights / weights.sum(-1, keepdims=True) if classes > 1 else weights
    smooth = rng.choice([0, 0, 1e-20, 1e-5, 1, 1e20, INF], CASES)
    alpha, beta = rng.choice([0, 1e-8, 0.3, 0.5, 1, 1e8], (2, CASES))
    alpha[2::16], smooth[2::16] = INF, 1
    class_weights = rng.choice([0, 0.5, 1, 1e4], (CASES, classes))
    return [np.float32(a) for a in (x, y, smooth, alpha, beta, class_weights)]


def probabilities(x):
    exps = np.vectorize(lambda x: mpmath.exp(x), "O")(x)
    return exps / (1 + exps if x.shape[-1] == 1 else exps.sum(-1, keepdims=True))


def tversky(p, y, smooth, alpha, beta, class_weights, squared):
    tp = (p * y).sum(1)
    fp, fn = p.sum(1) - tp, y.sum(1) - tp
    if squared:
        fp, fn = (np.where(side, (p - y) ** 2, 0).sum(1) for side in (p > y, p < y))
    totals = tp + fp * alpha + fn * beta + smooth
    losses = [1 - a / b if b else 0 for a, b in zip((tp + smooth)[0], totals[0], strict=True)]
    return np.mean(class_weights * np.array(losses, object))


def binary(p, y, smooth, squared):
    power = 2 if squared else 1
    total = (p**power).sum() + (y**power).sum() + 2 * smooth
    return 1 - 2 * ((p * y).sum() + smooth) / total if total else 0


def generalized(p, y, smooth):
    sizes = y.sum((0, 1))
    present = [n for n in sizes if n > 1e-3] or [max(sizes)]
    weights = np.array([1 / ((n if n > 1e-3 else min(present)) ** 2 + 1e-7) for n in sizes])
    return tversky(p, y, smooth, 0.5, 0.5, weights / weights.mean(), squared=False)


def exactly(formula, are_logits, args):
    """The value, and the gradient by differences."""

    def number(x, huge):
        return mpmath.mpf(float(x)) if np.isfinite(x) else int(np.sign(x)) * mpmath.mpf(huge)

    def link(x):
        return probabilities(x) if are_logits else x

    x, *others = (
        np.vectorize(number, "O")(a, HUGE_OPTION if i else HUGE_LOGIT) for i, a in enumerate(args)
    )
    p, step, gradients = link(x), mpmath.mpf(2) ** -800, []
    value = formula(p, *(a[()] for a in others))
    for array in x, *others:
        gradients.append(np.zeros(array.shape))
        for index in np.ndindex(array.shape):
            array[index] += step
            moved = formula(link(x) if array is x else p, *(a[()] for a in others))
            gradients[-1][index] = (moved - value) / step
            array[index] -= step
    return float(value), gradients


def check(loss, formula, cases, are_logits=True):
    positions = tuple(range(len(cases)))
    step = jax.jit(jax.vmap(jax.value_and_grad(lambda *args: loss(*args).sum(), positions)))
    values, gradients = jax.device_get(step(*cases))
    for case, args in enumerate(zip(*cases, strict=True)):
        with mpmath.workprec(1800):
            value, truths = exactly(formula, are_logits, args)
        np.testing.assert_allclose(values[case], value, 2e-5, 1e-30, err_msg=f"{args}")
        for i, truth in enumerate(truths):
            ours, size = gradients[i][case], np.abs(truth).max()
            assert not np.isnan(ours).any(), args
            # Where a derivative is a difference of terms, its error is relative to those.
            cancels = i == 1 or (i == 0 and args[0].shape[-1] > 1)
            tolerance = 1e-4 * size + 1e-6 * value * cancels + 1e-30
            if size < 1e37:  # With `smooth=0` and nothing to count, the loss jumps.
                np.testing.assert_allclose(ours, truth, 0, tolerance, err_msg=f"{i} {args}")


@pytest.mark.parametrize(
    ("classes", "are_logits", "squared", "backend"),
    [
        (3, True, False, "xla"),
        (3, True, True, "xla"),
        (2, False, False, "xla"),
        (1, False, True, "xla"),
        (3, True, False, "mosaic"),
        pytest.param(3, True, True, "mosaic", marks=on_gpu),
    ],
    indirect=["backend"],
)
def test_dice_loss(classes, are_logits, squared, backend):
    def loss(x, y, *options):
        named = dict(zip(["smooth", "alpha", "beta", "class_weights"], options, strict=True))
        named |= {"apply_softmax": are_logits, "squared": squared, "implementation": backend}
        return gpulosses.dice_loss(x, y, **named)

    check(loss, functools.partial(tversky, squared=squared), draw(classes, are_logits), are_logits)


def test_dice_loss_in_two_kernels(mosaic, two_passes):
    test_dice_loss(3, True, False, mosaic)


@pytest.mark.parametrize("squared", [False, True])
def test_binary_dice_loss(squared):
    def loss(x, y, smooth):
        return gpulosses.binary_dice_loss(x, y, smooth=smooth, squared=squared)

    check(loss, functools.partial(binary, squared=squared), draw(1, True)[:3])


def test_generalized_dice_loss():
    def loss(x, y, smooth):
        return gpulosses.multiclass_generalized_dice_loss(x, y, smooth=smooth)

    check(loss, generalized, draw(3, True)[:3])
