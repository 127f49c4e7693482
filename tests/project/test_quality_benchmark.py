import dataclasses
import json
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from matplotlib import image
from scipy import stats

from benchmarks.quality import losses, report, suites
from benchmarks.quality.__main__ import main

ROOT = Path(__file__).parents[2]


def test_sliced_wasserstein():
    fake, real = (
        stats.norm(1, 3).ppf((np.arange(4000) + 0.5) / 4000),
        stats.norm.ppf((np.arange(1000) + 0.5) / 1000),
    )
    ours = losses.squared_sliced_wasserstein(fake[::-1, None], real[:, None], np.ones((1, 1)))
    assert ours == pytest.approx(1**2 + (3 - 1) ** 2, rel=0.01)


@pytest.mark.slow
def test_short_run_learns_and_saves_what_it_prints(tmp_path, monkeypatch, capsys):
    line = suites.line()
    setup = dataclasses.replace(line.setup, num_fake=1000, num_judged=2000)
    monkeypatch.setattr(suites, "line", lambda: suites.Suite(setup, line.targets[:1]))
    options = ["--suites", "line", "--losses", "^pooled ISL$", "--seeds", "1", "--steps", "300"]
    monkeypatch.setattr(sys, "argv", ["quality", *options, "--output", str(tmp_path)])
    with jax.numpy_dtype_promotion("standard"):  # For optax's Adam.
        main()
    rows = report.load(tmp_path / "quality.json")["suites"]["line"]
    assert report.table(rows) in capsys.readouterr().out
    assert [row["scores"]["Kolmogorov-Smirnov distance"][0] < 0.1 for row in rows] == [True] * 3
    assert image.imread(tmp_path / "quality_line.png").std() > 0


def test_other_json_is_refused(tmp_path):
    (tmp_path / "other.json").write_text(json.dumps({"format_version": 1}))
    with pytest.raises(ValueError, match="does not hold quality results"):
        report.load(tmp_path / "other.json")


def test_manual_shows_the_saved_results():
    saved = map(report.load, ROOT.glob("benchmarks/saved/quality/*.json"))
    tables = [report.table(rows) for results in saved for rows in results["suites"].values()]
    manual = (ROOT / "docs/quality.md").read_text("utf-8")
    assert len(tables) == 6 and all(table in manual for table in tables)
