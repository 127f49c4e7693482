"""Every public loss, with valid inputs and an independent formula, for the contract tests."""

import dataclasses
import functools
import inspect
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gpulosses
from tests.isl import reference as isl_reference
from tests.linear import reference as linear_reference
from tests.pairs import reference as pairs_reference


@dataclasses.dataclass(frozen=True)
class Entry:
    """`loss(*args)`. Each argument that is not `shared` has 8 examples on its first axis."""

    name: str
    args: tuple[np.ndarray, ...]
    reference: Callable
    loss: Callable
    shared: tuple[int, ...]

    @property
    def floats(self):
        return tuple(i for i, x in enumerate(self.args) if x.dtype.kind == "f")

    def takes(self, option):
        return option in inspect.signature(getattr(gpulosses, self.name)).parameters


LOSSES = {}


def add(names, *args, reference=None, shared=(), call=lambda f, *a, **options: f(*a, **options)):
    """`call` takes the public function, the arguments and any options. The default is optax's."""
    args = tuple(x.astype(np.int32) if x.dtype.kind == "i" else x for x in args)
    for name in names.split():
        truth = reference or functools.partial(call, getattr(optax.losses, name))
        loss = functools.partial(call, getattr(gpulosses, name))
        LOSSES[name] = Entry(name, args, truth, loss, shared)


def where(condition):
    return [name for name, entry in LOSSES.items() if condition(entry)]


def _multiply(matrix, vector):
    return matrix @ vector


def _norm(matrix):
    return jnp.linalg.svd(matrix, full_matrices=False)[1][..., 0]


_TEACHER = np.float32([[1, -0.5, 0, 2]])


def _distilled(function, features, indices, kernel, **options):
    """The teacher is a constant, so its one feature is given as an integer."""
    teacher = indices[..., None], _TEACHER
    return function(features, kernel, *teacher, beta=0.25, block_size=4, **options)


def _crps(x, y):
    count, pairs = x.shape[-1], jnp.abs(x[..., :, None] - x[..., None, :])
    return jnp.abs(x - y[..., None]).mean(-1) - pairs.sum((-1, -2)) / (2 * count * (count - 1))


def _gaussian_nll(x, y, variance):
    return -jax.scipy.stats.norm.logpdf(y, x, jnp.sqrt(variance)) - jnp.log(2 * jnp.pi) / 2


def _at_label(x, labels):
    return jnp.sum(x * jax.nn.one_hot(labels, x.shape[-1], dtype=x.dtype), -1)


def _softmax_focal(logits, labels):
    p = _at_label(jax.nn.softmax(logits), labels)
    return -((1 - p) ** 2) * jnp.log(p)


def _hill(samples):
    logs = jnp.log(jnp.sort(jnp.abs(samples), axis=0))
    return jnp.mean(logs[-2:], axis=0) - logs[-3]


def _with_temperature(function, fake, real, temperature, **options):
    return function(fake, real, temperature=temperature, **options)


def _with_directions(function, fake, real, directions, temperature, **options):
    return function(fake, real, directions=directions, temperature=temperature, **options)


rng = np.random.default_rng(0)


def normal(*shape):
    return rng.normal(size=shape).astype(np.float32)


def distributions(*shape):
    return rng.dirichlet(np.full(3, 3), shape).astype(np.float32)


SCORES, OTHERS, THIRDS, PROBABILITIES, LABELS = *normal(3, 8, 3), *distributions(2, 8)
INDICES, FRAMES, MATRICES = np.array([0, 2, 1, 2, 1, 0, 0, 2]), normal(8, 4, 3), normal(8, 3, 2)
X, Y, TEMPERATURE, DIRECTIONS = SCORES[:, 0], OTHERS[:, 0], np.float32(0.4), normal(3, 2)

add("squared_error l2_loss huber_loss log_cosh", 2 * X, Y)
add("absolute_error", X, Y, reference=lambda x, y: jnp.abs(x - y))
add("mean_squared_error", SCORES, OTHERS, reference=lambda x, y: jnp.mean((x - y) ** 2))
add("mean_absolute_error", SCORES, OTHERS, reference=lambda x, y: jnp.mean(jnp.abs(x - y)))
add("root_mean_squared_error", X, Y, reference=lambda x, y: jnp.mean((x - y) ** 2) ** 0.5)
add("quantile_loss", X, Y, reference=lambda x, y: jnp.abs(x - y) / 2)
add("absolute_percentage_error", X, 3 * np.sign(Y), reference=lambda x, y: 100 * jnp.abs(x / y - 1))
add("squared_log_error", X**2, Y**2, reference=lambda x, y: jnp.log((1 + x) / (1 + y)) ** 2)
add("poisson_nll_loss", X, 3 * Y**2, reference=lambda x, y: jnp.exp(x) - x * y)
add("gaussian_nll_loss", X, Y, LABELS[:, 0], reference=_gaussian_nll)
add("crps", SCORES, Y, reference=_crps)

