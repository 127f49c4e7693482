import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gpulosses import linear_softmax_cross_entropy as linear
from gpulosses._core.blocks import BatchBlocks
from tests import kernels
from tests.compare import assert_close, in_a_scan, in_float64, repeats_one_label
from tests.cross_entropy.test_cross_entropy import draw, textbook, with_gradients

pytestmark = repeats_one_label

NUM_CLASSES = 20_011 if kernels.ON_HOPPER else 11


def arguments(dtype="float32", num_rows=6, num_classes=NUM_CLASSES):
    """Features, kernel, bias, labels, weights, smoothing, z-loss and class weights."""
    rng = np.random.default_rng(1)
    shapes = (2, num_rows // 2, 8), (8, num_classes), (num_classes,)
    factors = [(rng.normal(size=shape) / 2).astype(jnp.dtype(dtype)) for shape in shapes]
    _, labels, weights = draw(num_rows, num_classes)
    return (
        *factors,
        labels.reshape(2, -1),
        weights.reshape(2, -1),
        *np.float32([0.1, 0.01]),
        np.float32(1 + np.arange(num_classes) % 5),
    )


def ours(
    features, kernel, bias, labels, weights, smoothing, z_loss, by_class, block_size=4, **options
):
    options |= {"class_weights": by_class}
    options |= {"label_smoothing": smoothing, "z_loss": z_loss, "block_size": block_size}
    return linear(
        features, kernel, labels, bias=bias, weights=weights, ignore_index=-100, **options
    )


def reference(features, kernel, bias, *rest, reduction="mean"):
    return textbook(features @ kernel + bias[None, None], *rest, reduction=reduction)


@pytest.mark.parametrize(
    ("dtype", "reduction"), [("float32", "mean"), ("float32", "none"), ("bfloat16", "sum")]
)
def test_every_gradient_matches_float64(dtype, reduction, implementation):
    args = arguments(dtype)
    truth = in_float64(
        functools.partial(
            with_gradients, functools.partial(reference, reduction=reduction), scale=3.0
        ),
        *args,
    )
    args[0][0, 1] = np.nan  # This example is ignored.
    loss = functools.partial(ours, reduction=reduction, implementation=implementation)
    results = jax.jit(functools.partial(with_gradients, loss, scale=3.0))(*args)
    assert [x.dtype for x in results[:4]] == ["float32", dtype, dtype, dtype]
    assert_close(results[1:4], truth[1:4], 1e-5 if dtype == "float32" else 2**-7)
    assert_close((results[0], results[4:]), (truth[0], truth[4:]), 2e-5)
    assert not results[1][0, 1].any()


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_many_blocks_are_summed_in_float32(implementation):
    features, kernel = np.ones((2000, 1), jnp.bfloat16), np.zeros((1, 2), jnp.bfloat16)
    options = {"reduction": "sum", "block_size": 1, "implementation": implementation}
    gradient = jax.grad(lambda kernel: linear(features, kernel, 0, **options))(kernel)
    np.testing.assert_array_equal(np.float32(gradient), [[-1000, 1000]])


@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_loss_scale_reaches_float16_gradients(reduction):
    features, kernel, bias, labels, weights, *options = arguments("float16")

    def scaled(loss, *factors):
        return (
            1e9
            * loss(*factors, labels, 1e-9 * jnp.asarray(weights, factors[2].dtype), *options).sum()
        )

    gradient = jax.grad(scaled, (1, 2, 3))
    bias = np.float32(bias)
    plain = functools.partial(textbook_of_factors, reduction=reduction)
    truth = in_float64(functools.partial(gradient, plain), features, kernel, bias)
    assert_close(
        gradient(functools.partial(ours, reduction=reduction), features, kernel, bias), truth, 2e-3
    )


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_float16_takes_class_weights_of_any_size(smoothing):
    features, kernel, *_, by_class = arguments("float16")
    labels, options = np.arange(6).reshape(2, 3), {"label_smoothing": smoothing}

    def gradient(loss, *args):
        return jax.grad(lambda x, w, c: loss(x, w, class_weights=c, **options))(*args)

    plain = lambda x, w, **options: textbook(x @ w, labels, **options)  # noqa: E731
    mean = functools.partial(linear, labels=labels, reduction="mean")
    truth = in_float64(functools.partial(gradient, plain), features, kernel, by_class)
    for size in np.float32([1e-8, 300, 3e37]):
        assert_close(gradient(mean, features, kernel, size * by_class), truth, 2e-3)


def test_float16_rows_keep_their_own_scales():
    features, kernel, _, labels, *_ = arguments("float16")

    def gradient(weights, implementation=None):
        options = {"weights": weights, "implementation": implementation}
        return jax.grad(lambda x: linear(x, kernel, labels % 5, **options).sum())(features)

    weights = np.float32([[np.inf, 1e12, 1], [1, 1, 1]])
    assert_close(gradient(weights)[1], gradient(weights, "xla")[1], 2e-3)
    _, change = jax.jvp(gradient, (np.zeros(3, np.float32),), (np.ones(3, np.float32),))
    assert_close(change, gradient(1.0, "xla"), 2e-3)


def textbook_of_factors(*args, reduction):
    return reference(*args[:5], *map(float, args[5:7]), np.float64(args[7]), reduction=reduction)


def test_bad_values_and_empty_masks():
    features, kernel, bias, labels, *_ = arguments()
    labels = np.abs(labels) % 5

    @jax.jit
    def results(labels, where, bias):
        def loss(features, kernel):
            return jnp.sqrt(
                linear(features, kernel, labels, bias=bias, where=where, reduction="mean")
            )

        return jax.value_and_grad(loss, (0, 1))(features, kernel)

    value, (d_features, _) = results(labels + NUM_CLASSES * np.eye(2, 3, 2, int), True, bias)
    assert np.isnan(value) and np.isnan(d_features[0, 2]).all()
    assert not any(x.any() for x in jax.tree.leaves(results(labels, False, bias)))
    value, (_, d_kernel) = results(
        labels, True, np.where(np.arange(NUM_CLASSES) < 5, bias, -np.inf)
    )
    assert_close(value**2, reference(features, kernel[:, :5], bias[:5], labels), 1e-5)
    assert np.isfinite(d_kernel).all() and not d_kernel[:, 5:].any()


@pytest.mark.across_versions
def test_transforms_of_a_mean():
    def results(loss, forward_loss, features, kernel, *rest):
        def total(features, kernel, loss=loss):
            return jnp.sum(loss(features, kernel, *rest, reduction="mean") ** 2)

        gradient = jax.grad(in_a_scan(jax.checkpoint(total)), (0, 1))
        return (
            jax.grad(lambda *x: sum(jnp.sum(g**2) for g in gradient(*x)), (0, 1))(features, kernel),
            jax.hessian(total)(features, kernel),
            jax.vmap(jax.grad(total, 1), (None, 0))(features, jnp.stack([kernel, -kernel])),
            jax.jvp(functools.partial(total, loss=forward_loss), *[(features, kernel)] * 2),
        )

    args, forward = arguments(), functools.partial(ours, implementation="xla")
    truth = in_float64(functools.partial(results, reference, reference), *args)
    assert_close(jax.jit(functools.partial(results, ours, forward))(*args), truth)


@pytest.mark.parametrize(
    "options", [{"reduction": "mean"}, {}, {"reduction": "mean", "implementation": "xla"}], ids=str
)
@pytest.mark.across_versions
def test_holds_only_a_block_of_logits(options):
    shapes = [jax.ShapeDtypeStruct(shape, "float32") for shape in [(2**16, 16), (16, 2**13)]]
    gradient = jax.grad(lambda *x: linear(*x, 0, block_size=512, **options).sum(), (0, 1))
    scratch = jax.jit(gradient).lower(*shapes).compile().memory_analysis().temp_size_in_bytes
    assert scratch < 4 * 2**16 * 2**13 / 16


@pytest.mark.parametrize(("dtype", "in_xla"), [("bfloat16", 2), ("float32", 3)])
@pytest.mark.across_versions
def test_a_mean_takes_three_products_and_one_kernel(dtype, in_xla, kernel_support):
    shapes = [jax.ShapeDtypeStruct(shape, dtype) for shape in [(5000, 64), (64, 131072)]]
    gradient = jax.value_and_grad(lambda *x: linear(*x, 0, reduction="mean"), (0, 1))
    text = kernels.lower_for_cuda(gradient, *shapes)
    assert text.count("dot_general") == in_xla and text.count("@mosaic_gpu") == 1


def test_bad_arguments():
    features, kernel, labels = np.ones((4, 3)), np.ones((3, 5)), np.zeros(4, int)
    for changes, message in [
        ({"kernel": kernel.T}, r"pass `weight.T`"),
        ({"labels": labels[:, None]}, r"`labels` has shape \(4, 1\)"),
        ({"bias": np.ones(3)}, r"`bias` has shape \(3,\)"),
        ({"where": np.ones((4, 5), bool)}, r"`where` has shape \(4, 5\)"),
        ({"features": features[:0], "labels": labels[:0]}, "empty"),
        ({"kernel": kernel[:, :0]}, "empty"),
        ({"block_size": 0}, "`block_size` must be"),
        ({"label_smoothing": 2.0}, "`label_smoothing` must be"),
        ({"reduction": "average"}, "Unknown reduction"),
    ]:
        with pytest.raises(ValueError, match=message):
            linear(**{"features": features, "kernel": kernel, "labels": labels} | changes)


@pytest.mark.parametrize("shape", [(), (1,), (1000,), (5, 7), (300, 2), (3, 11, 4)], ids=str)
def test_blocks_hold_every_example_once(shape):
    examples = np.arange(1, 1 + np.prod(shape), dtype=np.int32).reshape(shape)
    for most in 1, 6, 300, 2000:
        tiling = BatchBlocks(examples, most)
        blocks = tiling.split(jnp.asarray(examples))
        assert blocks[0].size <= most and np.count_nonzero(blocks) == examples.size
        assert blocks.size < 1.5 * examples.size
        np.testing.assert_array_equal(tiling.join(blocks), examples)
