"""Language-model heads in bfloat16, with a tied weight, beside their matrix products alone."""

import dataclasses
import functools
import importlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gpulosses
from benchmarks.case import OURS, Case, Contender
from benchmarks.cross_entropy import CAP, LIGER, TOLERANCE, repeated_normals
from benchmarks.floor import Work

TITLE = "Language-model heads"
Sizes = tuple[int, int, int]  # Of tokens, features and classes.

_GPT_2, _LLAMA_1B, _GEMMA_2B = (16384, 768, 50257), (16384, 2048, 128256), (8192, 2304, 256000)
_LARGE, _SEQUENCE = (16384, 4096, 131072), 2048
_Contender = functools.partial(Contender, num_gradients=2)
_Variant = functools.partial(_Contender, framework="jax", is_peer=False)


def cases(quick: bool) -> list[Case]:
    if quick:
        sizes = 64, 16, 999
        return [*_cross_entropy(sizes), _statistics(sizes), _distillation(sizes, 0.5)]
    models = _GPT_2, _LLAMA_1B, _GEMMA_2B, _LARGE
    small = (_cross_entropy((count, *_LLAMA_1B[1:]))[1] for count in (16, 256))
    return [
        *(case for sizes in models for case in _cross_entropy(sizes)),
        *(_with_contenders(case, OURS, "optax") for case in small),
        *map(_statistics, (_LLAMA_1B, _LARGE)),
        *(_distillation((8192, *_LLAMA_1B[1:]), beta) for beta in (0, 0.5, 1)),
    ]


def _cross_entropy(sizes: Sizes) -> list[Case]:
    def variant(name: str, **options: Any) -> Contender:
        changes_loss = bool(options.keys() & {"soft_cap", "label_smoothing"})
        loss = functools.partial(_ours, **options)
        return _Variant(f"{OURS}{name}", loss=loss, is_rough=changes_loss)

    contenders = (
        variant(""),
        variant(", soft cap", soft_cap=CAP),
        variant(", then .mean()", reduction="none"),
        *([variant(", smoothing", label_smoothing=0.1)] if sizes == _LLAMA_1B else []),
        _Contender("optax", "jax", _optax),
        _Contender("torch.compile", "torch", _torch),
        _Contender("Liger", "torch", _liger, library="liger_kernel"),
    )
    yardstick = _Variant("three products", loss=_products, differentiate=False)
    aligned = *sizes[:2], sizes[2] + -sizes[2] % 128
    return [
        _case("head", sizes, " yardstick", _tokens, [aligned], [yardstick]),
        _case("head", sizes, "", _tokens, [sizes], contenders),
        _case(
            "head",
            sizes,
            " float32 weight",
            _tokens,
            [sizes, "float32"],
            [variant("", dtype="bfloat16")],
        ),
    ]


def _statistics(sizes: Sizes) -> Case:
    contenders = (
        _Variant(OURS, loss=_our_statistics),
        _Contender("plain JAX", "jax", _plain_statistics),
        # On Hopper it needs `pip install liger-kernel[cutedsl]`.
        _Contender("Liger", "torch", _liger_statistics, library="cutlass"),
    )
    return _case("token statistics", sizes, "", _tokens, [sizes], contenders, num_products=4)


def _distillation(sizes: Sizes, beta: float) -> Case:
    """The teacher has twice as many features, so its product counts twice."""
    contenders = (
        _Variant(OURS, loss=functools.partial(_our_distillation, beta)),
        _Contender("plain JAX", "jax", functools.partial(_plain_distillation, beta)),
    )
    return _case("distillation", sizes, f" beta {beta}", _models, [sizes], contenders, 5)


def _case(
    name: str,
    sizes: Sizes,
    suffix: str,
    draw: Any,
    args: Any,
    contenders: Any,
    num_products: int = 3,
) -> Case:
    # bfloat16 products run at twice the rate of tf32.
    work = Work(4 * math.prod(sizes[1:]), tf32_flops=num_products * math.prod(sizes))
    name, inputs = f"{name} {'x'.join(map(str, sizes))}{suffix}", functools.partial(draw, *args)
    return Case(name, inputs, tuple(contenders), work, TOLERANCE)


