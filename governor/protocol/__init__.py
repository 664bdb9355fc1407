"""The protocol file: its model, and a loader whose errors give the line and a fix."""

from governor.protocol.lint import warnings_for
from governor.protocol.loader import load, parse
from governor.protocol.model import Protocol
from governor.protocol.schema import json_schema

__all__ = ["Protocol", "json_schema", "load", "parse", "warnings_for"]
