"""JAX losses that are fast on the GPU and never lie."""

import importlib
import inspect
import sys
from typing import TYPE_CHECKING, Any

from gpulosses._categorical.divergences import (
    convex_kl_divergence,
    generalized_kl_divergence,
    kl_divergence,
    kl_divergence_with_log_targets,
    make_fenchel_young_loss,
)
from gpulosses._categorical.label_probability import nll_loss, softmax_focal_loss
from gpulosses._categorical.margins import (
    multiclass_hinge_loss,
    multiclass_perceptron_loss,
    multiclass_sparsemax_loss,
)
from gpulosses._categorical.soft_labels import (
    cross_entropy,
    poly_loss_cross_entropy,
    ranking_softmax_loss,
    safe_softmax_cross_entropy,
    smooth_labels,
    softmax_cross_entropy,
)
from gpulosses._contrastive.api import clip_loss, ntxent, siglip_loss, supervised_contrastive_loss
from gpulosses._core.broadcasts import BroadcastWarning
from gpulosses._core.explanation import explain
from gpulosses._cross_entropy.api import softmax_cross_entropy_with_integer_labels
from gpulosses._crps.api import crps
from gpulosses._ctc.api import ctc_loss, ctc_loss_with_forward_probs
from gpulosses._dice import binary_dice_loss, dice_loss, multiclass_generalized_dice_loss
from gpulosses._elementwise.likelihoods import gaussian_nll_loss, poisson_nll_loss
from gpulosses._elementwise.logistic import sigmoid_binary_cross_entropy, sigmoid_focal_loss
from gpulosses._elementwise.margins import hinge_loss, perceptron_loss, sparsemax_loss
from gpulosses._elementwise.means import (
    mean_absolute_error,
    mean_squared_error,
    root_mean_squared_error,
)
from gpulosses._elementwise.probabilities import binary_cross_entropy
from gpulosses._elementwise.quantile import quantile_loss
from gpulosses._elementwise.regression import (
    absolute_error,
    huber_loss,
    l2_loss,
    log_cosh,
    squared_error,
)
from gpulosses._elementwise.relative import absolute_percentage_error, squared_log_error
from gpulosses._embeddings.api import cosine_distance, cosine_similarity, triplet_margin_loss
from gpulosses._energy.api import energy_distance
from gpulosses._isl.api import (
    invariant_statistical_loss,
    pooled_invariant_statistical_loss,
    rank_histogram,
    sliced_invariant_statistical_loss,
)
from gpulosses._isl.density import rank_density
from gpulosses._isl.directions import random_directions
from gpulosses._isl.hard_ranks import RankTest, adaptive_num_fakes, rank_test
from gpulosses._isl.tails import hill_estimator, pareto_noise
from gpulosses._isl.two_samples import rank_divergence, sliced_wasserstein_distance
from gpulosses._linear.cross_entropy import linear_softmax_cross_entropy
from gpulosses._linear.distillation import linear_distillation_loss
from gpulosses._linear.tokens import TokenStatistics, linear_token_statistics
from gpulosses._spectral.convolutions import convolution_norm_bound
from gpulosses._spectral.lipschitz import lipschitz_bound
from gpulosses._spectral.matrices import power_iteration, spectral_norm, spectral_normalize
from gpulosses._spectral.operators import operator_norm

if TYPE_CHECKING:
    from gpulosses import nn

__version__ = "0.1.0"

__all__ = [
    "BroadcastWarning",
    "RankTest",
    "TokenStatistics",
    "absolute_error",
    "absolute_percentage_error",
    "adaptive_num_fakes",
    "binary_cross_entropy",
    "binary_dice_loss",
    "clip_loss",
    "convex_kl_divergence",
    "convolution_norm_bound",
    "cosine_distance",
    "cosine_similarity",
    "cross_entropy",
    "crps",
    "ctc_loss",
    "ctc_loss_with_forward_probs",
    "dice_loss",
    "energy_distance",
    "explain",
    "gaussian_nll_loss",
    "generalized_kl_divergence",
    "hill_estimator",
    "hinge_loss",
    "huber_loss",
    "invariant_statistical_loss",
    "kl_divergence",
    "kl_divergence_with_log_targets",
    "l2_loss",
    "linear_distillation_loss",
    "linear_softmax_cross_entropy",
    "linear_token_statistics",
    "lipschitz_bound",
    "log_cosh",
    "make_fenchel_young_loss",
    "mean_absolute_error",
    "mean_squared_error",
    "multiclass_generalized_dice_loss",
    "multiclass_hinge_loss",
    "multiclass_perceptron_loss",
    "multiclass_sparsemax_loss",
    "nll_loss",
    "nn",
    "ntxent",
    "operator_norm",
    "pareto_noise",
    "perceptron_loss",
    "poisson_nll_loss",
    "poly_loss_cross_entropy",
    "pooled_invariant_statistical_loss",
    "power_iteration",
    "quantile_loss",
    "random_directions",
    "rank_density",
    "rank_divergence",
    "rank_histogram",
    "rank_test",
    "ranking_softmax_loss",
    "root_mean_squared_error",
    "safe_softmax_cross_entropy",
    "siglip_loss",
    "sigmoid_binary_cross_entropy",
    "sigmoid_focal_loss",
    "sliced_invariant_statistical_loss",
    "sliced_wasserstein_distance",
    "smooth_labels",
    "softmax_cross_entropy",
    "softmax_cross_entropy_with_integer_labels",
    "softmax_focal_loss",
    "sparsemax_loss",
    "spectral_norm",
    "spectral_normalize",
    "squared_error",
    "squared_log_error",
    "supervised_contrastive_loss",
    "triplet_margin_loss",
]

# A pickle names a function's module. Give it the public one, and keep those that old pickles name.
for _function in filter(inspect.isfunction, map(globals().get, __all__)):
    _function.__module__ = __name__
for _module in (
    *("_structured", "_structured.ctc", "_structured.dice", "_structured.embeddings", "_isl.loss"),
    *("_categorical.cross_entropy", "_categorical.integer_labels", "_categorical.linear"),
):
    sys.modules[f"{__name__}.{_module}"] = sys.modules[__name__]


def __getattr__(name: str) -> Any:
    # Equinox uses JAX's internals as it is imported, so a new jax may break it. Only `nn`,
    # `operator_norm` and `lipschitz_bound` need it. `nnx` needs Flax, so it is not in `__all__`.
    if name in ("nn", "nnx"):
        return importlib.import_module(f"gpulosses.{name}")
    raise AttributeError(f"module 'gpulosses' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
