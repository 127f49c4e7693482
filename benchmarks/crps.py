"""The mean fair CRPS, named by shape. A grid has the members first, and area weights."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

import gpulosses
from benchmarks.case import OURS, Case, Contender, Point
from benchmarks.floor import Work

TITLE = "CRPS"
_MAX_PAIRS = 2**32  # The peers that compare all pairs may hold them.


def cases(quick: bool) -> list[Case]:
    if quick:
        return [_case(64, 5), _case(5, 2, 7, 12)]
    shapes = (256, 8), (2**23, 8), (256, 50), (2**20, 50), (2**16, 1000), (16, 4, 721, 1440)
    return [_case(*shape) for shape in shapes]


def _case(*shape: int) -> Case:
    is_grid, size = len(shape) > 2, math.prod(shape)
    axis = 0 if is_grid else -1
    count = shape[axis]

    def contender(name: str, framework: Any, loss: Any, is_peer: bool = True) -> Contender:
        return Contender(name, framework, functools.partial(loss, axis=axis), is_peer)

    contenders = [contender(OURS, "jax", _ours, is_peer=False)]
    if not is_grid:
        contenders.append(contender("gpulosses, .mean()", "jax", _ours_then_mean, is_peer=False))
    contenders.append(contender("jax.jit, sort", "jax", _by_sorting))
    if size * count <= _MAX_PAIRS:
        contenders.append(contender("jax.jit, pairs", "jax", functools.partial(_by_pairs, jnp)))
        contenders.append(contender("torch.compile, pairs", "torch", _by_pairs))
    return Case(
        "crps " + "x".join(map(str, shape)) + " grid" * is_grid,
        functools.partial(_inputs, shape, is_grid),
        tuple(contenders),
        Work(memory_bytes=4 * (2 * size + size // count)),
        tolerance=1e-3,
        point=Point(f"{count} members", "Examples", shape[0]) if count in (8, 50) else None,
    )


def _inputs(shape: tuple[int, ...], is_grid: bool) -> tuple[np.ndarray, ...]:
    rng = np.random.default_rng(0)
    examples = shape[1:] if is_grid else shape[:-1]
    arrays = tuple(rng.standard_normal(x, np.float32) for x in (shape, examples))
    if not is_grid:
        return arrays
    latitudes = np.linspace(-np.pi / 2, np.pi / 2, shape[-2])
    return *arrays, np.cos(latitudes).astype(np.float32)[:, None]


def _ours(x: Any, y: Any, area: Any = None, *, axis: int) -> Any:
    return gpulosses.crps(x, y, axis=axis, weights=area, reduction="mean")


def _ours_then_mean(x: Any, y: Any, *, axis: int) -> Any:
    return gpulosses.crps(x, y, axis=axis).mean()


def _by_pairs(xp: Any, x: Any, y: Any, area: Any = None, *, axis: int) -> Any:
    """`xp` is `jax.numpy` or `torch`."""
    x, count = xp.moveaxis(x, axis, -1), x.shape[axis]
    spread = xp.abs(x[..., :, None] - x[..., None, :]).sum((-1, -2)) / (2 * count * (count - 1))
    return _mean(xp.abs(x - y[..., None]).mean(-1) - spread, area)


def _by_sorting(x: Any, y: Any, area: Any = None, *, axis: int) -> Any:
    x, count = jnp.moveaxis(x, axis, -1), x.shape[axis]
    ranks = jnp.broadcast_to(2 * jnp.arange(count, dtype=x.dtype) - (count - 1), x.shape)
    spread = (ranks * jnp.sort(x)).sum(-1) / (count * (count - 1))
    return _mean(jnp.abs(x - y[..., None]).mean(-1) - spread, area)


def _mean(scores: Any, area: Any) -> Any:
    return scores.mean() if area is None else (scores * (area / area.mean())[None]).mean()
