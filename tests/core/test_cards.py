"""The kernels in their form for cards before Hopper, and the command that checks a card."""

import sys

import jax
import numpy as np
import pytest

from gpulosses import check
from gpulosses._core import dispatch
from gpulosses._kernel_cases import CASES
from tests import kernels
from tests.compare import assert_close, in_float64

pytestmark = pytest.mark.across_versions

PORTABLE = [case for case in CASES if case.name not in kernels.HOPPER_ONLY]


@pytest.mark.parametrize("case", PORTABLE, ids=lambda case: case.name)
def test_forms_without_tma_against_float64(case, mosaic, monkeypatch):
    # One block then loops for long enough to refill its pipeline.
    monkeypatch.setattr("gpulosses._isl.kernels.narrow._BLOCKS", 1)
    inputs = case.inputs(quick=not kernels.ON_HOPPER)
    with kernels.compiled_for(kernels.A100):
        ours = jax.jit(case.step(mosaic))(*inputs)
    assert_close(ours, in_float64(case.step("xla"), *inputs), case.tolerance)


@kernels.on_gpu
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_inputs_may_be_slices_at_any_offset(case):
    inputs = case.inputs(quick=True)
    longer = [np.concatenate([x[:1], x]) for x in inputs]
    ours = jax.jit(lambda *arrays: case.step("mosaic")(*(x[1:] for x in arrays)))(*longer)
    assert_close(ours, in_float64(case.step("xla"), *inputs), case.tolerance)


@pytest.fixture
def run_check(monkeypatch, capsys):
    monkeypatch.setattr(check, "_REPEATS", 1)
    monkeypatch.setattr(check, "_CALLS", 1)

    def run(*cases, flags=()):
        monkeypatch.setattr(sys, "argv", ["check", "--quick", *flags])
        monkeypatch.setattr(check, "CASES", cases)
        try:
            check._main()
        except SystemExit as failure:
            return capsys.readouterr().out.splitlines()[2:], str(failure)
        return capsys.readouterr().out.splitlines()[2:], None

    return run


def test_check_tells_right_from_wrong(mosaic, run_check):
    def spoiled(spoil):
        def loss(*args, implementation):
            value = CASES[0].loss(*args, implementation=implementation)
            return spoil(value) if implementation == "mosaic" else value

        return CASES[0]._replace(loss=loss)

    [row], failure = run_check(CASES[0])
    difference, *times, result = row.split()[-4:]
    assert failure is None and result == "ok" and float(difference) < 1e-5
    assert all(float(time.replace(",", "")) > 0 for time in times)
    faults = lambda x: 1.001 * x, lambda x: x + float("nan"), lambda x: x.missing
    rows, failure = run_check(*map(spoiled, faults))
    assert [row.split()[-1] for row in rows] == ["WRONG", "WRONG", "CRASHED"]
    assert "failed" in failure


def test_check_shares_the_inputs_among_devices(kernel_support, run_check):
    with kernels.replaced_by_references() as shapes:
        [row], failure = run_check(CASES[0], flags=["--sharded"])
    assert failure is None and row.endswith("ok") and shapes == [(7001 // jax.device_count(),)]


def test_check_fails_where_no_kernel_runs(run_check):
    with jax.default_device(jax.devices("cpu")[0]):
        rows, failure = run_check(CASES[0])
    assert (dispatch.jax_obstacle() or "No kernel can run") in failure
    assert all("skipped: the kernels need an NVIDIA GPU" in row for row in rows)
