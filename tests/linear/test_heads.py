"""The options that the three heads share, on the plain path and on the fused one."""

import contextlib
import functools
import re
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import gpulosses
from tests import kernels
from tests.compare import assert_close, in_a_scan, in_float64
from tests.linear import reference
from tests.meshes import AXIS_TYPES, exchanged, mesh_of, put

ROUNDING = 2**-7  # Of gradients that pass through bfloat16.
_cache_key = jax.make_user_context(None)  # Keeps what a test traces with a stand-in to itself.


class Problem(NamedTuple):
    features: np.ndarray
    kernel: np.ndarray
    bias: np.ndarray
    labels: np.ndarray
    teacher_features: np.ndarray
    teacher_kernel: np.ndarray


def problem(shape=(2, 5), width=12, num_classes=300, dtype=jnp.bfloat16):
    rng = np.random.default_rng(0)

    def normal(*shape, scale=1.0):
        return (scale * rng.normal(size=shape)).astype(jnp.bfloat16).astype(dtype)

    student, teacher = (
        (normal(*shape, x), normal(x, num_classes, scale=2 / x**0.5)) for x in (width, width + 8)
    )
    labels = rng.integers(num_classes // 3, size=shape) * 3
    return Problem(*student, np.float32(normal(num_classes)), labels, *teacher)


def ours(head, x, **options):
    """Each token's loss. For the statistics, that is a sum of the three."""
    if options.get("transpose_kernel"):
        x = x._replace(kernel=x.kernel.T, teacher_kernel=x.teacher_kernel.T)
    if head == "statistics":
        token = gpulosses.linear_token_statistics(*x[:2], x.labels, bias=x.bias, **options)
        return mixed(*token)
    if head == "cross-entropy":
        return gpulosses.linear_softmax_cross_entropy(*x[:2], x.labels, bias=x.bias, **options)
    return gpulosses.linear_distillation_loss(*x[:2], *x[4:], bias=x.bias, beta=head, **options)


def mixed(log_prob, entropy, logsumexp, argmax):
    return 0.7 * entropy - log_prob + 0.02 * logsumexp**2 + argmax.astype(entropy.dtype) / 1000


def truth(head, x, soft_cap=None, temperature=1.0, class_mask=None, **options):
    classes = np.arange(x.kernel.shape[1])[slice(None) if class_mask is None else class_mask]
    logits = reference.logits(
        x.features, x.kernel[:, classes], x.bias[classes], soft_cap, temperature
    )
    log_prob, entropy, lse, argmax = reference.statistics(
        logits, jnp.searchsorted(classes, x.labels)
    )
    if head == "statistics":
        losses = mixed(log_prob, entropy, lse, jnp.asarray(classes)[argmax])
    elif head == "cross-entropy":
        smoothing = options.get("label_smoothing", 0)
        losses = smoothing * (lse - logits.mean(-1)) - (1 - smoothing) * log_prob
        losses += options.get("z_loss", 0) * lse**2
    else:
        teacher = x.teacher_features, x.teacher_kernel[:, classes], 0.0, soft_cap, temperature
        losses = reference.divergence(logits, reference.logits(*teacher), head)
    kept = jnp.broadcast_to(options.get("where", True), losses.shape)
    losses = jnp.where(kept, losses, 0)
    return losses.sum() / kept.sum().astype(float) if options.get("reduction") else losses


def with_gradients(loss, head, x, **options):
    def total(*floats):
        losses = loss(head, Problem(*floats, *x[3:]), **options)
        factors = (1 + jnp.arange(losses.size) % 3).astype(losses.dtype)
        return 0.3 * jnp.sum(factors * losses.ravel()), losses

    gradients, losses = jax.grad(total, (0, 1, 2), has_aux=True)(*x[:3])
    return losses, gradients


def run(head, x, **options):
    return jax.jit(functools.partial(with_gradients, ours, head, **options))(x)


def check(head, x, given=None, tolerance=ROUNDING, **options):
    """Ours gets `given` in place of x, if there is one."""
    losses, gradients = run(head, given or x, **options)
    expected = in_float64(functools.partial(with_gradients, truth, head, **options), x)
    assert [y.dtype for y in (losses, *gradients)] == ["float32", *(y.dtype for y in x[:3])]
    assert_close(losses, expected[0], 1e-5)
    assert_close(gradients, expected[1], tolerance)
    return gradients


@contextlib.contextmanager
def plain_tiles():
    with (
        mock.patch("gpulosses._linear.fused.distillation.map_rows", kernels.map_rows),
        mock.patch("gpulosses._mosaic.products.map_tiles", side_effect=kernels.map_tiles) as tiles,
    ):
        yield tiles


@pytest.fixture(params=["plain", "fused"])
def path(request, monkeypatch):
    """An `implementation`. Without a GPU, the fused heads get a stand-in for their kernel."""
    if request.param == "plain":
        yield None
        return
    request.getfixturevalue("kernel_support")
    monkeypatch.setattr("gpulosses._linear.fused.cross_entropy._MAX_ALWAYS_RESCALED", 0)
    with contextlib.ExitStack() as stack:
        if not kernels.ON_HOPPER:
            stack.enter_context(kernels.interpreted())
            stack.enter_context(_cache_key(object()))
            tiles = stack.enter_context(plain_tiles())
        yield "mosaic"
        assert kernels.ON_HOPPER or tiles.called


HEADS = ["cross-entropy", "statistics", 0, 1, 0.3]
MASK, KEPT = np.arange(300) % 3 != 1, np.arange(10).reshape(2, 5) != 3
ALL_OPTIONS = {"soft_cap": 3.0, "temperature": 0.7, "transpose_kernel": True, "block_size": 8}
ALL_OPTIONS |= {"class_mask": MASK, "where": KEPT}


def with_masked_nans(x):
    by_class = (
        np.where(MASK, y, y.dtype.type(np.nan)) for y in (x.kernel, x.bias, x.teacher_kernel)
    )
    by_token = (np.where(KEPT[..., None], y, y.dtype.type(np.nan)) for y in (x.features, x[4]))
    (kernel, bias, teacher_kernel), (features, teacher_features) = by_class, by_token
    return Problem(
        features, kernel, bias, np.where(KEPT, x.labels, -5), teacher_features, teacher_kernel
    )


@pytest.mark.parametrize("head", HEADS)
def test_every_option_and_masked_nans(head, path):
    x = problem()
    options = ALL_OPTIONS | ({} if head in ("statistics", 1) else {"reduction": "mean"})
    d_features, d_kernel, d_bias = check(
        head, x, with_masked_nans(x), implementation=path, **options
    )
    assert not (d_features[~KEPT].any() or d_kernel[:, ~MASK].any() or d_bias[~MASK].any())


@pytest.mark.parametrize("head", HEADS[:3])
def test_float32_weights_get_a_float32_gradient(head, path):
    x = problem(dtype=np.float32)
    given = x._replace(kernel=x.kernel * np.float32(1 + 2**-10))  # This rounds back.
    _, d_kernel, _ = check(head, x, given, dtype=jnp.bfloat16, implementation=path)
    assert np.mean(d_kernel != d_kernel.astype(jnp.bfloat16).astype(np.float32)) > 0.9


@pytest.mark.parametrize("class_mask", [None, MASK], ids=["all", "masked"])
def test_smoothing_is_over_the_unmasked_classes(class_mask, path):
    options = {"label_smoothing": 0.2, "z_loss": 0.01, "temperature": 2.0, "class_mask": class_mask}
    check("cross-entropy", problem(), reduction="mean", implementation=path, **options)


@pytest.mark.parametrize("head", HEADS[:3])
def test_logits_far_apart(head, path):
    """Most labels are too far below the top for their odds to fit in float32."""
    x = problem()
    check(head, x._replace(kernel=x.kernel * x.kernel.dtype.type(16)), implementation=path)


def test_a_nearly_certain_label_keeps_its_digits(path):
    x = problem(shape=(1,))
    x = x._replace(bias=x.bias - 100 + 50 * np.float32(np.arange(300) == x.labels[0]))
    logits = np.float64(x.features[0]) @ np.float64(x.kernel) + x.bias
    others = np.delete(logits - logits[x.labels[0]], x.labels[0])
    loss, (_, _, d_bias) = run("cross-entropy", x, implementation=path)
    token = gpulosses.linear_token_statistics(*x[:2], x.labels, bias=x.bias, implementation=path)
    found = loss[0], -token.log_prob[0], -d_bias[x.labels[0]] / 0.3
    np.testing.assert_allclose(found, np.exp(others).sum(), rtol=ROUNDING)
    np.testing.assert_allclose(token.entropy, np.exp(others) @ (1 - others), rtol=1e-4)


def test_tiny_weights_do_not_underflow(path):
    x = problem()
    x = x._replace(bias=x.bias - 30 * np.float32(np.arange(300) % 3 == 0))
    small, usual = (
        run("cross-entropy", x, weights=y, implementation=path) for y in (2.0**-90, 1.0)
    )
    assert_close(jax.tree.map(lambda y: np.float64(y) * 2.0**90, small), usual, ROUNDING)


def test_infinities_ties_and_bad_values(path):
    x = problem(shape=(4,))
    features = np.where(np.arange(4)[:, None] == 3, np.nan, 0 * x.features).astype(jnp.bfloat16)
    labels = np.array([290, 5, 300, 290])
    for top in 1e30, np.inf:
        bias = np.where(np.isin(np.arange(300), [280, 290]), np.float32(top), -np.inf)
        x = x._replace(features=features, bias=bias, labels=labels)
        token = gpulosses.linear_token_statistics(*x[:2], labels, bias=bias, implementation=path)
        np.testing.assert_allclose(token.log_prob, [-np.log(2), -np.inf, np.nan, np.nan], 1e-6)
        np.testing.assert_allclose(token.entropy, [*[np.log(2)] * 3, np.nan], 1e-6)
        np.testing.assert_array_equal(token.argmax, [280, 280, 280, -1])
        for head in HEADS[:2]:
            losses, (d_features, *_) = run(
                head, x._replace(bias=np.minimum(bias, 1e18)), implementation=path
            )
            assert np.isfinite(d_features[:2]).all() and np.isnan(d_features[2:]).all()
        losses = ours("cross-entropy", x, implementation=path)
        np.testing.assert_allclose(losses, -token.log_prob, 1e-6)


def test_classes_that_one_side_rules_out(path):
    one, kernel = np.ones((1, 1), jnp.bfloat16), np.zeros((1, 4), jnp.bfloat16)
    wide, narrow = np.float32([[0, 0, -200, -np.inf], [0, -np.inf, -np.inf, -np.inf]])

    @jax.jit
    @functools.partial(jax.value_and_grad, argnums=0)
    def loss(bias, teacher_bias, beta):
        options = {"bias": bias, "teacher_bias": teacher_bias, "implementation": path}
        return gpulosses.linear_distillation_loss(one, kernel, one, kernel, beta=beta, **options)[0]

    assert_close(loss(wide, narrow, 0.0), (np.log(2), np.array([-0.5, 0.5, 0, 0])), 1e-6)
    assert_close(loss(narrow, wide, 1.0)[0], np.log(2), 1e-6)
    assert loss(narrow, wide, 0.0)[0] == loss(wide, narrow, 1.0)[0] == np.inf
    value, gradient = loss(wide, narrow, 0.5)
    assert_close(value, 0.75 * np.log(4 / 3), 1e-6)
    assert np.isfinite(gradient).all() and abs(loss(wide, wide, 0.5)[0]) < 1e-7


@pytest.mark.parametrize("cap", [0.01, 40.0, 1e4, 1e38, np.inf])
@pytest.mark.slow
def test_a_cap_of_any_size(cap, path):
    x = problem()
    expected = in_float64(lambda x: truth("statistics", x, soft_cap=min(cap, 1e38)), x)
    losses = ours("statistics", x, soft_cap=cap, implementation=path)
    assert_close(losses, expected, 0.1 if cap < 1 else 1e-6)  # A tiny cap makes ties for argmax.
    logits, loss = np.float32(x.features), gpulosses.softmax_cross_entropy_with_integer_labels

    def plain(logits):
        capped = min(cap, 1e38) * jnp.tanh(logits / min(cap, 1e38))
        return -reference.statistics(capped, x.labels % 12)[0].sum()

    ours_on_logits = jax.value_and_grad(loss)(logits, x.labels % 12, soft_cap=cap, reduction="sum")
    assert_close(ours_on_logits, in_float64(jax.value_and_grad(plain), logits), 1e-5)


@pytest.mark.parametrize("head", [*HEADS[:2], 0.3])
@pytest.mark.slow
def test_derivatives_in_the_options(head):
    """Each of the first two orders decides for itself whether an option varies."""

    def derivatives(loss, x, options):
        def total(options, features):
            beta = options[2] if head == 0.3 else head
            x_now = x._replace(features=features)
            losses = loss(beta, x_now, soft_cap=options[0], temperature=options[1], class_mask=MASK)
            return jnp.sum(losses**2)

        penalty = lambda y: jnp.sum(jax.grad(in_a_scan(total), 1)(y, x.features) ** 2)  # noqa: E731
        return jax.grad(total, (0, 1))(options, x.features), jax.grad(penalty)(options)

    x, options = problem(dtype=np.float32), np.float32([3, 0.7, 0.3])
    expected = in_float64(functools.partial(derivatives, truth), x, options)
    x = x._replace(kernel=np.where(MASK, x.kernel, np.nan))
    assert_close(jax.jit(functools.partial(derivatives, ours))(x, options), expected)


@pytest.mark.parametrize("head", HEADS[:3])
def test_float16_products_keep_a_loss_scale(head):
    x = problem(dtype=np.float32)

    def gradients(loss, x, **options):
        return jax.grad(lambda w: 1e-9 * loss(head, x._replace(kernel=w), **options).sum())(
            x.kernel
        )

    expected = in_float64(functools.partial(gradients, truth), x)
    assert_close(gradients(ours, x, dtype="float16", block_size=4), expected, 2e-3)


@pytest.mark.parametrize("head", [*HEADS[:2], 1])
def test_float16_products_take_a_large_gradient(head):
    x = problem(dtype=np.float32)
    x = x._replace(kernel=x.kernel / 256, bias=x.bias / 256)
    check(head, x, tolerance=2e-3, dtype="float16", temperature=2.0**-9, block_size=4)


@pytest.mark.parametrize("head", HEADS[:3])
def test_a_masked_label_and_a_mask_that_copies_no_weights(head, path):
    x = problem()
    _, (_, d_kernel, _) = run(
        head, x._replace(labels=x.labels + 1), class_mask=MASK, implementation=path
    )
    assert not d_kernel[:, ~MASK].any()
    if path is None and not kernels.ON_HOPPER:
        wide = problem((4,), 256, dtype=np.float32)
        step = jax.jit(functools.partial(with_gradients, ours, head, class_mask=MASK))
        assert (
            step.lower(wide).compile().memory_analysis().temp_size_in_bytes < wide.kernel.nbytes / 2
        )


def test_an_odd_number_of_tokens_takes_one_block(kernel_support):
    shapes = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in [(255, 64), (64, 2**15)]]
    loss = functools.partial(gpulosses.linear_softmax_cross_entropy, labels=np.zeros(255, int))
    text = kernels.lower_for_cuda(jax.grad(lambda *x: loss(*x, reduction="sum"), 1), *shapes)
    assert "mosaic_gpu" in text and not re.search("dot_general.*-> tensor<64x32768xf32>", text)