add("hinge_loss perceptron_loss", X, np.resize([-1, 1], 8))
add("sparsemax_loss", X, INDICES > 0)
add("sigmoid_binary_cross_entropy sigmoid_focal_loss", X, LABELS[:, 0])
add(
    "binary_cross_entropy",
    PROBABILITIES[:, 0],
    LABELS[:, 0],
    reference=lambda p, y: -y * jnp.log(p) - (1 - y) * jnp.log(1 - p),
)

add("cross_entropy", PROBABILITIES, LABELS, reference=lambda p, y: -jnp.sum(y * jnp.log(p), -1))
add("softmax_cross_entropy safe_softmax_cross_entropy poly_loss_cross_entropy", SCORES, LABELS)
add("ranking_softmax_loss", SCORES, 3 * LABELS)
add("smooth_labels", LABELS, np.float32(0.2), shared=(1,))
add("kl_divergence generalized_kl_divergence", np.log(PROBABILITIES), LABELS)
add("kl_divergence_with_log_targets", np.log(PROBABILITIES), np.log(LABELS))
add(
    "make_fenchel_young_loss",
    SCORES,
    LABELS,
    call=lambda make, *args: make(jax.nn.logsumexp)(*args),
)
add("softmax_cross_entropy_with_integer_labels", SCORES, INDICES)
add("softmax_focal_loss", SCORES, INDICES, reference=_softmax_focal)
# It reads only the label's entry, so that is where the tests' NaN, at [1, 1], has to be.
add("nll_loss", np.log(PROBABILITIES), np.arange(8) % 3, reference=lambda x, y: -_at_label(x, y))
add("multiclass_hinge_loss multiclass_perceptron_loss multiclass_sparsemax_loss", SCORES, INDICES)
add(
    "linear_softmax_cross_entropy",
    SCORES,
    INDICES,
    normal(3, 4),
    shared=(2,),
    call=lambda f, x, y, kernel, **options: f(x, kernel, y, block_size=4, **options),
    reference=lambda x, y, w: optax.losses.softmax_cross_entropy_with_integer_labels(x @ w, y),
)

add(
    "linear_token_statistics",
    *(SCORES, INDICES, np.float32(np.cos(np.arange(12)).reshape(3, 4))),
    shared=(2,),
    call=lambda f, x, y, w, **options: jnp.stack(f(x, w, y, block_size=4, **options)[:3], -1),
    reference=lambda x, y, w: jnp.stack(linear_reference.statistics(x @ w, y)[:3], -1),
)
add(
    "linear_distillation_loss",
    *(SCORES, INDICES, np.float32(np.sin(np.arange(12)).reshape(3, 4))),
    shared=(2,),
    call=_distilled,
    reference=lambda x, y, w: linear_reference.divergence(x @ w, y[:, None] * _TEACHER, 0.25),
)

add("cosine_similarity cosine_distance", SCORES, OTHERS)
add("triplet_margin_loss", SCORES, OTHERS, THIRDS)
add("ntxent", SCORES, INDICES, call=lambda f, *args, **options: f(*args, 0.5, **options))
add(
    "supervised_contrastive_loss",
    *(SCORES, INDICES, TEMPERATURE),
    shared=(2,),
    call=_with_temperature,
    reference=pairs_reference.supervised,
)
add(
    "clip_loss",
    *(SCORES, OTHERS, np.float32(1.5)),
    shared=(2,),
    call=lambda f, x, y, scale, **options: f(x, y, scale=scale, **options),
    reference=pairs_reference.clip,
)
add(
    "siglip_loss",
    *(SCORES, OTHERS, np.float32(1.5), np.float32(-1)),
    shared=(2, 3),
    call=lambda f, x, y, scale, bias, **options: f(x, y, scale=scale, bias=bias, **options),
    reference=pairs_reference.siglip,
)
add("energy_distance", SCORES, 2 * OTHERS + 1, reference=pairs_reference.energy)
add("binary_dice_loss", SCORES, LABELS)
add("dice_loss multiclass_generalized_dice_loss", FRAMES, distributions(8, 4))
SEQUENCES = (
    FRAMES,
    np.arange(4) >= np.resize([4, 3, 4, 2], (8, 1)),
    np.resize([[1, 2], [2, 2], [1, 0], [2, 0]], (8, 2)),
    np.resize([[0, 0], [0, 0], [0, 1], [0, 1]], (8, 2)),
)
add("ctc_loss", *SEQUENCES)
add(
    "ctc_loss_with_forward_probs",
    *SEQUENCES,
    call=lambda f, *a, **options: jnp.exp(f(*a, **options)[2]).swapaxes(0, 1),
)

