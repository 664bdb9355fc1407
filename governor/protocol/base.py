"""What all the sections of a protocol have in common."""

import re
from collections.abc import Mapping
from decimal import Decimal
from fnmatch import fnmatchcase
from typing import Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field

T = TypeVar("T")


def key(default: Any, description: str, *, alias: str | None = None) -> Any:
    """A key of a section. Its default is `...` if it is required, and a class for an empty instance of it."""
    if isinstance(default, type):
        empty = default.model_construct if issubclass(default, Section) else default
        return Field(default_factory=empty, description=description)
    return Field(default, description=description, alias=alias)


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, extra="forbid", validate_by_name=True)

    spellings: ClassVar[Mapping[str, tuple[str, Any]]] = {}
    """Other names for a key: the key that each stands for, and the type that reads its value."""

    def content(self) -> dict[str, Any]:
        """The keys that say something, in a form that is the same for every way of writing them."""
        return {name: _normal(getattr(self, name)) for name in type(self).model_fields if self._says(name)}

    def _says(self, name: str) -> bool:
        default = type(self).model_fields[name].get_default(call_default_factory=True)
        return bool(_normal(getattr(self, name)) != _normal(default))


class Layer(Section):
    """A section that can be written under several globs, and is merged key by key."""

    def over(self, other: Self) -> Self:
        """These keys, with those of `other` where they are absent."""
        written = {name: getattr(self, name) for name in self.model_fields_set}
        for name, value in written.items():
            below = getattr(other, name)
            if isinstance(value, Layer) and below is not None:
                written[name] = value.over(below)
        return other.model_copy(update=written)

    def _says(self, name: str) -> bool:
        # A default that is written out still overrides a glob.
        overrides = name in self.model_fields_set and _normal(getattr(self, name)) not in (None, {})
        return overrides or super()._says(name)


def is_glob(pattern: str) -> bool:
    return any(char in pattern for char in "*?[")


def matching(layers: Mapping[str, T], name: str) -> dict[str, T]:
    """The layers that apply to `name`, least specific first. Their order in the file plays no part."""

    def specificity(pattern: str) -> tuple[bool, int, bool, str]:
        literal = re.sub(r"\[[^]]+\]|[*?]", "", pattern)
        return pattern == name, len(literal), pattern != "*", pattern

    patterns = [pattern for pattern in layers if pattern == name or fnmatchcase(name, pattern)]
    return {pattern: layers[pattern] for pattern in sorted(patterns, key=specificity)}


def _normal(value: Any) -> Any:
    if isinstance(value, Section):
        return value.content()
    if isinstance(value, dict):
        return {name: _normal(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_normal(item) for item in value]
    if isinstance(value, Decimal):
        return str(value.normalize())
    return value
