import re
from pathlib import Path

import numpy as np
import pytest


def run_snippet(page):
    text, names = (Path(__file__).parents[1] / page).read_text("utf-8"), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    return names


def test_snippet_pulls_the_fakes_towards_the_data():
    names = run_snippet("README.md")
    assert names["value"] > 0.1 and names["gradient"] < 0


def test_isl_recipes():
    names = run_snippet("docs/isl_variants.md")
    # Every fake sample starts too wide.
    for gradient in (names["tuned_gradient"], names["dual_gradient"]):
        assert np.sum(gradient * names["pool"]) > 0
    assert names["spread_gradient"] > 0 and names["result"].p_value < 1e-6
    assert 1.5 * names["width"] == pytest.approx(1, abs=0.1) and names["num_fakes"] == 8
    assert names["step"]._cache_size() <= 3
    assert names["tail_index"] == pytest.approx(1, abs=0.2)
    np.testing.assert_allclose(names["density"], names["norm"].pdf(names["x"]), atol=0.05)


def test_spectral_snippet():
    names = run_snippet("docs/spectral.md")
    assert names["lower"] < names["norm"] < names["upper"] and names["product"] > 0


def test_cross_entropy_snippet():
    assert run_snippet("docs/cross_entropy.md")["value"] == pytest.approx(np.log(1000))
