"""Fits a small network with the product of its layers' norms as a penalty.

The plot sets `lipschitz_bound`, and 10 naive steps of power iteration, beside float64 SVD.
"""

import argparse
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray
from matplotlib.figure import Figure

import gpulosses

PENALTY = 0.01
RECORD_EVERY = 20


def naive_product(model: eqx.nn.MLP, key: PRNGKeyArray) -> Array:
    product = jnp.ones(())
    for layer in model.layers:
        fixed = jax.lax.stop_gradient(layer.weight)
        vector = jax.random.normal(key, fixed.shape[1:])
        for _ in range(10):
            vector = (fixed @ vector) @ fixed
            vector /= jnp.linalg.norm(vector)
        product *= jnp.linalg.norm(layer.weight @ vector)
    return product


def true_product(model: eqx.nn.MLP) -> float:
    weights = (np.asarray(layer.weight, np.float64) for layer in model.layers)
    return float(np.prod([np.linalg.norm(weight, 2) for weight in weights]))


def train(num_steps: int) -> dict[str, np.ndarray]:
    """The product by each method, every few steps."""
    model_key, data_key, naive_key = jax.random.split(jax.random.key(0), 3)
    inputs = jax.random.normal(data_key, (512, 16))
    targets = jnp.sin(inputs + jnp.roll(inputs, 1, axis=1))
    model = eqx.nn.MLP(16, 16, 64, 2, key=model_key)
    optimiser = optax.adam(optax.cosine_decay_schedule(3e-3, num_steps))
    state = optimiser.init(eqx.filter(model, eqx.is_array))

    def loss(model: eqx.nn.MLP) -> tuple[Array, Array]:
        bound = gpulosses.lipschitz_bound(model)
        error = gpulosses.mean_squared_error(jax.vmap(model)(inputs), targets)
        return error + PENALTY * bound, bound

    @eqx.filter_jit
    def step(model: eqx.nn.MLP, state: optax.OptState) -> tuple[eqx.nn.MLP, optax.OptState, Array]:
        gradient, bound = eqx.filter_grad(loss, has_aux=True)(model)
        updates, state = optimiser.update(gradient, state)
        return eqx.apply_updates(model, updates), state, bound

    records, naive = [], eqx.filter_jit(naive_product)
    for count in range(num_steps):
        before, (model, state, bound) = model, step(model, state)
        if count % RECORD_EVERY == 0:
            key = jax.random.fold_in(naive_key, count)
            records.append((true_product(before), float(bound), float(naive(before, key))))
    return dict(zip(["SVD", "gpulosses", "10 naive steps"], np.array(records).T, strict=True))


def plot(products: dict[str, np.ndarray], path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    steps = RECORD_EVERY * np.arange(len(products["SVD"]))
    left.plot(steps, products["SVD"], color="0.8", linewidth=5, label="SVD")
    for name in "gpulosses", "10 naive steps":
        left.plot(steps, products[name], linewidth=1, label=name)
        right.semilogy(steps, abs(products[name] / products["SVD"] - 1), ".", label=name)
    left.set(xlabel="Step", ylabel="Product of the layers' norms")
    right.set(xlabel="Step", ylabel="Relative error")
    left.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.lipschitz", description=__doc__)
    parser.add_argument("--steps", type=int, default=2000, help="(default: 2000)")
    parser.add_argument("--output", type=Path, default=Path("outputs/lipschitz.png"))
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    products = train(args.steps)
    print(f"Product of the norms by SVD: {products['SVD'][-1]:.4f} at the end")
    for name in "gpulosses", "10 naive steps":
        print(f"{name}: largest error {np.max(abs(products[name] / products['SVD'] - 1)):.1e}")
    plot(products, args.output)
    print(f"Wrote {args.output}")


if __name__ == "__main__":
    main()
