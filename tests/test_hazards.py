"""Inputs at which a plain formula goes wrong, each with its right value and gradient."""

import functools

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from jax.experimental import checkify

import gpulosses as g
from tests.compare import repeats_one_label
from tests.sweep import assert_no_nan_inside

pytestmark = [pytest.mark.across_versions, repeats_one_label]

INF, NAN, LOG2 = np.inf, np.nan, np.log(2)
LOW, HIGH = 1 / (1 + np.e), np.e / (1 + np.e)
SOFTPLUS = np.log1p(np.exp(-1))
E20 = np.exp(-20)
integer_ce = g.softmax_cross_entropy_with_integer_labels


def case(loss, x, *rest, gives, dtype=np.float32, **options):
    """`gives` is the summed value and its gradient in `x`."""
    rest = [np.asarray(value) for value in rest]
    bound = lambda x: jnp.sum(loss(x, *rest, **options))  # noqa: E731
    return pytest.param(bound, np.asarray(x, dtype), *gives, id=f"{loss.__name__}-{x}"[:70])


def trained_labels(loss, **options):
    @functools.wraps(loss)
    def of_own_probabilities(x):
        return loss(x, jax.nn.sigmoid(x), **options)

    return of_own_probabilities


def gaussian_of_variances(variances, errors, **options):
    return g.gaussian_nll_loss(errors, 0, variances, **options)


def percentage_of_targets(targets, predictions):
    return g.absolute_percentage_error(predictions, targets)


def derivative_of(loss):
    @functools.wraps(loss)
    def derivative(x, *args, **options):
        return jax.grad(loss)(x, *args, **options)

    return derivative


def focal_slope_of_gamma(gamma, logit):
    return jax.grad(g.softmax_focal_loss)(jnp.array([logit, 0.0]), 0, gamma=gamma)[0]


def ctc(logits, labels, frame_pads=(0,)):
    return g.ctc_loss(logits[None], np.array([frame_pads]), labels[None], np.zeros((1, 1)))


