"""What a model is told about a tool call, which is the same in every framework."""

from collections.abc import Sequence
from typing import Any

from pydantic_core import ErrorDetails

from governor.util.serialization import maybe_parse_json

_MAX_ERRORS = 5


def mark_stale(value: Any, age_seconds: float) -> dict[str, Any]:
    """An expired cached result, with its age."""
    return {"stale": True, "age_seconds": round(age_seconds), "data": maybe_parse_json(value)}


def describe_argument_errors(errors: Sequence[ErrorDetails]) -> str:
    return "; ".join(
        f"{'.'.join(map(str, each['loc'])) or 'arguments'}: {each['msg']}" for each in errors[:_MAX_ERRORS]
    )
