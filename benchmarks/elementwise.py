"""The mean of elementwise losses over arrays from tiny to far larger than any cache."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

import gpulosses
from benchmarks.case import OURS, Case, Contender, Point
from benchmarks.floor import Work

TITLE = "Elementwise losses"
_OPTAX_NAMES = {
    "binary_cross_entropy": None,
    "sigmoid_binary_cross_entropy": "sigmoid_binary_cross_entropy",
    "sigmoid_focal_loss": "sigmoid_focal_loss",
    "huber_loss": "huber_loss",
    "log_cosh": "log_cosh",
    "mean_squared_error": "squared_error",
    "root_mean_squared_error": None,
}
_SERIES = ("binary_cross_entropy", "sigmoid_binary_cross_entropy")


def cases(quick: bool) -> list[Case]:
    if quick:
        return [_case(name, 16, "float32") for name in ("yardstick", *_SERIES)]
    return [
        *(_case(name, power, "float32") for name in _SERIES for power in (10, 17, 23)),
        *(
            _case(x, 27, dtype)
            for dtype in ("float32", "bfloat16")
            for x in ("yardstick", *_OPTAX_NAMES)
        ),
    ]


def _case(name: str, power: int, dtype: str) -> Case:
    add = Contender("a + b", "jax", _add, is_peer=False, differentiate=False)
    is_in_series = name in _SERIES and dtype == "float32"
    return Case(
        f"2^{power} {dtype} {name}",
        functools.partial(_inputs, 2**power, dtype, probabilities=name == "binary_cross_entropy"),
        (add,) if name == "yardstick" else _contenders(name),
        Work(memory_bytes=3 * 2**power * jnp.dtype(dtype).itemsize),
        tolerance=1e-4 if dtype == "float32" else 0.03,  # optax computes in bfloat16 itself.
        point=Point(f"{name}, {dtype}", "Elements", 2**power) if is_in_series else None,
    )


def _contenders(name: str) -> tuple[Contender, ...]:
    options = {} if "mean" in name else {"reduction": "mean"}
    ours = functools.partial(getattr(gpulosses, name), **options)
    optax_loss = functools.partial(_optax, _OPTAX_NAMES[name])
    return (
        Contender(OURS, "jax", ours, is_peer=False),
        *([Contender("optax", "jax", optax_loss)] if _OPTAX_NAMES[name] else []),
        Contender("naive jax.jit", "jax", functools.partial(_in_jax, name)),
        Contender("torch.compile", "torch", functools.partial(_in_torch, name)),
    )


def _inputs(size: int, dtype: str, probabilities: bool = False) -> tuple[np.ndarray, ...]:
    """A random block, repeated: drawing all of it would take longer than the benchmark."""
    rng, block = np.random.default_rng(0), min(size, 2**20)
    x = rng.uniform(0.01, 0.99, block) if probabilities else rng.normal(size=block)
    y = rng.uniform(size=block) < 0.5
    return tuple(np.tile(values.astype(jnp.dtype(dtype)), size // block) for values in (x, y))


def _add(a: Any, b: Any) -> Any:
    return a + b


def _optax(name: Any, x: Any, y: Any) -> Any:
    return getattr(optax.losses, name)(x, y).mean()


def _in_jax(name: str, x: Any, y: Any) -> Any:
    return _naive(name, jnp, x.astype(jnp.float32), y.astype(jnp.float32))


def _in_torch(name: str, torch: Any, x: Any, y: Any) -> Any:
    builtin = {
        "binary_cross_entropy": "binary_cross_entropy",
        "sigmoid_binary_cross_entropy": "binary_cross_entropy_with_logits",
        "huber_loss": "huber_loss",
        "mean_squared_error": "mse_loss",
    }
    if name in builtin:
        return getattr(torch.nn.functional, builtin[name])(x.float(), y.float())
    return _naive(name, torch, x.float(), y.float())


def _naive(name: str, xp: Any, x: Any, y: Any) -> Any:
    """The textbook formula, with nothing but an epsilon to guard it."""
    error = x - y
    if name == "huber_loss":
        return xp.where(abs(error) < 1, error**2 / 2, abs(error) - 0.5).mean()
    if name == "log_cosh":
        return (xp.log(xp.exp(error) + xp.exp(-error)) - math.log(2)).mean()
    if "squared" in name:
        mean = (error**2).mean()
        return xp.sqrt(mean) if "root" in name else mean
    p = x if name == "binary_cross_entropy" else 1 / (1 + xp.exp(-x))
    losses = -y * xp.log(p + 1e-7) - (1 - y) * xp.log(1 - p + 1e-7)
    return (losses * (y + p - 2 * y * p) ** 2 if "focal" in name else losses).mean()