CASES = [
    # Zero times infinity, and clamps.
    case(g.binary_cross_entropy, 1, 1, gives=(0, -1)),
    case(g.binary_cross_entropy, 1, 1, dtype=jnp.bfloat16, gives=(0, -1)),
    case(g.binary_cross_entropy, [0, 1], [1, 0], gives=(200, [-1e12, 1e12])),
    case(g.binary_cross_entropy, 0, 1, dtype=np.float16, gives=(100, -(2**14))),
    case(g.binary_cross_entropy, 0, 0, log_floor=-INF, gives=(0, 1)),
    case(g.binary_cross_entropy, 0, 1, log_floor=-5, gradient_floor=0.1, gives=(5, -10)),
    case(g.cross_entropy, [0, 1, 0], [0.5, 0.5, 0], gives=(50, [-5e11, -0.5, 0])),
    case(g.sigmoid_binary_cross_entropy, [INF, -INF], [1, 0], gives=(0, [0, 0])),
    case(g.sigmoid_binary_cross_entropy, INF, 0, gives=(INF, 1)),
    case(g.sigmoid_focal_loss, [INF, -INF], [1, 0], gamma=0.5, gives=(0, [0, 0])),
    case(g.sigmoid_focal_loss, -INF, 1, gives=(INF, -1)),
    case(g.sigmoid_focal_loss, -INF, 1, alpha=0.0, gives=(0, 0)),
    case(g.huber_loss, -INF, gives=(INF, -1)),
    case(g.log_cosh, -INF, gives=(INF, -1)),
    case(g.quantile_loss, [-INF, 1, 2], [0, 1, 0], quantile=0.0, gives=(2, [0, 0, 1])),
    case(g.poisson_nll_loss, [-INF, 0], [0, INF], gives=(1, [0, -INF])),
    case(g.poisson_nll_loss, [INF, -INF, 3e38], [1, 2, 3e38], gives=(INF, [INF, -2, INF])),
    case(
        g.poisson_nll_loss, [INF, -INF, 0], [20, 20, INF], full=True, gives=(INF, [INF, -20, -INF])
    ),
    case(g.poisson_nll_loss, [100, 0], 2, weights=[0, 1], gives=(1, [0, -1])),
    case(g.poisson_nll_loss, 200, INF, gives=(-INF, -INF)),
    case(g.poisson_nll_loss, [INF] * 25, INF, gives=(NAN, [NAN] * 25)),
    case(gaussian_of_variances, [0, -0.0, INF], 1, gives=(INF, [-INF, -INF, 0])),
    case(gaussian_of_variances, 0, 0, gives=(-INF, INF)),
    case(gaussian_of_variances, [0, 1e-30, 1], 1, weights=[0, 0, 2], gives=(1, [0, 0, 0])),
    case(g.squared_log_error, [INF, -1], 0, gives=(INF, [0, -INF])),
    case(g.absolute_percentage_error, [0, 5], [0, -INF], gives=(100, [0, 0])),
    case(g.absolute_percentage_error, [1, -1, INF], [0, 0, 4], gives=(INF, [INF, -INF, 25])),
    case(g.absolute_percentage_error, [1, 5], [0, 4], weights=[0, 1], gives=(25, [0, 25])),
    case(g.nll_loss, [-INF, -1, NAN], 1, gives=(1, [0, -1, 0])),
    case(g.nll_loss, [-1, -2], 0, where=[False, True], gives=(INF, [0, 0])),
    case(g.softmax_focal_loss, [INF, 0], 0, gamma=0.5, gives=(0, [0, 0])),
    case(g.softmax_focal_loss, [0, INF], 0, gives=(INF, [-1, 1])),
    case(
        g.softmax_focal_loss, [0, 0, NAN], 0, gamma=0, where=[1, 1, 0], gives=(LOG2, [-0.5, 0.5, 0])
    ),
    case(g.hinge_loss, [INF, -INF], [1, 1], gives=(INF, [0, -1])),
    case(g.sparsemax_loss, [INF, -INF], [1, 1], gives=(INF, [0, -1])),
    case(g.absolute_error, [INF, 2], weights=[0, 1], reduction="mean", gives=(2, [0, 1])),
    case(g.softmax_cross_entropy, [0, 1, -INF], [0, 1, 0], gives=(SOFTPLUS, [LOW, -LOW, 0])),
    case(g.softmax_cross_entropy, [0, INF], [0, 1], gives=(0, [0, 0])),
    case(g.poly_loss_cross_entropy, [-INF, 3], [0, 1], gives=(0, [0, 0])),
    case(g.ranking_softmax_loss, [0, 1, -INF], [0, 1, 0], gives=(SOFTPLUS, [LOW, -LOW, 0])),
    case(integer_ce, [0, INF], 0, gives=(INF, [-1, 1])),
    case(g.multiclass_hinge_loss, [0, -INF, 0.5], 0, gives=(1.5, [-1, 0, 1])),
    case(g.multiclass_perceptron_loss, [INF, 1], 0, gives=(0, [0, 0])),
    case(g.multiclass_sparsemax_loss, [0, 0, -INF], 0, gives=(0.25, [-0.5, 0.5, 0])),
    case(g.multiclass_sparsemax_loss, [INF, 0], 1, gives=(INF, [1, -1])),
    case(g.kl_divergence, [-INF, -1], [0, 1], gives=(1, [0, -1])),
    case(g.kl_divergence_with_log_targets, [-INF, -2, -1], [-INF, -INF, 0], gives=(1, [0, 0, -1])),
    case(g.generalized_kl_divergence, [-INF, 0], [0, 0], gives=(1, [0, 1])),
    case(g.generalized_kl_divergence, [INF], [0], gives=(INF, [INF])),
    case(g.make_fenchel_young_loss(jnp.max), [-INF, 1, 3], [0, 1, 0], gives=(2, [0, -1, 1])),
    case(g.cosine_similarity, [INF, 1], [3, 4], gives=(0.6, [0, 0])),
    case(g.triplet_margin_loss, [0, 0], [1, 1], [INF, 0], gives=(0, [0, 0])),
    case(g.root_mean_squared_error, [INF, 1, 0, 0], 0, gives=(INF, [0.5, 0, 0, 0])),
    case(g.dice_loss, [[[INF, 0]]], [[[1, 0]]], gives=(0, [[[0, 0]]])),
    case(ctc, [[0, 1, -INF]], [1], gives=(SOFTPLUS, [[LOW, -LOW, 0]])),
    case(g.squared_error, [INF, 2], weights=[0, 1], reduction="mean", gives=(4, [0, 4])),
    case(trained_labels(g.sigmoid_binary_cross_entropy), [INF, -INF], gives=(0, [0, 0])),
    case(trained_labels(g.sigmoid_focal_loss), [INF, -INF], gives=(0, [0, 0])),
    case(trained_labels(g.sigmoid_binary_cross_entropy, positive_weight=2.0), INF, gives=(0, 0)),
    case(
        integer_ce,
        [0, 1, -INF],
        1,
        class_weights=[3, 3, 0],
        label_smoothing=0.75,
        gives=(2.25 * SOFTPLUS + 0.75, [2.25 * LOW - 0.75, 0.75 - 2.25 * LOW, 0]),
    ),
    case(
        integer_ce,
        [0, 1],
        0,
        class_weights=[0, 1],
        label_smoothing=0.5,
        reduction="mean",
        gives=(0, [0, 0]),
    ),
    # Half precision, which must not touch labels or sums.
    case(
        g.sigmoid_binary_cross_entropy, 10, 0.999, dtype=jnp.bfloat16, gives=(0.01004527, 9.546e-4)
    ),
    case(integer_ce, [30, 27], 0, dtype=jnp.bfloat16, gives=(0.04858735, [-0.047426, 0.047426])),
    case(g.binary_cross_entropy, 0, 1, dtype=jnp.float8_e4m3fn, gives=(100, -64)),
    case(g.binary_cross_entropy, 0, 1, dtype=jnp.float8_e5m2, gives=(100, -(2**14))),
    # Cancellation.
    case(focal_slope_of_gamma, 2, -20.0, gives=(-1, -19 * E20)),
    case(derivative_of(gaussian_of_variances), 1e-19, 0, gives=(5e18, -5e37)),
    case(percentage_of_targets, 20, 3e38, gives=(INF, -7.5e37)),
    case(derivative_of(percentage_of_targets), 1e-19, 0.0, gives=(0, 0)),
    case(derivative_of(percentage_of_targets), 1e19, 2e18, gives=(2e-18, -4e-37)),
    case(derivative_of(percentage_of_targets), -1e-19, 1e-30, gives=(1e10, 2e29)),
    case(g.softmax_focal_loss, [0, -20], 0, gamma=1, gives=(E20**2, [-2 * E20**2, 2 * E20**2])),
    case(g.mean_squared_error, [1, 2], 0, weights=[2, -1], gives=(-2, [4, -4])),
    case(g.mean_squared_error, [1, 2], 0, weights=[4, -1], gives=(0, [8 / 3, -4 / 3])),
    case(integer_ce, [1e8, 1e8], 0, gives=(LOG2, [-0.5, 0.5])),
    case(integer_ce, [20, 0], 0, gives=(E20, [-E20, E20])),
    case(g.softmax_cross_entropy, [20, 0], [1, 0], gives=(E20, [-E20, E20])),
    case(g.poly_loss_cross_entropy, [20, 0], [1, 0], gives=(3 * E20, [-3 * E20, 3 * E20])),
    case(g.multiclass_hinge_loss, [1e8, 1e8], 0, gives=(1, [-1, 1])),
    case(g.multiclass_sparsemax_loss, [1e8, 1e8], 0, gives=(0.25, [-0.5, 0.5])),
    case(g.generalized_kl_divergence, [1e-4], [1], gives=(5.000167e-9, [1.00005e-4])),
    case(g.cosine_distance, [1, 1e-4], [1, 0], gives=(5e-9, [-1e-8, 1e-4])),
    case(g.binary_dice_loss, [[20, 20]], [[1, 1]], gives=(E20 / 3, [[-E20 / 6] * 2])),
    case(ctc, [[1e8, 1e8]], [1], gives=(LOG2, [[0.5, -0.5]])),
    case(
        integer_ce,
        [0, 0, -20],
        2,
        class_weights=[6, 0, 0],
        label_smoothing=0.5,
        gives=(LOG2, [-0.5, 0.5, E20 / 2]),
    ),
    # Squares and sums that overflow or underflow.
    case(g.cosine_similarity, [3e20, 4e20], [1, 0], gives=(0.6, [1.28e-21, -0.96e-21])),
    case(g.cosine_similarity, [3e-25, 4e-25], [3e38, 0], gives=(0.6, [1.28e24, -0.96e24])),
    case(g.triplet_margin_loss, [0, 0], [3e20, 4e20], [0, 0], gives=(5e20, [-0.6, -0.8])),
    case(g.mean_squared_error, [3e19, 0, 0], 0, gives=(3e38, [2e19, 0, 0])),
    case(g.mean_absolute_error, [3e38, 3e38], 0, gives=(3e38, [0.5, 0.5])),
    case(g.mean_squared_error, [10] * 16, 0, weights=3e37, gives=(100, [1.25] * 16)),
    case(g.root_mean_squared_error, [1e-3] * 4, 0, weights=1e-37, gives=(1e-3, [0.25] * 4)),
    case(g.absolute_error, [1e30, 1e30], weights=1e10, reduction="mean", gives=(1e30, [0.5, 0.5])),
    case(g.absolute_error, [1e-25], weights=1e-18, reduction="mean", gives=(1e-25, [1])),
    case(
        integer_ce, [[0, 20]], [0], class_weights=[3e38, 1], reduction="mean", gives=(20, [[-1, 1]])
    ),
    case(g.l2_loss, 2.5e19, gives=(3.125e38, 2.5e19)),
    case(integer_ce, [[0, 3e38]] * 2, 0, reduction="mean", gives=(3e38, [[-0.5, 0.5]] * 2)),
    *(
        case(g.root_mean_squared_error, [size, 7 * size], 0, gives=(5 * size, [0.1, 0.7]))
        for size in (1e-37, 1e-25, 1e-19, 1e-12, 1, 1e19, 1e25, 1e37)
    ),
    # Roots, norms and kinks at zero.
    case(g.root_mean_squared_error, [1, 2], [1, 2], gives=(0, [0, 0])),
    case(g.absolute_error, 1, 1, gives=(0, 0)),
    case(g.hinge_loss, 1, 1, gives=(0, 0)),
    case(g.perceptron_loss, 0, 1, gives=(0, 0)),
    case(g.multiclass_perceptron_loss, [2, 2], 0, gives=(0, [0, 0])),
    case(g.cosine_similarity, [0, 0], [1, 0], gives=(0, [0, 0])),
    case(g.cosine_distance, [0, 0], [1, 0], gives=(1, [0, 0])),
    case(g.cosine_similarity, [0, 0], [1, 0], epsilon=0.25, gives=(0, [2, 0])),
    case(g.triplet_margin_loss, [1, 1], [1, 1], [1, 1], eps=0.0, gives=(1, [0, 0])),
    case(g.triplet_margin_loss, [0, 0], [2, 2], [-1, -1], norm_degree=1, gives=(3, [-2, -2])),
    case(g.triplet_margin_loss, [0, 0], [2, 0], [0, 1], norm_degree=1, gives=(2, [-1, 1])),
    case(g.triplet_margin_loss, [0, 0], [3, 2], [0, 1], norm_degree=INF, gives=(3, [-1, 1])),
    # Masks, and means of nothing.
    case(g.kl_divergence, [-1, 5], [1, NAN], where=[True, False], gives=(1, [-1, 0])),
    case(integer_ce, [0, 1, NAN], 1, where=[True, True, False], gives=(SOFTPLUS, [LOW, -LOW, 0])),
    case(
        integer_ce,
        [[0], [1], [NAN]],
        1,
        axis=(1, 0),
        where=[[True], [True], [False]],
        gives=(SOFTPLUS, [[LOW], [-LOW], [0]]),
    ),
    case(integer_ce, [0, 1], 1, where=[True, False], gives=(INF, [1, 0])),
    case(integer_ce, [[NAN, 1]], [-100], ignore_index=-100, reduction="mean", gives=(0, [[0, 0]])),
    case(g.root_mean_squared_error, [NAN, 3], 0, where=[False, True], gives=(3, [0, 1])),
    case(g.root_mean_squared_error, [2, 3], 0, weights=[0, 0], gives=(0, [0, 0])),
    case(g.ranking_softmax_loss, [NAN, 1], [1, 1], where=[False, False], gives=(0, [0, 0])),
    case(g.smooth_labels, [1, NAN], 0.5, where=[False, False], gives=(0, [0, 0])),
    case(g.ntxent, [[1, 0], [0, 1]], [0, 1], gives=(0, [[0, 0], [0, 0]])),
    case(g.binary_dice_loss, [[-INF, -INF]], [[0, 0]], smooth=0.0, gives=(0, [[0, 0]])),
    case(ctc, [[0, 1], [NAN, INF]], [1], (0, 1), gives=(SOFTPLUS, [[LOW, -LOW], [0, 0]])),
    case(
        g.dice_loss, [[[0, 0]]], [[[1, 0]]], where=[[False]], weights=[NAN], gives=(0, [[[0, 0]]])
    ),
    # Inputs that only look bad.
    case(g.sigmoid_binary_cross_entropy, 0, 1.0000001, gives=(LOG2, -0.5)),
    case(g.binary_cross_entropy, 0.5, 1.0000001, gives=(LOG2, -2)),
    case(g.multiclass_hinge_loss, [0, 0], 1.0, gives=(1, [1, -1])),
    case(g.kl_divergence, [[-1]], [[1]], axis=[0, 1], gives=(1, [[-1]])),
    # Bad values, which are never hidden.
    case(g.poisson_nll_loss, [0, 0], [-1, 3], gives=(NAN, [NAN, -2])),
    case(gaussian_of_variances, [-1, 1], 0, gives=(NAN, [NAN, 0.5])),
    case(g.squared_log_error, [-2, -2, 0, 0], [-2, -3, -2, 0], gives=(NAN, [NAN, NAN, NAN, 0])),
    case(g.nll_loss, [[2, 0], [-1, -1]], [0, 2], gives=(NAN, [[NAN, 0], [NAN, 0]])),
    case(g.softmax_focal_loss, [0, 0], -1, gives=(NAN, [NAN, NAN])),
    case(g.binary_cross_entropy, [1.01, -0.01, 0.5], [1, 0, 2], gives=(NAN, [NAN] * 3)),
    case(g.sigmoid_binary_cross_entropy, [0, 0], [-1, 1], gives=(NAN, [NAN, -0.5])),
    case(g.hinge_loss, [1, 1, 0], [0, 7, 1], gives=(NAN, [NAN, NAN, -1])),
    case(g.hinge_loss, [0, 0], [False, True], gives=(NAN, [NAN, -1])),
    case(g.perceptron_loss, [1, 1], [0, -1], gives=(NAN, [NAN, 1])),
    case(g.mean_squared_error, [1, 1], 0, where=[0, -INF], gives=(NAN, [0, NAN])),
    case(
        integer_ce,
        [[0, 0]] * 2,
        [0, 0],
        where=[[0, -1e9], [1, 1]],
        gives=(NAN, [[0, NAN], [-0.5, 0.5]]),
    ),
    case(g.sparsemax_loss, 0, -1, gives=(NAN, NAN)),
    case(g.cross_entropy, [1.5], [1], gives=(NAN, [NAN])),
    case(g.kl_divergence, [0], [-0.1], gives=(NAN, [NAN])),
    case(g.dice_loss, [[[0.5, 0.6]]], [[[1, 0]]], apply_softmax=False, gives=(NAN, [[[NAN] * 2]])),
    case(integer_ce, [[0, 0]] * 3, [-1, 2, 0], gives=(NAN, [[NAN] * 2, [NAN] * 2, [-0.5, 0.5]])),
    case(integer_ce, [-INF, -INF], 0, gives=(NAN, [NAN, NAN])),
    case(g.multiclass_hinge_loss, [0, 0], -1, gives=(NAN, [NAN, NAN])),
    case(g.multiclass_hinge_loss, [0, 0], 0.5, gives=(NAN, [NAN, NAN])),
    case(integer_ce, [0, 0], np.uint32(2**32 - 100), ignore_index=-100, gives=(NAN, [NAN, NAN])),
    case(g.multiclass_sparsemax_loss, [0, 0], 2, gives=(NAN, [NAN, NAN])),
    *(case(ctc, [[0, 1]], [label], gives=(NAN, [[NAN, NAN]])) for label in (-1, 0, 2)),
]


