"""Runs as spans in the JSON encoding of OTLP, and back."""

from governor.export.otlp.reading import read
from governor.export.otlp.writing import write

__all__ = ["read", "write"]
