"""A program written against a release keeps working, with the same results."""

import numpy as np
import pytest

import gpulosses
from tests import released
from tests.compare import assert_close

pytestmark = pytest.mark.across_versions

RECORD = released.load()


def test_everything_public_is_recorded():
    results = {f"results of {name}" for name in gpulosses.__all__ if name.islower()}
    recorded = {key for key in RECORD if "nnx" in released.MODULES or " nnx." not in key}
    assert recorded == results | {f"signature of {name}" for name in released.signatures()}


def test_signatures_only_gain_optional_keywords():
    for name, parameters in released.signatures().items():
        old = RECORD[f"signature of {name}"]
        assert [parameter for parameter in parameters if parameter in old] == old, name
        new = [parameter for parameter in parameters if parameter not in old]
        assert all(kind == "KEYWORD_ONLY" and default for _, kind, default in new), name


@pytest.mark.filterwarnings("ignore:optax has deprecated")
@pytest.mark.parametrize("name", released.CALLS)
def test_values_and_gradients_are_unchanged(name):
    for ours, recorded in zip(released.results(name), RECORD[f"results of {name}"], strict=True):
        assert_close(list(map(np.array, ours)), list(map(np.array, recorded)), 2e-5)
