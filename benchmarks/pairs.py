"""Losses over all pairs, beside the formulas that hold the whole matrix."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

import gpulosses
from benchmarks import plain
from benchmarks.case import OURS, Case, Contender, Point
from benchmarks.floor import Work

TITLE = "Losses over all pairs"
_SCALE, _SIGMOID_SCALE, _BIAS, _TEMPERATURE = 14.3, 10.0, -10.0, 0.1
_EXAMPLES_PER_LABEL = {"ntxent": 2, "SupCon": 32}
_FULL = 32768  # PyTorch is timed at this size only.


def cases(quick: bool) -> list[Case]:
    if quick:
        return [_matched("CLIP", 64, 16), _labelled("SupCon", 64, 16), _energy(64, 3)]
    sizes = 256, 4096, _FULL
    charted = [
        *(_matched(name, count, 768) for name in ("CLIP", "SigLIP") for count in sizes),
        *(_labelled(name, count, 512) for name in _EXAMPLES_PER_LABEL for count in sizes),
        *(_energy(count, dim) for dim in (3, 64) for count in sizes),
    ]
    others = [
        _matched("CLIP", _FULL, 768, "float32"),
        *(_energy(*shape) for shape in [(16384, 1), (256, 784), (4096, 784)]),
        _energy(16384, 64, "clusters"),
    ]
    return [*charted, *(dataclasses.replace(case, point=None) for case in others)]


def _matched(name: str, count: int, width: int, dtype: str = "bfloat16") -> Case:
    losses = {
        "CLIP": (_our_clip, _clip, _torch_clip),
        "SigLIP": (_our_siglip, _siglip, _torch_siglip),
    }
    inputs = functools.partial(_matches, count, width, dtype)
    # Three products, in 16 bits, which run at twice the rate of tf32.
    work = Work(8 * count * width, tf32_flops=3 * count**2 * width)
    return _case(name, (count, width), dtype, inputs, losses[name], work, 0.03, num_gradients=3)


def _labelled(name: str, count: int, width: int) -> Case:
    losses = {
        "ntxent": (gpulosses.ntxent, plain.ntxent, _torch_ntxent),
        "SupCon": (
            gpulosses.supervised_contrastive_loss,
            plain.supervised_contrastive_loss,
            _torch_supervised,
        ),
    }
    *in_jax, in_torch = losses[name]
    in_jax = [functools.partial(loss, temperature=_TEMPERATURE) for loss in in_jax]
    inputs = functools.partial(_classes, count, width, _EXAMPLES_PER_LABEL[name])
    # The matrix is symmetric, so two products would do.
    work = Work(8 * count * width, tf32_flops=2 * count**2 * width)
    return _case(name, (count, width), "float32", inputs, (*in_jax, in_torch), work, 0.01)


def _energy(count: int, dim: int, kind: str = "Gaussian") -> Case:
    losses = gpulosses.energy_distance, plain.energy_distance, _torch_energy
    # A square root for each unordered pair, unless a sort finds the distances.
    work = Work(12 * count * dim, special_functions=2 * count**2 * (dim > 1))
    inputs = functools.partial(_samples, count, dim, 1000 * (kind == "clusters"))
    case = _case("energy distance", (count, dim), kind, inputs, losses, work, 0.01)
    if kind == "clusters":  # The plain formula is wrong on these.
        rough = dataclasses.replace(case.contenders[1], is_peer=False, is_rough=True)
        case = dataclasses.replace(case, contenders=(case.contenders[0], rough))
    return case


def _case(
    name: str,
    shape: tuple[int, int],
    kind: str,
    inputs: Any,
    losses: Any,
    work: Work,
    tolerance: float,
    num_gradients: int = 1,
) -> Case:
    (count, width), contender = shape, functools.partial(Contender, num_gradients=num_gradients)
    contenders = (
        contender(OURS, "jax", losses[0], is_peer=False),
        contender("plain JAX", "jax", losses[1]),
        *[contender("torch.compile", "torch", losses[2])] * (count == _FULL),
    )
    point = Point(f"{name}, {width} features, {kind}", "Rows", count)
    return Case(f"{name} {count}x{width} {kind}", inputs, contenders, work, tolerance, point=point)


def _matches(count: int, width: int, dtype: str) -> tuple[np.ndarray, ...]:
    """Unit vectors, whose matches have a cosine of about 0.3, and a factor on the scale."""
    x, noise = np.random.default_rng(0).standard_normal((2, count, width), np.float32)
    units = (z / np.linalg.norm(z, axis=1, keepdims=True) for z in (x, x + 3 * noise))
    return *(z.astype(jnp.dtype(dtype)) for z in units), np.ones(1, np.float32)


def _classes(count: int, width: int, size: int) -> tuple[np.ndarray, ...]:
    rng = np.random.default_rng(0)
    labels = rng.permutation(count) // size
    centres, noise = rng.standard_normal((2, count, width), np.float32)
    return centres[labels] + noise, labels.astype(np.int32)


def _samples(count: int, dim: int, gap: float) -> tuple[np.ndarray, ...]:
    """Every other point is moved by the gap."""
    fake, real = np.random.default_rng(0).standard_normal((2, count, dim), np.float32)
    offsets = gap * np.float32(np.arange(count) % 2)[:, None]
    return fake + offsets, 2 * real + 1 + offsets


def _our_clip(x: Any, y: Any, factor: Any) -> Any:
    return gpulosses.clip_loss(x, y, scale=_SCALE * factor)


def _our_siglip(x: Any, y: Any, factor: Any) -> Any:
    return gpulosses.siglip_loss(x, y, scale=_SIGMOID_SCALE * factor, bias=_BIAS)


def _clip(x: Any, y: Any, factor: Any) -> Any:
    return plain.clip_loss(x, y, _SCALE * factor[0])


def _siglip(x: Any, y: Any, factor: Any) -> Any:
    return plain.siglip_loss(x, y, _SIGMOID_SCALE * factor[0], _BIAS)


def _torch_clip(torch: Any, x: Any, y: Any, factor: Any) -> Any:
    logits, labels = _SCALE * factor * (x @ y.T).float(), torch.arange(len(x), device=x.device)
    return sum(torch.nn.functional.cross_entropy(z, labels) for z in (logits, logits.T)) / 2


def _torch_siglip(torch: Any, x: Any, y: Any, factor: Any) -> Any:
    logits = _SIGMOID_SCALE * factor * (x @ y.T).float() + _BIAS
    signs = 2 * torch.eye(len(x), device=x.device) - 1
    return -torch.nn.functional.logsigmoid(signs * logits).sum() / len(x)


def _torch_cosines(torch: Any, embeddings: Any, labels: Any) -> Any:
    units = torch.nn.functional.normalize(embeddings)
    is_self = torch.eye(len(units), dtype=torch.bool, device=units.device)
    return units @ units.T / _TEMPERATURE, labels[:, None] == labels[None], is_self


def _torch_ntxent(torch: Any, *arrays: Any) -> Any:
    logits, is_alike, is_self = _torch_cosines(torch, *arrays)
    negatives = logits.masked_fill(is_alike, -torch.inf).logsumexp(1, True)
    is_pair = is_alike & ~is_self
    return (torch.nn.functional.softplus(negatives - logits) * is_pair).sum() / is_pair.sum()


def _torch_supervised(torch: Any, *arrays: Any) -> Any:
    logits, is_alike, is_self = _torch_cosines(torch, *arrays)
    totals, is_pair = logits.masked_fill(is_self, -torch.inf).logsumexp(1), is_alike & ~is_self
    return (totals - (logits * is_pair).sum(1) / is_pair.sum(1)).mean()


def _torch_energy(torch: Any, fake: Any, real: Any) -> Any:
    return plain.energy_distance(fake, real, torch.sqrt)
