"""The kernel for short rows, in each way that threads share a row, and the losses on it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gpulosses as g
from tests import kernels
from tests.compare import assert_close, in_float64
from tests.meshes import mesh_of, put

pytestmark = pytest.mark.across_versions


def normals(count, *shape):
    return np.float32(np.random.default_rng(shape).normal(size=(count, *shape)))


def formula(x, per_row, per_group):
    x = x.astype(jnp.float32)
    shifted = x - jnp.max(x) + jnp.arange(len(x), dtype=x.dtype) / len(x)
    return [shifted * per_group, jnp.sum(x * x) * per_row]


def vectors(*row):
    return [formula(*row)[0], row[0].astype(jnp.float32) ** 2]


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((2, 300, 3), "float32"),  # A thread has a row.
        ((2, 521, 17), "bfloat16"),  # Two threads have one, through shared memory.
        ((1, 9, 301), "float32"),  # A warp has one.
        ((2, 3, 1000), "bfloat16"),  # A block has one.
        *(
            pytest.param((3, 2**22 // length + 1, length), dtype, marks=kernels.on_gpu)
            for length in (2, 5, 8, 16, 33, 100, 256, 257, 896, 897, 4099, 8192)
            for dtype in ("float32", "bfloat16")
        ),
    ],
    ids=str,
)
def test_maps_and_sums_match_float64(shape, dtype, mosaic, monkeypatch):
    from gpulosses._mosaic import short_rows

    if not kernels.ON_HOPPER:  # A block then takes several tiles, each in several steps.
        monkeypatch.setattr(short_rows, "_MIN_BLOCKS", 1)
        monkeypatch.setattr(short_rows, "_SUMMING_BLOCKS", 2)
        monkeypatch.setattr(short_rows, "_MAX_STEPS", 2)
    x, y = normals(2, *shape)
    args = x.astype(dtype), y[..., :1], y[:, :1]
    mapped = jax.jit(functools.partial(short_rows.map_rows, "test", formula))(*args)
    sums = jax.jit(functools.partial(short_rows.sum_rows, "test", vectors))(*args)
    x, per_row, per_group = map(np.float64, args)
    first = (x - x.max(-1, keepdims=True) + np.arange(shape[2]) / shape[2]) * per_group
    np.testing.assert_allclose(mapped[0], first, 1e-5, 1e-5)
    np.testing.assert_allclose(mapped[1], (x * x).sum(-1, keepdims=True) * per_row, 1e-5)
    assert_close(sums, [first.sum(1), (x * x).sum(1)], 1e-5)


def probabilities(y):
    return jax.nn.softmax(3 * y)


# Our loss, optax's, and how to make the second input from normal numbers.
ROW_LOSSES = {
    name: (getattr(g, name), getattr(optax.losses, name), make)
    for name, make in [
        ("softmax_cross_entropy", probabilities),
        ("softmax_cross_entropy_with_integer_labels", lambda y: y.argmax(-1)),
        ("poly_loss_cross_entropy", probabilities),
        ("cosine_distance", lambda y: y),
    ]
}


@pytest.mark.parametrize("name", ROW_LOSSES)
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((2, 3, 7), "float32"),
        *(
            pytest.param((5, 2**18 // length + 1, length), dtype, marks=kernels.on_gpu)
            for length, dtype in [(21, "bfloat16"), (768, "float32"), (3001, "bfloat16")]
        ),
    ],
    ids=str,
)
def test_unreduced_losses_take_any_cotangent(name, shape, dtype, mosaic):
    """The kernel writes the gradient of their mean before it knows what follows."""
    ours, theirs, make = ROW_LOSSES[name]
    x, y, weights = normals(3, *shape)
    x, y, weights = x.astype(dtype), np.asarray(make(y)), weights[..., 0]
    kept = np.arange(weights.size).reshape(weights.shape) % 5 != 1
    positions = (0, 1) if y.dtype.kind == "f" else (0,)

    def results(loss, x, y):
        losses, pullback = jax.vjp(loss, x, y)
        cotangents = jnp.full_like(losses, 1 / losses.size), 1e20 * losses
        return losses, [pullback(z)[: len(positions)] for z in cotangents]

    def plain(x, y):
        losses = theirs(x, y) * jnp.asarray(weights, x.dtype)
        return jnp.where(kept, losses, weights * (name == "cosine_distance") * np.float64(1))

    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        truth = in_float64(functools.partial(results, plain), x, y)
    x[~kept] = np.nan
    options = {"where": kept[..., None], "weights": weights, "implementation": mosaic}
    losses, gradients = jax.jit(functools.partial(results, functools.partial(ours, **options)))(
        x, y
    )
    assert_close(losses, truth[0], 1e-5)
    assert_close(gradients, truth[1], 1e-5 if dtype == "float32" else 8e-3)


def test_dice_keeps_masked_pixels_out_of_its_derivatives(mosaic):
    x, y, tangent = normals(3, 2, 9, 3)
    kept = np.arange(18).reshape(2, 9) > 10  # The first example has none.
    tangent[~kept] = np.inf

    def derivatives(implementation):
        def loss(x):
            return g.dice_loss(x, y.argmax(-1), where=kept, implementation=implementation)

        return jax.vjp(loss, x)[1](np.float32([np.inf, 1])), jax.jvp(loss, (x,), (tangent,))

    assert_close(*(jax.jit(derivatives, static_argnums=0)(z) for z in (mosaic, "xla")), 1e-5)


@pytest.mark.parametrize("name", [*ROW_LOSSES, "dice_loss"])
@pytest.mark.slow
def test_other_arguments_may_be_sharded_where_the_first_is_not(name):
    x, y = normals(2, 8, 512, 8)
    y, kept = y.argmax(-1) if "integer" in name else np.asarray(probabilities(y)), x[..., :1] > 0
    is_dice = name == "dice_loss"
    given = y, kept[..., 0] if is_dice else kept, np.exp(x[:, 0, 0] if is_dice else x[..., 0])

    @jax.jit
    @jax.grad
    def gradient(x, y, where, weights):
        loss = functools.partial(getattr(g, name), x, y, where=where)
        return loss(weights=weights).mean() + loss(reduction="mean").mean()

    for position in range(3):
        specs = [jax.P("batch") if i == position else jax.P() for i in range(-1, 3)]
        sharded = put(mesh_of(jax.sharding.AxisType.Explicit), specs, [x, *given])
        assert_close(gradient(*sharded), gradient(x, *given), 1e-5)


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_an_option_may_be_sharded_where_the_rows_are_not(implementation):
    x, y = normals(2, 8, 4)

    @jax.jit
    @jax.grad
    def gradient(x, option):
        triplets = g.triplet_margin_loss(x, y, -y, margin=option, implementation=implementation)
        poly = g.poly_loss_cross_entropy(x, y, epsilon=option, implementation=implementation)
        return jnp.sum(triplets + poly)

    mesh = mesh_of(jax.sharding.AxisType.Explicit)
    sharded = put(mesh, [jax.P(), jax.P("batch")], [x, y[:, 0]])
    with jax.set_mesh(mesh):
        ours = gradient(*sharded)
    assert_close(ours, gradient(x, y[:, 0]), 1e-5)


@pytest.mark.parametrize(
    ("loss", "shape", "dtype", "reason"),
    [
        (g.cosine_distance, (4096, 768), "bfloat16", "the cosine kernel"),
        (g.cosine_distance, (16, 768), "float32", "the cosine kernel"),
        (jax.vmap(g.cosine_distance), (4096, 768), "float32", "faster under `vmap`"),
        (g.poly_loss_cross_entropy, (100, 10), "float32", "the PolyLoss kernel"),
        (lambda x, y: g.triplet_margin_loss(x, y, -y), (9, 64), "float32", "the triplet kernel"),
        (lambda x, y: g.triplet_margin_loss(x, y, -y, -1, 3), (9, 64), "float32", "number 2"),
        (g.cosine_distance, (64, 8193), "float32", "rows of 2 to 8,192"),
        (g.cosine_distance, (4096, 768), "float16", "float16"),
        (lambda x, y: g.cosine_distance(x, y[0]), (4096, 768), "float32", "broadcast input"),
        (functools.partial(g.cosine_distance, axis=0), (768, 999), "float32", "leading `axis`"),
        (g.softmax_cross_entropy, (2**16, 10), "float32", "the soft cross-entropy kernel"),
        (g.softmax_cross_entropy, (99, 50257), "bfloat16", "the soft cross-entropy kernel"),
        (g.kl_divergence, (99, 50257), "float32", "XLA is as fast"),
        (g.kl_divergence, (999, 50257), "bfloat16", "the divergence kernel"),
        (functools.partial(g.log_cosh, reduction="mean"), (2**20, 3), "float32", "as fast"),
        (functools.partial(g.log_cosh, reduction="mean"), (999983, 3), "float32", "wise kernel"),
        (g.dice_loss, (2, 99, 99, 5), "bfloat16", "the dice kernel"),
        (g.dice_loss, (9, 99, 5), "float32", "the one-launch dice kernel"),
        (g.dice_loss, (9999, 4, 5), "float32", "so few pixels"),
        (functools.partial(g.dice_loss, class_axis=1), (2, 5, 9999), "float32", "last axis"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_default_back_end(loss, shape, dtype, reason, kernel_support):
    x = jax.ShapeDtypeStruct(shape, dtype)
    with kernels.replaced_by_references():
        [choice] = g.explain(jax.value_and_grad(lambda x, y: loss(x, y).mean()), x, x)
    assert reason in choice.reason
    assert choice.backend == ("mosaic" if reason.endswith("kernel") else "xla")
