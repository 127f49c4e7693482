"""Integer-label cross-entropy on XLA and in the kernel, against float64 and each other."""

import functools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from gpulosses import softmax_cross_entropy_with_integer_labels as cross_entropy
from tests import kernels
from tests.compare import assert_close, in_a_scan, in_float64, repeats_one_label
from tests.kernels import on_gpu
from tests.meshes import mesh_of

pytestmark = repeats_one_label


def textbook(
    logits,
    labels,
    weights=1.0,
    label_smoothing=0.0,
    z_loss=0.0,
    class_weights=None,
    reduction="mean",
):
    """A label of -100 is ignored."""
    log_total = jax.nn.logsumexp(logits, axis=-1)
    hot = jax.nn.one_hot(labels, logits.shape[-1], dtype=logits.dtype)
    by_class = 1 if class_weights is None else jnp.broadcast_to(class_weights, logits.shape)
    targets = by_class * ((1 - label_smoothing) * hot + label_smoothing / logits.shape[-1])
    weights, by_label = jnp.where(labels == -100, 0, weights), jnp.sum(by_class * hot, axis=-1)
    losses = jnp.sum(targets * (log_total[..., None] - logits), axis=-1)
    losses = weights * (losses + by_label * z_loss * log_total**2)
    if reduction == "none":
        return losses
    return losses.sum() / (jnp.sum(weights * by_label) if reduction == "mean" else 1)


def with_gradients(loss, *args, scale=1.0):
    """In every float argument. Each row of an unreduced loss gets its own cotangent."""

    def total(*args):
        values = loss(*args)
        return scale * jnp.vdot(values, 1 + jnp.arange(values.size, dtype=values.dtype)), values

    positions = [i for i, x in enumerate(args) if jnp.issubdtype(x.dtype, jnp.floating)]
    gradients, values = jax.grad(total, positions, has_aux=True)(*args)
    return values, *gradients


def draw(num_rows, num_classes, dtype="float32"):
    rng = np.random.default_rng(0)
    logits = (3 * rng.normal(size=(num_rows, num_classes))).astype(jnp.dtype(dtype))
    labels = rng.integers(num_classes, size=num_rows)
    labels[::4], labels[1], labels[2::8] = 0, -100, num_classes - 1
    return logits, labels, rng.uniform(size=num_rows).astype(np.float32)


@pytest.mark.parametrize(
    ("shape", "dtype", "reduction"),
    [
        ((3, 10), "float32", "mean"),
        ((4, 8203), "float32", "sum"),
        ((4, 4097), "bfloat16", "mean"),
        ((3, 1024), "float16", "mean"),
        ((3, 3500), "float32", "none"),
        *(
            pytest.param((37, size), dtype, reduction, marks=on_gpu)
            for size, dtype, reduction in [
                (1025, "bfloat16", "sum"),
                (3073, "float16", "mean"),
                (50257, "bfloat16", "mean"),
                (50257, "float16", "none"),
                (131072, "bfloat16", "mean"),
                (400_003, "float32", "mean"),
            ]
        ),
    ],
    ids=str,
)
@pytest.mark.across_versions
def test_every_option_matches_float64(shape, dtype, reduction, backend):
    def loss(logits, labels, weights, smoothing, z_loss):
        options = {"label_smoothing": smoothing, "z_loss": z_loss, "implementation": backend}
        return cross_entropy(
            logits, labels, weights=weights, ignore_index=-100, reduction=reduction, **options
        )

    args = *draw(*shape, dtype), np.float32(0.1), np.float32(0.01)
    reference = functools.partial(textbook, reduction=reduction)
    truth = in_float64(functools.partial(with_gradients, reference, scale=64.0), *args)
    args[0][1] = np.nan
    value, gradient, *rest = jax.jit(functools.partial(with_gradients, loss, scale=64.0))(*args)
    assert gradient.dtype == dtype and not gradient[1].any()
    assert_close((value, *rest), (truth[0], *truth[2:]), 2e-5)
    tolerance = 16 * float(jnp.finfo(dtype).eps)
    assert_close(gradient, truth[1], tolerance)
    np.testing.assert_allclose(np.float64(gradient), truth[1], tolerance, 64 * tolerance / shape[1])


