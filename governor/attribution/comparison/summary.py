"""A comparison in one line."""

from collections import Counter

from governor.records import Comparison
from governor.util.formatting import pluralize

_DIFFERENCES = {"arguments": "with other arguments", "extra": "extra", "missing": "missing"}


def summarize_writes(comparison: Comparison) -> str:
    """Such as `2 writes the same, 1 missing`."""
    counts = Counter[str | None](pair.difference for pair in comparison.calls if pair.is_write)
    differences = [f"{counts[kind]} {words}" for kind, words in _DIFFERENCES.items() if counts[kind]]
    return ", ".join([f"{pluralize(counts[None], 'write')} the same", *differences])
