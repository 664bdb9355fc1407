"""Which parameter each input goes to, and whether a step's arguments can fit its operation."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from governor.contracts.data import Location, Violation
from governor.errors import PlanError
from governor.plan_format.references import Reference, Splice, filled, references_in
from governor.planning.shapes import Shape, Signature
from governor.util.messages import did_you_mean, quoted, shorten

_URLS = ("uri", "uri-reference", "iri", "iri-reference")
_TYPES = ((dict, "object"), (list, "array"), (Splice, "string"))


def bind(
    inputs: Iterable[Reference], args: Mapping[str, Any], signature: Signature | None
) -> tuple[dict[str, Any], list[str]]:
    """The step's arguments, with the inputs that `args` does not place, and what cannot be placed."""
    bound, problems = dict(args), []
    used = {(each.source, each.name) for each in references_in(bound)}
    loose = [each for each in inputs if (each.source, each.name) not in used]
    takes, spelt = signature.input if signature else Shape(True), set(_names_in(bound))
    for each in loose:
        name = each.parameter
        if name not in takes.keys and len(loose) == 1:
            missing = [key for key in takes.required if key not in bound]
            only = missing or (list(takes.keys) if not args else [])
            name = only[0] if len(only) == 1 else name
        if name not in bound and (name in takes.keys or (takes.has(name) and not args)):
            bound[name] = each
        elif each.dotted in spelt or (name in args and not any(references_in(args[name]))):
            problems.append(
                f"`args` has a fixed value in place of the input {quoted(each)}. "
                f"Write {quoted('$' + each.dotted)}, or take it out of `input:`."
            )
        elif not args:  # Beside `args`, an input that has no place only orders the steps.
            cause = "is the second for its parameter" if name in bound else "has no parameter of its name"
            places = f"Its parameters are: {shorten(', '.join(takes.keys), 300)}." if takes.keys else ""
            mend = f"Place it with `args`. {places}" if places or not signature else "Use an arrow for order."
            problems.append(f"The input {quoted(each)} {cause}. {mend}".strip())
    for name, value in bound.items():
        if isinstance(value, Splice) and any(kind in _URLS for kind in takes.part(name).says("format")):
            bound[name] = Splice(value.parts, url=True)
    return bound, problems


def _names_in(part: Any) -> Iterator[str]:
    """What was perhaps meant as a reference: `sales`, or `{sales}` anywhere in a text."""
    if isinstance(part, str):
        yield from (part, *re.findall(r"\{([\w.]++)\}", part))
    elif isinstance(part, Splice):
        yield from _names_in(list(part.parts))
    elif isinstance(part, dict | list):
        for item in part.values() if isinstance(part, dict) else part:
            yield from _names_in(item)


class Unknown(Exception):
    """The value is not there until the plan runs."""


class Fitting:
    """`value_of` raises `Unknown` for what only running gives. Then `shape_of` says what it will be like."""

    def __init__(self, value_of: Callable[[Reference], Any], shape_of: Callable[[Reference], Shape]) -> None:
        self.value_of, self.shape_of = value_of, shape_of

    def problems(self, args: Mapping[str, Any], signature: Signature, what: str) -> Iterator[str]:
        takes, self._open = signature.input, set[Location]()
        self._found: list[Violation] = []
        strays = [name for name in args if not takes.has(name)]
        for count, name in enumerate(strays):
            mend = "" if count > 2 else did_you_mean(name, takes.keys) if takes.keys else "It takes none."
            yield f"{what} has no parameter {quoted(name)}. {mend}".strip()
        known = self._known({name: value for name, value in args.items() if takes.has(name)}, takes, ())
        around = {place[:length] for place in self._open for length in range(len(place))}
        for fault in signature.faults(known):
            place = fault.location
            inside = any(place[:length] in self._open for length in range(len(place) + 1))
            if not inside and place not in around:
                self._found.append(fault)
        for place, message in dict.fromkeys(self._found):
            subject = f"the argument {quoted('.'.join(map(str, place)))}" if place else "the arguments"
            yield f"For {what}, {subject}: {shorten(message, 260).rstrip('.')}."

    def _known(self, part: Any, wanted: Shape, place: Location) -> Any:
        """`part` as far as it is known. Each place that is not yet is judged by its type, and noted as open."""
        if isinstance(part, Splice) and "application/sql" in wanted.says("contentMediaType"):
            self._found.append(
                Violation(place, "a value is never spliced into SQL. Pass it as a bound parameter")
            )
        if isinstance(part, dict | list) and not wanted.takes(_types(part)) and any(references_in(part)):
            self._unfit(_types(part), "it", wanted, place)
            return None
        if isinstance(part, dict):
            return {key: self._known(item, wanted.part(key), (*place, key)) for key, item in part.items()}
        if isinstance(part, list):
            return [self._known(item, wanted.part("0"), (*place, at)) for at, item in enumerate(part)]
        try:
            return filled(part, self.value_of)
        except Unknown:
            self._open.add(place)
        except PlanError as error:
            self._open.add(place)
            self._found.append(Violation(place, str(error)))
        types = self.shape_of(part).types if isinstance(part, Reference) else _types(part)
        # Text may still be read as a number or a flag, as pydantic does.
        readable = "string" in types and wanted.takes(("number", "boolean"))
        if not wanted.takes(types) and not (readable and isinstance(part, Splice)):
            self._unfit(types, quoted(part) if isinstance(part, Reference) else "it", wanted, place)
        return None

    def _unfit(self, types: Iterable[str], subject: str, wanted: Shape, place: Location) -> None:
        self._open.add(place)
        self._found.append(
            Violation(place, f"expected {' or '.join(wanted.types)}, but {subject} is {' or '.join(types)}")
        )


def _types(part: Any) -> tuple[str, ...]:
    return tuple(name for kind, name in _TYPES if isinstance(part, kind))
