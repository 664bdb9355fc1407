"""The signature of an operation, as plan validation and the planner see it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from governor.contracts.data import Violation
from governor.contracts.schema_view import SchemaView

Shape = SchemaView


@dataclass(frozen=True)
class Signature:
    description: str
    input: SchemaView
    output: SchemaView
    faults: Callable[[Mapping[str, Any]], Iterable[Violation]]
    """Validates arguments as the operation itself would."""
