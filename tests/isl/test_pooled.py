"""Pooled ISL against the all-pairs form of the same formula, in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import gpulosses
from gpulosses._isl import bernstein, laplace, slices, sorting
from tests import kernels
from tests.compare import assert_close, in_float64
from tests.isl.reference import all_pairs
from tests.isl.test_limits import all_finite

loss = gpulosses.pooled_invariant_statistical_loss


def samples(pool_size, count, num_directions, dim, seed=0):
    normal = functools.partial(np.random.default_rng(seed).standard_normal, dtype=np.float32)
    return 1.3 * normal((pool_size, dim)) + 0.4, normal((count, dim)), normal((num_directions, dim))


def pooled(fake, real, directions, temperature=None, **options):
    return loss(fake, real, directions=directions, temperature=temperature, **options)


@functools.cache
def with_gradients(function, count, **options):
    return jax.jit(jax.value_and_grad(functools.partial(function, **options), range(count)))


def check(*args, implementation=None, **options):
    ours = with_gradients(pooled, len(args), implementation=implementation, **options)
    assert_close(ours(*args), in_float64(with_gradients(all_pairs, len(args), **options), *args))


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (3, 1, 2, 2), (130, 77, 5, 9)])
def test_value_and_gradients(shape, backend):
    check(*samples(*shape), np.float32(0.3), implementation=backend)


@pytest.mark.slow
def test_kernels_on_several_chunks_of_tied_samples(mosaic, monkeypatch):
    """Each direction has three chunks, in two groups, and two blocks share a group's targets."""
    monkeypatch.setattr("gpulosses._isl.kernels.laplace.SOURCES_PER_CHUNK", 512)
    monkeypatch.setattr("gpulosses._isl.kernels.laplace._MAX_PARTIAL_SUMS", 2 * 2 * 1100)
    fake, real, _ = samples(1030, 1100, 1, 1)
    args = np.round(fake, 1), np.round(real, 1), np.float32([[1], [-1]])
    check(*args, implementation=mosaic, num_fakes=33)


@kernels.on_gpu
@pytest.mark.parametrize("inner_axes", [(0, 0), (1, None)])
def test_kernels_take_nested_batches_as_more_directions(inner_axes, mosaic):
    def batched(function, fake, real):
        def of_scalars(x, y):
            return function(x[:, None], y[:, None], np.ones((1, 1), x.dtype), 0.3)

        return jnp.sum(jax.vmap(jax.vmap(of_scalars, inner_axes))(fake, real) ** 2)

    fake, real = np.random.default_rng(0).standard_normal((2, 2, 3, 5), np.float32)
    args = fake, real[:, 0] if inner_axes[1] is None else real
    ours = functools.partial(batched, functools.partial(pooled, implementation=mosaic))
    truth = in_float64(with_gradients(functools.partial(batched, all_pairs), 2), *args)
    assert_close(with_gradients(ours, 2)(*args), truth)


def test_long_samples_are_sorted_first(monkeypatch):
    monkeypatch.setattr(laplace, "_MAX_KERNEL_SOURCES", 8)
    check(*samples(23, 9, 2, 2), np.float32(0.3))


@pytest.mark.parametrize("length", [1, 128, 300, pytest.param(8192, marks=kernels.on_gpu)])
def test_the_sort_kernel_keeps_ties_in_order(length, mosaic):
    rows = np.random.default_rng(0).choice(np.float32([-np.inf, -2, 1, 3, np.inf]), (2, length))
    _, order = jax.jit(sorting.sort_rows, static_argnums=1)(rows, mosaic)
    np.testing.assert_array_equal(order, np.argsort(rows, kind="stable"))


@pytest.mark.parametrize(("num_fakes", "divergence"), [(1, "kl"), (64, "hellinger")])
def test_automatic_temperature_and_options(num_fakes, divergence):
    check(*samples(40, 31, 3, 2), num_fakes=num_fakes, divergence=divergence)


@kernels.on_gpu
@pytest.mark.parametrize(
    "shape",
    [
        (4096, 4096, 8, 64),
        (9001, 5003, 3, 2),
        (20_001, 90, 70, 2),
        (70_001, 300, 5, 3),
        (200, 99_999, 3, 5),
    ],
)
def test_large(shape):
    check(*samples(*shape))


