"""Trains a small GAN on MNIST, with a discriminator whose layers have spectral norm 1.

It trains a second one with Equinox's own layer, and plots the true norms of both.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray
from matplotlib.figure import Figure
from tqdm import trange

import gpulosses
from examples.mnist import ConvTranspose, Images
from examples.mnist_data import load_digits

BATCH_SIZE, NOISE_SIZE, RECORD_EVERY = 32, 16, 20
# With a Lipschitz constant of 1, the discriminator could hardly tell any two images apart.
GAIN = 6
GENERATOR_RATE, DISCRIMINATOR_RATE = 4e-3, 1e-3
INPUT_SHAPES = [(1, 28, 28), (16, 14, 14), (32 * 7 * 7,), (128,)]
Wrap = Callable[[Any, Array, PRNGKeyArray], Any]
WRAPPERS: dict[str, Wrap] = {
    "gpulosses": lambda layer, x, key: gpulosses.nn.RunningSpectralNorm(layer, x, key=key),
    "Equinox": lambda layer, _, key: eqx.nn.SpectralNorm(layer, "weight", key=key),
}


class Generator(eqx.Module):
    layers: tuple[eqx.nn.Linear, ConvTranspose, ConvTranspose]

    def __init__(self, key: PRNGKeyArray) -> None:
        keys = jax.random.split(key, 3)
        dense = eqx.nn.Linear(NOISE_SIZE, 7 * 7 * 32, key=keys[0])
        self.layers = dense, ConvTranspose(32, 16, keys[1]), ConvTranspose(16, 1, keys[2])

    def __call__(self, count: int, key: PRNGKeyArray) -> Images:
        """Features are standardised over the batch, which keeps the images from becoming alike."""
        x = jax.vmap(self.layers[0])(jax.random.normal(key, (count, NOISE_SIZE)))
        x = x.reshape(count, 7, 7, -1)
        for layer in self.layers[1:]:
            x = jax.vmap(layer)(jax.nn.relu(jax.nn.standardize(x, axis=0)))
        return jax.nn.sigmoid(4 * x.reshape(count, 784) - 2)  # Most pixels are dark.


class Discriminator(eqx.Module):
    layers: list[Any]

    def __init__(self, wrap: Wrap, key: PRNGKeyArray) -> None:
        keys, vector_keys = jax.random.split(key, (2, 4))
        plain = [
            eqx.nn.Conv2d(1, 16, 4, stride=2, padding=1, key=keys[0]),
            eqx.nn.Conv2d(16, 32, 4, stride=2, padding=1, key=keys[1]),
            eqx.nn.Linear(32 * 7 * 7, 128, key=keys[2]),
            eqx.nn.Linear(128, 1, key=keys[3]),
        ]
        self.layers = list(map(wrap, plain, map(jnp.zeros, INPUT_SHAPES), vector_keys))

    def __call__(self, image: Array, state: eqx.nn.State) -> tuple[Array, eqx.nn.State]:
        """The probability that the image is real."""
        x = GAIN * (image - 0.5)
        for layer, shape in zip(self.layers, INPUT_SHAPES, strict=True):
            x, state = layer(x.reshape(shape), state)
            x = x if layer is self.layers[-1] else jax.nn.leaky_relu(x, 0.1)
        return jax.nn.sigmoid(x[0]), state


def loss(
    discriminator: Discriminator, state: eqx.nn.State, images: Images, is_real: Array | bool
) -> tuple[Array, eqx.nn.State]:
    probabilities, state = jax.vmap(discriminator, (0, None), (0, None))(images, state)
    return gpulosses.binary_cross_entropy(probabilities, is_real, reduction="mean"), state


@eqx.filter_jit
def true_norms(discriminator: Discriminator, state: eqx.nn.State) -> Float[Array, " layers"]:
    def norm(layer: Any, x: Array) -> Array:
        _, linear = jax.linearize(lambda x: layer(x, state)[0], x)
        return gpulosses.operator_norm(linear, x, key=jax.random.key(0), num_steps=64)

    layers = eqx.nn.inference_mode(discriminator.layers)
    return jnp.stack(list(map(norm, layers, map(jnp.zeros, INPUT_SHAPES))))


def train(name: str, data: Images, steps: int, key: PRNGKeyArray) -> tuple[Generator, np.ndarray]:
    """Returns the generator, and the true norms of the discriminator's layers every few steps."""
    keys = jax.random.split(key, 3)
    discriminator, state = eqx.nn.make_with_state(Discriminator)(WRAPPERS[name], keys[0])
    models = Generator(keys[1]), discriminator
    # Adam's first steps change small weights faster than one step of power iteration can follow.
    adam = optax.adam(optax.warmup_cosine_decay_schedule(0, 1, steps // 10, steps), b1=0.5)

    def descend(model: Any, moments: Any, rate: float, loss: Callable[[Any], Any]) -> Any:
        gradient, state = eqx.filter_grad(loss, has_aux=True)(model)
        updates, moments = adam.update(gradient, moments)
        return eqx.apply_updates(model, optax.tree.scale(rate, updates)), moments, state

    @eqx.filter_jit
    def step(models: Any, moments: Any, state: eqx.nn.State, data: Images, key: PRNGKeyArray):
        (generator, discriminator), (fake_key, real_key) = models, jax.random.split(key)

        def fakes(generator: Generator) -> Images:
            return generator(BATCH_SIZE, fake_key)

        both = jnp.concatenate([jax.random.choice(real_key, data, (BATCH_SIZE,)), fakes(generator)])
        is_real = jnp.arange(len(both)) < BATCH_SIZE
        discriminator, second, state = descend(
            discriminator,
            moments[1],
            DISCRIMINATOR_RATE,
            lambda model: loss(model, state, both, is_real),
        )
        generator, first, state = descend(
            generator,
            moments[0],
            GENERATOR_RATE,
            lambda model: loss(discriminator, state, fakes(model), True),
        )
        return (generator, discriminator), (first, second), state

    moments, norms = tuple(adam.init(eqx.filter(x, eqx.is_array)) for x in models), []
    for index in trange(steps, desc=name):
        if index % RECORD_EVERY == 0:
            norms.append(np.asarray(true_norms(models[1], state)))
        step_key = jax.random.fold_in(keys[2], index)
        models, moments, state = step(models, moments, state, data, step_key)
    return models[0], np.array(norms)


def plot(samples: Images, norms: dict[str, np.ndarray], path: Path) -> None:
    figure = Figure(figsize=(11, 4.4), layout="constrained")
    panels = figure.subplot_mosaic([["samples", name] for name in norms], width_ratios=[1, 1.3])
    sheet = np.reshape(samples, (8, 8, 28, 28)).swapaxes(1, 2).reshape(8 * 28, -1)
    panels["samples"].imshow(sheet, cmap="gray", vmin=0, vmax=1)
    panels["samples"].set(title="Samples, with the layer of gpulosses", xticks=[], yticks=[])
    labels = ["convolution 1", "convolution 2", "linear 1", "linear 2"]
    for name, history in norms.items():
        panels[name].axhspan(0.95, 1.05, color="0.9")
        panels[name].plot(
            RECORD_EVERY * np.arange(len(history)), history, linewidth=1, label=labels
        )
        panels[name].set(title=f"With the layer of {name}", ylabel="True norm")
    panels["gpulosses"].legend(ncols=4, loc="lower center", fontsize=8)
    panels["Equinox"].set(xlabel="Step")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.gan", description=__doc__)
    parser.add_argument("--steps", type=int, default=3000, help="(default: 3000)")
    parser.add_argument("--data", type=Path, help="as for examples.mnist")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("outputs/gan.png"))
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        data = jnp.asarray(load_digits(args.data)[0]).reshape(-1, 784)
        args.output.parent.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    train_key, sample_key = jax.random.split(jax.random.key(args.seed))
    runs = {name: train(name, data, args.steps, train_key) for name in WRAPPERS}
    for name, (_, norms) in runs.items():
        print(f"{name}: true norms from {norms.min():.3f} to {norms.max():.3f}")
    samples = runs["gpulosses"][0](64, sample_key)
    plot(samples, {name: norms for name, (_, norms) in runs.items()}, args.output)
    print(f"Wrote {args.output}")


if __name__ == "__main__":
    main()
