"""Losses that compare vectors by angle or by distance."""

import sys
from typing import Any


def __getattr__(name: str) -> Any:
    """Old pickles look these losses up here."""
    if name in ("cosine_distance", "cosine_similarity", "ntxent", "triplet_margin_loss"):
        return getattr(sys.modules["gpulosses"], name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
