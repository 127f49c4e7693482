"""The rules that every loss follows. `test_devices.py` has those for several devices."""

import contextlib
import dataclasses
import functools
import gc
import re

import jax
import jax.monitoring
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.flatten_util import ravel_pytree

import gpulosses
from tests import catalogue, kernels
from tests.catalogue import CONTRASTIVE, LOSSES, OTHERS, PER_EXAMPLE, SCORES
from tests.compare import assert_close, in_a_scan, in_float64

# As in optax, their `where` broadcasts to the inputs.
MASKED_BY_ENTRY = ("kl_", "generalized_kl", "cosine", "binary_dice")
KEPT, WEIGHTS = np.arange(8) != 1, np.linspace(0.5, 4, 8, dtype=np.float32)
# These have a `custom_vjp`, and so forward mode only through `implementation="xla"`.
REVERSE_ONLY = ("rank_histogram", "invariant", "sliced_invariant", "linear")
# Their kernels are the default only at larger sizes, so the contract also runs them by name.
KERNELS = [name for name in PER_EXAMPLE if LOSSES[name].takes("implementation")]
KERNELS.remove("linear_distillation_loss")  # Its kernel needs bfloat16, as in `tests/linear`.
# Their products follow `jax.default_matmul_precision`. All others promise float32's accuracy.
FOLLOW_PRECISION = (*(name for name in LOSSES if name.startswith("linear")), *CONTRASTIVE)
# Their number of steps depends on the length of the first axis.
NEED_STATIC_SHAPES = (
    *("pooled_invariant_statistical_loss", "rank_divergence", "sliced_wasserstein_distance"),
    *("hill_estimator", "convolution_norm_bound", "lipschitz_bound"),
)
# `checkify` refuses a `vmap` of a `while_loop`. Under a jax with kernels, dispatch hides theirs.
BATCH_A_WHILE_LOOP = (
    *("spectral_norm", "spectral_normalize", "convolution_norm_bound", "lipschitz_bound"),
)
# No release has accepted doubtful shapes in these, so they raise where the others warn.
STRICT_SHAPES = (
    *("linear_distillation_loss", "crps", "nll_loss", "softmax_focal_loss", "poisson_nll_loss"),
    *("gaussian_nll_loss", "quantile_loss", "squared_log_error", "absolute_percentage_error"),
)

every_loss = pytest.mark.parametrize("name", LOSSES)


def as_scalar(loss):
    """Weights that differ, and a square, so that no error in a derivative can cancel."""

    def scalar(*args):
        values = loss(*args).ravel()
        offsets = 8 + jnp.arange(values.size) % 7
        return jnp.sum(jnp.square(values + offsets.astype(values.dtype) / 8))

    return scalar


def of_one_vector(entry, loss):
    """A scalar function of all the float arguments, and those, end to end."""
    vector, unravel = ravel_pytree({i: entry.args[i] for i in entry.floats})

    def function(vector):
        floats = unravel(vector)
        return as_scalar(loss)(*(floats.get(i, x) for i, x in enumerate(entry.args)))

    return function, vector


def with_gradients(entry, loss, *args):
    return loss(*args), jax.grad(as_scalar(loss), entry.floats)(*args)


def cast(entry, dtype):
    return [x.astype(dtype) if i in entry.floats else x for i, x in enumerate(entry.args)]


def exactly(function, *args):
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return in_float64(function, *args)


def spoil(args, position):
    spoiled = np.array(args[position])
    spoiled[(1,) * spoiled.ndim] = np.nan
    return (*args[:position], spoiled, *args[position + 1 :])


@contextlib.contextmanager
def no_compilation():
    events = []

    def listen(event, *_, **__):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield
    jax.monitoring.unregister_event_duration_listener(listen)
    assert not [event for event in events if "backend_compile" in event]


@contextlib.contextmanager
def checking_leaks():
    gc.freeze()  # Or JAX would search every older object, after each of many traces.
    try:
        with jax.checking_leaks():
            yield
    finally:
        gc.unfreeze()


def test_no_loss_is_left_out():
    assert {*LOSSES, *catalogue.NOT_LOSSES} == set(gpulosses.__all__)


def test_a_compilation_is_noticed():
    with pytest.raises(AssertionError), no_compilation():
        jax.jit(lambda x: x + 1)(1.0)


