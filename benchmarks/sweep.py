"""Times each op's default against its back ends on random shapes, and lists where it is slower."""

import argparse
import functools
import inspect
import math
import os
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import gpulosses
from benchmarks import calls, results, threads
from benchmarks.case import Case, Contender, Point
from benchmarks.floor import Work
from benchmarks.results import Results, Row

_BACK_ENDS = {"default": None, "xla": "xla", "mosaic": "mosaic"}
_ALLOWED_RATIO = 1.1
_QUICK_SIDE = 9
_SIZES: dict[str, Callable[[calls.Shape], int]] = {
    "entries": math.prod,
    "classes": lambda shape: shape[-1],
    "fakes": lambda shape: shape[0] * shape[1],
    "samples": lambda shape: shape[0],
    "shorter side": min,
}


class Draw(NamedTuple):
    """One call. `quantity` is what the op's threshold tests, and a key of `_SIZES`."""

    quantity: str
    shape: calls.Shape
    dtype: str
    options: dict[str, Any]


def _between(low: float, high: float, position: float) -> int:
    """On a logarithmic scale, so that the result is rarely round."""
    return round(low * (high / low) ** position)


def _elementwise(rng: random.Random, position: float) -> Draw:
    columns = _between(3, 5000, rng.random())
    rows = _between(2**19, 2**26, position) // columns
    options = {"reduction": "mean"} | ({"masked": True} if rng.random() < 0.25 else {})
    dtype = rng.choice(["float32", "bfloat16"])
    return Draw("entries", (rows, columns), dtype, options)


def _rows(rng: random.Random, position: float, longest: int = 2**18) -> Draw:
    classes = _between(2, longest, position)
    rows = 1 + _between(2**15, 2**27, rng.random() ** 0.5) // classes
    dtype = rng.choice(["float32", "bfloat16"])
    return Draw("classes", (rows, classes), dtype, rng.choice([{}, {"reduction": "mean"}]))


def _embeddings(rng: random.Random, position: float) -> Draw:
    return _rows(rng, position, longest=2**13)


def _lists(rng: random.Random, position: float) -> Draw:
    return _embeddings(rng, position)._replace(options={})


