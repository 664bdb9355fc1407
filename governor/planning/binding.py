"""Checks before a run whether a step's arguments can match its operation's signature."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from governor.contracts.data import Location, Violation
from governor.contracts.schema_view import SchemaView
from governor.errors import PlanError
from governor.plan_format.references import Reference, Splice, fill_template, references_in
from governor.planning.shapes import Signature
from governor.util.messages import did_you_mean, quoted, shorten

_TYPES = ((dict, "object"), (list, "array"), (Splice, "string"))


class ValueNotAvailable(Exception):
    """The value is not known until the plan runs."""


class ArgumentChecker:
    """Checks each reference by its value, or by its schema if `value_of` raises `ValueNotAvailable`."""

    def __init__(
        self, value_of: Callable[[Reference], Any], schema_of: Callable[[Reference], SchemaView]
    ) -> None:
        self.value_of, self.schema_of = value_of, schema_of

    def errors(self, args: Mapping[str, Any], signature: Signature, owner: str) -> Iterator[str]:
        schema, self._unresolved = signature.input, set[Location]()
        self._violations: list[Violation] = []
        unknown = [name for name in args if not schema.allows_key(name)]
        for count, name in enumerate(unknown):
            hint = "" if count > 2 else did_you_mean(name, schema.keys) if schema.keys else "It takes none."
            yield f"{owner} has no parameter {quoted(name)}. {hint}".strip()
        known = self._substitute(
            {name: value for name, value in args.items() if schema.allows_key(name)}, schema, ()
        )
        ancestors = {location[:length] for location in self._unresolved for length in range(len(location))}
        for violation in signature.faults(known):
            location = violation.location
            inside = any(location[:length] in self._unresolved for length in range(len(location) + 1))
            if not inside and location not in ancestors:
                self._violations.append(violation)
        for location, message in dict.fromkeys(self._violations):
            subject = f"the argument {quoted('.'.join(map(str, location)))}" if location else "the arguments"
            yield f"For {owner}, {subject}: {shorten(message, 260).rstrip('.')}."

    def _substitute(self, part: Any, expected: SchemaView, location: Location) -> Any:
        """Fill in the known values. Any other is checked by type, and its location marked as unresolved."""
        if isinstance(part, Splice) and "application/sql" in expected.values_of("contentMediaType"):
            self._violations.append(
                Violation(location, "a value is never spliced into SQL. Pass it as a bound parameter")
            )
        if (
            isinstance(part, dict | list)
            and not expected.accepts_any(_json_types(part))
            and any(references_in(part))
        ):
            self._report_type_mismatch(_json_types(part), "it", expected, location)
            return None
        if isinstance(part, dict):
            return {
                key: self._substitute(item, expected.child(key), (*location, key))
                for key, item in part.items()
            }
        if isinstance(part, list):
            return [
                self._substitute(item, expected.child("0"), (*location, index))
                for index, item in enumerate(part)
            ]
        try:
            return fill_template(part, self.value_of)
        except ValueNotAvailable:
            self._unresolved.add(location)
        except PlanError as error:
            self._unresolved.add(location)
            self._violations.append(Violation(location, str(error)))
        types = self.schema_of(part).types if isinstance(part, Reference) else _json_types(part)
        # pydantic may still coerce text to a number or a boolean.
        coercible = "string" in types and expected.accepts_any(("number", "boolean"))
        if not expected.accepts_any(types) and not (coercible and isinstance(part, Splice)):
            self._report_type_mismatch(
                types, quoted(part) if isinstance(part, Reference) else "it", expected, location
            )
        return None

    def _report_type_mismatch(
        self, types: Iterable[str], subject: str, expected: SchemaView, location: Location
    ) -> None:
        self._unresolved.add(location)
        self._violations.append(
            Violation(
                location, f"expected {' or '.join(expected.types)}, but {subject} is {' or '.join(types)}"
            )
        )


def _json_types(part: Any) -> tuple[str, ...]:
    return tuple(name for kind, name in _TYPES if isinstance(part, kind))