def check_transforms(entry, loss, reference, forward_loss):
    """Compiling is most of the time, so each program nests several transforms."""
    ours, x = of_one_vector(entry, loss)
    forward, _ = of_one_vector(entry, forward_loss)
    x = np.asarray(x)
    points, direction = np.stack([x, 0.875 * x]), np.cos(np.arange(len(x), dtype=x.dtype))

    def forward_over_reverse(function, points, direction):
        return jax.vmap(lambda x: jax.jvp(jax.value_and_grad(function), (x,), (direction,)))(points)

    def plainly(*args):
        wide = dataclasses.replace(entry, args=cast(entry, np.float64))
        return forward_over_reverse(of_one_vector(wide, reference)[0], *args)

    def reverse_over_reverse(xs):
        def slope(xs):
            gradients = jax.grad(lambda xs: jax.vmap(jax.checkpoint(in_a_scan(ours)))(xs).sum())(xs)
            return jnp.sum(gradients @ direction), gradients

        return jax.grad(slope, has_aux=True)(xs)

    (_, gradients), (_, curvatures) = truth = exactly(plainly, points, direction)
    transforms = {
        "vmap of jvp of grad of scan of jit": (
            lambda xs: forward_over_reverse(in_a_scan(jax.jit(ours)), xs, direction),
            truth,
        ),
        "grad of grad of vmap of checkpoint": (reverse_over_reverse, (curvatures, gradients)),
        "jacfwd": (lambda xs: jax.jacfwd(forward)(xs[0]), gradients[0]),
    }
    for label, (transform, expected) in transforms.items():
        assert_close(jax.jit(transform)(points), expected, 3e-5, label)


@catalogue.every_loss_marked(others=pytest.mark.slow)
def test_transforms_match_float64(name):
    entry = LOSSES[name]
    options = {"implementation": "xla"} if name.startswith(REVERSE_ONLY) else {}
    check_transforms(entry, entry.loss, entry.reference, functools.partial(entry.loss, **options))


@pytest.mark.slow
@pytest.mark.parametrize("name", catalogue.where(lambda entry: len(entry.floats) > 1))
def test_second_derivatives_trace_when_only_the_last_argument_is_batched(name):
    entry = LOSSES[name]
    position = entry.floats[-1]

    def loss(x):
        return as_scalar(entry.loss)(*entry.args[:position], x, *entry.args[position + 1 :])

    gradients, stack = jax.grad(lambda x: jax.vmap(loss)(x).sum()), entry.args[position][None]
    assert jax.eval_shape(jax.grad(lambda x: gradients(x).sum()), stack).shape == stack.shape


@kernels.on_gpu
@pytest.mark.parametrize("name", KERNELS)
def test_transforms_of_kernels_match_float64(name):
    entry = LOSSES[name]
    loss = functools.partial(entry.loss, reduction="mean", implementation="mosaic")
    forward = functools.partial(loss, implementation="xla") if "linear" in name else loss
    check_transforms(entry, loss, lambda *args: entry.reference(*args).mean(), forward)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=pytest.mark.slow) if x == "ctc_loss" else x for x in KERNELS]
)
def test_kernels_match_float64(name, mosaic):
    entry = LOSSES[name]
    loss = functools.partial(entry.loss, reduction="mean", implementation=mosaic)
    truth = functools.partial(with_gradients, entry, lambda *args: entry.reference(*args).mean())
    ours = jax.jit(functools.partial(with_gradients, entry, loss))
    assert_close(ours(*entry.args), exactly(truth, *entry.args), 3e-5)


@every_loss
def test_default_matmul_precision(name):
    """A CPU ignores the setting, so the lowered products are checked too. A GPU takes tf32."""
    entry = LOSSES[name]
    with jax.default_matmul_precision(None):
        lowered = jax.jit(functools.partial(with_gradients, entry, entry.loss)).lower(*entry.args)
    products = re.findall(r"dot_general .*", lowered.as_text())
    assert any("HIGHEST" not in product for product in products) == (name in FOLLOW_PRECISION)
    if jax.default_backend() != "cpu":
        truth = exactly(functools.partial(with_gradients, entry, entry.reference), *entry.args)
        tolerance = 5e-3 if name in FOLLOW_PRECISION else 3e-5
        assert_close(lowered.compile()(*entry.args), truth, tolerance)


