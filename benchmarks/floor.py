"""The least time in which a card could do a case's work."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Work:
    """Amounts for each unit of the chip, or for a card the amounts per second."""

    memory_bytes: float
    float32_instructions: float = 0
    special_functions: float = 0
    tf32_flops: float = 0
    launches: float = 1


# 132 multiprocessors at 1.98 GHz, each with 128 float32 lanes and 16 special-function units.
# The shortest kernel in any saved profile takes 0.7 µs.
_H100 = Work(3.35e12, 132 * 128 * 1.98e9, 132 * 16 * 1.98e9, 495e12, 1 / 0.7e-6)
_PEAK_RATES = {
    "NVIDIA H100 80GB HBM3": _H100,
    "NVIDIA H200": dataclasses.replace(_H100, memory_bytes=4.8e12),
}


def floor(work: Work, card: str) -> tuple[float, str] | None:
    """Microseconds on the busiest unit at its peak rate, and that unit. None for other cards."""
    if card not in _PEAK_RATES:
        return None
    rates = dataclasses.asdict(_PEAK_RATES[card])
    return max((1e6 * getattr(work, unit) / rate, unit) for unit, rate in rates.items())
