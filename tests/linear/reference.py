"""The heads' formulas on whole logits, to run in float64."""

import jax
import jax.numpy as jnp


def logits(features, kernel, bias=0.0, soft_cap=None, temperature=1.0):
    products = features @ kernel + jnp.broadcast_to(bias, (*features.shape[:-1], kernel.shape[1]))
    return (
        products if soft_cap is None else soft_cap * jnp.tanh(products / soft_cap)
    ) / temperature


def statistics(logits, labels):
    log_p = jax.nn.log_softmax(logits)
    log_prob = jnp.take_along_axis(log_p, labels[..., None], -1)[..., 0]
    entropy = -jnp.sum(jnp.exp(log_p) * log_p, -1)
    return log_prob, entropy, jax.nn.logsumexp(logits, -1), jnp.argmax(logits, -1)


def divergence(student, teacher, beta):
    def kl(log_p, log_q):
        return jnp.sum(jnp.exp(log_p) * (log_p - log_q), -1)

    s, t = jax.nn.log_softmax(student), jax.nn.log_softmax(teacher.astype(student.dtype))
    if isinstance(beta, int):
        return kl(s, t) if beta else kl(t, s)
    m = jnp.log(beta * jnp.exp(t) + (1 - beta) * jnp.exp(s))
    return beta * kl(t, m) + (1 - beta) * kl(s, m)
