"""The losses over all pairs as their papers give them, with the whole matrix."""

import jax
import jax.numpy as jnp


def clip(x, y, scale):
    """open_clip's formula: one cross-entropy for the images, and one for the texts."""
    logits = scale * x @ y.T
    return -sum(jnp.diag(jax.nn.log_softmax(z)).mean() for z in (logits, logits.T)) / 2


def siglip(x, y, scale, bias):
    signs = 2 * jnp.eye(len(x), dtype=x.dtype) - 1
    return -jax.nn.log_sigmoid(signs * (scale * x @ y.T + bias)).sum() / len(x)


def _logits_and_kinds(embeddings, labels, temperature):
    units = embeddings / jnp.linalg.norm(embeddings, axis=1, keepdims=True)
    is_self, is_alike = jnp.eye(len(labels), dtype=bool), labels[:, None] == labels[None]
    return units @ units.T / temperature, is_self, is_alike & ~is_self, ~is_alike


def supervised(*args):
    logits, is_self, is_positive, _ = _logits_and_kinds(*args)
    log_p = logits - jax.nn.logsumexp(logits, axis=1, where=~is_self, keepdims=True)
    counts = is_positive.sum(1, dtype=logits.dtype)
    return jnp.mean(-log_p.sum(1, where=is_positive) / jnp.maximum(counts, 1), where=counts > 0)


def ntxent(*args):
    logits, _, is_positive, is_negative = _logits_and_kinds(*args)
    negatives = jax.nn.logsumexp(logits, axis=1, where=is_negative, keepdims=True)
    return jnp.mean(jax.nn.softplus(negatives - logits), where=is_positive)


def energy(fake, real):
    def total(a, b):
        squares = jnp.sum((a[:, None] - b[None]).reshape(len(a), len(b), -1) ** 2, axis=2)
        return jnp.sum(jnp.sqrt(jnp.where(squares == 0, 1, squares)), where=squares != 0)

    m, n = len(fake), len(real)
    within = total(fake, fake) / (m * (m - 1)) + total(real, real) / (n * (n - 1))
    return 2 * total(fake, real) / (m * n) - within
