"""How to call any public loss as a training script does, and inputs of any size for it."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gpulosses
from benchmarks import plain
from benchmarks.case import OURS, Case, Contender
from benchmarks.floor import Work

Shape = tuple[int, ...]
Sampler = Callable[[np.random.Generator, Shape], np.ndarray]

# Larger inputs repeat their rows, as drawing them whole would take longer than timing them.
_MAX_DRAWN = 2**22
_TAKEN_BY = {
    "scores": "spectral_norm spectral_normalize",
    "scores scores": """absolute_error squared_error l2_loss huber_loss log_cosh
        mean_absolute_error mean_squared_error root_mean_squared_error cosine_similarity
        cosine_distance quantile_loss""",
    "fractions fractions": "squared_log_error absolute_percentage_error",
    "scores counts": "poisson_nll_loss",
    "scores scores fractions": "gaussian_nll_loss",
    "units units": "clip_loss siglip_loss",
    "scores views": "supervised_contrastive_loss",
    "scores observations": "crps",
    "scores scores scores": "triplet_margin_loss",
    "scores signs": "hinge_loss perceptron_loss",
    "scores bits": """sparsemax_loss sigmoid_binary_cross_entropy sigmoid_focal_loss
        binary_dice_loss""",
    "fractions bits": "binary_cross_entropy",
    "scores probabilities": """softmax_cross_entropy safe_softmax_cross_entropy
        poly_loss_cross_entropy ranking_softmax_loss make_fenchel_young_loss dice_loss
        multiclass_generalized_dice_loss""",
    "probabilities probabilities": "cross_entropy",
    "log_probabilities probabilities": """kl_divergence generalized_kl_divergence
        convex_kl_divergence""",
    "log_probabilities log_probabilities": "kl_divergence_with_log_targets",
    "scores indices": """softmax_cross_entropy_with_integer_labels multiclass_hinge_loss
        multiclass_perceptron_loss multiclass_sparsemax_loss ntxent
        softmax_focal_loss""",
    "log_probabilities indices": "nll_loss",
    "features kernel tokens": "linear_softmax_cross_entropy linear_token_statistics",
    "features kernel features kernel": "linear_distillation_loss",
    "scores frame_pads words word_pads": "ctc_loss ctc_loss_with_forward_probs",
    "fakes reals": "rank_histogram invariant_statistical_loss sliced_invariant_statistical_loss",
    "fakes scores": """pooled_invariant_statistical_loss rank_divergence sliced_wasserstein_distance
        energy_distance""",
    "scores vector": "power_iteration",
}
_OPTIONS = {"clip_loss": {"scale": 14.3}, "siglip_loss": {"scale": 10.0, "bias": -10.0}}
_KINDS = {name: kinds.split() for kinds, names in _TAKEN_BY.items() for name in names.split()}


def beside_peer(label: str, name: str, shape: Shape, dtype: str = "float32") -> Case:
    """Our loss with its default options, beside optax's or else the plain formula."""
    library = "optax" if hasattr(optax.losses, name) else "plain JAX"
    contender = functools.partial(Contender, num_gradients=num_gradients(name))
    contenders = (
        contender(OURS, "jax", functools.partial(ours, name), is_peer=False),
        contender(library, "jax", functools.partial(_peer, name)),
    )
    make_inputs = functools.partial(inputs, name, shape, dtype)
    return Case(label, make_inputs, contenders, _work(name, shape, dtype), tolerance(dtype))


def ours(name: str, *arrays: Any, **options: Any) -> Any:
    return _scalar(name, getattr(gpulosses, name), *arrays, **options)


def num_gradients(name: str) -> int:
    return 2 if _is_product(name) else 1


def tolerance(dtype: str) -> float:
    """Some products are in tf32, for one contender or the other."""
    return 0.01 if dtype == "float32" else 0.03


