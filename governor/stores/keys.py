"""Names for a store's spaces and keys."""

import json


def make_key(*parts: str) -> str:
    """A name that no choice of parts can make ambiguous."""
    return json.dumps(parts, separators=(",", ":"))
