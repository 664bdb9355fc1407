"""Finds the Python statements in a model's reply, among prose, code fences and list markers."""

import ast
import keyword
import re
from collections.abc import Iterator
from typing import NamedTuple

from governor.errors import PlanError
from governor.plan_format.model import MAX_BYTES, TOO_LARGE

NO_CONTROL_FLOW = "A plan has no conditions, loops or definitions. Write one call a line."
_FENCED = re.compile(r"^[ \t]*+```[^\n`]*+\n(.*?)(?:^[ \t]*+```|\Z)", re.MULTILINE | re.DOTALL)
_LIST_MARKER = re.compile(r"\s*+(?:(?:\d++[.)]|[-*]|>>>) ++)?")
_STARTS_AS_CODE = re.compile(r"(?P<name>[^\W\d]\w*+)(?:, *+\w++)*+ *+= *+|[\w.-]++\(|del \w++$")
_STARTS_A_BLOCK = re.compile(
    r"(?:if|elif|else|for|while|try|with|def|class|async|match)\b[^#]*:\s*+(?:#.*)?$"
)
_STRING_OR_COMMENT = r""""{3}(?s:.*?)"{3}|'{3}(?s:.*?)'{3}|"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'|#.*"""
_KEYWORD_ARGUMENT = re.compile(rf"({_STRING_OR_COMMENT})|\b({'|'.join(keyword.kwlist)})(?= *+=[^=])")
"""Such as `from=`, which models write for a parameter that is listed as `from_`."""
_MAX_JOINED_LINES = 100


class Unparsed(NamedTuple):
    """A line that starts as code and is not Python, with the name that it assigns to."""

    name: str | None
    text: str


def without_reasoning(reply: str) -> str:
    return reply.rpartition("</think>")[2]


def statements_in(reply: str) -> Iterator[ast.stmt | Unparsed]:
    if len(reply) > MAX_BYTES:
        raise PlanError(TOO_LARGE)
    answer = without_reasoning(reply).replace("\r\n", "\n").removeprefix("\ufeff")
    blocks = dict.fromkeys(_FENCED.findall(answer) or [answer])
    if len(with_calls := [each for each in blocks if re.search(r"\w\(", each)]) > 1:
        raise PlanError("The reply has several blocks of code. Write the plan once, in one block.")
    code = next(iter(with_calls or blocks))
    yield from _parse(code) or _statements_by_line(code.split("\n"))


def _parse(code: str) -> list[ast.stmt] | None:
    try:
        return ast.parse(_KEYWORD_ARGUMENT.sub(lambda found: found[1] or f"{found[2]}_", code)).body
    except (SyntaxError, ValueError, MemoryError):  # The last is how the parser refuses deep nesting.
        return None


def _statements_by_line(lines: list[str]) -> Iterator[ast.stmt | Unparsed]:
    at = 0
    while at < len(lines):
        first, at = _LIST_MARKER.sub("", lines[at], count=1).strip("` \t"), at + 1
        if _STARTS_A_BLOCK.match(first):
            raise PlanError(NO_CONTROL_FLOW)
        if (start := _STARTS_AS_CODE.match(first)) is None:
            continue
        joined = [first, *lines[at : at + _count_continued(first, lines[at : at + _MAX_JOINED_LINES])]]
        at += len(joined) - 1
        code = "\n".join(joined)
        if statements := _parse(code):
            yield from statements
        else:
            yield Unparsed(start["name"], code[start.end() :] if start["name"] else code)


def _count_continued(first: str, rest: list[str]) -> int:
    """How many more lines it takes to close the brackets of the first. None are taken if they never close."""
    depth = 0
    for count, line in enumerate([first, *rest]):
        code = re.sub(_STRING_OR_COMMENT, "", line)
        depth += sum(map(code.count, "([{")) - sum(map(code.count, ")]}"))
        if depth <= 0:
            return count
    return 0
