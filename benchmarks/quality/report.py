"""Tables and pictures of the results."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.quality.measure import EQUAL_SAMPLES, EQUAL_TIME, TRAINING_SET, Pictures, Row

FORMAT_VERSION = 1
Results = dict[str, Any]


def load(path: Path) -> Results:
    results = json.loads(path.read_bytes())
    if not isinstance(results, dict) or results.get("quality_format") != FORMAT_VERSION:
        raise ValueError(f"{path} does not hold quality results of format {FORMAT_VERSION}.")
    return results


def table(rows: list[Row]) -> str:
    """Markdown. A cell has the median at equal generator samples, and then at equal time."""
    losses = list(dict.fromkeys(row["loss"] for row in rows))
    found = {(row["loss"], row["target"], row.get("protocol")): row for row in rows}

    def cell(loss: str, target: str, score: str) -> str:
        protocols = [None] if loss == TRAINING_SET else [EQUAL_SAMPLES, EQUAL_TIME]
        medians = [np.median(found[loss, target, name]["scores"][score]) for name in protocols]
        return " / ".join(f"{float(f'{x:.3g}'):,g}" for x in medians)

    lines = [["Target", *losses], ["---", *["--:"] * len(losses)]]
    references = [row for row in rows if row["loss"] == TRAINING_SET]
    for score in dict.fromkeys(score for row in references for score in row["scores"]):
        lines.append([f"**{score}**", *[""] * len(losses)])
        for target in (row["target"] for row in references if score in row["scores"]):
            lines.append([target, *(cell(loss, target, score) for loss in losses)])
    timed = [found[loss, rows[0]["target"], EQUAL_TIME] for loss in losses[1:]]
    lines.append(["**µs a step**", "", *(f"{row['step_us']:,.0f}" for row in timed)])
    lines.append(["**steps at equal time**", "", *(f"{row['steps']:,}" for row in timed)])
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def plot(suite: str, pictures: Pictures, path: Path) -> None:
    """A column for each loss, and a row for each target."""
    data = pictures[TRAINING_SET]
    height = {"line": 1.0, "tails": 1.5}.get(suite, 1.9)
    figure = Figure(figsize=(1.9 * len(pictures), 0.4 + height * len(data)), layout="constrained")
    grid = figure.subplots(len(data), len(pictures), sharex="row", sharey="row", squeeze=False)
    draw = {"line": _histogram, "tails": _survival, "plane": _scatter, "mnist": _digits}[suite]
    for row, target in zip(grid, data, strict=True):
        row[0].set_ylabel(target.replace(", ", "\n"), fontsize=8)
        for axes, samples in zip(row, pictures.values(), strict=True):
            draw(axes, samples[target], data[target])
            axes.tick_params(labelsize=6)
    for axes, loss in zip(grid[0], pictures, strict=True):
        axes.set_title(loss, fontsize=9)
    figure.savefig(path, dpi=90)


def _histogram(axes: Any, samples: np.ndarray, data: np.ndarray) -> None:
    low, high = np.quantile(data, [0.03, 0.97])
    edges = np.linspace(low - (high - low) / 4, high + (high - low) / 4, 50)
    heights = [np.histogram(x, edges)[0] / len(x) for x in (data, samples)]
    axes.stairs(heights[0], edges, fill=True, color="0.85")
    axes.stairs(heights[1], edges)
    axes.set(ylim=(0, 1.4 * heights[0].max()), yticks=[])


def _survival(axes: Any, samples: np.ndarray, data: np.ndarray) -> None:
    """The share of samples above each value."""
    shares = np.geomspace(0.3, 2e-4, 50)
    truth = np.quantile(data, 1 - shares)
    axes.loglog(truth, shares, color="0.8", linewidth=4)
    axes.loglog(np.quantile(samples, 1 - shares), shares)
    axes.set_xlim(truth[0], 3 * truth[-1])
    axes.minorticks_off()


def _scatter(axes: Any, samples: np.ndarray, data: np.ndarray) -> None:
    axes.scatter(*samples[:4000].T, s=1, linewidths=0)
    xlim, ylim = zip(data.min(axis=0) - 0.2, data.max(axis=0) + 0.2, strict=True)
    axes.set(xlim=xlim, ylim=ylim, xticks=[], yticks=[])


def _digits(axes: Any, samples: np.ndarray, _: np.ndarray) -> None:
    sheet = samples[:25].reshape(5, 5, 28, 28).swapaxes(1, 2).reshape(140, 140)
    axes.imshow(sheet, cmap="gray", vmin=0, vmax=1)
    axes.set(xticks=[], yticks=[])
