"""The families of cases. Each has one file of saved results, and one page of the report."""

from benchmarks import (
    cross_entropy,
    crps,
    ctc,
    elementwise,
    everyday,
    heads,
    isl,
    pairs,
    pooled,
    small,
    spectral,
    steps,
)

FAMILIES = {
    "isl": isl,
    "pooled": pooled,
    "elementwise": elementwise,
    "cross_entropy": cross_entropy,
    "heads": heads,
    "ctc": ctc,
    "pairs": pairs,
    "crps": crps,
    "spectral": spectral,
    "small": small,
    "everyday": everyday,
    "steps": steps,
}