def test_the_teacher_is_a_constant():
    x = problem(dtype=np.float32)
    gradients = jax.grad(lambda *y: ours(0, Problem(*x[:4], *y)).sum(), (0, 1))(*x[4:])
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.across_versions
@pytest.mark.parametrize(
    ("head", "options"),
    [("cross-entropy", {}), ("statistics", ALL_OPTIONS), (0.3, {})],
    ids=HEADS[:3],
)
def test_the_kernel_itself(head, options, mosaic, monkeypatch):
    monkeypatch.setattr("gpulosses._mosaic.panels.NUM_SMS", 1)  # One block takes all the tiles.
    check(head, problem(width=70), implementation=mosaic, **options | {"block_size": None})


@kernels.on_gpu
@pytest.mark.parametrize("head", HEADS[:3])
@pytest.mark.parametrize(
    ("shape", "width", "num_classes", "options"),
    [
        ((1, 300), 64, 40, {}),
        ((3, 1111), 1088, 9001, {"block_size": 2048}),
        ((2, 700), 520, 16384, {"soft_cap": 5.0, "transpose_kernel": True}),
    ],
)
def test_the_kernel_on_many_tiles(head, shape, width, num_classes, options):
    x = problem(shape, width, num_classes)
    check(head, x, **options)
    first, *others = (run(head, x, **options) for _ in range(3))
    assert_close(others, [first] * 2, 1e-6)


