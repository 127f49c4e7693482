"""Each loss of vectors against mpmath, at all sizes and at the ends of its options."""

import dataclasses

import mpmath as mp
import numpy as np
import pytest

import gpulosses as g
from tests.platforms import as_on_a_gpu
from tests.sweep import LIMITS, Sweep, check, pick, scale, vector

INF = np.inf


def cosine_inputs(rng):
    a = vector(rng, scale(rng), INF, -INF, 3e38, 1e-30)
    b = vector(rng, scale(rng))
    if rng.random() < 0.2:
        a = (b + vector(rng, pick(rng, 0, 1e-4) * np.abs(b).max())) * pick(rng, 1, -3)
    return a, b, pick(rng, 0.0, 0.0, 1e-8, 1.5 * scale(rng))


def unit(x, epsilon=0):
    return x / (mp.sqrt(max(x @ x, epsilon)) or 1)


def cosine(a, b, epsilon):
    return unit(a, epsilon) * unit(b, epsilon)


def cosine_slack(a, b, epsilon):
    """A direction is rounded as a whole. At a zero vector, it has no derivative."""
    squares = [max(x @ x, epsilon) for x in (a, b)]
    flushed = float(LIMITS.tiny / LIMITS.eps) / min(squares)  # The cosine itself may underflow.
    return {0: squares[0] ** -0.5, 1: squares[1] ** -0.5, 2: flushed}


def triplet_inputs(rng):
    size = scale(rng)
    degree = pick(rng, 0.25, 1.0, 1.5, 2.0, 3.0, 100.0, 1e4, 1e9, 1e30, INF, INF)
    vectors = vector(rng, size), vector(rng, size), vector(rng, size, INF)
    eps = pick(rng, 0.0, 1e-30, 1e-6, 1e-6, 1e3)
    return *vectors, degree, pick(rng, 0.0, 0.7, 0.7 * size, 10 * size), eps


def distance(x, degree, eps):
    if degree > 1e40:
        return max(abs(x))
    return abs(sum(abs(x) ** degree) + eps) ** (1 / degree)


def triplet(a, p, n, degree, margin, eps):
    terms = [distance(a - p, degree, eps), -distance(a - n, degree, eps), margin]
    return terms if sum(terms) > 0 else [0 * term for term in terms]


def triplet_slack(a, p, n, degree, margin, eps):
    near, far = (float(distance(a - x + mp.mpf(0), float(degree), float(eps))) for x in (p, n))
    size = near + abs(margin) + (far if far < INF else 0)
    if abs(near - far + margin) <= 1e-5 * size:  # Rounding decides the side of the kink.
        return dict.fromkeys(range(6), INF) | {"value": size}
    # A power magnifies the rounding of its base. Below degree 1, a difference of 0 is a cusp.
    has_cusp = degree < 1 and not np.all((a != p) & (a != n))
    by_vector = dict.fromkeys(range(3), INF if has_cusp else min(degree, 100))
    # At 0, `eps` may have no finite derivative, or one that no step is small enough to find.
    is_steep = eps == 0 and min(near, far) ** degree < 1e-70
    d_eps = sum(np.float64(x) ** (1 - degree) for x in (near, far)) if degree < 1e3 else INF
    return by_vector | {3: size / degree**2, 5: INF if is_steep else d_eps}


def euclidean_slack(a, p, n, margin, eps):
    slack = triplet_slack(a, p, n, 2.0, margin, eps)
    return slack | {3: slack.get(4, 0), 4: slack[5]}


def ntxent_inputs(rng):
    vectors = np.array([vector(rng, scale(rng), INF)[:2] for _ in range(3)])
    vectors[~vectors.any(1), 0] = 1  # A zero vector has no direction to differentiate.
    temperature = pick(rng, 0.07, 1.0, 1e-3, scale(rng))
    return vectors, rng.integers(2, size=3), temperature


def ntxent(embeddings, labels, temperature):
    units = np.array([unit(x) for x in embeddings])
    logits = units @ units.T / temperature
    pairs = [(i, j) for i, j in np.argwhere(labels[:, None] == labels) if i != j]
    odds = [sum(map(mp.exp, logits[i, labels != labels[i]] - logits[i, j])) for i, j in pairs]
    return [mp.log(1 + x) / len(pairs) for x in odds]


def ntxent_slack(embeddings, labels, temperature):
    """The temperature magnifies the rounding of the cosines, in the logits and in the softmax."""
    error = 1 / temperature
    lengths = np.linalg.norm(embeddings, axis=1, keepdims=True)
    return {"value": error, 0: error * (1 + error) / lengths, 2: error**2 * (1 + error)}


SWEEPS = [
    Sweep(
        "cosine_similarity",
        lambda a, b, epsilon: g.cosine_similarity(a, b, epsilon=epsilon),
        cosine_inputs,
        cosine,
        cosine_slack,
    ),
    Sweep(
        "cosine_distance",
        lambda a, b, epsilon: g.cosine_distance(a, b, epsilon=epsilon),
        cosine_inputs,
        lambda *args: [1, *-cosine(*args)],
        cosine_slack,
    ),
    Sweep(
        "triplet_margin_loss",
        lambda a, p, n, *options: g.triplet_margin_loss(a, p, n, -1, *options),
        triplet_inputs,
        triplet,
        triplet_slack,
    ),
    Sweep(
        "euclidean_triplet",
        lambda a, p, n, margin, eps: g.triplet_margin_loss(a, p, n, margin=margin, eps=eps),
        lambda rng: [x for i, x in enumerate(triplet_inputs(rng)) if i != 3],
        lambda a, p, n, margin, eps: triplet(a, p, n, mp.mpf(2), margin, eps),
        euclidean_slack,
    ),
    Sweep("ntxent", g.ntxent, ntxent_inputs, ntxent, ntxent_slack),
]


@pytest.mark.parametrize("sweep", SWEEPS, ids=str)
def test_within_16_ulp(sweep):
    check(sweep)


def check_on_rows(sweep, implementation):
    def loss(a, b, epsilon):
        options = {"epsilon": epsilon, "implementation": implementation}
        return getattr(g, sweep.name)(a[None], b[None], **options)[0]

    def draw(rng):
        a, b, epsilon = cosine_inputs(rng)
        return *pick(rng, (a, b), (b, a), (a, cosine_inputs(rng)[0])), epsilon

    check(dataclasses.replace(sweep, loss=loss, draw=draw))


def test_one_pass_cosine_within_16_ulp():
    with as_on_a_gpu():
        check_on_rows(SWEEPS[1], "xla")


@pytest.mark.parametrize("sweep", SWEEPS[:2], ids=str)
def test_kernel_within_16_ulp(sweep, mosaic):
    check_on_rows(sweep, mosaic)


def test_triplet_kernel_within_16_ulp(mosaic):
    def loss(a, p, n, margin, eps):
        return g.triplet_margin_loss(a, p, n, margin=margin, eps=eps, implementation=mosaic)

    check(dataclasses.replace(SWEEPS[3], loss=loss))
