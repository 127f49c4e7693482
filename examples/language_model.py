"""Trains a small language model twice: on optax's loss, and on `linear_softmax_cross_entropy`.

With --finetune or --distil, it trains a pretrained GPT-2 instead.
"""

import argparse
import collections
import re
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Int
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import gpulosses

CONTEXT, WIDTH = 4, 128
STUDENT, TEACHER = "distilbert/distilgpt2", "openai-community/gpt2"
PRETRAINED = {"batch_size": 256, "steps": 40, "context": 64, "learning_rate": 1e-4, "dtype": None}
# The options that each run takes, with their defaults.
DEFAULTS: dict[str, dict[str, Any]] = {
    "language_model": {"batch_size": 1024, "steps": 200, "vocabulary": 8192},
    "finetune": PRETRAINED,
    "distil": PRETRAINED | {"student": STUDENT},
}
Parameters = dict[str, Array]
Loss = Callable[[Array, Array, Array], Array]


class Run(NamedTuple):
    curve: np.ndarray
    step_seconds: float
    peak_bytes: int


def with_optax(features: Array, kernel: Array, labels: Array) -> Array:
    logits = jnp.matmul(features, kernel, preferred_element_type=jnp.float32)
    return optax.losses.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def with_gpulosses(features: Array, kernel: Array, labels: Array) -> Array:
    # The default block is sized for large models, and may hold this one's whole batch.
    block_size = max(len(labels) // 8, 1)
    return gpulosses.linear_softmax_cross_entropy(
        features, kernel, labels, reduction="mean", block_size=block_size
    )


def tokenize(text: str, vocabulary: int) -> Int[np.ndarray, " length"]:
    """Words and punctuation. Token 0 stands for all but the commonest."""
    words = re.findall(r"\w+|\S", text)
    common = collections.Counter(words).most_common(vocabulary - 1)
    indices = {word: index for index, (word, _) in enumerate(common, start=1)}
    return np.array([indices.get(word, 0) for word in words], np.int32)


def initial_parameters(vocabulary: int, rng: np.random.Generator) -> Parameters:
    shapes = {"embedding": (vocabulary, WIDTH), "hidden": (CONTEXT * WIDTH, WIDTH)}
    shapes["output"] = (WIDTH, vocabulary)
    return {name: jnp.asarray(rng.normal(0, 0.05, shape)) for name, shape in shapes.items()}


def objective(parameters: Parameters, windows: Array, loss: Loss) -> Array:
    """A network predicts each window's last token from the few before it, in bfloat16."""
    context = parameters["embedding"][windows[:, :-1]].reshape(len(windows), -1)
    features = jax.nn.gelu(context @ parameters["hidden"]).astype(jnp.bfloat16)
    return loss(features, parameters["output"].astype(jnp.bfloat16), windows[:, -1])


def train(loss: Loss, tokens: np.ndarray, batch_size: int, num_steps: int) -> Run:
    rng, optimiser = np.random.default_rng(0), optax.adam(3e-3)
    parameters = initial_parameters(int(tokens.max()) + 1, rng)

    def step(parameters: Parameters, state: Any, windows: Array) -> Any:
        value, gradient = jax.value_and_grad(objective)(parameters, windows, loss)
        updates, state = optimiser.update(gradient, state)
        return optax.apply_updates(parameters, updates), state, value

    starts = rng.integers(len(tokens) - CONTEXT, size=(num_steps, batch_size, 1))
    batches, state = tokens[starts + np.arange(CONTEXT + 1)], optimiser.init(parameters)
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(parameters, state, batches[0]).compile()
    curve, seconds = [], []
    for windows in batches:
        start = time.perf_counter()
        parameters, state, value = compiled(parameters, state, windows)
        curve.append(float(value))
        seconds.append(time.perf_counter() - start)
    memory: Any = compiled.memory_analysis()
    peak_bytes = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    return Run(np.array(curve), float(np.median(seconds)), peak_bytes)


def compare(tokens: np.ndarray, batch_size: int, num_steps: int, axes: Axes) -> None:
    runs = []
    for name, loss, style in ("optax", with_optax, "-"), ("gpulosses", with_gpulosses, "--"):
        runs.append(run := train(loss, tokens, batch_size, num_steps))
        axes.plot(run.curve, style, label=name)
        print(
            f"{name}: loss {run.curve[0]:.3f} to {run.curve[-1]:.3f}, "
            f"{1e3 * run.step_seconds:.2f} ms a step, peak {run.peak_bytes / 2**20:,.1f} MiB"
        )
    print(f"Largest gap between the curves: {np.abs(runs[0].curve - runs[1].curve).max():.1e}")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m examples.language_model", description=__doc__)
    add = parser.add_argument
    add("--text", type=Path, help="a UTF-8 file (default: the source of Python's own library)")
    add("--vocabulary", type=int, help="the small model's most tokens (default: 8192)")
    add("--batch-size", type=int, help="tokens a step (default: 1024, or 256 for GPT-2)")
    add("--steps", type=int, help="(default: 200, or 40 for GPT-2)")
    add("--output", type=Path, help="the picture of the loss (default: a file in outputs)")
    group = parser.add_argument_group("GPT-2", "A model is a folder, or a name on Hugging Face.")
    add = group.add_mutually_exclusive_group().add_argument
    add("--finetune", nargs="?", const=STUDENT, metavar="MODEL", help="(default: %(const)s)")
    add("--distil", nargs="?", const=TEACHER, metavar="TEACHER", help="(default: %(const)s)")
    add = group.add_argument
    add("--student", help=f"the model that --distil trains (default: {STUDENT})")
    add("--context", type=int, help="tokens a sequence, which divides --batch-size (default: 64)")
    add("--learning-rate", type=float, help="Adam's, at its peak (default: 1e-4)")
    dtypes = "float32", "bfloat16"
    add("--dtype", choices=dtypes, help="of matrix products (default: bfloat16, but not on a CPU)")
    return parser


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Fills in the chosen run's defaults, and refuses the options of the others."""
    args = parser.parse_args()
    chosen = [run for run in ("finetune", "distil") if getattr(args, run) is not None]
    args.run = chosen[0] if chosen else "language_model"
    defaults = DEFAULTS[args.run]
    for name in sorted(set().union(*DEFAULTS.values())):
        value, flag = getattr(args, name), f"--{name.replace('_', '-')}"
        if value is None:
            setattr(args, name, defaults.get(name))
        elif name not in defaults:
            run = f"--{args.run}" if chosen else "a run without --finetune or --distil"
            parser.error(f"{flag} does not apply to {run}")
        elif not isinstance(value, str) and not 0 < value < np.inf:
            parser.error(f"{flag} must be positive and finite")
    if chosen and args.batch_size % args.context:
        parser.error(
            f"--batch-size counts tokens, so must be a multiple of --context {args.context}"
        )
    args.output = args.output or Path(f"outputs/{args.run}.png")
    return args


def main() -> None:
    args = parse(parser := make_parser())
    paths = [args.text] if args.text else sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    try:
        text = "\n".join(path.read_text("utf-8-sig") for path in paths)
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read the text as UTF-8: {error}")

    figure = Figure(figsize=(6, 3), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="training loss")
    if args.run == "language_model":
        tokens = tokenize(text, args.vocabulary)
        if len(tokens) <= CONTEXT:
            parser.error(f"the text needs more than {CONTEXT} words, and has {len(tokens)}")
        compare(tokens, args.batch_size, args.steps, axes)
    else:
        from examples import fine_tuning  # Only these runs need Hugging Face's packages.

        name = args.student if args.run == "distil" else args.finetune
        try:
            job = fine_tuning.prepare(name, args.distil, text, args.context, args.dtype)
        except ValueError as error:
            parser.error(str(error))
        fine_tuning.run(job, args.batch_size, args.steps, args.learning_rate, axes)
    axes.legend()
    args.output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.output, dpi=120)
    print(f"Saved {args.output}")


if __name__ == "__main__":
    main()
