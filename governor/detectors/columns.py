"""Finds the cells under a secret's name in a CSV, TSV or Markdown table."""

import re
from collections.abc import Callable, Iterator

from governor.detectors.regions import Region

_LINE = re.compile(r"[^\r\n]++")
_BEFORE_TABLE = re.compile(r""".*["'=](?=[\w|])""")
"""A table may start inside a string."""
_HEADING = re.compile(r"""[ "*`]*+(?:[\w.-]++(?: [\w.-]++)?)?[ "*`]*+""")
_CELLS = {each: re.compile(rf'(?:^|{re.escape(each)}) *+("(?:[^"]|"")*+"|[^{each}]*+)') for each in "|\t,;"}


def find_columns(text: str, is_secret: Callable[[str], bool]) -> Iterator[tuple[str, Region]]:
    """Each cell with its heading. A table is a line of headings, and the lines after it that have as many cells."""
    delimiter, width, columns = "", 0, dict[int, str]()
    for line in _LINE.finditer(text):
        row = list(_CELLS[delimiter].finditer(line[0])) if columns else []
        if row and (len(row) == width or (line.end() == len(text) and len(row) > 1)):  # It may be cut off.
            for at, heading in columns.items():
                if at < len(row) and (cell := row[at])[1].strip(" -:"):
                    start = line.start() + cell.start(1)
                    yield heading, Region(start, start + len(cell[1].rstrip()))
            continue
        is_underlined = "---" in text[line.end() : line.end() + 10]
        delimiter, headings = _headings(line[0], is_underlined)
        if not headings and (before := _BEFORE_TABLE.match(line[0])):
            delimiter, headings = _headings(line[0][before.end() :], is_underlined)
        width, columns = len(headings), {at: each for at, each in enumerate(headings) if is_secret(each)}


def _headings(line: str, is_underlined: bool) -> tuple[str, list[str]]:
    """The delimiter and the headings, or none if the line does not look like the first of a table."""
    delimiter = next((each for each in _CELLS if each in line), "")
    is_table = (
        is_underlined
        if delimiter == "|"
        else delimiter and f"{delimiter} " not in line and delimiter in line.strip()[:-1]
    )
    if not is_table or not all(map(_HEADING.fullmatch, line.split(delimiter))):
        return "", []
    return delimiter, [cell[1].strip(' "*`') for cell in _CELLS[delimiter].finditer(line)]