def _pixels(rng: random.Random, position: float) -> Draw:
    classes, batch = _between(2, 200, position), _between(1, 64, rng.random())
    side = 1 + math.isqrt(_between(2**15, 2**26, rng.random() ** 0.5) // (batch * classes))
    return Draw("classes", (batch, side, side, classes), rng.choice(["float32", "bfloat16"]), {})


def _linear(rng: random.Random, position: float) -> Draw:
    classes = _between(2**9, 2**16, position)
    shape = _between(200, 8000, rng.random()), 8 * _between(8, 256, rng.random()), classes
    dtype = rng.choice(["float32", "bfloat16"])
    return Draw("classes", shape, dtype, rng.choice([{}, {"reduction": "mean"}]))


def _fused_head(rng: random.Random, position: float) -> Draw:
    """These have a kernel only in bfloat16."""
    return _linear(rng, position)._replace(dtype="bfloat16", options={})


def _pairs(rng: random.Random, position: float) -> Draw:
    shape = _between(400, 12000, position), _between(16, 1500, rng.random())
    return Draw("samples", shape, rng.choice(["float32", "bfloat16"]), {})


def _points(rng: random.Random, position: float) -> Draw:
    shape = _between(32, 8000, position), _between(1, 1000, rng.random())
    return Draw("samples", shape, "float32", {})


def _ensembles(rng: random.Random, position: float) -> Draw:
    return _rows(rng, position, longest=2**11)


def _utterances(rng: random.Random, position: float) -> Draw:
    shape = (
        _between(1, 256, rng.random()),
        _between(6, 1000, position),
        _between(5, 1000, rng.random()),
    )
    return Draw("entries", shape, "float32", {})


def _scalar_isl(rng: random.Random, position: float) -> Draw:
    num_fakes = _between(2, 24, rng.random())
    shape = _between(2**12, 2**21, position) // num_fakes, num_fakes
    options = {"histogram": "rbf"} if rng.random() < 0.25 else {}
    return Draw("fakes", shape, rng.choice(["float32", "bfloat16"]), options)


def _sliced_isl(rng: random.Random, position: float) -> Draw:
    """Few fakes tend to get long vectors, and many get few directions, where the kernels lose."""
    num_fakes, count = _between(2, 24, rng.random()), _between(2**8, 2**20, position)
    dim = _between(1, min(8192, 2**26 / count), rng.random() ** 0.5)
    options: dict[str, Any] = {"histogram": "rbf"} if rng.random() < 0.25 else {}
    options["num_directions"] = _between(1, min(1024, 2**25 / count), rng.random())
    shape = count // num_fakes, num_fakes, dim
    return Draw("fakes", shape, "float32", options)


def _pools(rng: random.Random, position: float, most: int = 2**17) -> Draw:
    count = _between(16, most, position)
    options = {"num_directions": _between(1, min(2048, 2**23 / count), rng.random())}
    return Draw("samples", (count, _between(2, 1000, rng.random())), "float32", options)


def _squaring(rng: random.Random, position: float) -> Draw:
    sides = [side := _between(4, 3000, position), _between(side, 4096, rng.random())]
    rng.shuffle(sides)
    return Draw("shorter side", tuple(sides), rng.choice(["float32", "bfloat16"]), {})


def _steps(rng: random.Random, position: float) -> Draw:
    sides = [side := _between(4, 6000, position), _between(side, 8000, rng.random())]
    rng.shuffle(sides)
    return Draw("shorter side", tuple(sides), rng.choice(["float32", "bfloat16"]), {})


# How to draw each function's calls, and how many.
_DRAWS: dict[str, tuple[Callable[[random.Random, float], Draw], int]] = {
    "binary_cross_entropy": (_elementwise, 6),
    "sigmoid_binary_cross_entropy": (_elementwise, 6),
    "sigmoid_focal_loss": (_elementwise, 6),
    "log_cosh": (_elementwise, 6),
    "softmax_cross_entropy_with_integer_labels": (_rows, 12),
    "softmax_focal_loss": (_rows, 6),
    "softmax_cross_entropy": (_rows, 8),
    "safe_softmax_cross_entropy": (_rows, 2),
    "poly_loss_cross_entropy": (_embeddings, 2),
    "ranking_softmax_loss": (_lists, 2),
    "kl_divergence": (_rows, 4),
    "kl_divergence_with_log_targets": (_rows, 4),
    "generalized_kl_divergence": (_rows, 4),
    "convex_kl_divergence": (_rows, 1),
    "cosine_distance": (_embeddings, 4),
    "cosine_similarity": (_embeddings, 4),
    "triplet_margin_loss": (_embeddings, 4),
    "clip_loss": (_pairs, 4),
    "siglip_loss": (_pairs, 3),
    "ntxent": (_pairs, 3),
    "supervised_contrastive_loss": (_pairs, 3),
    "energy_distance": (_points, 6),
    "crps": (_ensembles, 3),
    "ctc_loss": (_utterances, 3),
    "ctc_loss_with_forward_probs": (_utterances, 1),
    "dice_loss": (_pixels, 4),
    "multiclass_generalized_dice_loss": (_pixels, 2),
    "linear_softmax_cross_entropy": (_linear, 4),
    "linear_token_statistics": (_fused_head, 3),
    "linear_distillation_loss": (_fused_head, 3),
    "rank_histogram": (_scalar_isl, 1),
    "invariant_statistical_loss": (_scalar_isl, 4),
    "sliced_invariant_statistical_loss": (_sliced_isl, 10),
    "pooled_invariant_statistical_loss": (_pools, 4),
    "rank_divergence": (_pools, 2),
    "sliced_wasserstein_distance": (functools.partial(_pools, most=2**13), 4),
    "spectral_norm": (_squaring, 4),
    "spectral_normalize": (_squaring, 2),
    "power_iteration": (_steps, 6),
}


def functions() -> list[str]:
    """The public functions that have more than one back end."""
    public = {name: getattr(gpulosses, name) for name in gpulosses.__all__}
    return [
        name
        for name, function in public.items()
        if inspect.isfunction(function)
        and "implementation" in inspect.signature(function).parameters
    ]


def cases(names: list[str], seed: int = 0, scale: float = 1, quick: bool = False) -> list[Case]:
    """In random order, so that a run which is cut short still has some of each function."""
    by_label = {}
    for name in names:
        (draw, count), rng = _DRAWS[name], random.Random(f"{name} {seed}")
        count = 1 if quick else math.ceil(scale * count)
        for index in range(count):
            # One from each equal part of the range, so that no threshold falls in a wide gap.
            drawn = draw(rng, (index + rng.random()) / count)
            if quick:
                drawn = drawn._replace(shape=tuple(min(x, _QUICK_SIDE) for x in drawn.shape))
            case = _case(name, drawn, batch=rng.choice([2, 3]) if rng.random() < 0.1 else None)
            by_label[case.name] = case
    return random.Random(seed).sample(list(by_label.values()), len(by_label))


def _case(name: str, draw: Draw, batch: int | None) -> Case:
    settings = draw.options | ({"vmap": batch} if batch else {})
    words = [name, "x".join(map(str, draw.shape)), draw.dtype]
    contender = functools.partial(Contender, is_peer=False, num_gradients=calls.num_gradients(name))
    loss = functools.partial(_loss, name, **settings)
    return Case(
        " ".join([*words, *(f"{option}={value}" for option, value in settings.items())]),
        functools.partial(_inputs, name, draw, batch),
        tuple(
            contender(label, "jax", functools.partial(loss, implementation=implementation))
            for label, implementation in _BACK_ENDS.items()
        ),
        Work(memory_bytes=0),
        tolerance=0.03,  # XLA's products are in tf32, and some gradients in bfloat16.
        point=Point(name, draw.quantity, _SIZES[draw.quantity](draw.shape)),
    )


def _inputs(name: str, draw: Draw, batch: int | None) -> tuple[np.ndarray, ...]:
    arrays = calls.inputs(name, draw.shape, draw.dtype)
    if "masked" in draw.options:
        arrays += (np.resize(np.arange(1009) % 7 > 0, draw.shape),)
    return tuple(np.stack([x] * batch) for x in arrays) if batch else arrays


def _loss(name: str, *arrays: Any, vmap: int = 0, masked: bool = False, **options: Any) -> Any:
    if vmap:
        return jax.vmap(functools.partial(_loss, name, masked=masked, **options))(*arrays).mean()
    if masked:
        arrays, options["where"] = arrays[:-1], arrays[-1]
    return calls.ours(name, *arrays, **options)


def faults(run: Results) -> list[str]:
    """What crashed or disagreed with the default. A kernel that says it cannot run is neither."""
    return [
        f"{row['case']}, {row['contender']}: {row.get('error', 'disagrees with the default')}"
        for row in run["rows"]
        if not row.get("agrees", "error" not in row or '"mosaic" cannot run' in row["error"])
    ]


def summary(run: Results) -> str:
    """In Markdown: every case by function and size, and then those where the default is slow."""
    by_case: dict[str, dict[str, Row]] = {}
    for row in run["rows"]:
        if "error" not in row:
            by_case.setdefault(row["case"], {})[row["contender"]] = row
    timed = [rows for rows in by_case.values() if "default" in rows]
    timed.sort(key=lambda rows: rows["default"]["point"])
    compared = [rows for rows in timed if len(rows) == len(_BACK_ENDS)]
    slow = [rows for rows in compared if _over_best(rows) > _ALLOWED_RATIO]
    verdict = (
        f"On {', '.join(results.devices(run))}, both back ends ran in {len(compared)} of "
        f"{len(timed)} cases. The default is over {_ALLOWED_RATIO - 1:.0%} slower than the best in "
        f"{len(slow)}."
    )
    failed = "\n".join(f"- Failed: {fault}" for fault in faults(run))
    return "\n\n".join(filter(None, [_table(timed), failed, verdict, _table(slow) if slow else ""]))


def _over_best(rows: dict[str, Row]) -> float:
    return results.time_of(rows["default"]) / min(map(results.time_of, rows.values()))


def _table(timed: list[dict[str, Row]]) -> str:
    lines = [
        "| Case | Size | Default µs | xla µs | mosaic µs | xla / mosaic | Default / best |",
        "|---|--:|--:|--:|--:|--:|--:|",
    ]
    for rows in timed:
        times = {label: results.time_of(row) for label, row in rows.items()}
        _, quantity, size = rows["default"]["point"]
        cells = [
            rows["default"]["case"],
            f"{quantity} {size:,}",
            *(f"{times[label]:,.1f}" if label in times else "" for label in _BACK_ENDS),
        ]
        if len(rows) == len(_BACK_ENDS):
            cells += [f"{times['xla'] / times['mosaic']:.2f}", f"{_over_best(rows):.2f}"]
        else:
            cells += ["", ""]
        lines.append("| " + " | ".join(cells) + " |")
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sweep", description=__doc__)
    add, known = parser.add_argument, functions()
    add("names", nargs="*", metavar="FUNCTION", help=f"any of {', '.join(known)} (default: all)")
    add("--seed", type=int, default=0, help="of the shapes (default: 0)")
    add("--scale", type=float, default=1, help="multiplies the number of cases (default: 1)")
    add("--quick", action="store_true", help="one small case a function, for a CPU")
    add("--threads", type=int, default=min(16, os.cpu_count() or 1), help="to compile in")
    add("--output", type=Path, default=Path("outputs/sweep.json"), help="where to save")
    add("--show", type=Path, metavar="FILE", help="print a saved sweep and run nothing")
    args = parser.parse_args(argv)
    if args.show:
        print(summary(results.load(args.show)))
        return
    if unknown := set(args.names) - set(known):
        parser.error(f"{min(unknown)} is none of {', '.join(known)}")
    if args.threads < 1 or args.scale <= 0:
        parser.error("--threads and --scale must be positive")

    drawn = cases(args.names or known, args.seed, args.scale, args.quick)
    entries = [(case, contender) for case in drawn for contender in case.contenders]
    run = results.record(entries, threads.run_all(entries, args.threads), args.threads, args.output)
    print(summary(run))
    if faults(run):
        sys.exit("A back end failed, or disagrees with the default.")


if __name__ == "__main__":
    main()
