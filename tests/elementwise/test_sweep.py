"""Value, gradient and second derivative of each elementwise loss, against mpmath, at all sizes."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest

import gpulosses
from tests import kernels
from tests import sweep as joint
from tests.sweep import pick, scale

DTYPES = [jnp.float32, jnp.bfloat16, jnp.float16]
ULPS = 16

pytestmark = pytest.mark.usefixtures("optimised")


@dataclasses.dataclass(frozen=True)
class Sweep:
    """`terms` add up to the loss. Where their derivatives cancel, errors are relative to each."""

    name: str
    target: float
    terms: Callable
    options: tuple = ()
    kinks: tuple = ()

    def __str__(self):
        return "-".join(map(str, [self.name, self.target, *dict(self.options).values()]))


def softplus(x):
    return max(x, 0) + mp.log1p(mp.exp(-abs(x)))


def logistic(x, y, positive_weight=1):
    return [positive_weight * y * softplus(-x), (1 - y) * softplus(x)]


def focal(x, y, gamma=2, alpha=None):
    miss = y * mp.sigmoid(-x) + (1 - y) * mp.sigmoid(x)
    weight = 1 if alpha is None else alpha * y + (1 - alpha) * (1 - y)
    return [weight * miss**gamma * term for term in logistic(x, y)]


def huber(x, y, delta=1):
    return [(x - y) ** 2 / 2 if abs(x - y) < delta else delta * (abs(x - y) - delta / 2)]


def sparsemax(x, y):
    z = x * (1 - 2 * y)
    return [0 if z < -1 else z if z > 1 else (z + 1) ** 2 / 4]


def binary_cross_entropy(p, y, **_):
    return [-y * mp.log(p) - (1 - y) * mp.log1p(-p)]


def pinball(x, y, quantile):
    return [max(quantile * (y - x), (quantile - 1) * (y - x))]


def percentage(x, y):
    return [100 * abs(x / y - 1)]


def squared_log(x, y):
    return [(mp.log1p(x) - mp.log1p(y)) ** 2]


def poisson(x, y):
    return [mp.exp(x), -y * x]


def gaussian(x, y, variances):
    return [mp.log(variances) / 2, (x - y) ** 2 / (2 * variances)]


SOFT = 0.296875  # Exact in every dtype.
SWEEPS = [
    Sweep("squared_error", 0, lambda x, y: [(x - y) ** 2]),
    Sweep("l2_loss", 1.5, lambda x, y: [(x - y) ** 2 / 2]),
    Sweep("absolute_error", 1.5, lambda x, y: [abs(x - y)], kinks=(1.5,)),
    Sweep("huber_loss", 0, huber, kinks=(-1, 1)),
    Sweep("huber_loss", 0, huber, (("delta", 40.0),), kinks=(-40, 40)),
    Sweep("log_cosh", 0, lambda x, y: [mp.log1p(2 * mp.sinh((x - y) / 2) ** 2)]),
    Sweep("quantile_loss", 1.5, pinball, (("quantile", SOFT),), kinks=(1.5,)),
    Sweep("absolute_percentage_error", -1.5, percentage, kinks=(-1.5,)),
    Sweep("squared_log_error", 0, squared_log),
    Sweep("poisson_nll_loss", 3, poisson),
    Sweep("gaussian_nll_loss", 1.5, gaussian, (("variances", 40.0),)),
    Sweep("hinge_loss", -1, lambda x, y: [max(0, 1 - x * y)], kinks=(-1,)),
    Sweep("perceptron_loss", 1, lambda x, y: [max(0, -x * y)]),
    Sweep("sparsemax_loss", 1, sparsemax, kinks=(-1, 1)),
    *(Sweep("sigmoid_binary_cross_entropy", y, logistic) for y in (0, 1, SOFT)),
    Sweep("sigmoid_binary_cross_entropy", SOFT, logistic, (("positive_weight", 0.5),)),
    *(Sweep("sigmoid_focal_loss", y, focal) for y in (0, 1, SOFT)),
    Sweep("sigmoid_focal_loss", 1, focal, (("gamma", 0.5), ("alpha", 0.25))),
    *(
        Sweep("binary_cross_entropy", y, binary_cross_entropy, (("gradient_floor", 1.2e-38),))
        for y in (0, 1, SOFT)
    ),
]
KERNEL_SWEEPS = [
    sweep
    for sweep in SWEEPS
    if sweep.name.endswith(("cosh", "entropy", "focal_loss")) and "gamma" not in dict(sweep.options)
] + [Sweep("sigmoid_focal_loss", 1, focal, (("gamma", gamma), ("alpha", 0.25))) for gamma in (1, 3)]


def points(sweep, dtype):
    limits, rng = jnp.finfo(dtype), np.random.default_rng(0)
    tiny, largest = float(limits.tiny), float(limits.max)
    sizes = np.concatenate([np.geomspace(2 * tiny, largest, 40), np.geomspace(0.01, 100, 40)])
    if sweep.name == "binary_cross_entropy":
        x = np.concatenate([sizes, 1 - sizes, rng.uniform(size=30), SOFT + sizes[40:] / 100])
        x = x.astype(dtype)
        return x[(x > 0) & (x < 1)]
    x = np.concatenate([sizes, -sizes, rng.normal(size=30)]).astype(dtype)
    x = x[x > -1] if sweep.name == "squared_log_error" else x
    return x[~np.isin(x.astype(float), sweep.kinks)]


@functools.cache
def truth(sweep, dtype):
    """For each order of derivative and each point, the true value and the size of its terms."""
    results = []
    # Enough digits to difference a loss of 1e38 for a curvature of 1e-38.
    with mp.workdps(260):
        for x in map(mp.mpf, points(sweep, dtype).astype(float)):
            step = min(abs(x), 1) * mp.mpf(10) ** -45
            low, middle, high = (
                np.array(sweep.terms(x + i * step, mp.mpf(sweep.target), **dict(sweep.options)))
                for i in (-1, 0, 1)
            )
            orders = [middle, (high - low) / (2 * step), (high - 2 * middle + low) / step**2]
            results.append([(float(sum(terms)), float(sum(abs(terms)))) for terms in orders])
    return np.transpose(results, (1, 2, 0))


@pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: dtype.__name__)
@pytest.mark.parametrize("sweep", SWEEPS, ids=str)
def test_within_16_ulp(sweep, dtype):
    x = points(sweep, dtype)

    def loss(x):
        target = np.full(x.shape, sweep.target, dtype)
        return getattr(gpulosses, sweep.name)(x, target, **dict(sweep.options))

    def derivative(x):
        return jax.grad(lambda x: loss(x).sum())(x)

    def derivatives(x):
        return (
            loss(x),
            derivative(x),
            jax.grad(lambda x: derivative(x).astype(jnp.float32).sum())(x),
        )

    # Eager calls fuse differently, which changes only the last bits of float32.
    for run in [jax.jit(derivatives), derivatives][: 2 if dtype == jnp.float32 else 1]:
        results = run(x)
        assert [result.dtype for result in results] == [jnp.float32, dtype, dtype]
        check(sweep, dtype, results)


def magnitude(rng):
    return rng.uniform(1, 1.75) * pick(rng, 1, scale(rng), scale(rng), 2.0**127, 2.0**-126)


def pair(rng):
    """Unrelated, close, or so far apart that their difference can overflow."""
    y = pick(rng, 1, -1) * magnitude(rng)
    return pick(rng, pick(rng, 0, 1, -1) * magnitude(rng), y * (1 + 1e-6), y * 1.1, -y), y


def normal_pair(rng):
    """Devices would flush a subnormal difference to 0."""
    x, y = pair(rng)
    return (x if abs(x - y) > 1e-37 else y), y


def above_minus_one(rng):
    x, y = map(abs, normal_pair(rng))
    return rng.permutation([x, pick(rng, y, y, -1 + 1e-7, -rng.uniform())])


def log_rate_and_count(rng):
    count = pick(rng, magnitude(rng), 1.0 + rng.integers(40))
    near = np.log(count) + rng.normal() * pick(rng, 1e-3, 1)
    return pick(rng, (near, count), (near, count), (pair(rng)[0], count), (near, 0.0), (89.0, 5e36))


def full_poisson(x, y):
    """A large count's terms are not given apart, as they must not cancel."""
    terms = [*poisson(x, y), mp.loggamma(1 + y)]
    return terms if y < 16 else [sum(terms)]