@pytest.mark.parametrize(
    ("shape", "dtype", "reduction"),
    [
        ((4, 1100), "bfloat16", "mean"),
        ((4, 10), "float32", "none"),
        pytest.param((37, 50257), "float32", "sum", marks=on_gpu),
    ],
    ids=str,
)
def test_soft_cap(shape, dtype, reduction, backend):
    def loss(logits, labels, weights, cap):
        options = {"label_smoothing": 0.1, "implementation": backend, "reduction": reduction}
        return cross_entropy(
            logits, labels, weights=weights, ignore_index=-100, soft_cap=cap, **options
        )

    def reference(logits, labels, weights, cap):
        return textbook(cap * jnp.tanh(logits / cap), labels, weights, 0.1, reduction=reduction)

    args = *draw(*shape, dtype), np.float32(4)
    args[0][0, 1] = -1e30
    truth = in_float64(functools.partial(with_gradients, reference), *args)
    args[0][1], args[0][0, 1] = np.nan, -np.inf
    value, gradient, *rest = jax.jit(functools.partial(with_gradients, loss))(*args)
    assert_close((value, *rest), (truth[0], *truth[2:]), 2e-5)
    assert_close(gradient, truth[1], max(1e-5, float(jnp.finfo(dtype).eps)))


def test_soft_cap_of_a_nearly_certain_label_and_a_masked_class(backend):
    logits = np.float32([[40.3, -1.7, 0.2, np.nan]])
    capped = 30 * np.tanh(np.float64(logits[0, :3]) / 30)
    expected = np.exp(capped[1:] - capped[0]).sum(keepdims=True)
    assert_close(
        cross_entropy(logits[:, :3], [0], soft_cap=30, implementation=backend), expected, 2e-5
    )
    masked = functools.partial(cross_entropy, labels=[0], soft_cap=30, where=[[1, 1, 1, 0]])
    value, gradient = jax.value_and_grad(lambda x: masked(x)[0])(logits)
    assert_close((value, gradient[0, 3]), (expected[0], 0), 2e-5)


@pytest.mark.parametrize(
    ("shape", "dtype", "reduction", "smoothing"),
    [
        ((3, 10), "float32", "mean", None),
        ((3, 50), "float32", "none", 0.3),
        ((4, 4099), "bfloat16", "mean", 0.3),
        ((3, 8203), "float32", "none", 0.3),
        pytest.param((37, 50257), "bfloat16", "sum", 0.3, marks=on_gpu),
        pytest.param((37, 131072), "float32", "mean", 0.3, marks=on_gpu),
    ],
    ids=str,
)
def test_class_weights_match_float64(shape, dtype, reduction, smoothing, backend):
    options = {"label_smoothing": smoothing or 0.0, "z_loss": 0.01, "reduction": reduction}

    def loss(logits, labels, weights, class_weights):
        named = {"weights": weights, "class_weights": class_weights, "implementation": backend}
        return cross_entropy(logits, labels, ignore_index=-100, **named, **options)

    def reference(logits, labels, weights, class_weights):
        return textbook(logits, labels, weights, class_weights=class_weights, **options)

    args = *draw(*shape, dtype), np.float32(np.arange(1, 1 + shape[1]) % 7) ** 2
    truth = in_float64(functools.partial(with_gradients, reference), *args)
    value, gradient, *rest = jax.jit(functools.partial(with_gradients, loss))(*args)
    assert_close((value, *rest), (truth[0], *truth[2:]), 1e-4)
    tolerance, size = 16 * float(jnp.finfo(dtype).eps), np.abs(truth[1]).max() / shape[1]
    np.testing.assert_allclose(np.float64(gradient), truth[1], tolerance, tolerance * size)


def test_class_weights_under_transforms():
    logits, labels, _ = draw(3, 4100)

    def results(loss, logits, class_weights):
        def total(logits, class_weights):
            return loss(logits, labels % 9, class_weights=class_weights, label_smoothing=0.3)

        def penalty(*args):
            return sum(jnp.sum(x**2) for x in jax.grad(total, (0, 1))(*args))

        stacked = jnp.stack([class_weights, class_weights[::-1]])
        each = jax.vmap(jax.value_and_grad(total), (None, 0))(logits, stacked)
        return jax.grad(penalty, (0, 1))(logits, class_weights), each

    args, ours = (
        (logits, np.linspace(1, 3, 4100, dtype="f")),
        functools.partial(cross_entropy, reduction="mean"),
    )
    truth = in_float64(functools.partial(results, textbook), *args)
    assert_close(jax.jit(functools.partial(results, ours))(*args), truth)
    with pytest.raises(ValueError, match="4100 classes"):
        ours(logits, labels, class_weights=np.ones(3))
    with pytest.raises(ValueError, match="`class_weights` must be"):
        ours(logits, labels, class_weights=-args[1])