add(
    "rank_histogram",
    *(SCORES, Y, TEMPERATURE),
    shared=(2,),
    call=_with_temperature,
    reference=lambda fake, real, t: isl_reference.histogram_of(real[:, None] - fake, t, "exact"),
)
add(
    "invariant_statistical_loss",
    *(SCORES, Y, TEMPERATURE),
    shared=(2,),
    call=_with_temperature,
    reference=lambda x, y, t: isl_reference.loss(x[..., None], y[:, None], jnp.ones((1, 1)), t),
)
add(
    "sliced_invariant_statistical_loss",
    *(MATRICES, OTHERS[:, :2], DIRECTIONS, TEMPERATURE),
    shared=(2, 3),
    call=_with_directions,
    reference=isl_reference.loss,
)
add(
    "pooled_invariant_statistical_loss",
    *(SCORES[:, :2], OTHERS[:, :2], DIRECTIONS, TEMPERATURE),
    shared=(2, 3),
    call=functools.partial(_with_directions, num_fakes=3),
    reference=functools.partial(isl_reference.all_pairs, num_fakes=3),
)
add(
    "rank_divergence",
    *(SCORES[:, :2], OTHERS[:, :2], DIRECTIONS),
    shared=(2,),
    call=lambda f, x, y, d, **options: f(x, y, directions=d, key=jax.random.key(0), **options),
    reference=functools.partial(isl_reference.rank_divergence, key=jax.random.key(0)),
)
add(
    "sliced_wasserstein_distance",
    *(SCORES[:, :2], OTHERS[:, :2], DIRECTIONS, np.float32(2.5)),
    shared=(2, 3),
    call=lambda f, x, y, d, p, **options: f(x, y, directions=d, p=p, **options),
    reference=isl_reference.sliced_wasserstein,
)
add(
    "rank_density",
    *(PROBABILITIES[:, 0], LABELS[:, 0], LABELS[0, :2]),
    shared=(2,),
    call=lambda f, cdf, pdf, histogram: f(histogram, cdf, pdf),
    reference=lambda cdf, pdf, q: 2 * pdf * (q[0] * (1 - cdf) + q[1] * cdf) / q.sum(),
)
add("hill_estimator", SCORES, reference=_hill)

add("spectral_norm", MATRICES, reference=_norm)
add("spectral_normalize", MATRICES, reference=lambda w: w / _norm(w)[:, None, None])
add(
    "power_iteration",
    MATRICES,
    call=lambda f, w, **options: f(w, jnp.ones_like(w[:, 0]), num_steps=201, **options)[0],
    reference=_norm,
)
add(
    "operator_norm",
    SCORES,
    call=lambda f, w: f(eqx.Partial(_multiply, w), jnp.zeros(3, w.dtype), key=jax.random.key(0)),
    reference=_norm,
)
add(
    "convolution_norm_bound",
    SCORES,
    call=lambda f, w: f(w[:, :, None], (5,)),
    reference=_norm,
)
add(
    "lipschitz_bound",
    *(SCORES, OTHERS),
    call=lambda f, *weights: f(weights),
    reference=lambda a, b: _norm(a) * _norm(b),
)

# What has no derivative, or is another name for a loss above.
NOT_LOSSES = {
    "BroadcastWarning",
    "RankTest",
    "TokenStatistics",
    "adaptive_num_fakes",
    "convex_kl_divergence",
    "explain",
    "nn",
    "pareto_noise",
    "random_directions",
    "rank_test",
}
CONTRASTIVE = "clip_loss", "siglip_loss", "supervised_contrastive_loss", "ntxent"
# As in optax, `dice_loss` reduces over classes.
PER_EXAMPLE = where(lambda entry: entry.takes("reduction") and entry.name != "dice_loss")

# Between them, these use every kind of derivative rule and of collective.
ONE_OF_EACH_KIND = (
    *("sigmoid_focal_loss", "root_mean_squared_error", "softmax_cross_entropy", "ntxent"),
    *("softmax_cross_entropy_with_integer_labels", "linear_softmax_cross_entropy", "ctc_loss"),
    *("sliced_invariant_statistical_loss", "pooled_invariant_statistical_loss", "spectral_norm"),
)


def every_loss_marked(others=()):
    """One of each kind runs across versions, and the others get the given marks."""
    marks = {name: pytest.mark.across_versions for name in ONE_OF_EACH_KIND}
    cases = [pytest.param(name, marks=marks.get(name, others)) for name in LOSSES]
    return pytest.mark.parametrize("name", cases)


every_loss_and_some_across_versions = every_loss_marked()
