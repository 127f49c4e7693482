"""Runs every Python snippet in the README and the manual."""

import io
import re
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest

from gpulosses import nn
from tests.compare import assert_close
from tests.pairs import reference as pairs_reference

ROOT = Path(__file__).parents[2]


def run_snippet(page):
    text, names = (ROOT / page).read_text("utf-8"), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    return names


def test_no_page_is_left_out():
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    with_code = {p.relative_to(ROOT).as_posix() for p in pages if b"```python" in p.read_bytes()}
    tests = "".join(path.read_text("utf-8") for path in Path(__file__).parent.glob("test_*.py"))
    assert with_code == set(re.findall(r'snippet\("(.*?)"', tests))


def test_first_loss():
    names = run_snippet("docs/index.md")
    assert names["value"] == pytest.approx(0.063, abs=1e-3)
    assert np.asarray(names["gradient"]) == pytest.approx([-0.06, 0, 0], abs=1e-3)


@pytest.mark.slow
def test_large_jobs():
    names = run_snippet("docs/large_jobs.md")
    np.testing.assert_allclose(names["under_shard_map"], names["under_jit"], rtol=1e-4)
    assert names["value"] == pytest.approx(np.log(names["kernel"].shape[1]))


def test_explain_prints_what_the_page_shows():
    [choice] = run_snippet("docs/kernels.md")["choices"]
    line = f"{choice.loss} (train.py:7): {choice.backend}, {choice.reason}"
    assert line in (ROOT / "docs/kernels.md").read_text("utf-8")


def test_new_loss():
    loss = run_snippet("docs/internals.md")["quartic_loss"]
    gradient = jax.grad(loss)(np.array([2, np.nan]), 1.0, where=np.array([1, 0]), reduction="mean")
    np.testing.assert_array_equal(gradient, [4, 0])


def test_snippet_pulls_the_fakes_towards_the_data():
    names = run_snippet("README.md")
    assert names["value"] > 0.1 and np.sum(names["gradient"]) < 0


@pytest.mark.slow
def test_generator_recipes():
    names = run_snippet("docs/generators.md")
    # The fake samples are too wide.
    for gradient in (names["gradient"], names["d_pool"]):
        assert np.sum(gradient * names["pool"]) > 0
    assert names["result"].p_value < 1e-6 and names["tail_index"] == pytest.approx(1, abs=0.2)
    assert_close(names["distance"], pairs_reference.energy(names["pool"], names["real"]), 1e-3)


@pytest.mark.slow
def test_isl_recipes():
    names = run_snippet("docs/isl.md")
    assert np.sum(names["dual_gradient"] * names["pool"]) > 0
    assert 1.5 * names["width"] == pytest.approx(1, abs=0.1) and names["num_fakes"] == 8
    assert names["step"]._cache_size() <= 3
    np.testing.assert_allclose(names["density"], names["norm"].pdf(names["x"]), atol=0.05)


@pytest.mark.slow
def test_spectral_snippet(usual_promotion):
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    names = run_snippet("docs/spectral.md")
    assert names["outputs"].shape == (4, 5, 6, 6) and names["flax_outputs"].shape == (4, 8, 8, 5)
    assert names["lower"] < names["norm"] < names["upper"] and names["product"] > 0


def test_recipe_for_old_checkpoints():
    read_leaf = run_snippet("docs/spectral_methods.md")["read_leaf"]
    # A stack of two convolutions, with a uint32 seed for each, and then another leaf.
    saved, weight = io.BytesIO(), np.float32([[[[3]]], [[[4]]]])
    eqx.tree_serialise_leaves(saved, [weight, np.uint32([5, 6]), np.int32([7])])

    def make(key):
        return nn.SpectralNorm(eqx.nn.Conv1d(1, 1, 1, use_bias=False, key=key), key=key)

    like = eqx.filter_vmap(make)(jax.random.split(jax.random.key(0))), np.int32([0])
    stack, last = eqx.tree_deserialise_leaves(io.BytesIO(saved.getvalue()), like, read_leaf)
    assert np.array_equal(stack.layer.weight, weight) and last == 7


def test_embeddings_snippet():
    names = run_snippet("docs/embeddings.md")
    unpadded = (names["unit"](names[x][:90]) for x in ("images", "captions"))
    assert_close(names["value"], pairs_reference.clip(*unpadded, 10.0))
    assert not np.any(names["gradients"][0][90:]) and names["simclr"] < 1


def test_forecast_recipes():
    """The CRPS of a standard normal forecast, half a deviation off, is 0.331."""
    names = run_snippet("docs/forecasts.md")
    assert names["score"] == pytest.approx(0.331, abs=0.01) and names["spread_gradient"] > 0


def test_heads_snippet():
    names = run_snippet("docs/heads.md")
    assert names["value"] == pytest.approx(np.log(1000)) and names["accuracy"] == 0
    assert names["d_embedding"].dtype == "float32" and names["d_embedding"][7, 0] < 0