@pytest.mark.parametrize("size", [4, 3100, pytest.param(50257, marks=on_gpu)])
@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_limits_and_bad_values(size, reduction, backend):
    inf, nan, half = np.inf, np.nan, np.log(2)
    rows = [  # The first, middle and last logits, with -inf between; the label; loss; gradient.
        ([1e8, 1e8, 0], 0, half, [-0.5, 0.5, 0]),
        ([3e38, 0, -3e38], 1, 3e38, [1, -1, 0]),
        ([inf, 0, 1], 0, 0, [0, 0, 0]),
        ([inf, 0, inf], 2, half, [0.5, 0, -0.5]),
        ([inf, 0, 1], 1, inf, [1, -1, 0]),
        ([-inf, -inf, 5], 2, 0, [0, 0, 0]),
        ([0, -inf, 0], 1, inf, [0.5, -1, 0.5]),
        ([-inf, -inf, -inf], 0, nan, [nan] * 3),
        ([nan, 0, 1], 2, nan, [nan] * 3),
        ([0, 0, nan], 2, nan, [nan] * 3),
        ([0, 0, 1], 3, nan, [nan] * 3),
        ([0, 0, 1], 4, nan, [nan] * 3),
    ]
    entries, picks, losses, gradients = map(np.array, zip(*rows, strict=True))
    columns = [0, size // 2, size - 1]
    logits, labels = (
        np.full((len(rows), size), -inf, np.float32),
        np.array([*columns, size, -1])[picks],
    )
    logits[:, columns] = entries
    loss = functools.partial(cross_entropy, reduction=reduction, implementation=backend)
    ours = jax.vmap(jax.value_and_grad(loss))(logits, labels)
    np.testing.assert_allclose(ours[0], losses, rtol=1e-6)
    np.testing.assert_allclose(np.asarray(ours[1])[:, columns], gradients, rtol=1e-6)
    assert not np.delete(ours[1][:7], columns, axis=1).any()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tails_keep_their_relative_precision(dtype, backend):
    size, ulps = (40_001, 16) if kernels.ON_HOPPER else (3, 16 if backend == "xla" else 64)
    leads = np.geomspace(1e-3, 80, 200 if kernels.ON_HOPPER else 4)
    entries = np.stack([0.3 + leads, 0.3 + 0 * leads, 0.1 - leads / 20], 1).astype(jnp.dtype(dtype))
    logits = np.full((len(leads), size), -np.inf, entries.dtype)
    logits[:, :: size // 2] = entries
    loss = functools.partial(cross_entropy, labels=0, reduction="sum", implementation=backend)
    values, gradients = jax.vmap(jax.value_and_grad(loss))(logits)
    for row, value, gradient in zip(
        np.float64(entries), values, np.float64(gradients), strict=True
    ):
        odds = [mp.exp(mp.mpf(x) - mp.mpf(row[0])) for x in row[1:]]
        truth = [mp.log1p(sum(odds)), *(x / (1 + sum(odds)) for x in (-sum(odds), *odds))]
        ours = [float(value), *gradient[:: size // 2]]
        np.testing.assert_allclose(ours, np.float64(truth), ulps * float(jnp.finfo(dtype).eps))


def test_loss_scale_reaches_a_float16_gradient(backend):
    logits, labels, _ = draw(3, 200, "float16")
    loss = functools.partial(cross_entropy, labels=labels % 9, weights=1e-9, reduction="sum")
    gradient = jax.grad(lambda x: 1e9 * loss(x, implementation=backend))(logits)
    truth = in_float64(jax.grad(functools.partial(textbook, reduction="sum")), logits, labels % 9)
    assert_close(gradient, truth, 1e-3)


def test_mask_stops_bad_tangents_and_cotangents(backend):
    logits, labels, _ = draw(3, 5)
    options = {"ignore_index": -100, "reduction": "mean", "implementation": backend}
    loss = functools.partial(cross_entropy, labels=labels, **options)
    direction = np.where(labels[:, None] == -100, np.nan, logits)
    truth = jax.jvp(lambda x: textbook(x, labels), (logits,), (logits,))
    assert_close(jax.jvp(loss, (logits,), (direction,)), truth, 1e-5)
    assert not jax.grad(lambda x: jnp.inf * loss(x))(logits)[1].any()


def test_zero_weight_on_an_infinite_loss(backend):
    logits = np.float32([[-np.inf, 0], [0, 0]])
    loss = functools.partial(
        cross_entropy, logits, [0, 1], reduction="mean", implementation=backend
    )
    value, gradient = jax.value_and_grad(lambda weights: loss(weights=weights))(np.float32([0, 1]))
    np.testing.assert_allclose([value, *gradient], [np.log(2), np.inf, 0], atol=1e-6)


def test_traced_option_out_of_range_makes_the_gradient_nan(backend):
    loss = functools.partial(cross_entropy, labels=0, reduction="mean", implementation=backend)
    value, gradient = jax.value_and_grad(loss)(jnp.ones((2, 3)), z_loss=jnp.array(-1.0))
    assert np.isnan(value) and np.isnan(gradient).all()


def test_second_derivatives_of_long_rows():
    def curvature(loss, logits, labels, weights):
        gradient = jax.grad(in_a_scan(loss), (0, 2))

        def size(logits, weights):
            return sum(jnp.sum(g**2) for g in gradient(logits, labels, weights))

        return jax.grad(size, (0, 1))(logits, weights)

    def ours(logits, labels, weights):
        options = {"ignore_index": -100, "reduction": "mean", "z_loss": 0.1}
        return cross_entropy(logits, labels, weights=weights, **options)

    args = draw(3, 4100)
    truth = in_float64(functools.partial(curvature, functools.partial(textbook, z_loss=0.1)), *args)
    assert_close(jax.jit(functools.partial(curvature, ours))(*args), truth)


@pytest.mark.across_versions
def test_long_rows_on_two_devices():
    logits, labels, _ = draw(4, 4100)
    loss = functools.partial(cross_entropy, ignore_index=-100, reduction="sum")
    truth = jax.value_and_grad(textbook)(logits, labels, reduction="sum")
    for axis_type in AxisType.Auto, AxisType.Explicit:
        mesh = mesh_of(axis_type, batch=2)
        sharded = jax.device_put((logits, labels), NamedSharding(mesh, P("batch")))
        summed = jax.shard_map(
            lambda *local: jax.lax.psum(loss(*local), "batch"), in_specs=P("batch"), out_specs=P()
        )
        with jax.set_mesh(mesh):
            by_class = jax.device_put(logits, P(None, "batch"))
            assert_close(jax.jit(jax.value_and_grad(loss))(by_class, labels), truth, 1e-5)
            for function in loss, summed:
                assert_close(jax.jit(jax.value_and_grad(function))(*sharded), truth, 1e-5)


@pytest.mark.parametrize(
    ("size", "options", "count"),
    [
        (50257, {"reduction": "mean", "label_smoothing": 0.1, "z_loss": 0.1}, 1),
        (50257, {"reduction": "mean", "label_smoothing": 0.1, "class_weights": np.ones(50257)}, 1),
        (131072, {"where": np.ones(1, bool)}, 1),
        (10, {}, 1),
        (1, {}, 0),
        (10**6, {}, 0),
    ],
)
@pytest.mark.across_versions
def test_which_sizes_take_the_kernel(size, options, count, kernel_support):
    logits, labels = jax.ShapeDtypeStruct((70_000, size), "bfloat16"), np.zeros(70_000, int)
    with jax.enable_x64():
        gradient = jax.grad(lambda x: cross_entropy(x, labels, **options).sum())
        assert kernels.count(gradient, logits) == count


def test_class_masks_do_not_take_the_kernel():
    with pytest.raises(ValueError, match="not of classes"):
        cross_entropy(np.ones((2, 3)), [0, 1], where=np.ones((1, 3), bool), implementation="mosaic")


@on_gpu
def test_more_than_two_billion_logits(mosaic):
    num_blocks, size, num_classes = 43, 1000, 50257

    def block(index):
        logits = jax.random.normal(jax.random.key(index), (size, num_classes), jnp.bfloat16)
        return logits, jax.random.randint(jax.random.key(index), size, 0, num_classes)

    logits, labels = jax.lax.map(block, np.arange(num_blocks))
    assert logits.size > 2**31
    loss = functools.partial(cross_entropy, reduction="sum", implementation=mosaic)
    value, gradient = jax.jit(jax.value_and_grad(loss))(logits, labels)

    def compare(arrays):
        x, y, ours = arrays
        value, truth = jax.value_and_grad(textbook)(x.astype(jnp.float32), y, reduction="sum")
        return value, jnp.max(jnp.abs(ours.astype(jnp.float32) / truth - 1))

    values, errors = jax.lax.map(compare, (logits, labels, gradient))
    assert_close(value, values.sum(), 1e-5)
    assert np.all(errors < 2**-7)