@pytest.mark.parametrize("hazard", ["offset", "ties", "wild", "tiny", "huge", "cold", "far"])
@pytest.mark.parametrize("pool_size", [130, pytest.param(101, marks=pytest.mark.slow)])
def test_hazard(hazard, pool_size, backend):
    """The kernel sorts the larger pool, and compares all pairs with the smaller."""
    fake, real, directions = samples(pool_size, 77, 5, 9)
    temperature = 0.3
    if hazard == "offset":
        fake, real = fake + 1e6, real + 1e6
    elif hazard == "ties":
        fake, real = np.round(fake), np.round(real)
        fake[:30] = real[:30]
    elif hazard == "wild":
        real[0], fake[0] = 1e25, -1e25
    elif hazard == "cold":
        temperature = 0.02  # `exp(position / temperature)` would overflow.
    elif hazard == "far":
        fake, temperature, directions = fake + 9, 2.5, np.abs(directions)
    else:
        scale = 1e-25 if hazard == "tiny" else 1e25
        fake, real, temperature = scale * fake, scale * real, scale * temperature
    check(fake, real, directions, np.float32(temperature), implementation=backend)


def test_hessian_at_a_tie_is_the_limit_from_one_side():
    hessian = jax.jit(jax.hessian(lambda x: loss(x[:2], x[2:], temperature=0.5, num_fakes=3)))
    assert_close(hessian(np.float32([0, 1, 0, 2])), hessian(np.float32([1e-6, 1, 0, 2])))


def test_a_huge_temperature_is_a_coin_toss(backend):
    fake, real, _ = samples(5, 4, 1, 1)
    value = loss(1e35 * fake, 1e35 * real, temperature=2e38, num_fakes=2, implementation=backend)
    np.testing.assert_allclose(value, 1 / 24, rtol=0.01)


@pytest.mark.parametrize("specs", [(jax.P(), jax.P("x")), (jax.P("x"), jax.P())])
def test_one_sample_sharded_and_the_other_replicated(specs):
    fake, real, directions = samples(8, 8, 3, 2)
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("x",))

    def own(fake, real):
        return jax.lax.psum(pooled(fake, real, directions), "x")

    def in_turn(*both):
        halves = (jnp.split(x, 2) if spec else [x, x] for x, spec in zip(both, specs, strict=True))
        return sum(pooled(*pair, directions) for pair in zip(*halves, strict=True))

    sharded = jax.shard_map(own, mesh=mesh, in_specs=specs, out_specs=jax.P())
    assert_close(with_gradients(sharded, 2)(fake, real), with_gradients(in_turn, 2)(fake, real))


def test_offset_survives_low_precision_products():
    fake, real, directions = samples(130, 77, 5, 9)
    args = fake + 1e5, real + 1e5, directions
    with jax.default_matmul_precision("default"):
        ours = jax.value_and_grad(pooled)(*args)
    assert_close(ours, in_float64(jax.value_and_grad(all_pairs), *args), 1e-2)


def test_scalars_need_no_directions_and_keep_far_clusters_apart():
    fake, real, _ = samples(50, 40, 1, 1)
    fake[:30] += 1e6
    real[:30] += 1e6
    truth = in_float64(jax.value_and_grad(all_pairs), fake, real, np.ones((1, 1)), 0.2)
    value, gradient = jax.value_and_grad(loss)(fake[:, 0], real[:, 0], temperature=0.2)
    assert_close((value, gradient[:, None]), truth)


def test_order_units_and_event_shape_do_not_matter():
    fake, real, _ = samples(40, 31, 1, 6)
    key = jax.random.key(1)
    expected = pooled(fake, real, gpulosses.random_directions(key, 7, 6))
    fake, real = (1e3 * x[::-1].reshape(-1, 2, 3) for x in (fake, real))
    assert_close(loss(fake, real, key=key, num_directions=7), expected)


@pytest.mark.parametrize("trials", [24, 31, 256, 1000])
def test_factored_binomials_keep_their_tails(trials):
    p = np.float32([0, 1e-9, 1e-4, 2**-8, 0.25, 0.5, 1 - 2**-20, 1])
    pmf = stats.binom.pmf(np.arange(trials + 1)[:, None], trials, np.float64(p))
    weights, coefficients = np.float32(np.arange(1, 9)), np.float32(np.cos(np.arange(trials + 1)))
    mixture = jax.jit(bernstein.mixture, static_argnums=0)(trials, weights, p, 1 - p)
    np.testing.assert_allclose(mixture, pmf @ weights, 3e-4, 1e-20)
    assert_close(jax.jit(bernstein.polynomial)(coefficients, p, 1 - p), coefficients @ pmf)


