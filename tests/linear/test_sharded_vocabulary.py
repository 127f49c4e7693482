"""The linear cross-entropy on a mesh with one axis for examples and one for classes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import gpulosses
from tests import kernels
from tests.compare import assert_close
from tests.meshes import AXIS_TYPES, exchanged, mesh_of, put

SPECS = P("batch"), P(None, "classes"), P("classes"), P("batch"), P(), P("batch")
FLOATS = range(5)
MANUAL = {"class_axis_name": "classes"}


def arguments(dtype=np.float32, num_classes=200):
    rng = np.random.default_rng(0)
    features, kernel, bias, weights = (
        rng.normal(size=shape).astype(np.float32)
        for shape in [(4, 15, 6), (6, num_classes), (num_classes,), (4, 15)]
    )
    labels = rng.integers(num_classes, size=(4, 15))
    labels[0, :5] = -100, 0, num_classes // 2 - 1, num_classes // 2, num_classes - 1
    return [features.astype(dtype), kernel.astype(dtype), bias, weights**2, np.float32(0.1), labels]


def loss(features, kernel, bias, weights, smoothing, labels, reduction="mean", **options):
    options |= {"ignore_index": -100, "z_loss": 0.01, "block_size": 16, "reduction": reduction}
    return gpulosses.linear_softmax_cross_entropy(
        features, kernel, labels, bias=bias, weights=weights, label_smoothing=smoothing, **options
    )


def mapped(reduction="mean", check_vma=True, **options):
    options |= MANUAL | ({} if reduction == "none" else {"axis_name": "batch"})
    return jax.shard_map(
        functools.partial(loss, reduction=reduction, **options),
        mesh=mesh_of(batch=2, classes=2),
        in_specs=SPECS,
        out_specs=P("batch") if reduction == "none" else P(),
        check_vma=check_vma,
    )


def with_gradients(function):
    return jax.jit(jax.value_and_grad(lambda *args: jnp.sum(function(*args) ** 2), FLOATS))


@pytest.mark.parametrize(
    ("reduction", "dtype"), [("mean", "float32"), ("none", "float32"), ("sum", "float16")]
)
@pytest.mark.across_versions
def test_matches_one_device_and_gathers_no_classes(reduction, dtype):
    args, whole = arguments(dtype), functools.partial(loss, reduction=reduction)
    if dtype == "float16":
        args[3] /= 1000
    expected = with_gradients(whole)(*args)
    cases = [(whole, AXIS_TYPES[0]), (whole, AXIS_TYPES[1]), (mapped(reduction), AXIS_TYPES[0])]
    for function, axis_type in cases:
        sharded = put(mesh_of(axis_type, batch=2, classes=2), SPECS, args)
        compiled = with_gradients(function).lower(*sharded).compile()
        assert_close(compiled(*sharded), expected, 1e-5 if dtype == "float32" else 2e-3)
        # The largest is a device's part of the kernel's gradient. A block of logits is larger.
        assert max(size for _, size in exchanged(compiled)) == 6 * 100


def test_class_weights_are_sharded_as_the_bias_is():
    def weighted(*args, **options):
        return loss(*args, class_weights=jnp.exp(args[2]), **options)

    args, mesh = arguments(), mesh_of(AXIS_TYPES[1], batch=2, classes=2)
    manual = functools.partial(weighted, axis_name="batch", **MANUAL)
    manual = jax.shard_map(manual, mesh=mesh, in_specs=SPECS, out_specs=P())
    expected = with_gradients(weighted)(*args)
    for function in weighted, manual:
        assert_close(with_gradients(function)(*put(mesh, SPECS, args)), expected)


@pytest.mark.parametrize("options", [{"check_vma": False}, {"implementation": "xla"}], ids=str)
def test_other_ways_to_differentiate(options):
    args = arguments()
    assert_close(with_gradients(mapped(**options))(*args), with_gradients(loss)(*args), 1e-5)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.slow
def test_second_derivatives(check_vma):
    def penalty(function):
        gradients = jax.grad(function, FLOATS)
        return with_gradients(lambda *args: sum(jnp.sum(g**2) for g in gradients(*args)))

    args = arguments()
    assert_close(penalty(mapped(check_vma=check_vma))(*args), penalty(loss)(*args))


def test_a_device_with_no_possible_class_and_a_bad_label():
    features, kernel, bias, weights, _, labels = arguments()
    bias[:100], labels = -np.inf, 100 + labels % 100
    labels[1, 2], labels[2, 3] = 200, 7
    args = features, kernel, bias, weights, np.float32(0), labels
    ours = np.asarray(jax.jit(mapped("none"))(*args))
    assert np.isnan(ours[1, 2]) and ours[2, 3] == np.inf and np.isfinite(ours).sum() == 58
    np.testing.assert_allclose(ours, loss(*args, reduction="none"), rtol=1e-5)


def test_weight_sharded_along_the_batch_axis():
    args = arguments()
    for spec in P("batch"), P(None, "batch"):
        specs = SPECS[0], spec, P(), *SPECS[3:]
        sharded = put(mesh_of(AXIS_TYPES[1], batch=2), specs, args)
        assert_close(with_gradients(loss)(*sharded), with_gradients(loss)(*args), 1e-5)


def test_each_device_runs_the_kernel(kernel_support):
    args = arguments(num_classes=8192)
    assert kernels.count(jax.grad(mapped()), *args) == 1


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
@pytest.mark.parametrize("spec", [P("rows", "columns"), P(None, ("rows", "columns"))], ids=str)
def test_examples_sharded_along_any_axis_are_not_gathered(spec, axis_type):
    def mean(features, kernel, labels):
        options = {"reduction": "mean", "block_size": 64}
        return gpulosses.linear_softmax_cross_entropy(features, kernel, labels, **options)

    features = np.random.default_rng(0).normal(size=(8, 64, 6)).astype(np.float32)
    args = features, features[0, :6, :3], features[..., :3].argmax(-1)
    sharded = put(mesh_of(axis_type, rows=2, columns=2), [spec, P(), spec], args)
    step = jax.jit(jax.value_and_grad(mean, (0, 1)))
    compiled = step.lower(*sharded).compile()
    assert_close(compiled(*sharded), step(*args), 1e-5)
    assert max(size for _, size in exchanged(compiled)) == 6 * 3


@pytest.mark.across_versions
def test_explicit_axes_under_vmap_and_beside_manual_ones():
    args, mesh = arguments(), mesh_of(AXIS_TYPES[1], batch=2, classes=2)
    total = functools.partial(loss, reduction="sum")
    each = jax.vmap(total, (0, None, None, 0, None, 0))
    by_batch = tuple(spec if spec == P("batch") else P() for spec in SPECS)
    partly_manual = jax.shard_map(
        functools.partial(total, axis_name="batch"),
        mesh=mesh,
        in_specs=by_batch,
        out_specs=P(),
        axis_names={"batch"},
    )
    expected = with_gradients(total)(*args)
    with jax.set_mesh(mesh):
        for function, specs in (lambda *args: each(*args).sum(), SPECS), (partly_manual, by_batch):
            assert_close(with_gradients(function)(*put(mesh, specs, args)), expected, 1e-5)


def test_one_axis_cannot_split_both_examples_and_classes():
    with pytest.raises(ValueError, match="share an axis"):
        loss(*arguments(), axis_name=("hosts", "cards"), class_axis_name="cards")


def test_kernel_on_parts_of_the_vocabulary(mosaic):
    """`vmap` stands in for the devices, so that one GPU or the interpreter can run it."""
    features, kernel, bias, weights, smoothing, labels = arguments(num_classes=2200)
    features, weights, labels = features[0, :5], weights[0, :5], labels[0, :5]

    def in_parts(features, kernel, bias):
        def part(kernel, bias):
            rest = weights, smoothing, labels
            return loss(features, kernel, bias, *rest, implementation=mosaic, **MANUAL)

        return jax.vmap(part, (1, 0), axis_name="classes")(
            kernel.reshape(6, 2, -1), bias.reshape(2, -1)
        )[0]

    def whole(*args):
        return loss(*args, weights, smoothing, labels, implementation=mosaic)

    args = features, kernel, bias
    ours, expected = (jax.jit(jax.value_and_grad(f, range(3)))(*args) for f in (in_parts, whole))
    assert_close(ours, expected, 1e-5)