def _with_contenders(case: Case, *names: str) -> Case:
    kept = tuple(x for x in case.contenders if x.name in names)
    return dataclasses.replace(case, contenders=kept)


def _factors(rng: np.random.Generator, count: int, width: int, num_classes: int) -> Any:
    """Of logits with variance 1."""
    features = repeated_normals(rng, (max(count // _SEQUENCE, 1), min(count, _SEQUENCE), width))
    return features, repeated_normals(rng, (num_classes, width), width**-0.5)


def _tokens(sizes: Sizes, dtype: str = "bfloat16") -> tuple[np.ndarray, ...]:
    features, weight = _factors(rng := np.random.default_rng(0), *sizes)
    labels = rng.integers(sizes[2], size=features.shape[:2])
    return features, weight.astype(jnp.dtype(dtype), copy=False), labels


def _models(sizes: Sizes) -> tuple[np.ndarray, ...]:
    rng, (count, width, num_classes) = np.random.default_rng(0), sizes
    return *_factors(rng, *sizes), *_factors(rng, count, 2 * width, num_classes)


def _logits(features: Any, weight: Any) -> Any:
    """Rounded to bfloat16, as every peer has them."""
    return (features @ weight.T).astype(jnp.float32)


def _products(features: Any, weight: Any, _: Any) -> Any:
    flat = features.reshape(-1, features.shape[-1])
    logits = flat @ weight.T
    return logits @ weight, logits.T @ flat


def _ours(*arrays: Any, reduction: Any = "mean", **options: Any) -> Any:
    loss = gpulosses.linear_softmax_cross_entropy
    return loss(*arrays, transpose_kernel=True, reduction=reduction, **options).mean()


def _optax(features: Any, weight: Any, labels: Any) -> Any:
    loss = optax.losses.softmax_cross_entropy_with_integer_labels
    return loss(_logits(features, weight), labels).mean()


def _torch(torch: Any, features: Any, weight: Any, labels: Any) -> Any:
    logits = features.flatten(0, 1) @ weight.T
    return torch.nn.functional.cross_entropy(logits.float(), labels.flatten())


def _liger(_: Any, features: Any, weight: Any, labels: Any) -> Any:
    loss = importlib.import_module(LIGER).liger_fused_linear_cross_entropy
    return loss(features.flatten(0, 1), weight, labels.flatten())


def _our_statistics(*arrays: Any) -> Any:
    token = gpulosses.linear_token_statistics(*arrays, transpose_kernel=True)
    return jnp.mean(0.1 * token.entropy - token.log_prob)


def _plain_statistics(features: Any, weight: Any, labels: Any) -> Any:
    log_p = jax.nn.log_softmax(_logits(features, weight))
    log_prob = jnp.take_along_axis(log_p, labels[..., None], axis=-1)[..., 0]
    return jnp.mean(-0.1 * jnp.sum(jnp.exp(log_p) * log_p, axis=-1) - log_prob)


def _liger_statistics(_: Any, features: Any, weight: Any, labels: Any) -> Any:
    function = importlib.import_module(
        "liger_kernel.ops"
    ).LigerFusedLinearScaledCrossEntropyFunction
    nll, entropy = function.apply(
        features.flatten(0, 1), weight, labels.flatten(), 1.0, -100, 1, True
    )
    return (0.1 * entropy + nll).mean()


def _our_distillation(beta: float, *arrays: Any) -> Any:
    loss = gpulosses.linear_distillation_loss
    return loss(*arrays, beta=beta, transpose_kernel=True, reduction="mean")


def _plain_distillation(beta: float, *arrays: Any) -> Any:
    student, teacher = (jax.nn.log_softmax(_logits(*x)) for x in (arrays[:2], arrays[2:]))

    def kl(log_p: Any, log_q: Any) -> Any:
        return jnp.sum(jnp.exp(log_p) * (log_p - log_q), axis=-1).mean()

    if beta in (0, 1):
        return kl(student, teacher) if beta else kl(teacher, student)
    mixture = jnp.logaddexp(teacher + math.log(beta), student + math.log1p(-beta))
    return beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)