def test_blocks_of_directions(monkeypatch):
    monkeypatch.setattr(slices, "_PROJECTIONS_PER_BLOCK", 50)
    check(*samples(11, 12, 5, 2))


@pytest.mark.parametrize("count", [3, 300])
def test_rows_sorted_as_one(count):
    keys = np.random.default_rng(0).integers(-9, 9, (count, 50), np.int32)
    expected = np.argsort(keys, kind="stable")
    np.testing.assert_array_equal(sorting._argsort_as_one_row(jnp.asarray(keys)), expected)


def test_dither_moves_the_real_samples():
    args, key = samples(40, 31, 3, 2), jax.random.key(0)
    truth = functools.partial(all_pairs, noise=np.float64(jax.random.laplace(key, (31,))))
    ours = jax.value_and_grad(pooled)(*args, dither_key=key)
    assert_close(ours, in_float64(jax.value_and_grad(truth), *args))


@pytest.mark.slow
def test_infinities_give_the_limit(backend):
    fake, real, directions = samples(130, 77, 5, 9)
    far = fake.copy(), real.copy()
    fake[1:3, 0], far[0][1:3, 0] = np.inf, 1e9
    real[0, 0], far[1][0, 0] = -np.inf, -1e9
    everything = functools.partial(jax.value_and_grad, argnums=range(4))
    ours = everything(pooled)(fake, real, directions, 0.3, implementation=backend)
    assert_close(ours, in_float64(everything(all_pairs), *far, directions, 0.3))


@pytest.mark.parametrize("bad", ["fake", "real", "directions", "temperature", "both infinite"])
def test_bad_values_are_not_hidden(bad, backend):
    names = "fake", "real", "directions", "temperature"
    args = dict(zip(names, (*samples(3, 1, 2, 2), np.float32(0.3)), strict=True))
    if bad == "both infinite":
        args["fake"][1, 0] = args["real"][0, 0] = np.inf
    elif bad == "temperature":
        args[bad] = jnp.float32(-1)
    else:
        args[bad][0, 0] = np.nan
    value, gradients = with_gradients(pooled, 4, implementation=backend)(*args.values())
    assert np.isnan(value) and all(np.isnan(gradient).all() for gradient in gradients[:2])


@pytest.mark.parametrize("kind", [0, 1])
def test_one_nan_among_many_samples(kind):
    args = samples(3000, 2000, 2, 40)
    args[kind][1234, 17] = np.nan
    value, gradients = with_gradients(pooled, 2)(*args)
    assert np.isnan(value) and all(np.isnan(gradient).all() for gradient in gradients)


def test_constant_data_is_a_coin_toss():
    histogram = np.array([0.25, 0.5, 0.25])
    value, gradient = jax.value_and_grad(loss)(np.full(3, 7.0), np.full(2, 7.0), num_fakes=2)
    assert value == pytest.approx(np.sum((histogram - 1 / 3) ** 2)) and all_finite(gradient)


def test_empty_bins_have_finite_derivatives():
    function = functools.partial(loss, temperature=0.1, divergence="kl", num_fakes=3)
    args = np.array([100.0, 1e30]), np.zeros(1)
    value, hessian = jax.jit(lambda *a: (function(*a), jax.hessian(function)(*a)))(*args)
    assert value == pytest.approx(np.log(4)) and all_finite(hessian)


def test_dtypes():
    fake, real, directions = samples(3, 2, 2, 2)
    half = fake.astype(jnp.bfloat16)
    value, gradient = jax.value_and_grad(pooled)(half, real > 0, directions)
    assert (value.dtype, gradient.dtype) == (jnp.float32, jnp.bfloat16)
    assert_close(value, in_float64(all_pairs, half, 1.0 * (real > 0), directions))
    wide = [in_float64(jax.grad(f), fake, real, directions) for f in (pooled, all_pairs)]
    assert_close(*wide, 1e-12)


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(4, 3), (4,)], {}, r"\(4, 3\).*\(4,\).*reshape"),
        ([(), ()], {}, "must be"),
        ([(4,), (0,)], {}, "empty"),
        ([(4, 2), (3, 2)], {}, "neither"),
        ([(4,), (3,)], {"num_fakes": 0}, "num_fakes"),
        ([(4,), (3,)], {"temperature": 0.0}, "positive"),
        ([(4,), (3,)], {"divergence": "l3"}, "Unknown divergence"),
        ([(4,), (3,)], {"num_worst": 2}, "only 1"),
    ],
)
def test_errors(shapes, options, message):
    with pytest.raises(ValueError, match=message):
        loss(*map(np.zeros, shapes), **options)
