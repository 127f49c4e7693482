"""The targets, how a generator is trained on them, and how its samples are scored."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from scipy import stats
from sklearn.datasets import make_moons

import gpulosses
from benchmarks.quality import losses
from benchmarks.quality.training import Run, Setup
from examples.mnist_data import load_digits
from examples.mnist_judge import Judge

Scores = dict[str, float]

_MODE_WIDTH = 1e-3**0.5
_POINTS_IN_PLANE = 20_000


@dataclasses.dataclass(frozen=True)
class Target:
    """`draw` gives the training set for a seed."""

    name: str
    draw: Callable[[int], np.ndarray]
    score: Callable[[np.ndarray], Scores]
    unit: float = 1
    has_pareto_noise: bool = False

    def run(self, seed: int) -> Run:
        data, tail_index = self.draw(seed).astype(np.float32), np.nan
        if self.has_pareto_noise:
            tail_index = gpulosses.hill_estimator(data[:, 0] - np.median(data))
        return Run(data, np.int32(seed), np.float32(self.unit), np.float32(tail_index))


@dataclasses.dataclass(frozen=True)
class Suite:
    setup: Setup
    targets: list[Target]


def line() -> Suite:
    mix2 = [stats.norm(5, 2), stats.norm(-1, 1)]
    targets = [
        _mixture("N(4,2)", [stats.norm(4, 2)]),
        _mixture("mix2", mix2),
        _mixture("mix3", [*mix2, stats.norm(-10, 3)]),
        _mixture("Cauchy(1,2)", [stats.cauchy(1, 2)]),
        _mixture("N(4,2) × 1e-3", [stats.norm(4e-3, 2e-3)], unit=1e-3),
        _mixture("N(4,2) × 1e3", [stats.norm(4e3, 2e3)], unit=1e3),
        _mixture("N(23,1)", [stats.norm(23, 1)]),
    ]
    setup = Setup(
        widths=(1, 7, 13, 7, 1),
        activation=jax.nn.elu,
        steps=1000,
        learning_rate=1e-2,
        decays=False,
        num_fake=10_000,
        num_real=None,
        num_directions=1,
        num_judged=100_000,
    )
    return Suite(setup, targets)


def tails() -> Suite:
    def target(name: str, truth: Any, has_pareto_noise: bool) -> Target:
        def score(samples: np.ndarray) -> Scores:
            return {
                f"{100 * level:g}th percentile, error in %": 100
                * abs(float(np.quantile(samples, level)) / truth.ppf(level) - 1)
                for level in (0.99, 0.999)
            }

        name += ", Pareto noise" if has_pareto_noise else ", Gaussian noise"
        return Target(
            name,
            lambda seed: truth.rvs((20_000, 1), random_state=seed),
            score,
            1,
            has_pareto_noise,
        )

    distributions = {"Cauchy(1,2)": stats.cauchy(1, 2), "Pareto(2)": stats.pareto(2)}
    targets = [target(*named, noise) for named in distributions.items() for noise in (False, True)]
    setup = dataclasses.replace(
        line().setup,
        steps=2000,
        decays=True,
        num_fake=5000,
        num_real=5000,
        num_judged=500_000,
        offers_pareto_noise=True,
    )
    return Suite(setup, targets)


def plane() -> Suite:
    angles = np.arange(8) * np.pi / 4
    ring = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    grid = np.array(list(itertools.product(np.linspace(-1, 1, 5), repeat=2)))

    def moons(seed: int) -> np.ndarray:
        return np.asarray(make_moons(_POINTS_IN_PLANE, noise=0.05, random_state=seed)[0])

    targets = [
        _modes("ring of 8", ring),
        _modes("5 × 5 grid", grid),
        Target("two moons", moons, functools.partial(_distances, held_out=moons(1000))),
    ]
    setup = Setup(
        widths=(2, 64, 64, 64, 2),
        activation=jax.nn.leaky_relu,
        steps=5000,
        learning_rate=1e-2,
        decays=True,
        num_fake=1280,
        num_real=1280,
        num_directions=16,
        num_judged=_POINTS_IN_PLANE,
    )
    return Suite(setup, targets)


def mnist(path: Path | None) -> Suite:
    by_digit = load_digits(path)
    data, held_out = (images.reshape(-1, 784) for images in by_digit)
    judge = functools.cache(lambda: Judge(*map(jax.numpy.asarray, by_digit)))
    data = np.random.default_rng(0).permutation(data)
    setup = dataclasses.replace(
        plane().setup,
        widths=(16, 256, 256, 784),
        last_activation=jax.nn.sigmoid,
        learning_rate=3e-3,
        num_directions=128,
        num_judged=len(data),
    )

    def score(samples: np.ndarray) -> Scores:
        scores = judge()(jax.numpy.asarray(samples))
        in_features = {"Fréchet distance": scores.frechet, "rarest digit, %": 100 * scores.rarest}
        return in_features | _distances(samples, held_out)

    return Suite(setup, [Target("MNIST", lambda _: data, score)])


def _mixture(name: str, parts: list[Any], unit: float = 1) -> Target:
    def draw(seed: int) -> np.ndarray:
        rng = np.random.default_rng(seed)
        chosen = rng.integers(len(parts), size=(1000, 1))
        return np.choose(chosen, [part.rvs(chosen.shape, random_state=rng) for part in parts])

    def score(samples: np.ndarray) -> Scores:
        levels = np.mean([part.cdf(samples[:, 0]) for part in parts], axis=0)
        result: Any = stats.kstest(levels, "uniform", method="asymp")
        return {"Kolmogorov-Smirnov distance": float(result.statistic)}

    return Target(name, draw, score, unit)


def _modes(name: str, centres: np.ndarray) -> Target:
    def draw(seed: int) -> np.ndarray:
        rng = np.random.default_rng(seed)
        return rng.normal(rng.choice(centres, _POINTS_IN_PLANE), _MODE_WIDTH)

    held_out = draw(1000)

    def score(samples: np.ndarray) -> Scores:
        is_near = np.linalg.norm(samples[:, None] - centres, axis=2) < 3 * _MODE_WIDTH
        return _distances(samples, held_out) | {
            "modes covered": int(np.sum(is_near.mean(axis=0) >= 0.2 / len(centres))),
            "% of samples at a mode": 100 * float(is_near.any(axis=1).mean()),
        }

    return Target(name, draw, score)


def _distances(samples: np.ndarray, held_out: np.ndarray) -> Scores:
    held_out = held_out[: len(samples)]
    with jax.default_matmul_precision("highest"):
        w2, energy = _judge(samples[: len(samples) // len(held_out) * len(held_out)], held_out)
    return {"sliced W2": float(w2), "energy distance × 1000": 1000 * float(energy)}


@jax.jit
def _judge(samples: Any, held_out: Any) -> tuple[Any, Any]:
    directions = gpulosses.random_directions(jax.random.key(1000), 1000, samples.shape[1])
    squared = losses.squared_sliced_wasserstein(samples, held_out, directions)
    return squared**0.5, gpulosses.energy_distance(samples, held_out)
