"""The kernel of soft-label cross-entropy and the KL divergences, against float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import gpulosses as g
from tests import kernels
from tests.compare import assert_close, in_float64
from tests.meshes import AXIS_TYPES, exchanged, mesh_of, put

INF, NAN = np.inf, np.nan


def distributions(*shape):
    student, teacher = 3 * np.random.default_rng(shape).normal(size=(2, *shape))
    log_q = student - np.log(np.exp(student).sum(-1, keepdims=True))
    return np.float32(log_q), np.float32(np.exp(teacher) / np.exp(teacher).sum(-1, keepdims=True))


@pytest.mark.parametrize(
    ("name", "classes", "dtypes"),
    [
        ("softmax_cross_entropy", 5501, ("bfloat16", "float32")),
        ("generalized_kl_divergence", 5501, ("float32", "bfloat16")),
    ],
)
def test_long_ragged_rows_with_a_mask_and_weights(name, classes, dtypes, mosaic):
    x, y = (z.astype(dtype) for z, dtype in zip(distributions(3, classes), dtypes, strict=True))
    kept, weights = np.array([True, False, True]), np.array([0.5, 7, 2])

    def plain(x, y):
        return jnp.average(getattr(optax.losses, name)(x, y), weights=weights * kept)

    truth = in_float64(jax.value_and_grad(plain, (0, 1)), x, y)
    x[1] = y[1] = NAN
    options = {"where": kept[:, None], "weights": weights, "reduction": "mean"}
    loss = functools.partial(getattr(g, name), **options, implementation=mosaic)
    value, gradients = jax.jit(jax.value_and_grad(loss, (0, 1)))(x, y)
    assert_close(value, truth[0], 1e-5)
    for ours, true, dtype in zip(gradients, truth[1], dtypes, strict=True):
        assert ours.dtype == dtype and not ours[1].any()
        assert_close(ours, true, 1e-5 if dtype == "float32" else 8e-3)


# The first and the last of a row's logits, and their labels. Every other class is ruled out.
EXTREMES = [
    ([0, -40], [1, 0]),
    ([-40, 0], [1e-20, 1]),
    ([0, -0.1], [0.25, 0.75]),
    ([1e30, 1e30], [0.25, 0.5]),
    ([INF, INF], [0.25, 0.75]),
    ([-INF, 2], [0, 1]),
    ([-INF, 2], [0.5, 0.5]),
    ([-INF, -INF], [0, 1]),
    ([NAN, 0], [0, 1]),
    ([0, 1], [NAN, 1]),
    ([100, 0], [-1, 100]),
]


@pytest.mark.parametrize(
    ("name", "classes"),
    [
        ("softmax_cross_entropy", 4104),  # Two blocks share a row.
        ("softmax_cross_entropy", 5),  # Only one thread has a row, but all must meet at barriers.
        ("kl_divergence_with_log_targets", 2),
        ("generalized_kl_divergence", 2),
    ],
)
def test_extreme_rows_match_xla(name, classes, mosaic):
    """`test_sweep.py` holds XLA to mpmath. Under `vmap`, each row shows its own loss."""
    x, y = np.full((len(EXTREMES), classes), -INF, "f"), np.zeros((len(EXTREMES), classes), "f")
    x[:, [0, -1]], y[:, [0, -1]] = zip(*EXTREMES, strict=True)

    def results(implementation):
        loss = functools.partial(getattr(g, name), reduction="sum", implementation=implementation)
        return jax.jit(jax.vmap(jax.value_and_grad(loss)))(x, y)

    for ours, expected in zip(results(mosaic), results("xla"), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=2e-6)


@pytest.mark.parametrize("axis_type", AXIS_TYPES, ids=lambda x: x.name)
def test_each_device_takes_its_own_rows(axis_type, kernel_support):
    def step(implementation):
        options = {"class_weights": np.arange(12.0), "implementation": implementation}
        loss = functools.partial(g.softmax_cross_entropy, **options, reduction="mean")
        return jax.jit(jax.value_and_grad(loss))

    args = distributions(8, 12)
    sharded = put(mesh_of(axis_type), [P("batch")] * 2, args)
    with kernels.replaced_by_references() as shapes:
        compiled = step("mosaic").lower(*sharded).compile()
    assert set(shapes) == {(2, 12)} and {kind for kind, _ in exchanged(compiled)} == {"all-reduce"}
    assert_close(compiled(*sharded), step("xla")(*args), 1e-5)


@pytest.mark.parametrize("loss", [g.softmax_cross_entropy, g.kl_divergence])
def test_the_kernel_says_what_it_lacks(loss, kernel_support):
    x, y = distributions(2, 8192)
    mean = functools.partial(loss, reduction="mean")
    for logits, options, message in [
        (x, {"where": y > 0}, "not of classes"),
        (np.float16(x), {}, "float16"),
    ]:
        with pytest.raises(ValueError, match=message):
            mean(logits, y, **options, implementation="mosaic")
