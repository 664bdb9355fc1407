"""Conditions, written in the Common Expression Language."""

import functools
import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from governor.errors import GovernorError, ProtocolError
from governor.util.error_text import (
    COMMA_HINT,
    QUOTES_HINT,
    did_you_mean,
    has_typographic_quotes,
    quoted,
    shorten,
)

BEFORE_CALL = frozenset({"args", "results", "calls", "spent", "labels", "vars", "state", "tainted"})
AFTER_CALL = BEFORE_CALL | {"result", "text"}
ACTION_VARIABLES = AFTER_CALL | {"failure"}

MAX_LENGTH = 2000
"""The parser recurses along a chain of operators, and a much longer one would overflow its stack."""

FUNCTIONS = frozenset(
    {"size", "contains", "startsWith", "endsWith", "matches"}
    | {"int", "uint", "double", "string", "bytes", "type", "dyn", "timestamp", "duration"}
    | {"getFullYear", "getMonth", "getDate", "getDayOfMonth", "getDayOfWeek", "getDayOfYear"}
    | {"getHours", "getMinutes", "getSeconds", "getMilliseconds"}
)
_TYPES = frozenset({"int", "uint", "double", "bool", "string", "bytes", "list", "map", "null_type", "type"})

_STRINGS_AND_COMMENTS = re.compile(
    r"""\b[bB]?[rR]("{3}|'{3}|"|').*?\1 | ("{3}|'{3}|"|')(?:\\.|[^\\])*?\2 | //[^\n]*""", re.S | re.X
)
_SCOPES_AND_NAMES = re.compile(
    r"""\.\s*(?:all|exists|exists_one|existsOne|map|filter)\s*\(\s*(?P<bound>\w+)\s*,
      | \.\s*\w+ | (?P<name>\w+) | [()]""",
    re.X,
)


class ConditionError(GovernorError):
    """A condition could not be evaluated."""


class Condition:
    """A CEL expression over `variables`. Raises ProtocolError for bad syntax or another variable."""

    def __init__(self, source: str, variables: Iterable[str]) -> None:
        import cel  # Slow to import, and most protocols have no condition.

        if len(source) > MAX_LENGTH:
            raise ProtocolError(f"The condition is past the limit of {MAX_LENGTH:,} characters. Shorten it.")
        code = _STRINGS_AND_COMMENTS.sub('""', source)
        try:
            self._program = cel.compile(source)
        except ValueError as error:
            raise ProtocolError(f"{quoted(source)} is not valid CEL. {_syntax_hint(code, error)}") from None

        known = frozenset(variables)
        mentioned = set(self._program.variables())
        self.source = source
        self.names = frozenset((mentioned & _free_names(code)) - _TYPES)
        """The variables that it reads."""
        errors = [_unknown_variable_message(name, known) for name in sorted(self.names - known)]
        errors += [
            f"CEL has no function {quoted(name)}. {did_you_mean(name, sorted(FUNCTIONS))}"
            for name in self._program.functions()
            if name.isidentifier() and name not in FUNCTIONS
        ]
        if errors:
            raise ProtocolError(" ".join(errors))

    def value(self, context: Mapping[str, Any]) -> Any:
        try:
            return self._program.execute({name: context[name] for name in self.names})
        except KeyError as error:
            raise ConditionError(f"there is no {quoted(error.args[0])}") from None
        except Exception as error:  # The library maps CEL's errors onto many built-in exceptions.
            raise ConditionError(_describe_error(error)) from None

    def holds(self, context: Mapping[str, Any]) -> bool:
        value = self.value(context)
        if not isinstance(value, bool):
            raise ConditionError(f"it returns a value of type {type(value).__name__}, not true or false")
        return value


def keys_read(source: str, variable: str) -> list[str]:
    """The keys that a condition looks up in a variable by name: `v.key`, `v["key"]` and `"key" in v`."""
    code, texts = _number_strings(source)
    own = rf"(?<![\w.]){variable}\b"
    lookups = rf"""{own}\s*\.\s*(\w++)(?!\s*\() | {own}\s*(?:\[|\.\s*contains\s*\()\s*"(\d+)"\s*[\])]
        | "(\d+)"\s*in\s+{own}(?!\s*[.\[])"""
    found = re.findall(lookups, code, re.X)
    return [name or texts[int(index or member)] for name, index, member in found]


