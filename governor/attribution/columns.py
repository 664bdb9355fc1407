"""Reads a bounded sample of JSON data as columns: the values at each path, such as `rows[].price`."""

import functools
import re
import zlib
from collections.abc import Collection, Mapping
from typing import Any

from governor.attribution.sampling import SampledRows
from governor.telemetry.redaction import Redactor

MAX_ROWS = 32
"""How many rows are read at one path. More are sampled at even intervals."""
MAX_PATHS = 48
MAX_KEYS = 64
"""An object with more keys is a collection."""
MIN_UNIFORM_ENTRIES = 5
"""An object whose values are this many objects of one layout is a collection."""

# Any other key, such as an email address or an order number, is data and not a field name.
_FIELD_NAME = re.compile(r"[^\W\d](?:[^\W\d]|[ -]){0,40}(?:\d{1,2}[^\W\d]{0,20})?")
_CODE = re.compile(r"[A-Z]+\d+[A-Z]+")
_GROUPED = re.compile(r"(?:^|_)(?:by|per)[_A-Z]|[a-z](?:By|Per)[A-Z]")
_IDENTIFIER = re.compile(r"(?:(?:^|[._ -])(?i:ids?|uuid)|[a-z]I[dD]s?)(?:\[\])?$")


class Column:
    """The values at one path, by type. Nulls, empty strings and empty objects are in none of the types."""

    is_map = False
    fields: Mapping[str, str] = {}
    """For each field name of the records, the name that paths use."""

    def __init__(self, path: str, key: str, values: list[Any], complete: bool) -> None:
        """`key` names the nearest field, and unlike `path` is never hashed. If `complete`, no row was left out."""
        self.path, self.key, self.values, self.complete = path, key, values, complete
        self.in_rows = "[]" in path
        self.texts: list[str] = []
        self.numbers: list[float] = []
        self.booleans: list[bool] = []
        self.records: list[dict[str, Any]] = []
        self.tables: list[list[Any]] = []
        """The rows of each list, or of each object that is keyed by data."""
        for value in values:
            if (kind := type(value)) is str:
                if value:
                    self.texts.append(value)
            elif kind is int or kind is float:
                self.numbers.append(value)
            elif kind is list or kind is SampledRows:
                self.tables.append(value)
            elif kind is bool:
                self.booleans.append(value)
            elif value:
                self.records.append(value)


def child_path(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key


def parent_path(path: str) -> str:
    return path.rpartition(".")[0]


def are_similar(keys: Collection[str], other: Collection[str]) -> bool:
    """Whether two records with these keys are likely to be of one type."""
    return len(set(keys).intersection(other)) >= 0.7 * max(len(keys), len(other))


@functools.lru_cache(maxsize=2048)
def is_id_path(path: str) -> bool:
    return _IDENTIFIER.search(path) is not None


class ColumnReader:
    """With `private` (`capture: none`), paths have hashes in place of names. Secret keys are never read."""

    def __init__(self, redactor: Redactor, *, private: bool) -> None:
        self.private = private
        self.key_layout = functools.lru_cache(maxsize=512)(functools.partial(_key_layout, redactor, private))

    def read(self, data: Any) -> list[Column]:
        """The columns, shallowest first. The first is the data itself."""
        columns = [Column("", "", [data], complete=True)]
        for column in columns:  # The loop appends to the list.
            if column.records:
                columns += self._fields_of(column)[: MAX_PATHS - len(columns)]
            if any(column.tables) and len(columns) < MAX_PATHS:
                columns.append(_rows_of(column))
        return columns

    def _fields_of(self, column: Column) -> list[Column]:
        """If the objects are keyed by data they have no fields, and become tables."""
        records = column.records
        is_collection = (
            max(map(len, records)) > MAX_KEYS or _holds_entities(records[0]) or _is_keyed_by_names(column)
        )
        if is_collection or (layout := self.key_layout(frozenset().union(*records))) is None:
            column.tables += [list(each.values()) for each in records]
            column.records, column.is_map = [], True
            return []
        column.fields, readable = layout
        path, complete = column.path, column.complete
        return [
            Column(child_path(path, name), key, [each[key] for each in records if key in each], complete)
            for key, name in readable
        ]


def _rows_of(column: Column) -> Column:
    tables = column.tables
    if complete := sum(map(len, tables)) <= MAX_ROWS:
        rows = [row for table in tables for row in table]
    else:
        share = max(1, MAX_ROWS // len(tables))
        rows = [row for table in tables for row in table[:: -(-len(table) // share) or 1]]
    complete = complete and SampledRows not in map(type, tables)
    return Column(f"{column.path}[]", column.key, rows, column.complete and complete)


def _holds_entities(data: dict[str, Any]) -> bool:
    """Whether an object maps ids to records, even if the ids read as field names."""
    key, first = next(iter(data.items()))
    if type(first) is not dict or not all(type(each) is dict for each in data.values()):
        return False
    if len(data) >= MIN_UNIFORM_ENTRIES and all(each.keys() == first.keys() for each in data.values()):
        return True
    return key in first.values() and all(key in each.values() for key, each in data.items())


def _is_keyed_by_names(column: Column) -> bool:
    """Whether an object maps names to values of one type, as in `{"Ada Berg": 3}` or `hours_by_user`."""
    data = column.records[0]
    if len(types := set(map(type, data.values()))) > 1:
        return False
    if types != {str} and _GROUPED.search(column.key):
        return True
    # In rows, such keys are the headings of a table.
    return not column.in_rows and all(key[:1].isupper() for key in data) and any(" " in key for key in data)


def _key_layout(
    redactor: Redactor, private: bool, keys: frozenset[str]
) -> tuple[dict[str, str], list[tuple[str, str]]] | None:
    """The reported name of each field, and (key, name) for those that are not secret. `None` if keys are data."""
    plain = sorted(key for key in keys if _FIELD_NAME.fullmatch(key) and not _CODE.fullmatch(key))
    if 2 * len(plain) < len(keys) or len(keys) > MAX_KEYS:
        return None
    names = {key: f"{zlib.crc32(key.encode()):08x}" if private else key for key in plain}
    return names, [
        (key, name) for key, name in names.items() if redactor.redact_text(f"{key}=0") == f"{key}=0"
    ]
