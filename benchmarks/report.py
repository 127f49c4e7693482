"""Takes runs into `benchmarks/saved`, and writes the tables and charts in `docs` from that."""

import argparse
from pathlib import Path

from benchmarks import results
from benchmarks.case import OURS, Case
from benchmarks.families import FAMILIES
from benchmarks.results import Results, Row

ROOT = Path(__file__).parents[1]
_NOTICE = "<!-- Written by `python -m benchmarks.report`. -->"
_FURTHEST, _NOISE = 8, 0.05
_HEADLINES = {
    "ISL, to train a generator of points in the plane": "isl 16384x10x1024x2 exact",
    "ISL, to train a generator of MNIST images": "isl 1000x10x100x784 exact auto",
    "ISL between two pools of samples": "pooled 4096x256x64",
    "Binary cross-entropy *": "2^27 float32 binary_cross_entropy",
    "Focal loss *": "2^27 float32 sigmoid_focal_loss",
    "Cross-entropy over 131,072 classes *": "cross-entropy 8192x131072",
    "Llama 1B's output layer and its loss *": "head 16384x2048x128256",
    "CTC, for 10 seconds of speech": "ctc 32x500x32x100",
    "CLIP, at a batch of 32,768": "CLIP 32768x768 bfloat16",
    "SimCLR's NT-Xent, at a batch of 32,768": "ntxent 32768x512 float32",
    "Energy distance, of 32,768 points in space": "energy distance 32768x3 Gaussian",
    "CRPS, of a 50-member forecast *": "crps 1048576x50",
    "Spectral norm, of a 4096 × 4096 matrix": "spectral_norm 4096x4096",
}


def saved_path(family: str, root: Path = ROOT) -> Path:
    return root / "benchmarks" / "saved" / f"{family}.json"


def load_saved(root: Path = ROOT) -> dict[str, Results]:
    paths = {family: saved_path(family, root) for family in FAMILIES}
    return {family: results.load(path) for family, path in paths.items() if path.exists()}


def take_in(run: Results, root: Path = ROOT) -> None:
    """Updates each family that the run touched, or raises an error and updates none."""
    if len(results.devices(run)) != 1 or results.has_failed(run):
        raise ValueError(
            "The report takes a run on one kind of device, in which gpulosses ran and its peers "
            f"agreed. This one failed, or its devices are {results.devices(run)}."
        )
    saved, names = load_saved(root), {row["case"] for row in run["rows"]}
    all_cases = {family: module.cases(quick=False) for family, module in FAMILIES.items()}
    updated = {
        family: _merged(cases, saved.get(family), run)
        for family, cases in all_cases.items()
        if any(case.name in names for case in cases)
    }
    for family, merged in updated.items():
        results.save(merged, saved_path(family, root))


def _merged(cases: list[Case], old: Results | None, new: Results) -> Results:
    if old and not _comparable(old, new):
        ran = {(row["case"], row["is_peer"]) for row in new["rows"]}
        needed = {(case.name, x.is_peer) for case in cases for x in case.contenders}
        if needed - ran:
            raise ValueError(
                "The saved results are from another card or other versions, so a run must replace "
                f"the whole family, with its peers. This one lacks {min(needed - ran)[0]!r}."
            )
        old = None
    rows = [*(old["rows"] if old else []), *new["rows"]]
    # A figure outranks a time-out, or a peer would drop out of the comparison.
    rows.sort(key=lambda row: "error" not in row)
    latest = {(row["case"], row["contender"]): row for row in rows}
    rows = [
        results.describe(case, contender, latest[case.name, contender.name])
        for case in cases
        for contender in case.contenders
        if (case.name, contender.name) in latest
    ]
    return new | {"versions": (old or new)["versions"] | new["versions"], "rows": rows}


def _comparable(old: Results, new: Results) -> bool:
    libraries = (old["versions"].keys() & new["versions"].keys()) - {"gpulosses", "python"}
    same_versions = all(old["versions"][name] == new["versions"][name] for name in libraries)
    return same_versions and results.devices(old) == results.devices(new)


def pages(saved: dict[str, Results]) -> dict[str, str]:
    """The text of each page, by its path in `docs`."""
    texts = {"results/summary.md": _summary(saved)}
    for name, run in saved.items():
        title = FAMILIES[name].TITLE
        section = f"[Benchmarks](../benchmarks.md#{title.lower().replace(' ', '-')})"
        texts[f"results/{name}.md"] = (
            f"# {title}: results\n\n{section} explains the cases and the columns.\n\n"
            f"![Device time of each contender, and the floor]({name}.png)\n\n{results.table(run)}"
        )
    return {path: f"{_NOTICE}\n\n{text}\n" for path, text in texts.items()}


def write(root: Path = ROOT) -> None:
    from benchmarks import charts  # Timing needs no matplotlib.

    saved, docs = load_saved(root), root / "docs"
    (docs / "results").mkdir(parents=True, exist_ok=True)
    for path, text in pages(saved).items():
        (docs / path).write_text(text, encoding="utf-8")
    for name, run in saved.items():
        charts.family(run).savefig(docs / "results" / f"{name}.png")
    races = {ours["case"]: (ours, peer) for ours, peer in _races(saved) if peer}
    headlines = {label: races[case] for label, case in _HEADLINES.items() if case in races}
    charts.speed_ups(headlines).savefig(docs / "results" / "summary.png")


def _races(saved: dict[str, Results]) -> list[tuple[Row, Row | None]]:
    """Our row in each case, and that of the fastest peer."""
    return [
        (row, results.fastest_peer(run, row["case"]))
        for run in saved.values()
        for row in run["rows"]
        if row["contender"] == OURS and "error" not in row
    ]


def _summary(saved: dict[str, Results]) -> str:
    time, races = results.time_of, _races(saved)
    ratios = [(time(ours) / time(peer), ours, peer) for ours, peer in races if peer]
    lost = sorted((race for race in ratios if race[0] > 1 + _NOISE), key=lambda race: -race[0])
    num_won = sum(1 / ratio > 1 + _NOISE for ratio, *_ in ratios)
    floored = [ours for ours, _ in races if ours["floor_us"]]
    furthest = sorted(floored, key=lambda row: -time(row) / row["floor_us"])[:_FURTHEST]
    lines = [
        "# Summary of the results\n",
        "![Speed-up over the fastest peer](summary.png)\n",
        f"Of {len(ratios)} cases with a peer, gpulosses is faster than every peer in {num_won}, "
        f"within {_NOISE:.0%} of the fastest in {len(ratios) - num_won - len(lost)}, and slower in "
        f"{len(lost)}. A peer that did not compile in time, or gave another answer, is left out.\n",
        "## Where a peer is faster\n",
        "| Case | gpulosses, µs | Fastest peer | Its µs | Our time over its |",
        "|---|--:|---|--:|--:|",
        *(
            f"| {ours['case']} | {time(ours):,.1f} | {peer['contender']} | {time(peer):,.1f} "
            f"| {ratio:.2f} |"
            for ratio, ours, peer in lost
        ),
        "\n## Furthest from the floor\n",
        "| Case | gpulosses, µs | Floor, µs | × floor |",
        "|---|--:|--:|--:|",
        *(
            f"| {row['case']} | {time(row):,.0f} | {row['floor_us']:,.1f} "
            f"| {time(row) / row['floor_us']:.0f} |"
            for row in furthest
        ),
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, metavar="RUN", help="a run's `--output`")
    try:
        for path in parser.parse_args().runs:
            take_in(results.load(path))
    except (OSError, ValueError) as error:
        parser.error(str(error))
    write()
