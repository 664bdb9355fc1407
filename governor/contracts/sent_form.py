"""Decides when a rule may judge an argument as it was sent, in place of what the tool's validators made of it.

That is safe only where the parsed value is made from the sent one, and from nothing else that the caller chose.
"""

import functools
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

from governor.contracts.argument_view import ABSENT, ArgumentPath
from governor.contracts.arguments import Arguments, value_at
from governor.contracts.data import Violation
from governor.util.serialization import children

_SEPARATORS = re.compile(r"[\W_]+")
_MAX_DEPTH = 64
_CENTS = 100


class SentForm:
    def __init__(self, arguments: Arguments) -> None:
        self._view = arguments.view
        self._has_stray_key = False
        """A field was sent under two names, or a validator may have read a key that is no field."""
        self._is_per_field = _validates_per_field(arguments.parser.schema)
        self.data = self._by_field(arguments.sent, arguments.view.data, ())
        """What was sent, under the names of the fields."""

    def stands_for(self, sent: list[Any], parsed: list[Any]) -> bool:
        """Whether the `parsed` values of an argument can only have come from its `sent` ones."""
        return bool(sent) and not self._has_stray_key and (self._is_per_field or are_respelled(sent, parsed))

    def excuses(self, violation: Violation) -> bool:
        """For a contract that the sent arguments meet: whether they met the very check that the parsed ones fail.

        Text passes a `maximum` only because that does not apply to it, and `/tmp/../etc` passes `^/tmp/` by a trick.
        """
        path = self._view.field_path(violation.location)
        sent, parsed = value_at(self.data, path), value_at(self._view.data, path)
        if sent is ABSENT or not self.stands_for([sent], [parsed]):
            return False
        match violation.checks:
            case "number":
                return _is_number(sent) and _is_number(parsed) and (sent < 0) == (parsed < 0)
            case "text":
                return isinstance(sent, str) and _letters(sent) in _letters(parsed)
            case "list":
                return isinstance(sent, list)
        return violation.checks == "value"

    def _by_field(self, sent: Any, parsed: Any, path: ArgumentPath) -> Any:
        if isinstance(sent, list) and len(path) < _MAX_DEPTH:
            items = parsed if isinstance(parsed, list) and parsed else [ABSENT]
            return [
                self._by_field(item, items[min(at, len(items) - 1)], (*path, at))
                for at, item in enumerate(sent)
            ]
        if not (isinstance(sent, Mapping) and isinstance(parsed, dict) and len(path) < _MAX_DEPTH):
            return sent
        data = {}
        for key, item in sent.items():
            name = self._view.field_path((*path, key))[-1]
            if name in data or not (name in parsed or self._is_per_field):
                self._has_stray_key = True
            data[name] = self._by_field(item, parsed.get(name, ABSENT), (*path, name))
        return data


def are_respelled(sent: list[Any], parsed: list[Any]) -> bool:
    """Whether each parsed value is a sent one with other case, spacing or punctuation, or is its cents."""
    forms = {form for value in sent for form in (_letters(value), *_amounts(value, 1, _CENTS))}
    return all(
        Decimal(str(value)) in forms if _is_number(value) else _letters(value) in forms for value in parsed
    )


def _amounts(value: Any, *factors: int) -> Iterator[Decimal]:
    if _is_number(value) or (isinstance(value, str) and re.fullmatch(r"\d{1,30}(?:\.\d{1,30})?", value)):
        yield from (Decimal(str(value)) * factor for factor in factors)


def _letters(value: Any) -> str:
    return _SEPARATORS.sub("", str(value)).lower()


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | Decimal) and not isinstance(value, bool)


def _validates_per_field(schema: Any) -> bool:
    """Whether no validator can read one field while it makes another."""
    return isinstance(schema, type) and _has_only_field_validators(schema)


@functools.lru_cache(maxsize=256)
def _has_only_field_validators(model: type) -> bool:
    pending = [getattr(model, "__pydantic_core_schema__", None)]
    if not isinstance(pending[0], dict):  # pydantic 1, whose validators can all read the other fields
        return False
    while pending:
        if isinstance(part := pending.pop(), dict) and _reads_several_fields(part):
            return False
        pending += part if isinstance(part, tuple) else children(part)
    return True


def _reads_several_fields(schema: dict[str, Any]) -> bool:
    """`schema` is a part of pydantic's core schema."""
    match schema:
        case {"type": "with-info"} | {"post_init": str() | True} | {"custom_init": True}:
            return True
        case {"function": {"type": "no-info"}, "schema": {"type": str(inner)}}:
            return inner.startswith(("model", "dataclass", "typed-dict", "definition"))
    return False
