"""Trains with each headline loss for many steps: is memory flat, and do results repeat exactly?"""

import argparse
import hashlib
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import psutil

import gpulosses

_WIDTH, _SAMPLES = 64, 10


class Run(NamedTuple):
    """Memory is in bytes, after each tenth of the steps."""

    first_loss: float
    last_loss: float
    device_memory: list[int]
    host_memory: list[int]
    digest: str


def _objectives(size: int) -> dict[str, tuple[tuple[int, int], Callable[..., Any]]]:
    """The shape of a weight, and a loss of it and a key. With `size` 1024, each runs its kernel."""

    def sliced(dim: int, weight: Any, key: Any) -> Any:
        fake, real, key = jax.random.split(key, 3)
        fake = jax.random.normal(fake, (size, 10, _WIDTH)) @ weight
        real = 2 * jax.random.normal(real, (size, dim))
        return gpulosses.sliced_invariant_statistical_loss(fake, real, key=key)

    def pooled(weight: Any, key: Any) -> Any:
        noise, key = jax.random.split(key)
        fake, real = jax.random.normal(noise, (2, size, _WIDTH))
        return gpulosses.pooled_invariant_statistical_loss(fake @ weight, 2 * real, key=key)

    def binary(weight: Any, key: Any) -> Any:
        x = jax.random.normal(key, (4 * size, _WIDTH))
        labels = jnp.tile(x > 0, (1, size // _WIDTH))
        return gpulosses.binary_cross_entropy(jax.nn.sigmoid(x @ weight), labels, reduction="mean")

    def linear(weight: Any, key: Any) -> Any:
        x = jax.random.normal(key, (size, _WIDTH))
        options: Any = {"reduction": "mean", "block_size": size // 2}
        return gpulosses.linear_softmax_cross_entropy(x, weight, x.argmax(1), **options)

    def spectral(norm: Callable[..., Any], weight: Any, key: Any) -> Any:
        target = jnp.eye(*weight.shape) + 0.1 * jax.random.normal(key, weight.shape)
        return jnp.sum(jnp.square(weight - target)) / len(weight) + 0.01 * norm(weight, key)

    def by_steps(weight: Any, key: Any) -> Any:
        return gpulosses.power_iteration(weight, jax.random.normal(key, weight.shape[1:]))[0]

    def by_squaring(weight: Any, _: Any) -> Any:
        return gpulosses.spectral_norm(weight)

    return {
        "Sliced ISL, 2 dimensions": ((_WIDTH, 2), lambda *args: sliced(2, *args)),
        "Sliced ISL, 64 dimensions": ((_WIDTH, _WIDTH), lambda *args: sliced(_WIDTH, *args)),
        "Pooled ISL": ((_WIDTH, _WIDTH), pooled),
        "Binary cross-entropy": ((_WIDTH, size), binary),
        "Linear cross-entropy": ((_WIDTH, 8 * size), linear),
        "`spectral_norm`": ((size // 4, size // 4), lambda *args: spectral(by_squaring, *args)),
        "`power_iteration`": ((2 * size, 2 * size), lambda *args: spectral(by_steps, *args)),
    }


def _trainer(shape: tuple[int, int], loss: Callable[..., Any]) -> Callable[[int], Run]:
    optimiser = optax.adam(3e-3)

    @jax.jit
    def start() -> Any:
        weight = 0.02 * jax.random.normal(jax.random.key(0), shape)
        return weight, optimiser.init(weight), jax.random.key(1)

    def step(weight: Any, moments: Any, key: Any) -> Any:
        key, batch_key = jax.random.split(key)
        value, gradient = jax.value_and_grad(loss)(weight, batch_key)
        updates, moments = optimiser.update(gradient, moments)
        return value, (optax.apply_updates(weight, updates), moments, key)

    compiled = jax.jit(step).lower(*start()).compile()

    def train(num_steps: int) -> Run:
        value, state = compiled(*start())
        first_loss, device_memory, host_memory = float(value), [], []
        for _ in range(_SAMPLES):
            for _ in range(num_steps // _SAMPLES):
                value, state = compiled(*state)
            value.block_until_ready()
            device_memory.append((value.device.memory_stats() or {}).get("bytes_in_use", 0))
            host_memory.append(psutil.Process().memory_info().rss)
        digest = hashlib.sha256(np.asarray(state[0]).tobytes()).hexdigest()
        return Run(first_loss, float(value), device_memory, host_memory, digest)

    return train


def train_all(size: int, num_steps: int, repeats: int) -> dict[str, list[Run]]:
    objectives = _objectives(size)
    with ThreadPoolExecutor() as pool:
        trainers = list(pool.map(_trainer, *zip(*objectives.values(), strict=True)))
    runs = ([train(num_steps) for _ in range(repeats)] for train in trainers)
    return dict(zip(objectives, runs, strict=True))


def table(here: dict[str, list[Run]], elsewhere: dict[str, list[Run]]) -> str:
    lines = [
        "| Loss | First value | Last value | Device memory in use, KiB | Host growth, KiB "
        "| Repeats in one process | In another |",
        "|---|--:|--:|--:|--:|---|---|",
    ]
    for name, (run, again) in here.items():
        repeats = ("yes" if x.digest == run.digest else "no" for x in (again, *elsewhere[name]))
        cells = [
            f"{run.first_loss:.3g}",
            f"{run.last_loss:.3g}",
            f"{min(run.device_memory) // 1024:,} to {max(run.device_memory) // 1024:,}",
            f"{(run.host_memory[-1] - run.host_memory[0]) // 1024:,}",
        ]
        lines.append("| " + " | ".join([name, *cells, *repeats]) + " |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000, help="for each run (default: 10000)")
    steps = parser.parse_args().steps
    if steps < _SAMPLES:
        parser.error(f"--steps must be at least {_SAMPLES}")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        print(table(*pool.map(train_all, [1024] * 2, [steps] * 2, [2, 1])))


if __name__ == "__main__":
    main()
