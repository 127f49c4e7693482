"""Fits a line with MSE and with RMSE, to data in ordinary units and in tiny ones.

The data is the diabetes set of Efron, Hastie, Johnstone and Tibshirani, from scikit-learn.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array
from sklearn.datasets import load_diabetes

import gpulosses

STEPS = 500


def naive_rmse(predictions: Array, targets: Array) -> Array:
    return jnp.sqrt(jnp.mean((predictions - targets) ** 2))


def fit(
    loss: Callable[[Array, Array], Array], features: Array, targets: Array, unit: float
) -> Array:
    """Adam's steps have no units, so the weights are kept in units of `unit`."""
    optimiser = optax.adam(optax.cosine_decay_schedule(5.0, STEPS), eps=1e-12)

    def step(carry: Any, _: None) -> tuple[Any, None]:
        weights, state = carry
        gradient = jax.grad(lambda w: loss(features @ w, targets))(weights * unit)
        updates, state = optimiser.update(gradient, state)
        return (optax.apply_updates(weights, updates), state), None

    start = jnp.zeros(features.shape[1])
    return jax.lax.scan(step, (start, optimiser.init(start)), length=STEPS)[0][0] * unit


def main() -> None:
    x, y = map(np.asarray, load_diabetes(return_X_y=True))
    x = np.column_stack([x / x.std(0), np.ones(len(x))])
    best = gpulosses.root_mean_squared_error(x @ np.linalg.lstsq(x, y)[0], y)
    print(f"least squares: RMSE {best:.4g}")
    for name, loss, unit in [
        ("MSE", gpulosses.mean_squared_error, 1.0),
        ("RMSE", gpulosses.root_mean_squared_error, 1.0),
        ("RMSE, in units of 1e-25", gpulosses.root_mean_squared_error, 1e-25),
        ("naive RMSE, in units of 1e-25", naive_rmse, 1e-25),
    ]:
        features, targets = jnp.asarray(x), jnp.asarray(y * unit)
        predictions = features @ fit(loss, features, targets, unit)
        print(f"{name}: RMSE {gpulosses.root_mean_squared_error(predictions, targets):.4g}")


if __name__ == "__main__":
    main()
