"""Whole steps of Adam on the examples' models, with our loss and with the naive one.

The examples are imported only by the functions that run them, as they need more packages.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import gpulosses
from benchmarks import plain
from benchmarks.case import OURS, Case, Contender

TITLE = "Training steps"
_ADAM = optax.adam(1e-3)
_LIBRARIES = {OURS: gpulosses, "plain JAX": plain}
_SMALL_BLOCKS = f"{OURS}, 8 blocks"
_NUM_IMAGES, _TOLERANCE = 4500, 0.01


def cases(quick: bool) -> list[Case]:
    if quick:
        return [_mnist(16, 1, 10), _mnist(16, 2, 10), _gan(4), _language_model(16, 50)]
    generators = _mnist(1000, 1, 1000), _mnist(1000, 10, 100)
    return [*generators, _gan(32), _language_model(16384, 32768)]


def _case(name: str, make_inputs: Any, *contenders: Contender) -> Case:
    return Case(name, make_inputs, contenders, work=None, tolerance=_TOLERANCE)


def _contender(name: str, step: Any, start: Any, is_yardstick: bool = False) -> Contender:
    is_peer = not name.startswith(OURS) and not is_yardstick
    return Contender(name, "jax", step, is_peer=is_peer, is_rough=is_yardstick, start=start)


def _with_moments(model: Any) -> Any:
    return model, _ADAM.init(eqx.filter(model, eqx.is_array))


def _descend(objective: Callable[[Any], Any], model: Any, moments: Any) -> Any:
    """`objective` gives a loss and anything else. Those come back, with the model and moments."""
    results, gradient = eqx.filter_value_and_grad(objective, has_aux=True)(model)
    updates, moments = _ADAM.update(gradient, moments)
    return results, (eqx.apply_updates(model, updates), moments)


def _images() -> tuple[np.ndarray]:
    """Mostly dark, as digits are. A step's time does not depend on what they show."""
    return (np.random.default_rng(0).random((_NUM_IMAGES, 784), np.float32) ** 6,)


def _mnist(count: int, num_fakes: int, num_directions: int) -> Case:
    name = "rank_divergence" if num_fakes == 1 else f"paired ISL with K = {num_fakes}"
    step = functools.partial(_mnist_step, count, num_fakes, num_directions)
    contenders = (_contender(x, functools.partial(step, x), _start_mnist) for x in _LIBRARIES)
    return _case(f"MNIST generator, {name}, batch {count}", _mnist_inputs, *contenders)


def _mnist_inputs() -> tuple[np.ndarray, ...]:
    """The images, and a basis for the random directions."""
    return *_images(), np.eye(784, dtype=np.float32)


def _start_mnist() -> Any:
    from examples import mnist

    generator = mnist.Generator(mnist.ON_GPU.channels, jax.random.key(0))
    return _with_moments(generator), jax.random.key(1)


def _mnist_step(
    count: int, num_fakes: int, num_directions: int, name: str, state: Any, data: Any, basis: Any
) -> Any:
    from examples import mnist

    (trained, key), library = state, _LIBRARIES[name]
    key, noise_key, real_key, direction_key, loss_key = jax.random.split(key, 5)
    real = jax.random.choice(real_key, data, (count,))

    def objective(generator: Any) -> Any:
        fake = mnist.generate(generator, 1, count * num_fakes, noise_key)[0]
        directions = mnist.directions_for(fake, real, basis, num_directions, direction_key)
        if num_fakes == 1:
            return library.rank_divergence(fake, real, key=loss_key, directions=directions), None
        fake = fake.reshape(count, num_fakes, 784)
        return library.sliced_invariant_statistical_loss(fake, real, directions=directions), None

    (value, _), trained = _descend(objective, *trained)
    return value, (trained, key)


def _gan(count: int) -> Case:
    """Equinox's layer normalises another matrix, so the last contender is only a yardstick."""

    def contender(name: str, library: str, layer: str, is_yardstick: bool = False) -> Contender:
        step = functools.partial(_gan_step, count, library)
        timed = _contender(name, step, functools.partial(_start_gan, layer), is_yardstick)
        # Rounding to tf32 flips enough ReLUs to move the gradient by 2%.
        return dataclasses.replace(timed, compared_at="highest")

    return _case(
        f"GAN, batch {count}",
        _images,
        contender(OURS, OURS, OURS),
        contender("plain JAX, our layer", "plain JAX", OURS),
        contender("plain JAX, Equinox's layer", "plain JAX", "Equinox", is_yardstick=True),
    )


def _start_gan(layer: str) -> Any:
    from examples import gan

    keys = jax.random.split(jax.random.key(0), 3)
    critic, vectors = eqx.nn.make_with_state(gan.Discriminator)(gan.WRAPPERS[layer], keys[0])
    return _with_moments(gan.Generator(keys[1])), _with_moments(critic), vectors, keys[2]


def _gan_step(count: int, name: str, state: Any, data: Any) -> Any:
    """One step of the discriminator, and then one of the generator, whose loss it gives."""
    generator, discriminator, vectors, key = state
    key, fake_key, real_key = jax.random.split(key, 3)

    def loss(model: Any, vectors: Any, images: Any, is_real: Any) -> Any:
        probabilities, vectors = jax.vmap(model, (0, None), (0, None))(images, vectors)
        return _LIBRARIES[name].binary_cross_entropy(probabilities, is_real).mean(), vectors

    real = jax.random.choice(real_key, data, (count,))
    both = jnp.concatenate([real, generator[0](count, fake_key)])
    is_real = jnp.repeat(jnp.array([1.0, 0.0]), count)
    (_, vectors), discriminator = _descend(
        lambda model: loss(model, vectors, both, is_real), *discriminator
    )
    (value, vectors), generator = _descend(
        lambda model: loss(discriminator[0], vectors, model(count, fake_key), 1.0), *generator
    )
    return value, (generator, discriminator, vectors, key)


def _language_model(count: int, vocabulary: int) -> Case:
    start = functools.partial(_start_language_model, vocabulary)
    names = OURS, _SMALL_BLOCKS, "optax"
    return _case(
        f"Language model, {vocabulary} words, batch {count}",
        functools.partial(_windows, count, vocabulary),
        *(_contender(x, functools.partial(_language_model_step, x), start) for x in names),
    )


def _windows(count: int, vocabulary: int) -> tuple[np.ndarray]:
    from examples.language_model import CONTEXT

    return (
        np.random.default_rng(0).integers(vocabulary, size=(count, CONTEXT + 1), dtype="int32"),
    )


def _start_language_model(vocabulary: int) -> Any:
    from examples.language_model import initial_parameters

    return _with_moments(initial_parameters(vocabulary, np.random.default_rng(0)))


def _language_model_step(name: str, state: Any, windows: Any) -> Any:
    from examples.language_model import objective, with_gpulosses, with_optax

    by_default = functools.partial(gpulosses.linear_softmax_cross_entropy, reduction="mean")
    loss = {OURS: by_default, _SMALL_BLOCKS: with_gpulosses, "optax": with_optax}[name]
    (value, _), state = _descend(lambda model: (objective(model, windows, loss), None), *state)
    return value, state
