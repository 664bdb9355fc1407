"""A contract: the schema or type that a step's input or output must match."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import filterfalse, islice
from typing import Any

from governor.contracts.data import Violation
from governor.contracts.json_schema import SchemaCheck, expects_string
from governor.contracts.python_types import TypeCheck
from governor.contracts.schema_view import SchemaView
from governor.errors import ProtocolError
from governor.util.error_text import shorten
from governor.util.serialization import children, to_jsonable
from governor.util.threads import cached_property

_MAX_REPORTED = 5


class Contract:
    """A JSON Schema, or any type that pydantic takes. Raises ProtocolError for anything else."""

    def __init__(self, schema_or_type: Any, *, formats: bool = True) -> None:
        """Without `formats`, a schema's `format` is only an annotation."""
        if isinstance(schema_or_type, Mapping):
            schema_or_type = dict(schema_or_type)
        is_schema = isinstance(schema_or_type, dict | bool)
        self._given, self._formats = schema_or_type, formats
        self._check = SchemaCheck(schema_or_type, formats=formats) if is_schema else TypeCheck(schema_or_type)

    def __deepcopy__(self, memo: object) -> "Contract":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        is_schema = isinstance(self._check, SchemaCheck)
        return _restore, (
            json.dumps(self._given, default=to_jsonable) if is_schema else self._given,
            self._formats,
        )

    def violation(self, value: object, excused: Callable[[Violation], bool] = lambda _: False) -> str | None:
        """Return None if `value` has only `excused` faults or none, else a description that does not quote it."""
        try:
            if not (violations := self._check.violations(value)):
                return None
            found = list(islice(filterfalse(excused, violations), _MAX_REPORTED + 1))
        except Exception as error:  # A type's own validators can raise anything.
            return f"the contract could not be checked: its validator raised {type(error).__name__}"
        if not found:
            return None
        more = ["and more"] if len(found) > _MAX_REPORTED else []
        return "; ".join([*map(_format_violation, found[:_MAX_REPORTED]), *more])

    def result_violation(self, value: object) -> str | None:
        """Like `violation`, but parses JSON text first unless the contract expects a string."""
        if isinstance(value, str) and not self._expects_string:
            with suppress(ValueError, RecursionError):
                value = json.loads(value)
        return self.violation(value)

    @cached_property
    def names(self) -> frozenset[str]:
        """The names of the properties that it describes, at any depth."""
        return frozenset(property_names(self._check.schema))

    @cached_property
    def keys(self) -> frozenset[str]:
        """The names of the properties that it describes at its top level."""
        view = SchemaView(self._check.schema)
        return frozenset((*view.keys, *view.required))

    @cached_property
    def types(self) -> frozenset[str]:
        """The JSON types that it is written for, with `number` for an integer. Empty if it does not say."""
        named = {each.replace("integer", "number") for each in SchemaView(self._check.schema).types}
        return frozenset({*named, "string"} if self._expects_string else named)

    @cached_property
    def _expects_string(self) -> bool:
        return expects_string(self._check.schema)


def _restore(given: Any, formats: bool) -> Contract:
    """Copies share one contract, and so whatever is cached by it. `given` is a type, or a schema as JSON."""
    try:
        return _shared(given, formats)
    except TypeError:  # An annotation may not be hashable.
        return Contract(given)


@lru_cache(maxsize=1024)
def _shared(given: Any, formats: bool) -> Contract:
    return Contract(json.loads(given) if isinstance(given, str) else given, formats=formats)


def property_names(schema: Any) -> Iterator[str]:
    """The names of the properties that a JSON Schema describes, at any depth."""
    for keyword in ("properties", "required") if isinstance(schema, dict) else ():
        if isinstance(listed := schema.get(keyword), dict | list):
            yield from (name for name in listed if isinstance(name, str))
    for child in children(schema):
        yield from property_names(child)


def _format_violation(violation: Violation) -> str:
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:40]}" for part in violation.location)
    message = shorten(violation.message, 260)
    return f"{shorten(path.removeprefix('.'), 100)}: {message}" if path else message


@lru_cache(maxsize=1024)
def lenient_contract(schema: bytes | None, *, formats: bool = True) -> Contract | None:
    """`None` for a JSON Schema that is not valid: what worked with it unwrapped keeps working."""
    with suppress(ProtocolError):
        return Contract(json.loads(schema or b"true"), formats=formats)
    return None
