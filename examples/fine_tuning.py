"""The runs of `examples.language_model` that train a pretrained GPT-2, on a text or a teacher."""

import time
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jaxtyping import Array, Int
from matplotlib.axes import Axes
from numpy.lib.stride_tricks import sliding_window_view
from tqdm import trange

import gpulosses
from examples.gpt2 import GPT2, load

MAX_HELD_OUT_TOKENS, SAMPLE_LENGTH = 2048, 32
# Each row has one token more than the context: the inputs and the labels are offset by one.
Windows = Int[np.ndarray, "batch length"]


class Job(NamedTuple):
    model: GPT2
    teacher: GPT2 | None
    tokenizer: Any
    training: Windows
    held_out: Windows


def loss(model: GPT2, teacher: GPT2 | None, windows: Windows) -> Array:
    """The mean cross-entropy of the next token or, given a teacher, KL(teacher ‖ model)."""
    inputs, labels = windows[:, :-1], windows[:, 1:]
    head = model.features(inputs), model.embedding
    options: dict[str, Any] = {"transpose_kernel": True, "dtype": model.dtype, "reduction": "mean"}
    if teacher is None:
        return gpulosses.linear_softmax_cross_entropy(*head, labels, **options)
    teacher_head = teacher.features(inputs), teacher.embedding
    return gpulosses.linear_distillation_loss(*head, *teacher_head, **options)


@jax.jit
def token_statistics(model: GPT2, windows: Windows) -> gpulosses.TokenStatistics:
    features, labels = model.features(windows[:, :-1]), windows[:, 1:]
    return gpulosses.linear_token_statistics(
        features, model.embedding, labels, transpose_kernel=True, dtype=model.dtype
    )


def prepare(name: str, teacher_name: str | None, text: str, context: int, dtype: str | None) -> Job:
    """Loads the models, and holds out the end of the text. Bad input raises a `ValueError`."""
    dtype = dtype or ("float32" if jax.default_backend() == "cpu" else "bfloat16")
    (model, tokenizer), teacher = load(name, dtype), None
    if teacher_name is not None:
        teacher, its_tokenizer = load(teacher_name, dtype)
        same_tokens = its_tokenizer.get_vocab() == tokenizer.get_vocab()
        if not same_tokens or len(teacher.embedding) != len(model.embedding):
            raise ValueError(f"the teacher {teacher_name!r} has another vocabulary than {name!r}")
    limit = min(x.config.n_positions for x in (model, teacher) if x is not None)
    if context > limit:
        raise ValueError(f"--context must be at most {limit}, the models' number of positions")

    tokens, length = np.array(tokenizer.encode(text).ids, np.int32), context + 1
    if len(tokens) < 2 * length:
        raise ValueError(
            f"the text needs {2 * length} tokens at --context {context}, and has {len(tokens)}"
        )
    parts = np.split(tokens, [-max(len(tokens) // 10, length)])
    training, held_out = (sliding_window_view(part, length) for part in parts)
    stride = max(context, len(held_out) * context // MAX_HELD_OUT_TOKENS + 1)
    return Job(model, teacher, tokenizer, training, held_out[::stride])


def sample(model: GPT2, tokenizer: Any, window: Int[np.ndarray, " length"]) -> str:
    """Continues the start of a window greedily. Attention is causal, so the rest has no effect."""
    tokens = window[None, :SAMPLE_LENGTH].copy()
    start = max(tokens.size // 4, 1)
    for i in range(start, tokens.size):
        tokens[0, i] = token_statistics(model, tokens).argmax[0, i - 1]
    return " + ".join(repr(tokenizer.decode(x.tolist())) for x in np.split(tokens[0], [start]))


def evaluate(label: str, model: GPT2, job: Job, teacher: GPT2 | None = None) -> float:
    """Prints the held-out scores and a sample, and returns the held-out value of `loss`."""
    token = token_statistics(model, job.held_out)
    value, accuracy = -token.log_prob.mean(), (token.argmax == job.held_out[:, 1:]).mean()
    scores = f"loss {value:.3f}, accuracy {accuracy:.1%}, entropy {token.entropy.mean():.3f}"
    if teacher is not None:
        value = jax.jit(loss)(model, teacher, job.held_out)
        scores += f", KL from the teacher {value:.3f}"
    print(f"{label}: held-out {scores}\n  {sample(model, job.tokenizer, job.held_out[0])}")
    return float(value)


def train(
    job: Job, batch_size: int, num_steps: int, learning_rate: float
) -> tuple[GPT2, list[float]]:
    """Returns the trained model and the loss at each step. It overwrites `job.model`."""
    peak, warmup = learning_rate, num_steps // 10
    schedule = optax.warmup_cosine_decay_schedule(peak / (warmup + 1), peak, warmup, num_steps)
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))

    @jax.jit(donate_argnums=(0, 1))
    def step(model: Any, state: Any, teacher: GPT2 | None, windows: Windows) -> Any:
        value, gradient = jax.value_and_grad(loss)(model, teacher, windows)
        updates, state = optimiser.update(gradient, state)
        return optax.apply_updates(model, updates), state, value

    model: Any = job.model
    state, rng, curve, seconds = optimiser.init(model), np.random.default_rng(0), [], []
    num_windows = batch_size // (job.training.shape[1] - 1)
    for _ in trange(num_steps, disable=None, leave=False):
        windows = job.training[rng.integers(len(job.training), size=num_windows)]
        start = time.perf_counter()
        model, state, value = step(model, state, job.teacher, windows)
        curve.append(float(value))
        seconds.append(time.perf_counter() - start)
    print(f"Training: {num_steps} steps of {batch_size} tokens, {np.median(seconds):.2f} s a step")
    return model, curve


def run(job: Job, batch_size: int, num_steps: int, learning_rate: float, axes: Axes) -> None:
    if job.teacher is not None:
        evaluate("Teacher", job.teacher, job)
    before = evaluate("Before", job.model, job, job.teacher)
    model, curve = train(job, batch_size, num_steps, learning_rate)
    after = evaluate("After", model, job, job.teacher)
    axes.plot(curve, label="training")
    axes.plot([0, num_steps], [before, after], "o", label="held out")
    axes.set_ylabel("cross-entropy" if job.teacher is None else "KL from the teacher")
