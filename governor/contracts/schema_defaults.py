"""What a server that validates with a JSON Schema will make of its arguments."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter, ValidationError

from governor.util.serialization import maybe_parse_json

_MAX_DEPTH = 32
_COERCED: dict[str, TypeAdapter[Any]] = {
    "integer": TypeAdapter(int),
    "number": TypeAdapter(float),
    "boolean": TypeAdapter(bool),
}
_TYPE_NAMES: dict[type, set[str]] = {
    str: {"string"},
    int: {"integer", "number"},
    float: {"number"},
    bool: {"boolean"},
}


def as_server_reads(
    args: Any, root: dict[str, Any], on_default: Callable[[tuple[str | int, ...]], None]
) -> Any:
    """`args` with the schema's defaults, and with scalars of the wrong type coerced."""

    def read(value: Any, schemas: list[Any], path: tuple[str | int, ...]) -> Any:
        parts = [part for schema in schemas for part in _parts(schema, root)]
        if not parts or len(path) > _MAX_DEPTH:
            return value
        value = _coerce(value, parts)
        if isinstance(value, list):
            items = [part.get("items") for part in parts]
            return [read(item, items, (*path, at)) for at, item in enumerate(value)]
        if not isinstance(value, dict):
            return value
        listed = [each for part in parts if isinstance(each := part.get("properties"), dict)]
        filled = {
            key: read(item, [each.get(key) for each in listed], (*path, key)) for key, item in value.items()
        }
        for key, schema in (item for each in listed for item in each.items()):
            for part in _parts(schema, root):
                if key not in filled and "default" in part:
                    filled[key] = part["default"]
                    on_default((*path, key))
        return filled

    return read(args, [root], ())


def _parts(schema: Any, root: dict[str, Any], seen: tuple[str, ...] = ()) -> Iterator[dict[str, Any]]:
    """A schema, and those that certainly apply along with it."""
    if not isinstance(schema, dict):
        return
    yield schema
    if isinstance(ref := schema.get("$ref"), str) and ref.startswith("#") and ref not in seen:
        target: Any = root
        for key in ref.split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        yield from _parts(target, root, (*seen, ref))
    for keyword in ("allOf", "anyOf", "oneOf"):
        if isinstance(branches := schema.get(keyword), list):
            branches = [each for each in branches if each != {"type": "null"}]
            for branch in branches if keyword == "allOf" or len(branches) == 1 else ():
                yield from _parts(branch, root, seen)


def _coerce(value: Any, parts: list[dict[str, Any]]) -> Any:
    declared = [part["type"] for part in parts if "type" in part]
    types = [str(name) for each in declared for name in (each if isinstance(each, list) else [each])]
    if type(value) not in _TYPE_NAMES or not _TYPE_NAMES[type(value)].isdisjoint(types):
        return value
    for name in types:
        if name in ("array", "object") and isinstance(parsed := maybe_parse_json(value), list | dict):
            return parsed
        if name in _COERCED:
            with suppress(ValidationError):
                return _COERCED[name].validate_python(value)
    return value
