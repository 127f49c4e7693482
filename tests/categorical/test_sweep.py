"""Each loss over a class axis against mpmath, at all sizes and at the ends of its options."""

import dataclasses
import functools

import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest

import gpulosses as g
from gpulosses._categorical import soft_rows
from tests.sweep import INFINITY, LIMITS, SIZE, Sweep, check, pick, scale, vector

INF = np.inf


def logits(rng):
    return vector(rng, scale(rng), -INF, -INF, INF, -1e9, -120) + pick(rng, 0, 0, 0, scale(rng))


def label(rng):
    return rng.integers(SIZE)


def distribution(rng):
    weights = np.abs(vector(rng, 1, 1e-30, 1e-8))
    return weights / weights.sum() if weights.any() else np.eye(SIZE)[label(rng)]


def factors(rng):
    return np.abs(vector(rng, pick(rng, 1, 1e-3, 1e3)))


def logarithms(rng, p):
    """Far from `log p`, near it, or equal to it."""
    with np.errstate(divide="ignore"):
        far = -np.abs(vector(rng, scale(rng), INF, 1e9))
        return pick(rng, far, np.log(p) + vector(rng, pick(rng, 0, 1e-4, 1)))


def kl_inputs(rng, size=1):
    p = distribution(rng) * size
    return logarithms(rng, p), p


def log_kl_inputs(rng):
    log_q, p = kl_inputs(rng)
    return log_q, np.minimum(logarithms(rng, p), 0)


def lse(x):
    return max(x) + mp.log(sum(mp.exp(entry - max(x)) for entry in x))


def cross_entropy(x, y, w=1):
    return -(x - lse(x)) * y * w


def poly(x, y, epsilon):
    nll = -(x - lse(x))
    return [*(nll * y), *(y * [1 - mp.exp(-entry) for entry in nll] * epsilon)]


def integer(x, index, smoothing, z_loss):
    total = lse(x)
    nll = -(x - total)
    return [nll[index], -smoothing * nll[index], *(nll * smoothing / SIZE), z_loss * total**2]


def focal(x, index, gamma):
    nll = lse(x) - x[index]
    return [(-mp.expm1(-nll)) ** gamma * nll if nll else nll]


def kl(log_q, p):
    return [*(entry * mp.log(abs(entry)) if entry else 0 for entry in p), *(-p * log_q), *p, *-p]


def log_kl(log_q, log_p):
    if any((log_q == -INFINITY) & (log_p > -INFINITY)):
        return [INFINITY]  # However small p is.
    p = np.array([mp.exp(entry) for entry in log_p])
    return [*(p * (log_p - log_q)), *p, *-p]


def hinge(x, index, margin):
    return [max(0, margin + max(np.delete(x, index)) - x[index])]


def sparsemax(x, index):
    x = x - max(x)
    threshold = max((sum(sorted(x)[-k:]) - 1) / k for k in range(1, SIZE + 1))
    p = np.maximum(x - threshold, 0)
    return [p @ x - x[index] + (1 - p @ p) / 2]


def clamped(p, y, log_floor):
    """The gradient in p is by design not the value's, so `floored` leaves it unchecked there."""
    return -y * [max(mp.log(entry), log_floor) if entry > 0 else log_floor for entry in p]


def floored(p, y, log_floor):
    return {0: np.where((p < 1e-12) | (np.log(p) < log_floor), INF, 0)}


def at_zero_targets(log_q, p):
    return {1: np.where(p == 0, INF, 0)}


def underflow(x, *others):
    """A probability that is flushed to 0 may have had large factors."""
    factor = np.prod([max(np.abs(other).max(), 1) for other in others])
    return {0: factor * float(LIMITS.tiny / LIMITS.eps)}


