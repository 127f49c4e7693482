import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from benchmarks import isl, pooled, results, spectral, workers
from benchmarks.floor import Work, floor
from tests.compare import assert_close

ROOT = Path(__file__).parents[1]
CASE = isl.cases(quick=True)[0]


def test_quick_run_saves_what_it_prints(tmp_path):
    path = tmp_path / "results.json"
    options = ["--quick", "--cases", "isl.*exact", "--contenders", "jit, one", "--jobs", "2"]
    command = [sys.executable, "-m", "benchmarks", *options, "--output", path]
    printed = subprocess.check_output(command, text=True, cwd=ROOT)
    saved = results.load(path)
    assert printed == results.table(saved) + "\n"
    assert saved["versions"]["jax"] == jax.__version__
    assert [row["agrees"] for row in saved["rows"]] == [True, True]


@pytest.mark.parametrize(
    "case", [*isl.cases(quick=True), *pooled.cases(quick=True)], ids=lambda case: case.name
)
def test_jax_contenders_compute_the_same_loss(case):
    inputs = case.make_inputs()
    losses = [contender.loss for contender in case.contenders if contender.framework == "jax"]
    ours, *others = (jax.jit(jax.value_and_grad(loss))(*inputs) for loss in losses)
    for theirs in others:
        assert_close(theirs, ours)


@pytest.mark.parametrize("wrong", [2.0, np.nan])
def test_disagreement_is_flagged(wrong):
    theirs, ours = [np.ones(()), np.full(3, wrong)], [np.ones(()), np.ones(3)]
    assert not results.make_row(CASE, CASE.contenders[1], {"device": "cpu"}, theirs, ours)["agrees"]


def test_rough_contender_shows_its_error():
    [case] = spectral.cases(quick=True)
    ours = [np.float64([case.truth()]), np.ones(3)]
    theirs = [0.8 * ours[0], -ours[1]]
    row = results.make_row(case, case.contenders[1], {"device": "cpu"}, theirs, ours)
    assert row["agrees"] and row["value_error"] == pytest.approx(0.2)


def test_slow_contender_is_reported():
    [outcome] = workers.run_all([(CASE, CASE.contenders[0])], jobs=1, timeout=0)
    assert outcome == ({"error": "not compiled after 0 s"}, None)


def test_floor_is_the_busiest_unit():
    assert floor(Work(4.8e6, tf32_flops=1e6), "NVIDIA H200") == (1, "memory_bytes")
    assert floor(Work(1), "cpu") is None


@pytest.mark.parametrize("path", sorted(ROOT.glob("benchmarks/saved/*.json")), ids=lambda p: p.name)
def test_manual_shows_the_saved_results(path):
    assert results.table(results.load(path)) in (ROOT / "docs/benchmarks.md").read_text("utf-8")
