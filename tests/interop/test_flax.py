"""A Flax NNX training step with each headline loss."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gpulosses
from tests.compare import assert_close
from tests.isl import reference as isl_reference

pytestmark = [pytest.mark.across_versions, pytest.mark.filterwarnings("error:.lipschitz_bound")]

# A release of Flax can fail to import under a jax that came after it.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

rng = np.random.default_rng(0)
X, NOISE = rng.normal(size=(64, 4)).astype(np.float32), rng.normal(size=(64, 3, 4)).astype("f")
REAL, BITS, CLASSES = 2 + X[:, :3], X[:, :3] > 0, X[:, :3].argmax(1)
DIRECTIONS = np.eye(3, dtype=np.float32)
SLICES = {"directions": DIRECTIONS, "temperature": 0.5}


def binary_by_hand(p):
    return -jnp.mean(jnp.log(jnp.where(BITS, p, 1 - p)))


# Of a layer: our loss, and the same in plain JAX.
OBJECTIVES = {
    "sliced ISL": (
        lambda f: gpulosses.sliced_invariant_statistical_loss(f(NOISE), REAL, **SLICES),
        lambda f: isl_reference.loss(f(NOISE), REAL, **SLICES),
    ),
    "binary cross-entropy": (
        lambda f: gpulosses.binary_cross_entropy(jax.nn.sigmoid(f(X)), BITS, reduction="mean"),
        lambda f: binary_by_hand(jax.nn.sigmoid(f(X))),
    ),
    "spectral norm": (
        lambda f: gpulosses.spectral_norm(f.kernel[...]),
        lambda f: jnp.linalg.norm(f.kernel[...], 2),
    ),
    "Lipschitz bound": (
        lambda f: gpulosses.lipschitz_bound(nnx.state(f, nnx.Param)),
        lambda f: jnp.linalg.norm(f.kernel[...], 2),
    ),
    "linear cross-entropy": (
        lambda f: gpulosses.linear_softmax_cross_entropy(
            X, f.kernel[...], CLASSES, bias=f.bias[...], reduction="mean"
        ),
        lambda f: optax.losses.softmax_cross_entropy_with_integer_labels(f(X), CLASSES).mean(),
    ),
}


def train(objective):
    @nnx.jit
    def step(model, optimiser):
        value, gradients = nnx.value_and_grad(objective)(model)
        optimiser.update(model, gradients)
        return value

    model = nnx.Linear(4, 3, rngs=nnx.Rngs(0))
    optimiser = nnx.Optimizer(model, optax.sgd(0.05), wrt=nnx.Param)
    return np.array([step(model, optimiser) for _ in range(5)]), model.kernel[...]


@pytest.mark.parametrize("name", OBJECTIVES)
def test_training_follows_the_plain_formula(name):
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        ours, plain = map(train, OBJECTIVES[name])
    assert_close(ours, plain, 1e-5)
    assert ours[0][-1] < ours[0][0]
