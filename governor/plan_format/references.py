"""References such as `$name.path` in a step's arguments: parsing them and substituting their values.

The reprs of `Reference` and `InterpolatedString` are hashed into stored step keys, so their names and fields are fixed.
"""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self
from urllib.parse import quote

from governor.errors import PlanError
from governor.util.error_text import did_you_mean, quoted
from governor.util.serialization import (
    canonical_json,
    children,
    fields_as_dict,
    fix_surrogates,
    map_children,
    maybe_parse_json,
)

Source = Literal["input", "memory", "output"]

NAME = r"[^\W\d]\w*+"
_PATH = rf"{NAME}(?:\.\w++|\[\d++\])*+"
_BRACED = rf"{NAME}(?:\.[\w-]++|\[\d++\])*+"
_IN_TEXT = re.compile(rf"\$\$|\$({_PATH})|\$\{{({_BRACED})\}}")
_INDEX = re.compile(r"[0-9]{1,18}")


@dataclass(frozen=True, slots=True)
class Reference:
    name: str
    path: tuple[str, ...] = ()
    source: Source | None = None
    """None for a `$name` until validation has resolved it."""

    @classmethod
    def parse(cls, text: str, source: Source | None = None) -> Self | None:
        if not re.fullmatch(_BRACED, text):
            return None
        name, *path = re.findall(r"[\w-]+", text)
        if name == "memory" and path:
            return cls(path[0], tuple(path[1:]), "memory")
        return cls(name, tuple(path), source)

    @property
    def parameter(self) -> str:
        """The parameter that it binds to by default."""
        return self.path[-1] if self.path else self.name

    @property
    def dotted(self) -> str:
        return ".".join((*(["memory"] if self.source == "memory" else []), self.name, *self.path))

    def __str__(self) -> str:
        """The reference as written in a label."""
        return f"{{{self.dotted}}}" if self.source in ("input", "memory") else self.dotted

    def follow_path(self, value: Any) -> Any:
        """Return the part of `value` at the path. Only keys, indexes and fields are followed."""
        for depth, part in enumerate(self.path):
            value = fields_as_dict(maybe_parse_json(value))
            index = int(part) if _INDEX.fullmatch(part) else None
            if isinstance(value, Mapping) and (part in value or (index is not None and index in value)):
                value = value[part if part in value else index]
            elif isinstance(value, list | tuple) and index is not None and index < len(value):
                value = value[index]
            else:
                parent = dataclasses.replace(self, path=self.path[:depth])
                raise PlanError(f"{quoted(parent)} has no {quoted(part)}. {_missing_key_hint(value, part)}")
        return value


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


def parse_template(data: Any) -> Any:
    """Replace each string in JSON data that contains references with a `Reference` or a `InterpolatedString`."""
    return _parse_string(data) if isinstance(data, str) else map_children(data, parse_template)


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


def _parse_string(text: str) -> str | Reference | InterpolatedString:
    parts: list[str | Reference] = []
    end = 0
    for found in _IN_TEXT.finditer(text):
        parts += [text[end : found.start()], Reference.parse(found[1] or found[2] or "") or "$"]
        end = found.end()
    parts = [part for part in (*parts, text[end:]) if part]
    if all(isinstance(part, str) for part in parts):
        return "".join(map(str, parts))
    return parts[0] if len(parts) == 1 else InterpolatedString(tuple(parts))


def _missing_key_hint(value: Any, part: str) -> str:
    if isinstance(value, Mapping) and value:
        return did_you_mean(part, map(str, value))
    if isinstance(value, Mapping | list | tuple):
        return f"It is a {type(value).__name__} of length {len(value)}."
    return f"Its type is {type(value).__name__}."


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    text = (canonical_json(value) or b"null").decode()
    # A value that JSON writes as a string, such as a date, is inserted without its quotes.
    return str(maybe_parse_json(text)) if text.startswith('"') else text
