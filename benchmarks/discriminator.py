"""A step of SN-GAN's discriminator for CIFAR-10, with each way to normalise its layers."""

import functools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import gpulosses
from benchmarks.case import OURS, Case, Contender
from benchmarks.floor import Work

# Of each convolution: the input's channels and side, the output's channels, and the stride.
_LAYERS = [
    *((3, 32, 64, 1), (64, 32, 64, 2), (64, 16, 128, 1), (128, 16, 128, 2)),
    *((128, 8, 256, 1), (256, 8, 256, 2), (256, 4, 512, 1)),
]
_BATCH_SIZE, _NUM_WEIGHTS = 64, len(_LAYERS) + 1
_WRAPPERS = {
    OURS: lambda layer, x, key: gpulosses.nn.RunningSpectralNorm(layer, x, key=key),
    "Equinox, reshaped weight": lambda layer, _, key: eqx.nn.SpectralNorm(layer, "weight", key=key),
    "no norm": lambda layer, *_: layer,
}


def case() -> Case:
    """The others compute another function, so they are only yardsticks."""
    contender = functools.partial(Contender, is_peer=False, is_rough=True)
    contenders = (
        contender(name, "jax", functools.partial(_loss, name), num_gradients=_NUM_WEIGHTS)
        for name in _WRAPPERS
    )
    products = sum(i * o * (2 + s) ** 2 * (side // s) ** 2 for i, side, o, s in _LAYERS)
    work = Work(0, tf32_flops=6 * _BATCH_SIZE * products)
    return Case("RunningSpectralNorm, SN-GAN", _inputs, tuple(contenders), work, tolerance=0)


def _plain_layers(key: Any) -> list[Any]:
    convolutions = [eqx.nn.Conv2d(i, o, 2 + s, s, 1, key=key) for i, _, o, s in _LAYERS]
    return [*convolutions, eqx.nn.Linear(512 * 4 * 4, 1, key=key)]


def _shapes() -> list[tuple[int, ...]]:
    return [*((i, side, side) for i, side, *_ in _LAYERS), (512 * 4 * 4,)]


def _build(name: str) -> tuple[Any, eqx.nn.State]:
    key = jax.random.key(0)
    pairs = zip(_plain_layers(key), _shapes(), strict=True)
    layers = [_WRAPPERS[name](layer, jnp.zeros(shape), key) for layer, shape in pairs]
    return eqx.nn.make_with_state(eqx.nn.Sequential)(layers)


def _inputs() -> tuple[np.ndarray, ...]:
    """The weights, the images, and a pool from which the state is cut: its values cost nothing."""
    normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    shapes = (x.weight.shape for x in eqx.filter_eval_shape(_plain_layers, jax.random.key(0)))
    weights = (normal(shape) / np.float32(math.prod(shape[1:]) ** 0.5) for shape in shapes)
    return *weights, normal((_BATCH_SIZE, 3, 32, 32)), normal(2**20) / np.float32(256)


def _loss(name: str, *arrays: Any) -> Any:
    *weights, images, pool = arrays

    def filled(x: Any) -> Any:
        return jnp.resize(pool, x.shape) if isinstance(x, jax.ShapeDtypeStruct) else x

    def weight_of(layer: Any) -> Any:
        return getattr(layer, "layer", layer).weight

    model, state = jax.tree.map(filled, eqx.filter_eval_shape(_build, name))
    layers = eqx.tree_at(lambda x: list(map(weight_of, x)), model.layers, weights)

    def discriminate(x: Any, state: eqx.nn.State) -> tuple[Any, eqx.nn.State]:
        for layer, shape in zip(layers, _shapes(), strict=True):
            x, state = eqx.nn.Sequential([layer])(jax.nn.leaky_relu(x.reshape(shape), 0.1), state)
        return x, state

    logits, state = jax.vmap(discriminate, (0, None), (0, None))(images, state)
    # Without a use, XLA would not compute the new state.
    unused = sum(jnp.sum(x) for x in jax.tree.leaves(jax.lax.stop_gradient(state)))
    return jnp.mean(jax.nn.softplus(-logits)) + 1e-30 * unused
