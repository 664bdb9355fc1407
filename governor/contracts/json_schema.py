"""Contracts that are JSON Schemas."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import jsonschema_rs

from governor.contracts.data import JsonView, Location, Violation
from governor.contracts.pruning import pruner
from governor.contracts.schema_model import TYPES, SchemaDocument
from governor.contracts.schema_view import has_plain_ref
from governor.errors import ProtocolError
from governor.util.error_text import COMMA_HINT, did_you_mean, quoted, shorten

# The library computes every error before it yields one, so a value larger than this gets only its first.
_LARGE_VALUE_SIZE = 10_000
_EXPECTED = {
    "const": "exactly {}",
    "enum": "one of {}",
    "format": "a string in the format {}",
    "pattern": "a string that matches {}",
    "minimum": "at least {}",
    "maximum": "at most {}",
    "exclusiveMinimum": "more than {}",
    "exclusiveMaximum": "less than {}",
    "multipleOf": "a multiple of {}",
    "minLength": "a length of at least {}",
    "maxLength": "a length of at most {}",
    "minItems": "a length of at least {}",
    "maxItems": "a length of at most {}",
    "minProperties": "a size of at least {}",
    "maxProperties": "a size of at most {}",
    "uniqueItems": "no repeated items",
    "falseSchema": "nothing here",
}
_CHECKS: dict[str, Any] = {
    **dict.fromkeys(("type", "enum", "const"), "value"),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), "number"),
    **dict.fromkeys(("pattern", "format", "minLength", "maxLength"), "text"),
    **dict.fromkeys(("minItems", "maxItems", "uniqueItems"), "list"),
}
_CONDITIONAL = {"then", "else", "dependentSchemas", "dependencies"}
_EXCLUDING_PATTERN = re.compile(r"\(\?<?!")


class SchemaCheck:
    def __init__(self, schema: dict[str, Any] | bool, *, formats: bool = True) -> None:
        try:
            self._validator = _compile(schema, formats)
        except ValueError as error:
            location, message, _ = _describe_schema_error(error)
            raise ProtocolError(f"{message} (at /{'/'.join(map(str, location))})") from None
        self.schema, self._prune = schema, pruner(schema)
        # Only a reference lets the validator follow a value to any depth, which would overflow its stack.
        self._ref_free = not re.search(r'"\$(ref|dynamicRef|recursiveRef)":', json.dumps(schema, default=str))

    def violations(self, value: object) -> Iterable[Violation]:
        try:
            if self._ref_free and self._validator.is_valid(self._prune(value)):
                return []
        except ValueError:  # It contains something that is not plain JSON data.
            pass
        data = JsonView(value)
        try:
            self._validator.validate(data.value)
        except jsonschema_rs.ValidationError as first:
            errors = [first] if data.size > _LARGE_VALUE_SIZE else self._validator.iter_errors(data.value)
            return (violation for error in errors for violation in _violations(error, data))
        return []


def find_schema_error(schema: object) -> Violation | None:
    """Return what is wrong with a JSON Schema itself and where, or None if it is valid."""
    if not isinstance(schema, dict | bool):
        return Violation((), "Expected a JSON Schema. Write a mapping, such as `{type: object}`.")
    try:
        _compile(schema)
    except ValueError as error:
        return _describe_schema_error(error)
    return None


def expects_string(schema: Any) -> bool:
    """Whether the schema explicitly accepts a string at its top level."""
    pending, seen = [schema], set()
    while pending:
        part = pending.pop()
        if not isinstance(part, dict) or id(part) in seen:
            continue
        seen.add(id(part))
        if "type" in part:
            if "string" in part["type"]:
                return True
            continue
        if not part.keys().isdisjoint(("pattern", "minLength", "maxLength", "format")):
            return True
        if any(isinstance(option, str) for option in (part.get("const"), *part.get("enum", ()))):
            return True
        pending += [option for keyword in ("anyOf", "oneOf", "allOf") for option in part.get(keyword, ())]
        if has_plain_ref(part):
            pending.append(SchemaDocument(schema).resolve_ref(part))
    return False


def _compile(schema: Any, formats: bool = True) -> jsonschema_rs.Validator:
    return jsonschema_rs.validator_for(schema, retriever=_refuse_retrieval, validate_formats=formats)


def _refuse_retrieval(uri: str) -> NoReturn:
    """Not `offline=True`, which the version that the LangGraph server needs does not have."""
    raise ValueError("Retrieval is disabled")


def _describe_schema_error(error: ValueError) -> Violation:
    if not isinstance(error, jsonschema_rs.ValidationError):
        return Violation((), f"This is not a valid JSON Schema: {shorten(str(error), 200)}.")
    location = tuple(error.instance_path)
    message = f"{shorten(error.message, 200)}."
    if "Retrieval is disabled" in error.message:
        message = f"a remote `$ref` is never fetched. Copy what it names into `$defs`. {message}"
    elif isinstance(error.instance, str) and re.fullmatch(r"-?[\d.]+,[\d,.]+", error.instance):
        message = f"{message} {COMMA_HINT}"
    elif location[-1:] == ("type",) and error.instance is None:
        message = 'a type is text. Write "null" in quotes.'
    elif location[-1:] == ("type",) and isinstance(error.instance, str):
        message = f"{quoted(error.instance)} is not a type. {did_you_mean(error.instance, TYPES)}"
    return Violation(location, f"This is not a valid JSON Schema: {message}")


def _violations(error: jsonschema_rs.ValidationError, data: JsonView) -> Iterator[Violation]:
    location: Location = tuple(error.instance_path)
    keyword, detail = error.kind.name, error.kind.value
    if keyword == "falseSchema" and error.schema_path[-1:] == ["additionalProperties"]:
        keyword, detail = "additionalProperties", data.at(location)  # how older versions report it
    if keyword == "required":
        yield Violation((*location, detail), "is required, but missing")
    elif keyword in ("additionalProperties", "unevaluatedProperties"):
        yield from (Violation((*location, name), "is not allowed; leave it out") for name in detail)
    elif len(near := _same_type_options(error)) == 1:
        yield from (violation for inner in near[0] for violation in _violations(inner, data))
    elif _CHECKS.get(keyword) == "number":
        yield Violation(location, f"expected {_expected(error)}", _checked(error, data))
    else:
        # The error's own copy of the value is ambiguous if null, since NaN becomes null too.
        is_nan = error.instance is None and isinstance(data.at(location), float)
        actual = data.describe(location, data.at(location) if is_nan else error.instance)
        yield Violation(location, f"expected {_expected(error)}, got {actual}", _checked(error, data))


def _checked(error: jsonschema_rs.ValidationError, data: JsonView) -> Any:
    """As `Violation.checks`. It is `None` for a large value, whose other errors are not known."""
    keyword = error.kind.name
    if data.size > _LARGE_VALUE_SIZE or not _CONDITIONAL.isdisjoint(error.evaluation_path):
        return None
    if keyword == "pattern" and _EXCLUDING_PATTERN.search(str(error.kind.value)):
        return None
    return "value" if _union_errors(error) and not _same_type_options(error) else _CHECKS.get(keyword)


def _union_errors(error: jsonschema_rs.ValidationError) -> list[list[jsonschema_rs.ValidationError]]:
    """The errors under each option of an anyOf or oneOf, if it was one of those and no option matches."""
    kinds = jsonschema_rs.ValidationErrorKind
    return error.kind.context if isinstance(error.kind, kinds.AnyOf | kinds.OneOfNotValid) else []


def _same_type_options(error: jsonschema_rs.ValidationError) -> list[list[jsonschema_rs.ValidationError]]:
    """The options that at least have the right type."""
    return [
        option
        for option in _union_errors(error)
        if not any(each.kind.name == "type" and each.instance_path == error.instance_path for each in option)
    ]


def _expected(error: jsonschema_rs.ValidationError) -> str:
    keyword = error.kind.name
    if keyword == "type":
        return " or ".join(error.kind.value)
    if keyword in _EXPECTED:
        return _EXPECTED[keyword].format(shorten(json.dumps(error.kind.value, default=str), 200))
    firsts = [option[0] for option in _union_errors(error) if option]
    if firsts and all(first.instance_path == error.instance_path for first in firsts):
        return " or ".join(dict.fromkeys(map(_expected, firsts)))
    if keyword == "required":
        return f"the key {quoted(error.kind.value)}"
    return f"a value that passes the schema's `{keyword}`"
