"""References such as `$name.path` in a step's arguments: parsing them and substituting their values.

The reprs of `Reference` and `InterpolatedString` are hashed into stored step keys, so their names and fields are fixed.
"""

import re
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any, Literal, Self
from urllib.parse import quote

from governor.errors import PlanError
from governor.plan_format.paths import BRACKETS, KeyPath, follow_path, format_path, parse_path
from governor.util.error_text import quoted
from governor.util.serialization import (
    canonical_json,
    children,
    fix_surrogates,
    map_children,
    maybe_parse_json,
)

Source = Literal["input", "memory", "output"]

NAME = r"[^\W\d]\w*+"
_UP_TO_64 = "{0,64}+"
_BARE = rf"{NAME}(?:\.\w++|{BRACKETS}){_UP_TO_64}"
_IN_LABEL = rf"{NAME}(?:\.[\w-]++|{BRACKETS}){_UP_TO_64}"
_IN_BRACES = rf"{NAME}(?:\.[^.\[\]{{}}]++|{BRACKETS}){_UP_TO_64}"
REFERENCE = rf"\$(?:{_BARE}|\{{ *+{_IN_BRACES}(?:!s)? *+\}})"
_START = re.compile(rf"\$\$|\$(?:\{{ *+)?({NAME})")
_REFERENCE = re.compile(REFERENCE)
_ALWAYS_A_REFERENCE = re.compile(rf"\${NAME}|\$\{{{NAME}(?:\.[\w-]++|\[\d++\])*+\}}")
"""The forms that are references even with an unknown name. Others, such as `${HOME:-/root}`, are then text."""
_MORE_PATH = re.compile(r"""\[|\.(?:[\[\w]|-\d|\*(?!\*|\w)|["']\w)""")
_AS_TEXT = "!s"
_FORMS = """Write a part as `$name.key`, `$name["any key"]`, `$name[-1]` or `$name[*].key`. \
Text can follow `${name}`, and a plain dollar sign is `$$`."""


@dataclass(frozen=True, slots=True)
class Reference:
    name: str
    path: KeyPath = ()
    source: Source | None = None
    """None for a `$name` until validation has resolved it."""

    @classmethod
    def parse(cls, text: str, source: Source | None = None) -> Self | None:
        """As it is written in a label."""
        return cls.of(text, source) if re.fullmatch(_IN_LABEL, text) else None

    @classmethod
    def of(cls, text: str, source: Source | None = None) -> Self:
        name = re.split(r"[.\[]", text, maxsplit=1)[0]
        path = parse_path(text[len(name) :])
        if name == "memory" and path and isinstance(path[0], str):
            return cls(path[0], path[1:], "memory")
        return cls(name, path, source)

    @property
    def parameter(self) -> str:
        """The parameter that it binds to by default."""
        return next((part for part in reversed(self.path) if isinstance(part, str)), self.name)

    @property
    def dotted(self) -> str:
        if self.source == "memory":
            return "memory" + format_path((self.name, *self.path))
        return self.name + format_path(self.path)

    def __str__(self) -> str:
        """The reference as written in a label."""
        return f"{{{self.dotted}}}" if self.source in ("input", "memory") else self.dotted

    def follow_path(self, value: Any) -> Any:
        return follow_path(value, self.path, str(Reference(self.name, (), self.source)))


@dataclass(frozen=True, slots=True)
class InterpolatedString:
    """A string with references to interpolate."""

    parts: tuple[str | Reference, ...]
    url: bool = False

    def render(self, value_of: Callable[[Reference], Any]) -> str:
        pieces = []
        for position, part in enumerate(self.parts):
            piece = part if isinstance(part, str) else _as_text(value_of(part))
            # A value at the very start is the base of the URL. Any other must not change its structure.
            escaped = self.url and position and isinstance(part, Reference)
            if escaped and piece in (".", ".."):
                raise PlanError(f"{quoted(part)} is {quoted(piece)}, which would change the URL's path.")
            pieces.append(quote(fix_surrogates(piece), safe="") if escaped else piece)
        return "".join(pieces)


def parse_template(data: Any, known: Container[str] = (), report: Callable[[str], None] | None = None) -> Any:
    """Replace each string in JSON data that contains references with a `Reference` or a `InterpolatedString`.

    `report` is told of whatever starts as a reference to one of the `known` names, and cannot be read.
    """
    if isinstance(data, str):
        return _parse_string(data, known, report)
    return map_children(data, lambda item: parse_template(item, known, report))


def format_template(part: Any) -> Any:
    """The inverse of `parse_template`."""
    if isinstance(part, str):
        return part.replace("$", "$$") if _START.search(part) else part
    if isinstance(part, Reference):
        return f"${{{part.dotted}}}"
    if not isinstance(part, InterpolatedString):
        return map_children(part, format_template)
    match part.parts:
        case [Reference() as only]:
            return f"${{{only.dotted}{_AS_TEXT}}}"
    return "".join(
        each.replace("$", "$$") if isinstance(each, str) else format_template(each) for each in part.parts
    )


def template_leaves(part: Any) -> Iterator[Any]:
    """Yield the literals and references in a template."""
    if isinstance(part, dict | list | InterpolatedString):
        for item in part.parts if isinstance(part, InterpolatedString) else children(part):
            yield from template_leaves(item)
    else:
        yield part


def references_in(part: Any) -> Iterator[Reference]:
    return (leaf for leaf in template_leaves(part) if isinstance(leaf, Reference))


def map_references(part: Any, transform: Callable[[Reference], Reference]) -> Any:
    if isinstance(part, InterpolatedString):
        return InterpolatedString(tuple(map_references(part.parts, transform)), part.url)
    if isinstance(part, Reference):
        return transform(part)
    return map_children(part, lambda item: map_references(item, transform))


def fill_template(part: Any, value_of: Callable[[Reference], Any]) -> Any:
    if isinstance(part, InterpolatedString):
        return part.render(value_of)
    if isinstance(part, Reference):
        return value_of(part)
    return map_children(part, lambda item: fill_template(item, value_of))


def _parse_string(
    text: str, known: Container[str], report: Callable[[str], None] | None
) -> str | Reference | InterpolatedString:
    parts: list[str | Reference] = []
    end, is_text = 0, False
    for start in _START.finditer(text):
        if (at := start.start()) < end:
            continue  # It is inside a quoted key.
        if start[1] is None:
            parts += [text[end:at], "$"]
            end = start.end()
            continue
        is_known = start[1] in known or (start[1] == "memory" and text.startswith((".", "["), start.end()))
        if not (is_known or _ALWAYS_A_REFERENCE.match(text, at)):
            continue
        found = _REFERENCE.match(text, at)
        if found is None or (found[0][1] != "{" and is_known and _MORE_PATH.match(text, found.end())):
            if report is not None:
                report(f"The reference {quoted(text[at : at + 100])} cannot be read. {_FORMS}")
            return text
        written = found[0].removeprefix("$").strip("{} ")
        is_text |= written.endswith(_AS_TEXT)
        parts += [text[end:at], Reference.of(written.removesuffix(_AS_TEXT))]
        end = found.end()
    parts = [part for part in (*parts, text[end:]) if part]
    if all(isinstance(part, str) for part in parts):
        return "".join(map(str, parts))
    return parts[0] if len(parts) == 1 and not is_text else InterpolatedString(tuple(parts))


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    text = (canonical_json(value) or b"null").decode()
    # A value that JSON writes as a string, such as a date, is inserted without its quotes.
    return str(maybe_parse_json(text)) if text.startswith('"') else text
