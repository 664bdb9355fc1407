"""Contracts that are Python types."""

import json
import re
from collections.abc import Iterable
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails, SchemaError

from governor.contracts.data import JsonView, Violation
from governor.errors import ProtocolError
from governor.util.error_text import quoted, shorten

_CHECKS: dict[str, Any] = {
    r"\w+_type|literal_error|enum": "value",
    r"(less|greater)_than\w*|multiple_of": "number",
    r"string_\w+": "text",
    r"too_(short|long)": "list",
}
"""`Violation.checks`, by the type of pydantic's error."""


class TypeCheck:
    """Validates strictly, because the value is passed on as it is and not as pydantic would coerce it."""

    def __init__(self, annotation: Any) -> None:
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(annotation)
            self._adapter.rebuild(raise_errors=True)
        except (PydanticUserError, SchemaError, NameError, SyntaxError, TypeError) as error:
            reason = shorten(str(error).partition("\n")[0], 200)
            raise ProtocolError(
                f"{quoted(annotation)} is neither a JSON Schema nor a type that pydantic takes: {reason}"
            ) from None

    @property
    def schema(self) -> dict[str, Any] | bool:
        try:
            return self._adapter.json_schema()
        except PydanticUserError:
            return True

    def violations(self, value: object) -> Iterable[Violation]:
        try:
            self._adapter.validate_python(value, strict=True)
        except ValidationError as error:
            as_python = error
        else:
            return []
        # Strict JSON lets a dict be a model and an ISO string be a datetime, but still not "5" an int.
        data = JsonView(value)
        errors = [each for each in as_python.errors() if each["loc"] in data.opaque] if data.opaque else []
        try:
            self._adapter.validate_json(json.dumps(data.value, default=float), strict=True)
        except ValidationError as error:
            errors += [each for each in error.errors(include_url=False) if each["loc"] not in data.opaque]
        return (_to_violation(error, data) for error in errors)


def _to_violation(error: ErrorDetails, data: JsonView) -> Violation:
    location, message = error["loc"], error["msg"]
    if error["type"] == "missing":
        return Violation(location, "is required, but missing")
    if error["type"] == "union_tag_invalid":  # Its own message quotes the value.
        message = "{discriminator} should be one of {expected_tags}".format_map(error["ctx"])
    actual = data.describe(location, error["input"])
    checks = next((each for pattern, each in _CHECKS.items() if re.fullmatch(pattern, error["type"])), None)
    return Violation(location, f"{message.removeprefix('Input ')}, got {actual}", checks)