def rounded_log_count(x, y):
    """The results move by this much if x, or `log y`, moves by its own rounding error."""
    size = max(abs(x), np.log1p(y), 1)
    return {"value": abs(np.exp(x) - y) * size, 0: max(np.exp(x), y), 1: size}


JOINT_SWEEPS = [
    joint.Sweep(
        "quantile_loss",
        lambda x, y, quantile: gpulosses.quantile_loss(x, y, quantile=quantile),
        lambda rng: (*normal_pair(rng), pick(rng, 0.0, 1e-30, 0.1, 0.9, 1.0)),
        pinball,
    ),
    joint.Sweep("absolute_percentage_error", gpulosses.absolute_percentage_error, pair, percentage),
    joint.Sweep("squared_log_error", gpulosses.squared_log_error, above_minus_one, squared_log),
    joint.Sweep("poisson_nll_loss", gpulosses.poisson_nll_loss, log_rate_and_count, poisson),
    joint.Sweep(
        "full_poisson_nll_loss",
        functools.partial(gpulosses.poisson_nll_loss, full=True),
        log_rate_and_count,
        full_poisson,
        rounded_log_count,
    ),
    joint.Sweep(
        "gaussian_nll_loss",
        gpulosses.gaussian_nll_loss,
        lambda rng: (*normal_pair(rng), magnitude(rng)),
        gaussian,
    ),
]


