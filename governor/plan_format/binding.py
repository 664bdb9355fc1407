"""Matches a step's arguments to its operation's signature: binds its inputs to parameters, and checks them."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from governor.contracts.data import Location, Violation
from governor.contracts.schema_view import ANY_VALUE, SchemaView
from governor.errors import PlanError
from governor.plan_format.references import (
    InterpolatedString,
    Reference,
    fill_template,
    references_in,
    template_leaves,
)
from governor.util.error_text import did_you_mean, quoted, shorten

_URL_FORMATS = ("uri", "uri-reference", "iri", "iri-reference")
_TYPES = ((dict, "object"), (list, "array"), (InterpolatedString, "string"))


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


def bind_inputs(
    inputs: Iterable[Reference], args: Mapping[str, Any], parameters: SchemaView | None
) -> tuple[dict[str, Any], list[str]]:
    """Return `args` plus the inputs that it does not mention, and a message for each that cannot be bound."""
    bound, problems, schema = dict(args), [], parameters or ANY_VALUE
    used = {(each.source, each.name) for each in references_in(bound)}
    unbound = [each for each in inputs if (each.source, each.name) not in used]
    # Text that was probably meant as a reference: `sales`, or `{sales}` anywhere in a string.
    texts = [leaf for leaf in template_leaves(bound) if isinstance(leaf, str)]
    literal_names = {name for text in texts for name in (text, *re.findall(r"\{([\w.]++)\}", text))}
    for each in unbound:
        name = each.parameter
        if name not in schema.keys and len(unbound) == 1:
            missing = [key for key in schema.required if key not in bound]
            candidates = missing or (list(schema.keys) if not args else [])
            name = candidates[0] if len(candidates) == 1 else name
        if name not in bound and (name in schema.keys or (schema.allows_key(name) and not args)):
            bound[name] = each
        elif each.dotted in literal_names or (name in args and not any(references_in(args[name]))):
            problems.append(
                f"`args` has a fixed value in place of the input {quoted(each)}. "
                f"Write {quoted('$' + each.dotted)}, or take it out of `input:`."
            )
        elif not args:  # With `args`, an input that has no parameter only orders the steps.
            cause = "is the second for its parameter" if name in bound else "has no parameter of its name"
            known = f"Its parameters are: {shorten(', '.join(schema.keys), 300)}." if schema.keys else ""
            hint = f"Place it with `args`. {known}" if known or not parameters else "Use an arrow for order."
            problems.append(f"The input {quoted(each)} {cause}. {hint}".strip())
    for name, value in bound.items():
        formats = schema.child(name).get_all("format") if isinstance(value, InterpolatedString) else []
        if any(each in _URL_FORMATS for each in formats):
            bound[name] = InterpolatedString(value.parts, url=True)
    return bound, problems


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
        for path, message in dict.fromkeys(each[:2] for each in self.violations):
            subject = f"the argument {quoted('.'.join(map(str, path)))}" if path else "the arguments"
            yield f"For {owner}, {subject}: {shorten(message, 260).rstrip('.')}."

    def _fill(self, part: Any, schema: SchemaView, path: Location) -> Any:
        """Fill in the known values. Any other is checked by type, and its path marked as unresolved."""
        types = tuple(name for kind, name in _TYPES if isinstance(part, kind))
        if isinstance(part, InterpolatedString) and "application/sql" in schema.get_all("contentMediaType"):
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
