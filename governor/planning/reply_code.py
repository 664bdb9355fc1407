"""Finds the Python statements in a model's reply, among prose, code fences and list markers."""

import ast
import keyword
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from governor.errors import PlanError
from governor.plan_format.model import MAX_BYTES, TOO_LARGE

NO_CONTROL_FLOW = "A plan has no conditions, loops or definitions. Write only calls."
_WRITTEN_TWICE = "The reply has calls in several places. Write the plan once, with no text around it."
_REASONING = re.compile(r"(?s)\A\s*+<think>.*?(?:</think>|\Z)|\A.*?(?m:^[ \t]*+</think>|</think>\s*?$)")
_GRAPH = re.compile(r"(?i)\bdigraph\b[^\n{]{0,200}+\s*+\{")
_IN_AN_ARGUMENT = re.compile(r"""\w\([^()]*["'][^()]*$""")
_FENCED = re.compile(r"^[ \t]*+```[^\n`]*+\n(.*?)(?:^[ \t]*+```|\Z)", re.MULTILINE | re.DOTALL)
_LIST_MARKER = re.compile(r"\s*+(?:(?:\d++[.)]|[-*]|>>>) ++)?")
_STARTS_AS_CODE = re.compile(r"(?P<name>[^\W\d]\w*+)(?:, *+\w++)*+ *+= *+|[\w.-]++\(|del \w++$")
_STARTS_A_BLOCK = re.compile(r"(?:if|elif|else|for|while|try|with|def|class|async)\b")
_CONDITION_IN_PROSE = re.compile(r"(?i)(?:if|else|otherwise|unless|when|for (?:each|every))\b")
_STRING_OR_COMMENT = "|".join(
    [r"#.*", *(rf"{q * 3}(?s:.*?)(?:{q * 3}|\Z)|{q}(?:[^{q}\\\n]|\\.)*+{q}?" for q in "\"'")]
)
_NAME_TO_REPLACE = re.compile(
    rf"{_STRING_OR_COMMENT}|\b(?P<keyword>{'|'.join(keyword.kwlist)})(?= *+=[^=])|(?P<name>\w[\w.-]*+)"
)
_MAX_JOINED_LINES = 100


class Unparsed(NamedTuple):
    """A line that is meant as code and is not Python, with the name that it assigns to."""

    name: str | None
    text: str


def without_reasoning(reply: str) -> str:
    return _REASONING.sub("", reply)


def is_dot(reply: str) -> bool:
    """Whether it has a graph, other than in a call's argument."""
    graph = _GRAPH.search(reply)
    return graph is not None and not _IN_AN_ARGUMENT.search(reply[: graph.start()][-200:])


def calls_any(text: str, operations: Mapping[str, str]) -> bool:
    names = re.findall(r"(\w++)(\(?)", text)
    return any(name in operations for name, is_called in names if is_called)


def statements_in(reply: str, operations: Mapping[str, str]) -> Iterator[ast.stmt | Unparsed]:
    """`operations` are the real names by their Python names. No line that calls one is skipped as prose."""
    if len(reply) > MAX_BYTES:
        raise PlanError(TOO_LARGE)
    answer = reply.replace("\r\n", "\n").removeprefix("\ufeff")
    blocks = dict.fromkeys(
        _with_python_names(each, operations) for each in _FENCED.findall(answer) or [answer]
    )
    with_calls = [each for each in blocks if calls_any(each, operations)]
    code = next(iter(with_calls or blocks))
    around = map(_without_marker, _FENCED.sub("", answer).split("\n")) if "```" in answer else ()
    stray = [line for line in around if _STARTS_AS_CODE.match(line) and calls_any(line, operations)]
    if len(with_calls) > 1 or any(line.partition("`")[0] not in code for line in stray):
        raise PlanError(_WRITTEN_TWICE)
    yield from _parse(code) or _statements_by_line(code.split("\n"), operations)


def _with_python_names(code: str, operations: Mapping[str, str]) -> str:
    """Models also write `from=` and `get-user(`, which are listed as `from_` and `get_user`."""
    aliases = {name: alias for alias, name in operations.items()}

    def replace(found: re.Match[str]) -> str:
        if found["keyword"]:
            return f"{found[0]}_"
        is_called = found["name"] and code.startswith("(", found.end())
        return aliases.get(found[0], found[0]) if is_called else found[0]

    return _NAME_TO_REPLACE.sub(replace, code)


def _parse(code: str) -> list[ast.stmt] | None:
    try:
        return ast.parse(code).body
    except (SyntaxError, ValueError, MemoryError):  # The last is how the parser refuses deep nesting.
        return None


def _without_marker(line: str) -> str:
    return _LIST_MARKER.sub("", line, count=1).strip("` \t")


def _statements_by_line(lines: list[str], operations: Mapping[str, str]) -> Iterator[ast.stmt | Unparsed]:
    at, is_conditional = 0, False
    before_prose, since_prose = set[str](), set[str]()
    while at < len(lines):
        first, at = _without_marker(lines[at]), at + 1
        if not first or first.startswith("#"):
            continue
        start = _STARTS_AS_CODE.match(first)
        is_conditional |= bool(
            _STARTS_A_BLOCK.match(first) or (not start and _CONDITION_IN_PROSE.match(first))
        )
        if not (start or calls_any(first, operations)):
            before_prose |= since_prose
            continue
        if is_conditional:
            raise PlanError(NO_CONTROL_FLOW)
        if first in before_prose:
            raise PlanError(_WRITTEN_TWICE)
        since_prose.add(first)
        continued = lines[at : at + _count_continued(first, lines[at : at + _MAX_JOINED_LINES])]
        at += len(continued)
        if statements := _parse(code := "\n".join([first, *continued])):
            yield from statements
        elif start and start["name"]:
            yield Unparsed(start["name"], code[start.end() :])
        else:
            yield Unparsed(None, code)


def _count_continued(first: str, rest: list[str]) -> int:
    """How many more lines it takes to close the brackets of the first. None are taken if they never close."""
    depth = 0
    for count, line in enumerate([first, *rest]):
        code = re.sub(_STRING_OR_COMMENT, "", line)
        depth += sum(map(code.count, "([{")) - sum(map(code.count, ")]}"))
        if depth <= 0:
            return count
    return 0