@pytest.mark.parametrize(("loss", "x", "value", "gradient"), CASES)
def test_right_answer(loss, x, value, gradient):
    ours, our_gradient = jax.jit(jax.value_and_grad(loss))(x)
    np.testing.assert_allclose(ours, value, rtol=2e-6)
    tolerance = 16 * float(jnp.finfo(x.dtype).eps) if x.dtype == np.float32 else 0.01
    np.testing.assert_allclose(np.asarray(our_gradient, float), gradient, rtol=tolerance)


def test_reference_binary_cross_entropy():
    probabilities = jax.nn.sigmoid(np.array([-1.1491, 0.8619, 0.3127]))
    losses = g.binary_cross_entropy(probabilities, [0.9, 0.9, 0.1])
    np.testing.assert_allclose(losses, [1.309487, 0.438507, 0.830400], atol=1e-6)


def test_half_precision_sums_do_not_overflow():
    logits = np.zeros(70_000, np.float16)
    assert integer_ce(logits, 0) == pytest.approx(np.log(70_000), rel=1e-6)
    assert g.mean_squared_error(logits + 300, 0) == pytest.approx(90_000, rel=1e-5)


def test_ntxent_ignores_the_scale():
    embeddings, labels = np.random.default_rng(0).normal(size=(6, 3)), np.arange(6) % 2
    for scale in (1e-25, 1e25):
        assert g.ntxent(scale * embeddings, labels) == pytest.approx(g.ntxent(embeddings, labels))