@pytest.mark.parametrize("sweep", JOINT_SWEEPS, ids=str)
def test_every_argument_within_16_ulp(sweep):
    joint.check(sweep)


@pytest.mark.skipif(not kernels.ON_HOPPER, reason="the interpreter lacks the GPU's fast maths")
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=lambda dtype: dtype.__name__)
@pytest.mark.parametrize("sweep", KERNEL_SWEEPS, ids=str)
def test_kernel_within_16_ulp(sweep, dtype, mosaic):
    size = 2**14
    options = dict(sweep.options, where=np.arange(size) == 5, reduction="sum")
    loss = functools.partial(getattr(gpulosses, sweep.name), **options, implementation=mosaic)
    rows = np.repeat(points(sweep, dtype)[:, None], size, axis=1)
    values, derivatives = jax.vmap(jax.value_and_grad(loss), (0, None))(rows, sweep.target)
    check(sweep, dtype, (values, derivatives[:, 5]))


def check(sweep, dtype, results):
    x = points(sweep, dtype)
    for order, (ours, (true, size)) in enumerate(zip(results, truth(sweep, dtype), strict=False)):
        limits = jnp.finfo(ours.dtype)
        if order == 2 and sweep.name in ("sigmoid_focal_loss", "squared_log_error"):
            # It changes sign within one term, where its error is relative to the derivative.
            size = np.maximum(size, truth(sweep, dtype)[1, 1] * (np.abs(x.astype(float)) < 4))
        # Devices flush subnormal numbers to 0, in the factors of a product too.
        allowed = ULPS * float(jnp.finfo(dtype).eps) * size + ULPS * float(limits.tiny)
        representable = np.abs(true) < float(limits.max)
        with np.errstate(invalid="ignore"):
            wrong = representable & ~(np.abs(np.asarray(ours, float) - true) <= allowed)
        assert not wrong.any(), f"order {order} at {x[wrong]}: {ours[wrong]}, not {true[wrong]}"
