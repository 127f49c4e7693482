"""A call that reaches each kernel, for `check` and for the tests of other cards."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

import gpulosses
from gpulosses._core.dispatch import Implementation


class Case(NamedTuple):
    """A scalar loss that takes `implementation`.

    Attributes:
        draw: from a key and sizes to the loss's arguments.
        sizes: as in a real model. Most are awkward, so that the kernel has a tail to handle.
        quick_sizes: small enough for Pallas' interpreter.
        tolerance: of the relative error in the value, and in the gradient's norm.
        argnums: the arguments to differentiate in.
    """

    name: str
    loss: Callable[..., Array]
    draw: Callable[..., tuple[Array, ...]]
    sizes: tuple[int, ...]
    quick_sizes: tuple[int, ...]
    tolerance: float = 1e-4
    argnums: tuple[int, ...] = (0,)

    def inputs(self, quick: bool) -> tuple[Array, ...]:
        return self.draw(jax.random.key(0), *(self.quick_sizes if quick else self.sizes))

    def step(self, implementation: Implementation) -> Callable[..., Any]:
        loss = functools.partial(self.loss, implementation=implementation)
        return jax.value_and_grad(loss, self.argnums)


def _normals(key: PRNGKeyArray, *shapes: tuple[int, ...]) -> tuple[Array, ...]:
    keys = jax.random.split(key, len(shapes))
    return tuple(jax.random.normal(k, x, jnp.float32) for k, x in zip(keys, shapes, strict=True))


def _logits_and_bits(dtype: Any, key: PRNGKeyArray, size: int) -> tuple[Array, Array]:
    logits, noise = _normals(key, (size,), (size,))
    return (4 * logits).astype(dtype), noise > 0


def _logits_and_labels(dtype: Any, key: PRNGKeyArray, *shape: int) -> tuple[Array, Array]:
    logits, noise = _normals(key, shape, shape)
    return (4 * logits).astype(dtype), jnp.argmax(noise, axis=-1)


def _distributions(dtype: Any, key: PRNGKeyArray, *shape: int) -> tuple[Array, Array]:
    student, teacher = _normals(key, shape, shape)
    return jax.nn.log_softmax(4 * student).astype(dtype), jax.nn.softmax(4 * teacher).astype(dtype)


def _vectors(key: PRNGKeyArray, *shape: int) -> tuple[Array, Array]:
    a, b = _normals(key, shape, shape)
    return a, a + b


def _triplets(key: PRNGKeyArray, *shape: int) -> tuple[Array, ...]:
    return _normals(key, shape, shape, shape)


def _matches(key: PRNGKeyArray, *shape: int) -> tuple[Array, ...]:
    return tuple((x / shape[1] ** 0.5).astype(jnp.bfloat16) for x in _vectors(key, *shape))


def _classes(key: PRNGKeyArray, count: int, width: int) -> tuple[Array, Array]:
    embeddings, noise = _normals(key, (count, width), (count, 9))
    return embeddings, jnp.argmax(noise, axis=1)


def _two_samples(key: PRNGKeyArray, m: int, n: int, dim: int) -> tuple[Array, ...]:
    return _pools(key, m, n, 1, dim)[:2]


def _utterances(key: PRNGKeyArray, batch: int, frames: int, length: int) -> tuple[Array, ...]:
    logits, noise, gaps = _normals(key, (batch, frames, 5), (batch, length, 4), (batch, frames))
    return logits, gaps > 1.5, 1 + jnp.argmax(noise, axis=2), jnp.zeros((batch, length), bool)


def _ensembles(key: PRNGKeyArray, *shape: int) -> tuple[Array, Array]:
    members, observations = _normals(key, shape, shape[:-1])
    return jnp.round(64 * members) / 64, observations  # Rounding makes some members tie.


def _samples(key: PRNGKeyArray, n: int, k: int, count: int, dim: int) -> tuple[Array, ...]:
    fake, real, directions = _normals(key, (n, k, dim), (n, dim), (count, dim))
    return fake, 2 * real + 1, directions


def _pools(key: PRNGKeyArray, m: int, n: int, count: int, dim: int) -> tuple[Array, ...]:
    fake, real, directions = _normals(key, (m, dim), (n, dim), (count, dim))
    return fake, 2 * real + 1, directions


def _matrix_and_vector(key: PRNGKeyArray, rows: int, columns: int) -> tuple[Array, Array]:
    matrix, vector = _normals(key, (rows, columns), (columns,))
    return matrix + 0.5, vector  # The offset sets the top singular value apart.


def _tokens(key: PRNGKeyArray, count: int, width: int, num_classes: int) -> tuple[Array, ...]:
    features, kernel, noise = _normals(key, (count, width), (num_classes, width), (count, 99))
    factors = (x.astype(jnp.bfloat16) for x in (features, kernel * (2 / width**0.5)))
    return *factors, (num_classes - 1) * jnp.argmax(noise, axis=1) // 98


def _along(loss: Callable[..., Array], *arrays: Array, **options: Any) -> Array:
    return loss(*arrays[:2], directions=arrays[2], **options)


def _power_iteration(matrix: Array, vector: Array, **options: Any) -> Array:
    return gpulosses.power_iteration(matrix, vector, num_steps=4, **options)[0]


def _spectral_norm(matrix: Array, _: Array, **options: Any) -> Array:
    return gpulosses.spectral_norm(matrix, **options)


_isl = functools.partial(_along, gpulosses.sliced_invariant_statistical_loss)
_pooled = functools.partial(_along, gpulosses.pooled_invariant_statistical_loss, num_fakes=40)
_wasserstein = functools.partial(_along, gpulosses.sliced_wasserstein_distance)
_short_labels = functools.partial(_logits_and_labels, "float32")
_short_distributions = functools.partial(_distributions, "bfloat16")
_focal = functools.partial(gpulosses.sigmoid_focal_loss, reduction="mean")
_cross_entropy = functools.partial(
    gpulosses.softmax_cross_entropy_with_integer_labels, label_smoothing=0.1, reduction="mean"
)
_soft_labels = functools.partial(gpulosses.softmax_cross_entropy, reduction="mean")
_divergence = functools.partial(gpulosses.kl_divergence, reduction="mean")
_cosine = functools.partial(gpulosses.cosine_distance, reduction="mean")
_triplet = functools.partial(gpulosses.triplet_margin_loss, reduction="mean")
_crps = functools.partial(gpulosses.crps, reduction="mean")


_head = functools.partial(
    gpulosses.linear_softmax_cross_entropy, transpose_kernel=True, reduction="mean"
)


def _statistics(*arrays: Array, **options: Any) -> Array:
    token = gpulosses.linear_token_statistics(*arrays, transpose_kernel=True, **options)
    return jnp.mean(token.entropy - token.log_prob)


def _distillation(features: Array, kernel: Array, _: Array, **options: Any) -> Array:
    options |= {"transpose_kernel": True, "reduction": "mean"}
    return gpulosses.linear_distillation_loss(features, kernel, -features, kernel, **options)


def _in_tf32(loss: Callable[..., Array], *arrays: Array, **options: Any) -> Array:
    """These kernels refuse float32 at any higher precision."""
    is_kernel = options["implementation"] == "mosaic"
    with jax.default_matmul_precision("tensorfloat32" if is_kernel else "highest"):
        return loss(*arrays, **options)


_clip = functools.partial(gpulosses.clip_loss, scale=10.0)
_siglip = functools.partial(gpulosses.siglip_loss, scale=10.0, bias=-10.0)
_supervised = functools.partial(_in_tf32, gpulosses.supervised_contrastive_loss)
_ntxent = functools.partial(_in_tf32, gpulosses.ntxent)
_energy = gpulosses.energy_distance
_ctc = functools.partial(gpulosses.ctc_loss, reduction="mean")


def _dice(logits: Array, targets: Array, **options: Any) -> Array:
    return gpulosses.dice_loss(logits, targets, **options).mean()


CASES = [
    *(
        Case(f"{name}, {dtype}", loss, functools.partial(draw, dtype), sizes, quick, tolerance)
        for name, loss, draw, sizes, quick in [
            ("elementwise", _focal, _logits_and_bits, (2**25 + 7,), (7001,)),
            ("cross-entropy", _cross_entropy, _logits_and_labels, (2048, 20011), (4, 9001)),
            ("soft labels", _soft_labels, _distributions, (2048, 12007), (2, 4201)),
            ("KL divergence", _divergence, _distributions, (2048, 12007), (2, 1201)),
        ]
        for dtype, tolerance in [("float32", 1e-4), ("bfloat16", 4e-3)]
    ),
    *(
        Case(name, loss, _tokens, (4099, width, 32003), (9, 24, 140), 1e-2, (0, 1))
        for name, loss, width in [
            ("fused head", _head, 2048),
            ("token statistics", _statistics, 768),
            ("distillation", _distillation, 1088),
        ]
    ),
    Case("few classes", _cross_entropy, _short_labels, (300007, 101), (37, 11)),
    Case("few soft labels", _soft_labels, _short_distributions, (30011, 1000), (5, 300), 4e-3),
    Case("cosine", _cosine, _vectors, (30011, 768), (3, 1030), argnums=(0, 1)),
    Case("triplet", _triplet, _triplets, (30011, 130), (9, 21), argnums=(0, 1, 2)),
    Case("dice", _dice, _short_distributions, (4, 511, 509, 19), (2, 15, 15, 19), 4e-3),
    Case("small dice", _dice, _short_distributions, (301, 15, 17, 11), (2, 3, 5, 7), 4e-3),
    Case("CLIP", _clip, _matches, (20011, 760), (70, 24), 1e-2, (0, 1)),
    Case("SigLIP", _siglip, _matches, (4099, 1152), (70, 24), 1e-2, (0, 1)),
    Case("SupCon", _supervised, _classes, (4099, 128), (70, 24), 3e-3),
    Case("NT-Xent", _ntxent, _classes, (4099, 500), (70, 24), 3e-3),
    Case("differences", _energy, _two_samples, (5003, 3001, 3), (5, 9, 3), argnums=(0, 1)),
    Case("distance products", _energy, _two_samples, (5003, 3001, 67), (5, 9, 67)),
    Case("CTC", _ctc, _utterances, (33, 501, 100), (1, 5, 2)),
    Case("CRPS by pairs", _crps, _ensembles, (1000003, 8), (131, 4), argnums=(0, 1)),
    Case("CRPS by sorting", _crps, _ensembles, (100003, 51), (9, 35), argnums=(0, 1)),
    Case("narrow ISL", _isl, _samples, (32771, 10, 500, 2), (76, 3, 5, 2), 1e-3, (0, 2)),
    Case("stored ISL", _isl, _samples, (509, 10, 130, 787), (9, 3, 5, 256), 5e-3, (0, 2)),
    Case("wide ISL", _isl, _samples, (4099, 10, 500, 67), (20, 3, 5, 12), 1e-3, (0, 2)),
    Case("pooled ISL", _pooled, _pools, (5003, 1001, 67, 3), (131, 70, 2, 2), 1e-3, (0, 1)),
    Case("small pooled ISL", _pooled, _pools, (127, 41, 67, 3), (11, 7, 2, 2), 1e-3, (0, 1)),
    Case("sort", _wasserstein, _pools, (1001, 300, 67, 3), (131, 70, 2, 2), 1e-3, (0, 1)),
    Case("power step", _power_iteration, _matrix_and_vector, (4099, 4096), (12, 128)),
    Case("short power steps", _power_iteration, _matrix_and_vector, (301, 199), (170, 99)),
    Case("squaring", _spectral_norm, _matrix_and_vector, (1001, 200), (24, 9)),
    Case("tiled squaring", _spectral_norm, _matrix_and_vector, (1501, 1001), (259, 257)),
]
