"""Reads a payload's JSON for analysis. Of a long text or a long list of records, it parses only a sample."""

import re
from contextlib import suppress
from itertools import islice
from typing import Any

import orjson

LARGE_BYTES = 2**18
"""Smaller JSON is parsed whole."""
WINDOWS, WINDOW_BYTES = 8, 4096
"""A sample is this many parts of the data, evenly spread."""
MAX_LISTS_TRIED = 8

_LIST_OF_RECORDS = re.compile(rb'\[(\s*+\{\s*+"[^"\\]*+")')
_MARKER = "\0sample"
_MARKER_JSON = orjson.dumps(_MARKER) + b","
_STARTS_JSON = re.compile(rb'"(?:\s|\\[nrt])*+[{\[]')


class SampledRows(list[Any]):
    """Some of a list's rows, in order, from its first to its last."""

    total: int


def count_rows(table: list[Any]) -> int:
    return table.total if type(table) is SampledRows else len(table)


def load_json(data: bytes) -> Any:
    return parse_json_text(orjson.loads(data))


def parse_json_text(value: Any) -> Any:
    """Tools and models often return an object or an array as JSON text."""
    if isinstance(value, str) and value[:64].lstrip().startswith(("{", "[")):
        with suppress(orjson.JSONDecodeError):
            return orjson.loads(value)
    return value


def load_sample(data: bytes) -> Any:
    """As `load_json`, but a long list may be `SampledRows`, and a long text is blank after its start."""
    if len(data) <= LARGE_BYTES:
        return load_json(data)
    if not data.startswith(b'"'):
        return _sample_rows(data) or orjson.loads(data)
    if not _STARTS_JSON.match(data):
        return _sample_text(data)
    text = orjson.loads(data)
    return _sample_rows(text.encode()) or parse_json_text(text)


def _sample_text(data: bytes) -> str:
    """Its length is estimated from its start."""
    for end in range(WINDOWS * WINDOW_BYTES, 0, -1):  # A cut inside a character or an escape is invalid.
        with suppress(orjson.JSONDecodeError):
            start: str = orjson.loads(data[:end] + b'"')
            return start.ljust(len(start) * len(data) // end)
    return ""


def _sample_rows(data: bytes) -> Any:
    """The value with a sample of its long list of records, or `None` if it has no such list."""
    for found in islice(_LIST_OF_RECORDS.finditer(data, 0, WINDOW_BYTES), MAX_LISTS_TRIED):
        # Rows begin alike, and no string holds an unescaped quote. So this parts rows, if only one list has such.
        separator = b"," + found[1] if b"," + found[1] in data[: LARGE_BYTES // 4] else b", " + found[1]
        if data.find(found[0], found.end()) < 0 and (value := _splice(data, found.start(), separator)):
            return value
    return None


def _splice(data: bytes, list_start: int, separator: bytes) -> Any:
    first, last = data.find(separator, list_start), data.rfind(separator)
    if first < 0 or 2 * (last - first) < len(data):
        return None
    parts, end, stride = [data[:first]], first, (last - first - WINDOW_BYTES) // (WINDOWS - 1)
    for at in range(first, last - WINDOW_BYTES + 1, stride):
        if end <= (start := data.find(separator, at)) < last:
            end = data.find(separator, min(start + WINDOW_BYTES, last))
            parts.append(data[start:end])
    sample = b"".join([*parts, data[last:]])
    try:
        # A marker in front of the rows shows where the list is in the parsed value.
        holder = [orjson.loads(sample[: list_start + 1] + _MARKER_JSON + sample[list_start + 1 :])]
    except orjson.JSONDecodeError:
        return None
    return holder[0] if _replace_marked(holder, sample.count(separator), data.count(separator)) else None


def _replace_marked(parent: Any, sampled: int, separators: int) -> bool:
    for key, value in parent.items() if type(parent) is dict else enumerate(parent):
        if type(value) is list and value and value[0] == _MARKER:
            parent[key] = rows = SampledRows(value[1:])
            rows.total = separators + 1
            return len(rows) == sampled + 1  # Otherwise some rows begin with another key.
        if type(value) in (list, dict) and _replace_marked(value, sampled, separators):
            return True
    return False