def test_narrow_labels_do_not_wrap_round_to_the_ignored_index():
    assert integer_ce(np.zeros(200), np.uint8(156), ignore_index=-100) > 5


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("smoothing", "z_loss"), [(0.0, 0.0), (0.1, 0.01)])
def test_integer_cross_entropy_within_16_ulp(seed, smoothing, z_loss):
    logits = (np.random.default_rng(seed).uniform(size=4) * [80, 1, 30, 0.01]).astype(np.float32)
    label = logits.argmax()

    def exact(*x):
        log_total = mp.log(mp.fsum(map(mp.exp, x)))
        target = (1 - smoothing) * x[label] + smoothing * mp.fsum(x) / 4
        return log_total - target + z_loss * log_total**2

    with mp.workdps(80):
        x = [mp.mpf(float(value)) for value in logits]
        truth = [exact(*x), *(mp.diff(exact, x, tuple(order)) for order in np.eye(4, dtype=int))]
    loss = functools.partial(integer_ce, labels=label, label_smoothing=smoothing, z_loss=z_loss)
    ours = np.hstack(jax.value_and_grad(loss)(logits))
    np.testing.assert_allclose(ours, np.array(truth, float), rtol=16 * np.finfo(np.float32).eps)


def test_a_list_of_ignored_labels_is_refused():
    with pytest.raises(ValueError, match=r"one label.*isin"):
        integer_ce(np.zeros((2, 3)), [0, 1], ignore_index=[0, 1])


