"""Softmax cross-entropy over a large vocabulary, from logits and from features."""

import functools
import importlib
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

import gpulosses
from benchmarks.case import OURS, Case, Contender, Point
from benchmarks.floor import Work

TITLE = "Cross-entropy"
_LIGER = "liger_kernel.transformers.functional"
_SERIES_CLASSES = 32768
_TOLERANCE = 0.03  # The gradients are in bfloat16, and Liger sums its blocks in that too.


def cases(quick: bool) -> list[Case]:
    if quick:
        return _on_logits(64, 999, in_full=True) + _on_features(64, 16, 999, in_full=True)
    groups = [
        *(_on_logits(n, _SERIES_CLASSES, in_full=n == 16384) for n in (16, 4096, 16384, 40960)),
        *(_on_logits(8192, num_classes, in_full=True) for num_classes in (131072, 50257)),
        _on_logits(256, 10, in_full=False),
        *(_on_features(n, 4096, 131072, in_full=n == 16384) for n in (16, 16384, 40960)),
    ]
    return [case for group in groups for case in group]


def _on_logits(num_rows: int, num_classes: int, in_full: bool) -> list[Case]:
    """`in_full` adds a yardstick, and other ways to call our loss."""
    name, work = f"cross-entropy {num_rows}x{num_classes}", Work(4 * num_rows * num_classes)
    inputs = functools.partial(_inputs, (num_rows, num_classes))
    yardstick = Contender("x + 1", "jax", _add_one, is_peer=False, differentiate=False)
    ours = functools.partial(gpulosses.softmax_cross_entropy_with_integer_labels, reduction="mean")
    contenders = (
        Contender(OURS, "jax", ours, is_peer=False),
        Contender("gpulosses, then .mean()", "jax", _ours_then_mean, is_peer=False),
        Contender("gpulosses, XLA", "jax", functools.partial(ours, implementation="xla"), False),
        Contender("optax", "jax", _optax),
        Contender("torch.compile", "torch", _torch),
        Contender("Liger", "torch", _liger, library="liger_kernel"),
    )
    contenders = contenders if in_full else (contenders[0], *contenders[3:])
    point = Point(f"From logits, {num_classes} classes", "Rows", num_rows)
    point = point if num_classes == _SERIES_CLASSES else None
    case = Case(name, inputs, contenders, work, _TOLERANCE, point=point, is_huge=num_rows > 2**15)
    return [_beside(case, yardstick), case] if in_full else [case]


def _on_features(num_rows: int, width: int, num_classes: int, in_full: bool) -> list[Case]:
    name = f"linear cross-entropy {num_rows}x{width}x{num_classes}"
    # bfloat16 products run at twice the rate of tf32.
    work = Work(memory_bytes=4 * width * num_classes, tf32_flops=3 * num_rows * width * num_classes)
    inputs = functools.partial(_inputs, (num_rows, width), (width, num_classes))
    yardstick = Contender("three products", "jax", _products, is_peer=False, differentiate=False)
    ours = functools.partial(gpulosses.linear_softmax_cross_entropy, reduction="mean")
    both = functools.partial(Contender, num_gradients=2)
    contenders = (
        both(OURS, "jax", ours, is_peer=False),
        both("optax", "jax", _optax_linear),
        both("torch.compile", "torch", _torch_linear),
        both("Liger", "torch", _liger_linear, library="liger_kernel"),
    )
    point = Point(f"From {width} features, {num_classes} classes", "Rows", num_rows)
    case = Case(name, inputs, contenders, work, _TOLERANCE, point=point, is_huge=num_rows > 2**13)
    return [_beside(case, yardstick), case] if in_full else [case]


def _beside(case: Case, yardstick: Contender) -> Case:
    return Case(f"{case.name} yardstick", case.make_inputs, (yardstick,), case.work, tolerance=0)


def _inputs(*shapes: tuple[int, int]) -> tuple[np.ndarray, ...]:
    """Factors of logits with variance 1, then labels. Each repeats a block of prime length."""
    rng, factors = np.random.default_rng(0), []
    for index, shape in enumerate(shapes):
        block = rng.normal(scale=1 / math.sqrt(shape[0]) if index else 1, size=1_000_003)
        factors.append(np.resize(block.astype(jnp.bfloat16), shape))
    return (*factors, rng.integers(shapes[-1][1], size=shapes[0][0]))


def _add_one(logits: Any, _: Any) -> Any:
    return logits + 1


def _products(features: Any, kernel: Any, _: Any) -> Any:
    logits = features @ kernel
    return logits @ kernel.T, features.T @ logits


def _ours_then_mean(logits: Any, labels: Any) -> Any:
    return gpulosses.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def _optax(logits: Any, labels: Any) -> Any:
    loss = optax.losses.softmax_cross_entropy_with_integer_labels
    return loss(logits.astype(jnp.float32), labels).mean()


def _optax_linear(features: Any, kernel: Any, labels: Any) -> Any:
    return _optax(features @ kernel, labels)


def _torch(torch: Any, logits: Any, labels: Any) -> Any:
    return torch.nn.functional.cross_entropy(logits.float(), labels)


def _torch_linear(torch: Any, features: Any, kernel: Any, labels: Any) -> Any:
    return _torch(torch, features @ kernel, labels)


def _liger(_: Any, logits: Any, labels: Any) -> Any:
    return importlib.import_module(_LIGER).liger_cross_entropy(logits, labels)


def _liger_linear(_: Any, features: Any, kernel: Any, labels: Any) -> Any:
    liger = importlib.import_module(_LIGER)
    return liger.liger_fused_linear_cross_entropy(features, kernel.T, labels)
