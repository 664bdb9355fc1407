"""Gives numbers and flags their declared types, for a tool whose framework passes on whatever the model sent."""

from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from governor.util.serialization import fields_as_dict

_ADAPTERS: dict[type, TypeAdapter[Any]] = {kind: TypeAdapter(kind) for kind in (bool, int, float)}


def coerce_scalars(sent: Any, parsed: Any) -> Any:
    """`sent`, with each value such as `"true"` or `"500"` converted to the type that it has in `parsed`.

    Otherwise it would pass the tool's schema, and slip past `args.force == true`. Objects and lists stay plain data,
    and `sent` itself is returned if nothing changes.
    """
    if type(sent) is dict and isinstance(fields := _by_key(parsed), dict):
        found: Any = {key: coerce_scalars(value, fields.get(key)) for key, value in sent.items()}
        return sent if all(found[key] is value for key, value in sent.items()) else found
    if type(sent) is list and isinstance(parsed, list | tuple) and len(sent) == len(parsed):
        found = list(map(coerce_scalars, sent, parsed))
        return sent if all(new is old for new, old in zip(found, sent, strict=True)) else found
    kinds = {type(sent), type(parsed)}
    if type(parsed) not in _ADAPTERS or len(kinds) == 1 or kinds.isdisjoint((str, bool)):
        return sent
    try:
        return _ADAPTERS[type(parsed)].validate_python(sent)  # A validator may have changed `parsed`.
    except ValidationError:
        return sent


def _by_key(parsed: Any) -> Any:
    if not isinstance(parsed, BaseModel):
        return fields_as_dict(parsed)
    values = dict(parsed)
    return values | {field.alias: values.get(name) for name, field in type(parsed).model_fields.items()}