def test_a_weight_of_0_keeps_the_finite_derivatives_of_an_unbounded_loss():
    def gradient(weight):
        return jax.grad(lambda x: g.poisson_nll_loss(x, 3.0, weights=weight))(0.0)

    assert jax.jit(jax.grad(gradient))(0.0) == pytest.approx(-2)


@pytest.mark.parametrize("loss", [g.binary_cross_entropy, g.cross_entropy])
def test_vmap_over_the_gradient_floor(loss):
    def total(p):
        return jax.vmap(lambda x: loss(p, [1], gradient_floor=x))(np.float32([0.1, 0.5])).sum()

    assert jax.grad(total)(np.float32([0])) == pytest.approx(-12)


def test_a_masked_variance_makes_no_nan_inside():
    loss = functools.partial(gaussian_of_variances, errors=1.0, where=[True, False])
    assert_no_nan_inside(loss, np.float32([1, 0]))


def test_a_list_is_one_argument():
    jaxpr = jax.make_jaxpr(lambda: g.huber_loss([3.0] * 5000, weights=(2,) * 5000))()
    assert len(jaxpr.eqns) < 5 and len(jaxpr.eqns[-1].invars) < 5


def test_warnings_of_nested_and_differentiated_calls_point_here():
    column, row = np.ones((3, 1), np.float32), np.ones((1, 3), np.float32)
    for loss in g.mean_absolute_error, jax.grad(g.root_mean_squared_error):
        with pytest.warns(g.BroadcastWarning) as record:
            loss(column, row)
        assert [warning.filename for warning in record] == [__file__]


