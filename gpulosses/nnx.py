"""Flax NNX layers. Only this module needs Flax."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from gpulosses._core.arguments import as_count
from gpulosses._spectral import running

__all__ = ["SpectralNorm"]

_Convolution = nnx.Conv | nnx.ConvTranspose
_Layer = nnx.Linear | nnx.Embed | _Convolution


class SpectralNorm(nnx.Module):
    """A layer whose weight is divided by a running estimate of the layer's spectral norm.

    It is `gpulosses.nn.RunningSpectralNorm` for Flax NNX, and is called as the wrapped layer is.
    Its vectors are an `nnx.BatchStat`, which stays as it is after `model.eval()`. The wrapped
    layer's weight is never overwritten.

    Args:
        layer: an NNX `Linear`, `Embed`, `Conv` or `ConvTranspose`.
        example_input: an array or `jax.ShapeDtypeStruct` like the input, with any batch axes. A
            convolution's norm depends on the shape of the other axes, so it takes no other.
        rngs: its `params` stream draws the starting vectors.
        num_steps: how many steps each call takes. More follow a fast optimiser more closely.
        num_vectors: how many vectors take those steps side by side. The layer holds twice as many
            inputs of a convolution.

    Examples:
        >>> import gpulosses, jax.numpy as jnp
        >>> from flax import nnx
        >>> rngs, images = nnx.Rngs(0), jnp.ones((5, 8, 8, 3))
        >>> convolution = nnx.Conv(3, 4, (3, 3), rngs=rngs)
        >>> layer = gpulosses.nnx.SpectralNorm(convolution, images, rngs=rngs)
        >>> layer(images).shape
        (5, 8, 8, 4)
    """

    def __init__(
        self,
        layer: _Layer,
        example_input: Any,
        *,
        rngs: nnx.Rngs,
        num_steps: int = 1,
        num_vectors: int = running.DEFAULT_VECTORS,
    ) -> None:
        if not isinstance(layer, _Layer):
            raise ValueError(
                "`layer` must be an NNX Linear, Embed, Conv or ConvTranspose, not a "
                f"{type(layer).__name__}. Wrap each such layer by itself, or if it is one of "
                "Equinox, use `gpulosses.nn.RunningSpectralNorm`."
            )
        running.check_call(layer, _Layer)
        weight = _weight_of(layer)[...]
        shape = weight.shape[-1:]
        if isinstance(layer, _Convolution):
            shape = _without_batch(layer, example_input)
            if len(shape) != weight.ndim - 1 or shape[-1] != layer.in_features:
                raise ValueError(
                    f"`example_input` has shape {jnp.shape(example_input)}, but must end in "
                    f"{weight.ndim - 2} spatial axes and {layer.in_features} features."
                )
        # Users' checkpoints hold `layer` and `vectors` by these names.
        self.layer, self.num_steps = layer, as_count("num_steps", num_steps)
        vectors = running.converged(_operator(layer), weight, shape, num_vectors, rngs.params())
        self.vectors = nnx.BatchStat(vectors)
        self.use_running_average = False  # The name that `eval` and `train` set.

    def __call__(self, x: Array) -> Array:
        """Returns the output, and in training advances the vectors."""
        if isinstance(self.layer, _Convolution):
            running.check_input(_without_batch(self.layer, x), self.vectors[...])
        layer, vectors = self._advance()
        if not self.use_running_average:
            self.vectors[...] = vectors
        return layer(x)

    def normalized(self) -> _Layer:
        """The plain layer with its weight divided by the norm, to call at no further cost.

        Returns:
            A new layer of the wrapped type, with the same bias. It gives what the next call would.

        Examples:
            >>> import gpulosses, jax.numpy as jnp
            >>> from flax import nnx
            >>> rngs = nnx.Rngs(0)
            >>> linear = nnx.Linear(5, 3, rngs=rngs)
            >>> layer = gpulosses.nnx.SpectralNorm(linear, jnp.ones(5), rngs=rngs)
            >>> print(f"{gpulosses.spectral_norm(layer.normalized().kernel[...]):.2f}")
            1.00
        """
        return self._advance()[0]

    def set_view(self, use_running_average: bool | None = None) -> None:
        """For `nnx.view`."""
        if use_running_average is not None:
            self.use_running_average = use_running_average

    def _advance(self) -> tuple[_Layer, Array]:
        operator, weight = _operator(self.layer), _weight_of(self.layer)[...]
        weight, vectors = running.advance(operator, weight, self.vectors[...], self.num_steps)
        return _with_weight(self.layer, weight), vectors


def _weight_of(layer: _Layer) -> nnx.Param:
    return layer.embedding if isinstance(layer, nnx.Embed) else layer.kernel


def _with_weight(layer: Any, weight: Array) -> Any:
    copy = nnx.clone(layer)
    _weight_of(copy).set_value(weight)
    return copy


def _without_batch(layer: _Convolution, x: Any) -> tuple[int, ...]:
    return jnp.shape(x)[1 - layer.kernel.ndim :]


def _operator(layer: _Layer) -> running.Operator:
    def convolve(weight: Array, x: Array) -> Array:
        unbiased = _with_weight(layer, weight)
        unbiased.bias, unbiased.use_bias, unbiased.dtype = None, False, weight.dtype
        unbiased.preferred_element_type = None
        return unbiased(x)

    return convolve if isinstance(layer, _Convolution) else jnp.matmul
