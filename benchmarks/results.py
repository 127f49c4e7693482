"""Saved results: how they are put together, read back and shown."""

import datetime
import importlib.metadata
import json
import platform
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.case import Case, Contender, Entry, Outcome
from benchmarks.floor import floor

FORMAT_VERSION = 1
Results = Row = dict[str, Any]

_PACKAGES = {"gpulosses", "jax", "jaxlib", "liger_kernel", "optax", "torch", "triton"}
# Figures that only some families have, with their titles and formats.
_EXTRA_COLUMNS = {
    "value_error": ("Error", lambda error: f"{error:.0e}"),
    "peak_bytes": ("Peak MiB", lambda size: f"{size / 2**20:,.1f}"),
}


def new_results(jobs: int) -> Results:
    installed = {dist.name: dist.version for dist in importlib.metadata.distributions()}
    versions = {name: installed[name] for name in sorted(_PACKAGES & installed.keys())}
    return {
        "format_version": FORMAT_VERSION,
        "date": datetime.date.today().isoformat(),
        "versions": {"python": platform.python_version(), **versions},
        "compile_jobs": jobs,
        "rows": [],
    }


def record(entries: list[Entry], outcomes: Iterable[Outcome], jobs: int, path: Path) -> Results:
    """Saves after each outcome, so that a run which is cut short keeps what it measured."""
    run, ours = new_results(jobs), None
    for (case, contender), (figures, outputs) in zip(entries, outcomes, strict=True):
        if contender is case.contenders[0]:
            ours = outputs
        row = make_row(case, contender, figures, outputs, ours)
        run["rows"].append(row)
        save(run, path)
        print(f"{case.name}, {contender.name}: {row.get('error', 'done')}", file=sys.stderr)
    return run


def make_row(
    case: Case, contender: Contender, figures: dict[str, Any], outputs: Any, our_outputs: Any
) -> Row:
    row = {"case": case.name, "contender": contender.name, **figures}
    if outputs is not None and our_outputs is not None:
        pairs = zip(outputs, our_outputs, strict=True)
        errors = [np.linalg.norm(theirs - ours) / np.linalg.norm(ours) for theirs, ours in pairs]
        row["difference"] = float(np.max(errors))
    if outputs is not None and case.truth:
        row["value_error"] = abs(float(outputs[0][0]) / case.truth() - 1)
    return describe(case, contender, row)


def describe(case: Case, contender: Contender, row: Row) -> Row:
    """Adds what follows from the case, and is not measured."""
    row = row | {"is_peer": contender.is_peer}
    if "error" in row:
        return row
    if "difference" in row:
        row = row | {"agrees": contender.is_rough or row["difference"] <= case.tolerance}
    floor_us, floor_unit = (case.work and floor(case.work, row["device"])) or (None, None)
    return row | {"floor_us": floor_us, "floor_unit": floor_unit, "point": case.point}


def devices(results: Results) -> list[str]:
    return sorted({row["device"] for row in results["rows"] if "device" in row})


def has_failed(results: Results) -> bool:
    """Whether gpulosses or a yardstick crashed, or a contender that should agree did not."""
    rows = results["rows"]
    first_of_case = {row["case"]: row for row in reversed(rows)}.values()
    crashed = any("error" in row and not row["is_peer"] for row in first_of_case)
    return crashed or not all(row.get("agrees", True) for row in rows)


def time_of(row: Row) -> float:
    """Device time, or wall time where there is no GPU."""
    return row["device_us"] or row["wall_us"]


def fastest_peer(results: Results, case: str) -> Row | None:
    peers = [r for r in results["rows"] if r["case"] == case and r["is_peer"] and r.get("agrees")]
    return min(peers, key=time_of, default=None)


def save(results: Results, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")


def load(path: Path) -> Results:
    results = json.loads(path.read_bytes())
    if not isinstance(results, dict) or results.get("format_version") != FORMAT_VERSION:
        raise ValueError(f"{path} does not hold benchmark results of format {FORMAT_VERSION}.")
    return results


def table(results: Results) -> str:
    """In Markdown."""
    rows = results["rows"]
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    extras = {key: x for key, x in _EXTRA_COLUMNS.items() if any(key in row for row in rows)}
    lines = [
        f"{', '.join(devices(results))}; {versions}; {results['date']}",
        "",
        "| Case | Contender | Device µs | Wall µs | Scratch MiB | Compile s | × floor "
        "| Difference | Speed-up |" + "".join(f" {title} |" for title, _ in extras.values()),
        "|---|---|--:|--:|--:|--:|--:|--:|--:|" + "--:|" * len(extras),
    ]
    for row in rows:
        peer = fastest_peer(results, row["case"])
        cells = [row["error"], *[""] * 6] if "error" in row else _cells(row, peer)
        cells += [show(row[key]) if key in row else "" for key, (_, show) in extras.items()]
        lines.append("| " + " | ".join([row["case"], row["contender"], *cells]) + " |")
    return "\n".join(lines)


def _cells(row: Row, peer: Row | None) -> list[str]:
    def show(value: float | None, style: str) -> str:
        return "" if value is None else format(value, style)

    return [
        show(row["device_us"], ",.0f"),
        show(row["wall_us"], ",.0f"),
        show(row["scratch_bytes"] and row["scratch_bytes"] / 2**20, ",.1f"),
        show(row["compile_s"], ".1f"),
        show(time_of(row) / row["floor_us"] if row["floor_us"] else None, ".1f"),
        show(row.get("difference") or None, ".0e") + ("" if row.get("agrees", True) else " (!)"),
        f"{time_of(peer) / time_of(row):.1f}" if peer and not row["is_peer"] else "",
    ]
