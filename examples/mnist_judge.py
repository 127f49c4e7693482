"""Scores generated digits in the features of a small classifier, which is trained on the spot."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray

import gpulosses

Images = Float[Array, "..."]  # Any shape that has 784 pixels for each image.
ByDigit = Float[Array, "10 count 28 28"]

_STEPS, _BATCH_SIZE, _MAX_SHIFT = 1500, 128, 2
_MAX_JUDGED = 5000


class Scores(NamedTuple):
    """Of one set of images.

    Attributes:
        frechet: the squared Fréchet distance to the held-out digits, in the classifier's features.
        nearest: the median distance in pixels to the nearest training digit. Copies would have 0.
        rarest: the share of the images in the class that the classifier gives least often.
    """

    frechet: float
    nearest: float
    rarest: float


class Classifier(eqx.Module):
    features: eqx.nn.MLP
    head: eqx.nn.Linear

    def __init__(self, key: PRNGKeyArray) -> None:
        keys = jax.random.split(key)
        self.features = eqx.nn.MLP(784, 64, 256, 1, final_activation=jax.nn.relu, key=keys[0])
        self.head = eqx.nn.Linear(64, 10, key=keys[1])

    def __call__(self, images: Images) -> tuple[Float[Array, "count 64"], Float[Array, "count 10"]]:
        features = jax.vmap(self.features)(images.reshape(-1, 784))
        return features, jax.vmap(self.head)(features)


class Judge:
    """It is the same for every seed of a generator, so that their scores can be compared.

    Attributes:
        count: how many images to give it. The Fréchet distance is larger for fewer.
        accuracy: of the classifier, on the held-out digits.
    """

    def __init__(self, data: ByDigit, held_out: ByDigit) -> None:
        self._data, self._classifier = data.reshape(-1, 784), _train(data, jax.random.key(0))
        self._features, logits = self._classifier(held_out.reshape(-1, 28, 28))
        self.count = min(len(self._data), _MAX_JUDGED)
        self.accuracy = float(jnp.mean(logits.argmax(1).reshape(10, -1) == jnp.arange(10)[:, None]))

    def __call__(self, images: Images) -> Scores:
        features, logits = self._classifier(images)
        counts = jnp.bincount(logits.argmax(1), length=10)
        return Scores(
            frechet_distance(np.asarray(features, float), np.asarray(self._features, float)),
            float(_median_nearest(images.reshape(-1, 784), self._data)),
            float(counts.min() / len(logits)),
        )


def frechet_distance(a: np.ndarray, b: np.ndarray) -> float:
    """The squared W2 distance between Gaussians with the means and covariances of these rows."""
    first, second = np.cov(a.T), np.cov(b.T)
    roots = np.sqrt(np.abs(np.linalg.eigvals(first @ second)))
    return float(np.sum((a.mean(0) - b.mean(0)) ** 2) + np.trace(first + second) - 2 * roots.sum())


@jax.jit
def _median_nearest(images: Array, data: Array) -> Array:
    products = jnp.matmul(images, data.T, precision="highest")
    squares = jnp.min(jnp.sum(data**2, 1)[None] - 2 * products, 1) + jnp.sum(images**2, 1)
    return jnp.sqrt(jnp.maximum(jnp.median(squares), 0))


@eqx.filter_jit
def _train(data: ByDigit, key: PRNGKeyArray) -> Classifier:
    model_key, steps_key = jax.random.split(key)
    weights, rest = eqx.partition(Classifier(model_key), eqx.is_array)
    optimiser = optax.adam(optax.cosine_decay_schedule(3e-3, _STEPS))

    def loss(weights: Classifier, key: PRNGKeyArray) -> Array:
        digit_key, index_key, shift_key = jax.random.split(key, 3)
        digits = jax.random.randint(digit_key, (_BATCH_SIZE,), 0, 10)
        images = data[digits, jax.random.randint(index_key, (_BATCH_SIZE,), 0, data.shape[1])]
        shift = jax.random.randint(shift_key, (2,), -_MAX_SHIFT, _MAX_SHIFT + 1)
        _, logits = eqx.combine(weights, rest)(jnp.roll(images, shift, (1, 2)))
        return gpulosses.softmax_cross_entropy_with_integer_labels(logits, digits).mean()

    def step(carry: tuple[Classifier, optax.OptState], key: PRNGKeyArray):
        weights, state = carry
        updates, state = optimiser.update(jax.grad(loss)(weights, key), state)
        return (eqx.apply_updates(weights, updates), state), None

    keys = jax.random.split(steps_key, _STEPS)
    (weights, _), _ = jax.lax.scan(step, (weights, optimiser.init(weights)), keys)
    return eqx.combine(weights, rest)
