"""Attributes and times, as OTLP's JSON has them."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

Json = dict[str, Any]

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def to_nanoseconds(moment: datetime) -> int:
    return (moment - _EPOCH) // timedelta(microseconds=1) * 1000


def from_nanoseconds(nanoseconds: int | str) -> datetime:
    return _EPOCH + timedelta(microseconds=(int(nanoseconds) + 500) // 1000)


def to_pairs(attributes: Mapping[str, Any] | None) -> list[Json]:
    return [{"key": key, "value": _tagged(value)} for key, value in (attributes or {}).items()]


def attributes_of(holder: Json) -> Json:
    return {pair.get("key"): _plain(pair.get("value") or {}) for pair in holder.get("attributes") or ()}


def _tagged(value: Any) -> Json:
    match value:
        case str():
            return {"stringValue": value}
        case bool():
            return {"boolValue": value}
        case int():
            return {"intValue": str(value)}  # as text, since it may need all of 64 bits
        case float():
            return {"doubleValue": value}
    return {"arrayValue": {"values": [_tagged(item) for item in value]}}


def _plain(value: Json) -> Any:
    """A whole number may be left as text: the records convert it. Governor writes no maps and no bytes."""
    if "arrayValue" in value:
        return [_plain(item) for item in value["arrayValue"].get("values") or ()]
    return next(iter(value.values()), None)
