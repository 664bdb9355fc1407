"""Finds where a value ends, in JSON, Python's `repr`, YAML and plain text. The text may be cut off anywhere."""

import re

ATOM = re.compile(r"[^\s,\]})\\]*+")
"""A number or a literal in JSON."""
WORD = re.compile(r"""(?:(?![&,;](?:[\w.-]{1,64}=|\s)|(?<!\\)\\*+["'`](?:[\s,\]})]|$))\S)*+""")
"""Extends to a space, the next parameter, or the end of a string that holds it."""
_LINE_END = r"""\\[nr] | (?<!\\)\\*+["'](?:,[ ]?\\*+["'\[{] | [\]})]) | [ \t]*+(?:[\r\n]|\Z)"""
LINE = re.compile(rf"(?:(?!{_LINE_END})(?:[ \t]++|.))*+", re.X)
"""Extends to the end of its line, or of a string that holds it."""
QUOTED_LINE = {
    quote: re.compile(rf"""(?:(?!{_LINE_END} | (?<![\\=])\\*+{quote}(?:\s|\Z)) (?:[ \t]++|.))*+""", re.X)
    for quote in "'\""
}
"""By the quote that it is in. Extends to the end of its line, or to that quote."""
PHRASE = re.compile(
    rf"""(?:(?!{_LINE_END} | [,;.]\s | [ \t]++(?:\||[\w.-]{{1,64}}+(?:=|:\s))
             | (?<!\\)\\*+["'`](?:[\s,]|$) | [)}}](?:[\s,.]|$)) (?:[ \t]++|.))*+""",
    re.X,
)
"""Extends to the end of its clause, or to the next key."""

QUOTE = re.compile(r"""(?<!\\)(\\*+)(["'])""")
_OPENING = re.compile(r"""(?:[bfru]{1,2}+|\w{1,32}+(?=[\[{(]))?(?P<open>\\*+["']|[\[{(])""")
_STRUCTURE = re.compile(r"""(?<!\\)\\*+["']|[\[\]{}()]""")
_LINES = re.compile(r"\r?\n(?P<indent>[ \t]*+)(?P<rest>[^\r\n]*+)")


def end_of_value(text: str, start: int, unquoted: re.Pattern[str]) -> int:
    """Where the value at `start` ends. An unclosed value takes the rest of the text."""
    position = start
    # A prefix is part of b'...' and Secret(...), but ab(cd or ab'cd is one unquoted value.
    if opening := _OPENING.match(text, start):
        depth, position = 0, opening.start("open")
        while delimiter := _STRUCTURE.search(text, position):
            position = delimiter.end()
            if delimiter[0][-1] in "\"'":
                position = _end_of_string(text, position, delimiter[0])
            else:
                depth += 1 if delimiter[0] in "[{(" else -1
            if depth == 0:
                break
        else:
            return len(text)
        if unquoted is ATOM or QUOTE.match(text, start):
            return position
    rest = unquoted.match(text, position)
    return rest.end() if rest else position


def end_of_block(text: str, start: int, indent: int) -> int:
    """Where the lines after `start` end that are indented by more than `indent`, or are items of a list."""
    end = start
    while line := _LINES.match(text, end):
        depth = len(line["indent"])
        if not (depth > indent or (depth == indent and line["rest"].startswith("- "))):
            break
        end = line.end()
    return end


def _end_of_string(text: str, start: int, quote: str) -> int:
    # Each level of JSON within JSON doubles the backslashes, and adds one before a quote.
    for match in QUOTE.finditer(text, start):
        if match[2] == quote[-1] and len(match[1]) % (2 * len(quote)) == len(quote) - 1:
            return match.end()
    return len(text)