SWEEPS = [
    Sweep(
        "softmax_cross_entropy",
        lambda x, y, w, **named: g.softmax_cross_entropy(x, y, class_weights=w, **named),
        lambda rng: (logits(rng), distribution(rng), factors(rng)),
        cross_entropy,
        underflow,
    ),
    Sweep(
        "ranking_softmax_loss",
        lambda x, y, w: g.ranking_softmax_loss(x, y, weights=w),
        lambda rng: (logits(rng), factors(rng), factors(rng)),
        cross_entropy,
        underflow,
    ),
    Sweep(
        "poly_loss_cross_entropy",
        lambda x, y, epsilon, **options: g.poly_loss_cross_entropy(
            x, y, epsilon=epsilon, **options
        ),
        lambda rng: (logits(rng), distribution(rng), pick(rng, -1.0, 0.0, 2.0, scale(rng))),
        poly,
        underflow,
    ),
    Sweep(
        "softmax_cross_entropy_with_integer_labels",
        lambda x, index, smoothing, z_loss, **named: g.softmax_cross_entropy_with_integer_labels(
            x, index, label_smoothing=smoothing, z_loss=z_loss, **named
        ),
        lambda rng: (
            *(logits(rng), label(rng)),
            *(pick(rng, 0.0, 1e-30, 0.1, 1.0), pick(rng, 0.0, 1e-30, 1e-4, 1.0)),
        ),
        integer,
        lambda x, *_: {3: np.abs(x.max()) + 1},  # The logsumexp is a sum that can cancel.
    ),
    Sweep(
        "softmax_focal_loss",
        lambda x, index, gamma, **named: g.softmax_focal_loss(x, index, gamma=gamma, **named),
        lambda rng: (logits(rng), label(rng), pick(rng, 0.0, 1e-30, 0.5, 1.0, 2.0, 5.0)),
        focal,
    ),
    Sweep(
        "nll_loss",
        lambda x, index, w: g.nll_loss(x, index, class_weights=w),
        lambda rng: (-np.abs(vector(rng, scale(rng), INF)), label(rng), factors(rng) + 1e-3),
        lambda x, index, w: [-x[index] * w[index]],
    ),
    Sweep(
        "cross_entropy",
        lambda p, y, log_floor: g.cross_entropy(p, y, log_floor=log_floor),
        lambda rng: (distribution(rng), distribution(rng), -pick(rng, 100.0, INF, scale(rng))),
        clamped,
        floored,
    ),
    Sweep(
        "smooth_labels",
        lambda y, alpha, index: g.smooth_labels(y, alpha)[index],
        lambda rng: (distribution(rng), pick(rng, 0.0, 1e-30, 0.1, 1.0), label(rng)),
        lambda y, alpha, index: [y[index], -alpha * y[index], alpha / SIZE],
    ),
    Sweep("kl_divergence", g.kl_divergence, kl_inputs, kl, at_zero_targets),
    Sweep(
        "generalized_kl_divergence",
        g.generalized_kl_divergence,
        lambda rng: kl_inputs(rng, max(scale(rng), 1e-6)),
        lambda log_q, p: [*kl(log_q, p), *-p, *map(mp.exp, log_q)],
        lambda log_q, p: at_zero_targets(log_q, p) | {0: p * np.abs(np.log(p + (p == 0)))},
    ),
    Sweep(
        "kl_divergence_with_log_targets", g.kl_divergence_with_log_targets, log_kl_inputs, log_kl
    ),
    Sweep(
        "make_fenchel_young_loss",
        g.make_fenchel_young_loss(lambda x: x.max()),
        lambda rng: (vector(rng, scale(rng), -INF, -1e9), distribution(rng)),
        lambda x, y: [max(x), *(-x * y)],
    ),
    Sweep(
        "multiclass_hinge_loss",
        g.multiclass_hinge_loss,
        lambda rng: (logits(rng), label(rng)),
        lambda x, index: hinge(x, index, 1),
        lambda *_: {"value": 1},
    ),
    Sweep(
        "multiclass_perceptron_loss",
        g.multiclass_perceptron_loss,
        lambda rng: (logits(rng), label(rng)),
        lambda x, index: hinge(x, index, 0),
    ),
    Sweep(
        "multiclass_sparsemax_loss",
        g.multiclass_sparsemax_loss,
        lambda rng: (logits(rng), label(rng)),
        sparsemax,
        lambda *_: {"value": 0.1, 0: 0.1},
    ),
]


@pytest.mark.parametrize("sweep", SWEEPS, ids=str)
def test_within_16_ulp(sweep):
    check(sweep)


@pytest.mark.parametrize(
    "name",
    [
        "softmax_cross_entropy",
        "softmax_cross_entropy_with_integer_labels",
        "poly_loss_cross_entropy",
    ],
)
def test_kernels_within_16_ulp(name, mosaic):
    [sweep] = [sweep for sweep in SWEEPS if sweep.name == name]
    check(dataclasses.replace(sweep, loss=functools.partial(sweep.loss, implementation=mosaic)))


def lengthened(x, fill):
    return jnp.pad(x, (0, soft_rows._MAX_SHORT_ROW), constant_values=fill)


def test_long_rows_within_16_ulp():
    """They have a form of their own. PolyLoss takes all of it."""
    [short] = [sweep for sweep in SWEEPS if sweep.name == "poly_loss_cross_entropy"]

    def loss(x, y, epsilon):
        return short.loss(lengthened(x, -INF), lengthened(y, 0), epsilon)

    check(dataclasses.replace(short, loss=loss))