def test_vmap_over_sequences(path):
    x, axes = problem(), Problem(0, None, None, 0, 0, None)

    def mapped(head, x, **options):
        return jax.vmap(functools.partial(ours, head, **options), [axes])(x)

    results = jax.jit(functools.partial(with_gradients, mapped, HEADS[0], implementation=path))(x)
    assert_close(results, run(HEADS[0], x), ROUNDING)


SPECS = Problem(P("a"), P(None, "b"), P("b"), P("a"), P("a"), P(None, "b"))
SHARDED_OPTIONS = ALL_OPTIONS | {"transpose_kernel": False}


@pytest.mark.parametrize("head", [*HEADS[:2], 0.3])
@pytest.mark.slow
def test_sharded_tokens_and_classes(head):
    x = problem(dtype=np.float32)
    expected = run(head, x, **SHARDED_OPTIONS)

    def by_hand(head, x, class_mask, where, **options):
        def on_device(x, class_mask, where):
            return ours(head, x, class_mask=class_mask, where=where, class_axis_name="b", **options)

        specs = {"in_specs": (SPECS, P("b"), P("a")), "out_specs": P("a")}
        return jax.shard_map(on_device, mesh=mesh_of(a=2, b=2), **specs)(x, class_mask, where)

    for loss, axis_type in (ours, AXIS_TYPES[0]), (ours, AXIS_TYPES[1]), (by_hand, AXIS_TYPES[0]):
        mesh = mesh_of(axis_type, a=2, b=2)
        sharded = Problem(*put(mesh, SPECS, x))
        step = jax.jit(functools.partial(with_gradients, loss, head, **SHARDED_OPTIONS))
        with jax.set_mesh(mesh):
            compiled = step.lower(sharded).compile()
            assert_close(compiled(sharded), expected, 1e-5)
        assert (
            max(size for kind, size in exchanged(compiled) if kind != "all-reduce" or size < 99)
            < 99
        )


