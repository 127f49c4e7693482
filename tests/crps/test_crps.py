"""What is particular to the CRPS. `test_contract.py` has the rules that it shares."""

import functools
import math
from statistics import NormalDist

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from gpulosses import crps
from tests import kernels
from tests.compare import assert_close
from tests.meshes import AXIS_TYPES, mesh_of, put

INF, NAN = np.inf, np.nan


def by_pairs(x, y, fair=True):
    """The scores and their derivatives, by the definition and in float64."""
    x, y, count = np.asarray(x, np.float64), np.asarray(y, np.float64), x.shape[-1]
    errors, gaps = x - y[..., None], x[..., :, None] - x[..., None, :]
    pairs = count * (count - fair)
    scores = np.abs(errors).mean(-1) - np.abs(gaps).sum((-1, -2)) / (2 * pairs)
    return (
        scores,
        np.sign(errors) / count - np.sign(gaps).sum(-1) / pairs,
        -np.sign(errors).mean(-1),
    )


def with_derivatives(x, y, **options):
    def run(x, y):
        scores, pullback = jax.vjp(functools.partial(crps, **options), x, y)
        return scores, *pullback(jnp.ones_like(scores))

    return jax.device_get(jax.jit(run)(x, y))


def draw(*shape, dtype=np.float32):
    """Half of the ensembles have ties, also with their observation, and zeros of both signs."""
    values = np.random.default_rng(0).normal(size=(*shape[:-1], shape[-1] + 1))
    values[::2] = np.round(2 * values[::2])
    return values[..., 1:].astype(dtype), values[..., 0].astype(dtype)


@pytest.mark.parametrize("fair", [True, False])
@pytest.mark.parametrize("count", [51, 200])
def test_plain_jax_matches_the_definition(count, fair):
    x, y = draw(5, 3, count)
    assert_close(with_derivatives(x, y, fair=fair), by_pairs(x, y, fair), 1e-6)


