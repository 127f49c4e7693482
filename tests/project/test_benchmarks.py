import dataclasses
import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from matplotlib import image

import gpulosses
from benchmarks import (
    crps,
    ctc,
    everyday,
    isl,
    pairs,
    pooled,
    report,
    results,
    runners,
    soak,
    spectral,
    steps,
    sweep,
    threads,
    workers,
)
from benchmarks.floor import Work, floor
from tests.catalogue import NOT_LOSSES
from tests.compare import assert_close

ROOT = Path(__file__).parents[2]
CASE = isl.cases(quick=True)[0]


@pytest.mark.slow
def test_quick_run_saves_what_it_prints(tmp_path):
    path = tmp_path / "results.json"
    options = ["isl", "--quick", "--cases", "exact", "--contenders", "jit, one", "--jobs", "2"]
    command = [sys.executable, "-m", "benchmarks", *options, "--output", path]
    printed = subprocess.check_output(command, text=True, cwd=ROOT)
    saved = results.load(path)
    assert printed == results.table(saved) + "\n"
    assert saved["versions"]["jax"] == jax.__version__
    assert [row["agrees"] for row in saved["rows"]] == [True, True]


@pytest.mark.parametrize(
    "case",
    [case for family in (isl, pooled, ctc, pairs, crps) for case in family.cases(quick=True)],
    ids=lambda case: case.name,
)
@pytest.mark.slow
def test_jax_contenders_compute_the_same_loss(case):
    inputs = case.make_inputs()
    losses = [contender.loss for contender in case.contenders if contender.framework == "jax"]
    ours, *others = (jax.jit(jax.value_and_grad(loss))(*inputs) for loss in losses)
    for theirs in others:
        assert_close(theirs, ours, 1e-4 if inputs[0].itemsize > 2 else case.tolerance)


@pytest.mark.parametrize("wrong", [2.0, np.nan])
def test_disagreement_is_flagged(wrong):
    theirs, ours = [np.ones(()), np.full(3, wrong)], [np.ones(()), np.ones(3)]
    assert not results.make_row(CASE, CASE.contenders[1], {"device": "cpu"}, theirs, ours)["agrees"]


def test_crashed_yardstick_fails_the_run_and_a_crashed_peer_does_not():
    yardstick = {"case": "copy", "contender": "x + 1", "is_peer": False}
    peer = yardstick | {"contender": "torch", "is_peer": True}
    assert results.has_failed({"rows": [yardstick | {"error": "crashed"}, peer]})
    assert not results.has_failed({"rows": [yardstick, peer | {"error": "crashed"}]})


def test_rough_contender_shows_its_error():
    [case] = spectral.cases(quick=True)
    ours = [np.float64([case.truth()]), np.ones(3)]
    theirs = [0.8 * ours[0], -ours[1]]
    row = results.make_row(case, case.contenders[1], {"device": "cpu"}, theirs, ours)
    assert row["agrees"] and row["value_error"] == pytest.approx(0.2)


def test_slow_contender_is_reported():
    [outcome] = workers.run_all([(CASE, CASE.contenders[0])], jobs=1, timeout=0)
    assert outcome == ({"error": "not compiled after 0 s"}, None)


def test_every_public_loss_has_an_everyday_case():
    helpers = {"hill_estimator", "rank_density", "rank_histogram", "smooth_labels"}
    of_models = {"convolution_norm_bound", "lipschitz_bound", "operator_norm"}
    losses = set(gpulosses.__all__) - NOT_LOSSES - helpers - of_models
    assert losses <= {case.name.split()[0] for case in everyday.cases(quick=False)}


def test_threads_go_on_after_a_crash_and_the_report_takes_a_new_family(tmp_path):
    case = next(case for case in everyday.cases(quick=True) if "l2_loss" in case.name)
    full = next(case for case in everyday.cases(quick=False) if "l2_loss" in case.name)
    ours, peer = case.contenders
    broken = dataclasses.replace(peer, name="broken", loss=lambda *_: 1 / 0)
    case = dataclasses.replace(case, name=full.name)
    entries, path = [(case, x) for x in (ours, broken, peer)], tmp_path / "run.json"
    run = results.record(entries, threads.run_all(entries, jobs=2), 2, path)
    assert [row.get("agrees") for row in results.load(path)["rows"]] == [True, None, True]
    assert run["rows"][1]["error"] == "ZeroDivisionError: division by zero"
    report.take_in(run, tmp_path)
    assert full.name in report.pages(report.load_saved(tmp_path))["results/everyday.md"]


def test_training_steps_agree_and_count_the_optimisers_memory(tmp_path, usual_promotion):
    *_, case = steps.cases(quick=True)
    entries = [(case, contender) for contender in case.contenders]
    inputs = runners.copies_of(case.make_inputs())[:1]
    compiled = [runners.Runner(inputs, contender) for contender in case.contenders]
    outcomes = [(runner.measure(0), runner.outputs) for runner in compiled]
    run = results.record(entries, outcomes, 1, tmp_path / "run.json")
    assert [row["agrees"] for row in run["rows"]] == [True, True, True]
    assert all(runner.outputs[1].size > 1000 for runner in compiled)  # The gradient is compared.
    assert "Peak MiB" in results.table(run)
    # The state is donated, so it counts once.
    state_bytes = sum(x.nbytes for x in jax.tree.leaves(case.contenders[0].start()))
    for row in run["rows"]:
        assert row["peak_bytes"] - row["scratch_bytes"] == pytest.approx(state_bytes, rel=0.01)