@pytest.mark.across_versions
@pytest.mark.parametrize(
    ("head", "kernel_spec", "num_classes", "local"),
    [
        *((head, P(None, "b"), 300, (64, 192)) for head in HEADS[:3]),
        *((head, P(None, "b"), 301, (64, 192)) for head in HEADS[:3]),
        ("cross-entropy", P("a"), 300, (12, 300)),  # As under FSDP, the kernel is gathered.
        ("cross-entropy", P(None, "a"), 300, (12, 300)),
    ],
    ids=str,
)
def test_each_device_runs_the_fused_head(head, kernel_spec, num_classes, local, kernel_support):
    x, mesh = problem(num_classes=num_classes), mesh_of(a=2, b=2)
    options = {"label_smoothing": 0.1} if head == HEADS[0] and num_classes % 2 else {}

    def constrained(head, x, **options):
        shardings = tuple(jax.NamedSharding(mesh, spec) for spec in (P("a"), kernel_spec))
        features, kernel = jax.lax.with_sharding_constraint(x[:2], shardings)
        return ours(head, Problem(features, kernel, *x[2:]), implementation="mosaic", **options)

    with kernels.replaced_by_references() as seen, plain_tiles() as tiles:
        results = jax.jit(functools.partial(with_gradients, constrained, head, **options))(x)
    assert_close(results, run(head, x, **options), 2 * ROUNDING)
    assert_close(results[0], run(head, x, **options)[0], 1e-5)
    if local[0] == 12:
        assert (1, 5, 12) in seen and not tiles.called
    else:
        assert {(call.args[2].shape, call.args[3].shape) for call in tiles.mock_calls} == {
            ((8, 64), local)
        }


def test_bad_arguments():
    x = problem()
    for head, changes, options, message in [
        ("statistics", {}, {"class_mask": MASK[:5]}, r"`class_mask` has shape \(5,\)"),
        ("statistics", {}, {"dtype": int}, "`dtype` must be bfloat16"),
        ("statistics", {}, {"temperature": np.ones(5)}, "`temperature` must be one number"),
        ("statistics", {"kernel": x.kernel.T}, {"transpose_kernel": True}, r"and \(V, H\)"),
        ("statistics", {"bias": x.bias[:1]}, {}, r"`bias` has shape \(1,\)"),
        ("statistics", {"labels": x.labels[0]}, {}, "its own label"),
        (1.5, {}, {}, "`beta` must be from 0 to 1"),
        (0, {"teacher_kernel": x.teacher_kernel[:, :9]}, {}, "300 classes.*has 9"),
        (0, {"teacher_features": x.teacher_features[0]}, {}, "only in their last axis"),
        (0, {"teacher_kernel": x.kernel}, {}, "`teacher_kernel` has shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            ours(head, x._replace(**changes), **options)
    assert np.isnan(ours("cross-entropy", x, class_mask=np.where(MASK, 0.0, -np.inf))).all()
