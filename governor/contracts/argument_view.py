"""Converts a tool's parsed arguments to the data that rules and approvers read."""

import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping, Set
from datetime import date, time
from decimal import Decimal
from enum import Enum
from typing import Any, NamedTuple

from pydantic import AliasChoices, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from governor.contracts.schema_defaults import as_server_reads
from governor.util.serialization import TEXT_TYPES, canonical_json, is_json, to_jsonable

ArgumentPath = tuple[str | int, ...]

ABSENT: Any = object()
_MAX_DEPTH = 64
_WRITTEN_AS_TEXT = (date, time, *TEXT_TYPES)


class _Field(NamedTuple):
    aliases: tuple[str, ...]
    default: Any
    """`ABSENT` where a factory makes it."""


class ArgumentView:
    """`values` as JSON data. A `Decimal`, and an object that was sent as such and has no fields, stay as they are."""

    def __init__(
        self, values: Mapping[str, Any], sent: Mapping[str, Any], schema: Any, aliases: Mapping[str, Any]
    ) -> None:
        """`schema` is the class or the JSON Schema of the arguments. `aliases` adds to those of its fields."""
        self.defaulted: set[ArgumentPath] = set()
        self.aliases: dict[ArgumentPath, tuple[str, ...]] = {}
        """By a path without its list positions. The tool takes the first."""
        self._converted: dict[ArgumentPath, tuple[Any, str]] = {}
        """The times, URLs and the like that were sent as text, with that text."""
        fields = _fields_of(schema) | {name: _Field(tuple(each), ABSENT) for name, each in aliases.items()}
        self.data: dict[str, Any] = self._convert_fields(values, fields, sent, ())
        if isinstance(schema, dict):
            self.data = as_server_reads(self.data, schema, self.defaulted.add)

    def supplied(self, names: Collection[str]) -> Any:
        """As `select`, without the defaults. A time or a URL that no validator changed is written as it was sent."""
        spellings = {
            path: text for path, (value, text) in self._converted.items() if _is_spelling(text, value)
        }
        return self.select(names, self.defaulted, spellings)

    def select(
        self,
        names: Collection[str],
        omitted: Collection[ArgumentPath],
        replaced: Mapping[ArgumentPath, str] | None = None,
    ) -> Any:
        """The data without the paths in `omitted`. A field with aliases goes by those of its names in `names`."""
        if not (omitted or replaced or self.aliases):
            return self.data

        def copy(value: Any, path: ArgumentPath) -> Any:
            if len(path) > _MAX_DEPTH or not isinstance(value, dict | list):
                return replaced.get(path, value) if replaced else value
            if isinstance(value, list):
                return [copy(item, (*path, at)) for at, item in enumerate(value)]
            kept = (((*path, key), item) for key, item in value.items() if (*path, key) not in omitted)
            return {name: copy(item, at) for at, item in kept for name in names_of(at)}

        def names_of(path: ArgumentPath) -> list[Any]:
            return [each for each in (path[-1], *self.aliases_of(path)) if each in names] or [path[-1]]

        return copy(self.data, ())

    def aliases_of(self, path: ArgumentPath) -> tuple[str, ...]:
        return self.aliases.get(_without_positions(path), ())

    def field_path(self, path: ArgumentPath) -> ArgumentPath:
        """`path` with the name of its field in place of each alias."""
        found: ArgumentPath = ()
        for part in path:
            parent = _without_positions(found)
            fields = (at[-1] for at, names in self.aliases.items() if at[:-1] == parent and part in names)
            found = (*found, next(fields, part))
        return found

    def _convert_fields(
        self,
        values: Mapping[str, Any],
        fields: Mapping[str, _Field],
        given: Mapping[str, Any],
        path: ArgumentPath,
    ) -> dict[str, Any]:
        known = {*values, *(alias for each in fields.values() for alias in each.aliases)}
        has_other_keys, data = not known.issuperset(given), {}
        for name, value in values.items():
            at, field = (*path, name), fields.get(name, _Field((), ABSENT))
            key = next(filter(given.__contains__, (*field.aliases, name)), None)
            if field.aliases:
                self.aliases[_without_positions(at)] = field.aliases
            # A validator may have moved the value here from one of the other keys.
            moved = has_other_keys and field.default is not ABSENT and not reads_same(value, field.default)
            if key is None and not moved:
                self.defaulted.add(at)
            data[name] = self._convert(value, ABSENT if key is None else given[key], at)
        return data

    def _convert(self, value: Any, sent: Any, path: ArgumentPath) -> Any:
        if type(sent) in (int, float) and type(value) in (float, Decimal) and _is_same_number(value, sent):
            return sent  # A condition's arithmetic does not mix integers and floats.
        if value is None or type(value) in (str, int, float, bool):
            return value
        if len(path) > _MAX_DEPTH or (value is sent and not is_json(value) and canonical_json(value) is None):
            return value
        if isinstance(value, Enum):
            return self._convert(value.value, sent, path)
        if (root := _root_of(value)) is not ABSENT:
            return self._convert(root, sent, path)
        if (values := field_values(value)) is not None:
            fields, given = _fields_of(type(value)), sent if isinstance(sent, Mapping) else {}
            # A validator may have reordered a list, so only the item itself knows which fields it was given.
            if given is not sent or (isinstance(path[-1], int) and not dataclasses.is_dataclass(value)):
                given = {
                    name: _sent_for(name, fields.get(name), given) for name in _set_fields(value, values)
                }
            return self._convert_fields(values, fields, given, path)
        if isinstance(value, Mapping):
            given = sent if isinstance(sent, Mapping) else {}
            items = ((key_text(key), item) for key, item in value.items())
            return {key: self._convert(item, given.get(key, ABSENT), (*path, key)) for key, item in items}
        if isinstance(value, list | tuple | Set):
            ordered = sorted(value, key=_sort_key) if isinstance(value, Set) else value
            aligned = isinstance(sent, list | tuple) and len(sent) == len(value) and ordered is value
            return [
                self._convert(item, sent[at] if aligned else ABSENT, (*path, at))
                for at, item in enumerate(ordered)
            ]
        if isinstance(sent, str) and isinstance(value, _WRITTEN_AS_TEXT):
            self._converted[path] = value, sent
        return _convert_scalar(value, sent)


