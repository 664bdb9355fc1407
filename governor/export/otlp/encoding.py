"""Encodes and decodes attributes and timestamps in OTLP's JSON format."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

Json = dict[str, Any]

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def to_nanoseconds(moment: datetime) -> int:
    return (moment - _EPOCH) // timedelta(microseconds=1) * 1000


def from_nanoseconds(nanoseconds: int | str) -> datetime:
    return _EPOCH + timedelta(microseconds=(int(nanoseconds) + 500) // 1000)


def encode_attributes(attributes: Mapping[str, Any] | None) -> list[Json]:
    return [{"key": key, "value": _encode_value(value)} for key, value in (attributes or {}).items()]


def decode_attributes(span_or_event: Json) -> Json:
    pairs = span_or_event.get("attributes") or ()
    return {pair.get("key"): _decode_value(pair.get("value") or {}) for pair in pairs}


def _encode_value(value: Any) -> Json:
    match value:
        case str():
            return {"stringValue": value}
        case bool():
            return {"boolValue": value}
        case int():
            return {"intValue": str(value)}  # as text, since it may need all of 64 bits
        case float():
            return {"doubleValue": value}
    return {"arrayValue": {"values": [_encode_value(item) for item in value]}}


def _decode_value(value: Json) -> Any:
    """An integer may stay a string, which the pydantic records convert. Governor writes no maps and no bytes."""
    if "arrayValue" in value:
        return [_decode_value(item) for item in value["arrayValue"].get("values") or ()]
    return next(iter(value.values()), None)
