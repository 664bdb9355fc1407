"""A statement with its bound parameters, and its rows as JSON data."""

import base64
import math
import re
from collections import Counter
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from pydantic_core import to_jsonable_python
from sqlalchemy import CursorResult, TextClause, bindparam, text

from governor.operations.builtin.common import Refused, Unusable

# Only to tell a parameter from a colon in a string or a comment. What may run is for the database to say.
_PIECE = re.compile(
    r"""(?P<inert> \b[eE]'(?:[^'\\]|\\.|'')*+'? | '[^']*+'? | "[^"]*+"? | --[^\n]*+ | /\*.*?(?:\*/|\Z)
                 | (?<![\w$])(?P<tag>\$(?:[^\W\d]\w*+)?\$).*?(?:(?P=tag)|\Z) )
      | \b(?i:in)\s*+(?: :(?P<bare>\w++) | \(\s*+:(?P<enclosed>\w++)\s*+\) )
      | (?<![:\w\\]):(?P<name>\w++)""",
    re.VERBOSE | re.DOTALL,
)
_LIKE_A_PARAMETER = re.compile(r"(?<![:\w$])(?=:[\w$]++(?!:))")


def statement(query: str, params: Mapping[str, Any]) -> TextClause:
    """`:name` is a parameter, and after IN it may be a list. SQLAlchemy alone would find one in '{"a":1}'."""
    expanded = set()

    def rewrite(piece: re.Match[str]) -> str:
        if piece["inert"]:
            return _LIKE_A_PARAMETER.sub(r"\\", piece[0])
        name = piece["name"] or piece["bare"] or piece["enclosed"]
        if name not in params:
            raise Refused(f"The query uses :{name}, but params has no {name}")
        if piece["name"]:
            return f":{name} "  # which keeps it apart from a ::cast
        if not isinstance(params[name], list | tuple):
            return f"IN (:{name})"
        expanded.add(name)
        return f"IN :{name} "

    return text(_PIECE.sub(rewrite, query)).bindparams(
        *(bindparam(name, expanding=True) for name in expanded)
    )


def rows_of(result: CursorResult[Any], max_rows: int) -> list[dict[str, Any]]:
    columns = list(result.keys())
    if repeated := [name for name, count in Counter(columns).items() if count > 1]:
        raise Refused(f"Two columns are named {repeated[0]}. Give each a name of its own with AS")
    rows = result.fetchmany(max_rows + 1)
    if len(rows) > max_rows:
        raise Unusable(f"The result has more than max_rows, {max_rows:,}. Add a LIMIT, a WHERE or a GROUP BY")
    return [dict(zip(columns, map(_plain, row), strict=True)) for row in rows]


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float | Decimal):
        if not math.isfinite(value):
            return str(Decimal(value))
        whole = isinstance(value, Decimal) and int(value.as_tuple().exponent) >= 0
        return int(value) if whole else float(value)
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, bytes | memoryview):
        return base64.b64encode(value).decode()
    return to_jsonable_python(value, fallback=str)