@catalogue.every_loss_and_some_across_versions
def test_no_tracer_is_leaked(name):
    entry = LOSSES[name]
    with checking_leaks():
        traced = jax.jit(functools.partial(with_gradients, entry, entry.loss)).trace(*entry.args)
    assert [x.shape for x in traced.out_info[1]] == [entry.args[i].shape for i in entry.floats]


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNELS)
def test_no_tracer_is_leaked_around_a_kernel(name, kernel_support):
    entry = LOSSES[name]

    def step(weights, *args):
        options = {"weights": weights, "reduction": "mean", "implementation": "mosaic"}
        return with_gradients(entry, functools.partial(entry.loss, **options), *args)

    with checking_leaks():
        assert kernels.count(step, np.float32(2), *entry.args)


@every_loss
def test_eager_calls_and_dtypes(name):
    """One test, so that the reference is compiled once."""
    entry = LOSSES[name]
    truth = functools.partial(exactly, functools.partial(with_gradients, entry, entry.reference))
    check_eager_calls_make_no_nan_and_compile_once(entry, truth)
    check_dtypes(entry, truth)


def check_eager_calls_make_no_nan_and_compile_once(entry, truth):
    moved = [x * np.float32(0.875) if i in entry.floats else x for i, x in enumerate(entry.args)]
    with jax.debug_nans():
        first = with_gradients(entry, entry.loss, *jax.device_put(entry.args))
        with no_compilation():
            second = with_gradients(entry, entry.loss, *jax.device_put(moved))
    assert_close((first, second), (truth(*entry.args), truth(*moved)), 3e-5)


def check_dtypes(entry, truth):
    """Half precision is only a way to store the inputs. With x64 on, nothing is promoted."""
    ours = jax.jit(functools.partial(with_gradients, entry, entry.loss))
    for dtype in map(jnp.dtype, ["bfloat16", "float16", "float32", "float64"]):
        args = cast(entry, dtype)
        with jax.enable_x64(dtype.itemsize > 2):
            # The eager calls have checked float32's values.
            value, gradients = ours.eval_shape(*args) if dtype == "float32" else ours(*args)
        assert value.dtype == (dtype if dtype.itemsize > 2 else "float32")
        assert [gradient.dtype for gradient in gradients] == [dtype] * len(entry.floats)
        if dtype != "float32":
            true_value, true_gradients = truth(*args)
            tolerance, rounding = 1e-9 if dtype == "float64" else 3e-5, 2 * jnp.finfo(dtype).eps
            assert_close(value, true_value, tolerance, dtype.name)
            assert_close(gradients, true_gradients, max(tolerance, float(rounding)), dtype.name)


@catalogue.every_loss_and_some_across_versions
def test_only_nan_makes_nan_and_it_reaches_the_value_and_the_gradient(name):
    """`checkify` sees every step, as `debug_nans` does with jit off, and needs one compilation."""
    if kernels.OBSTACLE and name in BATCH_A_WHILE_LOOP:
        pytest.skip("`checkify` refuses a batched `while_loop`")
    entry = LOSSES[name]
    # JAX's own index check fails on the gradient of `top_k`.
    checks = checkify.float_checks if name == "hill_estimator" else checkify.all_checks
    loss = jax.value_and_grad(lambda *args: entry.loss(*args).sum(), entry.floats)
    checked = jax.jit(checkify.checkify(loss, checks))
    checked(*entry.args)[0].throw()
    for position in entry.floats * (name != "smooth_labels"):
        _, (value, [gradient, *_]) = checked(*spoil(entry.args, position))
        assert np.isnan(value) and np.isnan(gradient[1]).any(), f"argument {position}"
        if name in PER_EXAMPLE and position not in entry.shared:
            assert np.isfinite(gradient[KEPT]).all()