def reads_same(one: Any, other: Any) -> bool:
    return one is not ABSENT and other is not ABSENT and bool(to_jsonable(one) == to_jsonable(other))


def key_text(key: Any) -> str:
    return str(key.value if isinstance(key, Enum) else key)


def field_values(value: Any) -> dict[str, Any] | None:
    """The fields of a pydantic model of either major version, or of a dataclass."""
    if isinstance(value, type) or not (fields := _fields_of(type(value))):
        return None
    if dataclasses.is_dataclass(value):
        return {name: getattr(value, name, None) for name in fields}
    return {**vars(value), **(getattr(value, "__pydantic_extra__", None) or {})}


def convert_like(value: Any, data: Any) -> Any:
    """`data` as an object of the same type as `value`, or `ABSENT` if it cannot be one."""
    try:
        return _adapter_for(value.__class__).validate_python(data)
    except (PydanticUserError, ValidationError):
        return ABSENT


_adapter_for = functools.lru_cache(maxsize=256)(TypeAdapter)


def _sent_for(name: str, field: _Field | None, sent: Mapping[str, Any]) -> Any:
    return next((sent[key] for key in (*(field.aliases if field else ()), name) if key in sent), ABSENT)


def _sort_key(value: Any) -> bytes:
    return canonical_json(value) or b""


def _is_spelling(text: str, value: Any) -> bool:
    return bool(convert_like(value, text) == value)


def _is_same_number(value: float | Decimal, sent: float) -> bool:
    return value == (Decimal(repr(sent)) if isinstance(value, Decimal) and type(sent) is float else sent)


def _convert_scalar(value: Any, sent: Any) -> Any:
    if value is sent:
        return value
    if isinstance(value, _WRITTEN_AS_TEXT):
        return to_jsonable_python(value)
    if isinstance(value, bytes) and isinstance(sent, str):
        return value.decode(errors="replace")
    if hasattr(type(value), "get_secret_value"):  # One that the caller did not send stays masked.
        return value.get_secret_value() if isinstance(sent, str) else str(value)
    # What a validator has made of some JSON is best described by that JSON.
    return sent if is_json(sent) and to_jsonable(value) == f"<{type(value).__name__}>" else value


def _root_of(value: Any) -> Any:
    if getattr(type(value), "__pydantic_root_model__", False):
        return value.root
    return value.__root__ if getattr(type(value), "__custom_root_type__", False) else ABSENT


def _set_fields(model: Any, every: Collection[str]) -> Collection[str]:
    """The fields that a model was made with. A dataclass does not tell."""
    names = getattr(model, "__pydantic_fields_set__", None)
    return getattr(model, "__fields_set__", every) if names is None else names


def _fields_of(kind: Any) -> dict[str, _Field]:
    return _fields_of_class(kind) if isinstance(kind, type) else {}


@functools.lru_cache(maxsize=1024)
def _fields_of_class(kind: type) -> dict[str, _Field]:
    found = getattr(kind, "__pydantic_fields__", None)
    if found is None and hasattr(kind, "__custom_root_type__"):  # pydantic 1
        found = vars(kind).get("__fields__")
    if found is None and dataclasses.is_dataclass(kind):
        found = {each.name: each for each in dataclasses.fields(kind)}
    return {name: _Field(tuple(_aliases(name, each)), _default(each)) for name, each in (found or {}).items()}


def _default(field: Any) -> Any:
    if field.default_factory in (list, dict, set, tuple):
        return field.default_factory()
    return field.default if field.default_factory in (None, dataclasses.MISSING) else ABSENT


def _aliases(name: str, field: Any) -> Iterator[str]:
    alias = getattr(field, "validation_alias", None) or getattr(field, "alias", None)
    for each in alias.choices if isinstance(alias, AliasChoices) else [alias]:
        if isinstance(each, str) and each != name:
            yield each


def _without_positions(path: ArgumentPath) -> ArgumentPath:
    return tuple(part for part in path if isinstance(part, str))