@pytest.mark.parametrize(
    ("shape", "dtype", "fair"),
    [
        ((131, 2), "float32", True),
        ((70, 7), "float16", False),
        ((19, 32), "bfloat16", True),
        ((9, 50), "float32", False),
        ((2, 300), "float32", True),
        *(
            pytest.param(shape, "float32", True, marks=kernels.on_gpu)
            for shape in [(300001, 4), (70001, 16), (7001, 64), (501, 100), (9, 1024), (2, 5001)]
        ),
    ],
)
def test_kernel_matches_the_definition(shape, dtype, fair, mosaic):
    x, y = draw(*shape, dtype=jnp.dtype(dtype))
    scores, *gradients = with_derivatives(x, y, fair=fair, implementation=mosaic)
    true_scores, *true_gradients = by_pairs(x, y, fair)
    assert_close(scores, true_scores, 1e-6)
    assert_close(gradients, true_gradients, 4 * float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize("count", [5, 40])
def test_kernel_of_a_large_batch(count, mosaic, monkeypatch):
    """It gives each thread more to hold than a batch that the interpreter has time for."""
    monkeypatch.setattr("gpulosses._crps.teams._MIN_THREADS", 128)
    x, y = draw(259, count)
    assert_close(with_derivatives(x, y, implementation=mosaic), by_pairs(x, y), 1e-6)


def test_unfair_score_is_the_integral_of_the_squared_error_of_the_cdf():
    x, y = draw(4, 6)
    for members, observation, score in zip(x, y, crps(x, y, fair=False), strict=True):
        knots = np.sort(np.append(members, observation))
        errors = np.mean(members <= knots[:-1, None], axis=1) - (observation <= knots[:-1])
        assert_close(score, errors**2 @ np.diff(knots), 1e-6)


@pytest.mark.usefixtures("optimised")
def test_fair_score_is_unbiased_for_a_gaussian():
    normal, mean, deviation, z = NormalDist(), 3.0, 2.0, 0.7
    in_mean, in_deviation = 1 - 2 * normal.cdf(z), 2 * normal.pdf(z) - 1 / math.sqrt(math.pi)
    truth = deviation * (in_deviation - z * in_mean), (in_mean, in_deviation)

    def estimate(noise, fair=True):
        def score(mean, deviation):
            return crps(mean + deviation * noise, observations, fair=fair).mean()

        observations = np.full(noise.shape[:-1], mean + z * deviation)
        return jax.jit(jax.value_and_grad(score, (0, 1)))(mean, deviation)

    quantiles = np.float32([normal.inv_cdf((i + 0.5) / 20_000) for i in range(20_000)])
    np.testing.assert_allclose(*map(jax.tree.leaves, (estimate(quantiles), truth)), atol=2e-4)
    noise = np.random.default_rng(0).standard_normal((200_000, 3), np.float32)
    np.testing.assert_allclose(*map(jax.tree.leaves, (estimate(noise), truth)), atol=5e-3)
    bias = deviation / (3 * math.sqrt(math.pi))
    assert_close(estimate(noise, fair=False)[0], truth[0] + bias, 5e-3)


@pytest.mark.parametrize("count", [4, 130])
def test_hazards(count, backend):
    x, y = (np.repeat(z[1:], 14, axis=0) for z in draw(2, count))
    x[0], y[0] = x[0] + 1e6, y[0] + 1e6
    x[1], y[1] = x[1] / 100 + 300, y[1] / 100 + 300
    x[2], y[2] = x[2] * 1e-9, 1e3  # The errors round to ties, but the members do not tie.
    x[3], x[3, ::2], y[3] = -1e38, 2.9e38, -2e38  # Errors overflow, but the score does not.
    x[4], x[4, :2], y[4] = 0.1, (1e7, -1e7), 0.1  # The two sums of the definition cancel.
    x[5, 0], x[6, :2], x[7, :2], y[8], y[9] = INF, (INF, -INF), -INF, INF, -INF
    x[10, 0], x[11, 1], x[11, 2], y[12] = NAN, -NAN, INF, NAN
    x[13], y[13] = INF, INF
    scores, d_x, d_y = with_derivatives(x, y, implementation=backend)

    far = (np.clip(z[:10], -limit, limit) for z, limit in [(x, 3e38), (y, 3e38)])
    truth, *gradients = by_pairs(*far)
    np.testing.assert_allclose(scores[:4], truth[:4], rtol=2e-6)
    assert scores[4] == 0
    # Past the other members, a member's distance adds as much to the spread as to the error.
    assert_close(scores[5:7], by_pairs(np.clip(x[5:7], -10, 10), y[5:7])[0], 1e-6)
    assert (scores[7:10] == INF).all()
    assert_close((d_x[:10], d_y[:10]), gradients, 1e-6)
    assert all(np.isnan(z[10:]).all() for z in (scores, d_x, d_y))


def test_a_mean_is_finite_where_the_sum_is_not(implementation):
    x, y = np.full((6, 2), 2e38, np.float32), np.zeros(6, np.float32)
    x[0], weights = INF, np.float32([0, 1, 1, 1, 1, 1])
    assert_close(crps(x, y, weights=weights, reduction="mean", implementation=implementation), 2e38)


@pytest.mark.parametrize(("axis", "count", "reduction"), [(0, 3, "none"), (1, 33, "mean")])
def test_grid_with_area_weights_and_a_mask(axis, count, reduction, backend):
    x, y = draw(2, 5, 3, count)
    area, is_sea = np.linspace(0.2, 1, 5, dtype=np.float32)[:, None], y[1] > -0.5
    shares = np.broadcast_to(area * is_sea, y.shape)
    shares = shares / shares.sum() if reduction == "mean" else shares
    scores, d_x, d_y = by_pairs(x, y)
    truth = shares * scores, np.moveaxis(shares[..., None] * d_x, -1, axis), shares * d_y

    x[:, ~is_sea], y[:, ~is_sea] = INF, NAN
    options = {"where": is_sea, "weights": area, "reduction": reduction, "implementation": backend}
    ours = with_derivatives(np.moveaxis(x, -1, axis), y, axis=axis, **options)
    assert_close(ours, (truth[0].sum() if reduction == "mean" else truth[0], *truth[1:]), 1e-6)


def test_kernel_with_a_bad_mask_and_the_gradient_in_the_weights(mosaic):
    (x, y), weights = draw(4, 3), np.float32([1, 2, NAN, 4])

    @jax.jit
    @functools.partial(jax.value_and_grad, argnums=(0, 1))
    def step(x, weights, where):
        return crps(x, y, where=where, weights=weights, reduction="sum", implementation=mosaic)

    assert_close(step(x, weights, np.float32([1, 2, 0, 1]))[1][1], by_pairs(x, y)[0] * [1, 1, 0, 1])
    value, (gradient, _) = step(x, weights, np.float32([1, -1, 0, 1]))
    assert np.isnan(value) and np.isnan(gradient).all(1).tolist() == [False, True, False, False]


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_vmap_joins_the_examples(reduction):
    """The default takes the kernel's batching rule on any device, which the interpreter skips."""
    (x, y), weights, kept = draw(3, 4, 5), np.float32([1, 2, 3]), np.arange(4) != 1

    def step(implementation):
        def loss(x, weight):
            options = {"where": kept, "weights": weight, "reduction": reduction}
            return crps(x, y[0], axis=0, **options, implementation=implementation).sum()

        return jax.jit(jax.vmap(jax.value_and_grad(loss), (2, 0)))(x.T, weights)

    assert_close(step(None), step("xla"), 1e-6)


@pytest.mark.usefixtures("kernel_support")
def test_vmap_over_single_ensembles_still_gets_the_kernel():
    assert kernels.count(jax.vmap(crps), *draw(2**16, 2)) == 1


@pytest.mark.parametrize("count", [100, 2000])
def test_pairs_are_never_held(count):
    x, y = jax.ShapeDtypeStruct((64, count), np.float32), np.zeros(64, np.float32)
    compiled = jax.jit(jax.grad(lambda x: crps(x, y).mean())).lower(x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 12 * 4 * x.size


@pytest.mark.parametrize("count", [8, 132])
@pytest.mark.parametrize(
    "specs", [(P("batch"), P()), (P(None, "batch"), P()), (P("batch"), P("batch"))], ids=str
)
@pytest.mark.across_versions
def test_sharded_members_or_examples(specs, count):
    (x, y), area = draw(8, 3, count), np.float32([1, 2, 3])
    scores, d_x, d_y = by_pairs(x, y)
    truth = np.sum(scores @ area), np.moveaxis(d_x * area[:, None], -1, 0), d_y * area[None]
    for mesh in map(mesh_of, AXIS_TYPES):
        args = put(mesh, specs, [np.moveaxis(x, -1, 0), y])
        loss = functools.partial(crps, axis=0, weights=area, reduction="sum")
        assert_close(jax.jit(jax.value_and_grad(loss, (0, 1)))(*args), truth, 1e-6)


@pytest.mark.across_versions
def test_export_with_any_number_of_members():
    x, y = draw(3, 5)
    members = jax.ShapeDtypeStruct(jax.export.symbolic_shape("3, members"), np.float32)
    exported = jax.export.export(jax.jit(crps))(members, y)
    assert_close(exported.call(x, y), by_pairs(x, y)[0], 1e-6)


def test_one_member_scores_its_absolute_error():
    assert crps([3], 1, fair=False) == 2


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(4, 1), (4,)], {}, "one member.*`fair=False`"),
        ([(4, 0), (4,)], {"fair": False}, "no member"),
        ([(3, 4), (4,)], {}, r"must have shape \(3,\).*`axis`"),
        ([(4, 3), ()], {}, r"must have shape \(4,\)"),
        ([(), ()], {}, "`axis=-1` does not name"),
        ([(4, 3), (4,)], {"axis": (0, 1)}, "one integer"),
        ([(4, 3), (4,)], {"fair": "no"}, "True or False"),
        ([(4, 3), (4,)], {"where": np.ones((4, 3), bool)}, "`where` has shape"),
    ],
)
def test_errors(shapes, options, message):
    with pytest.raises(ValueError, match=message):
        crps(*map(np.ones, shapes), **options)
