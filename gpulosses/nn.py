"""Equinox layers."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from gpulosses._core.arguments import as_count
from gpulosses._core.compat import is_traced
from gpulosses._core.explanation import explained
from gpulosses._spectral import running
from gpulosses._spectral.lanczos import DEFAULT_STEPS
from gpulosses._spectral.matrices import spectral_normalize
from gpulosses._spectral.models import Convolution
from gpulosses._spectral.operators import operator_norm
from gpulosses._spectral.scaling import as_inexact, divide_by_norm, rescale

__all__ = ["RunningSpectralNorm", "SpectralNorm"]

_Layer = eqx.nn.Linear | eqx.nn.Embedding | Convolution


class SpectralNorm(eqx.Module):
    """A layer whose weight is divided by the layer's spectral norm, with no state.

    The norm is found afresh in each call, so no state can lag behind the weights, and training and
    inference are the same. Under `jax.vmap` over inputs it is found once.

    A convolution's norm is that of the convolution itself, not of its reshaped kernel. It comes
    from `operator_norm`, which approaches it from below. That is slow, so to train convolutions use
    `RunningSpectralNorm`.

    Args:
        layer: an Equinox `Linear`, `Embedding`, `Conv` or `ConvTranspose`.
        key: needed for a convolution, to draw the starting vector of `operator_norm`.
        num_steps: how many steps `operator_norm` takes, for a convolution.

    Examples:
        >>> import equinox as eqx, gpulosses, jax, jax.numpy as jnp
        >>> layer = gpulosses.nn.SpectralNorm(eqx.nn.Linear(5, 3, key=jax.random.key(0)))
        >>> layer(jnp.ones(5)).shape
        (3,)

    References:
        Miyato, Kataoka, Koyama and Yoshida, *Spectral Normalization for Generative Adversarial
        Networks*, 2018. <https://arxiv.org/abs/1802.05957>
    """

    # Users' checkpoints hold these leaves, in this order. The seed is a Python float because
    # `eqx.is_array` leaves that out of training, `jax.grad` accepts it, and Equinox can read it
    # from a checkpoint in which it is a uint32.
    layer: _Layer
    _seed: float | None
    num_steps: int = eqx.field(static=True)

    def __init__(
        self,
        layer: _Layer,
        *,
        key: PRNGKeyArray | None = None,
        num_steps: int = DEFAULT_STEPS,
    ) -> None:
        _check_layer(layer)
        self.layer, self.num_steps = layer, as_count("num_steps", num_steps)
        if not isinstance(layer, Convolution):
            self._seed = None
        elif key is None:
            raise ValueError("A convolution needs `key`, for the starting vector of its norm.")
        else:
            seed = jax.random.bits(key, (), jnp.uint32) >> 8  # Exact in float32, under `jax.jit`.
            self._seed = 0.0 if is_traced(seed) else float(seed)  # Any start will do.

    def __call__(self, x: Array, *, key: PRNGKeyArray | None = None) -> Array:
        """`key` is ignored. `eqx.nn.Sequential` passes one."""
        return self.normalized(x)(x)

    @explained
    def normalized(self, example_input: Any = None) -> _Layer:
        """The plain layer with its weight divided by the norm, to call at no further cost.

        Args:
            example_input: needed for a convolution, whose norm depends on the size of its input.

        Returns:
            A layer of the wrapped type, with the same bias.

        Examples:
            >>> import equinox as eqx, gpulosses, jax
            >>> layer = gpulosses.nn.SpectralNorm(eqx.nn.Linear(5, 3, key=jax.random.key(0)))
            >>> print(f"{gpulosses.spectral_norm(layer.normalized().weight):.3f}")
            1.000
        """
        if self._seed is None:  # A matrix.
            weight = spectral_normalize(self.layer.weight)
        elif example_input is None:
            raise ValueError("A convolution's norm depends on its input's size: pass an example.")
        else:
            scaled, _ = rescale(as_inexact(self.layer.weight))
            key = jax.random.key(jnp.asarray(self._seed, jnp.uint32))
            norm = operator_norm(
                _with_weight(self.layer, scaled), example_input, key=key, num_steps=self.num_steps
            )
            weight = divide_by_norm(scaled, norm)
        return _with_weight(self.layer, weight.astype(self.layer.weight.dtype))


class RunningSpectralNorm(eqx.nn.StatefulLayer):
    """A layer whose weight is divided by a running estimate of the layer's spectral norm.

    Each call takes `num_steps` steps of power iteration, from vectors that it keeps in an
    `eqx.nn.State`. A convolution's norm is that of the convolution itself, not of its reshaped
    kernel. The estimate is converged at construction, and then follows the weights from below.
    Derivatives treat the vectors as constants.

    Make the model with `eqx.nn.make_with_state`, and map it over a batch with
    `jax.vmap(model, (0, None), (0, None))`. In `eqx.nn.inference_mode` the state stays as it is.

    Args:
        layer: an Equinox `Linear`, `Embedding`, `Conv` or `ConvTranspose`.
        example_input: an array or `jax.ShapeDtypeStruct` like one input, with no batch axis. A
            convolution's norm depends on that shape, so it takes no other.
        key: draws the starting vectors.
        num_steps: how many steps each call takes. More follow a fast optimiser more closely.
        num_vectors: how many vectors take those steps side by side. The state holds twice as many
            inputs of a convolution.

    Examples:
        >>> import equinox as eqx, gpulosses, jax, jax.numpy as jnp
        >>> key, images = jax.random.key(0), jnp.ones((5, 3, 8, 8))
        >>> make = eqx.nn.make_with_state(gpulosses.nn.RunningSpectralNorm)
        >>> layer, state = make(eqx.nn.Conv2d(3, 4, 3, key=key), images[0], key=key)
        >>> outputs, state = jax.vmap(layer, (0, None), (0, None))(images, state)
        >>> outputs.shape
        (5, 4, 6, 6)

    References:
        Miyato, Kataoka, Koyama and Yoshida, *Spectral Normalization for Generative Adversarial
        Networks*, 2018. <https://arxiv.org/abs/1802.05957>
    """

    # Users' checkpoints hold these leaves, in this order.
    layer: _Layer
    _vectors: eqx.nn.StateIndex
    inference: bool
    num_steps: int = eqx.field(static=True)

    def __init__(
        self,
        layer: _Layer,
        example_input: Any,
        *,
        key: PRNGKeyArray,
        num_steps: int = 1,
        num_vectors: int = running.DEFAULT_VECTORS,
    ) -> None:
        _check_layer(layer)
        running.check_call(layer, _Layer)
        shape = layer.weight.shape[-1:]
        if isinstance(layer, Convolution):
            shape = jnp.shape(example_input)
            if len(shape) != 1 + layer.num_spatial_dims or shape[0] != layer.in_channels:
                raise ValueError(
                    f"`example_input` has shape {shape}, but must be one input of the layer: "
                    f"{layer.in_channels} channels, and then {layer.num_spatial_dims} spatial axes."
                )
        self.layer, self.inference, self.num_steps = layer, False, as_count("num_steps", num_steps)
        vectors = running.converged(_operator(layer), layer.weight, shape, num_vectors, key)
        self._vectors = eqx.nn.StateIndex(vectors)

    def __call__(
        self, x: Array, state: eqx.nn.State, *, key: PRNGKeyArray | None = None
    ) -> tuple[Array, eqx.nn.State]:
        """Returns the output and the new state. `key`, which `Sequential` passes, is ignored."""
        if isinstance(self.layer, Convolution):
            running.check_input(jnp.shape(x), state.get(self._vectors))
        layer, vectors = self._advance(state)
        return layer(x), state if self.inference else state.set(self._vectors, vectors)

    def normalized(self, state: eqx.nn.State) -> _Layer:
        """The plain layer with its weight divided by the norm, to call at no further cost.

        Args:
            state: the model's, which stays as it is.

        Returns:
            A layer of the wrapped type, with the same bias. It gives what the next call would.

        Examples:
            >>> import equinox as eqx, gpulosses, jax, jax.numpy as jnp
            >>> key, make = jax.random.key(0), gpulosses.nn.RunningSpectralNorm
            >>> linear = eqx.nn.Linear(5, 3, key=key)
            >>> layer, state = eqx.nn.make_with_state(make)(linear, jnp.ones(5), key=key)
            >>> print(f"{gpulosses.spectral_norm(layer.normalized(state).weight):.2f}")
            1.00
        """
        return self._advance(state)[0]

    def _advance(self, state: eqx.nn.State) -> tuple[_Layer, Array]:
        layer, vectors = self.layer, state.get(self._vectors)
        weight, vectors = running.advance(_operator(layer), layer.weight, vectors, self.num_steps)
        return _with_weight(layer, weight), vectors


def _check_layer(layer: Any) -> None:
    if not isinstance(layer, _Layer):
        raise ValueError(
            "`layer` must be an Equinox Linear, Embedding, Conv or ConvTranspose, not a "
            f"{type(layer).__name__}. Wrap each such layer by itself, or if it is one of Flax NNX, "
            "use `gpulosses.nnx.SpectralNorm`."
        )


def _with_weight(layer: Any, weight: Array) -> Any:
    return eqx.tree_at(lambda layer: layer.weight, layer, weight)


def _operator(layer: _Layer) -> running.Operator:
    def convolve(weight: Array, x: Array) -> Array:
        unbiased = jax.tree.map(lambda bias: jnp.zeros(bias.shape, weight.dtype), layer)
        return _with_weight(unbiased, weight)(x)

    return convolve if isinstance(layer, Convolution) else jnp.matmul