def test_ordinary_broadcasts_are_quiet():
    x, crossed = np.ones((4, 4), np.float32), (np.ones((3, 1, 2)), np.ones((1, 3, 2)))
    g.sigmoid_binary_cross_entropy(x, x[:1], positive_weight=x[0], where=x[:, :1], weights=2.0)
    g.mean_squared_error(x[:3], x[0], weights=x[0])
    g.mean_squared_error(*jnp.broadcast_arrays(x[:1], x[:, :1]))
    assert g.cosine_similarity(*crossed).shape == (3, 3)
    g.cosine_distance(x, x[0], reduction="mean")


def test_options_and_vectors_that_fit_either_axis_warn():
    x, labels = np.ones((4, 4, 3), np.float32), np.zeros((4, 4), int)
    with pytest.warns(g.BroadcastWarning, match="`z_loss`"):
        integer_ce(x, labels, z_loss=np.ones(4))
    with pytest.raises(ValueError, match=r"`gamma`.*\(4, 1\) or \(1, 4\)"):
        g.softmax_focal_loss(x, labels, gamma=np.ones(4))
    with pytest.warns(g.BroadcastWarning, match=r"\(4, 1, 3\)"):
        g.cosine_similarity(x, x[0])


def test_a_list_outside_its_range_raises():
    with pytest.raises(ValueError, match="`class_weights` must be"):
        integer_ce([[1.0, 2]], [0], class_weights=[1, -2])


def test_a_weight_of_0_makes_no_nan_inside():
    loss = jax.grad(functools.partial(g.root_mean_squared_error, targets=0, weights=[1, 0]))
    checkify.checkify(loss, checkify.all_checks)(jnp.array([1.0, 2]))[0].throw()


def test_debug_nans_with_jit_off():
    x, y = np.float32([[0.5, -1], [2, 0]]), np.float32([[0, 1], [1, 0]])
    losses = g.huber_loss, g.sigmoid_focal_loss, g.kl_divergence, g.softmax_cross_entropy
    with jax.disable_jit(), jax.debug_nans():
        gradients = [jax.grad(loss)(x, y, reduction="mean") for loss in losses]
        gradients.append(jax.grad(integer_ce)(x, [0, -100], ignore_index=-100, reduction="mean"))
    assert np.isfinite(gradients).all()
