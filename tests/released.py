"""Calls of every public function, whose signatures and results `data/released.json` records.

`python -m tests.released` adds what is missing from that file, and changes nothing that is there.
To correct a wrong result, delete its line first.
"""

import contextlib
import functools
import importlib
import inspect
import json
import math
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import gpulosses as g

PATH = Path(__file__).parent / "data" / "released.json"
CALLS, MODULES = {}, ["nn"]
with contextlib.suppress(ImportError):  # Flax can fail to import under a jax that came after it.
    importlib.import_module("gpulosses.nnx")
    MODULES.append("nnx")


def wave(phase, *shape):
    """Irregular numbers from -2 to 2, which no change to NumPy's generators can move."""
    return np.float32(2 * np.sin(phase + np.arange(math.prod(shape)) ** 1.5).reshape(shape))


def simplex(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def call(names, *args, **options):
    """Gradients are taken in every float32 array among `args` and `options`."""
    for name in names.split():
        CALLS.setdefault(name, []).append((getattr(g, name), args, options))


def call_through(name, function, *args):
    CALLS.setdefault(name, []).append((function, args, {}))


X, Y, Z = wave(1, 3, 4, 3)
P, Q, LABELS, KEY = simplex(X), simplex(Y), np.array([2, 0, 1, 0]), jax.random.key(7)
HALF, KEPT, WEIGHTS = np.float32(0.5), np.arange(4) != 2, np.float32([1, 2, 3, 0.5])
BY_ROW = {"where": KEPT, "weights": WEIGHTS, "reduction": "mean"}
BY_ENTRY = {"where": Z > -1.5, "weights": np.abs(Z), "reduction": "mean"}
MIXED = BY_ROW | {"where": Z > -1.5}

call("squared_error l2_loss absolute_error log_cosh", X, Y, **BY_ENTRY)
call("hinge_loss perceptron_loss", X, np.sign(Y), **BY_ENTRY)
call("huber_loss", X, Y, delta=HALF, **BY_ENTRY)
call("mean_absolute_error mean_squared_error root_mean_squared_error", X, Y, weights=np.abs(Z))
call("quantile_loss", X, Y, quantile=P[0], **BY_ENTRY)
call("absolute_percentage_error", X, Y, **BY_ENTRY)
call("squared_log_error", P, Y + 1, **BY_ENTRY)
call("poisson_nll_loss", X, Q, **BY_ENTRY)
call("poisson_nll_loss", X + 2, 40 * Q, full=True)
call("gaussian_nll_loss", X, Y, P, **BY_ENTRY)
call("gaussian_nll_loss", X, Y, HALF, full=True)
call("sparsemax_loss", X, Y > 0)
call("binary_cross_entropy", P, Q, log_floor=np.float32(-2), gradient_floor=0.1, **BY_ENTRY)
call("sigmoid_binary_cross_entropy", X, Q)
call("sigmoid_binary_cross_entropy", X, Q, positive_weight=WEIGHTS[:3], **BY_ENTRY)
call("sigmoid_focal_loss", X, Q)
call("sigmoid_focal_loss", X, Q, alpha=HALF / 2, gamma=3 * HALF, **BY_ENTRY)

call("softmax_cross_entropy safe_softmax_cross_entropy", X, Q, **BY_ROW)
call("poly_loss_cross_entropy", X, Q, epsilon=HALF, **MIXED)
call("cross_entropy", P, Q, axis=0)
call("ranking_softmax_loss", X, Q, where=Z > -1.5, weights=np.abs(Z))
call("smooth_labels", Q, HALF, where=Z > -1.5)
call("kl_divergence generalized_kl_divergence convex_kl_divergence", np.log(P), Q, **MIXED)
call("kl_divergence_with_log_targets", np.log(P), np.log(Q), reduction="sum")
call_through("make_fenchel_young_loss", g.make_fenchel_young_loss(jax.nn.logsumexp), X, Q)
call("multiclass_hinge_loss multiclass_perceptron_loss", X, LABELS, **BY_ROW)
call("multiclass_sparsemax_loss", X, LABELS)
call("nll_loss softmax_focal_loss", np.log(P), LABELS, class_weights=WEIGHTS[:3], **BY_ROW)
call("softmax_focal_loss", X.T, LABELS, gamma=HALF, axis=0, ignore_index=1)
EXTRAS = {"ignore_index": 1, "label_smoothing": HALF / 4, "z_loss": HALF / 8}
call("softmax_cross_entropy_with_integer_labels", X, LABELS, where=np.eye(4, 3, -2) == 0)
call("softmax_cross_entropy_with_integer_labels", X, LABELS, **EXTRAS, **BY_ROW)
call("linear_softmax_cross_entropy", X, Y.T, LABELS)
call("linear_softmax_cross_entropy", X, Y.T, LABELS, bias=Z[:, 0], block_size=3, **EXTRAS, **BY_ROW)
HEAD = {"soft_cap": 2 * HALF, "temperature": 3 * HALF, "transpose_kernel": True, "bias": Z[:, 0]}
HEAD |= {"class_mask": np.arange(4) < 3}
call("linear_softmax_cross_entropy", X, Y, LABELS, **HEAD, **EXTRAS)
call("linear_token_statistics", X, Y, LABELS, ignore_index=1, **HEAD)
call("linear_distillation_loss", X, Y.T, Z[:, :2], X[:, :2].T, **BY_ROW)
call("linear_distillation_loss", X, Y, Z, X, beta=HALF, teacher_soft_cap=HALF, **HEAD)
call("softmax_cross_entropy_with_integer_labels", X, LABELS, soft_cap=HALF)

call("cosine_similarity cosine_distance", X, Y, epsilon=4 * HALF, **MIXED)
call("triplet_margin_loss", X, Y, Z, norm_degree=3 * HALF, margin=HALF, **BY_ROW)
call("ntxent", X, LABELS % 2, HALF)
call("ntxent supervised_contrastive_loss", X, LABELS % 2, temperature=HALF, where=KEPT)
call("clip_loss", X, Y, scale=HALF, where=KEPT)
call("siglip_loss", X, Y, scale=HALF, bias=-HALF, where=KEPT)
call("energy_distance", X, Y[:3])
call("crps", X, Y[:, 0], **BY_ROW)
call("crps", X.T, Y[:, 0], fair=False, axis=0)
FRAMES, MAPS = wave(2, 2, 4, 3), simplex(wave(3, 2, 4, 3))
call("dice_loss", FRAMES, MAPS, class_weights=WEIGHTS[:3], alpha=HALF / 2, weights=WEIGHTS[:2])
call("binary_dice_loss", X, Q, **MIXED)
call("multiclass_generalized_dice_loss", FRAMES, MAPS, ignore_background=True)
SEQUENCES = FRAMES, np.eye(2, 4, 3) > 0, np.array([[1, 1], [2, 0]]), np.eye(2) > [[1], [0]]
call("ctc_loss", *SEQUENCES, weights=WEIGHTS[:2], reduction="mean")
call("ctc_loss_with_forward_probs", *SEQUENCES, log_epsilon=np.float32(-5))

FAKE, REAL, DIRECTIONS = wave(4, 4, 3, 2), Y[:, :2], Z[:3, :2]
call("rank_histogram", X, Y[:, 0], temperature=HALF, histogram="rbf")
call("invariant_statistical_loss", X, Y[:, 0], divergence="kl", dither_key=KEY)
call("sliced_invariant_statistical_loss", FAKE, REAL, directions=DIRECTIONS, num_worst=2)
call("pooled_invariant_statistical_loss", X, Y, key=KEY, num_directions=3, num_fakes=4)
call("rank_divergence", X, Y, key=KEY)
call("rank_divergence", wave(6, 40, 9), wave(7, 33, 9), key=KEY)
call("sliced_wasserstein_distance", X, Y[:3], key=KEY)
call("rank_test", FAKE, REAL, directions=DIRECTIONS)
INTEGERS = (9 * wave(5, 30, 10)).astype(int)
call("adaptive_num_fakes", INTEGERS[:, 1:], INTEGERS[:, 0])
call("rank_density", Q[0], P[:, 0], Q[:, 1])
call("random_directions", KEY, 3, 2, orthogonal=True)
call("pareto_noise", KEY, (3,), HALF)
call("hill_estimator", X)

call("spectral_norm", FRAMES, return_bounds=True)
call("spectral_normalize", X)
call("power_iteration", X, Y[0], num_steps=3)
call("convolution_norm_bound", FRAMES, (9,), stride=2)
call_through("lipschitz_bound", lambda *weights: g.lipschitz_bound(weights), X, Y.T)
call_through("operator_norm", lambda w: g.operator_norm(lambda x: w @ x, Y[0], key=KEY), X)
call_through("explain", lambda x: jnp.array([g.explain(g.l2_loss, x)[0].backend == "xla"]), X)


def normalized_layer(weight, x):
    layer = eqx.nn.Conv1d(4, 2, 3, key=KEY)
    return g.nn.SpectralNorm(eqx.tree_at(lambda layer: layer.weight, layer, weight), key=KEY)(x)


call_through("nn", normalized_layer, FRAMES, wave(7, 4, 5))


def results(name):
    """Every output of each call, and the gradients of a weighted sum of those, as flat lists."""
    return [_flatten(_with_gradients(*entry)) for entry in CALLS[name]]


def _with_gradients(function, args, options):
    floats, rest = eqx.partition((args, options), lambda x: getattr(x, "dtype", None) == "float32")

    def total(floats):
        args, options = eqx.combine(floats, rest)
        outputs = jax.tree.leaves(function(*args, **options))
        return sum(jnp.sum(x.astype("float32") * wave(8, *x.shape)) for x in outputs), outputs

    gradients, outputs = jax.jit(jax.grad(total, has_aux=True))(floats)
    return outputs, gradients


def _flatten(tree):
    return [[float(f"{x:.8g}") for x in np.ravel(leaf).tolist()] for leaf in jax.tree.leaves(tree)]


def signatures():
    """The name, kind and default of each parameter of each public callable."""
    layers = [f"{module}.{name}" for module in MODULES for name in getattr(g, module).__all__]
    methods = [f"{layer}.{method}" for layer in layers for method in ("__call__", "normalized")]
    names = [
        name for name in (*g.__all__, *layers, *methods) if name not in ("nn", "BroadcastWarning")
    ]
    return {name: _parameters(functools.reduce(getattr, name.split("."), g)) for name in names}


def _parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, _describe(p.default)] for p in parameters]


def _describe(default):
    if default is inspect.Parameter.empty:
        return None
    return default.__name__ if callable(default) else repr(default)


def load():
    return json.loads(PATH.read_text("utf-8"))


if __name__ == "__main__":
    record = load()
    record |= {f"signature of {name}": new for name, new in signatures().items()} | record
    for name, calls in CALLS.items():
        if len(old := record.get(key := f"results of {name}", [])) < len(calls):
            record[key] = old + results(name)[len(old) :]
    lines = (f"{json.dumps(key)}: {json.dumps(record[key])}" for key in sorted(record))
    PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")
