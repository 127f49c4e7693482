"""Softmax cross-entropy over a large vocabulary, from logits."""

import functools
import importlib
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

import gpulosses
from benchmarks.case import OURS, Case, Contender, Point
from benchmarks.floor import Work

TITLE = "Cross-entropy"
LIGER = "liger_kernel.transformers.functional"
CAP = 30.0  # Gemma 2's.
_SERIES_CLASSES = 32768
TOLERANCE = 0.03  # The gradients are in bfloat16, and Liger sums its blocks in that too.


def cases(quick: bool) -> list[Case]:
    if quick:
        return _on_logits(64, 999, in_full=True)
    groups = [
        *(_on_logits(n, _SERIES_CLASSES, in_full=n == 16384) for n in (16, 4096, 16384, 40960)),
        *(_on_logits(8192, num_classes, in_full=True) for num_classes in (131072, 50257)),
        _on_logits(256, 10, in_full=False),
        [_with_a_cap(8192, 131072)],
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
    case = Case(name, inputs, contenders, work, TOLERANCE, point=point, is_huge=num_rows > 2**15)
    return [_beside(case, yardstick), case] if in_full else [case]


def _with_a_cap(num_rows: int, num_classes: int) -> Case:
    loss = gpulosses.softmax_cross_entropy_with_integer_labels
    contenders = (
        Contender(OURS, "jax", functools.partial(loss, soft_cap=CAP, reduction="mean"), False),
        Contender("optax", "jax", _optax_with_a_cap),
    )
    inputs = functools.partial(_inputs, (num_rows, num_classes))
    name = f"capped cross-entropy {num_rows}x{num_classes}"
    return Case(name, inputs, contenders, Work(4 * num_rows * num_classes), TOLERANCE)


def _beside(case: Case, yardstick: Contender) -> Case:
    return Case(f"{case.name} yardstick", case.make_inputs, (yardstick,), case.work, tolerance=0)


def repeated_normals(rng: np.random.Generator, shape: tuple[int, ...], scale: float = 1) -> Any:
    """In bfloat16. It repeats a block of prime length, as drawing them all would take too long."""
    return np.resize(rng.normal(scale=scale, size=1_000_003).astype(jnp.bfloat16), shape)


def _inputs(shape: tuple[int, int]) -> tuple[np.ndarray, ...]:
    rng = np.random.default_rng(0)
    return repeated_normals(rng, shape), rng.integers(shape[1], size=shape[0])


def _add_one(logits: Any, _: Any) -> Any:
    return logits + 1


def _ours_then_mean(logits: Any, labels: Any) -> Any:
    return gpulosses.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def _optax(logits: Any, labels: Any) -> Any:
    loss = optax.losses.softmax_cross_entropy_with_integer_labels
    return loss(logits.astype(jnp.float32), labels).mean()


def _optax_with_a_cap(logits: Any, labels: Any) -> Any:
    return _optax(CAP * jnp.tanh(logits.astype(jnp.float32) / CAP), labels)


def _torch(torch: Any, logits: Any, labels: Any) -> Any:
    return torch.nn.functional.cross_entropy(logits.float(), labels)


def _liger(_: Any, logits: Any, labels: Any) -> Any:
    return importlib.import_module(LIGER).liger_cross_entropy(logits, labels)
