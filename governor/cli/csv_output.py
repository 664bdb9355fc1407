"""Prints CSV in which text stays text when a spreadsheet opens it."""

import csv
import re
import sys
from collections.abc import Iterable, Sequence
from decimal import Decimal

from governor.cli.output import escape_controls

Cell = str | int | Decimal | None

_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
# A formula, or what would become a number, a date or a truth value.
_NOT_KEPT_AS_TEXT = re.compile(
    rf"\s*[-=+@'＝＋－＠].*|(?=.*\d)[-\d\s.,:/+e%$()]*({_MONTH}[-\d\s.,/]*)?|true|false",  # noqa: RUF001
    re.IGNORECASE,
)
_SHOWN_AS_WRITTEN = re.compile(r"0|[1-9]\d{0,10}|\d{4}-\d\d-\d\d")


def print_csv(headers: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    """Every cell is quoted. Text that a spreadsheet would run or change gets an apostrophe before it."""
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_ALL, lineterminator="\n")
    writer.writerows(map(_format_cell, row) for row in (headers, *rows))


def _format_cell(cell: Cell) -> str:
    if not isinstance(cell, str):
        return "" if cell is None else f"{Decimal(cell):f}"
    text = escape_controls(cell)
    return f"'{text}" if _NOT_KEPT_AS_TEXT.fullmatch(text) and not _SHOWN_AS_WRITTEN.fullmatch(text) else text
