import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from matplotlib import image

from examples import forecast, heavy_tails, language_model, lipschitz


def run(example, *options):
    command = [sys.executable, "-m", f"examples.{example}", *options]
    printed = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[1])
    return dict(line.split(": ") for line in printed.splitlines() if ": " in line)


def test_half_precision_trains_where_the_naive_loss_fails(tmp_path):
    results = run("half_precision", "--output", tmp_path / "curves.png")
    assert results.pop("naive").startswith("NaN")
    assert [float(line.split()[-1].rstrip("%")) > 93 for line in results.values()] == [True, True]
    assert image.imread(tmp_path / "curves.png").std() > 0


def test_regression_reaches_least_squares_in_any_units():
    best, *ours, naive = (float(line.split()[-1]) for line in run("regression").values())
    assert np.divide(ours, [1, 1, 1e-25]) == pytest.approx([best] * 3, rel=0.01)
    assert np.isnan(naive)


def test_lipschitz_penalty_follows_the_true_product(tmp_path):
    with jax.numpy_dtype_promotion("standard"):  # For optax's Adam.
        products = lipschitz.train(200)
    np.testing.assert_allclose(products["gpulosses"], products["SVD"], rtol=1e-5)
    assert np.min(products["10 naive steps"] / products["SVD"]) < 0.99
    lipschitz.plot(products, tmp_path / "products.png")
    assert image.imread(tmp_path / "products.png").std() > 0


def test_pareto_noise_reaches_the_far_tail(tmp_path):
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        samples = heavy_tails.compare(steps=300)
    data, gaussian, pareto = (np.quantile(x, 0.999) for x in samples.values())
    assert gaussian < data / 2 and 0.6 < pareto / data < 1.5
    heavy_tails.plot(samples, tmp_path / "tails.png")
    assert image.imread(tmp_path / "tails.png").std() > 0


def test_forecast_covers_what_it_promises(tmp_path):
    (past, recent), (targets, truth) = (np.split(x, [-180]) for x in forecast.load())
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        model, _ = forecast.train(past, targets, steps=150)
        draws = np.asarray(model(recent, 200, jax.random.key(1)))
    share, width = forecast.coverage(draws, truth, 0.8)
    assert 0.7 < share < 0.9 and width < np.std(truth)
    forecast.plot(draws, truth, tmp_path / "forecast.png")
    assert image.imread(tmp_path / "forecast.png").std() > 0


def test_language_model_curves_agree_in_less_memory():
    tokens = language_model.tokenize(Path(subprocess.__file__).read_text("utf-8"), 999)
    losses = language_model.with_optax, language_model.with_gpulosses
    with jax.numpy_dtype_promotion("standard"):  # For optax's Adam.
        theirs, ours = (language_model.train(loss, tokens, 512, 20) for loss in losses)
    np.testing.assert_allclose(ours.curve, theirs.curve, rtol=1e-3)
    assert ours.curve[-1] < 0.8 * ours.curve[0] and ours.peak_bytes < theirs.peak_bytes