def test_sweep_draws_for_every_function_with_back_ends():
    def labels(seed):
        return [case.name for case in sweep.cases(sweep.functions(), seed)]

    assert {label.split()[0] for label in labels(0)} == set(sweep.functions()) > {"log_cosh"}
    assert labels(0) == labels(0) and len(set(labels(0)) & set(labels(1))) == 0


def test_sweep_lists_where_the_default_is_slow(tmp_path, capsys):
    path = tmp_path / "sweep.json"
    sweep.main(["log_cosh", "--quick", "--output", str(path)])
    run = results.load(path)
    assert capsys.readouterr().out == sweep.summary(run) + "\n"
    default, xla, _ = run["rows"]

    def with_kernel(microseconds, **change):
        rows = [row | {"device_us": 100} for row in (default, xla)]
        kernel = xla | {"contender": "mosaic", "device_us": microseconds} | change
        return run | {"rows": [*rows, kernel]}

    assert sweep.summary(with_kernel(95)).endswith("than the best in 0.")
    slow = sweep.summary(with_kernel(80)).partition("than the best in 1.")[2]
    assert default["case"] in slow and slow.endswith("| 100.0 | 100.0 | 80.0 | 1.25 | 1.25 |")
    assert sweep.faults(with_kernel(80, agrees=False))
    assert sweep.faults({"rows": [{"case": "", "contender": "mosaic", "error": "KeyError"}]})


def test_floor_is_the_busiest_unit():
    assert floor(Work(4.8e6, tf32_flops=1e6), "NVIDIA H200") == (1, "memory_bytes")
    assert floor(Work(1), "NVIDIA H200") == (pytest.approx(0.7), "launches")
    assert floor(Work(1), "cpu") is None


def test_huge_cases_never_share_the_card():
    cases = [case for family in report.FAMILIES.values() for case in family.cases(quick=False)]
    entries = [(case, contender) for case in cases for contender in case.contenders]
    groups = workers._groups(entries, jobs=40)
    assert [entry for group in groups for entry in group] == entries
    assert max(len({case.name for case, _ in group if case.is_huge}) for group in groups) == 1


def test_manual_shows_the_saved_results():
    saved = report.load_saved()
    assert saved.keys() == report.FAMILIES.keys()
    for path, text in report.pages(saved).items():
        assert (ROOT / "docs" / path).read_text("utf-8") == text


def test_report_takes_in_a_run(tmp_path):
    report.saved_path("pooled", tmp_path).parent.mkdir(parents=True)
    shutil.copy(report.saved_path("pooled"), report.saved_path("pooled", tmp_path))
    before = report.load_saved(tmp_path)["pooled"]
    slower = next(row for row in before["rows"] if row["case"] == "pooled 4096x256x64")
    slower = slower | {"device_us": 999_999}

    report.take_in(before | {"rows": [slower]}, tmp_path)
    report.write(tmp_path)
    assert len(report.load_saved(tmp_path)["pooled"]["rows"]) == len(before["rows"])
    lost = (tmp_path / "docs/results/summary.md").read_text("utf-8").split("## ")[1]
    assert "| pooled 4096x256x64 | 999,999.0 |" in lost
    assert all(
        image.imread(tmp_path / f"docs/results/{x}.png").std() for x in ("pooled", "summary")
    )


def test_report_never_loses_a_figure(tmp_path):
    run = report.load_saved()["ctc"]
    report.take_in(run, tmp_path)
    ours, peer, *_ = run["rows"]
    elsewhere = [row | {"device": "Another card"} for row in run["rows"]]

    def failed(row):
        return {key: row[key] for key in ("case", "contender", "is_peer")} | {"error": "crashed"}

    for rows, reason in [
        ([row for row in elsewhere if not row["is_peer"]], "whole family"),
        ([failed(ours), peer], "failed"),
        ([ours, peer | {"agrees": False}], "failed"),
        ([ours, peer | {"device": "cpu"}], "one kind of device"),
    ]:
        with pytest.raises(ValueError, match=reason):
            report.take_in(run | {"rows": rows}, tmp_path)
    report.take_in(run | {"rows": [ours, failed(peer)]}, tmp_path)
    assert report.load_saved(tmp_path)["ctc"] == run

    report.take_in(run | {"rows": elsewhere}, tmp_path)
    assert results.devices(report.load_saved(tmp_path)["ctc"]) == ["Another card"]


def test_results_of_format_1_open_whole(tmp_path):
    """That file has no `point`, and its floors count no launch."""
    path = ROOT / "tests/data/results_of_format_1.json"
    old = results.load(path)
    assert old == json.loads(path.read_bytes()) and "| 5,294 |" in results.table(old)
    report.take_in(old, tmp_path)
    rows = report.load_saved(tmp_path)["pooled"]["rows"]
    assert [row["device_us"] for row in rows] == [row["device_us"] for row in old["rows"]]


def test_soak_tells_runs_apart():
    with jax.numpy_dtype_promotion("standard"):  # For optax's Adam.
        train = soak._trainer(*soak._objectives(64)["Binary cross-entropy"])
        first, again, longer = train(20), train(20), train(30)
    assert first.last_loss < first.first_loss and len(first.device_memory) == 10
    assert soak.table({"": [first, again]}, {"": [longer]}).endswith("| yes | no |")