def inputs(name: str, shape: Shape, dtype: str) -> tuple[np.ndarray, ...]:
    """`shape` is that of the first input, or for a linear head (tokens, features, classes)."""
    rng, arrays = np.random.default_rng(0), []
    for (*rows, length), sample in _recipes(name, shape):
        block = sample(rng, (min(math.prod(rows), 1 + _MAX_DRAWN // length), length))
        block = block.astype(jnp.dtype(dtype) if block.dtype.kind == "f" else np.int32)
        arrays.append(np.resize(block, (*rows, length)))
    return tuple(arrays)


def _is_product(name: str) -> bool:
    """Whether the first two inputs are the factors of one."""
    return _KINDS[name][1:2] in (["kernel"], ["units"])


def _peer(name: str, *arrays: Any) -> Any:
    if not _is_product(name):  # In half precision, optax would also compute in it.
        arrays = tuple(x.astype(jnp.float32) if x.dtype.itemsize == 2 else x for x in arrays)
    return _scalar(name, getattr(optax.losses, name, None) or getattr(plain, name), *arrays)


def _scalar(name: str, function: Callable[..., Any], *arrays: Any, **options: Any) -> Any:
    if name == "make_fenchel_young_loss":
        function = function(jax.nn.logsumexp)
    if name.startswith(("sliced", "pooled", "rank_divergence")):
        options["key"] = jax.random.key(0)
    result = jax.tree.leaves(function(*arrays, **_OPTIONS.get(name, {}), **options))[0]
    # A histogram's mean is constant, and that of a normalised matrix is a rounding error from 0.
    return (result**2 if name in ("rank_histogram", "spectral_normalize") else result).mean()


def _work(name: str, shape: Shape, dtype: str) -> Work:
    """One read of each input, and one write of each gradient."""
    sizes = [math.prod(own) for own, _ in _recipes(name, shape)]
    return Work(jnp.dtype(dtype).itemsize * sum(sizes + sizes[: num_gradients(name)]))


def _recipes(name: str, shape: Shape) -> list[tuple[Shape, Sampler]]:
    """The shape of each input, and how to draw rows of it."""
    words = (shape[0], shape[1] // 3)
    recipes: dict[str, tuple[Shape, Sampler]] = {
        "scores": (shape, _normal),
        "units": (shape, lambda rng, size: _normal(rng, size) / size[-1] ** 0.5),
        "views": (shape[:1], lambda _, size: np.arange(size[-1]) // 2),
        "observations": (shape[:-1], _normal),
        "signs": (shape, lambda rng, size: np.sign(_normal(rng, size))),
        "bits": (shape, lambda rng, size: np.round(rng.random(size))),
        "counts": (shape, lambda rng, size: rng.poisson(3, size).astype(np.float32)),
        "fractions": (shape, lambda rng, size: rng.uniform(0.01, 0.99, size)),
        "probabilities": (shape, _probabilities),
        "log_probabilities": (shape, lambda rng, size: np.log(_probabilities(rng, size))),
        "indices": (shape[:-1], lambda rng, size: rng.integers(shape[-1], size=size)),
        "features": (shape[:2], _normal),
        "kernel": (shape[1:], lambda rng, size: _normal(rng, size) / shape[1] ** 0.5),
        "tokens": (shape[:1], lambda rng, size: rng.integers(shape[-1], size=size)),
        "frame_pads": (shape[:2], lambda _, size: np.zeros(size)),
        "words": (words, lambda rng, size: rng.integers(1, shape[-1], size)),
        "word_pads": (words, lambda _, size: np.zeros(size)),
        # Unlike the real samples, so that the gradient is more than noise.
        "fakes": (shape, lambda rng, size: 1.2 * _normal(rng, size) + 0.2),
        "reals": (shape[:1] + shape[2:], _normal),
        "vector": (shape[-1:], _normal),
    }
    return [recipes[kind] for kind in _KINDS[name]]


def _normal(rng: np.random.Generator, size: Shape) -> np.ndarray:
    return rng.standard_normal(size, np.float32)


def _probabilities(rng: np.random.Generator, size: Shape) -> np.ndarray:
    weights = np.exp(_normal(rng, size))
    return weights / weights.sum(-1, keepdims=True)
