"""Trains generators with ISL, sliced Wasserstein and the energy distance, and scores them."""

import argparse
import dataclasses
import datetime
import json
import re
from pathlib import Path

import jax

from benchmarks.quality import report, suites
from benchmarks.quality.losses import LOSSES
from benchmarks.quality.measure import measure


def main() -> None:
    makers = {
        "line": suites.line,
        "plane": suites.plane,
        "mnist": lambda: suites.mnist(args.data),
        "tails": suites.tails,
    }
    parser = argparse.ArgumentParser("python -m benchmarks.quality", description=__doc__)
    add = parser.add_argument
    add("--suites", nargs="+", choices=list(makers), default=list(makers), help="(default: all)")
    add("--losses", type=re.compile, default="", metavar="REGEX", help="only these losses")
    add("--seeds", type=int, default=5, help="how many (default: 5)")
    add("--steps", type=int, help="at equal generator samples, in place of each suite's own")
    add("--data", type=Path, help="as for examples.mnist")
    add("--output", type=Path, default=Path("outputs/quality"), help="folder for what is saved")
    add("--show", type=Path, metavar="FILE", help="print saved results and run nothing")
    args = parser.parse_args()
    if args.show:
        for name, rows in report.load(args.show)["suites"].items():
            print(f"## {name}\n\n{report.table(rows)}\n")
        return
    losses = {name: loss for name, loss in LOSSES.items() if args.losses.search(name)}
    if not losses:
        parser.error("--losses matches none of:\n" + "\n".join(LOSSES))
    if args.seeds < 1 or (args.steps is not None and args.steps < 1):
        parser.error("--seeds and --steps must be at least 1")
    try:
        chosen = {name: makers[name]() for name in args.suites}
        args.output.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    results = {
        "quality_format": report.FORMAT_VERSION,
        "date": datetime.date.today().isoformat(),
        "device": jax.devices()[0].device_kind,
        "jax": jax.__version__,
        "suites": {},
    }
    for name, suite in chosen.items():
        setup = dataclasses.replace(suite.setup, steps=args.steps or suite.setup.steps)
        rows, pictures = measure(dataclasses.replace(suite, setup=setup), losses, args.seeds)
        results["suites"][name] = rows
        (args.output / "quality.json").write_text(json.dumps(results) + "\n", encoding="utf-8")
        print(f"## {name}\n\n{report.table(rows)}\n", flush=True)
        report.plot(name, pictures, args.output / f"quality_{name}.png")


if __name__ == "__main__":
    main()
