"""The language-model example's runs on GPT-2, with tiny random models and no downloads."""

import json
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from huggingface_hub.errors import LocalEntryNotFoundError
from matplotlib import image
from safetensors.numpy import save_file
from scipy.special import log_softmax, softmax

from examples import fine_tuning, gpt2, language_model

pytestmark = pytest.mark.usefixtures("usual_promotion")

WORDS = list("abcdefghijk")
WIDTH, HEADS, POSITIONS, EPSILON = 8, 2, 12, 0.01


def write_model(folder, seed=0, layers=1, words=WORDS, prefix="", dtype=np.float32, **settings):
    """Writes a folder as `save_pretrained` does, and returns the weights in float64."""
    sizes = {"ln_1": [1], "attn.c_attn": [1, 3], "attn.c_proj": [1, 1]}
    sizes |= {"ln_2": [1], "mlp.c_fc": [1, 4], "mlp.c_proj": [4, 1]}
    sizes = {f"h.{i}.{name}": size for i in range(layers) for name, size in sizes.items()}
    shapes = {"wte.weight": (len(WORDS), WIDTH), "wpe.weight": (POSITIONS, WIDTH)}
    for name, size in (sizes | {"ln_f": [1]}).items():
        shapes |= {f"{name}.weight": WIDTH * np.array(size), f"{name}.bias": WIDTH * size[-1]}
    rng = np.random.default_rng(seed)
    weights = {key: rng.normal(0, 0.6, shape).astype(dtype) for key, shape in shapes.items()}
    config = {"model_type": "gpt2", "vocab_size": len(WORDS), "n_positions": POSITIONS}
    config |= {"n_embd": WIDTH, "n_head": HEADS, "n_layer": layers, "layer_norm_epsilon": EPSILON}
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "a"},
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "truncation": {"max_length": 4, "stride": 0, "strategy": "LongestFirst"},
    }
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | settings))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    save_file({prefix + key: x for key, x in weights.items()}, folder / "model.safetensors")
    return {key: x.astype(np.float64) for key, x in weights.items()}


