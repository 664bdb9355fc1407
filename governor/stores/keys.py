"""Names for a store's spaces and keys."""

import json

_encode = json.JSONEncoder(separators=(",", ":")).encode


def make_key(*parts: str) -> str:
    """A name that no choice of parts can make ambiguous."""
    return _encode(parts)