@pytest.mark.parametrize("name", PER_EXAMPLE)
def test_masks_weights_and_reductions(name):
    entry = LOSSES[name]
    own = [i for i in entry.floats if i not in entry.shared]

    def results(kept, *args):
        return compiled(np.float32(kept), *args)  # As 0 and 1, so that it can hold a bad value too.

    @jax.jit
    def compiled(kept, weights, *args):
        where = kept[:, None] if name.startswith(MASKED_BY_ENTRY) else kept

        def reduced(weights, *args, reduction="mean"):
            return entry.loss(*args, where=where, weights=weights, reduction=reduction)

        mean, gradients = jax.value_and_grad(reduced, (0, *(1 + i for i in own)))(weights, *args)
        return (
            mean,
            gradients,
            reduced(weights, *args, reduction="sum"),
            reduced(None, *args),
            reduced(weights, *args, reduction="mean_over_count"),
        )

    spoiled = functools.reduce(spoil, own, entry.args)
    mean, gradients, total, plain_mean, by_count = results(
        KEPT, np.where(KEPT, WEIGHTS, np.nan), *spoiled
    )
    each, weights = exactly(entry.reference, *entry.args)[KEPT], WEIGHTS[KEPT]
    assert_close(
        (total, plain_mean, by_count), (each @ weights, each.mean(), each @ weights / 7), 1e-5
    )
    assert_close(mean, each @ weights / weights.sum(), 1e-5)
    assert_close(np.asarray(gradients[0])[KEPT], (each - float(mean)) / weights.sum())
    assert all(np.isfinite(g).all() and not np.asarray(g)[1].any() for g in gradients)
    nothing = results(np.zeros(8, bool), WEIGHTS, *spoiled)
    assert not any(np.any(leaf) for leaf in jax.device_get(jax.tree.leaves(nothing)))
    for scale in 1e-37, 8e37:
        extreme = results(KEPT, np.float32(scale) * WEIGHTS, *spoiled)
        assert_close(
            (extreme[0], extreme[1][1:]), (mean, gradients[1:]), 1e-5, f"weights of {scale}"
        )
    for bad in -1e9, -np.inf, np.nan:
        mean, gradients, *others = results(np.where(KEPT, 1, bad), WEIGHTS, *entry.args)
        assert np.isnan([mean, *others]).all() and np.isnan(gradients[1][1]).any()


@pytest.mark.parametrize("name", PER_EXAMPLE)
def test_bad_arguments(name):
    loss, args, shared = LOSSES[name].loss, LOSSES[name].args, LOSSES[name].shared
    with pytest.raises(ValueError, match="'none', 'mean', 'sum'"):
        loss(*args, reduction="average")
    with pytest.raises(ValueError, match=r"`weights` has shape \(8, 1\).*\(8,\)"):
        loss(*args, weights=np.ones((8, 1)))
    with pytest.raises(ValueError, match=r"`where` has shape \(7,\)"):
        loss(*args, where=np.ones(7, bool))
    with pytest.raises(ValueError, match=r"`axis_name='batch'`.*reduction"):
        loss(*args, axis_name="batch")
    with pytest.raises(ValueError, match="empty"):
        loss(*(x if i in shared else x[:0] for i, x in enumerate(args)))
    with pytest.raises(ValueError, match=r"shape.*\(8, 1"):
        loss(args[0], args[1][:, None], *args[2:])


@pytest.mark.parametrize("name", PER_EXAMPLE)
def test_doubtful_shapes_warn_at_the_callers_line(name):
    """Each is tried twice, as the second call is not traced."""
    entry = LOSSES[name]
    if name in ("ctc_loss", "binary_dice_loss"):  # These have one axis of examples.
        return
    square = [x if i in entry.shared else np.stack([x] * 8) for i, x in enumerate(entry.args)]
    first, second, *rest = square
    calls = [(square, {"weights": WEIGHTS}, r"`weights`.*\(8, 1\) or \(1, 8\)")]
    if not name.startswith(MASKED_BY_ENTRY):
        calls.append((square, {"where": KEPT}, "`where`.*first and the last"))
    # These refuse, the first three as optax's do.
    refuse = "squared_error", "l2_loss", "perceptron_loss", "linear_distillation_loss", "crps"
    if name not in refuse:
        calls.append(([first, second[0], *rest], {}, "first and the last|own label"))
        if second.shape == first.shape:
            crossed = [first[:, :1], second[:1], *(x[:1] for x in rest)]
            calls.append((crossed, {}, "every other.*broadcast_arrays"))
    for args, options, message in 2 * calls:
        call = functools.partial(entry.loss, *args, **options, reduction="mean")
        if name in STRICT_SHAPES:
            with pytest.raises(ValueError, match=message):
                jax.eval_shape(call)
            continue
        with pytest.warns(gpulosses.BroadcastWarning, match=message) as record:
            jax.eval_shape(call)
        assert [warning.filename for warning in record] == [catalogue.__file__]


