"""The elementwise kernel, and the derivative rule that large inputs take on every platform."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import gpulosses
from gpulosses._core.dispatch import Need
from gpulosses._elementwise import apply
from tests import kernels
from tests.compare import assert_close, in_float64

OPTIONS = {
    "binary_cross_entropy": {"log_floor": -3.0},
    "sigmoid_binary_cross_entropy": {"positive_weight": 3.0},
    "sigmoid_focal_loss": {"alpha": 0.25},
    "log_cosh": {},
}
SHAPE = (3, 700_001) if kernels.ON_HOPPER else (3, 3001)


def draw(shape=SHAPE):
    return np.random.default_rng(0).uniform(0.01, 0.99, (3, *shape)).astype(np.float32)


def bind(name, implementation, reduction="mean"):
    options = dict(OPTIONS[name], reduction=reduction, implementation=implementation)
    return functools.partial(getattr(gpulosses, name), **options)


@pytest.fixture
def every_size_is_large(monkeypatch, kernel_support):
    monkeypatch.setattr(apply, "has_entries", lambda *_: Need(True, ""))


@pytest.mark.parametrize(
    ("name", "dtype", "label_dtype"),
    [
        ("binary_cross_entropy", "float32", "bfloat16"),
        ("sigmoid_binary_cross_entropy", "bfloat16", "bool"),
        ("sigmoid_focal_loss", "float32", "int32"),
        ("log_cosh", "bfloat16", "uint8"),
    ],
)
def test_masked_weighted_mean_matches_float64(name, dtype, label_dtype, mosaic):
    x, y, weights = draw()
    x, y, kept = x.astype(jnp.dtype(dtype)), y.round().astype(jnp.dtype(label_dtype)), weights > 0.2

    def loss(implementation, x, weights):
        return bind(name, implementation)(x, y, where=kept, weights=weights)

    truth = in_float64(jax.value_and_grad(functools.partial(loss, "xla"), (0, 1)), x, weights)
    x[~kept] = np.nan
    huge = jax.value_and_grad(functools.partial(loss, mosaic), (0, 1))(
        x, np.float32(1e38) * weights
    )
    assert_close(huge[0], truth[0], 1e-5)
    value, gradients = jax.value_and_grad(functools.partial(loss, mosaic), (0, 1))(x, weights)
    assert gradients[0].dtype == dtype and not gradients[0][~kept].any()
    assert_close((value, gradients[1]), (truth[0], truth[1][1]), 1e-5)
    assert_close(gradients[0], truth[1][0], 16 * float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize("name", OPTIONS)
def test_limits_and_bad_values_match_xla(name, mosaic):
    edges = [0, 1, 0.5, -1, 2, 1e-30, 1e30, np.inf, -np.inf, np.nan]
    x, y = (np.resize(a, 4099).astype(np.float32) for a in np.meshgrid(edges, edges))
    results = (jax.value_and_grad(bind(name, way, "sum"))(x, y) for way in (mosaic, "xla"))
    for ours, expected in zip(*results, strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-5, atol=1e-37)


@pytest.mark.parametrize("shape", [(), (5,), (2**13,), (2**13 + 2**11,)], ids=str)
def test_short_and_aligned_sizes(shape, mosaic):
    x = draw(shape)[0]
    value, gradient = jax.value_and_grad(bind("log_cosh", mosaic, "sum"))(x)
    assert_close((value, gradient), (np.log(np.cosh(x.astype(float))).sum(), np.tanh(x)), 1e-5)
    assert_close(bind("log_cosh", mosaic, "sum")(x), value, 1e-6)


@pytest.mark.across_versions
def test_transforms_of_large_inputs(every_size_is_large):
    def results(implementation, x, y):
        loss = bind("sigmoid_binary_cross_entropy", implementation)
        scanned = jax.grad(lambda x: jax.lax.map(lambda row: loss(row, y[0]) ** 2, x).sum())
        return (
            jax.hessian(loss, (0, 1))(x, y),
            jax.jvp(loss, (x, y), (y, x)),
            jax.grad(jax.checkpoint(loss), 1)(x, y),
            jax.vmap(jax.value_and_grad(loss))(x, y),
            jax.grad(lambda x: scanned(x).sum())(x),
        )

    x, y, _ = draw((2, 7))
    truth = in_float64(functools.partial(results, "xla"), x, y)
    assert_close(jax.jit(functools.partial(results, None))(x, y), truth, 1e-5)


def test_curvature_at_infinite_logits_of_large_inputs(every_size_is_large):
    loss = functools.partial(gpulosses.sigmoid_binary_cross_entropy, reduction="sum")
    hessian = jax.hessian(loss)(jnp.array([jnp.inf, 0, -jnp.inf]), jnp.array([1.0, 1, 0]))
    np.testing.assert_array_equal(hessian, np.diag([0, 0.25, 0]))


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.across_versions
def test_large_inputs_on_two_devices(every_size_is_large):
    x, y, _ = draw((2, 9))
    mesh, loss = jax.make_mesh((2,), ("batch",)), bind("sigmoid_focal_loss", None, "sum")
    summed = jax.shard_map(
        lambda x, y: jax.lax.psum(loss(x, y), "batch"),
        mesh=mesh,
        in_specs=P("batch"),
        out_specs=P(),
    )
    expected = jax.value_and_grad(bind("sigmoid_focal_loss", "xla", "sum"))(x, y)
    sharded = jax.device_put((x, y), NamedSharding(mesh, P("batch")))
    with jax.set_mesh(mesh):
        results = [jax.jit(jax.value_and_grad(f))(*sharded) for f in (loss, summed)]
    assert_close(results, [expected] * 2, 1e-6)


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_predictions_shared_between_devices(every_size_is_large):
    x, y, _ = draw((2, 9))
    mesh, loss = jax.make_mesh((2,), ("batch",), (AxisType.Auto,)), bind("log_cosh", None, "sum")
    each = jax.shard_map(
        lambda x, y: loss(x.astype(jnp.bfloat16), y)[None],
        mesh=mesh,
        in_specs=(P(), P("batch")),
        out_specs=P("batch"),
    )
    gradient = jax.jit(jax.grad(lambda x: each(x, y).sum()))(x[:1])
    assert_close(gradient[0], np.tanh(x[0] - y).sum(axis=0), 0.02)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.across_versions
def test_kernel_lowers_under_a_mesh(axis_type, kernel_support):
    loss = bind("binary_cross_entropy", None)
    for size in 1, 2:
        mesh = jax.sharding.AbstractMesh((size,), ("batch",), (axis_type,))
        x = jax.ShapeDtypeStruct((2**23,), jnp.float32, sharding=NamedSharding(mesh, P("batch")))
        mean = jax.shard_map(
            lambda x, y: jax.lax.pmean(loss(x, y), "batch"), in_specs=P("batch"), out_specs=P()
        )
        with jax.sharding.use_abstract_mesh(mesh):
            assert kernels.count(jax.grad(mean), x, x) == 1
            # Along `Auto` axes the compiler splits the loss, and only then asks for the kernel.
            is_deferred = size > 1 and axis_type == AxisType.Auto
            assert kernels.count(jax.grad(loss), x, x) == (not is_deferred)


def test_mask_stops_bad_tangents(mosaic):
    x, y, _ = draw((5,))
    kept = np.arange(5) > 0
    loss = functools.partial(bind("log_cosh", mosaic, "sum"), targets=y, where=kept)
    _, change = jax.jvp(loss, (x,), (np.where(kept, x, np.nan),))
    assert_close(change, np.tanh(x - y)[kept] @ x[kept])
    assert jax.grad(lambda x: jnp.inf * loss(x))(x)[0] == 0


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.across_versions
def test_large_gradients_take_the_kernel(name, kernel_support):
    x, loss = jax.ShapeDtypeStruct((2**15, 2**12 + 1), jnp.bfloat16), bind(name, None)
    with jax.enable_x64():
        assert kernels.count(jax.value_and_grad(loss), x, x) == 1
    masked = jax.grad(lambda x, y: bind(name, "mosaic")(x, y, where=y, weights=2))
    assert kernels.count(masked, x, x.update(dtype=bool)) == 1
    assert kernels.count(loss, x, x) == 0
    assert kernels.count(jax.grad(loss), *draw((9,))[:2]) == 0


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"reduction": "none"}, "reduction"),
        ({"logits": np.ones((2, 3), np.float16)}, "float32 or bfloat16 `logits`"),
        ({"logits": np.float32(1)}, "one entry"),
        ({"weights": np.ones(3)}, "one entry"),
        ({"gamma": 1.5}, "whole"),
        ({"implementation": "triton"}, "Unknown implementation"),
    ],
)
def test_naming_the_kernel_says_why_it_cannot_run(changes, reason):
    ones = np.ones((2, 3), np.float32)
    given = {"logits": ones, "labels": ones, "reduction": "sum", "implementation": "mosaic"}
    with pytest.raises(ValueError, match=reason):
        gpulosses.sigmoid_focal_loss(**given | changes)
