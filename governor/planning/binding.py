"""Checks before a run whether a step's arguments can match its operation's signature."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from governor.contracts.data import Location, Violation
from governor.contracts.schema_view import SchemaView
from governor.errors import PlanError
from governor.plan_format.references import Reference, Splice, fill_template, references_in
from governor.util.messages import did_you_mean, quoted, shorten

_TYPES = ((dict, "object"), (list, "array"), (Splice, "string"))


@dataclass(frozen=True)
class Signature:
    """An operation, as validation and the planner see it."""

    description: str
    input: SchemaView
    output: SchemaView
    violations: Callable[[Mapping[str, Any]], Iterable[Violation]]
    """Validates arguments as the operation itself would."""


class ValueNotAvailable(Exception):
    """The value is not known until the plan runs."""


@dataclass
class ArgumentChecker:
    """Checks one step's arguments: a reference by its value if that is known, else by its schema."""

    value_of: Callable[[Reference], Any]
    schema_of: Callable[[Reference], SchemaView]
    unresolved: set[Location] = field(default_factory=set)
    violations: list[Violation] = field(default_factory=list)

    def errors(self, args: Mapping[str, Any], signature: Signature, owner: str) -> Iterator[str]:
        schema = signature.input
        self.unresolved, self.violations = set(), []
        accepted = {name: value for name, value in args.items() if schema.allows_key(name)}
        for count, name in enumerate(name for name in args if name not in accepted):
            hint = "" if count > 2 else did_you_mean(name, schema.keys) if schema.keys else "It takes none."
            yield f"{owner} has no parameter {quoted(name)}. {hint}".strip()
        known = self._fill(accepted, schema, ())
        # A violation at, above or below an unresolved value may be due to its placeholder.
        ancestors = {path[:length] for path in self.unresolved for length in range(len(path))}
        for violation in signature.violations(known):
            path = violation.location
            inside = any(path[:length] in self.unresolved for length in range(len(path) + 1))
            if not inside and path not in ancestors:
                self.violations.append(violation)
        for path, message in dict.fromkeys(self.violations):
            subject = f"the argument {quoted('.'.join(map(str, path)))}" if path else "the arguments"
            yield f"For {owner}, {subject}: {shorten(message, 260).rstrip('.')}."

    def _fill(self, part: Any, schema: SchemaView, path: Location) -> Any:
        """Fill in the known values. Any other is checked by type, and its path marked as unresolved."""
        types = tuple(name for kind, name in _TYPES if isinstance(part, kind))
        if isinstance(part, Splice) and "application/sql" in schema.get_all("contentMediaType"):
            message = "a value is never spliced into SQL. Pass it as a bound parameter"
            self.violations.append(Violation(path, message))
        if isinstance(part, dict | list) and not schema.accepts_any(types) and any(references_in(part)):
            self._report_type(types, "it", schema, path)
            return None
        if isinstance(part, dict):
            return {key: self._fill(item, schema.child(key), (*path, key)) for key, item in part.items()}
        if isinstance(part, list):
            return [self._fill(item, schema.child("0"), (*path, index)) for index, item in enumerate(part)]
        try:
            return fill_template(part, self.value_of)
        except ValueNotAvailable:
            pass
        except PlanError as error:
            self.violations.append(Violation(path, str(error)))
        self.unresolved.add(path)
        if isinstance(part, Reference):
            if not schema.accepts_any(types := self.schema_of(part).types):
                self._report_type(types, quoted(part), schema, path)
        elif not schema.accepts_any(("string", "number", "boolean")):  # pydantic may coerce the text.
            self._report_type(types, "it", schema, path)
        return None

    def _report_type(self, types: Iterable[str], subject: str, schema: SchemaView, path: Location) -> None:
        message = f"expected {' or '.join(schema.types)}, but {subject} is {' or '.join(types)}"
        self.violations.append(Violation(path, message))
        self.unresolved.add(path)