@catalogue.every_loss_and_some_across_versions
def test_export_with_a_symbolic_batch(name):
    entry = LOSSES[name]
    [batch] = jax.export.symbolic_shape("batch")
    types = [
        jax.ShapeDtypeStruct(x.shape if i in entry.shared else (batch, *x.shape[1:]), x.dtype)
        for i, x in enumerate(entry.args)
    ]
    options = {"reduction": "mean"} if name in PER_EXAMPLE else {}
    function = functools.partial(entry.loss, **options)
    if name in catalogue.ONE_OF_EACH_KIND:  # Differentiating and running all would take too long.
        function = functools.partial(with_gradients, entry, function)
    if name in NEED_STATIC_SHAPES:
        with pytest.raises(Exception, match=r"[sS]ymbolic"):
            jax.export.export(jax.jit(function))(*types)
        return
    exported = jax.export.export(jax.jit(function))(*types)
    if name in catalogue.ONE_OF_EACH_KIND:
        assert_close(exported.call(*entry.args), jax.jit(function)(*entry.args), 1e-5)


@pytest.mark.parametrize(
    ("name", "option", "value", "bad"),
    [
        ("huber_loss", "delta", 0.7, -1.0),
        ("sigmoid_binary_cross_entropy", "positive_weight", 3.0, -1.0),
        ("sigmoid_focal_loss", "gamma", 1.5, -1.0),
        ("sigmoid_focal_loss", "alpha", 0.25, 1.5),
        ("softmax_focal_loss", "gamma", 1.5, np.inf),
        ("quantile_loss", "quantile", 0.9, 1.5),
        ("binary_cross_entropy", "log_floor", -0.5, 100.0),
        ("cross_entropy", "log_floor", -1.0, 100.0),
        ("softmax_cross_entropy_with_integer_labels", "label_smoothing", 0.1, 1.1),
        ("softmax_cross_entropy_with_integer_labels", "z_loss", 0.1, np.nan),
        ("softmax_cross_entropy_with_integer_labels", "soft_cap", 0.8, 0.0),
        ("linear_softmax_cross_entropy", "soft_cap", 0.8, -1.0),
        ("linear_softmax_cross_entropy", "temperature", 0.8, np.inf),
        ("linear_distillation_loss", "temperature", 0.8, 0.0),
        ("linear_distillation_loss", "teacher_soft_cap", 0.8, np.nan),
        ("cosine_distance", "epsilon", 3.0, -1.0),
        ("triplet_margin_loss", "norm_degree", 1.5, 0.0),
        ("triplet_margin_loss", "eps", 0.1, -1.0),
        ("binary_dice_loss", "smooth", 0.5, -1.0),
    ],
)
def test_numeric_option_can_be_traced_and_is_checked(name, option, value, bad):
    def loss(value):
        return LOSSES[name].loss(*LOSSES[name].args, **{option: value}, reduction="sum")

    with pytest.raises(ValueError, match=f"`{option}` must be"):
        loss(bad)
    traced = jax.jit(jax.value_and_grad(loss))
    assert np.isnan(traced(bad)).all()
    difference = (traced(value + 0.005)[0] - traced(value - 0.005)[0]) / 0.01
    assert_close(traced(value), (loss(value), difference), 5e-3)
    slopes = jax.grad(lambda values: jax.vmap(loss)(values).sum())
    assert jax.eval_shape(jax.grad(lambda x: slopes(x).sum()), np.float32([value])).shape == (1,)


def test_host_data_beside_device_arrays():
    predictions, targets = jax.device_put(SCORES), OTHERS.astype(np.float64)
    for loss in gpulosses.huber_loss(predictions, targets), gpulosses.l2_loss(np.longdouble(2)):
        assert loss.dtype == jnp.float32 and loss.devices() == predictions.devices()
    step = jax.jit(jax.grad(lambda x: gpulosses.huber_loss(x, targets, delta=0.5, reduction="sum")))
    with jax.transfer_guard("disallow"):
        gradient = step(predictions)
    assert_close(gradient, np.clip(SCORES - OTHERS, -0.5, 0.5), 1e-6)
