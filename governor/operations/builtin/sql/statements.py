"""Binds a statement's parameters, and converts its rows to JSON data."""

import base64
import math
import re
from collections import Counter
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from pydantic_core import to_jsonable_python
from sqlalchemy import CursorResult, TextClause, bindparam, text

from governor.operations.builtin.common import CallNotAllowed, UnusableResult

# This only tells a parameter from a colon in a string or comment. The database decides what may run.
_TOKEN = re.compile(
    r"""(?P<literal> \b[eE]'(?:[^'\\]|\\.|'')*+'? | '[^']*+'? | "[^"]*+"? | --[^\n]*+ | /\*.*?(?:\*/|\Z)
                 | (?<![\w$])(?P<tag>\$(?:[^\W\d]\w*+)?\$).*?(?:(?P=tag)|\Z) )
      | \b(?i:in)\s*+(?: :(?P<bare>\w++) | \(\s*+:(?P<enclosed>\w++)\s*+\) )
      | (?<![:\w\\]):(?P<name>\w++)""",
    re.VERBOSE | re.DOTALL,
)
_PARAMETER_LOOKALIKE = re.compile(r"(?<![:\w$])(?=:[\w$]++(?!:))")


def bind_statement(query: str, params: Mapping[str, Any]) -> TextClause:
    """`:name` is a parameter, and after IN it may be a list. SQLAlchemy alone would find one in '{"a":1}'."""
    expanded = set()

    def rewrite(token: re.Match[str]) -> str:
        if token["literal"]:
            return _PARAMETER_LOOKALIKE.sub(r"\\", token[0])
        name = token["name"] or token["bare"] or token["enclosed"]
        if name not in params:
            raise CallNotAllowed(f"The query uses :{name}, but params has no {name}")
        if token["name"]:
            return f":{name} "  # The space separates it from a ::cast.
        if not isinstance(params[name], list | tuple):
            return f"IN (:{name})"
        expanded.add(name)
        return f"IN :{name} "

    clause = text(_TOKEN.sub(rewrite, query))
    return clause.bindparams(*(bindparam(name, expanding=True) for name in expanded))


def fetch_rows(result: CursorResult[Any], max_rows: int) -> list[dict[str, Any]]:
    columns = list(result.keys())
    if repeated := [name for name, count in Counter(columns).items() if count > 1]:
        raise CallNotAllowed(f"Two columns are named {repeated[0]}. Give each a name of its own with AS")
    rows = result.fetchmany(max_rows + 1)
    if len(rows) > max_rows:
        raise UnusableResult(
            f"The result has more than max_rows, {max_rows:,}. Add a LIMIT, a WHERE or a GROUP BY"
        )
    return [dict(zip(columns, map(_to_json_value, row), strict=True)) for row in rows]


def _to_json_value(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float | Decimal):
        if not math.isfinite(value):
            return str(Decimal(value))
        is_integer = isinstance(value, Decimal) and int(value.as_tuple().exponent) >= 0
        return int(value) if is_integer else float(value)
    if isinstance(value, list | tuple):
        return [_to_json_value(each) for each in value]
    if isinstance(value, bytes | memoryview):
        return base64.b64encode(value).decode()
    return to_jsonable_python(value, fallback=str)
