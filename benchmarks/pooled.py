"""The cases for pooled ISL, named by N = M, directions and dimension."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import gpulosses
from benchmarks import calls, isl, plain
from benchmarks.case import OURS, Case, Contender, Point
from benchmarks.floor import Work

TITLE = "Pooled ISL"
_TEMPERATURE = 0.1
_NUM_FAKES = 10
_NO_AUTOTUNING = (
    "--xla_gpu_autotune_level=0"  # With autotuning, that peer does not compile in 60 s.
)


def cases(quick: bool) -> list[Case]:
    if quick:
        return [_case(128, 16, 8, with_peers=True)]
    return [
        *(_case(n, 256, 64, with_peers=True) for n in (40, 4096, 40_960)),
        _case(4096, 256, 64, automatic=True),
        *(_case(n, 256, 64) for n in (409_600, 1_000_000)),
        _case(1_000_000, 1, 1),
        _beside_wasserstein(1000, 1000, 784),
    ]


def _case(n: int, count: int, dim: int, with_peers: bool = False, automatic: bool = False) -> Case:
    ours = functools.partial(_ours, None if automatic else _TEMPERATURE)
    contenders = [Contender(OURS, "jax", ours, is_peer=False)]
    if with_peers:
        contenders += [
            Contender("jax.jit, all pairs", "jax", _all_pairs_at_once, xla_flags=_NO_AUTOTUNING),
            Contender("jax.jit, all pairs in a loop", "jax", all_pairs_in_a_loop),
            Contender("torch.compile, all pairs", "torch", _all_pairs),
        ]
    point = Point(f"{count} directions, dimension {dim}", "N = M", n)
    return Case(
        f"pooled {n}x{count}x{dim}" + " auto" * automatic,
        functools.partial(_inputs, n, count, dim),
        tuple(contenders),
        _work(n, count, dim),
        tolerance=0.02,
        point=point if count > 1 and not automatic else None,
    )


def _beside_wasserstein(n: int, count: int, dim: int) -> Case:
    """Each draws its directions. The plain formula is another loss, so it is only a yardstick."""
    wasserstein = functools.partial(calls.ours, "sliced_wasserstein_distance")
    losses = {
        OURS: functools.partial(calls.ours, "rank_divergence"),
        "gpulosses, sliced Wasserstein": wasserstein,
        "jax.jit, sliced Wasserstein": _plain_wasserstein,
    }
    contender = functools.partial(Contender, framework="jax", is_peer=False, is_rough=True)
    contenders = (
        contender(name, loss=functools.partial(loss, num_directions=count))
        for name, loss in losses.items()
    )
    return Case(
        f"rank_divergence {n}x{count}x{dim}",
        functools.partial(calls.inputs, "rank_divergence", (n, dim), "float32"),
        tuple(contenders),
        _work(n, count, dim),
        tolerance=0.02,
    )


def _plain_wasserstein(fake: Any, real: Any, num_directions: int) -> Any:
    return plain.sliced_wasserstein_distance(fake, real, jax.random.key(0), num_directions)


def _work(n: int, count: int, dim: int) -> Work:
    """Each projection is written and read back, and so is its gradient."""
    return Work(memory_bytes=4 * 3 * n * dim + 16 * 2 * n * count, tf32_flops=6 * n * count * dim)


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


def all_pairs_in_a_loop(fake: Any, real: Any, directions: Any) -> Any:
    block = jax.checkpoint(functools.partial(_all_pairs, jnp, fake, real))
    return jax.lax.map(block, directions[:, None]).mean()


def _inputs(n: int, count: int, dim: int) -> tuple[np.ndarray, ...]:
    fake, real, directions = isl.inputs(n, 1, count, dim)
    return fake[:, 0], real, directions
