"""Each example's command, at a small size. MNIST and GPT-2 have test files of their own."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from matplotlib import image


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Gives what was printed after each label, and checks the picture."""

    def run(example, *options, draws=True):
        picture = tmp_path / "new folder" / "picture.png"
        output = ["--output", picture] if draws else []
        monkeypatch.setattr(sys, "argv", list(map(str, [example, *options, *output])))
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            importlib.import_module(f"examples.{example}").main()
        assert not draws or image.imread(picture).std() > 0
        lines = capsys.readouterr().out.splitlines()
        return dict(line.split(": ") for line in lines if ": " in line)

    return run


def numbers(text):
    return [float(x) for x in re.findall(r"\d+(?:\.\d+)?(?:e-?\d+)?", text.replace(",", ""))]


def test_no_example_is_left_out():
    tested = re.findall(r'run\("(\w+)"', Path(__file__).read_text("utf-8"))
    names = {path.stem for path in Path(__file__).parents[2].glob("examples/[a-z]*.py")}
    assert names == {*tested, "mnist", "mnist_data", "mnist_judge", "fine_tuning", "gpt2"}


@pytest.mark.slow
def test_half_precision_trains_where_the_naive_loss_fails(run):
    results = run("half_precision")
    assert results.pop("naive").startswith("NaN")
    assert [numbers(line)[-1] > 93 for line in results.values()] == [True, True]


def test_regression_reaches_least_squares_in_any_units(run):
    lines = run("regression", draws=False).values()
    best, *ours, naive = (float(line.split()[-1]) for line in lines)
    assert np.divide(ours, [1, 1, 1e-25]) == pytest.approx([best] * 3, rel=0.01)
    assert np.isnan(naive)


@pytest.mark.slow
def test_lipschitz_penalty_follows_the_true_product(run):
    errors = run("lipschitz", "--steps", 200)
    assert numbers(errors["gpulosses"])[0] <= 1e-5 and numbers(errors["10 naive steps"])[0] > 0.01


@pytest.mark.slow
def test_gan_keeps_its_true_norms_near_one(run):
    results = run("gan", "--steps", 60)
    assert numbers(results["gpulosses"]) == pytest.approx([1, 1], abs=0.05)
    assert numbers(results["Equinox"])[1] > 1.5


@pytest.mark.slow
def test_pareto_noise_reaches_the_far_tail(run):
    lines = run("heavy_tails", "--steps", 300).values()
    data, gaussian, pareto = (numbers(line)[-2] for line in lines if "percentiles" in line)
    assert gaussian < data / 2 and 0.6 < pareto / data < 1.5


@pytest.mark.slow
def test_forecast_covers_what_it_promises(run):
    results = run("forecast", "--steps", 150)
    (share, width), (_, gaussian_width) = (
        numbers(results[f"{name}, 80% interval"]) for name in ("ISL", "Gaussian")
    )
    assert 70 < share < 90 and width < 1.5 * gaussian_width
    [ours], [climatology] = (numbers(results[f"{name}, CRPS"]) for name in ("ISL", "Climatology"))
    assert 0 < ours < climatology / 3


def test_language_model_curves_agree_in_less_memory(run):
    sizes = "--vocabulary", 999, "--batch-size", 512, "--steps", 20
    results = run("language_model", "--text", subprocess.__file__, *sizes)
    (first, last, _, peak), theirs = numbers(results["gpulosses"]), numbers(results["optax"])
    assert numbers(results["Largest gap between the curves"])[0] < 1e-3 * last
    assert last < 0.8 * first and peak < theirs[-1]
