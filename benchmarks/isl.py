"""The cases for sliced ISL, named by N, K, directions and dimension."""

import functools
from typing import Any

import numpy as np

import gpulosses
from benchmarks import isl_peers
from benchmarks.case import OURS, Case, Contender, Point
from benchmarks.floor import Work

TITLE = "Sliced ISL"
_SERIES = {(10, 100, 784), (10, 1024, 2)}


def cases(quick: bool) -> list[Case]:
    if quick:
        return [_case(256, 4, 16, 8, "exact"), _case(256, 4, 16, 2, "rbf", temperature=None)]
    return [
        *(_case(n, 10, 100, 784, "exact") for n in (10, 1000, 10000)),
        *(_case(n, 10, 1024, 2, "exact") for n in (16, 16384, 163840)),
        _case(16384, 10, 1024, 64, "exact"),
        _case(16384, 32, 1024, 2, "rbf"),
        _case(1000, 10, 100, 784, "exact", temperature=None),
        _case(512, 10, 500, 3072, "exact", temperature=None),
        _case(16384, 10, 1024, 64, "exact", temperature=None),
        # How the time grows, with ten times N or ten times the directions.
        _case(16384, 10, 10240, 2, "exact", alone=True),
        _case(163840, 10, 1024, 64, "exact", alone=True),
        _case(16384, 10, 10240, 64, "exact", alone=True),
        _case(163840, 32, 1024, 2, "rbf", alone=True),
        _case(16384, 32, 10240, 2, "rbf", alone=True),
        _case(1000, 10, 1000, 784, "exact", alone=True),
    ]


def _case(
    n: int,
    k: int,
    directions: int,
    dim: int,
    histogram: str,
    temperature: float | None = 0.1,
    alone: bool = False,
) -> Case:
    options: dict[str, Any] = {"histogram": histogram, "temperature": temperature}
    contenders = [Contender(OURS, "jax", functools.partial(_ours, **options), is_peer=False)]
    if not alone:
        xla = functools.partial(_ours, implementation="xla", **options)
        contenders.append(Contender("gpulosses, xla", "jax", xla, is_peer=False))
        contenders += isl_peers.contenders(**options)
    is_huge = n * k * directions > 2**30 and not alone
    if is_huge:  # One product would take 70 GB.
        contenders = [x for x in contenders if "one product" not in x.name]
    is_in_series = (k, directions, dim) in _SERIES and temperature is not None
    point = Point(f"K = {k}, {directions} directions, dimension {dim}", "N", n)
    return Case(
        f"isl {n}x{k}x{directions}x{dim} {histogram}" + ("" if temperature else " auto"),
        functools.partial(inputs, n, k, directions, dim),
        tuple(contenders),
        _work(n, k, directions, dim, histogram, automatic=temperature is None),
        # The peers' tf32 products move gap / temperature, about 15, by 5e-4 of itself.
        tolerance=0.02,
        point=point if is_in_series else None,
        is_huge=is_huge,
    )


def _ours(fake: Any, real: Any, directions: Any, **options: Any) -> Any:
    return gpulosses.sliced_invariant_statistical_loss(fake, real, directions=directions, **options)


def inputs(n: int, k: int, directions: int, dim: int) -> tuple[np.ndarray, ...]:
    normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    vectors = normal((directions, dim))
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    return 1.2 * normal((n, k, dim)) + 0.2, normal((n, dim)), units


def _work(n: int, k: int, directions: int, dim: int, histogram: str, automatic: bool) -> Work:
    """For a method that stores no projections, and so makes them once in each pass."""
    projections = n * k * directions
    return Work(
        memory_bytes=4 * dim * (2 * n * k + n + directions),
        # Three around each sigmoid; the exact histogram takes K² / 2, and K² backward.
        float32_instructions=projections * (6 + (1.5 * k if histogram == "exact" else 2)),
        # In each pass an exponential and a reciprocal, or for rbf one tanh. A logarithm for τ.
        special_functions=projections * ((4 if histogram == "exact" else 2) + automatic),
        tf32_flops=2 * projections * dim * (3 + automatic),
    )
