"""The report's charts."""

import collections
import itertools
import math
from typing import Any

from matplotlib import ticker
from matplotlib.figure import Figure

from benchmarks.case import OURS
from benchmarks.results import Results, Row, time_of

_BLUE, _GREY = "#1f5fbf", "#777777"
_OTHER_COLOURS = [
    "#e07b00",
    "#2a9d55",
    "#c0392b",
    "#8e5bb5",
    "#8c6239",
    "#d45fa5",
    "#17a2a8",
    "#b5a800",
]


def family(run: Results) -> Figure:
    """Time against size for each series, or one line a case if there is no series."""
    rows = [row for row in run["rows"] if "error" not in row and row.get("agrees", True)]
    series = _grouped([row for row in rows if row.get("point")], lambda row: row["point"][0])
    if not series:
        return _case_by_case(rows)
    colours = _colours(rows)
    height, width = math.ceil(len(series) / 3), min(len(series), 3)
    figure = Figure((5.5 * width, 4.8 * height), layout="constrained")
    for index, (title, points) in enumerate(series.items(), start=1):
        axes = figure.add_subplot(height, width, index)
        points = sorted(points, key=lambda row: row["point"][2])
        for label, line, style in _lines(points, colours):
            axes.loglog(
                [row["point"][2] for row, _ in line], [y for _, y in line], label=label, **style
            )
        axes.set(title=title, xlabel=points[0]["point"][1], ylabel="µs for value and gradient")
        axes.grid(alpha=0.2)
        axes.legend(fontsize=8)
    return figure


def _case_by_case(rows: list[Row]) -> Figure:
    figure = Figure((8, 1.2 + 0.25 * len({row["case"] for row in rows})), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="Device µs a call")
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 3)))
    axes.xaxis.set_major_formatter("{x:,g}")
    axes.xaxis.set_minor_formatter("")
    axes.yaxis.update_units([row["case"] for row in rows])  # Fixes the order of the cases.
    for label, line, style in _lines(rows, _colours(rows)):
        style |= {"linestyle": "--" if label == "floor" else "none"}
        axes.plot([x for _, x in line], [row["case"] for row, _ in line], label=label, **style)
    axes.invert_yaxis()
    axes.grid(alpha=0.2)
    figure.legend(loc="outside upper center", ncols=4, fontsize=8)
    return figure


def _colours(rows: list[Row]) -> dict[str, str]:
    charted = [row for row in rows if row.get("point")] or rows
    others = dict.fromkeys(row["contender"] for row in charted if row["contender"] != OURS)
    return {OURS: _BLUE, **dict(zip(others, itertools.cycle(_OTHER_COLOURS), strict=False))}


def _lines(
    rows: list[Row], colours: dict[str, str]
) -> list[tuple[str, list[tuple[Row, float]], dict[str, Any]]]:
    lines = []
    for name, own in _grouped(rows, lambda row: row["contender"]).items():
        style = {"color": colours[name], "marker": "o", "linewidth": 2.5 if name == OURS else 1.2}
        style["linestyle"] = "-" if name == OURS or own[0]["is_peer"] else ":"
        lines.append((name, [(row, time_of(row)) for row in own], style))
    floors = {row["case"]: (row, row["floor_us"]) for row in rows if row["floor_us"]}
    if floors:
        lines.append(("floor", list(floors.values()), {"color": "black", "linestyle": "--"}))
    return lines


def speed_ups(races: dict[str, tuple[Row, Row]]) -> Figure:
    """Each label has our row and the fastest peer's."""
    figure = Figure((9, 1.3 + 0.28 * len(races)), layout="constrained")
    cards = " or ".join(sorted({ours["device"] for ours, _ in races.values()}))
    notes = (
        "Times as fast as the best alternative, with the gradient",
        cards,
        '* with reduction="mean"',
    )
    axes = figure.add_subplot(xscale="log", xlabel="\n".join(notes))
    ratios = [time_of(peer) / time_of(ours) for ours, peer in races.values()]
    colours = [_BLUE if x >= 1 else _GREY for x in ratios]
    bars = axes.barh(list(races), [x - 1 for x in ratios], left=1, color=colours)
    peers = (_library_of(peer["contender"]) for _, peer in races.values())
    labels = [f"{ratio:.1f}× ({peer})" for ratio, peer in zip(ratios, peers, strict=True)]
    axes.bar_label(bars, labels, padding=4, bbox={"color": "white", "pad": 0})
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set_xlim(0.9 * min([1, *ratios]), 8 * max(ratios, default=1))
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def _library_of(peer: str) -> str:
    """A peer's name also has its method, which only the benchmarks' page explains."""
    if peer.startswith("torch"):
        return "compiled PyTorch" if "compile" in peer else "PyTorch"
    return next((x for x in ("Liger", "optax") if x in peer), "plain JAX")


def _grouped(rows: list[Row], key: Any) -> dict[str, list[Row]]:
    groups = collections.defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups
