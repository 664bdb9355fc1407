"""`$name.path` in a step's arguments: finding each one, and putting its value in."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import quote

from pydantic import BaseModel

from governor.errors import PlanError
from governor.util.messages import did_you_mean, quoted
from governor.util.serialization import canonical_json, fix_surrogates, maybe_parse_json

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
    """None for a `$name` until the check has found what gives it."""

    @classmethod
    def read(cls, text: str, source: Source | None = None) -> Reference | None:
        if not re.fullmatch(_BRACED, text):
            return None
        name, *path = re.findall(r"[\w-]+", text)
        if name == "memory" and path:
            return cls(path[0], tuple(path[1:]), "memory")
        return cls(name, tuple(path), source)

    @property
    def parameter(self) -> str:
        """The parameter that it goes to when `args` does not say."""
        return self.path[-1] if self.path else self.name

    @property
    def dotted(self) -> str:
        return ".".join((*(["memory"] if self.source == "memory" else []), self.name, *self.path))

    def __str__(self) -> str:
        """As a label has it."""
        return f"{{{self.dotted}}}" if self.source in ("input", "memory") else self.dotted

    def within(self, value: Any) -> Any:
        """The part of `value` that the path leads to. Only data is followed, never other attributes."""
        for depth, part in enumerate(self.path):
            value = opened(maybe_parse_json(value))
            index = int(part) if _INDEX.fullmatch(part) else None
            if isinstance(value, Mapping) and (part in value or (index is not None and index in value)):
                value = value[part if part in value else index]
            elif isinstance(value, list | tuple) and index is not None and index < len(value):
                value = value[index]
            else:
                holder = dataclasses.replace(self, path=self.path[:depth])
                raise PlanError(f"{quoted(holder)} has no {quoted(part)}. {_contents(value, part)}")
        return value


@dataclass(frozen=True, slots=True)
class Splice:
    """Text with references in it."""

    parts: tuple[str | Reference, ...]
    url: bool = False

    def text(self, value_of: Callable[[Reference], Any]) -> str:
        pieces = []
        for position, part in enumerate(self.parts):
            piece = part if isinstance(part, str) else _as_text(value_of(part))
            # A value at the very start is the base of the URL. Any other must not change its shape.
            escaped = self.url and position and isinstance(part, Reference)
            if escaped and piece in (".", ".."):
                raise PlanError(f"{quoted(part)} is {quoted(piece)}, which would change the URL's path.")
            pieces.append(quote(fix_surrogates(piece), safe="") if escaped else piece)
        return "".join(pieces)


def template(data: Any) -> Any:
    """JSON data with a `Reference` or a `Splice` for each string that refers to something."""
    return _mapped(data, lambda leaf: _read_text(leaf) if isinstance(leaf, str) else leaf)


def references_in(part: Any) -> Iterator[Reference]:
    if isinstance(part, Reference):
        yield part
    elif isinstance(part, dict | list | Splice):
        items = part.parts if isinstance(part, Splice) else part.values() if isinstance(part, dict) else part
        for item in items:
            yield from references_in(item)


def replaced(part: Any, change: Callable[[Reference], Reference]) -> Any:
    def replace(leaf: Any) -> Any:
        if isinstance(leaf, Splice):
            return Splice(tuple(map(replace, leaf.parts)), leaf.url)
        return change(leaf) if isinstance(leaf, Reference) else leaf

    return _mapped(part, replace)


def filled(part: Any, value_of: Callable[[Reference], Any]) -> Any:
    def fill(leaf: Any) -> Any:
        if isinstance(leaf, Splice):
            return leaf.text(value_of)
        return value_of(leaf) if isinstance(leaf, Reference) else leaf

    return _mapped(part, fill)


def _mapped(part: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(part, dict):
        return {key: _mapped(item, change) for key, item in part.items()}
    if isinstance(part, list):
        return [_mapped(item, change) for item in part]
    return change(part)


def _read_text(text: str) -> str | Reference | Splice:
    parts: list[str | Reference] = []
    end = 0
    for found in _IN_TEXT.finditer(text):
        parts += [text[end : found.start()], Reference.read(found[1] or found[2] or "") or "$"]
        end = found.end()
    parts = [part for part in (*parts, text[end:]) if part]
    if all(isinstance(part, str) for part in parts):
        return "".join(map(str, parts))
    return parts[0] if len(parts) == 1 else Splice(tuple(parts))


def opened(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value


def _contents(value: Any, part: str) -> str:
    if isinstance(value, Mapping) and value:
        return did_you_mean(part, map(str, value))
    if isinstance(value, Mapping | list | tuple):
        return f"It is a {type(value).__name__} of length {len(value)}."
    return f"Its type is {type(value).__name__}."


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    text = (canonical_json(value) or b"null").decode()
    return (
        str(maybe_parse_json(text)) if text.startswith('"') else text
    )  # A date, say, goes in without quotes.
