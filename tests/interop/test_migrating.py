"""Runs the recipes in docs/migrating.md against what `record_peers.py` recorded."""

import json

import jax
import jax.numpy as jnp
import pytest

import gpulosses
from tests.compare import assert_close
from tests.interop import record_peers

RECORD = json.loads(record_peers.RECORD.read_text("utf-8"))
ROWS = record_peers.rows("PyTorch") + record_peers.rows("Keras")

STALE = "The page's PyTorch or Keras cells have changed. Run tests/interop/record_peers.py."


def test_the_record_has_the_rows_of_the_page():
    assert [theirs for theirs, _ in ROWS] == list(RECORD["results"]), STALE


# As users run them: the page's recipes rely on JAX's usual promotion.
@pytest.mark.parametrize(("theirs", "ours"), ROWS, ids=[theirs for theirs, _ in ROWS])
@pytest.mark.filterwarnings("error")
@jax.numpy_dtype_promotion("standard")
@jax.numpy_rank_promotion("allow")
def test_recipe_gives_the_value_and_gradients_of_the_library(theirs, ours):
    assert theirs in RECORD["results"], STALE
    expected = RECORD["results"][theirs]
    inputs = {k: jnp.array(x) for k, x in (RECORD["inputs"] | expected["changed_inputs"]).items()}
    (B, T, _), (_, S) = inputs["u"].shape, inputs["s"].shape
    names = {name: getattr(gpulosses, name) for name in gpulosses.__all__ if name in ours}
    names |= {"jax": jax, "jnp": jnp, "B": B, "T": T, "S": S}

    @jax.jit
    @jax.value_and_grad
    def recipe(variables, inputs):
        return eval(ours, names | inputs | variables)

    value, gradients = recipe({name: inputs[name] for name in expected["gradients"]}, inputs)
    assert_close(value, expected["value"], 1e-5, "value")
    for name, gradient in expected["gradients"].items():
        assert_close(gradients[name], jnp.array(gradient), 1e-5, f"gradient in {name}")
