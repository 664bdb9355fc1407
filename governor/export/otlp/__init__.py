"""Runs as spans in the JSON encoding of OTLP, and back."""

from governor.export.otlp.reader import read
from governor.export.otlp.writer import write

__all__ = ["read", "write"]