def log_probabilities(weights, tokens):
    """GPT-2 in float64, for one sequence."""

    def dense(name, x):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(name, x):
        x = (x - x.mean(1)[:, None]) / np.sqrt(x.var(1)[:, None] + EPSILON)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][tokens] + weights["wpe.weight"][: len(tokens)]
    for h in sorted({key[:3] for key in weights if key.startswith("h.")}):
        parts = np.hsplit(dense(f"{h}.attn.c_attn", norm(f"{h}.ln_1", x)), 3 * HEADS)
        heads = []
        for q, k, v in (parts[i::HEADS] for i in range(HEADS)):
            scores = np.where(np.tri(len(x)), q @ k.T / np.sqrt(WIDTH / HEADS), -np.inf)
            heads.append(softmax(scores, 1) @ v)
        x = x + dense(f"{h}.attn.c_proj", np.hstack(heads))
        y = dense(f"{h}.mlp.c_fc", norm(f"{h}.ln_2", x))
        gelu = y / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3)))
        x = x + dense(f"{h}.mlp.c_proj", gelu)
    return log_softmax(norm("ln_f", x) @ weights["wte.weight"].T, 1)


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    """Stands in for Hugging Face, where the model `owner/name` is the folder `name`."""

    def snapshot_download(name, allow_patterns):
        if not (folder := tmp_path / name.partition("/")[2]).is_dir():
            raise LocalEntryNotFoundError("no such model")
        return str(folder)

    monkeypatch.setattr(gpt2, "snapshot_download", snapshot_download)
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path / "distilgpt2")
    write_model(tmp_path / "gpt2", seed=1)


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Gives the numbers that were printed after each label."""
    (tmp_path / "text").write_text(" ".join(WORDS * 20))
    (tmp_path / "short").write_text(" ".join(WORDS))

    def run(options):
        monkeypatch.setattr(sys, "argv", ["language_model", "--text", "text", *options.split()])
        language_model.main()
        lines = re.findall(r"^(\w+): (.*)", capsys.readouterr().out, re.MULTILINE)
        return {label: list(map(float, re.findall(r"[\d.]+", line))) for label, line in lines}

    return run


@pytest.mark.parametrize("dtype, tolerance", [("float32", 1e-5), ("bfloat16", 0.03)])
def test_losses_match_float64(tmp_path, dtype, tolerance):
    student = write_model(tmp_path / "student", 2, 2, prefix="transformer.", dtype=jnp.bfloat16)
    teacher = write_model(tmp_path / "teacher", 3, dtype=np.float16)
    tokens = np.random.default_rng(0).integers(len(WORDS), size=200)
    job = fine_tuning.prepare("student", "teacher", " ".join(np.take(WORDS, tokens)), 8, dtype)
    np.testing.assert_array_equal(job.training[-1], tokens[171:180])
    np.testing.assert_array_equal(job.held_out, [tokens[180:189], tokens[188:197]])
    assert {x.dtype.name for x in jax.tree.leaves((job.model, job.teacher))} == {"float32"}

    s, t = (
        np.array([log_probabilities(weights, window[:-1]) for window in job.held_out])
        for weights in (student, teacher)
    )
    cross_entropy = -np.take_along_axis(s, job.held_out[:, 1:, None], -1).mean()
    losses = [jax.jit(fine_tuning.loss)(job.model, x, job.held_out) for x in (None, job.teacher)]
    expected = [cross_entropy, (np.exp(t) * (t - s)).sum(-1).mean()]
    np.testing.assert_allclose(losses, expected, rtol=tolerance)


def test_sample_is_the_greedy_continuation(tmp_path):
    weights, tokens = write_model(tmp_path / "model", seed=4), [0, 1]
    while len(tokens) < 9:
        tokens.append(log_probabilities(weights, tokens)[-1].argmax())
    text = fine_tuning.sample(*gpt2.load("model"), np.arange(9))
    assert re.findall(r"\w", text) == [WORDS[i] for i in tokens] and len(set(tokens[2:])) > 1


SIZES = "--context 8 --batch-size 32 --steps 200 --learning-rate 0.03"


def test_fine_tuning_learns_the_text(run):
    results = run(f"--finetune {SIZES}")
    (before, _, _), (after, accuracy, _) = results["Before"], results["After"]
    assert after < before / 2 and accuracy > 70
    assert image.imread("outputs/finetune.png").std() > 0


def test_distillation_approaches_the_teacher(run):
    results = run(f"--distil {SIZES}")
    assert results["After"][-1] < results["Before"][-1] / 4
    assert results["After"][0] == pytest.approx(results["Teacher"][0], abs=0.2)
    assert image.imread("outputs/distil.png").std() > 0


@pytest.fixture
def refusal(run, capsys):
    def refusal(options):
        with pytest.raises(SystemExit, match="2"):
            run(options)
        return capsys.readouterr().err.splitlines()[-1]

    return refusal


@pytest.mark.parametrize(
    "options, message",
    [
        ("--finetune --distil", "not allowed with"),
        ("--finetune --vocabulary 9", "--vocabulary does not apply to --finetune"),
        ("--finetune --student gpt2", "--student does not apply to --finetune"),
        ("--learning-rate 0.1", "--learning-rate does not apply"),
        ("--steps 0", "--steps must be positive"),
        ("--distil --learning-rate nan", "--learning-rate must be positive"),
        ("--distil --batch-size 8", "a multiple of --context 64"),
        ("--distil --context 16", "--context must be at most 12"),
        ("--finetune --text missing", "cannot read the text"),
        ("--finetune --text short --context 8", "needs 18 tokens at --context 8, and has 11"),
        ("--distil --student owner/unknown", "cannot load 'owner/unknown'"),
    ],
)
def test_bad_options_are_refused(refusal, options, message):
    assert message in refusal(options)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"model_type": "llama"}, "its model_type is 'llama'"),
        ({"tie_word_embeddings": False}, "its tie_word_embeddings is False"),
        ({"n_layer": 2}, "no h.1.ln_1.weight"),
        ({"n_inner": 5}, "no h.0.mlp.c_fc.weight of shape (8, 5)"),
        ({"words": [*WORDS, "z"]}, "its tokenizer has 12 tokens"),
        ({"words": WORDS[::-1]}, "has another vocabulary"),
    ],
)
def test_unsuitable_teachers_are_refused(refusal, tmp_path, changes, message):
    write_model(tmp_path / "teacher", **changes)
    assert message in refusal("--distil teacher --context 8")


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_damaged_and_missing_files_are_refused(refusal, tmp_path, name):
    (tmp_path / "gpt2" / name).write_text("damaged")
    assert "cannot load 'gpt2' as a folder: " in refusal("--finetune gpt2")
    (tmp_path / "gpt2" / name).unlink()
    assert name in refusal("--finetune gpt2")
