"""Trains a tumour classifier in float16, with a naive cross-entropy and with gpulosses'.

The data is the Wisconsin breast cancer set of Wolberg, Street and Mangasarian, from scikit-learn.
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
from jaxtyping import Array
from matplotlib.figure import Figure
from sklearn.datasets import load_breast_cancer

import gpulosses

Loss = Callable[[Array, Array], Array]


def naive(logits: Array, labels: Array) -> Array:
    """In float16, a confident p rounds to 1 and so does `1 - 1e-7`: the clip is no guard."""
    p = jnp.clip(jax.nn.sigmoid(logits), 1e-7, 1 - 1e-7)
    return -jnp.mean(labels * jnp.log(p) + (1 - labels) * jnp.log(1 - p))


def clamped(logits: Array, labels: Array) -> Array:
    return gpulosses.binary_cross_entropy(jax.nn.sigmoid(logits), labels, reduction="mean")


def from_logits(logits: Array, labels: Array) -> Array:
    return gpulosses.sigmoid_binary_cross_entropy(logits, labels, reduction="mean")


def predict(model: eqx.nn.MLP, features: Array) -> Array:
    """The optimiser keeps float32 weights, and the model runs on a float16 copy."""
    half = jax.tree.map(lambda x: x.astype(jnp.float16) if eqx.is_array(x) else x, model)
    return jax.vmap(half)(features)


@eqx.filter_jit
def train(loss: Loss, features: Array, labels: Array, steps: int) -> tuple[eqx.nn.MLP, Array]:
    model = eqx.nn.MLP(features.shape[1], "scalar", 32, 1, key=jax.random.key(0))
    weights, rest = eqx.partition(model, eqx.is_array)
    optimiser = optax.adam(2e-3)

    def objective(weights: Any) -> Array:
        return loss(predict(eqx.combine(weights, rest), features), labels)

    def step(carry: Any, _: None) -> tuple[Any, Array]:
        weights, state = carry
        value, gradient = jax.value_and_grad(objective)(weights)
        updates, state = optimiser.update(gradient, state)
        return (eqx.apply_updates(weights, updates), state), value

    (weights, _), curve = jax.lax.scan(step, (weights, optimiser.init(weights)), length=steps)
    return eqx.combine(weights, rest), curve


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.half_precision", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("outputs/half_precision.png"))
    output = parser.parse_args().output

    x, y = map(np.asarray, load_breast_cancer(return_X_y=True))
    held_out = np.arange(len(y)) % 5 == 0
    x = (x - x[~held_out].mean(0)) / x[~held_out].std(0)
    x, y = jnp.asarray(x, jnp.float16), jnp.asarray(y, jnp.float16)

    figure = Figure(figsize=(6, 3), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="training loss", yscale="log")
    for name, loss, style in [
        ("binary_cross_entropy", clamped, "-"),
        ("sigmoid_binary_cross_entropy", from_logits, "--"),
        ("naive", naive, ":"),
    ]:
        model, curve = train(loss, x[~held_out], y[~held_out], 300)
        curve = np.asarray(curve)
        axes.plot(curve, style, label=name)
        if np.isfinite(curve).all():
            accuracy = np.mean((predict(model, x[held_out]) > 0) == (y[held_out] == 1))
            print(f"{name}: loss {curve[-1]:.4f}, held-out accuracy {accuracy:.1%}")
        else:
            last = np.argmin(np.isfinite(curve)) - 1
            axes.plot(last, curve[last], "rx", label=f"{name} goes NaN")
            print(f"{name}: NaN after step {last}")
    axes.legend()
    output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output, dpi=120)
    print(f"Saved {output}")


if __name__ == "__main__":
    main()
