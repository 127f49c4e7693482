"""The mean of elementwise losses over arrays far larger than any cache."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

import gpulosses
from benchmarks.case import OURS, Case, Contender
from benchmarks.floor import Work

_OPTAX_NAMES = {
    "binary_cross_entropy": None,
    "sigmoid_binary_cross_entropy": "sigmoid_binary_cross_entropy",
    "sigmoid_focal_loss": "sigmoid_focal_loss",
    "huber_loss": "huber_loss",
    "log_cosh": "log_cosh",
    "mean_squared_error": "squared_error",
    "root_mean_squared_error": None,
}


def cases(quick: bool) -> list[Case]:
    power = 16 if quick else 27
    found = []
    for dtype in ["float32", "bfloat16"][: 1 if quick else 2]:
        one_pass = Work(memory_bytes=3 * 2**power * jnp.dtype(dtype).itemsize)
        inputs = functools.partial(_inputs, 2**power, dtype)
        add = Contender("a + b", "jax", _add, is_peer=False, differentiate=False)
        found.append(Case(f"2^{power} {dtype} yardstick", inputs, (add,), one_pass, tolerance=0))
        for name in list(_OPTAX_NAMES)[: 2 if quick else None]:
            # optax computes in bfloat16 itself, with 8 bits.
            tolerance = 1e-4 if dtype == "float32" else 0.03
            case_name = f"2^{power} {dtype} {name}"
            make = functools.partial(inputs, probabilities=name == "binary_cross_entropy")
            found.append(Case(case_name, make, _contenders(name), one_pass, tolerance))
    return found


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
