"""The cases for pooled ISL, named by N = M, directions and dimension."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import gpulosses
from benchmarks.case import OURS, Case, Contender
from benchmarks.floor import Work

_TEMPERATURE = 0.1
_NUM_FAKES = 10


def cases(quick: bool) -> list[Case]:
    if quick:
        return [_case(128, 16, 8, with_peers=True)]
    return [
        _case(4096, 256, 64, with_peers=True),
        _case(4096, 256, 64, automatic=True),
        *(_case(n, 256, 64) for n in (40_960, 409_600, 1_000_000)),
        _case(1_000_000, 1, 1),
    ]


def _case(n: int, count: int, dim: int, with_peers: bool = False, automatic: bool = False) -> Case:
    ours = functools.partial(_ours, None if automatic else _TEMPERATURE)
    contenders = [Contender(OURS, "jax", ours, is_peer=False)]
    if with_peers:
        contenders += [
            Contender("jax.jit, all pairs", "jax", _all_pairs_at_once),
            Contender("jax.jit, all pairs in a loop", "jax", _all_pairs_in_a_loop),
            Contender("torch.compile, all pairs", "torch", _all_pairs),
        ]
    return Case(
        f"pooled {n}x{count}x{dim}" + " auto" * automatic,
        functools.partial(_inputs, n, count, dim),
        tuple(contenders),
        # A sort must write each projection and its index, and read them back.
        Work(memory_bytes=4 * 3 * n * dim + 16 * 2 * n * count, tf32_flops=6 * n * count * dim),
        tolerance=0.02,
    )


def _ours(temperature: float | None, fake: Any, real: Any, directions: Any) -> Any:
    return gpulosses.pooled_invariant_statistical_loss(
        fake, real, directions=directions, temperature=temperature, num_fakes=_NUM_FAKES
    )


def _all_pairs(xp: Any, fake: Any, real: Any, directions: Any) -> Any:
    """`xp` is `jax.numpy` or `torch`. Each pair costs one exponential."""
    scaled = directions / _TEMPERATURE
    gaps = (scaled @ real.T)[:, :, None] - (scaled @ fake.T)[:, None]
    tails = xp.exp(-xp.abs(gaps)) / 2
    below = xp.where(gaps < 0, tails, 1 - tails).mean(2)
    bins = [
        (math.comb(_NUM_FAKES, j) * below**j * (1 - below) ** (_NUM_FAKES - j)).mean(1)
        for j in range(_NUM_FAKES + 1)
    ]
    return ((xp.stack(bins) - 1 / len(bins)) ** 2).sum(0).mean()


def _all_pairs_at_once(fake: Any, real: Any, directions: Any) -> Any:
    return _all_pairs(jnp, fake, real, directions)


def _all_pairs_in_a_loop(fake: Any, real: Any, directions: Any) -> Any:
    block = jax.checkpoint(functools.partial(_all_pairs, jnp, fake, real))
    return jax.lax.map(block, directions[:, None]).mean()


def _inputs(n: int, count: int, dim: int) -> tuple[np.ndarray, ...]:
    normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    vectors = normal((count, dim))
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    return 1.2 * normal((n, dim)) + 0.2, normal((n, dim)), units