@functools.lru_cache(maxsize=1024)
def all_keys_read(source: str, variable: str) -> frozenset[str] | None:
    """As `keys_read`, or `None` if the condition also uses the variable in a way that may read any key."""
    keys, uses = (
        keys_read(source, variable),
        re.findall(rf"(?<![\w.]){variable}\b", _number_strings(source)[0]),
    )
    return frozenset(keys) if len(keys) == len(uses) else None


def texts_compared_with(source: str, variable: str) -> list[str]:
    """The strings that a condition compares a variable with: `v == "a"`, `"a" != v` and `v in ["a", "b"]`."""
    code, texts = _number_strings(source)
    own = rf"(?<![\w.]){variable}\b"
    comparisons = rf'{own}\s*(?:[=!]=\s*"\d+"(?!\s*[+.])|in\s*\[[^]]*\])|"\d+"\s*[=!]=\s*{own}(?!\s*[+.])'
    return [
        texts[int(index)] for each in re.findall(comparisons, code) for index in re.findall(r'"(\d+)"', each)
    ]


def operands(source: str, operator: str) -> set[str]:
    """The parts that `operator`, `&&` or `||`, joins at the top of a condition, without spaces or outer brackets."""
    code, texts = _number_strings(source)
    parts = _split_operands("".join(code.split()), operator)
    return {re.sub(r'"(\d+)"', lambda found: repr(texts[int(found[1])]), part) for part in parts}


def _split_operands(code: str, operator: str) -> list[str]:
    depths = itertools.accumulate((char in "([{") - (char in ")]}") for char in code)
    top = "".join(char if depth == 0 else " " for char, depth in zip(code, depths, strict=True))
    if code.startswith("(") and top.strip() == ")":
        return _split_operands(code[1:-1], operator)
    binds_more_loosely = "?" in top or (operator == "&&" and "||" in top)
    if binds_more_loosely or operator not in top:
        return [code]
    edges = [-2, *(found.start() for found in re.finditer(re.escape(operator), top)), len(code)]
    parts = (code[start + 2 : end] for start, end in itertools.pairwise(edges))
    return [operand for part in parts for operand in _split_operands(part, operator)]


def _number_strings(source: str) -> tuple[str, list[str]]:
    """The code without comments and with `"0"`, `"1"` and so on for its strings, and those strings."""
    texts: list[str] = []

    def replace(found: re.Match[str]) -> str:
        if not (quote := found[1] or found[2]):
            return " "
        texts.append(found[0].partition(quote)[2].removesuffix(quote))
        return f'"{len(texts) - 1}"'

    return _STRINGS_AND_COMMENTS.sub(replace, source), texts


def _free_names(code: str) -> set[str]:
    """Return the names that no macro binds. The library counts the `x` of `all(x, ...)` too."""
    free = set()
    scopes: list[str | None] = []
    for token in _SCOPES_AND_NAMES.finditer(code):
        if token["bound"] or token[0] == "(":
            scopes.append(token["bound"])
        elif token[0] == ")":
            del scopes[-1:]
        elif token["name"] and token["name"] not in scopes:
            free.add(token["name"])
    return free


def _unknown_variable_message(name: str, known: frozenset[str]) -> str:
    if name == "failure":
        return "`failure` exists only in an action's `args`."
    if name in AFTER_CALL - BEFORE_CALL:
        return f"`{name}` exists only after the call. Use `ensures`, or `results.<tool>` for an earlier one."
    hint = did_you_mean(name, [*sorted(known), "true", "false", "null"])
    return f"Unknown variable {quoted(name)}. {hint} Text needs quotes of its own, as in `\"'text'\"`."


def _syntax_hint(code: str, error: ValueError) -> str:
    if has_typographic_quotes(code):
        return QUOTES_HINT
    if "input ','" in str(error) and re.search(r"\d,\d", code):
        return COMMA_HINT
    if re.search(r"\b(and|or|not)\s", code):
        return "Write `&&`, `||` and `!` for and, or and not."
    if re.search(r"(?<![=!<>])=(?!=)", code):
        return "Compare with `==`."
    if found := re.search(r"(?m)<input>:\d+:(\d+): (?:Syntax error: )?(.*?)(?: expecting .*)?$", str(error)):
        return f"Look at column {found[1]}: {shorten(found[2], 120)}."
    return "Check its brackets and quotes."


def _describe_error(error: Exception) -> str:
    if isinstance(error, TypeError):
        return (
            "an operator or function got a type that it does not take "
            "(arithmetic cannot mix integers and decimals: convert with double())"
        )
    if "Undefined variable or function" in str(error):  # Names were checked on loading.
        return "a function got a type that it does not take"
    return shorten(str(error).partition("\n")[0], 200)
