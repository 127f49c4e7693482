"""Times value and gradient of each loss beside its peers, and checks that they agree."""

import argparse
import importlib.util
import re
import sys
from pathlib import Path

from benchmarks import cross_entropy, elementwise, isl, pooled, results, small, spectral, workers

FAMILIES = (isl, pooled, elementwise, small, spectral, cross_entropy)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--quick", action="store_true", help="small cases, for a CPU")
    add("--cases", type=re.compile, default="", metavar="REGEX", help="only these cases")
    add("--contenders", type=re.compile, default="", metavar="REGEX", help="only these, and ours")
    add("--jobs", type=int, default=1, help="contenders to compile at once (default: 1)")
    add("--timeout", type=float, default=120, help="seconds for one to compile (default: 120)")
    add("--output", type=Path, default=Path("outputs/benchmarks.json"), help="where to save")
    add("--show", type=Path, metavar="FILE", help="print saved results and run nothing")
    args = parser.parse_args()
    if args.show:
        print(results.table(results.load(args.show)))
        return
    if args.jobs < 1:
        parser.error("--jobs must be at least 1")

    cases = [case for family in FAMILIES for case in family.cases(args.quick)]
    entries = [
        (case, contender)
        for case in cases
        for contender in case.contenders
        if args.cases.search(case.name)
        and (contender is case.contenders[0] or args.contenders.search(contender.name))
        and importlib.util.find_spec(contender.library or contender.framework)
    ]
    if not entries:
        parser.error("--cases matches none of:\n" + "\n".join(case.name for case in cases))

    saved, ours, failed = results.new_results(args.jobs), None, False
    outcomes = workers.run_all(entries, args.jobs, args.timeout)
    for (case, contender), (figures, outputs) in zip(entries, outcomes, strict=True):
        if contender is case.contenders[0]:
            ours = outputs
        row = results.make_row(case, contender, figures, outputs, ours)
        failed |= ours is None or not row.get("agrees", True)
        saved["rows"].append(row)
        results.save(saved, args.output)
        print(f"{case.name}, {contender.name}: {row.get('error', 'done')}", file=sys.stderr)
    print(results.table(saved))
    if failed:
        sys.exit("gpulosses failed on a case, or a contender marked (!) disagrees with it.")


if __name__ == "__main__":
    main()
