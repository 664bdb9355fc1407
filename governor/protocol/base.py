"""Base classes of the protocol's sections, and glob matching."""

import re
from collections.abc import Mapping
from decimal import Decimal
from fnmatch import fnmatchcase
from typing import Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from governor.util.serialization import map_children

T = TypeVar("T")


def key(default: Any, description: str, *, alias: str | None = None) -> Any:
    """Declare a section's key. `default` is `...` if it is required, or a class for an empty instance."""
    if isinstance(default, type):
        empty = default.model_construct if issubclass(default, Section) else default
        return Field(default_factory=empty, description=description)
    return Field(default, description=description, alias=alias)


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, extra="forbid", validate_by_name=True)

    spellings: ClassVar[Mapping[str, tuple[str, Any]]] = {}
    """Aliases: the key that each one sets, and the type that parses its value."""

    def content(self) -> dict[str, Any]:
        """Return the keys that differ from their defaults, normalized for hashing."""
        names = filter(self._is_significant, type(self).model_fields)
        return {name: _normalize(getattr(self, name)) for name in names}

    def _is_significant(self, name: str) -> bool:
        default = type(self).model_fields[name].get_default(call_default_factory=True)
        return bool(_normalize(getattr(self, name)) != _normalize(default))


class MergeableSection(Section):
    """A section that can be written under several globs, and is merged key by key."""

    def over(self, other: Self) -> Self:
        """Return a merged copy in which this section's keys override those of `other`."""
        values = {name: getattr(self, name) for name in self.model_fields_set}
        for name, value in values.items():
            inherited = getattr(other, name)
            if isinstance(value, MergeableSection) and inherited is not None:
                values[name] = value.over(inherited)
        return other.model_copy(update=values)

    def _is_significant(self, name: str) -> bool:
        # A default that is written out still overrides a glob.
        overrides = name in self.model_fields_set and _normalize(getattr(self, name)) not in (None, {})
        return overrides or super()._is_significant(name)


def is_glob(pattern: str) -> bool:
    return any(char in pattern for char in "*?[")


def matching(layers: Mapping[str, T], name: str) -> dict[str, T]:
    """Return the entries whose pattern matches `name`, least specific first, whatever their order in the file."""

    def specificity(pattern: str) -> tuple[bool, int, bool, str]:
        literal = re.sub(r"\[[^]]+\]|[*?]", "", pattern)
        return pattern == name, len(literal), pattern != "*", pattern

    patterns = [pattern for pattern in layers if pattern == name or fnmatchcase(name, pattern)]
    return {pattern: layers[pattern] for pattern in sorted(patterns, key=specificity)}


def _normalize(value: Any) -> Any:
    if isinstance(value, Section):
        return value.content()
    return str(value.normalize()) if isinstance(value, Decimal) else map_children(value, _normalize)
